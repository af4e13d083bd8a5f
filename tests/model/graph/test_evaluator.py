"""The NumPy evaluator and the batching rules, unchecked, against PyTensor's own values."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.compile import Mode
from pytensor.tensor.elemwise import CAReduce, Elemwise
from scipy import stats

from pymc_infoplan.core.compat import IfElse
from pymc_infoplan.model.graph import evaluate
from pymc_infoplan.model.graph.array_rules import elementwise
from pymc_infoplan.model.graph.batching import Ragged
from pymc_infoplan.model.graph.evaluate import compiled_function, numpy_function, reference_function
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.graph.rewriting import inline, simplify
from pymc_infoplan.model.graph.vectorised import at_once

AWKWARD = {
    "float64": [-np.inf, -800, -40, -2.5, -1, -1e-20, 0, 1e-20, 0.5, 1, 3, 40, 800, np.inf, np.nan],
    "float32": [-2.5, 0, 0.1, 3],
    "int8": [-3, 0, 1, 5],
    "int64": [-3, 0, 2, 1000],
    "bool": [False, True],
    "complex128": [1 + 2j, -0.5j, 3],
}
SCALAR_OPS = {
    type(op).__name__: op
    for op in vars(ps).values()
    if isinstance(op, ps.ScalarOp) and not isinstance(op, ps.Cast)
}


def pytensors(inputs, outputs):
    with evaluate.python_only():
        return pytensor.function(inputs, outputs, mode=Mode("py", None), on_unused_input="ignore")


def performed(node, values):
    storage = [[None]]
    with np.errstate(all="ignore"):
        node.op.perform(node, values, storage)
    return storage[0][0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCALAR_OPS)
def test_an_elementwise_rule_has_pytensors_values(name):
    op = SCALAR_OPS[name]
    count = op.nin if op.nin > 0 else 3
    kinds = [(x,) * count for x in AWKWARD]
    kinds += [(x,) + ("float64",) * (count - 1) for x in ("int8", "int64", "bool")]
    compared = 0
    for dtypes in kinds:
        inputs = [pt.vector(dtype=dtype) for dtype in dtypes]
        rows = itertools.product(*(AWKWARD[dtype] for dtype in dtypes))
        values = [np.array(x, t) for x, t in zip(zip(*rows, strict=True), dtypes, strict=True)]
        try:
            node = Elemwise(op).make_node(*inputs)
            # NumPy takes small integers to half precision, which PyTensor's backends do not.
            widen = node.out.dtype.startswith("float") and not isinstance(op, ps.PolyGamma)
            wide = [x.astype(float) if widen and x.dtype.kind in "bi" else x for x in values]
            expected = performed(
                Elemwise(op).make_node(*(pt.as_tensor(x).type() for x in wide)), wide
            )
        except (TypeError, ValueError, NotImplementedError, ArithmeticError):
            continue  # PyTensor has no such operation on these types
        compared += 1
        if elementwise(node) is not None:
            [ours] = numpy_function(inputs, node.outputs)(*values)
            assert ours.dtype == node.out.dtype
            single = "float32" in (*dtypes, node.out.dtype)
            np.testing.assert_allclose(
                ours,
                expected.astype(ours.dtype),
                1e-5 if single else 1e-12,
                1e-300,
                err_msg=str(dtypes),
            )
    assert compared


@pytest.mark.parametrize("dtype", ["float64", "float32", "int8", "bool", "complex128"])
def test_a_reduction_has_pytensors_values(dtype):
    x = pt.matrix(dtype=dtype)
    value = np.random.default_rng(0).uniform(-1, 100, (3, 6)).round(1).astype(dtype)
    kinds = [pt.sum, pt.prod, pt.mean]
    if dtype != "complex128":
        kinds += [pt.max, pt.min, pt.all, pt.any]
        kinds += [lambda x, axis: pt.sum(x, axis, dtype="int64", acc_dtype="float64")]
    if dtype == "int8":
        kinds += [lambda x, axis: CAReduce(ps.or_, axis=axis)(x)]
    outputs = [kind(x, axis) for kind in kinds for axis in (0, 1, None)]
    for ours, theirs in zip(
        numpy_function([x], outputs)(value), pytensors([x], outputs)(value), strict=True
    ):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, 1e-12)


def test_whole_powers_are_exact():
    x = pt.dvector()
    powers, roots = numpy_function([x], [10**x, 16 ** (x / 4)])(np.arange(12.0))
    assert powers.tolist() == [10**i for i in range(12)]
    assert roots.tolist() == [2**i for i in range(12)]


def test_a_constant_may_be_locked_after_a_function_is_built():
    scale, freedom = pt.constant(np.array(2.0)), pt.dvector()
    function = numpy_function([freedom], [pt.random.t(freedom, 0, scale)])
    scale.data.flags.writeable = False
    [ours] = function([3.0, 4.0], rng=np.random.default_rng(0))
    np.testing.assert_allclose(ours, 2 * np.random.default_rng(0).standard_t([3.0, 4.0]))


def test_python_only_leaves_pytensors_settings_as_they_were(monkeypatch):
    setting, compiler = type(pytensor.config).blas__ldflags, pytensor.config.cxx
    monkeypatch.setattr(setting, "_default", lambda: f"-l{bool(pytensor.config.cxx)}")
    monkeypatch.setattr(setting, "val", "", raising=False)  # so that it is put back
    del setting.val
    with evaluate.python_only():
        assert pytensor.config.blas__ldflags == "-lFalse"
    assert pytensor.config.cxx == compiler
    assert pytensor.config.blas__ldflags == f"-l{bool(compiler)}"


def test_a_namesake_does_not_get_the_rule():
    class Sigmoid(ps.UnaryScalarOp):
        output_types_preference = staticmethod(ps.upgrade_to_float)

        def impl(self, x):
            return x / (1 + abs(x))

    x = pt.dvector()
    assert elementwise(Elemwise(Sigmoid())(x).owner) is None


def square(a, b):
    return pt.outer(a, b) @ pt.outer(b, a) / (1 + (a @ a) * (b @ b)) + pt.eye(4)


def triangle(a, b):
    return pt.outer(pt.tanh(a), pt.tanh(b)) + 2 * pt.eye(4)


# Each takes two vectors of four numbers and an index from 0 to 3, and gives such a vector.
STEPS = {
    "arithmetic": lambda a, b, i: a * b - a / (1 + b**2) + i,
    "power": lambda a, b, i: (1 + pt.abs(a)) ** pt.tanh(b) + 2.0**i,
    "links": lambda a, b, i: pt.sigmoid(a) + pt.softplus(b) + pt.log1mexp(-1 - a**2),
    "special": lambda a, b, i: pt.erf(a) + pt.gammaln(1 + b**2),
    "switch": lambda a, b, i: pt.switch(a > b[0] + 0.01, a, pt.clip(b, -0.5, a.max())),
    "complex": lambda a, b, i: pt.abs(1 / (1 + 1j * a)) + pt.real(pt.exp(1j * b)),
    "reduce": lambda a, b, i: a - b.mean() + pt.logsumexp(b) + pt.tanh(b).prod() + a.std(),
    "softmax": lambda a, b, i: pt.special.softmax(a, axis=0) + pt.special.log_softmax(b, axis=-1),
    "running": lambda a, b, i: pt.cumsum(a) + pt.cumprod(pt.tanh(b)),
    "order": lambda a, b, i: pt.sort(a) + pt.median(b) + pt.median(a[:3]),
    "ifelse": lambda a, b, i: IfElse(1)(i > 1, pt.specify_shape(a, 4), pt.specify_shape(b, 4)),
    "slice": lambda a, b, i: a[::-1] + b[1] + pt.roll(b, 1),
    "element": lambda a, b, i: a[i] + b[(np.arange(4) + i) % 4] + b[-1 - i],
    "row": lambda a, b, i: pt.outer(a, b)[i] + pt.outer(a, b)[:, i],
    "pairs": lambda a, b, i: pt.outer(a, b)[[0, 1, 1, 3], i] + pt.outer(a, b)[1:, [i, 0]].sum(),
    "apart": lambda a, b, i: (pt.outer(a, b)[..., None] * a)[[i, 1], :, [2, i]][0],
    "new axis": lambda a, b, i: pt.outer(a, b)[None, [i, 2], None, :][0, 1, 0],
    "set": lambda a, b, i: pt.set_subtensor(a[1:3], b[:2]) + pt.set_subtensor(b[i], a[0]),
    "add": lambda a, b, i: pt.inc_subtensor(a[[0, 0, 2]], b[:3]) + pt.inc_subtensor(a[[i, 1]], 1),
    "add once": lambda a, b, i: pt.inc_subtensor(a[[0, 0]], b[0], ignore_duplicates=True),
    "add once at": lambda a, b, i: pt.inc_subtensor(a[[i, 1]], b[0], ignore_duplicates=True),
    "set column": lambda a, b, i: pt.set_subtensor(pt.outer(a, b)[:, i], a).sum(1),
    "mask": lambda a, b, i: pt.set_subtensor(a[np.array([True, False, True, False])], b[1]),
    "join": lambda a, b, i: pt.concatenate([a[:1], b[1:3], [i]]) + pt.stack([a, b], -1).sum(1),
    "reshape": lambda a, b, i: a.reshape((2, 2)).T.ravel() + pt.repeat(b[:2], 2),
    "tile": lambda a, b, i: a * pt.tile(b[2:], 2),
    "diagonal": lambda a, b, i: pt.diag(pt.outer(a, b)) + pt.tril(pt.diag(a) + b).sum(0),
    "interp": lambda a, b, i: pt.interp(a, np.linspace(-2, 2, 4), b),
    "einsum": lambda a, b, i: pt.einsum("ij,j->i", triangle(a, b), pt.tanh(b)),
    "cholesky": lambda a, b, i: pt.linalg.cholesky(square(a, b)) @ b,
    "upper": lambda a, b, i: pt.linalg.cholesky(square(a, b), lower=False)[1],
    "forward": lambda a, b, i: pt.linalg.solve_triangular(triangle(a, b), b, lower=True),
    "back": lambda a, b, i: pt.linalg.solve_triangular(triangle(a, b), square(a, b))[2],
    "transposed": lambda a, b, i: pt.linalg.solve_triangular(triangle(a, b), a, trans=1),
    "unit": lambda a, b, i: pt.linalg.solve_triangular(triangle(a, b), a, unit_diagonal=True),
    "solve": lambda a, b, i: pt.linalg.solve(square(a, b), a) * pt.linalg.det(square(a, b)),
}  # fmt: skip


def assert_same_when_batched(expression, seed):
    """Vary one input by particle and two by action, in each way that they can be passed."""
    rng = np.random.default_rng(seed)
    inputs = pt.vector(shape=(4,)), pt.vector(shape=(4,)), pt.lscalar()
    output = expression(*inputs)
    a, b, i = rng.normal(size=(1, 3, 4)), rng.normal(size=(2, 1, 4)), rng.permutation(4)[:2, None]
    axes = dict(zip(inputs, ([1, None], [None, 1], [None, 1]), strict=True))
    [ours] = at_once(simplify([output]), axes)(a, b, i)
    function = pytensors(inputs, inline([output])[0])  # an inner graph would be compiled
    theirs = [[function(x, y, k) for x in a[0]] for y, k in zip(b[:, 0], i[:, 0], strict=True)]
    np.testing.assert_allclose(np.broadcast_to(ours, (2, 3, 4)), theirs, 1e-7, 1e-9)


@pytest.mark.parametrize("name", STEPS)
def test_an_operation_is_the_same_when_batched(name):
    assert_same_when_batched(STEPS[name], 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_expression_is_the_same_when_batched(seed):
    rng = np.random.default_rng(seed)

    def expression(a, b, i):
        pool = [a, b, pt.constant(rng.normal(size=4))]
        for turn, name in enumerate(rng.choice(list(STEPS), 3)):
            operands = [pool[-1 if turn else rng.integers(3)], pool[rng.integers(len(pool))]]
            pool.append(STEPS[name](*operands[:: rng.choice([-1, 1])], i))
        return pool[-1]

    assert_same_when_batched(expression, seed)


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, n: pt.sin(pt.arange(n)).sum(),
        lambda a, n: pt.cumsum(pt.full((n,), a[0])).sum(),
        lambda a, n: a[:n].sum(),
        lambda a, n: a[a > 0].sum(),
        lambda a, n: pt.repeat(a, n).std(),
        lambda a, n: pt.unique(pt.round(a)).sum(),
    ],
)
def test_a_length_that_varies_is_not_batched(expression):
    a, n = pt.vector(shape=(4,)), pt.lscalar()
    with pytest.raises(Ragged):
        at_once(simplify([expression(a, n)]), {a: [None], n: [None]})


def test_an_index_outside_its_range_gives_nan():
    i = pt.lscalar()
    [values] = at_once([pt.constant(np.array([1.5, 2.5]))[i]], {i: [None]})(np.arange(-3, 3))
    np.testing.assert_array_equal(values, [np.nan, 1.5, 2.5, 1.5, 2.5, np.nan])


@pytest.mark.parametrize("evaluator", [numpy_function, compiled_function, reference_function])
def test_any_evaluator_can_run_a_batched_density(evaluator, monkeypatch):
    built = []

    def recording(inputs, outputs):
        built.append(outputs)
        return evaluator(inputs, outputs)

    monkeypatch.setattr(evaluate, "for_particles", recording)
    monkeypatch.delattr("pymc_infoplan.model.graph.vectorised._one_by_one")
    with pm.Model() as model:
        pm.Normal("x", [1.0, 2.0], 3)
    points = np.random.default_rng(0).normal(size=(5, 2))
    logp, gradient = Latents(model).log_density(points, gradient=True)
    np.testing.assert_allclose(logp, stats.norm.logpdf(points, [1, 2], 3).sum(axis=1), 1e-6)
    np.testing.assert_allclose(gradient, ([1, 2] - points) / 9, 1e-6)
    assert len(built) == 1
