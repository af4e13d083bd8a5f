"""Targets of a wrapped model: their values, and draws that hold them fixed."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pytensor.compile.ops import ViewOp
from pytensor.graph import Variable

from pymc_infoplan.core.labels import element_index, split_element
from pymc_infoplan.core.runs import Runs
from pymc_infoplan.errors import OptionError, listed, name_list, warn
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.graph.rewriting import depends
from pymc_infoplan.problem import Target
from pymc_infoplan.smc.rejuvenation import spread
from pymc_infoplan.smc.walk import Density

ANCHORS = 64
"""How many values of the target are held, each by a population of its own."""
BLUR = 0.04
"""A target that is no set of columns is held only to within this share of its spread."""
RESOLUTION = 2.3
"""The nats for each number of such a target from which the blur hides a tenth of one."""
MAX_CHOICES = 10_000


Element = tuple[str, tuple[int | slice, ...]]


def _axes(name: str, latents: Latents) -> list[Sequence[Any]]:
    """Return the labels along each axis of a variable."""
    shape = latents.evaluate(latents.initial[None], [name])[name].shape[1:]
    dims = latents.model.named_vars_to_dims.get(name) or (None,) * len(shape)
    return [latents.model.coords.get(dim) or range(n) for dim, n in zip(dims, shape, strict=False)]


def element_of(text: str, latents: Latents) -> Element:
    """Read "theta", "theta[2]" or "effect[north, 0]" as a variable's name and an index."""
    name, inside = split_element(text, latents.names)
    return name, element_index(name, inside, _axes(name, latents))


def _values(latents: Latents, elements: Sequence[Element], points: np.ndarray) -> np.ndarray:
    found = latents.evaluate(points, list(dict.fromkeys(name for name, _ in elements)))
    parts = [found[name][(slice(None), *index)] for name, index in elements]
    return np.concatenate([x.reshape(len(points), -1) for x in parts], axis=1, dtype=float)


def labelled_values(
    latents: Latents, target: str | Sequence[str] | None
) -> tuple[list[str], Callable[[np.ndarray], np.ndarray]]:
    """Return the labels of a target's numbers, as ArviZ writes them, and their function."""
    texts = list(latents.columns) if target is None else name_list("target", target)
    elements, labels = [element_of(text, latents) for text in texts], []
    for name, index in elements:
        axes = _axes(name, latents)
        places = [f"[{', '.join(map(str, x))}]" if x else "" for x in itertools.product(*axes)]
        chosen = np.array(places, dtype=object).reshape([len(axis) for axis in axes])[index]
        labels += [name + place for place in np.ravel(chosen)]
    return labels, partial(_values, latents, elements)


def choices_of(latents: Latents, name: str) -> tuple[pd.Index, Callable[[np.ndarray], np.ndarray]]:
    """Return the labels along a utility's one axis, and its function."""
    shape = tuple(map(len, axes := _axes(name, latents)))
    if len(shape) != 1 or shape[0] < 2:
        raise OptionError(
            f"The utility {name!r} has the shape {shape}; expected one axis, over two choices or "
            "more. To choose between acting and not, use pm.math.stack([0, gain]); flatten a grid."
        )
    if shape[0] > MAX_CHOICES:
        raise OptionError(f"{name!r} has {shape[0]:,} choices; the limit is {MAX_CHOICES:,}.")
    [dim] = latents.model.named_vars_to_dims.get(name) or [None]
    labels = pd.Index(list(axes[0]), name=dim or "choice", tupleize_cols=False)
    return labels, partial(_values, latents, [(name, ())])


