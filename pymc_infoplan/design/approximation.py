"""Choose and score designs by the Gaussian approximation, and measure its error on particles.

Particles can score a few nats. So they score the whole design if it teaches no more, and otherwise
parts of it. The relative gap between the two figures decides whether the approximation is used, and
counts towards its standard error.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import Columns, length, stack, take
from pymc_infoplan.design.box import Ranges
from pymc_infoplan.design.design import Request, is_small
from pymc_infoplan.design.exchange import Draft
from pymc_infoplan.design.pools import BOX_POOL, TABLE_POOL, DesignSearch
from pymc_infoplan.design.rules import Menu, Picks
from pymc_infoplan.design.search import Choice
from pymc_infoplan.eig.estimate import Estimate
from pymc_infoplan.goals.dispersion import overrated_share
from pymc_infoplan.goals.folds import missed_share
from pymc_infoplan.goals.gaussian import DIGITS, Covariances, GaussianScores, Values, gains_of
from pymc_infoplan.goals.joint import Actions, joint_information
from pymc_infoplan.posterior.gaussian import Frame, Neighbourhood, is_constant
from pymc_infoplan.problem import Target

MAX_DRAWS, MIN_DRAWS = 512, 16
SCORING_WORK, SEARCH_WORK = 2**24, 2**20
"""About how many numbers are computed to score a design, and for one step of a search."""
PART_NATS, PART_RUNS, PARTS = 3.5, 24, 4
"""The most that one part of a design may teach and hold, and how many parts are checked."""
MAX_ELEMENTS = 3
"""How many of a target's numbers are checked."""
OVERRATED = 0.3
"""From this share of a figure that rests on knowing the means, the design is in doubt too."""
SPREAD_ERROR = 0.15
"""The standard error of what is learnt about a hierarchy's spread, as a share of it."""


@dataclass(frozen=True)
class Verdict:
    """A design's Gaussian figure, and how the particles judge it."""

    mi: float
    se: float
    gap: float
    """The share by which the two differ beyond their errors, from 0 to 1."""
    particles: tuple[float, float] | None = None
    """The particles' own figure for the design, with its error, if they have a precise one."""


