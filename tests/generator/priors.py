"""Random priors, each as a PyMC variable and as a SciPy distribution."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import stats

DEGREES = {"StudentT": 3, "Cauchy": 1}


@dataclass(frozen=True)
class Location:
    """A prior on the real line."""

    family: str
    centre: float
    scale: float

    @classmethod
    def random(cls, rng, truth, scale, heavy):
        """The truth lies up to five scales from the centre."""
        family = rng.choice([*DEGREES, "Laplace"]) if heavy else "Normal"
        offset = rng.uniform(-5, 5) if rng.random() < 0.5 else rng.uniform(-1, 1)
        return cls(str(family), truth + offset * scale, scale)

    def variable(self, name):
        degrees = (3,) if self.family == "StudentT" else ()
        keys = {"Cauchy": ("alpha", "beta"), "Laplace": ("mu", "b")}.get(self.family)
        given = dict(zip(keys or ("mu", "sigma"), (self.centre, self.scale), strict=True))
        return getattr(pm, self.family)(name, *degrees, **given)

    def logp(self, x):
        if self.family in DEGREES:
            return stats.t.logpdf(x, DEGREES[self.family], self.centre, self.scale)
        family = stats.norm if self.family == "Normal" else stats.laplace
        return family.logpdf(x, self.centre, self.scale)

    def mixing_logp(self, log_sd):
        """A heavy tail is a mixture of Normals. This is the density of the log of their sd."""
        variance = np.exp(2 * log_sd) / self.scale**2
        half = DEGREES.get(self.family, 0) / 2
        mixing = stats.invgamma(half, scale=half) if half else stats.expon(scale=2)
        return mixing.logpdf(variance) + np.log(2 * variance)


@dataclass(frozen=True)
class Scale:
    """A prior on a standard deviation."""

    family: str
    scale: float

    @classmethod
    def random(cls, rng, truth, width):
        """The prior's scale is `width`, or else a fifth of the truth."""
        family = rng.choice(["HalfCauchy", "HalfNormal", "Exponential", "LogNormal"])
        return cls(str(family), max(width, truth / 5))

    def variable(self, name):
        if self.family == "LogNormal":
            return pm.LogNormal(name, np.log(self.scale), 2)
        given = 1 / self.scale if self.family == "Exponential" else self.scale
        return getattr(pm, self.family)(name, given)

    def logp(self, log_sd):
        """The density of the log."""
        family = {
            "HalfCauchy": stats.halfcauchy(scale=self.scale),
            "HalfNormal": stats.halfnorm(scale=self.scale),
            "Exponential": stats.expon(scale=self.scale),
            "LogNormal": stats.lognorm(2, scale=self.scale),
        }[self.family]
        return family.logpdf(np.exp(log_sd)) + log_sd
