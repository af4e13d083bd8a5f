"""Compile with Numba, and keep the machine code on disk where there is a place for it.

Numba compiles a function when it is first called, for the types that it then gets. A kernel that a
study may first call late, as in its first move, is `declared` with those types, so that `load` can
compile it beforehand.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

import numba
from numba import types


def cached_njit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Like ``numba.njit(cache=True)``, but each process compiles anew if no folder is writable.

    The function releases the GIL, and divides by zero as NumPy does.
    """
    if function is None:
        return partial(cached_njit, **options)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # "cannot cache function: no locator available"
        return numba.njit(function, **options)


class Kernels(Enum):
    """The kernels that serve one kind of work, in which the data decide which of them run."""

    SCORES = auto()
    PREDICTIONS = auto()
    MOVES = auto()


_DECLARED: dict[Kernels, list[tuple[Any, tuple[Any, ...]]]] = defaultdict(list)

FLAG, INTEGER = types.boolean, types.int64


def _arrays(dtype: Any) -> Callable[..., tuple[Any, ...]]:
    return lambda *ranks: tuple(types.Array(dtype, rank, "C") for rank in ranks)


doubles, singles, integers, flags = map(_arrays, (types.float64, types.float32, INTEGER, FLAG))
"""Each gives the types of writable, contiguous arrays with these numbers of axes."""


def declared(group: Kernels, *arguments: Any) -> Callable[[Any], Any]:
    """Decorate a compiled function with the types of its arguments; once for each set of them."""

    def register(kernel: Any) -> Any:
        if not numba.config.DISABLE_JIT:
            _DECLARED[group].append((kernel, arguments))
        return kernel

    return register


def loaded(group: Kernels) -> list[bool]:
    """Return whether each kernel of a group has its machine code in this process."""
    return [arguments in kernel.overloads for kernel, arguments in _DECLARED[group]]


def load(group: Kernels, advance: Callable[[float], None]) -> None:
    """Compile a group's kernels, or read them from disk. `advance` gets shares that sum to one."""
    for kernel, arguments in _DECLARED[group]:
        kernel.compile(arguments)
        advance(1 / len(_DECLARED[group]))
