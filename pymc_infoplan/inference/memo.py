"""Work that the scorers of one belief share. It saves time, and changes no result."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar, cast

from pymc_infoplan.estimators.predictive.base import Predictive

T = TypeVar("T")


@dataclass(eq=False)
class Memo:
    """The first three fields depend on the points alone, and so outlive a change of weights."""

    predictions: dict[Hashable, Predictive] = field(default_factory=dict)
    """By block of actions."""
    widths: dict[Hashable, tuple[int, int]] = field(default_factory=dict)
    """By kind of action: the numbers in its outcome, and in its working arrays for a particle."""
    seconds: dict[Hashable, float] = field(default_factory=dict)
    """How long each kind of scoring took last, which says whether threads would pay."""
    _derived: dict[Hashable, tuple[object, object]] = field(default_factory=dict)

    def take_over(self, earlier: "Memo") -> None:
        """Keep what still holds of the memo of a belief with the same points."""
        self.predictions.update(earlier.predictions)
        self.widths.update(earlier.widths)
        self.seconds.update(earlier.seconds)

    def derived(self, name: Hashable, subject: object, make: Callable[[], T]) -> T:
        """Return ``make()``, or its last result under this name if that had the same subject."""
        kept = self._derived.get(name)
        if kept is None or kept[0] != subject:
            kept = self._derived[name] = subject, make()
        return cast(T, kept[1])
