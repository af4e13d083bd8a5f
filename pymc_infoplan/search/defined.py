"""Search a Box in which the model is not defined everywhere.

A range of times may start at 0, where a concentration is exactly zero and has no log. A candidate
like that in a table is an error, since the user can leave it out. A Box cannot leave out its own
edge, so the search does. Few models need this, and it costs an evaluation of the model at each
point that is tried. So it begins only once a search has failed without it.
"""

from collections.abc import Callable

import numpy as np

from pymc_infoplan.core.runs import Columns, action_at, by_measure, described, length, take
from pymc_infoplan.errors import ActionError, OptionError, warn
from pymc_infoplan.inference.belief import Belief
from pymc_infoplan.search.design import Design
from pymc_infoplan.space.box import Box, Ranges
from pymc_infoplan.space.tables import Table

TESTED_PARTICLES = 64
SURVEYED_ACTIONS = 256
BLOCK = 256
"""The most actions that are predicted at once."""


class Defined:
    """Tells at which actions most particles predict an outcome.

    Particles that predict none anywhere, as under a very vague prior, do not count.

    Attributes
    ----------
    gaps
        Those of some random actions in the Box at which the model is not defined.
    """

    def __init__(self, belief: Belief, box: Ranges) -> None:
        rng = np.random.default_rng(0)
        self._belief = belief
        self._points = belief.particles.shuffled(rng, TESTED_PARTICLES)
        survey = box.at(box.spread(rng.random((SURVEYED_ACTIONS, box.dimensions))))
        usable = ~self._invalid(survey).all(axis=0)
        if usable.any():
            self._points = self._points[usable]
        self.gaps = take(survey, ~self(survey))

    def __call__(self, actions: Columns) -> np.ndarray:
        return np.asarray(self._invalid(actions).mean(axis=1) < 0.5)

    def _invalid(self, actions: Columns) -> np.ndarray:
        """Return where a particle predicts nothing, (A, N)."""
        problem, history = self._belief.problem, self._belief.history
        invalid = np.zeros((length(actions), len(self._points)), dtype=bool)
        for kind in by_measure(actions):
            for start in range(0, len(kind), BLOCK):
                index = kind[start : start + BLOCK]
                checked = problem.schema.check_actions(take(actions, index))
                found = problem.predict(self._points, history, checked).invalid
                invalid[index] = False if found is None else found
        return invalid


def where_defined(
    search: Callable[[Defined | None], Design], belief: Belief, candidates: Table | Box
) -> Design:
    """Return the design that a search finds, if need be among the defined actions of a Box."""
    try:
        return search(None)
    except (ActionError, OptionError):  # the second if the Gaussian approximation was forced
        if not isinstance(candidates, Box):
            raise
        defined = Defined(belief, Ranges.of(candidates))
        share = length(defined.gaps) / SURVEYED_ACTIONS
        if share == 1:
            raise
    design = search(defined)
    if share:
        warn(
            f"The outcome's parameters are invalid or NaN in about {share:.1%} of the Box, such as "
            f"at {described(action_at(defined.gaps, 0))}. That part was left out. If the model "
            "should hold there, mend it; otherwise narrow the Box."
        )
    return design
