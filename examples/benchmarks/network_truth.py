"""Simulated gene networks, and measures of how well one was recovered."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu


@dataclass(frozen=True)
class Truth:
    """A linear Gaussian network."""

    weights: np.ndarray  # (parent, child)
    intercepts: np.ndarray
    noise: np.ndarray
    shifts: np.ndarray  # (knock-out, gene): effects off target, in units of the gene's noise

    @classmethod
    def random(
        cls, seed: int, genes: int = 10, unequal: bool = False, off_target: float = 0
    ) -> "Truth":
        """Draw a network as Cho et al. do; past ten genes, with as many parents per gene."""
        rng = np.random.default_rng([seed, genes])
        while True:
            edges = np.triu(rng.random((genes, genes)) < 0.3 * min(1, 9 / (genes - 1)), 1)
            if edges.sum(axis=0).max() <= 5:
                break
        weights = edges * rng.uniform(0.25, 1, edges.shape) * rng.choice([-1, 1], edges.shape)
        order = rng.permutation(genes)
        intercepts = rng.standard_normal(genes)
        noise = 0.05 * 4 ** (rng.uniform(-1, 1, genes) * unequal)
        shifts = off_target * rng.standard_normal(edges.shape)
        return cls(weights[np.ix_(order, order)], intercepts, noise, shifts)

    @property
    def genes(self) -> list[str]:
        return [f"g{number}" for number in range(1, len(self.noise) + 1)]

    def levels(self, knockout: str | None, standard_noise: np.ndarray) -> dict[str, float]:
        """Return one sample, given standard normal noise for each gene."""
        free = np.array([gene != knockout for gene in self.genes])
        inputs = (self.intercepts + self.noise * (standard_noise + ~free @ self.shifts)) * free
        levels = np.linalg.solve(np.eye(len(free)) - (self.weights * free).T, inputs) * free
        return dict(zip(self.genes, levels.tolist(), strict=True))

    def observe(self, rows: int, rng: np.random.Generator) -> pd.DataFrame:
        """Return samples with no intervention."""
        noise = rng.standard_normal((rows, len(self.noise)))
        return pd.DataFrame([self.levels(None, row) for row in noise])


def ranking(probability: np.ndarray, present: np.ndarray) -> dict[str, float]:
    """Return the AUPRC (average precision) and AUROC over ordered pairs. Ties rank together."""
    pairs = ~np.eye(len(present), dtype=bool)
    scores, true = probability[pairs], present[pairs].astype(bool)
    reached = scores >= scores[true, None]
    precision = (reached & true).sum(axis=1) / reached.sum(axis=1)
    wins = mannwhitneyu(scores[true], scores[~true], method="asymptotic").statistic
    return {"AUPRC": precision.mean(), "AUROC": wins / (true.sum() * (~true).sum())}


def paired(values: pd.Series, digits: int = 3) -> str:
    """Format the mean of independent values with its standard error."""
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"
