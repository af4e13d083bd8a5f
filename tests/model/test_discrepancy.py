"""A discrepancy, against PyMC's densities and against a Gaussian process written out in full."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile import Mode
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.model.discrepancy.basis import warp_of
from pymc_infoplan.model.discrepancy.locations import locate
from pymc_infoplan.model.graph.evaluate import python_only
from tests.helpers import draws, fit, line_model, planner, told_logp

X = np.linspace(-1, 2, 9)
NONE, NOISE = np.zeros(0), 0.3
TOLD = pd.DataFrame({"x": X[[0, 2, 3, 4, 6, 8]], "y": [2.3, 0.1, -0.2, 0.4, 1.4, 4.2]})
FEW = {"discrepancy": ip.Discrepancy(terms=3), "draws": 100}
exp, logistic, probit = pm.math.exp, pm.math.invlogit, pm.math.invprobit

PYTHON = Mode("py", None)

FAMILIES = {
    "Normal": (lambda m: pm.Normal.dist(m, 2), 0.4),
    "StudentT": (lambda m: pm.StudentT.dist(3, mu=m, sigma=2), 0.4),
    "Laplace": (lambda m: pm.Laplace.dist(m, 2), 0.4),
    "AsymmetricLaplace": (lambda m: pm.AsymmetricLaplace.dist(mu=m, b=2, kappa=0.5), 0.4),
    "Cauchy": (lambda m: pm.Cauchy.dist(m, 2), 0.4),
    "Logistic": (lambda m: pm.Logistic.dist(m, 2), 0.4),
    "Gumbel": (lambda m: pm.Gumbel.dist(m, 2), 0.4),
    "Moyal": (lambda m: pm.Moyal.dist(m, 2), 0.4),
    "SkewNormal": (lambda m: pm.SkewNormal.dist(mu=m, sigma=2, alpha=3), 0.4),
    "SkewStudentT": (lambda m: pm.SkewStudentT.dist(2, 3, mu=m, sigma=2), 0.4),
    "ExGaussian": (lambda m: pm.ExGaussian.dist(mu=m, sigma=2, nu=1), 0.4),
    "LogNormal": (lambda m: pm.LogNormal.dist(m, 2), 0.4),
    "TruncatedNormal": (lambda m: pm.TruncatedNormal.dist(m, 2, lower=0), 0.4),
    "truncated": (lambda m: pm.Truncated.dist(pm.Logistic.dist(m, 2), lower=0), 0.4),
    "censored": (lambda m: pm.Censored.dist(pm.Normal.dist(m, 2), 0.4, None), 0.4),
    "censored Weibull": (lambda m: pm.Censored.dist(pm.Weibull.dist(2, exp(m)), None, 3), 3.0),
    "Poisson": (lambda m: pm.Poisson.dist(3 * exp(m)), 2),
    "extra zeros": (lambda m: pm.ZeroInflatedPoisson.dist(0.7, exp(m)), 0),
    "hurdle": (lambda m: pm.HurdleLogNormal.dist(0.7, m, 2), 0.4),
    "NegativeBinomial": (lambda m: pm.NegativeBinomial.dist(mu=exp(m), alpha=3), 2),
    "Exponential": (lambda m: pm.Exponential.dist(exp(-m)), 0.4),
    "Gamma": (lambda m: pm.Gamma.dist(3, 3 * exp(-m)), 0.4),
    "InverseGamma": (lambda m: pm.InverseGamma.dist(3, exp(m)), 0.4),
    "Wald": (lambda m: pm.Wald.dist(exp(m), 2), 0.4),
    "Beta": (lambda m: pm.Beta.dist(mu=logistic(m), nu=5), 0.4),
    "BetaBinomial": (lambda m: pm.BetaBinomial.dist(4 * logistic(m), 4 * logistic(-m), 5), 2),
    "logit": (lambda m: pm.Binomial.dist(5, logit_p=m), 2),
    "probit": (lambda m: pm.Bernoulli.dist(probit(m)), 1),
    "erf": (lambda m: pm.Bernoulli.dist(0.5 + 0.5 * pm.math.erf(m / np.sqrt(2))), 1),
    "tanh": (lambda m: pm.Bernoulli.dist(0.5 + 0.5 * pm.math.tanh(m / 2)), 1),
    "guess and lapse": (lambda m: pm.Bernoulli.dist(0.5 + 0.48 * logistic(m)), 1),
    "no link written": (lambda m: pm.Bernoulli.dist(exp(m) / (1 + exp(m))), 1),
    "ordinal": (lambda m: pm.OrderedLogistic.dist(m, np.array([-1.0, 1.0])), 1),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_shift_is_added_to_the_linear_predictor(name):
    (family, value), x, by = FAMILIES[name], pt.dvector(), np.array([0.3, -0.8])
    shifted = family(x)
    locate("y", shifted, [x]).shift(pt.constant(by))
    terms = pt.stack([pm.logp(rv, np.full(2, value)) for rv in (shifted, family(x + by))])
    with python_only():
        ours, theirs = terms.eval({x: [0.2, -0.1]}, mode=PYTHON)
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def process(x, weights=1.0):
    """The covariance at x of the manual's process, for a line and a size of one."""
    u = np.arcsinh((x - np.median(x)) / x.std())
    distances = np.abs(u[:, None] - u)
    r = np.sqrt(3) * distances / np.sqrt(np.median(distances[np.triu_indices(len(x), 1)] ** 2))
    full, own = (1 + r) * np.exp(-r), (np.c_[np.ones(len(x)), x].T * weights).T
    rest = full - full @ own @ np.linalg.solve(own.T @ full @ own, own.T @ full)
    return rest / rest.diagonal().mean()


