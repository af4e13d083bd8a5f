"""The terms and limits of a Bambi model are, for new rows, what formulae and Bambi make of them."""

import functools
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.model.formulas.calls import Call
from pymc_infoplan.model.graph.latents import constant_value
from pymc_infoplan.model.graph.rewriting import substitute
from pymc_infoplan.model.graph.snapshot import unpickled
from pymc_infoplan.model.preparing import snapshot_of
from tests.helpers import conjugate, draws, fit, planner, rough_planner, run_density
from tests.model import released_models

bmb = pytest.importorskip("bambi")

RNG = np.random.default_rng(3)
N = 20
DATA = pd.DataFrame(
    {
        "heat": RNG.uniform(10, 30, N),
        "age": RNG.integers(20, 60, N),
        "dose": np.resize([2, 5], N),
        "rain": np.r_[np.zeros(12), np.arange(1.0, 9)],
        "smokes": np.resize([True, False, False], N),
        "drinks": np.resize([True, True, False, False], N),
        "soil": np.resize(["clay", "sand", "loam"], N),
        "floor": -5.0,
        "y": RNG.normal(size=N),
    }
)
NEW = pd.DataFrame(
    {
        "heat": [5.0, 21.0, 44.0],
        "age": [70, 33, 18],
        "dose": [0.5, 3, 11],
        "rain": [-2.0, 0.3, 12.0],
        "smokes": [True, True, False],
        "drinks": [True, False, False],
        "soil": ["sand", "clay", "loam"],
    }
)
KNOTS = [15.0, 22.0]
UNPICKLABLE = threading.Lock()  # formulae keeps the caller's variables, which must stay behind
SAVED = Path(__file__).parents[1] / "study" / "saved"


def saturating(x, half=1.0):
    return x / (half + x)


def by_soil(soil, x):
    return x.where(soil == "clay", 0.0)


TERMS = [
    "poly(dose, 3, raw=True)",
    "poly(heat, 4)",
    "bs(rain, df=6)",
    "bs(heat, knots=KNOTS, degree=1, intercept=True):soil",
    "I(smokes + drinks)",
    "I((heat > 20) + (age > 30) + smokes)",
    "I((heat > 20) * 2 + age * 0.1)",
    "saturating(heat, half=12)",
    "by_soil(soil, heat)",
    "I(heat * B(soil, 'clay'))",
    "special.expit(scale(age))",
    "np.round(heat * 0.25)",
    "np.clip(age, a_min=25, a_max=65):smokes",
]


def rows_for(study, rows=NEW):
    return rows[study.matched["column"].unique()]


@pytest.mark.parametrize("term", TERMS)
def test_a_term_of_new_rows_is_the_one_that_formulae_computes(term):
    model = bmb.Model(f"y ~ 0 + {term}", DATA, extra_namespace={**globals(), "special": special})
    [(name, own)] = model.conditional_parameters["mu"].common_terms.items()
    study = rough_planner(model, DATA)
    basis = np.asarray(own.term.eval_new_data(NEW), dtype=float).reshape(len(NEW), -1)
    right = draws(study, name).reshape(32, -1) @ basis.T
    found = study.predict(rows_for(study)).to_numpy().reshape(32, -1)
    np.testing.assert_allclose(found, right, 1e-9, 1e-9)


def test_a_statistic_keeps_the_value_that_it_has_for_the_data_frame():
    term = "I(heat - np.mean(heat))"
    study = rough_planner(bmb.Model(f"y ~ 0 + {term}", DATA), NEW[["heat"]])
    right = np.outer(draws(study, term), NEW.heat - DATA.heat.mean())
    np.testing.assert_allclose(study.predict(NEW[["heat"]]).to_numpy().reshape(32, -1), right)


def test_a_call_has_the_gradient_of_its_function():
    model = unpickled(snapshot_of(bmb.Model("y ~ 0 + I(np.log(heat) * age)", DATA)))
    nodes = pytensor.graph.traversal.toposort(model.observed_RVs)
    [node] = [x for x in nodes if isinstance(x.op, Call)]
    heat = pt.dvector()
    age = pt.dscalar()
    gradients = pytensor.grad(node.op(heat, age).sum(), [heat, age])
    heats = np.array([0.01, 3.0, 500.0])
    at = {heat: pt.constant(heats), age: pt.constant(np.float64(40))}
    by_heat, by_age = map(constant_value, substitute(gradients, at))
    np.testing.assert_allclose(by_heat, 40 / heats, 1e-6)
    np.testing.assert_allclose(by_age, np.log(heats).sum(), 1e-6)


def bump(x):
    return np.exp(-(((x - 23.7) / 4) ** 2))


def bump_model():
    priors = {"bump(heat)": bmb.Prior("Normal", mu=0, sigma=1), "sigma": 1}
    return bmb.Model("y ~ 0 + bump(heat)", DATA, priors=priors, extra_namespace={"bump": bump})


def bump_posterior(rows):
    mean, variance = conjugate(np.eye(1), bump(rows[["heat"]].to_numpy()), rows.y.to_numpy())
    return mean.item(), variance.item() ** 0.5


@functools.cache
def bump_study():
    idata = fit(**{"bump(heat)": RNG.normal(*bump_posterior(DATA), 1000)})
    return planner(bump_model(), ip.Box(heat=(0, 50)), idata=idata, draws=250)


