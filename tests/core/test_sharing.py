"""One study among threads, copies, readers and users, and through interrupts."""

import copy
import errno
import os
import pickle
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import cloudpickle
import numpy as np
import pytest

import pymc_infoplan as ip
from tests.helpers import conjugate, draws, line_model, planner
from tests.study.problems import assert_same, fresh, parts

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def load(path, **options):
    return ip.Planner.load(path, parts("line")[0], **options)


@pytest.fixture
def saved(tmp_path):
    study = fresh("line")
    study.tell({"x": 1.0}, 0.5, run_id="first")
    study.save(tmp_path / "study.nc")
    return load(tmp_path / "study.nc", autosave=True)


def at_once(calls):
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def test_changes_from_threads_all_count(saved):
    plans = [saved.ask({"x": [x]}) for x in (0.1, 0.2, 0.3, 0.4)]
    ids = [plan.actions["run_id"].item() for plan in plans]
    at_once([lambda plan=plan: saved.commit(plan) for plan in plans])
    backup = saved.path.with_name("backup.nc")
    at_once(
        [
            lambda: saved.tell(plans[0], 0.2),
            lambda: saved.cancel(ids[1]),
            lambda: saved.retract("first"),
            lambda: saved.save(backup),
            lambda: saved.save(backup),
            saved.ask,
            *[lambda y=y: saved.tell({"x": -1.0}, y) for y in (0.3, 0.4, 0.5, 0.6)],
        ]
    )
    x, y = (saved.history[name].to_numpy() for name in "xy")
    assert sorted(y) == [0.2, 0.3, 0.4, 0.5, 0.6]
    assert set(saved.pending["run_id"]) == set(ids[2:])
    mean, _ = conjugate(np.eye(2), np.vander(x, 2, True), y)
    assert [draws(saved, name).mean() for name in "ab"] == pytest.approx(mean, abs=0.08)
    assert_same(load(saved.path), saved)
    at_once([saved.undo] * 4)
    assert saved.history["y"].tolist() == [y[0]]


def test_threads_that_run_the_same_plan_make_replicates():
    study, together = fresh("line"), threading.Barrier(3, timeout=60)

    def experiment(x):
        together.wait()
        return 0.5

    at_once([lambda: study.run(experiment, 2)] * 3)
    assert study.history["run_id"].nunique() == 6


def test_a_cost_function_may_use_and_change_the_planner(tmp_path):
    def cost(candidates, study):
        if candidates["x"].tolist() == [5.0]:
            study.commit(study.ask())
            study.save(tmp_path / "study.nc")
        return np.full(len(candidates), 1.0 + len(study.history))

    study = planner(line_model(), {"x": [1.0, 2.0]}, cost=cost, draws=100)
    study.tell({"x": 5.0}, 0.1)
    assert (len(study.history), len(study.pending), study.spent) == (1, 1, 2)


def test_a_change_from_inside_a_move_is_not_overwritten():
    def move(points, **_):
        if study.pending.empty:
            study.commit(study.ask())
        return points

    study = planner(line_model(), {"x": [1.0]}, move=move, resample_below=1.0, draws=100)
    with pytest.raises(ip.InfoplanError, match="middle of another change"):
        study.tell({"x": 1.0}, 0.1)
    assert (len(study.history), len(study.pending)) == (0, 1)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda study: pickle.loads(pickle.dumps(study)),
        lambda study: pickle.loads(cloudpickle.dumps(study)),
    ],
)
def test_a_copy_works_and_has_no_file(saved, duplicate):
    content, plan = saved.path.read_bytes(), saved.ask()
    other = duplicate(saved)
    other.tell(duplicate(plan), 0.25)
    with pytest.raises(ip.InfoplanError, match="exists already"):
        other.save(saved.path)
    assert other.path is None and saved.path.read_bytes() == content
    saved.tell(plan, 0.25)
    assert_same(other, saved)


def interrupted(call, count):
    """Interrupt a call at that line of the planner's and the files' code. Return if it was."""
    lines = iter(range(count, -(10**6), -1))

    def trace(frame, event, _):
        if frame.f_code.co_name not in ("_advance", "write", "replace_bytes"):
            return None
        if event == "line" and "pymc_infoplan" in frame.f_code.co_filename and not next(lines):
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_interrupt_at_any_line_of_a_save_changes_both_or_neither(saved):
    content, count = saved.path.read_bytes(), 0
    while interrupted(lambda: saved.tell({"x": 0.0}, 0.1), count) and len(saved.history) == 1:
        assert saved.path.read_bytes() == content
        count += 1
    assert count > 25
    saved.tell({"x": 0.0}, 0.2)
    assert load(saved.path).history["y"].tolist() == [0.5, 0.1, 0.2]


def test_work_goes_on_when_the_old_file_cannot_be_put_back(saved, monkeypatch):
    real, calls = os.replace, []

    def replace(*paths):
        if not calls:
            real(*paths)
        calls.append(paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace)
        saved.tell({"x": 0.0}, 0.1)
    assert len(calls) == 2
    saved.tell({"x": 0.0}, 0.1)
    assert load(saved.path).history["y"].tolist() == [0.5, 0.1]


@posix
def test_arviz_opens_the_new_study_and_keeps_the_old_one(saved):
    opened, expected = [], []
    for y in (0.7, 0.9, 1.1):
        opened += [az.from_netcdf(saved.path), az.from_netcdf(str(saved.path))]
        expected += [saved.to_arviz()] * 2
        saved.tell({"x": 1.0}, y)
    for result, then in zip(opened, expected, strict=True):
        np.testing.assert_array_equal(result.observed_data["y_told"], then.observed_data["y_told"])
        np.testing.assert_array_equal(result.posterior["a"], then.posterior["a"])


@posix
def test_what_another_user_left_does_not_stop_a_save(saved, monkeypatch):
    lock, draft = (saved.path.with_name(f".study.nc.{x}") for x in ("lock", "tmp"))
    assert stat.S_IMODE(lock.stat().st_mode) == 0o666
    draft.touch(0o444)
    lock.chmod(0o444)
    # Root may write anything, so it is given an ordinary user's answer.
    monkeypatch.setattr(os, "access", lambda name, _: bool(os.stat(name).st_mode & stat.S_IWUSR))
    saved.tell({"x": 1.0}, 0.7)
    assert stat.S_IMODE(lock.stat().st_mode) == 0o666
    assert len(load(saved.path).history) == 2


@posix
def test_a_full_sync_is_asked_for_where_there_is_one(saved, monkeypatch):
    import fcntl

    answers = [errno.ENOTSUP, errno.ENOTSUP, errno.EIO]

    def control(descriptor, command):
        assert command == 51
        raise OSError(code := answers.pop(0), os.strerror(code))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    saved.tell({"x": 1.0}, 0.7)
    with pytest.raises(ip.InfoplanError, match=os.strerror(errno.EIO)):
        saved.tell({"x": 1.0}, 0.9)
    assert saved.history["y"].tolist() == [0.5, 0.7]
