"""Refuse a vector that the table's rows cannot tell from a product or a power of the actions.

An interaction that no row has varied looks like one of its factors, or like a constant. Taken for
that, it would make the very runs that could reveal it look dull. So a vector is suspect if it is
constant, repeats another, or gives one label a value other than 1. It is refused if two plain terms
agree with it on the table, and differ on the candidates.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pymc_infoplan.core.runs import Columns, action_at, described, length, take
from pymc_infoplan.errors import ModelError
from pymc_infoplan.model.columns.matching import Array
from pymc_infoplan.model.columns.steps import Series

MAX_LABELS, MAX_CANDIDATES, MAX_ALIASES = 100, 4096, 2000
ROUNDING = 1e-9


def check_aliases(arrays: Sequence[Array], columns: Mapping[str, Series], actions: Columns) -> None:
    """Raise if the candidates `actions` would tell two readings of a vector apart."""
    if not actions or not (suspects := list(_suspects(arrays))):
        return
    actions = take(actions, slice(None, None, -(-length(actions) // MAX_CANDIDATES)))
    names, owners, old, new = zip(*_factors(columns, actions, len(suspects[0][2])), strict=True)
    table, candidates = np.array(old), np.array(new)
    sizes = table**2 @ table.T**2
    for array, place, vector in suspects:
        products, size = (table * vector) @ table.T, vector @ vector
        with np.errstate(all="ignore"):
            scales = products / sizes if size else np.ones(sizes.shape)
        same = scales * products > size * (1 - ROUNDING) if size else sizes == 0
        readings = []
        if not np.ptp(vector):
            same &= np.isclose(scales, 1)
            readings.append(("a constant", np.full(candidates.shape[1], vector[0])))
        for i, j in np.argwhere(np.triu(same))[:MAX_ALIASES]:
            if owners[i] is None or owners[i] != owners[j]:
                text = f"{names[i]} * {names[j]}" if i else names[j]
                readings.append((text, scales[i, j] * candidates[i] * candidates[j]))
        for text, values in readings[1:]:
            if (differs := ~np.isclose(values, readings[0][1], rtol=1e-6, atol=0)).any():
                raise ModelError(
                    f"{array.described(place)} could be {readings[0][0]} or {text}, times a "
                    "number. These agree on the rows of data, but not at the candidate "
                    f"{described(action_at(actions, int(np.argmax(differs))))}. Wrap the inputs in "
                    "pm.Data and compute the term in the model, or leave such candidates out."
                )


def _suspects(arrays: Sequence[Array]) -> Iterator[tuple[Array, int, np.ndarray]]:
    seen: set[bytes] = set()
    for array in (x for x in arrays if x.needed and x.indexes is None):
        intercept = len(array.vectors) > 1
        for place, (step, vector) in enumerate(zip(array.steps, array.vectors, strict=True)):
            if not np.isfinite(vector := vector.astype(float)).all():
                continue
            if intercept and np.all(vector == 1):
                intercept = False
                continue
            direction = (np.round(vector / (vector[np.argmax(vector != 0)] or 1), 9) + 0).tobytes()
            looked_up = step and step.function is None and not np.isin(vector, (0, 1)).all()
            if direction in seen or looked_up or not np.ptp(vector):
                yield array, place, vector
            seen.add(direction)


def _factors(
    columns: Mapping[str, Series], actions: Columns, rows: int
) -> Iterator[tuple[str, str | None, np.ndarray, np.ndarray]]:
    """Yield each factor's text, the column whose label it marks, and its old and new values."""
    yield "a constant", None, np.ones(rows), np.ones(length(actions))
    for name, given in actions.items():
        if (column := columns.get(name)) is None or len(column.labels) < 2 or given.ndim > 1:
            continue
        if column.numbers is not None and given.dtype != object:
            old, new = column.numbers.astype(float), given.astype(float)
            yield from ((name, None, old, new), (f"{name}**2", None, old**2, new**2))
        elif column.numbers is None:
            for code, label in enumerate(column.labels[:MAX_LABELS]):
                marks = column.codes == code, given.astype(str) == str(label)
                yield f"({name} == {label!r})", name, 1.0 * marks[0], 1.0 * marks[1]
