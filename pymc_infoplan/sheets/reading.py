"""The table inside a CSV or Excel file: where its header is, and which column is which."""

import csv
import difflib
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import pandas as pd

from pymc_infoplan.core.files import read_bytes
from pymc_infoplan.core.labels import split_header
from pymc_infoplan.errors import ActionError, FileError, listed
from pymc_infoplan.sheets.sheet import RUN_ID, Cell, Grid, GridRows, Place, Sheet, folded, unescaped
from pymc_infoplan.sheets.workbooks import worksheets

MAX_SHEET = 100_000_000
MAX_ROWS = 101_000
HEADER_WITHIN = 100
SPARE_COLUMNS = 50
"""How far past its last used column a worksheet is searched for run ids."""
DELIMITERS = ",;\t|"

BEFORE_COMMA = re.compile(r"\s*[<>=≤≥]*\s*[-+\N{MINUS SIGN}]?\d+(\.\d{3})*")
AFTER_COMMA = re.compile(r"(\d+|\d{3}\.\d*)([eE][-+]?\d+)?%?\s*")
BARE_NUMBER = re.compile(r"[-+<>]?[\d.,]*\d([eE][-+]?\d+)?\s*")


def read_sheet(
    path: Path, needed: Sequence[str], outcomes: Sequence[str], optional: Sequence[str]
) -> Sheet:
    """Find the one table that has all the `needed` columns and some of the `outcomes`."""
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise FileError(f"{path.name} is a {path.suffix} file. Save it as .xlsx or as CSV.")
    content, names = read_bytes(path, MAX_SHEET), [*needed, *outcomes, *optional]
    excel = path.suffix.lower() in (".xlsx", ".xlsm")
    grids = worksheets(content, path.name, MAX_SHEET) if excel else _dialects(content, path.name)
    found, nearest = [], (0, "")
    for grid in grids:
        titles: list[Cell] = []
        for number, cells in _top(grid):
            header = [unescaped(cell) for cell in cells]
            places = {i: x for i, text in enumerate(header) if (x := _place(text, names))}
            present = {name for name, _ in places.values()}
            if set(needed) <= present and present & set(outcomes):
                body = _body(grid, number, min(len(header), max(places) + 1 + SPARE_COLUMNS))
                found.append(Sheet(grid.name, grid.delimiter, titles, header, places, body))
                break
            titles += [cell for cell in cells if cell != ""]
            if len(present) > nearest[0]:
                nearest = len(present), f"Row {number} has {listed(filter(None, header))}."
    if len(found) > 1:
        raise FileError(
            f"There are several tables of runs: {listed(x.name for x in found)}. Keep one."
        )
    if not found:
        raise FileError(
            f"{path.name} has no header in its first {HEADER_WITHIN} rows with the columns "
            f"{listed(needed)} and an outcome ({listed(outcomes)}). "
            f"{nearest[1] or 'Is it a run sheet, saved as CSV UTF-8 or .xlsx?'}"
        )
    _check_header(found[0], names)
    _square(found[0], found[0].columns_of(*outcomes))
    return found[0]


def named_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the columns of a DataFrame that have one of these names, under those very names."""
    header = [str(text) for text in table.columns]
    places = {i: x for i, text in enumerate(header) if (x := _place(text, names))}
    first: dict[int, list[Cell]] = {0: [str(cell) for cell in table.iloc[0]]} if len(table) else {}
    try:
        _check_header(Sheet("The table", "", [], header, places, first), names)
    except FileError as error:
        raise ActionError(str(error)) from None
    titles = [f"{name}{list(index)}" if index else name for name, index in places.values()]
    return table.iloc[:, list(places)].set_axis(titles, axis=1)


def _folded(text: str) -> str:
    return re.sub(r"[_\-]", "", folded(text))


def _place(text: str, names: Sequence[str]) -> Place | None:
    if text in names or not text:
        return (text, ()) if text else None
    stem, index = split_header(text)
    if saved := re.fullmatch(r"(.+?)((?:\.\d{1,6})+)\.", text):  # R saves x[0] as x.0.
        stem, index = saved[1], tuple(map(int, saved[2][1:].split(".")))
    alike = {stem} if stem in names else {x for x in names if _folded(x) == _folded(stem)}
    return (alike.pop(), index) if len(alike) == 1 else None


def _top(grid: Grid) -> GridRows:
    """Yield the rows that may be the header. Under the wrong delimiter, a text may not parse."""
    with suppress(csv.Error):
        yield from islice(grid.rows(None), HEADER_WITHIN)


def _body(grid: Grid, start: int, width: int) -> dict[int, list[Cell]]:
    """Return the rows below the header, but for empty ones and the header's repeats."""
    rows, body, number = islice(grid.rows(width), start - 1, None), {}, start
    header = [unescaped(cell) for cell in next(rows)[1]]
    try:
        for number, cells in rows:
            if any(x != "" for x in cells) and list(map(unescaped, cells)) != header:
                body[number] = cells
            if len(body) > MAX_ROWS:
                raise FileError(
                    f"{grid.name} has over {MAX_ROWS:,} rows, which is more than a study holds."
                )
    except csv.Error as error:
        raise FileError(
            f"{grid.name} cannot be read as CSV in row {number + 1}: {error}. Is a quotation mark "
            "not closed?"
        ) from None
    return body


