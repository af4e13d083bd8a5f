"""Expected predictive information gain (EPIG; Bickford Smith et al. 2023).

With weights w over inputs x*, and y* a new outcome at one of them, an action scores

    sum over x* of w(x*) I(y; y*).

With a threshold, y* is whether the outcome's mean at x* lies above it (Letham et al. 2022).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, action_at, by_measure, described, length, take
from pymc_infoplan.eig import binning, dependence
from pymc_infoplan.eig.bins import BINS, FINE_BINS, GROUPS, Scores
from pymc_infoplan.eig.dependence import Correlations, Terms
from pymc_infoplan.eig.estimate import BATCHES, RESOLVED_FROM, Estimate, concatenate
from pymc_infoplan.eig.means import means_of
from pymc_infoplan.eig.predictive import Predictive
from pymc_infoplan.eig.process import Moments, process_terms
from pymc_infoplan.errors import ActionError
from pymc_infoplan.goals.focus import SCOUTED, blocks_of, focused
from pymc_infoplan.goals.goal import Goal, Scorer
from pymc_infoplan.goals.information import InformationScorer
from pymc_infoplan.goals.inputs import Inputs, predicted
from pymc_infoplan.goals.wanted import Outcomes, Wanted, outcomes_of
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.problem import Process

MAX_INPUTS = SCOUTED
"""How many points stand for a Box."""
MANY_INPUTS, FEW_INPUTS = 512, 128
"""How many inputs are used: the fewer for a Gaussian process, a vector, or a rough score."""
ROUGH, PROCESS_PARTICLES = 512, 384
BLOCK, BLOCK_PARTICLES = 32, 4096
"""How many actions or inputs are predicted at once, for so many particles."""
MAX_DOUBT = 0.35
"""From this doubt in nats, a score is marked as saturated."""


@dataclass(frozen=True, eq=False)
class PredictiveInformation(Goal):
    """Learn to predict at some inputs."""

    inputs: Inputs

    def scorer(self, belief: Belief, seed: int, rough: bool = False) -> Scorer:
        if (process := belief.problem.process(belief.history)) is not None:
            return ProcessScorer(belief, seed, self.inputs, process, rough)
        return PredictionScorer(belief, seed, self.inputs, rough)

    def screener(self, belief: Belief, seed: int) -> Scorer | None:
        return self.scorer(belief, seed, True) if len(belief.particles.flat) >= 4 * ROUGH else None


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


def _without(
    invalid: np.ndarray, points: np.ndarray, weights: np.ndarray, action: Columns, role: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return points and weights in which a valid point of no weight stands for each invalid one."""
    left = np.where(invalid, 0, weights)
    if not left.any():
        raise ActionError(
            f"At {described(action_at(action, 0))} the outcome's parameters are invalid or NaN for "
            f"all the particles. Leave that {role} out."
        )
    index = np.where(invalid, np.argmax(left), np.arange(len(left)))
    return np.asfortranarray(points[index]), left / left.sum()


def _estimate(terms: Terms, sampling: list[np.ndarray], particles: int) -> Estimate:
    """Return the estimate for terms (A,), and the influences (A, ...) of samples of the inputs."""
    groups = terms.influence.T * np.sqrt(GROUPS / (GROUPS - 1))
    influence = np.hstack([groups, *sampling, terms.doubt[:, None]])
    influence = np.pad(influence, ((0, 0), (0, BATCHES - influence.shape[1]))).astype(np.float32)
    # Single precision leaves this much, and the noise's own estimate has an error.
    noise = 1.2 * terms.noise + 1e-9
    floor = np.minimum(RESOLVED_FROM * np.hypot(np.linalg.norm(groups, axis=1), noise), 30 * noise)
    zeros, samples = np.zeros(len(noise)), np.full(len(noise), float(particles))
    saturation = np.where(terms.doubt > MAX_DOUBT, 1.0, 0.0)
    mi = np.maximum(terms.value, 0)
    return Estimate(mi, influence, saturation, zeros, samples, zeros.copy(), floor, noise)


