"""Choose the action that starts the best sequence, by the valuer that suits the problem.

The Gaussian approximation searches first, and particles check its winner. If they disagree, or
there is no approximation, particles search. The first action is then scored as any other.
"""

from dataclasses import replace

import numpy as np

from pymc_infoplan.core.runs import Columns, length, stack, take
from pymc_infoplan.design import batches
from pymc_infoplan.design.ahead import first_step
from pymc_infoplan.design.ahead.beam import Sequences
from pymc_infoplan.design.ahead.branches import Branches, Outline, Step
from pymc_infoplan.design.ahead.paths import DRAWS, Paths
from pymc_infoplan.design.ahead.search import Effort, Found, Search
from pymc_infoplan.design.ahead.valuers import Fantasised, Linearised, Reweighted, Totals, Valuer
from pymc_infoplan.design.approximation import relative_gap
from pymc_infoplan.design.box import Box
from pymc_infoplan.design.design import Design, Foreseen, Method, Request
from pymc_infoplan.design.prediction_designs import approximation_for
from pymc_infoplan.design.rules import Menu, Picks
from pymc_infoplan.design.tables import Table
from pymc_infoplan.eig.estimate import SATURATED_FROM
from pymc_infoplan.errors import NotGaussian, OptionError, warn
from pymc_infoplan.goals.decision import ValueOfInformation
from pymc_infoplan.goals.gaussian import DIGITS, Covariances
from pymc_infoplan.goals.joint import MAX_SATURATION
from pymc_infoplan.posterior.gaussian import Frame

MAX_HORIZON = 100
DOUBTFUL = 0.2
"""The relative gap from which the approximation gives way, if particles can search quickly."""
CHECKED_NATS = 1.5
PRECISION = 0.1
"""The relative error that the draws of a search may leave in one step's gain."""
MODEL_WORK, MATRIX_WORK = 2**11, 2**21
"""For one step: at about how many points a model is evaluated where each sequence has its own
state, and how many numbers the sequences' matrices hold."""


def choose(
    request: Request,
    candidates: Table | Box,
    outline: Outline,
    method: Method | None,
    rng: np.random.Generator,
) -> Design:
    """Return the first runs of the best sequence that is found: as many as the batch has."""
    rules = request.rules
    if rules.shared and isinstance(candidates, Box):
        raise OptionError("shared cannot be used in a Box with a horizon, ordered or a Carry.")
    one = replace(request, rules=replace(rules, size=1, shared=()))
    greedy = first_step.greedy(one, candidates, bool(outline.carries), method, rng)
    best, totals = LookAhead(request, candidates, outline, greedy, rng).best(method)
    picks = best.picks()
    actions = rules.check(stack([pick.action for pick in picks]))
    picks[0] = replace(picks[0], explored=greedy.picks[0].explored)
    design = first_step.scored(request, greedy, picks[: rules.size], method, rng)
    return replace(design, ahead=_foreseen(design, actions, picks, totals))


def _foreseen(design: Design, actions: Columns, picks: Picks, totals: Totals) -> Foreseen:
    """Return a sequence's figures, with the design's own where that ends."""
    size, own, valued = len(design.picks), totals.mapped(lambda x: x[0].copy()), design.valuation

    def rising(values: np.ndarray, known: float) -> np.ndarray:
        return np.r_[np.minimum(values[: size - 1], known), known, np.maximum(values[size:], known)]

    own.se[size - 1] = design.se if valued is None else valued.se[0]
    columns = {"cost": np.cumsum([pick.cost for pick in picks]), "mi": rising(own.mi, design.mi)}
    if valued is None:
        columns |= {"se": own.se, "saturated": own.saturation >= SATURATED_FROM}
        columns["saturated"][size - 1] = design.saturated
    else:
        columns |= {"value": rising(own.score, valued.value[0]), "value_se": own.se}
    return Foreseen(actions, columns)