def exact(told):
    """The log evidence, and the means of the size and of the outcome at X, by quadrature."""
    rows, sizes = np.searchsorted(X, told["x"]), np.linspace(0.005, 15, 1500)
    logs, means = [], []
    for size in sizes:
        prior = 1 + np.outer(X, X) + size**2 * process(X)
        total = prior[np.ix_(rows, rows)] + NOISE**2 * np.eye(len(rows))
        logs.append(stats.multivariate_normal.logpdf(told["y"], cov=total))
        means.append(prior[:, rows] @ np.linalg.solve(total, told["y"]))
    logs = logs + np.log(2 * stats.t.pdf(sizes, 4, scale=NOISE) * (sizes[1] - sizes[0]))
    weights = special.softmax(logs)
    return special.logsumexp(logs), weights @ sizes, weights @ np.array(means)


def mean_at(study, actions):
    return study.predict(actions).mean(["chain", "draw"]).to_numpy()


@pytest.fixture(scope="module")
def curved():
    study = planner(line_model(NOISE), {"x": X}, target=ip.Predictions(), discrepancy=True)
    study.tell(TOLD)
    return study


def test_the_posterior_is_that_of_the_process(curved):
    evidence, size, means = exact(TOLD)
    assert curved.log_evidence == pytest.approx(evidence, abs=0.25)
    assert draws(curved, "discrepancy_sd").mean() == pytest.approx(size, rel=0.08)
    np.testing.assert_allclose(mean_at(curved, {"x": X}), means, atol=0.04)


def test_the_latents_mean_the_best_fit_over_the_inputs(curved):
    best = np.polyfit(X, curved.predict({"x": X}).to_numpy().reshape(-1, len(X)).T, 1)
    np.testing.assert_allclose(best, [draws(curved, "b"), draws(curved, "a")], atol=1e-6)


def test_the_best_fit_follows_the_targets_inputs_and_weights():
    near, weights = np.array([0.1, 0.4, 0.5, 0.9]), np.array([1, 4, 9, 1])
    target = ip.Predictions({"x": near}, weights=weights)
    study = planner(line_model(), {"x": X}, target=target, **FEW)
    curves = study.predict({"x": near}).to_numpy().reshape(-1, 4)
    best = np.polyfit(near, curves.T, 1, w=np.sqrt(weights))
    np.testing.assert_allclose(best[0], draws(study, "b"), atol=1e-6)


def test_it_is_part_of_the_model_for_pymc(curved):
    point = {x: draws(curved, x)[0] for x in ("a", "b", "discrepancy_z")}
    point["discrepancy_sd_log__"] = np.log(draws(curved, "discrepancy_sd")[0])
    means = curved.predict({"x": TOLD["x"]})[0, 0]
    assert told_logp(curved, **point) == pytest.approx(
        stats.norm.logpdf(TOLD["y"], means, NOISE).sum()
    )


def with_data(x, y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x(), NOISE, observed=y)
    return model


