"""Compile with Numba, and keep the machine code on disk where there is a place for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba


def cached_njit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Like ``numba.njit(cache=True)``, but each process compiles anew if no folder is writable.

    The function releases the GIL, and divides by zero as NumPy does.
    """
    if function is None:
        return partial(cached_njit, **options)
    options = {"nogil": True, "error_model": "numpy"} | options
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # "cannot cache function: no locator available"
        return numba.njit(function, **options)
