"""The information of several runs together, estimated on the present particles.

The runs' outcomes count as one long outcome. That serves up to a few nats, beyond which a single
particle takes most of the weight.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_infoplan.core.runs import distinct, take
from pymc_infoplan.eig.estimate import Estimate
from pymc_infoplan.eig.joint import Joint
from pymc_infoplan.eig.predictive import Predictive
from pymc_infoplan.goals.target import bins_of, too_coarse
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.problem import Target
from pymc_infoplan.smc.particles import merge_copies

Actions = Sequence[Mapping[str, Any]]

MAX_RUNS = 64
MAX_SATURATION = 0.1


def jointly(belief: Belief, actions: Actions) -> tuple[Predictive, np.ndarray] | None:
    """Return the runs' joint predictive and the particles' weights (C, n), if there is one."""
    problem, points = belief.problem, np.asfortranarray(belief.particles.flat)
    if not problem.memoryless or len(actions) > MAX_RUNS:
        return None
    runs: list[Predictive] = []
    for columns, repeats in distinct(actions):
        for place, count in enumerate(repeats):
            one = take(columns, slice(place, place + 1))
            runs += [*problem.predict(points, belief.history, one, whole=True).separated()] * int(
                count
            )
    predictive, weights = runs[0] if len(runs) == 1 else Joint(runs), belief.particles.weights
    if belief.settings.estimator.pools and not problem.discrete:
        weights = merge_copies(points, weights)
    if predictive.invalid is not None and predictive.invalid[0, weights.ravel() > 0].any():
        return None
    return predictive, weights


def joint_information(
    belief: Belief, target: Target | None, actions: Actions, seed: int, effort: float = 1
) -> Estimate | None:
    """Return the runs' information about the target, or None if the particles cannot show it."""
    if (found := jointly(belief, actions)) is None:
        return None
    bins = None if target is None else bins_of(target, belief.particles.flat, found[1])
    if target is not None and bins is None:
        return None
    estimate = belief.settings.estimator.scaled(effort).estimate(*found, seed, bins)
    if target is not None and bins is not None:
        estimate.saturation[:] = too_coarse(estimate, target, bins)
    return estimate if estimate.saturation[0] < MAX_SATURATION and estimate.se[0] < np.inf else None
