"""Calls into PyMC that compile with PyTensor's default backend, which is Numba from PyMC 6 on.

That backend fails under ``NUMBA_DISABLE_JIT``, and when its own cache folder is full.
"""

import errno
from collections.abc import Callable
from typing import TypeVar

import numba
import pytensor

T = TypeVar("T")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def with_working_backend(call: Callable[[], T]) -> T:
    """Return the result of a call, which is made again with no cache if there is no room for it."""
    if numba.config.DISABLE_JIT and pytensor.config.linker in ("auto", "numba"):
        with pytensor.config.change_flags(linker="cvm"):
            return call()
    try:
        return call()
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
    with pytensor.config.change_flags(numba__cache=False):
        return call()
