"""Choose the inputs that a score for predictions uses.

A run can teach at most the entropy of the side of a threshold on which an input lies. As a study
goes on, that vanishes except near the level set, which an even sample would miss. So a few
particles look at many inputs, and those in doubt get a higher chance and a lower weight.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_infoplan.capabilities import (
    Process,
    process_of,
)
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, blocks_of, length, take
from pymc_infoplan.criteria.predictions.inputs import Inputs, Sample, predicted, sampled
from pymc_infoplan.estimators.means import means_of
from pymc_infoplan.inference.belief import Belief

SCOUTED = 2048
"""How many inputs are looked at."""
SCOUTS, PROCESS_SCOUTS = 128, 16
"""How many particles look at them."""
BLOCK, PROCESS_BLOCK = 512, 64
EVEN = 1 / 6
"""Each input gets this share of the mean entropy on top of its own, as the scouts may be wrong."""


@dataclass(frozen=True, eq=False)
class _Survey:
    """What was found for some particles and inputs, which the scorers of one `ask` share."""

    inputs: Inputs
    sample: Sample
    entropies: np.ndarray


def focused(belief: Belief, inputs: Inputs, count: int, seed: int) -> tuple[Inputs, Sample]:
    """Return at most `count` of the inputs, whose weighted sum is unbiased, and their sample."""
    if inputs.threshold is None or length(inputs.columns) <= count:
        return inputs.some(count, seed)
    threshold = inputs.threshold
    kept = belief.memo.derived("survey", inputs, lambda: _surveyed(belief, inputs, threshold))
    many, first = kept.inputs, kept.sample
    sizes = many.weights * (kept.entropies + EVEN * (many.weights @ kept.entropies) + 1e-9)
    second = sampled(many.weights, sizes, count, seed)
    missing = 1 - (1 - first.missing[second.index]) * (1 - second.missing)
    few = replace(many, columns=take(many.columns, second.index), weights=second.weights)
    return few, Sample(first.index[second.index], second.weights, missing)


def _surveyed(belief: Belief, given: Inputs, threshold: float) -> _Survey:
    particles, seed = belief.particles, len(belief.history)
    (inputs, sample), process = (
        given.some(SCOUTED, seed),
        process_of(belief.problem, belief.history),
    )
    count, size = (SCOUTS, BLOCK) if process is None else (PROCESS_SCOUTS, PROCESS_BLOCK)
    scouts = systematic(particles.weights.ravel() / particles.chains, count, 0.5)
    points, above = np.asfortranarray(particles.flat[scouts]), np.empty(len(inputs.weights))
    for index in blocks_of(inputs.columns, size):
        block = take(inputs.columns, index)
        if process is not None:
            above[index] = _process_above(process, points, block, threshold)
        elif (predictive := predicted(belief, points, block)).invalid is None:
            above[index] = np.mean(means_of(predictive, count, seed)[:, 0] > threshold, axis=1)
        else:
            above[index] = 0.5
    return _Survey(inputs, sample, special.entr(above) + special.entr(1 - above))


def _process_above(
    process: Process, points: np.ndarray, inputs: Columns, threshold: float
) -> np.ndarray:
    """Return the chance that the function lies above the threshold; a half if that is unknown."""
    parts = [(x, np.diagonal(y, axis1=1, axis2=2)) for x, y in process.moments(points, [inputs])]
    mean, variance = (np.concatenate(x) for x in zip(*parts, strict=True))
    with np.errstate(all="ignore"):
        sd = np.sqrt(np.maximum(variance - process.noise(points, inputs), 1e-300))
        return np.nan_to_num(special.ndtr((mean - threshold) / sd), nan=0.5).mean(axis=0)
