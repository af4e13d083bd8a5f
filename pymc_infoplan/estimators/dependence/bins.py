"""An outcome as one of a few bins, with each particle's probability of each bin.

Particles come in `GROUPS` groups of neighbours, whose differences give standard errors.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy import special

from pymc_infoplan.core.jit import Kernels, declared, doubles, singles
from pymc_infoplan.core.vector_math import f32, simd_njit

GROUPS = 16
BINS, FINE_BINS = 12, 32
"""The finer are affordable against a yes or no, whose step they must locate."""


@cache
def levels(count: int) -> np.ndarray:
    """Return the probabilities below the edges of `count` bins, which are narrower in the tails."""
    spread = 1.6 if count <= BINS else 1.35
    return np.asarray(special.ndtr(spread * special.ndtri(np.arange(1, count) / count)))


def normal_scores(masses: np.ndarray) -> np.ndarray:
    """Return the mean of a standard Normal in consecutive intervals with these masses (..., K)."""
    below = np.cumsum(masses, axis=-1)
    above = np.cumsum(masses[..., ::-1], axis=-1)[..., ::-1]
    tails = np.minimum(below[..., :-1], above[..., 1:]) / below[..., -1:]
    heights = np.zeros((*masses.shape[:-1], masses.shape[-1] + 1))
    heights[..., 1:-1] = np.exp(-(special.ndtri(tails) ** 2) / 2) / np.sqrt(2 * np.pi)
    return np.asarray(np.clip(-np.diff(heights) / np.maximum(masses, 1e-300), -10, 10))


def kept_variance(masses: np.ndarray) -> np.ndarray:
    """Return the variance of the `normal_scores`."""
    return np.asarray(np.sum(masses * normal_scores(masses) ** 2, axis=-1))


@cache
def usual_loss(count: int) -> float:
    """Return the share of a continuous outcome's variance that `count` bins hide."""
    return 1 - float(kept_variance(np.diff(levels(count), prepend=0, append=1)))


def by_group(values: np.ndarray) -> np.ndarray:
    """Return values (..., N) of the particles as (GROUPS, ..., N / GROUPS), without a copy."""
    last = values.ndim - 1
    return values.reshape(*values.shape[:-1], GROUPS, -1).transpose(last, *range(last), last + 1)


@dataclass(frozen=True, eq=False)
class Scores:
    """A number for each of A outcomes, with mean 0 and variance 1 over particles and noise."""

    means: np.ndarray
    """(A, N): its mean given each particle."""
    squares: np.ndarray
    """(GROUPS, A): each group's share of its variance."""

    @classmethod
    def of(cls, mean: np.ndarray, variance: np.ndarray, weights: np.ndarray) -> "Scores":
        """Standardise outcomes that have these moments (A, N) given each particle."""
        centred = mean - (mean @ weights)[:, None]
        shares = by_group(weights)[..., None]
        squares = (by_group(centred * centred) @ shares + by_group(variance) @ shares)[..., 0]
        total = np.maximum(squares.sum(axis=0), 1e-300)
        centred /= np.sqrt(total)[:, None]
        return cls(centred, squares / total)

    @classmethod
    def joined(cls, parts: list["Scores"]) -> "Scores":
        """Return the scores of several blocks as one."""
        return cls(np.vstack([x.means for x in parts]), np.hstack([x.squares for x in parts]))


