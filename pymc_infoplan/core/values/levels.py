"""Levels that are added to a model's dimensions in a running study, as a plain value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pymc_infoplan.errors import listed


@dataclass(frozen=True)
class Levels:
    """What one call of `Planner.add_levels` added. It holds only what JSON can."""

    labels: Mapping[str, tuple[Any, ...]]
    """The new labels of each dimension: text, numbers or tuples of them. A time is its text."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """For each `pm.Data` along one of those dimensions, its new part as nested lists."""

    def __str__(self) -> str:
        return " and ".join(f"{listed(new)} to {dim!r}" for dim, new in self.labels.items())
