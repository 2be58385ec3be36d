"""conv_pool."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from tests.support import reference
from tests.support.cases import TYPICAL, Case, grouped
from tests.support.checks import check_vmap_against_a_loop, value_and_gradients
from tests.support.paths import (
    FLOAT_PATHS,
    compile_on,
    cuda_text,
    needs_cuda_build,
    on_path,
    run_on,
)
from tests.support.tolerance import assert_close, assert_trees_close

every_path = pytest.mark.parametrize("path", [on_path(path) for path in FLOAT_PATHS])
SMALL = TYPICAL["grouped"].but(shape=(2, 5, 9, 4))
_STEM, _MID = grouped((2, 18, 34, 3), (3, 3), 1, 64), grouped((2, 17, 19, 32), (3, 3), 1, 40)

# The convolution, the pool's kind, window, strides and padding, and the activation.
POOLS = {
    "stem": (_STEM, ("max", 2, None, "VALID"), "relu"),
    "stem-bfloat16": (
        _STEM.but(dtype="bfloat16", only_tuned=True),
        ("max", 2, None, "VALID"),
        "relu",
    ),
    "ragged-float16": (_MID.but(dtype="float16"), ("max", 2, None, "VALID"), None),
    "same-bfloat16": (
        _MID.but(dtype="bfloat16", only_tuned=True),
        ("max", 3, None, "SAME"),
        "relu",
    ),
    "average": (_MID.but(only_tuned=True), ("avg", 2, None, "SAME"), "relu"),
    "average-float16": (
        _MID.but(dtype="float16", only_tuned=True),
        ("avg", (4, 2), None, "VALID"),
        None,
    ),
    "groups-of-8": (
        grouped((2, 14, 14, 72), (3, 3), 9, only_tuned=True),
        ("max", 7, None, "VALID"),
        None,
    ),
    "depthwise": (Case((2, 9, 12, 8), (3, 3), "gemm"), ("max", 2, None, "VALID"), "relu"),
    "gaps": (SMALL, ("max", (2, 1), (3, 2), ((1, 1), (0, 0))), None),
    "gaps-average": (SMALL, ("avg", (1, 2), (2, 50), ((0, 0), (1, 0))), "relu"),
    "cropped": (SMALL, ("max", 2, None, ((-1, 0), (1, -1))), "relu"),
    "1d": (grouped((2, 70, 8), (4,), 1, dilation=2), ("max", 5, None, "SAME_LOWER"), None),
    "3d": (grouped((1, 5, 6, 7, 4), (2, 3, 2), 2), ("max", (2, 3, 2), None, 1), "relu"),
    "256-positions": (grouped((1, 16, 33, 2), (1, 1), 1), ("max", 16, None, "VALID"), None),
    "global": (grouped((2, 17, 18, 2), (1, 1), 1), ("max", (17, 18), None, "VALID"), "relu"),
    "overlapping": (SMALL, ("max", 3, 2, "SAME"), "relu"),
    "overlapping-average": (SMALL, ("avg", (2, 4), (1, 2), ((-1, 2), (1, 1))), None),
    "long-average": (SMALL, ("avg", (4, 16), (1, 2), ((-1, 2), (6, 5))), None),
    "only-padding": (SMALL, ("max", 2, None, ((2, 0), (0, 3))), None),
}


def pooled(path, case, pool, operands, activation=None):
    names = ("pool", "pool_window", "pool_strides", "pool_padding")
    options = dict(zip(names, pool, strict=False)) | case.options(path)
    return rr.conv_pool(**operands, activation=activation, **options)


def operands_of(case, salt=0, integers=False):
    x, kernel, residual, _ = case.operands(integers, salt)
    bias = case.values(case.out_shape[-1:], 100 + salt, integers)
    return {"x": x, "kernel": kernel, "bias": bias, "residual": residual}


def before_activation(case, a):
    return case.reference.products(a["x"], a["kernel"])[0] + a["bias"] + a["residual"]


@pytest.mark.parametrize(
    ("path", "case", "pool", "activation"),
    [on_path(path, *row, name=name) for name, row in POOLS.items() for path in row[0].paths],
)
def test_small_integers_with_many_ties_are_exact(path, case, pool, activation):
    a = operands_of(case, integers=True)
    z = before_activation(case, a)
    activated = reference.ACTIVATIONS[activation](z)
    y, _ = reference.pool(activated, None, *pool)
    dy = case.values(y.shape, 9, integers=True)
    dz = reference.pool(activated, dy, *pool)[1] * (z > 0 if activation else 1)
    _, dx, dkernel = case.reference.products(a["x"], a["kernel"], dz)
    gradients = {
        "x": dx,
        "kernel": dkernel,
        "bias": dz.reshape(-1, dz.shape[-1]).sum(0),
        "residual": dz,
    }

    conv = partial(pooled, path, case, pool, activation=activation)

    def step(a):
        y, pull = jax.vjp(conv, a)
        return y, pull(jnp.asarray(dy))[0]

    same = lambda result, wanted: np.testing.assert_array_equal(
        result, wanted.astype(case.dtype), strict=True
    )
    same(run_on(path, conv, a), y)
    jax.tree.map(same, run_on(path, step, a), (y, gradients))


@pytest.mark.parametrize(
    ("pool", "activation", "dtype"),
    [
        (("max", 2), "gelu", "float32"),
        (("avg", 3, None, "SAME"), "sigmoid", "float32"),
        (("max", 2), "silu", "bfloat16"),
        (("avg", 3, 2), "hard_swish", "float16"),
    ],
)
@every_path
def test_random_values(path, pool, activation, dtype):
    case = SMALL.but(dtype=dtype)
    a = operands_of(case)
    z, size = before_activation(case, a), before_activation(case, jax.tree.map(abs, a)) + 1
    activated = reference.ACTIVATIONS[activation](z)
    conv = partial(pooled, path, case, pool, activation=activation)
    y, gradients = run_on(path, partial(value_and_gradients, conv), a)
    wanted, magnitude = (reference.pool(values, None, *pool)[0] for values in (activated, size))
    assert y.dtype == dtype
    assert_close(y, wanted, magnitude, a["kernel"][..., 0].size, roundings=4)
    if dtype == "float32":  # A half type may round another value to the maximum.
        dz = reference.pool(activated, np.cos(wanted), *pool)[1] * reference.slope(activation, z)
        _, dx, dkernel = case.reference.products(a["x"], a["kernel"], dz)
        assert_trees_close(
            gradients, {"x": dx, "kernel": dkernel, "bias": dz.sum((0, 1, 2)), "residual": dz}
        )


@every_path
def test_a_maximum_keeps_nan_and_skips_padding_beside_minus_infinity(path):
    case = grouped((1, 7, 2), (1,), 1)
    a = {"x": np.zeros(case.shape, np.float32), "kernel": np.zeros(case.kernel_shape, np.float32)}
    values = np.float32([-np.inf, 1, np.nan, np.nan, 2, -np.inf, -np.inf])

    def step(residual):
        conv = lambda r: pooled(path, case, ("max", 2, None, ((1, 0),)), a | {"residual": r})
        y, pull = jax.vjp(conv, residual)
        return y[0, :, 0], pull(jnp.ones_like(y))[0][0, :, 0]

    y, gradient = run_on(path, step, np.stack([values, values], -1)[None])
    np.testing.assert_array_equal(y, [-np.inf, np.nan, np.nan, -np.inf])
    np.testing.assert_array_equal(np.asarray(gradient)[[0, 5, 6]], [1, 1, 0])


@pytest.mark.parametrize(
    ("pool", "activation"),
    [(("max", 2), None), (("max", 2), "relu"), (("max", 3, 2), None), (("avg", 2), "relu")],
    ids=str,
)
@pytest.mark.parametrize("path", [on_path(path) for path in FLOAT_PATHS])
def test_one_nan_survives_the_reductions_that_xla_fuses(path, pool, activation):
    """XLA's CPU backend hands only large reductions to the library that ignored NaN."""
    case = Case((2, 32, 32, 16), (1, 1))
    a = {"x": np.ones(case.shape, np.float32), "kernel": np.ones(case.kernel_shape, np.float32)}
    a["x"][1, 5, 7, 3] = np.nan
    conv = partial(pooled, path, case, pool, activation=activation)

    def results(a):
        unpooled = case.conv(path, **a, regions=None, activation=activation)
        return conv(a), jax.vjp(conv, a)[0], unpooled.sum(-1)

    *ys, sums = run_on(path, results, a)
    assert [np.argwhere(np.isnan(y)).tolist() for y in ys] == [[[1, 2, 3, 3]]] * 2
    assert np.isnan(sums).sum() == 1


