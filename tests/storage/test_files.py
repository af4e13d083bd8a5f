import errno
import io
import os
import shutil
import signal
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import conjugate, draws, fit, planner
from tests.study.problems import assert_same, fresh, latent_model, parts

FIXTURES = Path(__file__).parents[1] / "study" / "saved"


def model_with(sd=1.0, noise=1.0, seen=0.5, name="b"):
    with pm.Model() as model:
        x = pm.Data("x", [1.0])
        pm.Normal("y", pm.Normal(name, 0, sd) * x, noise, observed=[seen])
    return model


def exact_sampler(draws, chains, model, random_seed, progressbar):
    """The posterior of `model_with()`, before any run."""
    return fit(b=np.random.default_rng(random_seed).normal(0.25, 0.5**0.5, draws * chains))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "study.nc"
    study = planner(model_with(), {"x": [1.0, 2.0]}, sampler=exact_sampler, path=path)
    study.tell({"x": 2.0}, 1.5, run_id="first")
    return path


@pytest.fixture
def path(template, tmp_path):
    return Path(shutil.copy(template, tmp_path))


def load(path, model=None, **options):
    return ip.Planner.load(path, model or model_with(), **{"sampler": pytest.fail, **options})


def test_of_two_planners_the_stale_one_is_refused(path):
    one, other = load(path), load(path)
    one.tell({"x": 1.0}, 0.1)
    one.copy().tell({"x": 1.0}, 0.3)
    content = path.read_bytes()
    for change in (lambda: other.tell({"x": 1.0}, 0.2), other.undo, lambda: other.save(path)):
        with pytest.raises(ip.InfoplanError, match="stale"):
            change()
    assert other.history["y"].tolist() == [1.5]
    assert path.read_bytes() == content
    assert az.from_netcdf(path).observed_data["y_told"].values.tolist() == [1.5, 0.1]


def test_an_existing_study_is_never_overwritten(path):
    content = path.read_bytes()
    with pytest.raises(ip.InfoplanError, match=r"exists already.*Planner\.load"):
        planner(model_with(), {"x": [1.0]}, sampler=pytest.fail, path=path)
    with pytest.raises(ip.InfoplanError, match="exists already"):
        fresh("line").save(path)
    with pytest.raises(ip.InfoplanError, match="folder does not exist"):
        fresh("line").save(path.parent / "nowhere" / "study.nc")
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", [".", "/", "a\0b", "n" * 300, "study.nc/inner.nc", "loop"])
def test_a_path_that_cannot_be_a_file(path, name):
    (path.parent / "loop").symlink_to("loop")
    study, bad = fresh("line"), path.parent / name
    for use in (study.save, load, study.tell, study.ask().to_csv):
        with pytest.raises(ip.InfoplanError, match=r"Cannot|not a usable path"):
            use(bad)


def test_text_that_netcdf_cannot_hold_changes_nothing(path):
    study, content = load(path), path.read_bytes()
    with pytest.raises(ip.InfoplanError, match="NetCDF cannot hold"):
        study.tell({"x": 1.0}, 0.1, run_id="a\0b")
    assert len(study.history) == 1 and path.read_bytes() == content


