"""Channels-first images with few channels, which the kernels read where they lie."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jax_rrconv as rr
from tests.support.cases import Case
from tests.support.paths import cpu_paths, on_path, run_on
from tests.support.tolerance import assert_trees_close

CASES = {
    "3x3": Case((2, 9, 12, 3), (3, 3), "stencil pixel", pad_label=1),
    "strided": Case((3, 11, 21, 2), (5, 4), "pixel", strides=(2, 1), labels="cells"),
    "12-channels": Case((2, 32, 36, 12), (5, 5), "stencil", labels="cells"),
    "1d": Case((2, 90, 8), (9,), "pixel", labels=None),
    "3d": Case((2, 4, 5, 8, 4), (3, 3, 3), "stencil pixel"),
}
every_case = pytest.mark.parametrize(
    ("path", "case"),
    [
        on_path(path, case, name=name)
        for name, case in CASES.items()
        for path in (*case.tuned.split(), *cpu_paths("pixel"))
    ],
)


def make_step(path, case, channels_first, **options):
    spatial = "DHW"[-len(case.window) :]
    values = f"NC{spatial}" if channels_first else f"N{spatial}C"
    options["dimension_numbers"] = (values, f"{spatial}IO", values)

    def step(x, residual, dy, kernel, bias, regions):
        def conv(x, residual, kernel, bias):
            return case.conv(path, x, kernel, regions, bias=bias, residual=residual, **options)

        y, pull = jax.vjp(conv, x, residual, kernel, bias)
        dx, dresidual, *parameters = pull(dy)
        return (y, dx, -dresidual), parameters  # as it stands, it would be a copy of dy

    return step


def operands_of(case):
    x, kernel, dy, regions = case.operands()
    return (x, dy[::-1], dy), (abs(kernel), case.values(case.out_shape[-1:], 8), regions)


def to_first(arrays):
    return tuple(jnp.moveaxis(array, -1, 1) for array in arrays)


@pytest.mark.parametrize("normalize", [None, "count", "weight"])
@every_case
def test_values_and_gradients(path, case, normalize):
    (values, others), options = operands_of(case), {"normalize": normalize, "activation": "silu"}
    wanted, parameters = jax.jit(make_step("xla", case, False, **options))(*values, *others)
    step = make_step(path, case, True, **options)
    helpers = bool(normalize) and path != "pixel"
    results = run_on(path, step, *to_first(values), *others, helpers=helpers)
    assert_trees_close(results, (to_first(wanted), parameters))


@pytest.mark.parametrize("normalize", [None, "count", "weight"])
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 32, 36, 3), (5, 5), out_channels=12, pad_label=1),
        Case((2, 33, 35, 3), (3, 3), out_channels=6, labels=None, dtype="bfloat16"),
        Case((3, 41, 32, 1), (2, 4), out_channels=5, strides=(2, 1), labels="cells"),
        Case((2, 90, 2), (9,), out_channels=4),
    ],
    ids=["5x5", "bfloat16", "one-channel", "1d"],
)
def test_each_filter_of_a_multiplier_is_a_plane(case, normalize):
    (values, others), options = operands_of(case), {"normalize": normalize, "activation": "silu"}
    wide = jax.tree.map(lambda a: a if a.dtype == "int32" else a.astype("float32"), values + others)
    wanted, parameters = jax.jit(make_step("xla", case, False, **options))(*wide)
    step, operands = make_step(None, case, True, **options), (*to_first(values), *others)
    assert all("depthwise" in choice.problem for choice in rr.explain(step, *operands))
    assert_trees_close(jax.jit(step)(*operands), (to_first(wanted), parameters))


@every_case
def test_the_compiled_step_transposes_no_image(path, case):
    values, others = operands_of(case)
    program = jax.jit(make_step(path, case, True)).lower(*to_first(values), *others)
    assert "images_first" in program.as_text()
    moved = re.findall(r"f32\[([\d,]+)\]\S* (?:transpose|copy)\(", program.compile().as_text())
    assert all(math.prod(map(int, shape.split(","))) < values[2].size for shape in moved)
