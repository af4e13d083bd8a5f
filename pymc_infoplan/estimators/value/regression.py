"""The value of outcomes that are too sharp for reweighting, by regression.

Each particle gets one simulated outcome, and the utilities are regressed on the outcomes (Strong,
Oakley, Brennan and Breeze 2015). For one or two numbers, splines can follow any smooth posterior
mean. For more, the regression is additive, and its value is a lower bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from pymc_infoplan.estimators.estimate import batched
from pymc_infoplan.estimators.value.stakes import Bracket, Stakes, beyond_noise

KNOTS = {1: 20, 2: 6}
"""For each number of a short outcome."""
PER_TERM = 30
"""The fewest effective particles for each term of an additive regression."""
MAX_TERMS = 192
CELLS = 12


def _normal_scores(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the Normal quantile of each value's rank in its column. Equal values share one."""
    scores = np.empty(values.shape)
    for column, own in zip(values.T, scores.T, strict=True):
        places = np.unique(column, return_inverse=True)[1]
        masses = np.bincount(places, weights)
        own[:] = special.ndtri(np.clip(np.cumsum(masses) - masses / 2, 1e-4, 1 - 1e-4))[places]
    return scores


def _standardised(values: np.ndarray) -> np.ndarray:
    """Also pull in the most extreme values, on which a line would otherwise hinge."""
    low, high = np.quantile(values, [0.002, 0.998], axis=0)
    values = np.clip(values, low, high) - (low + high) / 2
    values = values / np.where(high > low, high - low, 1.0)
    return np.asarray((values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12))


class Readings:
    """The simulated outcomes (replicates, N, Y) of one action, a row for each particle."""

    def __init__(self, outcomes: np.ndarray, weights: np.ndarray) -> None:
        self.outcomes, self.weights = outcomes, weights
        self.size = outcomes.shape[0] * outcomes.shape[2]

    @cached_property
    def summaries(self) -> np.ndarray:
        """(3, N, Y): the means over replicates of the value, its Normal score and that squared."""
        count, particles, size = self.outcomes.shape
        flat = self.outcomes.reshape(-1, size)
        scores = _normal_scores(flat, np.tile(self.weights, count) / count)
        kinds = np.array([_standardised(flat), scores, (scores**2 - 1) / np.sqrt(2)])
        return np.asarray(kinds.reshape(3, count, particles, size).sum(axis=1) / np.sqrt(count))


def _splines(readings: Sequence[Readings]) -> np.ndarray:
    """Return a line in each number, and products of piecewise linear functions of their ranks."""
    values = np.hstack([np.hstack(list(x.outcomes)) for x in readings])
    weights, knots = readings[0].weights, KNOTS[values.shape[1]]
    knots = int(np.clip((1 / (weights @ weights) / PER_TERM) ** (1 / values.shape[1]), 2, knots))
    terms = np.ones((len(values), 1))
    for scores in _normal_scores(values, weights).T:
        places = (np.clip(scores, -2.2, 2.2) / 4.4 + 0.5) * (knots - 1)
        hats = np.maximum(1 - np.abs(places[:, None] - np.arange(knots)), 0)
        terms = (terms[:, :, None] * hats[:, None]).reshape(len(values), -1)
    return np.hstack([_standardised(values), terms])


def _leading(terms: np.ndarray, count: int) -> np.ndarray:
    """Return about the first `count` principal components, by a few power iterations."""
    if terms.shape[1] <= count:
        return terms
    axes = np.random.default_rng(0).standard_normal((terms.shape[1], count))
    for _ in range(3):
        axes = np.linalg.qr(terms.T @ (terms @ axes))[0]
    return np.asarray(terms @ axes)


