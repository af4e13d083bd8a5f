"""Score actions by the value of their outcomes for a decision.

1. The particles are reweighted by each outcome. That serves while many keep some weight.
2. For sharper outcomes, the utilities are regressed on simulated outcomes.
3. For many sharp numbers at once, the regression's choices give only a lower bound. What they lose
   is small, and so a few dozen full updates measure it well:

       value = the value of the regression's choices + E_y[their loss under p(latents | y)]
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, Run, action_at, described, distinct, key, length, take
from pymc_infoplan.eig.estimate import concatenate
from pymc_infoplan.eig.estimator import simulated
from pymc_infoplan.eig.joint import Joint
from pymc_infoplan.eig.pooled import PooledEstimator
from pymc_infoplan.eig.predictive import Predictive
from pymc_infoplan.eig.value.regression import Fit, Readings, regressed
from pymc_infoplan.eig.value.reweighting import Scenarios, reweighted
from pymc_infoplan.eig.value.stakes import Bracket, Stakes, Valuation
from pymc_infoplan.errors import ActionError, ModelError
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.posterior.tails import with_tails
from pymc_infoplan.smc.particles import merge_copies

Actions = Sequence[Mapping[str, Any]]

SHARP, HOPELESS = 1 / 100, 1 / 3
"""One over the effective sample from which regression is tried, and reweighting no longer is."""
PRECISE = 0.035
"""A standard error, as a share of the value of perfect information, that needs no mending."""
UPDATES, MAX_UPDATES = 12, 96
"""Updates are made so many at a time, until the loss is precise."""
RARE_LOSS = 0.15
TAIL_POINTS = 2**14
"""How many points of the far tails are searched for a large loss."""
COARSE = 0.03
"""From this correction for having few particles, a sharp outcome's `mi` is a lower bound."""


def with_rare_losses(belief: Belief, name: str) -> Belief:
    """Return the belief with a weighted sample of its far tails, where a large loss may lie."""
    function = belief.problem.quantities.choices(name)[1]
    kept = belief.predictions.get(("tails", name))
    if kept is None or kept[0] is not belief.particles:
        _, utilities, weights = utilities_of(belief, name)
        means = weights @ utilities
        found = with_tails(belief, lambda x: np.ptp(function(x) - means, axis=1), TAIL_POINTS)
        kept = belief.predictions["tails", name] = belief.particles, found.particles
    return belief.with_particles(kept[1])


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


@dataclass(frozen=True, eq=False)
class _Group:
    """The replicates of one action."""

    action: dict[str, Any]
    predictive: Predictive
    count: int


def _joint(groups: Sequence[_Group]) -> Predictive:
    runs = [x.predictive for x in groups for _ in range(x.count)]
    return runs[0] if len(runs) == 1 else Joint(runs)


