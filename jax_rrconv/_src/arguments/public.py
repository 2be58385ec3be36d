"""What surrounds a public function of arrays.

Outside any transformation it runs as one compiled program. Step by step, each reshape and transpose
would be dispatched on its own, and would copy its array.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jax_rrconv._src.arguments.checks import names_errors
from jax_rrconv._src.arguments.explicit_meshes import Arguments, ResultSpecs, on_explicit_meshes

_P = ParamSpec("_P")
_R = TypeVar("_R")

# These names stand for an array in every function that has them.
_ARRAYS = ("x", "kernel", "bias", "residual", "regions", "out_regions", "mask")


@dataclasses.dataclass(frozen=True)
class _Options:
    """Compared by their text, so that lists and NaN find their program again, and 1.0 is not 1."""

    text: str
    values: Arguments = dataclasses.field(compare=False)


def _passes_through_jit(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # jit would narrow 64-bit labels unseen
        return value.dtype.kind in "fb" or (value.dtype.kind in "iu" and value.itemsize < 8)
    if type(value) is float or (type(value) is int and abs(value) < 2**31):
        return True
    if dataclasses.is_dataclass(value):
        return all(map(_passes_through_jit, vars(value).values()))
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def compiled_when_eager(
    *array_names: str, check_values: Callable[[Arguments], Any] = lambda _: None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """``check_values`` repeats, after the call, the checks that cannot see values under jit."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        call: Callable[..., _R] = function

        def run(options: _Options, arrays: Arguments) -> _R:
            return call(**options.values, **arrays)

        run.__name__ = function.__name__
        compiled = jax.jit(run, static_argnums=0)

        @functools.wraps(function)
        def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            given = dict(zip(positional, args, strict=False), **kwargs)
            arrays = {n: v for n, v in given.items() if n in array_names and _passes_through_jit(v)}
            options = {name: value for name, value in given.items() if name not in arrays}
            is_plain = (
                len(given) == len(args) + len(kwargs)
                and all(isinstance(options.get(name), slice | None) for name in array_names)
                and not any(
                    isinstance(a, jax.Array | np.ndarray)
                    for a in jax.tree.leaves([*options.values()])
                )
            )
            if not is_plain:
                return function(*args, **kwargs)
            results = compiled(_Options(repr(options), options), arrays)
            check_values(given)
            return results

        return wrapper

    return decorate


def public(
    result_specs: ResultSpecs,
    *more_arrays: str,
    check_values: Callable[[Arguments], Any] = lambda _: None,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """`names_errors`, `compiled_when_eager` and `on_explicit_meshes`, on the same arrays."""
    compiled = compiled_when_eager(*_ARRAYS, *more_arrays, check_values=check_values)
    # An eager call takes empty_value as an option, whose value it needs while tracing.
    sharded = on_explicit_meshes(result_specs, *_ARRAYS, *more_arrays, "empty_value")
    return lambda function: names_errors(compiled(sharded(function)))
