"""Checks of the public functions' values and options."""

import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_rrconv._src.core.epilogue import ACTIVATIONS
from jax_rrconv._src.core.spec import ForcedFamily, Shape, Shaped

ArrayInput = ArrayLike | Sequence[Any]
Activation = str | Callable[..., Any] | None

_P = ParamSpec("_P")
_R = TypeVar("_R")

_ACTIVATION_NAMES = (*ACTIVATIONS, "swish")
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


def warn(message: str) -> None:
    """The warning points at the caller of the public function."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    own = itertools.takewhile(lambda name: name.split(".")[0] in ("jax", "jax_rrconv"), modules)
    warnings.warn(message, stacklevel=len(list(own)) + 1)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        raise ValueError(
            f"{name}={value!r} must be None or one of {', '.join(map(repr, choices))}."
        )


def check_implementation(implementation: Any) -> None:
    if not isinstance(implementation, ForcedFamily):
        check_choice("implementation", implementation, ("native", "xla"))


def is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer))


def holds(dtype: Any, other: Any) -> bool:
    """Whether the type has every value of the other."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, other) == dtype


def parse_activation(activation: Any) -> str | None:
    """The name under which the primitives know an activation."""
    for name in ACTIVATIONS:
        if callable(activation) and activation is getattr(jax.nn, name, None):
            return name
    if activation is None or (isinstance(activation, str) and activation in _ACTIVATION_NAMES):
        return "silu" if activation == "swish" else activation
    names = ", ".join(map(repr, _ACTIVATION_NAMES))
    raise ValueError(
        f"activation={activation!r} must be None, one of {names}, or the jax.nn function of that "
        "name. Apply any other to the result."
    )


def check_no_channel_axis(name: str, shape: tuple[int, ...], window: tuple[int, ...]) -> None:
    """Warns of a last axis that looks like one of channels. A lone token or pixel does not."""
    if len(shape) > max(len(window), 2) and shape[-1] == 1 != shape[-2] and max(window) > 1:
        warn(
            f"{name} has shape {shape}, so the window {window} runs over its last axes, "
            f"{shape[-len(window) :]}. If the last is an axis of channels, pass {name}[..., 0]."
        )


def parse_flag(name: str, value: Any) -> bool:
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, and known while tracing; got {value!r}.")
    return bool(value)


def _refuse_containers(name: str, value: Any, contents: str) -> None:
    """NumPy would take these for one object, and JAX for the description of a type."""
    if isinstance(value, Collection) and not (
        isinstance(value, Sequence) or hasattr(value, "shape") or hasattr(value, "__array__")
    ):
        raise TypeError(f"{name} must be an array of {contents}; got a {type(value).__name__}.")


def known_values(value: Any) -> np.ndarray | None:
    """An array's values, unless it is traced or partly in another process."""
    is_hidden = lambda leaf: (
        isinstance(leaf, jax.core.Tracer)
        or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable)
    )
    return None if any(map(is_hidden, jax.tree.leaves(value))) else np.asarray(value)


def as_array(name: str, value: Any, contents: str) -> jax.Array | np.ndarray:
    """Host data stays a NumPy array, so that it can be checked before JAX narrows it."""
    if isinstance(value, jax.Array):
        return value
    _refuse_containers(name, value, contents)
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    try:
        return jnp.asarray(value) if on_device else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of {contents}: {error}") from None


def as_array_of(
    name: str, value: Any, contents: str, *kinds: Any, hint: str = "", or_empty: bool = False
) -> jax.Array | np.ndarray:
    """As `as_array`, with a type of one of these kinds. With ``or_empty``, ``[]`` passes too."""
    array = as_array(name, value, contents)
    if any(jnp.issubdtype(array.dtype, kind) for kind in kinds) or (or_empty and not array.size):
        return array
    got = "None" if value is None else array.dtype
    raise TypeError(f"{name} must hold {contents}; got {got}. {hint}".rstrip())