class Reference:
    """What some particles predict at the inputs. Each part is worked out when first needed.

    It depends on no scorer's seed, so the scorers of one `ask` share it.
    """

    def __init__(
        self, belief: Belief, inputs: Inputs, rough: bool, points: np.ndarray, weights: np.ndarray
    ) -> None:
        self.belief, self.given, self.rough = replace(belief), inputs, rough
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
        kept = belief.predictions.get(key := ("inputs", rough))
        if (
            kept is None
            or kept.belief.particles is not belief.particles
            or kept.given is not inputs
        ):
            kept = cls(belief, inputs, rough, *_in_groups(belief, ROUGH if rough else None))
            belief.predictions[key] = kept
        return kept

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
            self.points, self.weights = _without(invalid, self.points, self.weights, where, "input")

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
                wanted.append((kind, Wanted(parts, inputs.weights[kind], seed, self.rough)))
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


class PredictionScorer(InformationScorer):
    """For outcomes that are independent given the particle."""

    def __init__(self, belief: Belief, seed: int, inputs: Inputs, rough: bool) -> None:
        self.belief, self.seed, self.most_invalid = belief, seed, 0
        self.inputs, self.rough = inputs, rough

    def __call__(self, actions: Columns) -> Estimate:
        belief, reference = self.belief, Reference.of(self.belief, self.inputs, self.rough)
        self.most_invalid = max(self.most_invalid, reference.invalid)

        def score(index: np.ndarray) -> Estimate:
            block, points, weights = take(actions, index), reference.points, reference.weights
            predictive = belief.problem.predict(points, belief.history, block, whole=True)
            if predictive.invalid is None:
                return reference.scored(predictive, self.seed)
            if len(index) > 1:
                return concatenate([score(index[i : i + 1]) for i in range(len(index))])
            [invalid] = predictive.invalid
            self.most_invalid = max(self.most_invalid, int(np.sum(invalid & (weights > 0))))
            valid = _without(invalid, points, weights, block, "candidate")
            own = Reference(belief, self.inputs, self.rough, *valid)
            predictive = belief.problem.predict(own.points, belief.history, block, whole=True)
            return own.scored(predictive, self.seed)

        blocks = blocks_of(actions, reference.block)
        parts = self._each(score, blocks, ("seconds", length(actions), self.rough, "predictions"))
        return concatenate(parts).take(np.argsort(np.concatenate(blocks)))


class ProcessScorer(InformationScorer):
    """For a Gaussian process, whose hyperparameters need few particles."""

    def __init__(
        self, belief: Belief, seed: int, inputs: Inputs, process: Process, rough: bool
    ) -> None:
        self.belief, self.seed, self.process, self.most_invalid = belief, seed, process, 0
        self.points = _in_groups(belief, PROCESS_PARTICLES // (8 if rough else 1))[0]
        self.inputs, self.sample = focused(belief, inputs, FEW_INPUTS // (2 if rough else 1), seed)

    @cached_property
    def _noise(self) -> np.ndarray:
        return self.process.noise(self.points, self.inputs.columns)

    def __call__(self, actions: Columns) -> Estimate:
        blocks = blocks_of(actions, len(self.inputs.weights) // 2 + BLOCK)
        job = "seconds", length(actions), len(self.points), "process"
        return concatenate(self._each(lambda x: self._scored(take(actions, x)), blocks, job))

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
            worst = np.argmax(invalid.sum(axis=0), keepdims=True)
            table, role = (actions, "candidate") if worst < count else (inputs.columns, "input")
            where = take(table, worst - count * (worst >= count))
            weights = _without(invalid.any(axis=1), mean, np.ones(len(mean)), where, role)[1]
            share = np.mean(weights == 0) * len(self.belief.particles.flat)
            self.most_invalid = max(self.most_invalid, int(share))
            valid = systematic(weights, len(weights), 0.5)
            mean, variance, cross = mean[valid], variance[valid], cross[valid]
        first, second = (
            Moments(mean[:, part].T, variance[:, part].T)
            for part in (slice(count), slice(count, None))
        )
        terms = process_terms(first, second, np.moveaxis(cross, 0, 2), inputs.threshold, self.seed)
        errors = [self.sample.influence(terms.value)]
        return _estimate(terms.mean(inputs.weights), errors, len(mean))