def _additive(readings: Sequence[Readings], stakes: Stakes) -> np.ndarray:
    values, scores, squares = np.concatenate([x.summaries for x in readings], axis=2)
    most = int(np.clip(1 / stakes.square / PER_TERM, 4, MAX_TERMS))
    values = _leading(values, most * 3 // 4)
    # For Normal outcomes the ranks add nothing to the values, so only what differs is kept.
    bends = np.hstack([scores, squares])
    bends = bends - values @ np.linalg.lstsq(values, bends, rcond=1e-6)[0]
    bends = _leading(bends[:, bends.std(axis=0) > 0.1], min(most - values.shape[1], 24))
    return np.hstack([values, bends])


@dataclass(frozen=True, eq=False)
class Fit:
    """The mean gains that a regression expects from each particle's outcome."""

    means: np.ndarray
    """(N, K)."""
    choices: np.ndarray
    crossed: np.ndarray
    """(N,): the choices by the regression on the other half of the particles."""
    terms: int
    size: int
    """The numbers in the outcome."""

    @classmethod
    def of(cls, stakes: Stakes, readings: Sequence[Readings]) -> "Fit":
        size, weights = sum(x.size for x in readings), stakes.weights
        design = np.ones((len(weights), 1))
        if size:
            terms = _splines(readings) if size in KNOTS else _additive(readings, stakes)
            design = np.hstack([design, terms - weights @ terms])
        weighted, single = design * weights[:, None], design.astype(np.float32)
        grams = [weighted[half].T @ design[half] for half in stakes.halves]
        sums = [
            stakes.mean_gains(weighted[half].T.astype(np.float32), half) for half in stakes.halves
        ]
        # A slight ridge keeps a term that few particles inform near zero.
        ridge = np.diag(np.append(0, np.full(design.shape[1] - 1, 0.1 * stakes.square)))

        def fitted(rows: slice, gram: np.ndarray, total: np.ndarray) -> np.ndarray:
            solution = linalg.lu_solve(linalg.lu_factor(gram + ridge), total)
            return np.asarray(single[rows] @ solution.astype(np.float32))

        means = fitted(slice(None), grams[0] + grams[1], sums[0] + sums[1])
        others = map(fitted, stakes.halves, grams[::-1], sums[::-1])
        crossed = np.concatenate([x.argmax(axis=1) for x in others])
        return cls(means, means.argmax(axis=1), crossed, design.shape[1], size)

    def margins(self) -> np.ndarray:
        """Return by how much each particle's outcome favours one choice over the next, (N,)."""
        top = np.partition(self.means, -2, axis=1)
        return np.asarray(top[:, -1] - top[:, -2])

    def information(self, stakes: Stakes) -> float:
        """Return a lower bound on the information about the best choice: that in its own choice."""
        margins = self.margins()
        cells = max(1, CELLS // len(np.unique(self.choices)) * 2)
        edges = np.quantile(margins, np.linspace(0, 1, cells + 1)[1:-1])
        seen = self.choices * cells + np.searchsorted(edges, margins)

        def mutual(seen: np.ndarray) -> float:
            both = seen * (stakes.best.max() + 1) + stakes.best
            joint, *each = (
                special.entr(np.bincount(x, stakes.weights)).sum()
                for x in (both, seen, stakes.best)
            )
            return float(sum(each) - joint)

        return max(mutual(seen) - mutual(np.random.default_rng(0).permutation(seen)), 0.0)


def regressed(stakes: Stakes, before: Fit, after: Fit, highest: float) -> Bracket:
    """Return what the outcomes of `after` add to those of `before`. It cannot pass `highest`."""
    rows, weights, gains = np.arange(len(stakes.weights)), stakes.weights, stakes.gains
    plain = weights @ (after.means[rows, after.choices] - after.means[rows, before.choices])
    crossed = weights @ (gains[rows, after.crossed] - gains[rows, before.crossed])
    worth = gains[rows, after.choices] - gains[rows, before.choices]
    influence = batched((weights * (worth - weights @ worth))[None])[0]
    moved = weights @ ((after.means - before.means) ** 2 @ stakes.relevance.astype(np.float32))
    bias = max(after.terms - before.terms, 3) * stakes.square
    promise = beyond_noise(moved, bias, stakes.square)
    found = Bracket(plain, crossed, influence, promise, tie=0.0 if before.size else stakes.tie)
    left = stakes.perfect / stakes.scale - weights @ gains[rows, after.choices]
    room = max(min(highest - found.value, left), 0.0)
    if after.size in KNOTS:
        return replace(found, unseen=0.02 * room * (after.size - 1))
    return replace(found, shortfall=room)
