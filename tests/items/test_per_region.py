"""per_region, against the same layers written with this library's operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from tests.items.separate import assert_close, attend, conv, normal, pool, weights
from tests.support.meshes import AUTO, EXPLICIT, collectives

(X,) = normal((2, 8, 6, 4))
REGIONS = np.random.default_rng(0).integers(-1, 3, (2, 4, 3)).repeat(2, 1).repeat(2, 2)
REGIONS[:, 3, 1::2] = 0
KERNEL, TABLE = weights(3, 3, 4, 4), weights(8, 6, 4)


def network(kernel, x):
    y = jax.nn.gelu(conv(x + TABLE, kernel, 2) + 1)
    gated = y * y.mean((0, 1), keepdims=True)
    fine = conv(jax.nn.standardize(gated, (0, 1), epsilon=0.1).repeat(2, 0).repeat(2, 1), kernel)
    return pool(fine, "max", 2, 2), fine.max((0, 1)), fine.mean()


def by_hand(kernel, x):
    coarse, options = rr.propagate_regions(REGIONS, (3, 3), strides=2), {"pad_label": -1}
    y = rr.region_conv(
        x + TABLE[None], kernel, REGIONS, strides=2, bias=np.ones(4), activation="gelu", **options
    )
    gated = y * rr.region_broadcast(rr.region_reduce(y, coarse, 4, reduction="mean"), coarse)
    up = lambda a: a.repeat(2, 1).repeat(2, 2)
    normed = up(rr.region_norm(gated, coarse, 4, groups=4, epsilon=0.1))
    fine = rr.region_conv(
        jnp.where((up(coarse) == REGIONS)[..., None], normed, 0), kernel, REGIONS, **options
    )
    return (
        rr.region_pool(fine, REGIONS, coarse, pool_window=2, **options),
        rr.region_reduce(fine, REGIONS, 4, reduction="max"),
        rr.region_reduce(fine, REGIONS, 4, reduction="mean").mean(-1),
    )


def mapped(kernel, x, regions=REGIONS):
    return rr.per_region(lambda x: network(kernel, x), 4)(x, regions)


def step_of(function):
    def loss(*arguments):
        results = function(*arguments)
        return sum(jnp.sin(y).sum() for y in results), results

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def test_a_network_equals_its_region_versions_and_keeps_regions_apart():
    step, outside = step_of(mapped), (REGIONS < 0)[..., None]
    found = step(KERNEL, np.where(outside, np.nan, X))
    assert_close(found, step_of(by_hand)(KERNEL, X))
    (_, dx), (_, *by_region) = step(KERNEL, np.where((REGIONS == 0)[..., None], np.nan, X))
    np.testing.assert_array_equal(dx[REGIONS != 0], found[0][1][REGIONS != 0])
    for spoilt, clean in zip(by_region, found[1][1:], strict=True):
        np.testing.assert_array_equal(spoilt[:, 1:], clean[:, 1:])


def test_attention_and_sizes_are_those_of_the_regions_positions():
    def fn(x):
        tokens = x.reshape(4, -1).T
        return attend(tokens).T.reshape(x.shape), tokens.var(0), x.size

    y, variances, sizes = jax.jit(rr.per_region(fn, 3, spatial_axes=(1, 2)))(
        X.transpose(0, 3, 1, 2), REGIONS
    )
    for row, region in np.ndindex(2, 3):
        own = REGIONS[row] == region
        assert_close(
            (y[row][:, own].T, variances[row, region]), (attend(X[row][own]), X[row][own].var(0))
        )
        assert sizes[row, region] == 4 * own.sum()
    assert not np.asarray(y).transpose(0, 2, 3, 1)[REGIONS < 0].any()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.mean(0),
        lambda x: x.sum() / x.shape[0],
        lambda x: jnp.pad(x, ((1, 1), (0, 0), (0, 0)), "reflect"),
        lambda x: x[::-1],
    ],
)
def test_what_needs_a_box_is_refused(fn):
    with pytest.raises(TypeError, match=f"test_per_region.py:{fn.__code__.co_firstlineno}"):
        jax.eval_shape(rr.per_region(fn, 3), X, REGIONS)


@pytest.mark.parametrize(
    ("regions", "options", "message"),
    [
        (REGIONS[0], {}, "batch axis"),
        (REGIONS, {"spatial_axes": (1, 2)}, "spatial_axes"),
        (REGIONS + 1, {}, "labels must be below 3"),
    ],
)
def test_bad_arguments(regions, options, message):
    with pytest.raises(ValueError, match=message):
        rr.per_region(jnp.sin, 3, **options)(X, regions)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_a_batch_is_split_without_a_gather(axis_type):
    fn = rr.per_region(lambda x: conv(x - x.mean(), KERNEL, 2), 3)
    wanted = jax.jit(fn)(X, REGIONS)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (axis_type,), devices=jax.devices("cpu")[:2])):
        arguments = jax.device_put((X, REGIONS), jax.P("a"))
        compiled = jax.jit(fn).lower(*arguments).compile()
        assert_close(compiled(*arguments), wanted)
    assert not collectives(compiled.as_text())
