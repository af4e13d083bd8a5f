"""The exchange algorithm (Fedorov 1972): fill a design greedily, then swap runs while that gains.

Greedy choice alone can be far from the best where runs are worth more together than apart, as a
treated run and its control are. Even swaps of one run end at a local optimum. So where steps are
cheap, a few runs are replaced at random and the swaps start again (iterated local search).

No swap of one run can change an input that a whole plot shares, so such plots are replaced whole.

With costs, a swap must raise both what that run adds per unit cost, and the design's information
per unit cost.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pandas as pd

from pymc_infoplan.criteria.objective import Objective
from pymc_infoplan.space.rules import Menu, Pick, Picks
from pymc_infoplan.valuation.valuer import ExchangeValuer, Pool

WORTHWHILE = 0.002
"""A swap must raise a run's utility by this share."""
MAX_PASSES = 8
NOISY_SWAPS = 48
"""With noisy gains, swaps help only a small design, so no more than this many are tried."""
MAX_FRUITLESS = 40
"""The random restarts in a row that may fail to gain."""
PLOT_RESTARTS = 32
"""The most restarts with whole plots."""
FEWER = 0.75
"""The share of its groups that a more concentrated design keeps."""
PER_COST = Objective()
"""A criterion with another objective has no back end from which runs can be removed."""
RULE_WORK = 3000
"""The microseconds that are charged for a call of the user's functions."""
OTHER_SETTINGS = 3
"""How many other settings of its shared inputs a whole plot is tried at, in one pass."""

Choose = Callable[["Draft", np.ndarray, np.ndarray], int | None]
"""Gives the place of a draft's next run, from the free places and their costs."""


