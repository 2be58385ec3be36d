"""dtype: values in a half type, with float32 parameters whose gradients are never rounded."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.cases import TYPICAL, in_types, on_all_paths
from tests.support.paths import run_on
from tests.support.tolerance import assert_close, assert_same_bits, assert_trees_close

_CASES = in_types(
    TYPICAL | {"no-labels": TYPICAL["grouped"].but(labels=None)}, "bfloat16", "float16"
)


@pytest.mark.parametrize(("path", "case"), on_all_paths(_CASES))
def test_gradients_of_float32_parameters_have_float32_accuracy(path, case):
    x, _, dy, regions = case.operands()
    stored = case.but(dtype="float32")
    kernel, bias = stored.values(case.kernel_shape, 2), stored.values(case.out_shape[-1:], 8)

    def step(x, kernel, bias, dtype):
        conv = lambda x, kernel, bias: case.conv(path, x, kernel, regions, bias=bias, dtype=dtype)
        y, pull = jax.vjp(conv, x, kernel, bias)
        return y, *pull(dy)

    y, dx, dkernel, dbias = run_on(path, partial(step, dtype=case.dtype), x, kernel, bias)
    cast = (array.astype(case.dtype) for array in (kernel, bias))
    jax.tree.map(assert_same_bits, (y, dx), jax.jit(partial(step, dtype=None))(x, *cast)[:2])
    wanted, size = (
        case.reference.products(f(x), kernel, f(dy), regions)[2] for f in (np.float64, abs)
    )
    assert dkernel.dtype == dbias.dtype == np.float32
    assert_close(dkernel, wanted, size, dy.size)
    rows = np.float64(dy).reshape(-1, len(bias))
    assert_close(dbias, rows.sum(0), abs(rows).sum(0), len(rows))


_LABELS = np.zeros((1, 301), int)
_FUNCTIONS = {
    "region_conv": partial(rr.region_conv, regions=_LABELS),
    "count": partial(rr.region_conv, normalize="count"),
    "grouped_conv": partial(rr.grouped_conv, activation="relu"),
    "masked_conv": partial(rr.masked_conv, mask=_LABELS + 1),
    "partial_conv": lambda *args, **options: rr.partial_conv(*args, _LABELS + 1, **options)[0],
    "conv_pool": partial(rr.conv_pool, pool_window=1),
    "region_conv_transpose": rr.region_conv_transpose,
}


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("conv", _FUNCTIONS.values(), ids=_FUNCTIONS)
def test_every_function_takes_it(conv, groups):
    """bfloat16 has no 301."""

    def total(x, kernel, bias):
        y = conv(x, kernel, bias=bias, dtype="bfloat16", feature_group_count=groups)
        assert y.dtype == jnp.bfloat16
        return y.astype("float32").sum()

    operands = jnp.ones((1, 301, 2)), jnp.ones((1, 2 // groups, 2)), jnp.ones(2)
    dx, dkernel, dbias = jax.jit(jax.grad(total, (0, 1, 2)))(*operands)
    assert dx.dtype == np.float32 and (dkernel == 301).all() and (dbias == 301).all()


@pytest.mark.parametrize("normalize", [None, "weight"])
def test_second_derivatives_and_vmap(normalize):
    case = TYPICAL["3x3"]
    x, kernel, _, regions = case.operands(integers=True)

    def curvature(dtype, kernel):
        def loss(kernel):
            y = case.conv(None, x, kernel, regions, dtype=dtype, normalize=normalize)
            return jnp.square(y.astype("float32")).sum()

        return jax.grad(lambda kernel: jnp.square(jax.grad(loss)(kernel)).sum())(kernel)

    kernels = abs(np.stack([kernel, kernel[::-1]])) + 1
    narrow, wide = (jax.jit(jax.vmap(partial(curvature, t)))(kernels) for t in ("bfloat16", None))
    assert narrow.dtype == np.float32
    assert_trees_close(narrow.astype("bfloat16"), wide)


def test_integers_and_lists_are_cast():
    y = rr.grouped_conv(np.uint8([[1], [2]]), [[[3]]], bias=[1], dtype=jnp.float16)
    np.testing.assert_array_equal(y, np.float16([[4], [7]]), strict=True)


@pytest.mark.parametrize("dtype", ["int32", "complex64", "float8_e4m3fn", "half a float", 3])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match=r"grouped_conv: dtype=.* must be None or one of float32"):
        rr.grouped_conv(np.ones((2, 1)), np.ones((1, 1, 1)), dtype=dtype)
    with pytest.raises(TypeError, match="x is complex64"):
        rr.grouped_conv(np.ones((2, 1), "complex64"), np.ones((1, 1, 1)), dtype="float32")
