"""Blends: their geometry against SciPy and rejection sampling, and a whole study that uses one."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot
from scipy import optimize, stats

import pymc_infoplan as ip
from pymc_infoplan.space.box import Ranges
from tests.helpers import conjugate, draws, planner

PARTS = ["flour", "water", "oil"]
SD = np.array([0.01, 0.02, 0.04])
LOW, HIGH = np.array([20.0, 5, 0]), np.array([90.0, 60, 50])


def blend_of(box, unit):
    return Ranges.of(box).at(unit)["x"]


def assert_blends(x):
    x = np.stack(x)
    np.testing.assert_allclose(x.sum(axis=1), 100, rtol=1e-12)
    assert (x >= LOW).all() and (x <= HIGH).all()


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"part": PARTS}) as model:
        x = pm.Data("x", np.zeros((0, 3)), dims=("run", "part"))
        pm.Normal("y", x @ pm.Normal("b", 0, SD, dims="part"), observed=np.zeros(0))
    return model


@pytest.fixture(scope="module")
def dough(model):
    return planner(model, ip.Box(x=ip.Simplex(3, total=100, low=LOW, high=HIGH)))


@pytest.fixture(scope="module")
def plan(dough):
    return dough.ask()


@pytest.mark.parametrize("seed", range(5))
def test_the_nearest_blend_is_scipys(seed):
    rng = np.random.default_rng(seed)
    low, high = rng.uniform(-0.1, 0.1, 7), rng.uniform(0.2, 0.9, 7)
    ranges = Ranges.of(ip.Box(x=ip.Simplex(7, low=low, high=high)))
    (low, high), point = ranges.bounds["x"], rng.normal(0.3, 1, 7)
    whole = optimize.LinearConstraint(high - low, 1 - low.sum(), 1 - low.sum())
    fit = optimize.minimize(
        lambda u: np.sum((u - point) ** 2),
        np.zeros(7),
        bounds=[(0, 1)] * 7,
        constraints=whole,
        method="SLSQP",
        tol=1e-13,
    )
    np.testing.assert_allclose(ranges.nearest(point[None])[0], fit.x, atol=1e-5)


@pytest.mark.parametrize(
    ("low", "high"),
    [(0, 1), (0.05, 0.3), ([0, 0.1, 0, 0.2, 0], [0.05, 0.5, 1, 0.6, 0.3])],
    ids=["free", "more than half full", "uneven"],
)
def test_blends_are_spread_as_by_rejection(low, high):
    rng = np.random.default_rng(0)
    reference = rng.dirichlet(np.ones(5), 400_000)
    reference = reference[((reference >= low) & (reference <= high)).all(axis=1)]
    box = ip.Box(x=ip.Simplex(5, low=low, high=high))
    x = blend_of(box, Ranges.of(box).spread(rng.random((4000, 5))))
    for view in (*np.eye(5), rng.normal(size=5)):
        assert stats.ks_2samp(x @ view, reference @ view).pvalue > 1e-3


def test_a_blend_of_200_parts_is_spread_evenly():
    box = ip.Box(x=ip.Simplex(200))
    x = blend_of(box, Ranges.of(box).spread(np.random.default_rng(0).random((2000, 200))))
    np.testing.assert_allclose(x.sum(axis=1), 1, rtol=1e-12)
    for part in (0, 100, 199):
        assert stats.kstest(x[:, part], stats.beta(1, 199).cdf).pvalue > 1e-3


@pytest.mark.parametrize("bounds", [{"low": [0.1, 0.2, 0.7]}, {"high": [0.1, 0.2, 0.7]}])
def test_bounds_may_leave_a_single_blend(dough, bounds):
    x = dough.ask(ip.Box(x=ip.Simplex(3, **bounds))).action["x"]
    np.testing.assert_allclose(x, [0.1, 0.2, 0.7])


def test_the_best_blend_is_found(plan):
    assert_blends(plan.candidates["x"])
    np.testing.assert_allclose(plan.action["x"], [20, 30, 50], atol=1e-6)
    assert plan.mi == pytest.approx(np.log1p(SD**2 @ [400, 900, 2500]) / 2, abs=4 * plan.se)


def test_a_study_of_blends_is_told_saved_and_resumed(model, dough, plan, tmp_path):
    study, made = dough.copy(2), np.array([plan.action["x"], [50, 30, 19.9]])
    study.tell({"x": made[0]}, 2.0)
    study.tell({"x": made[1]}, 1.0)  # what was weighed out need not have the total
    mean, covariance = conjugate(np.diag(SD**2), made, np.array([2.0, 1.0]))
    error = (draws(study, "b").mean(axis=0) - mean) / np.sqrt(np.diag(covariance))
    assert np.abs(error).max() < 0.1
    study.save(tmp_path / "study.nc")
    resumed = ip.Planner.load(tmp_path / "study.nc", model).ask()
    assert_blends(resumed.candidates["x"])
    np.testing.assert_array_equal(resumed.action["x"], study.ask().action["x"])


def test_a_batch_of_blends_goes_through_a_rounded_sheet(dough, tmp_path):
    study, path = dough.copy(3), tmp_path / "runs.csv"
    batch = study.ask(ip.Box(x=ip.Simplex(3, total=100, low=LOW + 1 / 3, high=HIGH)), batch=2)
    assert_blends(batch.actions["x"])
    study.commit(batch)
    batch.to_csv(path)
    pd.read_csv(path).round(2).assign(y=[1.5, 0.5]).to_csv(path, index=False)
    study.tell(path)
    np.testing.assert_array_equal(np.stack(study.history["x"]), np.stack(batch.actions["x"]))
    assert study.pending.empty


def test_every_policy_rehearses_with_blends(model):
    study = planner(model, ip.Box(x=ip.Simplex(3, total=100, low=LOW, high=HIGH)), draws=100)
    seen = []

    def experiment(action, truth, rng):
        seen.append(action["x"])
        return float(action["x"] @ truth["b"] + rng.normal())

    options = {"policies": ["adaptive", "random", "fixed"], "experiment": experiment}
    result = ip.simulate(study, steps=2, repeats=2, random_seed=1, **options)
    assert not len(result.failures)
    assert len(seen) == 12
    assert_blends(seen)


def test_a_blend_is_plotted(dough, plan):
    study = dough.copy(4)
    study.tell(plan.action, 1.0)
    bars = plan.plot().patches
    assert plan.mi in [bar.get_width() for bar in bars]
    assert "b[oil]" in [ax.get_ylabel() or ax.get_title() for ax in study.plot().flat]
    pyplot.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low": 0.4}, "low bounds sum to 1.2, which is more than the total"),
        ({"high": 0.3}, "high bounds sum to 0.9, which is less than the total"),
        ({"low": [0, 0.5, 0], "high": [1, 0.4, 1]}, "part 1 has the low bound 0.5"),
        ({"low": [0, 0]}, "expected one finite number, or 3 of them"),
        ({"high": np.nan}, "high bound of a Simplex of 3 parts is nan"),
        ({"total": 0}, "total of a Simplex"),
        ({"size": 1}, "size of a Simplex"),
        ({"size": 201}, "size of a Simplex"),
    ],
)
def test_impossible_blends(options, message):
    with pytest.raises(ip.InfoplanError, match=message):
        ip.Simplex(**{"size": 3, **options})


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"x": ip.Simplex(3)}, r"belongs in a Box: write ip.Box\(x=ip.Simplex\(3\)\)"),
        (ip.Simplex(3), "belongs in a Box"),
        (ip.Box(x=ip.Simplex(4)), r"\(3,\)"),
        (ip.Box(x=ip.Simplex(3, low=pd.Series([0.1, 0, 0], PARTS[::-1]))), "order"),
    ],
)
def test_a_misplaced_blend(dough, actions, message):
    with pytest.raises(ip.InfoplanError, match=message):
        dough.ask(actions)


def test_uneven_caps_do_not_trap_a_blend_in_a_lesser_corner():
    sd, high = np.geomspace(0.01, 0.04, 12), np.linspace(60, 20, 12)
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 12)))
        pm.Normal("y", pm.Normal("a") * pm.math.sqrt(x**2 @ sd**2), observed=np.zeros(0))
    study = planner(model, ip.Box(x=ip.Simplex(12, total=100, low=1, high=high)), draws=100)
    best = np.r_[np.ones(8), 92 - high[9:].sum(), high[9:]]  # by enumeration of the corners
    for seed in range(5):
        np.testing.assert_allclose(study.copy(seed).ask().action["x"], best, atol=0.01)
