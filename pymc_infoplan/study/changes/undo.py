"""Take told runs back.

Dividing the weights by a run's likelihood cannot bring back the particles that it ruled out. So
the other runs are told again from the first particles, step by step and with the same random
streams, which gives the very study in which that run was never told.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import Runs
from pymc_infoplan.errors import OptionError, OutcomeError, listed, warn
from pymc_infoplan.inference import checks
from pymc_infoplan.smc.particles import Particles
from pymc_infoplan.study.changes import pending
from pymc_infoplan.study.state import State, Step


class Batch(NamedTuple):
    """What one call of `tell` brought in, and the information that its plan expected."""

    runs: Runs
    mi: float


def batches(history: Runs, steps: Sequence[Step]) -> list[Batch]:
    """Return the history, step by step."""
    runs = iter(history)
    return [Batch(tuple(islice(runs, step.runs)), step.mi) for step in steps]


def replayed(state: State, told: Sequence[Batch], check: bool = False) -> State:
    """Return the state after these steps."""
    with progress("Telling again", len(told), state.belief.settings.progressbar) as advance:
        for runs, mi in told:
            state = state.observe(runs, mi, check)
            advance(1)
    return state


def undone(state: State) -> tuple[State, Runs]:
    """Return the state before the last step, and that step's runs."""
    if not state.steps:
        raise OptionError("There is nothing to undo: no run is told.")
    *kept, last = batches(state.belief.history, state.steps)
    if later := [x.run_id for x in state.failed if x.after == len(state.belief.history)]:
        warn(
            f"Run {listed(later)} failed after the last outcome was told. undo() takes back that "
            "outcome, and returns its row, which tell() puts back. cancel() strikes a failure."
        )
    return pending.with_orders(_revised(state, kept, len(kept)), state.orders), last.runs


def retracted(state: State, run_id: Any) -> tuple[State, Runs]:
    """Return the state without one told run, and that run."""
    gone = pending.find(state, run_id, state.belief.history, "retract")
    told = batches(state.belief.history, state.steps)
    place = next(i for i, batch in enumerate(told) if gone in batch.runs)
    told[place] = Batch([run for run in told[place].runs if run is not gone], float("nan"))
    remaining = [batch for batch in told if batch.runs]
    return pending.withdrawn(_revised(state, remaining, place), gone), [gone]


def _revised(state: State, told: Sequence[Batch], unchanged: int) -> State:
    """Return the state with other steps, of which so many at the start are as they were."""
    if state.previous is not None and unchanged == len(state.steps) - 1:
        start = rewound(state, *state.previous, unchanged)
    else:
        start = rewound(state, state.origin, 0, 0)
    rest = told[len(start.steps) :]
    try:
        revised = replayed(start, rest)
    except OutcomeError as error:
        raise OutcomeError(
            f"The other runs could not be told again, so nothing was taken back. {error}"
        ) from None
    if rest and state.was_refreshed and not start.steps:
        return revised.refreshed()  # the user found the updates alone not good enough
    if rest:
        checks.check_chains(revised.belief)
    return revised


def rewound(state: State, particles: Particles, updates: int, steps: int) -> State:
    """Return the state after so many steps, given the particles that it had then."""
    kept = state.steps[:steps]
    history = state.belief.history[: sum(step.runs for step in kept)]
    belief = replace(state.belief.with_particles(particles), history=history)
    return replace(state, belief=belief, updates=updates, steps=kept, previous=None)
