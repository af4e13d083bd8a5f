"""Score actions by the value of their outcomes for a decision.

1. The particles are reweighted by each outcome. That serves while many keep some weight.
2. For sharper outcomes, the utilities are regressed on simulated outcomes.
3. For many sharp numbers at once, the regression's choices give only a lower bound. What they lose
   is small, and so a few dozen full updates measure it well:

       value = the value of the regression's choices + E_y[their loss under p(latents | y)]
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, Run, action_at, length
from pymc_infoplan.criteria.scorer import (
    ROUGH_PARTICLES,
    Actions,
    Scorer,
    replicates,
    valid_weights,
)
from pymc_infoplan.errors import ModelError
from pymc_infoplan.estimators.estimate import Estimate, concatenate, difference
from pymc_infoplan.estimators.estimator import simulated
from pymc_infoplan.estimators.predictive.joint import Replicates, joined
from pymc_infoplan.estimators.value.regression import Fit, Readings, regressed
from pymc_infoplan.estimators.value.reweighting import Scenarios, reweighted
from pymc_infoplan.estimators.value.stakes import Bracket, Stakes
from pymc_infoplan.inference.belief import Belief
from pymc_infoplan.inference.tails import with_tails
from pymc_infoplan.smc.particles import Particles, merge_copies

OUTCOMES = 2048
"""How many outcomes are simulated for an action whose outcomes cannot be summed."""
SHARP, HOPELESS = 1 / 100, 1 / 3
"""One over the effective sample from which regression is tried, and reweighting no longer is."""
PRECISE = 0.035
"""A standard error, as a share of the value of perfect information, that needs no mending."""
UPDATES, MAX_UPDATES = 12, 96
"""Updates are made so many at a time, until the loss is precise."""
RARE_LOSS = 0.15
COARSE = 0.03
"""From this correction for having few particles, a sharp outcome's `mi` is a lower bound."""


def with_rare_losses(belief: Belief, name: str) -> Belief:
    """Return the belief with a weighted sample of its far tails, where a large loss may lie."""
    function = belief.problem.quantities.choices(name)[1]

    def widened() -> Particles:
        _, utilities, weights = utilities_of(belief, name)
        means = weights @ utilities

        def surprise(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.ptp(values - means, axis=1))

        # A loss counts beside how unsure the utilities are, and beside the best choice's lead.
        unsure = np.quantile(surprise(utilities), 0.99, weights=weights, method="inverted_cdf")
        usual = unsure + np.ptp(np.sort(means)[-2:]) or 1.0
        return with_tails(belief, lambda points: surprise(function(points)) / usual).particles

    return belief.with_particles(belief.memo.derived("tails", name, widened))


def utilities_of(belief: Belief, name: str) -> tuple[pd.Index, np.ndarray, np.ndarray]:
    """Return the K choices, their utilities (N, K), and the particles' weights (N,)."""
    labels, function = belief.problem.quantities.choices(name)
    weights = belief.particles.weights.ravel() / belief.particles.chains
    utilities = np.where(weights[:, None] > 0, function(belief.particles.flat), 0.0)
    if (wrong := ~np.isfinite(utilities)).any():
        choice = labels.tolist()[wrong.any(axis=0).argmax()]
        raise ModelError(
            f"The utility {name!r} is NaN or infinite for {wrong.any(axis=1).sum()} of "
            f"{len(weights)} particles, as for the choice {choice!r}. "
            "It must be a number wherever the posterior has mass: mend it, or narrow the priors."
        )
    return labels, utilities, weights


def _stakes(belief: Belief, utility: str, seed: int, rough: bool) -> tuple[np.ndarray, Stakes]:
    """Return the particles that have weight, or a rough sample of them, in two halves."""
    widened = with_rare_losses(belief, utility)
    _, utilities, weights = utilities_of(widened, utility)
    particles, rng = widened.particles, np.random.default_rng(seed)
    if rough:
        # A particle is kept with a chance that grows with its stake, so rare losses stay.
        sizes = np.ptp(utilities - weights @ utilities, axis=1)
        chances = weights * (1 + sizes / (weights @ sizes or 1.0))
        picks = systematic(chances, 2 * ROUGH_PARTICLES, rng.random())
        counts = np.bincount(picks, minlength=len(weights))
        weights = weights * counts / np.where(chances > 0, chances, 1.0)
    if not belief.problem.discrete:
        weights = merge_copies(particles.flat, weights.reshape(particles.chains, -1)).ravel()
    # Relatives are neighbours, so the halves of a population are nearly independent.
    kept = np.flatnonzero(weights > 1e-15)
    second = kept % particles.draws >= particles.draws // 2
    if second.all() or not second.any():
        kept = np.resize(kept, max(len(kept), 2))
        second = np.arange(len(kept)) >= len(kept) // 2
    # Rival models' shares are not sampled, so each batch of neighbours holds all the models.
    population, place = np.divmod(kept, particles.draws)
    chain, stratum = np.divmod(population, len(particles.strata))
    order = np.lexsort([rng.random(len(kept)), place, chain, second])
    kept = kept[order]
    stakes = Stakes(utilities[kept], weights[kept] / weights[kept].sum(), int(np.sum(~second)))
    if len(particles.strata) > 1:
        stakes = stakes.with_uncertain(stratum[order], np.nan_to_num(particles.masses_se))
    return np.asfortranarray(particles.flat[kept]), stakes