def _check_header(sheet: Sheet, names: Sequence[str]) -> None:
    """Refuse a column that is there twice, or that would be passed over for its spelling."""
    seen: dict[Place, str] = {}
    for column, place in sheet.places.items():
        if place in seen:
            raise FileError(
                f"{sheet.name} has both {seen[place]!r} and {sheet.header[column]!r} for "
                f"{place[0]!r}. Rename or delete one of these columns."
            )
        seen[place] = sheet.header[column]
    absent = {_folded(name): name for name in names if not sheet.columns_of(name)}
    widest = max(map(len, sheet.rows.values()), default=0)
    for column, text in enumerate(sheet.header):
        if column in sheet.places or (column >= widest and not text):
            continue
        cells = (unescaped(row[column]) for row in sheet.rows.values() if column < len(row))
        stem = _folded(re.split(r"[(\[]", text)[0])
        meant = difflib.get_close_matches(stem, absent, 1, 0.8)
        if "runid" in absent and any(map(RUN_ID.fullmatch, cells)):
            meant = ["runid"]
        if meant:
            raise FileError(
                f"{sheet.name} has a column {text!r} but no {absent[meant[0]]!r}. If that is what "
                "it holds, name it so; if not, give it a name that is less alike."
            )


def _square(sheet: Sheet, results: Sequence[int]) -> None:
    """Fill short rows with blanks, and set aside those whose cells are not under their headers."""
    for number, cells in list(sheet.rows.items()):
        if sheet.delimiter and (fault := _misfit(sheet, list(map(str, cells)), results)):
            sheet.fault(number, None, fault)
            del sheet.rows[number]
        cells += [""] * (max(sheet.places) + 1 - len(cells))


def _misfit(sheet: Sheet, cells: list[str], results: Sequence[int]) -> str | None:
    for line in (line for cell in cells for line in re.split(r"[\r\n]", cell)[1:]):
        parts = line.split(sheet.delimiter)
        if len(parts) > max(sheet.places) and (
            RUN_ID.search(line) or any(BARE_NUMBER.fullmatch(parts[x]) for x in results)
        ):
            return "a quotation mark is not closed, so a cell takes in the rows below it."
    width = len(sheet.header)
    while not sheet.header[width - 1]:
        width -= 1
    if sheet.delimiter == "," and (len(cells) > len(sheet.header) or any(cells[width:])):
        pairs = pairwise(cells[: max(sheet.places) + 2])
        if any(BEFORE_COMMA.fullmatch(a) and AFTER_COMMA.fullmatch(b) for a, b in pairs):
            return (
                "it has more cells than the header, as when a number has a comma. Write 1.5 for "
                "1,5, or give each column a header."
            )
    if cells[0].isdigit() and any(map(BARE_NUMBER.fullmatch, cells[len(sheet.header) :])):
        return (
            "it has more cells than the header, as when R writes row names. Save it with "
            "row.names=FALSE, or give each column a header."
        )
    return None


def _dialects(content: bytes, name: str) -> Iterator[Grid]:
    """Yield the text under each delimiter. Bytes that are not UTF-8 matter only in used cells."""
    text = content.decode("utf-8-sig", errors="replace")

    def rows(delimiter: str, width: int | None) -> GridRows:
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for number, cells in enumerate(reader, start=1):
            yield number, [cell if cell.strip() else "" for cell in cells]

    return (Grid(name, delimiter, partial(rows, delimiter)) for delimiter in DELIMITERS)
