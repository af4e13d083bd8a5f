"""Choose designs for predictions by the Gaussian approximation, and score them on particles."""

from functools import cached_property, partial

import numpy as np

from pymc_infoplan.core.runs import Columns, distinct, take
from pymc_infoplan.design.approximation import MIN_DRAWS, Approximation, Verdict, relative_gap
from pymc_infoplan.design.design import Request
from pymc_infoplan.design.rules import Picks
from pymc_infoplan.design.search import Choice
from pymc_infoplan.eig.estimate import Estimate
from pymc_infoplan.eig.joint import Joint
from pymc_infoplan.eig.predictive import Predictive
from pymc_infoplan.goals.gaussian import DIGITS, Covariances
from pymc_infoplan.goals.joint import Actions
from pymc_infoplan.goals.predictions import MANY_INPUTS, PredictiveInformation, Reference
from pymc_infoplan.goals.variances import PredictionCovariances
from pymc_infoplan.posterior.gaussian import Frame

SCORING_DRAWS, SEARCH_INPUTS = 64, 64
DOUBTFUL = 0.3
"""A gap at which particles choose only if that is quick."""


def approximation_for(request: Request, candidates: Columns, count: int) -> Approximation:
    """Return the approximation that serves the request's goal, or raise `NotGaussian`."""
    if isinstance(request.goal, PredictiveInformation):
        return PredictionApproximation(request, candidates, request.goal)
    return Approximation(request, candidates, count)


class PredictionApproximation(Approximation):
    """The particles judge a design through a regression on its outcomes (`eig/vectors.py`)."""

    many: PredictionCovariances

    def __init__(self, request: Request, candidates: Columns, goal: PredictiveInformation) -> None:
        self.request, self.belief, self.goal, self._some = request, request.belief, goal, candidates
        self.frame = Frame(self.belief, np.random.default_rng(request.seed), None)
        self.around = self.frame.around(slice(MIN_DRAWS if self.frame.is_normal else SCORING_DRAWS))
        inputs, self._sample = goal.inputs.some(MANY_INPUTS, request.seed)
        self.many = PredictionCovariances.at(self.around, inputs).after(request.pending)[0]

    @cached_property
    def _is_linear_gaussian(self) -> bool:
        """Whether the leverages are the same at every draw."""
        many = self.many
        both = many.leverages(many.rows(self._some)), many.leverages(many.slopes)
        alike = all(
            np.allclose(x, x[:, :1], rtol=100 * DIGITS, atol=DIGITS * x.max()) for x in both
        )
        return self.frame.is_normal and self.around.always_normal and alike

    @cached_property
    def few(self) -> Covariances:
        linear = self._is_linear_gaussian
        inputs = self.goal.inputs.some(SEARCH_INPUTS * (4 if linear else 1), self.request.seed + 1)[
            0
        ]
        around = self.frame.around(slice(-1 if linear else -MIN_DRAWS, None))
        return PredictionCovariances.at(around, inputs).after(self.request.pending)[0]

    def judged(self, picks: Picks) -> Verdict:
        many = self.many
        later, gains = many.after([pick.action for pick in picks])
        estimate = many.estimate(gains[..., None])
        each = (many.unknown(many.roots) - many.unknown(later.roots)).mean(axis=0, keepdims=True)
        mi = float(estimate.mi[0])
        se = float(np.hypot(estimate.se[0], np.linalg.norm(self._sample.influence(each))))
        if self._is_linear_gaussian and np.ptp(gains) <= 100 * DIGITS * gains.max():
            # A threshold's distances come from the particles, and its entropy is approximate.
            noise = (
                0 if many.distances is None else mi * (0.02 + 1 / np.sqrt(len(self.frame.points)))
            )
            return Verdict(mi, float(np.hypot(se, noise)), 0.0)
        if (found := self.on_particles(picks)) is None:
            return Verdict(mi, mi / 2, DOUBTFUL)
        precise = found if found[1] < max(0.25 * found[0], abs(mi - found[0]) / 2) else None
        # With the particles' own figure, only a wrong ranking is gross: see `overlooked`.
        gap = min(relative_gap(mi, se, *found), DOUBTFUL if precise else 1)
        return Verdict(mi, float(np.hypot(se, mi - found[0])), gap, precise)

    def overlooked(self, singles: Choice) -> float:
        """Return the share of the particles' best score that the approximation's pick gives up."""
        rows = np.argsort(-singles.utility, kind="stable")
        rows = rows[singles.utility[rows] > -np.inf]
        rows = rows[:: -(-len(rows) // 128)]
        own = self.few.singles(take(singles.table.columns, rows)).mi / singles.costs[rows]
        pair = rows[[0, int(np.argmax(own))]]
        (best, picked), se = (
            singles.estimate.mi[pair] / singles.costs[pair],
            singles.estimate.se[pair],
        )
        return float(max(best - picked - np.sum(se / singles.costs[pair]), 0) / max(best, 1e-300))

    def _jointly(self, actions: Actions, points: np.ndarray) -> Predictive:
        predict, runs = partial(self.belief.problem.predict, points, self.belief.history), []
        for columns, repeats in distinct(actions):
            for place, count in enumerate(repeats):
                runs += [predict(take(columns, slice(place, place + 1)), whole=True)] * int(count)
        return runs[0] if len(runs) == 1 else Joint(runs)

    def on_particles(self, picks: Picks) -> tuple[float, float] | None:
        def joint(actions: Actions) -> Estimate | None:
            reference = Reference.of(self.belief, self.goal.inputs, rough=False)
            runs = self._jointly(actions, reference.points)
            return reference.scored(runs, self.request.seed) if runs.invalid is None else None

        pending = self.request.pending
        if (both := joint([*pending, *(pick.action for pick in picks)])) is None:
            return None
        if not pending or (before := joint(pending)) is None:
            return float(both.mi[0]), float(both.se[0])
        return max(float(both.mi[0] - before.mi[0]), 0.0), float(np.hypot(both.se[0], before.se[0]))
