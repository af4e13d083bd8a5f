"""What each of some candidates would add to a design, kept up to date as runs come and go.

A run changes each draw's covariance by a few terms of rank one, which Potter's square-root update
applies. The candidates' leverages G C G' then need only one product with their factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_infoplan.goals.gaussian import SIGNS, Covariances

SHARP = 1e6
"""A run that changes a variance by more than this factor leaves too few digits for an update."""


@dataclass(frozen=True, eq=False)
class Ledger:
    """A design made of candidates 0 to A - 1, under a Gaussian approximation."""

    start: Covariances
    rows: np.ndarray
    """(S, D, r, A): the candidates' Fisher factors."""
    picks: tuple[int, ...]
    roots: np.ndarray
    leverages: np.ndarray
    total: float
    """The design's information."""

    @classmethod
    def of(cls, start: Covariances, rows: np.ndarray, picks: Sequence[int] = ()) -> "Ledger":
        """Work everything out from the start."""
        now, total = start, 0.0
        if len(picks):
            index, counts = np.unique(picks, return_counts=True)
            now, gains = start.after_rows(rows[..., index] * np.sqrt(counts))
            total = float(SIGNS[: len(gains)] @ gains.mean(axis=1))
        return cls(start, rows, tuple(picks), now.roots, now.leverages(rows), total)

    @property
    def covariances(self) -> Covariances:
        return replace(self.start, roots=self.roots)

    @cached_property
    def gains(self) -> tuple[np.ndarray, np.ndarray]:
        """What each candidate would add, and the floor below which that may be noise."""
        return self.covariances.additions(self.rows, self.leverages)

    @property
    def work(self) -> float:
        """About how many microseconds a change takes."""
        (halves, draws, size, _), (rank, count) = self.roots.shape, self.rows.shape[2:]
        update = halves * draws * rank * (count * (size + 12 * rank) + 6 * size**2) / 1500
        return 200 + update + rank * count * self.start.work

    def added(self, index: int) -> "Ledger":
        return self._changed(index, 1, (*self.picks, index))

    def removed(self, index: int) -> "Ledger":
        place = self.picks.index(index)
        return self._changed(index, -1, self.picks[:place] + self.picks[place + 1 :])

    def _changed(self, index: int, sign: int, picks: tuple[int, ...]) -> "Ledger":
        roots, changes, gains = self.roots, [], np.zeros(self.roots.shape[:2])
        for row in np.moveaxis(self.rows[..., index], 2, 0):
            white = row[:, None] @ roots
            factor = 1 + sign * (white @ white.mT)
            if not (factor.min() > 1 / SHARP and factor.max() < SHARP):
                return Ledger.of(self.start, self.rows, picks)
            change, root = roots @ white.mT, np.sqrt(factor)
            roots = roots - (sign * change / (root * (1 + root))) * white
            changes.append((change / root).mT)
            gains += np.log(root[..., 0, 0])
        gains = self.start.taught(self.roots, roots, gains)
        total = self.total + float(SIGNS[: len(gains)] @ gains.mean(axis=1))
        products = np.concatenate(changes, axis=2) @ self.rows.reshape(*self.rows.shape[:2], -1)
        products = products.reshape(self.leverages.shape)
        change = np.einsum("hskia,hskja->hsija", products, products)
        leverages = self.leverages - change if sign > 0 else self.leverages + change
        return Ledger(self.start, self.rows, picks, roots, leverages, total)
