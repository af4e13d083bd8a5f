"""What searches and batches know about the purpose of a study."""

from abc import ABC, abstractmethod
from typing import Protocol

from pymc_infoplan.core.runs import Columns
from pymc_infoplan.eig.estimate import Estimate
from pymc_infoplan.errors import NotGaussian
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.problem import Target


class Scorer(Protocol):
    """Scores actions under one belief.

    All actions share their random numbers, so an action gets the same score in any call.
    """

    most_invalid: int
    """The most particles that were left out for one action, having no valid prediction."""

    def __call__(self, actions: Columns) -> Estimate: ...


class Goal(ABC):
    """Turns a belief and candidates into scores.

    A goal is a plain value, which holds no particles and can be pickled. Each `ask` makes scorers
    from it: for the real belief, and in a batch for each fantasy posterior. A batch's picks are
    scored one after another, each given the earlier ones, and their scores are added.
    """

    all_latents = False
    """Whether it concerns the whole particle. That is cheap, and one chain can score it."""

    @abstractmethod
    def scorer(self, belief: Belief, seed: int) -> Scorer:
        """Return a scorer at full precision."""

    def check(self, belief: Belief) -> None:  # noqa: B027
        """Raise if the first particles of a study show that the goal cannot be served."""

    def screener(self, belief: Belief, seed: int) -> Scorer | None:
        """Return a rougher and much cheaper scorer, to weed out poor candidates, if one exists."""
        return None

    def subject(self, belief: Belief) -> Target | None:
        """Return what the goal is information about, or None if that is the whole particle.

        Whole designs are scored through it. A goal of another kind raises, as this does, and gets
        greedy batches from its scorers.
        """
        if self.all_latents:
            return None
        raise NotGaussian("the goal is not information about the latents")

    def is_direct(self, belief: Belief, actions: Columns) -> bool:
        """Return whether such actions can be scored on the particles as they are, without moves."""
        return True
