"""From many channels to few: planes of products going forward, and mirrored gradients."""

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support.cases import Case, only_units
from tests.support.checks import check_infinities
from tests.support.paths import ON_GPU, cpu_paths, needs_cpu, needs_cuda_build, prefer


def last_layer(shape, window, outs, **options):
    return Case(shape, window, groups=1, out_channels=outs, **options)


CASES = {
    "depth": last_layer((2, 9, 11, 64), (3, 3), 1, dtype="bfloat16"),
    "flow": last_layer((2, 12, 10, 40), (7, 6), 2, pad_label=0),
    "rgb-no-labels": last_layer((1, 10, 9, 128), (5, 5), 3, labels=None, dtype="float16"),
    "dilated-one-sided": last_layer(
        (2, 9, 12, 96), (3, 4), 2, dilation=(2, 1), padding=((4, 0), (-1, 4)), labels="cells"
    ),
    "volume": last_layer((1, 4, 5, 6, 64), (3, 3, 3), 4),
    "waveform": last_layer((2, 50, 64), (9,), 1, padding="CAUSAL", dtype="bfloat16"),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def preferring_the_rewrites(monkeypatch, request):
    if "choice" not in request.node.name:
        prefer(monkeypatch, "xla:planes", "x and dy in each other's place")


def small_operands(case, salt=0):
    *values, regions = case.operands(integers=True, salt=salt)
    return *map(only_units, values), regions


@every_case
def test_values_and_gradients_are_exact(case):
    operands, step = small_operands(case), case.step(None)
    forward, *gradients = rr.explain(step, *operands)
    assert forward.kernel == "xla:taps"
    assert all(
        f"{case.out_shape}" in choice.problem or "depthwise" in choice.problem
        for choice in gradients
    )
    wanted = case.reference.products(*operands, pad_label=case.pad_label)
    for result, sums in zip(jax.jit(step)(*operands), wanted, strict=True):
        np.testing.assert_array_equal(result, sums.astype(case.dtype), strict=True)


@every_case
def test_infinities_reach_only_what_their_taps_touch(case):
    check_infinities(jax.jit(case.step(None)), case)


@pytest.mark.parametrize("axes", [(0, None, 0, 0), (None, 0, 0, None), (None, None, 0, 0)], ids=str)
def test_vmap_with_an_epilogue(axes):
    case = CASES["flow"]
    first, second = (small_operands(case, salt) for salt in range(2))
    operands = [
        a if n is None else np.stack([a, b]) for a, b, n in zip(first, second, axes, strict=True)
    ]
    options = {"bias": np.float32([1, -2]), "activation": "relu"}
    forced = "general" if ON_GPU else cpu_paths("grouped")[0]
    ours, wanted = (
        jax.jit(jax.vmap(case.step(path, **options), axes))(*operands) for path in (None, forced)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, wanted)


@needs_cuda_build
@pytest.mark.parametrize(
    ("shape", "outs", "kernels"),
    [
        ((4, 128, 128, 128), 1, ["xla:taps", "cuda:stem", "cuda:stem"]),
        ((4, 256, 256, 32), 2, ["cuda:gemm", "cuda:stem", "cuda:stem"]),
        ((64, 128, 128, 256), 4, ["cuda:gemm"] * 3),  # its planes would take too much memory
    ],
)
def test_the_choice_on_an_h100(shape, outs, kernels):
    case = last_layer(shape, (7, 7), outs)
    values = [
        jax.ShapeDtypeStruct(s, "bfloat16") for s in (shape, case.kernel_shape, case.out_shape)
    ]
    choices = rr.explain(
        case.step(None), *values, jax.ShapeDtypeStruct(shape[:-1], "int32"), gpu="H100"
    )
    assert [choice.kernel for choice in choices] == kernels


@needs_cpu
@pytest.mark.parametrize("split", [("i",), (None, "i")], ids=["batch", "rows"])
def test_split_over_devices(split):
    case = last_layer((2, 12, 10, 40), (5, 5), 2)
    operands, mesh = small_operands(case), jax.sharding.Mesh(jax.devices()[:2], "i")
    parts = [jax.NamedSharding(mesh, jax.P(*axes)) for axes in (split, (), split, split)]
    results = jax.jit(case.step(None))(*map(jax.device_put, operands, parts))
    jax.tree.map(np.testing.assert_array_equal, results, case.reference.products(*operands))
