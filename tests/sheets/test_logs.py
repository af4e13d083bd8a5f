"""Logs as instruments write them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import planner

LOG = "time,Dose,count,operator\n10:00,1,3,Al\n10:05,2,4,Bo\n"


@pytest.fixture(scope="module")
def start():
    with pm.Model() as model:
        rate = pm.LogNormal("rate") * pm.Data("dose", np.zeros(0))
        pm.Poisson("count", rate, observed=np.zeros(0))
    return planner(model, {"dose": [1, 2]}, draws=100)


def test_a_table_with_other_columns_is_taken_as_its_file_is(start, tmp_path):
    (path := tmp_path / "log.csv").write_text(LOG)
    from_file, from_table = start.copy(), start.copy()
    from_file.tell(path)
    from_table.tell(table := pd.read_csv(path))
    pd.testing.assert_frame_equal(
        *(x.history.drop(columns="run_id") for x in (from_table, from_file))
    )
    with pytest.raises(ip.ActionError, match="'run ids' but no 'run_id'"):
        from_table.tell(table.assign(**{"run ids": ["a", "b"]}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("2,4", "2,-4"), r"log\.csv, row 3: the outcome count=-4"),
        (LOG.replace("\n", "\n,mg,per ml,\n", 1), "row 2.*a row of units"),
        (LOG + "Exported by,Counter 3000,v1.2,\n", "row 4.*a footer"),
    ],
)
def test_a_bad_row_is_named_for_what_it_is(start, tmp_path, text, message):
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(ip.InfoplanError, match=message):
        start.tell(path)
