"""Random problems on every path. RRCONV_CASES sets how many, and RRCONV_SEED which."""

import itertools
import math
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_rrconv as rr
from tests.support import reference, strategies
from tests.support.cases import only_units
from tests.support.paths import ON_GPU, RUNS_WIDE, compile_on
from tests.support.sampling import EXHAUSTIVE
from tests.support.tolerance import assert_close, assert_same_bits

DEPTHWISE_FAMILIES = (
    "stencil",
    "pixel",
    "sequence",
    "toeplitz",
    "tiny",
    "small",
    "diagonal",
    "banded",
    "strip",
)
FAMILIES = (*DEPTHWISE_FAMILIES, "stem", "wide", "gemm", "general")
NEED_SEVERAL_CHANNELS = ("toeplitz", "tiny", "small", "diagonal", "banded")
CASES = int(os.environ.get("RRCONV_CASES", 110 if EXHAUSTIVE else 22))
SEED = int(os.environ.get("RRCONV_SEED", 0))
# Runs are short so that workers can share them, and because compiled programs pile up in one.
RUNS = math.ceil(CASES / len(FAMILIES) / 25)
CASES_PER_RUN = math.ceil(CASES / len(FAMILIES) / RUNS)


def for_random_data(check, salt, count):
    settings = hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],  # shrinking would compile hundreds of programs
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(f"{SEED} {salt}")(settings(hypothesis.given(st.data())(check)))()
    jax.clear_caches()


def draw_path(data, family, case):
    """Mostly the family, or on a CPU its counterpart in any instruction set; otherwise XLA."""
    family = "gemm" if family == "wide" and not RUNS_WIDE else family
    # XLA's programs take five times as long to compile for a GPU, and a CPU tests them too.
    native = [family] * 24 if ON_GPU else case.cpu_paths(every_set=True)
    return data.draw(st.sampled_from([*native, "xla"]), label="path")


def make_step(path, case, numbers, masked, activation):
    """A function of channels-last arrays that gives y, dx, dkernel and dbias."""
    spatial = "XYZ"[: len(case.window)]
    values, weights = f"N{spatial}C", f"{spatial}IO"
    move = lambda a, old, new: jnp.transpose(a, [old.index(axis) for axis in new])

    def step(x, kernel, bias, dy, labels):
        def conv(x, kernel, bias):
            options = {"bias": bias, "activation": activation, "dimension_numbers": numbers}
            if numbers is not None:
                x, kernel = move(x, values, numbers[0]), move(kernel, weights, numbers[1])
            if masked:
                y = rr.masked_conv(x, kernel, labels, **case.options(path), **options)
            else:
                y = case.conv(path, x, kernel, labels, **options)
            return y if numbers is None else move(y, numbers[2], values)

        y, pull = jax.vjp(conv, x, kernel, bias)
        return y, *pull(dy)

    return step


def check_problem(data, family):
    case = data.draw(strategies.cases(family), label="case")
    path = draw_path(data, family, case)
    numbers = data.draw(st.none() | strategies.layouts(len(case.window)), label="dimension_numbers")
    if path in NEED_SEVERAL_CHANNELS and case.groups <= 16:
        numbers = None  # so few would run as planes of one channel, if they came first
    masked = case.labels is None and data.draw(st.booleans(), label="masked")
    biased = data.draw(st.booleans(), label="biased")
    activation = data.draw(st.sampled_from([None, "relu"]), label="activation")

    regions, live = case.regions(), np.ones(case.out_shape[:-1], bool)
    if masked:
        live = case.rng(9).random(live.shape) < data.draw(st.sampled_from([0.3, 0.02, 1, 0]))
    elif regions is not None:
        live = case.reference.propagate(regions) != case.pad_label
    labels, live = live if masked else regions, live[..., None]

    def operands(integers):
        x, kernel, dy, _ = case.operands(integers)
        if integers:
            x, kernel, dy = map(only_units, (x, kernel, dy))
        return x, kernel, case.values(dy.shape[-1:], 8, integers) if biased else None, dy

    def expected(x, kernel, bias, dy, passes):
        """``passes`` is where the activation is the identity."""
        dz = np.float64(dy) * (live & passes)
        z, dx, dkernel = case.reference.products(x, kernel, dz, regions, pad_label=case.pad_label)
        y = (z + (np.float64(bias) if biased else 0)) * live
        return y, dx, dkernel, dz.reshape(-1, dz.shape[-1]).sum(0)

    step = compile_on(
        path, make_step(path, case, numbers, masked, activation), *operands(True), labels
    )

    def run(*arrays):
        results = jax.device_get(step(*arrays, labels))
        return results[: 3 + biased], np.float32(results[0]) > 0 if activation else True

    # Small integers are exact.
    results, passes = run(*operands(True))
    y, *gradients = expected(*operands(True), passes)
    for result, wanted in zip(
        results, [reference.ACTIVATIONS[activation](y), *gradients], strict=False
    ):
        np.testing.assert_array_equal(result, wanted.astype(case.dtype), strict=True)

    # Other values are within their rounding errors.
    x, kernel, bias, dy = arrays = operands(False)
    results, passes = run(*arrays)
    y, *gradients = expected(*arrays, passes)
    magnitudes = expected(*jax.tree.map(abs, arrays), passes)
    terms = max(kernel.size // case.groups, dy[..., 0].size)
    # The gradient of a padding that copies adds up the rounded gradients of the copies.
    copies = case.padding in ("CIRCULAR", "REFLECT")
    roundings = (2 if biased else 1, 16 if copies else 1, 1, 1)
    wanted = [reference.ACTIVATIONS[activation](y), *gradients]
    for result, sums, magnitude, count in zip(results, wanted, magnitudes, roundings, strict=False):
        assert_close(result, sums, magnitude, terms, count)

    # The three directions are adjoint. ReLU keeps that so, being linear along each ray.
    dot = lambda a, b: np.vdot(np.float64(a), np.float64(b))
    product = dot(results[0], dy) - (dot(results[3], bias) if biased else 0)
    slack = 8 * float(jnp.finfo(case.dtype).eps) * np.linalg.norm(magnitudes[0] * np.float64(dy))
    assert abs(dot(results[1], x) - product) <= slack
    assert abs(dot(results[2], kernel) - product) <= slack

    # A second call gives the same bits.
    if path != "xla" and not copies:
        jax.tree.map(assert_same_bits, run(*arrays)[0], results)

    # NaN in one region, or in a masked cotangent, changes no bit elsewhere.
    if labels is not None:
        inputs = np.zeros(x.shape[:-1], bool) if masked else regions == regions.flat[0]
        outputs = ~labels if masked else case.reference.propagate(inputs)
        poison = lambda a, where: np.where(where[..., None], a.dtype.type(np.nan), a)
        (y, dx, *_), _ = run(poison(x, inputs), kernel, bias, poison(dy, outputs))
        assert_same_bits(y[~outputs], results[0][~outputs])
        assert_same_bits(dx[~inputs], results[1][~inputs])


@pytest.mark.parametrize(("family", "run"), list(itertools.product(FAMILIES, range(RUNS))))
def test_random_problems(family, run):
    for_random_data(lambda data: check_problem(data, family), (family, run), CASES_PER_RUN)
