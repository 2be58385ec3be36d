"""region_conv_transpose and its layers, against lax.conv_transpose and Flax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_rrconv as rr
from tests.support.paths import (
    FLOAT_PATHS,
    cpu_paths,
    implementation,
    needs_cuda_build,
    needs_gpu,
    on_path,
    run_on,
)
from tests.support.tolerance import assert_trees_close

_RNG = np.random.default_rng(0)
whole = lambda *shape: _RNG.integers(-2, 3, shape).astype(np.float32)
GEOMETRY = {
    "same": ((4, 3), {"strides": (2, 2), "padding": "SAME"}),
    "stride-over-window": ((2, 3), {"strides": (3, 4), "padding": "VALID"}),
    "same-stride-over-window": ((2, 1), {"strides": (3, 2), "padding": "SAME"}),
    "dilated": ((3, 2), {"strides": (2, 1), "padding": "VALID", "kernel_dilation": (2, 3)}),
    "numbers": ((3, 3), {"strides": (2, 3), "padding": ((4, 0), (-1, 2))}),
}


def by_lax(x, kernel, strides, padding, kernel_dilation=None, transpose_kernel=False):
    """Two groups."""
    parts = zip(jnp.split(x, 2, -1), jnp.split(kernel, 2, -1), strict=True)
    conv = partial(
        lax.conv_transpose, rhs_dilation=kernel_dilation, transpose_kernel=transpose_kernel
    )
    return jnp.concatenate([conv(x, kernel, strides, padding) for x, kernel in parts], -1)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("name", GEOMETRY)
@pytest.mark.parametrize("path", [on_path(path) for path in FLOAT_PATHS])
def test_each_region_gets_what_lax_gives_it_alone(path, name, transpose_kernel):
    window, options = GEOMETRY[name]
    options = options | {"transpose_kernel": transpose_kernel}
    x, bias = whole(2, 4, 5, 4), whole(6)
    kernel = whole(*window, *((3, 4) if transpose_kernel else (2, 6)))
    shape = jax.eval_shape(partial(by_lax, **options), x, kernel).shape
    regions, out_regions = _RNG.integers(3, size=x.shape[:-1]), _RNG.integers(3, size=shape[:-1])
    residual, dy = whole(*shape), whole(*shape)

    def ours(x, kernel, bias):
        return rr.region_conv_transpose(
            x, kernel, regions, out_regions, pad_label=2, bias=bias, residual=residual,
            activation="relu", feature_group_count=2, implementation=implementation(path),
            **options,
        )  # fmt: skip

    def theirs(x, kernel, bias):
        alone = lambda label: by_lax(x * (regions == label)[..., None], kernel, **options)
        z = jnp.where(out_regions[..., None] == 0, alone(0), alone(1))
        return jax.nn.relu(z + bias[None, None, None] + residual) * (out_regions != 2)[..., None]

    def step(conv, x, dy):
        y, pull = jax.vjp(conv, x, kernel, bias)
        return y, pull(dy)

    poisoned = (
        np.where(r[..., None] == 2, np.nan, a) for r, a in ((regions, x), (out_regions, dy))
    )
    wanted = jax.jit(partial(step, theirs))(x, dy)
    jax.tree.map(
        np.testing.assert_array_equal, run_on(path, partial(step, ours), *poisoned), wanted
    )


@needs_gpu
@pytest.mark.parametrize(("path", "window"), [("diagonal", (5, 5)), ("toeplitz", (20,))])
def test_families_without_strides_apply_the_bias_and_the_activation(path, window):
    x = whole(2, *[11] * len(window), 8).astype(jnp.bfloat16)
    kernel, bias, regions = whole(*window, 1, 8), whole(8), _RNG.integers(3, size=x.shape[:-1])
    x.flat[0] = np.inf  # tensor cores then compute sums again

    def conv(path, x):
        return rr.region_conv_transpose(
            x, kernel, regions, regions, pad_label=2, strides=1, bias=bias, activation="relu",
            feature_group_count=8, dtype=x.dtype, implementation=implementation(path),
        )  # fmt: skip

    results = run_on(path, partial(conv, path), x), conv("xla", x)
    np.testing.assert_array_equal(*map(np.float32, results))


_FUSED = {  # channels in and out, groups and the window
    **dict.fromkeys(["general", "gemm", *cpu_paths("grouped")], (6, 10, 2, (4, 3))),
    **dict.fromkeys(["strip", "small", *cpu_paths("depthwise")], (12, 12, 12, (4, 4))),
    "wide": (16, 136, 1, (2, 4)),
}


@pytest.mark.parametrize(
    ("activation", "has_gaps"), [(None, False), ("relu", True), ("silu", False)]
)
@pytest.mark.parametrize("path", [on_path(path) for path in _FUSED])
def test_the_kernels_apply_the_bias_and_the_activation(path, activation, has_gaps):
    """Outputs that no input reaches get them too: in the second image, and between the taps."""
    ins, outs, groups, window = _FUSED[path]
    window = (1, 3) if has_gaps and path != "small" else window
    x, kernel, dy = whole(2, 5, 6, ins), whole(*window, ins // groups, outs), whole(2, 10, 12, outs)
    biases, labels = whole(2, outs), _RNG.integers(3, size=(2, 10, 12))
    regions = np.stack([labels[0, ::2, ::2], np.full((5, 6), 2)])
    x[0, 0, 0, 0] = np.inf if activation is None else 1  # tensor cores then compute sums again

    def conv(path, x, biases):
        return jax.vmap(
            lambda bias: rr.region_conv_transpose(
                x, kernel, regions, labels, pad_label=2, strides=2, bias=bias,
                activation=activation, feature_group_count=groups, dtype=x.dtype,
                implementation=implementation(path),
            )
        )(biases)  # fmt: skip

    def step(path, x, biases):
        y, pull = jax.vjp(partial(conv, path), x, biases)
        return conv(path, x, biases), y, pull(jnp.broadcast_to(dy, y.shape).astype(y.dtype))

    half = x.astype(jnp.bfloat16)
    results = run_on(path, partial(step, path), half, biases)
    wanted = jax.jit(partial(step, "xla"))(x, biases)
    for result, other in zip(*map(jax.tree.leaves, (results, wanted)), strict=True):
        size = np.abs(np.nan_to_num(other, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(np.float32(result), other, atol=size / 128)
    assert (
        "bias" in jax.jit(partial(conv, path)).lower(half, biases).as_text().split("roles")[1][:60]
    )


@needs_cuda_build
def test_a_family_without_that_epilogue_still_takes_what_it_is_best_at():
    conv = partial(rr.region_conv_transpose, strides=2, feature_group_count=3, activation="relu")
    (choice,) = rr.explain(conv, whole(8, 512, 512, 3), whole(8, 8, 1, 3), gpu="H100")
    assert choice.kernel == "cuda:pixel"


def test_channels_first_with_a_transposed_kernel():
    x, kernel, numbers = whole(2, 3, 5), whole(3, 4, 2), ("NCW", "OIW", "NCW")
    options = {"dimension_numbers": numbers, "transpose_kernel": True}
    np.testing.assert_array_equal(
        rr.region_conv_transpose(x, kernel, strides=2, **options),
        lax.conv_transpose(x, kernel, (2,), "SAME", **options),
    )


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR", 1])
@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_a_layer_equals_that_of_flax(library, padding, transpose_kernel):
    flax = pytest.importorskip(f"flax.{library}", exc_type=ImportError)
    ours = pytest.importorskip(f"jax_rrconv.{library}").RegionConvTranspose
    x, bias_init = whole(2, 3, 4, 2), jax.nn.initializers.normal(1)
    options = {"kernel_size": (5, 2), "strides": (2, 3), "padding": padding, "bias_init": bias_init}

    def result(cls):
        layer = partial(cls, **options, transpose_kernel=transpose_kernel)
        if library == "nnx":
            return layer(2, 3, rngs=flax.Rngs(0))(x)
        return layer(3).init_with_output(jax.random.key(0), x)

    assert_trees_close(*jax.jit(lambda: (result(ours), result(flax.ConvTranspose)))())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"regions": [0] * 4}, "come together"),
        ({"regions": [0] * 4, "out_regions": [0] * 4}, r"out_regions has shape \(4,\).*\(8,\)"),
        ({"padding": "CAUSAL"}, "must be SAME, VALID, CIRCULAR or numbers"),
        ({"padding": -3}, r"spatial shape \(-1,\)"),
        ({"padding_mode": "edge"}, "cannot have padding_mode 'edge'"),
        ({"transpose_kernel": True}, "It has 5 input channels and x has 2"),
        ({"x": np.ones((0, 2))}, "empty spatial shape"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=f"^region_conv_transpose: .*{message}"):
        rr.region_conv_transpose(
            **{"x": whole(4, 2), "kernel": whole(3, 2, 5), "strides": 2} | changes
        )


def test_wrap_is_the_adjoint_of_a_periodic_convolution_and_circular_need_not_be():
    x, kernel, dy = whole(1, 8, 2), whole(3, 2, 2), whole(1, 4, 2)
    periodic = partial(rr.grouped_conv, kernel=kernel, strides=2, padding_mode="wrap")
    (adjoint,) = jax.vjp(periodic, x)[1](dy)
    transposed = partial(rr.region_conv_transpose, dy, kernel, strides=2, transpose_kernel=True)
    np.testing.assert_array_equal(transposed(padding_mode="wrap"), adjoint)
    assert not np.array_equal(transposed(padding="CIRCULAR"), adjoint)
