"""All that a planner is made of, as one immutable value.

`Planner` adds only a lock, a file and the swap from one `Study` to the next. Code that needs more
than the planner's public members, such as a rehearsal, gets this value from `planner.study_of`.

The user's functions for actions, costs and permissions expect a planner, so the methods that may
call them take one, and only pass it on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from pymc_infoplan.core.rows import check_single_use
from pymc_infoplan.core.runs import Columns, Run, Runs, history_table
from pymc_infoplan.design.batches import choose, read_method
from pymc_infoplan.design.box import Box, Ranges
from pymc_infoplan.design.constraints import Constraints
from pymc_infoplan.design.design import Design, Request
from pymc_infoplan.design.failures import Failures
from pymc_infoplan.design.forecast import Forecast
from pymc_infoplan.design.rules import Picks, Rules
from pymc_infoplan.design.tables import Table
from pymc_infoplan.errors import OptionError
from pymc_infoplan.goals.aim import Aim, Names, default_cost, goal_for, shown_by
from pymc_infoplan.goals.goal import Goal
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.problem import Problem
from pymc_infoplan.study import options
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
        return Constraints(cost, allowed, repeat, own.explore, usual, failures or Failures())

    def failures(self, candidates: Table | Box) -> Failures:
        """Return what the failed runs rule out among these candidates."""
        if not (barred := [run.action for run in self.state.failed if not run.retry]):
            return Failures()
        box = Ranges.of(candidates) if isinstance(candidates, Box) else None
        return Failures(barred, [run.action for run in self.belief.history], box)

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
        method, planner = read_method(order.method), view(self)
        candidates = self.candidates(planner, order.actions)
        failures = self.failures(candidates)

        def constraints(picks: Picks) -> Constraints:
            seen = view(self.ahead(picks)) if picks else planner
            return self.constraints(seen, order.cost, order.allowed, failures)

        request = self.request(
            order.batch, constraints, (*self.belief.history, *self.state.pending)
        )
        if order.actions is not None:
            given = {"cost": order.cost, "allowed": order.allowed}
            request.rules.first.refuse_arrays([name for name in given if given[name] is None])
        request = replace(request, rules=request.rules.within(candidates, order.per, order.shared))
        return choose(request, candidates, method, self.state.rng(Purpose.ASK))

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
