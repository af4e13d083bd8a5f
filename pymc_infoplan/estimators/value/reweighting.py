"""The value of an outcome, by reweighting the particles with each outcome that may come.

With q the weights after an outcome, the mean gains of the choices are ``q @ gains``. The value is
what the best choice then gains over the one that would have been made without that outcome, so
runs that are already ordered are allowed for by reweighting with their outcomes first. See Menzies
(2016), "An efficient estimator for the expected value of sample information".
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.errors import ModelError
from pymc_infoplan.estimators.estimate import BATCHES, batched
from pymc_infoplan.estimators.estimator import dense_chunks, simulated
from pymc_infoplan.estimators.outcomes import OutcomeSample, as_sources
from pymc_infoplan.estimators.predictive.base import Predictive
from pymc_infoplan.estimators.value.stakes import Bracket, Stakes, beyond_noise

STRATA, PER_STRATUM = 96, 128
"""A scalar outcome is simulated often, and scored once in each stratum."""
MAX_NODES, MIN_NODES, FINER = 64, 64, 3
"""The maximum has a kink, so a quadrature rule for smooth functions is made finer."""
CHUNK = 32
MAX_PAIRS = 2**23
"""Outcomes are fewer where there are very many particles."""


@dataclass(frozen=True, eq=False)
class Verdicts:
    """What is believed and chosen after each of S outcomes."""

    means: np.ndarray
    """(2, S, K): the mean gains in each half of the particles."""
    masses: np.ndarray
    """(2, S): the halves' shares of the weight."""
    collision: np.ndarray
    """(S,): one over the effective sample size."""

    @cached_property
    def mean(self) -> np.ndarray:
        return np.asarray(sum(self.masses.astype(np.float32)[..., None] * self.means))


