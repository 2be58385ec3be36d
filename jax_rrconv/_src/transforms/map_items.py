"""Runs a function on a list of items of different sizes, in one call."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tqdm

from jax_rrconv._src.api.pack import pack_batches, unpack
from jax_rrconv._src.arguments.checks import ArrayInput, names_errors
from jax_rrconv._src.arguments.geometry import IntsLike
from jax_rrconv._src.arguments.items import Canvas, ItemType, as_items
from jax_rrconv._src.core.packed import Packed
from jax_rrconv._src.core.placement import SLIVER_COST, rows_needed
from jax_rrconv._src.core.spec import Shape
from jax_rrconv._src.transforms.needs import find_needs
from jax_rrconv._src.transforms.per_item import per_item

# A row's side is one of these times the longest item's, and its volume at most `_MOST_GROWTH` times
# that of the smallest row, which bounds the memory that a batch takes.
_STRETCHES = (1, 1.5, 2, 3)
_MOST_GROWTH = 6
_SAMPLE = 100  # items on which the rows are tried
# A batch of small items gets more rows, so that it repays its dispatch.
_BATCH_POSITIONS = 2**18
_MOST_ROWS = 8


def _choose_shape(slots: np.ndarray, align: Shape) -> Shape:
    """The canvas that wastes least on items that take up these slots."""
    sample = np.random.default_rng(0).permutation(slots)[:_SAMPLE]
    counts = {}
    for stretches in itertools.product(_STRETCHES, repeat=len(align)):
        if math.prod(stretches) <= _MOST_GROWTH:
            row = tuple(((slots.max(0) * stretches // align).astype(int) * align).tolist())
            counts[row] = rows_needed(sample, row, align, SLIVER_COST)
    # The power favours small rows a little: the time of attention grows with their square.
    row = min(counts, key=lambda row: counts[row] * math.prod(row) ** 1.05)
    # The last batch may be nearly empty, so there should be several.
    rows = min(counts[row] // 4, _BATCH_POSITIONS // math.prod(row), _MOST_ROWS)
    return max(rows, 1), *row


def _compile(fn: Callable[[Any], Any], example: Any) -> Callable[[Any], Any]:
    """As ``jit``, but the weights that ``fn`` closes over are operands and not constants.

    As constants they would be copied into the program, which XLA then takes long to compile.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(example)
    weights, tree = jax.device_put(traced.consts), jax.tree.structure(shapes)
    run = jax.jit(
        lambda weights, x: jax.core.eval_jaxpr(traced.jaxpr, weights, *jax.tree.leaves(x))
    )
    return lambda x: jax.tree.unflatten(tree, run(weights, x))


def _plan(
    fn: Callable[[Any], Any], items: list[np.ndarray], spatial_axes: Any, shape: Any
) -> Iterator[tuple[Packed, np.ndarray]]:
    """The batches. Every item is checked first, so that no work is lost to a late error."""
    kind = ItemType.of(items[0], spatial_axes)
    sizes = [kind.size_of(index, item) for index, item in enumerate(items)]
    needs = find_needs(fn, items[0], kind.spatial_axes)
    slots = -(-np.add(sizes, needs.gap) // needs.align) * needs.align
    rules: dict[str, Any] = {name: getattr(needs, name) for name in ("align", "gap", "multiple_of")}
    canvas = Canvas.parse(_choose_shape(slots, needs.align) if shape is None else shape, **rules)
    for index, size in enumerate(sizes):
        canvas.extent_of(index, size)
    needs.check(np.array(sizes))
    # Twice the usual number of items in a batch seldom leaves a row short.
    usual = math.prod(canvas.shape) / slots.prod(1, dtype=float).mean()
    max_items = min(math.ceil(2 * usual), len(items))
    return pack_batches(
        items, canvas.shape, max_items=max_items, spatial_axes=kind.spatial_axes, **rules
    )


def _by_item(results: Any, indices: np.ndarray) -> Iterator[tuple[int, Any]]:
    is_packed = lambda node: isinstance(node, Packed)
    leaves, tree = jax.tree.flatten(jax.device_get(results), is_packed)
    columns = [unpack(leaf) if is_packed(leaf) else leaf for leaf in leaves]
    for slot, index in enumerate(indices[indices >= 0].tolist()):
        yield index, jax.tree.unflatten(tree, [column[slot] for column in columns])


def _in_batches(
    fn: Callable[[Any], Any], batches: Iterator[tuple[Packed, np.ndarray]]
) -> Iterator[tuple[int, Any]]:
    """Each item's index and result. A batch is started before the one before it is awaited."""
    packed, indices = next(batches)
    run = _compile(per_item(fn), packed)
    waiting = _by_item(run(packed), indices)
    for packed, indices in batches:
        started = _by_item(run(packed), indices)
        yield from waiting
        waiting = started
    yield from waiting


@names_errors
def map_items(
    fn: Callable[[jax.Array], Any],
    items: Iterable[ArrayInput],
    *,
    spatial_axes: IntsLike | None = None,
    shape: Sequence[int] | None = None,
    progress: bool = True,
) -> list[Any]:
    """``[fn(item) for item in items]``, for items of different sizes, from one compiled program.

    It finds what the model needs, chooses a canvas, and runs `per_item` on each batch.

    Args:
        fn: A function of one item, as in `per_item`. It may close over a model's weights.
        items: Arrays of one type. All are read before the first is computed.
        spatial_axes: The one to three axes of an item that vary; by default, those that do.
        shape: The canvas, ``(rows, *spatial)``. The default holds a few of the largest items.
        progress: Whether to show a bar on standard error, once the work has taken three seconds.

    Returns:
        Each item's result, with NumPy arrays for its leaves.
    """
    arrays = list(as_items(items))
    if not arrays:
        return []
    sides = zip(*(array.shape for array in arrays), strict=False)
    varying = [axis for axis, side in enumerate(sides) if len(set(side)) > 1]
    results: Iterator[tuple[int, Any]]
    if len({(array.shape, array.dtype) for array in arrays}) == 1:  # there is nothing to pack
        results = enumerate(map(jax.device_get, map(_compile(fn, arrays[0]), arrays)))
    else:
        axes = (varying or 0) if spatial_axes is None else spatial_axes
        results = _in_batches(fn, _plan(fn, arrays, axes, shape))
    done = dict(tqdm.tqdm(results, total=len(arrays), unit="item", delay=3, disable=not progress))
    return [done[index] for index in range(len(arrays))]
