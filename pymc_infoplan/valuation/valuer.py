"""The one interface through which runs are valued.

A valuer stands for a set of runs that have no outcomes yet, at first the pending ones. It says what
each candidate would add to that set, and gives the valuer for a larger set.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pymc_infoplan.core.runs import Columns
from pymc_infoplan.criteria.criterion import Criterion
from pymc_infoplan.criteria.objective import Objective
from pymc_infoplan.criteria.scorer import Actions
from pymc_infoplan.estimators.estimate import Estimate
from pymc_infoplan.inference.belief import Belief

Method = Literal["particles", "gaussian"]


@dataclass(frozen=True, eq=False)
class Question:
    """All that the value of some runs depends on."""

    belief: Belief
    criterion: Criterion
    pending: Actions
    seed: int
    """Of the simulations that give a design's stated figure, which all designs share."""
    method: Method | None
    """The method that the user asked for, if any."""


class Valuer(ABC):
    """An action gets the same gain in every call of one method, so that gains compare closely."""

    question: Question
    method: Method = "particles"

    @property
    def objective(self) -> Objective:
        return self.question.criterion.objective

    @abstractmethod
    def gains(self, actions: Columns) -> Estimate:
        """Return what each action would add on its own."""

    @abstractmethod
    def after(self, actions: Actions) -> "Valuer":
        """Return the valuer for the set with these runs added."""

    @property
    def can_be_rough(self) -> bool:
        """Whether `rough_gains` is any cheaper than `gains`."""
        return False

    def rough_gains(self, actions: Columns) -> Estimate:
        return self.gains(actions)

    def fresh_gains(self, actions: Columns) -> Estimate:
        """Return the gains with noise that no choice has seen."""
        return self.gains(actions)

    def gradient(self, action: Columns, rough: bool) -> Columns | None:
        """Return the derivatives of one action's ranking score by its inputs, if they are known."""
        return None


class ExchangeValuer(Valuer):
    """A valuer from whose set runs can also be removed, as an exchange search needs."""

    capacity: int
    """The most candidates that a pool should hold."""
    whole_table: int
    """The longest table that is searched as one pool."""
    is_noisy: bool
    """Whether totals are too rough to tell similar designs apart, so that polishing is in vain."""

    @abstractmethod
    def pool(self, candidates: Columns, places: list[int]) -> "Pool":
        """Return the set with the candidates at these places added, ready for many changes."""


class Pool(ABC):
    """A set of runs from A candidates, with what each candidate would add to it."""

    total: float
    """What the set's runs add to those that its first valuer stood for."""
    work: float
    """About how many microseconds a change takes."""

    @property
    @abstractmethod
    def valuer(self) -> ExchangeValuer:
        """The valuer of this set, for other candidates."""

    @property
    @abstractmethod
    def gains(self) -> tuple[np.ndarray, np.ndarray]:
        """What each candidate would add (A,), and the floor below which that may be noise."""

    @abstractmethod
    def added(self, place: int) -> "Pool": ...

    @abstractmethod
    def removed(self, place: int) -> "Pool": ...

    def gains_of(self, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `gains` for the candidates at some places."""
        gains, floor = self.gains
        return gains[among], floor[among]

    def gains_without(self, places: np.ndarray, among: np.ndarray) -> np.ndarray | None:
        """Return what the candidates `among` (n, m) would add in place of each of n runs.

        The answer is None unless it is much quicker than removing the runs one by one.
        """
        return None

    @property
    def stake(self) -> float:
        """The amount beside which a change of `total` is large or small.

        Under a vague prior, any design removes nearly all of a variance. What is left then counts.
        """
        return self.total

    @property
    def is_spent(self) -> bool:
        """Whether the runs teach so much that the gains of further ones cannot be seen."""
        return False

    def groups(self) -> np.ndarray | None:
        """Return a group for each candidate, if runs in one are worth more than they seem."""
        return None

    def corrected_total(self) -> float:
        """Return `total`, with what the gains do not show."""
        return self.total
