"""Sums, means and norms within regions, against loops over the regions."""

import importlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_rrconv as rr
from tests.support.paths import implementation, needs_cpu

COUNT = 5  # the last region is empty
NUMPY = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}


def problem(spatial=(6, 7), channels=4, batch=(2,)):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((*batch, *spatial, channels), np.float32)
    return x, rng.integers(-1, COUNT - 1, x.shape[:-1])


def by_region(function, x, regions):
    return np.array(
        [
            [
                function(row[labels == i], 0)
                if (labels == i).any()
                else 0 * row.reshape(-1, row.shape[-1])[0]
                for i in range(COUNT)
            ]
            for row, labels in zip(x, regions, strict=True)
        ]
    )


def norm_by_loops(x, regions, groups, center=True):
    y = np.zeros(x.shape)
    for row, label in np.ndindex(len(x), COUNT - 1):
        inside = regions[row] == label
        part = np.float64(x[row][inside]).reshape(inside.sum(), groups, -1)
        part = part - center * part.mean((0, 2), keepdims=True)
        part /= np.sqrt((part**2).mean((0, 2), keepdims=True) + 1e-6)
        y[row][inside] = part.reshape(inside.sum(), -1)
    return y


@pytest.mark.parametrize("spatial", [(3000,), (6, 7), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("reduction", NUMPY)
def test_a_reduction_is_that_of_each_region(reduction, spatial):
    x, regions = problem(spatial)
    result = rr.region_reduce(x, regions, COUNT, reduction=reduction)
    np.testing.assert_allclose(result, by_region(NUMPY[reduction], x, regions), 1e-4, 1e-4)


def test_other_layouts_label_types_and_a_pad_label():
    x, regions = problem()
    wanted = by_region(np.sum, x, regions)
    same = [
        rr.region_reduce(np.moveaxis(x, -1, 1), regions, COUNT, channel_axis=1),
        rr.region_reduce(x[None], regions[None].tolist(), COUNT, batch_rank=2)[0],
        rr.region_reduce(x, regions.astype("uint8"), COUNT, pad_label=255),
        rr.region_reduce(x, np.where(regions < 0, 4, regions), COUNT, pad_label=4),
        rr.region_reduce(x, np.where(regions < 0, -(2**40), regions), COUNT),
        jax.vmap(partial(rr.region_reduce, num_regions=COUNT, batch_rank=0))(x, regions),
        jax.jit(rr.region_reduce, static_argnums=2)(x, np.where(regions < 0, 99, regions), COUNT),
    ]
    for result in same:
        np.testing.assert_allclose(result, wanted, atol=1e-5)
    shared = rr.region_reduce(x, regions[0] > 0, 2)
    np.testing.assert_allclose(shared[:, 1], x[:, regions[0] > 0].sum(1), atol=1e-5)


def test_half_types_accumulate_in_float32():
    x, regions = jnp.ones((1, 70000, 1), "float16"), np.zeros((1, 70000), "int32")
    mean = rr.region_reduce(x, regions, 1, reduction="mean")
    assert mean.dtype == x.dtype and mean.item() == 1


def test_the_broadcast_is_the_transpose_of_the_sum():
    x, regions = problem()
    values = np.arange(2 * COUNT * 4, dtype="float32").reshape(2, COUNT, 4)
    spread = rr.region_broadcast(values, regions)
    wanted = np.where(regions[..., None] < 0, 0, values[np.arange(2)[:, None, None], regions])
    np.testing.assert_array_equal(spread, wanted)
    (transposed,) = jax.linear_transpose(lambda x: rr.region_reduce(x, regions, COUNT), x)(values)
    np.testing.assert_array_equal(transposed, wanted)
    mean = partial(rr.region_reduce, regions=regions, num_regions=COUNT, reduction="mean")
    np.testing.assert_allclose(jax.linear_transpose(mean, x)(values), jax.vjp(mean, x)[1](values))
    first = rr.region_broadcast(values, regions, channel_axis=1)
    np.testing.assert_array_equal(first, np.moveaxis(wanted, -1, 1))


def test_ties_share_the_gradient():
    x, regions = jnp.array([[[3.0], [1], [3], [0], [9]]]), [[0, 0, 0, 1, -1]]
    gradient = jax.grad(lambda x: rr.region_reduce(x, regions, 3, reduction="max").sum())(x)
    np.testing.assert_array_equal(gradient.ravel(), [0.5, 0, 0.5, 1, 0])


@pytest.mark.parametrize(("groups", "center"), [(1, True), (2, True), (4, True), (2, False)])
def test_a_norm_is_that_of_each_region(groups, center):
    (x, regions), scale, bias = problem(), np.float32([1, 2, 3, 4]), np.float32([0, 1, -1, 2])
    options = {"scale": scale, "bias": bias, "residual": x[::-1], "activation": "relu"}
    y = rr.region_norm(x, regions, COUNT, groups=groups, center=center, **options)
    wanted = np.maximum(norm_by_loops(x, regions, groups, center) * scale + bias + x[::-1], 0)
    np.testing.assert_allclose(y, wanted * (regions >= 0)[..., None], atol=1e-5)
    options["residual"], x = (np.moveaxis(a, -1, 1) for a in (x[::-1], x))
    first = rr.region_norm(
        x, regions, COUNT, groups=groups, center=center, channel_axis=1, **options
    )
    np.testing.assert_allclose(first, np.moveaxis(y, -1, 1), atol=1e-6)


def test_the_variance_survives_a_large_mean():
    x, regions = problem((400, 500), 2, (1,))
    y = rr.region_norm(x + 1e4, regions, COUNT, groups=1)
    np.testing.assert_allclose(y, norm_by_loops(x + np.float32(1e4), regions, 1), atol=1e-4)


def norm(x, scale, regions):
    return rr.region_norm(x, regions, COUNT, groups=2, scale=scale, residual=x, activation="silu")


FUNCTIONS = {
    name: lambda x, _, r, name=name: rr.region_reduce(x, r, COUNT, reduction=name) for name in NUMPY
} | {"norm": norm}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def step(function, x, scale, regions):
    y, pull = jax.vjp(lambda *values: function(*values, regions), x, scale)
    return y, *pull(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))


@every_function
def test_derivatives_to_second_order(function):
    x, regions = problem((9,))
    with jax.enable_x64():
        values = np.float64(x), np.arange(1.0, 5)
        check_grads(lambda x, scale: function(x, scale, regions), values, order=2)


@every_function
def test_nan_stays_in_its_region_and_outside_reaches_nothing(function):
    (x, regions), scale, run = problem(), np.ones(4, "float32"), jax.jit(partial(step, function))
    clean = run(x, scale, regions)
    outside = run(np.where(regions[..., None] < 0, np.float32("nan"), x), scale, regions)
    jax.tree.map(np.testing.assert_array_equal, outside, clean)
    x[tuple(np.argwhere(regions == 0)[0])] = np.nan
    y, dx, _ = run(x, scale, regions)
    others = regions != 0 if y.ndim == x.ndim else (slice(None), slice(1, None))
    assert np.isnan(y).any()
    np.testing.assert_array_equal(y[others], clean[0][others])
    np.testing.assert_array_equal(dx[regions != 0], clean[1][regions != 0])


@every_function
def test_vmap_over_the_labels_alone(function):
    (x, regions), scale = problem(), np.ones(4, "float32")
    labels = np.stack([regions, regions[::-1]])
    mapped = jax.jit(jax.vmap(partial(step, function, x, scale)))(labels)
    for i, alone in enumerate(map(jax.jit(partial(step, function, x, scale)), labels)):
        for result, wanted in zip(mapped, alone, strict=True):
            np.testing.assert_allclose(result[i], wanted, atol=1e-5)


def test_vmap_over_the_scale_alone():
    (x, regions), scales = problem(), np.arange(12, dtype="float32").reshape(4, 3)
    one = lambda scale: step(norm, x, scale, regions)
    mapped, each = jax.jit(jax.vmap(one, 1))(scales), jax.lax.map(one, scales.T)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), mapped, each)


