import io
from datetime import date
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pymc_infoplan as ip
from pymc_infoplan.space.tables import read_table
from pymc_infoplan.storage import netcdf, values
from tests.study.problems import KINDS, assert_same, fresh, parts, subjects_model


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_study_resumes_exactly(kind, tmp_path):
    path, uninterrupted = tmp_path / "study.nc", fresh(kind)
    model, functions, experiment = parts(kind)
    uninterrupted.run(experiment, 2)
    ordered = uninterrupted.ask()
    uninterrupted.commit(ordered)
    uninterrupted.save(path)
    resumed = ip.Planner.load(path, model, **functions)
    exported, opened = uninterrupted.to_arviz(), az.from_netcdf(path)
    for group in ("posterior", "observed_data", "constant_data", "steps"):
        for name, x in exported[group].data_vars.items():
            assert opened[group][name].dims == x.dims
            np.testing.assert_array_equal(opened[group][name], x)

    one, other = uninterrupted.ask(), resumed.ask()
    pd.testing.assert_frame_equal(one.scores, other.scores, check_exact=True)
    pd.testing.assert_frame_equal(one.actions, other.actions, check_exact=True)
    undone = [x.copy() for x in (uninterrupted, resumed)]
    for study in undone:
        study.undo()
    assert_same(*undone)

    for study in (uninterrupted, resumed):
        study.tell(ordered, experiment(**ordered.action))
        study.retract(study.history["run_id"][0])
    assert len(resumed.history) == 2
    assert_same(uninterrupted, resumed)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_study_from_an_earlier_release_goes_on(kind):
    """Each file has two told runs and a pending one. They must never be written again."""
    path = Path(__file__).parents[1] / "study" / "saved" / f"format1-{kind}.nc"
    model, functions, experiment = parts(kind)
    study = ip.Planner.load(path, model, autosave=False, **functions)
    assert (len(study.history), len(study.pending)) == (2, 1)
    posterior = study.to_arviz().posterior
    for name, x in az.from_netcdf(path).posterior.data_vars.items():
        np.testing.assert_allclose(posterior[name], x, atol=1e-9)
    study.run(experiment, 1)
    study.retract(study.history["run_id"][0])
    assert (len(study.history), len(study.pending)) == (2, 1)


def test_a_study_with_added_levels_from_an_earlier_release_goes_on():
    """Subjects 103 and 104 were added one by one. The file must never be written again."""
    path = Path(__file__).parents[1] / "study" / "saved" / "format2-levels.nc"
    assert xr.load_dataset(path, group="study").attrs["format_version"] == 2
    study = ip.Planner.load(path, subjects_model(), autosave=False)
    assert (study.history["who"].tolist(), study.pending["who"].tolist()) == ([101, 103], [104])
    exported = study.to_arviz()
    assert exported.constant_data["weight"].values.tolist() == [0.7, 0.8, 0.6, 0.9]
    for name, x in az.from_netcdf(path).posterior.data_vars.items():
        np.testing.assert_allclose(exported.posterior[name], x, atol=1e-9)
    study.retract(study.history["run_id"][0])
    assert set(study.ask().candidates["who"]) == {101, 102, 103, 104}


@pytest.mark.parametrize(
    ("estimator", "saved"),
    [
        (ip.PooledEstimator(64), {"kind": "pooled", "outer": 64}),
        (
            ip.NestedEstimator(False, "mad"),
            {"kind": "nested", "robust": False, "scale": "mad", "marginal": "mean"},
        ),
    ],
)
def test_the_record_has_the_keys_of_format_3(estimator, saved, tmp_path):
    def keys(text):
        return set(text.split())

    model, path = parts("line")[0], tmp_path / "study.nc"
    study = ip.Planner(model, {"x": [1.0]}, estimator=estimator, path=path, random_seed=0)
    study.tell(study.ask(), 0.5)
    assert xr.load_dataset(path, group="study").attrs["format_version"] == 3
    record, arrays = netcdf.unpacked(path.read_bytes(), path.name)
    assert set(record) == keys(
        "options functions candidates seed tuning was_refreshed current previous history orders "
        "withdrawn steps probes fingerprint identity upgraded_at random_seed"
    )
    assert set(record["options"]) == keys(
        "outcomes target cost allowed chains estimator resample_below temper repeat explore "
        "progressbar autosave"
    )
    assert record["options"]["estimator"] == saved
    assert set(record["current"]) == set(record["previous"]) == keys("updates log_evidence")
    assert set(record["history"][0]) == keys("run_id action outcome cost")
    assert set(record["candidates"]) == keys("kind columns index")
    assert set(record["fingerprint"]) == keys("names density probes history variables data")
    assert set(record["steps"][0]) == keys(
        "runs mi ess stages resampled acceptance log_predictive seconds"
    )
    assert set(arrays) == keys(
        "first_points probe_points current_points current_log_weights previous_points "
        "previous_log_weights"
    )
    pd.testing.assert_frame_equal(ip.Planner.load(path, model).diagnostics, study.diagnostics)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1, 3001, 2, name="well"),
        pd.date_range("2024-01-01", periods=3, tz="UTC"),
        pd.Index(["007", "a", "7"]),
        pd.Index([0.1, 2.0, 3.5]),
    ],
)
def test_candidates_keep_their_labels_and_types(index):
    count = np.arange(len(index))
    columns = {"n": count, "x": np.float32(count / 7), "on": count > 1, "arm": count.astype(str)}
    table, arrays = read_table(pd.DataFrame(columns, index)), {}
    content = netcdf.packed(values.encode_candidates(table, arrays), arrays, {})
    found = values.decode_candidates(*netcdf.unpacked(content, "study.nc"))
    pd.testing.assert_frame_equal(found.frame(), table.frame(), check_exact=True, check_freq=False)


def test_xarray_reads_booleans_objects_and_empty_arrays():
    data = {"on": ("day", [True, False]), "none": (("row", "day"), np.zeros((0, 2))), "k": 2}
    group = xr.Dataset(data, {"day": [date(2024, 1, 1), date(2024, 1, 2)]})
    content = io.BytesIO(netcdf.packed({}, {}, {"constant_data": group}))
    found = xr.load_dataset(content, group="constant_data", engine="h5netcdf")
    xr.testing.assert_identical(found, group.assign_coords(day=["2024-01-01", "2024-01-02"]))
    assert found["on"].dtype == bool