def test_a_function_and_rows_mean_the_same_as_data():
    def likelihood(model, x):
        return pm.Normal.dist(model["a"] + model["b"] * x, NOISE)

    function = planner(line_model(), {"x": X}, likelihood=likelihood, discrepancy=True)
    function.tell(TOLD)
    rows = planner(with_data(lambda: X, 0 * X), ip.Rows("y"), discrepancy=True)
    rows.tell(pd.DataFrame({"row": np.searchsorted(X, TOLD["x"]), "y": TOLD["y"]}))
    np.testing.assert_allclose(mean_at(function, {"x": X}), exact(TOLD)[2], atol=0.04)
    np.testing.assert_allclose(mean_at(rows, {"row": range(9)}), exact(TOLD)[2], atol=0.04)


@pytest.mark.parametrize("early", [True, False])
def test_an_index_into_covariates_stands_for_them(early):
    with pm.Model() as model:
        site, x = pm.Data("site", NONE.astype(int)), pm.Data("x", X)
        a, b = pm.Normal("a"), pm.Normal("b")
        pm.Normal("y", a + b * x[site] if early else (a + b * x)[site], NOISE, observed=NONE)
    study = planner(model, {"site": range(9)}, discrepancy=True, draws=500)
    curves = study.predict({"site": range(9)}).to_numpy().reshape(-1, 9)
    rest = curves - draws(study, "a")[:, None] - np.outer(draws(study, "b"), X)
    covariance = np.cov(rest.T / draws(study, "discrepancy_sd"))
    np.testing.assert_allclose(covariance, process(X), atol=0.3)


def test_the_models_own_rows_have_it_too_and_a_fit_without_it_is_not_used():
    model, asked = with_data(lambda: pm.Data("x", X), X**2), []

    def sampler(model, draws, chains, **options):
        asked.append(model)
        values = {"a": 0.1, "b": 0.2, "discrepancy_sd": 0.5, "discrepancy_z": np.ones(3)}
        noise = np.random.default_rng(0).lognormal(0, 0.1, draws * chains)
        return fit(**{x: np.multiply.outer(noise, value) for x, value in values.items()})

    stale = fit(a=np.zeros(400), b=np.zeros(400))
    with pytest.warns(ip.InfoplanWarning) as caught:
        study = planner(model, {"x": X}, idata=stale, sampler=sampler, **FEW)
    assert "without the discrepancy" in str(caught[0].message)
    point = {x: draws(study, x)[0] for x in ("a", "b", "discrepancy_z")}
    point["discrepancy_sd_log__"] = np.log(draws(study, "discrepancy_sd")[0])
    density = asked[0].compile_logp(asked[0].observed_RVs, mode=Mode("py", "merge"))(point)
    means = study.predict({"x": X})[0, 0].to_numpy()
    assert density == pytest.approx(stats.norm.logpdf(X**2, means, NOISE).sum())
    assert np.abs(means - point["a"] - point["b"] * X).max() > 0.01
    assert [rv.name for rv in model.free_RVs] == ["a", "b"]


def test_each_row_of_a_schedule_gets_its_own_value():
    study = planner(line_model(), {"x": X.reshape(3, 3)}, **FEW)
    together, alone = study.predict({"x": X.reshape(3, 3)}), study.predict({"x": X})
    np.testing.assert_allclose(together.to_numpy().reshape(alone.shape), alone, atol=1e-9)


def test_labels_have_no_order_and_inputs_of_the_noise_are_left_out():
    with pm.Model(coords={"site": list("abc")}) as model:
        x, site, n = (pm.Data(k, NONE.astype(t)) for k, t in [("x", float), ("s", int), ("n", int)])
        effect = pm.Normal("effect", dims="site")[site]
        pm.Normal("y", effect + pm.Normal("b") * x, pm.HalfNormal("sd") / n**0.5, observed=NONE)
    actions = ip.grid(x=[0, 1, 2], s=list("abc"), n=[1, 4])
    study = planner(model, actions, discrepancy=True, draws=100)
    means = study.predict(actions).to_numpy().reshape(400, -1)
    np.testing.assert_allclose(means[:, actions["n"] == 1], means[:, actions["n"] == 4])
    assert draws(study, "discrepancy_z").shape[1] == 9 - 4

    [basis] = ip.planner.study_of(study).spec.setup.bases
    assert {x.feature.input: x.feature.is_label for x in basis.axes} == {"x": False, "s": True}
    with pytest.warns(ip.InfoplanWarning, match="s='d'.* lies outside"):
        study.add_levels(site=["d"])
    with pytest.warns(ip.InfoplanWarning, match="leaves out the discrepancy"):
        study.ask(actions[:2], target=ip.Decision("effect"))
    assert len(study.ask().scores) == 24