_REAL = {
    "depthwise-1d": (Case((2, 64, 4), (3,), "gemm"), ("max", 2), None),
    "depthwise-relu": (Case((2, 8, 12, 4), (3, 3), "gemm"), ("max", 2), "relu"),
    "multiplier-gelu": (grouped((2, 64, 2), (3,), None, 8), ("max", 4), "gelu"),
    "depthwise-overlapping": (Case((2, 64, 4), (3,), "gemm"), ("max", 3, 2), None),
    "dense-same": (grouped((2, 9, 8, 4), (3, 3), 1), ("max", 2, None, "SAME"), None),
}


@pytest.mark.parametrize(
    ("path", "case", "pool", "activation"),
    [
        on_path(path, *row, name=name)
        for name, row in _REAL.items()
        for path in row[0].paths + row[0].cpu_paths()
    ],
)
def test_every_window_of_real_values_passes_its_gradient(path, case, pool, activation):
    """Small integers would hide sums that XLA computes twice and rounds differently."""
    x, kernel, _, _ = case.operands()
    z = case.reference.products(x, kernel)[0]
    activated = reference.ACTIVATIONS[activation](z)
    dy = np.ones_like(reference.pool(activated, None, *pool)[0])
    dz = reference.pool(activated, dy, *pool)[1] * reference.slope(activation, z)
    _, dx, dkernel = case.reference.products(x, kernel, dz)
    loss = lambda a: pooled(path, case, pool, a, activation).sum()
    gradients = run_on(path, jax.grad(loss), {"x": x, "kernel": kernel}, optimized=True)
    assert_trees_close(gradients, {"x": dx, "kernel": dkernel})


