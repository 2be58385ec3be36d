"""Compares a function under per_item with its separate calls."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rrconv as rr
from jax_rrconv._src.transforms.needs import find_needs


def weights(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.4, shape), jnp.float32)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def conv(x, kernel, stride=1, padding="SAME", **options):
    """Of one item, whose last axis has the channels."""
    spatial = "DHW"[1 - x.ndim :]
    numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    strides = (stride,) * len(spatial)
    return lax.conv_general_dilated(
        x[None], kernel, strides, padding, dimension_numbers=numbers, **options
    )[0]


def pool(x, kind, window, stride, padding="SAME", **options):
    start, combine = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0.0, lax.add)}[
        kind
    ]
    window, strides = ((n,) * (x.ndim - 1) + (1,) for n in (window, stride))
    return lax.reduce_window(x, start, combine, window, strides, padding, **options)


def attend(x, bias=0.0):
    return jax.nn.softmax(x @ x.T / 2 + bias) @ x


def is_packed(x):
    return isinstance(x, rr.Packed)


def of_item(results, index):
    pick = lambda x: (rr.unpack(x) if is_packed(x) else x)[index]
    return jax.tree.map(pick, results, is_leaf=is_packed)


def assert_close(got, wanted, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


def with_loss(fn):
    def loss(params, x):
        results = fn(params, x)
        floats = (y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating))
        return sum((jnp.sin(y.astype(jnp.float32)).sum() for y in floats), 0.0), results

    return loss


def check(fn, params, sizes, channels=4, tolerance=2e-4):
    """``fn(params, x)``, on items of at least these sizes, packed as tightly as it allows.

    Values and gradients must be the separate calls', with NaN between the items and a slot unused,
    and NaN in one item must change no bit of the others.
    """
    loss, rank = with_loss(fn), len(sizes[0])
    needs = find_needs(lambda x: loss(params, x), normal((*sizes[0], channels))[0], range(rank))
    sizes = np.array(sizes) + np.maximum(needs.smallest - np.min(sizes, 0), 0)
    sizes = -(-sizes // needs.multiple_of) * needs.multiple_of
    slots = -(-(sizes + needs.gap) // needs.align) * needs.align
    shape = 2, *slots.max(0)[:-1], np.sort(slots[:, -1])[-2:].sum()
    rules = {"align": needs.align, "gap": needs.gap, "multiple_of": needs.multiple_of}
    items = normal(*((*size, channels) for size in sizes))

    def total(params, values, packed):
        losses, results = rr.per_item(loss)(params, dataclasses.replace(packed, values=values))
        return losses.sum(), results

    def packed_step(items):
        packed = rr.pack(items, shape, max_items=len(items) + 1, **rules)
        values = np.where(packed.regions[..., None] < 0, np.nan, packed.values)
        (of_params, of_values), results = step(params, values, packed)
        assert not np.asarray(of_values)[packed.regions < 0].any()
        return of_params, (dataclasses.replace(packed, values=of_values), results)

    step = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    alone = [jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, item) for item in items]
    gradients, found = packed_step(items)
    for index, ((_, of_item_values), results) in enumerate(alone):
        assert_close(of_item(found, index), (of_item_values, results), tolerance)
    summed = jax.tree.map(lambda *parts: sum(parts), *(g for (g, _), _ in alone))
    assert_close(gradients, summed, tolerance)
    for spoilt in range(len(items)):
        _, again = packed_step([x * np.nan if i == spoilt else x for i, x in enumerate(items)])
        for index in set(range(len(items))) - {spoilt}:
            jax.tree.map(
                np.testing.assert_array_equal, of_item(again, index), of_item(found, index)
            )
