"""Estimating a finished partition afresh.

A search is biased low: a leaf whose run was lucky is split and measured again, while an unlucky
one keeps its figure. That can cost a tenth of the evidence, and the ESS does not show it. So the
last evaluations go to the leaves in an order fixed beforehand, and only they make the answer. This
is plain stratified sampling, whose evidence is unbiased whatever the search did.
"""

import contextlib

import numpy as np

from pymc_infoplan.core.resampling import logsumexp, relative_weights
from pymc_infoplan.trees.nodes import Tree
from pymc_infoplan.trees.pool import Pool
from pymc_infoplan.trees.propagation import propagate
from pymc_infoplan.trees.runs import BaseSampler, Meter, OutOfBudget

BLOCK = 8192
"""Samples for one call of the base sampler."""

GOLDEN = (5**0.5 - 1) / 2
"""Its multiples cover the unit interval evenly, wherever they are stopped."""


def recount(
    searched: Tree,
    meter: Meter,
    base: BaseSampler,
    size: int,
    capacity: int,
    rng: np.random.Generator,
) -> tuple[Tree, Pool]:
    """Return the same boxes with estimates from fresh runs of `size`, and a pool of the samples.

    Every leaf gets one run, or `OutOfBudget` is raised. Further runs use up the meter. Half of them
    are shared out by tau, and half by its square root, in case the search underrated a leaf.
    """
    leaves = np.flatnonzero(searched.nodes["left"] == 0)
    tree = searched.emptied()
    nodes, pool = tree.room, Pool(tree, capacity, rng)

    def run(chosen: np.ndarray) -> None:
        distinct, which = np.unique(chosen, return_inverse=True)
        lower, upper = tree.boxes(distinct)
        runs = base(meter, lower[which], upper[which], size, rng)
        tree.add_runs(chosen, runs.log_sum, runs.log_square)
        # Of what `propagate` computes, the pool needs only this.
        means = nodes["log_sum"][leaves] - np.log(np.maximum(nodes["runs"][leaves], 1))
        nodes["log_evidence"][0] = logsumexp(means)
        pool.add(chosen, runs)

    before, block = meter.spent, max(BLOCK // size, 1)
    for start in range(0, len(leaves), block):
        run(leaves[start : start + block])
    cost, turn = (meter.spent - before) // len(leaves), 0

    tau = relative_weights(searched.nodes["log_tau"][leaves])[0]
    edges = (tau / tau.sum() + np.sqrt(tau) / np.sqrt(tau).sum()).cumsum() / 2
    with contextlib.suppress(OutOfBudget):
        while meter.left >= cost:
            turns = turn + np.arange(min(block, max(meter.left // (2 * cost), 1)))
            run(leaves[np.searchsorted(edges[:-1], turns * GOLDEN % 1, "right")])
            turn += len(turns)
    propagate(tree, None, size, 0.0)
    return tree, pool
