"""Four genes, worked out by enumeration and textbook formulas, with none of the library's code."""

import dataclasses
import itertools
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.core.runs import Run
from pymc_infoplan.problem import Setup

GENES = ["a", "b", "c", "d"]
CENTRE, SCALE = np.array([1.0, 2.0, -1.0, 0.5]), np.array([0.5, 0.8, 0.4, 0.6])
SHAPE, INTERCEPT_SD, WEIGHT_SD, DRUG_SD = 2.5, 1.5, 0.8, 3.0
PRIOR = ip.NetworkPrior(
    centre=dict(zip(GENES, CENTRE, strict=True)),
    scale=dict(zip(GENES, SCALE, strict=True)),
    shape=SHAPE,
    intercept_sd=INTERCEPT_SD,
    weight_sd=WEIGHT_SD,
)


class Model(NamedTuple):
    """What a network allows for. Here each shift is one more column of a regression."""

    shift_sd: float = 0.0
    drug_effect: str = "cut"

    @property
    def options(self):
        prior = dataclasses.replace(PRIOR, shift_sd=self.shift_sd)
        return {"prior": prior, "drug_effect": self.drug_effect}

    def follows(self, child, knockout, drug):
        return GENES[child] != knockout and (GENES[child] != drug or self.drug_effect == "shift")

    def shift_sds(self, child):
        """Return the prior sd of each shift that this gene has, by knock-out and drug."""
        pairs = list(itertools.product(["", *GENES], repeat=2))[1:]
        sds = {x: np.hypot(self.shift_sd, DRUG_SD * (x[1] == GENES[child])) for x in pairs}
        return {x: sd for x, sd in sds.items() if sd and self.follows(child, *x)}


PLAIN = Model()


def experiment(rng, knockout=None, level=0.0, drug=None):
    """Sample a -> b -> d <- c."""
    x = {}
    for gene, mean in [
        ("a", lambda: 1.0),
        ("b", lambda: 1.0 + x["a"]),
        ("c", lambda: -1.0),
        ("d", lambda: 1.1 - 0.7 * x["b"] - 0.8 * x["c"]),
    ]:
        x[gene] = (
            level if gene == knockout else (3 if gene == drug else mean()) + rng.normal(0, 0.5)
        )
    return x


def table(observations=8, interventions=True):
    rng = np.random.default_rng(3)
    done = [{"knockout": "b"}, {"knockout": "c", "level": 1.0}, {"drug": "a"}] * interventions
    rows = [experiment(rng, **action) | action for action in [{}] * observations + done]
    return pd.DataFrame(rows)


def problem(data=None, genes=GENES, prior=PRIOR, **options):
    network = ip.GeneNetwork(genes, data, prior=prior, **options)
    return network._problem(Setup(example={"knockout": np.array([None])}))


def as_runs(rows):
    return [
        Run(str(i), {k: v for k, v in row.items() if k not in GENES}, {g: row[g] for g in GENES})
        for i, row in enumerate(rows.to_dict("records"))
    ]


@cache
def all_graphs():
    """Return the acyclic matrices (543, parent, child): those whose fourth power vanishes."""
    matrices = np.zeros((2**12, 4, 4), int)
    matrices[:, ~np.eye(4, dtype=bool)] = list(itertools.product([0, 1], repeat=12))
    return matrices[~np.linalg.matrix_power(matrices, 4).any(axis=(1, 2))]


def as_points(matrices):
    return np.einsum("npc,p->nc", matrices, 2 ** np.arange(matrices.shape[1]))


