"""Random sheets, saved in every dialect and number format, give back what was written."""

import csv
import functools
import io
import itertools

import numpy as np
import openpyxl
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import planner

LABELS = [
    "north east", "Süd", "a,b", "a;=1+1", "a\tb", "a|b", 'say ",', "two\nlines", "old\rMac", "NA",
    "mM", "mm", "pad", "pad ", "=A1", "007", "1,5", "'quoted", "MAR1", "50%",
]  # fmt: skip
FORMATS = ["{!r}", "{:.3f}", "{:.3E}", "{:+.6e}", "{:.9g}", "{:,.3f}", "{:,.0f}"]
MARKS = [(".", ","), (".", "'"), (".", " "), (",", "."), (",", "\xa0"), (",", "\u202f")]


@functools.cache
def opened():
    with pm.Model(coords={"places": LABELS}) as model:
        site, x = pm.Data("site", np.zeros(0, int)), pm.Data("x", np.zeros(0))
        pm.Normal("y", pm.Normal("a", dims="places")[site] * x, 1e7, observed=np.zeros(0))
    table = {"site": LABELS, "x": [0.5] * len(LABELS)}
    return planner(model, table, draws=50, chains=2, cores=1, repeat=False)


@functools.cache
def plan_of_every_label():
    return opened().ask(batch=len(LABELS))


def cells_of(text, delimiter):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def save(path, rows, delimiter, rng):
    if not delimiter:  # XML has no bare carriage return, so this also changes a line break
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
        return
    with path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        end = rng.choice(["\n", "\r\n", "\r"]) if quoting else "\r\n"
        csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=end).writerows(rows)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", ""])
def test_a_sheet_gives_back_its_labels_and_numbers(delimiter, tmp_path):
    rng, plan = np.random.default_rng(len(delimiter) and ord(delimiter)), plan_of_every_label()
    path = tmp_path / ("sheet.csv" if delimiter else "sheet.xlsx")
    for form, (mark, group) in itertools.product(FORMATS, MARKS):
        header, *rows = cells_of(plan.to_csv(decimal=mark), "," if mark == "." else ";")
        drawn = rng.normal(size=len(rows)) * 10.0 ** rng.integers(-7, 7, len(rows))
        shown = [form.format(x) for x in [*drawn[1:].tolist(), 1234567.0]]
        back = np.append(rng.random(len(rows) - 1) < 0.8, True)  # the last shows the marks in use
        for row, text, is_back in zip(rows, shown, back, strict=True):
            local = text.translate({ord("."): mark, ord(","): group})
            row[-1] = local if is_back else str(rng.choice(["", "NA", "#N/A"]))
        order = rng.permutation(len(header))
        save(path, [[row[i] for i in order] for row in [header, *rows]], delimiter, rng)

        study = opened().copy()
        study.tell(path)
        expected = plan.actions.assign(y=[float(x.replace(",", "")) for x in shown])[back]
        assert study.history.to_numpy().tolist() == expected.to_numpy().tolist(), (
            form,
            mark,
            group,
        )


@pytest.mark.parametrize("decimal", ".,")
def test_text_with_any_separator_or_line_break_is_quoted(decimal):
    text = plan_of_every_label().to_csv(decimal=decimal)
    for label in ("a,b", "a;=1+1", "a\tb", "a|b", "two\nlines", "old\rMac", "'1,5"):
        assert f'"{label}"' in text


@pytest.mark.parametrize(
    ("typed", "label"),
    [("NORTH  East ", "north east"), ("north\xa0east", "north east"), ("su\u0308d", "Süd"),
     ("7", "007"), ("mar1", "MAR1"), ("mM", "mM"), ("mm", "mm"), ("'quoted", "'quoted")],
)  # fmt: skip
def test_a_label_as_people_type_it(typed, label, tmp_path):
    study, path = opened().copy(), tmp_path / "sheet.csv"
    path.write_text(f"site,x,y\n{typed},0.5,1\n", encoding="utf-8")
    study.tell(path)
    assert study.history["site"].tolist() == [label]


def test_a_label_that_could_be_two_is_refused(tmp_path):
    (path := tmp_path / "sheet.csv").write_text("site,x,y\nMM,0.5,1\nnorth,0.5,1\n")
    with pytest.raises(ip.InfoplanError, match=r"any of 'mM', 'mm'.*\n.*'north' is not one of"):
        opened().copy().tell(path)
