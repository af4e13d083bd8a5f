"""A weighted sample of the rare event that very much is at stake, however far out it lies.

Scouts are thrown ever further from the particles, and those that land in the event E are walked
back to its edge. From there, the usual moves sample the density p(x) s(x) on E, where s is the
stake. That is the best importance density for a loss. Bridge sampling gives its integral Z, as a
share of that of p, and each of n points then has the weight Z / (n s(x)).
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_infoplan.smc.bridge import log_normaliser
from pymc_infoplan.smc.rejuvenation import rejuvenate
from pymc_infoplan.smc.walk import Density

SCOUTS, FOLLOWED, HALVINGS = 4096, 256, 8
"""How many scouts are thrown, how many are walked back, and in how many steps."""
FARTHEST = 1000
"""The most by which a scout's distance from the centre is multiplied."""
LARGE = 10
"""In the event, the stake is at least this many times the usual one."""
NEGLIGIBLE = 1e-4
"""The event is left out if, by the density at its edge, it holds less of the usual stake."""
SAMPLED, ROUNDS = 512, 3
"""The size of the sample, and how often it is moved."""
DEPTH = 0.1
"""The sample starts this far inside the event, as a share of its distance from the centre."""

Stake = Callable[[np.ndarray], np.ndarray]
"""Says how much is at stake at each of some points (N, D), in multiples of what is usual."""


@np.errstate(all="ignore")
def large_losses(
    bulk: np.ndarray, density: Density, stake: Stake, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return points (n, D) of the event with their probabilities, unless it does not matter.

    `bulk` (N, D) holds equally weighted draws of the density.
    """

    def weighted(points: np.ndarray) -> np.ndarray:
        stakes = stake(points.reshape(-1, points.shape[2])).reshape(points.shape[:2])
        inside = np.isfinite(stakes) & (stakes >= LARGE)
        return np.where(inside, density.value(points) + np.log(stakes), -np.inf)

    edge = _at_the_edge(bulk, density, lambda x: stake(x) >= LARGE, rng)
    if not len(edge):
        return None
    heights = weighted(edge[None])[0]
    usual = np.median(density.value(bulk[None, :FOLLOWED]))
    # A line from a random particle misses the event's densest point, by more with more columns.
    if not heights.max() > usual + np.log(NEGLIGIBLE) - bulk.shape[1]:
        return None

    event = replace(density, value=weighted, with_gradient=lambda: None, charts=tuple)
    best = np.argsort(-heights)[: min(FOLLOWED // 4, np.isfinite(heights).sum())]
    points = edge[np.resize(best, SAMPLED)]
    # Moves take their scale from the sample, which must therefore start with some depth.
    outward = (points - bulk.mean(axis=0)) * ~density.discrete
    deeper = points + DEPTH * rng.exponential(size=(SAMPLED, 1)) * outward
    points = np.where(-np.inf < weighted(deeper[None]).T, deeper, points)[None]
    for _ in range(ROUNDS):
        points = rejuvenate(points[:, rng.permutation(SAMPLED)], event, rng)[0]
    [part], _ = log_normaliser(points, event, rng)
    [whole], _ = log_normaliser(bulk[None, : 4 * SAMPLED], density, rng)
    weights = np.exp(part - whole) / (SAMPLED * stake(points[0]))
    return (points[0], weights) if np.isfinite(weights).all() else None


def _at_the_edge(
    bulk: np.ndarray,
    density: Density,
    inside: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return points just inside the event, on lines from the particles."""
    count, columns = SCOUTS, bulk.shape[1]
    near = bulk[rng.integers(len(bulk), size=count)]
    # Each scout moves in some of the columns: from about one of them to all.
    moving = rng.random(near.shape) < columns ** -rng.random((count, 1))
    steps = near - bulk.mean(axis=0) + density.discrete * rng.standard_normal(near.shape)
    far = near + moving * steps * FARTHEST ** rng.random((count, 1))
    states = np.floor(rng.random(near.shape) * density.categories)
    far = np.where(density.categories > 0, np.where(moving, states, near), far)

    def whole(points: np.ndarray) -> np.ndarray:
        return np.where(density.discrete, np.round(points), points)

    # A stake need not be defined where there is no density, as past the end of a table.
    possible = np.flatnonzero(density.value(whole(far)[None])[0] > -np.inf)
    landed = possible[inside(whole(far[possible]))] if len(possible) else possible
    distances = np.linalg.norm((far - near)[landed] / (bulk.std(axis=0) + density.discrete), axis=1)
    landed = landed[np.argsort(distances, kind="stable")[:FOLLOWED]]
    near, far = near[landed], far[landed]
    for _ in range(HALVINGS if len(landed) else 0):
        middle = np.where(density.categories > 0, far, (near + far) / 2)
        within = inside(whole(middle))[:, None]
        near, far = np.where(within, near, middle), np.where(within, middle, far)
    return whole(far)
