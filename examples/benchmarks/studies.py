"""What a saved study costs, and whether it survives being killed.

python examples/benchmarks/studies.py [--kills 100] [--observations 1000] [--rows 10000]
"""

import argparse
import os
import signal
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_infoplan as ip

CHANGES = 6


def make_model():
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x, 1, observed=np.zeros(0))
    return model


def timed(function, *arguments):
    """Return the result, and the seconds on the clock and on the processor."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments)
    return result, time.perf_counter() - wall, time.process_time() - cpu


def cost(planner, path, observations, rng):
    for x in rng.uniform(-1, 1, observations):
        planner.tell({"x": x}, 0.5 + x + rng.normal())
    wall, cpu = np.median([timed(planner.save, path)[1:] for _ in range(11)], axis=0)
    print(f"{observations} observations: {path.stat().st_size / 1e6:.2f} MB")
    print(f"  save, median of 11: {wall:.3f} s on the clock, {cpu:.3f} s of processor")
    for name, *call in [
        ("load", ip.Planner.load, path, make_model()),
        ("undo", planner.undo),
        ("retract the first run", planner.retract, planner.history["run_id"][0]),
    ]:
        print("  {}: {:.3f} s on the clock, {:.3f} s of processor".format(name, *timed(*call)[1:]))


def wide(path, rows, rng, options):
    """Autosave a model that records the mean of each of its own rows."""
    x = rng.uniform(-1, 1, rows)
    y = 0.5 + x + rng.normal(size=rows)
    with pm.Model() as model:
        mean = pm.Deterministic("mean", pm.Normal("a") + pm.Normal("b") * pm.Data("x", x))
        pm.Normal("y", mean, 1, observed=y)
    planner = ip.Planner(model, {"x": np.linspace(-1, 1, 41)}, path=path, **options)
    for _ in range(2):
        planner.tell({"x": 1.0}, 1.5)
    print(f"A Deterministic over {rows} own rows")
    for name, *call in [("tell", planner.tell, {"x": -1.0}, -0.5), ("save", planner.save, path)]:
        _, wall, cpu = timed(*call)
        size = path.stat().st_size / 1e6
        print(f"  {name}: {size:.2f} MB, {wall:.2f} s on the clock, {cpu:.2f} s of processor")


def rig_model():
    with pm.Model(coords={"plates": ["P1"]}) as model:
        plate, last = pm.Data("plate", np.zeros(0, int)), pm.Data("last", np.zeros(0))
        effect = pm.Normal("effect", pm.Normal("typical"), 0.5, dims="plates")
        pm.Normal("y", effect[plate] + pm.Normal("memory") * last, 1, observed=np.zeros(0))
    return model


def kills(path, count, rng, options):
    """Fork a process that changes a study, kill it in a save, and look at what it left."""

    def change(planner, i):
        if i % 3 == 0:
            planner.tell({"plate": "P1"}, (i + 1) / 100, run_id=f"r{i}")
        elif i % 3 == 1:
            planner.fail({"plate": "P1", "run_id": f"r{i}"}, retry=True)
        else:
            planner.add_levels(plate=[f"P{i}"])

    def summary(planner):
        ids = [table["run_id"].tolist() for table in (planner.history, planner.failed)]
        return ids, planner.posterior("effect").shape, planner.carried

    actions = {"plate": ["P1"], "last": ip.Carry(0.0, "y")}
    planner = ip.Planner(rig_model(), actions, path=path, **options)
    planner.ask()  # so that no child has to compile
    other, expected, started = planner.copy(), [summary(planner)], time.perf_counter()
    warnings.simplefilter("ignore", ip.InfoplanWarning)  # a failed run leaves no state to carry
    for i in range(CHANGES):
        change(other, i)
        expected.append(summary(other))
    seconds = time.perf_counter() - started + CHANGES * timed(planner.save, path)[1]
    draft = path.with_name(f".{path.name}.tmp")
    lost = returned = drafts = 0
    for _ in range(count):
        start, (reader, writer) = path.read_bytes(), os.pipe()
        if not (child := os.fork()):
            try:
                for i in range(CHANGES):
                    change(planner, i)
                    os.write(writer, b".")
                time.sleep(60)
            finally:
                os._exit(1)
        os.close(writer)
        time.sleep(rng.uniform(0, seconds / 2))
        deadline = time.perf_counter() + seconds
        while not draft.exists() and time.perf_counter() < deadline:
            time.sleep(1e-4)
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1]), "The child failed on its own."
        with os.fdopen(reader, "rb") as pipe:
            told = len(pipe.read())
        drafts += draft.exists()
        found = summary(ip.Planner.load(path, rig_model()))
        lost, returned = lost + (found not in expected[told : told + 2]), returned + told
        path.write_bytes(start)
        draft.unlink(missing_ok=True)
    print(f"{count} kills: all opened; {lost} lost a change; {returned} changes had returned")
    print(f"  {drafts} were killed with the temporary file half written or not yet renamed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--observations", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=10_000)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    options = {"random_seed": 1, "progressbar": False, "cores": 1}
    planner = ip.Planner(make_model(), {"x": np.linspace(-1, 1, 41)}, **options)
    print(f"PyMC {pm.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.observations:
            cost(planner.copy(), Path(folder, "long.nc"), arguments.observations, rng)
        if arguments.kills:
            kills(Path(folder, "killed.nc"), arguments.kills, rng, options)
        if arguments.rows:
            wide(Path(folder, "wide.nc"), arguments.rows, rng, options)