_RULES = pytest.mark.parametrize(
    ("pool", "activation"),
    [(("max", 2), "relu"), (("max", 2), "sigmoid"), (("avg", 2), "silu"), (("max", 3, 2), None)],
    ids=["from-results", "recomputed-max", "recomputed-avg", "overlapping"],
)


@_RULES
@every_path
def test_second_derivatives_in_both_modes(path, pool, activation):
    """Against JAX's own derivatives of the plain composition; kinks rule out finite differences."""
    a, direction = operands_of(SMALL), operands_of(SMALL, 1)
    kind, window, strides = (*pool, pool[1])[:3]

    def plain(a):
        z = jax.lax.conv_general_dilated(
            a["x"], a["kernel"], SMALL.strides, "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 2
        )
        z = z + a["bias"][None, None, None] + a["residual"]
        z = getattr(jax.nn, activation or "identity")(z)
        fold = (-np.inf, jax.lax.max) if kind == "max" else (0.0, jax.lax.add)
        y = jax.lax.reduce_window(
            z, *fold, (1, window, window, 1), (1, strides, strides, 1), "VALID"
        )
        return y if kind == "max" else y / window**2

    def derivatives(conv, a):
        loss = lambda a: jnp.sin(conv(a) / 4).sum()
        along = lambda f: lambda a: jax.jvp(f, (a,), (direction,))[1]
        norm = lambda a: sum(jnp.vdot(g, g) for g in jax.grad(loss)(a).values())
        return [
            f(a)
            for f in (
                along(along(loss)),
                along(jax.grad(loss)),
                jax.grad(along(loss)),
                jax.grad(norm),
            )
        ]

    conv = partial(pooled, path, SMALL, pool, activation=activation)
    assert_trees_close(
        run_on(path, partial(derivatives, conv), a), jax.jit(partial(derivatives, plain))(a)
    )


@every_path
def test_check_grads_of_an_average(path):
    conv = partial(pooled, path, SMALL, ("avg", 2, None, "SAME"), activation="sigmoid")
    a = operands_of(SMALL)
    check_grads(compile_on(path, conv, a), (a,), order=1, eps=4e-3, atol=2e-2, rtol=1e-2)


@_RULES
@every_path
def test_vmap(path, pool, activation):
    examples = [operands_of(SMALL, salt) for salt in range(2)]
    names = tuple(examples[0])
    mapped = [names, *((name,) for name in names if activation == "relu")]
    conv = partial(pooled, path, SMALL, pool, activation=activation)
    check_vmap_against_a_loop(path, partial(value_and_gradients, conv), examples, mapped)


@every_path
def test_the_gradient_of_the_bias_alone(path):
    a = operands_of(SMALL)
    conv = lambda bias: pooled(path, SMALL, ("max", 2), a | {"bias": bias}, "relu")
    y, gradient = run_on(path, lambda b: (conv(b), jax.grad(lambda b: conv(b).sum())(b)), a["bias"])
    np.testing.assert_array_equal(gradient, (np.asarray(y) > 0).sum((0, 1, 2)))


