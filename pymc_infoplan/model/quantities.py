"""A PyMC model's particles as its variables, and the model with the runs told so far."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_infoplan.capabilities import (
    OfOneModel,
)
from pymc_infoplan.core.runs import Runs, as_numbers
from pymc_infoplan.errors import OptionError, OutcomeError, listed
from pymc_infoplan.model.graph.latents import constant_value, labelled
from pymc_infoplan.model.graph.snapshot import copied
from pymc_infoplan.model.likelihood import reference
from pymc_infoplan.model.pointwise import pointwise
from pymc_infoplan.model.predicting import restore
from pymc_infoplan.model.start import sampling
from pymc_infoplan.model.targets import choices_of, labelled_values, model_target
from pymc_infoplan.model.wrapping import Wrapped
from pymc_infoplan.problem import Quantities, Target
from pymc_infoplan.smc.walk import Density


class ModelQuantities(Quantities, OfOneModel):
    """`density` gives the posterior after some runs."""

    def __init__(self, parts: Wrapped, density: Callable[[Runs], Density]) -> None:
        self.parts, self.latents, self.own = parts, parts.latents, parts.own_runs
        self._density = density
        self.deterministics = [x.name for x in self.latents.model.deterministics]
        self._targets: dict[str, Target | None] = {}

    def target(self, names: str | Sequence[str] | None) -> Target | None:
        if names is None:
            return None
        if repr(names) not in self._targets:
            trial = reference.trial_points(self.latents)
            found = model_target(self.latents, names, self.parts.parameters, self._density, trial)
            self._targets[repr(names)] = found
        return self._targets[repr(names)]

    def variables(
        self,
        points: np.ndarray,
        history: Runs,
        names: Sequence[str] | None,
        rng: np.random.Generator,
    ) -> xr.Dataset:
        return self.latents.dataset(points, names)

    def elements(
        self, names: str | Sequence[str] | None
    ) -> tuple[list[str], Callable[[np.ndarray], np.ndarray]]:
        return labelled_values(self.latents, names)

    def choices(self, name: str) -> tuple[pd.Index, Callable[[np.ndarray], np.ndarray]]:
        return choices_of(self.latents, name)

    def data(self) -> tuple[xr.Dataset, xr.Dataset]:
        model = self.latents.model
        values = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
        observed = labelled(model, {name: constant_value(x) for name, x in values.items()})
        constant = {x.name: constant_value(x) for x in model.data_vars}
        inputs = labelled(model, {name: x for name, x in constant.items() if x.size})
        if self.own:
            [name] = self.parts.outcome_names
            own = np.array([run.outcome[name] for run in self.own])
            dims = ("own_row", *(f"{name}_own_dim_{i}" for i in range(1, own.ndim)))
            rows = {"own_row": [run.run_id for run in self.own]}
            observed[f"{name}_own"] = xr.DataArray(own, rows, dims)
        return observed, inputs

    def monitored(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {name: points[:, columns] for name, columns in self.latents.columns.items()}

    def points_at(self, values: Sequence[Mapping[str, Any]]) -> np.ndarray:
        natural, names, added = {}, list(self.latents.columns), set(self.parts.added)
        if wrong := [list(x) for x in values if set(x) | added != set(names)]:
            own = listed(name for name in names if name not in added)
            raise OptionError(f"truth has {listed(wrong[0])}; expected the free variables {own}.")
        for rv, example in self.latents.example.items():
            kind = example.shape, example.dtype.kind != "f"
            try:  # at its initial point, a discrepancy is zero
                natural[rv.name] = np.array(
                    [as_numbers(rv.name, x.get(rv.name, example), *kind) for x in values]
                )
            except OutcomeError as error:
                text = str(error).replace("The outcome", "The true").partition(" If the")[0]
                raise OptionError(text) from None
        points = sampling.finite(self.latents, natural, "The true values")
        for name, back in self.latents.evaluate(points, names).items():
            if not np.allclose(back, natural[name]):
                raise OptionError(f"The true values of {name!r} break its constraint in the model.")
        return points

    def log_likelihood(self, points: np.ndarray, history: Runs) -> xr.Dataset:
        return pointwise(self.parts, points, history)

    def to_model(self, history: Runs) -> pm.Model:
        model, (declared, rows) = copied(self.latents.model, (self.parts.declared, self.parts.rows))
        self._observe(model, history)
        restore(model, declared, rows)
        return model

    def conditioned(self, history: Runs) -> pm.Model:
        """Return a new model with nothing but the latents, their data and these runs."""
        return self._observe(copied(self.latents.model, ())[0], history)

    def _observe(self, model: pm.Model, history: Runs) -> pm.Model:
        if self.own:
            self.parts.likelihood.observe(model, self.own, (), "own")
        if history:
            self.parts.likelihood.observe(model, history, self.own, "told")
        return model
