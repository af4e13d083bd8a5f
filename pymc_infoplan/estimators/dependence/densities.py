"""Each particle's probability of some outcomes, in single precision.

A row of log densities is exponentiated while it is in the cache, as in `pairwise`.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_infoplan.core.jit import FLAG, INTEGER, Kernels, declared, doubles, flags, singles
from pymc_infoplan.core.vector_math import exp32, f32, simd_njit
from pymc_infoplan.estimators.estimator import dense_chunks
from pymc_infoplan.estimators.pairwise import PACKED, _fill, _largest, _packed
from pymc_infoplan.estimators.predictive.base import Dense, Predictive


class Listed(NamedTuple):
    """The S values that the outcomes of A actions can take."""

    outcomes: np.ndarray  # (A, S, Y)
    probs: np.ndarray  # (A, S, N)
    masses: np.ndarray  # (A, S), over all particles
    whole: np.ndarray  # (A,): whether no value is missing


def listed_probs(predictive: Predictive, weights: np.ndarray) -> Listed | None:
    """Return the outcomes' values and their probabilities, if some action has few enough."""
    nodes = predictive.nodes()
    if nodes is None or np.any(nodes.outcomes % 1) or nodes.log_weights.max() != 0:
        return None
    probs, masses = _densities(predictive, nodes.outcomes, nodes.log_weights == 0, weights, False)
    whole = nodes.serves & (np.abs(masses.sum(axis=1) - 1) < 1e-3)
    return Listed(nodes.outcomes, probs, masses, whole) if whole.any() else None


def node_probs(
    predictive: Predictive, nodes: np.ndarray, masses: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each particle's probability (A, S, N) of the interval that each node stands for.

    `masses` (S,) are those of the intervals over all particles. Also return the actions for which
    the nodes (A, S) are close enough, as a particle's probabilities then sum to about one.
    """
    if not predictive.has_density:
        return np.zeros((*nodes.shape, len(weights)), f32), np.zeros(len(nodes), dtype=bool)
    with np.errstate(all="ignore"):
        used = np.ones(nodes.shape, dtype=bool)
        probs, means = _densities(predictive, nodes[..., None], used, weights, True)
        totals = _normalise(probs, (masses / means).astype(f32))
        return probs, np.abs(totals - 1) @ weights.astype(f32) < 0.02


def _densities(
    predictive: Predictive,
    outcomes: np.ndarray,
    used: np.ndarray,
    weights: np.ndarray,
    relative: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return densities (A, S, N), which are zero where not `used`, and their means (A, S).

    If `relative`, each row is divided by its largest.
    """
    particles, short = slice(0, len(weights)), weights.astype(f32)
    probs, means = np.empty((*used.shape, len(weights)), f32), np.zeros(used.shape)
    pairs = predictive.pairs(outcomes, particles) if predictive.invalid is None else None
    used = np.array(used, order="C")
    if pairs is not None:
        _exponentiate(_packed(pairs), 0, used, short, relative, probs, means)
    else:
        for part, values in dense_chunks(predictive, outcomes, particles):
            _exponentiate(_packed(Dense(values)), part.start, used, short, relative, probs, means)
    return probs, means


@declared(
    Kernels.PREDICTIONS, PACKED, INTEGER, *flags(2), *singles(1), FLAG, *singles(3), *doubles(2)
)
@simd_njit
def _exponentiate(
    packed: Any, start: int, used: Any, v: Any, relative: bool, out: Any, means: Any
) -> None:
    logs, zeros = np.empty(len(v)), np.zeros(len(v))
    for a in range(len(out)):
        for s in range(packed[1].shape[1]):
            row, total = out[a, start + s], f32(0)
            if not used[a, start + s]:
                row[:] = 0
                continue
            _fill(logs, zeros, packed, a, s)
            top = max(_largest(logs), -1e300) if relative else 0.0
            for j in range(len(v)):
                row[j] = logs[j] - top
            for j in range(len(v)):
                row[j] = exp32(max(row[j], f32(-30)))  # smaller products are subnormal
                total += v[j] * row[j]
            means[a, start + s] = total


@declared(Kernels.PREDICTIONS, *singles(3, 2))
@simd_njit
def _normalise(probs: Any, scales: Any) -> Any:
    """Scale each row, and divide by each particle's total, (A, N), which is returned."""
    totals = np.zeros((len(probs), probs.shape[2]), f32)
    for a in range(len(probs)):
        total = totals[a]
        for s in range(probs.shape[1]):
            row, scale = probs[a, s], scales[a, s]
            for j in range(len(row)):
                total[j] += scale * row[j]
        for s in range(probs.shape[1]):
            row, scale = probs[a, s], scales[a, s]
            for j in range(len(row)):
                row[j] *= scale / total[j]
    return totals
