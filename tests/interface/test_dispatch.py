"""Which kernel runs, and what the lowered program looks like. None of this needs a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from jax_rrconv._src.core.spec import ForcedFamily
from tests.support.cases import GEOMETRY, TYPICAL, Case
from tests.support.paths import (
    HAS_WIDE,
    cuda_text,
    needs_cuda_build,
    prefer,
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
        (((32, 32, 32, 256), (3, 3)), "cuda:small"),
        (((8, 1024, 1024, 3), (7, 7)), "cuda:stencil"),
        (((8, 512, 512, 2), (3, 3)), "cuda:stencil"),
        (((32, 65536, 2), (31,)), "cuda:pixel"),
        (((8, 32, 32, 64), (51, 51)), "cuda:strip"),
        (((32, 32, 32, 256), (27, 27), "bfloat16"), "cuda:banded"),
        (((64, 56, 56, 128), (7, 7), "bfloat16", 128, False), "cuda:diagonal"),
        (((8, 4096, 1024), (4,), "bfloat16"), "cuda:sequence"),
        (((8, 4096, 1024), (128,), "bfloat16"), "cuda:toeplitz"),
        (((8, 32, 32, 64), (3, 3), "float32", 32), "cuda:gemm"),
        (((32, 56, 56, 128), (3, 3), "bfloat16", 1), "cuda:wide" if HAS_WIDE else "cuda:gemm"),
        (((32, 56, 56, 64), (3, 3), "bfloat16", 8, False), "cuda:gemm"),
        (((32, 14, 14, 512), (3, 3), "bfloat16", 1, False), "xla:conv"),
        (((8, 32, 32, 2048), (1, 1), "bfloat16", 1, False), "xla:dot"),
    ],
)
def test_the_choice_where_one_kernel_is_far_ahead(arguments, kernel):
    conv, *args = problem(*arguments)
    assert {choice.kernel for choice in rr.explain(training(conv), *args, gpu="H100")} == {kernel}
    assert (native.TARGET in cuda_text(conv, *args)) == kernel.startswith("cuda:")


@needs_cuda_build
def test_a_channels_first_multiplier_runs_as_planes():
    case = Case((32, 256, 256, 3), (3, 3), out_channels=12)
    shapes = (32, 3, 256, 256), case.kernel_shape, (32, 12, 256, 256)
    step = case.step(None, dimension_numbers=("NCHW", "HWIO", "NCHW"))
    values = (array(shape, "float32") for shape in shapes)
    choices = rr.explain(step, *values, array(case.shape[:-1], "int32"), gpu="H100")
    assert choices and all("(32, 3, 4, 256, 256, 1)" in choice.problem for choice in choices)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_repeated_channels_give_a_multiplier_its_values(activation, monkeypatch):
    prefer(monkeypatch, "repeated channels")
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
    conv, *args = problem((32, 14, 14, 512), (3, 3), "bfloat16", 1, False, implementation="native")
    kernels = {c.kernel for c in rr.explain(training(conv), *args, platform="cuda")}
    assert kernels and kernels <= {"cuda:gemm", "cuda:wide"}


@needs_cuda_build
@pytest.mark.parametrize(("groups", "kernel"), [(32, "cuda:general"), (1, "xla:taps")])
def test_automatic_choice_for_float64(groups, kernel):
    with jax.enable_x64():
        (choice,) = rr.explain(*problem((8, 56, 56, 64), (3, 3), "float64", groups), gpu="H100")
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
        (32, 56, 56, 64), (3, 3), groups=8, activation="relu", implementation="native"
    )
    text = cuda_text(training(conv), *args)
    assert text.count(native.TARGET) == 3 and "maximum" not in text and "compare" not in text


@needs_cuda_build
def test_explain_gives_the_reason_for_each_refusal():
    report = rr.explain(*problem((32, 32, 32, 64), (5, 4)), platform="cuda")
    assert report[0].refusals["small"].startswith("needs a 3x3 window")
    heading, line = str(report).splitlines()
    assert heading.startswith("forward: float32 (32, 32, 32, 64), window 5x4")
    assert re.fullmatch(
        r"  runs cuda:strip: about \d+ microseconds; next is \S+, at about .*", line
    )
    assert report.details().startswith(str(report))
    assert "\n  not small: it needs a 3x3 window" in report.details()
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
    conv, *args = problem((2, 8, 8, 4), window, implementation="native")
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
    conv, *args = problem((6, 8, 8, 4), window, implementation="native")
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
def test_a_gpu_leaves_little_work_to_fused_slices():
    (choice,) = rr.explain(*problem((8, 65536, 2), (3,), labelled=False), gpu="H100")
    assert choice.kernel == "xla:taps"


@needs_cuda_build
@pytest.mark.parametrize(("gpu", "kernel"), [("H100", "cuda:wide"), ("A100", "xla:conv")])
def test_a_wide_partial_convolution_keeps_its_labels_only_on_hopper(gpu, kernel):
    x, weights = array((16, 64, 64, 256), "bfloat16"), array((3, 3, 256, 256), "bfloat16")
    choices = rr.explain(rr.partial_conv, x, weights, array((16, 64, 64), "bool"), gpu=gpu)
    assert choices[-1].kernel == kernel
