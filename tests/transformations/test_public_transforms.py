"""Every transformation on every public function, in all of its operands at once.

Each is compared with what the function's own value and Jacobian imply. Other tests check those.
"""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jax_rrconv as rr
from tests.support.tolerance import assert_trees_close


def operands(names, salt=0, width=2):
    rng = np.random.default_rng(salt)
    shapes = {"x": (1, 4, 4), "kernel": (2, width, 4), "bias": (4,), "residual": (1, 4, 4)}
    shapes |= {"a": (2, 3), "b": (3, 2), "past": (1, 1, 4), "in_gate": (1, 4, 4)}
    shapes |= {"inp": (1, 2, 2, 3), "weight": (2, 1, 1, 1, 2), "packed": (1, 2, 1, 4)}
    draw = lambda name: (
        rng.standard_normal(shapes[name], np.float32)
        if name in shapes
        else rng.integers(2, size=(1, 2, 3) if name == "rin" else (1, 4), dtype=np.int32)
    )
    return {name: draw(name) for name in names.split()}


def with_groups(conv, **options):
    return lambda **a: conv(**a, feature_group_count=4 // a["kernel"].shape[1], **options)


def normalized(kernel, **a):
    return rr.region_conv(kernel=jnp.exp(kernel), **a, normalize="weight", feature_group_count=4)


def step(past, regions, **a):
    state = rr.CausalState(past, regions[:, :1], jnp.ones((1, 1), bool))
    y, state = with_groups(partial(rr.causal_conv_step, state))(**a, regions=regions)
    return jnp.append(y, state.values)


def serve(past, x, in_gate, **a):
    y, pool = rr.causal_conv1d_update(
        past, x[0], **a, slots=[0, -1], cumulative_lengths=[0, 3, 4], in_gate=in_gate[0]
    )
    return jnp.append(y, pool)


def transposed(regions, **a):
    conv = with_groups(rr.region_conv_transpose, strides=2, activation="silu")
    return conv(**a, regions=regions, out_regions=jnp.tile(regions, 2))


def drop_in(x, kernel, conv=rr.conv_general_dilated):
    return conv(x, kernel, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 2)


def megengine(inp, weight, rin):
    return rr.megengine.region_restricted_conv(inp, weight, rin, rin[..., 1:], groups=2)


def converters(weight, packed):
    m = rr.megengine
    moved = m.weight_from_kernel(m.kernel_from_weight(weight, "convolution"))
    return jnp.append(moved, m.to_nchw4(m.from_nchw4(packed)))


def quantized(x, kernel, bias):
    scales = {"x_scale": 0.1, "kernel_scale": 0.1, "out_scale": 0.5}
    x, kernel, bias = jnp.int8(9 * x), jnp.int8(9 * kernel), jnp.int32(99 * bias)
    return rr.quantized_conv(x, kernel, bias=bias, **scales, feature_group_count=2)


def pool(activation=None, **options):
    return with_groups(rr.conv_pool, pool_window=2, activation=activation, **options)


_WEIGHTS, _ALL = "x kernel bias", "x kernel bias residual"
# The names of the public functions that a call covers, the call, its operands and a group's width.
DIFFERENTIABLE = {
    "region_conv": (with_groups(rr.region_conv, activation="gelu"), f"{_ALL} regions", 1),
    "region_conv weight": (normalized, f"{_WEIGHTS} regions", 1),
    "grouped_conv": (with_groups(rr.grouped_conv, activation="relu"), _WEIGHTS, 2),
    "masked_conv": (with_groups(rr.masked_conv, activation="silu"), f"{_WEIGHTS} mask", 1),
    "partial_conv": (
        lambda **a: with_groups(rr.partial_conv, activation="gelu")(**a)[0],
        f"{_ALL} mask",
        2,
    ),
    "conv_pool": (pool(), _WEIGHTS, 2),
    "conv_pool residual": (pool("relu"), _ALL, 1),
    "conv_pool recomputed": (pool("gelu"), _WEIGHTS, 2),
    "conv_pool average": (pool("silu", pool="avg"), _WEIGHTS, 2),
    "conv_pool overlapping": (pool(pool_strides=1), _WEIGHTS, 2),
    "causal_conv_step": (step, f"{_WEIGHTS} past regions", 1),
    "causal_conv1d": (
        partial(rr.causal_conv1d, activation="silu", skip=slice(None), pad_label=0),
        f"{_WEIGHTS} in_gate regions",
        1,
    ),
    "causal_conv1d_update": (serve, f"{_WEIGHTS} past in_gate", 1),
    "region_conv_transpose": (transposed, f"{_WEIGHTS} regions", 2),
    "region_pool": (partial(rr.region_pool, pool_window=3, pool_padding="SAME"), "x regions", 1),
    "region_pool average": (partial(rr.region_pool, pool_window=2, pool="avg"), "x regions", 1),
    "accelerate": (
        rr.accelerate(partial(drop_in, conv=jax.lax.conv_general_dilated)),
        "x kernel",
        2,
    ),
    "region_reduce": (partial(rr.region_reduce, num_regions=3, reduction="max"), "x regions", 1),
    "region_broadcast": (lambda x, regions: rr.region_broadcast(x, regions), "x regions", 1),
    "region_norm": (partial(rr.region_norm, num_regions=2, groups=1), "x bias residual regions", 1),
    "region_reduce mean": (
        partial(rr.region_reduce, num_regions=3, reduction="mean"),
        "x regions",
        1,
    ),
    "region_conv center": (with_groups(rr.region_conv, boundary="center"), _ALL, 2),
    "conv1x1_matmul": (rr.conv1x1_matmul, "a b", 1),
    "conv_general_dilated": (drop_in, "x kernel", 2),
    "region_restricted_conv": (megengine, "inp weight rin", 1),
    "kernel_from_weight weight_from_kernel from_nchw4 to_nchw4": (converters, "weight packed", 1),
}
INTEGER = {
    "quantized_conv": (quantized, _WEIGHTS, 2),
    "propagate_mask": (partial(rr.propagate_mask, kernel_size=2, strides=2), "mask", 1),
    "propagate_regions": (partial(rr.propagate_regions, kernel_size=3, padding=2), "regions", 1),
    "regions_from_lengths": (partial(rr.regions_from_lengths, size=5), "lengths", 1),
    "regions_from_cumulative_lengths": (
        lambda ends: rr.regions_from_cumulative_lengths(ends.cumsum(-1) - ends[..., :1], 5),
        "ends",
        1,
    ),
    "regions_from_positions": (rr.regions_from_positions, "positions", 1),
}


def test_every_public_function_is_here():
    members = {n: getattr(m, n) for m in (rr, rr.megengine) for n in m.__all__}
    public = {name for name, member in members.items() if inspect.isfunction(member)}
    assert public - set(" ".join(DIFFERENTIABLE | INTEGER).split()) == {
        "explain",
        "export_checks",
        "convolutions_saveable",
        *("pack", "pack_batches", "unpack", "per_item", "per_region", "map_items"),  # in items/
    }


@pytest.mark.parametrize("name", DIFFERENTIABLE | INTEGER)
def test_vmap_scan_checkpoint_and_cond(name):
    function, names, width = (DIFFERENTIABLE | INTEGER)[name]
    f, examples = lambda a: function(**a), [operands(names, salt, width) for salt in range(2)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *examples)
    shared = names.split()[1:2]

    def transformed(stacked, first):
        some = jax.vmap(lambda a: f(a | {n: first[n] for n in shared}))
        branch = lambda a: jax.lax.cond(jnp.all(a[names.split()[0]] < 99), f, lambda a: -f(a), a)
        return jax.vmap(f)(stacked), jax.lax.map(jax.checkpoint(branch), stacked), some(stacked)

    once = jax.jit(f)
    each = np.stack([once(a) for a in examples])
    mixed = np.stack([once(a | {n: examples[0][n] for n in shared}) for a in examples])
    assert_trees_close(jax.jit(transformed)(stacked, examples[0]), (each, each, mixed))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_agree_between_modes_and_orders(name):
    function, names, width = DIFFERENTIABLE[name]
    a = operands(names, 0, width)
    floats = {n: v for n, v in a.items() if v.dtype == np.float32}

    def derivatives(varied):
        point, unravel = ravel_pytree(varied)
        f = lambda point: function(**a | unravel(point)).ravel()
        loss = lambda point: jnp.sin(f(point)).sum()
        y, push = jax.linearize(f, point)
        forward, hessian = jax.jacfwd(f)(point), jax.hessian(loss)(point)
        twice_back = jax.grad(lambda p: jax.grad(loss)(p) @ point)(point)
        return (
            (jax.jacrev(f)(point), push(point), *jax.linear_transpose(push, point)(y), hessian.T),
            (forward, forward @ point, y @ forward, hessian),
            (twice_back, hessian @ point),
        )

    results, wanted, second = jax.jit(derivatives)(floats)
    assert wanted[0].any()
    assert_trees_close((results, second[0]), (wanted, second[1]))


@pytest.mark.parametrize("name", [n for n, row in DIFFERENTIABLE.items() if _WEIGHTS in row[1]])
def test_jacobians_in_the_parameters_alone(name):
    """Their tangents have a batch axis that x and the forward call's results lack."""
    function, names, width = DIFFERENTIABLE[name]
    a = operands(names, 0, width)
    f = lambda parameters: function(**a | parameters)
    both = jax.jit(lambda p: (jax.jacfwd(f)(p), jax.jacrev(f)(p)))
    assert_trees_close(*both({"kernel": a["kernel"], "bias": a["bias"]}))
