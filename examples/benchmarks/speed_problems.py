"""Four problems of 100 designs each, in PyMC and in Pyro, with their exact information."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy import special, stats
from scipy.stats import qmc


@dataclass(frozen=True)
class Case:
    """Latents are standard Normal. `in_pyro` maps (theta, design) tensors to a distribution."""

    name: str
    latents: int
    designs: np.ndarray
    in_pymc: Callable[[Any, Any], Any]
    in_pyro: Callable[[Any, Any], Any]
    exact: Callable[[np.ndarray], float]

    def model(self) -> pm.Model:
        with pm.Model() as model:
            pm.Normal("theta", shape=self.latents)
        return model

    def likelihood(self, model: pm.Model, x: Any) -> Any:
        return self.in_pymc(model["theta"], x)


def _entropy_gap(means: np.ndarray, weights: np.ndarray, noise: Callable) -> float:
    """Return H(mean + noise) - H(noise), by convolution on a fine grid."""
    step = 0.005
    masses = np.bincount(np.round((means - means.min()) / step).astype(int), weights)
    kernel = noise(np.arange(-25, 25, step)) * step
    return float(special.entr(np.convolve(masses, kernel)).sum() - special.entr(kernel).sum())


def _intensity(theta: Any, x: Any, log: Callable) -> Any:
    first = (theta[..., 0] - x[..., 0]) ** 2 + (theta[..., 1] - x[..., 1]) ** 2
    second = (theta[..., 2] - x[..., 0]) ** 2 + (theta[..., 3] - x[..., 1]) ** 2
    return log(0.1 + 1 / (1e-4 + first) + 1 / (1e-4 + second))


def cases() -> list[Case]:
    import pyro.distributions as dist
    import torch

    rng = np.random.default_rng(0)
    sobol = stats.norm.ppf(qmc.Sobol(4, rng=0).random_base2(20))
    z = np.linspace(-7, 7, 20001)
    weights = special.softmax(-0.5 * z**2)

    def binary(x: np.ndarray) -> float:
        p = special.expit(np.linalg.norm(x) * z)
        mean = np.array([p, 1 - p]) @ weights
        return float(special.entr(mean).sum() - (special.entr(p) + special.entr(1 - p)) @ weights)

    def contaminated(e: np.ndarray) -> np.ndarray:
        return 0.9 * stats.norm.pdf(e, 0, 0.5) + 0.1 * stats.norm.pdf(e, 0, 3)

    def mixture_in_pyro(theta: Any, x: Any) -> Any:
        mean = (theta * x).sum(-1, keepdim=True)
        which = dist.Categorical(torch.tensor([0.9, 0.1]).expand(*mean.shape[:-1], 2))
        return dist.MixtureSameFamily(which, dist.Normal(mean, torch.tensor([0.5, 3.0])))

    return [
        Case(
            "location finding",
            4,
            rng.normal(size=(100, 2)),
            lambda theta, x: pm.Normal.dist(_intensity(theta, x, pm.math.log), 0.5),
            lambda theta, x: dist.Normal(_intensity(theta, x, torch.log), 0.5),
            lambda x: _entropy_gap(
                _intensity(sobol, x, np.log),
                np.full(len(sobol), 1 / len(sobol)),
                stats.norm(0, 0.5).pdf,
            ),
        ),
        Case(
            "binary outcome",
            3,
            rng.normal(size=(100, 3)),
            lambda theta, x: pm.Bernoulli.dist(logit_p=x @ theta),
            lambda theta, x: dist.Bernoulli(logits=(theta * x).sum(-1)),
            binary,
        ),
        Case(
            "8-vector Normal",
            3,
            0.5 * rng.normal(size=(100, 8, 3)),
            lambda theta, x: pm.Normal.dist(x @ theta, 1),
            lambda theta, x: dist.Normal(theta @ x.reshape(8, 3).T, 1).to_event(1),
            lambda x: float(np.linalg.slogdet(np.eye(3) + x.T @ x)[1] / 2),
        ),
        Case(
            "Mixture, general path",
            3,
            rng.normal(size=(100, 3)),
            lambda theta, x: pm.NormalMixture.dist([0.9, 0.1], x @ theta, [0.5, 3.0]),
            mixture_in_pyro,
            lambda x: _entropy_gap(np.linalg.norm(x) * z, weights, contaminated),
        ),
    ]
