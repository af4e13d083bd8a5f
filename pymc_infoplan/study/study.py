"""All that a planner is made of, as one immutable value.

`Planner` adds only a lock, a file and the swap from one `Study` to the next. Code that needs more
than the planner's public members, such as a rehearsal, gets this value from `planner.study_of`.

The user's functions for actions, costs and permissions expect a planner, so the methods that may
call them take one, and only pass it on.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.core.rows import Rows, check_single_use
from pymc_infoplan.core.runs import Columns, Run, Runs, action_at, history_table, stack, take
from pymc_infoplan.design.ahead import planning
from pymc_infoplan.design.ahead.branches import Outline
from pymc_infoplan.design.batches import choose, read_method
from pymc_infoplan.design.box import Box, Ranges
from pymc_infoplan.design.constraints import Constraints
from pymc_infoplan.design.defined import Defined, where_defined
from pymc_infoplan.design.design import Design, Request
from pymc_infoplan.design.failures import Failures
from pymc_infoplan.design.forecast import Forecast
from pymc_infoplan.design.rules import Picks, Rules
from pymc_infoplan.design.tables import Table
from pymc_infoplan.errors import ActionError, OptionError, listed, warn
from pymc_infoplan.goals.aim import Aim, Names, default_cost, goal_for, shown_by
from pymc_infoplan.goals.goal import Goal
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.problem import Problem
from pymc_infoplan.study import course, options, retracing
from pymc_infoplan.study.offer import Offer, carries_of, holding, in_state, with_carries
from pymc_infoplan.study.options import Specification
from pymc_infoplan.study.state import Purpose, State

View = Callable[["Study"], object]
"""Gives the planner that the user's functions get for a study."""


@dataclass(frozen=True, eq=False)
class Order:
    """The arguments of `Planner.ask`."""

    actions: Any
    batch: int
    cost: Any
    allowed: Any
    per: Any
    shared: Any
    method: Any
    horizon: Any
    carried: Any