class UtilityScorer(Scorer):
    """Scores what actions add to `earlier` ones, on particles that each have their utilities.

    There are earlier ones only if outcomes are independent given a particle.
    """

    def __init__(
        self, belief: Belief, seed: int, rough: bool, utility: str, earlier: Actions
    ) -> None:
        super().__init__(belief, seed, rough)
        self.utility = utility
        self.earlier = earlier
        self.points, self.stakes = _stakes(belief, utility, seed, rough)

    @abstractmethod
    def _added(self, groups: Sequence[Replicates], thorough: bool) -> Estimate:
        """Return what runs add, for which every particle is valid."""

    def __call__(self, actions: Columns) -> Estimate:
        parts, count = [], length(actions)
        with progress("Scoring", count, self.belief.settings.progressbar and count > 64) as advance:
            for index in range(count):
                parts.append(self._scored([action_at(actions, index)], thorough=False))
                advance(1)
        return concatenate(parts)

    def together(self, actions: Actions, effort: float = 1) -> Estimate | None:
        return self._scored(actions, effort >= 1) if self.belief.problem.independent_runs else None

    def _scored(self, actions: Actions, thorough: bool) -> Estimate:
        groups = replicates(self.belief, self.points, actions)
        for group in (*self._earlier, *groups):
            if (invalid := group.predictive.invalid) is not None and invalid.any():
                self._valid_weights(self.stakes.weights, invalid, group.action)
                for half in self.stakes.halves:
                    valid_weights(self.stakes.weights[half], invalid[0, half], group.action)
                return self._with_only(~invalid[0])._scored(actions, thorough)
        return self._added(groups, thorough)

    def _with_only(self, valid: np.ndarray) -> "UtilityScorer":
        other, old = object.__new__(type(self)), self.stakes
        # What was worked out for all the particles is left behind.
        vars(other).update({x: v for x, v in vars(self).items() if not x.startswith("_")})
        weights = old.weights[valid] / old.weights[valid].sum()
        other.stakes = Stakes(
            old.utilities[valid], weights, int(valid[: old.middle].sum()), old.doubt
        )
        other.points = np.asfortranarray(self.points[valid])
        return other

    @cached_property
    def _earlier(self) -> list[Replicates]:
        return replicates(self.belief, self.points, self.earlier)

    def _readings(self, groups: Sequence[Replicates], first: int) -> list[Readings]:
        weights, found = self.stakes.weights, []
        for place, group in enumerate(groups, first + 3):
            everyone = np.tile(np.arange(len(weights)), group.count)
            outcomes = simulated(group.predictive, everyone, self._seed(place))[0]
            found.append(Readings(outcomes.reshape(group.count, len(weights), -1), weights))
        return found

    def _seed(self, place: int) -> int:
        """Return a seed that leaves room for one more for each run."""
        return self.seed + 2**20 * place