class LookAhead:
    """The search of one request. `greedy` is the design that does not look ahead."""

    def __init__(
        self,
        request: Request,
        candidates: Table | Box,
        outline: Outline,
        greedy: Design,
        rng: np.random.Generator,
    ) -> None:
        self.request, self.candidates, self.rng = request, candidates, rng
        self.singles, [pick], rules = greedy.singles, greedy.picks, request.rules
        self.paths = Paths(
            request.belief, outline.carries, self.singles.table.columns, request.seed
        )
        if rules.size > 1 and self.paths.need_outcomes:
            raise OptionError(
                "A batch cannot be planned when a Carry comes from the outcome, since each run "
                "needs the result of the one before. Use horizon= to look ahead."
            )
        self.search = Search(
            Branches(rules, candidates, outline, self.singles, rng),
            self.paths,
            max(self._possible(outline), rules.size),
            isinstance(request.goal, ValueOfInformation),
            Step.of(pick) if pick.explored else None,
            request.belief.settings.progressbar,
        )
        linked = outline.carries or outline.candidates_after or rules.first.ordering
        self.is_batch = not (linked or rules.see_picks or pick.explored)

    def _possible(self, outline: Outline) -> int:
        """Return the horizon, or fewer steps if a table is sure to run out before."""
        if isinstance(self.candidates, Box) or outline.candidates_after:
            return outline.horizon
        menu = Menu(self.candidates, replace(self.request.rules, size=outline.horizon))
        room = [outline.horizon, menu.capacity()]
        if (ordering := menu.rules.first.ordering) is not None:
            ranks = ordering.ranks(self.candidates.columns)[menu.possible]
            room.append(len(np.unique(ranks[ranks > ordering.after])))
        return min(room)

    def best(self, method: Method | None) -> Found:
        fixed = self._batch(method) if self.is_batch else None
        if method != "particles" and not self.search.subtracts:
            try:
                found, gap = self._by_approximation(fixed)
            except NotGaussian as error:
                batches.refuse_if_forced(method, error)
            else:
                if method and gap > batches.GROSS:
                    warn(
                        f"The Gaussian approximation differs from the particles by {gap:.0%} on "
                        "this sequence, so it is doubtful. Leave method out."
                    )
                if method or gap <= (DOUBTFUL if self._can_reweight else batches.GROSS):
                    return found
        return self._searched(self._on_particles(), fixed)

    def _searched(self, effort: Effort, fixed: Sequences | None) -> Found:
        if fixed is None:
            return self.search.best(effort)
        return fixed, fixed.valued(effort.fine or effort.rough)

    def _batch(self, method: Method | None) -> Sequences:
        """Where no step bears on what may follow, the best sequence is the best batch."""
        request = replace(self.request, rules=replace(self.request.rules, size=self.search.horizon))
        picks = batches.choose(request, self.candidates, method, self.rng).picks
        if isinstance(self.candidates, Table):
            picks = tuple(sorted(picks, key=lambda pick: -self.singles.utility[pick.index]))
        return Sequences([Step.of(pick) for pick in picks], np.zeros((1, len(picks))))

    @property
    def _can_reweight(self) -> bool:
        return self.request.goal.all_latents and self.request.belief.problem.memoryless

    def _on_particles(self) -> Effort:
        if self.paths.need_outcomes and self.paths.count == 1:
            self.paths.count = 8 if self._can_reweight else 4  # nothing shows that noise is slight
        request, paths = self.request, self.paths.count
        if not self._can_reweight:
            width = 16 if self.search.subtracts else 6
            return Effort(Fantasised.of(request, self.rng), max(width // paths, 4), 192)
        rough, fine = Reweighted.of(request, 64, 256, 0), Reweighted.of(request, 256, 1024, 1)
        children = 256 if self.paths.carries else 1024
        return Effort(rough, max(32 // paths, 8), max(children // paths, 32), fine)

    def _by_approximation(self, fixed: Sequences | None) -> tuple[Found, float]:
        """Return the best sequence, and the relative gap between its figure and the particles'."""
        request, singles = self.request, self.singles
        rows = np.argsort(-singles.utility, kind="stable")[: np.sum(singles.utility > -np.inf)]
        rows = rows[:: -(-len(rows) // 16)]
        some = take(singles.table.columns, rows)
        if request.goal.all_latents:
            frame = Frame(request.belief, np.random.default_rng(request.seed), None, 1000)
            around = frame.around(slice(16 if self.paths.need_outcomes else 128))
            fine = Covariances.of(around, None).after(request.pending)[0]
        else:
            approximation = approximation_for(request, some, length(some))
            fine = approximation.many.some(slice(128))
        gains = fine.each(fine.rows(some))
        noise = 0.0
        if self.paths.need_outcomes and self.paths.count == 1:
            rough = Linearised.of(fine.some(slice(4)))
            if (noise := self.paths.share_of_noise(rough, some, self.search.horizon)) > DOUBTFUL:
                self.paths.count, noise = DRAWS, 0.0
        best, totals = self._searched(self._linearised(fine, gains), fixed)
        if request.goal.all_latents:
            gap, doubt = self._on_first_steps(best, totals, fine)
            totals = replace(totals, se=np.hypot(totals.se, np.hypot(doubt, noise) * totals.mi))
        else:
            verdict = approximation.judged(best.picks())
            (mi, se), gap = verdict.particles or (verdict.mi, verdict.se), verdict.gap
            if self.paths.count == 1:  # otherwise the verdict is on the first path alone
                shares = totals.mi / max(totals.mi[0, -1], 1e-300)
                totals = replace(totals, mi=mi * shares, se=se * shares)
            doubt = np.hypot(noise, gap * (self.paths.count > 1))
            totals = replace(totals, se=np.hypot(totals.se, doubt * totals.mi))
        # Slopes are blind to an action that teaches by a step, or by which mode is right.
        found = singles.estimate.take(rows)
        overlooked = np.max(found.mi - gains.mean(axis=0) - 3 * found.se - 0.01)
        return (best, totals), min(max(gap, overlooked / max(totals.mi[0, -1], 1e-300)), 1)

    def _linearised(self, fine: Covariances, gains: np.ndarray) -> Effort:
        """Take as many draws as the spread of some actions' gains (S, A) calls for."""
        spread = gains.std(axis=0).max() / max(gains.mean(axis=0).max(), 1e-300)
        size, most = fine.roots.shape[2], 4 if self.paths.need_outcomes else 32
        wanted = (spread / PRECISION) ** 2 * (1 if self.paths.need_outcomes else 8)
        rough = fine.some(slice(int(np.clip(np.ceil(wanted), 1, most))))
        load = rough.roots.shape[1] * self.paths.count
        children = int(np.clip(MATRIX_WORK / (load * size * (4 + 100 * rough.work)), 256, 2**14))
        if self.paths.need_outcomes:
            children = max(MODEL_WORK // (load * (2 * size + 1)), 160 // self.paths.count, 96)
        elif self.paths.carries:
            children = int(np.clip(16 * MODEL_WORK // (load * (2 * size + 1)), 256, 2048))
        width = int(np.clip(MATRIX_WORK / (load * size**2 * 8), 16, 256))
        return Effort(Linearised.of(rough), width, children, Linearised.of(fine))

    def _on_first_steps(
        self, best: Sequences, totals: Totals, fine: Covariances
    ) -> tuple[float, float]:
        """Compare with the particles on as many steps as they can score.

        Return the gap beyond the errors, and the share of the figure that is left in doubt.
        """
        exact = fine.around.frame.is_normal and fine.around.always_normal
        if exact and not self.paths.need_outcomes and totals.se[0, -1] <= 100 * DIGITS:
            return 0.0, 0.0
        valuer: Valuer = Reweighted.of(self.request, 64, 256, 0)
        rows, gap, doubt = np.arange(self.paths.count), 0.0, DOUBTFUL / 2
        for depth, step in enumerate(best.steps):
            valuer = valuer.after(rows if depth else 0 * rows, step.actions)
            found = valuer.totals().mapped(np.mean)
            if found.saturation > MAX_SATURATION:
                break
            own, mi, se = totals.mi[0, depth], float(found.mi), float(found.se)
            gap = relative_gap(own, totals.se[0, depth], mi, se)
            doubt = float(np.hypot(own - mi, se) / max(own, mi, 1e-300))
            if mi > CHECKED_NATS:
                break
        return gap, doubt
