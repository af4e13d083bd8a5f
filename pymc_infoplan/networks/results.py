"""A network's posterior as a table of edges, and as a NetworkX graph."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from pymc_infoplan.core.compat import group_of
from pymc_infoplan.errors import OptionError, listed, require


class _Planner(Protocol):
    def posterior(self, name: str) -> xr.DataArray: ...


Posterior: TypeAlias = "_Planner | xr.DataTree | az.InferenceData"
"""A planner, or the result of its `to_arviz`."""


def edge_table(genes: Sequence[str], posterior: Posterior) -> pd.DataFrame:
    """Summarise the draws of each edge; see `GeneNetwork.edge_table`."""
    weights = _weights(genes, posterior)
    present = weights != 0
    counts = present.sum(axis=0)
    mean = weights.sum(axis=0) / np.where(counts > 0, counts, np.nan)
    squares = np.sum((weights - mean) ** 2, axis=0, where=present)
    columns = {
        "probability": counts / len(weights),
        "reverse": counts.T / len(weights),
        "weight": mean,
        "weight_sd": np.sqrt(squares / np.where(counts > 1, counts - 1, np.nan)),
        "mean_weight": weights.mean(axis=0),
    }
    parent, child = np.nonzero(~np.eye(len(genes), dtype=bool))
    names = np.array(genes, dtype=object)
    table = pd.DataFrame({"parent": names[parent], "child": names[child]})
    table = table.assign(**{name: values[parent, child] for name, values in columns.items()})
    return table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)


def to_networkx(genes: Sequence[str], edges: pd.DataFrame) -> Any:
    """Return a directed graph of all the genes and these rows of an edge table."""
    graph = require("networkx", "networkx").DiGraph()
    graph.add_nodes_from(genes)
    graph.add_edges_from((e.pop("parent"), e.pop("child"), e) for e in edges.to_dict("records"))
    return graph


def _weights(genes: Sequence[str], posterior: Any) -> np.ndarray:
    """Return draws (N, parent, child) from a planner or its export."""
    if callable(getattr(posterior, "to_arviz", None)):
        weights = posterior.posterior("weights")
    else:
        weights = (group_of(posterior, "posterior") or xr.Dataset()).get("weights")
    if weights is None or not {"parent", "child"} <= set(weights.dims):
        raise OptionError(
            "Expected a Planner of a gene network, or the result of its to_arviz(); got a "
            f"{type(posterior).__name__} without the weights of edges."
        )
    if (found := weights["parent"].values.tolist()) != list(genes):
        raise OptionError(
            f"This posterior has the genes {listed(found)}, not this network's {listed(genes)}."
        )
    return weights.transpose(..., "parent", "child").values.reshape(-1, len(genes), len(genes))
