"""All that searches and back ends know about the purpose of a study.

A criterion is a convex function of the posterior, such as minus its entropy or its variance. Runs
are worth the rise that they are expected to bring. So the values of several runs add by the chain
rule, if each is valued given the outcomes of those before it.

A new criterion needs only `gain`. That serves single runs, batches and sequences.
"""

from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from pymc_infoplan.core.runs import Columns
from pymc_infoplan.criteria.gaussian.covariances import Covariances
from pymc_infoplan.criteria.objective import Objective
from pymc_infoplan.criteria.reweighted import Gain, GainScorer
from pymc_infoplan.criteria.scorer import Actions, Scorer
from pymc_infoplan.errors import NotGaussian
from pymc_infoplan.inference.belief import Belief
from pymc_infoplan.inference.gaussian import Neighbourhood

Approximation = Callable[[Neighbourhood, bool], Covariances]
"""Gives the present covariances at some draws. If the flag is set, they may be rough."""


class Reach(Enum):
    """How well the particles can score single actions."""

    DIRECT = auto()
    """As they are."""
    SLOW = auto()
    """Only after moves that cost as much as many updates."""
    BOUND = auto()
    """Only by a lower bound."""


class Criterion:
    """Says what runs are worth. It is a plain value, which holds no particles."""

    objective = Objective()
    label, net_label = "information (nats)", "information per unit cost"
    """What plots call its values, and those in the light of their costs."""
    has_rough_scorer = True
    scores_any_run = True
    """Whether its scorer can value a run however sharp, if need be slowly."""
    fantasies = 8
    """How many fantasy posteriors are needed."""
    most_draws = 512
    """At how many draws the Gaussian approximation is worth its cost."""
    all_latents = False
    """Whether it is information about the whole particle, which one chain can score."""

    @property
    def information(self) -> "Criterion | None":
        """The criterion that gives a plan's `mi`, unless this is information itself."""
        return None

    @property
    def unit(self) -> float:
        """What a value of one is in the user's terms."""
        return 1.0

    def at(self, belief: Belief) -> "Criterion":
        """Return the criterion for a plan from this belief. Raise if it cannot be served."""
        return self

    def gain(self, belief: Belief, points: np.ndarray) -> Gain | None:
        """Return how to value a change in the weights of these points (N, D), if that is known."""
        return None

    def scorer(self, belief: Belief, seed: int, rough: bool = False) -> Scorer:
        """Return a scorer of actions on the belief's particles. A rough one is much cheaper."""
        return GainScorer(belief, seed, rough, self.gain)

    def reach(self, belief: Belief, actions: Columns) -> Reach:
        """Return how well the particles can score actions like these."""
        return Reach.DIRECT

    def given(self, belief: Belief, actions: Actions) -> "Criterion | None":
        """Return the criterion for what runs add to these, if that needs no fantasy posteriors."""
        return None

    def gaussian(self, belief: Belief) -> Approximation:
        """Return the criterion under the Gaussian approximation, or raise `NotGaussian`."""
        raise NotGaussian("the target has no Gaussian approximation")
