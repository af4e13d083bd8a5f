"""The models of the saved studies `format2-guess*.nc` and `format2-bambi-*.nc`.

The release that wrote format 2 made those files, which must never be written again.
"""

import numpy as np
import pandas as pd
import pymc as pm

ROWS = pd.DataFrame(
    {
        "dose": np.resize([1.0, 2.0], 12),
        "hour": np.arange(1.0, 13),
        "floor": -6.0,
        "cured": pd.Series(np.resize([True, False, False], 12), dtype=object),
        "status": np.resize(["none", "none", "right"], 12),
        "y": np.sin(np.arange(12)),
    }
)

FORMULAS = {
    "terms": ("y ~ scale(hour) + bs(hour, df=4):dose", "gaussian"),
    "powers": ("y ~ 0 + poly(dose, 2, raw=True)", "gaussian"),
    "bound": ("truncated(y, floor, 9) ~ hour", "gaussian"),
    "labels": ("cured ~ hour", "bernoulli"),
    "censored": ("censored(y, status) ~ hour", "gaussian"),
}


def two_doses():
    """Its rows cannot tell this logarithm from the line dose - 1."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * np.log2(ROWS.dose.to_numpy()), 1, observed=ROWS.y)
    return model


def formula_model(name):
    import bambi as bmb

    formula, family = FORMULAS[name]
    return bmb.Model(formula, ROWS.copy(), family)