class ValueScorer(UtilityScorer):
    """Scores the expected value of sample information."""

    def _added(self, groups: Sequence[Replicates], thorough: bool) -> Estimate:
        return self._bracket(groups, thorough).valuation(self.stakes)

    @cached_property
    def _scenarios(self) -> Scenarios:
        earlier = joined(self._earlier) if self.earlier else None
        # With earlier runs, each outcome has weights of its own, and so costs more.
        effort = self.belief.settings.estimator.effort / (8 if self.rough else 2 if earlier else 1)
        return Scenarios.of(self.stakes, earlier, max(int(OUTCOMES * effort), 16), self._seed(0))

    @cached_property
    def _earlier_readings(self) -> list[Readings]:
        return self._readings(self._earlier, 0)

    @cached_property
    def _earlier_fit(self) -> Fit:
        return Fit.of(self.stakes, self._earlier_readings)

    def _bracket(self, groups: Sequence[Replicates], thorough: bool) -> Bracket:
        """Return the most precise figure. If `thorough`, a mere lower bound is mended."""
        stakes, direct, collision = self.stakes, None, 1.0
        reweight = partial(reweighted, stakes, self._scenarios, joined(groups), self._seed(1))
        if not self.earlier or self._scenarios.verdicts.collision.mean() < HOPELESS:
            direct, collision = reweight()
            if collision < SHARP:
                return direct
        readings = [*self._earlier_readings, *self._readings(groups, len(self._earlier))]
        fit = Fit.of(stakes, readings)
        # With no earlier runs, the plain figure is an upper bound and the crossed one a lower.
        highest = 1.0 if direct is None or self.earlier else direct.plain + 2 * direct.unseen
        best = bound = regressed(stakes, self._earlier_fit, fit, highest)
        if direct is not None and (collision < HOPELESS or not self.earlier):
            if fit.size == 1 and direct.crossed > bound.plain + bound.noise:
                direct = reweight(smooth=False)[0]
            if direct.crossed > bound.plain + 3 * np.hypot(bound.noise, direct.noise):
                # The regression cannot follow the utility, and the nearest particles do better.
                gap = max(direct.plain - direct.crossed, 0.0)
                nearest = replace(direct, plain=direct.crossed, shortfall=gap)
                return direct if collision < HOPELESS else nearest
            if collision < HOPELESS and direct.se < bound.se:
                best = direct
        if not (thorough and bound.shortfall > bound.noise and best.se > PRECISE):
            return best

        # Add what the regression's choices lose, and take off what those after the earlier runs do.
        lost, error = self._loss([*self._earlier, *groups], readings, fit)
        if self.earlier:
            before, other = self._loss(self._earlier, self._earlier_readings, self._earlier_fit)
            lost, error = lost - before, float(np.hypot(error, other))
        value, error = bound.crossed + lost - bound.tie / 2, float(np.hypot(error, bound.tie / 2))
        return Bracket(value, value, bound.influence, bound.promise, error)

    def _loss(
        self, groups: Sequence[Replicates], readings: Sequence[Readings], fit: Fit
    ) -> tuple[float, float]:
        """Return the mean loss of the regression's choices, and its standard error.

        Some particles' outcomes are told, most often those that leave the choice close.
        """
        rng, order = np.random.default_rng(self._seed(2)), np.argsort(fit.margins(), kind="stable")
        weights, terms = self.stakes.weights[order], list[float]()
        emphasis = 0.5 + 2 * (1 - np.cumsum(weights) + weights / 2) ** 3
        emphasis /= weights @ emphasis
        check, shown = self.belief.problem.schema.check_outcome, self.belief.settings.progressbar
        with progress("Valuing", MAX_UPDATES, shown) as advance:
            while len(terms) < MAX_UPDATES:
                for pick in systematic(weights * emphasis, UPDATES, rng.random()):
                    runs = [
                        Run("", x.action, check(x.action, x.predictive.named(outcome, 0)))
                        for x, own in zip(groups, readings, strict=True)
                        for outcome in own.outcomes[:, order[pick]]
                    ]
                    means = self._told(runs, len(terms), rng)
                    terms.append((means.max() - means[fit.crossed[order[pick]]]) / emphasis[pick])
                    advance(1)
                # The losses are mostly zero, so their spread alone may show no error.
                unseen = max(*terms, RARE_LOSS) / len(terms)
                error = float(np.hypot(np.std(terms, ddof=1) / np.sqrt(len(terms)), unseen))
                if error < PRECISE / 2:
                    break
        return float(np.mean(terms)), error

    def _told(self, runs: Sequence[Run], turn: int, rng: np.random.Generator) -> np.ndarray:
        """Return the mean utilities (K,) once one chain has been told some runs."""
        later = self.belief.quiet_chain(turn).observe(runs, rng)[0]
        _, utilities, weights = utilities_of(later, self.utility)
        return np.asarray(weights @ utilities / self.stakes.scale)


class BestChoiceScorer(UtilityScorer):
    """Scores the information about which choice is best."""

    def _added(self, groups: Sequence[Replicates], thorough: bool) -> Estimate:
        both = self._about_best([*self._earlier, *groups])
        return difference(both, self._about_earlier) if self.earlier else both

    @cached_property
    def _about_earlier(self) -> Estimate:
        return self._about_best(self._earlier)

    def _about_best(self, groups: Sequence[Replicates]) -> Estimate:
        stakes, estimator = self.stakes, self.belief.settings.estimator
        if not stakes.best.any():
            return Estimate.of(np.zeros(1))
        predictive = joined(groups)
        collision = Scenarios.of(stakes, predictive, 64, self._seed(0)).verdicts.collision.mean()
        if collision < HOPELESS:
            found = estimator.estimate(predictive, stakes.weights[None], self.seed, stakes.best)
            if collision < SHARP or found.coarseness[0] < COARSE:
                return Estimate.of(found.value, unseen=found.se)
        bound = Fit.of(stakes, self._readings(groups, 0)).information(stakes)
        return Estimate.of(np.array([bound]), unseen=np.sqrt(stakes.square), saturation=1)
