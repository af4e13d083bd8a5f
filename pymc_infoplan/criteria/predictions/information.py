"""Expected predictive information gain (EPIG; Bickford Smith et al. 2023).

With weights w over inputs x*, and y* a new outcome at one of them, an action scores

    sum over x* of w(x*) I(y; y*).

With a threshold, y* is whether the outcome's mean at x* lies above it (Letham et al. 2022).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import special

from pymc_infoplan.capabilities import (
    Process,
    process_of,
)
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, action_at, blocks_of, by_measure, length, take
from pymc_infoplan.criteria.criterion import Approximation, Criterion
from pymc_infoplan.criteria.gaussian.variances import SummedLosses
from pymc_infoplan.criteria.predictions.focus import SCOUTED, focused
from pymc_infoplan.criteria.predictions.inputs import Inputs, mean_outcomes, predicted
from pymc_infoplan.criteria.predictions.wanted import Outcomes, Wanted, outcomes_of
from pymc_infoplan.criteria.scorer import (
    ROUGH_PARTICLES,
    Actions,
    Scorer,
    replicates,
    valid_weights,
)
from pymc_infoplan.errors import NotGaussian, OutcomeError
from pymc_infoplan.estimators.dependence import binning
from pymc_infoplan.estimators.dependence import information as dependence
from pymc_infoplan.estimators.dependence.bins import BINS, FINE_BINS, GROUPS, Scores
from pymc_infoplan.estimators.dependence.information import Correlations, Terms
from pymc_infoplan.estimators.dependence.process import Moments, process_terms
from pymc_infoplan.estimators.estimate import BATCHES, RESOLVED_FROM, Estimate, concatenate
from pymc_infoplan.estimators.means import means_of
from pymc_infoplan.estimators.predictive.base import Predictive
from pymc_infoplan.estimators.predictive.joint import joined
from pymc_infoplan.inference.belief import Belief
from pymc_infoplan.inference.gaussian import Neighbourhood

MAX_INPUTS = SCOUTED
"""How many points stand for a Box."""
MANY_INPUTS, FEW_INPUTS = 512, 128
"""How many inputs are used: the fewer for a Gaussian process, a vector, or a rough score."""
SEARCH_INPUTS = 256
"""How many pairs of an input and a draw the search of a design uses, but for 64 inputs at least."""
PROCESS_PARTICLES = 384
BLOCK, BLOCK_PARTICLES = 32, 4096
"""How many actions or inputs are predicted at once, for so many particles."""
MAX_DOUBT = 0.35
"""From this doubt in nats, a score is marked as saturated."""


@dataclass(frozen=True, eq=False)
class PredictiveInformation(Criterion):
    """Learn to predict at some inputs."""

    inputs: Inputs

    most_draws = 64

    def scorer(self, belief: Belief, seed: int, rough: bool = False) -> Scorer:
        if (process := process_of(belief.problem, belief.history)) is not None:
            return ProcessScorer(belief, seed, rough, self.inputs, process)
        return PredictionScorer(belief, seed, rough, self.inputs)

    def gaussian(self, belief: Belief) -> Approximation:
        return partial(_approximation, self.inputs)


def _approximation(given: Inputs, around: Neighbourhood, rough: bool) -> SummedLosses:
    """Runs Y teach I(y*; x) - I(y*; x | Y) about a new outcome y*, for the latents x."""
    belief, roots = around.frame.belief, around.roots
    count = max(SEARCH_INPUTS // len(roots), 64) if rough else MANY_INPUTS
    inputs, sample = given.some(count, len(belief.history) + rough)
    loss, doubt = None, 0.0
    if inputs.threshold is None:
        try:
            slopes = around.factors(inputs.columns)
        except OutcomeError:
            raise NotGaussian("the predicted outcome depends on another") from None
    else:

        def means(points: np.ndarray) -> np.ndarray:
            return mean_outcomes(belief, inputs.columns, points, exact=True)[..., 0]

        slopes = np.nan_to_num(around.jacobian(means).mT, posinf=0, neginf=0)
        slopes /= np.maximum(np.linalg.norm(roots.mT @ slopes, axis=1, keepdims=True), 1e-300)
        slopes = slopes[:, :, None]
        weights = belief.particles.weights.ravel() / belief.particles.chains
        above = weights @ (means(belief.particles.flat) > inputs.threshold)
        loss = partial(_entropy_of_side, special.ndtri(np.clip(above, 1e-9, 1 - 1e-9)))
        # The distances come from the particles, and the entropy is approximate.
        doubt = 0.02 + 1 / np.sqrt(len(around.frame.points))

    def error(gains: np.ndarray) -> float:
        sampling = np.linalg.norm(sample.influence(gains[None]))
        return float(np.hypot(sampling, doubt * gains @ inputs.weights))

    shares = inputs.weights
    return SummedLosses(
        around, roots[None], None, slopes=slopes, shares=shares, loss=loss, error=error
    )


def _entropy_of_side(distances: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Return the entropy to expect for the side of a threshold on which a mean lies.

    The mean is now z sds from the threshold, and runs leave a share q of its variance. By the
    approximation of Houlsby et al. (2011) to the entropy of a probit, it is

        log(2) sqrt(q / s) exp(-c z^2 / s),     s = q + 2 c (1 - q),     c = 1 / (pi log 2).
    """
    c, left = 1 / (np.pi * np.log(2)), np.clip(left, 0, 1)
    spread = left + 2 * c * (1 - left)
    return np.asarray(np.log(2) * np.sqrt(left / spread) * np.exp(-c * distances**2 / spread))


