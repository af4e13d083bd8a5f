"""Loops on arrays of particles and on tapes, against PyTensor's own values and SciPy's solver."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.scan import until
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.model.graph import evaluate, loops, vectorised
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.graph.rewriting import simplify
from tests.helpers import assert_scores, draws, normal_nodes, planner, table_mi
from tests.model.graph import odes
from tests.model.graph.odes import scan
from tests.model.graph.test_evaluator import assert_same_when_batched, pytensors
from tests.model.graph.test_tape import taped


def decay(start, rate, steps=4):
    def step(y, rate):
        return y - 0.1 * pt.tanh(rate * y)

    return scan(step, outputs_info=start, non_sequences=rate, n_steps=steps)


def with_taps(a, b, i):
    def step(before, now, oldest, last, scale):
        return pt.sin(oldest) * before + last * now * scale

    sequence = {"input": pt.concatenate([b, a[:1]]), "taps": [-1, 0]}
    state = {"initial": a[:3], "taps": [-3, -1]}
    return scan(step, sequences=sequence, outputs_info=state, non_sequences=b[i])


def several(a, b, i):
    def step(x, level, count, weights):
        return level * x + weights[count], (count + 1) % 4, pt.exp(-(level**2)), weights.sum()

    states = [b[0], i, None, None]
    level, count, bell, same = scan(step, sequences=a, outputs_info=states, non_sequences=b)
    return level + count + bell + same


def nested(a, b, i):
    def step(x, y, rate):
        return decay(y + x, rate, 2)[-1]

    return scan(step, sequences=a, outputs_info=b[1], non_sequences=b[0])


def by_matrix(a, b, i):
    return scan(lambda y, m: m @ y, outputs_info=a, non_sequences=pt.outer(a, b) / 4, n_steps=3)[1]


def truncated(a, b, i):
    path = scan(lambda x, y: pt.sin(x * y), sequences=a, outputs_info=b[0], truncate_gradient=2)
    return pt.grad(path[-1], a)


# As `STEPS`, each takes two vectors of four numbers and an index, and gives such a vector.
LOOPS = {
    "by particle": lambda a, b, i: decay(a[0], a[1])[::-1] * b,
    "by action": lambda a, b, i: decay(b[0], b[i]) + a,
    "by both": lambda a, b, i: decay(b, a)[i],
    "from a constant": lambda a, b, i: decay(np.ones(4), a)[-1] + decay(np.float64(1), 0.3 + b[0]),
    "of constants": lambda a, b, i: decay(np.float64(1), pt.constant(0.3, dtype="float64")) * a,
    "a map": lambda a, b, i: scan(lambda x, y: x * y, sequences=[a, b], go_backwards=True),
    "no step": lambda a, b, i: a + decay(a[0], b[0], i.shape.size).sum(),
    "taps": with_taps,
    "several": several,
    "nested": nested,
    "matrix": by_matrix,
}
GRADIENTS = {
    "gradient": lambda a, b, i: pt.grad(decay(b, a).prod(), a),
    "gradient with taps": lambda a, b, i: pt.grad(with_taps(a, b, i).sum(), a),
    "truncated gradient": truncated,
}


@pytest.fixture
def nothing_compiled(monkeypatch):
    """Make it an error to leave a loop, or a whole graph, to PyTensor's compiler."""

    def refuse(*_):
        pytest.fail("PyTensor was asked to compile.")

    monkeypatch.setattr(evaluate, "_compiled", lambda node: refuse)
    monkeypatch.setattr(vectorised, "_one_by_one", refuse)


@pytest.mark.parametrize("name", [*LOOPS, *GRADIENTS])
def test_a_loop_is_the_same_when_batched(name, nothing_compiled):
    assert_same_when_batched((LOOPS | GRADIENTS)[name], 0)


@pytest.mark.parametrize("name", [name for name in LOOPS if name != "several"])
def test_a_loop_is_the_same_on_a_tape(name):
    point = pt.vector(shape=(8,))
    output = LOOPS[name](point[:4], point[4:], pt.constant(2, dtype="int64"))
    density = (output * np.array([1.0, -2.0, 3.0, 0.5])).sum()
    rows, function = np.random.default_rng(0).normal(size=(2, 8)), pytensors([point], density)
    values, gradients = taped(simplify([density])[0], point, rows)
    np.testing.assert_allclose(values, list(map(function, rows)), 1e-9)
    slopes = [[(function(x + h) - function(x - h)) / 2e-6 for h in 1e-6 * np.eye(8)] for x in rows]
    np.testing.assert_allclose(gradients, slopes, 1e-6, 1e-7)


def test_a_loop_that_can_stop_early_is_left_to_pytensor():
    start = pt.dscalar()
    path = scan(lambda y: (y / 2, until(y < 1)), outputs_info=start, n_steps=9)
    assert not loops.is_plain_loop(path.owner.inputs[0].owner.op)
    assert loops.is_plain_loop(decay(start, start).owner.inputs[0].owner.op)


def doublings(rate, start):
    """The sizes of a colony, hour by hour, until it has passed 4 or 20 hours are over."""

    def hour(size, rate):
        return size * (1 + rate), until(size * (1 + rate) > 4)

    return scan(hour, outputs_info=start, non_sequences=rate, n_steps=20)


