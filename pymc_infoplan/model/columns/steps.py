"""The steps by which a vector in a model may have been made from the columns of a table.

A step must give every row to within rounding, and the rows must be able to refute it. Two distinct
doses cannot tell a line from a logarithm, so a step with fitted numbers needs more distinct values
than it has numbers. What is left is a lookup, which holds only at the values in the table.

The step that is found goes into the model's graph, and `doubts` says where it can be trusted.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytensor.tensor as pt

MIN_REPEATS = 8
"""How many rows must repeat a label before any vector that follows it is taken to depend on it."""
MAX_DEGREE = 4

CURVES: dict[str, Callable[[Any, Any], Any]] = {
    "{}": lambda x, lib: x,
    "log({})": lambda x, lib: lib.log(x),
    "log10({})": lambda x, lib: lib.log10(x),
    "log2({})": lambda x, lib: lib.log2(x),
    "log(1 + {})": lambda x, lib: lib.log1p(x),
    "sqrt({})": lambda x, lib: lib.sqrt(x),
    "{}**2": lambda x, lib: x**2,
    "{}**3": lambda x, lib: x**3,
    "1/{}": lambda x, lib: 1 / x,
    "exp({})": lambda x, lib: lib.exp(x),
    "log({})**2": lambda x, lib: lib.log(x) ** 2,
}
"""`lib` is NumPy or `pytensor.tensor`."""


class Rank(IntEnum):
    """How much a step leaves to chance. The lowest explains a vector best."""

    SAME = 0
    DEFINED = 1
    """It has no fitted number: a logarithm, a z-score, or codes of the model's own coords."""
    FITTED = 2
    CODES = 3
    """A lookup that gives each label its own value, or marks one label."""
    NUMBER_CODES = 4
    """The same for fractions, which are less often labels."""
    LOOKUP = 5


@dataclass(frozen=True, eq=False)
class Step:
    """One way to make a vector from columns."""

    columns: tuple[str, ...]
    text: str
    rank: Rank
    values: np.ndarray
    """What it gives for each row of the table."""
    function: Callable[..., Any] | None = None
    """Takes tensors: those of `parts`, or else the column. None for a lookup by label."""
    parts: tuple["Step", ...] = ()
    curve: str | None = None
    """Which of the `CURVES` it is a shift or a scale of, if any."""

    @property
    def is_arbitrary(self) -> bool:
        """Whether it gives each label some number, other than to mark labels by 0 and 1."""
        return self.function is None and not np.isin(self.values, (0, 1)).all()

    @property
    def leaves(self) -> Iterator["Step"]:
        """The steps of single columns that it is made of."""
        return iter(self.parts or [self])


class Series:
    """One column of the table, as labels and, if it holds such, as numbers."""

    def __init__(self, name: str, values: pd.Series) -> None:
        self.name, self.values = name, values
        self.codes, labels = pd.factorize(values)
        self.labels = tuple(labels.tolist())
        array = np.asarray(values.tolist())
        self.numbers = array if array.dtype.kind in "biuf" else None
        self.is_single = values.dtype == np.float32

    @functools.cached_property
    def curves(self) -> list[tuple[str, np.ndarray]]:
        """Each curve that is finite at the column's values, with its own."""
        if self.numbers is None:
            return []
        with np.errstate(all="ignore"):
            found = [(x, curve(self.numbers.astype(float), np)) for x, curve in CURVES.items()]
        return [(text, values) for text, values in found if np.abs(values).max() < 1e100]

    def __getstate__(self) -> dict[str, Any]:
        # The curves are many times the size of the column, and are computed again if needed.
        return {name: value for name, value in vars(self).items() if name != "curves"}

    @staticmethod
    def numbers_in(values: np.ndarray) -> np.ndarray:
        """Return values as floats, with NaN for any that is no number."""
        return np.asarray(pd.to_numeric(values, errors="coerce"), dtype=float)

    def codes_of(self, values: np.ndarray) -> np.ndarray:
        """Return the position of each value among the labels, or -1 if it is none of them."""
        if self.numbers is None:
            codes = {str(label): code for code, label in enumerate(self.labels)}
            return np.array([codes.get(str(value), -1) for value in values], dtype=int)
        known = np.array(self.labels, dtype=float)
        order = np.argsort(known)
        middles = (known[order][1:] + known[order][:-1]) / 2
        numbers = self.numbers_in(values)
        nearest = order[np.searchsorted(middles, numbers)]
        same = np.isclose(numbers, known[nearest], rtol=rounding_of(known, self), atol=0)
        return np.where(same, nearest, -1)

    def same(self) -> Step:
        assert self.numbers is not None
        return Step((self.name,), self.name, Rank.SAME, self.numbers, lambda x: x, curve="{}")

    def indicators(self, most: int) -> list[Step]:
        codes = range(min(len(self.labels), most))
        return [self.lookup((self.codes == code) * 1.0, Rank.CODES) for code in codes]

    def lookup(self, values: np.ndarray, rank: Rank) -> Step:
        marked = set(self.codes[values == 1])
        if len(marked) == 1 and np.isin(values, (0, 1)).all():
            text = f"{self.name} == {self.labels[marked.pop()]!r}"
        else:
            whole = values.dtype.kind in "iu"
            text = f"{'codes of' if whole else 'a value for each'} {self.name}"
        return Step((self.name,), text, rank, values)


