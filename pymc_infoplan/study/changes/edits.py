"""Notice edits to a plan's actions.

`plan.action` and `plan.actions` are new copies each time, so an edit never reaches the plan. It may
be what was really done, or only a change of units for an instrument. Nothing says which, so the
plan keeps its copies, and is refused while one of them has other values.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd

from pymc_infoplan.core.runs import Run, Runs, as_frame, described, key, plain, stack
from pymc_infoplan.errors import ActionError, warn
from pymc_infoplan.study.state import State

Action = dict[Any, Any]
Copy = TypeVar("Copy", Action, pd.DataFrame)

_ADVICE = (
    "An edit does not change a plan. To record what was really done, call tell(action, outcome, "
    "run_id=...) with the edited action, or tell a table. To order other actions, pass them to "
    "ask(). If the edit is for your own use, make it on copy.deepcopy(plan.action)."
)


class PlannedRuns:
    """A plan's runs as they were planned, and the copies of its actions that it handed out."""

    def __init__(self, runs: Runs, labels: Sequence[Any], state: State):
        self.runs = runs
        self.labels = labels
        self.known = state.known
        self._identity = state.identity
        self._given: list[Action | pd.DataFrame] = []

    def action(self) -> dict[str, Any]:
        """Return the first action, as planned."""
        return {name: plain(value) for name, value in self.runs[0].action.items()}

    def table(self) -> pd.DataFrame:
        """Return all actions as planned, with their run ids."""
        table = as_frame(stack([run.action for run in self.runs]))
        table.insert(0, "run_id", [run.run_id for run in self.runs])
        return table.set_axis(list(self.labels))

    def ids_in(self, state: State) -> list[str]:
        """Return the run ids for this design, if it is scored again in some study.

        The runs are the same ones only in their own study, and until one is committed or tried.
        """
        ids = [run.run_id for run in self.runs]
        same = state.identity == self._identity and state.known.keys().isdisjoint(ids)
        return ids if same else state.fresh_ids(len(ids))

    def watched(self, copy: Copy) -> Copy:
        """Return a copy, and look at it again when the plan is used."""
        self._given.append(copy)
        return copy

    def gave(self, copy: Any) -> bool:
        """Return whether this very object was handed out."""
        return any(copy is given for given in self._given)

    def check(self, told: Runs = ()) -> None:
        """Raise if a copy was edited, unless its action is among the `told` by now."""
        for rows in self._edited_tables():
            if sorted(rows) != sorted(run.run_id for run in self.runs):
                raise ActionError(f"plan.actions was edited in its rows or run ids. {_ADVICE}")
        if edit := self.edit(self.runs, told):
            raise ActionError(f"{edit} {_ADVICE}")

    def check_order(self) -> None:
        """Raise if a copy was sorted, which leaves the order of a list of outcomes in doubt."""
        if any(rows != [run.run_id for run in self.runs] for rows in self._edited_tables()):
            raise ActionError(
                "plan.actions was edited into another order, so the outcomes could be in either. "
                "Label them by run id, or tell the table with a column of outcomes."
            )

    def edit(self, runs: Runs, told: Runs) -> str | None:
        """Describe a changed value of one of these runs. An added or removed name is no change."""
        actions = None
        for name, old, new in self._versions({run.run_id for run in runs}):
            if changed := [x for x in old if x in new and _text(old[x]) != _text(new[x])]:
                actions = self._told_since(told) if actions is None else actions
                if self._as_text(old | new) not in actions:
                    was, now = (described({x: row[x] for x in changed}) for row in (old, new))
                    return f"{name} was edited from {was} to {now}."
        return None

    def _versions(self, wanted: set[str]) -> Iterator[tuple[str, Action, Action]]:
        """Yield where a run was handed out, its action as planned, and what that copy holds now."""
        for copy in self._given:
            if isinstance(copy, dict):
                yield "plan.action", self.action(), copy
            elif not copy.equals(self._table):
                planned = dict(zip(self._ids(self._table), _rows(self._table), strict=True))
                for run_id, row in zip(self._ids(copy), _rows(copy), strict=True):
                    if run_id in wanted:
                        yield "plan.actions", planned[run_id], row

    def _edited_tables(self) -> Iterator[list[str]]:
        """Yield the run ids of each table that is no longer as it was handed out."""
        tables = (copy for copy in self._given if isinstance(copy, pd.DataFrame))
        return (self._ids(table) for table in tables if not table.equals(self._table))

    @cached_property
    def _table(self) -> pd.DataFrame:
        return self.table()

    def _ids(self, table: pd.DataFrame) -> list[str]:
        """Return the run of each row of a copy. Without their ids, rows count by position."""
        if table.index.name == "run_id":
            return [str(x) for x in table.index]
        ids = self._table["run_id"].tolist() if len(table) == len(self.runs) else [""] * len(table)
        return [str(row.get("run_id", x)) for row, x in zip(_rows(table), ids, strict=True)]

    def _told_since(self, told: Runs) -> set[tuple[str, ...]]:
        """Return the actions that have become runs since the plan was made."""
        before = {run.run_id: run.content for run in self.known.values()}
        return {self._as_text(x.action) for x in told if before.get(x.run_id) != x.content}

    def _as_text(self, action: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(_text(action.get(name)) for name in self.runs[0].action)


class OpenPlans:
    """A planner's plans that are not told, by their actions. Each is forgotten with the plan."""

    def __init__(self) -> None:
        self._open: WeakValueDictionary[str, PlannedRuns] = WeakValueDictionary()

    def add(self, plan: PlannedRuns) -> None:
        for run in plan.runs:
            self._open[key(run.action)] = plan

    def check(self, given: Any, runs: Runs, history: Runs) -> None:
        """Look for edits when planned actions are told without their plan.

        ``tell(plan.action, outcome)`` is refused as ``tell(plan, outcome)`` is. Values from
        anywhere else may be meant as they stand, and get a warning.
        """
        told = {(run.run_id, key(run.action)) for run in runs}
        for plan in {x for _, action in told if (x := self._open.get(action))}:
            own = {run.run_id for run in plan.runs}
            meant = {(run_id if run_id in own else None, action) for run_id, action in told}
            keys = {run: key(run.action) for run in plan.runs}
            planned = [run for run, x in keys.items() if {(run.run_id, x), (None, x)} & meant]
            if edit := plan.edit(planned, (*history, *runs)):
                if plan.gave(given):
                    raise ActionError(f"{edit} {_ADVICE}")
                warn(f"{edit} The action counts as it is told, which is as planned. {_ADVICE}")

    def close(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._open.pop(key(run.action), None)


def _rows(table: pd.DataFrame) -> list[Action]:
    return [dict(zip(table, row, strict=True)) for row in table.to_numpy(object).tolist()]


def _text(value: Any) -> str:
    """Return text that is equal for equal numbers or labels, whatever holds them."""
    items = map(plain, np.asarray(value, dtype=object).ravel())
    return repr([x + 0.0 if isinstance(x, int | float) else str(x) for x in items])
