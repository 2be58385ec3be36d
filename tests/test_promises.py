"""Isolation and determinism, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.cases import GEOMETRY, TYPICAL, Case, in_types, on_all_paths
from tests.paths import compile_on, run_on, skip_normalize_on
from tests.tolerance import assert_same_bits

_CASES = in_types(TYPICAL | {"13x13": GEOMETRY["13x13"]}, "float32", "bfloat16")


def poisoned(values, where, poison):
    return np.where(where[..., None], np.array(poison, values.dtype), values)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("path", "case"), on_all_paths(_CASES))
def test_a_region_changes_no_bit_of_another(path, case, activation):
    x, kernel, dy, regions = case.operands()
    inputs, outputs = regions == 0, case.reference.propagate(regions) == 0
    step = compile_on(path, case.step(path, activation=activation), x, kernel, dy, regions)
    y, dx, _ = step(x, kernel, dy, regions)
    for poison in (np.nan, np.inf, jnp.finfo(x.dtype).max / 4):
        y2, dx2, _ = step(
            poisoned(x, inputs, poison), kernel, poisoned(dy, outputs, poison), regions
        )
        assert_same_bits(np.asarray(y2)[~outputs], np.asarray(y)[~outputs])
        assert_same_bits(np.asarray(dx2)[~inputs], np.asarray(dx)[~inputs])
        assert not np.array_equal(y2, y)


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
def test_infinities_reach_only_what_their_taps_touch(path, case):
    """A skipped tap that were multiplied by zero instead would spread NaN."""
    *values, regions = case.operands()
    step = compile_on(path, case.step(path), *values, regions)
    for i in range(3):
        operands = [array.copy() for array in values]
        operands[i].flat[[0, operands[i].size // 2 + 1]] = np.inf
        with np.errstate(invalid="ignore"):
            expected = case.reference.products(*operands, regions)
        for result, wanted in zip(step(*operands, regions), expected, strict=True):
            np.testing.assert_array_equal(np.isfinite(np.float32(result)), np.isfinite(wanted))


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


_LARGE = {
    "3x3": TYPICAL["3x3"].but(shape=(8, 40, 40, 64)),
    "7x7": TYPICAL["7x7"].but(shape=(8, 40, 40, 16), dtype="bfloat16"),
    "1d": TYPICAL["1d"].but(shape=(4, 4096, 512)),
    "groups-of-8": TYPICAL["groups-of-8"].but(shape=(8, 40, 40, 64), groups=8, dtype="bfloat16"),
    "dense": TYPICAL["groups-of-8"].but(shape=(8, 40, 40, 64), groups=1),
}


@pytest.mark.parametrize(("path", "case"), on_all_paths(_LARGE))
def test_repeated_calls_give_the_same_bits(path, case):
    operands = jax.device_put(case.operands())
    step = compile_on(path, case.step(path), *operands)
    first = step(*operands)
    for _ in range(20):
        for result, wanted in zip(step(*operands), first, strict=True):
            assert_same_bits(result, wanted)