@dataclass(frozen=True, eq=False)
class Bins:
    """The outcomes of A actions."""

    probs: np.ndarray
    """(A, K, N), in single precision."""
    weights: np.ndarray
    """(N,), summing to one."""
    loss: np.ndarray
    """(A,): the share of the variance that the bins hide."""
    normal: np.ndarray
    """(A,): whether the outcome is Normal given a particle, and also over all of them."""
    moments: tuple[np.ndarray, np.ndarray] | None = None
    """Its mean and variance given a particle, (A, N), if any is `normal`."""

    def take(self, index: np.ndarray) -> "Bins":
        moments = self.moments and (self.moments[0][index], self.moments[1][index])
        return Bins(self.probs[index], self.weights, self.loss[index], self.normal[index], moments)

    @classmethod
    def joined(cls, parts: list["Bins"]) -> "Bins":
        """Return the outcomes of several blocks as one."""
        ends, weights = np.cumsum([0, *(len(x.probs) for x in parts)]), parts[0].weights
        probs = np.zeros((ends[-1], max(x.probs.shape[1] for x in parts), len(weights)), f32)
        normal = np.concatenate([x.normal for x in parts])
        moments = np.ones((2, ends[-1] if normal.any() else 0, len(weights)))
        for part, rows in zip(parts, map(slice, ends, ends[1:]), strict=False):
            probs[rows, : part.probs.shape[1]] = part.probs
            if part.moments is not None and part.normal.any():
                moments[0, rows], moments[1, rows] = part.moments
        loss = np.concatenate([x.loss for x in parts])
        return cls(probs, weights, loss, normal, (moments[0], moments[1]) if normal.any() else None)

    @cached_property
    def margins(self) -> np.ndarray:
        """(GROUPS, A, K): the probability of each group and bin."""
        sums = np.empty((GROUPS, *self.probs.shape[:2]))
        _by_groups(self.probs, self.weights.astype(f32), sums)
        return sums

    @cached_property
    def weighted(self) -> np.ndarray:
        """(GROUPS, N / GROUPS, K A): probabilities times weights. Of two bins, only the first."""
        some = self.probs[:, : 1 if self.probs.shape[1] == 2 else None] * self.weights.astype(f32)
        return np.ascontiguousarray(by_group(some.swapaxes(0, 1).reshape(-1, some.shape[2])).mT)

    @cached_property
    def scores(self) -> Scores:
        """The Normal score of the bin."""
        masses = self.margins.sum(axis=0)
        values = normal_scores(masses)
        values -= np.sum(masses * values, axis=1, keepdims=True)
        values /= np.sqrt(np.maximum(np.sum(masses * values**2, axis=1, keepdims=True), 1e-30))
        means = (values[:, None].astype(f32) @ self.probs)[:, 0]
        return Scores(means, np.sum(self.margins * values**2, axis=2))

    @cached_property
    def raw(self) -> Scores:
        """The outcome itself, which needs `moments`."""
        assert self.moments is not None
        return Scores.of(*self.moments, self.weights)

    @cached_property
    def known_noise(self) -> np.ndarray:
        """(A,): whether it is `normal`, with a variance on which the particles agree."""
        if self.moments is None:
            return self.normal
        variance = self.moments[1]
        return np.asarray(self.normal & (variance.max(axis=1) <= 1.1 * variance.min(axis=1)))


@declared(Kernels.PREDICTIONS, *singles(3, 1), *doubles(3))
@simd_njit
def _by_groups(probs: Any, v: Any, out: Any) -> None:
    size = len(v) // GROUPS
    for a in range(len(probs)):
        for k in range(probs.shape[1]):
            row = probs[a, k]
            for g in range(GROUPS):
                total = f32(0)
                for j in range(np.uint64(g * size), np.uint64(g * size + size)):
                    total += v[j] * row[j]
                out[g, a, k] = total


@dataclass(frozen=True, eq=False)
class Outline:
    """What correlations need of several blocks of `Bins`, whose probabilities are not copied."""

    blocks: list[Bins]

    @cached_property
    def loss(self) -> np.ndarray:
        return np.concatenate([x.loss for x in self.blocks])

    @cached_property
    def normal(self) -> np.ndarray:
        return np.concatenate([x.normal for x in self.blocks])

    @cached_property
    def known_noise(self) -> np.ndarray:
        return np.concatenate([x.known_noise for x in self.blocks])

    @cached_property
    def margins(self) -> np.ndarray:
        count = max(x.probs.shape[1] for x in self.blocks)
        pads = (((0, 0), (0, 0), (0, count - x.probs.shape[1])) for x in self.blocks)
        return np.hstack([np.pad(x.margins, pad) for x, pad in zip(self.blocks, pads, strict=True)])

    @cached_property
    def scores(self) -> Scores:
        return Scores.joined([x.scores for x in self.blocks])

    @cached_property
    def raw(self) -> Scores:
        """It means nothing where an outcome is not `normal`."""
        return Scores.joined([x.raw if x.moments else x.scores for x in self.blocks])

    def take(self, index: np.ndarray) -> Bins:
        """Return the outcomes at places that are in rising order."""
        ends = np.cumsum([0, *(len(x.probs) for x in self.blocks)])
        shares = zip(
            self.blocks, np.split(index, np.searchsorted(index, ends[1:-1])), ends, strict=False
        )
        return Bins.joined([x.take(own - start) for x, own, start in shares if len(own)])
