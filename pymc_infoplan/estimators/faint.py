"""The sums of `pairwise` in double precision, for actions whose information gain is tiny.

With v the particles' weights, and r the ratio of a new weight to the old one,

    KL = sum v (r log r - (r - 1))

No term is negative, so nothing cancels in the sum.
"""

import math
from typing import Any

import numpy as np

from pymc_infoplan.core.jit import FLAG, Kernels, declared, doubles, integers
from pymc_infoplan.core.vector_math import simd_njit
from pymc_infoplan.estimators.pairwise import Gains

FAINT = 1e-4
"""Single precision errs by about 1e-6 nats, so a score below this is computed again."""

_SERIES = tuple(1 / math.factorial(k) for k in range(9, -1, -1))
_SERIES_REACH = 0.1
"""Within this of zero, those terms give exp to double precision, in a loop that is vectorised."""


def precise_gains(
    values: np.ndarray,
    weights: np.ndarray,
    log_shares: np.ndarray,
    sources: np.ndarray | None,
    bins: np.ndarray | None,
) -> Gains:
    """Do as `gains` does for log densities (A, S, n), in double precision.

    The influences of simulated outcomes include the particles' own weights, and there is no excess.
    """
    table, influence = np.zeros((5, *log_shares.shape)), np.zeros((len(values), len(weights)))
    _precise_gains(
        np.require(values, float, ("C", "W")),
        np.where(weights > 1e-200, weights, 0.0),
        np.require(log_shares, float, ("C", "W")),
        sources is not None,
        np.zeros(0, np.int64) if bins is None else np.require(bins, np.int64, ("C", "W")),
        table,
        influence,
    )
    return Gains._make([*table, influence])


@simd_njit
def _exponentiate(row: Any, v: Any, heaviest: int, t: Any, e: Any) -> float:
    """Set t = row - centre and e = exp(t), and return the centre."""
    centre, far = row[heaviest], 0
    if centre > -np.inf:
        for j in range(len(v)):
            t[j] = row[j] - centre if v[j] > 0 else 0.0
            far += abs(t[j]) > _SERIES_REACH
        if not far:
            for j in range(len(v)):
                value = 0.0
                for coefficient in _SERIES:
                    value = value * t[j] + coefficient
                e[j] = value
            return float(centre)
    centre = row[v > 0].max()
    if centre > -np.inf:
        for j in range(len(v)):
            t[j] = max(row[j] - centre, -600.0) if v[j] > 0 else 0.0
            e[j] = np.exp(t[j])
    return float(centre)


@simd_njit
def _by_bin(e: Any, t: Any, v: Any, bins: Any) -> Any:
    """Return the correction, the collision, and the ratio of each particle's bin.

    e holds the particles' own ratios, and t is set to the logs of their bins'.
    """
    prior, mass = np.bincount(bins, v), np.bincount(bins, v * e)
    ratio = np.maximum(mass / np.maximum(prior, 1e-300), 1e-300)
    logs, correction = np.log(ratio), 0.0
    for j in range(len(v)):
        t[j] = logs[bins[j]]
        correction -= 0.5 * (v[j] * (e[j] - ratio[bins[j]])) ** 2 / max(mass[bins[j]], 1e-300)
    return correction, (mass * mass).sum(), ratio[bins]


@declared(Kernels.SCORES, *doubles(3, 1, 2), FLAG, *integers(1), *doubles(3, 2))
@simd_njit
def _precise_gains(
    values: Any, v: Any, log_shares: Any, simulated: bool, bins: Any, table: Any, out: Any
) -> None:
    n, heaviest = len(v), np.argmax(v)
    t, e = np.empty(n), np.empty(n)
    for a in range(log_shares.shape[0]):
        influence = out[a]
        for s in range(log_shares.shape[1]):
            if log_shares[a, s] == -np.inf:
                continue
            centre = _exponentiate(values[a, s], v, heaviest, t, e)
            if centre == -np.inf:
                continue
            total = divergence = correction = collision = 0.0
            for j in range(n):
                total += v[j] * e[j]
            log_total, ratio = np.log(total), e
            for j in range(n):
                e[j], t[j] = e[j] / total, t[j] - log_total
                correction += 0.5 * (v[j] * (e[j] - 1)) ** 2
                collision += (v[j] * e[j]) ** 2
            if len(bins):
                correction, collision, ratio = _by_bin(e, t, v, bins)
            for j in range(n):
                t[j] = v[j] * (e[j] * t[j] - (ratio[j] - 1))
                divergence += t[j]
            share = np.exp(log_shares[a, s] + (0.0 if simulated else centre + log_total))
            shift = divergence if simulated else 0.0
            for j in range(n):
                influence[j] += share * (t[j] - shift * v[j] * e[j])
            table[0, a, s], table[1, a, s] = divergence, correction
            table[2, a, s], table[3, a, s] = share, collision
