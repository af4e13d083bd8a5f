"""The terms of a formula as PyTensor expressions in the columns of its data frame.

Bambi evaluates formulas with the package formulae, which keeps each call as a tree, with the state
that it took from the data: a mean, or the knots of a spline. This walks those trees.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import interpolate

from pymc_infoplan.errors import ModelError
from pymc_infoplan.model.columns.lifting import by_label
from pymc_infoplan.model.columns.steps import polynomial

COMPARISONS = {"==": pt.eq, "!=": pt.neq}
RENAMED = {"absolute": "abs", "power": "pow", "true_divide": "true_div", "divide": "true_div"}
"""NumPy's functions that have another name in PyTensor."""


def nodes_of(node: Any) -> Iterator[Any]:
    """Yield a call's tree, from its root."""
    yield node
    for child in (*getattr(node, "args", ()), *getattr(node, "kwargs", {}).values()):
        yield from nodes_of(child)


def columns_in(node: Any, table: pd.DataFrame) -> list[str]:
    """Return the columns that a variable, a call or a part of one is computed from."""
    names = (getattr(x, "name", None) for x in nodes_of(getattr(node, "call", node)))
    return list(dict.fromkeys(x for x in names if isinstance(x, str) and x in table))


class Terms:
    """`inputs` stand for the columns of `table`. Those in `codes` hold codes of labels."""

    def __init__(
        self, table: pd.DataFrame, inputs: Mapping[str, Variable], codes: Mapping[str, np.ndarray]
    ) -> None:
        self.table, self.inputs, self.codes = table, inputs, codes

    def column(self, name: str) -> Variable:
        """Return a column of numbers."""
        if name in self.codes:
            return self.by_labels([name], np.asarray(self.table[name].tolist()))
        return self.inputs[name]

    def matrix(self, term: Any) -> Variable:
        """Return a term's columns of the design matrix, (rows, any)."""
        parts = [(self._component(x), np.size(x.value) // len(self.table)) for x in term.components]
        (matrix, width), *others = parts
        for other, more in others:
            matrix = pt.concatenate([matrix[:, i : i + 1] * other for i in range(width)], axis=1)
            width *= more
        return matrix

    def _component(self, component: Any) -> Variable:
        names, values = columns_in(component, self.table), np.asarray(component.value, dtype=float)
        if names and set(names) <= set(self.codes):
            found = self.by_labels(names, values)
        elif hasattr(component, "call"):
            found = self.expression(component.call, component.env)
        else:
            found = self.column(component.name).astype("float64")
        return found if found.ndim == 2 else pt.atleast_1d(found)[:, None]

    def by_labels(self, names: Sequence[str], values: np.ndarray) -> Variable:
        """Return values that are fixed by the labels in some columns."""
        codes = tuple(self.codes[name] for name in names)
        if len(names) == 1:
            return by_label(codes[0], values, self.inputs[names[0]])
        # An action whose labels were never seen together gets an index that is refused.
        rows = np.full([x.max() + 1 for x in codes], -1)
        rows[codes] = np.arange(len(values))
        return pt.constant(values)[pt.constant(rows)[tuple(self.inputs[x] for x in names)]]

    def expression(self, node: Any, env: Any) -> Variable:
        """Return a part of a call. A statistic of the data keeps the value that it had."""
        names, value = columns_in(node, self.table), node.eval(self.table, env)
        if np.isscalar(value):
            return pt.constant(np.float64(value))  # type: ignore[arg-type]
        if getattr(node, "callee", None) in ("I", "offset"):
            return self.expression(node.args[0], env)
        if names and set(names) <= set(self.codes):
            return self.by_labels(names, np.asarray(value, dtype=float))
        if names and not hasattr(node, "args"):
            return self.column(node.name).astype("float64")
        if names and hasattr(node, "op"):
            operands = (self.expression(x, env) for x in node.args)
            return COMPARISONS.get(node.symbol, node.op)(*operands).astype("float64")
        if names and node.args and (found := self._call(node, env, value)) is not None:
            return found
        raise ModelError(
            f"The formula has {node}, which cannot be computed for a new row. Add its values to "
            "the data frame as a column, and use that column in the formula and in the actions."
        )

    def _call(self, node: Any, env: Any, value: Any) -> Variable | None:
        state, kind = node.stateful_transform, type(node.stateful_transform).__name__
        if kind in ("Center", "Scale"):
            centred = self.expression(node.args[0], env) - np.float64(state.mean)
            return centred / np.float64(getattr(state, "std", 1))
        if kind == "BSpline":
            return _spline(state, self.expression(node.args[0], env))
        if kind == "Polynomial":
            own = np.asarray(node.args[0].eval(self.table, env), dtype=float)
            powers = np.vander((own - own.mean()) / own.std(), state.degree + 1)
            weights = np.linalg.lstsq(powers, np.asarray(value, dtype=float))[0]
            x = self.expression(node.args[0], env)[:, None]
            return polynomial(weights, own.mean(), own.std(), x)
        first, *rest = node.callee.split(".")
        function = functools.reduce(getattr, rest, env.namespace[first])
        known = isinstance(function, np.ufunc) or function in (np.where, np.clip)
        name = RENAMED.get(function.__name__, function.__name__) if known else ""
        if node.kwargs or not hasattr(pt, name):
            return None
        return getattr(pt, name)(*(self.expression(x, env) for x in node.args))


def _spline(state: Any, x: Variable) -> Variable:
    """Return a B-spline basis as a polynomial between each two knots, the outer ones continued."""
    knots, degree = state._knots, state._degree
    starts = np.unique(knots)[:-1]
    basis = interpolate.BSpline(knots, np.eye(len(knots) - degree - 1), degree)
    piece = (x[:, None] >= starts[1:]).sum(axis=1) if len(starts) > 1 else pt.zeros_like(x, "int64")
    taylor = [basis(starts, nu=k) / np.prod(range(1, k + 1)) for k in range(degree, -1, -1)]
    weights = [pt.constant(table[:, 1 - state._intercept :])[piece] for table in taylor]
    return polynomial(weights, pt.constant(starts)[piece][:, None], 1, x[:, None])
