"""Choose or value runs for a decision.

Values do not add: runs that are worth nothing alone may change a decision together. So each pick
is valued jointly with the pending runs and the earlier picks, and the finished batch is valued
afresh as a whole. Where runs depend on each other given the latents, as under a Gaussian process,
fantasy posteriors serve, and the picks' values given the earlier outcomes are summed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_infoplan.core.progress import Advance
from pymc_infoplan.core.runs import Columns, length
from pymc_infoplan.design.box import Ranges
from pymc_infoplan.design.design import Design, Request
from pymc_infoplan.design.fantasies import Fantasies
from pymc_infoplan.design.greedy import Greedy, next_pick, warn_invalid
from pymc_infoplan.design.rules import Menu, Pick, Picks
from pymc_infoplan.design.search import Choice
from pymc_infoplan.design.utility import Scores, promise_per_cost, ranking_of
from pymc_infoplan.eig.estimate import Estimate
from pymc_infoplan.eig.value.stakes import Valuation
from pymc_infoplan.goals.decision import ValueOfInformation
from pymc_infoplan.goals.goal import Scorer

FEW = 8
"""Up to this many candidates, every value that is only a lower bound is mended."""
MANY = 64
"""Among more candidates than this, rough values make the later picks of a batch."""
FANTASIES = 24
PICKING, JUDGING = 1 / 4, 2
"""The effort for the later picks of a batch, and for the figure of the whole."""


class Ahead(Fantasies):
    """Values on the real particles, given actions whose outcomes are not yet back."""

    goal: ValueOfInformation

    def score(self, actions: Columns) -> Estimate:
        hurried = self.goal.effort < 1 and length(actions) > MANY
        return self.roughly(actions) if hurried else super().score(actions)

    def after(self, actions: Sequence[Mapping[str, Any]], count: int) -> "Ahead":
        earlier = (*self.goal.earlier, *actions)
        goal = replace(self.goal, earlier=earlier, effort=PICKING, thorough=False)
        return Ahead(self.beliefs, goal, self.rng)


class Exact(Ahead):
    """Never rough. A Box of one or two dimensions needs few points, and all of them are shown."""

    @property
    def _rough(self) -> list[Scorer]:
        return self.scorers


class Deciding(Greedy):
    """Picks runs one after another, by the value that each adds less its cost."""

    def __init__(self, request: Request, whole: Menu | Ranges, rng: np.random.Generator) -> None:
        assert isinstance(request.goal, ValueOfInformation)
        self.goal, self.jointly = request.goal, request.belief.problem.memoryless
        if self.jointly:
            self.goal = replace(self.goal, earlier=tuple(request.pending))
        few = isinstance(whole, Menu) and len(whole.rows) <= FEW
        self.thorough = self.jointly and few and request.rules.size == 1
        self._is_narrow = isinstance(whole, Ranges) and whole.dimensions <= 2
        self._per_cost = False
        super().__init__(request, rng)

    def _start(self) -> Fantasies:
        if not self.jointly:
            self.count = FANTASIES
            return super()._start()
        first = Exact if self._is_narrow else Ahead
        return first([self.request.belief], replace(self.goal, thorough=self.thorough), self.rng)

    def _batch(self, source: Menu | Ranges, advance: Advance) -> tuple[Design, list[Estimate]]:
        """If no run pays alone, the cheapest loses least. Runs that promise most for their cost
        may pay together, so those are tried too."""
        best, rules = super()._batch(source, advance), self.request.rules
        singles = best[0].singles
        varies = callable(rules.first.cost) or np.ptp(singles.costs[singles.utility > -np.inf])
        if rules.size == 1 or not varies or isinstance(source, Ranges):
            return best
        pairs = zip(best[0].picks, best[1], strict=True)
        if all(term.ranking_score[0] > pick.cost for pick, term in pairs):
            return best
        self._per_cost = True
        try:
            other = super()._batch(source, lambda done: None)
        finally:
            self._per_cost = False
        other = replace(other[0], singles=singles), other[1]
        return max(best, other, key=lambda pair: self._merit(pair[0]))

    def _pick(
        self, scores: Scores, source: Menu | Ranges, picks: Picks, explore: bool
    ) -> tuple[Choice, Pick]:
        def ranking(choice: Choice) -> np.ndarray:
            found = choice.estimate
            assert isinstance(found, Valuation)
            if not picks:
                self._alone = found
            free = choice.utility > -np.inf
            if not np.any((found.promise > 0) | (found.value > found.floor), where=free):
                # The earlier picks leave nothing that shows. Repeat what would help most alone.
                return promise_per_cost(self._alone, choice.costs)
            return promise_per_cost(found, choice.costs) if self._per_cost else choice.utility

        return next_pick(scores, source, self.request, picks, explore, ranking)

    def _merit(self, design: Design) -> float:
        assert design.valuation is not None
        return float(ranking_of(design.valuation, np.array([design.cost]), pointwise=True)[0])

    def _design(self, singles: Choice, picks: Picks, terms: Sequence[Estimate]) -> Design:
        parts = [term for term in terms if isinstance(term, Valuation)]
        if not self.jointly:
            total = _summed(parts)
        elif len(picks) == 1 and (self.thorough or not parts[0].shortfall[0]):
            total = parts[0]
        else:
            total = self._together(picks)
        return _valued(singles, picks, total)

    def _together(self, picks: Picks) -> Valuation:
        goal = replace(self.goal, effort=JUDGING, thorough=True)
        scorer = goal.scorer(self.request.belief, self.request.seed)
        total = scorer.together([pick.action for pick in picks])
        self.invalid = max(self.invalid, scorer.most_invalid)
        return total

    def evaluate(self, singles: Choice, picks: Picks) -> Design:
        costs = np.array([pick.cost for pick in picks])
        singles = replace(singles, costs=costs, utility=ranking_of(singles.estimate, costs))
        if not self.jointly:
            return super().evaluate(singles, picks)
        assert isinstance(singles.estimate, Valuation)
        total = singles.estimate if len(picks) == 1 else self._together(picks)
        self._warn(picks, ())
        return _valued(singles, picks, total)

    def _warn(self, picks: Picks, terms: Sequence[Estimate]) -> None:
        """A saturated `mi` needs no warning, since the picks do not rest on it."""
        warn_invalid(self.invalid, len(self.request.belief.particles.flat))


def _valued(singles: Choice, picks: Picks, total: Valuation) -> Design:
    mi, se, saturated = float(total.mi[0]), float(total.mi_se[0]), bool(total.saturated[0])
    return Design(singles, tuple(picks), mi, se, saturated=saturated, valuation=total)


def _summed(terms: Sequence[Valuation]) -> Valuation:
    """A fantasy that leaves the decision open does so for every pick, so the errors add."""

    def total(name: str) -> np.ndarray:
        return np.asarray(np.sum([getattr(term, name) for term in terms], axis=0))

    sums = {x: total(x) for x in ("mi", "mi_se", "value", "promise", "shortfall", "saturation")}
    return replace(terms[0].condensed(), unseen=total("se"), **sums)