class Approximation:
    """Raises `NotGaussian`, here or later, where there is none."""

    def __init__(self, request: Request, candidates: Columns, count: int) -> None:
        """`candidates` are some of the `count` among which a design is sought."""
        self.request, self.belief = request, request.belief
        self.target = request.goal.subject(self.belief)
        self.frame = Frame(self.belief, np.random.default_rng(request.seed), self.target)
        self._values = None if self.target is None else self.target.values
        some = np.linspace(0, length(candidates) - 1, min(length(candidates), 64)).astype(int)
        self._some, self._count, size = take(candidates, some), count, self.frame.size
        self.around = scoring_draws(self.frame)
        self._now = Covariances.of(self.around, self._values)
        self.many = self._after_pending(self._now)
        work = SEARCH_WORK * np.clip(32 / request.rules.size, 1, 2)
        self._searched = int(np.clip(work / (count * (size + 8)), MIN_DRAWS, MAX_DRAWS))

    def _after_pending(self, now: Covariances) -> Covariances:
        return now.after(self.request.pending)[0]

    @cached_property
    def few(self) -> Covariances:
        """The covariances at other draws, for searches. One serves if the model is linear."""
        count = min(self._searched, len(self.around.centres))
        if self.frame.is_normal:
            some = self._at(MIN_DRAWS)
            values = some.leverages(some.rows(self._some))
            if np.allclose(values, values[:, :1], rtol=100 * DIGITS, atol=DIGITS * values.max()):
                count = 1
        return self._at(count)

    def _at(self, count: int) -> Covariances:
        around = self.frame.around(slice(-count, None))
        return self._after_pending(Covariances.of(around, self._values))

    def scores(self, rng: np.random.Generator) -> GaussianScores:
        return GaussianScores(lambda: self.few, self.many, rng)

    def search(self, whole: Menu | Ranges, parts: list[Menu], rng: np.random.Generator) -> Draft:
        """Return the best design by exchange."""
        with progress("Planning", 1.0, self.belief.settings.progressbar) as advance:
            search = DesignSearch(self.few, self.request.rules, rng, advance)
            found = search.in_box(whole) if isinstance(whole, Ranges) else search.in_table(parts)
        return found.concentrated()

    def judged(self, picks: Picks) -> Verdict:
        """Score a design at draws that no search has seen, and check that on particles."""
        actions = [pick.action for pick in picks]
        later, gains = self.many.after(actions)
        estimate, everything = (
            self.many.estimate(gains[..., None]),
            [*self.request.pending, *actions],
        )
        mi, se = float(estimate.mi[0]), float(estimate.se[0])
        alike = np.ptp(gains, axis=1).max() <= 100 * DIGITS * gains.max()
        if self.frame.is_normal and alike and self.around.always_normal and self._is_linear():
            return Verdict(mi, se, 0.0)
        # A few runs with few possible outcomes teach less than the approximation may say.
        if (gains[0].mean() < 8 or len(everything) <= 8) and (found := self.on_particles(picks)):
            gap = relative_gap(mi, se, *found)
            if gap or found[1] < 0.1 * found[0]:
                return Verdict(mi, float(np.hypot(se, mi - found[0])), gap, found)
        gap, elements = self._gap_in_parts(everything), self._elements()
        missed = [missed_share(x.values, self._now, self.many, later) for x in elements]
        share, doubt = np.mean(missed, axis=0) if missed else (0.0, 0.0)
        # What is missed about one of several numbers need not be missed about them together.
        shift = share * mi * (self.many.rank == 1 and len(elements) == 1)
        # The posterior of a spread stays skewed, and small parts of a design do not show that.
        skew = SPREAD_ERROR * min(mi, self.many.about_spreads(later))
        overrated = overrated_share(self.many, actions)
        errors = se, gap * mi, skew, doubt * mi - abs(shift) / 2, overrated * mi / 2
        gap = max(gap, overrated if self.target is not None and overrated > OVERRATED else 0)
        gap = max(gap, doubt) if is_small(self.belief) else gap
        return Verdict(mi + shift, float(np.linalg.norm(errors)), gap)

    def _is_linear(self) -> bool:
        """A target such as ``abs(a - b)`` has slopes along one line, but folds it."""
        return self._values is None or is_constant(self.around.jacobian(self._values))

    def on_particles(self, picks: Picks) -> tuple[float, float] | None:
        return added_information(self.request, self.target, picks)

    def _gap_in_parts(self, actions: Actions) -> float:
        """Compare on random parts of a design: about all latents, and some of the target."""
        order = np.random.default_rng(self.request.seed).permutation(len(actions))
        actions = [actions[i] for i in order[: PARTS * PART_RUNS]]
        whole = self._now.about(None)
        parts: list[list[np.ndarray]] = []
        members: list[list[int]] = []
        taught = np.inf
        for place, action in enumerate(actions):
            rows = whole.rows(stack([action]))
            gain = float(gains_of(whole.leverages(rows)).mean())
            if taught + gain > PART_NATS or len(parts[-1]) == PART_RUNS:
                if len(parts) == PARTS:
                    break
                parts, members, taught = [*parts, []], [*members, []], 0.0
            parts[-1].append(rows[..., 0])
            members[-1].append(place)
            taught += gain
        gaps = []
        for target in [None, *self._elements()]:
            start = whole.about(target.values if target else None)
            pairs = []
            for rows_of, places in zip(parts, members, strict=True):
                runs = [actions[place] for place in places]
                if found := joint_information(self.belief, target, runs, self.request.seed, 1 / 2):
                    gains = start.mended(*start.after_rows(np.concatenate(rows_of, axis=2)))[1]
                    own = start.estimate(gains[..., None])
                    pairs.append([own.mi[0], own.se[0], found.mi[0], found.se[0]])
            gaps += [relative_gap(*np.mean(pairs, axis=0))] if pairs else []
        return max(gaps, default=0.0)

    def _elements(self) -> list[Target]:
        if (values := self._values) is None:
            return []
        varying = np.flatnonzero(np.ptp(values(self.belief.particles.flat[::50]), axis=0))
        some = np.unique(np.linspace(0, len(varying) - 1, MAX_ELEMENTS).astype(int))
        return [Target(_element(values, place)) for place in varying[some]]

    def overlooked(self, singles: Choice) -> float:
        """Return the gap by which particles score some candidates above the approximation."""
        rows = np.argsort(-singles.utility, kind="stable")[:32]
        rows = rows[singles.utility[rows] > -np.inf]
        own, found = (
            self.many.singles(take(singles.table.columns, rows)),
            singles.estimate.take(rows),
        )
        excess = found.mi - own.mi - 3 * np.hypot(own.se, found.se) - 0.01
        return float(max(excess.max(), 0) / max(found.mi.max(), 1e-300))


def pool_size(whole: Menu | Ranges, parts: list[Menu]) -> int:
    """Return about how many candidates a search holds at once."""
    if isinstance(whole, Ranges):
        return BOX_POOL
    largest = max(int(part.possible[part.rows].sum()) for part in parts)
    return largest if largest <= TABLE_POOL else max(TABLE_POOL // 2, 2 * whole.rules.size)


def scoring_draws(frame: Frame) -> Neighbourhood:
    """Return the draws at which designs are scored. They do not depend on the design."""
    rows = 100 + sum(len(repeats) for _, repeats in frame.measured)
    count = SCORING_WORK // (2 * frame.size * rows + frame.size**3 // 8)
    return frame.around(slice(int(np.clip(count, MIN_DRAWS, MAX_DRAWS))))


def added_information(
    request: Request, target: Target | None, picks: Picks
) -> tuple[float, float] | None:
    """Return what picks add to the pending runs and its error, if the particles can show it."""

    def joint(actions: Actions) -> Estimate | None:
        estimate = partial(joint_information, request.belief, target, actions, request.seed)
        return estimate(1 / 4) and estimate(4)  # a rough try shows whether it is worth the time

    if (both := joint([*request.pending, *(pick.action for pick in picks)])) is None:
        return None
    if not request.pending:
        return float(both.mi[0]), float(both.se[0])
    if (before := joint(request.pending)) is None:
        return None
    return max(float(both.mi[0] - before.mi[0]), 0.0), float(np.hypot(both.se[0], before.se[0]))


def _element(values: Values, place: int) -> Values:
    return lambda points: values(points)[:, place : place + 1]


def relative_gap(mi: float, se: float, other: float, other_se: float) -> float:
    """Return the share by which two figures differ beyond their errors."""
    beyond = (mi - other) ** 2 - 4 * (se**2 + other_se**2) - 0.005**2
    return float(np.sqrt(max(beyond, 0)) / max(mi, other, 1e-300))
