"""The XLA path's forms of a sum over taps, of which each platform runs only some."""

import jax
import numpy as np
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends import xla_forms
from tests.support.paths import cuda_text

CALLS = {
    "grouped": {"feature_group_count": 2},
    "pad-label": {"pad_label": 0},
    "one-sided": {"padding": [(2, 0), (0, 2)]},
    "dilated-past-the-image": {"kernel_dilation": (2, 9)},
}


def lower(options):
    """The result and the gradient of x, with NaN in one pixel and infinite corner weights."""
    rng = np.random.default_rng(0)
    x, dy = np.float32(rng.integers(-3, 4, (2, 2, 5, 6, 4)))
    kernel = np.float32(rng.integers(-3, 4, (3, 3, 4 // options.get("feature_group_count", 1), 4)))
    x[0, 2, 2] = dy[1, 2, 2] = np.nan
    kernel[0, 0] = kernel[2, 2] = np.inf

    def step(x, dy, kernel, regions):
        conv = lambda x: rr.region_conv(x, kernel, regions, implementation="xla", **options)
        y, pull = jax.vjp(conv, x)
        return y, *pull(dy)

    operands = x, dy, kernel, rng.integers(0, 3, x.shape[:-1])
    return jax.jit(step).lower(*operands), operands


@pytest.mark.parametrize("options", CALLS.values(), ids=CALLS)
def test_the_forms_skip_the_same_taps(options, monkeypatch):
    programs, results = set(), []
    for form in ("taps", "loop", "products", "planes"):
        monkeypatch.setattr(xla_forms, "forms", lambda *_, form=form: [form])
        lowered, operands = lower(options)
        programs.add(lowered.as_text())
        results.append(lowered.compile()(*operands))
    assert len(programs) == 4
    assert all(np.isfinite(result).mean() > 0.25 for result in results[0])
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])


def test_the_input_gradient_of_a_float32_multiplier_never_takes_tf32():
    kernel = np.ones((3, 3, 1, 8), np.float32)
    conv = lambda x: rr.grouped_conv(x, kernel, feature_group_count=2, implementation="xla").sum()
    text = cuda_text(jax.grad(conv), np.ones((1, 5, 5, 2), np.float32))
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
