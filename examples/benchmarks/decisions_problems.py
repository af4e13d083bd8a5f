"""Decision problems whose values of information are known without the library."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats


def gain_of(mean, sd):
    """E max(0, m) - max(0, E m), for a Normal posterior mean m."""
    z = np.abs(mean) / sd
    return sd * (stats.norm.pdf(z) - z * stats.norm.sf(z))


def two_normals():
    """The example of the R package voi. An action is the mean of n readings of p1."""
    with pm.Model(coords={"choice": ["stay", "switch"]}) as model:
        n = pm.Data("n", np.zeros(0))
        p1, p2 = pm.Normal("p1", 1, 1), pm.Normal("p2", 0, 2)
        pm.Deterministic("utility", pt.stack([0, p1 - p2]), dims="choice")
        pm.Normal("y", p1, n**-0.5, observed=np.zeros(0))
    return model


def two_normals_value(n):
    return gain_of(1, np.sqrt(np.asarray(n) / (np.asarray(n) + 1)))


def ades_gain(control, treated, quality, side):
    return (control - treated) * (1_125_000 * (1 - quality) + 200_000) - 175_000 * side - 15_000


def ades():
    """Ades, Lu and Claxton (2004): treat or not, with three studies that could be run."""
    with pm.Model(coords={"choice": ["standard", "treat"]}) as model:
        control, side = pm.Beta("control", 15, 85), pm.Beta("side", 3, 9)
        effect = pm.Normal("effect", -1.5, np.sqrt(1 / 3))
        treated = pm.Deterministic("treated", pt.sigmoid(pm.math.logit(control) + effect))
        quality = pm.Normal("quality", 0.6, np.sqrt(1 / 6))
        gain = ades_gain(control, treated, pt.sigmoid(quality), side)
        pm.Deterministic("utility", pt.stack([0, gain]), dims="choice")
    return model


def ades_studies(model, **action):
    return {
        "side effects": pm.Binomial.dist(60, model["side"]),
        "quality of life": pm.Normal.dist(model["quality"], np.sqrt(1 / 50)),
        "trial": pm.Binomial.dist(200, pt.stack([model["control"], model["treated"]])),
    }


def ades_values(count=600):
    """The three studies' values, and that of perfect information, by quadrature over quantiles."""
    u = (np.arange(count) + 0.5) / count
    z = stats.norm.ppf(u)
    control = stats.beta.ppf(u, 15, 85)[:, None]
    treated = special.expit(special.logit(control) - 1.5 + z * np.sqrt(1 / 3))
    quality, averted = special.expit(0.6 + z * np.sqrt(1 / 6)), np.mean(control - treated)
    now = max(ades_gain(averted, 0, quality.mean(), 0.25), 0)

    cases = np.arange(61)
    after = np.maximum(ades_gain(averted, 0, quality.mean(), (3 + cases) / 72), 0)
    side = stats.betabinom.pmf(cases, 60, 3, 9) @ after

    later = special.expit(0.6 + z[:, None] * np.sqrt(1 / 6 - 1 / 56) + z * np.sqrt(1 / 56))
    reading = np.maximum(ades_gain(averted, 0, later.mean(axis=1), 0.25), 0).mean()

    gains = ades_gain(control, treated, quality.mean(), 0.25)
    first = stats.binom.pmf(np.arange(201), 200, control)
    second = np.array(
        [gains[i] @ stats.binom.pmf(np.arange(201), 200, p[:, None]) for i, p in enumerate(treated)]
    )
    trial = np.maximum(first.T @ second / count**2, 0).sum()

    # The gain is linear in the side effects, whose Beta has a closed partial mean.
    rest = ades_gain(control[2::5, :, None], treated[2::5, 2::5, None], quality[2::5], 0)
    edge = np.clip(rest / 175_000, 0, 1)
    perfect = np.mean(rest * special.betainc(3, 9, edge) - 43_750 * special.betainc(4, 9, edge))
    return np.array([side, reading, trial]) - now, perfect - now


def surface(mean, covariance, noise):
    """A Normal vector of settings' means, each of which is its own utility and can be measured."""
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(np.abs(values)))[:, values > 1e-8 * values.max()]
    with pm.Model() as model:
        setting = pm.Data("setting", np.zeros(0, int))
        utility = pm.Deterministic("utility", mean + root @ pm.Normal("z", shape=root.shape[1]))
        pm.Normal("y", utility[setting], noise, observed=np.zeros(0))
    return model


def surface_value(mean, covariance, noise, settings):
    """The value of measuring these settings, from exact Normal posterior means."""
    settings, counts = np.unique(settings, return_counts=True)
    spread = covariance[np.ix_(settings, settings)] + np.diag(noise**2 / counts)
    slopes = np.linalg.solve(np.linalg.cholesky(spread), covariance[settings])
    z = stats.qmc.MultivariateNormalQMC(np.zeros(len(settings)), rng=0).random(2**14)
    return (mean + z @ slopes).max(axis=1).mean() - mean.max()


def curve(count):
    """The mean and covariance of a smooth curve with a broad peak."""
    x = np.linspace(0, 1, count)
    return -2 * (x - 0.4) ** 2, np.exp(-0.5 * (x[:, None] - x) ** 2 / 0.15**2)
