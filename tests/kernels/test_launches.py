"""Problems that take several passes or many tiles a block, and launches that are replayed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rrconv._src.backends import native
from jax_rrconv._src.lowering.plan import calls_in, plan
from tests.support.cases import TYPICAL, Case, on_all_paths, wide
from tests.support.paths import needs_cuda_build, needs_gpu, needs_hopper, on_path, run_on


@needs_gpu
@pytest.mark.parametrize("sets", [False, True], ids=["one-kernel", "a-kernel-each"])
def test_a_strip_table_that_needs_several_passes(sets):
    case = Case((3, 600, 1000, 1) if not sets else (7, 200, 400, 1), (31, 31))
    x, kernel, dy, regions = case.operands(integers=True)
    if sets:
        kernel = np.stack([np.roll(kernel, i, 0) for i in range(len(x))])

    def results(path):
        step = jax.vmap(case.step(path)) if sets else case.step(path)
        return run_on(path, step, x, kernel, dy, regions)

    for result, wanted in zip(results("strip"), results("general"), strict=True):
        np.testing.assert_array_equal(result, wanted)


@needs_gpu
@pytest.mark.parametrize("labels", ["noise", "cells", "mixed", "many", None])
def test_banded_blocks_that_take_many_tiles(labels):
    """Also as the ranking would run it, when it weighs each tile's cost against strip's."""
    case = Case((24, 40, 70, 1024), (13, 13), labels=labels, dtype="bfloat16")
    operands = jax.device_put(case.operands(integers=True))
    wanted = run_on("general", case.step("general"), *operands)
    for path in ("banded", "banded?"):
        for result, other in zip(run_on("banded", case.step(path), *operands), wanted, strict=True):
            assert jnp.array_equal(result, other)


@needs_gpu
@pytest.mark.parametrize("labels", ["noise", "mixed", None])
def test_banded_per_example_gradients_too_large_for_partial_sums(labels):
    case = Case((8, 20, 40, 1022), (31, 31), labels=labels, dtype="bfloat16")
    operands = jax.device_put(case.operands(integers=True))
    results = lambda path: run_on(path, jax.vmap(case.step(path), (0, None, 0, 0)), *operands)
    for result, wanted in zip(results("banded"), results("general"), strict=True):
        assert jnp.array_equal(result, wanted)


STACKED = {
    "full": Case((3, 32, 32, 40), (31, 31), dtype="bfloat16"),
    "odd": Case((2, 27, 29, 6), (29, 30), dtype="float16"),
    "lopsided": Case((2, 30, 31, 18), (21, 27), padding=((17, 4), (7, 19)), dtype="bfloat16"),
}


@needs_gpu
@pytest.mark.parametrize("labels", [2, 3])
@pytest.mark.parametrize("case", STACKED.values(), ids=STACKED)
def test_banded_tiles_with_few_scattered_labels(case, labels):
    """Hopper takes these through stacks, except for the last image, which has many labels."""
    x, kernel, dy, regions = case.operands(integers=True)
    regions %= labels
    regions[-1, 0, :20] = range(20)
    x[0, 3, 5, 1] = kernel[2, 1, 0, 4] = np.inf
    options = {"bias": case.values(case.shape[-1:], 9, integers=True), "activation": "relu"}
    results = lambda path: run_on(path, case.step(path, **options), x, kernel, dy, regions)
    for result, wanted in zip(results("banded"), results("general"), strict=True):
        np.testing.assert_array_equal(np.float32(result), np.float32(wanted))


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("images", [1, 5, 600], ids=["many-splits", "some-splits", "no-splits"])
def test_gemm_blocks_that_share_out_a_long_sum(images, dtype):
    case = wide((images, 13, 15, 200), (7, 5), 1, 40, labels="cells", pad_label=0, dtype=dtype)
    operands = jax.device_put(case.operands(integers=True))
    options = {"bias": case.values((40,), 9, integers=True), "activation": "relu"}
    results = lambda path: run_on(path, case.step(path, **options), *operands)
    for result, wanted in zip(results("gemm"), results("general"), strict=True):
        assert jnp.array_equal(result, wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("path", [on_path("gemm"), on_path("wide")])
def test_kernels_so_large_that_threads_pack_and_finish_them_in_runs(path, dtype):
    case = wide((2, 5, 7, 520), (3, 3), 1, 1000, labels="cells", dtype=dtype)
    x, *others = case.operands(integers=True)
    x[1, 2, 3, 77] = np.inf
    results = lambda path: run_on(path, case.step(path, precision="default"), x, *others)
    for result, wanted in zip(results(path), results("general"), strict=True):
        np.testing.assert_array_equal(np.float32(result), np.float32(wanted))


@needs_hopper
@pytest.mark.parametrize("sets", [False, True], ids=["one-kernel", "a-kernel-each"])
@pytest.mark.parametrize("pad_label", [None, 0])
def test_wide_blocks_that_take_many_tiles(pad_label, sets):
    case = wide(
        (12, 60, 70, 200), (3, 3), 1, 328, labels="cells", pad_label=pad_label, dtype="bfloat16"
    )
    x, kernel, dy, regions = case.operands(integers=True)
    if sets:
        kernel = np.stack([np.roll(kernel, i, 2) for i in range(len(x))])
    operands = jax.device_put((x, kernel, dy, np.maximum(regions - 3, 0)))
    results = lambda path: run_on(
        path, jax.vmap(case.step(path)) if sets else case.step(path), *operands
    )
    for result, wanted in zip(results("wide"), results("general"), strict=True):
        assert jnp.array_equal(result, wanted)


LAST_WAVES = {
    "only-wave": wide((2, 5, 7, 520), (3, 3), 1, 648, pad_label=1, dtype="bfloat16"),
    "stride-phases": wide((1, 13, 18, 776), (5, 4), 1, 520, strides=2, dtype="float32"),
    "third-wave": wide((8, 32, 32, 1280), (3, 3), 1, labels=None, dtype="float16"),
    "idle-tiles": wide((9, 32, 40, 1096), (3, 3), 1, labels="cells", pad_label=0, dtype="bfloat16"),
}


@needs_cuda_build
@pytest.mark.parametrize("case", LAST_WAVES.values(), ids=LAST_WAVES)
def test_these_last_waves_are_split(case):
    step = jax.make_jaxpr(case.step("wide", precision="default"))(*case.operands(integers=True))
    calls = calls_in(step.jaxpr, native.find_device("cuda", "H100"))
    splits = {c.primitive.direction: plan(c).offers[0].work.traits["split"] for c in calls}
    assert splits == {"forward": 1, "input_grad": 1, "kernel_grad": 0}


@needs_hopper
@pytest.mark.parametrize("case", LAST_WAVES.values(), ids=LAST_WAVES)
def test_wide_blocks_that_share_out_a_last_wave(case):
    operands = jax.device_put(case.operands(integers=True))
    bias = case.values(case.out_shape[-1:], 9, integers=True)
    step = lambda path: case.step(path, bias=bias, activation="relu", precision="default")
    results = (run_on(path, step(path), *operands, helpers=True) for path in ("wide", "general"))
    jax.tree.map(np.testing.assert_array_equal, *results)


@needs_hopper
@pytest.mark.parametrize(
    ("window", "ins", "outs"), [(1, 256, 512), (3, 1280, 648)], ids=["1x1", "several-waves"]
)
def test_wide_kernel_gradients_of_many_channels(window, ins, outs):
    case = wide((4, 30, 31, ins), (window,) * 2, 1, outs, labels="cells", pad_label=0)
    x, kernel, dy, regions = case.but(dtype="bfloat16").operands(integers=True)
    dy[regions == 0] = np.nan
    gradient = lambda path: lambda *operands: case.step(path)(*operands)[2]
    results = (run_on(p, gradient(p), x, kernel, dy, regions) for p in ("wide", "general"))
    assert jnp.array_equal(*results)


@needs_gpu
@pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL, cpu=False))
def test_kernels_replay_from_a_command_buffer(path, case):
    step = case.step(path)
    options = {"xla_gpu_graph_min_graph_size": 1}
    compiled = jax.jit(step).lower(*case.operands()).compile(options)
    for salt in range(4):
        operands = case.operands(integers=True, salt=salt)
        for result, wanted in zip(
            compiled(*operands), case.reference.products(*operands), strict=True
        ):
            np.testing.assert_array_equal(result, wanted)


_FILLS_A_GPU = {
    "stencil": Case((2, 20, 200, 300, 1), (3, 5, 5), labels="cells", pad_label=0),
    "pixel": Case((2, 700, 1000, 3), (5, 5), labels="cells", pad_label=0),
    "sequence": Case((8, 2048, 512), (4,), padding="CAUSAL", labels="cells"),
    "toeplitz": Case((8, 4000, 520), (70,), labels="cells", dtype="bfloat16"),
    "small": Case((16, 56, 56, 128), (3, 3), dtype="bfloat16"),
    "strip": Case((16, 40, 40, 128), (7, 7), labels="cells"),
    "diagonal": Case((6, 100, 50, 72), (5, 5), labels="cells", dtype="bfloat16"),
    "banded": Case((16, 40, 70, 64), (31, 31), labels="cells", dtype="bfloat16"),
    "gemm": wide((16, 40, 40, 128), (3, 3), 1, labels="cells", pad_label=0, dtype="bfloat16"),
    "general": Case((4, 40, 40, 8), (3, 3)),
}


@needs_gpu
@pytest.mark.parametrize("family", _FILLS_A_GPU)
def test_plans_for_other_gpus_give_the_same_sums(family):
    case = _FILLS_A_GPU[family]
    operands = jax.device_put(case.operands(integers=True))
    wanted = run_on("general", case.step("general"), *operands)
    for gpu in ("A100", "L4", "B200", "RTX 5090"):
        results = run_on(family, case.step(f"{family}@{gpu}"), *operands)
        assert all(map(jnp.array_equal, results, wanted)), gpu
