"""Decide which columns of a table each array of a model was made from, or refuse to.

An array is explained one vector at a time: a design matrix has one for each of its columns. The
step that leaves least to chance wins, and a tie between columns is refused.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.errors import ModelError, listed
from pymc_infoplan.model.columns.steps import Rank, Series, Step, formula, is_same, lookup, products

MAX_FACTORS = 40
"""The most vectors among whose pairs an interaction is looked for."""


@dataclass(eq=False)
class Array:
    """Numbers in a model's graph that have the table's rows along one axis."""

    values: np.ndarray
    axis: int
    used_in: str
    """The nearest named variable that is computed from it."""
    indexes: Sequence[Any] | None
    """If it is an index: the labels of the dimension that it indexes, where that has any."""
    needed: bool
    """Whether new outcomes cannot be computed without it."""
    steps: list[Step | None] = field(default_factory=list)
    """For each vector. None for one that is the same in every row, or is unexplained."""

    @property
    def vectors(self) -> np.ndarray:
        return np.moveaxis(self.values, self.axis, -1).reshape(-1, self.values.shape[self.axis])

    @property
    def is_explained(self) -> bool:
        return any(self.steps) and _fault(self) is None

    def described(self, vector: int) -> str:
        whole = f"array of shape {self.values.shape} in {self.used_in!r}"
        part = f"The {whole}" if len(self.vectors) == 1 else f"Column {vector} of the {whole}"
        start = ", ".join(f"{x:.4g}" for x in self.vectors[vector][:3].astype(float))
        return f"{part}, which starts {start},"


def _is_uniform(vector: np.ndarray) -> bool:
    return bool((vector == vector[0]).all())


def usable_columns(table: pd.DataFrame) -> dict[str, Series]:
    """Return the columns that a model could have been built from."""
    return {
        name: Series(name, values)
        for name, values in table.items()
        if isinstance(name, str) and not values.isna().any() and values.map(np.ndim).max() == 0
    }


def explain(arrays: Sequence[Array], columns: dict[str, Series], actions: Collection[str]) -> None:
    """Fill in the steps of each array, and raise if one that is needed has none or several."""
    varied = [x for x in columns.values() if len(x.labels) > 1]
    for array in arrays:
        found = (_by_one_column(array, x, varied, actions) for x in array.vectors)
        array.steps = [_best(array, i, x, columns, actions) for i, x in enumerate(found)]
    factors = _factors(arrays, [x for x in varied if x.name in actions])
    for array in arrays:
        for i, vector in enumerate(array.vectors):
            if array.steps[i] is None and array.indexes is None and not _is_uniform(vector):
                pairs = {frozenset(x.columns): x for x in reversed([*products(factors, vector)])}
                array.steps[i] = _best(array, i, list(pairs.values()), columns, actions)
    held = [x for x in columns.values() if x.name in actions and len(x.labels) == 1]
    _explain_uniform([x for x in arrays if x.needed], held)
    for array in arrays:
        if array.needed and (fault := _fault(array)):
            raise ModelError(fault)


def _by_one_column(
    array: Array, vector: np.ndarray, columns: Sequence[Series], actions: Collection[str]
) -> list[Step]:
    if _is_uniform(vector):
        return []
    steps = []
    for column in columns:
        if array.indexes is None:
            step = formula(column, vector) or lookup(column, vector)
        else:
            same = is_same(column, vector)
            step = column.same() if same else lookup(column, vector, array.indexes)
        # Many columns may fix a vector without being its source, as a county does its state.
        if step and (step.rank < Rank.LOOKUP or column.name in actions):
            steps.append(step)
    return steps


def _best(
    array: Array,
    vector: int,
    steps: Sequence[Step],
    columns: dict[str, Series],
    actions: Collection[str],
) -> Step | None:
    chosen = [x for x in steps if x.rank <= Rank.DEFINED and set(x.columns) <= set(actions)]
    steps = [x for x in steps if not any(_is_stored(x, y, columns, actions) for y in chosen)]
    best = [x for x in steps if x.rank == min(y.rank for y in steps)]
    if len(best) > 1 and array.needed:
        spare = [x for step in best for x in step.columns if x not in actions] or best[-1].columns
        spare = list(dict.fromkeys(spare))[1 - len(best) :]
        raise ModelError(
            f"{array.described(vector)} is explained equally well by "
            f"{listed(x.text for x in best)}. Take the columns that the model was not built from "
            f"out of the table, as in data=data.drop(columns={spare})."
        )
    return best[0] if len(best) == 1 else None


def _is_stored(
    step: Step, chosen: Step, columns: dict[str, Series], actions: Collection[str]
) -> bool:
    """Return whether a step's column only keeps an action's in another form, such as its codes."""
    if step.parts or chosen.parts or step.columns[0] in actions:
        return False
    if chosen.function is None:
        return step.rank == Rank.SAME
    pair = columns[step.columns[0]], columns[chosen.columns[0]]
    links = (formula(a, b.values.to_numpy()) for a, b in (pair, pair[::-1]) if _is_plain(b))
    return any(link is not None and link.rank == Rank.DEFINED for link in links)


def _is_plain(column: Series) -> bool:
    return column.values.to_numpy().dtype.kind in "iuf"


def _factors(arrays: Sequence[Array], actions: Sequence[Series]) -> list[Step]:
    """Return what the model may have multiplied: what it uses anyway, actions, and their logs."""
    steps = [x for array in arrays if array.indexes is None for x in array.steps if x]
    for column in actions:
        steps += column.indicators() if column.numbers is None else [column.same()]
    for column in (x for x in actions if len(x.labels) > 2):
        logs = [values for text, values in column.curves if text == "log({})"]
        steps += filter(None, (formula(column, values) for values in logs))
    return list({x.text: x for x in steps}.values())[:MAX_FACTORS]


def _explain_uniform(arrays: Sequence[Array], held: Sequence[Series]) -> None:
    """Find the actions that have had one value so far, such as the number of trials."""
    uniform = [(x, i, v) for x in arrays for i, v in enumerate(x.vectors) if _is_uniform(v)]
    for column in held:
        same = [(x, i) for x, i, vector in uniform if is_same(column, vector)]
        others = [v for *_, v in uniform if np.isfinite(v[0]) and not is_same(column, v)]
        if len(same) != 1 or same[0][0].steps[same[0][1]] or any(v[0] != 1 for v in others):
            raise ModelError(
                f"The column {column.name!r} is {column.labels[0]!r} in every row of data, so "
                "there is no telling what the model makes of it. Wrap it in pm.Data, or leave it "
                "out of the actions."
            )
        [(array, i)] = same
        array.steps[i] = column.same()


def _fault(array: Array) -> str | None:
    """Return why an array cannot be computed for new rows, if it cannot."""
    vectors = array.vectors
    for i, (step, vector) in enumerate(zip(array.steps, vectors, strict=True)):
        if step is None and not _is_uniform(vector):
            return (
                f"{array.described(i)} has a value for each row, and no column of data explains "
                "it. The table must have the model's rows in the model's order. Add those values "
                "to it as a column, and to the actions. Or choose among the rows as they are, "
                "with ip.Rows(outcome, again=True) in place of the actions and data=."
            )
        # An interaction with an empty cell looks like one of its factors, or like nothing.
        twin = step and any(np.array_equal(vector, x) for x in vectors[:i])
        if any(array.steps) and (twin or not vector.any()):
            return (
                f"{array.described(i)} {'repeats an earlier column' if twin else 'is all zero'}, "
                "so there is no telling what it is for a new row. Wrap the array in pm.Data, and "
                "give its rows as actions."
            )
    return None
