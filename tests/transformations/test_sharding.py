"""Every operation on 8 CPU devices: its values, its gradients and its compiled program."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from tests.support.checks import value_and_gradients
from tests.support.meshes import (
    MESH_TYPES,
    call,
    check,
    collectives,
    inpainted,
    make_mesh,
    on_one_device,
    operands,
    place,
    quantized,
    step_of,
)
from tests.support.tolerance import assert_trees_close

SPLITS = {"batch": (("a", "b"), None), "groups": (None, ("b", "a")), "both": ("b", "a")}


def streamed(x, kernel, regions, **options):
    # Slices of the operands are sharded as they are.
    state = rr.CausalState(x[:, :3] * 0, regions[:, :3] * 0, regions[:, :3] < 0)
    first, state = rr.causal_conv_step(state, x[:, :4], kernel, regions[:, :4], **options)
    second, _ = rr.causal_conv_step(state, x[:, 4:], kernel, regions[:, 4:], **options)
    return jnp.concatenate([first, second], 1)


_1D = {"spatial": (9,), "window": (4,)}
OPERATIONS = {
    "depthwise": (call(rr.region_conv, activation="gelu"), operands("regions bias residual")),
    "kept-sums": (call(rr.region_conv, activation="silu"), operands("regions bias")),
    "packed": (
        call(rr.region_conv, padding="CAUSAL", activation="silu", pad_label=0),
        operands("regions bias", **_1D),
    ),
    "normalized": (call(rr.region_conv, normalize="count", strides=2), operands("regions")),
    "grouped": (
        call(rr.grouped_conv, activation="relu", padding="CIRCULAR"),
        operands("bias", width=2, groups=16),
    ),
    "masked": (call(rr.masked_conv), operands("mask bias", width=2, groups=16)),
    "partial": (
        call(inpainted, padding_mode=("edge", "symmetric")),
        operands("mask bias", width=2, groups=16),
    ),
    "max-pool": (
        call(rr.conv_pool, pool_window=2, activation="relu"),
        operands("bias", width=2, groups=16),
    ),
    "avg-pool": (call(rr.conv_pool, pool_window=3, pool_strides=2, pool="avg"), operands("")),
    "int8": (call(quantized), operands("bias", width=2, groups=16)),
    "mixer": (
        lambda a: rr.causal_conv1d(**a, out_gate=slice(None), pad_label=0),
        operands("regions bias", **_1D),
    ),
    "streamed": (call(streamed), operands("regions", **_1D)),
}


def specs_of(arrays, batch, groups):
    def spec(name, rank):
        first = None if name in ("kernel", "bias") else batch
        if name in ("regions", "mask"):
            return P(first, *[None] * (rank - 1))
        return P(groups) if name == "bias" else P(first, *[None] * (rank - 2), groups)

    return {name: spec(name, array.ndim) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("types", "split"),
    [("auto", "batch"), ("auto", "groups"), ("auto", "both"), ("explicit", "both")],
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_batch_and_groups_are_split(name, types, split):
    conv, arrays = OPERATIONS[name]
    step, mesh = step_of(conv), make_mesh(MESH_TYPES[types])
    specs, wanted = specs_of(arrays, *SPLITS[split]), on_one_device(step, arrays)
    with jax.set_mesh(mesh) if types == "explicit" else contextlib.nullcontext():
        allowed = () if split == "groups" else ("all-reduce",)
        (y, gradients), text = check(step, place(mesh, arrays, specs), wanted, allowed)
    if split == "batch" and name in ("mixer", "streamed"):
        assert (native.MIXER_TARGET in text) == (native.cpu is not None)
    for role, result in (gradients | {"x": y}).items():
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, specs[role]), result.ndim)


@pytest.mark.parametrize("name", OPERATIONS)
def test_shard_map(name):
    conv, arrays = OPERATIONS[name]
    mesh, specs = make_mesh(), specs_of(arrays, *SPLITS["both"])
    manual = jax.shard_map(conv, mesh=mesh, in_specs=(specs,), out_specs=specs["x"])
    check(step_of(manual), place(mesh, arrays, specs), on_one_device(step_of(conv), arrays))


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["depthwise", "grouped", "max-pool"])
def test_the_xla_path_is_split_too(name, types):
    conv, arrays = OPERATIONS[name]
    step, mesh = step_of(partial(conv, implementation="xla")), make_mesh(MESH_TYPES[types])
    wanted = on_one_device(step, arrays)
    with jax.set_mesh(mesh):
        _, text = check(step, place(mesh, arrays, specs_of(arrays, *SPLITS["both"])), wanted)
    assert native.TARGET not in text


def by_example(conv):
    axes = lambda a: {name: None if name in ("kernel", "bias") else 0 for name in a}
    return lambda a: jax.vmap(step_of(conv), (axes(a),))(a)


def scanned(conv):
    layers = lambda a: jax.lax.scan(lambda x, _: (conv(a | {"x": x}), None), a["x"], length=2)[0]
    return step_of(layers)


def second_order(conv):
    return step_of(lambda a: value_and_gradients(conv, a)[1]["x"])


@pytest.mark.parametrize("types", MESH_TYPES)
@pytest.mark.parametrize("transform", [by_example, scanned, second_order])
def test_transformations(transform, types):
    conv, arrays = OPERATIONS["packed"]
    step, mesh = transform(conv), make_mesh(MESH_TYPES[types])
    wanted = on_one_device(step, arrays)
    with jax.set_mesh(mesh):
        check(step, place(mesh, arrays, specs_of(arrays, *SPLITS["both"])), wanted)


@pytest.mark.parametrize("types", MESH_TYPES)
def test_without_jit_or_a_mesh_context(types):
    conv, arrays = OPERATIONS["depthwise"]
    mesh, specs = make_mesh(MESH_TYPES[types]), specs_of(arrays, *SPLITS["both"])
    y = conv(place(mesh, arrays, specs))
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, specs["x"]), y.ndim)
    assert_trees_close(y, on_one_device(conv, arrays))


@pytest.mark.parametrize("batch", [6, 3])
def test_a_batch_that_does_not_divide_gives_the_right_kernel_gradient(batch):
    conv, arrays = OPERATIONS["depthwise"][0], operands("regions bias", batch=batch)
    mesh = make_mesh(shape=(1, 4))
    split = lambda a: jax.lax.with_sharding_constraint(a, NamedSharding(mesh, P("b")))
    step = step_of(lambda a: split(conv(a | {"x": split(a["x"])})))
    whole = jax.device_put(arrays, NamedSharding(mesh, P()))
    assert_trees_close(jax.jit(step)(whole), on_one_device(step_of(conv), arrays))


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (1, 7)])
def test_device_counts_that_are_not_powers_of_two(shape):
    conv, mesh = OPERATIONS["depthwise"][0], make_mesh(shape=shape)
    arrays = operands("regions bias", batch=2 * shape[1], groups=30)
    sharded = place(mesh, arrays, specs_of(arrays, "b", "a"))
    check(step_of(conv), sharded, on_one_device(step_of(conv), arrays))


def test_shardings_given_to_jit():
    conv, arrays = OPERATIONS["depthwise"]
    mesh, specs = make_mesh(), specs_of(arrays, *SPLITS["both"])
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    compiled = jax.jit(step_of(conv), in_shardings=(shardings,)).lower(arrays).compile()
    assert collectives(compiled.as_text()) == {"all-reduce"}
    assert_trees_close(compiled(arrays), on_one_device(step_of(conv), arrays))


def test_two_meshes_in_one_program():
    conv, arrays = OPERATIONS["depthwise"]
    sharded = place(make_mesh(), arrays, specs_of(arrays, "a", None))
    other = NamedSharding(make_mesh(shape=(4, 2)), P("a"))
    step = lambda a: jax.lax.with_sharding_constraint(conv(a), other)
    assert_trees_close(jax.jit(step, out_shardings=other)(sharded), on_one_device(conv, arrays))


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize(
    "specs",
    [
        {"x": P(None, "a"), "regions": P(None, "a")},
        {"x": P(None, None, None, ("a", "b"))},
        {"x": P("b"), "kernel": P(None, None, None, "b")},
        {"regions": P("b")},
    ],
    ids=["rows", "inside-a-group", "weights-over-the-batch-axis", "labels-alone"],
)
def test_other_layouts_give_right_results(specs, types):
    conv, arrays = call(rr.region_conv), operands("regions", width=4, groups=2)
    mesh, wanted = make_mesh(MESH_TYPES[types]), on_one_device(step_of(conv), arrays)
    with jax.set_mesh(mesh):
        sharded = place(mesh, arrays, dict.fromkeys(arrays, P()) | specs)
        assert_trees_close(jax.jit(step_of(conv))(sharded), wanted)


def channels_first(a):
    moved = a | {"x": jnp.moveaxis(a["x"], -1, 1)}
    numbers = ("NCHW", "HWIO", "NCHW")
    return rr.region_conv(**moved, feature_group_count=80, dimension_numbers=numbers)


def drop_in(a):
    numbers = ("NHWC", "HWIO", "NHWC")
    return rr.conv_general_dilated(a["x"], a["kernel"], (1, 1), "SAME", None, None, numbers, 80)


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize(
    "function",
    [
        channels_first,
        drop_in,
        lambda a: rr.conv1x1_matmul(a["x"][:, 0, 0], a["kernel"][0, :, 0], transpose_b=True),
        lambda a: rr.propagate_regions(a["regions"], (2, 3), strides=2, padding=3),
        lambda a: rr.propagate_mask(a["regions"], (3, 3), strides=2, padding="REFLECT"),
        lambda a: rr.regions_from_lengths(a["regions"], 12),
        lambda a: rr.regions_from_cumulative_lengths(
            a["regions"].cumsum(-1) - a["regions"][..., :1], 12
        ),
        lambda a: rr.regions_from_positions(a["regions"]),
    ],
)
def test_other_functions_keep_a_split_batch(function, types):
    arrays, mesh = operands("regions"), make_mesh(MESH_TYPES[types])
    wanted = on_one_device(function, arrays)
    with jax.set_mesh(mesh):
        y, _ = check(function, place(mesh, arrays, specs_of(arrays, "b", None)), wanted, ())
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, P("b")), y.ndim)
