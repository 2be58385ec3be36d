"""causal_conv1d_update gives each request what it gets alone, whatever the schedule."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from tests.operations.test_mixer_options import COMBINATIONS, draw_options, in_parts
from tests.support.meshes import MESH_TYPES, check, make_mesh, on_one_device, place
from tests.support.paths import (
    compile_on,
    cpu_paths,
    implementation,
    needs_cpu,
    needs_cuda_build,
    needs_gpu,
    on_path,
    run_on,
)
from tests.support.reference import ACTIVATIONS
from tests.support.tolerance import assert_same_bits, assert_trees_close

every_path = pytest.mark.parametrize(
    "path", [on_path(p) for p in ("xla", "mixer", "general", *cpu_paths("update", every_set=True))]
)
SLOTS, TOKENS = 5, 48


def alone(x, kernel, bias, activation, kernel_dilation=1, **parts):
    """The outputs of a request whose tokens hold an input, two gates, a skip and their own taps."""
    (window, channels), wide = kernel.shape, np.float64(x)
    u, in_gate, out_gate, skip, taps = np.split(wide, channels * np.arange(1, 5), -1)
    weights = np.float64(kernel)[None]
    if taps.size:
        weights = weights + taps.reshape(len(x), window, -1).repeat(
            kernel.size // taps.shape[1], -1
        )
    inputs = np.float64((u * in_gate).astype(x.dtype))
    inputs = np.pad(inputs, [((window - 1) * kernel_dilation, 0), (0, 0)])
    z = sum(weights[:, k] * inputs[k * kernel_dilation :][: len(x)] for k in range(window))
    y = in_parts(skip + out_gate * ACTIVATIONS[activation](z + np.float64(bias)), **parts)
    return np.hstack(y) if "split" in parts else y


@every_path
@pytest.mark.parametrize(
    ("window", "spare", "channels", "dtype", "pool_dtype", "activation", "ragged"),
    [
        (4, 0, 68, "float32", "float32", "silu", False),
        (4, 3, 300, "float32", "float32", "silu", True),
        (3, 2, 7, "bfloat16", "bfloat16", None, True),
        (2, 1, 33, "float16", "float32", "relu", False),
        (4, 0, 520, "bfloat16", "bfloat16", "silu", True),
        (4, 6, 24, "bfloat16", "float32", "silu", True),
        (3, 1, 16, "float16", "float16", None, False),
        (1, 3, 8, "float32", "float32", None, True),
        (19, 2, 16, "float32", "float64", "gelu", True),
        (40, 1, 8, "float32", "float32", None, True),
        (1, 2, 9, "float64", "float64", None, True),
    ],
)
def test_random_schedules(path, window, spare, channels, dtype, pool_dtype, activation, ragged):
    if path == "mixer" and (window > 4 or channels * jnp.dtype(dtype).itemsize % 16):
        pytest.skip("the general kernel takes this call")
    follow_schedule(path, window, spare, channels, dtype, pool_dtype, activation, ragged)


@every_path
@pytest.mark.parametrize("seed", range(len(COMBINATIONS)))
def test_random_schedules_with_options(path, seed):
    rng, names = np.random.default_rng(seed), COMBINATIONS[seed]
    channels, heads, options = draw_options(rng, names, unit=8)
    dtype = ["float32", "bfloat16", "float16"][seed % 3]
    pool_dtype, ragged = ["float32", dtype][seed % 2], seed % 4 != 2
    window = rng.choice([1, 2, 3, 4, 4, 4]).item()
    sizes = window, rng.choice([int(window == 1), 3]).item(), channels
    heads *= "token_kernel" in names
    follow_schedule(path, *sizes, dtype, pool_dtype, "silu", ragged, heads, steps=12, **options)


def follow_schedule(
    path, window, spare, channels, dtype, pool_dtype, activation, ragged, heads=0, steps=40,
    **options,
):  # fmt: skip
    """Requests arrive, idle, verify trees of drafts, have tokens rejected and leave."""
    rng, count, width = np.random.default_rng(window), SLOTS + 2, 4 * channels + window * heads
    normal = lambda *shape: rng.standard_normal(shape).astype(jnp.dtype(dtype))
    kernel, bias = normal(window, channels) * bool(heads == 0 or spare), normal(channels)
    names = ("channels", "in_gate", "out_gate", "skip")
    slices = {name: slice(i * channels, (i + 1) * channels) for i, name in enumerate(names)}
    separately = partial(alone, kernel=kernel, bias=bias, activation=activation, **options)

    def update(pool, x, slots, bounds, has_state, rejected, parents):
        taps = x[:, 4 * channels :].reshape(len(x), window, heads) if heads else None
        y, pool = rr.causal_conv1d_update(
            pool, x[:, : 4 * channels], kernel if kernel.any() else None, slots,
            bounds if ragged else None, has_state=has_state, rejected=rejected, parents=parents,
            bias=bias, activation=activation, token_kernel=taps, **slices, **options,
            implementation=implementation(path),
        )  # fmt: skip
        return jnp.hstack(jax.tree.leaves(y)), pool

    history = (window - 1) * options.get("kernel_dilation", 1) + spare
    pool = np.full((SLOTS, history, channels), np.nan, jnp.dtype(pool_dtype))
    accepted, last_step, runs = {}, {}, {}
    for step in range(steps):
        slots, is_tree = rng.permutation(np.arange(-2, SLOTS + 2))[:count], step % 4 == 3
        lengths = rng.multinomial(rng.integers(TOKENS + 1), rng.dirichlet([0.5] * count))
        lengths = lengths if ragged else np.ones(count, int)
        bounds = np.pad(lengths.cumsum(), (1, 0))
        has_state = np.array([slot in accepted and rng.random() < 0.85 for slot in slots])
        rejected = np.array([rng.integers(min(last_step.get(s, 0), spare) + 1) for s in slots])
        x = np.full((TOKENS if ragged else count, width), np.nan, jnp.dtype(dtype))
        wanted, parents, written = np.zeros((len(x), channels)), np.full(len(x), -1), []
        for i, slot in enumerate(slots):
            if not (0 <= slot < SLOTS and lengths[i]):
                continue
            tokens = slice(bounds[i], bounds[i + 1])
            past = accepted[slot][: len(accepted[slot]) - rejected[i]] if has_state[i] else x[:0]
            x[tokens], branches = (
                normal(lengths[i], width),
                {-1: past[len(past) - min(history, len(past)) :]},
            )
            for token in range(bounds[i], bounds[i + 1]) if is_tree else ():
                parents[token] = rng.choice(list(branches)[-4:])
                branches[token] = np.vstack([branches[parents[token]], x[token]])
                wanted[token] = separately(branches[token])[-1]
            if not is_tree:
                accepted[slot], last_step[slot] = np.concatenate([past, x[tokens]]), lengths[i]
                wanted[tokens] = separately(accepted[slot])[len(past) :]
                written.append(slot)

        arguments = (pool, x, slots, bounds, has_state, rejected, parents if is_tree else None)
        with jax.enable_x64(pool_dtype == "float64"):
            if is_tree not in runs:
                runs[is_tree] = compile_on(path, update, *arguments)
            y, pool = jax.device_get(runs[is_tree](*arguments))
        tolerance = float(jnp.finfo(dtype).eps) * (64 if x.itemsize > 2 else 1)
        np.testing.assert_allclose(np.float64(y), wanted, tolerance, tolerance)
        assert (y.dtype, pool.dtype) == (dtype, pool_dtype) and not y[~wanted.any(1)].any()
        assert_same_bits(np.delete(pool, written, 0), np.delete(arguments[0], written, 0))


def operands(channels=16):
    rng = np.random.default_rng(0)
    whole = lambda *shape: rng.integers(-3, 4, shape).astype(np.float32)
    return {
        "pool": whole(6, 4, channels),
        "x": whole(9, channels),
        "kernel": whole(3, channels),
        "slots": np.int32([4, 0, 2]),
        "cumulative_lengths": np.int32([0, 5, 6, 8]),
        "rejected": np.int32([0, 2, 1]),
    }


def serve(path, a, **options):
    return rr.causal_conv1d_update(**a, implementation=implementation(path), **options)


@every_path
@pytest.mark.parametrize("tree", [{}, {"parents": np.zeros(9, np.int32)}], ids=["chains", "trees"])
def test_wild_traced_indices_give_the_same_result_on_every_path(path, tree):
    rng, a = np.random.default_rng(0), operands() | tree
    wild = np.int32([-(2**31), -7, -1, 0, 1, 3, 5, 6, 9, 10, 2**31 - 1])
    run, defined = compile_on(path, partial(serve, path), a), jax.jit(partial(serve, "xla"))
    for _ in range(100):
        a |= {name: rng.choice(wild, len(a[name]), False) for name in list(a)[3:]}
        y, pool = run(a)
        jax.tree.map(np.testing.assert_array_equal, (y, pool), defined(a))
        others = ~np.isin(np.arange(6), a["slots"])
        np.testing.assert_array_equal(np.asarray(pool)[others], a["pool"][others])
    _, pool = run(operands() | tree | {"slots": np.int32([3, 3, 3])})
    np.testing.assert_array_equal(np.delete(pool, 3, 0), np.delete(a["pool"], 3, 0))


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64", "uint64"])
def test_slots_of_any_type_never_wrap_into_the_pool(dtype):
    slots = np.array([4, 0, np.iinfo(dtype).max // 2 + 1], dtype)
    wanted = serve(None, operands() | {"slots": [4, 0, -1]})
    assert_trees_close(serve(None, operands() | {"slots": slots}), wanted)
    with jax.enable_x64():
        assert_trees_close(jax.jit(partial(serve, None))(operands() | {"slots": slots}), wanted)


@pytest.mark.parametrize("path", [on_path(path) for path in ("xla", "mixer", *cpu_paths("update"))])
def test_a_donated_pool_is_updated_in_place_and_slices_are_not_copied(path):
    a = operands() | {"x": np.ones((9, 40), np.float32)}
    del a["pool"]
    pool = jnp.zeros((4096, 4, 16))
    step = lambda pool, a: serve(path, a | {"pool": pool}, channels=slice(16), skip=slice(4, 20))
    compiled = jax.jit(step, donate_argnums=0).lower(pool, a).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.nbytes / 100
    assert not re.search(r"\[4096,4,16\]\S* copy", compiled.as_text())
    assert path == "xla" or "slice" not in compiled.as_text().split("ENTRY")[1]
    address = pool.unsafe_buffer_pointer()
    assert compiled(pool, a)[1].unsafe_buffer_pointer() == address


def test_a_pool_that_is_not_donated_keeps_its_values():
    a = jax.device_put(operands())
    assert (serve(None, a)[1] != a["pool"]).any() and (a["pool"] == operands()["pool"]).all()


@pytest.mark.parametrize("types", ["auto", "explicit", "manual"])
def test_channels_are_split_over_devices(types):
    a, mesh = operands(), make_mesh(MESH_TYPES.get(types, MESH_TYPES["auto"]))
    specs = {n: P(*[None] * (v.ndim - 1), "b") if v.ndim > 1 else P() for n, v in a.items()}
    step = partial(serve, None, skip=slice(None), activation="relu")
    wanted = on_one_device(step, a)
    if types == "manual":
        step = jax.shard_map(
            step, mesh=mesh, in_specs=(specs,), out_specs=(specs["x"], specs["pool"])
        )
    with jax.set_mesh(mesh):
        results, text = check(step, place(mesh, a, specs), wanted, allowed=())
    assert (native.UPDATE_TARGET in text) == (native.cpu is not None)
    for name, result in zip(("x", "pool"), results, strict=True):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, specs[name]), result.ndim)


@every_path
def test_many_short_requests_with_float32_parameters(path):
    rng = np.random.default_rng(0)
    whole = lambda *shape: rng.integers(-3, 4, shape).astype(jnp.bfloat16)
    bounds = np.pad(rng.integers(9, size=150).cumsum(), (1, 0)).astype(np.int32)
    a = {"pool": whole(160, 3, 8), "x": whole(bounds[-1] + 40, 8), "cumulative_lengths": bounds}
    a |= {"slots": rng.permutation(170)[:150], "kernel": np.float32(whole(4, 8)) * 1.0001}
    wanted = serve("xla", a | {"kernel": a["kernel"].round()})
    jax.tree.map(np.testing.assert_array_equal, run_on(path, partial(serve, path), a), wanted)


@needs_cuda_build
def test_a_gpu_says_when_only_its_general_kernel_takes_a_call():
    (fast,), (general,) = (
        rr.explain(partial(serve, None), operands(n), gpu="H100") for n in (16, 15)
    )
    assert (fast.kernel, general.kernel) == ("cuda:mixer", "cuda:general")
    assert "16 bytes" in general.refusals["mixer"]


@needs_gpu
def test_a_step_replays_from_a_command_buffer():
    a = jax.device_put(operands())
    step = jax.jit(partial(serve, None), compiler_options={"xla_gpu_graph_min_graph_size": 1})
    for slots in ([4, 0, 2], [1, -1, 5], [0, 1, 2]):
        a["slots"] = jnp.int32(slots)
        results = step(a)
        jax.tree.map(np.testing.assert_array_equal, results, serve("xla", a))
        a["pool"] = results[1]


def test_other_platforms_take_the_xla_path_and_say_so(platform="tpu"):
    (choice,) = rr.explain(partial(serve, None), operands(), platform=platform)
    assert (choice.direction, choice.kernel) == ("update", "xla:taps") and "CPU" in choice.reason
    traced = jax.jit(partial(serve, None)).trace(operands())
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()
    with pytest.raises(ValueError, match="implementation='native' cannot run"):
        rr.explain(
            partial(rr.causal_conv1d_update, implementation="native"),
            *list(operands().values())[:5],
            platform=platform,
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"slots": [], "cumulative_lengths": [0], "rejected": None},
        {"x": np.ones((0, 16), np.float32), "cumulative_lengths": [0] * 4},
        {"pool": np.ones((0, 4, 16), np.float32)},
    ],
    ids=["no-requests", "no-tokens", "no-slots"],
)
def test_nothing_to_do(changes):
    a = operands() | changes
    y, pool = serve(None, a)
    assert y.shape == a["x"].shape and not y.any() and (pool == a["pool"]).all()


def test_a_window_of_one_needs_no_history():
    y, _ = rr.causal_conv1d_update(np.ones((2, 0, 1)), [[2.0], [3.0]], [[5]], [1, -1])
    assert y.tolist() == [[10], [0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((1, 9, 16))}, r"it must be \(tokens, width\)"),
        ({"pool": np.ones((6, 1, 16))}, "a history of at least 2"),
        ({"pool": np.ones((6, 16, 4))}, r"must be \(slots, history, 16\)"),
        ({"pool": np.ones((6, 4, 16), np.float16)}, "a float type that holds x"),
        ({"slots": [4, 2, 2]}, "gives slot 2 to two requests"),
        ({"slots": [4.0, 0, 2]}, "slots must hold integers"),
        ({"cumulative_lengths": None}, "each token of x is a request"),
        ({"cumulative_lengths": [5, 1, 2]}, r"must be \(4,\)"),
        ({"cumulative_lengths": [0, 5, 4, 8]}, "never fall"),
        ({"cumulative_lengths": [0, 5, 6, 10]}, "within the 9 tokens"),
        ({"has_state": [True]}, r"has_state has shape \(1,\)"),
        ({"rejected": [0, 3, 0]}, r"history - \(window - 1\) \* kernel_dilation = 2"),
        ({"kernel_dilation": 3}, "a history of at least 6"),
        ({"parents": [-1] * 8}, "one for each token"),
        ({"parents": [-1, 1, *[-1] * 7]}, r"parents\[1\] is 1"),
        ({"parents": [-1, 0, 0, 2, 1, 4, -1, 6, 99]}, r"parents\[5\] is 4.*same request"),
        ({"parents": [-2] * 9}, r"parents\[0\] is -2"),
    ],
)
def test_errors(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"^causal_conv1d_update: .*{message}"):
        serve(None, operands() | changes)


@needs_cpu
@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, None),
        ({"offsets": np.int64([1, 0, 0, 0])}, "x lacks channels at its offset"),
        ({"roles": "pool x kernel slots cumulative_lengths slots"}, "name each operand once"),
        ({"roles": "pool x kernel slots rejected cumulative_lengths"}, "shape that disagrees"),
        ({"roles": "pool kernel x slots cumulative_lengths rejected"}, "history of at least"),
        ({"dilation": np.int64([3])}, "history of at least"),
        ({"heads": np.int64([3]), "l2_epsilon": np.float64(1)}, "must divide their parts"),
        ({"heads": np.int64([0, 0]), "l2_epsilon": np.float64(1)}, "must give y and the pool"),
        ({"aliases": None}, "must be aliased"),
        ({"later": "attribute"}, "does not know"),
    ],
)
def test_the_handler_refuses_a_malformed_call(changes, message):
    a = operands()
    attributes = {"roles": " ".join(a), "offsets": np.zeros(4, np.int64), "aliases": {0: 1}}
    attributes |= {"activation": "", "family": ""} | changes
    types = [jax.ShapeDtypeStruct(a[name].shape, np.float32) for name in ("x", "pool")]
    call = jax.ffi.ffi_call(
        native.UPDATE_TARGET, types, input_output_aliases=attributes.pop("aliases")
    )
    run = lambda: tuple(jax.device_get(call(*a.values(), **attributes)))
    if message is None:
        assert_trees_close(run(), run_on("xla", partial(serve, "xla"), a))
    else:
        with pytest.raises(Exception, match=message):
            run()


@pytest.mark.parametrize("bounds", [None, [0, 1, 2]])
def test_the_gradient_of_a_long_window_makes_a_short_program(bounds):
    rng = np.random.default_rng(0)
    values = [rng.standard_normal(s, np.float32) for s in [(2, 129, 4), (2, 4), (130, 4)]]
    served = lambda *values: rr.causal_conv1d_update(*values, [0, 1], bounds)[0].sum()
    defined = lambda pool, x, kernel: (jnp.concatenate([pool, x[:, None]], 1) * kernel[None]).sum()
    gradients = jax.jit(jax.grad(served, (0, 1, 2)))
    assert gradients.lower(*values).as_text().count("\n") < 1000
    assert_trees_close(gradients(*values), jax.grad(defined, (0, 1, 2))(*values))
