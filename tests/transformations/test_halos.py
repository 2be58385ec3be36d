"""Spatial axes that are split over 8 CPU devices."""

import contextlib
import math
import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS, Inputs
from jax_rrconv._src.backends import native
from tests.support.checks import value_and_gradients
from tests.support.meshes import (
    MESH_TYPES,
    call,
    check,
    inpainted,
    make_mesh,
    on_one_device,
    operands,
    place,
    quantized,
    step_of,
)
from tests.support.paths import needs_cpu
from tests.support.tolerance import assert_trees_close

HALOS = ("collective-permute", "all-reduce")


def image(names, window=(3, 3), width=1):
    return operands(names, (8, 16), window, width, batch=2, groups=20 // width)


def sequence(names, window=4, length=64):
    return operands(names, (length,), (window,), batch=2, groups=20)


def drop_in(a):
    numbers = ("NHWC", "HWIO", "NHWC")
    return rr.conv_general_dilated(a["x"], a["kernel"], (1, 2), "SAME", None, None, numbers, 20)


def transposed(a, **more):
    batch, height, width = a["regions"].shape
    labels = a["regions"][:, :, None, :, None] + np.zeros((1, 1, 2, 1, 2), np.int32)
    sharding = jax.typeof(a["regions"]).sharding
    sharding = sharding if sharding.mesh.explicit_axes else None
    labels = labels.reshape(batch, 2 * height, 2 * width, out_sharding=sharding)
    return call(rr.region_conv_transpose, strides=2)(a, out_regions=labels, **more)


OPERATIONS = {
    "depthwise": (call(rr.region_conv, activation="gelu"), image("regions bias residual", (3, 4))),
    "kept-sums": (call(rr.region_conv, activation="silu"), image("regions bias")),
    "packed": (
        call(rr.region_conv, padding="CAUSAL", activation="silu", pad_label=0),
        sequence("regions bias"),
    ),
    "mixer": (
        lambda a, **more: rr.causal_conv1d(**a, in_gate=a["x"] ** 2, skip=slice(None), **more),
        sequence("regions bias"),
    ),
    "strided": (call(rr.region_conv, strides=2, kernel_dilation=(1, 2)), image("regions")),
    "cropped": (call(rr.region_conv, padding=((-1, 3), (3, -1))), image("regions")),
    "wider-than-a-shard": (call(rr.region_conv, kernel_dilation=3), sequence("regions", 13)),
    "wrapped": (
        call(rr.region_conv, padding="CIRCULAR", activation="relu"),
        image("regions bias", width=2),
    ),
    "mirrored": (
        call(rr.region_conv, padding_mode=("reflect", "symmetric")),
        image("regions", (3, 5)),
    ),
    "count": (call(rr.region_conv, normalize="count"), image("regions")),
    "masked": (call(rr.masked_conv), image("mask bias", width=2)),
    "partial": (call(inpainted, padding_mode=("edge", "zeros")), image("mask bias", width=2)),
    "dense": (call(rr.grouped_conv), image("bias", width=20)),
    "max-pool": (call(rr.conv_pool, pool_window=2, activation="relu"), image("bias", width=2)),
    "overlapping-pool": (
        call(rr.conv_pool, pool_window=3, pool_strides=2, pool_padding="SAME", pool="avg"),
        image(""),
    ),
    "transposed": (transposed, image("regions bias", (4, 3))),
    "region-pool": (
        lambda a, **more: rr.region_pool(
            a["x"], a["regions"], pool_window=3, pool_strides=2, pool_padding="SAME", **more
        ),
        image("regions"),
    ),
    "int8": (call(quantized), image("bias", width=2)),
    "drop-in": (drop_in, image("")),
}


def names_of(arrays):
    """An image is split along both axes, and a sequence over the whole mesh."""
    return ("a", "b") if arrays["x"].ndim == 4 else (("a", "b"),)


def specs_of(arrays):
    shared = ("kernel", "bias")
    return {name: P() if name in shared else P(None, *names_of(arrays)) for name in arrays}


def largest_halo(text):
    shapes = re.findall(r"= \(?\w+\[([\d,]+)\]\S* collective-permute", text)
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def check_split(conv, arrays, types, wanted_from=None):
    mesh, specs = make_mesh(MESH_TYPES[types]), specs_of(arrays)
    wanted = on_one_device(step_of(wanted_from or conv), arrays)
    with jax.set_mesh(mesh) if types == "explicit" else contextlib.nullcontext():
        (y, gradients), text = check(step_of(conv), place(mesh, arrays, specs), wanted, HALOS)
    for role, result in [("x", y), *gradients.items()]:
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, specs[role]), result.ndim)
    return text


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_only_halos_are_exchanged(name, types):
    check_split(*OPERATIONS[name], types)


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["depthwise", "packed", "strided"])
def test_the_xla_path_exchanges_halos_by_itself(name, types):
    conv, arrays = OPERATIONS[name]
    assert "custom-call" not in check_split(partial(conv, implementation="xla"), arrays, types)