SHAPES = {
    "Weibull": lambda x, a: 0.5 + 0.48 * (1 - exp(-((x / a) ** 2))),
    "Hill": lambda x, a: 0.98 - 0.48 * a**2 / (a**2 + x**2),
    "by hand": lambda x, a: 0.5 + 0.48 / (1 + exp(a - x)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_guess_and_lapse_rates_hold_around_any_curve(shape):
    with pm.Model() as model:
        p = SHAPES[shape](pm.Data("x", NONE), pm.LogNormal("a"))
        pm.Bernoulli("y", pm.Deterministic("p", p), observed=NONE)
    levels, wild = {"x": X + 1}, ip.Discrepancy(scale=3, terms=3)
    study = planner(model, levels, discrepancy=wild, draws=100)
    chances = study.predict(levels).to_numpy().reshape(400, -1)
    assert chances.min() > 0.5 - 1e-9 and chances.max() < 0.98 + 1e-9
    assert (
        np.abs(
            chances
            - SHAPES[shape](X + 1, pt.constant(draws(study, "a")[:, None])).eval(mode=PYTHON)
        ).max()
        > 0.3
    )


@pytest.mark.parametrize("logged", [False, True])
def test_a_rate_is_the_same_at_any_exposure_unless_that_is_named(logged):
    def count(model, x, hours):
        return pm.Poisson.dist(exp(model["b"] * x + (hours if logged else pm.math.log(hours))))

    def rates(**options):
        actions, rough = ip.grid(x=X, hours=[1.0, 4.0]), ip.Discrepancy(terms=5, **options)
        study = planner(line_model(), actions, likelihood=count, discrepancy=rough, draws=50)
        hours = np.array([1.0, 4.0])
        return study.predict({"x": 0.5, "hours": hours}) / (np.exp(hours) if logged else hours)

    np.testing.assert_allclose(*rates().T)
    assert logged or not np.allclose(*rates(inputs=["x", "hours"]).T, rtol=0.01)


def misfit(study, actions, truth):
    """What is left of a truth, after the best sum of prior draws of the mean."""
    curves = study.predict(actions).to_numpy().reshape(-1, len(truth)).T
    return np.abs(curves @ np.linalg.lstsq(curves, truth, rcond=1e-9)[0] - truth).max()


def test_many_levels_leave_room_for_a_curve_that_they_share():
    with pm.Model() as model:
        level = pm.Normal("level", shape=40)[pm.Data("subject", NONE.astype(int))]
        pm.Normal("y", level + pm.Normal("b") * pm.Data("x", NONE), 0.1, observed=NONE)
    actions = ip.grid(subject=range(40), x=[0, 0.25, 0.5, 1, 2, 3, 4])
    study = planner(model, actions, discrepancy=True, draws=50)
    assert misfit(study, actions, np.asarray(3 * actions["x"] / (0.5 + actions["x"]))) < 0.02


def test_a_curve_keeps_the_directions_that_it_can_only_partly_take():
    with pm.Model() as model:
        x = pm.Data("x", NONE)
        emax = pm.Normal("e0", 0, 10) + pm.Normal("top", 0, 20) * x / (
            x + pm.LogNormal("half", 1.5)
        )
        pm.Normal("y", emax, 0.1, observed=NONE)
    doses = np.array([0, 1, 3, 10, 30.0])
    bell = 10 * doses / (doses + 2) * np.exp(-doses / 30)
    study = planner(model, {"x": doses}, discrepancy=True, draws=250)
    study.tell(pd.DataFrame({"x": doses, "y": bell}))
    np.testing.assert_allclose(mean_at(study, {"x": doses}), bell, atol=0.1)


def test_it_warns_far_from_its_inputs(curved):
    with pytest.warns(ip.InfoplanWarning, match="x=6 lies outside"):
        curved.predict({"x": [2.2, 6.0]})


def test_doses_are_compared_by_their_logs_in_any_unit():
    doses = np.r_[0, np.geomspace(1e-9, 1e-4, 11)]
    origin, width, _ = warp_of(doses)
    steps = np.diff(np.arcsinh((doses - origin) / width))
    assert steps.max() / steps.min() < 1.5
    assert warp_of(1e6 + X)[0] == np.median(1e6 + X)


def test_a_box_a_batch_and_a_rehearsal_from_the_users_own_variables():
    study = planner(line_model(NOISE), ip.Box(x=(-1, 2)), target=ip.Predictions(), **FEW)
    study.tell(pd.DataFrame({"x": [-1.0, 2.0] * 3, "y": [0.0, 1.0] * 3}))
    assert -0.7 < study.ask().action["x"] < 1.7  # a line would be measured at its ends
    assert study.ask(batch=6).actions["x"].between(-0.7, 1.7).sum() >= 3
    result = ip.simulate(study, steps=1, repeats=2, truth={"a": 0, "b": 1}, random_seed=1)
    assert "adaptive" in repr(result)


def test_it_is_saved_and_can_be_added_or_dropped_by_rebuilding(curved, tmp_path):
    curved.save(path := tmp_path / "study.nc")
    again = ip.Planner.load(path, line_model(NOISE))
    pd.testing.assert_frame_equal(again.ask().scores, curved.ask().scores)
    with pytest.raises(ip.OptionError, match="only with rebuild"):
        ip.Planner.load(path, line_model(NOISE), discrepancy=False)
    with pytest.warns(ip.InfoplanWarning):
        plain = ip.Planner.load(path, line_model(NOISE), rebuild=True, discrepancy=False)
    assert list(plain.to_arviz().posterior.data_vars) == ["a", "b"]
    plain.save(path := tmp_path / "plain.nc")
    rough = ip.Planner.load(path, line_model(NOISE), rebuild=True, discrepancy=True)
    np.testing.assert_allclose(mean_at(rough, {"x": X}), exact(TOLD)[2], atol=0.04)


def test_a_study_from_an_earlier_release_goes_on():
    """It was told TOLD. The file must never be written again."""
    path = Path(__file__).parents[1] / "study" / "saved" / "format2-discrepancy.nc"
    study = ip.Planner.load(path, line_model(NOISE), autosave=False)
    np.testing.assert_allclose(mean_at(study, {"x": X}), exact(TOLD)[2], atol=0.1)


def test_a_model_that_can_express_anything_gets_none():
    with pytest.warns(ip.InfoplanWarning, match="gets no discrepancy"):
        study = planner(line_model(), {"x": [0.0, 1.0]}, **FEW)
    assert list(study.to_arviz().posterior.data_vars) == ["a", "b"]


def test_outcomes_are_chosen_by_name_and_others_refused():
    def both(model, x):
        turn = pm.VonMises.dist(model["b"] * x, 2)
        return {"count": pm.Poisson.dist(exp(model["a"] * x)), "turn": turn}

    with pytest.raises(ip.ModelError, match=r"'turn' is a VonMises.*HSGP"):
        planner(line_model(), {"x": X}, likelihood=both, discrepancy=True)
    some = ip.Discrepancy(outcomes="count", terms=2, scale=1e-3)
    study = planner(line_model(), {"x": X}, likelihood=both, discrepancy=some, draws=100)
    assert np.median(draws(study, "count_discrepancy_sd")) == pytest.approx(7.4e-4, rel=0.2)
    with pytest.raises(ip.OptionError, match="names the outcome 'z'"):
        planner(line_model(), {"x": X}, discrepancy=ip.Discrepancy(outcomes="z"))


def test_what_is_not_built_is_refused():
    def spectrum(model, x):
        return pm.Normal.dist(model["b"] * x * np.arange(3), 1)

    with pytest.raises(ip.ModelError, match="has 3 for one action"):
        planner(line_model(), {"x": X}, likelihood=spectrum, discrepancy=True)
    rivals = ip.compare_models({"one": line_model(), "two": line_model(2)})
    with pytest.raises(ip.OptionError, match="cannot be used with rival models"):
        planner(rivals, {"x": X}, discrepancy=True)
    with pytest.raises(ip.OptionError, match="True, False or"):
        planner(line_model(), {"x": X}, discrepancy=0.5)
    for wrong in ({"scale": 0}, {"length": np.nan}, {"terms": 10**6}, {"outcomes": []}):
        with pytest.raises(ip.OptionError, match=next(iter(wrong))):
            ip.Discrepancy(**wrong)
