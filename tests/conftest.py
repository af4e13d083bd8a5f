"""Keep Python's and PyTensor's bookkeeping from taking much of the suite's time."""

import gc

import pytensor
import pytest

pytensor.config.traceback__limit = 0  # or every variable records where it was made


@pytest.fixture(autouse=True)
def young_objects_only():
    """Spare the garbage collector the million objects of imports and of earlier tests."""
    gc.collect()
    gc.freeze()
