"""Turn a predictive distribution into `Bins`.

An outcome with few values keeps them. Any other scalar is cut at fixed quantiles of its predictive
distribution, so its scale and its tails do not matter. The probabilities come from the first of
these that applies: a list of the outcomes, a Normal's distribution function, the density at two
outcomes in each bin, and simulated outcomes.
"""

from typing import Any

import numpy as np

from pymc_infoplan.core.jit import Kernels, declared, doubles, flags, integers, njit, singles
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.vector_math import f32, simd_njit
from pymc_infoplan.estimators.dependence.bins import BINS, Bins, kept_variance, levels, usual_loss
from pymc_infoplan.estimators.dependence.densities import listed_probs, node_probs
from pymc_infoplan.estimators.estimator import simulated
from pymc_infoplan.estimators.predictive.base import Predictive
from pymc_infoplan.estimators.predictive.families import MvNormal, Normal

MAX_LISTED = 64
"""A vector with up to this many values keeps them."""
REPLICATES = 4
"""How many outcomes are simulated for each particle."""


def signals_of(predictive: Predictive, particles: int) -> np.ndarray | None:
    """Return the means (A, Y, N) in units of the noise, if that is Normal and known."""
    if isinstance(predictive, MvNormal) and predictive.lower.shape[1] == 1:
        signals = predictive.white_mean.mT
    elif isinstance(predictive, Normal) and not predictive.bounds and predictive.sd.shape[2] == 1:
        signals = predictive.mean * predictive.rate
    else:
        return None
    return np.broadcast_to(signals, (predictive.actions, predictive.size, particles))


def yes_or_no(yes: np.ndarray, weights: np.ndarray) -> Bins:
    """Return the bins for probabilities (A, N). The rarer answer is first, for its digits."""
    probs = np.empty((len(yes), 2, len(weights)), f32)
    _answers(np.require(yes, requirements=("C", "W")), weights, probs)
    return Bins(probs, weights, np.zeros(len(yes)), np.zeros(len(yes), dtype=bool))


@declared(Kernels.PREDICTIONS, *doubles(2, 1), *singles(3))
@declared(Kernels.PREDICTIONS, *flags(2), *doubles(1), *singles(3))
@simd_njit
def _answers(yes: Any, v: Any, out: Any) -> None:
    for a in range(len(yes)):
        chances, mean = yes[a], 0.0
        for j in range(len(v)):
            mean += v[j] * chances[j]
        ones, zeros = out[a, int(mean > 0.5)], out[a, int(mean <= 0.5)]
        for j in range(len(v)):
            ones[j], zeros[j] = chances[j], 1.0 - chances[j]


def binned(predictive: Predictive, weights: np.ndarray, count: int, seed: int) -> Bins | None:
    """Return `count` bins, or None for a vector of many values. No particle is invalid."""
    if (yes := predictive.probs()) is not None:
        return yes_or_no(yes, weights)
    if isinstance(predictive, Normal):
        return _normal(predictive, weights, count, seed) if predictive.size == 1 else None
    listed = listed_probs(predictive, weights)
    most = count if predictive.size == 1 else MAX_LISTED
    if listed is not None and listed.whole.all() and listed.probs.shape[1] <= most:
        nothing = np.zeros(predictive.actions)
        return Bins(listed.probs, weights, nothing, nothing > 0)
    if predictive.size > 1:
        return None
    if listed is not None and listed.whole.all():
        return _merged(listed.probs, listed.masses, weights, count)
    bins = _simulated(predictive, weights, count, seed)
    if listed is not None:
        exact = _merged(listed.probs[listed.whole], listed.masses[listed.whole], weights, count)
        bins.probs[listed.whole], bins.loss[listed.whole] = exact.probs, exact.loss
    return bins


def _merged(probs: np.ndarray, masses: np.ndarray, weights: np.ndarray, count: int) -> Bins:
    """Merge neighbouring counts. Bins that ties leave empty go to the upper tail."""
    places = np.searchsorted(levels(count), np.cumsum(masses, axis=1) - masses / 2)
    places = np.cumsum(np.diff(places, prepend=places[:, :1]) > 0, axis=1)
    last = places[:, -1:]
    places += np.clip(np.cumsum(places == last, axis=1) - 1, 0, count - 1 - last)
    members = places[:, None] == np.arange(count)[:, None]
    kept = kept_variance((members @ masses[..., None])[..., 0])
    loss = np.maximum(1 - kept / np.maximum(kept_variance(masses), 1e-300), 0) * (kept > 0)
    return Bins(_summed(probs, places, count), weights, loss, np.zeros(len(probs), dtype=bool))


