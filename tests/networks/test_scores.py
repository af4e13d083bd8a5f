import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import pymc_infoplan as ip
from pymc_infoplan.core.runs import Run
from pymc_infoplan.networks.scores import adjacency
from tests.networks import reference as ref

POINTS = ref.as_points(ref.all_graphs())


def test_there_are_543_graphs_and_masks_unpack_to_them():
    assert len(POINTS) == 543
    np.testing.assert_array_equal(adjacency(POINTS), ref.all_graphs())


def test_likelihood_of_every_graph_matches_the_multivariate_t():
    data = ref.table()
    runs = ref.as_runs(data[4:])
    found = ref.problem(data[:4]).log_likelihood(POINTS, runs[2:], runs[:2])
    np.testing.assert_allclose(found, ref.log_marginals(data) - ref.log_marginals(data[:6]))


def test_local_score_matches_numerical_integration():
    a, b = np.array([0.2, 1.9, -0.7]), np.array([1.1, 3.0, 1.4])
    runs = [Run(str(i), {"knockout": "a", "level": a[i]}, {"a": a[i], "b": b[i]}) for i in range(3)]
    prior = ip.NetworkPrior(centre={"a": 1, "b": 2}, scale={"a": 0.5, "b": 0.8}, shape=2.5)
    found = ref.problem(genes=["a", "b"], prior=prior).log_likelihood(np.array([[0, 1]]), runs, [])

    axis, log_variance = np.linspace(-8, 8, 161), np.linspace(-4, 7, 56)
    intercept, weight, variance = np.ix_(axis, axis, np.exp(log_variance))
    sd = np.sqrt(variance)
    density = stats.invgamma.pdf(variance, 2.5, scale=2.5) * variance
    density = density * stats.norm.pdf(intercept, 0, sd) * stats.norm.pdf(weight, 0, 0.7 * sd)
    for parent, child in zip(a, b, strict=True):
        mean = 2 + 0.8 * (intercept + weight * (parent - 1) / 0.5)
        density = density * stats.norm.pdf(child, mean, 0.8 * sd)
    for points in (log_variance, axis, axis):
        density = integrate.trapezoid(density, points)
    assert found[0] == pytest.approx(np.log(density), abs=1e-4)


def exact_edges(data, prior=None):
    problem = ref.problem(data, prior=prior)
    return ref.edge_probabilities(problem.statistics([]).log_marginal(POINTS))


@pytest.mark.parametrize("factor", [1e-9, -3.0, 1e12])
def test_one_factor_on_all_genes_changes_no_edge(factor):
    data = ref.table()
    scaled = data.assign(**{name: data[name] * factor for name in [*ref.GENES, "level"]})
    np.testing.assert_allclose(exact_edges(scaled), exact_edges(data), atol=1e-9)


def test_rescaling_one_gene_matters_unless_each_gene_has_its_own_scale():
    data = ref.table()
    scaled = data.assign(d=data["d"] * 100)
    assert np.abs(exact_edges(scaled) - exact_edges(data)).max() > 0.05
    own = [exact_edges(d, ip.NetworkPrior(scale=d[ref.GENES][:8].std())) for d in (data, scaled)]
    np.testing.assert_allclose(*own, atol=1e-9)


def test_weights_follow_their_student_t_posterior_in_the_units_of_the_data():
    data = ref.table()
    points = np.tile([0, 0b0001, 0, 0b0110], (40_000, 1))
    drawn = ref.problem(data).quantities.variables(points, [], None, np.random.default_rng(0))
    assert drawn["weights"].dims == ("__sample__", "parent", "child")
    np.testing.assert_array_equal(drawn["weights"] != 0, drawn["edges"])
    weights = drawn["weights"].sel(parent=["b", "c"], child="d").values
    weights = weights * ref.SCALE[1:3] / ref.SCALE[3]
    mean, covariance, noise, freedom = ref.coefficients(data, 3, [1, 2])
    np.testing.assert_allclose(weights.mean(axis=0), mean[1:], atol=0.005)
    expected = covariance[1:, 1:] * noise * freedom / (freedom - 2)
    np.testing.assert_allclose(np.cov(weights.T), expected, atol=0.03 * expected.max())


def test_scores_stay_accurate_with_a_level_far_from_the_centre():
    data = ref.table(interventions=False)
    far = ref.experiment(np.random.default_rng(0), "a", 2e3) | {"knockout": "a", "level": 2e3}
    run = ref.as_runs(pd.DataFrame([far]))
    found = ref.problem(data).log_likelihood(POINTS, run, [])
    z = (np.array([[far[gene] for gene in ref.GENES]]) - ref.CENTRE) / ref.SCALE
    expected = ref.by_family(
        lambda c, parents: c and stats.t.logpdf(z[0, c], *ref.conditional(data, c, parents)(z))[0]
    )
    np.testing.assert_allclose(special.log_softmax(found), special.log_softmax(expected), atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"max_parents": 2},
        {"forbidden": [("d", "a")]},
        {"prior": ip.NetworkPrior(centre=0, scale=2)},
        {"prior": ip.NetworkPrior(centre=1, scale=1)},
        {"prior": ip.NetworkPrior(centre=0, scale=1, weight_sd=1)},
        {"data": ref.table()},
    ],
)
def test_fingerprint_notices_a_changed_network(change):
    options = {"prior": ip.NetworkPrior(centre=0, scale=1)}
    points = np.array([[0, 1, 0, 6], [0, 0, 0, 0]])
    before, after = (
        ref.problem(**given).log_prior(points) for given in (options, options | change)
    )
    assert np.abs(after - before).max() > 0.01
