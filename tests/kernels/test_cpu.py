"""What is particular to the CPU kernels: instruction sets, threads and the automatic choice."""

import os
import pathlib
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from jax_rrconv._src.lowering import rules
from tests.interface.test_dispatch import problem, training
from tests.support.cases import GEOMETRY, TYPICAL, Case, grouped
from tests.support.checks import check_exact, value_and_gradients
from tests.support.paths import INSTRUCTION_SETS, cpu_paths, implementation, needs_cpu, run_on
from tests.support.reference import ACTIVATIONS, slope
from tests.support.tolerance import assert_trees_close

pytestmark = [needs_cpu, pytest.mark.cpu_kernels]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
every_depthwise = pytest.mark.parametrize("path", cpu_paths("depthwise", every_set=True))
every_pixel = pytest.mark.parametrize("path", cpu_paths("pixel", every_set=True))
every_grouped = pytest.mark.parametrize("path", cpu_paths("grouped", every_set=True))


@needs_linux
def test_every_instruction_set_of_the_processor_is_offered():
    flags = set(pathlib.Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f"}, "avx2": {"avx2", "fma"}, "baseline": set()}
    assert [name for name in needs if needs[name] <= flags] == INSTRUCTION_SETS


@every_depthwise
@pytest.mark.parametrize("vectors", range(1, 10))
def test_every_size_of_block(path, vectors):
    lanes = {"avx512": 16, "avx2": 8, "baseline": 4}[path.split("-")[1]]
    check_exact(path, Case((2, 5, 6, vectors * lanes - 1), (2, 3), pad_label=0))


@every_pixel
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 8, 11, 16])
def test_pixels_of_every_width_are_split_and_joined(path, channels):
    check_exact(
        path, Case((2, 9, 75, channels), (2, 3), pad_label=0, strides=(1, channels % 3 + 1))
    )


@every_pixel
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "labels",
    [
        np.int32([0x6B3F59A2, 0x6B3F59A3, 0]),  # the codes of the padding and of the pad label
        np.int64([0x6B3F59A3, 0x6B3F59A2, 7]),
        np.int64([5, 5 + 2**32, -(2**63)]),  # equal in their low halves
    ],
    ids=["clashing", "clashing-int64", "wide"],
)
def test_labels_that_cannot_be_their_own_codes(path, dtype, labels):
    case = Case((2, 20, 70, 2), (3, 4), dtype=dtype)
    x, kernel, dy, regions = case.operands(integers=True)
    wanted = case.reference.products(x, kernel, dy, regions, pad_label=2)
    with jax.enable_x64():
        step = case.but(pad_label=int(labels[2])).step(path)
        results = run_on(path, step, x, kernel, dy, labels[regions])
    jax.tree.map(np.testing.assert_array_equal, results, tuple(wanted))


@every_pixel
def test_an_infinite_weight_never_meets_the_padding(path):
    x, kernel = np.ones((1, 3, 40, 1), np.float32), np.ones((3, 3, 1, 1), np.float32)
    kernel[0, 0] = np.inf
    conv = lambda x: rr.grouped_conv(x, kernel, implementation=implementation(path))
    y = np.asarray(run_on(path, conv, x))[0, ..., 0]
    assert np.isinf(y[1:, 1:]).all() and np.isfinite(y[0]).all() and np.isfinite(y[:, 0]).all()


@every_grouped
@pytest.mark.parametrize(
    "case",
    [
        GEOMETRY["3x5-unequal"],
        grouped((1, 12, 13, 18), (9, 9), 9, 27, pad_label=1),
        grouped((1, 12, 13, 22), (9, 9), 2, 100, strides=(1, 2)),
    ],
    ids=["depthwise", "narrow-81-taps", "wide-81-taps"],
)
def test_the_grouped_family_takes_any_groups_and_window(path, case):
    check_exact(path, case)


LOPSIDED = {
    "64-to-1": grouped((2, 5, 6, 64), (3, 3), 1, 1),
    "35-to-2": grouped((2, 5, 6, 35), (3, 3), 1, 2, strides=(1, 2)),
    "groups-49-to-3": grouped((2, 5, 6, 98), (3, 3), 2, 6, pad_label=1),
    "80-to-4": grouped((1, 12, 13, 80), (9, 9), 1, 4, labels="cells"),
    "95-to-7": grouped((2, 5, 6, 95), (5, 5), 1, 7, labels=None),
    "3-to-47": grouped((2, 9, 10, 3), (3, 3), 1, 47, strides=2, pad_label=0),
    "groups-1-to-19": grouped((2, 30, 2), (5,), 2, 38, dtype="bfloat16"),
}


