"""Which kernel runs, and what the lowered program looks like. None of this needs a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from jax_rrconv._src.core.spec import ForcedFamily, channels
from jax_rrconv._src.lowering import plan
from tests.support.cases import GEOMETRY, TYPICAL, Case
from tests.support.paths import (
    HAS_WIDE,
    cuda_text,
    needs_cuda_build,
)

array = jax.ShapeDtypeStruct


def problem(shape, window, dtype="float32", groups=None, labelled=True, **options):
    """A function of x, kernel and regions, and abstract arguments for it."""
    groups = groups or shape[-1]

    def conv(x, kernel, regions):
        op = (lambda *a, **k: rr.region_conv(*a, regions, **k)) if labelled else rr.grouped_conv
        return op(x, kernel, feature_group_count=groups, **options)

    kernel = array((*window, shape[-1] // groups, shape[-1]), dtype)
    return conv, array(shape, dtype), kernel, array(shape[:-1], "int32")


def training(conv, argnums=(0, 1)):
    return jax.grad(lambda *args: jnp.square(conv(*args)).sum(), argnums)


@needs_cuda_build
def test_the_shared_suite_covers_every_family():
    for cases in (GEOMETRY, TYPICAL):
        paths = {path for case in cases.values() for path in case.paths}
        with_own_tests = {"stem", "pool", "dp4a", "bundle"}
        assert paths | with_own_tests == {"xla", *native.cuda.families()}


@needs_cuda_build
@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        (((1, 14, 14, 64), (7, 7)), "cuda:tiny"),
        (((32, 32, 32, 64), (3, 3)), "cuda:small"),
        (((8, 512, 512, 3), (7, 7)), "cuda:stencil"),
        (((8, 512, 511, 3), (7, 7)), "cuda:pixel"),
        (((8, 512, 512, 2), (3, 3)), "cuda:rolling"),
        (((8, 16, 18, 3), (3, 3)), "cuda:rolling"),
        (((1, 65536, 2), (3,)), "xla:taps"),
        (((8, 512, 512, 4), (3, 3)), "cuda:small"),
        (((8, 512, 512, 16), (7, 7)), "cuda:strip"),
        (((32, 65536, 2), (9,)), "cuda:pixel"),
        (((8, 65536, 1), (3,)), "xla:taps"),
        (((8, 32, 32, 64), (51, 51)), "cuda:strip"),
        (((8, 32, 32, 64), (13, 13), "bfloat16"), "cuda:banded"),
        (((32, 56, 56, 64), (5, 5), "bfloat16"), "cuda:diagonal"),
        (((32, 14, 14, 256), (5, 5), "bfloat16", 256, False), "cuda:diagonal"),
        (((32, 14, 14, 256), (5, 5), "bfloat16"), "cuda:strip"),
        (((32, 32, 32, 64), (5, 5)), "cuda:diagonal"),
        (((32, 32, 32, 16), (5, 5)), "cuda:strip"),
        (((8, 1024, 64), (4,)), "cuda:sequence"),
        (((8, 1024, 64), (31,), "bfloat16"), "cuda:toeplitz"),
        (((8, 100, 64), (31,), "bfloat16"), "cuda:strip"),
        (((8, 32, 32, 64), (3, 3), "float32", 32), "cuda:gemm"),
        (((8, 32, 32, 64), (3, 3), "float32", 1), "cuda:gemm"),
        (((32, 56, 56, 128), (3, 3), "bfloat16", 1), "cuda:wide" if HAS_WIDE else "cuda:gemm"),
        (((32, 56, 56, 128), (3, 3), "bfloat16", 4), "cuda:gemm"),
        (((8, 32, 32, 64), (3, 3), "bfloat16", 8, False), "cuda:gemm"),
        (((8, 32, 32, 256), (3, 3), "bfloat16", 2, False), "xla:conv"),
        (((8, 32, 32, 64), (3, 3), "float32", 1, False), "xla:conv"),
        (((8, 32, 32, 64), (1, 1), "float32", 1, False), "xla:dot"),
        (((8, 32, 32, 1), (7, 7), "float32", 1, False), "cuda:stencil"),
        (((65536, 1), (3,), "float32", 1, False), "xla:taps"),  # no batch
    ],
)
def test_automatic_choice(arguments, kernel):
    conv, *args = problem(*arguments)
    assert {choice.kernel for choice in rr.explain(training(conv), *args, gpu="H100")} == {kernel}
    assert (native.TARGET in cuda_text(conv, *args)) == kernel.startswith("cuda:")


@needs_cuda_build
@pytest.mark.parametrize(
    ("ins", "filters", "dtype", "forward", "backward"),
    [
        (1, 2, "bfloat16", "cuda:rolling", "cuda:rolling"),
        (3, 4, "bfloat16", "cuda:small", "cuda:small"),
        (64, 2, "float32", "xla:taps", "cuda:small"),
        (64, 2, "bfloat16", "cuda:gemm", "cuda:gemm"),
        (1, 16, "bfloat16", "cuda:stem", "cuda:small"),
    ],
)
def test_multipliers_leave_tensor_cores_that_would_idle(ins, filters, dtype, forward, backward):
    case = Case((32, 256, 256, ins), (3, 3), out_channels=ins * filters)
    values = [
        jax.ShapeDtypeStruct(s, dtype) for s in (case.shape, case.kernel_shape, case.out_shape)
    ]
    regions = jax.ShapeDtypeStruct(case.shape[:-1], "int32")
    choices = rr.explain(case.step(None), *values, regions, gpu="H100")
    assert [choice.kernel for choice in choices] == [forward, backward, backward]


@needs_cuda_build
@pytest.mark.parametrize(
    ("dtype", "labels", "kernels"),
    [
        ("float32", "cells", ["cuda:stencil", "cuda:rolling"]),
        ("float32", None, ["xla:taps", "cuda:rolling"]),
        ("bfloat16", None, ["xla:taps", "cuda:rolling", "cuda:stencil"]),
    ],
)
def test_a_channels_first_multiplier_runs_as_planes(dtype, labels, kernels):
    case = Case((32, 256, 256, 3), (3, 3), out_channels=12)
    shapes = (32, 3, 256, 256), case.kernel_shape, (32, 12, 256, 256)
    regions = labels and array(case.shape[:-1], "int32")
    step = case.step(None, dimension_numbers=("NCHW", "HWIO", "NCHW"))
    choices = rr.explain(step, *(array(shape, dtype) for shape in shapes), regions, gpu="H100")
    assert [choice.kernel for choice in choices] == kernels


@needs_cuda_build
@pytest.mark.parametrize(("activation", "kernel"), [("relu", "strip"), ("gelu", "diagonal")])
def test_a_smooth_slope_is_fused_where_the_products_alone_go_elsewhere(activation, kernel):
    conv, *args = problem((128, 14, 14, 384), (5, 5), "bfloat16", activation=activation)
    choices = rr.explain(training(conv), *args, gpu="H100")
    assert {choice.kernel for choice in choices} == {"cuda:strip", f"cuda:{kernel}"}


@pytest.mark.parametrize("activation", [None, "relu"])
def test_repeated_channels_give_a_multiplier_its_values(activation, monkeypatch):
    monkeypatch.setattr(
        plan,
        "repeats_beat_groups",
        lambda _, __, spec, arrays: spec.implementation is None and channels(arrays)[2] > 1,
    )
    case = Case((2, 6, 7, 3), (3, 2), out_channels=12, pad_label=1)
    options = {"bias": case.values(12, 8, True), "residual": case.values(case.out_shape, 9, True)}
    step = lambda path: case.step(path, activation=activation, **options)
    operands = case.operands(integers=True)
    assert "depthwise" in rr.explain(step(None), *operands)[0].problem
    jax.tree.map(
        np.testing.assert_array_equal, *(jax.jit(step(p))(*operands) for p in (None, "xla"))
    )


@needs_cuda_build
def test_native_runs_our_kernels_where_xla_is_faster():
    conv, *args = problem((8, 32, 32, 64), (3, 3), "bfloat16", 1, False, implementation="native")
    kernels = {c.kernel for c in rr.explain(training(conv), *args, platform="cuda")}
    assert kernels == {"cuda:gemm", "cuda:wide"}


@needs_cuda_build
@pytest.mark.parametrize(("groups", "kernel"), [(32, "cuda:general"), (1, "xla:taps")])
def test_automatic_choice_for_float64(groups, kernel):
    with jax.enable_x64():
        (choice,) = rr.explain(*problem((8, 9, 9, 64), (3, 3), "float64", groups), platform="cuda")
    assert choice.kernel == kernel


@needs_cuda_build
@pytest.mark.parametrize(
    ("dtype", "groups", "precision", "allowed"),
    [
        ("float32", 2, "default", True),
        ("float32", 2, "high", True),
        ("float32", 2, "highest", False),
        ("float32", 2, ("default", "highest"), False),
        ("float32", 8, "default", False),
        ("bfloat16", 2, "default", False),
    ],
)
def test_tf32_only_where_xla_would_use_it(dtype, groups, precision, allowed):
    conv, *args = problem(
        (2, 8, 8, 8), (3, 3), dtype, groups, precision=precision, implementation="native"
    )
    calls = [
        line for line in cuda_text(training(conv), *args).splitlines() if native.TARGET in line
    ]
    assert {'precision = "tf32"' in call for call in calls} == {allowed}


@needs_cuda_build
def test_relu_stays_fused_in_training():
    conv, *args = problem(
        (2, 8, 8, 8), (3, 3), groups=2, activation="relu", implementation="native"
    )
    text = cuda_text(training(conv), *args)
    assert text.count(native.TARGET) == 3 and "maximum" not in text and "compare" not in text


@needs_cuda_build
def test_explain_gives_the_reason_for_each_refusal():
    report = rr.explain(*problem((32, 32, 32, 64), (5, 4)), platform="cuda")
    assert report[0].refusals["small"].startswith("needs a 3x3 window")
    assert "runs cuda:strip" in str(report) and "float32 (32, 32, 32, 64), window 5x4" in str(
        report
    )
    with pytest.raises(ValueError, match="small needs a 3x3 window"):
        cuda_text(*problem((32, 32, 32, 64), (5, 5), implementation=ForcedFamily("small")))


def test_explain_looks_inside_control_flow_and_takes_static_arguments():
    conv, *args = problem((2, 8, 8, 4), (3, 3))

    def f(steps, x, kernel, regions):
        conv(x, kernel, regions)  # unused
        return jax.lax.scan(lambda x, _: (jax.jit(conv)(x, kernel, regions), None), x, length=steps)

    assert [(c.direction, c.kernel) for c in rr.explain(f, 3, *args, platform="tpu")] == [
        ("forward", "xla:taps")
    ]
    assert str(rr.explain(jnp.sin, args[0])) == "no jax_rrconv convolutions"


def test_explain_prints_equal_calls_once_with_their_number():
    conv, *args = problem((2, 8, 8, 4), (3, 3))
    report = rr.explain(lambda x, *rest: conv(conv(x, *rest), *rest), *args, platform="tpu")
    assert len(report) == 2 and str(report).count("forward:") == 1 and "(2 calls)" in str(report)


@needs_cuda_build
@pytest.mark.parametrize("window", [(3, 3), (7, 7)])
def test_one_gradient_does_not_compute_the_other(window):
    conv, *args = problem((2, 8, 8, 4), window)
    for i, direction in enumerate(["input_grad", "kernel_grad"]):
        for fn in (training(conv, i), lambda *a, i=i: training(conv)(*a)[i]):
            assert [c.direction for c in rr.explain(fn, *args, platform="cuda")] == [
                "forward",
                direction,
            ]
            assert cuda_text(fn, *args).count(native.TARGET) == 2


@needs_cuda_build
@pytest.mark.parametrize("window", [(3, 3), (7, 7)])
def test_vmap_over_examples_makes_the_batched_calls(window):
    conv, *args = problem((6, 8, 8, 4), window)
    calls = lambda f: [
        line.split("@")[1].split(")", 1)[1]
        for line in cuda_text(training(f), *args).splitlines()
        if native.TARGET in line
    ]
    assert calls(jax.vmap(conv, (0, None, 0))) == calls(conv)


@needs_cuda_build
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((64, 32, 32, 384), (31, 31)),
        ((1, 4096, 4096, 3), (51, 51)),
        ((4, 512, 512, 32), (3, 3)),
        ((4, 512, 512, 32), (31, 31)),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scratch_stays_under_one_activation_and_64_mb(shape, window, dtype):
    conv, *args = problem(shape, window, dtype)
    for choice in rr.explain(training(conv), *args, platform="cuda"):
        assert choice.scratch_bytes <= jnp.dtype(dtype).itemsize * np.prod(shape) + 64e6


def test_the_xla_path_does_not_grow_with_the_window():
    def compiled(size):
        conv, *args = problem((2, 64, 64, 16), (size, size), implementation="xla")
        lowered = jax.jit(training(conv)).lower(*args)
        assert "custom_call" not in lowered.as_text()
        return len(
            lowered.as_text().splitlines()
        ), lowered.compile().memory_analysis().temp_size_in_bytes

    (small_lines, _), (lines, temporary_bytes) = compiled(7), compiled(31)
    assert lines < 1.5 * small_lines
    assert temporary_bytes < 20 * (2 * 64 * 64 * 16 * 4)


@needs_cuda_build
@pytest.mark.parametrize(
    ("arguments", "options", "kernels"),
    [
        (((8, 65536, 12), (3,)), {}, {"xla:taps", "cuda:sequence"}),
        (((8, 65536, 2), (3,)), {"kernel_dilation": 8, "labelled": False}, {"xla:taps"}),
        (((8, 512, 512, 1), (3, 3)), {"strides": 2, "normalize": "weight"}, {"xla:taps"}),
    ],
)
def test_a_gpu_leaves_little_work_to_fused_slices(arguments, options, kernels):
    conv, *args = problem(*arguments, **options)
    assert {choice.kernel for choice in rr.explain(training(conv), *args, gpu="H100")} == kernels


@needs_cuda_build
@pytest.mark.parametrize(("gpu", "kernel"), [("H100", "cuda:wide"), ("A100", "xla:conv")])
def test_a_wide_partial_convolution_keeps_its_labels_only_on_hopper(gpu, kernel):
    x, weights = array((16, 64, 64, 256), "bfloat16"), array((3, 3, 256, 256), "bfloat16")
    choices = rr.explain(rr.partial_conv, x, weights, array((16, 64, 64), "bool"), gpu=gpu)
    assert choices[-1].kernel == kernel