def model_target(
    latents: Latents,
    target: str | Sequence[str],
    parameters: Sequence[Variable],
    density: Callable[[Runs], Density],
    trial: np.ndarray,
) -> Target | None:
    """Return the target, or None if outcomes with these `parameters` depend on nothing else."""
    texts = name_list("target", target)
    elements = [element_of(text, latents) for text in texts]
    names = list(dict.fromkeys(name for name, _ in elements))
    whole = [latents.model[name] for name, index in elements if not index]
    # A Deterministic is a view of its expression, and the model may go on with either.
    whole += [x.owner.inputs[0] for x in whole if isinstance(x.owner.op, ViewOp)]
    if not depends(parameters, set(latents.model.free_RVs) - set(whole), stop=whole):
        return None

    values = partial(_values, latents, elements)
    kinds = [x.dtype.kind for x in latents.evaluate(trial[:1], names).values()]
    discrete = "f" not in kinds
    fixed = _fixed_columns(latents, elements, values, trial, discrete)
    if fixed is not None and fixed.all():
        return None

    def sample_conditional(
        points: np.ndarray, history: Runs, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        anchors = points[np.argsort(values(points)[:, 0], kind="stable")]
        anchors = anchors[((np.arange(ANCHORS) + rng.random()) * len(points) / ANCHORS).astype(int)]
        free = np.ones(points.shape[1], dtype=bool) if fixed is None else ~fixed
        tether = None if fixed is not None else _tether(values, points, anchors, discrete, rng)
        held = _restricted(density(history), anchors, free, tether)
        grown, settled = spread(anchors[:, free], count, points[:, free], held, rng)
        if not settled:
            warn(
                f"Draws that hold {listed(texts)} fixed were still spreading, so its information "
                "may be overstated. Target fewer elements, or make it a free variable."
            )
        return _embed(anchors, free, grown)

    exact = fixed is not None or discrete
    resolution = np.inf if exact else RESOLUTION * values(trial[:1]).shape[1]
    return Target(values, discrete, sample_conditional, resolution)


def _fixed_columns(
    latents: Latents,
    elements: list[Element],
    values: Callable[[np.ndarray], np.ndarray],
    trial: np.ndarray,
    discrete: bool,
) -> np.ndarray | None:
    """Return the columns that the target determines, if it also depends on no others."""
    columns = trial.shape[1]
    used, rank = np.zeros(columns, dtype=bool), 0
    for point in trial[-2:]:
        steps = np.diag(np.where(latents.discrete, np.where(point > 0, -1.0, 1.0), 1e-5))
        slopes = np.nan_to_num(values(point + steps) - values(point[None]))
        used |= slopes.any(axis=1)
        scaled = slopes / np.maximum(np.abs(slopes).max(axis=1, keepdims=True), 1e-300)
        rank = max(rank, int(np.linalg.matrix_rank(scaled, tol=1e-3)))
    # A Deterministic such as abs(x) has full rank, yet does not determine x.
    if all(name in latents.columns for name, _ in elements) and rank == used.sum():
        return used
    return None


def _tether(
    values: Callable[[np.ndarray], np.ndarray],
    points: np.ndarray,
    anchors: np.ndarray,
    discrete: bool,
    rng: np.random.Generator,
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the log likelihood of a nearly exact measurement of each anchor's target."""
    sample = values(points)
    knots = np.sort(sample, axis=0)[:: max(1, len(sample) // 64)]

    def scores(x: np.ndarray) -> np.ndarray:
        # A ratio can have very heavy tails, so distance is measured on the scale of ranks.
        if discrete:
            return x
        ranks = np.linspace(-1.7, 1.7, len(knots))
        slope = 1 / np.maximum(np.abs(knots - np.median(knots, axis=0)).mean(axis=0), 1e-300)
        beyond = np.arcsinh(slope * (x - np.clip(x, knots[0], knots[-1])))
        return beyond + np.stack([np.interp(*z, ranks) for z in zip(x.T, knots.T, strict=True)], 1)

    goal = scores(values(anchors))
    goal = goal if discrete else goal + BLUR * rng.standard_normal(goal.shape)

    def tether(populations: np.ndarray) -> np.ndarray:
        flat = scores(values(populations.reshape(-1, populations.shape[2])))
        gap = flat.reshape(len(anchors), -1, goal.shape[1]) - goal[:, None]
        if discrete:
            return np.where(gap.any(axis=2), -np.inf, 0.0)
        return np.nan_to_num(-0.5 * (gap**2).sum(axis=2) / BLUR**2, nan=-np.inf)

    return tether


def _embed(anchors: np.ndarray, free: np.ndarray, part: np.ndarray) -> np.ndarray:
    whole = np.repeat(anchors[:, None], part.shape[1], axis=1)
    whole[..., free] = part
    return whole


def _restricted(
    density: Density,
    anchors: np.ndarray,
    free: np.ndarray,
    tether: Callable[[np.ndarray], np.ndarray] | None,
) -> Density:
    def value(part: np.ndarray) -> np.ndarray:
        whole = _embed(anchors, free, part)
        return density.value(whole) + (0.0 if tether is None else tether(whole))

    def with_gradient() -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None:
        evaluate = density.with_gradient() if tether is None else None
        if evaluate is None:
            return None

        def restricted(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            logp, gradient = evaluate(_embed(anchors, free, part))
            return logp, gradient[..., free]

        return restricted

    return Density(value, with_gradient, density.discrete[free], density.categories[free])
