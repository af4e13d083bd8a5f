"""What the Gaussian approximation misses about a target that is not linear in the latents.

A maximum, a ratio or an absolute value has less entropy than its linearisations have, since
different latents give it the same value. The particles show by how much. Runs remove that error
from the posterior as far as they narrow it, and so it passes into their information.
"""

from collections.abc import Callable

import numpy as np
from scipy import stats

from pymc_infoplan.inference.gaussian import Neighbourhood

ENTROPY_BIAS = 0.05
"""By how much the spacings of the particles may misjudge an entropy."""
LEAST_GAIN = 0.01


def missed_share(
    target: Callable[[np.ndarray], np.ndarray],
    around: Neighbourhood,
    before: np.ndarray,
    after: np.ndarray,
) -> tuple[float, float]:
    """Return the share to add to the gain about one number, between two roots (S, D, D).

    The first figure is the part that noise cannot explain, and the second the size of the whole.
    """
    frame, slopes = around.frame, around.jacobian(target)
    roots = around.roots, before, after, frame.root
    sds = np.array([np.linalg.norm(slopes @ root, axis=(1, 2)) for root in roots])
    if not (logs := np.log(sds[:, sds.all(axis=0)])).size:
        return 0.0, 0.0
    at_first, at_start, at_end, overall = logs.mean(axis=1)
    if (gain := at_start - at_end) < LEAST_GAIN:
        return 0.0, 0.0
    points = frame.belief.particles.resampled(np.random.default_rng(0)).reshape(-1, frame.size)
    with np.errstate(divide="ignore"):
        entropy = stats.differential_entropy(target(points)[:, 0])
    if not np.isfinite(entropy):  # many particles share one value
        return -1.0, 1.0
    # A fold shows under both the draws' own covariances and the frame's; a curved ridge under one.
    error = min(entropy - stats.norm.entropy() - np.array([at_first, overall]), key=abs)
    noise = 4 * (logs[-1].var() / logs.shape[1] + 2 / len(points)) + ENTROPY_BIAS**2
    clear = np.sign(error) * np.sqrt(max(error**2 - noise, 0))
    left = np.exp(2 * (np.array([at_start, at_end]) - at_first))
    share, whole = np.clip(np.array([clear, abs(error)]) * (left[0] - left[1]) / gain, -1, 1)
    return float(share), float(whole)
