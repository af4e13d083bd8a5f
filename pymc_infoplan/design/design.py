"""The question that a batch answers, and the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pymc_infoplan.core.runs import Columns
from pymc_infoplan.design.rules import Pick, Rules
from pymc_infoplan.design.search import Choice
from pymc_infoplan.eig.value.stakes import Valuation
from pymc_infoplan.goals.goal import Goal
from pymc_infoplan.posterior.belief import Belief

SMALL_LATENTS, SMALL_DATA = 8, 200

Method = Literal["particles", "gaussian"]


@dataclass(frozen=True, eq=False)
class Request:
    """What is believed, what the study is for, and what binds the batch."""

    belief: Belief
    goal: Goal
    pending: Sequence[Mapping[str, Any]]
    """The actions whose outcomes are not yet back."""
    rules: Rules
    seed: int
    """Of the draws at which designs are scored, which all designs of one state share."""


@dataclass(frozen=True, eq=False)
class Foreseen:
    """A sequence of actions, and the cumulative figures after each, as `Plan.ahead` names them."""

    actions: Columns
    totals: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Design:
    """Picks, with the information that they add to the pending runs."""

    singles: Choice
    """The candidates, each scored on its own."""
    picks: tuple[Pick, ...]
    mi: float
    se: float
    method: Method = "particles"
    saturated: bool = False
    gaussian_singles: bool = False
    """Whether the singles' scores come from the Gaussian approximation."""
    nearly_normal: bool = False
    """Whether that approximation was found to serve this design."""
    valuation: Valuation | None = None
    """What the picks are jointly worth, if the goal is a decision."""
    ahead: Foreseen | None = None
    """The sequence that the picks begin, if one was planned."""

    @property
    def cost(self) -> float:
        return sum(pick.cost for pick in self.picks)


def is_small(belief: Belief) -> bool:
    """Return whether an update of the particles takes a fraction of a second."""
    data = belief.problem.observations + len(belief.history)
    return belief.particles.flat.shape[1] <= SMALL_LATENTS and data <= SMALL_DATA
