"""Checks of the public functions' values and options."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

ArrayInput = ArrayLike | Sequence[Any]

_P = ParamSpec("_P")
_R = TypeVar("_R")

_VALUE_TYPES = ("float32", "bfloat16", "float16", "float64")


def names_errors(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Starts the message of an argument error with the name of the public function."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError):
                error.args = (f"{function.__name__}: {error}",)
            raise

    return wrapper


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        raise ValueError(
            f"{name}={value!r} must be None or one of {', '.join(map(repr, choices))}."
        )


def as_values(inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Converts named inputs to arrays of the one float type that they promote to."""
    arrays = {}
    for name, value in inputs.items():
        try:
            arrays[name] = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array of numbers: {error}") from None
    types = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
    rule = f"values must promote to one of {', '.join(_VALUE_TYPES)}; {types}."
    try:
        dtype = jnp.result_type(*arrays.values())
    except ValueError as error:
        raise TypeError(rule) from error
    if dtype.name not in _VALUE_TYPES:
        raise TypeError(rule)
    return {name: lax.convert_element_type(array, dtype) for name, array in arrays.items()}


def parse_precision(precision: Any) -> tuple[lax.Precision, lax.Precision]:
    """Reads ``jax.default_matmul_precision`` now: the lowering may run outside its scope."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
        if precision in lax.DotAlgorithmPreset.__members__:
            precision = "highest"  # Convolutions have no algorithm presets.
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    try:
        lhs, rhs = (lax.Precision(entry) for entry in pair)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision={precision!r} must be None, a lax.Precision, its name ('default', 'high', "
            "'highest') or a pair of these."
        ) from None
    return lhs, rhs