def _in_groups(belief: Belief, most: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return points and weights, so ordered that each group has its share of every stratum.

    With `most`, they are that many equally weighted points.
    """
    particles = belief.particles
    order = np.arange(len(particles.flat)).reshape(particles.chains, -1, particles.draws).mT.ravel()
    weights = particles.weights.ravel()[order] / particles.chains
    if most is not None:
        order = order[systematic(weights, most, 0.5)]
        return np.asfortranarray(particles.flat[order]), np.full(most, 1 / most)
    count = -(-len(order) // GROUPS) * GROUPS
    places = np.arange(len(order)) * count // len(order)
    padded, index = np.zeros(count), np.full(count, order[np.argmax(weights)])
    padded[places], index[places[weights > 0]] = (
        np.where(weights > 1e-20, weights, 0),
        order[weights > 0],
    )
    return np.asfortranarray(particles.flat[index]), padded


def _replacing_invalid(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return points in which one that has weight stands for each that has none."""
    return np.asfortranarray(
        points[np.where(weights > 0, np.arange(len(points)), weights.argmax())]
    )


def _estimate(terms: Terms, sampling: list[np.ndarray], particles: int) -> Estimate:
    """Return the estimate for terms (A,), and the influences (A, ...) of samples of the inputs."""
    groups = terms.influence.T * np.sqrt(GROUPS / (GROUPS - 1))
    influence = np.hstack([groups, *sampling, terms.doubt[:, None]])
    influence = np.pad(influence, ((0, 0), (0, BATCHES - influence.shape[1]))).astype(np.float32)
    # Single precision leaves this much, and the noise's own estimate has an error.
    noise = 1.2 * terms.noise + 1e-9
    floor = np.minimum(RESOLVED_FROM * np.hypot(np.linalg.norm(groups, axis=1), noise), 30 * noise)
    return Estimate.of(
        np.maximum(terms.value, 0),
        influence,
        saturation=terms.doubt > MAX_DOUBT,
        samples=particles,
        floor=floor,
        unseen=noise,
    )


class Reference:
    """What some particles predict at the inputs. Each part is worked out when first needed.

    It depends on no scorer's seed, so the scorers of one `ask` share it.
    """

    def __init__(
        self, belief: Belief, inputs: Inputs, rough: bool, points: np.ndarray, weights: np.ndarray
    ) -> None:
        self.belief = replace(belief)  # without its memo, which holds this
        self.rough = rough
        self.points, self.weights, self.invalid = points, weights, 0
        first = predicted(belief, points[:2], take(inputs.columns, slice(1)))
        count = FEW_INPUTS if rough or first.size > 1 or inputs.sequence else MANY_INPUTS
        cheap = first.probs() is not None or binning.signals_of(first, 2) is not None
        if inputs.sequence and inputs.threshold is None and not cheap:
            count //= 2
        self.inputs, self.sample = focused(belief, inputs, count, len(belief.history))
        self.linear = self._linear_inputs()
        width = 1 if self.linear or first.probs() is not None else 2 if first.size == 1 else 4
        self.block = BLOCK // width * min(max(BLOCK_PARTICLES // len(points), 1), 8)
        if self.linear is None:
            self.wanted  # noqa: B018, since it settles which particles count

    @classmethod
    def of(cls, belief: Belief, inputs: Inputs, rough: bool) -> "Reference":
        def make() -> Reference:
            return cls(
                belief, inputs, rough, *_in_groups(belief, ROUGH_PARTICLES if rough else None)
            )

        return belief.memo.derived(("reference", rough), inputs, make)

    @cached_property
    def _contrasts(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Some particles, and combinations of them on which any linear function vanishes."""
        count = self.points.shape[1] + 16
        if count > len(self.points) // 8:
            return None
        index = np.linspace(0, len(self.points) - 1, count).astype(int)
        some = self.points[index] - self.points[index].mean(axis=0)
        some = np.c_[some / np.maximum(np.ptp(some, axis=0), 1e-300), np.ones(count)]
        return index, np.linalg.qr(some, mode="complete")[0][:, some.shape[1] :]

    def as_linear(self, predictive: Predictive) -> Scores | None:
        """Return the outcomes' scores if they are linear in Normal latents, with known noise."""
        if predictive.size > 1 or predictive.invalid is not None:
            return None
        signals = binning.signals_of(predictive, len(self.points))
        if signals is None or self._contrasts is None:
            return None
        (index, contrasts), means, noise = (
            self._contrasts,
            signals[:, 0],
            np.ones((1, len(self.points))),
        )
        some = means[:, index] - means[:, index[:1]]
        if np.any(np.abs(some @ contrasts).max(axis=1) > 1e-6 * np.ptp(some, axis=1)):
            return None
        normal = binning.looks_normal(means, noise, self.weights).all()
        return Scores.of(means, noise, self.weights) if normal else None

    def _linear_inputs(self) -> Scores | None:
        columns = self.inputs.columns
        if self.inputs.threshold is not None or len(by_measure(columns)) > 1:
            return None
        parts = []
        for index in blocks_of(columns, BLOCK):
            part = self.as_linear(predicted(self.belief, self.points, take(columns, index)))
            if part is None:
                return None
            parts.append(part)
        return Scores.joined(parts)

    @cached_property
    def wanted(self) -> list[tuple[np.ndarray, Wanted]]:
        """Particles that predict nothing at some input are left out of every score."""
        while True:
            wanted, invalid, where = self._predicted(self.points, self.weights)
            if not invalid.any():
                return wanted
            self.invalid += int(np.sum(invalid & (self.weights > 0)))
            self.weights = valid_weights(self.weights, invalid, action_at(where, 0))
            self.points = _replacing_invalid(self.points, self.weights)

    def _predicted(
        self, points: np.ndarray, weights: np.ndarray
    ) -> tuple[list[tuple[np.ndarray, Wanted]], np.ndarray, Columns]:
        """Return each kind of input; or else the invalid particles, and the worst input."""
        inputs, seed, wanted = self.inputs, len(self.belief.history), []
        invalid, worst = np.zeros(len(points), dtype=bool), (0, inputs.columns)
        for kind in by_measure(inputs.columns):
            parts: list[Outcomes] = []
            for index in np.array_split(kind, -(-len(kind) // self.block)):
                predictive = predicted(self.belief, points, take(inputs.columns, index))
                if predictive.invalid is not None:
                    counts = predictive.invalid.sum(axis=1)
                    invalid |= predictive.invalid.any(axis=0)
                    if counts.max() > worst[0]:
                        worst = counts.max(), take(inputs.columns, index[[counts.argmax()]])
                elif invalid.any():
                    continue
                elif inputs.threshold is None:
                    parts.append(outcomes_of(predictive, weights, BINS, seed))
                else:
                    above = means_of(predictive, len(points), seed)[:, 0] > inputs.threshold
                    parts.append(binning.yes_or_no(above, weights))
            if not invalid.any():
                effort = self.belief.settings.estimator.effort / (4 if self.rough else 1)
                wanted.append((kind, Wanted(parts, inputs.weights[kind], seed, effort)))
        return wanted, invalid, worst[1]

    def scored(self, predictive: Predictive, seed: int) -> Estimate:
        """Score what the particles predict for some actions. None of them is invalid."""
        weights = self.weights
        if self.linear is not None and (scores := self.as_linear(predictive)) is not None:
            rho = Correlations.between(scores, self.linear, weights)
            exact = dependence.as_normal(rho, np.array(True))
            errors = [self.sample.influence(exact.value)]
            return _estimate(exact.mean(self.inputs.weights), errors, len(weights))
        kinds, wanted = zip(*self.wanted, strict=True)
        fine = all(x.yes_or_no for x in wanted)
        found = outcomes_of(
            predictive, weights, FINE_BINS if fine and not self.rough else BINS, seed
        )
        terms, values, sampling = zip(*(x.against(found, weights) for x in wanted), strict=True)
        errors = [self.sample.influence(np.hstack(values)[:, np.argsort(np.concatenate(kinds))])]
        errors.append(np.sum(sampling, axis=0))
        return _estimate(sum(terms[1:], terms[0]), errors, len(weights))


class PredictionScorer(Scorer):
    """For outcomes that are independent given the particle."""

    def __init__(self, belief: Belief, seed: int, rough: bool, inputs: Inputs) -> None:
        super().__init__(belief, seed, rough)
        self.inputs = inputs

    @cached_property
    def _reference(self) -> Reference:
        reference = Reference.of(self.belief, self.inputs, self.rough)
        self.most_invalid = max(self.most_invalid, reference.invalid)
        return reference

    def __call__(self, actions: Columns) -> Estimate:
        reference, problem, history = self._reference, self.belief.problem, self.belief.history

        def score(index: np.ndarray) -> Estimate:
            block = take(actions, index)
            predict = partial(problem.predict, history=history, actions=block, whole=True)
            predictive = predict(reference.points)
            if predictive.invalid is not None and len(index) > 1:
                return concatenate([score(index[i : i + 1]) for i in range(len(index))])
            return self._scored(predictive, predict, action_at(block, 0))

        job = PredictionScorer, length(actions), self.rough
        estimate = self._in_blocks(score, blocks_of(actions, reference.block), job)
        return self._with_tails(actions, estimate)

    def together(self, actions: Actions, effort: float = 1) -> Estimate:
        """The runs' outcomes enter through a regression on them (`dependence/vectors.py`)."""

        def predict(points: np.ndarray) -> Predictive:
            return joined(replicates(self.belief, points, actions))

        return self._scored(predict(self._reference.points), predict, actions[0])

    def _scored(
        self,
        predictive: Predictive,
        predict: Callable[[np.ndarray], Predictive],
        action: Mapping[str, Any],
    ) -> Estimate:
        """If some particles are invalid, there is one action, which `predict` predicts anew."""
        reference = self._reference
        if predictive.invalid is not None:
            weights = self._valid_weights(reference.weights, predictive.invalid, action)
            points = _replacing_invalid(reference.points, weights)
            reference = Reference(self.belief, self.inputs, self.rough, points, weights)
            predictive = predict(reference.points)
        return reference.scored(predictive, self.seed)


class ProcessScorer(Scorer):
    """For a Gaussian process, whose hyperparameters need few particles."""

    def __init__(
        self, belief: Belief, seed: int, rough: bool, inputs: Inputs, process: Process
    ) -> None:
        super().__init__(belief, seed, rough)
        self.process = process
        effort = max(round(belief.settings.estimator.effort * (1 if rough else 8)), 1)
        self.points = _in_groups(belief, PROCESS_PARTICLES // 8 * effort)[0]
        self.inputs, self.sample = focused(belief, inputs, FEW_INPUTS // (2 if rough else 1), seed)

    @cached_property
    def _noise(self) -> np.ndarray:
        return self.process.noise(self.points, self.inputs.columns)

    def __call__(self, actions: Columns) -> Estimate:
        blocks = blocks_of(actions, len(self.inputs.weights) // 2 + BLOCK)
        job = ProcessScorer, length(actions), len(self.points)
        return self._in_blocks(lambda index: self._scored(take(actions, index)), blocks, job)

    def _scored(self, actions: Columns) -> Estimate:
        inputs, count, parts = self.inputs, length(actions), []
        for mean, covariance in self.process.moments(self.points, [actions, inputs.columns]):
            variance = np.diagonal(covariance, axis1=1, axis2=2).copy()
            parts.append((mean, variance, covariance[:, :count, count:].copy()))
        mean, variance, cross = (np.concatenate(x) for x in zip(*parts, strict=True))
        invalid = ~(np.isfinite(mean + variance) & (variance > 0))
        if inputs.threshold is not None:
            variance[:, count:] -= self._noise
        if invalid.any():
            worst = int(np.argmax(invalid.sum(axis=0)))
            table = actions if worst < count else inputs.columns
            where = action_at(table, worst - count * (worst >= count))
            weights = self._valid_weights(np.ones(len(mean)), invalid.any(axis=1), where)
            valid = systematic(weights, len(weights), 0.5)
            mean, variance, cross = mean[valid], variance[valid], cross[valid]
        first, second = (
            Moments(mean[:, part].T, variance[:, part].T)
            for part in (slice(count), slice(count, None))
        )
        terms = process_terms(first, second, np.moveaxis(cross, 0, 2), inputs.threshold, self.seed)
        errors = [self.sample.influence(terms.value)]
        return _estimate(terms.mean(inputs.weights), errors, len(mean))
