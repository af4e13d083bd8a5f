"""Measure the gap between the Gaussian approximation and the particles, as a share from 0 to 1."""

from dataclasses import replace

import numpy as np

from pymc_infoplan.core.runs import Columns, key, stack
from pymc_infoplan.criteria.gaussian.covariances import Covariances
from pymc_infoplan.criteria.information import Information
from pymc_infoplan.criteria.scorer import Actions
from pymc_infoplan.estimators.estimate import Estimate
from pymc_infoplan.valuation.gaussian import MIN_DRAWS, Gaussian
from pymc_infoplan.valuation.sequences import SequenceValuer, Totals

PART_NATS, PART_RUNS, PARTS = 3.5, 24, 4
"""The most that one part of a design may teach and hold, and how many parts are checked."""
STEP_NATS = 1.5
"""A sequence is checked until it has taught this much, which a few hundred particles can show."""
NEGLIGIBLE = 0.005
"""A difference of this many nats, or this share of a variance, is no gap."""


def relative_gap(first: float, first_se: float, second: float, second_se: float) -> float:
    """Return the share by which two figures differ beyond their errors."""
    beyond = (first - second) ** 2 - 4 * (first_se**2 + second_se**2) - NEGLIGIBLE**2
    return float(np.sqrt(max(beyond, 0)) / max(first, second, 1e-300))


def gap_in_parts(gaussian: Gaussian, actions: Actions) -> float:
    """Compare on random parts of a design and the pending runs, each small enough for particles.

    The parts are valued by the criterion if particles can do that quickly. Otherwise they are
    valued for all latents, which takes fewer particles.
    """
    question, around = gaussian.question, gaussian.covariances.around
    runs = sorted([*question.pending, *actions], key=key)
    runs = [runs[i] for i in np.random.default_rng(question.seed).permutation(len(runs))]
    few = Covariances(around, around.roots[None], None).some(slice(MIN_DRAWS))
    gains: dict[str, float] = {}

    parts: list[list] = [[]]
    taught = 0.0
    for run in runs:
        if key(run) not in gains:
            gains[key(run)] = float(few.each(few.rows(stack([run]))).mean())
        gain = gains[key(run)]
        if parts[-1] and (taught + gain > PART_NATS or len(parts[-1]) == PART_RUNS):
            if len(parts) == PARTS:
                break
            parts.append([])
            taught = 0.0
        parts[-1].append(run)
        taught += gain

    tries = [(question.criterion, False), (Information(), False), (Information(), True)]
    for criterion, rough in dict.fromkeys(tries):
        scorer = criterion.scorer(question.belief, question.seed, rough)
        if not (rough or scorer.can_afford(parts[0], 1 / PARTS)):
            continue
        found = [(part, scorer.together(part, 1 / PARTS)) for part in parts]
        if not (scored := [(part, estimate) for part, estimate in found if estimate is not None]):
            continue
        start, figures = criterion.gaussian(question.belief)(around, False), []
        for part, estimate in scored:
            own = replace(gaussian, covariances=start).total(part)[0]
            figures.append([own.value[0], own.se[0], estimate.value[0], estimate.se[0]])
        return relative_gap(*np.mean(figures, axis=0))
    return 0.0


def gap_in_first_steps(
    particles: SequenceValuer, steps: list[Columns], shares: np.ndarray, approximate: Totals
) -> tuple[float, float]:
    """Compare a sequence's totals (steps,) with those of particles, on as many steps as they show.

    Each step has an action for each path, and the paths have these `shares`. Return the gap, and
    the share of the figure that is left in doubt.
    """
    paths, gap, doubt = np.arange(len(shares)), 0.0, 0.1
    for depth, actions in enumerate(steps):
        if approximate.value[depth] > 2 * STEP_NATS and not depth:
            break
        particles = particles.after(paths if depth else 0 * paths, actions)
        found = particles.totals().mapped(lambda each: each @ shares)
        own, value, se = approximate.value[depth], float(found.value), float(found.se)
        gap = relative_gap(own, approximate.se[depth], value, se)
        doubt = float(np.hypot(own - value, se) / max(own, value, 1e-300))
        if value > STEP_NATS:
            break
    return gap, doubt


def overlooked(approximate: Estimate, found: Estimate) -> float:
    """Return by how much particles score some single run above the approximation.

    Slopes are blind to a run that teaches by a step, or by which mode is right. Only the ranking
    matters here, so the approximation is first scaled to agree on its own favourite.
    """
    favourite = np.argmax(approximate.value)
    scale = min(found.value[favourite] / max(approximate.value[favourite], 1e-300), 1e6)
    errors = np.hypot(scale * approximate.se, found.se)
    excess = found.value - scale * approximate.value - 3 * errors - NEGLIGIBLE
    return float(max(excess.max(), 0) / max(found.value.max(), 1e-300))