def test_a_residual_of_a_wider_type_is_not_rounded():
    x, residual = jnp.array([[[-1.0], [1.0]]], "bfloat16"), np.float32([[[1 + 2**-10], [0]]])
    y = rr.region_norm(x, [[0, 0]], 1, groups=1, epsilon=0, residual=residual)
    assert y.dtype == x.dtype and y.ravel().tolist() == [2**-10, 1]


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
@every_function
def test_empty_arrays(function, shape):
    x, scale = np.ones(shape, "float32"), np.ones(shape[2], "float32")
    y, dx, dscale = jax.jit(partial(step, function))(x, scale, np.zeros(shape[:2], "int32"))
    assert dx.shape == shape and not y.any() and not dscale.any()


@needs_cpu
@pytest.mark.parametrize("types", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("spec", "exchanges"), [(("i", None, None, "j"), False), ((None, "i", "j", None), True)]
)
@every_function
def test_shards_exchange_only_statistics(function, spec, exchanges, types):
    (x, regions), scale = problem((16, 16)), np.ones(4, "float32")
    mesh = jax.make_mesh((2, 2), ("i", "j"), (getattr(jax.sharding.AxisType, types),) * 2)
    place = lambda array, spec: jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))
    forward = jax.jit(lambda x, regions: function(x, scale, regions))
    both = jax.jit(jax.value_and_grad(lambda x, regions: jnp.sin(forward(x, regions)).sum()))
    wanted = both(x, regions)
    with jax.set_mesh(mesh):
        placed = place(x, spec), place(np.int32(regions), spec[:-1])
        text, results = forward.lower(*placed).compile().as_text(), both(*placed)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), results, wanted)
    lines = [line for line in text.splitlines() if re.search(r" (all-\S+|collective-\S+)\(", line)]
    assert bool(lines) == exchanges
    shapes = (s for line in lines for s in re.findall(r"\[([\d,]+)\]", line.split(" all-")[0]))
    assert all(np.prod([*map(int, shape.split(","))]) <= 4 * 2 * COUNT * 4 for shape in shapes)


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_the_layer_is_flax_group_norm_on_each_region(library):
    flax = pytest.importorskip(f"flax.{library}", exc_type=ImportError)
    ours = importlib.import_module(f"jax_rrconv.{library}").RegionGroupNorm
    x, regions = problem((9,))[0], np.array([0] * 4 + [1] * 5)
    options = {"num_groups": None, "group_size": 2, "scale_init": jax.nn.initializers.normal(1)}
    if library == "nnx":
        layer, theirs = (kind(4, rngs=flax.Rngs(0), **options) for kind in (ours, flax.GroupNorm))
    else:
        variables = flax.GroupNorm(**options).init(jax.random.key(0), x)
        layer, theirs = (partial(k(**options).apply, variables) for k in (ours, flax.GroupNorm))
    wanted = np.concatenate([theirs(x[:, :4]), theirs(x[:, 4:])], 1)
    np.testing.assert_allclose(layer(x, regions, 2), wanted, atol=1e-5)


