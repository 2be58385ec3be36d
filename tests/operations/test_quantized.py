"""quantized_conv."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends.xla_int8 import divide_exactly
from tests.support.cases import GEOMETRY, TYPICAL, Case, grouped, on_all_paths, wide
from tests.support.checks import check_vmap_against_a_loop
from tests.support.paths import GROUPED_PATHS, needs_cuda_build, needs_gpu, on_path, prefer, run_on
from tests.support.reference import ACTIVATIONS, requantize
from tests.support.tolerance import assert_same_bits

every_path = pytest.mark.parametrize("path", [on_path(path) for path in GROUPED_PATHS])
also_wide = pytest.mark.parametrize("path", [on_path(path) for path in (*GROUPED_PATHS, "wide")])
CASES = {
    name: GEOMETRY[name].without("stem", *["wide"] * (name != "dense-128"))
    for name in (
        "multiplier", "grouped-3d", "groups-of-4", "groups-of-8-stride-2", "groups-of-24-dilated",
        "groups-of-8-1d", "dense-128", "dense-3-to-64", "dense-33-to-17", "dense-1x1",
    )
} | {
    "depthwise": Case((2, 9, 17, 20), (5, 5), "gemm"),
    "groups-16-to-48": wide((3, 9, 20, 32), (3, 2), 2, 96, strides=(2, 1)),
    "dense-48-to-144": wide((2, 11, 12, 48), (3, 3), 1, 144),
    "depthwise-128": Case((2, 32, 32, 128), (3, 3), "dp4a gemm", only_tuned=True),
    "words-of-1-stride-2": Case((2, 13, 18, 12), (3, 3), "dp4a", strides=2),
    "words-of-2-cropped": Case((3, 9, 7, 8), (3, 3), "dp4a", 4, padding=((-1, 4), (5, -2))),
    "words-of-4": Case((2, 11, 9, 20), (3, 3), "dp4a", 5),
    "words-of-4-stride-2": Case((1, 8, 21, 4), (3, 3), "dp4a", 1, strides=2, padding="VALID"),
    "bundles-of-8-cropped": Case((3, 9, 7, 56), (3, 3), "bundle", 7, padding=((-1, 4), (5, -2))),
    "bundles-of-8-stride-2": Case((1, 8, 21, 8), (3, 3), "bundle", 1, strides=2, padding="VALID"),
    "bundles-of-12-stride-2": Case((2, 13, 18, 48), (3, 3), "bundle", 4, strides=2),
    "bundles-of-16": Case((3, 7, 5, 48), (3, 3), "bundle", 3),
    "bundles-of-32": Case((1, 3, 37, 64), (3, 3), "bundle", 2),
    "groups-of-24": GEOMETRY["groups-of-24"].but(tuned="bundle gemm"),
    "reflect": grouped((2, 5, 6, 16), (3, 3), 1, padding="REFLECT"),
}  # fmt: skip
SCALES = ("x_scale", "kernel_scale", "out_scale")


def operands_of(case, salt=0):
    rng, channels = case.rng(salt), case.out_shape[-1]
    spread = np.sqrt(np.prod(case.kernel_shape[:-1]))
    return {
        "x": rng.integers(-128, 128, case.shape, np.int8),
        "kernel": rng.integers(-128, 128, case.kernel_shape, np.int8),
        "bias": rng.integers(-5000, 5000, channels, np.int32),
        "x_scale": np.array(rng.uniform(0.02, 0.03), np.float32),
        "kernel_scale": np.float32(rng.uniform(0.01, 0.03, channels) / spread),
        "out_scale": np.array(rng.uniform(0.04, 0.06), np.float32),
    }


def expected(case, a, activation):
    sums = case.reference.products(a["x"], a["kernel"])[0] + a.get("bias", 0)
    return requantize(sums, activation, *(a[name] for name in SCALES))


def quantized(path, case, a, activation=None):
    return rr.quantized_conv(**a, activation=activation, **case.options(path))


@pytest.mark.parametrize(("path", "case"), on_all_paths(CASES, cpu=False))
def test_every_geometry_is_exact(path, case):
    a = operands_of(case)
    y = run_on(path, partial(quantized, path, case), a)
    np.testing.assert_array_equal(y, expected(case, a, None), strict=True)


@pytest.mark.parametrize("name", ["grouped-3d", "dense-128", "reflect"])
def test_a_cpu_takes_exact_sums_from_its_float_kernels(monkeypatch, name):
    prefer(monkeypatch, "sums in float32")
    case = CASES[name]
    a = operands_of(case)
    # These sums are odd, and with 128 channels they pass 2^24. The bias leaves one unit of them.
    large = {role: np.full_like(a[role], 127) for role in ("x", "kernel")}
    large["kernel"].reshape(-1, case.out_shape[-1])[0] = 126
    most = case.reference.products(large["x"], large["kernel"])[0].max()
    large |= dict.fromkeys(SCALES, np.float32(1)) | {"bias": np.full_like(a["bias"], 1 - most)}
    conv = lambda a: rr.quantized_conv(**a, **case.options("xla") | {"implementation": None})
    with jax.default_device("cpu"):
        assert {choice.kernel[:4] for choice in rr.explain(conv, a)} == {"cpu:"}
        for operands in a, large:
            np.testing.assert_array_equal(conv(operands), expected(case, operands, None))


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
@also_wide
def test_activations_without_a_bias(path, activation):
    case = TYPICAL["groups-of-8"].but(groups=1)
    a = operands_of(case)
    del a["bias"]
    y = run_on(path, partial(quantized, path, case, activation=activation), a)
    error = abs(np.int32(y) - expected(case, a, activation))
    # An exponential's last bits depend on the device.
    assert (
        error.max() <= (activation not in ("relu", "relu6", "hard_swish")) and error.mean() < 0.01
    )


@pytest.mark.parametrize("constant", [False, True], ids=["traced", "constant"])
@pytest.mark.parametrize("activation", [None, "hard_swish"])
@every_path
def test_values_beside_a_half_round_by_the_rule(path, activation, constant):
    """Each channel's scale puts one of its results within a few bits of a half."""
    channels, out_scale = 2048, np.float32(0.0213)
    rng, case = np.random.default_rng(0), grouped((1, 256, 1), (1,), 1, channels)
    target = (rng.integers(127, size=channels) + 0.5) * np.float64(out_scale)
    real = (np.sqrt(9 + 24 * target) - 3) / 2 if activation else target
    a = {
        "x": np.arange(-128, 128, dtype=np.int8).reshape(case.shape),
        "kernel": np.full(case.kernel_shape, 3, np.int8),
        "x_scale": np.float32(1),
        "kernel_scale": np.float32(real / 3 / rng.integers(1, 128, channels)),
        "out_scale": np.array(out_scale),
    }
    traced = {name: v for name, v in a.items() if not (constant and name in SCALES)}
    y = run_on(path, lambda traced: quantized(path, case, a | traced, activation), traced)
    np.testing.assert_array_equal(y, expected(case, a, activation))


