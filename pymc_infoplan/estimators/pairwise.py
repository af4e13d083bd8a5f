"""The Kullback-Leibler divergence from n particles' weights to their weights after each outcome.

With v the weights, and q proportional to ``v * p(outcome | particle)``,

    KL = sum q log(q / v)

With `bins`, q and v are the bins' total weights. Finitely many particles bias this to first order:
it is too low by ``sum (q - v)**2 / 2``, and with bins too high by a like sum within each bin.

For one outcome at a time, a row of log densities is written to a buffer that stays in the cache,
and reduced at once, so no array of actions x outcomes x particles exists for a common family.
Arrays whose first axis has length 1 serve every action. The results do not depend on how actions
are split into blocks or threads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from pymc_infoplan.core.jit import INTEGER, Kernels, declared, doubles, integers, singles
from pymc_infoplan.core.vector_math import SMALLEST_LOG, exp32, f32, log1p32, simd_njit
from pymc_infoplan.estimators.predictive.base import Dense, Gaussian, Linear, Pairs, Student

_DENSE, _LINEAR, _STUDENT, _GAUSSIAN = range(4)
_NEVER = -1e300
_LARGEST_Z = 1e19
"""Its square still fits in single precision."""
PACKED = types.Tuple((INTEGER, *doubles(3, 3, 3, 3, 2), *integers(2)))
"""The type of what `_packed` returns."""


class Gains(NamedTuple):
    """The information gained from each of S outcomes. Each field is (A, S), except the last."""

    divergence: np.ndarray
    correction: np.ndarray
    """To add to the divergence, for its first-order bias."""
    weight: np.ndarray
    """The outcome's share of the predictive distribution."""
    collision: np.ndarray
    """The sum of the squared new weights, of bins if there are any."""
    excess: np.ndarray
    """Where the source takes most of the weight, the log odds by which it does; else zero."""
    influence: np.ndarray
    """(A, n): how each particle, as an inner sample, moves the weighted sum of divergences."""


def _packed(pairs: Pairs) -> tuple[Any, ...]:
    """Give every form the same signature, so that one function is compiled."""
    none, zero = np.zeros((1, 0, 1)), np.zeros((1, 1))
    no_atom = np.zeros((1, 1), dtype=np.int64)
    match pairs:
        case Dense(values):
            packed = _DENSE, values, none, none, none, zero, no_atom
        case Linear(statistics, natural, base):
            packed = _LINEAR, statistics, natural, none, none, base, no_atom
        case Student(outcomes, location, rate, power, constant):
            packed = _STUDENT, outcomes, location, rate, power, constant, no_atom
        case Gaussian(outcomes, location, rate, constant, atom, masses):
            packed = _GAUSSIAN, outcomes, location, rate, masses, constant, atom
    numbers = (np.require(x, float, ("C", "W")) for x in packed[1:6])
    return packed[0], *numbers, np.require(packed[6], np.int64, ("C", "W"))


def expand(pairs: Pairs) -> np.ndarray:
    """Write out the log densities, (A, S, n)."""
    packed = _packed(pairs)
    count = packed[1 if isinstance(pairs, Dense) else 2].shape[2]
    return np.asarray(_expand(packed, np.zeros(count)))


def gains(
    pairs: Pairs,
    weights: np.ndarray,
    log_shares: np.ndarray,
    sources: np.ndarray | None,
    bins: np.ndarray | None,
) -> Gains:
    """Reduce the log densities of outcomes, for particles with `weights` (n,) that sum to one.

    Simulated outcomes come with their `sources` (A, S) and the log of the share that each stands
    for. Nodes come with no sources, and the log of their quadrature weights.
    """
    shape = log_shares.shape
    table, influence = np.zeros((5, *shape)), np.zeros((shape[0], len(weights)), dtype=np.float32)
    log_weights = np.log(weights, where=weights > 0, out=np.full(len(weights), _NEVER))
    _gains(
        _packed(pairs),
        log_weights,
        np.require(log_shares, float, ("C", "W")),
        np.full(shape, -1) if sources is None else np.require(sources, np.int64, ("C", "W")),
        np.zeros(0, np.int64) if bins is None else np.require(bins, np.int64, ("C", "W")),
        table,
        influence,
    )
    return Gains._make([*table, influence])


