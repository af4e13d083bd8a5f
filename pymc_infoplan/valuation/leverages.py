"""The Gaussian gains of some candidates, kept up to date as runs come and go.

A run changes each draw's covariance by a few terms of rank one, which Potter's square-root update
applies. The candidates' leverages G C G' then need only one product with their factors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_infoplan.criteria.gaussian.covariances import MAX_ELEMENTS, SIGNS, Covariances
from pymc_infoplan.valuation.valuer import ExchangeValuer, Pool

SHARP = 1e6
"""A run that changes a variance by more than this factor leaves too few digits for an update."""
MINOR = 0.05
"""What is learnt about spreads or the noise does not decide a design below this share of it."""


@dataclass(frozen=True, eq=False)
class Candidates:
    """What stays the same while runs are exchanged."""

    start: Covariances
    rows: np.ndarray
    """(S, D, r, A): the candidates' Fisher factors."""
    valuer_at: Callable[[Covariances], ExchangeValuer]


@dataclass(frozen=True, eq=False)
class Leverages(Pool):
    """A pool under the Gaussian approximation."""

    candidates: Candidates
    places: tuple[int, ...]
    roots: np.ndarray
    leverages: np.ndarray
    total: float

    @classmethod
    def of(cls, candidates: Candidates, places: Sequence[int]) -> "Leverages":
        """Work everything out from the start."""
        now, total = candidates.start, 0.0
        if len(places):
            index, counts = np.unique(places, return_counts=True)
            now, gains = now.after_rows(candidates.rows[..., index] * np.sqrt(counts))
            total = _mean(gains)
        return cls(candidates, tuple(places), now.roots, now.leverages(candidates.rows), total)

    @property
    def _covariances(self) -> Covariances:
        return replace(self.candidates.start, roots=self.roots)

    @property
    def valuer(self) -> ExchangeValuer:
        return self.candidates.valuer_at(self._covariances)

    @cached_property
    def gains(self) -> tuple[np.ndarray, np.ndarray]:
        return self._covariances.additions(self.candidates.rows, self.leverages)

    @property
    def work(self) -> float:  # type: ignore[override]
        halves, draws, size, _ = self.roots.shape
        rank, count = self.candidates.rows.shape[2:]
        update = halves * draws * rank * (count * (size + 12 * rank) + 6 * size**2) / 1500
        return 200 + update + rank * count * self.candidates.start.work

    @property
    def stake(self) -> float:
        return min(self.total, max(self.candidates.start.attainable - self.total, 0))

    def added(self, place: int) -> "Leverages":
        return self._changed(place, 1, (*self.places, place))

    def removed(self, place: int) -> "Leverages":
        others = list(self.places)
        others.remove(place)
        return self._changed(place, -1, tuple(others))

    def gains_of(self, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self.candidates.rows
        if 4 * len(among) > rows.shape[3]:
            return super().gains_of(among)
        return self._covariances.additions(rows[..., among], self.leverages[..., among])

    def gains_without(self, places: np.ndarray, among: np.ndarray) -> np.ndarray | None:
        rows, start = self.candidates.rows, self.candidates.start
        draws, size, rank, count = rows.shape
        # Leverages from the start cost D times as much as their update, for each candidate.
        if among.shape[1] * size > 4 * count or among.size * draws * size * rank > MAX_ELEMENTS / 8:
            return None
        # The n designs lie side by side, as if they were more draws.
        roots = np.tile(self.roots, (1, len(places), 1, 1))
        removed = np.moveaxis(rows[..., places], 3, 0).reshape(-1, size, rank)
        if (updated := _updated(roots, removed, -1)) is None:
            return None
        rests = start.side_by_side(
            updated[0].reshape(len(roots), len(places), *self.roots.shape[1:])
        )
        own = np.moveaxis(rows[..., among], 3, 0).reshape(-1, size, rank, among.shape[1])
        return np.asarray(rests.each(own).reshape(len(places), draws, -1).mean(axis=1))

    def _changed(self, place: int, sign: int, places: tuple[int, ...]) -> "Leverages":
        rows = self.candidates.rows
        if (updated := _updated(self.roots, rows[..., place], sign)) is None:
            return Leverages.of(self.candidates, places)
        roots, changes, gains = updated
        total = self.total + _mean(self.candidates.start.taught(self.roots, roots, gains))
        products = np.concatenate(changes, axis=2) @ rows.reshape(*rows.shape[:2], -1)
        products = products.reshape(self.leverages.shape)
        change = np.einsum("hskia,hskja->hsija", products, products)
        leverages = self.leverages - change if sign > 0 else self.leverages + change
        return Leverages(self.candidates, places, roots, leverages, total)

    def groups(self) -> np.ndarray | None:
        """A hierarchy's spread is learnt from groups that are measured well, and the noise from
        replicates. The linear gains show neither."""
        start, rows = self.candidates.start, self.candidates.rows
        if not start.rank:
            return None
        if start.spreads and start.about_spreads(self._covariances) > 2 * MINOR * self.total:
            return start.spreads.groups(start.roots, rows)
        overrated = self.corrected_total() < (1 - MINOR) * self.total
        return np.arange(rows.shape[3]) if overrated else None

    def corrected_total(self) -> float:
        index, counts = np.unique(self.places, return_counts=True)
        blocks = [(lambda: self.candidates.rows[..., index], counts)]
        return _mean(self.candidates.start.after_blocks(blocks)[1])


def _updated(
    roots: np.ndarray, factors: np.ndarray, sign: int
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray] | None:
    """Add or remove a run with the factors (S, D, r), unless it is too sharp for that.

    Return the new roots, the changes of rank one, and the gains.
    """
    changes, gains = [], np.zeros(roots.shape[:2])
    for row in factors.transpose(2, 0, 1):
        white = row[:, None] @ roots
        factor = 1 + sign * (white @ white.mT)
        if not (factor.min() > 1 / SHARP and factor.max() < SHARP):
            return None
        change, root = roots @ white.mT, np.sqrt(factor)
        roots = roots - (sign * change / (root * (1 + root))) * white
        changes.append((change / root).mT)
        gains += np.log(root[..., 0, 0])
    return roots, changes, gains


def _mean(gains: np.ndarray) -> float:
    """Return the mean over draws of gains (H, S)."""
    return float(SIGNS[: len(gains)] @ gains.mean(axis=1))
