"""causal_conv1d with split, l2_norm, token_kernel and dilation, in every combination."""

import itertools
import os
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from tests.operations.test_mixer import FUSED, blocks, gradients_of
from tests.support.meshes import MESH_TYPES, check, make_mesh, on_one_device, place
from tests.support.paths import (
    compile_on,
    cpu_paths,
    cuda_text,
    implementation,
    needs_cuda_build,
    on_path,
)
from tests.support.sampling import EXHAUSTIVE
from tests.support.tolerance import assert_same_bits, assert_trees_close

every_path = pytest.mark.parametrize("path", [on_path(path) for path in ("xla", *FUSED)])
OPTIONS = ("split", "l2_norm", "token_kernel", "kernel_dilation")
COMBINATIONS = [c for n in range(4, 0, -1) for c in itertools.combinations(OPTIONS, n)]
CASES = int(os.environ.get("RRCONV_CASES", 60 if EXHAUSTIVE else len(COMBINATIONS)))


def formula(
    x, kernel, regions, channels, in_gate=1, out_gate=1, skip=0, bias=0, activation=None,
    token_kernel=None, kernel_dilation=1, split=None, l2_norm=None,
):  # fmt: skip
    in_gate, out_gate, skip = (
        x[..., a] if isinstance(a, slice) else a for a in (in_gate, out_gate, skip)
    )
    inputs, z = in_gate * x[..., channels], bias
    weights = 0 if kernel is None else kernel
    if token_kernel is not None:
        weights += token_kernel.repeat(inputs.shape[-1] // token_kernel.shape[-1], -1)
    for back in range(weights.shape[-2]):
        shift = back * kernel_dilation
        counts = (np.roll(regions, shift, -1) == regions) & (np.arange(x.shape[1]) >= shift)
        z = z + counts[..., None] * jnp.roll(inputs, shift, 1) * weights[..., -1 - back, :]
    y = skip + out_gate * (getattr(jax.nn, activation)(z) if activation else z)
    return in_parts(y * (regions != -1)[..., None], split, l2_norm)


def in_parts(y, split=None, l2_norm=None):
    def unit(part, head):
        heads = part.reshape(*part.shape[:-1], -1, head)
        return (heads / ((heads**2).sum(-1, keepdims=True) + 1e-6) ** 0.5).reshape(part.shape)

    ends = np.cumsum([0, *(split or y.shape[-1:])])
    parts = [y[..., start:stop] for start, stop in itertools.pairwise(ends)]
    heads = l2_norm if isinstance(l2_norm, list) else [l2_norm] * len(parts)
    parts = [unit(part, head) if head else part for part, head in zip(parts, heads, strict=True)]
    return tuple(parts) if split else parts[0]


def draw_options(rng, names, unit):
    """The channels, the heads of a token_kernel, and static options. ``unit`` divides all sizes."""
    pick = lambda choices: choices[rng.integers(len(choices))]
    heads = [unit * pick([1, 2, 3, 5, 12, 16]) for _ in range(pick([2, 3, 4]))]
    heads = heads if "split" in names else heads[:1]
    sizes = [head * pick([1, 2, 5, 6]) for head in heads]
    options = {"split": sizes, "kernel_dilation": pick([2, 3, 3, 7, 40])}
    options["l2_norm"] = [heads[0], *(pick([head, None]) for head in heads[1:])]
    vectors = sum(sizes) // unit
    token_heads = pick([n for n in range(1, vectors + 1) if vectors % n == 0])
    return sum(sizes), token_heads, {name: options[name] for name in options if name in names}


def problem(seed, unit=8, most_taps=4):
    """Static options, float operands and cotangents, which are all rounded to a type, and that."""
    rng, names = np.random.default_rng(seed), COMBINATIONS[seed % len(COMBINATIONS)]
    pick = lambda choices: choices[rng.integers(len(choices))]
    channels, token_heads, options = draw_options(rng, names, unit)
    dtype, window = pick(["bfloat16", "float32", "float16"]), pick([1, 2, 3, *[most_taps] * 4])
    tokens = pick([(2, 19), (1, 301), (5, 2), (3, 64)])
    normal = lambda *shape: np.float32(rng.standard_normal(shape).astype(jnp.dtype(dtype)))
    values = {"x": normal(*tokens, 5 * channels), "kernel": normal(window, channels) / 2}
    if "token_kernel" in names:
        values["token_kernel"] = normal(*tokens, window, token_heads) / 2
        values["kernel"] = pick([values["kernel"], None])
    block = pick([block for name, block in blocks(channels).items() if name != "overlaps"])
    for name, value in block.items():
        if value is None:
            values[name] = normal(channels) if name == "bias" else normal(*tokens, channels)
        else:
            options[name] = value
    options["regions"] = (rng.random(tokens) < pick([0.01, 0.15])).cumsum(1) % 4 - pick([0, 1])
    return options, values, in_parts(normal(*tokens, channels), options.get("split")), dtype


def with_value(value, where, dtype, tree):
    """In the arrays that have an entry for each token, which also get the type."""

    def spoil(a):
        spread = where.reshape(*where.shape, *[1] * (a.ndim - 2))
        return np.where(spread, value, a).astype(jnp.dtype(dtype)) if a.ndim > 2 else a

    return jax.tree.map(spoil, tree)


def step_on(path, options):
    return gradients_of(
        rr.causal_conv1d, **options, pad_label=-1, implementation=implementation(path)
    )


def check_against_formula(path, options, values, dy, dtype):
    with jax.numpy_rank_promotion("allow"):
        wanted = jax.jit(gradients_of(formula, **options))(values, dy)
    is_padding = options["regions"] == -1
    operands = with_value(np.nan, is_padding, dtype, (values, dy))
    if path == "xla":  # which may hold none of our primitives
        step = jax.jit(step_on(path, options))
    else:
        step = compile_on(path, step_on(path, options), *operands)
    results = jax.device_get(step(*operands))
    assert jax.tree.structure(results) == jax.tree.structure(wanted)
    assert_trees_close(jax.tree.map(lambda a: a.astype(dtype), results), wanted)
    by_token = lambda tree: [a for a in jax.tree.leaves(tree) if a.ndim > 2]
    assert not any(np.float32(a)[is_padding].any() for a in by_token(results))

    is_spoilt = options["regions"] == 1
    again = jax.device_get(step(*with_value(np.inf, is_spoilt, dtype, operands)))
    for a, b in zip(by_token(again), by_token(results), strict=True):
        assert_same_bits(a[~is_spoilt], b[~is_spoilt])


@pytest.mark.parametrize("seed", range(CASES))
@every_path
def test_values_gradients_and_isolation(path, seed):
    check_against_formula(path, *problem(seed))


@pytest.mark.parametrize(("seed", "most_taps"), [(0, 9), (1, 35), (15, 35), (4, 6), (30, 2)])
@pytest.mark.parametrize("path", [on_path(path) for path in ("xla", *FUSED[1:])])
def test_heads_and_windows_of_any_size(path, seed, most_taps):
    check_against_formula(path, *problem(seed, unit=3, most_taps=most_taps))


@pytest.mark.parametrize("split", [[0, 8, 0], [1, 2, 1, 2, 2]])
def test_parts_that_no_kernel_takes(split):
    x, kernel = np.random.default_rng(0).standard_normal((2, 1, 3, 8), np.float32)
    wanted = in_parts(rr.causal_conv1d(x, kernel[0]), split)
    assert_trees_close(rr.causal_conv1d(x, kernel[0], split=split), wanted)
    pool = jnp.zeros((1, 2, 8))
    parts, _ = rr.causal_conv1d_update(pool, x[0], kernel[0], [0], [0, 3], split=split)
    assert_trees_close(parts, [part[0] for part in wanted])


def test_padding_is_zero_without_an_epsilon():
    y = rr.causal_conv1d(
        [[3.0, 4], [1, 1]], [[1, 1]], [0, -1], pad_label=-1, l2_norm=2, l2_epsilon=0
    )
    np.testing.assert_allclose(y, [[0.6, 0.8], [0, 0]], rtol=1e-6)


def everything(length=16):
    normal = lambda *shape: np.random.default_rng(shape).standard_normal(shape, np.float32)
    values = {
        "x": normal(2, length, 64),
        "kernel": normal(4, 64),
        "token_kernel": normal(2, length, 4, 8),
    }
    options = {"split": (16, 16, 32), "l2_norm": (8, 16, None), "kernel_dilation": 2}
    return values, options | {"activation": "silu", "skip": slice(None)}


@pytest.mark.parametrize("path", [None, *map(on_path, ("mixer", *cpu_paths("mixer")))])
def test_transformations_agree_with_the_xla_path(path):
    values, options = everything()

    def transformed(path):
        def loss(values):
            parts = rr.causal_conv1d(**values, **options, implementation=implementation(path))
            return jnp.sin(parts[0]).sum() + parts[2].sum()

        def mapped(f, name):
            both = jnp.stack([values[name], -values[name]])
            return jax.vmap(lambda a: f(values | {name: a}))(both)

        norm = lambda values: sum(jnp.square(g).sum() for g in jax.grad(loss)(values).values())
        slope = jax.jvp(loss, (values,), (values,))
        return (
            slope,
            jax.grad(norm)(values),
            mapped(jax.grad(loss), "token_kernel"),
            mapped(loss, "kernel"),
        )

    assert_trees_close(*(jax.jit(partial(transformed, p))() for p in (path, "xla")))


@pytest.mark.parametrize("types", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("length", [32, 128])
@pytest.mark.parametrize("path", [None, "xla"])
def test_a_split_sequence_exchanges_only_halos(path, length, types):
    """Shards of 4 tokens are shorter than the window's reach."""
    (values, options), mesh = (
        everything(length),
        make_mesh(MESH_TYPES.get(types, MESH_TYPES["auto"])),
    )
    values["regions"], tokens = np.arange(2 * length).reshape(2, -1) // 11, P(None, ("a", "b"))
    specs = {name: P() if name == "kernel" else tokens for name in values}
    conv = lambda a, **more: rr.causal_conv1d(**a, **options, **more, implementation=path)

    def step(conv, a):
        y, pull = jax.vjp(lambda b: conv(b | {"regions": a["regions"]}), a | {"regions": None})
        return y, pull(y)

    wanted = on_one_device(partial(step, conv), values)
    if types == "manual":
        local = partial(conv, spatial_axis_names=(("a", "b"),))
        conv = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=tokens)
    with jax.set_mesh(mesh):
        check(
            partial(step, conv),
            place(mesh, values, specs),
            wanted,
            ("collective-permute", "all-reduce"),
        )


@pytest.mark.parametrize("types", ["auto", "explicit"])
@pytest.mark.parametrize("names", [["l2_norm"], ["token_kernel"], ["l2_norm", "token_kernel"]])
def test_whole_heads_are_split_over_devices(names, types):
    values, mesh = everything()[0], make_mesh(MESH_TYPES[types])
    values = {name: a for name, a in values.items() if name in ("x", "kernel", *names)}
    specs = jax.tree.map(lambda a: P(*[None] * (a.ndim - 1), "b"), values)

    def step(a):
        conv = lambda a: rr.causal_conv1d(**a, l2_norm=16 if "l2_norm" in names else None)
        y, pull = jax.vjp(conv, a)
        return y, pull(y)

    wanted = on_one_device(step, values)
    with jax.set_mesh(mesh):
        check(step, place(mesh, values, specs), wanted, allowed=())


@needs_cuda_build
def test_a_gpu_takes_one_call_each_way_and_cuts_nothing_out():
    values, options = everything()
    operands = values, in_parts(values["x"], options["split"])
    step = gradients_of(rr.causal_conv1d, **options)
    assert [c.kernel for c in rr.explain(step, *operands, gpu="H100")] == ["cuda:mixer"] * 2
    assert not re.search(
        r"stablehlo\.(slice|pad|multiply|concatenate)\b", cuda_text(step, *operands)
    )


@needs_cuda_build
@pytest.mark.parametrize(("head", "reason"), [(2, "16 bytes"), (256, "up to 512 bytes")])
def test_a_gpu_says_why_heads_are_not_fused(head, reason):
    conv = partial(rr.causal_conv1d, kernel=np.ones((4, 256)), l2_norm=head)
    (choice,) = rr.explain(conv, jnp.ones((9, 256)), gpu="H100")
    assert reason in choice.refusals["mixer with its parts"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"split": 2}, "split must be the sizes"),
        ({"split": (16, 16)}, "add up to the 64 channels"),
        ({"split": (80, -16, 0)}, "add up to the 64 channels"),
        ({"l2_norm": (8, 8)}, "one for each of the 3 parts"),
        ({"l2_norm": True}, "must be the size of a head"),
        ({"l2_norm": 32}, r"must divide the channels of its parts, \[16, 16, 32\]"),
        ({"l2_norm": 0}, "must divide"),
        ({"l2_epsilon": -1}, "l2_epsilon must be"),
        ({"token_kernel": np.ones((2, 16, 4, 5))}, "divides the 64 channels"),
        ({"token_kernel": np.ones((16, 4, 8))}, r"must be the tokens, \(2, 16\)"),
        ({"token_kernel": np.ones((2, 16, 3, 8))}, "a window of 3, but kernel has 4"),
        ({"token_kernel": None, "kernel": None}, "only if there is a token_kernel"),
    ],
)
def test_errors(changes, message):
    values, options = everything()
    with pytest.raises((TypeError, ValueError), match=f"^causal_conv1d: .*{message}"):
        rr.causal_conv1d(**values | options | changes)
