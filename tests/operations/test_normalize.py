"""normalize, and divisors at the ends of the type."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.cases import GEOMETRY, TYPICAL, Case, grouped, on_all_paths
from tests.support.paths import (
    compile_on,
    cpu_paths,
    is_cpu,
    needs_cpu,
    needs_cuda_build,
    needs_gpu,
    on_path,
    prefer,
    run_on,
    skip_normalize_on,
)
from tests.support.reference import ACTIVATIONS, slope
from tests.support.tolerance import assert_trees_close

on_one_channel = pytest.mark.parametrize(
    ("path", "case"), on_all_paths({"1d": Case((1, 3, 1), (3,), "pixel sequence strip")})
)


_CASES = TYPICAL | {
    name: GEOMETRY[name]
    for name in ("3x3-one-channel", "grey-quads", "3x5-unequal", "3d", "1d-9-no-labels")
}
_OPTIONS = {
    "plain": {},
    "bias": {"bias": True},
    "relu": {"bias": True, "residual": True, "activation": "relu"},
    "silu-and-empty": {"bias": True, "activation": "silu", "empty_value": 2.0},
}


@pytest.mark.parametrize("options", _OPTIONS.values(), ids=_OPTIONS)
@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize(("path", "case"), on_all_paths(_CASES))
def test_normalize(path, case, normalize, options):
    skip_normalize_on(path)
    check_normalize(path, case, normalize, **options)


@pytest.mark.parametrize(
    ("dtype", "normalize"),
    [("bfloat16", "count"), ("bfloat16", "weight"), ("float16", "count"), ("float16", "weight")],
)
@pytest.mark.parametrize("empty_value", [0, 2])
@pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL))
def test_half_types(path, case, dtype, normalize, empty_value):
    if path in ("banded", "toeplitz") or (dtype, normalize) != ("bfloat16", "count"):
        skip_normalize_on(path)
    check_normalize(path, case.but(dtype=dtype), normalize, bias=True, empty_value=empty_value)


_ON_CPU = [
    ("pixel", Case((2, 70, 150, 3), (5, 5), labels="cells", pad_label=1)),  # uniform and dead tiles
    ("pixel", Case((2, 9, 75, 11), (2, 3), strides=(1, 2), pad_label=0)),
    ("depthwise", Case((2, 12, 13, 151), (3, 3), pad_label=0)),
    ("grouped", grouped((1, 12, 13, 18), (9, 9), 9, 27, pad_label=1)),
    ("grouped", grouped((2, 12, 13, 10), (2, 3), 2, 134, strides=(1, 2))),
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize(
    ("path", "case"),
    [
        on_path(path, case, name=str(case.shape[-1]))
        for method, case in _ON_CPU
        for path in cpu_paths(method)
    ],
)
def test_blocks_and_tiles_of_the_cpu(path, case, normalize, dtype):
    check_normalize(path, case.but(dtype=dtype), normalize, empty_value=2.0)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "window", "normalize"),
    [
        ((2, 50, 100, 2), (3, 3), "count"),
        ((2, 50, 100, 4), (5, 5), "weight"),
        ((2, 90, 200, 3), (4, 7), "count"),
        ((2, 90, 200, 3), (4, 7), "weight"),
        ((2, 90, 200, 3), (1, 3), "weight"),  # too small a halo for the divisors to lie over
        ((2, 90, 201, 1), (9, 13), "weight"),
        ((1, 9, 50, 104, 1), (3, 3, 3), "count"),
    ],
    ids=str,
)
def test_stencil_tiles_with_one_label_and_with_several(shape, window, normalize, dtype):
    case = Case(shape, window, labels="cells", pad_label=1, dtype=dtype)
    check_normalize("stencil", case, normalize, cells=True, empty_value=2.0)


# Windows of several words, columns that end inside a fragment, and patches without work.
_WITH_DIVISORS = {
    name: GEOMETRY[name]
    for name in (
        "multiplier",
        "grouped-3d",
        "grouped-no-labels",
        "groups-of-4-cells",
        "groups-of-8-7x7",
        "dense-33-to-17",
        "dense-72",
    )
}


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize("case", _WITH_DIVISORS.values(), ids=_WITH_DIVISORS)
def test_tiles_and_slices_of_gemm(case, normalize, dtype):
    check_normalize("gemm", case.but(dtype=dtype), normalize, bias=True, empty_value=2.0)


@pytest.mark.parametrize("path", [on_path("gemm"), on_path("wide")])
@pytest.mark.parametrize("name", ["groups-of-8-7x7", "dense-72"])
def test_a_constant_stays_constant_in_tf32(path, name):
    case, normalize = GEOMETRY[name], {"gemm": "weight", "wide": "count"}[path]
    _, kernel, _, regions = case.operands()
    kernel = abs(kernel) if normalize == "weight" else np.ones_like(kernel)
    conv = lambda x: case.conv(path, x, kernel, regions, normalize=normalize, precision="default")
    y = np.asarray(run_on(path, conv, np.full(case.shape, 3, np.float32)))
    wanted = 3 if normalize == "weight" else 3 * kernel[..., 0].size
    np.testing.assert_allclose(y[regions != case.pad_label], wanted, rtol=2e-5)


_IN_ONE_CALL = [
    on_path(path, case.on(path), normalize, name=f"{name}-{normalize}")
    for name, path, normalizations in [
        ("7x7", "strip", ["count"]),
        ("5x5", "diagonal", ["count"]),
        ("groups-of-8", "wide", ["count"]),
        ("grouped", "gemm", ["count", "weight"]),
    ]
    for case in [TYPICAL[name].but(pad_label=1)]
    for normalize in normalizations
]


@pytest.mark.parametrize(("path", "case", "normalize"), _IN_ONE_CALL)
def test_sets_and_nan_in_kernels_that_spread_across_channels(path, case, normalize):
    x, kernel, _, regions = case.operands()
    x[regions == 0], kernels = np.nan, np.stack([abs(kernel) + 1, kernel**2 + 1])
    out_regions = case.rng(9).integers(4, size=case.out_shape[:-1])

    def conv(path, kernels):
        options = {"normalize": normalize, "empty_value": np.nan}
        return jax.vmap(lambda k: case.conv(path, x, k, regions, out_regions, **options))(kernels)

    y, wanted = (np.float32(run_on(p, partial(conv, p), kernels)) for p in (path, "xla"))
    assert np.isnan(y[:, out_regions == 3]).all() and np.isfinite(y[:, out_regions == 1]).all()
    tolerance = 16 * float(jnp.finfo(case.dtype).eps)
    np.testing.assert_allclose(y, wanted, rtol=tolerance, atol=tolerance * np.nanmax(abs(wanted)))


@pytest.mark.parametrize(
    ("path", "case"),
    [
        on_path("gemm", GEOMETRY["groups-of-8-7x7"]),
        on_path("wide", grouped((8, 56, 56, 128), (3, 3), 1)),
    ],
)
def test_gradients_of_weighted_groups_alone_and_for_each_kernel(path, case, monkeypatch):
    prefer(monkeypatch, "the input gradient apart")
    x, kernel, dy, regions = case.but(dtype="bfloat16").operands()
    kernels = np.stack([abs(kernel) + 1, kernel**2 + 1]).astype(kernel.dtype)

    def gradients(path, wanted, x, kernels, dy):
        conv = lambda x, k: case.conv(path, x, k, regions, normalize="weight")
        both = jax.vmap(lambda k: jax.vjp(conv, x, k)[1](dy))(kernels)
        return [both[i] for i in wanted]

    values = x, kernels, dy
    reference = run_on("xla", partial(gradients, "xla", (0, 1)), *map(np.float32, values))
    for wanted in [(0, 1), (0,), (1,)]:
        # Only gemm divides, so the choice is left free.
        results = run_on(
            path,
            partial(gradients, path if path == "gemm" else None, wanted),
            *values,
            helpers=True,
        )
        for result, i in zip(results, wanted, strict=True):
            error = np.float32(result) - reference[i]
            assert np.linalg.norm(error) < 0.01 * np.linalg.norm(reference[i])


def check_normalize(path, case, normalize, bias=False, residual=False, cells=False, **options):
    x, kernel, dy, regions = case.operands()
    kernel = (abs(kernel) + 0.1).astype(case.dtype)
    offsets = {"bias": case.values(case.out_shape[-1:], 8)} if bias else {}
    offsets |= {"residual": case.values(case.out_shape, 9)} if residual else {}
    labels = {}
    if regions is not None:  # label 3 has no inputs
        labels = {"out_regions": case.rng(9).integers(4, size=case.out_shape[:-1])}
    if cells:  # the inputs' own labels, but for one output
        labels = {"out_regions": regions.copy()}
        labels["out_regions"].flat[0] = -7
    products = partial(case.reference.products, regions=regions, pad_label=case.pad_label, **labels)

    ones = np.ones_like(x)
    if normalize == "count":
        divisor = products(ones, np.ones_like(kernel))[0] / kernel[..., 0].size
    else:
        divisor = products(ones, kernel)[0]
    assert (divisor == 0).any() or regions is None
    scale = np.divide(1, divisor, out=np.zeros_like(divisor), where=divisor != 0)
    quotients = np.where(
        divisor == 0, options.get("empty_value", 0), products(x, kernel)[0] * scale
    )
    z = quotients + sum(map(np.float64, offsets.values()))
    live = (labels["out_regions"] != case.pad_label)[..., None] if labels else True
    dy = np.where(abs(z) < 0.01, np.zeros_like(dy), dy)  # rounding may cross ReLU's kink
    dz = live * np.float64(dy) * slope(options.get("activation"), z)
    _, dx, dkernel = products(x, kernel, dz * scale)
    if normalize == "weight":
        dkernel -= products(ones, kernel, dz * quotients * scale)[2]
    doffsets = {"bias": dz.reshape(-1, dz.shape[-1]).sum(0), "residual": dz}
    y = live * ACTIVATIONS[options.get("activation")](z)

    def conv(x, kernel, offsets):
        return case.conv(
            path, x, kernel, regions, normalize=normalize, **labels, **offsets, **options
        )

    def step(*operands):
        y, pull = jax.vjp(conv, *operands)
        return conv(*operands), y, pull(dy)

    # Those families need no other kernel beside their own, in either pass.
    is_whole = is_cpu(path) or path == "pixel"
    results = run_on(path, step, x, kernel, offsets, helpers=not is_whole)
    assert_trees_close(results, (y, y, (dx, dkernel, {name: doffsets[name] for name in offsets})))


@needs_cpu
@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize("kernel", [(7, 7, 1, 3), (7, 7, 1, 96), (3, 3, 8, 64)], ids=str)
def test_a_step_on_a_cpu_runs_on_the_kernels_with_no_float32_copy(kernel, normalize):
    shape = (2, 56, 56, kernel[-1])
    choices = explain_step(shape, kernel, normalize)
    assert [choice.direction for choice in choices].count("forward") == 1 < len(choices) <= 3
    assert all(c.kernel.startswith("cpu:") and c.problem.startswith("bfloat16") for c in choices)


def explain_step(shape, kernel, normalize, empty_value=0, dtype="bfloat16", **device):
    def step(x, kernel, regions):
        options = {"normalize": normalize, "feature_group_count": shape[-1] // kernel.shape[-2]}
        options |= {"empty_value": empty_value}
        y, pull = jax.vjp(lambda *values: rr.region_conv(*values, regions, **options), x, kernel)
        return pull(y)

    values = [jax.ShapeDtypeStruct(sizes, dtype) for sizes in (shape, kernel)]
    return rr.explain(step, *values, jax.ShapeDtypeStruct(shape[:-1], "int32"), **device)


@needs_cuda_build
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((16, 2048, 2048, 1), (3, 3, 1, 1)),
        ((16, 1024, 1024, 3), (7, 7, 1, 3)),
        ((128, 56, 56, 96), (7, 7, 1, 96)),
        ((256, 56, 56, 64), (3, 3, 8, 64)),
        ((128, 56, 56, 128), (3, 3, 128, 128)),
    ],
)
@pytest.mark.parametrize("normalize", ["count", "weight"])
@pytest.mark.parametrize("empty_value", [0, np.nan])
def test_a_large_step_on_a_gpu_makes_no_float32_copy(shape, kernel, normalize, empty_value):
    choices = explain_step(shape, kernel, normalize, empty_value, gpu="H100")
    assert choices and all(choice.kernel.startswith("cuda:") for choice in choices)
    assert not any(choice.problem.startswith(f"float32 {shape}") for choice in choices)


@needs_cuda_build
@pytest.mark.parametrize(
    ("shape", "kernel", "dtype"),
    [
        ((16, 1024, 1024, 3), (7, 7, 3, 3), "float32"),
        ((16, 1024, 1024, 3), (7, 7, 3, 3), "bfloat16"),
        ((64, 512, 512, 16), (3, 3, 16, 16), "bfloat16"),
        ((64, 512, 512, 10), (31, 31, 1, 10), "bfloat16"),
    ],
    ids=str,
)
@pytest.mark.parametrize("normalize", ["count", "weight"])
def test_divisors_share_the_scratch_limit_with_the_sums(shape, kernel, dtype, normalize):
    x, regions = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[:-1], "int32")
    options = {"normalize": normalize, "feature_group_count": shape[-1] // kernel[-2]}
    conv, weights = partial(rr.region_conv, **options), jax.ShapeDtypeStruct(kernel, dtype)
    choices = [
        *rr.explain(conv, x, weights, regions, gpu="H100"),
        *explain_step(shape, kernel, normalize, dtype=dtype, gpu="H100"),
    ]
    # The divisors of weights are a float32 activation.
    itemsize = 4 if normalize == "weight" else x.dtype.itemsize
    assert max(c.scratch_bytes for c in choices) <= x.size * itemsize + (64 << 20)


def test_normalized_sums_may_exceed_float16():
    case = Case((1, 9, 9, 2), (9, 9), dtype="float16")
    x, kernel = np.full(case.shape, 5000, np.float16), np.ones(case.kernel_shape, np.float16)
    y = case.conv("xla", x, kernel, np.zeros((9, 9), int), normalize="weight")
    np.testing.assert_array_equal(y, x, strict=True)


@needs_cuda_build
@pytest.mark.parametrize("kernel", [(7, 7, 1, 64), (3, 3, 8, 64)], ids=str)
def test_in_float16_only_the_input_gradient_is_widened(kernel):
    choices = explain_step((32, 56, 56, 64), kernel, "count", dtype="float16", gpu="H100")
    types = {choice.direction: choice.problem.split()[0] for choice in choices}
    assert types == {"forward": "float16", "kernel_grad": "float16", "input_grad": "float32"}


_SCALING = ["xla", "pixel", "strip", "gemm", *cpu_paths("pixel", "depthwise", "grouped")]


@pytest.mark.parametrize("path", [on_path(p) for p in _SCALING])
def test_small_scaled_cotangents_of_one_channel_survive_large_ones_of_another(path):
    case = Case((1, 2, 2), (1,), dtype="float16")

    def gradient(kernel, dy):
        conv = lambda k: case.conv(path, x, k, [0, 1], [0, 0], normalize="count")
        return jax.vjp(conv, kernel)[1](dy)[0]

    # The second output is empty, so its cotangent counts for nothing.
    x, dy = np.ones((2, 2), np.float16), np.float16([[2**15, 2**-24], [np.inf, 2**15]])
    dkernel = run_on(path, gradient, np.ones((1, 1, 2), np.float16), dy)
    assert dkernel.ravel().tolist() == [2**15, 2**-24]


@pytest.mark.parametrize("path", [on_path(p) for p in _SCALING])
def test_scaled_cotangents_may_exceed_float16(path):
    case = Case((1, 4, 1), (5,), dtype="float16")

    def gradients(x, kernel, dy):
        conv = lambda x, kernel: case.conv(path, x, kernel, [0, 1, 2, 3], normalize="count")
        return jax.vjp(conv, x, kernel)[1](dy)

    # Each output keeps one tap of five, which scales its cotangent to 81,920.
    x, dy = np.full((4, 1), 1 / 16, np.float16), np.full((4, 1), 2**14, np.float16)
    dx, dkernel = run_on(path, gradients, x, np.full((5, 1, 1), 1 / 4, np.float16), dy)
    assert dx.ravel().tolist() == [20480] * 4 and dkernel.ravel().tolist() == [0, 0, 20480, 0, 0]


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


@pytest.mark.parametrize(
    "path", [on_path(p) for p in ["xla", *cpu_paths("pixel", "depthwise", "grouped")]]
)
def test_nan_of_a_window_whose_weights_cancel_reaches_no_gradient(path):
    case, options = Case((1, 4, 1), (2,), padding="VALID"), {"empty_value": np.nan}

    def step(x, kernel):
        conv = lambda x, k: case.conv(path, x, k, [0, 0, 1, 2], normalize="weight", **options)
        y, pull = jax.vjp(conv, x, kernel)
        return y, *pull(y)

    x, kernel = np.float32([1, 2, 4, 8])[:, None], np.float32([1, -1])[:, None, None]
    y, dx, dkernel = run_on(path, step, x, kernel)
    np.testing.assert_array_equal(y[:, 0], [np.nan, 2, 4])
    assert dx[:, 0].tolist() == [0, 2, 4, 0] and not dkernel.any()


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
