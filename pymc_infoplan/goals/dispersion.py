"""What the Gaussian approximation overrates about a noise's size or shape.

A Fisher matrix says what a run teaches about the noise when the outcome's mean is known. One run
that has to find that mean too teaches nothing about it: there is no degree of freedom left. So an
outcome of Y numbers, whose matrix has more than Y directions, is recounted. Its Y leading
directions stay, and the others keep the share 1 / (1 + h) of their information, where h is the Y-th
leverage. That errs on the low side, and the gap between the two counts is the doubt.
"""

import numpy as np

from pymc_infoplan.core.runs import distinct
from pymc_infoplan.goals.gaussian import SIGNS, Covariances
from pymc_infoplan.goals.joint import Actions

DRAWS, MAX_RUNS = 8, 192


def overrated_share(covariances: Covariances, actions: Actions) -> float:
    """Return the share of the runs' Gaussian figure that rests on knowing their means."""
    start = covariances.some(slice(DRAWS))
    if start.around.always_normal or len(actions) > MAX_RUNS:
        return 0.0
    runs = []
    for columns, repeats in distinct(actions):
        rows = start.rows(columns)
        size = min(x.size for x in start.around.frame.examples.values())
        runs += [(rows[..., i], size) for i in np.repeat(np.arange(len(repeats)), repeats)]
    if all(rows.shape[2] <= size for rows, size in runs):
        return 0.0
    later, recounted = start, np.zeros(start.roots.shape[:2])
    for rows, size in runs:
        white = later.roots[0].mT @ rows
        leverages, axes = np.linalg.eigh(white.mT @ white)
        scales = np.ones(leverages.shape)
        scales[:, :-size] = (1 + leverages[:, -min(size, rows.shape[2]), None].clip(0)) ** -0.5
        later, gains = later.after_rows(rows @ axes * scales[:, None])
        recounted += gains
    plain = start.after_rows(np.concatenate([rows for rows, _ in runs], axis=2))[1]
    low, high = (SIGNS[: len(gains)] @ gains.mean(axis=1) for gains in (recounted, plain))
    return float(np.clip(1 - low / max(high, 1e-12), 0, 1)) if high > 1e-3 else 0.0
