"""`ip.Rows(..., again=True)`: one more measurement like a row that the model has."""

import functools
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import assert_scores, conjugate, draws, fit, planner

SCHOOLS, NOISE, Y = ["A", "B", "C"], np.array([0.5, 1.0, 3.0]), np.array([1.0, -0.5, 2.0])
PRIOR = 1 + 4 * np.eye(3)


def schools():
    """Each row has a latent of its own, which a second measurement shares."""
    with pm.Model(coords={"school": SCHOOLS}) as model:
        effect = pm.Normal("effect", pm.Normal("typical"), 2, dims="school")
        pm.Normal("y", effect, NOISE, observed=Y, dims="school")
    return model


def exact(rows=(), values=()):
    rows = [0, 1, 2, *rows]
    return conjugate(PRIOR, np.eye(3)[rows] / NOISE[rows, None], np.r_[Y, values] / NOISE[rows])


@functools.cache
def fitted():
    rng = np.random.default_rng(0)
    effect = rng.multivariate_normal(*exact(), 4000)
    typical = rng.normal(effect.sum(axis=1) / 7, (4 / 7) ** 0.5)
    idata = fit({"school": SCHOOLS}, {"effect": ["school"]}, effect=effect, typical=typical)
    return planner(schools(), ip.Rows("y", again=True), idata=idata)


def test_a_row_can_be_measured_many_times(tmp_path):
    study = fitted().copy()
    assert_scores(study.ask(), 0.5 * np.log1p(np.diag(exact()[1]) / NOISE**2))
    plan = study.ask(batch=2, allowed=[False, True, False])
    assert plan.actions["row"].tolist() == ["B", "B"]
    assert plan.mi == pytest.approx(0.5 * np.log1p(2 * exact()[1][1, 1]), abs=0.04)
    study.commit(plan)
    study.tell(plan, [0.5, 1.0])
    study.save(tmp_path / "study.nc")
    study = ip.Planner.load(tmp_path / "study.nc", schools())
    study.tell({"row": "B"}, 0.0)
    mean, covariance = exact([1, 1, 1], [0.5, 1.0, 0.0])
    np.testing.assert_allclose(draws(study, "effect").mean(axis=0), mean, atol=0.1)
    assert_scores(study.ask(), 0.5 * np.log1p(np.diag(covariance) / NOISE**2))


def test_a_study_from_an_earlier_release_goes_on():
    """The file must never be written again."""
    path = Path(__file__).parents[2] / "study" / "saved" / "format2-again.nc"
    study = ip.Planner.load(path, schools(), autosave=False)
    study.tell({"row": "A"}, 0.7)
    assert study.history["row"].tolist() == ["A", "A"]


def test_what_cannot_be_measured_again_is_refused():
    with pm.Model() as model:
        level = pm.Normal("level")
        pm.Normal("unseen", level, shape=3)
        pm.MvNormal("joint", level * np.ones(3), PRIOR, observed=Y)
    with pytest.raises(ip.OptionError, match="no observed values"):
        planner(model, ip.Rows("unseen", again=True))
    with pytest.raises(ip.ModelError, match="rows that are independent"):
        planner(model, ip.Rows("joint", again=True))
    with pytest.raises(ip.OptionError, match="leave measured= out"):
        ip.Rows("y", [True, True, False], again=True)
    with pytest.raises(ip.OptionError, match="True or False"):
        ip.Rows("y", again="yes")
    with pytest.raises(ip.ActionError, match="give it to Planner"):
        fitted().ask(ip.Rows("y"))