def rounding_of(values: np.ndarray, *columns: Series) -> float:
    """Return the relative error that a vector may have, if it was made from these columns."""
    return 1e-6 if values.dtype == np.float32 or any(x.is_single for x in columns) else 1e-12


def _gives(found: np.ndarray, values: np.ndarray, rounding: float, size: float = 0.0) -> bool:
    """`size` is that of any terms that have cancelled in `found`."""
    slack = rounding * max(np.abs(values).max(), size / 4)
    return bool(np.abs(found - values).max() <= slack < 1e-3 * np.ptp(values.astype(float)))


def is_same(column: Series, values: np.ndarray) -> bool:
    """Return whether a vector is a column as it is."""
    if column.numbers is None or (values.dtype == bool and column.numbers.dtype != bool):
        return False
    return np.array_equal(column.numbers, values) or (
        values.dtype == np.float32 and np.array_equal(column.numbers.astype(np.float32), values)
    )


def formula(column: Series, values: np.ndarray) -> Step | None:
    """Return the simplest arithmetic on one column that gives a vector, if any does."""
    if is_same(column, values):
        return column.same()
    if values.dtype == bool or not np.isfinite(values).all():
        return None
    lines = (_line(column, text, curve, values) for text, curve in column.curves)
    best = min(filter(None, lines), key=lambda step: step.rank, default=None)
    return best or _polynomial(column, values)


class Line(NamedTuple):
    """The map from x to ``(x - centre) / scale``, and which of its two parts change anything."""

    centre: float
    scale: float
    shifted: bool
    scaled: bool

    def described(self, text: str) -> str:
        if self.shifted:
            text = f"{text} {'-' if self.centre > 0 else '+'} {abs(self.centre):.6g}"
        if self.scaled:
            text = f"({text}) / {self.scale:.6g}" if self.shifted else f"{text} / {self.scale:.6g}"
        return text


def fit_line(curve: np.ndarray, values: np.ndarray, rounding: float) -> Line | None:
    """Return the shift and the scale that turn a curve into a vector, if any do."""
    centred = curve - curve.mean()
    mean = values.mean(dtype=float)
    slope = centred @ (values - mean)
    if not centred.any() or not slope:
        return None
    scale = centred @ centred / slope
    centre = curve.mean() - scale * mean
    if not _gives((curve - centre) / scale, values, rounding, np.abs(curve / scale).max()):
        return None
    shifted = abs(centre) > 100 * rounding * abs(scale)
    scaled = not np.isclose(scale, 1, rtol=100 * rounding)
    return Line(centre, scale, shifted, scaled)


def _line(column: Series, text: str, curve: np.ndarray, values: np.ndarray) -> Step | None:
    """Find ``(curve - centre) / scale``."""
    rounding = rounding_of(values, column)
    shown = text.format(column.name)
    of = CURVES[text]
    if text != "{}" and _gives(curve, values, rounding):
        return Step(
            (column.name,), shown, Rank.DEFINED, values, lambda x: of(_real(x), pt), curve=text
        )
    line = fit_line(curve, values, rounding)
    if line is None:
        return None
    centre, scale, shifted, scaled = line
    is_bool = column.numbers is not None and column.numbers.dtype == bool
    if len(np.unique(curve)) < 3 and (text != "{}" or (shifted and scaled and not is_bool)):
        return None
    near = functools.partial(np.isclose, rtol=100 * rounding, atol=100 * rounding * abs(scale))
    sds = curve.std(), curve.std(ddof=1)
    scales = [1, *sds, *(2 * sd for sd in sds), np.ptp(curve), curve.max(), curve.mean()]
    defined = (
        near(centre, [0, curve.mean(), np.median(curve), curve.min()]).any()
        and np.isclose(scale, scales, rtol=100 * rounding, atol=0).any()
    )
    counts = text == "{}" and values.dtype.kind in "iu" and near(centre, round(centre))

    def function(x: Any) -> Any:
        if counts and not scaled and "int" in x.dtype:
            return x - np.int64(round(centre))
        return (of(_real(x), pt) - np.float64(centre)) / np.float64(scale)

    rank = Rank.DEFINED if defined else Rank.FITTED
    return Step((column.name,), line.described(shown), rank, values, function, curve=text)