@dataclass(frozen=True, eq=False)
class Study:
    """What was specified, what that means for the model, and how far the study has come."""

    spec: Specification
    goal: Goal
    own_candidates: Table | Box
    """Those of `spec`, checked. To choose among candidates, call `candidates`."""
    state: State
    probes: tuple[Run, ...] | None = None
    """Made-up runs for the fingerprint of a saved study, once they are drawn."""
    left: int | None = None
    """How many runs are still to come, while a rehearsal chooses one."""

    @classmethod
    def preview(cls, spec: Specification, state: State) -> "Study":
        """Return a study without candidates, for the first call of an `actions` function."""
        nothing = options.NO_CANDIDATES
        return cls(spec, goal_for(state.belief.problem, None, nothing), nothing, state)

    @property
    def is_preview(self) -> bool:
        return self.own_candidates is options.NO_CANDIDATES

    @property
    def belief(self) -> Belief:
        return self.state.belief

    @property
    def problem(self) -> Problem:
        return self.state.belief.problem

    @property
    def example(self) -> Columns:
        """Checked actions: all of a table's, or a few of a Box."""
        own = self.own_candidates
        if isinstance(own, Table):
            return own.columns
        return self.problem.schema.check_actions(options.example_of(own))

    def with_state(self, **changes: Any) -> "Study":
        """Return the study with these fields of its state replaced."""
        return replace(self, state=replace(self.state, **changes))

    def with_target(self, target: Aim | Names) -> "Study":
        """Return the study with another target, for one call; as it is for None."""
        if target is None or self.is_preview:
            return self
        study, problem = self, self.problem.for_target()
        if problem is not self.problem:
            study = self.with_state(belief=replace(self.belief, problem=problem))
        goal = goal_for(problem, target, self.own_candidates)
        self.belief.settings.estimator.check(self.state.origin.chains, not goal.all_latents)
        spec = replace(self.spec, target=target)
        spec.check_target()
        return replace(study, spec=spec, goal=goal)

    def candidates(self, planner: object, actions: Any = None) -> Table | Box:
        """Return the checked candidates for the next choice: `actions`, or else the study's own."""
        if self.is_preview:
            raise OptionError("An actions function cannot plan with the planner that it is given.")
        if (given := self.spec.function if actions is None else actions) is None:
            return self.own_candidates
        rows = self.spec.rows
        found = options.read_candidates(given(planner) if callable(given) else given, bool(rows))
        if not isinstance(found, Rows):
            found = with_carries(found, self.spec.carries)
        return options.checked(self.problem, found, rows)

    def constraints(
        self,
        planner: object,
        cost: Any = None,
        allowed: Any = None,
        failures: Failures | None = None,
    ) -> Constraints:
        """Return the constraints on the next choice, with functions of the candidates alone."""

        def bound(given: Any, own: Any) -> Any:
            rule = own if given is None else given
            return (lambda candidates: rule(candidates, planner)) if callable(rule) else rule

        own = self.spec.constraints
        repeat = own.repeat and not self.spec.single_use
        cost, allowed = bound(cost, own.cost), bound(allowed, own.allowed)
        usual = default_cost(self.spec.target)
        ordering = course.ordering_in(self.state, self.spec.ordered)
        failures = failures or Failures()
        return Constraints(cost, allowed, repeat, own.explore, usual, failures, ordering)

    def offer(self, planner: object, actions: Any = None, carried: Any = None) -> Offer:
        """Return what the next run may be, in the present state or in the one that is given."""
        state, candidates = self.state, self.candidates(planner, actions)
        now = course.carried_in(state, carries := carries_of(candidates), carried)
        candidates = holding(candidates, now, self.problem.schema)
        if now and isinstance(candidates, Table):
            now = action_at({name: candidates.columns[name] for name in now}, 0)
        failures = Failures()
        if barred := in_state([run for run in state.failed if not run.retry], now):
            box = Ranges.of(candidates) if isinstance(candidates, Box) else None
            worked = [run.action for run in in_state(self.belief.history, now)]
            failures = Failures([run.action for run in barred], worked, box)
        if isinstance(candidates, Box) and (
            ordering := course.ordering_in(state, self.spec.ordered)
        ):
            candidates = ordering.narrowed(candidates)
        used = in_state((*self.belief.history, *state.pending), now)
        return Offer(candidates, carries, now, used, failures)

    def carried(self) -> dict[str, Any]:
        """Return the present values of the carried inputs, as an action shows them."""
        now = course.carried_in(self.state, self.spec.carries)
        if not now or all(np.asarray(value).dtype.kind == "f" for value in now.values()):
            return now
        with suppress(ActionError):  # a state from which nothing can follow is still shown
            action = take(self.example, slice(1)) | stack([now])
            action = self.problem.schema.check_actions(action)
            now = action_at({name: action[name] for name in now}, 0)
        return now

    def retraced(self, before: State, given: Runs) -> "Study":
        """Return the study with its course brought up to date after a change, or refuse that."""
        spec = self.spec
        state = retracing.retraced(before, self.state, spec.carries, spec.ordered, given)
        return self if state is self.state else replace(self, state=state)

    def ahead(self, picks: Picks) -> "Study":
        """Return the study with the earlier picks of a batch among its pending runs."""
        runs = (Run(f"pick-{i}", pick.action, {}, pick.cost) for i, pick in enumerate(picks, 1))
        return self.with_state(pending=(*self.state.pending, *runs))

    def request(
        self, size: int, constraints: Callable[[Picks], Constraints], used: Runs
    ) -> Request:
        """Return the request for a batch under these constraints."""
        rules = Rules(size, constraints, used, self.problem.schema.check_actions)
        pending = [run.action for run in self.state.pending]
        return Request(self.belief, self.goal, pending, rules, self.state.design_seed)

    def choose(self, view: View, order: Order) -> Design:
        """Return the design for a call of `Planner.ask`."""
        offer = self.offer(view(self), order.actions, order.carried)
        search = partial(self._choose, view, order, offer)
        return where_defined(search, self.belief, offer.candidates)

    def _choose(self, view: View, order: Order, offer: Offer, defined: Defined | None) -> Design:
        method, planner = read_method(order.method), view(self)
        candidates, rng = offer.candidates, self.state.rng(Purpose.ASK)

        def constraints(picks: Picks) -> Constraints:
            seen = view(self.ahead(picks)) if picks else planner
            found = self.constraints(seen, order.cost, order.allowed, offer.failures)
            return replace(found, defined=defined)

        request = self.request(order.batch, constraints, offer.used)
        if order.actions is not None:
            given = {"cost": order.cost, "allowed": order.allowed}
            request.rules.first.refuse_arrays([name for name in given if given[name] is None])
        request = replace(request, rules=request.rules.within(candidates, order.per, order.shared))
        if (horizon := self._horizon(order, offer)) == 1:
            return choose(request, candidates, method, rng)

        def candidates_after(picks: Picks) -> Table | Box:
            found = self.candidates(view(self.ahead(picks)), order.actions)
            return holding(found, offer.carried, self.problem.schema)

        varies = callable(self.spec.function if order.actions is None else order.actions)
        outline = Outline(horizon, offer.carries, candidates_after if varies else None)
        return planning.choose(request, candidates, outline, method, rng)

    def _horizon(self, order: Order, offer: Offer) -> int:
        """Return the length of the sequence to plan; 1 for a single action or a plain batch."""
        spec, horizon = self.spec, order.horizon
        if horizon is None:
            horizon = min(spec.horizon, self.left or spec.horizon)
            if spec.ordered is not None and spec.horizon == order.batch == 1 != self.left:
                warn(
                    f"With a horizon of 1, the best {spec.ordered!r} for this run may use up the "
                    "range for later ones. Set horizon= to the number of runs that are to come."
                )
        horizon = options.read_horizon(horizon)
        if horizon <= order.batch and not (spec.carries or spec.ordered):
            return 1
        if order.batch > planning.MAX_HORIZON:
            raise OptionError(
                f"A batch of {order.batch} is a sequence, as an input is ordered or carried, and "
                f"the limit for those is {planning.MAX_HORIZON}."
            )
        horizon = max(horizon, order.batch)
        if horizon > order.batch and (order.per or order.shared):
            raise OptionError(
                "per and shared bind a batch, and cannot be used with a horizon beyond it. Pass "
                "horizon=1, or write the rule as allowed=."
            )
        if horizon > 1 and (plain := spec.carries.keys() - offer.carries.keys()):
            raise OptionError(
                f"The actions give values for {listed(sorted(plain))}, which is carried along a "
                "sequence. Leave it out of them, and give its present value as carried={...}."
            )
        return horizon

    def forecast(self, design: Design) -> Forecast:
        """Return what can say how wide the posterior would be after a design."""
        actions = [*(x.action for x in self.state.pending), *(x.action for x in design.picks)]
        options = self.state.design_seed, design.method, design.nearly_normal
        return Forecast(replace(self.belief), shown_by(self.spec.target), actions, *options)

    def check_rows_unused(self, runs: Runs, taken: Runs) -> None:
        """Under `ip.Rows`, raise if one of the runs would measure a row again."""
        if self.spec.single_use:
            check_single_use(runs, taken, self.problem.schema.rows())

    def table(self, runs: Runs, with_outcomes: bool = True) -> pd.DataFrame:
        """Return runs as `Planner.history` shows them."""
        if self.is_preview:
            return _BeforeAnyAction(columns=["run_id"])
        outcomes = self.problem.schema.outcome_names if with_outcomes else ()
        return history_table(runs, list(self.example), outcomes)


class _BeforeAnyAction(pd.DataFrame):
    """An empty history, for an `actions` function that has yet to say what its columns are."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return pd.Series(name=key, dtype=float)
        return pd.DataFrame(columns=key if isinstance(key, list) else self.columns)

    def __getattr__(self, name: str) -> Any:  # type: ignore[misc]
        return super().__getattr__(name) if name.startswith("_") else self[name]