@every_grouped
@pytest.mark.parametrize("case", LOPSIDED.values(), ids=LOPSIDED)
def test_groups_that_are_much_wider_on_one_side(path, case):
    check_exact(path, case)


@every_grouped
def test_a_wide_group_does_not_read_the_channels_after_it(path):
    case = grouped((1, 4, 5, 66), (3, 3), 2, 2, labels=None)
    x, kernel, dy, _ = case.operands(integers=True)
    y, _, dkernel = case.reference.products(x, kernel, dy)
    x[..., 33:] = np.nan
    results = run_on(path, case.step(path), x, kernel, dy, None)
    np.testing.assert_array_equal(results[0][..., 0], y[..., 0])
    np.testing.assert_array_equal(results[2][..., 0], dkernel[..., 0])


@every_pixel
@pytest.mark.parametrize(("channels", "multiplier"), [(1, 2), (1, 16), (2, 3), (3, 5), (8, 2)])
def test_each_channel_can_have_several_filters(path, channels, multiplier):
    options = {"out_channels": channels * multiplier, "strides": (1, multiplier % 2 + 1)}
    check_exact(path, Case((2, 9, 75, channels), (2, 3), pad_label=0, **options))


@pytest.mark.parametrize(
    ("path", "case"),
    [(path, LOPSIDED["groups-49-to-3"]) for path in cpu_paths("grouped")]
    + [(path, Case((2, 5, 40, 2), (3, 3), out_channels=6)) for path in cpu_paths("pixel")],
)
@pytest.mark.parametrize("normalize", [None, "count", "weight"])
def test_uneven_groups_take_every_epilogue(path, case, normalize):
    x, kernel, _, regions = case.operands()
    operands = {"x": x, "kernel": abs(kernel), "bias": case.values(case.out_shape[-1:], 9)}

    def step(path, operands):
        options = {"regions": regions, "activation": "silu", "normalize": normalize}
        return value_and_gradients(lambda a: case.conv(path, **a, **options), operands)

    wanted = jax.jit(partial(step, "xla"))(operands)
    assert_trees_close(run_on(path, partial(step, path), operands), wanted)


@pytest.mark.parametrize(("taps", "method"), [(8192, "depthwise"), (8193, "grouped")])
def test_the_largest_depthwise_window(taps, method):
    case = Case((1, taps + 2, 17), (taps,), padding="VALID", labels=None)
    x, kernel, _, _ = case.operands(integers=True)
    y = run_on(cpu_paths(method)[0], lambda x: case.conv(None, x, kernel, None), x)
    np.testing.assert_array_equal(
        y[0], [(x[0, i : i + taps] * kernel[:, 0]).sum(0) for i in range(3)]
    )


def scale(path, x, factor, **options):
    kernel = jnp.full((1, 1, x.shape[-1]), factor, x.dtype)
    return rr.grouped_conv(
        x, kernel, feature_group_count=x.shape[-1], implementation=implementation(path), **options
    )


@every_depthwise
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("factor", [1, 1.5, 0.375])
def test_every_half_value_is_read_and_rounded_correctly(path, dtype, factor):
    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(-1, 64)
    with np.errstate(over="ignore", invalid="ignore"):
        product = x.astype(np.float32) * np.float32(factor)
        wanted = product.astype(x.dtype).astype(np.float32)
        kept = ~(abs(product) < 2.0**-125)  # XLA's threads flush subnormal float32 to zero
    y = np.asarray(run_on(path, lambda x: scale(path, x, factor), x)).astype(np.float32)
    np.testing.assert_array_equal(y[kept], wanted[kept])


@every_depthwise
@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_activations_and_slopes_over_their_range(path, activation):
    x = np.concatenate([np.linspace(-12, 12, 990), np.linspace(-120, 120, 30), [-1e4, 1e4, np.nan]])
    x = np.float32(x).reshape(-1, 33)

    def step(x):
        y, pull = jax.vjp(lambda x: scale(path, x, 1, activation=activation), x)
        return y, *pull(jnp.ones_like(y))

    y, slopes = map(np.asarray, run_on(path, step, x))
    real = ~np.isnan(x)
    assert np.isnan(y[~real]).all()
    with np.errstate(over="ignore"):
        z = np.float64(x[real])
        np.testing.assert_allclose(y[real], ACTIVATIONS[activation](z), rtol=2e-6, atol=3e-7)
        np.testing.assert_allclose(slopes[real], slope(activation, z), atol=1e-5)


