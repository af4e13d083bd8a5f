import numpy as np
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.networks.exact import sample_graphs
from pymc_infoplan.networks.scores import adjacency
from tests.networks import reference as ref

POINTS = ref.as_points(ref.all_graphs())
each_sampler = pytest.mark.parametrize("moves", ["exact", "mixed", "edge"])


def frequencies(points):
    return adjacency(points.reshape(-1, points.shape[-1])).mean(axis=0)


def counts(points):
    """Count each of the 543 graphs, and check that there is nothing else."""
    code = 16 ** np.arange(4)
    found = np.bincount(points.reshape(-1, 4) @ code, minlength=16**4)[POINTS @ code]
    assert found.sum() == points.size // 4
    return found


@each_sampler
@pytest.mark.parametrize("rows", [0, 8, 60])
def test_edges_match_enumeration(moves, rows):
    data = ref.table(rows) if rows else None
    points = ref.problem(data, moves=moves).draw([], (4, 2500), np.random.default_rng(1), False)
    expected = ref.edge_probabilities(ref.log_marginals(data) if rows else np.zeros(543))
    np.testing.assert_allclose(frequencies(points), expected, atol=0.02)


@each_sampler
def test_prior_is_uniform_over_the_graphs_that_the_rules_allow(moves):
    rules = {"max_parents": 2, "required": [("c", "a")], "forbidden": [("b", "d"), ("d", "c")]}
    points = ref.problem(moves=moves, **rules).draw([], (2, 5000), np.random.default_rng(2), False)
    g = ref.all_graphs()
    allowed = (g.sum(axis=1).max(axis=1) <= 2) & (g[:, 2, 0] > g[:, 1, 3] + g[:, 3, 2])
    found = counts(points)
    assert not found[~allowed].any()
    assert stats.chisquare(found[allowed]).pvalue > 0.001


@each_sampler
def test_each_population_moves_to_its_own_power(moves):
    data = ref.table()
    runs, powers = ref.as_runs(data[5:]), np.array([0.0, 0.4, 1.0])
    start = np.zeros((3, 8000, 4), np.int64)  # far from the target, so chains need longer
    problem = ref.problem(data[:5], moves=moves, effort=1 if moves == "exact" else 4)
    moved, acceptance = problem.move(start, runs[:2], runs[2:], powers, np.random.default_rng(3))
    before, after = ref.log_marginals(data[:7]), ref.log_marginals(data)
    for points, power in zip(moved, powers, strict=True):
        expected = ref.edge_probabilities(before + power * (after - before))
        np.testing.assert_allclose(frequencies(points), expected, atol=0.02)
    assert not start.any()
    assert 0 < acceptance <= 1


@pytest.mark.parametrize("pull", [0.0, 50.0, 1e6])
def test_exact_draws_survive_scores_that_pull_towards_cycles(pull):
    """Each gene gains `pull` for each parent, so the best parent sets can never all be had."""
    rng = np.random.default_rng(4)
    scores = rng.normal(size=(4, 16)) + pull * np.bitwise_count(np.arange(16))
    masks = [np.flatnonzero(np.arange(16) >> child & 1 == 0) for child in range(4)]
    points = sample_graphs(masks, [scores[c, masks[c]] for c in range(4)], 100_000, rng)
    expected = 100_000 * special.softmax(scores[np.arange(4), POINTS].sum(axis=1))
    assert (np.abs(counts(points) - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_exact_prior_on_ten_genes_has_the_known_number_of_roots():
    """Robinson's recurrence counts the acyclic graphs on n nodes with k roots."""
    ways = {(n, n): 1 for n in range(1, 11)}
    for n in range(2, 11):
        for k in range(1, n):
            ways[n, k] = special.comb(n, k, exact=True) * sum(
                (2**k - 1) ** s * 2 ** (k * (n - k - s)) * ways[n - k, s]
                for s in range(1, n - k + 1)
            )
    totals = [ways[10, k] for k in range(1, 11)]
    assert sum(totals) == 4175098976430598143
    prior = ip.NetworkPrior(centre=0, scale=1)
    problem = ref.problem(genes=list("abcdefghij"), prior=prior, max_parents=9)
    points = problem.draw([], (1, 20_000), np.random.default_rng(5), False)[0]
    found = np.bincount((points == 0).sum(axis=1), minlength=11)[1:] / 20_000
    np.testing.assert_allclose(found, np.array(totals) / sum(totals), atol=0.012)


def test_markov_chains_agree_with_exact_draws_on_twelve_genes():
    data, rng = ref.chain_of_genes(12, 25), np.random.default_rng(7)
    exact, mixed = (
        frequencies(ref.problem(data, list(data), None, moves=m).draw([], (4, 2000), rng, False))
        for m in ("exact", "mixed")
    )
    np.testing.assert_allclose(mixed, exact, atol=0.06)


def test_the_largest_network_gets_acyclic_graphs_with_its_strong_edges():
    data = ref.chain_of_genes(60, 300)
    problem = ref.problem(data, list(data), None, max_parents=2, effort=0.1)
    edges = adjacency(problem.draw([], (1, 50), np.random.default_rng(8), False)[0]).astype(float)
    assert edges.sum(axis=1).max() == 2
    assert not np.linalg.matrix_power(edges, 60).any()
    assert np.diagonal(edges + edges.mT, 1, axis1=1, axis2=2).mean() > 0.9