@simd_njit
def _known_noise(row: Any, y: Any, location: Any, rate: Any) -> None:
    """Subtract the Normal exponents for rates (Y, 1). Four numbers share each pass over `row`."""
    whole = len(y) - len(y) % 4
    for k in range(0, whole, 4):
        y0, y1, y2, y3 = y[k], y[k + 1], y[k + 2], y[k + 3]
        m0, m1, m2, m3 = location[k], location[k + 1], location[k + 2], location[k + 3]
        r0, r1, r2, r3 = rate[k, 0], rate[k + 1, 0], rate[k + 2, 0], rate[k + 3, 0]
        for j in range(len(row)):
            z0, z1 = r0 * (y0 - m0[j]), r1 * (y1 - m1[j])
            z2, z3 = r2 * (y2 - m2[j]), r3 * (y3 - m3[j])
            row[j] -= 0.5 * (z0 * z0 + z1 * z1 + z2 * z2 + z3 * z3)
    for k in range(whole, len(y)):
        y0, m0, r0 = y[k], location[k], rate[k, 0]
        for j in range(len(row)):
            z0 = r0 * (y0 - m0[j])
            row[j] -= 0.5 * z0 * z0


@simd_njit
def _fill(row: Any, start: Any, packed: Any, a: int, s: int) -> None:
    """Set `row` to `start` plus the log densities of outcome s of action a."""
    kind, outcomes, first, second, third, constant, atom = packed
    n, y = len(row), outcomes[a, s]
    offset = constant[min(a, len(constant) - 1)]
    if kind == _DENSE:
        for j in range(n):
            row[j] = start[j] + y[j]
    elif kind == _GAUSSIAN and atom[a, s] >= 0:
        mass = third[min(a, len(third) - 1), atom[a, s]]
        for j in range(n):
            row[j] = start[j] + mass[j]
    elif kind == _LINEAR:
        base = offset[s]
        for j in range(n):
            row[j] = start[j] + base
        for k in range(len(y)):
            value, natural = y[k], first[min(a, len(first) - 1), k]
            if value != 0:
                for j in range(n):
                    row[j] += value * natural[j]
    else:
        for j in range(n):
            row[j] = start[j] + offset[j]
        if kind == _GAUSSIAN and second.shape[2] == 1:
            _known_noise(row, y, first[min(a, len(first) - 1)], second[min(a, len(second) - 1)])
            return
        for k in range(len(y)):
            value, location = y[k], first[min(a, len(first) - 1), k]
            rate = second[min(a, len(second) - 1), k]
            if kind == _GAUSSIAN:
                for j in range(n):
                    z = rate[j] * (value - location[j])
                    row[j] -= 0.5 * z * z
            else:
                power = third[min(a, len(third) - 1), k]
                beyond = 0
                for j in range(n):
                    z = rate[j] * (value - location[j])
                    row[j] -= power[j] * log1p32(f32(min(z * z, _LARGEST_Z**2)))
                    beyond += abs(z) > _LARGEST_Z
                for j in range(n if beyond else 0):
                    z = max(abs(rate[j] * (value - location[j])), _LARGEST_Z)
                    row[j] -= 2 * power[j] * np.log(z / _LARGEST_Z)


@declared(Kernels.SCORES, PACKED, *doubles(1))
@simd_njit
def _expand(packed: Any, zeros: Any) -> Any:
    values = np.empty((packed[1].shape[0], packed[1].shape[1], len(zeros)))
    for a in range(values.shape[0]):
        for s in range(values.shape[1]):
            _fill(values[a, s], zeros, packed, a, s)
    return values


@simd_njit
def _largest(row: Any) -> float:
    # Doubles order as these integers do, and LLVM vectorises the maximum of integers.
    bits = row.view(np.int64)
    top = np.int64(-(2**63))
    for j in range(len(bits)):
        top = max(top, bits[j] ^ ((bits[j] >> 63) & np.int64(2**63 - 1)))
    found = np.empty(1, np.int64)
    found[0] = top ^ ((top >> 63) & np.int64(2**63 - 1))
    return found.view(np.float64)[0]


