"""Settle the candidates of a model whose inputs are the columns of a table."""

from dataclasses import replace
from typing import Any

import pandas as pd

from pymc_infoplan.design.box import Box, Ranges
from pymc_infoplan.design.tables import Table
from pymc_infoplan.model.formulas.bambi import is_bambi
from pymc_infoplan.model.preparing import new_groups, snapshot_of, used_columns, with_data
from pymc_infoplan.problem import ProblemSource
from pymc_infoplan.study.options import Specification, example_of


def with_columns(spec: Specification, model: Any) -> Specification:
    """Return the specification of a new study, in which

    - candidates that are whole rows of the table have only the columns that the model uses;
    - groups that a Bambi model's data frame lacks are added levels.
    """
    candidates, setup = spec.candidates, spec.setup
    table: pd.DataFrame | None = model.data if is_bambi(model) else setup.data
    if table is None or isinstance(model, ProblemSource) or setup.likelihood or spec.rows:
        return spec
    snapshot, labels = snapshot_of(model), example_of(candidates)
    if isinstance(candidates, Box):
        labels = Ranges.of(candidates).choices
    elif isinstance(candidates, Table) and set(labels) == set(table):
        used = used_columns(with_data(snapshot, replace(setup, example=labels)))
        kept = {name: column for name, column in labels.items() if name in used}
        candidates = Table(kept, candidates.labels) if kept else candidates
    levels = new_groups(snapshot, labels)
    return replace(spec, candidates=candidates, setup=replace(setup, levels=levels))