@dataclass(frozen=True, eq=False)
class Scenarios:
    """Simulated truths, with the log weights (S, N) that earlier runs' outcomes leave."""

    sources: np.ndarray
    log_weights: np.ndarray
    verdicts: Verdicts

    @classmethod
    def of(cls, stakes: Stakes, earlier: Predictive | None, count: int, seed: int) -> "Scenarios":
        """Without `earlier` runs, one row of weights serves every truth."""
        count = min(count, max(256, 2 * MAX_PAIRS // len(stakes.weights)))
        sources = systematic(stakes.weights, count, np.random.default_rng(seed).random())
        log_weights = np.log(stakes.weights)[None].astype(np.float32)
        if earlier is not None:
            chunks = _log_densities(earlier, simulated(earlier, sources, seed + 1)[0], stakes)
            log_weights = log_weights + np.concatenate([values for _, values, _ in chunks])
        return cls(sources, log_weights, _weighed(stakes, log_weights.copy())[0])

    @property
    def is_present(self) -> bool:
        return len(self.log_weights) == 1


def _log_densities(
    predictive: Predictive, outcomes: np.ndarray, stakes: Stakes
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield slices of the outcomes, their log densities (S, N) less the largest, and that (S,)."""
    everyone = slice(0, len(stakes.weights))
    for start in range(0, len(outcomes), step := CHUNK * (1 if predictive.size < 16 else 8)):
        part = slice(start, start + step)
        chunks = dense_chunks(predictive, outcomes[None, part], everyone, step * everyone.stop)
        pieces = [values[0] for _, values in chunks]
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        top = values.max(axis=1)
        shifted = np.empty(values.shape, np.float32)
        with np.errstate(over="ignore"):
            np.subtract(values, np.where(top > -np.inf, top, 0.0)[:, None], out=shifted)
        yield part, np.maximum(shifted, -1e30, out=shifted), top


def _weighed(stakes: Stakes, log_weights: np.ndarray) -> tuple[Verdicts, np.ndarray]:
    """Turn log weights (S, N) into weights, in place. Also return the logs of their totals.

    Each half is normalised by itself, so that it still chooses well where the other outweighs it.
    """
    means, log_totals, squares = [], [], []
    for half in stakes.halves:
        part = log_weights[:, half]
        top = part.max(axis=1)
        part -= top[:, None]
        np.exp(np.maximum(part, -35, out=part), out=part)  # subnormal numbers are slow
        total = part.sum(axis=1)
        part /= total[:, None]
        means.append(stakes.mean_gains(part, half))
        log_totals.append(top + np.log(total, dtype=float))
        squares.append(np.einsum("sn,sn->s", part, part))
    log_total = np.logaddexp(*log_totals)
    masses = np.exp(np.array(log_totals) - log_total)
    return Verdicts(np.array(means), masses, np.sum(masses**2 * squares, axis=0)), log_total


@dataclass(frozen=True, eq=False)
class _Terms:
    """What each of S outcomes contributes. Arrays are (S,) unless noted."""

    shares: np.ndarray
    plain: np.ndarray
    crossed: np.ndarray
    moved: np.ndarray
    bias: np.ndarray
    """What noise adds to `moved`."""
    collision: np.ndarray
    influence: np.ndarray
    """(N,): of the particles as inner samples."""
    tie: float
    near_miss: float
    """The error from outcomes that change no choice, but might with other particles."""

    def bracket(self, stakes: Stakes, outer: np.ndarray, unseen: float) -> tuple[Bracket, float]:
        """Also return the mean collision."""
        plain, crossed, moved, bias, collision = (
            float(self.shares @ x)
            for x in (self.plain, self.crossed, self.moved, self.bias, self.collision)
        )
        influence = batched(self.influence[None])[0] + outer
        promise = beyond_noise(moved, bias, stakes.square)
        unseen = float(np.hypot(unseen, self.near_miss))
        return Bracket(plain, crossed, influence, promise, unseen, tie=self.tie), collision


def _terms(
    stakes: Stakes,
    scenarios: Scenarios,
    predictive: Predictive,
    outcomes: np.ndarray,
    log_shares: np.ndarray,
    are_nodes: bool,
) -> _Terms:
    """Score outcomes (S, Y). The share of a node is multiplied by its density."""
    columns, influence, earlier = [], np.zeros(len(stakes.weights)), scenarios.verdicts
    earlier_mean, near_miss = earlier.mean, 0.0
    for part, weights, top in _log_densities(predictive, outcomes, stakes):
        if not are_nodes and top.min() == -np.inf:
            raise ModelError(
                "An outcome that the model simulated has zero density under the same model. Its "
                "`random` and `logp` disagree, or draws round to the edge of the support."
            )
        own, rows = slice(0, 1) if scenarios.is_present else part, np.arange(len(weights))
        weights += scenarios.log_weights[own]
        now, log_total = _weighed(stakes, weights)
        shares = np.exp(log_shares[part] + (top + log_total if are_nodes else 0))
        mean = now.mean
        new, old = mean.argmax(axis=1), np.resize(earlier_mean[own].argmax(axis=1), len(rows))
        plain, crossed = mean[rows, new] - mean[rows, old], np.zeros(len(rows))
        changed = np.flatnonzero(new != old)
        for h, half in enumerate(stakes.halves):
            after, before = (x[1 - h].argmax(axis=1) for x in (now.means, earlier.means[:, own]))
            crossed += now.masses[h] * (now.means[h][rows, after] - now.means[h][rows, before])
            # The choice is the best, so to first order only its worth changes with a particle.
            worth = stakes.by_choice[new[changed], half] - stakes.by_choice[old[changed], half]
            worth -= 0 if are_nodes else plain[changed, None].astype(np.float32)
            worth *= weights[changed, half]
            influence[half] += (shares * now.masses[h])[changed].astype(np.float32) @ worth
        if are_nodes:
            near_miss += float(shares @ _near_misses(stakes, now, weights, earlier_mean[0]))
        moved = (mean - earlier_mean[own]) ** 2 @ stakes.relevance.astype(np.float32)
        bias = now.collision - earlier.collision[own]
        columns.append([shares, plain, crossed, moved, bias, now.collision])
    shares, plain, crossed, moved, bias, collision = np.concatenate(columns, axis=1)
    if are_nodes:
        influence -= stakes.weights * (shares @ plain)
    tie = stakes.tie * scenarios.is_present
    return _Terms(shares, plain, crossed, moved, bias, collision, influence, tie, near_miss)


def _near_misses(
    stakes: Stakes, now: Verdicts, weights: np.ndarray, before: np.ndarray
) -> np.ndarray:
    """Return half of what each outcome would gain, were the runner-up two errors better.

    An outcome that leaves the choice as it was has no influence, however close the runner-up came.
    """
    old, errors = int(before.argmax()), np.zeros(len(weights))
    leads = now.mean[:, [old]] - now.mean
    leads[:, old] = np.inf
    rival, lead = leads.argmin(axis=1), leads.min(axis=1)
    closed = before[old] - before[rival] - lead
    # Only an outcome that has closed most of the gap can be within noise of closing all.
    rows = np.flatnonzero((lead >= 0) & (closed > lead))
    for h, half in enumerate(stakes.halves):
        worth = stakes.by_choice[rival[rows], half] - stakes.by_choice[old, half] + lead[rows, None]
        errors[rows] += now.masses[h, rows] ** 2 * np.sum(
            (worth * weights[rows, half]) ** 2, axis=1
        )
    return np.asarray(np.maximum(np.minimum(np.sqrt(errors), closed) - np.abs(lead) / 2, 0))


def _nodes(predictive: Predictive) -> tuple[np.ndarray, np.ndarray] | None:
    """Return every outcome, or a fine quadrature rule, with the logs of their weights."""
    nodes = predictive.nodes()
    if nodes is None or not nodes.serves[0]:
        return None
    used = nodes.log_weights[0] > -np.inf
    outcomes, log_weights = nodes.outcomes[0, used], nodes.log_weights[0, used]
    if not (log_weights.any() or (outcomes % 1).any()):
        return outcomes, log_weights
    if predictive.size > 1 or len(outcomes) > MAX_NODES:
        return None
    count = max(MIN_NODES, FINER * len(outcomes))
    finer, step = np.linspace(outcomes[0, 0], outcomes[-1, 0], count, retstep=True)
    return finer[:, None], np.full(count, np.log(step))


def reweighted(
    stakes: Stakes, scenarios: Scenarios, predictive: Predictive, seed: int, smooth: bool = True
) -> tuple[Bracket, float]:
    """Return what one action's outcome adds, and one over the effective sample that it leaves.

    If that may not be `smooth` in a scalar outcome, strata do not serve.
    """
    if scenarios.is_present and (nodes := _nodes(predictive)) is not None:
        terms = _terms(stakes, scenarios, predictive, *nodes, are_nodes=True)
        if abs(terms.shares.sum() - 1) < 1e-4:
            return terms.bracket(stakes, np.zeros(BATCHES), 0.0)
    if scenarios.is_present and predictive.size == 1 and smooth:
        return _stratified(stakes, scenarios, predictive, seed)
    sources = scenarios.sources
    outcomes, count = simulated(predictive, sources, seed)[0], len(sources)
    terms = _terms(stakes, scenarios, predictive, outcomes, np.full(count, -np.log(count)), False)
    deviation = (terms.plain - terms.plain.mean())[None] / count
    outer = as_sources(deviation, sources, len(stakes.weights))[0]
    # An event this rare is seldom among the sources, whatever is at stake in it.
    return terms.bracket(stakes, outer, stakes.rarest(1 / count))


def _stratified(
    stakes: Stakes, scenarios: Scenarios, predictive: Predictive, seed: int
) -> tuple[Bracket, float]:
    """Sort many simulated outcomes, and score one from each stratum. Tails get narrow strata."""
    count = STRATA * PER_STRATUM
    sample = OutcomeSample(predictive, stakes.weights, count, STRATA, np.random.default_rng(seed))
    terms = _terms(stakes, scenarios, predictive, sample.values[0], np.log(sample.shares), False)
    within = np.linalg.norm(sample.errors_within((2 * terms.plain + terms.crossed)[None] / 3))
    outer = sample.influence(terms.plain[None])[0]
    return terms.bracket(stakes, outer, float(np.hypot(within, stakes.rarest(2 / count))))