@pytest.mark.parametrize("size", [1, 2.0**-60, 2.0**60])
@also_wide
def test_halves_and_extreme_biases_at_any_scale(path, size):
    case = grouped((2, 70, 16), (1,), 1, 80)
    a = operands_of(case)
    a["kernel"] = np.int8(np.eye(16, 80)[None] * 3)
    a["bias"] = np.int32(np.where(np.arange(80) % 37 == 5, 2**31 - 9, 1))
    a |= dict(zip(SCALES, map(np.array, np.float32([size, 1, 2 * size])), strict=True))
    y = run_on(path, partial(quantized, path, case), a)
    np.testing.assert_array_equal(y, expected(case, a, None))


@needs_gpu
@pytest.mark.parametrize("activation", [None, "relu", "hard_swish", "gelu"])
@pytest.mark.parametrize("size", [1, 2.0**60], ids=["ordinary", "extreme"])
@pytest.mark.parametrize(("family", "groups"), [("dp4a", 66), ("bundle", 11)])
def test_long_bands_under_vmap(family, groups, activation, size):
    """Each example has its own kernel and scales, and a few biases could wrap their sums."""
    case = Case((12, 61, 70, 264), (3, 3), groups=groups)
    a = jax.tree.map(lambda *a: np.stack(a), *(operands_of(case, salt) for salt in range(2)))
    a["bias"][:, ::37] = 2**31 - 9
    a["x_scale"], a["out_scale"] = (a[name] * np.float32(size) for name in ("x_scale", "out_scale"))
    ours, wanted = (
        run_on(path, jax.vmap(partial(quantized, path, case, activation=activation)), a)
        for path in (family, "general")
    )
    assert jnp.array_equal(ours, wanted)


def test_division_is_correctly_rounded():
    rng = np.random.default_rng(0)
    a, b = np.float32(rng.standard_normal((2, 100_000)) * 10.0 ** rng.integers(-9, 9, (2, 100_000)))
    a[:6], b[:6] = (
        [0, np.inf, 1, 1, 3e38, np.nextafter(np.float32(2), 0)],
        [2, 2, 0, np.inf, 0.1, 1],
    )
    with np.errstate(divide="ignore", over="ignore"):
        assert_same_bits(jax.jit(divide_exactly)(a, b), a / b)
        assert_same_bits(jax.jit(lambda a: divide_exactly(a, np.float32(6)))(a), a / np.float32(6))


