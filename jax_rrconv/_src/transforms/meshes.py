"""Runs a traced item on a mesh. Explicit axes are made Auto, so that no rule sees sharded types."""

import types
from collections.abc import Callable
from typing import Any

import jax

from jax_rrconv._src.arguments.explicit_meshes import entries, on_explicit_meshes
from jax_rrconv._src.core import compat


def with_auto_axes(
    function: Callable[[Any, Any], Any], jaxpr: Any, arrays: Any, canvas: Any, has_rows: Any
) -> Any:
    """``function(jaxpr, arrays)``. Results are split as the canvas's rows are, or not at all.

    ``has_rows`` maps the result to a tree of bools that says which.
    """
    opened, constants = compat.opened(jaxpr)
    found: list[Any] = []

    @on_explicit_meshes(lambda *_: (jax.P(*entries(canvas)[:1]), jax.P()), "given")
    def call(given: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            result = function(types.SimpleNamespace(jaxpr=opened, consts=given[0]), given[1])
        leaves, tree = jax.tree.flatten(result)
        found[:] = tree, jax.tree.leaves(has_rows(result))
        pairs = list(zip(leaves, found[1], strict=True))
        return [a for a, flag in pairs if flag], [a for a, flag in pairs if not flag]

    split, whole = map(iter, call((constants, arrays)))
    return jax.tree.unflatten(found[0], [next(split if flag else whole) for flag in found[1]])
