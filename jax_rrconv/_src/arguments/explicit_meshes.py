"""Public functions on meshes with Explicit axes.

A function runs with those axes made Auto, so that nothing below it handles sharded types, and only
the sharding of its result is worked out here.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

_P = ParamSpec("_P")
_R = TypeVar("_R")

Arguments = Mapping[str, Any]
Entry = str | tuple[str, ...] | None  # of a PartitionSpec
# From a call's arguments to the pytree of `PartitionSpec` for its result.
ResultSpecs = Callable[[AbstractMesh, Arguments], Any]


def _mesh_of(value: Any) -> AbstractMesh | None:
    """The mesh of the first array in ``value`` that has Explicit axes."""
    meshes = (
        jax.typeof(a).sharding.mesh for a in jax.tree.leaves(value) if isinstance(a, jax.Array)
    )
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def entries(value: Any) -> tuple[Entry, ...]:
    """For each axis of an array, the Explicit mesh axes that split it. Host data has no entries."""
    return tuple(jax.typeof(value).sharding.spec) if isinstance(value, jax.Array) else ()


def first_free(
    mesh: AbstractMesh, offers: list[Entry], taken: list[Entry], size: int | None = None
) -> Entry:
    """The first offer that uses no mesh axis twice, and that divides ``size`` if there is one."""
    names = lambda entry: (entry,) if isinstance(entry, str) else entry or ()
    used = {name for entry in taken for name in names(entry)}
    for offer in filter(None, offers):
        ways = math.prod(mesh.shape[name] for name in names(offer))
        if used.isdisjoint(names(offer)) and (size is None or size % ways == 0):
            return offer
    return None


def on_explicit_meshes(
    result_specs: ResultSpecs, *array_names: str
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            context = jax.sharding.get_abstract_mesh()
            mesh = context if context.explicit_axes else _mesh_of((args, kwargs))
            if mesh is None:
                return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = bound.arguments
            arrays = {
                name: arguments[name] for name in array_names if _mesh_of(arguments.get(name))
            }
            specs = result_specs(mesh, arguments)
            call: Callable[..., _R] = function
            return jax.sharding.auto_axes(
                lambda arrays: call(**arguments | arrays),
                axes=mesh.explicit_axes,
                out_sharding=jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs),
            )(arrays)

        return wrapper

    return decorate


def like_batch_of(name: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Shards the result as the axes of ``name`` before its last."""
    return on_explicit_meshes(lambda _, given: PartitionSpec(*entries(given[name])[:-1]), name)
