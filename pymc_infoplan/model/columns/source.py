"""The table that a model was built from, and what it says about new actions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pymc as pm

from pymc_infoplan.core.runs import RESERVED, Columns
from pymc_infoplan.errors import ModelError, warn
from pymc_infoplan.model.columns.doubts import Doubt, is_row
from pymc_infoplan.model.columns.readings import Actions
from pymc_infoplan.model.columns.steps import Series


@dataclass(frozen=True, eq=False)
class SourceTable:
    """A private copy of a model holds this as its attribute `source_table`."""

    names: tuple[str, ...] = ()
    """All the table's columns."""
    outcomes: tuple[str, ...] = ()
    """Those that the model observes."""
    columns: Mapping[str, Series] = field(default_factory=dict)
    """Those that a model could have been built from."""
    doubts: Sequence[Doubt] = ()
    spare_doubts: Sequence[Doubt] = ()
    """The doubts that arise only if an action has columns that are no inputs of the model."""
    curved: tuple[str, ...] = ()
    """The columns that were traced by their numbers, which new actions may go beyond."""
    held: tuple[str, ...] = ()
    """The columns that the model keeps at their one value, and that a run may repeat."""
    refusal: str | None = None
    """Why the model cannot say how any new run arises, if it cannot."""

    @staticmethod
    def of(model: pm.Model) -> "SourceTable":
        """Return a model's table, which is empty if it has none."""
        return getattr(model, "source_table", None) or SourceTable()

    @property
    def doubted(self) -> set[str]:
        """The columns without which a reloaded study would doubt less than this one."""
        return {name for doubt in self.doubts if doubt.needs_columns for name in doubt.columns}

    def has_whole_rows(self, names: Collection[str]) -> bool:
        """Return whether these are all the table's columns, but perhaps for its outcomes."""
        return bool(self.names) and set(self.names) <= {*names, *self.outcomes, *RESERVED}

    def holds(self, actions: Columns) -> bool:
        """Return whether every action is a row of the table."""
        given = Actions(self.columns, actions)
        return bool(given.values) and bool(is_row(given, list(given.values)).all())

    def without_spare(self, actions: Columns, inputs: Collection[str], whole: bool) -> Columns:
        """Return actions without the table's constant columns that are no `inputs`.

        `whole` rows of the table lose its other spare columns too.
        """
        spare = {name for name in actions if name in self.names and name not in inputs}
        if not whole:
            spare = {x for x in spare if x in self.columns and len(self.columns[x].labels) == 1}
        if not spare:
            return actions
        given = Actions(self.columns, actions)
        for doubt in (*self.doubts, *self.spare_doubts):
            if not spare.isdisjoint(doubt.columns):
                doubt.check(given)
        return {name: values for name, values in actions.items() if name not in spare}

    def check(self, actions: Columns, reported: set[str]) -> None:
        """Raise unless the rows settle these actions, and warn if one lies outside them.

        `reported` holds the columns of which that has been said, and gains those said now.
        """
        if self.refusal is not None:
            raise ModelError(self.refusal)
        given = Actions(self.columns, actions)
        for doubt in self.doubts:
            doubt.check(given)
        unreported = [x for x in self.curved if x in given.values and x not in reported]
        outside = {name: text for name in unreported if (text := self._outside(given, name))}
        if outside:
            warn(
                f"An action lies outside the table: {'; '.join(outside.values())}. The steps in "
                "planner.matched are carried on there. Check that they are the model's own, since "
                "a limit or a bend that no row reached leaves no trace in data."
            )
            reported.update(outside)

    def _outside(self, actions: Actions, name: str) -> str | None:
        own = self.columns[name].numbers
        assert own is not None
        low = float(own.min())
        high = float(own.max())
        values = actions.numbers(name)
        beyond = values[((values < low) | (values > high)) & (actions.codes(name) < 0)]
        if not beyond.size:
            return None
        farthest = beyond[np.argmax(np.abs(beyond - (low + high) / 2))]
        return f"{name} is {farthest:.6g}, and data has {low:.6g} to {high:.6g}"