@simd_njit
def _exponentiate(row: Any, top: float, v: Any, log_v: Any, e: Any, t: Any) -> Any:
    """Set e = exp(row - top) and t = log(e / v). Return the sums of e, e t, e e and e v."""
    total = moment = square = cross = f32(0)
    for j in range(len(row)):
        x = max(f32(row[j] - top), f32(SMALLEST_LOG))
        # Smaller terms change nothing, and their squares would be slow subnormal numbers.
        value = exp32(x) if x > f32(-40) else f32(0)
        e[j], t[j] = value, x - log_v[j]
        total += value
        moment += value * t[j]
        square += value * value
        cross += value * v[j]
    return float(total), float(moment), float(square), float(cross)


@simd_njit
def _by_bin(e: Any, total: float, v: Any, bins: Any, prior: Any, ratio: Any) -> Any:
    """Return the bins' divergence, correction and collision; set each one's ratio and its log."""
    sums = np.zeros((len(ratio), 3))
    for j in range(len(e)):
        q = e[j] / total
        sums[bins[j], 0] += q
        sums[bins[j], 1] += q * q
        sums[bins[j], 2] += q * v[j]
    divergence = correction = collision = 0.0
    for b in range(len(ratio)):
        mass, ratio[b, 0], ratio[b, 1] = sums[b, 0], 0.0, 0.0
        if mass > 0:
            scale = mass / prior[b, 0]
            ratio[b, 0], ratio[b, 1] = scale, np.log(scale)
            divergence += mass * ratio[b, 1]
            correction -= (
                0.5 * (sums[b, 1] - 2 * scale * sums[b, 2] + scale**2 * prior[b, 1]) / mass
            )
            collision += mass * mass
    return divergence, correction, collision


@declared(Kernels.SCORES, PACKED, *doubles(1, 2), *integers(2, 1), *doubles(3), *singles(2))
@simd_njit
def _gains(
    packed: Any, log_weights: Any, log_shares: Any, sources: Any, bins: Any, table: Any, out: Any
) -> None:
    n = len(log_weights)
    row, e, t = np.empty(n), np.empty(n, f32), np.empty(n, f32)
    v, log_v = np.empty(n, f32), np.empty(n, f32)
    prior = np.zeros((bins.max() + 1 if len(bins) else 1, 2))  # sums of v and v v
    for j in range(n):
        weight = np.exp(log_weights[j])
        v[j], log_v[j] = weight if weight > 1e-18 else 0.0, max(log_weights[j], -1e3)
        prior[bins[j] if len(bins) else 0, 0] += weight
        prior[bins[j] if len(bins) else 0, 1] += weight * weight
    ratio = np.empty((len(prior), 2))

    for a in range(log_shares.shape[0]):
        influence = out[a]
        for s in range(log_shares.shape[1]):
            if log_shares[a, s] == -np.inf:
                continue
            _fill(row, log_weights, packed, a, s)
            top, source = _largest(row), sources[a, s]
            if top <= _NEVER:
                continue
            total, moment, square, cross = _exponentiate(row, top, v, log_v, e, t)
            share = np.exp(log_shares[a, s] + (top + np.log(total) if source < 0 else 0.0))
            if len(bins):
                divergence, correction, collision = _by_bin(e, total, v, bins, prior, ratio)
                centre, pull = (divergence, share) if source >= 0 else (0.0, 0.0)
                for j in range(n):
                    influence[j] += share * e[j] / total * (ratio[bins[j], 1] - centre)
                    influence[j] -= pull * v[j] * ratio[bins[j], 0]
            else:
                divergence, collision = moment / total - np.log(total), square / total**2
                correction = 0.5 * (collision - 2 * cross / total + prior[0, 1])
                shift = f32(np.log(total) + (divergence + 1 if source >= 0 else 0.0))
                factor = f32(share / total if share > 1e-12 else 0.0)
                for j in range(n):
                    influence[j] += factor * e[j] * (t[j] - shift)
                if source >= 0 and e[source] > 0.5 * total:
                    own, row[source] = row[source], _NEVER
                    rest = _largest(row)
                    others = _exponentiate(row, rest, v, log_v, e, t)[0]
                    table[4, a, s] = min(max(own - rest - np.log(others), 0.0), 1e12)
            table[0, a, s], table[1, a, s] = divergence, correction
            table[2, a, s], table[3, a, s] = share, collision
