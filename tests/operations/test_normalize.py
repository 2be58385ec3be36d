"""normalize, and divisors at the ends of the type."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.cases import TYPICAL, Case, on_all_paths
from tests.support.paths import compile_on, run_on, skip_normalize_on
from tests.support.tolerance import assert_trees_close

on_one_channel = pytest.mark.parametrize(
    ("path", "case"), on_all_paths({"1d": Case((1, 3, 1), (3,), "sequence strip")})
)


@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL))
def test_normalize(path, case, normalize):
    skip_normalize_on(path)
    x, kernel, dy, regions = case.operands()
    kernel, bias = abs(kernel) + 0.1, case.values(case.out_shape[-1:], 8)
    out_regions = case.rng(9).integers(4, size=case.out_shape[:-1])  # label 3 has no inputs
    products = lambda *values: case.reference.products(
        *values, regions=regions, out_regions=out_regions
    )

    ones = np.ones_like(x)
    if normalize == "count":
        divisor = products(ones, np.ones_like(kernel))[0] / kernel[..., 0].size
    else:
        divisor = products(ones, kernel)[0]
    assert (divisor == 0).any()
    scale = np.divide(1, divisor, out=np.zeros_like(divisor), where=divisor != 0)
    sums, dx, dkernel = products(x, kernel, dy * scale)
    if normalize == "weight":
        dkernel -= products(ones, kernel, dy * sums * scale**2)[2]

    step = case.step(path, out_regions=out_regions, normalize=normalize, bias=bias)
    results = run_on(path, step, x, kernel, dy, regions, helpers=True)
    for result, wanted in zip(results, (sums * scale + bias, dx, dkernel), strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-5 * abs(wanted).max())


def test_normalized_sums_may_exceed_float16():
    case = Case((1, 9, 9, 2), (9, 9), dtype="float16")
    x, kernel = np.full(case.shape, 5000, np.float16), np.ones(case.kernel_shape, np.float16)
    y = case.conv("xla", x, kernel, np.zeros((9, 9), int), normalize="weight")
    np.testing.assert_array_equal(y, x, strict=True)


def filled(path, case, x, kernel):
    """The value that the two neighbours of a hole give it."""
    y = case.conv(path, x[:, None], kernel[:, None, None], [1, 0, 1], [1] * 3, normalize="weight")
    return y[1, 0]


@on_one_channel
def test_divisors_of_any_size_give_right_values_and_gradients(path, case):
    step = jax.value_and_grad(partial(filled, path, case), (0, 1))
    step = compile_on(path, step, *np.ones((2, 3), np.float32), helpers=True)
    for scale, weight in [(1, 1e-20), (1, 1e25), (1e-3, 2e-38), (1e3, 1e-35)]:
        x, kernel = np.float32([2, np.nan, 4]) * scale, np.float32([weight, 1, weight])
        y, (dx, dkernel) = step(x, kernel)
        np.testing.assert_allclose(y, 3 * scale, rtol=1e-6)
        np.testing.assert_allclose(dx, [0.5, 0, 0.5], rtol=1e-6)
        np.testing.assert_allclose(dkernel, np.array([-0.5, 0, 0.5]) * scale / weight, rtol=1e-5)


@on_one_channel
def test_a_narrow_gaussian_has_right_derivatives_in_its_width(path, case):
    def f(sigma):
        kernel = jnp.exp(-0.5 * jnp.square(jnp.array([1, 0, 1.01]) / sigma))
        return filled(path, case, jnp.array([200, np.nan, 400]), kernel)

    def derivatives(sigma):
        along = lambda g: lambda s: jax.jvp(g, (s,), (jnp.ones_like(s),))[1]
        return [g(sigma) for g in (jax.grad(f), along(f), along(along(f)))]

    derivatives = compile_on(path, derivatives, np.float32(1), helpers=True)
    exact = lambda sigma: 200 + 200 / (1 + np.exp(0.5 * (1.01**2 - 1) / sigma**2))
    for sigma in (0.2, 0.1, 0.08):  # the neighbours weigh 4e-6, 2e-22 and 1e-34
        low, middle, high = (exact(sigma + step) for step in (-1e-5, 0, 1e-5))
        wanted = [(high - low) / 2e-5] * 2 + [(high - 2 * middle + low) / 1e-10]
        np.testing.assert_allclose(derivatives(np.float32(sigma)), wanted, rtol=2e-2)


@pytest.mark.parametrize(
    "convert", [list, np.array, jnp.array, partial(jnp.array, dtype="bfloat16")]
)
@pytest.mark.parametrize("weights", [[0.1, 0.6, -0.7], [1, 0, -1]], ids=str)
def test_known_weights_that_cancel_get_a_warning(weights, convert):
    kernel, x = convert([[[1, weight]] for weight in weights]), np.ones((5, 1), np.float32)
    state = rr.CausalState.empty((), 3, 1)
    for conv in (rr.region_conv, partial(rr.causal_conv_step, state)):
        with pytest.warns(UserWarning, match="output channel 1 cancel.*rounding error") as caught:
            jax.eval_shape(lambda conv=conv: conv(x, kernel, [0] * 5, normalize="weight"))
        assert caught[0].filename == __file__


def test_the_warning_reads_the_layout_and_spares_other_kernels():
    x, numbers = np.ones((1, 1, 5), np.float32), ("NCW", "OIW", "NCW")
    conv = partial(rr.region_conv, x, regions=[0] * 5, dimension_numbers=numbers)
    with pytest.warns(UserWarning, match="output channel 0 cancel"):
        conv([[[0.1, 0.6, -0.7]]], normalize="weight")
    assert conv([[[0.1, 0.6, -0.7]]], normalize="count").shape == x.shape
    sharpening, negative, unused = [-1, 3, -1], [1, -3, 1], [0, 0, 0]
    y = conv([[sharpening], [negative], [unused]], normalize="weight")
    assert y[0, :, 2].tolist() == [1, 1, 0]


@pytest.mark.parametrize("normalize", ["count", "weight"])
def test_an_empty_window_gives_the_empty_value_and_no_gradient(normalize):
    def conv(x, kernel, empty_value):
        options = {"normalize": normalize, "empty_value": empty_value, "pad_label": 9}
        return rr.region_conv(x, kernel, [0, 1, 1], [0, 2, 9], bias=[1], **options)[:, 0]

    x, kernel = jnp.full((3, 1), 2.0), jnp.ones((1, 1, 1))
    assert jax.jit(conv)(x, kernel, 5).tolist() == [3, 6, 0]
    y, pull = jax.vjp(partial(conv, empty_value=np.nan), x, kernel)
    np.testing.assert_array_equal(y, [3, np.nan, 0])
    assert_trees_close(pull(y), pull(jnp.array([3.0, 0, 0])))


def test_without_labels_only_the_padding_is_left_out():
    x, kernel = np.float32([[1], [2], [6]]), np.ones((3, 1, 1), np.float32)
    assert rr.region_conv(x, kernel, None, pad_label=0)[:, 0].tolist() == [3, 9, 8]
    assert rr.region_conv(x, kernel, normalize="weight")[:, 0].tolist() == [1.5, 3, 4]
    assert rr.region_conv(x, kernel, normalize="count")[:, 0].tolist() == [4.5, 9, 12]