@pytest.mark.parametrize("summary", [lambda x: x[-1], lambda x: x.shape[0], lambda x: x.sum()])
def test_a_loop_stops_at_another_step_for_each_particle_and_action(summary):
    with pm.Model() as model:
        rate = pm.LogNormal("rate", -1, 1)
        pm.Deterministic("hours", doublings(rate, np.float64(1)).shape[0])
        pm.Normal("y", summary(doublings(rate, pm.Data("start", 1.0))), 3)
    study = planner(model, {"start": [1.0, 3.0]}, outcomes="y", draws=50, chains=2)
    assert np.isfinite(study.ask().scores["mi"]).all()
    study.tell({"start": 3.0}, 4.5)

    def path(rate, start):
        sizes = start * (1 + rate) ** np.arange(1, 21)
        return sizes[: 1 + np.sum(sizes <= 4)]

    rates = draws(study, "rate")
    assert draws(study, "hours").tolist() == [len(path(x, 1)) for x in rates]
    expected = [[summary(path(x, start)) for start in (1, 3)] for x in rates]
    np.testing.assert_allclose(study.predict({"start": [1.0, 3.0]}).values.reshape(-1, 2), expected)


def test_the_length_of_a_loop_is_not_taken_for_a_number_of_rows():
    """In this model, rows are sought by a length of 13, which this action's loop has too."""
    with pm.Model() as model:
        rate, start = pm.Normal("rate", 1, 0.01), pm.Data("start", 3.0)
        pm.Normal("y", start + doublings(rate, start).sum(), 3)
    study = planner(model, {"start": [7e-4]}, outcomes="y", draws=50, chains=2)
    sizes = 7e-4 * (1 + draws(study, "rate")[:, None]) ** np.arange(14)
    np.testing.assert_allclose(study.predict({"start": [7e-4]}).values.ravel(), sizes.sum(axis=1))


def test_a_long_loop_is_run_in_pieces(monkeypatch):
    sizes, run = [], loops.Loop.run

    def recording(*arguments):
        sizes.append((paths := run(*arguments))[0].size)
        return paths

    monkeypatch.setattr(loops.Loop, "run", recording)
    monkeypatch.setattr(vectorised, "MAX_KEPT", 8000)
    rate, dose = pt.dscalar(), pt.dscalar()
    outputs = simplify([decay(dose, rate, 20)[-1], 2 * dose])
    rates, doses = np.linspace(0, 1, 500)[None], np.arange(1.0, 4)[:, None]
    last, twice = vectorised.at_once(outputs, {rate: [1, None], dose: [None, 1]})(rates, doses)
    expected = doses
    for _ in range(20):
        expected = expected - 0.1 * np.tanh(rates * expected)
    np.testing.assert_allclose(last, expected)
    np.testing.assert_array_equal(twice, 2 * doses)
    assert len(sizes) > 1 and max(sizes) < 9000


def test_one_solution_serves_all_candidates(monkeypatch):
    model, actions, *_ = odes.elimination(odes.labels, 100, np.arange(100))
    study, solved, run = planner(model, actions, cores=1), [], loops.Loop.run
    study.ask()

    def recording(*arguments):
        solved.append((paths := run(*arguments))[0].shape)
        return paths

    study.tell({"t": "24 h"}, 1.0)
    assert study.diagnostics["resampled"].iloc[-1]
    monkeypatch.setattr(loops.Loop, "run", recording)
    study.ask()
    particles, tails = (shape for shape in solved if shape[1] > 2)
    assert particles == (1, 4000, 101) and tails[::2] == (1, 101) and tails[1] < 400


def on_a_grid(hours, doses):
    """Values of the latents with their prior weights, and SciPy's solution for each candidate."""
    z, weights = normal_nodes(121)
    axes = (median * np.exp(odes.SPREAD * z) for median in odes.PRIOR.values())
    vmax, km = (x.ravel() for x in np.meshgrid(*axes))
    means = [odes.solution(t, vmax, km, dose) for t, dose in zip(hours, doses, strict=True)]
    return vmax, np.outer(weights, weights).ravel(), np.array(means)


@pytest.mark.parametrize("spelling", odes.SPELLINGS, ids=lambda x: x.__name__)
def test_an_ode_agrees_with_scipys_solver(spelling, nothing_compiled):
    model, actions, hours, doses = odes.elimination(spelling, 48, np.array([3, 12, 30]))
    study = planner(model, actions, draws=500)
    latents = [draws(study, name) for name in odes.PRIOR]
    exact = [odes.solution(t, *latents, dose) for t, dose in zip(hours, doses, strict=True)]
    crude = spelling in (odes.euler, odes.taps, odes.system, odes.interpolated)
    predicted = study.predict(actions).to_numpy().reshape(-1, 3).T
    np.testing.assert_allclose(predicted, exact, atol=0.03 if crude else 1e-3)

    vmax, weights, means = on_a_grid(hours, doses)
    y = np.arange(-1, 16, 0.1)[:, None]
    tables = (0.1 * stats.norm.pdf(y, mean, odes.NOISE) for mean in means)
    assert_scores(study.ask(), [table_mi(table, weights) for table in tables])

    seen = means @ weights - [0.1, 0.3, 0.9]
    study.tell(pd.DataFrame({**actions, "y": seen}))
    logs = np.log(weights) + stats.norm.logpdf(seen[:, None], means, odes.NOISE).sum(axis=0)
    mean = special.softmax(logs) @ vmax
    sd = np.sqrt(special.softmax(logs) @ (vmax - mean) ** 2)
    assert study.diagnostics["resampled"].iloc[-1]
    assert study.log_evidence == pytest.approx(special.logsumexp(logs), abs=0.15)
    assert draws(study, "vmax").mean() == pytest.approx(mean, abs=0.15 * sd)
    assert draws(study, "vmax").std() == pytest.approx(sd, rel=0.1)


def test_a_latent_that_a_step_takes_from_outside_is_named_as_the_fault():
    with pm.Model() as model:
        rate = pm.Beta("rate", 2, 2)
        path = scan(lambda y: y * rate, outputs_info=np.float64(1), n_steps=3)
    with pytest.raises(ip.ModelError, match="non_sequences"):
        Latents(model).function([path])