def test_an_empty_batch():
    conv = lambda a: rr.conv_pool(**a, pool_window=2, activation="relu")
    y, gradients = value_and_gradients(
        conv, {"x": jnp.ones((0, 4, 2)), "kernel": jnp.ones((3, 2, 5))}
    )
    assert y.shape == (0, 2, 5) and not gradients["kernel"].any()


def test_a_gradient_exports_with_a_symbolic_batch():
    conv = lambda a: rr.conv_pool(**a, pool_window=2, activation="relu")
    step, a = jax.jit(partial(value_and_gradients, conv)), operands_of(grouped((3, 6, 2), (3,), 1))
    shapes = {"x": "n, ...", "residual": "n, ...", "kernel": None, "bias": None}
    exported = jax.export.export(step)(jax.export.symbolic_args_specs(a, shapes))
    assert_trees_close(exported.call(a), step(a))


def stem(x, kernel, bias, **options):
    return rr.conv_pool(x, kernel, bias=bias, **{"pool_window": 2, "activation": "relu"} | options)


STEM = [jax.ShapeDtypeStruct(s, "bfloat16") for s in ((2, 32, 32, 3), (3, 3, 3, 64), (64,))]
POOLED_SIZE = 2 * 16 * 16 * 64


def training(conv):
    return jax.grad(lambda *values: jnp.square(conv(*values)).sum(), (0, 1, 2))


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({}, ["bfloat16", "uint8"]),
        ({"activation": None}, ["uint8"]),
        ({"activation": "gelu"}, ["uint8"]),
        ({"pool": "avg"}, []),
    ],
    ids=str,
)
def test_training_keeps_nothing_larger_than_the_result(options, types):
    pull = jax.eval_shape(lambda *values: jax.vjp(partial(stem, **options), *values)[1], *STEM)
    large = [kept for kept in jax.tree.leaves(pull) if kept.size >= POOLED_SIZE]
    assert sorted((a.dtype.name, a.size) for a in large) == [(t, POOLED_SIZE) for t in types]


@needs_cuda_build
def test_winners_are_written_only_for_a_gradient():
    text = cuda_text(training(stem), *STEM)
    assert text.count(" y winners") == 1 and "scatter" not in text and "reduce_window" not in text
    for forward in (stem, lambda *values: jax.vjp(stem, *values)[0]):
        text = cuda_text(forward, *STEM)
        assert text.count(native.TARGET) == 1 and "winners" not in text


@needs_cuda_build
@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({}, ["cuda:stem"]),
        ({"pool_window": 3, "pool_strides": 2}, ["cuda:stem", "cuda:pool"]),
        ({"pool_window": 3, "pool_strides": 2, "pool": "avg"}, ["cuda:stem"]),
    ],
)
def test_an_overlapping_pool_follows_its_convolution(options, kernels):
    conv = partial(stem, **options, implementation="native")
    choices = rr.explain(conv, *STEM, platform="cuda")
    assert [choice.kernel for choice in choices] == kernels
    assert (" pool" in choices[0].problem) == (not options)
    assert ("reduce_window" in cuda_text(conv, *STEM)) == ("pool" in options)


@needs_cuda_build
@pytest.mark.parametrize("window", [2, 3])
def test_only_an_overlapping_pool_has_a_large_convolution_written(window):
    conv = partial(stem, pool_window=window, pool_strides=2)
    x = jax.ShapeDtypeStruct((128, 224, 224, 3), "bfloat16")
    kernels = [choice.kernel for choice in rr.explain(conv, x, *STEM[1:], gpu="H100")]
    assert kernels == ["cuda:stem", "cuda:pool"][: window - 1]


@pytest.mark.parametrize("padding", ["SAME", ((-1, 2), (1, 0)), ((3, 0), (0, 4))], ids=str)
def test_an_overlapping_maximum_on_the_default_path(padding):
    """With ties, and in the last case windows that hold nothing."""
    options = {"pool_window": 3, "pool_strides": 2, "pool_padding": padding}
    a = operands_of(SMALL, integers=True)

    def step(implementation, a):
        conv = lambda a: rr.conv_pool(**a, **options, **SMALL.options("xla") | implementation)
        y, pull = jax.vjp(conv, a)
        return y, pull(jnp.ones_like(y))

    assert_trees_close(*(jax.jit(partial(step, i))(a) for i in ({"implementation": None}, {})))