@dataclass(eq=False)
class ValueScorer:
    """Values what actions add to the `earlier` ones. Outcomes must be independent given a point."""

    belief: Belief
    utility: str
    points: np.ndarray
    stakes: Stakes
    earlier: Actions
    seed: int
    outcomes: int
    informs: bool
    """Whether `mi` is estimated too."""
    thorough: bool
    most_invalid: int = 0

    @classmethod
    def of(
        cls,
        belief: Belief,
        utility: str,
        earlier: Actions,
        seed: int,
        outcomes: int,
        informs: bool,
        thorough: bool,
        most: int | None = None,
    ) -> "ValueScorer":
        """Take the particles that have weight, or a sample of `most`, in two halves."""
        widened = with_rare_losses(belief, utility)
        _, utilities, weights = utilities_of(widened, utility)
        particles, rng = widened.particles, np.random.default_rng(seed)
        if most is not None:
            # A particle is kept with a chance that grows with its stake, so rare losses stay.
            stakes = np.ptp(utilities - weights @ utilities, axis=1)
            chances = weights * (1 + stakes / (weights @ stakes or 1.0))
            picks = np.bincount(systematic(chances, most, rng.random()), minlength=len(weights))
            weights = weights * picks / np.where(chances > 0, chances, 1.0)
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
        kept = kept[order := np.lexsort([rng.random(len(kept)), place, chain, second])]
        stakes = Stakes(utilities[kept], weights[kept] / weights[kept].sum(), int(np.sum(~second)))
        if len(particles.strata) > 1:
            stakes = stakes.with_uncertain(stratum[order], np.nan_to_num(particles.masses_se))
        points = np.asfortranarray(particles.flat[kept])
        return cls(belief, utility, points, stakes, earlier, seed, outcomes, informs, thorough)

    def __call__(self, actions: Columns) -> Valuation:
        parts, count, known = [], length(actions), dict[str, Valuation]()
        with progress("Scoring", count, self.belief.settings.progressbar and count > 64) as advance:
            for index in range(count):
                if (name := key(action := action_at(actions, index))) not in known:
                    known[name] = self.together([action])
                parts.append(known[name])
                advance(1)
        return concatenate(parts)

    def together(self, actions: Actions) -> Valuation:
        """Return what these actions add jointly, as the estimate of one."""
        groups = self._grouped(actions)
        for group in (*self._earlier, *groups):
            if (invalid := group.predictive.invalid) is not None and invalid.any():
                other = self._without(invalid[0], group.action)
                found = other.together(actions)
                # Points of the far tails have little weight, and count for as little.
                share = self.stakes.weights @ invalid[0]
                count = min(round(share * len(self.points)), int(invalid.sum()))
                self.most_invalid = max(self.most_invalid, count + other.most_invalid)
                return found
        bracket, fit = self._bracket(groups)
        return bracket.valuation(self.stakes, *self._information(groups, fit))

    def _grouped(self, actions: Actions) -> list[_Group]:
        problem, history, groups = self.belief.problem, self.belief.history, []
        for columns, repeats in distinct(actions) if actions else ():
            for place, count in enumerate(repeats):
                one = take(columns, slice(place, place + 1))
                predictive = problem.predict(self.points, history, one, whole=True)
                groups.append(_Group(action_at(one, 0), predictive, int(count)))
        return groups

    def _without(self, invalid: np.ndarray, action: Mapping[str, Any]) -> "ValueScorer":
        old, valid = self.stakes, ~invalid
        if not all(valid[half].any() for half in old.halves):
            raise ActionError(
                f"At {described(action)} the outcome's parameters are invalid or NaN for all or "
                "nearly all the particles. Leave that candidate out."
            )
        weights, middle = old.weights[valid], int(valid[: old.middle].sum())
        stakes = Stakes(old.utilities[valid], weights / weights.sum(), middle, old.doubt)
        points = np.asfortranarray(self.points[valid])
        return replace(self, points=points, stakes=stakes, most_invalid=0)

    @cached_property
    def _earlier(self) -> list[_Group]:
        return self._grouped(self.earlier)

    def _seed(self, place: int) -> int:
        """Return a seed that leaves room for one more for each run."""
        return self.seed + 2**20 * place

    @cached_property
    def _scenarios(self) -> Scenarios:
        earlier = _joint(self._earlier) if self.earlier else None
        return Scenarios.of(self.stakes, earlier, self.outcomes, self._seed(0))

    def _readings(self, groups: Sequence[_Group], first: int) -> list[Readings]:
        weights, found = self.stakes.weights, []
        for place, group in enumerate(groups, first + 3):
            everyone = np.tile(np.arange(len(weights)), group.count)
            outcomes = simulated(group.predictive, everyone, self._seed(place))[0]
            found.append(Readings(outcomes.reshape(group.count, len(weights), -1), weights))
        return found

    @cached_property
    def _earlier_readings(self) -> list[Readings]:
        return self._readings(self._earlier, 0)

    @cached_property
    def _earlier_fit(self) -> Fit:
        return Fit.of(self.stakes, self._earlier_readings)

    def _bracket(self, groups: Sequence[_Group]) -> tuple[Bracket, Fit | None]:
        """Return the most precise figure, and the regression if the outcomes are sharp."""
        stakes, direct, collision = self.stakes, None, 1.0
        reweight = partial(reweighted, stakes, self._scenarios, _joint(groups), self._seed(1))
        if not self.earlier or self._scenarios.verdicts.collision.mean() < HOPELESS:
            direct, collision = reweight()
            if collision < SHARP:
                return direct, None
        readings = [*self._earlier_readings, *self._readings(groups, len(self._earlier))]
        fit = Fit.of(stakes, readings)
        # With no earlier runs, the plain figure is an upper bound and the crossed one a lower.
        highest = 1.0 if direct is None or self.earlier else direct.plain + 2 * direct.unseen
        best = regressed(stakes, self._earlier_fit, fit, highest)
        if direct is not None and (collision < HOPELESS or not self.earlier):
            if fit.size == 1 and direct.crossed > best.plain + best.noise:
                direct = reweight(smooth=False)[0]
            if direct.crossed > best.plain + 3 * np.hypot(best.noise, direct.noise):
                # The regression cannot follow the utility, and the nearest particles do better.
                gap = max(direct.plain - direct.crossed, 0.0)
                bound = replace(direct, plain=direct.crossed, shortfall=gap)
                return direct if collision < HOPELESS else bound, fit
            if collision < HOPELESS and direct.se < best.se:
                return self._mended(direct, best, groups, readings, fit), fit
        return self._mended(best, best, groups, readings, fit), fit

    def _mended(
        self,
        best: Bracket,
        bound: Bracket,
        groups: Sequence[_Group],
        readings: Sequence[Readings],
        fit: Fit,
    ) -> Bracket:
        """Return the `best` figure so far if it will do. Otherwise add to the regression's `bound`
        what its choices lose, and take off what those after the earlier runs lose."""
        if not (self.thorough and bound.shortfall > bound.noise and best.se > PRECISE):
            return best
        lost, error = self._loss([*self._earlier, *groups], readings, fit)
        if self.earlier:
            before, other = self._loss(self._earlier, self._earlier_readings, self._earlier_fit)
            lost, error = lost - before, float(np.hypot(error, other))
        value, error = bound.crossed + lost - bound.tie / 2, float(np.hypot(error, bound.tie / 2))
        return Bracket(value, value, bound.influence, bound.promise, error)

    def _loss(
        self, groups: Sequence[_Group], readings: Sequence[Readings], fit: Fit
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
        belief, particles = self.belief, self.belief.particles
        quiet = replace(belief, settings=replace(belief.settings, progressbar=False))
        chain = quiet.with_particles(particles.chain(turn % particles.chains))
        _, utilities, weights = utilities_of(chain.observe(runs, rng)[0], self.utility)
        return np.asarray(weights @ utilities / self.stakes.scale)

    def _about_best(self, groups: Sequence[_Group], fit: Fit | None) -> tuple[float, float, bool]:
        stakes, given = self.stakes, self.belief.settings.estimator
        estimator = given if isinstance(given, PooledEstimator) else PooledEstimator()
        found = estimator.estimate(_joint(groups), stakes.weights[None], self.seed, stakes.best)
        if fit is None or (found.coarseness[0] < COARSE and self._is_spread(groups)):
            return float(found.mi[0]), float(found.se[0]), False
        return fit.information(stakes), float(np.sqrt(stakes.square)), True

    def _is_spread(self, groups: Sequence[_Group]) -> bool:
        """Return whether outcomes leave weight on more than the particles that produced them."""
        few = Scenarios.of(self.stakes, _joint(groups), 64, self._seed(0))
        return bool(few.verdicts.collision.mean() < HOPELESS)

    @cached_property
    def _earlier_information(self) -> tuple[float, float, bool]:
        sharp = self._scenarios.verdicts.collision.mean() >= SHARP
        return self._about_best(self._earlier, self._earlier_fit if sharp else None)

    def _information(self, groups: Sequence[_Group], fit: Fit | None) -> tuple[float, float, bool]:
        """Return the information about the best choice, its error, and whether it is a bound."""
        if not self.informs or not self.stakes.best.any():
            return 0.0, 0.0, False
        mi, se, saturated = self._about_best([*self._earlier, *groups], fit)
        if not self.earlier:
            return mi, se, saturated
        before, other, _ = self._earlier_information
        return max(mi - before, 0.0), float(np.hypot(se, other)), saturated
