"""What a saved study costs, and whether it survives being killed.

python examples/benchmarks/studies.py [--kills 100] [--observations 1000] [--rows 10000]
"""

import argparse
import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_infoplan as ip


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


def kills(planner, path, count, rng):
    """Fork a process that tells in a loop, kill it, and look at what it left."""
    planner.save(path)
    planner = ip.Planner.load(path, make_model(), autosave=True)
    planner.copy().tell({"x": 30.0}, 30.0)  # so that no child has to compile the moves
    lost = returned = drafts = 0
    for _ in range(count):
        _, seconds, _ = timed(planner.save, path)
        start, (reader, writer) = path.read_bytes(), os.pipe()
        if not (child := os.fork()):
            try:
                for i in range(1000):
                    planner.tell({"x": 1.0}, 0.5, run_id=f"r{i}")
                    os.write(writer, b".")
            finally:
                os._exit(1)
        os.close(writer)
        time.sleep(rng.uniform(0, 8 * seconds))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1]), "The child failed on its own."
        with os.fdopen(reader, "rb") as pipe:
            told = len(pipe.read())
        drafts += bool(list(path.parent.glob("*.tmp")))
        found = ip.Planner.load(path, make_model()).history["run_id"].tolist()
        lost, returned = lost + (found[:told] != [f"r{i}" for i in range(told)]), returned + told
        path.write_bytes(start)
    print(f"{count} kills: all opened; {lost} lost a run; {returned} tells had returned")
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
            kills(planner.copy(), Path(folder, "killed.nc"), arguments.kills, rng)
        if arguments.rows:
            wide(Path(folder, "wide.nc"), arguments.rows, rng, options)
