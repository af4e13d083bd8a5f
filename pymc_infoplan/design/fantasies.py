"""Fantasy posteriors: the posterior given simulated outcomes of runs that are not yet back.

By the chain rule, the information that an action adds to others is its own information, averaged
over their outcomes. Each fantasy tells its simulated outcomes to its own particles, with
tempering and moves, so the joint information can go far past what fixed particles could show.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_infoplan.core.runs import Columns
from pymc_infoplan.eig.estimate import Estimate, average
from pymc_infoplan.goals.goal import Goal, Scorer
from pymc_infoplan.posterior.belief import Belief


class Fantasies:
    """Scores for a goal, averaged over one real belief or several fantasy posteriors."""

    def __init__(self, beliefs: Sequence[Belief], goal: Goal, rng: np.random.Generator) -> None:
        self.beliefs, self.goal, self.rng = beliefs, goal, rng
        self._seeds = rng.integers(2**62, size=(2, len(beliefs))).tolist()
        self.scorers = list(map(goal.scorer, beliefs, self._seeds[0]))

    @cached_property
    def _rough(self) -> list[Scorer]:
        rough = map(self.goal.screener, self.beliefs, self._seeds[0])
        return [scorer for scorer in rough if scorer] or self.scorers

    @property
    def can_be_rough(self) -> bool:
        """Whether `roughly` is any cheaper than `score`."""
        return self._rough is not self.scorers

    def score(self, actions: Columns) -> Estimate:
        return average([scorer(actions) for scorer in self.scorers])

    def roughly(self, actions: Columns) -> Estimate:
        return average([scorer(actions) for scorer in self._rough])

    def gradient(self, action: Columns, rough: bool) -> Columns | None:
        """Return the derivatives of one action's score by its inputs, if the goal has them."""
        scorers, parts = self._rough if rough else self.scorers, []
        for scorer in scorers:
            if not hasattr(scorer, "gradient") or (part := scorer.gradient(action)) is None:
                return None
            parts.append(part)
        return {name: np.mean([part[name] for part in parts], axis=0) for name in parts[0]}

    def afresh(self, actions: Columns) -> Estimate:
        """Score with noise that no choice has seen."""
        pairs = zip(self.beliefs, self._seeds[1], strict=True)
        return average([self.goal.scorer(belief, seed)(actions) for belief, seed in pairs])

    def after(self, actions: Sequence[Mapping[str, Any]], count: int) -> "Fantasies":
        """Return `count` fantasies in which these actions have been carried out."""
        beliefs = self.beliefs
        if len(beliefs) == 1:
            beliefs = [_fantasy_start(beliefs[0], self.goal, index) for index in range(count)]
        later = []
        for belief in beliefs:
            for action in actions:
                run = belief.sample_predictive(dict(action), self.rng)
                belief, _ = belief.observe([run], self.rng)
            later.append(belief)
        return Fantasies(later, self.goal, self.rng)


def _fantasy_start(belief: Belief, goal: Goal, index: int) -> Belief:
    """Return a belief for one fantasy: one chain is enough, unless the goal needs them all."""
    settings = replace(belief.settings, progressbar=False)
    belief, particles = replace(belief, settings=settings), belief.particles
    if not (goal.all_latents and settings.estimator.pools):
        return belief
    return belief.with_particles(particles.chain(index % particles.chains))
