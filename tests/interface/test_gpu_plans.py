"""Plans for GPUs that are not here. They need the CUDA build, and no device."""

import os
from functools import partial

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from benchmarks.contenders import ours
from benchmarks.runner import make_operands, modes
from benchmarks.scenes import SCENES, draw
from jax_rrconv._src.backends import custom_call, native
from jax_rrconv._src.core.spec import ForcedFamily
from tests.interface.test_dispatch import problem, training
from tests.releases import stored
from tests.support.paths import HAS_WIDE, cuda_text, needs_cuda_build, needs_gpu
from tests.support.sampling import EXHAUSTIVE

pytestmark = needs_cuda_build
GPUS = {gpu.name: gpu for gpu in native.cuda.known_gpus()} if native.cuda else {}
every_gpu = pytest.mark.parametrize("gpu", ["A100", "L4", "H100", "B200", "RTX 5090"])

# For each family, a training step that it can run on every GPU.
STEPS = {
    family: problem(*arguments, implementation=ForcedFamily(family))
    for family, arguments in {
        "stencil": ((8, 512, 512, 3), (7, 7)),
        "pixel": ((8, 512, 512, 2), (7, 7)),
        "sequence": ((8, 4096, 1024), (4,), "bfloat16"),
        "tiny": ((1, 7, 7, 64), (7, 7)),
        "small": ((64, 32, 32, 384), (3, 3)),
        "toeplitz": ((8, 4096, 1024), (257,), "bfloat16"),
        "banded": ((32, 56, 56, 128), (31, 31), "bfloat16"),
        "diagonal": ((128, 56, 56, 96), (7, 7), "bfloat16"),
        "strip": ((128, 56, 56, 96), (9, 9)),
        "gemm": ((128, 28, 28, 256), (3, 3), "bfloat16", 32),
    }.items()
}
DENSE = problem((32, 56, 56, 128), (3, 3), "bfloat16", 1)


def explain(step, gpu):
    return rr.explain(training(step[0]), *step[1:], gpu=gpu)


def chosen(call, gpu, *scratch_limit):
    """The family that the handler takes, and its scratch bytes."""
    family, cannot, _, scratch_bytes, *_ = native.cuda.rank(*call, gpu, *scratch_limit)[0]
    assert cannot is None
    return family, scratch_bytes


@pytest.fixture
def calls_of(monkeypatch):
    """Gives a function's custom calls, as the native module is asked about them."""

    def calls_of(fn, *args):
        calls, call = [], custom_call.call

        def spy(direction, spec, arrays, results, scratch_bytes):
            calls.append(custom_call._describe(direction, spec, arrays | results))
            return call(direction, spec, arrays, results, scratch_bytes)

        with monkeypatch.context() as patch:
            patch.setattr(custom_call, "call", spy)
            cuda_text(fn, *args)
        return calls

    return calls_of


@every_gpu
def test_each_family_keeps_its_work_within_the_scratch_limit(gpu):
    for family, step in STEPS.items():
        for choice in explain(step, gpu):
            assert choice.kernel == f"cuda:{family}"
            assert choice.scratch_bytes <= step[1].size * step[1].dtype.itemsize + 64e6


@every_gpu
def test_explain_names_wide_only_where_it_runs(gpu):
    for choice in explain(DENSE, gpu):
        if gpu == "H100" and HAS_WIDE:
            assert choice.kernel == "cuda:wide"
        else:
            assert choice.kernel == "cuda:gemm" and "needs a Hopper GPU" in choice.refusals["wide"]
            assert "wide" not in choice.slower


@pytest.mark.skipif(not HAS_WIDE, reason="needs a build for Hopper")
def test_wide_takes_a_whole_step_in_tf32():
    step = problem((32, 56, 56, 128), (3, 3), "float32", 1, precision="default")
    assert [c.kernel for c in explain(step, "H100")] == ["cuda:wide"] * 3


