"""Measure in order to decide: the public `Decision`, and the goal that it sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.errors import OptionError
from pymc_infoplan.goals.aim import Aim
from pymc_infoplan.goals.goal import Goal
from pymc_infoplan.goals.value import ValueScorer, utilities_of, with_rare_losses
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.problem import Problem

OUTCOMES = 2048
"""How many outcomes are simulated for an action whose outcomes cannot be summed."""
ROUGH_PARTICLES = 512


@dataclass(frozen=True)
class Decision(Aim):
    """A `target` for a study that ends in a choice: measure what most improves that choice.

    Actions are scored by the expected value of sample information: how much their outcome is
    expected to raise the best expected utility. `Plan.scores` shows it as ``value``. The planner's
    `cost` is subtracted from it, so it is in the units of the utility, and it is 0 by default.

    Parameters
    ----------
    utility
        The name of a variable or Deterministic with one axis, over the choices. More is better.

    Examples
    --------
    Launch a product, or drop it? A survey costs 0.1, and more people make it sharper.

    >>> with pm.Model(coords={"choice": ["drop", "launch"]}) as market:
    ...     people, margin = pm.Data("people", np.zeros(0)), pm.Normal("margin")
    ...     profit = pm.Deterministic("profit", margin * np.array([0, 1]), dims="choice")
    ...     y = pm.Normal("y", margin, people**-0.5, observed=np.zeros(0))
    >>> target = ip.Decision("profit")
    >>> study = ip.Planner(market, {"people": [1, 100]}, target=target, cost=0.1, random_seed=1)
    >>> study.ask().scores["utility"].round(1).tolist()
    [0.2, 0.3]
    """

    utility: str

    _default_cost = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.utility, str):
            raise OptionError(
                "utility must be the name of a variable or Deterministic with one axis, over the "
                f"choices; got a {type(self.utility).__name__}."
            )

    def _goal(self, problem: Problem, candidates: Any) -> "ValueOfInformation":
        problem.quantities.choices(self.utility)
        return ValueOfInformation(self.utility)

    def _arguments(self) -> Mapping[str, Any]:
        return {"utility": self.utility}

    def _shown(self) -> str:
        return self.utility


@dataclass(frozen=True)
class ValueOfInformation(Goal):
    """Raise the best expected utility, beyond what the outcomes of `earlier` actions will."""

    utility: str
    earlier: Sequence[Mapping[str, Any]] = ()
    effort: float = 1
    """Multiplies the number of simulated outcomes. Below 1, `mi` is not estimated."""
    thorough: bool = False
    """Whether a value that is only a lower bound is mended, at the price of dozens of updates."""

    def scorer(self, belief: Belief, seed: int) -> ValueScorer:
        outcomes, informs = int(OUTCOMES * self.effort), self.effort >= 1
        options = outcomes, informs, self.thorough
        return ValueScorer.of(belief, self.utility, self.earlier, seed, *options)

    def screener(self, belief: Belief, seed: int) -> ValueScorer | None:
        if len(belief.particles.flat) < 4 * ROUGH_PARTICLES:
            return None
        options = OUTCOMES // 8, self.effort >= 1, False, 2 * ROUGH_PARTICLES
        return ValueScorer.of(belief, self.utility, self.earlier, seed, *options)

    def check(self, belief: Belief) -> None:
        utilities_of(belief, self.utility)


def decision_table(belief: Belief, utility: str) -> pd.DataFrame:
    """Return `Planner.decision`."""
    labels, utilities, weights = utilities_of(with_rare_losses(belief, utility), utility)
    losses = utilities.max(axis=1, keepdims=True) - utilities
    winners = losses == 0
    columns = {
        "expected_utility": weights @ utilities,
        "p_best": (weights / np.sum(winners, axis=1)) @ winners,
        "expected_loss": weights @ losses,
    }
    return pd.DataFrame(columns, index=labels.copy())
