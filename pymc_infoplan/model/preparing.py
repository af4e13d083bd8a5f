"""Turn a model as its owner has it into a pickled `pm.Model` whose inputs are `pm.Data`."""

from typing import Any

import pymc as pm

from pymc_infoplan.errors import ModelError
from pymc_infoplan.model.columns.lifting import lift_columns
from pymc_infoplan.model.graph.snapshot import pickled, unpickled
from pymc_infoplan.problem import Setup


def snapshot_of(model: Any) -> bytes:
    """Return a model as it stands now, data included."""
    if not isinstance(model, pm.Model):
        raise ModelError(
            f"model is a {type(model).__name__}; expected a pm.Model, "
            "ip.compare_models(...) or ip.GeneNetwork(...)."
        )
    return pickled(model)


def with_data(snapshot: bytes, setup: Setup) -> bytes:
    """Return a snapshot in which the columns of ``data=`` are inputs, if that was given."""
    if setup.data is None or setup.preview:
        return snapshot
    setup.refuse("data=, whose columns are the actions", "rows", "likelihood")
    model, outcomes = unpickled(snapshot), setup.outcomes or ()
    lift_columns(
        model, setup.data, setup.example, [outcomes] if isinstance(outcomes, str) else outcomes
    )
    return pickled(model)
