"""Whether the data that rival models came with can be weighed as evidence between them.

A Bayes factor is a ratio of two probabilities of the same observations, under proper priors.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_infoplan.core.runs import Columns, stack
from pymc_infoplan.errors import ModelError, listed
from pymc_infoplan.model.graph.distributions import is_discrete
from pymc_infoplan.model.graph.latents import constant_value
from pymc_infoplan.model.graph.rewriting import depends
from pymc_infoplan.model.problem import ModelProblem


def needs_prior(reason: str) -> ModelError:
    """Return the error for rivals whose own data cannot be counted."""
    return ModelError(
        f"{reason} So their own data cannot say how probable each model is. Pass prior= to "
        "compare_models, with the probabilities that the models have after those data."
    )


def has_data(members: Mapping[str, ModelProblem]) -> bool:
    """Return whether any model has observations, or a Potential that may hold some."""
    return any(x.observations or x.latents.model.potentials for x in members.values())


def check_comparable(members: Mapping[str, ModelProblem]) -> None:
    """Raise unless the models observe the same data, and no prior is plainly improper."""
    for name, member in members.items():
        model = member.latents.model
        if model.potentials:
            raise needs_prior(
                f"Among the rivals, {name!r} has the Potential {model.potentials[0].name!r}, which "
                "may be data or a part of its prior, and need not be normalised."
            )
        for rv in model.free_RVs:
            if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat):
                raise needs_prior(
                    f"Among the rivals, {name!r} has an improper prior on {rv.name!r}."
                )
    data = {name: _observed(member) for name, member in members.items()}
    for (first, ours), (second, theirs) in itertools.combinations(data.items(), 2):
        pair = f"The models {first!r} and {second!r}"
        if ours.keys() != theirs.keys():
            raise needs_prior(
                f"{pair} observe different variables: {listed(ours) if ours else 'none'} against "
                f"{listed(theirs) if theirs else 'none'}."
            )
        for name in ours:
            shared = [x for x in ours[name].inputs if x in theirs[name].inputs]
            if ours[name].rows(shared) != theirs[name].rows(shared):
                raise needs_prior(f"{pair} have different observations of {name!r}.")
            if ours[name].atoms != theirs[name].atoms:
                raise needs_prior(
                    f"{pair} differ in which values of {name!r} are counts or censored, and a "
                    "probability cannot be compared with a density."
                )


@dataclass(frozen=True)
class _Observations:
    """The data of one variable."""

    values: np.ndarray
    """(rows, ...)."""
    inputs: Columns
    """The action of each row, as far as it is known."""
    atoms: int
    """How many of the values have a probability, and not a density."""

    def rows(self, inputs: list[str]) -> Counter[tuple[str, ...]]:
        """Return the rows with these inputs, in a form that ignores their order and rounding."""
        columns = [self.values, *(self.inputs[name] for name in inputs)]
        table = np.hstack([x.reshape(len(x), -1).astype(object) for x in columns])
        return Counter(tuple(map(_text, row)) for row in table)


def _text(value: object) -> str:
    # Adding zero turns True into 1, and -0.0 into 0.0.
    return f"{value + 0.0:.10g}" if isinstance(value, int | float) else str(value)


def _observed(member: ModelProblem) -> dict[str, _Observations]:
    model = member.latents.model
    inputs: dict[str, Columns] = {}
    for reference in member.parts.references:
        runs = reference.runs(np.arange(len(reference.values)), member.likelihood.inputs)
        inputs[reference.rv.name] = stack([run.action for run in runs]) if runs else {}

    found = {}
    for rv in model.observed_RVs:
        values = np.atleast_1d(constant_value(model.rvs_to_values[rv]))
        if values.size:
            atoms = _count_atoms(model, rv, values)
            found[rv.name] = _Observations(values, inputs.get(rv.name, {}), atoms)
    if member.own:  # these rows were taken out of the model
        [reference] = member.parts.references
        rows = np.array([int(run.run_id) for run in member.own])
        atoms = _count_atoms(model, reference.rv, reference.values, rows)
        actions = stack([run.action for run in member.own])
        found[reference.rv.name] = _Observations(reference.values[rows], actions, atoms)
    return found


def _count_atoms(
    model: pm.Model, rv: Variable, values: np.ndarray, rows: np.ndarray | slice = slice(None)
) -> int:
    atoms = np.full(values.shape, is_discrete(rv))
    if isinstance(rv.owner.op, pm.Censored):
        for limit in rv.owner.inputs[1:]:
            if not depends([limit], model.basic_RVs):
                atoms |= values == constant_value(limit)
    return int(atoms[rows].sum())
