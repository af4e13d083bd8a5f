"""Find the curve inside a probability, as F in ``guess + (1 - guess - lapse) * F(x)``.

A discrepancy goes inside the curve, so that guess and lapse rates and cutpoints keep their meaning.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape

from pymc_infoplan.model.graph.distributions import is_random
from pymc_infoplan.model.graph.rewriting import depends, remake

AFFINE = (pt.add, pt.sub, pt.mul, pt.neg, pt.true_div)


def _opaque(p: Variable) -> list[Variable]:
    """Return what does not vary with the action, though it may be computed from it."""
    return [
        x for x in ancestors([p]) if is_random(x) or (x.owner and isinstance(x.owner.op, Shape))
    ]


def inverse_link(p: Variable, inputs: Collection[Variable], ops: Collection) -> Variable | None:
    """Return the outermost result of one of `ops` through which alone the action reaches `p`."""
    stop = _opaque(p)
    nodes = reversed(list(toposort([p], blockers=stop)))
    curves = (x.out for x in nodes if x.op in ops and depends(x.inputs, inputs, stop))
    return next((x for x in curves if not depends([p], inputs, [x, *stop])), None)


@dataclass(frozen=True)
class Curve:
    """An expression in which a probability is affine, and through which alone the action acts."""

    value: Variable
    probability: Callable[[Variable], Variable]
    """Gives the probability for another value."""

    @property
    def ends(self) -> list[Variable]:
        """The probability where the curve is 0, and where it is 1."""
        return [self.probability(pt.full_like(self.value, x, "float64")) for x in (0, 1)]

    @property
    def is_unbounded(self) -> Variable:
        """Whether the curve or one of its `ends` is no probability."""
        return pt.any([pt.any((x < -1e-12) | (x > 1 + 1e-12)) for x in (self.value, *self.ends)])

    def _inner(self, place: int, new: Variable) -> Variable:
        inputs = list(self.value.owner.inputs)
        inputs[place] = new
        return self.probability(remake(self.value.owner, inputs)[0])

    def _times(self, factor: Variable, new: Variable) -> Variable:
        return self.probability(factor * new)


def curves_in(p: Variable, inputs: Collection[Variable]) -> Iterator[Curve]:
    """Yield `p` itself, and then ever deeper curves that depend on the latents."""
    stop, curve = _opaque(p), Curve(p, lambda new: new)
    yield curve
    while (node := curve.value.owner) is not None:
        passes = isinstance(node.op, ViewOp | DimShuffle) or node.op == pt.identity
        places = [i for i, x in enumerate(node.inputs) if depends([x], inputs, stop)]
        if node.op == pt.true_div and 1 in places:
            yield from _ratios(curve, lambda x: depends([x], inputs, stop))
            return
        if len(places) != 1 or not (passes or node.op in AFFINE):
            return
        if not any(map(is_random, ancestors([inner := node.inputs[places[0]]]))):
            return
        curve = Curve(inner, partial(curve._inner, places[0]))
        if not passes:
            yield curve


def _ratios(curve: Curve, varies: Callable[[Variable], bool]) -> Iterator[Curve]:
    """Yield the curves in a quotient such as ``c * x / (x + k)``, by taking factors off its top."""
    top, bottom = curve.value.owner.inputs
    while getattr(getattr(top.owner, "op", None), "is_left_expand_dims", False):
        top = top.owner.inputs[0]
    factors = list(top.owner.inputs) if getattr(top.owner, "op", None) == pt.mul else [top]
    fixed = [x for x in factors if not varies(x)]
    for count in range(1, len(fixed) + 1):
        rest = pt.mul(1.0, *fixed[count:], *filter(varies, factors))
        yield Curve(rest / bottom, partial(curve._times, pt.mul(1.0, *fixed[:count])))
