"""Notice a number that a comma may have split, in a row that still fits its header.

Under ``x,y,notes``, the row ``1,120,5`` is either y = 120 with the note "5", or y = 120.5 with no
note. A split always pushes a number into the column after the last one that is used.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation

import numpy as np

from pymc_infoplan.core.runs import Run
from pymc_infoplan.sheets.numerals import decimals, slack
from pymc_infoplan.sheets.reading import AFTER_COMMA, BARE_NUMBER, BEFORE_COMMA
from pymc_infoplan.sheets.sheet import Sheet
from pymc_infoplan.space.box import Box
from pymc_infoplan.study.study import Study

_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2},\d{3}(\.\d*)?")
_NUMBERING = re.compile(
    r"(?i)(.*[\W_])?(number|no|nr|id|#|index|order|plate|well|batch|block|day|rep(licate)?)\.?"
)
"""A header that announces whole numbers."""


def check_commas(sheet: Sheet, runs: Mapping[int, Run], study: Study) -> None:
    """Note a fault in each row whose run would be another if one of its commas were in a number."""
    spare = max(sheet.places) + 1
    if sheet.delimiter != "," or spare >= len(sheet.header):
        return
    if _NUMBERING.fullmatch(sheet.header[spare]):
        return
    numbered = {
        number
        for number, cells in sheet.rows.items()
        if len(cells) > spare and BARE_NUMBER.fullmatch(str(cells[spare]))
    }
    splits = {x: _split_column(sheet, x, runs[x], study) for x in numbered & runs.keys()}
    doubtful = {number: column for number, column in splits.items() if column is not None}
    if runs.keys() <= numbered and numbered - doubtful.keys():
        return  # the column holds numbers throughout, even in rows where nothing can be split
    for number, column in doubtful.items():
        told = study.state.known.get(runs[number].run_id)
        if told is not None and told.content == runs[number].content:
            continue
        front, back = (str(cell).strip() for cell in sheet.rows[number][column : column + 2])
        either = f" or {front}{back}" if _THOUSANDS.fullmatch(f"{front},{back}") else ""
        name = sheet.header[spare]
        sheet.fault(
            number,
            column,
            f"'{front},{back}' is ambiguous: it could be one number with a comma, or two cells. "
            f"If it is one, write {front}.{back}{either}. If the column {name!r} does hold "
            f"numbers, call it '{name} number', or move it to the front.",
        )


def _split_column(sheet: Sheet, number: int, run: Run, study: Study) -> int | None:
    """Return the last column whose cell could form one number with the next cell."""
    cells = [str(cell).strip() for cell in sheet.rows[number]]
    for column in sorted(sheet.places, reverse=True):
        name, front, back = sheet.places[column][0], cells[column], cells[column + 1]
        kind = np.asarray({**run.action, **run.outcome}.get(name)).dtype.kind
        if kind not in "iuf" or not (BEFORE_COMMA.fullmatch(front) and AFTER_COMMA.fullmatch(back)):
            continue
        if name in run.action and _is_as_planned(run, name, (front, back), study):
            continue
        if kind == "f" or _THOUSANDS.fullmatch(f"{front},{back}"):
            return column
    return None


def _is_as_planned(run: Run, name: str, cells: tuple[str, str], study: Study) -> bool:
    """Tell whether an input was ordered as it is read, or only that reading is a candidate."""
    if (ordered := study.state.known.get(run.run_id)) is not None:
        return np.array_equal(ordered.action.get(name, np.nan), run.action[name])
    offered = study.example.get(name, np.zeros(0))
    if offered.dtype == object:
        return True  # a label, which has been found among the model's
    if isinstance(study.own_candidates, Box) or not np.isin(run.action[name], offered).all():
        return False
    readings = [".".join(cells)]
    if _THOUSANDS.fullmatch(",".join(cells)):
        readings.append("".join(cells))
    for text in readings:
        with suppress(InvalidOperation):
            joined = Decimal(text)
            if np.any(np.abs(offered - float(joined)) <= slack(decimals(joined))):
                return False
    return True
