"""Expected information gain about all latents x: the mutual information I(y; x) of each action.

    I(y; x) = E[log p(y | x) - log p(y)]        (Lindley 1956)

The estimators in `eig` compute it. This module hands them the actions in blocks, on threads.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import MEASURE, Columns, action_at, by_measure, described, take
from pymc_infoplan.eig.estimate import Estimate, concatenate
from pymc_infoplan.eig.estimator import Estimator
from pymc_infoplan.eig.gradient import information_gradient
from pymc_infoplan.eig.pooled import PooledEstimator
from pymc_infoplan.eig.predictive import Predictive
from pymc_infoplan.errors import ActionError
from pymc_infoplan.goals.goal import Goal
from pymc_infoplan.goals.unseen import FAINT_NATS, TailSample
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.smc.particles import merge_copies

BLOCK_ELEMENTS = 2**17
"""How many parameter values, over actions, particles and the outcome, one block holds."""
KEPT_ELEMENTS = 2**21
"""Predictions for this many are kept from one ask to the next, until the particles move."""
BRIEF = 0.008
"""Seconds of scoring below which threads cost more than they save."""


@dataclass(frozen=True)
class Information(Goal):
    """Learn about all latents."""

    all_latents = True

    def scorer(self, belief: Belief, seed: int) -> "InformationScorer":
        return DifferentiableScorer(belief, seed)

    def screener(self, belief: Belief, seed: int) -> "InformationScorer | None":
        many = len(belief.particles.flat) >= 2048
        return DifferentiableScorer(belief, seed, rough=True) if many else None


class InformationScorer:
    """A `rough` one uses an eighth of the particles, and a quarter of the outcomes."""

    def __init__(self, belief: Belief, seed: int, rough: bool = False) -> None:
        self.belief, self.problem, self.seed, self.rough = belief, belief.problem, seed, rough
        self.estimator, self.most_invalid = belief.settings.estimator, 0
        self.points, self.weights = belief.particles.flat, belief.particles.weights
        if rough:
            count = max(self.weights.shape[1] // 8, 512 // len(self.weights))
            sample = belief.particles.resampled(np.random.default_rng(seed), count)
            self.points = sample.reshape(-1, sample.shape[2])
            self.weights = np.full(sample.shape[:2], 1 / count)
            self.estimator = self.estimator.scaled(1 / 4)
        self.points = np.asfortranarray(self.points)
        self.weights = self._merged(self.points, self.weights)

    about_all = True

    def __call__(self, actions: Columns) -> Estimate:
        estimate = self._estimate(actions)
        if self.rough or estimate.mi.min() >= FAINT_NATS:
            return estimate
        return self._tails.allowed_for(actions, estimate, self.about_all)

    @cached_property
    def _tails(self) -> TailSample:
        return TailSample.of(self.belief)

    def _estimate(self, actions: Columns) -> Estimate:
        return self._about(actions, self.points, self.weights, self.estimator, self.seed)

    def _merged(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        merging = self.estimator.pools and not self.problem.discrete
        return merge_copies(points, weights) if merging else weights

    def _about(
        self,
        actions: Columns,
        points: np.ndarray,
        weights: np.ndarray,
        estimator: Estimator,
        seed: int,
        bins: np.ndarray | None = None,
    ) -> Estimate:
        """Return the information about the particle, or about its bin."""
        blocks, elements = self._blocks(actions, len(points))
        keep = points is self.points and not self.rough and elements <= KEPT_ELEMENTS
        predict = self._predictor(points, keep and self.problem.memoryless)

        def score(index: np.ndarray) -> Estimate:
            predictive = predict(take(actions, index))
            invalid = predictive.invalid
            if invalid is None or not invalid[:, weights.ravel() > 0].any():
                return estimator.estimate(predictive, weights, seed, bins)
            if len(index) > 1:
                return concatenate([score(index[i : i + 1]) for i in range(len(index))])
            valid = np.where(invalid.reshape(weights.shape), 0.0, weights)
            if not valid.any(axis=1).all():
                raise ActionError(
                    f"At {described(action_at(actions, index[0]))} the outcome's parameters are "
                    "invalid or NaN for all the particles of a chain. Leave that candidate out."
                )
            self.most_invalid = max(self.most_invalid, int(np.sum(valid != weights)))
            return estimator.estimate(predictive, valid / valid.sum(1, keepdims=True), seed, bins)

        parts = self._each(score, blocks, ("seconds", elements, bins is None))
        return concatenate(parts).take(np.argsort(np.concatenate(blocks)))

    def _each(
        self, score: Callable[[np.ndarray], Estimate], blocks: list[np.ndarray], job: tuple
    ) -> list[Estimate]:
        """Score the blocks on threads, unless the same `job` was too brief last time to gain."""
        settings, memory, parts = self.belief.settings, self.belief.predictions, []
        threads = min(settings.cores, len(blocks)) if memory.get(job, np.inf) > BRIEF else 1
        pool = ThreadPoolExecutor(threads) if threads > 1 else None
        shown, started = settings.progressbar and len(blocks) > 8, time.perf_counter()
        try:
            with progress("Scoring", len(blocks), shown) as advance:
                for part in (pool.map if pool else map)(score, blocks):
                    parts.append(part)
                    advance(1)
        finally:
            if pool:
                pool.shutdown(wait=False, cancel_futures=True)
        memory[job] = time.perf_counter() - started
        return parts

    def _blocks(self, actions: Columns, particles: int) -> tuple[list[np.ndarray], int]:
        """Split the actions into blocks of even size, and count their parameter values."""
        blocks, elements, kinds = [], 0, self.belief.predictions
        for index in by_measure(actions):
            first = take(actions, index[:1])
            key = repr([first.get(MEASURE), *(column.shape for column in first.values())])
            if (kind := kinds.get(key)) is None:
                ends = self.points[[0, -1]]
                sample = self.problem.predict(ends, self.belief.history, first)
                kinds[key] = kind = sample.size, sample.tabulated
            size, tabulated = kind
            # Parameters that are not tabulated are recomputed for each chunk of outcomes.
            width = size * (1 if tabulated else 32)
            # On the way to the parameters, each number of a long action may meet each particle.
            width = max(width, sum(column.size for column in first.values()) // 16)
            step = int(np.clip(BLOCK_ELEMENTS // (particles * width), 1, 256))
            blocks += np.array_split(index, -(-len(index) // step))
            elements += len(index) * particles * size
        return blocks, elements

    def _predictor(self, points: np.ndarray, keep: bool) -> Callable[[Columns], Predictive]:
        kept = self.belief.predictions

        def predict(actions: Columns) -> Predictive:
            if not keep:
                return self.problem.predict(points, self.belief.history, actions)
            key = tuple(
                (name, x.shape, x.dtype, tuple(x.flat) if x.dtype == object else x.tobytes())
                for name, x in actions.items()
            )
            predictive = kept.get(key) or self.problem.predict(points, self.belief.history, actions)
            if len(kept) > 2 * KEPT_ELEMENTS // BLOCK_ELEMENTS:
                kept.clear()
            kept[key] = predictive
            return predictive

        return predict


class DifferentiableScorer(InformationScorer):
    """Information about all latents, with its gradient for the families that have one."""

    def gradient(self, action: Columns) -> Columns | None:
        """Return the derivatives of one action's ranking score by its real inputs, or None."""
        if not isinstance(self.estimator, PooledEstimator):
            return None
        predictive = self.problem.predict(self.points, self.belief.history, action)
        if predictive.pullback is None:
            return None
        slopes = information_gradient(predictive, self.weights, self.seed, self.estimator.outer)
        return None if slopes is None else predictive.pullback(slopes)
