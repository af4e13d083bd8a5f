import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import planner


def curve_model():
    with pm.Model() as model:
        slope = pm.Normal("slope")
        pm.Deterministic("curve", slope * np.linspace(0, 1, 2000))
        pm.Deterministic("ends", slope * np.array([-1, 1]))
        pm.Deterministic("draw", 2 * slope)
        pm.Normal("y", slope * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    return model


@pytest.mark.parametrize("rivals", [False, True])
def test_autosave_leaves_out_a_large_deterministic_and_loses_nothing(rivals, tmp_path):
    path, model, curve = tmp_path / "study.nc", curve_model(), "curve"
    if rivals:
        with pm.Model() as flat:
            pm.Normal("y", pm.Normal("level"), observed=np.zeros(0))
        model, curve = ip.compare_models({"line": model, "flat": flat}), "line::curve"
    study = planner(model, {"x": [1.0]}, path=path, draws=250)
    study.tell({"x": 1.0}, 0.5)
    whole, saved = study.to_arviz().posterior, az.from_netcdf(path).posterior
    assert path.stat().st_size < 1e6
    assert saved.attrs["left_out"] == curve
    assert set(saved.data_vars) == set(whole.data_vars) - {curve}
    for name in saved.data_vars:
        np.testing.assert_array_equal(saved[name], whole[name])

    resumed = ip.Planner.load(path, model)
    np.testing.assert_array_equal(resumed.posterior(curve), whole[curve])
    resumed.save(tmp_path / "whole.nc")
    np.testing.assert_array_equal(
        az.from_netcdf(tmp_path / "whole.nc").posterior[curve], whole[curve]
    )