X, REGIONS = problem()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rr.region_reduce(X, REGIONS, 3), "region_reduce: regions has the label 3"),
        (
            lambda: rr.region_reduce(X, jnp.int32(REGIONS), 3),
            "region_reduce: regions has the label 3",
        ),
        (lambda: rr.region_broadcast(X[:, 0, :2], jnp.int32(REGIONS)), "must be below 2"),
        (lambda: rr.region_broadcast(X[:1, 0], REGIONS), "values has shape"),
        (lambda: rr.region_reduce(X, REGIONS, 0), "num_regions=0"),
        (lambda: rr.region_reduce(X, REGIONS[..., None], 5), "no channel axis"),
        (lambda: rr.region_reduce(X, 0.5 * REGIONS, 5), "integer or bool"),
        (lambda: rr.region_reduce(X, REGIONS, 5, reduction="avg"), "reduction='avg'"),
        (lambda: rr.region_reduce(X, REGIONS, 5, batch_rank=3), "0 spatial axes"),
        (lambda: rr.region_reduce(X, REGIONS, 5, channel_axis=0), "channel_axis=0"),
        (
            lambda: rr.region_reduce(X, REGIONS, 5, implementation=implementation("gemm")),
            "cannot run",
        ),
        (lambda: rr.region_norm(X, REGIONS, 5, groups=3), "groups=3 must divide the 4"),
        (lambda: rr.region_norm(X, REGIONS, 5, groups=1, scale=[1, 2]), r"scale has shape"),
        (lambda: rr.region_norm(X, REGIONS, 5, groups=1, epsilon=-1), "epsilon=-1"),
        (lambda: rr.propagate_regions(np.uint8([0, 1]), 2, mixed_label=-1), "does not fit"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("offset", [0, 2**40])
def test_a_mixed_label_leaves_each_item_the_frames_that_it_has_alone(offset):
    regions = np.repeat([3, 5, -1, 6], [9, 7, 2, 4]) + offset
    labels = rr.propagate_regions(regions, 3, strides=2, padding="VALID", mixed_label=-7)
    wanted = [
        w[0] if len(set(w)) == 1 else -7 for w in (regions[i : i + 3] for i in range(0, 20, 2))
    ]
    np.testing.assert_array_equal(labels, wanted)
    same = rr.propagate_regions([[1, 1, 1, 2, 2]], 3, mixed_label=0)
    np.testing.assert_array_equal(same, [[1, 1, 0, 0, 2]])