def regression(data, child, parents, model=PLAIN):
    """Return the design, the response and the prior sds, over the rows where the child is free."""
    cells = data.reindex(columns=["knockout", "drug"]).to_numpy(object)
    done, shifts = [*map(tuple, np.where(pd.isna(cells), "", cells))], model.shift_sds(child)
    z = (data[GENES].to_numpy(float) - CENTRE) / SCALE
    marks = [[each == pair for each in done] for pair in shifts]
    design = np.column_stack([np.ones(len(z)), z[:, parents], *marks])
    sds = np.array([INTERCEPT_SD, *[WEIGHT_SD] * len(parents), *shifts.values()])
    free = np.array([model.follows(child, *each) for each in done], bool)
    return design[free], z[free, child], sds


def by_family(term):
    """Sum term(child, parents) over the genes of each graph."""
    term = cache(term)
    return np.array(
        [sum(term(c, tuple(np.flatnonzero(g[:, c]))) for c in range(4)) for g in all_graphs()]
    )


def log_marginals(data, model=PLAIN):
    def term(child, parents):
        design, y, sds = regression(data, child, list(parents), model)
        if not len(y):
            return 0.0
        spread = np.eye(len(y)) + (design * sds**2) @ design.T
        density = stats.multivariate_t(np.zeros(len(y)), spread, df=2 * SHAPE)
        return density.logpdf(y) - len(y) * np.log(SCALE[child])

    return by_family(term)


def edge_probabilities(log_weights):
    return np.tensordot(special.softmax(log_weights), all_graphs(), 1)


def coefficients(data, child, parents, model=PLAIN):
    """Return the mean, scale matrix, noise scale squared and degrees of freedom of a family."""
    design, y, sds = regression(data, child, list(parents), model)
    covariance = np.linalg.inv(np.diag(sds**-2) + design.T @ design)
    mean = covariance @ design.T @ y
    freedom = 2 * SHAPE + len(y)
    return mean, covariance, (2 * SHAPE + y @ y - y @ design @ mean) / freedom, freedom


def conditional(data, child, parents, model=PLAIN, knockout=None, drug=None):
    """Return a function from standardised rows to the Student-t of the child's next value."""
    mean, covariance, noise, freedom = coefficients(data, child, parents, model)
    marks = [pair == (knockout or "", drug or "") for pair in model.shift_sds(child)]

    def given(z):
        design = np.column_stack(
            [np.ones(len(z)), z[:, list(parents)], np.tile(marks, (len(z), 1))]
        )
        leverage = 1 + np.sum(design @ covariance * design, axis=1)
        return freedom, design @ mean, np.sqrt(noise * leverage)

    return given


def information(data, knockout, samples=10_000, model=PLAIN, drug=None):
    """Return the mutual information between the graph and one more row, to about 0.005 nats.

    A drug must be one that shifts its target.
    """
    rng = np.random.default_rng(0)
    log_posterior = special.log_softmax(log_marginals(data, model))
    family = cache(lambda child, parents: conditional(data, child, parents, model, knockout, drug))
    rows = []
    for graph, count in zip(
        all_graphs(), rng.multinomial(samples, np.exp(log_posterior)), strict=True
    ):
        z = np.tile(-CENTRE / SCALE, (count, 1))
        ancestors = np.linalg.matrix_power(graph + np.eye(4), 3).astype(bool).sum(axis=0)
        for child in np.argsort(ancestors):
            if GENES[child] != knockout:
                freedom, mean, scale = family(child, tuple(np.flatnonzero(graph[:, child])))(z)
                z[:, child] = mean + scale * rng.standard_t(freedom, count)
        rows.append(z)
    z = np.concatenate(rows)
    density = by_family(
        lambda c, parents: stats.t.logpdf(z[:, c], *family(c, parents)(z)) * (GENES[c] != knockout)
    )
    updated = special.log_softmax(log_posterior[:, None] + density, axis=0)
    return np.mean(np.sum(np.exp(updated) * (updated - log_posterior[:, None]), axis=0))


def chain_of_genes(genes, rows):
    levels = np.random.default_rng(6).normal(size=(rows, genes)).cumsum(axis=1)
    return pd.DataFrame(levels, columns=[f"g{i}" for i in range(genes)])
