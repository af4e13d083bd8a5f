"""Cached machine code follows its source, and no state of the cache stops a kernel."""

import errno
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core.caching import IndexDataCacheFile, NullCache
from numba.core.dispatcher import Dispatcher

from pymc_infoplan.core.jit import cached_njit
from pymc_infoplan.core.kernel_cache import KernelCache

SOURCES = {
    "__init__.py": "",
    "unrelated.py": "SIZE = 1",
    "parts/__init__.py": "",
    "parts/constants.py": "OFFSET = 100",
    "parts/helpers.py": """
from pymc_infoplan.core.jit import njit
from . import constants

@njit(inline="always")
def shifted(x):
    return x + constants.OFFSET
""",
    "kernels.py": """
from pymc_infoplan.core.jit import cached_njit
from release.parts.helpers import shifted

@cached_njit
def kernel(x):
    return 2 * shifted(x)
""",
}


class Installation:
    """A small package, whose files can be replaced while its cache stays."""

    def __init__(self, folder):
        self.folder = folder
        for name, source in SOURCES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(source)

    def upgrade(self, name, old, new):
        (self.folder / name).write_text(SOURCES[name].replace(old, new))

    def run(self):
        """Import the package anew. Return the kernel's value at 1, and whether it was cached."""
        try:
            kernel = importlib.import_module("release.kernels").kernel
            return kernel(1), bool(kernel.stats.cache_hits)
        finally:
            for name in [x for x in sys.modules if x.split(".")[0] == "release"]:
                del sys.modules[name]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    installation = Installation(tmp_path / "release")
    monkeypatch.syspath_prepend(tmp_path)
    assert installation.run() == (202, False)
    return installation


@pytest.mark.parametrize(
    ("name", "old", "new", "value"),
    [
        ("kernels.py", "2 *", "30 *", 3030),
        ("parts/helpers.py", "x +", "-x +", 198),
        ("parts/constants.py", "100", "7", 16),
    ],
)
def test_a_change_anywhere_below_a_kernel_reaches_it(installed, name, old, new, value):
    installed.upgrade(name, old, new)
    assert installed.run() == (value, False)
    assert installed.run() == (value, True)


def test_other_changes_keep_the_cache(installed):
    installed.upgrade("unrelated.py", "1", "22")
    for source in installed.folder.rglob("*.py"):
        source.touch()
    assert installed.run() == (202, True)


@pytest.mark.parametrize("step", ["_save_index", "_save_data"])
def test_a_disk_that_fills_during_an_upgrade_leaves_no_old_code(installed, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    installed.upgrade("parts/constants.py", "100", "7")
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, step, full)
        assert installed.run() == (16, False)
    assert installed.run() == (16, False)
    assert installed.run() == (16, True)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_written_again(installed, tmp_path, suffix):
    [file] = (tmp_path / "cache").rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:40])
    assert installed.run() == (202, False)
    assert installed.run() == (202, True)


def test_kernels_compile_where_no_cache_can_be_written():
    nowhere = eval("lambda x: x + 1")  # it has no source file, and so no cache folder
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(nowhere, cache=True)
    assert cached_njit(nogil=True)(nowhere)(2) == 3


def test_no_function_of_the_library_has_numbas_own_cache():
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("pymc_infoplan")]
    compiled = [x for module in modules for x in vars(module).values() if isinstance(x, Dispatcher)]
    assert {type(x._cache) for x in compiled} == {KernelCache, NullCache}


def test_studies_run_as_python():
    done = subprocess.run(
        [sys.executable, "-m", "tests.core.without_jit"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
