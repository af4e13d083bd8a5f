"""The runs that a filled sheet adds to a study."""

import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.core.files import as_path
from pymc_infoplan.core.labels import split_header
from pymc_infoplan.core.runs import MEASURE, FailedRun, Run, described, failure_in, key
from pymc_infoplan.errors import InfoplanError, listed, warn
from pymc_infoplan.sheets import numerals
from pymc_infoplan.sheets.commas import check_commas
from pymc_infoplan.sheets.numerals import Censored, compare
from pymc_infoplan.sheets.reading import named_columns, read_sheet
from pymc_infoplan.sheets.rounding import Rounding
from pymc_infoplan.sheets.sheet import folded
from pymc_infoplan.sheets.values import Row, Values, as_told, gathered, layout, limits_by_column
from pymc_infoplan.study.changes.censored import checked_outcome
from pymc_infoplan.study.changes.tell import checked_action
from pymc_infoplan.study.course import rolled
from pymc_infoplan.study.study import Study

_SUMMARY = re.compile(r"((sub|grand)?totals?|sum|mean|median|average|sd|stdev):?")


def sheet_runs(path: Any, study: Study) -> list[Run]:
    """Return a sheet's filled rows, but for those that were told or retracted as they stand."""
    reader, state = _Reader(path, study), study.state
    told, pending = ({x.run_id for x in runs} for runs in (state.belief.history, state.pending))
    fresh: list[Run] = []
    retracted, cancelled, altered, struck = [], [], [], []
    found = reader.runs()
    runs = rolled(state, reader.lacking, [*found.values()]) if reader.lacking else found.values()
    for number, run in zip(found, runs, strict=True):
        old = state.known.get(run.run_id)
        if isinstance(run, FailedRun) and old is not None and not old.outcome:
            same = key(old.action) == key(run.action)
            if old in state.failed and not same:
                was = f"run {run.run_id} failed at {described(old.action)}"
                reader.sheet.fault(number, None, f"{was}. To correct that, cancel it first.")
            elif old not in state.failed and same and run.run_id not in pending:
                struck.append(run.run_id)
            elif old not in state.failed:
                altered += [] if same else [run.run_id]
                fresh.append(run)
            continue
        if old is not None and old.content == run.content:
            retracted += [] if run.run_id in told else [run.run_id]
            continue
        if old is not None and run.run_id in told:
            before, now = {**old.action, **old.outcome}, {**run.action, **run.outcome}
            name = next(x for x in before | now if key({x: before.get(x)}) != key({x: now.get(x)}))
            reader.sheet.fault(
                number,
                next(iter(reader.sheet.columns_of(name)), None),
                f"run {run.run_id} was told as {described(before)}, and is now {described(now)}. "
                "To correct it or add to it, retract it first, and tell the sheet again. "
                "If it is another run, give it an id of its own.",
            )
        if old is not None and not old.outcome:
            cancelled += [] if run.run_id in pending or old in state.failed else [run.run_id]
            altered += [] if key(old.action) == key(run.action) else [run.run_id]
        fresh.append(run)
    reader.sheet.check()
    named = {run.run_id for run in fresh}
    waiting = {key(run.action): run.run_id for run in state.pending if run.run_id not in named}
    unnamed = (key(run.action) for run in fresh if run.run_id not in state.known)
    missed = [waiting[action] for action in unnamed if action in waiting]
    forms = {_resaved(run_id) for run_id in told}
    alike = [x.run_id for x in fresh if x.run_id not in state.known and _resaved(x.run_id) in forms]
    for ids, warning in (
        (alike, "counts as new, yet a told run has nearly this id. If it is a slip, undo()"),
        (retracted, "was retracted with these values, and stays out. Correct or clear its outcome"),
        (
            cancelled,
            "was cancelled, yet has a result, which counts. If it should not, retract() it",
        ),
        (struck, "says that it failed, but was cancelled, and stays out"),
        (altered, "has another action than was ordered, which counts. If it is a slip, undo()"),
        (missed, "stays pending: a row has its action but not its id. If that is a slip, undo()"),
    ):
        if ids:
            warn(f"In {reader.sheet.name}, run {listed(ids)} {warning}.")
    for warning, rows in reader.warnings.items():
        warn(f"In {reader.sheet.name}, row {listed(rows)} {warning}.")
    return fresh


