"""What ``target=`` takes beside names: an object that says what the study is for."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pymc_infoplan.core.combinations import Feature, Features, present
from pymc_infoplan.criteria.criterion import Criterion
from pymc_infoplan.criteria.information import Information
from pymc_infoplan.criteria.target import TargetInformation
from pymc_infoplan.problem import Problem
from pymc_infoplan.space.box import Box
from pymc_infoplan.space.tables import Table

Names = str | Sequence[str] | None


class Aim(ABC):
    """A criterion as the user states it, before it has met a model. It is an immutable value.

    Its members have underscores because its subclasses are public. A saved study names
    it by its class, in lower case.
    """

    _default_cost: ClassVar[float] = 1.0

    @abstractmethod
    def _criterion(self, problem: Problem, candidates: Table | Box) -> Criterion:
        """Return the criterion for a problem and the planner's candidates, or say why it has none.

        This is called again after `add_levels`, on `load`, and for each ``ask(target=...)``.
        """

    @abstractmethod
    def _arguments(self) -> Mapping[str, Any]:
        """Return the keywords that make it again: plain values, arrays, tables, a Box or aims."""

    @abstractmethod
    def _features(self) -> Features:
        """Return what it is, as far as that limits what it can be combined with."""

    @abstractmethod
    def _question(self, problem: Problem) -> str:
        """Return what the runs are for, in a sentence for a report."""

    def _shown(self) -> Names:
        """Return what `expected_sd` and the course plot show; None for the free variables."""
        return None

    def _predictions(self) -> "Aim | None":
        """Return the `Predictions` that it is about, if any."""
        return None


def predictions_in(target: Aim | Names) -> Aim | None:
    """Return the `Predictions` that a target is about, if any."""
    return target._predictions() if isinstance(target, Aim) else None


def criterion_for(problem: Problem, target: Aim | Names, candidates: Table | Box) -> Criterion:
    """Return the criterion that ``target=`` sets."""
    if isinstance(target, Aim):
        return target._criterion(problem, candidates)
    if problem.quantities.target(target) is None:
        return Information()
    return TargetInformation(target if isinstance(target, str | None) else tuple(target))


def features_of(target: Aim | Names) -> Features:
    """Return the features that ``target=`` brings."""
    own = target._features() if isinstance(target, Aim) else frozenset()
    return own | present({Feature.TARGET: target is not None})


def question_of(target: Aim | Names, problem: Problem) -> str:
    """Return what the runs are for, in a sentence for a report."""
    if isinstance(target, Aim):
        return target._question(problem)
    return f"Which runs would teach the most about {subject_of(target, problem)}?"


def subject_of(names: Names, problem: Problem) -> str:
    """Return what some names of a target stand for, in words."""
    if names is None:
        return problem.quantities.subject
    return names if isinstance(names, str) else ", ".join(names)


def shown_by(target: Aim | Names) -> Names:
    """Return the names of the quantities that stand for a target in tables and plots."""
    return target._shown() if isinstance(target, Aim) else target


def default_cost(target: Aim | Names) -> float:
    """Return what a run costs unless the user says: 0 where costs are subtracted from scores."""
    return target._default_cost if isinstance(target, Aim) else 1.0


def arguments_of(aim: Aim) -> Mapping[str, Any]:
    """Return the keywords from which its class makes an aim again."""
    return aim._arguments()
