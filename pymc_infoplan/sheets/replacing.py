"""Whether a file can be replaced by a new run sheet with nothing lost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from pymc_infoplan.core.labels import split_header
from pymc_infoplan.core.runs import FailedRun, Run, failure_in
from pymc_infoplan.errors import InfoplanError
from pymc_infoplan.problem import Schema
from pymc_infoplan.sheets import numerals
from pymc_infoplan.sheets.reading import read_sheet
from pymc_infoplan.sheets.sheet import RUN_ID, unescaped
from pymc_infoplan.sheets.values import Row, Values, as_told, layout, limits_by_column, run_id_in

_DIGITS = 1e-8
"""A told result may differ from its cell by this share, since spreadsheets save nine digits."""


@dataclass(frozen=True, eq=False)
class KnownRuns:
    """The runs that a study had when a plan was made, and the schema that reads their cells."""

    runs: Mapping[str, Run]
    schema: Schema | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled plan leaves the model behind."""
        return KnownRuns, (self.runs,)


def content_at_risk(
    path: Path, header: Sequence[str], outcomes: Sequence[str], known: KnownRuns
) -> str | None:
    """Say what in a file the study does not hold, if anything. `header` is the new sheet's."""
    planned = (split_header(unescaped(text))[0] for text in header)
    names = {*planned, *(name for run in known.runs.values() for name in run.action)}
    try:
        sheet = read_sheet(path, ["run_id"], outcomes, sorted(names - {"run_id", *outcomes}))
        columns = layout(sheet)
    except InfoplanError:
        return "it cannot be read as a run sheet of this study"
    if title := next((x for x in sheet.titles if not str(x).startswith("sep=")), None):
        return f"the title {title!r}"
    if sheet.faults:
        return f"row {min(sheet.faults)}"
    values = Values(sheet, outcomes, _labels(known))
    for count, (number, cells) in enumerate(sheet.rows.items()):
        run_id = run_id_in(cells[columns["run_id"].flat[0]]) or ""
        if run := known.runs.get(run_id):
            new = _changed(columns, values.row(number), run, known.schema)
            held = (None, "", run.reason) if isinstance(run, FailedRun) else (None,)
            new += [x for x in sheet.columns_of(*outcomes) if failure_in(cells[x]) not in held]
        else:
            new = sheet.columns_of(*outcomes) if RUN_ID.fullmatch(run_id) else list(sheet.places)
            new = [column for column in new if not numerals.is_missing(cells[column])]
        counts = str(count), str(count + 1)  # pandas and R number the rows, in a first column
        first = min(sheet.places)
        notes = [
            column
            for column, cell in enumerate(cells)
            if column not in sheet.places and not (column < first and cell in counts)
        ]
        if new := [*new, *(x for x in notes if not numerals.is_missing(cells[x]))]:
            return f"{cells[new[0]]!r} in row {number}"
    return None


def _labels(known: KnownRuns) -> dict[str, list[Any]]:
    """Return the inputs that the known runs give by label, with the labels that they take."""
    labels: dict[str, list[Any]] = {}
    for run in known.runs.values():
        for name, value in run.action.items():
            if np.asarray(value).dtype.kind not in "biuf":
                labels.setdefault(name, []).extend(np.asarray(value, dtype=object).flat)
    schema = known.schema
    return {name: [*x, *(schema.labels_of(name) if schema else ())] for name, x in labels.items()}


def _changed(
    layout: Mapping[str, np.ndarray], row: Row, run: Run, schema: Schema | None
) -> list[int]:
    """Return the columns in which a row has something other than its run has."""
    changed = []
    for name, columns in layout.items():
        is_outcome = name in run.outcome
        held: Any = {"run_id": run.run_id, **run.action, **run.outcome}.get(name)
        limits = schema.censoring_limits(run.action, name) if schema and is_outcome else None
        sides = limits_by_column(limits, columns)
        fits = np.size(held) == columns.size
        fitting = np.ravel(held).tolist() if fits else [None] * columns.size
        for column, exact in zip(columns.flat, fitting, strict=True):
            if column not in row or not _holds(row[column], exact, is_outcome, sides[column]):
                changed.append(column)
    return changed


def _holds(value: Any, exact: Any, is_outcome: bool, sides: Sequence[float]) -> bool:
    """Tell whether a cell adds nothing to a run. Only its action may have been rounded."""
    if not isinstance(value, Decimal | numerals.Censored) or not isinstance(exact, int | float):
        return value is None or bool(value == exact)
    if isinstance(value, Decimal) and not is_outcome:
        return numerals.compare(value, exact, numerals.decimals(value)) == "same"
    try:
        told = [as_told(value, sides), *([value] if isinstance(value, Decimal) else [])]
    except ValueError:
        return False
    return any(math.isclose(x, exact, rel_tol=_DIGITS) for x in told)
