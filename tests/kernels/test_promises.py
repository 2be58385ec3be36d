"""Isolation and determinism, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.operations import test_mixer
from tests.support.cases import GEOMETRY, TYPICAL, Case, in_types, on_all_paths
from tests.support.checks import check_infinities
from tests.support.paths import (
    compile_on,
    cpu_paths,
    implementation,
    on_path,
    run_on,
    skip_normalize_on,
)
from tests.support.reference import ACTIVATIONS
from tests.support.tolerance import assert_same_bits

_CASES = in_types(
    TYPICAL | {name: GEOMETRY[name] for name in ("13x13", "dense-stem-7x7")}, "float32", "bfloat16"
)


def poisoned(values, where, poison):
    return np.where(where[..., None], np.array(poison, values.dtype), values)


def check_isolation(path, case, activation, regions):
    """Returns the other regions' outputs. Large values activate to zeros of both signs."""
    x, kernel, dy, _ = case.operands()
    x = x * np.array(32, x.dtype)
    inputs, outputs = regions == 0, case.reference.propagate(regions) == 0

    def step(x, dy):
        conv = lambda x: case.conv(path, x, kernel, regions, activation=activation)
        # Under a gradient an activation may leave the kernel, so y is also computed alone.
        return conv(x), *case.step(path, activation=activation)(x, kernel, dy, regions)[:2]

    step = compile_on(path, step, x, dy)
    clean = jax.device_get(step(x, dy))
    for poison in (np.nan, np.inf, jnp.finfo(x.dtype).max / 4):
        results = jax.device_get(step(poisoned(x, inputs, poison), poisoned(dy, outputs, poison)))
        for result, wanted, spoiled in zip(results, clean, (outputs, outputs, inputs), strict=True):
            assert_same_bits(result[~spoiled], wanted[~spoiled])
        assert not np.array_equal(results[0], clean[0])
    return np.float32(clean[0][~outputs])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("path", "case"), on_all_paths(_CASES))
def test_a_region_changes_no_bit_of_another(path, case, activation):
    check_isolation(path, case, activation, case.regions())


