"""The graph of one experiment: the distributions of its outcomes, given one action."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph import Variable

from pymc_infoplan.model.graph.distributions import batch_ndim, rebuild
from pymc_infoplan.model.graph.rewriting import depends

Convert = Callable[[Sequence[Variable]], list[Variable]]


@dataclass(frozen=True, eq=False)
class Quantity:
    """Something drawn afresh in each experiment: an outcome, or a row's own random effect."""

    template: Variable
    """A distribution of the right kind, whose parameters and size are to be replaced."""
    leaves: Mapping[Variable, Variable]
    """The new value of each parameter, from latents, the action and earlier quantities."""
    value: Variable
    """Stands for the quantity's value. Its shape is static."""
    one_row: bool = False
    """Whether the value has a first axis of length one, which users do not see."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that users see."""
        return tuple(self.value.type.shape[self.one_row :])

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=int))

    def distribution(self, convert: Convert) -> Variable:
        """Return the distribution, with `convert` applied to its parameters."""
        new = dict(zip(self.leaves, convert(list(self.leaves.values())), strict=True))
        return rebuild(self.template, new, self.value.type.shape[: batch_ndim(self.template)])


@dataclass(frozen=True, eq=False)
class Experiment:
    """What one action of a given shape measures, independently of other actions."""

    inputs: Mapping[str, Variable]
    outcomes: Mapping[str, Quantity]
    """In an order in which each depends only on earlier ones."""
    effects: Mapping[str, Quantity]

    def with_parents(self, outcome: str) -> tuple[str, ...]:
        """Return an outcome and all the others that it depends on, in the model's order."""
        needed = {outcome}
        for name, quantity in reversed(list(self.outcomes.items())):
            parameters = [x for child in needed for x in self.outcomes[child].leaves.values()]
            if depends(parameters, [quantity.value]):
                needed.add(name)
        return tuple(name for name in self.outcomes if name in needed)


@dataclass(frozen=True, eq=False)
class JointRows:
    """Rows of one multivariate Normal, as in a Gaussian process with the function summed out."""

    name: str
    inputs: Mapping[str, Variable]
    """Each has a first axis of any length, over rows."""
    mean: Variable
    covariance: Variable
    is_series: bool = False
    """Whether they are the times of a series, in which no function is summed out."""