@every_path
def test_sums_past_24_bits_stay_exact(path):
    case = grouped((1, 1, 4099), (1,), 1, 2)
    a = {
        "x": np.full(case.shape, 127, np.int8),
        "kernel": np.full(case.kernel_shape, -127, np.int8),
        "bias": np.int32([1, -3]) + 4099 * 127 * 127,
    } | dict.fromkeys(SCALES, np.float32(1))
    assert run_on(path, partial(quantized, path, case), a).ravel().tolist() == [1, -3]


@every_path
def test_a_bias_at_the_limit_of_int32_does_not_wrap(path):
    case = grouped((1, 3, 1), (1,), 1, 3)
    a = {
        "x": np.int8([1, -1, 127]).reshape(case.shape),
        "kernel": np.int8([[[1, 127, 1]]]),
        "bias": np.int32([2**31 - 1, -(2**31), 5]),
    } | dict(zip(SCALES, np.float32([1, 2**-31, 0.01]), strict=True))
    assert run_on(path, partial(quantized, path, case), a)[0].tolist() == [[100, -100, 0]] * 3


@pytest.mark.parametrize("path", [on_path(path) for path in GROUPED_PATHS])
def test_sums_and_biases_past_32_bits_are_exact(path):
    """The gemm family, which sums in 32 bits, gets the longest sum that cannot leave them."""
    case = grouped((1, 1, 2**17 - 1 if path == "gemm" else 3 * 2**17), (1,), 1, 3)
    a = {
        "x": np.full(case.shape, -128, np.int8),
        "kernel": np.broadcast_to(np.int8([-128, 127, -128]), case.kernel_shape),
        "bias": np.int32([2**31 - 1, -(2**31), -7]),
    } | dict(zip(SCALES, np.float32([1, 2**-31, 0.04]), strict=True))
    y = run_on(path, partial(quantized, path, case), a)
    assert y.ravel().tolist() == ([50, -50, 25] if path == "gemm" else [100, -99, 75])


@needs_cuda_build
def test_a_sum_that_could_wrap_is_kept_from_the_gemm_family():
    case = grouped((1, 1, 2**17), (1,), 1, 2)
    (choice,) = rr.explain(partial(quantized, None, case), operands_of(case), platform="cuda")
    assert choice.kernel == "xla:taps" and "could leave int32" in choice.refusals["gemm"]


@every_path
def test_a_traced_nan_scale_gives_zeros(path):
    case = TYPICAL["grouped"]
    a = operands_of(case) | {"x_scale": np.array(np.nan, np.float32)}
    assert not run_on(path, partial(quantized, path, case), a).any()


@pytest.mark.parametrize("groups", [2, None], ids=["grouped", "depthwise"])
@every_path
def test_vmap_over_each_operand(path, groups):
    case = grouped((2, 5, 4), (2,), groups)
    examples = [operands_of(case, salt) for salt in range(2)]
    names = tuple(examples[0])
    mapped = [("x", "bias"), ("out_scale",)]
    if groups:
        mapped += [names, ("x",), ("kernel",), ("x_scale",), ("kernel_scale",)]
    check_vmap_against_a_loop(path, partial(quantized, path, case), examples, mapped)


def test_lists_and_halves():
    scales = {"x_scale": 0.5, "kernel_scale": [1], "out_scale": 1}
    y = rr.quantized_conv([[-4], [-2], [0], [2], [127]], [[[3]]], bias=[1], **scales)
    assert y.dtype == np.int8 and y[:, 0].tolist() == [-6, -3, 1, 4, 127]


def test_differentiation_is_an_error():
    case = TYPICAL["grouped"]
    a = operands_of(case)
    total = lambda scale: jnp.float32(quantized(None, case, a | {"x_scale": scale})).sum()
    for transformed in (jax.grad(total), jax.jacfwd(total), jax.grad(jax.jit(total))):
        with pytest.raises(TypeError, match=r"quantized_conv .* cannot be differentiated"):
            jax.eval_shape(transformed, 1.0)
    frozen = jax.grad(lambda scale: scale * total(jax.lax.stop_gradient(scale)))
    assert jax.jit(frozen)(0.02) == jax.jit(total)(0.02)


@needs_cuda_build
@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("depthwise-128", "dp4a"),
        ("groups-of-24", "bundle"),
    ],
)
def test_the_automatic_choice(name, family):
    case = CASES[name].but(shape=(64, 56, 56, CASES[name].shape[-1]))
    operands = operands_of(CASES[name]) | {"x": jax.ShapeDtypeStruct(case.shape, "int8")}
    (choice,) = rr.explain(partial(quantized, None, case), operands, gpu="H100")
    assert choice.kernel == f"cuda:{family}"
