"""Many dimensions, thin rules and long tables, against closed forms."""

import tracemalloc

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from pymc_infoplan.search import climb, racing
from pymc_infoplan.space.box import Ranges
from pymc_infoplan.space.constraints import Constraints
from pymc_infoplan.space.region import Region
from tests.helpers import line_model, planner

W = np.resize([1.0, -2, 3], 10) / np.sqrt(43)
"""Of length one."""
CUBE = ip.Box(x=(-np.ones(10), np.ones(10)))


def scaled(size, gain):
    """The information is log(1 + gain(x)^2) / 2."""
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, size)))
        pm.Normal("y", pm.Normal("a") * gain(x), observed=np.zeros(0))
    return model


def share(gain, best):
    return np.log1p(gain**2) / np.log1p(best**2)


def rule(allows):
    return lambda candidates, planner=None: allows(np.stack(candidates["x"]))


@pytest.fixture(scope="module")
def contrast():
    return planner(scaled(10, lambda x: x @ W), CUBE, draws=250)


def test_a_peak_in_200_dimensions():
    centre = np.random.default_rng(0).uniform(0.1, 0.9, 200)

    def gain(x):
        return 2 / (1 + ((x - centre) ** 2 * np.geomspace(0.1, 3, 200)).sum(axis=-1))

    plan = planner(scaled(200, gain), ip.Box(x=(np.zeros(200), np.ones(200))), draws=250).ask()
    assert share(gain(plan.action["x"]), 2) > 0.99
    assert plan.mi == pytest.approx(np.log(5) / 2, abs=4 * plan.se)


def test_a_target_is_climbed_without_gradients():
    other = W + np.linspace(-0.3, 0.3, 10)
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 10)))
        mean = pm.Normal("a") * (x @ W) + pm.Normal("b") * (x @ other)
        pm.Normal("y", mean, 2, observed=np.zeros(0))

    def gain(x):
        return (x @ W) / np.hypot(2, x @ other)

    # At the best action, the nuisance is cancelled as far as pays: sign(W - t other), for some t.
    best = max(gain(np.sign(W - t * other)) for t in np.linspace(0, 2, 400))
    assert share(gain(planner(model, CUBE, target="a").ask().action["x"]), best) > 0.98


def test_a_climb_divides_by_the_cost(contrast):
    plan = contrast.ask(cost=rule(lambda x: 1 + (x**2).sum(axis=1)))
    x = plan.action["x"]
    # Along W, log(1 + r^2) / (1 + r^2) is greatest where 1 + r^2 = e.
    assert np.log1p((x @ W) ** 2) / (1 + x @ x) > 0.98 / np.e


@pytest.mark.parametrize(
    ("allows", "best"),
    [
        (lambda x: (x**2).sum(axis=1) <= 0.25, 0.5),
        (lambda x: np.abs(x).sum(axis=1) <= 1, W.max()),
        (lambda x: (x + 1).sum(axis=1) <= 0.5, W.sum() + 0.5 * -W.min()),
    ],
    ids=["ball", "budget", "corner"],
)
def test_a_thin_rule(contrast, allows, best):
    plan = contrast.ask(allowed=rule(allows))
    assert rule(allows)(plan.candidates).all()
    assert 0.98 < share(plan.action["x"] @ W, best) <= 1 + 1e-9


def test_a_rule_that_allows_nothing(contrast):
    with pytest.raises(ip.NoActionLeft, match=r"narrow the Box.*ip\.Simplex"):
        contrast.ask(allowed=rule(lambda x: x.sum(axis=1) > 11))


def test_a_thin_region_is_sampled_evenly():
    box = Ranges.of(ip.Box(x=(np.zeros(10), np.ones(10))))
    constraints = Constraints(allowed=rule(lambda x: x.sum(axis=1) <= 1))
    x = Region(box, constraints, [], dict).sample(400, np.random.default_rng(0))
    assert stats.kstest(x.sum(axis=1), stats.beta(10, 1).cdf).pvalue > 1e-3
    assert stats.kstest(x[:, 0], stats.beta(1, 10).cdf).pvalue > 1e-3


def test_a_climb_that_is_cut_short_warns(contrast, monkeypatch):
    monkeypatch.setattr(climb, "MAX_ITERATIONS", 1)
    with pytest.warns(ip.InfoplanWarning, match="not converged: its score was still rising"):
        contrast.ask()


def test_a_needle_that_is_missed_warns():
    model = scaled(10, lambda x: pm.math.exp(-1e5 * ((x - W) ** 2).sum(axis=-1)))
    with pytest.warns(ip.InfoplanWarning, match="not converged: no action that it tried teaches"):
        planner(model, CUBE, draws=100).ask()


def test_a_table_in_many_chunks_is_scored_as_in_one(monkeypatch):
    x = np.random.default_rng(0).permutation(np.linspace(-3, 2, 2000))
    study = planner(line_model(), {"x": x}, allowed=x > -2.5)
    whole = study.ask()
    monkeypatch.setattr(racing, "CHUNK", 100)
    parts = study.ask()
    assert parts.action == whole.action == {"x": x[x > -2.5].min()}
    np.testing.assert_allclose(parts.scores["mi"], np.log(2 + x**2) / 2, atol=0.15)
    for name in ("mi", "se", "p_best"):
        np.testing.assert_allclose(parts.scores[name], whole.scores[name], atol=1e-4)


def test_a_candidate_takes_less_memory_than_its_covariance(monkeypatch):
    monkeypatch.setattr(racing, "CHUNK", 1024)
    monkeypatch.setattr(racing, "MAX_RIVALS", 1024)
    study, peaks = planner(line_model(), {"x": [0.0, 1]}, draws=32, cores=1), []
    study.ask()
    for count in (25_000, 45_000):  # both long enough to fill the buffers of a fixed size
        tracemalloc.start()
        study.ask({"x": np.linspace(-3, 2, count)})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 20_000 < 256