# Twelve independent training steps in one program, each large enough to be shared among threads.
_DOZEN_CALLS = """
import hashlib, os, jax, numpy as np
from tests.support.cases import Case, grouped
from tests.support.paths import CPU_FAMILIES, compile_on

kinds = {
    "pixel": [Case((2, 150, 160, 3), (5, 5)), Case((2, 30000, 2), (4,))],
    "depthwise": [Case((2, 24, 24, 72), (7, 7)), Case((2, 700, 136), (4,))],
    "grouped": [grouped((2, 24, 24, 32), (3, 3), 8), grouped((2, 24, 24, 32), (3, 3), 1)],
}
paths = ([path for path in CPU_FAMILIES if path.split("-")[0] in kinds] * 6)[:12]
cases = [kinds[path.split("-")[0]][i // 6] for i, path in enumerate(paths)]
operands = [case.operands(salt=i) for i, case in enumerate(cases)]
steps = [case.step(path, activation="silu") for case, path in zip(cases, paths)]
every_step = lambda operands: [step(*a) for step, a in zip(steps, operands)]
run = compile_on(paths[0], every_step, operands, helpers=True)
bits = lambda: b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(run(operands)))
(digest,) = {hashlib.sha256(bits()).hexdigest() for _ in range(5)}
print(len(os.listdir("/proc/self/task")), digest)
"""


@needs_linux
def test_a_dozen_calls_end_and_give_the_same_bits_on_any_number_of_threads():
    def run(threads):
        done = subprocess.run(
            [sys.executable, "-c", _DOZEN_CALLS],
            env=os.environ | {"PJRT_NPROC": str(threads)},
            cwd=pathlib.Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    thread_counts, digests = zip(*map(run, (1, 2, 7)), strict=True)
    assert len(set(thread_counts)) == 3 and len(set(digests)) == 1


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        (((2, 32, 32, 256), (7, 7)), "cpu:depthwise"),
        (((2, 256, 256, 1), (7, 7)), "cpu:pixel"),
        (((2, 32, 32, 64), (3, 3), "float32", 16, False), "cpu:grouped"),
        (((2, 32, 32, 64), (3, 3), "float32", 1), "cpu:grouped"),
    ],
)
def test_the_choice_where_one_kernel_is_far_ahead(arguments, kernel):
    conv, *args = problem(*arguments)
    is_native = kernel.startswith("cpu:")
    kernels = {choice.kernel for choice in rr.explain(training(conv), *args)}
    assert kernels == {f"{kernel}-{INSTRUCTION_SETS[0]}" if is_native else kernel}
    assert (native.TARGET in jax.jit(conv).lower(*args).as_text()) == is_native


def test_native_int8_says_why_not():
    x, kernel = np.ones((4, 2), np.int8), np.ones((1, 2, 2), np.int8)
    with pytest.raises(ValueError, match="has no int8 kernel"):
        rr.quantized_conv(
            x, kernel, x_scale=1, kernel_scale=1, out_scale=1, implementation="native"
        )


def test_an_export_has_a_custom_call_only_if_asked():
    case = TYPICAL["7x7"]
    operands = case.operands(integers=True)
    portable = jax.export.export(jax.jit(case.step(None)))(*operands)
    assert native.TARGET not in portable.mlir_module()
    allowed = rr.export_checks()
    step = jax.jit(case.step(cpu_paths("depthwise")[0]))
    ours = jax.export.export(step, disabled_checks=allowed)(*operands)
    assert native.TARGET in ours.mlir_module()
    jax.tree.map(np.testing.assert_array_equal, ours.call(*operands), portable.call(*operands))


def test_a_missing_build_gets_a_warning_and_the_right_result(monkeypatch):
    case = GEOMETRY["13x13"]
    x, kernel, _, regions = case.operands(integers=True)
    wanted = case.conv(None, x, kernel, regions)
    monkeypatch.setitem(sys.modules, "jax_rrconv._cpu_kernels", None)
    for name, value in zip(("cpu", "cpu_unavailable_reason"), native.load("cpu"), strict=True):
        monkeypatch.setattr(native, name, value)
    rules._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="built without CPU kernels"):
        y = jax.jit(lambda x: case.conv(None, x, kernel, regions))(x)
    np.testing.assert_array_equal(y, wanted)
