"""Growing one tree: rounds of traversal, runs, refinement and propagation, within a budget."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_infoplan.trees import audit
from pymc_infoplan.trees.exploration import LOG_GAP, fit_density
from pymc_infoplan.trees.nodes import Tree
from pymc_infoplan.trees.pool import Pool
from pymc_infoplan.trees.propagation import propagate, shares
from pymc_infoplan.trees.recount import recount
from pymc_infoplan.trees.refinement import best_cuts
from pymc_infoplan.trees.runs import (
    BaseSampler,
    LogLikelihood,
    Meter,
    OutOfBudget,
    Runs,
    importance,
)
from pymc_infoplan.trees.traversal import traverse

MAX_NODES = 2**17 + 1
FEWEST_KEPT = 50_000
"""The pool holds this many samples, or four for each draw if that is more."""

SPLIT_BELOW = 0.5
"""A leaf is split on its next visit if its ESS is less than this share of its samples."""

SEARCH, SMC_SEARCH = 0.75, 0.5
"""The search's share of the budget. The recount needs more where one run in each leaf is dear."""

COOLING = 0.2
"""Over this last share of the search, delta falls to 0."""


@dataclass(frozen=True)
class TreeSettings:
    """How to grow a tree. `sample_tree` describes the fields."""

    draws: int
    evaluations: int
    base: BaseSampler = importance
    delta: float = 0.6
    beta: float = 0.01

    @property
    def run_size(self) -> int:
        """Samples in a run. Both this and the number of runs grow with the budget."""
        fewest = 32 if self.base is importance else 128
        return min(max(8 * round(math.sqrt(self.evaluations) / 56), fewest), 8192)


@dataclass(frozen=True)
class Chain:
    """What one tree found."""

    tree: Tree
    draws: np.ndarray
    """Equally weighted points of the cube, (draws, D); none if no point had any likelihood."""
    log_evidence: float
    log_searched: float
    """The log evidence as the search had it, before the recount."""
    ess: float
    strays: float
    """See `audit.stray_share`; NaN where that check was not made."""
    evaluations: int
    interrupted: bool


def grow(
    log_likelihood: LogLikelihood, dimensions: int, settings: TreeSettings, rng: np.random.Generator
) -> Chain:
    """Grow a tree until the evaluations are used up or the user interrupts."""
    budget, size = settings.evaluations, settings.run_size
    capacity = max(FEWEST_KEPT, 4 * settings.draws)
    tree = searched = Tree.plant(dimensions, min(budget // size + 1, MAX_NODES))
    pool = Pool(tree, capacity, rng)
    plain = settings.base is importance
    meter = Meter(log_likelihood, int(budget * (SEARCH if plain else SMC_SEARCH)))
    strays, interrupted = np.nan, False
    try:
        with contextlib.suppress(OutOfBudget):
            _search(tree, pool, meter, settings, rng)
        propagate(tree, None, size, 0.0)
        meter.limit = budget - (min(budget // 25, 50 * audit.WALKERS) if plain else 0)
        # Importance runs shrink, so that one in each leaf takes at most an eighth of what is left.
        fresh_size = min(max(meter.left // (4 * (tree.size + 1)), 1), 64) if plain else size
        if pool.size:
            with contextlib.suppress(OutOfBudget):
                fresh = recount(searched, meter, settings.base, fresh_size, capacity, rng)
                tree, pool = fresh if fresh[1].size else (tree, pool)
        if pool.size and plain:
            meter.limit = budget
            starts = pool.draw(audit.WALKERS)
            strays = audit.stray_share(searched, starts, meter, size, meter.left, rng)
    except KeyboardInterrupt:
        interrupted = True
    propagate(tree, None, size, 0.0)
    log_evidence = float(tree.room["log_evidence"][0])
    if not pool.size or log_evidence == -math.inf:
        nothing = np.empty((0, dimensions))
        return Chain(tree, nothing, -np.inf, -np.inf, 0, strays, meter.spent, interrupted)
    log_square = special.logsumexp(2 * shares(tree)[0] + tree.nodes["log_square"])
    ess = math.exp(2 * log_evidence - log_square)
    draws = pool.draw(settings.draws)
    log_searched = float(searched.room["log_evidence"][0])
    return Chain(tree, draws, log_evidence, log_searched, ess, strays, meter.spent, interrupted)


def _search(
    tree: Tree, pool: Pool, meter: Meter, settings: TreeSettings, rng: np.random.Generator
) -> None:
    size = cost = settings.run_size
    log_threshold = -math.inf
    while (affordable := meter.left // cost) > 0:
        delta = settings.delta * min(meter.left / (COOLING * meter.limit), 1.0)
        # Runs go to the likelihood several at a time, but few enough to learn from each other.
        count = max(min(settings.evaluations // (300 * cost), 16, tree.size, affordable - 1), 1)
        grown = tree.size
        leaves = traverse(tree, count, delta, settings.beta, may_split=affordable > 1)

        before = meter.spent
        lower, upper = tree.boxes(leaves)
        try:
            runs = settings.base(meter, lower, upper, size, rng)
        except (OutOfBudget, KeyboardInterrupt):
            tree.shrink(grown)
            raise
        cost = (meter.spent - before) // len(leaves)
        _record(tree, leaves, runs)
        _plan_cuts(tree, leaves, runs, lower, upper)
        propagate(tree, leaves, size, log_threshold)
        pool.add(leaves, runs)

        # A new threshold changes every leaf's promise, so small changes are let pass.
        wanted = float(tree.room["log_evidence"][0]) - LOG_GAP
        if delta > 0 and wanted > -math.inf and abs(wanted - log_threshold) > 0.5:
            log_threshold = wanted
            propagate(tree, None, size, log_threshold)


def _record(tree: Tree, leaves: np.ndarray, runs: Runs) -> None:
    """Add runs to the sums of the leaves (R,) that they were made in."""
    nodes = tree.room
    log_volume = nodes["log_volume"][leaves]
    centre, spread = fit_density(runs.log_estimates)
    fitted = ~np.isnan(centre)
    tree.add_runs(leaves, runs.log_sum, runs.log_square)
    np.add.at(nodes["fits"], leaves, fitted)
    np.add.at(nodes["centres"], leaves[fitted], (centre + log_volume)[fitted])
    np.add.at(nodes["spreads"], leaves[fitted], spread[fitted])


def _plan_cuts(
    tree: Tree, leaves: np.ndarray, runs: Runs, lower: np.ndarray, upper: np.ndarray
) -> None:
    """Give a cut to each of the leaves (R,) whose weights are uneven, from its latest run."""
    nodes = tree.room[leaves]
    log_samples = np.log(SPLIT_BELOW * nodes["runs"] * runs.log_weights.shape[1])
    uneven = 2 * nodes["log_sum"] < nodes["log_square"] + log_samples
    rows = np.flatnonzero(uneven & (runs.log_sum > -np.inf) & (nodes["left"] == 0))
    if len(rows):
        axis, fraction = best_cuts(
            runs.points[rows], runs.log_weights[rows], lower[rows], upper[rows]
        )
        tree.room["axis"][leaves[rows]] = axis
        tree.room["fraction"][leaves[rows]] = fraction
        tree.room["cut"][leaves[rows]] = lower[rows, axis] + fraction * (upper - lower)[rows, axis]
