"""The exchange algorithm (Fedorov 1972): fill a design greedily, then swap runs while that gains.

Greedy choice alone can be far from the best where runs are worth more together than apart, as a
treated run and its control are. Even swaps of one run end at a local optimum. So where steps are
cheap, a few runs are replaced at random and the swaps start again (iterated local search).

With costs, a swap must raise both what that run adds per unit cost, and the design's information
per unit cost.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from pymc_infoplan.design.rules import Menu, Pick, Picks
from pymc_infoplan.design.utility import utility_of
from pymc_infoplan.goals.gaussian import Covariances
from pymc_infoplan.goals.ledger import Ledger

WORTHWHILE = 0.002
"""A swap must raise a run's utility by this share."""
MAX_PASSES = 8
MAX_FRUITLESS = 40
"""The random restarts in a row that may fail to gain."""
FEWER = 0.75
"""The share of its groups that a more concentrated design keeps."""
MINOR = 0.1
"""Spreads that make up less than this share of the information do not decide a design."""
RULE_WORK = 3000
"""The microseconds that are charged for a call of the user's functions."""


@dataclass(frozen=True, eq=False)
class Draft:
    """Some picks from a menu, in an order in which each is allowed."""

    menu: Menu
    ledger: Ledger
    picks: tuple[Pick, ...]

    @classmethod
    def of(cls, start: Covariances, menu: Menu, picks: Picks) -> "Draft":
        places = [menu.place(pick) for pick in picks]
        return cls(menu, Ledger.of(start, start.rows(menu.offered.columns), places), tuple(picks))

    @property
    def is_full(self) -> bool:
        return len(self.picks) == self.menu.rules.size

    @property
    def value(self) -> float:
        """The information per unit cost."""
        return self.ledger.total / sum(pick.cost for pick in self.picks)

    def _with(self, pick: Pick) -> "Draft":
        return Draft(self.menu, self.ledger.added(self.menu.place(pick)), (*self.picks, pick))

    def _without(self, pick: Pick) -> "Draft":
        others = tuple(x for x in self.picks if x is not pick)
        return Draft(self.menu, self.ledger.removed(self.menu.place(pick)), others)

    def _best(self, costs: np.ndarray, free: np.ndarray) -> int:
        utility = utility_of(*self.ledger.gains, costs, costs[free].max())
        return int(np.argmax(np.where(free, utility, -np.inf)))

    def filled(self, choose: Callable[[np.ndarray], int] | None = None) -> "Draft":
        """Add the best runs, or those chosen, until the batch is full or nothing is allowed."""
        draft = self
        while not draft.is_full:
            free, costs = self.menu.offer(draft.picks)
            if choose is None:
                place = self.menu.choose(draft.picks, free, partial(draft._best, costs))
            else:  # a dead end costs less than looking ahead
                place = choose(free) if free.any() else None
            if place is None:
                break
            draft = draft._with(self.menu.pick(place, costs[place]))
        return draft

    def started(self) -> "Draft":
        """Fill the batch, under a rule that may punish greedy picks, as one that only goes up does.

        The best design without that rule is offered to it, sorted by each input in turn. Against a
        dead end, such as a running total, the picks are taken from one end of each input.
        """
        greedy, menu = self.filled(), self.menu
        if not callable(menu.rules.first.allowed):
            return greedy
        free = Draft(menu.blind(), self.ledger, self.picks).filled()
        if greedy.is_full and greedy.value >= (1 - WORTHWHILE) * free.value:
            return greedy
        wanted, sweeps = (
            [menu.place(x) for x in free.improved().picks if not x.explored],
            menu.sweeps(),
        )
        drafts = [self._offered(sorted(wanted, key=key.__getitem__)).filled() for key in sweeps]
        if not any(draft.is_full for draft in [greedy, *drafts]):
            drafts = [self.filled(partial(_lowest, key)) for key in sweeps]
        full = sorted((draft for draft in drafts if draft.is_full), key=lambda x: -x.value)
        finalists = [draft.improved() for draft in [greedy, *full[:1]] if draft.is_full]
        return max(finalists, key=lambda draft: draft.value, default=greedy)

    def _offered(self, places: list[int]) -> "Draft":
        """Add those of some candidates that are allowed in their turn."""
        draft = self
        for place in places:
            free, costs = self.menu.offer(draft.picks)
            if free[place] and not draft.is_full:
                draft = draft._with(self.menu.pick(place, costs[place]))
        return draft

    def _swapped(self, pick: Pick) -> "Draft":
        rest, old = self._without(pick), self.menu.place(pick)
        free, costs = self.menu.offer(rest.picks)
        if not free[old]:  # later picks rest on it
            return self
        new, (gains, floor) = rest._best(costs, free), rest.ledger.gains
        both = [new, old]
        utility = utility_of(gains[both], floor[both], costs[both], costs[free].max())
        values = (rest.ledger.total + gains[both]) / (sum(x.cost for x in rest.picks) + costs[both])
        if utility[0] > (1 + WORTHWHILE) * utility[1] and values[0] > (1 + 1e-9) * values[1]:
            return rest._with(self.menu.pick(new, costs[new]))
        return self

    def improved(self, passes: int = MAX_PASSES) -> "Draft":
        """Swap each run for the best in its place, until a pass gains next to nothing."""
        draft, settled = self, set[int]()
        for _ in range(passes):
            before = draft
            for pick in before.picks:
                if not pick.explored and pick.index not in settled:
                    draft, old = draft._swapped(pick), draft
                    settled = settled | {pick.index} if draft is old else set()
            if not draft.value > (1 + WORTHWHILE / 10) * before.value:
                break
        if draft is self or not self.menu.rules.see_picks:
            return draft
        if (ordered := self.menu.in_order(draft.picks)) is None:
            return self
        return max(self, Draft(self.menu, draft.ledger, tuple(ordered)), key=lambda x: x.value)

    def restarted(self, work: float, rng: np.random.Generator) -> "Draft":
        """Try random restarts, for about `work` microseconds. Runs must cost alike."""
        best, rules, fruitless = self, self.menu.rules, 0
        step = self.ledger.work + RULE_WORK * rules.see_picks
        free, costs = self.menu.offer(())
        if np.ptp([*costs[free], *(pick.cost for pick in self.picks)]) > 0:
            return self
        for _ in range(int(work / (step * (4 * rules.size + 8)))):
            draft, movable = best, [pick for pick in best.picks if not pick.explored]
            count = len(movable) if rng.random() < 0.25 else rng.integers(2, 5)
            for place in rng.permutation(len(movable))[:count]:
                draft = draft._without(movable[place])
            draft, fruitless = draft.filled(partial(any_of, rng)), fruitless + 1
            if draft.is_full and (not rules.see_picks or self.menu.in_order(draft.picks)):
                draft = draft.improved()
                if draft.value > (1 + 1e-6) * best.value:
                    best, fruitless = draft, 0
            if fruitless == MAX_FRUITLESS:
                break
        return best

    def concentrated(self) -> "Draft":
        """Try fewer groups with more runs in each, if the target concerns a hierarchy's spread.

        A spread is learnt from groups that are measured well, which the linear gains of a `Ledger`
        do not show. So its designs for ever fewer groups are compared by their corrected gains.
        """
        start, rows = self.ledger.start, self.ledger.rows
        if start.spreads is None or not start.rank:
            return self
        if start.about_spreads(self.ledger.covariances) < MINOR * self.ledger.total:
            return self

        def value(draft: Draft) -> float:
            gains = start.mended(draft.ledger.covariances, np.zeros((2, 1)))[1].mean(axis=1)
            return (draft.ledger.total + gains[0] - gains[1]) / sum(x.cost for x in draft.picks)

        groups = start.spreads.groups(start.roots, rows)
        used = pd.Series(groups[list(self.ledger.picks)]).value_counts().index
        best, count = (value(self), self), len(used)
        while count := int(count * FEWER):
            kept = np.isin(groups, used[:count])
            explored = [pick for pick in self.picks if pick.explored]
            kept[[self.menu.place(pick) for pick in explored]] = True
            menu = self.menu.narrowed(self.menu.rows[kept])
            if menu.capacity() < len(self.picks):
                break
            places = [menu.place(pick) for pick in explored]
            draft = Draft(menu, Ledger.of(start, rows[..., kept], places), tuple(explored)).filled()
            if not draft.is_full or (new := value(draft := draft.improved(2))) < 0.97 * best[0]:
                break
            best = max(best, (new, draft), key=lambda pair: pair[0])
        return best[1]


def _lowest(key: np.ndarray, free: np.ndarray) -> int:
    return int(np.argmin(np.where(free, key, np.inf)))


def any_of(rng: np.random.Generator, free: np.ndarray) -> int:
    """Return a random one of the free places."""
    return int(rng.choice(np.flatnonzero(free)))
