"""The order in which runs were carried out, and what follows from it: the state, and the time.

The history will not do for that. Results come back in any order, and a run that failed or was
retracted has still moved the machine. So a study with a `Carry` or `ordered` keeps its course.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_infoplan.core.runs import Columns, FailedRun, Run, Runs, action_at, as_column, key, stack
from pymc_infoplan.design.carry import Carries, finite_rows, following
from pymc_infoplan.design.ordering import Ordering
from pymc_infoplan.errors import ActionError, OptionError, listed, warn
from pymc_infoplan.study.state import State


def course_of(state: State, given: Runs = ()) -> list[Run]:
    """Return the runs in the order of carrying out. New ones come last, in the order `given`.

    A new run with the action of a retracted one is its correction, and takes its place.
    """
    paid = {run.run_id: run for run in state.paid}
    retracted = {x.run_id: x for x in state.withdrawn if x.outcome and x.run_id not in paid}
    runs = [run for name in state.course if (run := paid.pop(name, retracted.get(name)))]
    places = {key(run.action): place for place, run in reversed(list(enumerate(given)))}
    for run in sorted(paid.values(), key=lambda run: places.get(key(run.action), -1)):
        old = (x for x in runs if x.run_id in retracted and key(x.action) == key(run.action))
        if run.outcome and (corrected := next(old, None)):
            runs[runs.index(corrected)] = run
        else:
            runs.append(run)
    return runs


def after_run(carries: Carries, run: Run, names: Sequence[str]) -> Columns:
    """Return the carried values that follow a run, but none that needs an outcome it lacks."""
    outcomes = {name: np.asarray(value)[None] for name, value in run.outcome.items()}
    found = following(carries, stack([run.action]), outcomes, names)
    for name, values in found.items():
        if not finite_rows({name: values}).all():
            raise ActionError(
                f"The next value of {name!r} would be {values[0]}; expected finite numbers. Check "
                "the run, and the function that carries it."
            )
    return found


def carried_in(state: State, carries: Carries, given: Any = None) -> dict[str, Any]:
    """Return the present value of each carried input, or what the user has `given` for it."""
    own = _read_given(carries, given)
    rest = {name: source for name, source in carries.items() if name not in own}
    if not rest or not (course := course_of(state)):
        return action_at({name: x.start for name, x in rest.items()} | own, 0)
    last, names = course[-1], state.belief.problem.schema.outcome_names
    return _left_by(last, rest, names, last in state.pending) | action_at(own, 0)


def _left_by(run: Run, carries: Carries, names: Sequence[str], awaited: bool) -> dict[str, Any]:
    """Return the state after a run. What needs an outcome that will never come stays as it was."""
    found = after_run(carries, run, names)
    if (unknown := [name for name in carries if name not in found]) and awaited:
        raise OptionError(
            f"{listed(unknown)} comes from the outcome of the run before, which is not told yet. "
            "Tell that first, or give the state yourself: in the action, or as ask(carried={...})."
        )
    return {name: run.action[name] for name in unknown} | action_at(found, 0)


def _read_given(carries: Carries, given: Any) -> Columns:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not set(given) <= set(carries):
        have = f"The planner carries {listed(carries)}" if carries else "No input is an ip.Carry"
        raise OptionError(f"carried must map carried inputs to values; got {given!r}. {have}.")
    own = {name: as_column([value]) for name, value in given.items()}
    for name, values in own.items():
        if values.shape != carries[name].start.shape or not finite_rows({name: values}).all():
            raise ActionError(
                f"The carried {name!r} is {given[name]!r}; expected finite values of the shape "
                f"{carries[name].start.shape[1:]}."
            )
    return own


def rolled(state: State, carries: Carries, runs: Runs) -> list[Run]:
    """Return runs that came without these carried inputs, each with the values that it had."""
    schema, found, last = state.belief.problem.schema, list[Run](), None
    for run in runs:
        if (known := state.known.get(run.run_id)) is not None:
            values = {name: known.action[name] for name in carries}
        elif last is None:
            values = carried_in(state, carries)
        else:
            awaited = not (last.outcome or isinstance(last, FailedRun))
            values = _left_by(last, carries, schema.outcome_names, awaited)
        action = action_at(schema.check_actions(stack([{**run.action, **values}])), 0)
        found.append(replace(run, action=action))
        last = found[-1] if known is None else last
    return found


def ordering_in(state: State, name: str | None) -> Ordering | None:
    """Return what the next run must come after. The time of a failed run has passed too."""
    if name is None:
        return None
    ordering = Ordering(name, state.belief.problem.schema.labels_of(name))
    ordering = ordering.beyond([run.action for run in state.failed if run.retry], again=True)
    return ordering.beyond(
        [x.action for x in state.paid if not (isinstance(x, FailedRun) and x.retry)]
    )


def retraced(
    before: State, after: State, carries: Carries, ordered: str | None, given: Runs
) -> State:
    """Return the state after a change, with its course brought up to date; or refuse the change."""
    if not carries and ordered is None:
        return after
    old = course_of(before)
    course = course_of(replace(after, course=tuple(run.run_id for run in old)), given)
    changed = set(course) - set(old)
    if ordering := ordering_in(after, ordered):
        counted = {*after.belief.history, *after.pending}
        _check_rising(ordering, [run for run in course if run in counted], changed)
    for run in changed if carries else ():
        _read_given(carries, {name: run.action[name] for name in carries})
    if carries and course and course[-1] in changed:
        last, names = course[-1], after.belief.problem.schema.outcome_names
        stuck = carries.keys() - after_run(carries, last, names).keys()
        if stuck and last not in after.pending:
            warn(
                f"The last run gave no outcome to carry {listed(sorted(stuck))} from, so it stays "
                "as it was. If it has changed, give it as ask(carried={...})."
            )
    kept = {run.run_id for run in course}
    if (
        carries
        and len(course) < len(old)
        and course
        and any(x.run_id not in kept and y.run_id in kept for x, y in itertools.pairwise(old))
    ):
        warn(
            f"Later runs were recorded with the {listed(carries)} that would follow this one. If "
            "that no longer holds, cancel them too, or give the state as ask(carried={...})."
        )
    return replace(after, course=tuple(run.run_id for run in course))


def _check_rising(ordering: Ordering, runs: Runs, changed: set[Run]) -> None:
    for earlier, later in itertools.pairwise(runs):
        if changed & {earlier, later} and ordering.rank(later.action) <= ordering.rank(
            earlier.action
        ):
            name = ordering.name
            raise ActionError(
                f"{name!r} must rise from each run to the next, but {later.action[name]!r} follows "
                f"{earlier.action[name]!r}. Nothing was changed. Give runs in their order. If "
                "results come back out of order, commit() their plans first."
            )