@pytest.mark.parametrize(
    "name", [n for n in OPERATIONS if n not in ("overlapping-pool", "drop-in")]
)
def test_spatial_axis_names(name):
    conv, arrays = OPERATIONS[name]
    specs, local = specs_of(arrays), partial(conv, spatial_axis_names=names_of(arrays))
    manual = jax.shard_map(local, mesh=make_mesh(), in_specs=(specs,), out_specs=specs["x"])
    check_split(manual, arrays, "auto", wanted_from=conv)


def test_the_gradient_of_a_copied_padding_beside_a_split_axis_has_no_scatter():
    """A GPU adds up the terms of a scatter in no fixed order."""
    mesh, spec = make_mesh(), P(None, make_mesh().axis_names[-1])
    conv = partial(rr.grouped_conv, kernel=np.ones((5, 5, 1, 8), "float32"), feature_group_count=8)
    local = partial(conv, padding_mode="edge", spatial_axis_names=(spec[1], None))
    manual = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)
    gradient = jax.jit(jax.grad(lambda x: manual(x).sum()))
    assert "stablehlo.scatter" not in gradient.lower(np.ones((1, 32, 8, 8), "float32")).as_text()


def test_a_halo_is_what_the_window_reaches_and_memory_falls_with_the_split():
    conv, arrays = OPERATIONS["packed"][0], sequence("regions bias", length=4096)

    def compiled(devices):
        sharded = place(make_mesh(shape=(1, devices)), arrays, specs_of(arrays))
        return jax.jit(step_of(conv)).lower(sharded).compile()

    def memory(program):
        used = program.memory_analysis()
        return used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes

    halves, eighths = compiled(2), compiled(8)
    assert largest_halo(eighths.as_text()) == arrays["x"][:, :3].size
    assert memory(eighths) < 1.1 * memory(halves) / 4


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize(
    "options",
    [{"padding": "VALID"}, {"strides": 16}, {"padding_mode": "reflect", "kernel_dilation": 9}],
    ids=["valid", "fewer-outputs-than-shards", "mirrored-past-a-shard"],
)
def test_a_split_that_does_not_line_up_gives_right_results(options, types):
    step, arrays = step_of(call(rr.region_conv, **options)), sequence("regions")
    mesh, wanted = make_mesh(MESH_TYPES[types]), on_one_device(step, arrays)
    with jax.set_mesh(mesh):
        assert_trees_close(jax.jit(step)(place(mesh, arrays, specs_of(arrays))), wanted)


@pytest.mark.parametrize(
    "function",
    [
        call(rr.region_conv, strides=(2, 1), kernel_dilation=(1, 17), implementation="xla"),
        lambda a: rr.region_pool(
            a["x"], a["regions"], pool_window=(1, 31), pool_strides=(2, 1), pool_padding="SAME"
        ),
    ],
    ids=["convolution", "pool"],
)
def test_a_stride_on_one_split_axis_and_a_wide_window_on_the_other(function):
    """XLA would split these gradients wrongly if they held interior padding."""
    step, arrays = step_of(function), image("regions", (2, 3))
    sharded = place(make_mesh(), arrays, specs_of(arrays))
    assert_trees_close(jax.jit(step)(sharded), on_one_device(step, arrays))
    assert not re.search(r"interior = \[[0, ]*[1-9]", jax.jit(step).lower(sharded).as_text())


def test_a_split_batch_of_single_outputs():
    step, arrays = step_of(call(rr.region_conv, strides=(8, 16))), image("regions")
    specs = {name: P() if name == "kernel" else P("a") for name in arrays}
    check(step, place(make_mesh(), arrays, specs), on_one_device(step, arrays))


