"""Runs a function on each region of an array by itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rrconv._src.transforms.rules  # noqa: F401
from jax_rrconv._src.arguments.checks import ArrayInput, as_numbers
from jax_rrconv._src.arguments.labels import as_labels
from jax_rrconv._src.arguments.statistics import parse_count, parse_regions
from jax_rrconv._src.transforms.interpreter import run
from jax_rrconv._src.transforms.meshes import with_auto_axes
from jax_rrconv._src.transforms.moving import laid_out, stacked
from jax_rrconv._src.transforms.regions import Regions
from jax_rrconv._src.transforms.sizes import Scope, Size, replaced, varying_axes
from jax_rrconv._src.transforms.tracing import trace_array, trace_function
from jax_rrconv._src.transforms.values import Operand, Value, layout_for, masked, places_of


def _parse_axes(spatial_axes: Any, x: tuple[int, ...], regions: tuple[int, ...]) -> tuple[int, ...]:
    given = np.atleast_1d(np.arange(len(regions) - 1) if spatial_axes is None else spatial_axes)
    rank = len(x) - 1
    is_valid = (
        given.dtype.kind in "iu" and given.ndim == 1 and ((-rank <= given) & (given < rank)).all()
    )
    axes = tuple((given % rank).tolist()) if is_valid else ()
    is_valid = 1 <= len(axes) <= 3 and list(axes) == sorted(set(axes))
    if not is_valid or regions != (x[0], *(x[1 + axis] for axis in axes)) or 0 in regions:
        raise ValueError(
            f"per_region: x has shape {x} and regions {regions}, with {spatial_axes=}. Both must "
            "start with a batch axis, after which regions has the 1 to 3 spatial axes of one "
            "example, in increasing order, and none may be empty."
        )
    return axes


def _regions(scope: Scope, labels: jax.Array, count: int) -> Regions:
    rows = np.arange(len(labels), dtype=np.int32).repeat(count)
    arrays: dict[str, Any] = {
        "origins": rows[:, None],
        "valid": np.ones(len(rows), bool),
        "labels": labels,
    }
    regions = Regions(scope, labels.shape, labels.shape[1:], (), arrays)
    arrays["valid"] = regions.positions(tuple(scope.variables)) > 0
    return regions


def _as_result(regions: Regions, x: Operand) -> jax.Array:
    if not varying_axes(x.shape):
        x = stacked(regions, x)
        return regions.by_row(masked(regions, x.layout, x.data))
    if not (layout := layout_for(regions, x.shape, places_of(x))).places:
        raise TypeError(
            f"per_region: a result of shape {x.shape} has only some of the spatial axes."
        )
    return masked(regions, layout, laid_out(regions, x, layout).data)


def per_region(
    fn: Callable[..., Any], num_regions: int, *, spatial_axes: int | Sequence[int] | None = None
) -> Callable[..., Any]:
    """Runs ``fn``, a function of one example, so that no region of it sees another.

    It is `per_item` for regions of any shape, such as objects or the visible patches of a masked
    autoencoder::

        features = rr.per_region(encoder, 1)(pictures, jnp.where(is_visible, 0, -1))

    Convolutions and pools become their region versions. Labels follow `propagate_regions`, and
    return to the grids that they came from. A reduction over all spatial axes is over the region,
    whose size is its count of positions, and attention stays inside it. Positions are the array's.
    Constant padding goes around the array, and takes the labels at its edge. Whatever treats a
    region as a box, such as a mean along one of two axes or reflected padding, is a `TypeError`.

    Args:
        fn: It gets one example, without the batch axis, and then any further arguments.
        num_regions: The number of regions in each example. It is static.
        spatial_axes: Those of one example; by default the leading ones.

    Returns:
        A function of ``(x, regions, *shared, **shared)``. ``x`` has a batch axis, and ``regions``
        is ``(batch, *spatial)``, as in `region_reduce`. Results with spatial axes have zeros
        outside every region. Others are ``(batch, num_regions, ...)``, with zeros for an empty one.
    """
    if not callable(fn):
        raise TypeError(f"per_region: fn must be a function; got {fn!r}.")
    count = parse_count("num_regions", num_regions)

    @functools.wraps(fn, updated=())
    def mapped(x: ArrayInput, regions: ArrayInput, *args: Any, **kwargs: Any) -> Any:
        data, labels = jnp.asarray(as_numbers("x", x)), as_labels("regions", regions)
        axes = _parse_axes(spatial_axes, data.shape, labels.shape)
        labels = parse_regions(labels, labels.shape, len(axes), count, None)
        labels = jnp.where((labels >= 0) & (labels < count), labels, -1)
        shape = lambda sizes: replaced(data.shape[1:], dict(zip(axes, sizes, strict=True)))

        def tracing(sizes: Sequence[Size]) -> Any:
            def call(example: jax.Array) -> Any:
                own_args, own_kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs))
                return fn(example, *own_args, **own_kwargs)

            return trace_function(call, [jax.ShapeDtypeStruct(shape(sizes), data.dtype)])

        trace = trace_array(tracing, labels.shape[1:])
        jaxpr, tree = trace.result

        def by_region(jaxpr: Any, arrays: Any) -> list[jax.Array]:
            items = _regions(trace.scope, arrays[1], count)
            layout = layout_for(items, shape(trace.scope.variables))
            results = run(items, jaxpr, [Value(masked(items, layout, arrays[0]), layout)])
            return [_as_result(items, result) for result in results]

        has_rows = lambda results: [True] * len(results)
        return tree.unflatten(with_auto_axes(by_region, jaxpr, (data, labels), data, has_rows))

    return mapped
