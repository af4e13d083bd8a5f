"""Scores for predictions, against closed forms and against sums over a grid of the latents."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import conjugate, line_model, planner

NONE = np.zeros(0)
X, WANTED = np.array([-2, 0, 0.5, 2]), np.array([-1, 0.5, 1, 2])
A, B = (x.ravel() for x in np.meshgrid(*[np.linspace(-4.5, 4.5, 60)] * 2))
PRIOR = special.softmax(-(A**2 + B**2) / 2)


def model_of(outcome):
    with pm.Model() as model:
        outcome(pm.Normal("a"), pm.Normal("b"), pm.Data("x", NONE))
    return model


def information(table):
    table = np.maximum(table, 1e-100)
    return special.rel_entr(table, np.outer(table.sum(axis=1), table.sum(axis=0))).sum()


def enumerated(probs, wanted=None):
    """`probs(x)` is a table (outcome, latent)."""
    others = [(wanted or probs)(x) for x in WANTED]
    return [np.mean([information(p * PRIOR @ q.T) for q in others]) for p in map(probs, X)]


def cells(distribution, edges):
    edges = np.concatenate([[-np.inf], edges, [np.inf]])[:, None]
    return lambda x: np.diff(distribution(x).cdf(edges), axis=0)


def rows(x):
    return np.c_[np.ones(len(x)), x]


def linear_design(design, noise, wanted=WANTED):
    """The information in a design about each wanted outcome, for the line."""
    after = conjugate(np.eye(2), rows(design), np.zeros(len(design)), noise)[1]
    left = np.einsum("md,de,me->m", rows(wanted), after, rows(wanted))
    return np.log((1 + wanted**2 + noise**2) / (left + noise**2)) / 2


def linear(noise, wanted=WANTED, weights=None):
    return [np.average(linear_design([x], noise, wanted), weights=weights) for x in X]


def side(rho, distance):
    """The information in one Normal about the side of `distance` on which another lies."""
    z = np.linspace(-7, 7, 4001)
    chances = special.ndtr((rho * z - distance) / np.sqrt(1 - rho**2))
    return information(np.array([chances, 1 - chances]) * special.softmax(-(z**2) / 2))


def assert_close(plan, expected, most=0.02):
    """Within `most`, and within the error that it reports."""
    gap, se = np.abs(plan.scores["mi"].to_numpy() - expected), plan.scores["se"].to_numpy()
    assert gap.max() < most, f"got {plan.scores}, expected {expected}"
    assert np.all(gap < 3.5 * se + 0.002) and se.max() < 2 * most


def at(**options):
    return ip.Predictions({"x": WANTED}, **options)


@pytest.fixture(scope="module")
def line():
    return planner(line_model(0.5), {"x": X}, target=at())


@pytest.fixture(scope="module")
def logistic():
    model = model_of(lambda a, b, x: pm.Bernoulli("y", logit_p=2 * (a + b * x), observed=NONE))
    return planner(model, {"x": X}, target=at())


def answers(x):
    return special.expit(2 * (A + B * x) * np.array([[-1], [1]]))


def test_a_line_with_default_weighted_many_and_ranged_inputs(line):
    assert_close(line.ask(), linear(0.5))
    assert_close(line.ask(target=ip.Predictions()), linear(0.5, X))
    weights = pd.Series([5.0, 0, 0, 1], index=[3, 2, 1, 0])
    assert_close(line.ask(target=at(weights=weights)), linear(0.5, weights=[1, 0, 0, 5]))
    many = np.linspace(0, 3, 3000)
    assert_close(line.ask(target=ip.Predictions({"x": many})), linear(0.5, many))
    assert_close(line.ask(target=ip.Predictions(ip.Box(x=(0, 3)))), linear(0.5, many))


def test_a_box_of_candidates(line):
    plan = line.ask(ip.Box(x=(-3, 3)), target=ip.Predictions({"x": [-1.0, -0.8]}))
    values = [linear_design([x], 0.5, np.array([-1, -0.8])).mean() for x in np.arange(-3, 3, 0.01)]
    found = linear_design([plan.action["x"]], 0.5, np.array([-1, -0.8])).mean()
    assert found > max(values) - 0.003 and plan.mi == pytest.approx(found, abs=0.03)


@pytest.mark.parametrize(("scale", "noise"), [(1e-9, 0.5), (1e6, 1e-4)])
def test_any_scale_and_sharpness(scale, noise):
    def outcome(a, b, x):
        pm.Normal("y", scale * (1000 + a + b * x), scale * noise, observed=NONE)

    assert_close(planner(model_of(outcome), {"x": X}, target=at()).ask(), linear(noise))


def test_a_threshold_on_a_line(line):
    def one(x, u):
        sd = np.hypot(1, u)
        return side((1 + x * u) / sd / np.sqrt(1.25 + x**2), 0.5 / sd)

    expected = [np.mean([one(x, u) for u in WANTED]) for x in X]
    assert_close(line.ask(target=at(threshold=0.5)), expected)
    assert line.ask(target=at(threshold=1e3)).scores["mi"].max() < 1e-6


def test_a_level_set_that_is_known_closely_is_not_missed():
    """The side is in doubt for under 1% of the inputs."""

    def outcome(a, b, x):
        pm.Normal("y", x + a / 300, 0.003 * (1 + x**2), observed=NONE)

    study, wanted = planner(model_of(outcome), {"x": X}), np.linspace(0, 3, 2000)
    distances = 300 * (wanted[np.abs(wanted - 1) < 0.02] - 1)
    rho = 1 / np.hypot(1, 0.9 * (1 + X**2))
    exact = [sum(side(r, z) for z in distances) / len(wanted) for r in rho]
    for inputs in {"x": wanted}, ip.Box(x=(0, 3)):
        scores = study.ask(target=ip.Predictions(inputs, threshold=1.0)).scores
        assert scores["mi"].to_numpy() == pytest.approx(exact, rel=0.12)
        assert np.all(np.abs(scores["mi"] - exact) < 3 * scores["se"])


def test_binary_outcomes_with_and_without_a_threshold(logistic):
    assert_close(logistic.ask(), enumerated(answers), 0.01)
    sides = enumerated(answers, lambda x: np.array([answers(x)[1] > 0.75, answers(x)[1] <= 0.75]))
    assert_close(logistic.ask(target=at(threshold=0.75)), sides, 0.012)


def test_the_errors_are_as_large_as_the_spread_between_seeds(logistic):
    exact, errors = enumerated(answers), []
    for seed in range(25):
        other = logistic.copy(seed)
        other.refresh()
        scores = other.ask().scores
        errors.append((scores["mi"] - exact) / scores["se"])
    assert 0.7 < np.sqrt(np.mean(np.square(errors))) < 1.4


FAMILIES = {
    "a shared unknown noise": (
        lambda a, b, x: pm.Normal("y", a * x, pm.math.exp(b) / 2, observed=NONE),
        cells(lambda x: stats.norm(A * x, np.exp(B) / 2), np.sinh(np.linspace(-7, 7, 120)) / 10),
    ),
    "a curve that folds": (
        lambda a, b, x: pm.Normal("y", pm.math.sin(2 * a * x + b / 5), 0.3, observed=NONE),
        cells(lambda x: stats.norm(np.sin(2 * A * x + B / 5), 0.3), np.linspace(-2, 2, 60)),
    ),
    "heavy tails": (
        lambda a, b, x: pm.Cauchy("y", a + b * x, 0.5, observed=NONE),
        cells(lambda x: stats.cauchy(A + B * x, 0.5), np.linspace(-10, 10, 100)),
    ),
    "counts": (
        lambda a, b, x: pm.Poisson("y", pm.math.exp((a + b * x) / 2), observed=NONE),
        cells(lambda x: stats.poisson(np.exp((A + B * x) / 2)), np.arange(100)),
    ),
    "censored": (
        lambda a, b, x: pm.Censored("y", pm.Normal.dist(a + b * x, 0.4), 0, None, observed=NONE),
        cells(lambda x: stats.norm(A + B * x, 0.4), np.linspace(0, 9, 80)),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_outcomes_that_are_far_from_normal(name):
    outcome, probs = FAMILIES[name]
    assert_close(planner(model_of(outcome), {"x": X}, target=at()).ask(), enumerated(probs), 0.04)


def test_inputs_whose_blocks_have_different_numbers_of_values():
    def trials(x):
        return 1 + 3 * (x > 0) + 20 * (x > 1.5)

    def outcome(a, b, x):
        pm.Binomial("y", trials(x), logit_p=a + b * x, observed=NONE)

    def probs(x):
        return stats.binom.pmf(np.arange(25)[:, None], trials(x), special.expit(A + B * x))

    wanted = np.linspace(-2, 2, 90)
    others = [probs(x) for x in wanted]
    exact = [np.mean([information(p * PRIOR @ q.T) for q in others]) for p in map(probs, X)]
    study = planner(model_of(outcome), {"x": X}, target=ip.Predictions({"x": wanted}))
    assert_close(study.ask(), exact)


def test_several_outcomes():
    def outcome(a, b, x):
        y = pm.Normal("y", a + b * x, 0.5, observed=NONE)
        pm.Normal("z", 2 * y, 1, observed=NONE)

    study = planner(model_of(outcome), {"x": X})
    assert_close(study.ask(target=at(outcome="y")), linear(0.5), 0.03)
    assert_close(study.ask(target=at()), linear(0.5), 0.03)
    rho = (1 + np.outer(X, WANTED)) ** 2 / np.outer(1.25 + X**2, 1.5 + WANTED**2)
    assert_close(study.ask(target=at(outcome="z")), -np.log1p(-rho).mean(axis=1) / 2, 0.03)
    gap = study.predict({"x": [1.0]}, outcome="z") - 2 * study.predict({"x": [1.0]}, outcome="y")
    assert gap.std() < 0.15
    with pytest.raises(ip.OptionError, match="Name one of 'y', 'z' in outcome="):
        study.predict({"x": [1.0]})
    with pytest.raises(ip.OptionError, match="A threshold concerns one outcome"):
        study.ask(target=at(threshold=0))


def test_all_groups_of_a_hierarchy_and_one_that_is_added():
    with pm.Model(coords={"groups": ["a", "b", "c"]}) as model:
        effect = pm.Normal("effect", pm.Normal("typical"), 1, dims="groups")
        pm.Normal("y", effect[pm.Data("group", np.zeros(0, int))], 0.5, observed=NONE)
    study = planner(model, {"group": ["a", "b", "c"]}, target=ip.Predictions())
    study.tell({"group": "a"}, 0.3)
    study.add_levels(group=["d"])
    after = conjugate(np.eye(4) + 1, np.eye(4)[:1], np.zeros(1), 0.5)[1]
    total = np.diag(after) + 0.25
    assert_close(study.ask(), -np.log1p(-(after**2) / np.outer(total, total)).mean(axis=1) / 2)


def test_rival_models():
    def rival(slope):
        return model_of(lambda a, b, x: pm.Bernoulli("y", logit_p=a + slope * x, observed=NONE))

    def probs(x):
        return special.expit((A + np.sign(B) * x) * np.array([[-1], [1]]))

    study = planner(ip.compare_models({"up": rival(1), "down": rival(-1)}), {"x": X}, target=at())
    assert_close(study.ask(), enumerated(probs), 0.01)
    assert float(study.predict({"x": [2.0]}).mean()) == pytest.approx(0.5, abs=0.03)


def test_particles_that_predict_nothing_are_left_out():
    model = model_of(lambda a, b, x: pm.Normal("y", b, pm.math.sqrt(a + 2 - x), observed=NONE))
    study = planner(model, {"x": [-9.0, 0.0]}, target=ip.Predictions({"x": [-9.0]}))
    with pytest.warns(ip.InfoplanWarning, match="predict NaN"):
        assert study.ask().action == {"x": 0.0}
    with pytest.raises(ip.ActionError, match=r"At x=50 .* Leave that action out"):
        study.ask(target=ip.Predictions({"x": [-9.0, 50.0]}))
    with pytest.raises(ip.ActionError, match=r"At x=0 .* NaN for \d+ of 4000 draws"):
        study.predict({"x": [0.0]})


def test_a_plate_and_pending_runs(line):
    plan = line.ask(batch=96)
    exact = linear_design(plan.actions["x"], 0.5).mean()
    assert plan.mi == pytest.approx(exact, abs=1e-4)
    assert (
        exact > max(linear_design([-2] * k + [2] * (96 - k), 0.5).mean() for k in range(97)) - 1e-3
    )
    study = line.copy()
    study.commit(study.evaluate({"x": [2.0, 2.0]}))
    added = linear_design([2, 2, -2, 0], 0.5) - linear_design([2, 2], 0.5)
    assert study.evaluate({"x": [-2.0, 0.0]}).mi == pytest.approx(added.mean(), abs=1e-4)


def test_a_batch_for_a_threshold(line):
    plan, sd = line.ask(batch=12, target=at(threshold=0.5)), np.hypot(1, WANTED)
    left = (sd**2 + 0.25) * np.exp(-2 * linear_design(plan.actions["x"], 0.5)) - 0.25
    exact = np.mean(list(map(side, np.sqrt(1 - left / sd**2), 0.5 / sd)))
    assert plan.mi == pytest.approx(exact, abs=0.015) and plan.se < 0.025


@pytest.mark.parametrize("size", [3, 40])
def test_a_batch_of_binary_runs(logistic, size):
    plan = logistic.evaluate({"x": [-2.0] + [0.5] * (size - 1)})
    counts = stats.binom.pmf(np.arange(size)[:, None], size - 1, answers(0.5)[1])
    joint = (answers(-2)[:, None] * counts).reshape(-1, len(A))
    exact = np.mean([information(joint * PRIOR @ answers(x).T) for x in WANTED])
    assert abs(plan.mi - exact) < 2.5 * plan.se < 0.5 * exact


def test_predict_gives_means_that_go_with_the_posterior_and_independent_noise(line):
    study = line.copy()
    study.tell({"x": 1.0}, 0.7)
    table = pd.DataFrame({"x": [3.0, 3.0]}, index=["near", "again"])
    means = study.predict(table)
    assert means.dims == ("chain", "draw", "candidate")
    assert np.allclose(means.sel(candidate="near"), study.posterior("a") + 3 * study.posterior("b"))
    noise = (study.predict(table, noise=True) - means).to_numpy().reshape(-1, 2)
    assert np.cov(noise.T) == pytest.approx(np.eye(2) / 4, abs=0.02)


MEANS = {
    "formula": (lambda m: pm.LogNormal("y", m, 0.5, observed=NONE), lambda m: np.exp(m + 1 / 8)),
    "censored": (
        lambda m: pm.Censored("y", pm.Normal.dist(m), 0, None, observed=NONE),
        lambda m: m * stats.norm.cdf(m) + stats.norm.pdf(m),
    ),
    "sum": (
        lambda m: pm.OrderedLogistic("y", m, np.array([-1.0, 1]), observed=NONE, compute_p=False),
        lambda m: special.expit(m + 1) + special.expit(m - 1),
    ),
    "quadrature": (
        lambda m: pm.TruncatedNormal("y", m, 1, lower=0, observed=NONE),
        lambda m: m + stats.norm.pdf(m) / stats.norm.cdf(m),
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_the_mean_of_other_families(name):
    outcome, mean = MEANS[name]
    study = planner(model_of(lambda a, b, x: outcome(a + b * x)), {"x": X}, draws=250)
    found = study.predict({"x": [0.0]}).isel(candidate=0)
    gap = np.abs(found - mean(study.posterior("a").to_numpy()))
    assert gap.quantile(0.99) < 0.04 if name == "quadrature" else gap.max() < 1e-5


def test_saving_loading_and_rehearsal(line, tmp_path):
    weighted = at(weights=[1, 2, 3, 4], threshold=0.5, outcome="y")
    for number, target in enumerate([weighted, ip.Predictions(ip.Box(x=(0, 1))), ip.Predictions()]):
        path = tmp_path / f"{number}.nc"
        study = planner(line_model(0.5), {"x": X}, target=target, path=path, draws=250)
        again = ip.Planner.load(path, line_model(0.5))
        pd.testing.assert_frame_equal(again.ask().scores, study.ask().scores)
    assert ip.Planner.load(path, line_model(0.5), target="a").ask().action == {"x": 0.0}
    assert list(line.ask().expected_sd.index) == ["a", "b"]
    assert "adaptive" in repr(ip.simulate(study, steps=2, repeats=2, random_seed=1))


def test_a_study_from_an_earlier_release_goes_on():
    """Its target has weights and a threshold. The file must never be written again."""
    path = Path(__file__).parents[1] / "study" / "saved" / "format2-predictions.nc"
    study = ip.Planner.load(path, line_model(0.5), autosave=False)
    same = study.ask(target=at(weights=[1, 2, 3, 4], threshold=0.5))
    pd.testing.assert_frame_equal(study.ask().scores, same.scores)


def test_a_target_for_one_call_leaves_the_planner_as_it_was(line):
    plan = line.ask(target="a")
    assert plan.action == {"x": 0.0} and list(plan.expected_sd.index) == ["a"]
    assert line.ask().action == {"x": 2.0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {"x": []}}, "is empty"),
        ({"inputs": {}}, "no columns"),
        ({"inputs": [1, 2]}, "are a list; expected a table"),
        ({"inputs": {"z": [1]}}, "do not fit the model.*unknown 'z'"),
        ({"inputs": {"x": [np.nan]}}, "do not fit the model"),
        ({"inputs": {"x": np.zeros((2, 3, 3))}}, "do not fit the model"),
        ({"weights": [1, -1, 1, 1]}, "not negative"),
        ({"weights": [1, np.nan, 1, 1]}, "finite"),
        ({"weights": [0, 0, 0, 0]}, "All the weights are zero"),
        ({"weights": [1, 2]}, "2 weights for 4 inputs"),
        ({"weights": "abc"}, "must be numbers"),
        ({"inputs": ip.Box(x=(0, 1)), "weights": [1]}, "need a table"),
        ({"threshold": np.nan}, "finite number"),
        ({"outcome": "z"}, "expected one of 'y'"),
    ],
)
def test_bad_input(line, arguments, message):
    with pytest.raises(ip.InfoplanError, match=message):
        line.ask(target=ip.Predictions(**arguments))


def test_a_gene_network_is_refused():
    network = ip.GeneNetwork(["a", "b"], prior=ip.NetworkPrior(centre=0, scale=1))
    with pytest.raises(ip.OptionError, match="cannot be used with a gene network"):
        planner(network, {"knockout": ["a", "b"]}, target=ip.Predictions())
