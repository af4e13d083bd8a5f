import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymc_infoplan as ip
from pymc_infoplan.core.runs import Run, action_at
from tests.networks import reference as ref

POINTS = ref.as_points(ref.all_graphs())
BOTH = ref.Model(1.3, "shift")
each_model = pytest.mark.parametrize("model", [ref.Model(1.3), ref.Model(0, "shift"), BOTH])
ACTIONS = {
    "knockout": np.array([None, "b", "d", None, None, "c"], dtype=object),
    "level": np.array([0.0, 0.0, -2.5, 0.0, 0.0, 1.0]),
    "drug": np.array([None, None, None, "a", "d", "b"], dtype=object),
}


def repeated_treatments():
    """Return rows in which treatments recur, one of them at two levels, and all genes shift."""
    rng = np.random.default_rng(5)
    done = [{"knockout": "b"}, {"drug": "a"}, {"knockout": "b", "level": 1.0}, {"drug": "d"}]
    done += [{"knockout": "c", "drug": "b"}, {"drug": "b"}]
    rows = pd.DataFrame([ref.experiment(rng, **action) | action for action in done * 2])
    rows[["a", "d"]] += [0.8, -0.6]
    return pd.concat([ref.table(), rows], ignore_index=True)


DATA = repeated_treatments()


def planner_for(data, model, actions, moves="auto", **options):
    network = ip.GeneNetwork(ref.GENES, data, moves=moves, **model.options)
    return ip.Planner(network, actions, random_seed=1, cores=1, **options)


def edges(planner):
    return planner.posterior("edges").mean(["chain", "draw"]).values


@each_model
def test_likelihood_of_every_graph_matches_a_regression_with_a_column_per_shift(model):
    runs = ref.as_runs(DATA[10:])
    found = ref.problem(DATA[:10], **model.options).log_likelihood(POINTS, runs[3:], runs[:3])
    expected = ref.log_marginals(DATA, model) - ref.log_marginals(DATA[:13], model)
    np.testing.assert_allclose(found, expected)


@each_model
def test_density_of_an_outcome_is_the_likelihood_of_telling_it(model):
    problem, history = ref.problem(DATA[:12], **model.options), ref.as_runs(DATA[12:])
    predictive = problem.predict(POINTS, history, ACTIONS)
    outcomes = predictive.simulate(np.arange(0, 540, 9), seed=1)
    density = predictive.log_density(outcomes, slice(None))
    for a in range(6):
        action = action_at(ACTIONS, a)
        outcome = problem.schema.check_outcome(action, predictive.named(outcomes[a, -1], a))
        told = problem.log_likelihood(POINTS, [Run("new", action, outcome)], history)
        np.testing.assert_allclose(density[a, -1], told, atol=1e-4)


@each_model
def test_simulated_levels_follow_each_gene_s_conditional(model):
    parents = [[2], [0, 2], [], [0, 1, 2]]
    graph = np.array([[sum(1 << p for p in those) for those in parents]])
    predictive = ref.problem(DATA, **model.options).predict(graph, [], ACTIONS)
    z = (predictive.simulate(np.zeros(8000, int), 2) - ref.CENTRE) / ref.SCALE
    for a, child in np.ndindex(6, 4):
        done = ACTIONS["knockout"][a], ACTIONS["drug"][a]
        if model.follows(child, *done):
            given = ref.conditional(DATA, child, parents[child], model, *done)
            ranks = stats.t.cdf(z[a, :, child], *given(z[a]))
            assert stats.kstest(ranks, "uniform").pvalue > 0.001


def test_weights_follow_their_posterior_with_the_shifts_integrated_out():
    points, rng = np.tile([0, 0b0001, 0, 0b0110], (20_000, 1)), np.random.default_rng(0)
    drawn = ref.problem(DATA, **BOTH.options).quantities.variables(points, [], None, rng)
    weights = drawn["weights"].sel(parent=["b", "c"], child="d").values
    weights = weights * ref.SCALE[1:3] / ref.SCALE[3]
    mean, covariance, noise, freedom = ref.coefficients(DATA, 3, [1, 2], BOTH)
    np.testing.assert_allclose(weights.mean(axis=0), mean[1:3], atol=0.01)
    expected = covariance[1:3, 1:3] * noise * freedom / (freedom - 2)
    np.testing.assert_allclose(np.cov(weights.T), expected, atol=0.04 * expected.max())


