"""Rewrite a private copy of a model, so that columns of a table are its `pm.Data` inputs.

Each array that was made from the table is replaced by the same steps on those inputs. The result
has the same density, and is wrapped as any model with `pm.Data` is.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.shape import Shape

from pymc_infoplan.core.values.matches import Match
from pymc_infoplan.errors import ModelError, is_number, listed, warn
from pymc_infoplan.model.columns.doubts import Doubts
from pymc_infoplan.model.columns.matching import Array, explain, usable_columns
from pymc_infoplan.model.columns.readings import Reader
from pymc_infoplan.model.columns.source import SourceTable
from pymc_infoplan.model.columns.steps import Rank, Series, Step, formula, is_same
from pymc_infoplan.model.experiment.inputs import (
    Column,
    data_inputs,
    indexed_dim,
    labels_of,
    lookups,
)
from pymc_infoplan.model.graph.distributions import leaves
from pymc_infoplan.model.graph.latents import constant_value
from pymc_infoplan.model.graph.rewriting import depends, is_tensor
from pymc_infoplan.model.graph.snapshot import forget, replace_in_place


def lift_columns(
    model: pm.Model, table: pd.DataFrame, actions: Collection[str], outcomes: Collection[str] = ()
) -> None:
    """Make inputs of the table's columns, wherever the model has them built in.

    `actions` are the names of the candidates' columns, and `outcomes` those that are named, if any
    are. The model gains a `SourceTable`, which knows the actions that the rows do not settle.
    """
    columns = usable_columns(table)
    names = tuple(name for name in table if isinstance(name, str))
    source = SourceTable(names, _observed_columns(model, columns, names), columns)
    unusable = [x for x in actions if x in table and x not in columns]
    if unusable and not source.has_whole_rows(actions):
        raise ModelError(
            f"The column {listed(unusable)} of data has missing values or arrays in its cells. "
            "Give the table as the model got it, with one number or label in each cell."
        )
    arrays = dict(_arrays(model, len(table), set(actions) - set(columns), outcomes))
    _check_order(model, columns)
    explain(list(arrays.values()), columns, actions)
    found = {x: array for x, array in arrays.items() if array.is_explained}
    inputs = _Inputs(model, columns, list(found.values()))
    new = {x: inputs.expression(array) for x, array in found.items()}
    new |= _uniform_indexes(arrays, inputs.variables)
    replace_in_place(model, new)
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    forget(model, [x for x in new if x in model.data_vars and not depends(observed, [x])])
    _check_outcomes(model, columns)
    model.source_table = _with_doubts(source, list(arrays.values()), actions, inputs.codes)


def _uniform_indexes(
    arrays: Mapping[Variable, Array], inputs: Mapping[str, Variable]
) -> dict[Variable, Variable]:
    """Give new rows to each index that has one value, as in a table of one site."""
    needed = {x: array for x, array in arrays.items() if array.needed}
    steps = [step for array in needed.values() for step in array.steps if step]
    if not steps:
        return {}
    ones = pt.ones_like(inputs[steps[0].columns[0]], dtype="int64")
    return {
        x: ones * array.values[0]
        for x, array in needed.items()
        if array.indexes is not None and array.values.ndim == 1 and not any(array.steps)
    }


def _with_doubts(
    source: SourceTable, arrays: Sequence[Array], actions: Collection[str], coded: Collection[str]
) -> SourceTable:
    needed = [array for array in arrays if array.needed]
    steps = [step for array in needed if array.indexes is None for step in array.steps if step]
    doubts = Doubts(needed, Reader(source.columns, steps), actions)
    with np.errstate(all="ignore"):
        always = (*doubts.about_constant_columns(), *doubts.about_steps())
        if_spare = tuple(doubts.about_spare_columns())
    traced = dict.fromkeys(name for step in steps for name in step.columns)
    curved = tuple(name for name in traced if name not in coded)
    return replace(source, doubts=always, spare_doubts=if_spare, curved=curved)


def _observed_columns(
    model: pm.Model, columns: Mapping[str, Series], names: Sequence[str]
) -> tuple[str, ...]:
    """Return the columns that have an outcome's name, or its values on some scale."""
    found = [rv.name for rv in model.observed_RVs if rv.name in names]
    for rv in model.observed_RVs:
        values = constant_value(model.rvs_to_values[rv])
        fitting = (x for x in columns.values() if x.codes.shape == values.shape)
        found += [x.name for x in fitting if formula(x, values)]
    return tuple(dict.fromkeys(found))


