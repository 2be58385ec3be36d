"""The arguments and results of per_item, and how it composes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_rrconv as rr
from tests.items.separate import assert_close, attend, conv, normal, of_item, pool, weights
from tests.support.meshes import AUTO, EXPLICIT, collectives

CLIPS = normal((7, 4), (12, 4), (5, 4))
PACKED = rr.pack(CLIPS, (2, 16), max_items=4, align=4)
PARAMS = {"kernel": weights(3, 4, 4), "matrix": weights(4, 4)}


def model(params, x):
    x = jax.nn.silu(jax.nn.standardize(conv(x, params["kernel"], 2), 0))
    x = pool(x, "max", 3, 2) * jax.nn.sigmoid(x.mean(0) @ params["matrix"])[None]
    return attend(x @ params["matrix"])


def loss(params, x):
    return jnp.sin(model(params, x)).mean()


def total(params, packed=PACKED):
    return rr.per_item(loss)(params, packed).sum()


def test_arguments_are_shared_mapped_or_packed():
    def fn(x, shift, mask, options, *, scale):
        assert options == {"name": "text", "count": 2}
        return {"kept": x * mask[:, None] * scale + shift, "shift": shift, "scale": scale}

    shifts, masks = np.arange(8.0).reshape(2, 4), [np.arange(len(x)) % 2 for x in CLIPS]
    call = rr.per_item(lambda x, s, *a, **k: fn(x, s[1], *a, **k), (0, 1, None, None))
    results = call(
        PACKED, shifts, rr.pack(masks, like=PACKED), {"name": "text", "count": 2}, scale=3.0
    )
    wanted = [
        x * mask[:, None] * 3 + shift
        for x, mask, shift in zip(CLIPS, masks, shifts[1], strict=False)
    ]
    assert_close(rr.unpack(results["kept"]), [x.astype(np.float32) for x in wanted])
    assert not np.asarray(results["kept"].values)[PACKED.regions < 0].any()
    assert (results["shift"].tolist(), results["scale"].tolist()) == ([4, 5, 6, 0], [3, 3, 3, 0])


def test_a_result_can_be_an_argument():
    first, second = (lambda x: conv(x, PARAMS["kernel"], 2)), lambda x: pool(x, "sum", 3, 2).T
    results = jax.jit(lambda packed: rr.per_item(second)(rr.per_item(first)(packed)))(PACKED)
    assert (results.spatial_axes, results.align, results.values.shape) == ((1,), (1,), (2, 4, 4))
    assert_close(rr.unpack(results), [second(first(x)) for x in CLIPS])


def test_another_canvas_has_sizes_of_its_own():
    words, fn = normal((2, 4), (3, 4), (1, 4)), lambda x, y: jax.nn.softmax(x @ y.T) @ y
    results = jax.jit(rr.per_item(fn))(PACKED, rr.pack(words, (1, 6), max_items=4))
    assert_close(rr.unpack(results), list(map(fn, CLIPS, words)))


@pytest.mark.parametrize(
    ("in_axes", "arguments", "error", "message"),
    [
        (None, (CLIPS[0], 1), TypeError, "must be Packed"),
        ((None,), (PACKED, 1), ValueError, "entry for each of the 2"),
        ((None, 0), (PACKED, np.ones(3)), ValueError, "each of the 4 slots"),
        (None, (PACKED, rr.pack(CLIPS, (2, 16), max_items=5)), ValueError, "differ in max_items"),
        (None, (PACKED, rr.pack(CLIPS[::-1], (2, 16), max_items=4)), ValueError, "like=first"),
    ],
)
def test_bad_arguments(in_axes, arguments, error, message):
    with pytest.raises(error, match=message):
        rr.per_item(jnp.add, in_axes)(*arguments)


def test_collectives_run_over_the_valid_items():
    def fn(x):
        mean = jax.checkpoint(lambda x: lax.pmean(x.mean(0), "items"))(x)
        others = lax.pmax(-abs(x).sum(), "items"), lax.psum(1, "items"), lax.axis_index("items")
        return x - mean[None] * 0.01 / 0.01, *others

    centred, largest, count, index = jax.jit(rr.per_item(fn, axis_name="items"))(PACKED)
    mean = np.mean([x.mean(0) for x in CLIPS], 0)
    assert_close(rr.unpack(centred), [x - mean for x in CLIPS])
    assert_close(largest[0], max(-abs(x).sum() for x in CLIPS))
    assert (count.tolist(), index.tolist()) == ([3, 3, 3, 0], [0, 1, 2, 0])
    with pytest.raises(TypeError, match="number of items along 'items'"):
        rr.per_item(lambda x: x / (lax.axis_size("items") - 1), axis_name="items")(PACKED)


@pytest.mark.parametrize("axis", [None, 0])
def test_dropout_has_the_right_distribution(axis):
    keys = jax.random.key(0) if axis is None else jax.random.split(jax.random.key(0), 2)
    draw = lambda key, x: jax.random.bernoulli(key, 0.25, x.shape)
    packed = rr.pack(normal((40, 30, 4), (40, 30, 4)), (1, 40, 64))
    first, second = rr.unpack(jax.jit(rr.per_item(draw, (axis, None)))(keys, packed))
    pairs = first & second, first[1:] & first[:-1], first[:, 1:] & first[:, :-1]
    np.testing.assert_allclose(
        [first.mean(), *map(np.mean, pairs)], [0.25, *[0.0625] * 3], atol=0.02
    )


def test_second_derivatives_under_checkpoint():
    def curvature(function):
        return jax.jit(lambda p: jax.jvp(jax.grad(function), (p,), (p,)))(PARAMS)

    packed = rr.pack(CLIPS[:2], (1, 24), max_items=3, align=4)
    inside = lambda p: rr.per_item(jax.checkpoint(loss))(p, packed).sum()
    assert_close(
        curvature(jax.checkpoint(inside)),
        curvature(lambda p: loss(p, CLIPS[0]) + loss(p, CLIPS[1])),
        1e-3,
    )


def test_each_item_can_take_its_own_gradient():
    gradients = jax.jit(rr.per_item(jax.grad(loss)))(PARAMS, PACKED)
    assert_close(of_item(gradients, 0), jax.jit(jax.grad(loss))(PARAMS, CLIPS[0]))


def test_vmap_over_parameters_and_canvases():
    other = rr.pack(CLIPS[::-1], (2, 16), max_items=4, align=4)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), (PARAMS, PACKED), (PARAMS, other))
    first, second = jax.jit(jax.vmap(rr.per_item(loss)))(*stacked)
    assert_close(first[:3], second[2::-1])


def test_new_sizes_do_not_recompile():
    step = jax.jit(rr.per_item(lambda x: conv(x, PARAMS["kernel"], 2).mean()))
    for lengths in (7, 12, 5), (16,), (1, 2, 3, 4):
        step(rr.pack([np.ones((n, 4), np.float32) for n in lengths], (2, 16), max_items=4, align=4))
    assert step._cache_size() == 1


def test_a_tpu_gets_no_custom_call():
    text = (
        jax.jit(jax.grad(total)).trace(PARAMS, PACKED).lower(lowering_platforms=("tpu",)).as_text()
    )
    assert "custom_call" not in text


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_rows_are_split_over_a_mesh_without_a_gather(axis_type):
    def step(params, packed):
        def summed(params):
            losses, features = rr.per_item(lambda x: (loss(params, x), model(params, x)))(packed)
            return losses.sum(), features

        return jax.grad(summed, has_aux=True)(params)

    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
    wanted = jax.jit(step)(PARAMS, PACKED)
    with jax.set_mesh(mesh):
        params, packed = jax.device_put((PARAMS, PACKED), jax.P())
        packed = dataclasses.replace(packed, values=jax.device_put(PACKED.values, jax.P("rows")))
        compiled = jax.jit(step).lower(params, packed).compile()
        found = compiled(params, packed)
    assert collectives(compiled.as_text()) == {"all-reduce"}
    assert found[1].values.sharding.spec[0] == "rows"
    assert_close(found, wanted)
