"""Value many sequences of runs at once, one step after another, as a beam search needs.

A sequence is valued as a batch whose later runs do not react to the earlier outcomes. That is a
lower bound on what it gives when it is planned again after each.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np

from pymc_infoplan.core.runs import Columns, action_at, length, take
from pymc_infoplan.estimators.estimate import Estimate
from pymc_infoplan.valuation.valuer import Valuer


@dataclass(frozen=True)
class Totals:
    """What sequences add to the pending runs. The fields are as `Estimate`'s, of one shape."""

    value: np.ndarray
    se: np.ndarray
    floor: np.ndarray
    saturation: np.ndarray

    @classmethod
    def of(cls, estimate: Estimate) -> "Totals":
        return cls(estimate.value, estimate.se, estimate.floor, estimate.saturation)

    @staticmethod
    def stacked(steps: Sequence["Totals"]) -> "Totals":
        """Return the totals after each step along a new last axis."""
        names = [field.name for field in fields(Totals)]
        return Totals(*(np.stack([getattr(x, name) for x in steps], axis=-1) for name in names))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Totals":
        return Totals(*(function(getattr(self, field.name)) for field in fields(self)))


Advance = Callable[[np.ndarray, np.ndarray], "SequenceValuer"]
"""Takes the rows and the columns of some children, and gives a valuer with an entry for each."""


class SequenceValuer(ABC):
    """Holds W sets of runs, its entries. It starts with one, for the pending runs."""

    @abstractmethod
    def step(
        self, entries: np.ndarray, actions: Columns, which: np.ndarray
    ) -> tuple[np.ndarray, Advance]:
        """Return the totals (n, K) if `entries` (n,) go on with the actions at `which` (n, K).

        A total is NaN where the model predicts nothing.
        """

    @abstractmethod
    def totals(self) -> Totals:
        """Return the totals (W,)."""

    def after(self, entries: np.ndarray, actions: Columns) -> "SequenceValuer":
        """Return the valuer in which each of these entries has gone on with its own action."""
        places = np.arange(len(entries))
        return self.step(entries, actions, places[:, None])[1](places, 0 * places)

    def along(self, steps: list[Columns]) -> Totals:
        """Return the totals (W, steps) of W sequences that follow the one entry."""
        valuer, found, entries = self, [], np.arange(length(steps[0]))
        for depth, actions in enumerate(steps):
            valuer = valuer.after(entries if depth else 0 * entries, actions)
            found.append(valuer.totals())
        return Totals.stacked(found)


@dataclass(frozen=True, eq=False)
class Separately(SequenceValuer):
    """Each entry has a valuer of its own, of any back end. By the chain rule, its gains add up."""

    valuer_of: Callable[[int], Valuer]
    """An entry's valuer is made only if that entry goes on."""
    sums: np.ndarray
    """(W, 4): the fields of `Totals`."""

    @classmethod
    def of(cls, valuer: Valuer) -> "Separately":
        return cls(lambda entry: valuer, np.zeros((1, 4)))

    def step(
        self, entries: np.ndarray, actions: Columns, which: np.ndarray
    ) -> tuple[np.ndarray, Advance]:
        valuers = {entry: self.valuer_of(entry) for entry in np.unique(entries).tolist()}
        sums = np.empty((*which.shape, 4))
        for entry, valuer in valuers.items():
            rows = entries == entry
            used, places = np.unique(which[rows], return_inverse=True)
            found = valuer.gains(take(actions, used))
            value, se, _, saturation = self.sums[entry]
            gains = found.ranking_score * (found.ranking_score > found.floor)
            terms = [
                value + gains,
                se + found.se,
                0 * gains,
                np.maximum(saturation, found.saturation),
            ]
            sums[rows] = np.transpose(terms)[places.reshape(-1, which.shape[1])]

        def advance(parents: np.ndarray, places: np.ndarray) -> SequenceValuer:
            def valuer_of(entry: int) -> Valuer:
                action = action_at(actions, which[parents[entry], places[entry]])
                return valuers[entries[parents[entry]]].after([action])

            return Separately(valuer_of, sums[parents, places])

        return sums[..., 0], advance

    def totals(self) -> Totals:
        return Totals(*self.sums.T)
