"""The mutual information of two outcomes that are independent given the particle.

With v the weights, and P and Q the particles' probabilities of each outcome's bins, the table is

    J_kl = sum_j v_j P_kj Q_lj.

It costs K L products for each particle, and a correlation r costs one. So the information is split:

    I(y; y*) = -log(1 - rho^2) / 2  +  [ I(J) - I(the table of a Normal pair with the same r) ]

Here r is the correlation of the bins' Normal scores, and rho that of the Normal pair before
binning. The first term restores what the bins hide. The second, the remainder, is all the
dependence that a correlation misses, and can be averaged over a sample of the pairs. Where bins
hide nothing, as for a yes or no, the sum is just I(J). This module has the first term, and
`tables` the second.

Errors come from each group's influence. Its variance gives the bias of Miller and Madow.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import special

from pymc_infoplan.core.jit import Kernels, declared, doubles, singles
from pymc_infoplan.core.vector_math import f32, simd_njit
from pymc_infoplan.estimators.dependence.bins import (
    BINS,
    GROUPS,
    Bins,
    Outline,
    Scores,
    by_group,
    levels,
    normal_scores,
    usual_loss,
)

SHARPEST, KNOTS = 5.0, 251
"""The largest atanh(rho) that bins can show, which is 4.3 nats, and the steps up to it."""
DOUBT = 0.15
"""The relative error that is allowed for, where a formula for Normal pairs serves for others."""


@dataclass(frozen=True)
class Terms:
    """Information about pairs of A actions and M inputs. Fields are (A, M)."""

    value: np.ndarray
    influence: np.ndarray
    """(GROUPS, A, M): the squares sum to the variance of `value`."""
    noise: np.ndarray
    """The standard error that remains if the outcomes are independent."""
    doubt: np.ndarray
    """The size of the method's own error, which more particles would not mend."""

    def __add__(self, other: "Terms") -> "Terms":
        return Terms(*(x + y for x, y in zip(self.parts, other.parts, strict=True)))

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        return self.value, self.influence, self.noise, self.doubt

    def where(self, mask: np.ndarray, other: "Terms") -> "Terms":
        """Return these terms where `mask` is true, and the others elsewhere."""
        return Terms(*(np.where(mask, x, y) for x, y in zip(self.parts, other.parts, strict=True)))

    def mean(self, weights: np.ndarray) -> "Terms":
        """Return the weighted sum over the inputs, whose axis is gone."""
        return Terms(*(np.asarray(x @ weights.astype(x.dtype), dtype=float) for x in self.parts))


@dataclass(frozen=True)
class Correlations:
    """Of pairs (A, M), with each group's influence (GROUPS, A, M)."""

    value: np.ndarray
    influence: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, products: np.ndarray, first: np.ndarray, second: np.ndarray) -> "Correlations":
        """From each group's share of the covariance and of the two variances, which sum to one.

        They are (GROUPS, A, M), (GROUPS, A) and (GROUPS, M). The first may be overwritten.
        """
        products = np.require(products, requirements=("C", "W"))
        first, second = (np.array(x, products.dtype, order="C") for x in (first, second))
        value, variance = np.zeros((2, *products.shape[1:]), products.dtype)
        _influences(products, first, second, value, variance)
        return cls(value, products, variance)

    @classmethod
    def between(cls, first: Scores, second: Scores, weights: np.ndarray) -> "Correlations":
        weighted = first.means * weights.astype(first.means.dtype, copy=False)
        products = by_group(weighted) @ by_group(second.means).mT
        return cls.of(products, first.squares, second.squares)

    def terms(self, value: np.ndarray, slope: np.ndarray, doubt: np.ndarray) -> Terms:
        """Return the terms for a function of the correlation, which is about half its square."""
        bias = self.variance / 2
        influence = self.influence * slope.astype(self.influence.dtype)
        return Terms(value - bias, influence, np.sqrt(2) * bias, doubt)


@simd_njit
def add_groups(parts: Any, a: int, total: Any) -> None:
    """Add to `total` each group's part (GROUPS, A, M) for the action a."""
    for g in range(GROUPS):
        row = parts[g, a]
        for m in range(len(total)):
            total[m] += row[m]


