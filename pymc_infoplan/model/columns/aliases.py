"""Find the products and powers of actions that the table's rows cannot tell from a vector.

An interaction that no row has varied looks like one of its factors, or like a constant. Taken for
that, it would make the very runs that could reveal it look dull.
"""

from collections.abc import Collection, Iterator

import numpy as np

from pymc_infoplan.model.columns.readings import Reader, Reading, curve
from pymc_infoplan.model.columns.steps import Line, Series

MAX_LABELS = 100
"""A column with more labels names rows or groups, which models index and do not multiply."""
ROUNDING = 1e-9


class Aliases:
    """The plain factors of the columns `actions`, on the table's rows."""

    def __init__(self, reader: Reader, actions: Collection[str]) -> None:
        columns = [x for x in reader.columns.values() if x.name in actions and len(x.labels) > 1]
        numeric = [curve(x.name, "{}") for x in columns if x.numbers is not None]
        self.rows = reader.rows
        self.plain = numeric + [x for column in columns for x in _indicators(column)]
        self.squares = [x.power(2) for x in numeric]
        self.centred_squares = [x.centred(self.rows).power(2) for x in numeric]
        self._values = {x: x.at(self.rows) for x in (*self.plain, *self.squares)}

    def of_constant(self, value: float) -> list[Reading]:
        """Return the terms that have this value in every row, such as the square of a sign."""
        factors = [*self.plain, *self.squares, *self.centred_squares]
        return list(self._terms(factors, np.full(self.rows.count, value), scaled=False))

    def of_vector(self, own: Reading, vector: np.ndarray, suspect: bool) -> list[Reading]:
        """Return the terms that equal a vector, whose own reading is `own`.

        For a `suspect` vector, squares count too, and so does any multiple of a term.
        """
        factors = [own, *self.plain, *(self.squares if suspect else ())]
        return list(self._terms(factors, vector, scaled=suspect))

    def _terms(self, factors: list[Reading], vector: np.ndarray, scaled: bool) -> Iterator[Reading]:
        """Yield the factors, and the products of two with different columns, that give a vector."""
        size = vector @ vector
        values = {x: self._values[x] if x in self._values else x.at(self.rows) for x in factors}
        # A factor that is zero where the vector is not can be no part of it.
        factors = [x for x in factors if values[x][vector != 0].all()]
        table = np.array([np.ones(len(vector)), *(values[x] for x in factors)])
        overlaps = (table * vector) @ table.T
        scales = overlaps / (table**2 @ table.T**2)
        same = scales * overlaps > size * (1 - ROUNDING)
        if not scaled:
            same &= np.isclose(scales, 1)
        for i, j in np.argwhere(np.triu(same, 1)):
            term = factors[j - 1]
            if i and not set(term.columns).isdisjoint(factors[i - 1].columns):
                continue
            term = factors[i - 1].times(term) if i else term
            is_scaled = not np.isclose(scales[i, j], 1)
            yield term.through(Line(0.0, 1 / scales[i, j], shifted=False, scaled=is_scaled))


def _indicators(column: Series) -> list[Reading]:
    name = column.name
    if column.numbers is not None or len(column.labels) > MAX_LABELS:
        return []

    def indicator(code: int) -> Reading:
        text = f"{name} == {column.labels[code]!r}"
        return Reading(text, (name,), lambda actions: (actions.codes(name) == code) * 1.0)

    return [indicator(code) for code in range(len(column.labels))]