class FillsUp(io.FileIO):
    def write(self, content):
        super().write(content[:1000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_changes_nothing(path, monkeypatch):
    study, content, real = load(path), path.read_bytes(), Path.open
    before = study.copy()
    with monkeypatch.context() as patch:
        patch.setattr(
            Path,
            "open",
            lambda x, mode, **k: FillsUp(x, "w") if "w" in mode else real(x, mode, **k),
        )
        with pytest.raises(OSError, match="No space left"):
            study.tell({"x": 1.0}, 0.1)
    assert_same(study, before)
    assert path.read_bytes() == content
    assert not list(path.parent.glob("*.tmp"))
    for each in (study, before):
        each.tell({"x": 1.0}, 0.1, run_id="again")
    assert_same(study, before)


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_drive_without_modes_takes_studies_and_sheets(path, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fchmod", refuse, raising=False)
    study, sheet = load(path), path.with_name("sheet.csv")
    for _ in range(2):
        study.ask().to_csv(sheet)
        study.tell({"x": 1.0}, 0.1)
    assert_same(load(path), study)
    assert not list(path.parent.glob("*.tmp"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("call", "count", "kept"), [("fsync", 1, 1), ("replace", 1, 1), ("fsync", 2, 2)]
)
def test_a_kill_in_the_middle_of_a_save_leaves_a_whole_study(path, call, count, kept):
    study, calls, real = load(path), [], getattr(os, call)

    def fatal(*arguments):
        calls.append(call)
        return real(*arguments) if len(calls) < count else os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            setattr(os, call, fatal)
            study.tell({"x": 1.0}, 0.1)
        finally:
            os._exit(1)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    resumed = load(path)
    resumed.tell({"x": 1.0}, 0.2)
    assert resumed.history["y"].tolist() == [*[1.5, 0.1][:kept], 0.2]
    assert not list(path.parent.glob("*.tmp"))


def test_a_refreshed_study_is_refreshed_again_after_a_replay(path):
    def sampler(draws, chains, model, **_):
        told.append(model.rvs_to_values[model["y_told"]].eval().tolist())
        return fit(b=np.random.default_rng(0).normal(0, 1, draws * chains))

    told = []
    study = load(path, sampler=sampler)
    study.tell({"x": 1.0}, 0.1)
    study.refresh()
    load(path, sampler=sampler).retract("first")
    assert told == [[1.5, 0.1], [0.1]]


def test_files_that_are_not_whole_studies(path, tmp_path):
    content, other = path.read_bytes(), tmp_path / "other.nc"
    heap = content.index(b"GCOL") + 16
    zeroed = content[:heap] + bytes(512) + content[heap + 512 :]
    for damaged in (b"", b"x,y\n1,2\n", content[:100], content[:-1], zeroed):
        other.write_bytes(damaged)
        with pytest.raises(ip.InfoplanError, match="not a saved study, or it is truncated"):
            load(other)
    fit(b=np.zeros(8)).to_netcdf(tmp_path / "fit.nc")
    with pytest.raises(ip.InfoplanError, match="not a study"):
        load(tmp_path / "fit.nc")
    with pytest.raises(ip.InfoplanError, match="Cannot read"):
        load(tmp_path / "none.nc")
    with h5py.File(path, "r+") as file:
        file["study/current_points"][0, 0, 0] += 1
    with pytest.raises(ip.InfoplanError, match="checksum"):
        load(path)
    with h5py.File(path, "r+") as file:
        file["study"].attrs["format_version"] += 1
    with pytest.raises(ip.InfoplanError, match=r"newer.*Upgrade"):
        load(path)


def test_options_of_load(path):
    with pytest.raises(ip.InfoplanError, match=r"sampler=\.\.\."):
        ip.Planner.load(path, model_with())
    with pytest.raises(ip.InfoplanError, match="got 'draws'"):
        load(path, draws=10)
    assert load(path, autosave=False).path is None


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sd": 1.001}, "priors"), ({"seen": 0.500001}, "data 'y'"), ({"name": "c"}, "latents")],
)
def test_another_model_is_noticed(path, change, message):
    with pytest.raises(ip.InfoplanError, match=f"differs.*{message}.*rebuild=True"):
        load(path, model_with(**change))


def test_another_likelihood_is_noticed_before_any_run(tmp_path):
    def saturating(model, time):
        return pm.Poisson.dist(model["rate"] * pm.math.minimum(time, 1.5))

    fresh("likelihood").save(tmp_path / "study.nc")
    with pytest.raises(ip.InfoplanError, match="likelihood of new runs"):
        ip.Planner.load(tmp_path / "study.nc", latent_model(), likelihood=saturating)


def test_rebuild_fits_the_saved_runs_to_the_new_model(path):
    own = np.random.default_rng(0).normal(0.1, 0.8**0.5, 4000)
    study = load(path, model_with(noise=2.0), rebuild=True, idata=fit(b=own))
    mean, variance = conjugate(np.eye(1), np.array([[1.0], [2.0]]), np.array([0.5, 1.5]), 2.0)
    assert draws(study, "b").mean() == pytest.approx(mean[0], abs=0.05)
    assert draws(study, "b").var() == pytest.approx(variance[0, 0], rel=0.1)
    assert study.history["run_id"].tolist() == ["first"]


def test_rebuild_refuses_a_model_that_holds_the_told_runs(path):
    def grown(y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("b") * pm.Data("x", [1.0, 2.0]), 1, observed=[0.5, y])
        return model

    with pytest.raises(ip.ModelError, match=r"data of 'y'.*count twice"):
        load(path, grown(1.5), rebuild=True)
    own = np.random.default_rng(0).normal(2.5 / 6, 6**-0.5, 4000)
    study = load(path, grown(1.0), rebuild=True, idata=fit(b=own))
    assert draws(study, "b").mean() == pytest.approx(5.5 / 10, abs=0.05)


@pytest.mark.parametrize("name", ["format1-pymc5.nc", "format1-pymc6.nc"])
def test_studies_from_earlier_releases_open(name, tmp_path):
    """These files must never be written again: users hold their like."""
    study = ip.Planner.load(shutil.copy(FIXTURES / name, tmp_path), parts("line")[0])
    assert study.history.to_numpy().tolist() == [["a", -1.0, -0.5], ["c", 1.0, 1.5]]
    assert len(study.pending) == 1
    mean, _ = conjugate(np.eye(2), np.array([[1, -1.0], [1, 1]]), np.array([-0.5, 1.5]))
    assert [draws(study, x).mean() for x in "ab"] == pytest.approx(mean, abs=0.15)
    assert study.undo()["run_id"].tolist() == ["c"]
    with pytest.raises(ip.InfoplanError, match="retracted already"):
        study.retract("b")
    assert az.from_netcdf(FIXTURES / name).observed_data["y_told"].size == 2
