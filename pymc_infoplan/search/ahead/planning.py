"""Choose the action that starts the best sequence.

The Gaussian approximation searches first, and particles check its winner. If they disagree, or
there is no approximation, particles search. The first action is then scored as any other.
"""

from dataclasses import replace

import numpy as np

from pymc_infoplan.core.combinations import Feature, refuse_clashes
from pymc_infoplan.core.runs import stack, take
from pymc_infoplan.estimators.estimate import SATURATED_FROM, Estimate
from pymc_infoplan.search import batches
from pymc_infoplan.search.ahead.beam import Sequences
from pymc_infoplan.search.ahead.branches import Branches, Outlook, Step
from pymc_infoplan.search.ahead.paths import DRAWS, Paths
from pymc_infoplan.search.ahead.search import Effort, Found, Search
from pymc_infoplan.search.design import Design, PlannedSequence, actions_of
from pymc_infoplan.search.spaces import Space
from pymc_infoplan.space.box import Box
from pymc_infoplan.space.rules import Rules
from pymc_infoplan.space.tables import Table
from pymc_infoplan.valuation import checks
from pymc_infoplan.valuation.gaussian import Gaussian
from pymc_infoplan.valuation.policy import BackEnds
from pymc_infoplan.valuation.sequences import Totals
from pymc_infoplan.valuation.valuer import Method

MAX_HORIZON = 100
NOISY_STATE = 0.2
"""Paths are simulated if the median path misses their mean by this share."""
PRECISION = 0.1
"""The relative error that the draws of a search may leave in one step's gain."""
MODEL_WORK, MATRIX_WORK = 2**11, 2**21
"""For one step: at about how many points a model is evaluated where each sequence has its own
state, and how many numbers the sequences' matrices hold."""
FINE_DRAWS, FINE_STATE_DRAWS = 128, 16
"""The draws at which the leading sequences are valued; fewer where states come from outcomes."""
COVARIANCE_POINTS = 1000
"""The particles from which the approximation's covariance is estimated, at every step of a loop."""


def choose(
    candidates: Table | Box,
    rules: Rules,
    outlook: Outlook,
    back_ends: BackEnds,
    rng: np.random.Generator,
) -> Design:
    """Return the first runs of the best sequence that is found: as many as the batch has."""
    look = LookAhead(candidates, rules, outlook, back_ends, rng)
    best, totals, method = look.best()
    picks = best.picks()
    picks[0] = replace(picks[0], explored=look.first.explored)
    actions = rules.check(stack(actions_of(picks)))

    verdict = back_ends.figure(actions_of(picks[: rules.size]))
    singles, [first] = look.singles.including(picks[:1], back_ends.singles(actions, 1))
    if rules.size == 1:  # its score among the candidates may have been rough
        estimate = singles.estimate.condensed()
        singles = replace(
            singles,
            estimate=estimate.replaced(np.array([first.index]), verdict.estimate.condensed()),
        )
    design = Design.of(back_ends, singles, [first, *picks[1 : rules.size]], verdict)

    about = back_ends.about_information()
    information = totals if about is None else best.valued(about.for_sequences(method))
    columns = {"cost": np.cumsum([pick.cost for pick in picks])}
    nats = _through(information, design.information.estimate, rules.size)
    columns |= {"mi": nats.value}
    if about is None:
        columns |= {"se": nats.se, "saturated": nats.saturation >= SATURATED_FROM}
    else:
        own, unit = (
            _through(totals, verdict.estimate, rules.size),
            back_ends.question.criterion.unit,
        )
        columns |= {"value": unit * own.value, "value_se": unit * own.se}
    return replace(design, ahead=PlannedSequence(actions, columns))


def _through(totals: Totals, known: Estimate, size: int) -> Totals:
    """Return one sequence's totals (steps,), with the better figure that is known after `size`."""
    own = totals.mapped(lambda x: x[0].copy())
    own.value[:size] = np.minimum(own.value[:size], known.value[0])
    own.value[size - 1 :] = np.maximum(own.value[size - 1 :], known.value[0])
    own.se[size - 1] = known.se[0]
    own.saturation[size - 1] = known.saturation[0]
    return own


