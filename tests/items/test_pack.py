"""pack, pack_batches and unpack."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rrconv as rr
from benchmarks import packed_inputs


def random_items(rng, count, largest, spatial_axes, ndim, multiple_of=1):
    shapes = np.full((count, ndim), 2)
    shapes[:, spatial_axes] = rng.integers(1, largest + 1, (count, len(spatial_axes))) * multiple_of
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def check_layout(packed, items):
    """The items are on the canvas, in slots that keep the rules and do not overlap."""
    count, shape = len(items), packed.regions.shape
    np.testing.assert_array_equal(packed.valid, np.arange(len(packed.valid)) < count)
    assert not packed.sizes[count:].any() and not packed.origins[count:].any()
    regions, owners = np.full(shape, -1), np.zeros(shape, int)
    for index, (item, got) in enumerate(zip(items, rr.unpack(packed), strict=True)):
        np.testing.assert_array_equal(got, item, strict=True)
        row, start, size = packed.origins[index, 0], packed.origins[index, 1:], packed.sizes[index]
        assert not (start % packed.align).any() and (start + size + packed.gap <= shape[1:]).all()
        regions[row, *map(slice, start, start + size)] = index
        owners[row, *map(slice, start, start + size + packed.gap)] += 1
    assert owners.max() == 1
    np.testing.assert_array_equal(packed.regions, regions)
    assert np.count_nonzero(packed.values) == sum(map(np.count_nonzero, items))


LAYOUTS = [
    ((0,), 1, (12, 50), {}),
    ((1,), 2, (12, 50), {"align": 4, "gap": 3}),
    ((0, 1), 3, (6, 30, 41), {"align": (4, 2), "gap": (0, 1)}),
    ((1, 2), 3, (9, 45, 45), {"align": 8, "multiple_of": 2}),
    ((0, 2, 3), 4, (4, 20, 21, 22), {"align": 3, "gap": 1}),
]


@pytest.mark.parametrize(("axes", "ndim", "shape", "rules"), LAYOUTS)
def test_pack_keeps_every_item_and_rule(axes, ndim, shape, rules):
    for rng in map(np.random.default_rng, range(10)):
        items = random_items(rng, 20, 10, axes, ndim, rules.get("multiple_of", 1))
        check_layout(rr.pack(items, shape, max_items=23, spatial_axes=axes, **rules), items)


@pytest.mark.parametrize(("axes", "ndim", "shape", "rules"), LAYOUTS)
def test_batches_hold_each_item_once_and_have_one_shape(axes, ndim, shape, rules):
    items = random_items(np.random.default_rng(0), 200, 10, axes, ndim, rules.get("multiple_of", 1))
    batches = rr.pack_batches(iter(items), (2, *shape[1:]), max_items=9, spatial_axes=axes, **rules)
    seen, types = [], set()
    for packed, indices in batches:
        held = indices[packed.valid].tolist()
        assert held == sorted(held) and (indices[~packed.valid] == -1).all()
        assert held[0] == min(set(range(200)) - set(seen))
        check_layout(packed, [items[index] for index in held])
        seen += held
        leaves, tree = jax.tree.flatten((packed, indices))
        types.add((tree, *map(jax.typeof, leaves)))
    assert sorted(seen) == list(range(200)) and len(types) == 1


def test_a_stream_is_read_no_further_than_the_lookahead():
    drawn = itertools.count()
    endless = (np.ones(1 + index % 5) for index in drawn)
    next(rr.pack_batches(endless, (1, 8), max_items=4, lookahead=10))
    assert next(drawn) == 10
    assert not list(rr.pack_batches([], (1, 8), max_items=4))


@pytest.mark.parametrize(("name", "least"), [("pictures", 0.85), ("clips", 0.97)])
def test_a_long_stream_fills_its_rows(name, least):
    inputs = packed_inputs.INPUTS[name]
    items = (np.zeros(size, bool) for size in inputs.sizes(0))
    batches = rr.pack_batches(items, (4, *inputs.row), max_items=48, align=inputs.align)
    steady = itertools.islice(batches, 20, 50)
    assert np.mean([(packed.regions >= 0).mean() for packed, _ in steady]) > least


def test_items_that_tile_the_canvas_fit():
    items = [np.ones(shape) for shape in [(2, 3), (4, 4), (2, 4), (4, 3), (6, 7)]]
    assert (rr.pack(items, (2, 6, 7)).regions >= 0).all()


def test_the_last_slot_may_be_cut_short_by_the_canvas():
    packed = rr.pack([np.ones(7), np.ones(2)], (1, 10), align=4)
    assert packed.regions.tolist() == [[0] * 7 + [-1, 1, 1]]


def test_ordinary_variations():
    items = [[1.0, 2.0], jnp.ones(3), np.ones(1, np.float32)]
    packed = rr.pack(iter(items), np.array([1, 8]), align=np.int64(2), gap=[0], spatial_axes=-1)
    assert [item.tolist() for item in rr.unpack(packed)] == [[1, 2], [1, 1, 1], [1]]
    assert (packed.spatial_axes, packed.align) == ((0,), (2,))
    assert rr.pack([jnp.ones(2, jnp.bfloat16)], (1, 2)).values.dtype == jnp.bfloat16


def test_like_uses_the_same_places():
    pictures = random_items(np.random.default_rng(0), 5, 9, (1, 2), 3)
    packed = rr.pack(pictures, (2, 20, 20), max_items=7, align=2, spatial_axes=(1, 2))
    masks = [picture[0] > 0 for picture in pictures]
    for items in (masks, masks + masks[:2]):
        targets = rr.pack(items, like=jax.device_put(packed))
        np.testing.assert_array_equal(targets.values, packed.values[:, 0] > 0, strict=True)
        check_layout(jax.device_get(targets), masks)
    depths = rr.pack([picture[:1] for picture in pictures], like=packed)
    np.testing.assert_array_equal(depths.values, packed.values[:, :1])


def test_unpack_has_a_gradient():
    packed = rr.pack([np.ones(2), np.ones(3)], (1, 6))
    second = lambda values: rr.unpack(dataclasses.replace(packed, values=values))[1].sum()
    np.testing.assert_array_equal(jax.grad(second)(packed.values), packed.regions == 1)


def test_an_exported_program_takes_and_gives_a_packed():
    packed = rr.pack([np.ones((2, 4)), np.ones((2, 6))], (1, 16), align=4, spatial_axes=1)
    stored = jax.export.export(jax.jit(rr.per_item(lambda x: x[:, ::2])))(packed).serialize()
    halves = rr.unpack(jax.export.deserialize(stored).call(packed))
    assert [half.shape for half in halves] == [(2, 2), (2, 3)]


A, B = np.ones((4, 6, 3), np.float32), np.ones((5, 2, 3), np.float32)
ROW = (1, 8, 8)
ERRORS = {
    "2 items do not fit .* They fit in 2 such rows": lambda: rr.pack([A, B], ROW, align=4),
    r"item 1 has size \(4, 6\), and does not fit": lambda: rr.pack([B, A], (9, 5, 5)),
    r"with gap=\(3, 3\) after it": lambda: rr.pack([A], ROW, gap=3),
    "2 items, more than max_items=1": lambda: rr.pack([A, B], ROW, max_items=1),
    "item 1 .* breaks multiple_of": lambda: rr.pack([A, B], ROW, multiple_of=2),
    r"differ only along spatial_axes=\(0,\)": lambda: rr.pack([A, B], (1, 20)),
    r"item 1 has shape \(5, 2\)": lambda: rr.pack([A, B[..., 0]], ROW),
    "item 1 is uint8": lambda: rr.pack([A, B.astype(np.uint8)], ROW),
    "no spatial axis may be empty": lambda: rr.pack([A[:0]], ROW),
    "items is empty": lambda: rr.pack([], ROW),
    "items must be an iterable": lambda: rr.pack({"a": A}, ROW),
    "item 0 must be an array of numbers; got a str": lambda: rr.pack(["cat.png"], ROW),
    "item 0 must be an array of numbers": lambda: rr.pack([(A, 3)], ROW),
    "item 0 is traced": lambda: jax.jit(lambda x: rr.pack([x], ROW))(A),
    "shape=None must be": lambda: rr.pack([A]),
    r"shape=\(0, 8\) must be": lambda: rr.pack([A], (0, 8)),
    "align=0 must be": lambda: rr.pack([A], ROW, align=0),
    "align must be an integer": lambda: rr.pack([A], ROW, align=2.0),
    r"gap=\(1,\) must be": lambda: rr.pack([A], ROW, gap=(1,)),
    r"spatial_axes=\(1, 0\) must be": lambda: rr.pack([A], ROW, spatial_axes=(1, 0)),
    r"spatial_axes=\(0, 1\) must be 2": lambda: rr.pack([np.ones(3)], ROW),
    "like holds 1": lambda: rr.pack([A, A], like=rr.pack([A], ROW)),
    r"its place in like, \(4, 6\)": lambda: rr.pack([B], like=rr.pack([A], ROW)),
    "like sets shape": lambda: rr.pack([A], align=2, like=rr.pack([A], ROW)),
    "packed must be a Packed": lambda: rr.unpack(A),
    "call this outside jit": lambda: jax.jit(rr.unpack)(rr.pack([A], ROW)),
    "pack_batches: max_items=0": lambda: rr.pack_batches([A], ROW, max_items=0),
    "item 1 has size": lambda: list(rr.pack_batches([B, A], (1, 5, 5), max_items=2)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()
