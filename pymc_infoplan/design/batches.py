"""Choose a batch, or score a given one, by the method that suits the problem.

Particles are right for any model, but a batch needs fantasy posteriors, and a target of several
numbers needs conditional draws. Both cost as much as many updates. The Gaussian approximation costs
almost nothing, and is best just where they are dearest. So:

1. A single action is scored on particles, wherever that is quick.
2. Otherwise the approximation finds a design, and particles check its figure.
3. If they disagree, and the problem is small, particles choose. If they disagree grossly, or there
   is no approximation, particles choose however long that takes.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from pymc_infoplan.core.runs import Columns, take
from pymc_infoplan.design.approximation import Approximation, added_information, pool_size
from pymc_infoplan.design.box import Box, Ranges
from pymc_infoplan.design.deciding import Deciding
from pymc_infoplan.design.design import Design, Method, Request, is_small
from pymc_infoplan.design.greedy import Greedy, next_pick, warn_invalid
from pymc_infoplan.design.prediction_designs import approximation_for
from pymc_infoplan.design.rules import Menu, Picks
from pymc_infoplan.design.search import Choice
from pymc_infoplan.design.tables import Table
from pymc_infoplan.errors import NoActionLeft, NotGaussian, OptionError, warn
from pymc_infoplan.goals.decision import ValueOfInformation

MAX_BATCH = 1536
AGREED, GROSS = 0.1, 0.4
"""Relative gaps between the approximation and the particles."""
SMALL_BATCH = 24
"""Up to this size, particles choose for a small problem within seconds."""


def read_method(method: Any) -> Method | None:
    """Check the argument `method`."""
    if method is not None and not (isinstance(method, str) and method in get_args(Method)):
        raise OptionError(f"method must be 'particles', 'gaussian' or None; got {method!r}.")
    return method  # type: ignore[return-value]


def refuse_if_forced(method: Method | None, error: NotGaussian) -> None:
    """Raise if the user asked for an approximation that does not exist."""
    if method:
        raise OptionError(f"method='gaussian' cannot be used: {error}. Leave method out.") from None


def choose(
    request: Request, candidates: Table | Box, method: Method | None, rng: np.random.Generator
) -> Design:
    """Return the best batch that is found."""
    rules = request.rules
    whole = Menu(candidates, rules) if isinstance(candidates, Table) else Ranges.of(candidates)
    menus = whole.settings() if isinstance(whole, Menu) else []
    planning = Planning(request, whole, method, rng)

    def by_particles() -> Design:
        if isinstance(whole, Menu):
            return planning.greedy().choose(whole, menus)
        boxes = [whole.fixed(values) for values in rules.settings(whole, rng)]
        return planning.greedy().choose(whole, boxes)

    def by_approximation(approximation: Approximation) -> tuple[Picks, Menu | Choice]:
        own = rng.spawn(1)[0]
        if rules.size > 1:
            draft = approximation.search(whole, menus, own)
            return draft.picks, whole if isinstance(whole, Menu) else draft.menu
        explore = bool(own.random() < rules.first.explore)
        choice, pick = next_pick(approximation.scores(own), whole, request, (), explore)
        return [pick], choice

    if planning.is_quick():
        return by_particles()
    return planning.settled(pool_size(whole, menus), by_approximation, by_particles)


def evaluate(
    request: Request, table: Table, picks: Picks, method: Method | None, rng: np.random.Generator
) -> Design:
    """Return the design in which each row of the table is one of the picks."""
    menu = Menu(table, request.rules)
    planning = Planning(request, menu, method, rng)

    def by_particles() -> Design:
        greedy, found = planning.greedy(), None
        singles = greedy.singles(menu)
        if len(picks) > 1 and not request.pending:
            with suppress(NotGaussian):
                found = added_information(request, request.goal.subject(request.belief), picks)
        if found is None or found[1] > 0.1 * found[0]:
            return greedy.evaluate(singles, picks)
        return Design(singles, tuple(picks), *found)

    if planning.is_quick():
        return by_particles()
    return planning.settled(len(picks), lambda approximation: (picks, menu), by_particles, False)


class Planning:
    """The choice of a method for one request."""

    def __init__(
        self,
        request: Request,
        whole: Menu | Ranges,
        method: Method | None,
        rng: np.random.Generator,
    ) -> None:
        self.request, self.whole, self.method, self.rng = request, whole, method, rng
        self._greedy: Greedy | None = None

    def greedy(self) -> Greedy:
        if self._greedy is None:
            request, rng = self.request, self.rng
            deciding = isinstance(request.goal, ValueOfInformation)
            self._greedy = Deciding(request, self.whole, rng) if deciding else Greedy(request, rng)
        return self._greedy

    def _some(self, count: int) -> Columns:
        """Return some allowed candidates."""
        whole, rules = self.whole, self.request.rules
        if isinstance(whole, Ranges):
            region = rules.region(whole, ())
            return region.table(region.sample(count, np.random.default_rng(0))).columns
        rows = np.flatnonzero(whole.offer(())[0])
        places = np.unique(np.linspace(0, len(rows) - 1, count).astype(int))
        return take(whole.table.columns, rows[places])

    def _is_direct(self) -> bool:
        """Return whether single actions are scored without moving any particles."""
        request = self.request
        return request.goal.all_latents or request.goal.is_direct(request.belief, self._some(16))

    def _is_affordable(self) -> bool:
        runs = self.request.rules.size + len(self.request.pending)
        return (
            is_small(self.request.belief)
            and runs <= SMALL_BATCH
            and (runs <= 2 or self._is_direct())
        )

    def is_quick(self) -> bool:
        """Return whether particles are to be used at once."""
        if isinstance(self.request.goal, ValueOfInformation):
            if self.method == "gaussian":
                raise OptionError("method='gaussian' cannot value a Decision. Leave method out.")
            return True
        if self.method or self.request.rules.size > 1:
            return self.method == "particles"
        if self.request.pending:
            return self._is_affordable()
        return is_small(self.request.belief) or self._is_direct()

    def settled(
        self,
        count: int,
        by_approximation: Callable[[Approximation], tuple[Picks, Menu | Choice]],
        by_particles: Callable[[], Design],
        choosing: bool = True,
    ) -> Design:
        """Return the approximation's design if it stands the check, or else the particles'."""
        try:
            approximation = approximation_for(self.request, self._some(64), count)
            picks, scored = by_approximation(approximation)
            design, gap = self._checked(approximation, picks, scored, choosing)
        except NotGaussian as error:
            refuse_if_forced(self.method, error)
            design, gap = None, 1.0
        if design is None:
            return by_particles()
        keep = gap <= AGREED or (gap <= GROSS and not self._is_affordable())
        if self.method and gap > GROSS:
            warn(
                f"The Gaussian approximation differs from the particles by {gap:.0%} on this "
                "design, so both the design and its figure are doubtful. Leave method out."
            )
        if self.method or keep or (design.method == "particles" and not choosing):
            share, particles = approximation.around.most_invalid, self.request.belief.particles
            warn_invalid(int(np.ceil(share * len(particles.flat))), len(particles.flat))
            return design
        try:
            other = by_particles()
        except NoActionLeft:  # a dead end of greedy picks, which the exchange search avoided
            return design
        if design.method != "particles":
            return other
        rival = (approximation.on_particles(other.picks) or (other.mi,))[0]
        return design if design.mi / design.cost > rival / other.cost else other

    def _checked(
        self, approximation: Approximation, picks: Picks, scored: Menu | Choice, choosing: bool
    ) -> tuple[Design, float]:
        """Return a design with its candidates' single scores, and its gap to the particles."""
        request, verdict = self.request, approximation.judged(picks)
        gap, singles = verdict.gap, scored
        exact = isinstance(scored, Menu) and self.method is None and self._is_direct()
        exact = exact and (not request.pending or self._is_affordable())
        if isinstance(singles, Menu) and exact:
            singles = self.greedy().singles(singles)
            gap = max(gap, approximation.overlooked(singles) * choosing)
        elif isinstance(singles, Menu):
            singles = next_pick(approximation.scores(self.rng), singles, request, (), False)[0]
        design = Design(singles, tuple(picks), verdict.mi, verdict.se, nearly_normal=gap <= AGREED)
        if exact and verdict.particles:
            return replace(design, mi=verdict.particles[0], se=verdict.particles[1]), gap
        if not exact:
            estimate = singles.estimate
            unseen = np.hypot(estimate.unseen, verdict.gap * estimate.mi)
            singles = replace(singles, estimate=replace(estimate, unseen=unseen))
        return replace(design, singles=singles, method="gaussian", gaussian_singles=not exact), gap
