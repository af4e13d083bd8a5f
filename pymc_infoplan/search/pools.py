"""Search a table or a Box for a whole design, by exchange within a pool of candidates.

A small table is its own pool. For a long one, or a Box, the pool is renewed in rounds: it keeps the
design, and takes in the candidates that would add most to it, or points near its runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.core.progress import Advance
from pymc_infoplan.core.runs import action_at, take
from pymc_infoplan.errors import NoActionLeft
from pymc_infoplan.search.exchange import OTHER_SETTINGS, Draft, any_of
from pymc_infoplan.space.box import Ranges
from pymc_infoplan.space.quotas import levels_of
from pymc_infoplan.space.rules import Menu, Pick, Picks, Rules, dead_end
from pymc_infoplan.space.tally import in_plots
from pymc_infoplan.valuation.valuer import ExchangeValuer

BOX_POOL = 256
PLOT_SETTINGS = 4
"""At how many settings of its shared inputs an empty whole plot has points in a pool."""
SCREENED = 16
"""For each place in a pool, this many candidates of a long table are looked at in one round."""
MAX_ROUNDS, NOISY_ROUNDS = 60, 1
RESTART_WORK = 400_000
"""About how many microseconds are spent on random restarts."""
FINALISTS = 3
"""The values of the shared inputs that get a full search."""
PATIENCE, SETTLED = 3, 1e-4
"""Rounds end when so many of them gain less than this share."""


@dataclass(frozen=True, eq=False)
class DesignSearch:
    """`start` is the valuer before the batch."""

    start: ExchangeValuer
    rules: Rules
    rng: np.random.Generator
    advance: Advance
    """Takes each further share of the work that is done."""

    def in_table(self, menus: Sequence[Menu]) -> Draft:
        """Return the best design from any one of the menus."""
        explored, drafts = self._explored_count(), []
        for menu in menus:
            draft = self._from_table(menu, self._explored(menu, explored))
            if draft.is_full:
                drafts.append(
                    (draft.improved().restarted(RESTART_WORK / len(menus), self.rng), menu)
                )
                drafts = sorted(drafts, key=lambda x: -x[0].value)[:FINALISTS]
            self.advance(0.5 / len(menus))
        if not drafts:
            raise dead_end(self.rules, len(draft.picks))
        finalists = []
        for draft, menu in drafts:
            latest, rounds = [draft], 0
            while self._is_long(menu) and not self.settled(latest, rounds):
                draft = self._from_table(menu, draft.picks, draft).improved()
                latest, rounds = [*latest[-PATIENCE:], draft], rounds + 1
            finalists.append(draft.restarted(RESTART_WORK / 2 * (len(menus) > 1), self.rng))
            self.advance(0.5 / len(drafts))
        return max(finalists, key=lambda draft: draft.value)

    def _explored_count(self) -> int:
        return int(self.rng.binomial(self.rules.size, self.rules.first.explore))

    def _explored(self, menu: Menu, count: int) -> list[Pick]:
        """Return the picks that are left to chance. The others are planned around them."""
        picks: list[Pick] = []
        for _ in range(count):
            free, costs = menu.offer(picks)
            if (place := menu.choose(picks, free, partial(any_of, self.rng))) is not None:
                picks.append(menu.pick(place, costs[place], explored=True))
        return picks

    def _is_long(self, menu: Menu) -> bool:
        return bool(
            menu.possible[menu.rows].sum() > max(self.start.whole_table, 2 * self.rules.size)
        )

    def _from_table(self, menu: Menu, picks: Picks, last: Draft | None = None) -> Draft:
        """Return these picks in a new pool, and as many more as are allowed."""
        while True:
            rows = menu.rows[menu.possible[menu.rows]]
            if self._is_long(menu):
                rows = self._promising(menu, rows, picks, last)
            draft = Draft.of(self.start, menu.narrowed(rows), picks)
            last = draft.started() if last is None else draft.filled()
            if last.is_full or not self._is_long(menu) or len(last.picks) == len(picks):
                return last
            picks = last.picks

    def _promising(
        self, menu: Menu, rows: np.ndarray, picks: Picks, last: Draft | None
    ) -> np.ndarray:
        """Return the picks, and from each cell of the quotas the candidates that would add most."""
        free, costs = (x[np.searchsorted(menu.rows, rows)] for x in menu.offer(picks))
        if len(picks) < self.rules.size and picks:
            rows, costs = rows[free], costs[free]
        some = self.rng.permutation(len(rows))[: SCREENED * self.start.capacity]
        rows, costs, kept = rows[some], costs[some], [pick.index for pick in picks]
        if not len(rows):
            return np.array(kept)
        now = self.start if last is None else last.pool.valuer
        utility = now.gains(take(menu.table.columns, rows)).value / costs
        # The very best are neighbours, so half of the pool is drawn at random.
        count = max(self.start.capacity // 4, self.rules.size)
        cells = np.zeros(len(rows)) if menu.tally is None else menu.tally.cells[rows]
        ranks = pd.Series(-utility).groupby(cells).rank(method="first").to_numpy()
        return np.concatenate(
            [kept, rows[np.lexsort([-utility, ranks])[:count]], rows[:count]]
        ).astype(int)

    def in_box(self, box: Ranges, landmarks: np.ndarray) -> Draft:
        """Return the best design, whose menu holds the last pool."""
        explored, found, failure = self._explored_count(), [], None
        settings = self.rules.settings(box, self.rng)
        for values in settings:
            try:
                found.append((BoxDraft(self, box.fixed(values), explored, landmarks), values))
            except NoActionLeft as error:
                failure = error
            self.advance(0.3 / len(settings))
        if not found:
            assert failure is not None
            raise failure
        finalists = sorted(found, key=lambda x: -x[0].draft.value)[:FINALISTS]
        for design, values in finalists:
            design.refine(0.7 / len(finalists))
            if any(name in box.axes for name in values) and not self.start.is_noisy:
                design.move_shared(box, values)
                design.refine(0)
            if self.rules.plots and not self.start.is_noisy:
                design.recombine()
                design.refine(0)
        return max((design.draft for design, _ in finalists), key=lambda draft: draft.value)

    def settled(self, latest: Sequence[Draft], rounds: int) -> bool:
        """Return whether to stop after some rounds, given the last few drafts."""
        if rounds >= (NOISY_ROUNDS if self.start.is_noisy else MAX_ROUNDS):
            return True
        return len(latest) == PATIENCE + 1 and not latest[-1].beats(latest[0], SETTLED)


class BoxDraft:
    """A design in a Box, with the points `unit` of its pool in the unit cube."""

    def __init__(
        self, search: DesignSearch, box: Ranges, explored: int, landmarks: np.ndarray
    ) -> None:
        self.search, self.box, self.rules, self.rng = search, box, search.rules, search.rng
        self.count = min(BOX_POOL, search.start.capacity)
        region = self.rules.region(box, ())
        self.unit = region.sample(max(self.count, 2 * self.rules.size), self.rng)
        picks: Picks = search._explored(Menu(region.table(self.unit), self.rules), explored)
        corners = np.round(self.rng.random((self.count // 4, box.dimensions)))
        self.draft = self._pooled(picks, np.concatenate([self.unit, corners, landmarks])).started()
        while not self.draft.is_full:
            picks = self.draft.picks
            try:
                more = self.rules.region(box, picks).sample(BOX_POOL, self.rng)
            except NoActionLeft:
                raise dead_end(self.rules, len(picks)) from None
            self.draft = self._pooled(picks, more).filled()
            if len(self.draft.picks) == len(picks):
                raise dead_end(self.rules, len(picks))
        self.draft = self.draft.improved().restarted(RESTART_WORK / 4, self.rng)

    def _menu(
        self, box: Ranges, picks: Picks, more: np.ndarray
    ) -> tuple[np.ndarray, Menu, list[Pick]]:
        """Return the distinct points of the picks and `more`, their menu, and the picks in it."""
        unit = box.nearest(np.concatenate([self.unit[[pick.index for pick in picks]], more]))
        codes = levels_of(box.at(unit), box.names)
        unit = unit[np.unique(codes, return_index=True)[1]]
        menu = Menu(self.rules.region(box, ()).table(unit), self.rules)
        return (
            unit,
            menu,
            [menu.pick(i, x.cost, x.explored) for i, x in zip(codes, picks, strict=False)],
        )

    def _for_plots(self, picks: Picks, points: np.ndarray) -> np.ndarray:
        """Return points at their plots' settings, and copies of the picks at other settings."""
        box, own = self.box, self.unit[[pick.index for pick in picks]]

        def aligned(held: np.ndarray, unit: np.ndarray, settings: int) -> np.ndarray:
            unit = np.concatenate([held, unit])
            for plots in self.rules.plots:
                sources = in_plots(box.at(unit), len(held), plots, settings)
                unit = np.where(box.axes_of(plots.names), unit[sources], unit)
            return unit[len(held) :]

        found = [aligned(own, self.rng.permutation(points), PLOT_SETTINGS)]
        # Plots that cross, as rows and columns do, can only be reset one kind at a time.
        for plots in self.rules.plots * (OTHER_SETTINGS if picks else 0):
            steps = 10 ** self.rng.uniform(-2, 0.3, (len(own), 1)) * self.rng.normal(size=own.shape)
            found.append(aligned(own[:0], own + box.axes_of(plots.names) * steps, 1))
        return np.concatenate(found)

    def _pooled(self, picks: Picks, more: np.ndarray) -> Draft:
        if self.rules.plots:
            more = self._for_plots(picks, more)
        return self._drafted(picks, more)

    def _drafted(self, picks: Picks, more: np.ndarray) -> Draft:
        self.unit, menu, picks = self._menu(self.box, picks, more)
        # The model need not hold where the rule allows no run.
        rows = menu.offer(())[0] | menu.offer(picks)[0] | menu.offer(picks[::2])[0]
        rows[[pick.index for pick in picks]] = True
        return Draft.of(self.search.start, menu.narrowed(np.flatnonzero(rows)), picks)

    def refine(self, share: float) -> None:
        """Exchange with points near the runs, until that gains no more."""
        latest, rounds = [self.draft], 0
        while not self.search.settled(latest, rounds):
            self.draft = self._pooled(self.draft.picks, self._near()).improved(1)
            latest, rounds = [*latest[-PATIENCE:], self.draft], rounds + 1
            self.search.advance(share / 2 ** ((rounds + 1) / 4) / 5)

    def recombine(self) -> None:
        """Search again among mixtures of the runs' coordinates.

        Whole plots split a pool into many small parts. A refined design shows the few values of
        each input that matter, so that each part can hold most of their combinations.
        """
        own = self.unit[[pick.index for pick in self.draft.picks]]
        sources = self.rng.integers(len(own), size=(2 * self.search.start.capacity, own.shape[1]))
        for plots in self.rules.plots:
            axes = np.flatnonzero(self.box.axes_of(plots.names))
            sources[:, axes] = sources[:, axes[:1]]
        mixtures = np.take_along_axis(own, sources, axis=0)
        self.draft = self._drafted(self.draft.picks, mixtures).restarted(RESTART_WORK, self.rng)

    def _near(self) -> np.ndarray:
        """Propose points: steps of many lengths, and single coordinates set anew."""
        rng, box, count = self.rng, self.box, max(self.count, 3 * self.rules.size)
        picks = np.unique([pick.index for pick in self.draft.picks])
        points = self.unit[np.resize(picks, count)]
        single = np.arange(box.dimensions) == rng.integers(box.dimensions, size=(count, 1))
        moving = (single | (rng.random(points.shape) < rng.random((count, 1)))) & (box.widths > 0)
        steps = 10 ** rng.uniform(-2.5, -0.5, (count, 1)) * rng.standard_normal(points.shape)
        anew = single & (rng.random((count, 1)) < 0.3)
        points = np.where(anew, rng.uniform(-0.3, 1.3, points.shape), points + moving * steps)
        return np.concatenate([points, box.spread(rng.random((count // 16, box.dimensions)))])

    def _try(self, box: Ranges) -> bool:
        """Move the design into a Box with other shared values, if it is allowed and no worse."""
        unit, menu, picks = self._menu(box, self.draft.picks, self.unit[:0])
        if (ordered := menu.in_order(picks)) is None:
            return False
        draft = Draft.of(self.search.start, menu, ordered)
        if better := not self.draft.beats(draft, 1e-9):
            self.box, self.unit, self.draft = box, unit, draft
        return better

    def move_shared(self, whole: Ranges, values: Mapping[str, Any]) -> None:
        """Move the shared inputs of all runs together, by ever shorter random steps."""
        names = [name for name in values if name in whole.axes]
        point = whole.locate(action_at(whole.example(), 0) | dict(values))
        assert point is not None
        count = 24 * min(sum(whole.bounds[name][0].size for name in names) + 1, 8)
        for scale in np.geomspace(0.3, 0.003, count):
            trial = whole.nearest(point + scale * self.rng.standard_normal((1, len(point))))
            moved = {name: whole.at(trial)[name][0] for name in names}
            if self._try(whole.fixed({**values, **moved})):
                point = trial[0]