def _summed(probs: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """Add probabilities (A, S, N) into the bins that `places` (A, S) names."""
    sums = np.empty((len(probs), count, probs.shape[2]), f32)
    _add(probs, np.array(places, order="C"), sums)
    return sums


@declared(Kernels.PREDICTIONS, *singles(3), *integers(2), *singles(3))
@simd_njit
def _add(probs: Any, places: Any, out: Any) -> None:
    for a in range(len(probs)):
        out[a] = 0
        for s in range(probs.shape[1]):
            row, total = probs[a, s], out[a, places[a, s]]
            for j in range(len(row)):
                total[j] += row[j]


def quantiles(ordered: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return quantiles (A, K) of sorted rows. They are among the rows' own values."""
    return np.ascontiguousarray(ordered[:, (shares * ordered.shape[1]).astype(int)])


def _loss(ordered: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return what bins hide of sorted draws (A, n). Draws that are tied have nothing to hide."""
    loss = np.full(len(edges), usual_loss(edges.shape[1] + 1))
    for row in np.flatnonzero((np.diff(edges) == 0).any(axis=1)):
        values, counts = np.unique(ordered[row], return_counts=True)
        masses = counts / counts.sum()
        kept = kept_variance(np.bincount(_places(edges[row], values), masses))
        loss[row] = max(1 - kept / kept_variance(masses), 0) if len(values) > 1 else 0
    return loss


def _places(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each value's bin. One that several edges equal has a bin to itself."""
    return (np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")) // 2


def looks_normal(mean: np.ndarray, variance: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return where a mixture of Normals (A, N) has about the skewness and kurtosis of one."""
    skewness, kurtosis = np.empty((2, len(mean)))
    variance = np.broadcast_to(variance, (len(variance), len(weights)))
    rows = (np.require(x, float, ("C", "W")) for x in (mean, variance))
    _shape(*rows, weights, skewness, kurtosis)
    margin = max(np.sqrt(weights @ weights), 0.015)
    return np.asarray((np.abs(skewness) < 12 * margin) & (np.abs(kurtosis - 3) < 24 * margin))


@declared(Kernels.PREDICTIONS, *doubles(2, 2, 1, 1, 1))
@simd_njit
def _shape(mean: Any, variance: Any, v: Any, skewness: Any, kurtosis: Any) -> None:
    for a in range(len(mean)):
        row, noise = mean[a], variance[a % len(variance)]
        centre = second = third = fourth = 0.0
        for j in range(len(v)):
            centre += v[j] * row[j]
        for j in range(len(v)):
            gap = row[j] - centre
            mixed = gap * gap + 3 * noise[j]
            second += v[j] * (gap * gap + noise[j])
            third += v[j] * gap * mixed
            fourth += v[j] * (mixed * mixed - 6 * noise[j] * noise[j])
        skewness[a], kurtosis[a] = third / second**1.5, fourth / second**2


def _normal(family: Normal, weights: np.ndarray, count: int, seed: int) -> Bins:
    shape = family.actions, len(weights)
    mean = np.require(np.broadcast_to(family.mean[:, 0], shape), float, ("C", "W"))
    sd = np.broadcast_to(family.sd[:, 0], (len(family.sd), len(weights)))
    ordered = np.sort(
        simulated(family, systematic(weights, min(shape[1], 2048), 0.5), seed)[..., 0]
    )
    edges, probs = quantiles(ordered, levels(count)), np.empty((shape[0], count, shape[1]), f32)
    loss, normal, variance = _loss(ordered, edges), np.zeros(shape[0], dtype=bool), sd * sd
    if family.bounds is None:  # else edges at a limit part its atom from the rest
        normal = looks_normal(mean, variance, weights)
    _normal_probs(mean, np.ascontiguousarray(1 / sd), edges, probs)
    moments = (mean, np.broadcast_to(variance, shape)) if normal.any() else None
    return Bins(probs, weights, loss, normal, moments)


@njit(inline="always")
def ndtr32(z: Any) -> Any:
    """Return the Normal distribution function (Abramowitz and Stegun 26.2.19), to 1e-6."""
    x = min(abs(z), f32(8))
    t = f32(0.0000380036) + x * (f32(0.0000488906) + x * f32(0.000005383))
    t = f32(0.049867347) + x * (f32(0.0211410061) + x * (f32(0.0032776263) + x * t))
    t = f32(1) + x * t
    t *= t
    t *= t
    t *= t
    tail = f32(0.5) / (t * t)
    return tail if z < 0 else f32(1) - tail


@declared(Kernels.PREDICTIONS, *doubles(2, 2, 2), *singles(3))
@simd_njit
def _normal_probs(mean: Any, rate: Any, edges: Any, out: Any) -> None:
    below, z = np.empty(mean.shape[1], f32), np.empty(mean.shape[1], f32)
    for a in range(len(mean)):
        below[:] = 0
        centres, rates = mean[a], rate[a % len(rate)]
        for k in range(edges.shape[1]):
            edge, row = edges[a, k], out[a, k]
            for j in range(len(z)):  # a loop of its own, so that the next has twice the lanes
                z[j] = (edge - centres[j]) * rates[j]
            for j in range(len(z)):
                total = ndtr32(z[j])
                row[j], below[j] = max(total - below[j], f32(0)), total
        row = out[a, -1]
        for j in range(len(z)):
            row[j] = f32(1) - below[j]


def replicated(predictive: Predictive, particles: int, seed: int) -> np.ndarray:
    """Return outcomes (A, REPLICATES, N, Y) for every particle."""
    draws = simulated(predictive, np.tile(np.arange(particles), REPLICATES), seed)
    return draws.reshape(len(draws), REPLICATES, particles, -1)


def counted(draws: np.ndarray, weights: np.ndarray, count: int) -> tuple[Bins, np.ndarray]:
    """Return the bins of draws (A, R, N), and a sorted sample of the predictive distribution."""
    sources = systematic(weights, len(weights), 0.5)
    ordered = np.take(draws, sources, axis=2).reshape(len(draws), -1)
    ordered.sort()
    edges = quantiles(ordered, levels(count))
    probs = np.zeros((len(draws), count, len(weights)), f32)
    _count(np.ascontiguousarray(draws), edges, probs)
    return Bins(probs, weights, _loss(ordered, edges), np.zeros(len(draws), dtype=bool)), ordered


@declared(Kernels.PREDICTIONS, *doubles(3, 2), *singles(3))
@simd_njit
def _count(draws: Any, edges: Any, out: Any) -> None:
    """As `_places` does, for each draw."""
    twice, share = np.empty(draws.shape[2], np.int64), f32(1 / draws.shape[1])
    for a in range(len(draws)):
        for r in range(draws.shape[1]):
            row = draws[a, r]
            twice[:] = 0
            for edge in edges[a]:
                for j in range(len(row)):
                    twice[j] += np.int64(edge < row[j]) + np.int64(edge <= row[j])
            for j in range(len(row)):
                out[a, twice[j] // 2, j] += share


def _simulated(predictive: Predictive, weights: np.ndarray, count: int, seed: int) -> Bins:
    """Draws are noisy where particles predict much the same, and just there densities serve."""
    bins, ordered = counted(replicated(predictive, len(weights), seed)[..., 0], weights, count)
    ends = np.concatenate([[0], levels(count), [1]])
    places = [0.25, 0.75] if count <= BINS else [0.5]
    shares = (ends[:-1, None] + np.diff(ends)[:, None] * places).ravel()
    masses = np.repeat(np.diff(ends), len(places)) / len(places)
    nodes = quantiles(ordered, shares)
    probs, serves = node_probs(predictive, nodes, masses, weights)
    serves &= (np.diff(nodes) > 0).all(axis=1)
    if serves.any():
        owners = np.broadcast_to(np.arange(len(masses)) // len(places), nodes.shape)
        np.copyto(bins.probs, _summed(probs, owners, count), where=serves[:, None, None])
    return bins