def test_a_smaller_gpu_is_filled_by_a_smaller_problem():
    step = problem((2, 28, 28, 96), (7, 7))
    kernels = {gpu: rr.explain(*step, gpu=gpu)[0].kernel for gpu in ("L4", "H100")}
    assert kernels["L4"] != kernels["H100"] == "cuda:tiny"


def test_being_slower_is_told_apart_from_being_unable():
    (choice,) = rr.explain(*problem((32, 32, 32, 64), (5, 4), "bfloat16"), gpu="H100")
    assert choice.slower == {"pixel", "tiny", "banded", "gemm", "general"}
    assert "is slower, at about" in choice.refusals["pixel"]
    assert {"stencil", "small", "diagonal"} <= choice.refusals.keys() - choice.slower


@pytest.mark.parametrize("family", ["small", "strip", "gemm"])
def test_partial_sums_follow_the_gpu_and_scratch_is_reserved_for_the_most(family, calls_of):
    step = STEPS[family]
    (call,) = [c for c in calls_of(training(step[0]), *step[1:]) if "dkernel" in c[0]]
    needs = {name: chosen(call, gpu)[1] for name, gpu in GPUS.items()}
    assert len({needs["L4"], needs["A100"], needs["B200"]}) == 3
    for name, need in needs.items():
        as_if = call[0], call[1] | {"family": f"{family}@{name}"}
        assert chosen(as_if, GPUS["H100"])[1] == need
    for gpu in GPUS:
        assert max(needs.values()) in {choice.scratch_bytes for choice in explain(step, gpu)}


def test_stride_phases_take_turns_in_scratch_that_cannot_hold_them_all(calls_of):
    step = problem(
        (32, 112, 112, 64), (4, 4), "bfloat16", 1, strides=2, implementation=ForcedFamily("gemm")
    )
    (call,) = [c for c in calls_of(training(step[0]), *step[1:]) if "dx" in c[0]]
    _, together = chosen(call, GPUS["H100"])
    assert chosen(call, GPUS["H100"], together // 2)[1] < together / 2


@every_gpu
def test_stored_programs_run_in_their_scratch(gpu):
    for file in stored.FOLDER.glob("format-*/cuda-*.export"):
        for *call, scratch_bytes in stored.convolutions_of(stored.load(file)):
            assert chosen(call, GPUS[gpu], scratch_bytes)[1] <= scratch_bytes, file


@pytest.mark.parametrize("lowered_for", ["H100", "L4"])
@pytest.mark.parametrize("scene", SCENES)
def test_a_random_step_runs_on_every_gpu_in_its_scratch(scene, lowered_for, monkeypatch):
    find_device = native.find_device
    monkeypatch.setattr(native, "find_device", lambda platform: find_device(platform, lowered_for))
    for number in range(int(os.environ.get("RRCONV_CASES", 8 if EXHAUSTIVE else 1))):
        workload = draw(0, scene, number, 2**25)
        step = jax.jit(partial(modes(workload)[-1], partial(ours, workload)))
        export = jax.export.export(step, platforms=["cuda"], disabled_checks=rr.export_checks())
        with jax.numpy_rank_promotion("allow"):
            exported = export(*jax.eval_shape(partial(make_operands, workload)))
        for *call, scratch_bytes in stored.convolutions_of(exported):
            for name, gpu in GPUS.items():
                assert chosen(call, gpu, scratch_bytes)[1] <= scratch_bytes, (name, workload)


@needs_gpu
def test_the_default_is_the_gpu_at_hand():
    device = jax.local_devices()[0]
    architecture, multiprocessors, *_ = facts = native.find_device("cuda").gpu.facts()
    assert architecture == np.round(10 * float(device.compute_capability))
    assert multiprocessors == device.core_count
    if (architecture, multiprocessors) == (90, 132):
        assert facts == GPUS["H100"].facts()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "T4"}, "gpu='T4' must be None or one of 'A100', 'L4'"),
        ({"gpu": ["L4"]}, "must be None or one of 'A100'"),
        ({"gpu": "L4", "platform": "cpu"}, "needs platform='cuda'"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=f"explain: .*{message}"):
        rr.explain(*DENSE, **options)
