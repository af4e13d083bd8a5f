"""Turn a model as its owner has it into a pickled `pm.Model` whose inputs are `pm.Data`."""

from typing import Any

import pymc as pm

from pymc_infoplan.core.levels import Levels
from pymc_infoplan.core.runs import Columns
from pymc_infoplan.errors import ModelError
from pymc_infoplan.model.columns.lifting import lift_columns
from pymc_infoplan.model.experiment.inputs import Column, Input, data_inputs
from pymc_infoplan.model.formulas.bambi import from_bambi, is_bambi
from pymc_infoplan.model.graph.distributions import leaves
from pymc_infoplan.model.graph.rewriting import depends
from pymc_infoplan.model.graph.snapshot import pickled, unpickled
from pymc_infoplan.model.levels.reading import read_levels
from pymc_infoplan.model.marginals import is_marginal, unmarginalised
from pymc_infoplan.model.problem import ModelProblem
from pymc_infoplan.model.refitting import RefittedProblem, is_refitted
from pymc_infoplan.problem import Setup


def snapshot_of(model: Any) -> bytes:
    """Return a model as it stands now, data included."""
    if is_bambi(model):
        return pickled(from_bambi(model))
    if not isinstance(model, pm.Model):
        raise ModelError(
            f"model is a {type(model).__name__}; expected a pm.Model, a bambi.Model, "
            "ip.compare_models(...) or ip.GeneNetwork(...)."
        )
    return pickled(unmarginalised(model) if is_marginal(model) else model)


def with_data(snapshot: bytes, setup: Setup) -> bytes:
    """Return a snapshot in which the columns of ``data=`` are inputs, if that was given."""
    if setup.data is None or setup.preview:
        return snapshot
    setup.refuse("data=, whose columns are the actions", "rows", "likelihood")
    model, outcomes = unpickled(snapshot), setup.outcomes or ()
    if any(map(Column.of, model.data_vars)):
        setup.refuse("a Bambi model, which has its own data frame", "data")
    lift_columns(
        model, setup.data, setup.example, [outcomes] if isinstance(outcomes, str) else outcomes
    )
    return pickled(model)


def problem_for(model: Any, setup: Setup) -> ModelProblem:
    """Return the problem that one model poses."""
    snapshot = with_data(snapshot_of(model), setup)
    refitted = isinstance(model, pm.Model) and is_refitted(model)
    return (RefittedProblem if refitted else ModelProblem)(snapshot, setup)


def used_columns(snapshot: bytes) -> list[str]:
    """Return the inputs of a model that its distributions are computed from."""
    model = unpickled(snapshot)
    given = [x for rv in model.basic_RVs for x in leaves(rv, model.basic_RVs)]
    return [name for name, x in data_inputs(model).items() if depends(given, [x], model.basic_RVs)]


def new_groups(snapshot: bytes, actions: Columns) -> tuple[Levels, ...]:
    """Return the levels that a model needs for the groups that only these actions have."""
    model = unpickled(snapshot)
    labels: dict[str, list[Any]] = {}
    for name, variable in data_inputs(model).items():
        if name in actions and (column := Column.of(variable)) and column.groups:
            spec = Input(name, "int64", column.labels, only_labels=True)
            if new := [x for x in dict.fromkeys(actions[name].ravel().tolist()) if not spec.has(x)]:
                labels |= dict.fromkeys(column.groups, new)
    return (read_levels(labels, [model], []),) if labels else ()