def test_nan_crosses_no_boundary_between_shards():
    conv, arrays = OPERATIONS["packed"]
    arrays = arrays | {"regions": np.arange(128, dtype=np.int32).reshape(2, 64) // 8}
    poisoned = (arrays["regions"] % 2 == 0)[..., None]  # every other shard, and the pad label
    step, mesh = jax.jit(step_of(conv)), make_mesh()
    clean, dirty = (
        step(place(mesh, arrays | {"x": x}, specs_of(arrays)))
        for x in (arrays["x"], np.where(poisoned, np.nan, arrays["x"]))
    )
    for a, b in ((clean[0], dirty[0]), (clean[1]["x"], dirty[1]["x"])):
        np.testing.assert_array_equal(np.where(poisoned, 0, a), np.where(poisoned, 0, b))


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize("propagate", [rr.propagate_regions, rr.propagate_mask])
def test_propagated_labels_stay_split(propagate, types):
    function = lambda a: propagate(a["regions"], (3, 3), strides=2)
    arrays, mesh = image("regions"), make_mesh(MESH_TYPES[types])
    wanted = on_one_device(function, arrays)
    with jax.set_mesh(mesh):
        y, _ = check(function, place(mesh, arrays, specs_of(arrays)), wanted, HALOS)
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "a", "b")), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spatial_axis_names": "a"}, "one entry for each of the 2 spatial axes"),
        ({"spatial_axis_names": ("a", "c")}, "manual axes of an enclosing shard_map"),
        ({"spatial_axis_names": ("a", "a")}, "must name different"),
        ({"padding": "VALID"}, "With 4 positions, stride 1 and padding .0, 0. it gives 2"),
        ({"strides": 3}, "shards that the stride divides"),
        ({"pool_window": 3}, "must stay within a shard"),
    ],
)
def test_bad_spatial_axis_names(options, message):
    arrays, options = image(""), {"spatial_axis_names": ("a", "b"), "pool_window": 1} | options
    specs, conv = specs_of(arrays), call(rr.conv_pool, **options)
    manual = jax.shard_map(conv, mesh=make_mesh(), in_specs=(specs,), out_specs=specs["x"])
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(manual, arrays)


def tpu_text(function, arrays):
    return jax.jit(function).trace(arrays).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_tpu_gets_no_custom_call(name):
    conv, arrays = OPERATIONS[name]
    specs = {name: P("a") if name in ("kernel", "bias") else P("a", None, "b") for name in arrays}
    stacked = place(make_mesh(), {name: np.stack([a, a]) for name, a in arrays.items()}, specs)
    text = tpu_text(jax.vmap(step_of(conv)), stacked)
    assert "num_partitions = 8" in text and "custom_call" not in text


def test_a_short_window_is_no_larger_than_one_written_by_hand():
    workload = WORKLOADS["packed"]

    def text(name):
        conv = lambda a: CONTENDERS[name].forward(workload, Inputs(**a))
        arrays = jax.eval_shape(workload.inputs)._asdict()
        del arrays["mlp"], arrays["residual"]
        with jax.numpy_rank_promotion("allow"):
            return tpu_text(partial(value_and_gradients, conv), arrays)

    ours, theirs = text("ours"), text("shifted")
    assert "while" not in ours and "dynamic_slice" not in ours
    assert ours.count("\n") <= theirs.count("\n")


def test_a_long_window_on_the_xla_path_keeps_a_split_batch():
    conv, arrays = call(rr.region_conv, implementation="xla"), sequence("regions", 40)
    specs = {name: P() if name == "kernel" else P("a") for name in arrays}
    check(step_of(conv), place(make_mesh(), arrays, specs), on_one_device(step_of(conv), arrays))


@needs_cpu
@pytest.mark.parametrize("types", ["auto", "explicit"])
def test_the_kernels_of_a_mixer_read_its_halo(types):
    conv, arrays = OPERATIONS["mixer"][0], operands("regions bias", (64,), (4,), batch=2, groups=64)
    text = check_split(conv, arrays, types, partial(conv, implementation="xla"))
    assert native.MIXER_TARGET in text and native.TARGET not in text
