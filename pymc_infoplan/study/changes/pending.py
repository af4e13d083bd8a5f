"""Pending runs, which are committed and have no outcome yet: ordering and cancelling them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pymc_infoplan.core.runs import Run, Runs, action_at, stack
from pymc_infoplan.errors import OptionError, listed, warn
from pymc_infoplan.study.changes.edits import PlannedRuns
from pymc_infoplan.study.state import State


def uncommitted(state: State, plan: PlannedRuns) -> list[Run]:
    """Return the runs of a plan that are neither pending nor told, and warn of the others."""
    plan.check(state.belief.history)
    taken = {run.run_id for run in state.paid}
    if repeated := [run.run_id for run in plan.runs if run.run_id in taken]:
        warn(
            f"Run {listed(repeated)} was committed or tried already, and counts once. For a "
            "replicate, ask again."
        )
    actions = state.belief.problem.schema.check_actions(stack([run.action for run in plan.runs]))
    runs = [replace(run, action=action_at(actions, i)) for i, run in enumerate(plan.runs)]
    return [run for run in runs if run.run_id not in taken]


def with_orders(state: State, orders: Runs) -> State:
    """Return the state with these orders in all. Those that are not told are pending."""
    told = {run.run_id for run in state.belief.history}
    pending = tuple(run for run in orders if run.run_id not in told)
    return replace(state, orders=tuple(orders), pending=pending)


def cancelled(state: State, run_id: Any) -> State:
    """Return the state without one pending or failed run."""
    run = find(state, run_id, (*state.pending, *state.failed), "cancel")
    return withdrawn(replace(state, pending=_without(state.pending, run)), run)


def withdrawn(state: State, run: Run) -> State:
    """Forget that a run was ordered or failed, and note that it was withdrawn."""
    state = replace(state, failures=tuple(x for x in state.failures if x.run_id != run.run_id))
    return replace(state, orders=_without(state.orders, run), withdrawn=(*state.withdrawn, run))


def find(state: State, run_id: Any, among: Runs, verb: str) -> Run:
    """Return the run with this id, or say what became of it."""
    if not isinstance(run_id, str | int):
        raise OptionError(f"{verb} takes one run id, as text; got a {type(run_id).__name__}.")
    run = state.known.get(str(run_id))
    if run is None:
        latest = listed([run.run_id for run in reversed(among)], 5)
        raise OptionError(f"There is no run {run_id!r} to {verb}; the latest are {latest}.")
    if run in among:
        return run
    if run in state.pending:
        fate = "it is pending and has no outcome. To give it up, cancel() it"
    elif run in state.failed:
        fate = "it failed and has no outcome. To strike it from the record, cancel() it"
    elif run in state.belief.history:
        fate = "its outcome was told. To remove that, retract() it"
    else:
        fate = f"it was {'retracted' if run.outcome else 'cancelled'} already"
    raise OptionError(f"Cannot {verb} run {run_id!r}: {fate}.")


def _without(runs: Iterable[Run], gone: Run) -> tuple[Run, ...]:
    return tuple(run for run in runs if run.run_id != gone.run_id)
