"""The log likelihood of each observation at each particle, for cross-validation.

Leaving out an observation also leaves out a latent that is its own, so that is integrated out, as
it is for told runs (Vehtari et al. 2016). Otherwise importance sampling would have to undo it.
"""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from pymc_infoplan.core.labels import SAMPLE
from pymc_infoplan.core.runs import Run, Runs
from pymc_infoplan.model.graph.latents import labelled
from pymc_infoplan.model.wrapping import Wrapped

ALL, OBSERVATION = "all", "observation"


def pointwise(parts: Wrapped, points: np.ndarray, history: Runs) -> xr.Dataset:
    """Return one variable, since ArviZ would otherwise need to be told which to use.

    If there is one kind of observation, it has the name and the dimensions of its observed data.
    """
    found = dict(_kinds(parts, points, history))
    if len(found) < 2:
        return xr.Dataset(found)
    flat = [x.to_numpy().reshape(len(points), -1) for x in found.values()]
    labels = [
        str(label) if x.dims[1:] == ("run",) else f"{name}[{label}]"
        for (name, x), values in zip(found.items(), flat, strict=True)
        for label in (x[x.dims[1]].to_numpy() if x.ndim == 2 else range(values.shape[1]))
    ]
    return xr.Dataset({ALL: ((SAMPLE, OBSERVATION), np.hstack(flat))}, {OBSERVATION: labels})


def _kinds(parts: Wrapped, points: np.ndarray, history: Runs) -> Iterator[tuple[str, xr.DataArray]]:
    latents, model, likelihood = (
        parts.latents,
        parts.latents.model,
        parts.scored or parts.likelihood,
    )
    integrated = parts.references if getattr(parts.likelihood, "has_effects", False) else ()
    for rv in model.observed_RVs:
        if all(rv is not x.rv for x in integrated):
            [values] = latents.function(model.logp([rv], sum=False))(points)
            yield rv.name, _labelled(parts, rv.name, values)
    if integrated:
        rows = np.arange(len(integrated[0].values))
        each = zip(*(x.runs(rows, likelihood.inputs) for x in integrated), strict=True)
        runs = [
            Run("", x[0].action, {k: v for run in x for k, v in run.outcome.items()}) for x in each
        ]
        name = integrated[0].rv.name
        yield name, _labelled(parts, name, likelihood.pointwise(points, runs))
    own, name = parts.own_runs, "_".join(parts.outcome_names)
    values = likelihood.pointwise(points, [*own, *history]) if own or history else np.zeros((0, 0))
    for runs_, part, tag, dim in (
        (own, values[:, : len(own)], "own", "own_row"),
        (history, values[:, len(own) :], "told", "run"),
    ):
        if runs_:
            yield (
                f"{name}_{tag}",
                xr.DataArray(part, {dim: [x.run_id for x in runs_]}, (SAMPLE, dim)),
            )


def _labelled(parts: Wrapped, name: str, values: np.ndarray) -> xr.DataArray:
    return labelled(parts.latents.model, {name: values}, (SAMPLE,))[name]
