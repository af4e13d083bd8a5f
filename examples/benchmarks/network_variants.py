"""Ways for a gene network to allow for what it leaves out, for the replays of recorded data."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import pymc_infoplan as ip


@dataclass(frozen=True)
class Variant:
    """Options of the network, and two remedies that need none."""

    options: dict[str, object] = field(default_factory=dict)
    heavy_tails: bool = False
    observe_every: int | None = None

    def levels(self, levels: pd.DataFrame, first: pd.DataFrame) -> pd.DataFrame:
        """Return the levels to model, given the observational rows that a study starts with.

        Noise that is Normal after an arcsinh has heavy tails before it. A level of 0 stays 0.
        """
        if not self.heavy_tails:
            return levels
        mean, sd = first.mean(), first.std()
        return sd * (np.arcsinh((levels - mean) / sd) + np.arcsinh(mean / sd))

    def must_observe(self, step: int) -> bool:
        """Return whether this step, counted from 1, is kept for an observational run."""
        return self.observe_every is not None and step % self.observe_every == 0


SHIFTS = {"prior": ip.NetworkPrior(shift_sd=1)}
VARIANTS = {
    "default": Variant(),
    "drug-shift": Variant({"drug_effect": "shift"}),
    "shifts": Variant(SHIFTS),
    "both": Variant({"drug_effect": "shift", **SHIFTS}),
    "tails": Variant(heavy_tails=True),
    "observe": Variant(observe_every=4),
}