def _check_order(model: pm.Model, columns: Mapping[str, Series]) -> None:
    """In a balanced design, a table in another order would explain each array, and wrongly."""
    for rv in model.observed_RVs:
        values = constant_value(model.rvs_to_values[rv]).astype(float)
        near = functools.partial(np.allclose, rtol=1e-6, atol=0)
        curves = [
            (x.name, y) for x in columns.values() for _, y in x.curves if y.shape == values.shape
        ]
        if any(near(curve, values) for _, curve in curves):
            continue
        for name, curve in curves:
            telling = name == rv.name or len(np.unique(values)) > 2
            if telling and near(np.sort(curve), np.sort(values)):
                raise ModelError(
                    f"The model observes {rv.name!r} in another order than the column {name!r} of "
                    "data has those values. Give the table with its rows in the model's order, "
                    "after any sorting."
                )


def _check_outcomes(model: pm.Model, columns: Mapping[str, Series]) -> None:
    for rv in model.observed_RVs:
        values, column = constant_value(model.rvs_to_values[rv]), columns.get(rv.name)
        if column and column.numbers is not None and values.shape == column.numbers.shape:
            single = column.numbers.astype(np.float32), values.astype(np.float32)
            if not (is_same(column, values) or np.array_equal(*single)):
                warn(
                    f"The model observes {rv.name!r} on another scale than the column of that name "
                    f"in data: {values[0]:.4g} for {column.numbers[0]:.4g}. Tell outcomes on the "
                    "model's scale. To avoid this warning, drop the column."
                )


def _arrays(
    model: pm.Model, count: int, kept: Collection[str], outcomes: Collection[str]
) -> Iterator[tuple[Variable, Array]]:
    """Yield the constants and `pm.Data` that have `count` rows, but for inputs that are `kept`."""
    graph = [*model.deterministics, *model.basic_RVs, *model.potentials]
    measured = [rv for rv in model.basic_RVs if rv.name in outcomes] or model.observed_RVs
    lengths = {rv: constant_value(model.rvs_to_values[rv]).shape for rv in model.observed_RVs}
    with_rows = [rv for rv in measured if rv not in lengths or count in lengths[rv]]
    if measured and not with_rows:
        shapes = ", ".join(f"{rv.name!r} has shape {lengths[rv]}" for rv in measured)
        raise ModelError(
            f"data has {count} rows, but {shapes}. Give the table that the model was built from, "
            "without any rows that were dropped first."
        )
    shapes_only = [x for x in ancestors(graph) if x.owner and isinstance(x.owner.op, Shape)]
    stop = [*model.basic_RVs, *shapes_only]
    needed = set(ancestors([x for rv in with_rows for x in leaves(rv, stop)], blockers=stop))
    inputs = [x for name, x in data_inputs(model).items() if name in kept or Column.of(x)]
    for x in ancestors(graph, blockers=shapes_only):
        if not is_tensor(x) or x in inputs or not (isinstance(x, Constant) or x in model.data_vars):
            continue
        values = constant_value(x)
        if count in values.shape and values.size:
            dim = indexed_dim(model, x, graph)
            sizes = {node.inputs[0].type.shape[axis] for node, axis in lookups(x, graph)}
            indexes = labels_of(model, dim) if dim else () if sizes else None
            has_one_choice = sizes == {1} or len(indexes or ()) == 1
            axis = values.shape.index(count)
            user = _first_user(model, x)
            yield x, Array(values, axis, user, indexes, x in needed, has_one_choice)


def _first_user(model: pm.Model, variable: Variable) -> str:
    if variable in model.data_vars:
        return str(variable.name)
    named, reached = set(model.named_vars.values()), {variable}
    for node in toposort(list(model.named_vars.values())):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return next(str(x.name) for x in model.named_vars.values() if x in reached & named)


def add_input(model: pm.Model, column: Column, values: np.ndarray) -> Variable:
    """Add the `pm.Data` for a column. It has the column's name, unless the model uses that."""
    name = column.name.replace("/", "|").strip(":")
    while model.name_for(name) in model.named_vars or name in (*model.coords, "chain", "draw"):
        name += "_data"
    firsts = (model.named_vars_to_dims.get(rv.name, [None])[:1] for rv in model.observed_RVs)
    dims = [x for first in firsts for x in first if len(model.coords.get(x) or ()) == len(values)]
    with model:
        variable = pm.Data(name, values, dims=dims[:1] or None)
    variable.tag.column = column
    return variable


def widened(numbers: np.ndarray) -> np.ndarray:
    """Return a column's numbers in a type that holds any new one of their kind."""
    if numbers.dtype == bool:
        return numbers
    # pm.Data cuts integers to 32 bits.
    whole = numbers.dtype.kind in "iu" and np.abs(numbers).max() < 2**31
    return numbers.astype(np.int64 if whole else float)


