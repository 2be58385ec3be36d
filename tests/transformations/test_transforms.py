"""Composition with JAX's transformations, on every path."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_rrconv as rr
from tests.support.cases import TYPICAL, on_all_paths
from tests.support.checks import value_and_gradients
from tests.support.paths import compile_on, run_on, skip_normalize_on
from tests.support.sampling import EXHAUSTIVE
from tests.support.tolerance import assert_trees_close

every_path = pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL))
OPERANDS = ("x", "kernel", "regions", "out_regions", "bias", "residual")


def all_operands(case, salt=0, names=OPERANDS):
    x, kernel, residual, regions = case.operands(salt=salt)
    out_regions = case.rng(100 + salt).integers(3, size=case.out_shape[:-1], dtype=np.int32)
    bias = case.values(case.out_shape[-1:], 200 + salt)
    operands = dict(zip(OPERANDS, (x, kernel, regions, out_regions, bias, residual), strict=True))
    return {name: jnp.asarray(operands[name]) for name in names}


@pytest.mark.parametrize(
    "options", [{}, {"activation": "silu"}, {"normalize": "weight"}, {"residual": True}], ids=str
)
@every_path
@pytest.mark.by_value
def test_check_grads_to_order_two(path, case, options):
    if "normalize" in options:
        skip_normalize_on(path)
    case, options = case.but(pad_label=2), dict(options)
    a = all_operands(case)
    values = [
        a["x"],
        abs(a["kernel"]) + 1 if "normalize" in options else a["kernel"] / 2,
        a["bias"],
    ]
    if options.pop("residual", False):
        values.append(a["residual"])
        options["activation"] = "gelu"

    def f(x, kernel, bias, residual=None, path=path):
        return case.conv(path, x, kernel, a["regions"], bias=bias, residual=residual, **options)

    if case.dtype == "float32":
        f = compile_on(path, f, *values, helpers="normalize" in options)
        check_grads(f, values, order=2, modes=("fwd", "rev"), eps=4e-3, atol=2e-2, rtol=1e-2)
        return

    # Half types are too coarse for finite differences, so the XLA path stands in for them.
    def second_order(path, *values):
        loss = lambda values: jnp.vdot(jnp.sin(f(*values, path=path) / 8), a["residual"])
        return jax.jvp(jax.grad(loss), (values,), (values,))

    wanted = run_on("xla", partial(second_order, "xla"), *map(jnp.float32, values))
    assert_trees_close(run_on(path, partial(second_order, path), *values, helpers=True), wanted)


def subsets(names):
    return [s for size in range(1, len(names) + 1) for s in itertools.combinations(names, size)]


def some(sets):
    """Outside the exhaustive run: each operand alone, and all together."""
    return sets if EXHAUSTIVE else [s for s in sets if len(s) == 1 or s is sets[-1]]


def check_vmap(path, case, names, mapped_sets, **options):
    examples = [all_operands(case, salt, names) for salt in range(3)]
    conv = lambda operands: case.conv(path, **operands, **options)
    step = jax.jit(partial(value_and_gradients, conv))
    stack = lambda trees: jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
    for mapped in mapped_sets:
        each = [{n: (e if n in mapped else examples[0])[n] for n in names} for e in examples]
        operands = {n: stack(each)[n] if n in mapped else examples[0][n] for n in names}
        axes = ({n: 0 if n in mapped else None for n in names},)

        def both_orders(operands, axes=axes):
            inside = jax.vmap(partial(value_and_gradients, conv), axes)(operands)
            return inside, value_and_gradients(jax.vmap(conv, axes), operands)

        assert len(rr.explain(jax.vmap(conv, axes), operands)) == 1
        inside, outside = run_on(path, both_orders, operands)
        y, gradients = stack([step(example) for example in each])
        assert_trees_close(inside, (y, gradients))
        summed = {n: g if n in mapped else g.sum(0) for n, g in gradients.items()}
        assert_trees_close(outside, (y, summed))


# The fused backward pass of the 1-D case takes a bias but no residual.
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize(
    ("path", "case"), on_all_paths({name: TYPICAL[name] for name in ("3x3", "1d")})
)
def test_vmap_over_every_subset_of_operands(path, case, part):
    names = OPERANDS if len(case.window) > 1 else OPERANDS[:-1]
    check_vmap(path, case, names, some(subsets(names))[part::4], activation="silu")


@pytest.mark.parametrize(
    ("path", "case"),
    on_all_paths({name: TYPICAL[name] for name in ("7x7", "grouped", "groups-of-8")}),
)
@pytest.mark.by_value
def test_vmap_over_values_and_labels(path, case):
    check_vmap(path, case, OPERANDS[:4], some(subsets(OPERANDS[:4])))


@pytest.mark.parametrize(
    ("path", "case"), on_all_paths({name: TYPICAL[name] for name in ("grouped", "groups-of-8")})
)
def test_vmap_over_the_epilogue_of_groups(path, case):
    mapped = [("bias",), ("residual",), ("x", "bias"), OPERANDS]
    check_vmap(path, case, OPERANDS, mapped, activation="relu")


@every_path
@pytest.mark.by_value
def test_vmap_without_labels(path, case):
    conv = lambda operands: case.conv(path, regions=None, **operands)
    examples = [all_operands(case, salt, OPERANDS[:2]) for salt in range(2)]
    for mapped in subsets(OPERANDS[:2]):
        each = [examples[0] | {n: e[n] for n in mapped} for e in examples]
        operands = examples[0] | {n: jnp.stack([e[n] for e in each], -1) for n in mapped}
        axes = ({n: -1 if n in mapped else None for n in operands},)
        results = run_on(path, jax.vmap(partial(value_and_gradients, conv), axes), operands)
        for i, example in enumerate(each):
            wanted = value_and_gradients(conv, example)
            assert_trees_close(jax.tree.map(lambda a, i=i: a[i], results), wanted)


@every_path
@pytest.mark.by_value
def test_nested_vmap_of_single_examples(path, case):
    x, kernel, _, regions = case.operands()
    kernels = np.stack([kernel, -2 * kernel, kernel[::-1]])

    def nested(a):
        over_kernels = jax.vmap(partial(case.conv, path), (None, 0, None))
        return jax.vmap(over_kernels, (0, None, 0))(a["x"], a["kernel"], regions)

    def looped(a):
        return jnp.stack([case.conv(path, a["x"], k, regions) for k in a["kernel"]], 1)

    operands = {"x": x, "kernel": kernels}
    assert_trees_close(
        *(run_on(path, partial(value_and_gradients, f), operands) for f in (nested, looped))
    )


@every_path
@pytest.mark.by_value
def test_jacobians_and_hessians_agree_between_modes(path, case):
    a = all_operands(case)

    def f(scales):
        x, kernel, bias = (
            a[name] * s for name, s in zip(("x", "kernel", "bias"), scales, strict=True)
        )
        y = case.conv(path, x, kernel, a["regions"], bias=bias, activation="gelu")
        return jnp.stack([y.mean(), (y * a["residual"]).mean()])

    scales = jnp.array([0.5, 0.3, 1.0], case.dtype)
    assert_trees_close(*(run_on(path, jac(f), scales) for jac in (jax.jacfwd, jax.jacrev)))
    pairs = itertools.product((jax.jacfwd, jax.jacrev), repeat=2)
    first, *others = (run_on(path, outer(inner(f)), scales) for outer, inner in pairs)
    for other in others:
        assert_trees_close(other, first)


@every_path
def test_linear_transposes_are_adjoint(path, case):
    x, kernel, dy, regions = case.operands(integers=True)
    conv = lambda x, kernel: case.conv(path, x, kernel, regions)
    dot = lambda a, b: np.vdot(np.float64(a), np.float64(b))
    form = dot(conv(x, kernel), dy)
    assert dot(jax.linear_transpose(lambda x: conv(x, kernel), x)(dy)[0], x) == form
    assert dot(jax.linear_transpose(partial(conv, x), kernel)(dy)[0], kernel) == form

    # The fused primitives are linear in their primal operands too.
    tangent = lambda x, dx: jax.jvp(conv, (x, kernel), (dx, kernel))[1]
    for gradient in jax.linear_transpose(tangent, x, x)(dy):
        assert dot(gradient, x) == form
    pull = jax.vjp(conv, x, kernel)[1]
    assert dot(jax.linear_transpose(pull, dy)((x, kernel))[0], dy) == 2 * form


@every_path
@pytest.mark.by_value
def test_scan_checkpoint_and_eager(path, case):
    a = all_operands(case)
    conv = lambda a: case.conv(path, **a, activation="silu")
    wanted = run_on(path, partial(value_and_gradients, conv), a)

    def scanned(a):
        body = jax.checkpoint(lambda total, _: (total + conv(a) / 2, None))
        return jax.lax.scan(body, jnp.zeros(case.out_shape, case.dtype), length=2)[0]

    assert_trees_close(run_on(path, partial(value_and_gradients, scanned), a), wanted)
    with jax.disable_jit():
        assert_trees_close(value_and_gradients(conv, a), wanted)


def test_transposing_through_an_activation_is_an_error():
    x, kernel = jnp.ones((1, 5, 1)), jnp.ones((3, 1, 1))
    with pytest.raises(TypeError, match="without an activation"):
        jax.linear_transpose(lambda x: rr.grouped_conv(x, kernel, activation="relu"), x)(x)
