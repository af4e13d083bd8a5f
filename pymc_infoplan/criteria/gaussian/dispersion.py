"""What runs teach about a noise's size or shape, which a Fisher matrix overrates.

A Fisher matrix says what a run teaches about the noise when the outcome's mean is known. A run that
has to find that mean too teaches nothing about the noise: there is no degree of freedom left. So
where an outcome of Y numbers has more than Y directions, the Y leading ones are taken for its mean.
The others keep the share 1 - h of their information, where h is the leverage of the mean in the
finished design. Summed over the runs, that gives the residual degrees of freedom, as in REML.
"""

import numpy as np


def recounted(
    rows: np.ndarray, size: int, before: np.ndarray, after: np.ndarray | None
) -> np.ndarray:
    """Return Fisher factors (S, D, r, A) with what they say about the noise scaled down.

    `size` is Y. The covariances' roots (S, D, D) are those `before` and `after` the design. Without
    the second, each run is a design of its own.
    """
    if rows.shape[2] <= size:
        return rows
    each = np.moveaxis(rows, 3, 1)
    white = before.mT[:, None] @ each
    values, axes = np.linalg.eigh(white.mT @ white)
    each = each @ axes
    if after is None:
        leverages = 1 - 1 / (1 + np.maximum(values[..., -size:], 0))
    else:
        leverages = np.sum((after.mT[:, None] @ each[..., -size:]) ** 2, axis=2)
    each[..., :-size] *= np.sqrt(np.maximum(1 - leverages.mean(axis=2), 0))[..., None, None]
    return np.ascontiguousarray(np.moveaxis(each, 1, 3))
