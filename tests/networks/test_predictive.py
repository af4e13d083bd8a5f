import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pymc_infoplan.core.runs import Run, action_at, take
from tests.networks import reference as ref

POINTS = ref.as_points(ref.all_graphs())
ACTIONS = {
    "knockout": np.array([None, "b", "d", None, "c"], dtype=object),
    "level": np.array([0.0, 0.0, -2.5, 0.0, 1.0]),
    "drug": np.array([None, None, None, "a", "b"], dtype=object),
}


def test_density_of_an_outcome_is_the_likelihood_of_telling_it():
    data = ref.table()
    problem, history = pickle.loads(pickle.dumps(ref.problem(data[:6]))), ref.as_runs(data[6:])
    predictive = problem.predict(POINTS, history, ACTIONS)
    outcomes = predictive.simulate(np.arange(0, 540, 9), seed=1)
    density = predictive.log_density(outcomes, slice(100, 500))
    assert density.shape == (5, 60, 400)
    for a, s in np.ndindex(5, 2):
        action = action_at(ACTIONS, a)
        outcome = problem.schema.check_outcome(action, predictive.named(outcomes[a, -s], a))
        told = problem.log_likelihood(POINTS[100:500], [Run("new", action, outcome)], history)
        np.testing.assert_allclose(density[a, -s], told, atol=1e-4)


@pytest.mark.parametrize("a", range(5))
def test_simulated_levels_follow_each_gene_s_conditional(a):
    data, parents = ref.table(), [[2], [0, 2], [], [0, 1, 2]]
    graph = np.array([[sum(1 << p for p in those) for those in parents]])
    levels = ref.problem(data).predict(graph, [], ACTIONS).simulate(np.zeros(20_000, int), 2)[a]
    z = (levels - ref.CENTRE) / ref.SCALE
    for child, gene in enumerate(ref.GENES):
        if gene == ACTIONS["knockout"][a]:
            assert (levels[:, child] == ACTIONS["level"][a]).all()
        elif gene != ACTIONS["drug"][a]:
            ranks = stats.t.cdf(z[:, child], *ref.conditional(data, child, parents[child])(z))
            assert stats.kstest(ranks, "uniform").pvalue > 0.001


def test_an_action_gets_the_same_noise_in_any_block():
    problem, sources = ref.problem(ref.table()), np.arange(50)
    together = problem.predict(POINTS, [], ACTIONS).simulate(sources, 3)
    for a in range(5):
        alone = problem.predict(POINTS, [], take(ACTIONS, [a])).simulate(sources, 3)
        np.testing.assert_array_equal(alone[0], together[a])


def test_a_drug_s_effect_is_vague_at_first_and_learned_from_its_rows():
    rng = np.random.default_rng(4)
    data = pd.DataFrame([ref.experiment(rng, drug="a") | {"drug": "a"} for _ in range(200)])
    levels = ref.problem(data).predict(POINTS, [], ACTIONS).simulate(np.zeros(20_000, int), 5)
    assert levels[3, :, 0].mean() == pytest.approx(data["a"].mean(), abs=0.02)
    assert levels[3, :, 0].std() == pytest.approx(data["a"].std(), rel=0.03)
    untried = stats.t(2 * ref.SHAPE, ref.CENTRE[1], ref.SCALE[1] * np.hypot(1, 3))
    assert stats.kstest(levels[4, :, 1], untried.cdf).pvalue > 0.001
