"""Posterior moments and evidence by quadrature, with NumPy and SciPy alone."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special


@dataclass(frozen=True)
class Exact:
    mean: np.ndarray
    sd: np.ndarray
    log_evidence: float


def _mesh(axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def summed(log_masses, means, variances=0.0):
    """The moments of a mixture over nodes, and its total mass."""
    weights = special.softmax(log_masses)
    mean = weights @ means
    sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
    return Exact(mean, sd, float(special.logsumexp(log_masses)))


def over_box(conditional, centre, reach=16.0):
    """Integrate over up to three logs of scales, on a grid that closes in on the mass.

    ``conditional(nodes)`` gives each node's log density, and the means and variances given it.
    """
    low, high = np.array(centre) - reach, np.array(centre) + reach
    for count in {1: (400, 800), 2: (80, 160), 3: (40, 64)}[len(centre)]:
        steps = (high - low) / (count - 1)
        nodes = _mesh([np.linspace(*ends, count) for ends in zip(low, high, strict=True)])
        logp, means, variances = conditional(nodes)
        held = nodes[logp > logp.max() - 18]
        low, high = held.min(axis=0) - steps, held.max(axis=0) + steps
    return summed(logp + np.log(steps).sum(), means, variances)


def linear_gaussian(x, y, prior_mean, prior_variances, noise):
    """For each of G settings: the log evidence of a linear model, its mean and its covariance.

    `prior_variances` is (G, d) and `noise` is (G,).
    """
    scales = np.sqrt(prior_variances)
    # The singular values of the scaled design stay exact where a precision matrix would not.
    q, r = np.linalg.qr(x)
    residual = y - x @ prior_mean
    inside = q.T @ residual
    u, s, vt = np.linalg.svd(r * scales[:, None] / noise[:, None, None], full_matrices=False)
    along = np.einsum("gij,i->gj", u, inside) / noise[:, None]
    squares = np.sum((residual - q @ inside) ** 2) / noise**2 + np.sum(along**2 / (1 + s**2), 1)
    logp = -0.5 * (squares + np.log1p(s**2).sum(axis=1) + len(y) * np.log(2 * np.pi * noise**2))
    basis = vt.mT * scales[..., None]
    mean = prior_mean + np.einsum("gij,gj->gi", basis, along * s / (1 + s**2))
    return logp, mean, (basis / (1 + s**2)[:, None]) @ basis.mT


def around_mode(logp, start, factor):
    """Integrate a log density of up to three numbers, on a grid that widens away from its mode.

    `factor` is a rough Cholesky factor of the covariance, which the first passes improve.
    """
    size = len(start)
    found = optimize.minimize(
        lambda z: -logp((start + factor @ z)[None])[0], np.zeros(size), method="Nelder-Mead"
    )
    centre = start + factor @ found.x
    count = {1: 2001, 2: 301, 3: 71}[size]
    for reach in (11, 7, 6, 6):
        axis = np.linspace(-reach, reach, count)
        mesh = _mesh([axis] * size)
        nodes = centre + 0.5 * np.sinh(mesh) @ factor.T
        volumes = np.log(0.5 * np.cosh(mesh) * (axis[1] - axis[0])).sum(axis=1)
        masses = logp(nodes) + volumes + np.linalg.slogdet(factor)[1]
        exact = summed(masses, nodes)
        spread = (nodes - exact.mean).T * special.softmax(masses) @ (nodes - exact.mean)
        centre, factor = exact.mean, np.linalg.cholesky(spread + 1e-4 * factor @ factor.T)
    return exact
