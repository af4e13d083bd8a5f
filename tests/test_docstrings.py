"""The examples in the docstrings, which the API page shows, give what they say.

Each starts from the names that the example of `Planner` leaves, and a member's also from those of
its class. Each has a planner of its own.
"""

import doctest
import functools
import importlib
import pkgutil

import matplotlib
import pytest
from matplotlib import pyplot

import pymc_infoplan as ip

matplotlib.use("Agg")

FIRST = "pymc_infoplan.planner.Planner"
EXAMPLES = {
    test.name: test
    for module in pkgutil.walk_packages(ip.__path__, "pymc_infoplan.")
    for test in doctest.DocTestFinder().find(importlib.import_module(module.name))
    if test.examples
}


@functools.cache
def names_after(name):
    test, owner, report = EXAMPLES[name], name.rpartition(".")[0], []
    names = {} if name == FIRST else names_after(owner if owner in EXAMPLES else FIRST)
    test.globs = names and names | {"planner": names["planner"].copy()}
    failed, _ = doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
    assert not failed, "".join(report)
    return test.globs


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    assert not any(example.options.get(doctest.SKIP) for example in EXAMPLES[name].examples)
    monkeypatch.chdir(tmp_path)
    names_after(name)
    pyplot.close("all")
