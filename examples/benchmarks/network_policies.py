"""Ways to choose knock-outs. Each has `choose()`, `tell(knockout, levels)` and `edges()`.

The baselines reach into the library's private network problem, so that every policy runs on the
same compiled scores and moves.
"""

import numpy as np
from scipy.special import logsumexp, softmax

import pymc_infoplan as ip
from pymc_infoplan.core.runs import Run
from pymc_infoplan.networks.scores import adjacency
from pymc_infoplan.problem import Setup


class Exact:
    """The exact posterior, with knock-outs chosen uniformly at random."""

    def __init__(self, data, seed, **options):
        self.genes = list(data)
        self.actions = {"knockout": np.array([None, *self.genes], dtype=object)}
        self.problem = ip.GeneNetwork(self.genes, data, **options)._problem(Setup(self.actions))
        self.rng = np.random.default_rng(seed)
        self.history = []

    def choose(self):
        return self.rng.choice(self.actions["knockout"])

    def tell(self, knockout, levels):
        self.history.append(Run(str(len(self.history)), {"knockout": knockout}, levels))

    def graphs(self, count=1000):
        return self.problem.draw(self.history, (1, count), self.rng, False)[0]

    def edges(self, count=1000):
        return adjacency(self.graphs(count)).mean(axis=0)

    def summary(self, count=2000):
        """Return the edges' probabilities and posterior mean weights."""
        drawn = self.problem.quantities.variables(self.graphs(count), self.history, None, self.rng)
        return drawn["edges"].values.mean(axis=0), drawn["weights"].values.mean(axis=0)


class ChoExact(Exact):
    """The rule of Cho, Berger and Peng (2016), given 1,000 exact draws at every step."""

    def choose(self):
        return self.actions["knockout"][self.information().argmax()]

    def information(self, samples=100):
        graphs = self.graphs()
        empty = np.zeros_like(graphs[:1])
        predictive = self.problem.predict(np.vstack([empty, graphs]), self.history, self.actions)
        outcomes = predictive.simulate(np.zeros(samples, int), int(self.rng.integers(2**32)))
        density = predictive.log_density(outcomes, slice(None))  # (action, outcome, graph)
        proposal, density = density[..., :1], density[..., 1:]
        ratio = density - logsumexp(density, axis=2, keepdims=True) + np.log(len(graphs))
        return (softmax(density - proposal, axis=1) * ratio).sum(axis=1).mean(axis=1)


class Cho(ChoExact):
    """The rule as published: 1,000 graphs, each moved 100 steps after every experiment."""

    def __init__(self, data, seed, prior=None):
        start = Exact(data, seed, prior=prior).graphs()
        super().__init__(data, seed, prior=prior, moves="edge", effort=0.5)
        assert self.problem.sampler.steps == 100
        self.population = start

    def graphs(self, count=1000):
        return self.population

    def tell(self, knockout, levels):
        super().tell(knockout, levels)
        moved, _ = self.problem.move(self.population[None], self.history, [], np.ones(1), self.rng)
        self.population = moved[0]


class Default:
    """This library with no options."""

    def __init__(self, data, seed, moves="auto", prior=None, **options):
        network = ip.GeneNetwork(list(data), data, prior=prior, moves=moves)
        options |= {"random_seed": seed, "progressbar": False, "cores": 1}
        self.planner = ip.Planner(network, network.knockouts(), **options)

    def choose(self):
        return self.planner.ask().action["knockout"]

    def tell(self, knockout, levels):
        self.planner.tell({"knockout": knockout}, levels)

    def edges(self):
        return self.planner.posterior("edges").mean(["chain", "draw"]).values


class Paper(Default):
    """Zheng et al. (2018), with 300 x 300 pairs per action: about as many as Cho's rule scores."""

    def __init__(self, data, seed, prior=None):
        estimator = ip.NestedEstimator(robust=True, marginal="discriminance")
        options = {"draws": 300, "chains": 2, "temper": False}
        super().__init__(data, seed, moves="edge", prior=prior, estimator=estimator, **options)


POLICIES = {
    "random": Exact,
    "Cho": Cho,
    "Cho, exact graphs": ChoExact,
    "paper": Paper,
    "default": Default,
}