class LookAhead:
    """The search for one sequence. It starts from the single action that is best for now."""

    def __init__(
        self,
        candidates: Table | Box,
        rules: Rules,
        outlook: Outlook,
        back_ends: BackEnds,
        rng: np.random.Generator,
    ) -> None:
        self.candidates = candidates
        self.rules = rules
        self.outlook = outlook
        self.back_ends = back_ends
        self.rng = rng

    def _space(self, size: int) -> Space:
        rules = replace(self.rules, size=size)
        if size < self.rules.size:
            quotas = tuple(quota.ceilings() for quota in rules.quotas)
            rules = replace(rules, quotas=quotas, shared=(), plots=())
        return Space.of(self.candidates, rules, self.rng, self.back_ends.glance)

    def best(self) -> tuple[Sequences, Totals, Method]:
        """Return the best sequence, its totals (1, steps), and the method that gave them."""
        back_ends, rules, outlook = self.back_ends, self.rules, self.outlook
        question, space = back_ends.question, self._space(1)
        self.singles, self.first, _ = batches.best_single(
            space.coarse() if outlook.carries else space, back_ends
        )
        self.paths = Paths(
            question.belief, outlook.carries, self.singles.table.columns, question.seed
        )
        if rules.size > 1 and self.paths.need_outcomes:
            refuse_clashes({Feature.BATCH, Feature.CARRY_FROM_OUTCOME})
        branches = Branches(rules, self.candidates, outlook, self.singles, self.rng)
        self.search = Search(
            branches,
            self.paths,
            max(branches.longest(), rules.size),
            question.criterion.objective,
            Step.of(self.first) if self.first.explored else None,
            question.belief.settings.progressbar,
        )

        fixed = self._as_batch()
        with back_ends.trying_gaussian():
            found, gap = self._by_approximation(back_ends.gaussian(COVARIANCE_POINTS), fixed)
            if back_ends.keeps_sequence(gap):
                return *found, "gaussian"
        return *self._searched(self._on_particles(), fixed), "particles"

    def _as_batch(self) -> Sequences | None:
        """Where no step bears on what may follow, the best sequence is the best batch."""
        rules, outlook = self.rules, self.outlook
        linked = (
            outlook.carries or outlook.candidates_after or rules.first.ordering or rules.see_picks
        )
        # With costs, a batch would keep dear runs that add much, and so miss the best rate.
        if linked or self.first.explored or rules.first.cost is not None:
            return None
        horizon = self.search.horizon
        picks = (
            batches.best_batch(self._space(horizon), self.back_ends)
            if horizon > 1
            else [self.first]
        )
        alone, picks = self.singles.including(
            picks, self.back_ends.singles(stack(actions_of(picks)), 1)
        )
        picks.sort(key=lambda pick: -alone.utility[pick.index])
        return Sequences([Step.of(pick) for pick in picks], np.zeros((1, len(picks))))

    def _searched(self, effort: Effort, fixed: Sequences | None) -> Found:
        return self.search.best(effort) if fixed is None else self.search.cut(fixed, effort)

    def _on_particles(self) -> Effort:
        back_ends, paths = self.back_ends, self.paths
        rough = back_ends.rough_for_sequences()
        if paths.need_outcomes and paths.count == 1:
            paths.simulate(4 if rough is None else 8)  # nothing shows that noise is slight
        fine = back_ends.for_sequences("particles")
        if rough is None:
            width = 16 if back_ends.question.criterion.objective.may_stop else 6
            return Effort(fine, max(width // paths.count, 4), 192)
        children = 256 if paths.carries else 1024
        return Effort(rough, max(24 // paths.count, 6), max(children // paths.count, 32), fine)

    def _by_approximation(self, valuer: Gaussian, fixed: Sequences | None) -> tuple[Found, float]:
        """Return the best sequence, and the relative gap between its figure and the particles'."""
        singles, paths = self.singles, self.paths
        rows = np.argsort(-singles.utility, kind="stable")[: np.sum(singles.utility > -np.inf)]
        rows = rows[:: -(-len(rows) // 16)]
        some = take(singles.table.columns, rows)
        draws = FINE_STATE_DRAWS if paths.need_outcomes else FINE_DRAWS
        fine = valuer.covariances.some(slice(draws))
        gains = fine.each(fine.rows(some))
        noise = 0.0
        if paths.need_outcomes and paths.count == 1:
            noise = paths.share_of_noise(valuer.side_by_side(4), some, self.search.horizon)
            if noise > NOISY_STATE:
                paths.simulate(DRAWS)
                noise = 0.0
        best, totals = self._searched(self._effort(valuer, draws, gains), fixed)

        steps = [step.actions for step in best.steps]
        totals, gap = self.back_ends.check_sequence(steps, paths.shares, totals)
        totals = replace(totals, se=np.hypot(totals.se, noise * totals.value))
        missed = checks.overlooked(fine.estimate(gains[None]), singles.estimate.take(rows))
        share = singles.estimate.value[rows].max() / max(totals.value[0, -1], 1e-300)
        return (best, totals), max(gap, missed * min(share, 1))

    def _effort(self, valuer: Gaussian, fine: int, gains: np.ndarray) -> Effort:
        """Take as many draws as the spread of some actions' gains (S, A) calls for."""
        paths, size = self.paths, valuer.covariances.roots.shape[2]
        spread = gains.std(axis=0).max() / max(gains.mean(axis=0).max(), 1e-300)
        wanted = (spread / PRECISION) ** 2 * (1 if paths.need_outcomes else 8)
        rough = valuer.side_by_side(
            int(np.clip(np.ceil(wanted), 1, 4 if paths.need_outcomes else 32))
        )
        load = rough.roots.shape[2] * paths.count
        work = 4 + 100 * rough.covariances.work
        children = int(np.clip(MATRIX_WORK / (load * size * work), 256, 2**14))
        if paths.need_outcomes:
            children = max(MODEL_WORK // (load * (2 * size + 1)), 160 // paths.count, 96)
        elif paths.carries:
            children = int(np.clip(16 * MODEL_WORK // (load * (2 * size + 1)), 256, 2048))
        width = int(np.clip(MATRIX_WORK / (load * size**2 * 8), 16, 256))
        return Effort(rough, width, children, valuer.side_by_side(fine))
