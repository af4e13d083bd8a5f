"""The evidence p(data) that each rival model has from the data that it came with.

It is the integral of the model's density over the latents, found from the first particles by bridge
sampling (`smc.bridge`), divided by the integral of the prior. The latter is one for the standard
families. Any other may leave out a constant, which is then estimated in the same way.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from pytensor.graph import Variable
from scipy import special

from pymc_infoplan.errors import warn
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.graph.rewriting import depends
from pymc_infoplan.model.own_data import needs_prior
from pymc_infoplan.model.problem import ModelProblem
from pymc_infoplan.model.start.prior import Prior, is_standard
from pymc_infoplan.smc.bridge import log_normaliser
from pymc_infoplan.smc.walk import Density

MAX_ERROR = 1.0
"""Beyond this standard error of one chain's log evidence, the estimate says too little to use."""
MAX_PROBABILITY_ERROR = 0.05
"""A larger standard error of a model's probability gets a warning."""


def own_log_evidence(
    members: Mapping[str, ModelProblem], points: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return each chain's estimate for each model, given the models' points (chains, draws, D)."""
    columns = []
    for (name, member), draws in zip(members.items(), points, strict=True):
        if not Prior.of(member.latents).follows_density:
            raise needs_prior(
                f"Among the rivals, {name!r} has a prior that may not integrate to one: it is "
                "improper, or a transform orders or bounds it, or it cannot be drawn from."
            )
        [space] = member.spaces(())
        estimate, error = log_normaliser(draws, space.density, rng)
        for rv in member.latents.model.free_RVs:
            if not is_standard(rv):
                constant, its_error = _log_prior_integral(member.latents, rv, draws, rng)
                estimate = estimate - constant
                error = float(np.hypot(error, its_error))
        if not (np.isfinite(estimate).all() and error <= MAX_ERROR):
            raise needs_prior(
                f"Among the rivals, the evidence of {name!r} could not be estimated from "
                f"{draws.shape[1]:,} draws a chain of {draws.shape[2]:,} latents; more may help."
            )
        columns.append(estimate)
    evidence = np.column_stack(columns)
    _warn_if_imprecise(evidence)
    return evidence


def _log_prior_integral(
    latents: Latents, rv: Variable, points: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return each chain's estimate of the log integral of one variable's prior, and its error.

    `Prior.follows_density` has shown that it is the same for any parents, so those are held fixed.
    """
    chains, draws, _ = points.shape
    others = [x.name for x in latents.model.free_RVs if not depends([x], [rv])]
    fixed = np.tile(points[0, 0], (chains * draws, 1))
    known = latents.evaluate(fixed, others) if others else {}
    columns = latents.columns[rv.name]
    sample = Prior.of(latents).completed(known, {}, chains * draws, rng)[:, columns]
    if not sample.size:
        return np.zeros(chains), 0.0
    log_prior = latents.function([latents.model.logp(vars=[rv])])

    def value(values: np.ndarray) -> np.ndarray:
        whole = np.tile(points[0, 0], (values.shape[0] * values.shape[1], 1))
        whole[:, columns] = values.reshape(len(whole), -1)
        within_one_turn = (latents.canonical(whole) == whole).all(axis=1)
        [density] = log_prior(whole)
        density = np.where(within_one_turn & (density < np.inf), density, -np.inf)
        return density.reshape(values.shape[:2])

    discrete, categories = latents.discrete[columns], latents.categories[columns]
    density = Density(value, lambda: None, discrete, categories, tuple)
    return log_normaliser(sample.reshape(chains, draws, -1), density, rng)


def _warn_if_imprecise(evidence: np.ndarray) -> None:
    """Warn if the chains, whose estimates are the rows, disagree about the probabilities."""
    if len(evidence) == 1:
        return
    spread = special.softmax(evidence, axis=1).std(axis=0, ddof=1).max()
    if (error := spread / np.sqrt(len(evidence))) > MAX_PROBABILITY_ERROR:
        warn(
            "The chains disagree about the evidence of the models' own data: a model's probability "
            f"has a standard error of {error:.2f}. Use more draws, or pass prior= to "
            "compare_models."
        )
