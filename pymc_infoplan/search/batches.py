"""Choose a run or a batch, or score a given one.

A batch is chosen among finalists: what the searches find, an evenly spread design, and mixtures of
these. They are compared on simulations that no search has seen, and the winner's figure comes from
yet others.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import key, take
from pymc_infoplan.errors import NoActionLeft
from pymc_infoplan.estimators.estimate import paired_se
from pymc_infoplan.search.choice import Choice
from pymc_infoplan.search.design import Design, actions_of
from pymc_infoplan.search.greedy import greedy_batches
from pymc_infoplan.search.mixtures import Mixer
from pymc_infoplan.search.pools import DesignSearch
from pymc_infoplan.search.spaces import Space
from pymc_infoplan.space.quotas import levels_of
from pymc_infoplan.space.rules import Pick, Picks
from pymc_infoplan.space.tables import Table
from pymc_infoplan.valuation import checks
from pymc_infoplan.valuation.policy import BackEnds, Verdict
from pymc_infoplan.valuation.valuer import ExchangeValuer, Valuer

MAX_BATCH = 1536
EXAMPLES = 16
"""How many candidates show what kind of problem this is."""
RANKED, OWN_RANKED = 32, 4
"""Single runs are compared at so many of the particles' best, and of the approximation's."""


def choose(space: Space, back_ends: BackEnds) -> Design:
    """Return the best run or batch that is found."""
    if space.rules.size == 1:
        choice, pick, verdict = best_single(space, back_ends)
        return Design.of(back_ends, choice, [pick], verdict)
    finalists = _Finalists(space, back_ends)
    picks = finalists.best()
    verdict = back_ends.judge(actions_of(picks))
    singles, picks = finalists.singles.including(picks, finalists.valuer)
    return Design.of(back_ends, _with_gap(singles, verdict), picks, verdict)


def best_batch(space: Space, back_ends: BackEnds) -> Picks:
    """Return the best batch that is found, without its figures."""
    return _Finalists(space, back_ends).best()


def best_single(space: Space, back_ends: BackEnds) -> tuple[Choice, Pick, Verdict]:
    """Return the scored candidates, the best of them, and its figure."""

    def search(valuer: Valuer) -> tuple[Choice, Pick, Verdict] | None:
        choice, pick = space.best(valuer, valuer.objective, ())
        own = choice.estimate.take(np.array([choice.index]))
        verdict = back_ends.single(valuer, pick.action, own)
        return None if verdict is None else (_with_gap(choice, verdict), pick, verdict)

    return back_ends.with_singles(lambda: space.some(EXAMPLES), search)


def evaluate(table: Table, picks: Picks, back_ends: BackEnds) -> Design:
    """Return the design in which each row of the table is one of the picks."""
    # Replicates are scored once.
    codes = levels_of(table.columns, list(table.columns))
    first = np.unique(codes, return_index=True)[1]
    distinct = Table(take(table.columns, first), table.labels[first])
    some = take(distinct.columns, slice(None, None, -(-len(first) // EXAMPLES)))
    valuer = back_ends.singles(some, len(picks))
    verdict = back_ends.figure(actions_of(picks))
    estimate, objective = valuer.gains(distinct.columns).take(codes), valuer.objective
    costs = np.array([pick.cost for pick in picks])
    p_best = partial(objective.p_best, estimate, costs, costs.max())
    utility = objective.ranking(estimate, costs)
    singles = Choice(table, estimate, costs, utility, p_best, 0, valuer.method)
    return Design.of(back_ends, _with_gap(singles, verdict), picks, verdict)


def _with_gap(singles: Choice, verdict: Verdict) -> Choice:
    """Return single scores whose errors, if they are Gaussian, hold the gap that was measured."""
    if singles.method != "gaussian":
        return singles
    estimate = singles.estimate
    unseen = np.hypot(estimate.unseen, verdict.gap * estimate.value)
    return replace(singles, estimate=replace(estimate, unseen=unseen))


class _Finalists:
    """The search for one batch."""

    def __init__(self, space: Space, back_ends: BackEnds) -> None:
        self.space = space
        self.back_ends = back_ends
        self.some = space.some(EXAMPLES)

    @cached_property
    def valuer(self) -> Valuer:
        return self.back_ends.singles(self.some, self.space.rules.size)

    @cached_property
    def singles(self) -> Choice:
        """The candidates, each scored on its own."""
        return self.space.scored(self.valuer)

    def best(self) -> Picks:
        back_ends, size = self.back_ends, self.space.rules.size
        approximate, verdict, missed = None, None, 1.0
        with back_ends.trying_gaussian():
            valuer = back_ends.gaussian().for_search(self.space.some(64), self.space.count, size)
            picks = self._exchanged(valuer)
            verdict, missed = back_ends.check(actions_of(picks)), self._overlooked(picks)
            approximate = picks
        if approximate is None:
            return self._best_of(self._by_particles(None, missed), None)
        if back_ends.question.method == "gaussian":
            return approximate
        if back_ends.stands(verdict, missed, self.some, size):
            return self._best_of([approximate], verdict)
        return self._best_of([approximate, *self._by_particles(approximate, missed)], None)

    def _exchanged(self, valuer: ExchangeValuer) -> Picks:
        with progress("Planning", 1.0, valuer.question.belief.settings.progressbar) as advance:
            search = DesignSearch(valuer, self.space.rules, self.space.rng, advance)
            return self.space.exchanged(search)

    def _overlooked(self, picks: Picks) -> float:
        """Return the share by which particles score some single run above the approximation."""
        if self.valuer.method == "gaussian":
            return 0.0
        # The approximation's own first runs set its scale, and may be none of the particles' best.
        singles, own = self.singles.including(picks[:OWN_RANKED], self.valuer)
        rows = np.argsort(-singles.utility, kind="stable")[:RANKED]
        rows = np.union1d(rows[singles.utility[rows] > -np.inf], [pick.index for pick in own])
        approximate = self.back_ends.gaussian().rough_gains(take(singles.table.columns, rows))
        return checks.overlooked(approximate, singles.estimate.take(rows))

    def _by_particles(self, approximate: Picks | None, missed: float) -> list[Picks]:
        """Return designs from particles. Beside an `approximate` one they may be short or none."""
        space, back_ends, size = self.space, self.back_ends, self.space.rules.size
        first: Picks = ()
        # A dead end of one search is no failure, while another has filled the batch or may do so.
        with suppress(NoActionLeft):
            if (valuer := back_ends.reweighting(space.count)) is not None:
                first = self._exchanged(valuer)
                if approximate or len(first) == size:
                    return [first]
        if approximate and not back_ends.searches_by_fantasies(self.some, size, missed):
            return []
        with suppress(*[NoActionLeft] * bool(approximate)):
            parts = space.settings(self.singles, first) if space.rules.shared else [space]
            return greedy_batches(parts, back_ends.fantasies_for(size), first)
        return []

    def _best_of(self, found: list[Picks], verdict: Verdict | None) -> Picks:
        """Return the best of some designs, an even one and their mixtures.

        The first design is complete. If there is a `verdict` on it, its method is trusted.
        """
        back_ends, size = self.back_ends, self.space.rules.size
        if not back_ends.question.belief.problem.independent_runs:
            return found[0]  # each run of each finalist would need an update of every fantasy
        mixer = Mixer(self.space, found[0], found[1:])
        leader, *others = mixer.designs
        # A design that a search left short is filled up from the leader.
        searched = [found[0], *(mixer.batch(rows + mixer.shuffled(leader)) for rows in others)]
        if not mixer.explored:
            searched += [picks for picks in found[1:] if len(picks) == size]
        plain = [mixer.batch(mixer.even), mixer.batch(mixer.even[::2] + mixer.shuffled(leader))]
        designs = _distinct([*searched, *plain])
        if len(designs) == 1:
            return found[0]

        method = "particles" if verdict is None else verdict.method
        figures = back_ends.compared(list(map(actions_of, designs)), method)
        costs = np.array([sum(pick.cost for pick in picks) for picks in designs])
        values = np.array([figure.value[0] for figure in figures])
        # A search has reasons for its design, so a rival must be better by more than noise.
        if method == "particles":
            values -= [paired_se(figures[0], figure) / 2 for figure in figures]
        net = back_ends.question.criterion.objective.net(values, costs)
        # A plain design must not win by holding runs that cost nothing and teach nothing.
        count = len(_distinct(searched))
        net[count:][values[count:] < values[np.argmax(net[:count])]] = -np.inf
        return designs[int(np.argmax(net))]


def _distinct(designs: list[Picks | None]) -> list[Picks]:
    """Return the first of each design, in whatever order it has its runs."""
    found: dict[tuple[str, ...], Picks] = {}
    for picks in filter(None, designs):
        found.setdefault(tuple(sorted(map(key, actions_of(picks)))), picks)
    return list(found.values())