def run_columns(table: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Return the columns of a table that a sheet's reader would use."""
    schema = study.problem.schema
    table = table.rename(columns=schema.outcomes_of_columns(table.columns))
    needed = [*study.example, *schema.outcome_names]
    found = named_columns(table, [*needed, "run_id", *schema.optional_inputs])
    # Without an outcome, the error should list all the columns.
    return (
        found if any(split_header(x)[0] in schema.outcome_names for x in found.columns) else table
    )


def _resaved(run_id: str) -> str:
    """Return what is left of an id that was retyped, or that a program took for a number."""
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", folded(run_id))


class _Reader:
    """Reads rows as checked runs."""

    def __init__(self, path: Any, study: Study) -> None:
        self.study = study
        self.state = study.state
        self.candidates = study.example
        self.schema = schema = study.problem.schema
        carries = study.spec.carries
        inputs = [name for name in self.candidates if name not in carries]
        optional = ["run_id", *schema.optional_inputs, *carries]
        self.sheet = read_sheet(as_path(path), inputs, schema.outcome_names, optional)
        self.layout = layout(self.sheet)
        self.lacking = {name: x for name, x in carries.items() if name not in self.layout}
        self.starts = {name: study.spec.starts[name] for name in self.lacking}
        self.warnings: dict[str, list[int]] = {}
        self.rows = self._filled_rows()
        self.rounding = Rounding(self.sheet, self.rows, study)

    def _filled_rows(self) -> dict[int, Row]:
        """Read the rows that have some outcome."""
        schema, sheet = self.schema, self.sheet
        numeric = [name for name, x in self.candidates.items() if x.dtype != object]
        labels = {x: schema.labels_of(x) for x in self.layout if x not in numeric}
        labels = {x: v for x, v in labels.items() if v}
        values = Values(sheet, schema.outcome_names, labels, schema.categories)
        results, rows = sheet.columns_of(*schema.outcome_names), {}
        for number, cells in sheet.rows.items():
            if not all(values.is_blank(cells[x], sheet.places[x][0]) for x in results):
                rows[number] = values.row(number)
            if any(folded(str(cells[x])) in numerals.NOT_A_NUMBER for x in results):
                self._note(number, "has NaN for an outcome, which is taken as not measured")
        return rows

    def _note(self, number: int, warning: str) -> None:
        self.warnings.setdefault(warning, []).append(number)

    def runs(self) -> dict[int, Run]:
        """Return the runs of the sound rows, and note the faults of the others."""
        runs: dict[int, Run] = {}
        first_row: dict[str, int] = {}
        for number, row in self.rows.items():
            run_id = self._run_id(number, row, first_row)
            if self._is_summary(number, run_id):
                self.sheet.faults[number] = {None: "it sums up other rows. Delete it."}
                continue
            names = [x for x in self.layout if x != "run_id" and self._is_given(number, row, x)]
            inputs = [x for x in self.layout if x not in ("run_id", *self.schema.outcome_names)]
            if self.sheet.faults.get(number, {}).keys() & set(self.sheet.columns_of(*inputs)):
                continue
            row = row | self.rounding.restored(number, row, run_id)
            action = self._action(number, row, [x for x in names if x in inputs])
            if action is not None:
                outcome = self._outcome(number, row, action, [x for x in names if x not in inputs])
                if number not in self.sheet.faults:
                    parts = run_id or "", action, outcome, np.nan
                    run = Run(*parts) if outcome else FailedRun(*parts, self._why(number))
                    runs[number] = replace(run, source=f"{self.sheet.name}, row {number}")
        check_commas(self.sheet, runs, self.study)
        self._name_margins()
        return runs

    def _name_margins(self) -> None:
        """Say what a bad row above or below all the runs may be, if it holds no value at all."""
        sheet, used = (
            self.sheet,
            self.sheet.columns_of(*self.candidates, *self.schema.outcome_names),
        )
        runs = [x for x, row in self.rows.items() if any(row.get(i) is not None for i in used)]
        for number in self.rows.keys() & sheet.faults.keys() if runs else ():
            faults = sheet.faults[number]
            if None not in faults and not runs[0] <= number <= runs[-1]:
                kind = "a row of units" if number < runs[0] else "a footer"
                column = min(x for x in faults if x is not None)
                faults[column] += f" If this is {kind}, delete it."

    def _why(self, number: int) -> str:
        """Return the reason in a row whose outcomes all say that they failed, or are blank."""
        cells = (
            self.sheet.rows[number][x] for x in self.sheet.columns_of(*self.schema.outcome_names)
        )
        return max(failure_in(cell) or "" for cell in cells)

    def _run_id(self, number: int, row: Row, first_row: dict[str, int]) -> str | None:
        if "run_id" not in self.layout:
            return None
        column = self.layout["run_id"].flat[0]
        run_id: str | None = row.get(column)
        if run_id is None:
            self.sheet.fault(
                number,
                column,
                "the cell is blank, so the row would count again with each tell. If it is a run "
                "of your own, type any new id.",
            )
        elif first_row.setdefault(run_id, number) != number:
            self.sheet.fault(
                number,
                column,
                f"{run_id!r} is also in row {first_row[run_id]}. Delete one of the rows, or give a "
                "replicate an id of its own.",
            )
        return run_id

    def _is_summary(self, number: int, run_id: str | None) -> bool:
        """Tell whether a row is headed by a word such as Total, which is none of its labels."""
        first = None if 0 in self.rows[number] else self.sheet.rows[number][0]
        heading = folded(str(run_id or first))
        return run_id not in self.state.known and bool(_SUMMARY.fullmatch(heading))

    def _is_given(self, number: int, row: Row, name: str) -> bool:
        """Tell whether a row has a value for an input or outcome; note the blanks it needs."""
        columns = self.layout[name].ravel().tolist()
        blank = [column for column in columns if column in row and row[column] is None]
        if len(blank) == len(columns) and name in (MEASURE, *self.schema.outcome_names):
            return False
        needed = [] if name in self.schema.optional_inputs else blank
        for column in needed:
            cell = self.sheet.rows[number][column]
            found = f"{cell!r} stands for a blank" if cell else "the cell is blank"
            self.sheet.fault(number, column, f"{found}; expected a value.")
        return not needed and all(column in row for column in columns)

    def _action(self, number: int, row: Row, names: list[str]) -> dict[str, Any] | None:
        given = {x: gathered(row, self.layout[x], self.candidates.get(x)) for x in names}
        try:
            return checked_action(self.schema, given | self.starts)
        except InfoplanError as error:
            self._blame(number, error, names)
            return None

    def _outcome(
        self, number: int, row: Row, action: dict[str, Any], names: list[str]
    ) -> dict[str, np.ndarray]:
        given = {}
        for name in names:
            limits = self.schema.censoring_limits(action, name)
            sides = limits_by_column(limits, self.layout[name])
            cells = {x: self._reading(number, x, row[x], sides[x]) for x in sides}
            if None not in cells.values():
                given[name] = gathered(cells, self.layout[name], None)
        while given:
            try:
                return checked_outcome(self.schema, action, given)
            except InfoplanError as error:
                # The schema names one fault at a time, so it is asked again without that one.
                if given.pop(self._blame(number, error, self.schema.outcome_names), None) is None:
                    break
        return {}

    def _reading(self, number: int, column: int, value: Any, sides: list[float]) -> Any:
        """Return an outcome's cell as a number, or None after noting why it is not one."""
        if not isinstance(value, Decimal | Censored):
            return value
        try:
            told = as_told(value, sides)
        except ValueError as error:
            self.sheet.fault(number, column, str(error))
            return None
        for limit in sides:
            if (
                isinstance(told, Decimal)
                and compare(told, limit, self.rounding.decimals[column]) == "same"
            ):
                self._note(
                    number,
                    "has what could be a censoring limit, rounded, and counts as an exact reading. "
                    "If it is censored, undo(), and write < or > with three digits of the limit",
                )
        return told

    def _blame(self, number: int, error: InfoplanError, names: Iterable[str]) -> str:
        """Note a fault under the first of these names that its message has, and return it."""
        found = {str(error).find(repr(name)): name for name in names if name in self.layout}
        name = found.get(min((at for at in found if at >= 0), default=-2), "")
        self.sheet.fault(number, self.layout[name].flat[0] if name else None, str(error))
        return name