@pytest.mark.parametrize(
    ("path", "case"),
    on_all_paths({"15x15": Case((1, 48, 32, 6), (15, 15), "pixel banded strip", dtype="bfloat16")}),
)
def test_repairing_one_region_keeps_the_negative_zeros_of_others(path, case):
    blocks = np.int32(np.indices(case.shape[:-1])[1:].T // 12 @ [3, 1]).T
    y = check_isolation(path, case, "hard_swish", blocks)
    assert ((y == 0) & np.signbit(y)).any()


@pytest.mark.parametrize(
    "options", [{}, {"activation": "sigmoid"}, {"normalize": "weight"}], ids=str
)
@pytest.mark.parametrize(("path", "case"), on_all_paths(_CASES))
def test_nothing_under_the_pad_label_reaches_a_result(path, case, options):
    if "normalize" in options:
        skip_normalize_on(path)
    case = case.but(pad_label=0)
    x, kernel, dy, regions = case.operands()
    inputs, outputs = regions == 0, case.reference.propagate(regions) == 0

    def step(x, dy):
        conv = lambda x, kernel, bias: case.conv(path, x, kernel, regions, bias=bias, **options)
        y, pull = jax.vjp(conv, x, kernel, case.values(dy.shape[-1:], 8))
        return (y, *pull(dy))

    step = compile_on(path, step, x, dy, helpers="normalize" in options)
    results = step(poisoned(x, inputs, np.nan), poisoned(dy, outputs, np.nan))
    for result, clean in zip(results, step(x, dy), strict=True):
        assert np.isfinite(np.float32(result)).all()
        assert_same_bits(result, clean)
    assert not np.float32(results[0])[outputs].any()
    assert not np.float32(results[1])[inputs].any()


@pytest.mark.parametrize(("path", "case"), on_all_paths(TYPICAL))
def test_no_cotangent_passes_a_closed_relu(path, case):
    x, kernel, dy, regions = case.operands(integers=True)
    closed = case.reference.products(x, kernel, regions=regions)[0] <= 0
    step = compile_on(path, case.step(path, activation="relu"), x, kernel, dy, regions)
    results = step(x, kernel, np.where(closed, np.nan, dy), regions)
    wanted = case.reference.products(x, kernel, np.where(closed, 0, dy), regions)
    for gradient, sums in zip(results[1:], wanted[1:], strict=True):
        np.testing.assert_array_equal(gradient, sums)


_SKIPPING = _CASES | {
    name: GEOMETRY[name]
    for name in ("3x3-no-labels", "3x3-stride-2", "7x7-no-labels", "1d-dilated")
}


@pytest.mark.parametrize(("path", "case"), on_all_paths(_SKIPPING))
@pytest.mark.by_value
def test_infinities_reach_only_what_their_taps_touch(path, case):
    """A skipped tap that were multiplied by zero instead would spread NaN."""
    check_infinities(compile_on(path, case.step(path), *case.operands()), case)


@pytest.mark.parametrize(
    ("path", "case"),
    on_all_paths({"1d": Case((1, 8, 4), (4,), TYPICAL["1d"].tuned, padding="CAUSAL")}),
)
def test_packed_documents_equal_separate_calls(path, case):
    x, kernel, _, _ = case.operands(integers=True)
    regions = np.repeat([0, 1, 2], [5, 1, 2])[None]
    packed = run_on(path, lambda x: case.conv(path, x, kernel, regions), x)
    separate = [case.conv(path, part, kernel, None) for part in np.split(x, [5, 6], axis=1)]
    np.testing.assert_array_equal(packed, np.concatenate(separate, axis=1))


def check_repeats(path, step, *operands):
    operands = jax.device_put(operands)
    step = compile_on(path, step, *operands, optimized=True)
    first = step(*operands)
    for _ in range(20):
        jax.tree.map(assert_same_bits, step(*operands), first)


_LARGE = {
    "3x3": TYPICAL["3x3"].but(shape=(8, 40, 40, 64)).without("stencil", "pixel"),
    "7x7": TYPICAL["7x7"].but(shape=(8, 40, 40, 16), dtype="bfloat16").without("pixel"),
    "1d": TYPICAL["1d"].but(shape=(4, 4096, 512)).without("pixel"),
    "1d-long": Case((4, 4096, 256), (65,), "toeplitz", dtype="bfloat16", only_tuned=True),
    "5x5": TYPICAL["5x5"].but(shape=(8, 40, 40, 64)),
    "rgb": Case((4, 200, 300, 3), (7, 7), "stencil pixel", labels="cells", only_tuned=True),
    "grey": Case((4, 200, 300, 1), (5, 5), "stencil", labels="cells", only_tuned=True),
    "first-layer": GEOMETRY["dense-stem-7x7"].but(shape=(4, 200, 300, 3), only_tuned=True),
    "groups-of-8": TYPICAL["groups-of-8"].but(shape=(8, 40, 40, 64), groups=8, dtype="bfloat16"),
    "dense": TYPICAL["groups-of-8"].but(shape=(8, 40, 40, 64), groups=1),
}


@pytest.mark.parametrize(("path", "case"), on_all_paths(_LARGE))
@pytest.mark.by_value
def test_repeated_calls_give_the_same_bits(path, case):
    check_repeats(path, case.step(path), *case.operands())


@pytest.mark.parametrize("path", [on_path(path) for path in ("mixer", *cpu_paths("mixer"))])
def test_repeated_mixers_give_the_same_bits(path):
    options, values, dy = test_mixer.problem("slices", 4, 1024, 512)
    options |= {"regions": np.arange(1024) // 100, "implementation": implementation(path)}
    check_repeats(path, test_mixer.gradients_of(rr.causal_conv1d, **options), values, dy)
