"""NaN and infinity go exactly where the taps that count take them, and every other sum is exact."""

from functools import partial

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from tests.kernels import test_launches, test_stem
from tests.operations import test_fused_gradients
from tests.support.cases import GEOMETRY, TYPICAL, Case, on_all_paths
from tests.support.paths import compile_on, needs_gpu, on_path
from tests.support.tolerance import assert_same_bits, assert_trees_close

REPAIRED = ("toeplitz", "diagonal", "banded", "stem", "wide", "gemm")


def spoiled(array):
    """Copies of an operand with values that are not finite: from one of them to nothing else."""
    rng, corner = np.random.default_rng(array.size), (0,) * (array.ndim - 1)
    for where, value in [
        ((*corner, 0), np.inf),
        (tuple(rng.integers(array.shape)), np.nan),
        (corner, -np.inf),
        (rng.random(array.shape) < 3 / array[..., 0].size, np.inf),
        (rng.random(array.shape[:-1]) < 0.02, np.nan),
        (-1, np.nan),
        (..., np.inf),
    ]:
        copy = array.copy()
        copy[where] = value
        yield copy


def each_spoiled(operands, count=3):
    for i in range(count):
        for array in spoiled(operands[i]):
            yield [*operands[:i], array, *operands[i + 1 :]]


def floats(results):
    return [np.float32(result) for result in jax.tree.leaves(results)]


@pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL))
def test_against_the_reference(path, case):
    operands = case.but(pad_label=1).operands(integers=True)
    step = compile_on(path, case.but(pad_label=1).step(path), *operands)
    for arrays in each_spoiled(operands):
        with np.errstate(invalid="ignore"):
            wanted = case.reference.products(*arrays, pad_label=1)
        jax.tree.map(np.testing.assert_array_equal, floats(step(*arrays)), floats(wanted))


def check_against_general(path, step_on, operands, count=3, compare=np.testing.assert_array_equal):
    step = compile_on(path, step_on(path), *operands, helpers=True)
    general = jax.jit(step_on("general"))
    for arrays in each_spoiled(operands, count):
        results = step(*arrays)
        jax.tree.map(compare, floats(results), floats(general(*arrays)))
        jax.tree.map(assert_same_bits, step(*arrays), results)


# These have more weights than the repair has threads, more pixels than a part of its sums, or more
# tracks than the diagonal family has blocks.
LARGE = {
    "many-weights": Case((2, 5, 7, 256), (3, 3), "wide gemm", 1, 264, dtype="float16"),
    "many-pixels": Case((5, 60, 50, 32), (7, 7), "diagonal banded", dtype="float16"),
    "many-tracks": Case((2201, 5, 9, 8), (5, 5), "diagonal", labels=None, dtype="float16"),
}
CASES = GEOMETRY | LARGE | {n: c.but(tuned="banded") for n, c in test_launches.STACKED.items()}


@pytest.mark.parametrize(
    ("path", "case"), [row for row in on_all_paths(CASES, cpu=False) if row.values[0] in REPAIRED]
)
def test_geometries(path, case):
    check_against_general(path, case.step, case.operands(integers=True))


@pytest.mark.parametrize(
    ("path", "case"), [row for row in on_all_paths(TYPICAL, cpu=False) if row.values[0] in REPAIRED]
)
def test_infinities_of_one_sign(path, case):
    x, kernel, dy, regions = case.operands(integers=True)
    check_against_general(path, case.step, [abs(x) + 1, kernel, -abs(dy) - 1, regions])


def with_gradients(layer, x, kernel, bias):
    y, pull = jax.vjp(layer, x, kernel, bias)
    return y, pull(y)  # so that cotangents are spoiled too


def operands_of(case):
    x, kernel, *_ = case.operands(integers=True)
    return [x, kernel, case.values(case.out_shape[-1:], 8, integers=True)]


@pytest.mark.parametrize(
    ("path", "name", "options"),
    [
        on_path(path, name, options, name=f"{name}-{'-'.join(options)}")
        for path, name, options in [
            ("diagonal", "5x5-cropped", {"activation": "silu"}),
            ("diagonal", "7x7-no-labels", {"activation": "relu"}),
            ("diagonal", "5x5-cropped", {"normalize": "count", "empty_value": np.nan}),
            ("gemm", "groups-of-4-cells", {"normalize": "weight", "empty_value": np.nan}),
            ("gemm", "groups-of-4", {"activation": "relu"}),
            ("wide", "dense-72", {"normalize": "count"}),
            ("stem", "dense-stem-7x7", {"normalize": "count"}),
        ]
    ],
)
def test_epilogues(path, name, options):
    case = GEOMETRY[name].but(dtype="bfloat16")

    def step_on(path):
        conv = partial(case.conv, path, regions=case.regions(), **options)
        return partial(with_gradients, lambda x, kernel, bias: conv(x, abs(kernel) + 1, bias=bias))

    def compare(result, wanted):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(result, wanted, atol=0.03 * scale)

    x, *parameters = operands_of(case)
    check_against_general(path, step_on, [x / 16, *parameters], 1, compare)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(
    ("path", "case", "window"),
    [
        on_path("stem", test_stem.TYPICAL, 2),
        on_path("gemm", test_fused_gradients.SMALL, 2, name="2"),
        on_path("gemm", GEOMETRY["groups-of-4"].on("wide"), (2, 4), name="2x4"),
    ],
)
def test_pools(path, case, window, kind):
    def layer_on(path):
        options = {"pool_window": window, "pool": kind, "activation": "relu"} | case.options(path)
        return lambda x, kernel, bias: rr.conv_pool(x, kernel, bias=bias, **options)

    check_against_general(path, layer_on, operands_of(case))
    if kind == "max":
        # The forward pass now writes winners. Those of a NaN may be any, so only dy is spoiled.
        def step_on(path):
            return lambda dy, *operands: jax.vjp(layer_on(path), *operands)[1](dy)[1]

        dy = case.values(jax.eval_shape(layer_on(path), *operands_of(case)).shape, 9, True)
        check_against_general(path, step_on, [dy, *operands_of(case)], 1)


@pytest.mark.parametrize(
    ("path", "name"), [on_path("gemm", "grouped"), on_path("diagonal", "5x5-cropped")]
)
def test_gradients_by_example(path, name):
    case = GEOMETRY[name].but(dtype="float16")

    def step_on(path):
        one = lambda x, kernel, dy, regions: case.step(path)(x[None], kernel, dy[None], regions)
        return jax.vmap(one, (0, None, 0, 0))

    check_against_general(path, step_on, case.operands(integers=True))


@needs_gpu
def test_calls_in_one_program_repair_their_own_results():
    """XLA may run them at once. There are more of them than slots for their reports."""
    case = TYPICAL["5x5"].but(dtype="float16")
    x, kernel, dy, regions = case.operands(integers=True)
    inputs = [x, *spoiled(x)] * 6

    def steps(path):
        return jax.jit(lambda inputs: [case.step(path)(x, kernel, dy, regions) for x in inputs])

    assert_trees_close(steps("diagonal")(inputs), steps("general")(inputs))
