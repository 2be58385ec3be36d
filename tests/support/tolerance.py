"""The one place that says how far a result may be from the reference."""

import jax
import jax.numpy as jnp
import numpy as np


def assert_close(actual, expected, magnitude, terms, roundings=1, tf32=False):
    """Bounds each element by its own rounding errors.

    ``magnitude`` is the same sum over absolute values and ``terms`` its length: accumulation errors
    grow like the root of the length. One rounding to the result's type is relative to the result.
    Further ``roundings``, of intermediate values, are relative to the magnitude. So is
    the error of ``tf32``, which may cut both factors to 10 fraction bits. A value that is not
    finite must be matched exactly, and widens no bound.
    """
    info = jnp.finfo(actual.dtype)
    unit = float(info.eps) / 2
    accumulator_unit = min(unit, 2.0**-24)
    units = unit * (roundings - 1) + accumulator_unit * (4 + 2 * np.sqrt(terms)) + tf32 * 2.0**-9
    magnitude = np.where(np.isfinite(magnitude), magnitude, 0)
    bound = unit * np.abs(expected) + units * magnitude + float(info.smallest_subnormal)
    assert actual.shape == expected.shape
    actual, is_finite = np.asarray(actual, np.float64), np.isfinite(expected)
    error = np.abs(actual - np.where(is_finite, expected, 0))
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    bad = ~np.where(is_finite, error <= bound, is_same)
    assert not bad.any(), (
        f"{bad.sum()} of {bad.size} elements are off, the first at {np.argwhere(bad)[0]} by "
        f"{error[bad][0]:.3g} (allowed: {bound[bad][0]:.3g})"
    )


def coarse_tolerance(result):
    """For a chain of operations, relative to the largest finite element."""
    return max(2e-5, 8 * float(jnp.finfo(result.dtype).eps))


def assert_trees_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        if jnp.issubdtype(a.dtype, jnp.floating):
            a, b, unit = np.asarray(a, np.float64), np.asarray(b, np.float64), coarse_tolerance(a)
            np.testing.assert_allclose(a, b, atol=unit * np.abs(b[np.isfinite(b)]).max(initial=1))
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    bits = f"u{actual.dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
