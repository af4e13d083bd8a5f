import re
import tracemalloc
import zipfile

import openpyxl
import pytest
from openpyxl.styles import Font

import pymc_infoplan as ip
from pymc_infoplan.sheets.reading import read_sheet
from tests.study.problems import fresh


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in [("x", "y"), *rows]:
        book.active.append(row)
    return book


def with_stored_result(path, result, calculation):
    """Save a formula as programs other than openpyxl do: with a result beside it."""
    workbook((1, 0), (2, "=A3-2")).save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            text = re.sub(r"</f><v ?/>|</f><v></v>", f"</f><v>{result}</v>", text)
            archive.writestr(name, re.sub(r"<calcPr[^>]*>", calculation, text))
    return path


@pytest.mark.parametrize("flags", ['fullCalcOnLoad="1"', 'calcMode="manual" calcOnSave="0"'])
def test_the_zero_stored_for_an_uncalculated_formula_is_refused(flags, tmp_path):
    path = with_stored_result(tmp_path / "a.xlsx", 0, f'<calcPr calcId="124519" {flags}/>')
    with pytest.raises(ip.InfoplanError, match=r"\), row 3, column 'y': '=A3-2'.*Recalculate"):
        fresh("line").tell(path)


@pytest.mark.parametrize(
    ("result", "calculation"),
    [(0, '<calcPr calcId="191029"/>'), (0, ""), (0.5, '<calcPr fullCalcOnLoad="1"/>')],
)
def test_a_calculated_formula_is_told(result, calculation, tmp_path):
    study = fresh("line")
    study.tell(with_stored_result(tmp_path / "a.xlsx", result, calculation))
    assert study.history["y"].tolist() == [0, result]


def test_a_percentage_is_refused_unless_its_sign_is_only_shown(tmp_path):
    study, book, path = fresh("line"), workbook((1, 0.5)), tmp_path / "a.xlsx"
    for form in ("0%", "0.00%", "[Red]0.0%;-0.0%"):
        book.active["B2"].number_format = form
        book.save(path)
        with pytest.raises(ip.InfoplanError, match=r"row 2, column 'y': '50%'.*percent"):
            study.tell(path)
    book.active["B2"].number_format = r'0.0"%";-0.0\%'
    book.save(path)
    study.tell(path)
    assert study.history["y"].tolist() == [0.5]


def test_styled_blanks_in_the_last_column_are_not_kept(tmp_path):
    book, path = workbook(*((i, 0.5) for i in range(300))), tmp_path / "a.xlsx"
    for row in range(1, 302):
        book.active[f"XFD{row}"].font = Font(bold=True)
    book.save(path)
    tracemalloc.start()
    sheet = read_sheet(path, ["x"], ["y"], [])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [[float(x) for x in row] for row in sheet.rows.values()] == [
        [i, 0.5] for i in range(300)
    ]
    assert peak < 10_000_000  # padded rows take 40 MB


def test_a_damaged_worksheet_is_a_file_error(tmp_path):
    path = with_stored_result(tmp_path / "a.xlsx", "<", "")
    with pytest.raises(ip.InfoplanError, match="cannot be read as an Excel workbook"):
        fresh("line").tell(path)
