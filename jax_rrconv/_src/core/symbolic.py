"""Symbolic dimensions of our own, through parts of JAX that are not public.

As in `compat`, each entry says when it can go.
"""

import contextlib
import operator
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core, dtypes
from jax._src.export import shape_poly
from jax._src.lax import convolution
from jax._src.nn import functions
from jax._src.numpy import lax_numpy

from jax_rrconv._src.core.padding import gather_copies

# JAX's shape rules catch this where they can do without an answer.
UndecidedComparison: Any = core.InconclusiveDimensionOperation
# Libraries such as Keras know a symbolic dimension by this base class.
SymbolicDimension: Any = shape_poly._DimExpr


def is_exported_dimension(size: Any) -> bool:
    """Whether it is one of ``jax.export``'s own, and not of an item's sizes under `per_item`."""
    return type(size) is SymbolicDimension


def register_dimension_type(cls: type) -> None:
    """Lets instances stand in shapes and for Python integers, as those of ``jax.export`` do.

    This can go when JAX has a public way to define a symbolic dimension.
    """
    core.pytype_aval_mappings[cls] = lambda _: core.dim_value_aval()
    dtypes.register_weak_scalar_type(cls)
    dtypes.python_scalar_types.add(cls)
    dtypes.python_scalar_types_to_dtypes[cls] = dtypes.python_scalar_types_to_dtypes[int]
    dtypes.register_canonicalize_value_handler(cls, None)


def dimension_as_value(dimension: Any) -> jax.Array:
    """Stages a ``dim_as_value``. This can go with `register_dimension_type`."""
    return shape_poly.dim_as_value_p.bind(dim=dimension)


def _index(number: Any) -> Any:
    return number if isinstance(number, SymbolicDimension) else operator.index(number)


def _window_mask(queries: Any, keys: Any, window: tuple[int, int]) -> jax.Array:
    behind = jnp.arange(queries)[:, None] - jnp.arange(keys)[None]
    return ((behind <= window[0]) & (-behind <= window[1]))[None, None]


_jax_pad = lax_numpy._pad


def _pad(array: jax.Array, widths: Any, mode: str, *options: Any) -> jax.Array:
    """JAX branches on whether there is any padding, which ``-n % 4`` leaves open."""
    try:
        return _jax_pad(array, widths, mode, *options)
    except UndecidedComparison:
        has_copies = mode in ("wrap", "reflect", "symmetric") and options[-1] != "odd"
        if not has_copies or any(n < 0 for w in widths for n in w):
            raise
    for axis, pair in enumerate(map(tuple, widths)):
        array = array if pair == (0, 0) else gather_copies(array, axis, pair, mode)
    return array


# Each gives the same results as what it replaces. It can go once that takes symbolic dimensions.
_REPLACEMENTS = (
    # The primitive takes padding that depends on a size, as its own gradients have.
    (convolution, "operator", types.SimpleNamespace(**vars(operator) | {"index": _index})),
    (functions, "_get_window_mask", _window_mask),
    (lax_numpy, "_pad", _pad),
)


@contextlib.contextmanager
def lenient_wrappers() -> Iterator[None]:
    """Lets symbolic dimensions through JAX's functions where only their Python needs an int."""
    with contextlib.ExitStack() as restore:
        for module, name, replacement in _REPLACEMENTS:
            restore.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, replacement)
        yield
