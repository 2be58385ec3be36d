"""The backward pass through ReLU and max pooling, which works from the forward call's outputs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.support import reference
from tests.support.cases import Case, grouped
from tests.support.checks import check_vmap_against_a_loop, value_and_gradients
from tests.support.paths import needs_cuda_build, needs_gpu, on_path, run_on
from tests.support.tolerance import assert_trees_close

_STEM = grouped((2, 19, 34, 3), (3, 3), 1, 64, labels=None)
_NARROW = grouped((3, 14, 15, 40), (3, 3), 10, labels=None)
SMALL = grouped((2, 5, 6, 4), (2, 3), 2, 16, labels=None)

# The convolution, the max pool's window, strides and padding, and the activation.
FUSED = {
    "groups-of-4": (_NARROW.but(dtype="bfloat16"), None, "relu"),
    "groups-of-4-float32": (_NARROW.but(strides=2, labels="noise"), None, "relu"),
    "groups-of-24": (grouped((2, 9, 14, 72), (3, 3), 3, dtype="float16"), None, "relu"),
    "7x7": (grouped((2, 12, 9, 16), (7, 7), 1, 8, labels="cells"), None, "relu"),
    "stem": (_STEM.but(dtype="bfloat16"), (2, None, "VALID"), "relu"),
    "stem-float32": (_STEM, (3, None, "SAME"), None),
    "gaps": (SMALL.but(dtype="float16"), ((2, 1), (3, 2), ((1, 1), (0, 0))), "relu"),
    "3d": (grouped((1, 5, 6, 7, 8), (2, 3, 2), 2, labels=None), ((2, 3, 2), None, 1), "relu"),
}
_PATHS = ("xla", "gemm")
every_path = pytest.mark.parametrize("path", [on_path(path) for path in _PATHS])
pooled_or_not = pytest.mark.parametrize("pool", [None, (2, None, "SAME")], ids=["relu", "pooled"])


def layer(path, case, pool, activation, a):
    options = {"bias": a["bias"], "residual": a.get("residual"), "activation": activation}
    if pool is None:
        return case.conv(path, a["x"], a["kernel"], case.regions(), **options)
    options |= dict(zip(("pool_window", "pool_strides", "pool_padding"), pool, strict=True))
    return rr.conv_pool(a["x"], a["kernel"], **options, **case.options(path))


def operands_of(case, salt=0, integers=False):
    x, kernel, *_ = case.operands(integers, salt)
    return {"x": x, "kernel": kernel, "bias": case.values(case.out_shape[-1:], 50 + salt, integers)}


def gradients(conv, a, dy):
    return jax.vjp(conv, a)[1](jnp.asarray(dy))[0]


@pytest.mark.parametrize(
    ("path", "case", "pool", "activation"),
    [on_path(path, *row, name=name) for name, row in FUSED.items() for path in _PATHS],
)
def test_small_integers_are_exact(path, case, pool, activation):
    a, conv = operands_of(case, integers=True), partial(layer, path, case, pool, activation)
    products = partial(case.reference.products, a["x"], a["kernel"], regions=case.regions())
    z = products()[0] + a["bias"]
    dz = dy = case.values(jax.eval_shape(conv, a).shape, 9, integers=True)
    if pool is not None:
        dz = reference.pool(reference.ACTIVATIONS[activation](z), dy, "max", *pool)[1]
    dz = np.float64(dz) * (z > 0 if activation else 1)
    _, dx, dkernel = products(dz)
    wanted = {"x": dx, "kernel": dkernel, "bias": dz.reshape(-1, dz.shape[-1]).sum(0)}
    for name, result in run_on(path, partial(gradients, conv), a, dy).items():
        np.testing.assert_array_equal(result, wanted[name].astype(case.dtype), strict=True)


_KEEPING = {
    "gemm": grouped((3, 40, 41, 24), (3, 3), 1, 136),
    "wide": grouped((3, 40, 41, 24), (3, 3), 1, 136),
    "sequence": Case((3, 700, 24), (20,)),
    "toeplitz": Case((3, 700, 40), (40,)),
    "small": Case((3, 20, 21, 24), (3, 3)),
    "diagonal": Case((3, 20, 21, 24), (5, 5)),
    "strip": Case((3, 20, 41, 24), (5, 4), dilation=(1, 2)),
}


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("activation", ["gelu", "sigmoid"])
@pytest.mark.parametrize("path", list(map(on_path, _KEEPING)))
def test_a_layer_keeps_its_sums_for_a_smooth_activation(path, activation, has_residual):
    case = _KEEPING[path].but(pad_label=0, dtype="float16")
    regions = np.array(case.regions())
    regions[0] = 0  # which leaves whole tiles idle
    a = operands_of(case) | ({"residual": case.values(case.out_shape, 7)} if has_residual else {})
    a["kernel"] /= 8
    a["x"][1, *[5] * len(case.window), 0] = np.nan
    dy = np.where(regions[..., None] > 0, case.values(case.out_shape, 9), np.nan).astype(case.dtype)

    def step(path, a):
        conv = partial(case.conv, path, regions=regions, activation=activation)
        y, pull = jax.vjp(lambda a: conv(**a), a)
        return y, *(pull(dy)[0][name] for name in ("x", "residual") if name in a)

    assert [c.direction for c in rr.explain(partial(step, path), a)] == ["forward", "input_grad"]
    results, wanted = (run_on(p, partial(step, p), a) for p in (path, "general"))
    for result, other in zip(results, wanted, strict=True):
        np.testing.assert_allclose(np.float32(result), np.float32(other), rtol=1e-2, atol=1e-2)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("window", [(3, 3), (7, 7), (3, 3, 3)], ids=str)
def test_a_kernel_gradient_takes_the_slope_under_a_pad_label(window, dtype):
    shape = (2, *[3, 21, 19][-len(window) :], 40)
    case = Case(shape, window, labels="cells", pad_label=0, dtype=dtype)
    a, dy = operands_of(case, integers=True), case.values(case.out_shape, 9, integers=True)
    dy[case.regions() == 0] = np.nan
    step = lambda path: partial(gradients, partial(layer, path, case, None, "relu"))
    assert "backward" in [choice.direction for choice in rr.explain(step("diagonal"), a, dy)]
    results, wanted = (run_on(path, step(path), a, dy) for path in ("diagonal", "general"))
    jax.tree.map(np.testing.assert_array_equal, results, wanted)


SLOPES = {
    "one-vector": Case((2, 5, 7, 4), (1, 1), pad_label=0),
    "nine-vectors": Case((3, 20, 21, 72), (1, 3), pad_label=0, dtype="float16"),
    "two-slices": Case((2, 90, 91, 264), (1, 1), labels=None, dtype="bfloat16"),
}


@needs_gpu
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu", "hard_swish"])
@pytest.mark.parametrize("case", SLOPES.values(), ids=SLOPES)
def test_the_slope_and_the_bias_gradient_in_one_pass(case, activation, has_residual):
    # On a GPU XLA may leave its sums unrounded, and so on the other side of a kink at -3 or 3.
    # Small multiples of an eighth need no rounding.
    is_exact = activation == "hard_swish"
    a, dy = operands_of(case, integers=is_exact), case.values(case.out_shape, 9)
    a |= {"x": (a["x"] * 0.875).astype(case.dtype)} if is_exact else {}
    a |= {"residual": case.values(case.out_shape, 7, is_exact)} if has_residual else {}
    if case.pad_label is not None:
        dy = np.where(case.regions()[..., None] == 0, np.nan, dy).astype(case.dtype)
    step = lambda path: partial(gradients, partial(layer, path, case, None, activation))
    assert "backward" in [choice.direction for choice in rr.explain(step("general"), a, dy)]
    results, wanted = (run_on(path, step(path), a, dy) for path in ("general", "xla"))
    for name, result in results.items():
        other = np.float32(wanted[name])
        assert np.linalg.norm(np.float32(result) - other) <= 1e-2 * np.linalg.norm(other)


@needs_gpu
def test_the_slope_pass_under_vmap():
    case = SLOPES["one-vector"]
    step = lambda a: gradients(partial(layer, "general", case, None, "silu"), a, a["dy"])["bias"]
    examples = [operands_of(case, i) | {"dy": case.values(case.out_shape, 9 + i)} for i in range(3)]
    check_vmap_against_a_loop("general", step, examples, [["x"], ["dy"], ["bias", "kernel"]])


@needs_cuda_build
@pytest.mark.parametrize("wanted", [("x", "kernel", "bias"), ("bias",), ("residual", "bias")])
def test_a_large_layer_takes_its_slope_apart(wanted):
    case = grouped((8, 256, 256, 64), (3, 3), 1, 256, labels=None, dtype="bfloat16")
    shapes = {"x": case.shape, "kernel": case.kernel_shape, "bias": case.out_shape[-1:]}
    shapes |= {"residual": case.out_shape} if "residual" in wanted else {}
    a = {name: jax.ShapeDtypeStruct(shape, case.dtype) for name, shape in shapes.items()}

    def step(a):
        all_gradients = value_and_gradients(partial(layer, None, case, None, "silu"), a)[1]
        return [all_gradients[name] for name in wanted]

    choices = rr.explain(step, a, gpu="H100")
    assert ("backward", "cuda:general") in [(c.direction, c.kernel) for c in choices]


@needs_cuda_build
@pytest.mark.parametrize("row", FUSED.values(), ids=FUSED)
@pytest.mark.parametrize(
    ("wanted", "directions"),
    [
        (("x", "kernel", "bias"), ["forward", "backward", "input_grad"]),
        (("kernel",), ["forward", "backward"]),
        (("x", "bias"), ["forward", "input_grad"]),
    ],
    ids=["all", "kernel", "no-kernel"],
)
def test_the_kernel_gradient_takes_the_other_steps_with_it(row, wanted, directions):
    def step(a):
        all_gradients = value_and_gradients(partial(layer, "gemm", *row), a)[1]
        return [all_gradients[name] for name in wanted]

    choices = rr.explain(step, operands_of(row[0]), platform="cuda")
    assert [choice.direction for choice in choices] == directions


@needs_cuda_build
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(
    ("window", "wanted"),
    [
        (5, "forward diagonal, backward diagonal, input_grad diagonal"),
        (3, "forward small, backward diagonal, input_grad diagonal"),
        (31, "forward banded, backward general, input_grad banded, kernel_grad banded"),
    ],
)
def test_a_depthwise_activation_keeps_the_fastest_families(window, wanted, activation):
    case = Case((32, 56, 56, 64), (window, window), labels=None, dtype="bfloat16")
    step = partial(value_and_gradients, partial(layer, None, case, None, activation))
    choices = rr.explain(step, operands_of(case), gpu="H100")
    calls = {f"{choice.direction} {choice.kernel.removeprefix('cuda:')}" for choice in choices}
    assert calls == set(wanted.split(", "))


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("case", [SMALL, Case((2, 5, 6, 4), (3, 3))], ids=["grouped", "depthwise"])
def test_a_shared_residual_has_the_derivatives_of_the_plain_composition(case, activation):
    a = operands_of(case) | {"residual": case.values(case.out_shape[1:], 7)}

    def fused(x, a):
        return case.conv(
            None,
            x,
            a["kernel"],
            regions,
            bias=a["bias"],
            residual=a["residual"],
            activation=activation,
        )

    def plain(x, a):
        z = case.conv("xla", x, a["kernel"], regions) + a["bias"][None, None] + a["residual"]
        return getattr(jax.nn, activation)(z)

    def derivatives(conv, a):
        loss = lambda a: jnp.sin(jax.vmap(conv, (0, None))(a["x"], a) / 4).sum()
        norm = lambda a: sum(jnp.vdot(g, g) for g in jax.grad(loss)(a).values())
        return jax.grad(loss)(a), jax.grad(norm)(a), jax.jvp(loss, (a,), (a,))

    regions = None if case.labels is None else case.regions()[0]
    assert_trees_close(*(jax.jit(partial(derivatives, conv))(a) for conv in (fused, plain)))


@pooled_or_not
@every_path
def test_a_nan_cotangent_stops_at_an_inactive_unit(path, pool):
    a, conv = operands_of(SMALL), partial(layer, path, SMALL, pool, "relu")
    y = np.asarray(jax.jit(conv)(a))
    assert (y == 0).any()
    clean, spoiled = (
        run_on(path, partial(gradients, conv), a, np.where(y > 0, y, fill)) for fill in (0, np.nan)
    )
    jax.tree.map(np.testing.assert_array_equal, spoiled, clean)


@pooled_or_not
@every_path
def test_vmap(path, pool):
    conv = partial(layer, path, SMALL, pool, "relu")
    shape = jax.eval_shape(conv, operands_of(SMALL)).shape
    examples = [operands_of(SMALL, i) | {"dy": SMALL.values(shape, 20 + i)} for i in range(2)]
    step = lambda a: gradients(conv, {n: v for n, v in a.items() if n != "dy"}, a["dy"])
    names = tuple(examples[0])
    check_vmap_against_a_loop(path, step, examples, [names, ("x", "dy"), *((n,) for n in names)])


@pooled_or_not
@every_path
def test_second_derivatives_in_both_modes(path, pool):
    """Against JAX's own derivatives of the plain composition."""
    a, direction = operands_of(SMALL), operands_of(SMALL, 1)

    def plain(a):
        y = jax.nn.relu(SMALL.conv("xla", a["x"], a["kernel"], None) + a["bias"][None, None, None])
        window = (1, 2, 2, 1)
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, window, window, "SAME") if pool else y

    def derivatives(conv, a):
        loss = lambda a: jnp.sin(conv(a) / 4).sum()
        along = lambda f: lambda a: jax.jvp(f, (a,), (direction,))[1]
        norm = lambda a: sum(jnp.vdot(g, g) for g in jax.grad(loss)(a).values())
        orders = (along(along(loss)), along(jax.grad(loss)), jax.grad(along(loss)), jax.grad(norm))
        return [f(a) for f in orders]

    results = run_on(path, partial(derivatives, partial(layer, path, SMALL, pool, "relu")), a)
    assert_trees_close(results, jax.jit(partial(derivatives, plain))(a))