def test_a_box_is_searched_and_a_study_saved_through_a_function_of_the_users(tmp_path):
    study = bump_study().copy()
    plan = study.ask()
    assert plan.action["heat"] == pytest.approx(23.7, abs=0.05)
    study.tell(plan, 2.0)
    study.save(tmp_path / "study.nc")
    resumed = ip.Planner.load(tmp_path / "study.nc", bump_model())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Numba will use object mode")
        resumed.refresh()
    mean, sd = bump_posterior(pd.concat([DATA, resumed.history]))
    assert draws(resumed, "bump(heat)").mean() == pytest.approx(mean, abs=0.2 * sd)


def test_an_exported_model_follows_new_data():
    exported = bump_study().to_model()
    pm.set_data({"heat": NEW.heat}, coords={"__obs__": range(3)}, model=exported)
    mean = exported["y"].owner.op.dist_params(exported["y"].owner)[0]
    [at_one] = substitute([mean], {exported["bump(heat)"]: pt.constant(np.float64(1))})
    np.testing.assert_allclose(constant_value(at_one), bump(NEW.heat))


@pytest.mark.parametrize(
    ("response", "action", "bounds"),
    [
        ("truncated(y, floor)", {"floor": -1.0}, (-1, np.inf)),
        ("truncated(y, floor)", {}, (-5, np.inf)),
        ("truncated(y, ub=2 - floor, lb=-6)", {"floor": 1.0}, (-6, 1)),
        ("truncated(y, floor, age * 0.2)", {"floor": 0.0, "age": 7.5}, (0, 1.5)),
    ],
)
@pytest.mark.parametrize("family", ["gaussian", "laplace"])
def test_a_bound_follows_the_action_even_if_it_never_varied(response, action, bounds, family):
    spread, law = {"gaussian": ("sigma", stats.norm), "laplace": ("b", stats.laplace)}[family]
    priors = {"heat": bmb.Prior("Normal", mu=0, sigma=1), spread: bmb.Prior("HalfNormal", sigma=1)}
    model = bmb.Model(f"{response} ~ 0 + heat", DATA, family, priors=priors, auto_scale=False)
    action = {"heat": 0.5, **action}
    study = rough_planner(model, pd.DataFrame([action]))
    whole = law(0.5 * draws(study, "heat"), draws(study, spread))
    right = whole.logpdf(0.4) - np.log(whole.cdf(bounds[1]) - whole.cdf(bounds[0]))
    np.testing.assert_allclose(run_density(study, action, 0.4), right, 1e-6)


def test_a_run_may_not_change_a_bound_that_the_candidates_lack():
    model = bmb.Model("truncated(y, floor, 9) ~ heat", DATA)
    study = rough_planner(model, {"heat": [20.0]})
    run = pd.DataFrame({"heat": [20.0], "floor": -1.0, "truncated(y, floor, 9)": 0.4})
    with pytest.raises(ip.ActionError, match="candidates lack 'floor'"):
        study.tell(run)
    assert study.predict({"heat": [20.0], "floor": -5.0}, noise=True).min() > -5


def test_a_censored_response_takes_its_limit_from_the_user():
    def likelihood(m, hour, limit):
        reading = pm.Normal.dist(m["Intercept"] + m["hour"] * hour, m["sigma"])
        return pm.Censored.dist(reading, lower=None, upper=limit)

    model = released_models.formula_model("censored")
    study = rough_planner(model, {"hour": [3.0], "limit": [0.5]}, likelihood=likelihood)
    mean = draws(study, "Intercept") + 3 * draws(study, "hour")
    found = run_density(study, {"hour": 3.0, "limit": 0.5}, 0.5)
    np.testing.assert_allclose(found, stats.norm.logsf(0.5, mean, draws(study, "sigma")), 1e-6)


def test_a_model_may_be_built_inside_a_model_block():
    with pm.Model():
        pm.Normal("unrelated")
        model = bmb.Model("y ~ heat", DATA)
        model.build()
    study = rough_planner(model, {"heat": [20.0]})
    right = draws(study, "Intercept") + 20 * draws(study, "heat")
    np.testing.assert_allclose(study.predict({"heat": [20.0]}).to_numpy().ravel(), right)


def released(name):
    path = SAVED / f"format2-bambi-{name}.nc"
    return ip.Planner.load(path, released_models.formula_model(name), autosave=False)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("terms", [13.0, 2.5, 0.4]),
        ("bound", [20.0, 0.4]),
        ("labels", [20.0, 0]),
        ("censored", [0, 0.4]),
    ],
)
def test_a_released_study_opens_whole(name, run):
    study = released(name)
    assert study.history.drop(columns="run_id").to_numpy().tolist() == [run]
    if name == "censored":
        with pytest.raises(ip.ModelError, match="likelihood="):
            study.ask()


def test_a_released_study_whose_term_was_wrong_is_told_again():
    with pytest.warns(ip.InfoplanWarning) as said:
        study = released("powers")
    assert any("told again" in str(x.message) for x in said)
    assert study.history[["dose", "y"]].to_numpy().tolist() == [[3.0, 0.4]]
    right = draws(study, "poly(dose, 2, raw=True)") @ [3.0, 9.0]
    found = run_density(study, {"dose": 3.0}, 0.4)
    np.testing.assert_allclose(found, stats.norm.logpdf(0.4, right, draws(study, "sigma")))
