"""Share the repeats of a rehearsal among an executor's workers."""

import math
import pickle
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, as_completed

import cloudpickle

from pymc_infoplan.errors import OptionError
from pymc_infoplan.rehearsal.replicate import Replicate, Simulation
from pymc_infoplan.rehearsal.truths import Truth

MAX_TASKS = 1024
"""Each task carries the planner, so beyond this many repeats a task holds several."""

_loaded: dict[bytes, Simulation] = {}
_LOADING = threading.Lock()


def run_replicates(
    simulation: Simulation, numbered: Sequence[tuple[int, Truth]], executor: Executor | None
) -> Iterator[list[Replicate]]:
    """Yield the studies of each task as it ends. Each truth comes with the number of its repeat."""
    if executor is None:
        yield from (simulation.run_replicate(*pair) for pair in numbered)
        return
    size = math.ceil(len(numbered) / MAX_TASKS)
    shares = [numbered[start : start + size] for start in range(0, len(numbered), size)]
    try:
        pickled, tasks = cloudpickle.dumps(simulation), [cloudpickle.dumps(x) for x in shares]
    except Exception as error:
        raise OptionError(
            f"An executor needs the planner, the policies and the truths to be pickled, which "
            f"failed: {error!r}. Keep open files, locks and connections out of your functions."
        ) from error

    futures = {}
    try:
        for share, task in zip(shares, tasks, strict=True):
            try:
                futures[executor.submit(_work, pickled, task)] = share
            except RuntimeError as error:  # the pool broke while it was being filled
                yield _failed(simulation, share, error)
        for future in as_completed(futures):
            try:
                studies = future.result()
            except Exception as error:
                studies = _failed(simulation, futures[future], error)
            yield studies
    finally:
        for future in futures:
            future.cancel()


def _failed(
    simulation: Simulation, share: Sequence[tuple[int, Truth]], error: Exception
) -> list[Replicate]:
    text, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
    return [
        Replicate(truth.scenario, repeat, name, error=text, traceback=trace)
        for repeat, truth in share
        for name in simulation.policies
    ]


def _work(pickled: bytes, task: bytes) -> list[Replicate]:
    """Run some repeats. Unpickling wraps the model, so a process keeps its latest simulation."""
    with _LOADING:
        if pickled not in _loaded:
            _loaded.clear()
            _loaded[pickled] = pickle.loads(pickled)
        simulation = _loaded[pickled]
    return [study for pair in pickle.loads(task) for study in simulation.run_replicate(*pair)]