@dataclass(frozen=True, eq=False)
class Draft:
    """Some picks from a menu, in an order in which each is allowed."""

    menu: Menu
    pool: Pool
    picks: tuple[Pick, ...]

    @classmethod
    def of(cls, valuer: ExchangeValuer, menu: Menu, picks: Picks) -> "Draft":
        places = [menu.place(pick) for pick in picks]
        return cls(menu, valuer.pool(menu.offered.columns, places), tuple(picks))

    @property
    def is_full(self) -> bool:
        """Whether it has all its runs, or as many as its pool can value."""
        return len(self.picks) == self.menu.rules.size or self.pool.is_spent

    @property
    def is_noisy(self) -> bool:
        return self.pool.valuer.is_noisy

    @property
    def value(self) -> float:
        """The value per unit cost."""
        return self.pool.total / self._cost

    @property
    def _cost(self) -> float:
        return sum(pick.cost for pick in self.picks)

    def beats(self, other: "Draft", share: float) -> bool:
        """Return whether this draft is better by more than a share of what is at stake."""
        margin = (share * other.pool.stake + 1e-12 * other.pool.total) / other._cost
        return self.value > other.value + margin

    def _with(self, pick: Pick) -> "Draft":
        return Draft(self.menu, self.pool.added(self.menu.place(pick)), (*self.picks, pick))

    def _without(self, pick: Pick) -> "Draft":
        others = tuple(x for x in self.picks if x is not pick)
        return Draft(self.menu, self.pool.removed(self.menu.place(pick)), others)

    def _best(self, free: np.ndarray, costs: np.ndarray) -> int:
        among = np.flatnonzero(free)
        utility = PER_COST.weighed(*self.pool.gains_of(among), costs[among], costs[among].max())
        return int(among[np.argmax(utility)])

    def filled(self) -> "Draft":
        """Add the best runs, until the batch is full or nothing is allowed."""
        # Looking for dead ends is slow, and matters only if there is one. A noisy pool may stop
        # before it shows.
        hasty = self if self.is_noisy else self._filled(Draft._best)
        if hasty.is_full or not (self.is_noisy or self.menu.has_dead_ends):
            return hasty
        careful = self._filled(Draft._best_with_way_on)
        return careful if careful.is_full else max(careful, hasty, key=lambda x: len(x.picks))

    def _best_with_way_on(self, free: np.ndarray, costs: np.ndarray) -> int | None:
        return self.menu.choose(self.picks, free, partial(self._best, costs=costs))

    def _filled(self, choose: Choose, among: np.ndarray | bool = True) -> "Draft":
        """Add runs from some of the candidates, until the batch is full or none is allowed."""
        draft = self
        while not draft.is_full:
            free, costs = self.menu.offer(draft.picks)
            free &= among
            if not free.any() or (place := choose(draft, free, costs)) is None:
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
        free = Draft(menu.blind(), self.pool, self.picks).filled()
        if greedy.is_full and not free.beats(greedy, WORTHWHILE):
            return greedy
        wanted, sweeps = (
            [menu.place(x) for x in free.improved().picks if not x.explored],
            menu.sweeps(),
        )
        drafts = [self._offered(sorted(wanted, key=key.__getitem__)).filled() for key in sweeps]
        if not any(draft.is_full for draft in [greedy, *drafts]):
            drafts = [self._filled(partial(_lowest, key)) for key in sweeps]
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
        old = self.menu.place(pick)
        free, costs = self.menu.offer([x for x in self.picks if x is not pick])
        if not free[old]:  # later picks rest on it
            return self
        rest = self._without(pick)
        among = np.flatnonzero(free)
        gains, floor = rest.pool.gains_of(among)
        utility = PER_COST.weighed(gains, floor, costs[among], costs[among].max())
        both = [np.argmax(utility), np.searchsorted(among, old)]
        new, utility = int(among[both[0]]), utility[both]
        values = (rest.pool.total + gains[both]) / (rest._cost + costs[among[both]])
        if utility[0] > (1 + WORTHWHILE) * utility[1] and values[0] > (1 + 1e-12) * values[1]:
            return rest._with(self.menu.pick(new, costs[new]))
        return self

    def _worth_swapping(self) -> Picks:
        """Return the picks that a swap may improve.

        Most swaps gain nothing. Where whole plots leave each run few rivals, one look shows that.
        """
        menu, picks = self.menu, self.picks
        if menu.rules.see_picks or menu.tally is None or not menu.tally.plots:
            return picks
        places = np.array([menu.place(pick) for pick in picks])
        # Runs of one cell leave the same rivals, unless candidates are used up.
        kinds = menu.tally.cells[menu.rows[places]] if menu.rules.first.repeat else places
        offered = {}
        for kind, pick in dict(zip(kinds, picks, strict=True)).items():
            free, costs = menu.offer([x for x in picks if x is not pick])
            offered[kind] = np.flatnonzero(free)
        rivals = [np.append(x, offered[kind]) for x, kind in zip(places, kinds, strict=True)]
        among = np.array([np.resize(x, max(map(len, rivals))) for x in rivals])
        if (gains := self.pool.gains_without(places, among)) is None:
            return picks
        rates = gains / costs[among]
        hopes = rates.max(axis=1) - (1 + WORTHWHILE) * rates[:, 0]
        return [picks[i] for i in np.argsort(-hopes) if hopes[i] > 0]

    def _plots(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the candidates (A,) in each whole plot that has runs, and all their settings."""
        for plots, settings in self.menu.tally.plots if self.menu.tally else ():
            for plot in np.unique(plots[[pick.index for pick in self.picks]]):
                yield plots[self.menu.rows] == plot, settings[self.menu.rows]

    def _emptied(self, among: np.ndarray) -> "Draft":
        """Remove the runs at some candidates, but none that was left to chance."""
        inside = [x for x in self.picks if among[self.menu.place(x)] and not x.explored]
        return reduce(Draft._without, inside, self)

    def _reset(self, plot: np.ndarray, settings: np.ndarray) -> "Draft":
        """Fill a whole plot anew at other settings, and return the best draft."""
        rest = self._emptied(plot)
        free, costs = self.menu.offer(rest.picks)
        held = [settings[place] for place in map(self.menu.place, self.picks) if plot[place]]
        free &= plot & ~np.isin(settings, held)
        drafts = [self]
        while free.any() and len(drafts) <= OTHER_SETTINGS:
            setting = settings == settings[rest._best(free, costs)]
            free &= ~setting
            draft = rest._filled(Draft._best, plot & setting)
            # Greedy runs would compare badly with the present ones, which have had their swaps.
            drafts.append(reduce(Draft._swapped, draft.picks[len(rest.picks) :], draft))
        full = [draft for draft in drafts if len(draft.picks) == len(self.picks)]
        best = max(full, key=lambda draft: draft.value)
        return best if best.beats(self, 1e-6) else self

    def improved(self, passes: int = MAX_PASSES) -> "Draft":
        """Swap runs and reset whole plots, until that gains next to nothing."""
        draft = self._exchanged(passes)
        for _ in range(min(passes, 1) if self.is_noisy else passes):
            before = draft
            for plot, settings in before._plots():
                draft = draft._reset(plot, settings)
            draft = before._or_better(draft)
            if draft is before:
                break
            draft = draft._exchanged(passes)
        return draft

    def _exchanged(self, passes: int = MAX_PASSES) -> "Draft":
        """Swap each run for the best in its place, until a pass gains next to nothing."""
        draft, settled = self, set[int]()
        if self.is_noisy:
            passes = min(passes, NOISY_SWAPS // len(self.picks))
        for _ in range(passes):
            before = draft
            for pick in before._worth_swapping():
                if not pick.explored and pick.index not in settled:
                    draft, old = draft._swapped(pick), draft
                    settled = settled | {pick.index} if draft is old else set()
            if not draft.beats(before, WORTHWHILE / 10):
                break
        return self._or_better(draft)

    def _or_better(self, draft: "Draft") -> "Draft":
        """Return an improved draft, if it is still so in an order that the user's rules allow."""
        if draft is self or not self.menu.rules.see_picks:
            return draft
        if (ordered := self.menu.in_order(draft.picks)) is None:
            return self
        return max(self, Draft(self.menu, draft.pool, tuple(ordered)), key=lambda x: x.value)

    def restarted(self, work: float, rng: np.random.Generator) -> "Draft":
        """Try random restarts, for about `work` microseconds. Runs must cost alike."""
        best, rules, fruitless = self, self.menu.rules, 0
        step = self.pool.work + RULE_WORK * rules.see_picks
        free, costs = self.menu.offer(())
        if self.is_noisy or np.ptp([*costs[free], *(pick.cost for pick in self.picks)]) > 0:
            return self
        count = int(work / (step * (4 * rules.size + 8)))
        if rules.plots and not rules.see_picks:  # most swaps are screened out
            count = min(int(work / (step * 8)), PLOT_RESTARTS)
        for _ in range(count):
            draft = best._shaken(rng)._filled(lambda _, free, costs: any_of(rng, free))
            fruitless += 1
            if draft.is_full and (not rules.see_picks or self.menu.in_order(draft.picks)):
                draft = draft._exchanged()
                if draft.beats(best, 1e-6):
                    best, fruitless = draft, 0
            if fruitless == MAX_FRUITLESS:
                break
        return best.improved() if rules.plots and best is not self else best

    def _shaken(self, rng: np.random.Generator) -> "Draft":
        """Remove some runs at random: all, a few, or those of one or two whole plots."""
        movable = [pick for pick in self.picks if not pick.explored]
        if rng.random() < 0.25:
            return reduce(Draft._without, movable, self)
        plots = [plot for plot, _ in self._plots()]
        if plots and rng.random() < 0.5:
            return reduce(Draft._emptied, rng.permutation(plots)[: rng.integers(1, 3)], self)
        places = rng.permutation(len(movable))[: rng.integers(2, 5)]
        return reduce(Draft._without, [movable[place] for place in places], self)

    def concentrated(self) -> "Draft":
        """Try fewer groups with more runs in each, if such runs are worth more than they seem."""
        groups = self.pool.groups()
        if groups is None:
            return self

        def value(draft: Draft) -> float:
            return draft.pool.corrected_total() / draft._cost

        explored = tuple(pick for pick in self.picks if pick.explored)
        used = pd.Series(groups[list(map(self.menu.place, self.picks))]).value_counts().index
        empty = self.pool
        for pick in self.picks:
            empty = empty if pick.explored else empty.removed(self.menu.place(pick))
        best, highest, count = self, value(self), len(used)
        while count := int(count * FEWER):
            menu = self.menu.barring(self.menu.rows[~np.isin(groups, used[:count])])
            if menu.capacity(explored) < len(self.picks) - len(explored):
                break
            draft = Draft(menu, empty, explored).filled()
            if not draft.is_full:
                break
            draft = draft.improved(2)
            if (new := value(draft)) < 0.97 * highest:
                break
            if new > highest:
                best, highest = draft, new
        return best


def _lowest(key: np.ndarray, draft: Draft, free: np.ndarray, costs: np.ndarray) -> int:
    return int(np.argmin(np.where(free, key, np.inf)))


def any_of(rng: np.random.Generator, free: np.ndarray) -> int:
    """Return a random one of the free places."""
    return int(rng.choice(np.flatnonzero(free)))
