"""Roll the carried inputs forward along imagined runs.

A state that depends on a continuous outcome follows that outcome's median, as in
certainty-equivalent control, if a trial walk shows that noise adds little to what is learnt.
Otherwise, and for a discrete outcome, several paths are simulated, and a sequence is valued by its
mean over them.
"""

import numpy as np

from pymc_infoplan.core.runs import Columns, action_at, by_measure, length, take
from pymc_infoplan.design.ahead.valuers import Valuer
from pymc_infoplan.design.carry import Carries, finite_rows, following
from pymc_infoplan.eig.estimator import simulated
from pymc_infoplan.posterior.belief import Belief

DRAWS = 16
WALKS, WALK_STEPS = 4, 6


class Paths:
    """Each sequence has `count` paths, which are neighbouring rows of its columns."""

    def __init__(self, belief: Belief, carries: Carries, example: Columns, seed: int) -> None:
        self.belief, self.carries, self.seed, self.count = belief, carries, seed, 1
        self.names = belief.problem.schema.outcome_names
        first = take(example, slice(1))
        self.need_outcomes = len(following(carries, first, {}, self.names)) < len(carries)
        if self.need_outcomes:
            rng = np.random.default_rng(seed)
            self.points = belief.particles.shuffled(rng, DRAWS)
            run = belief.outcome_at(self.points, action_at(first, 0), rng)
            self.count = DRAWS if any(x.dtype.kind != "f" for x in run.outcome.values()) else 1

    def share_of_noise(self, valuer: Valuer, some: Columns, horizon: int) -> float:
        """Return by what share the median path misses the mean over simulated ones.

        They are compared on a few walks through `some` actions of the first step.
        """
        rng, paths = np.random.default_rng(self.seed), np.tile(np.arange(-1, DRAWS // 2), WALKS)
        steps: list[Columns] = []
        for depth in range(min(horizon, WALK_STEPS)):
            actions = take(some, rng.integers(length(some), size=WALKS).repeat(len(paths) // WALKS))
            carried = self.following(steps[-1], depth - 1, paths) if steps else {}
            if carried and not finite_rows(carried).all():
                break
            steps.append(actions | carried)
        gains = valuer.along(steps).score[:, -1].reshape(WALKS, -1)
        median, mean = gains[:, 0], gains[:, 1:].mean(axis=1)
        return float(np.abs(median - mean).sum() / max(np.maximum(median, mean).sum(), 1e-9))

    def following(self, actions: Columns, depth: int, paths: np.ndarray | None = None) -> Columns:
        """Return the carried values after these actions. One whose outcome is unmeasured stays.

        `paths` says which simulated path each action is on, or -1 for the median.
        """
        if not self.need_outcomes:
            return following(self.carries, actions, {}, self.names)
        kinds, parts, count = by_measure(actions), [], length(actions)
        if paths is None:
            paths = np.arange(count) % self.count - (self.count == 1)
        for index in kinds:
            some = take(actions, index)
            outcomes = self._outcomes(some, paths[index], depth)
            stays = {name: some[name] for name in self.carries}
            parts.append(stays | following(self.carries, some, outcomes, self.names))
        order = np.argsort(np.concatenate(kinds))
        return {name: np.concatenate([x[name] for x in parts])[order] for name in self.carries}

    def _outcomes(self, actions: Columns, paths: np.ndarray, depth: int) -> Columns:
        belief, count = self.belief, length(actions)
        predictive = belief.problem.predict(self.points, belief.history, actions, whole=True)
        means, typical = predictive.means(), paths < 0
        if means is None or not typical.all():
            draws = simulated(predictive, np.arange(DRAWS), self.seed + depth)
        flat = np.median(draws, axis=1) if means is None else np.median(means, axis=2)
        flat = np.broadcast_to(flat, (count, predictive.size))
        if not typical.all():
            flat = np.where(typical[:, None], flat, draws[np.arange(count), paths])
        places = predictive.named(np.arange(predictive.size, dtype=float), 0)
        names = belief.problem.schema.measured(actions)
        found = {x: flat[:, places[x].astype(int)] for x in names}
        whole = [x for x in found if self.count > 1 and np.all(found[x] == np.round(found[x]))]
        return found | {name: found[name].astype(int) for name in whole}
