"""Write a model that uses `pymc.dims` with plain tensors.

PyTensor does that to every such graph before it compiles it. Here the same rewrites are applied to
one named variable at a time, and each result is registered under the old name and dimensions.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.distributions.transforms import _default_transform
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from pymc_infoplan.errors import ModelError
from pymc_infoplan.model.graph.distributions import is_random
from pymc_infoplan.model.graph.rewriting import is_tensor, rewrite_nodes, substitute


def has_named_dims(model: pm.Model) -> bool:
    """Return whether any part of a model is computed with named dimensions."""
    return any(map(_is_named, ancestors(list(model.named_vars.values()))))


def _is_named(variable: Variable) -> bool:
    return hasattr(variable.type, "dims")


def lowered(model: pm.Model) -> pm.Model:
    """Return a model of the same variables, all plain. It shares the lengths of dimensions."""
    plain = pm.Model(model=None)
    plain.coords.update(model.coords)
    plain.dim_lengths.update(model.dim_lengths)
    done: dict[Variable, Variable] = {}
    for name, old in model.named_vars.items():
        dims = model.named_vars_to_dims.get(name)
        if old in model.data_vars and old.owner is None:
            done[old] = pytensor.shared(np.array(old.get_value()), name, shape=old.type.shape)
            plain.register_data_var(done[old], dims)
        elif old in model.basic_RVs:
            done[old] = _register(plain, model, old, done)
        else:
            kind = pm.Potential if old in model.potentials else pm.Deterministic
            done[old] = kind(name, _plain(old, done, name), model=plain, dims=dims)
    return plain


def _plain(old: Variable, done: Mapping[Variable, Variable], name: str) -> Variable:
    """Return an expression without named dimensions, in terms of the variables that are `done`."""
    # Only here, since importing it warns on PyMC 5.
    from pytensor.xtensor.basic import xtensor_from_tensor as named

    holes = {x: pt.tensor(dtype=x.dtype, shape=x.type.shape) for x in done}
    roots = (x for x in ancestors([old], blockers=list(done)) if isinstance(x, Constant))
    plain = holes | {x: pt.constant(x.data, dtype=x.dtype) for x in roots if _is_named(x)}
    given = {x: named(new, x.type.dims) if _is_named(x) else new for x, new in plain.items()}
    [graph] = rewrite_nodes([old.values if _is_named(old) else old], _unviewed, given)
    copy = FunctionGraph(outputs=[graph], clone=True, copy_inputs=False)
    [graph] = rewrite_graph(copy, include=("lower_xtensor",)).outputs
    if left := [x for x in ancestors([graph]) if _is_named(x)]:
        raise ModelError(
            f"{name!r} is computed with {left[0]}, which has no form without named dimensions. "
            "Write that step with plain tensors, from `.values`."
        )
    return substitute([graph], {hole: done[x] for x, hole in holes.items()})[0]


def _unviewed(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Skip the copy by which a Deterministic gets its name."""
    return inputs if isinstance(node.op, ViewOp) and _is_named(inputs[0]) else None


def _register(
    plain: pm.Model, model: pm.Model, old: Variable, done: Mapping[Variable, Variable]
) -> Variable:
    rv = _plain(old, done, old.name)
    if isinstance(rv.owner.op, DimShuffle):
        rv = _transposed(rv.owner.inputs[0], rv.owner.op.new_order, old.name)
    if not is_random(rv):
        raise ModelError(
            f"{old.name!r} is a pymc.dims variable that is no single distribution once its "
            "dimensions are unnamed. Write it as pm.X(..., dims=...) instead."
        )
    options = {"dims": model.named_vars_to_dims.get(old.name)}
    if old in model.observed_RVs:
        value = model.rvs_to_values[old]
        options["observed"] = done[value] if value in done else _plain(value, done, old.name)
    else:
        options["default_transform"] = _transform(model.rvs_to_transforms[old], old, rv)
        options["initval"] = model.rvs_to_initial_values.get(old)
    with plain:
        return plain.register_rv(rv, old.name, **options)


def _transposed(rv: Variable, order: tuple[Any, ...], name: str) -> Variable:
    """Return the distribution of a transposed variable, by transposing its parameters."""
    op = rv.owner.op
    batch = rv.ndim - op.ndim_supp if isinstance(op, RandomVariable) else 0
    if sorted(order[:batch]) != list(range(batch)) or order[batch:] != tuple(range(batch, rv.ndim)):
        raise ModelError(
            f"The dims of {name!r} are in another order than its distribution gives them. Put its "
            "core dims last, and the others in the order of its parameters."
        )
    moved = [x.dimshuffle(*order[:batch], *range(batch, x.ndim)) for x in op.dist_params(rv.owner)]
    given = op.size_param(rv.owner)
    size = [given[axis] for axis in order[:batch]] if is_tensor(given) else None
    return op.make_node(op.rng_param(rv.owner), size, *moved).outputs[1]


def _transform(given: Any, old: Variable, rv: Variable) -> Any:
    """Return the plain counterpart of a variable's transform."""
    if given is None or not _is_named(old):
        return given
    usual = _default_transform(rv.owner.op, rv)
    if given.name == "interval":
        low, high = (float(x.data) for x in (given.lower, given.upper))
        return transforms.Interval(low if low > -np.inf else None, high if high < np.inf else None)
    known = {
        "log": transforms.log,
        "logodds": transforms.logodds,
        getattr(usual, "name", ""): usual,
    }
    if given.name not in known:
        raise ModelError(
            f"{old.name!r} has the transform {given.name!r} of pymc.dims, which has no plain "
            "counterpart. Write that variable as pm.X(..., dims=..., transform=...) instead."
        )
    return known[given.name]