def test_information_matches_enumeration():
    done = [(None, None), ("b", None), (None, "a"), (None, "c")]  # the last is untried
    actions = dict(zip(["knockout", "drug"], map(list, zip(*done, strict=True)), strict=True))
    found = planner_for(DATA[:13], BOTH, actions).ask().scores["mi"]
    expected = [ref.information(DATA[:13], gene, 3000, BOTH, drug) for gene, drug in done]
    np.testing.assert_allclose(found, expected, atol=0.03)


@pytest.mark.parametrize("moves", ["exact", "mixed"])
def test_told_rows_give_the_enumerated_posterior_and_evidence(moves):
    planner = planner_for(DATA[:9], BOTH, {"drug": ["a"]}, moves, draws=3000)
    planner.tell(DATA[9:15])
    planner.tell(DATA[15:])
    before, after = ref.log_marginals(DATA[:9], BOTH), ref.log_marginals(DATA, BOTH)
    np.testing.assert_allclose(edges(planner), ref.edge_probabilities(after), atol=0.025)
    evidence = np.logaddexp.reduce(after) - np.logaddexp.reduce(before)
    assert planner.log_evidence == pytest.approx(evidence, abs=0.1)


def exact_edges(data, model):
    scores = ref.problem(data, **model.options).statistics([]).log_marginal(POINTS)
    return ref.edge_probabilities(scores)


def test_an_effect_off_target_is_no_longer_taken_for_an_edge():
    rng = np.random.default_rng(7)
    treated = pd.DataFrame([ref.experiment(rng, "d", 3.0) for _ in range(30)])
    treated = treated.assign(knockout="d", level=3.0, c=treated["c"] + 1.5)  # d acts on nothing
    data = pd.concat([ref.table(60, interventions=False), treated], ignore_index=True)
    assert exact_edges(data, ref.PLAIN)[3, 2] > 0.95
    assert exact_edges(data, ref.Model(3.0))[2, 3] > 0.9


def test_a_drug_that_only_shifts_its_target_no_longer_reverses_an_edge():
    rng = np.random.default_rng(8)
    treated = pd.DataFrame([ref.experiment(rng) for _ in range(60)])
    treated = treated.assign(drug="b", b=treated["b"] + 0.5, d=treated["d"] - 0.7 * 0.5)
    data = pd.concat([ref.table(60, interventions=False), treated], ignore_index=True)
    assert exact_edges(data, ref.PLAIN)[1, 0] > 0.95
    assert exact_edges(data, ref.Model(0, "shift"))[0, 1] > 0.8


def test_a_saved_study_resumes_and_notices_other_shifts_before_any_treatment(tmp_path):
    models = [ref.PLAIN, ref.Model(1.3), ref.Model(0, "shift"), BOTH]
    options = [model.options for model in models]
    options.append(BOTH.options | {"prior": dataclasses.replace(BOTH.options["prior"], drug_sd=2)})
    networks = [ip.GeneNetwork(ref.GENES, DATA[:8], **each) for each in options]
    for i, network in enumerate(networks):
        planner = ip.Planner(network, {"drug": [None, "a"]}, draws=100, cores=1, random_seed=1)
        planner.save(tmp_path / f"{i}.nc")
    resumed = ip.Planner.load(tmp_path / f"{i}.nc", network)
    pd.testing.assert_frame_equal(resumed.ask().scores, planner.ask().scores)
    for i, j in itertools.combinations(range(len(networks)), 2):
        with pytest.raises(ip.InfoplanError, match="its priors"):
            ip.Planner.load(tmp_path / f"{i}.nc", networks[j])


@pytest.mark.parametrize("value", [-1, np.nan, np.inf, True, "1", None])
def test_bad_shift_sd(value):
    with pytest.raises(ip.InfoplanError, match="shift_sd must be a number from 0 to 100"):
        ip.NetworkPrior(shift_sd=value)


@pytest.mark.parametrize("value", ["soft", None, np.array(["cut", "shift"])])
def test_bad_drug_effect(value):
    with pytest.raises(ip.InfoplanError, match="drug_effect must be one of 'cut', 'shift'"):
        ip.GeneNetwork(ref.GENES, drug_effect=value)
