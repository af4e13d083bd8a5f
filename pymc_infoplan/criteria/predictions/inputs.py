"""The inputs at which predictions are wanted, what particles predict there, and samples of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_infoplan.core.runs import MEASURE, Columns, blocks_of, by_neighbours, length, take
from pymc_infoplan.errors import NotGaussian
from pymc_infoplan.estimators.means import means_of
from pymc_infoplan.estimators.predictive.base import Predictive
from pymc_infoplan.estimators.predictive.part import Part
from pymc_infoplan.inference.belief import Belief

SPLITS = 16
"""The sampling error of a mean over inputs is held as this many influences."""


def predicted(belief: Belief, points: np.ndarray, actions: Columns) -> Predictive:
    """Return what points predict for inputs: of one outcome alone, if `measure` names one."""
    problem, history = belief.problem, belief.history
    if MEASURE not in actions or len(problem.schema.measured(actions)) == 1:
        return problem.predict(points, history, actions, whole=True)
    rest = {name: column for name, column in actions.items() if name != MEASURE}
    return Part(problem.predict(points, history, rest or actions, whole=True), actions[MEASURE][0])


def mean_outcomes(belief: Belief, inputs: Columns, points: np.ndarray, exact: bool) -> np.ndarray:
    """Return the outcomes' means (N, M, Y), padded with zeros. `exact` ones need a formula."""
    parts = []
    for index in (blocks := blocks_of(inputs, 32)):
        predictive = predicted(belief, points, take(inputs, index))
        if exact and predictive.means() is None:
            raise NotGaussian("the outcome's mean has no formula")
        parts.append(means_of(predictive, len(points), seed=0))
    found = np.zeros((length(inputs), max(part.shape[1] for part in parts), len(points)))
    for index, part in zip(blocks, parts, strict=True):
        found[index, : part.shape[1]] = part
    return np.moveaxis(found, 2, 0)


@dataclass(frozen=True)
class Sample:
    """Some places among weighted items, whose weighted sum estimates that of all."""

    index: np.ndarray
    weights: np.ndarray
    missing: np.ndarray
    """The chance that each might not have been taken."""

    def influence(self, values: np.ndarray) -> np.ndarray:
        """Return the sampling error (A, SPLITS) of the weighted sum of values (A, places).

        The sample is stratified, so the error is judged from the differences between neighbours.
        """
        return np.asarray(values @ self._contrasts)

    @cached_property
    def _contrasts(self) -> np.ndarray:
        drawn, contrasts = np.flatnonzero(self.missing), np.zeros((len(self.index), SPLITS))
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(drawn[1:]))
        sizes, batches = (
            signs * np.sqrt(self.missing[drawn[1:]] / 2),
            np.arange(len(signs)) % SPLITS,
        )
        contrasts[drawn[1:], batches] += sizes
        contrasts[drawn[:-1], batches] -= sizes
        return np.asarray(contrasts * self.weights[:, None])


def sampled(weights: np.ndarray, sizes: np.ndarray, count: int, seed: int) -> Sample:
    """Take up to `count` items, by chances in proportion to their positive `sizes`.

    One is drawn from each stretch of the list, and weighted as by Horvitz and Thompson.
    """
    chances, sure = np.ones(len(sizes)), np.full(len(sizes), len(sizes) <= count)
    while not sure.all():
        chances = np.where(sure, 1, sizes * (count - sure.sum()) / sizes[~sure].sum())
        if not np.any(chances[~sure] >= 1) or np.sum(chances >= 1) >= count:
            break
        sure = chances >= 1
    ends = np.cumsum(np.where(sure, 0, chances))
    strata = round(ends[-1])
    marks = (np.arange(strata) + np.random.default_rng(seed).random(strata)) / max(strata, 1)
    times = sure + np.bincount(np.searchsorted(ends, marks * ends[-1]), minlength=len(sizes))
    index = np.flatnonzero(times)
    missing = np.maximum(1 - chances[index], 0)
    return Sample(index, weights[index] * times[index] / chances[index], missing)


@dataclass(frozen=True, eq=False)
class Inputs:
    """Checked actions. One outcome of several is named in their column `measure`."""

    columns: Columns
    weights: np.ndarray
    """Positive, and summing to one."""
    threshold: float | None
    sequence: bool = False
    """Whether they are a Sobol sequence over a Box, so that the first of them are a sample."""

    @cached_property
    def _order(self) -> np.ndarray:
        return by_neighbours(self.columns)

    def some(self, count: int, seed: int) -> tuple["Inputs", Sample]:
        """Return at most `count` of the inputs, with neighbours together, and their sample."""
        if self.sequence:
            count = min(2 ** int(np.log2(count)), length(self.columns))
            index = by_neighbours(take(self.columns, slice(count)))
            sample = Sample(index, np.full(count, 1 / count), np.full(count, 1 / 2))
        else:
            weights = self.weights[self._order]
            sample = sampled(weights, weights, count, seed)
            index = self._order[sample.index]
        return replace(self, columns=take(self.columns, index), weights=sample.weights), sample