def _real(x: Any) -> Any:
    return x.astype("float64")


def _polynomial(column: Series, values: np.ndarray) -> Step | None:
    """Find a power of a centred column, or an orthogonal polynomial."""
    if not column.curves or column.curves[0][0] != "{}" or len(np.unique(values)) < 3:
        return None
    numbers = column.curves[0][1]
    for degree in range(2, min(MAX_DEGREE, len(column.labels) - 3) + 1):
        centre, scale = numbers.mean(), numbers.std()
        powers = np.vander((numbers - centre) / scale, degree + 1)
        weights = np.linalg.lstsq(powers, values.astype(float))[0]
        if _gives(powers @ weights, values, 1e-11):
            function = functools.partial(_horner, weights, centre, scale)
            text = f"a polynomial of degree {degree} in {column.name}"
            return Step((column.name,), text, Rank.FITTED, values, function)
    return None


def _horner(weights: Sequence[Any], centre: Any, scale: float, x: Any) -> Any:
    """Return a polynomial in ``(x - centre) / scale``, whose highest power comes first."""
    z = (_real(x) - centre) / np.float64(scale)
    return functools.reduce(lambda total, weight: total * z + weight, weights)


def lookup(column: Series, values: np.ndarray, labels: Sequence[Any] = ()) -> Step | None:
    """Return a vector as a value for each label of a column, if the rows show that it is one.

    `labels` are those of the dimension that the vector indexes.
    """
    table = values[np.unique(column.codes, return_index=True)[1]]
    if not np.array_equal(table[column.codes], values):
        return None
    inside = len(labels) and table.min() >= 0 and table.max() < len(labels)
    if inside and [str(labels[int(i)]) for i in table] == list(map(str, column.labels)):
        return column.lookup(values, Rank.DEFINED)
    repeats, counts = len(values) - len(table), np.unique(table, return_counts=True)[1]
    fractions = column.numbers is not None and (column.numbers % 1 != 0).any()
    marks = np.isin(table, (0, 1)).all() and table.sum() == 1
    # Codes of labels that never repeat could be those of any other column.
    if (counts.max() == 1 or marks) and repeats >= min(len(table), MIN_REPEATS):
        return column.lookup(values, Rank.NUMBER_CODES if fractions else Rank.CODES)
    return column.lookup(values, Rank.LOOKUP) if repeats >= MIN_REPEATS else None


def products(factors: Sequence[Step], values: np.ndarray) -> Iterator[Step]:
    """Yield the interactions of two columns that give a vector, simplest first."""
    if not np.isfinite(values).all():
        return
    pairs = [(a, b) for a, b in itertools.combinations(factors, 2) if a.columns != b.columns]
    rounding = 10 * rounding_of(values)
    for a, b in pairs:
        if _gives(a.values.astype(float) * b.values, values, rounding):
            text = f"{_bracketed(a)} * {_bracketed(b)}"
            yield Step((*a.columns, *b.columns), text, Rank.DEFINED, values, _times, (a, b))
    for a, b in pairs:
        if step := _shifted_product(a, b, values, rounding):
            yield step


def _times(a: Any, b: Any) -> Any:
    return _real(a) * _real(b)


def _bracketed(step: Step) -> str:
    return f"({step.text})" if " " in step.text else step.text


def _shifted_product(a: Step, b: Step, values: np.ndarray, rounding: float) -> Step | None:
    """Find the product of centred columns, or a product that is centred itself."""
    both = np.array([a.values, b.values], dtype=float)
    centres, scales = both.mean(axis=1), both.std(axis=1)
    if not (np.isfinite(both).all() and scales.all()):
        return None
    u, v = (both - centres[:, None]) / scales[:, None]
    terms = np.column_stack([np.ones(len(u)), u, v, u * v])
    weights, _, rank, _ = np.linalg.lstsq(terms, values.astype(float))
    if rank < 4 or not _gives(terms @ weights, values, rounding):
        return None
    # A cell that alone fixes a weight fits anything, and a sum of two columns is no interaction.
    cells = np.unique(terms, axis=0)
    leverage = (np.linalg.qr(cells)[0] ** 2).sum(axis=1)
    if leverage.max() > 1 - 1e-6 or abs(weights[3]) < 1e-6 * np.abs(weights).max():
        return None

    def function(*parts: Any) -> Any:
        u, v = ((_real(x) - c) / s for x, c, s in zip(parts, centres, scales, strict=True))
        return weights[0] + weights[1] * u + weights[2] * v + weights[3] * u * v

    text = f"{_bracketed(a)} * {_bracketed(b)}, centred or scaled"
    return Step((*a.columns, *b.columns), text, Rank.FITTED, values, function, (a, b))