@declared(Kernels.PREDICTIONS, *singles(3, 2, 2, 2, 2))
@declared(Kernels.PREDICTIONS, *doubles(3, 2, 2, 2, 2))
@simd_njit
def _influences(products: Any, first: Any, second: Any, value: Any, variance: Any) -> None:
    """Turn the groups' products into their influences on the correlation."""
    for a in range(products.shape[1]):
        r, squares = value[a], variance[a]
        add_groups(products, a, r)
        for g in range(GROUPS):
            row, own, others = products[g, a], first[g, a], second[g]
            for m in range(len(r)):
                row[m] -= (own + others[m]) * r[m] * f32(0.5)
                squares[m] += row[m] * row[m] * f32(GROUPS / (GROUPS - 1))


@cache
def _curves() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For Normal pairs: r, and the information of the table and what it hides, both over r**2."""
    angles = np.linspace(0, SHARPEST, KNOTS)[1:]
    rho, root = np.tanh(angles)[:, None, None], 1 / np.cosh(angles)[:, None, None]
    k = special.ndtri(levels(BINS)) + 1e-10
    h = k[:, None]
    # The bivariate distribution function, by Owen's T.
    owen = special.owens_t(h, (k - rho * h) / (h * root))
    below = np.zeros((len(angles), BINS + 1, BINS + 1))
    below[:, 1:-1, 1:-1] = (special.ndtr(h) + special.ndtr(k) - (h * k < 0)) / 2 - owen - owen.mT
    below[:, -1, 1:] = below[:, 1:, -1] = np.append(special.ndtr(k), 1)
    tables = np.maximum(np.diff(np.diff(below, axis=1), axis=2), 0)
    masses = np.diff(below[0, -1])
    scores = normal_scores(masses)
    r = tables @ scores @ scores / (masses @ scores**2)
    binned = special.rel_entr(tables, np.outer(masses, masses)).sum(axis=(1, 2))
    hidden = np.log(np.cosh(angles)) - binned
    r, binned = np.append(r, 1), np.append(binned, special.entr(masses).sum())
    return r, binned / r**2, np.append(hidden, hidden[-1]) / r**2


def on_curves(r: np.ndarray) -> np.ndarray:
    """Return the table's information at correlations r, its slope, what it hides, and its slope."""
    found = np.empty((4, r.size))
    _interpolate(r.astype(float).ravel(), *_curves(), found)
    return found.reshape(4, *r.shape)


@declared(Kernels.PREDICTIONS, *doubles(1, 1, 1, 1, 2))
@simd_njit
def _interpolate(r: Any, knots: Any, binned: Any, hidden: Any, out: Any) -> None:
    place = 0
    for i in range(len(r)):
        size = abs(r[i])
        # Neighbouring inputs have like correlations, so a walk is quicker than a bisection.
        while place < len(knots) - 2 and knots[place + 1] < size:
            place += 1
        while place > 0 and knots[place] >= size:
            place -= 1
        step, past = knots[place + 1] - knots[place], min(size, knots[-1]) - knots[place]
        for row, ratios in (0, binned), (2, hidden):
            rise = (ratios[place + 1] - ratios[place]) / step
            ratio = ratios[place] + rise * past
            out[row, i], out[row + 1, i] = ratio * size * size, r[i] * (2 * ratio + rise * size)


def by_correlation(r: Correlations, loss: np.ndarray) -> Terms:
    """Return the first term, from the bins' correlation and the sum of the two bins' losses."""
    binned, slope, hidden, more = on_curves(r.value)
    share = loss / (2 * usual_loss(BINS))
    doubt = share * hidden * np.where(np.abs(r.value) > _curves()[0][-2], 1, DOUBT / 2)
    return r.terms(binned + share * hidden, slope + share * more, doubt)


def as_normal(rho: Correlations, exact: np.ndarray) -> Terms:
    """Return the first term from the outcomes' own correlation, if each is Normal on its own.

    Unless the noise is known, which makes it `exact`, their difference need not be Normal.
    """
    rest = np.maximum(1 - rho.value**2, 1e-15)
    value = -np.log(rest) / 2
    doubt = np.where(exact, 0, DOUBT * np.minimum(value, 2) ** 2 / 2)
    return rho.terms(value, rho.value / rest, doubt)


def correlated(first: Bins, second: Bins | Outline) -> Terms:
    """Return the first term for all pairs."""
    normal, terms = first.normal[:, None] & second.normal, None
    if normal.any():
        rho = Correlations.between(first.raw, second.raw, first.weights)
        terms = as_normal(rho, first.known_noise[:, None] & second.known_noise)
        if normal.all():
            return terms
    r = Correlations.between(first.scores, second.scores, first.weights)
    others = by_correlation(r, first.loss[:, None] + second.loss)
    return others if terms is None else terms.where(normal, others)
