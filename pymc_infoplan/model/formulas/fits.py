"""A fit as Bambi returns it, in terms of the variables that PyMC sampled.

Bambi shifts each intercept back to uncentred predictors, and leaves out the standardised offsets
of group terms.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from pymc_infoplan.core.compat import as_result, group_of

CENTRED = "_centered"
"""Ends the name of the intercept that is sampled."""


@dataclass
class Translation:
    """Call it with a fit. One that is in those terms already passes unchanged."""

    intercepts: dict[str, Mapping[str, xr.DataArray]] = field(default_factory=dict)
    """For each centred intercept, the centres by which each coefficient is multiplied."""
    offsets: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each offset, the effect and the spread whose ratio it is."""
    parameters: list[str] = field(default_factory=list)
    """The Deterministics that only `pm.sample` itself keeps."""
    outcomes: dict[str, np.ndarray] = field(default_factory=dict)
    """For an outcome whose categories are numbers, the number for each of Bambi's codes."""

    def __call__(self, idata: Any) -> Any:
        names = ("posterior", "sample_stats", "observed_data", "constant_data")
        groups = {name: x for name in names if (x := group_of(idata, name)) is not None}
        if (fit := groups.get("posterior")) is None:
            return idata
        by_bambi = fit.attrs.get("modeling_interface") == "bambi"
        raw = not by_bambi and any(name in fit for name in self.parameters)
        found = {
            name: fit[effect] / fit[spread]
            for name, (effect, spread) in self.offsets.items()
            if effect in fit and spread in fit
        }
        for name, centres in self.intercepts.items():
            if all(
                x in fit and c.sizes.items() <= fit[x].sizes.items() for x, c in centres.items()
            ):
                shift = sum((fit[x] * c).sum(c.dims) for x, c in centres.items())
                found |= {name + CENTRED: fit[name] + (0 if raw else shift)} if name in fit else {}
        groups["posterior"] = fit.assign({x: found[x] for x in found if x not in fit})
        for name, numbers in self.outcomes.items():
            seen = groups.get("observed_data", xr.Dataset())
            if (by_bambi or raw) and name in seen and seen[name].max() < len(numbers):
                groups["observed_data"] = seen.assign(
                    {name: seen[name].copy(data=numbers[seen[name]])}
                )
        return as_result(groups)