def by_label(codes: np.ndarray, values: np.ndarray, variable: Variable) -> Variable:
    """Return `values`, whose rows follow the `codes`, at the codes in a variable."""
    if np.array_equal(codes, values) and values.dtype.kind in "iu":
        return variable
    table = np.zeros((codes.max() + 1, *values.shape[1:]), values.dtype)
    table[codes] = values
    return pt.constant(table.astype(float) if table.dtype.kind == "f" else table)[variable]


class _Inputs:
    """A `pm.Data` for each column that is used. One that any step looks up holds codes."""

    def __init__(
        self, model: pm.Model, columns: Mapping[str, Series], arrays: Sequence[Array]
    ) -> None:
        self.variables: dict[str, Variable] = {}
        self.codes: dict[str, np.ndarray] = {}
        steps = [(array, step) for array in arrays for step in array.steps if step]
        for name, series in columns.items():
            own = [(x, leaf) for x, step in steps for leaf in step.leaves if name in leaf.columns]
            if not own:
                continue
            matches = [
                Match(y.text, x.values.shape, x.used_in) for x, y in steps if name in y.columns
            ]
            labels, why = None, ""
            if looked_up := [step.text for _, step in own if step.function is None]:
                self.codes[name], labels = _numbering(series, own)
                why = (
                    f". The model has {looked_up[0]}, and data= shows that only for these. For "
                    "other values, write that step in the model, on a pm.Data"
                )
            elif numbered := [x.indexes for x, _ in own if x.indexes and _is_shifted(x.indexes)]:
                labels = tuple(range(len(numbered[0])))  # the column holds positions, not labels
            values = self.codes[name] if name in self.codes else widened(np.array(series.numbers))
            counts = (x.values.dtype.kind in "iu" and y.rank == Rank.SAME for x, y in own)
            if values.dtype.kind == "f" and any(counts):
                values = widened(values.astype(np.int64))
            column = Column(name, labels, why, tuple(dict.fromkeys(matches)))
            self.variables[name] = add_input(model, column, values)

    def _vector(self, step: Step) -> Variable:
        name = step.columns[0]
        if name in self.codes and not step.parts:
            return by_label(self.codes[name], step.values, self.variables[name])
        assert step.function is not None
        return step.function(
            *map(self._vector, step.parts) if step.parts else [self.variables[name]]
        )

    def expression(self, array: Array) -> Variable:
        """Return an array in terms of the inputs."""
        [name, *others] = {x for step in array.steps if step for x in step.columns}
        rows = np.moveaxis(array.values, array.axis, 0)
        if name in self.codes and not others:
            result = by_label(self.codes[name], rows, self.variables[name])
        else:
            ones = pt.ones_like(self.variables[name], dtype="int8")
            pairs = zip(array.steps, array.vectors, strict=True)
            vectors = [self._vector(step) if step else ones * x[0] for step, x in pairs]
            result = _stacked(vectors, rows.shape[1:])
        # Whole numbers are not cast to their old type, since a dose of 12.5 must not be cut.
        if rows.dtype.kind == "f" or result.dtype == "bool":
            result = result.astype(widened(rows).dtype.name)
        return pt.moveaxis(result, 0, array.axis)


def _is_shifted(labels: Sequence[Any]) -> bool:
    return any(is_number(label) and label != position for position, label in enumerate(labels))


def _stacked(vectors: Sequence[Variable], shape: tuple[int, ...]) -> Variable:
    """Return vectors over the rows as one array (rows, *shape)."""
    if len(vectors) == 1:
        return pt.shape_padright(vectors[0], len(shape))
    size = len(vectors) // shape[0]
    parts = [_stacked(vectors[i : i + size], shape[1:]) for i in range(0, len(vectors), size)]
    return pt.stack(parts, axis=1)


def _numbering(
    series: Series, uses: Sequence[tuple[Array, Step]]
) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Return each row's code and the labels: the model's own, where the column is its index."""
    first = np.unique(series.codes, return_index=True)[1]
    for array, step in uses:
        own = step.values[first]
        if array.indexes is None or len(set(own)) < len(own):
            continue
        codes, labels = step.values.astype(np.int64), dict(zip(own, series.labels, strict=True))
        if sorted(own) == list(range(len(own))):
            return codes, tuple(labels[i] for i in range(len(own)))
        # The dimension has labels that the table lacks, of which no lookup would know.
        if all(x.rank == Rank.DEFINED and np.array_equal(x.values, codes) for _, x in uses):
            return codes, tuple(labels.get(i, label) for i, label in enumerate(array.indexes))
    return series.codes.astype(np.int64), series.labels