def check_shape(name: str, array: Shaped, wanted: Shape, meaning: str) -> None:
    if array.shape != wanted:
        raise ValueError(f"{name} has shape {array.shape}; it must be {wanted}, {meaning}.")


def as_integers(name: str, value: Any, dtype: str) -> jax.Array:
    """An array of exactly ``dtype``, or of a type that JAX makes it, or a list whose values fit."""
    array = as_array(name, value, f"{dtype} values")
    typed = hasattr(value, "dtype") or isinstance(array, jax.Array)
    if array.dtype.kind not in "iu" or (
        typed and jax.dtypes.canonicalize_dtype(array.dtype) != dtype
    ):
        raise TypeError(f"{name} must be {dtype}; got {'None' if value is None else array.dtype}.")
    if isinstance(array, np.ndarray) and not np.array_equal(array.astype(dtype), array):
        raise ValueError(
            f"{name} has values from {array.min()} to {array.max()}; they must fit in {dtype}."
        )
    return jnp.asarray(array.astype(dtype))


def as_indices(name: str, value: Any) -> jax.Array | np.ndarray:
    """Integers of any type as int32. Those beyond its range become its ends, and never wrap."""
    array = as_array_of(name, value, "integers", jnp.integer, or_empty=True)
    if jnp.issubdtype(array.dtype, jnp.integer) and not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(jnp.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return array.astype(np.int32)


def as_scale(name: str, value: Any, channels: int | None = None) -> jax.Array | np.ndarray:
    """A float32 scalar, or one for each of ``channels``. A traced value cannot be checked."""
    scale = as_array_of(name, value, "real numbers", jnp.floating, jnp.integer)
    if scale.shape not in ((), (channels,)):
        each = "" if channels is None else f", or ({channels},), one per output channel"
        raise ValueError(f"{name} has shape {scale.shape}; it must be a scalar{each}.")
    if isinstance(scale, jax.core.Tracer):
        return scale.astype(jnp.float32)
    known, limits = np.asarray(scale, np.float64), np.finfo(np.float32)
    bad = known[~((known >= limits.tiny) & (known <= limits.max))]
    if bad.size:
        raise ValueError(
            f"{name} has the value {bad[0]:g}; a scale must be positive and finite, from "
            f"{limits.tiny:.2g} to {limits.max:.2g}."
        )
    return known.astype(np.float32)


def as_numbers(name: str, value: Any) -> jax.Array:
    _refuse_containers(name, value, "numbers")
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None


def as_values(inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Converts named inputs to arrays of the one float type that they promote to."""
    arrays = {name: as_numbers(name, value) for name, value in inputs.items()}
    types = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
    rule = f"values must promote to one of {', '.join(_VALUE_TYPES)}; {types}."
    try:
        dtype = jnp.result_type(*arrays.values())
    except ValueError as error:
        raise TypeError(rule) from error
    if dtype.name not in _VALUE_TYPES:
        raise TypeError(rule)
    return {name: lax.convert_element_type(array, dtype) for name, array in arrays.items()}


def parse_value_type(dtype: Any) -> jnp.dtype:
    rule = f"dtype={dtype!r} must be None or one of {', '.join(_VALUE_TYPES)}."
    try:
        parsed = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(rule) from None
    if parsed.name not in _VALUE_TYPES:
        raise TypeError(rule)
    return jnp.dtype(jax.dtypes.canonicalize_dtype(parsed))


def parse_precision(precision: Any) -> tuple[lax.Precision, lax.Precision]:
    """Reads ``jax.default_matmul_precision`` now: the lowering may run outside its scope."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    is_preset = isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    if is_preset or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        precision = "default"  # lax's convolution takes an algorithm for dot products so too
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    try:
        lhs, rhs = (lax.Precision(entry) for entry in pair)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision={precision!r} must be None, a lax.Precision, its name ('default', 'high', "
            "'highest'), a pair of these, or a dot algorithm."
        ) from None
    return lhs, rhs
