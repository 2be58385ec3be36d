"""Traces a function for one item of any size, or says why that cannot be done."""

import dataclasses
import math
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rrconv._src.core import compat, symbolic
from jax_rrconv._src.transforms.errors import users_line
from jax_rrconv._src.transforms.items import STAND_INS
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.sizes import Scope

# From the sizes of an item's varying axes to a jaxpr, or anything else that is made by tracing.
Tracing = Callable[[Sequence[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Trace:
    scope: Scope
    result: Any = None
    error: Exception | None = None


def _check_reshapes(jaxpr: Any, calls: tuple[Any, ...] = ()) -> None:
    """JAX leaves this check out for symbolic sizes."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "reshape":
            old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
            if math.prod(old) != math.prod(new):
                reason = f"{old} and {new} do not always have as many elements"
                raise Step("reshape", [], {}, (eqn, *calls)).refusal(reason)
        for inner in compat.inner_jaxprs(eqn):
            _check_reshapes(inner, (eqn, *calls))


def trace_function(
    function: Callable[..., Any], types: Sequence[Any], axis_name: Any = None
) -> Any:
    """The jaxpr of a function of arrays, and the structure of its result."""
    trees = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        results, tree = jax.tree.flatten(function(*arrays))
        trees.append(tree)
        return list(map(jnp.asarray, results))

    axes = [None] if axis_name is None else [[(axis_name, size)] for size in STAND_INS]
    with jax.disable_jit(False), symbolic.lenient_wrappers():
        jaxprs = [jax.make_jaxpr(flat, axis_env=axis)(*types) for axis in axes]
    _check_reshapes(jaxprs[0])
    if axis_name is not None and not _differ_only_in_count(*jaxprs):
        raise TypeError(
            f"the number of items along {axis_name!r} is not known while tracing, so Python cannot "
            "compute with it. Apply jnp.asarray to it first."
        )
    return jaxprs[0], trees[0]


def _text(traced: Any) -> str:
    """Without the addresses of functions, which each trace makes anew."""
    return re.sub(r" at 0x\w+", "", str(traced))


def _differ_only_in_count(*jaxprs: Any) -> bool:
    """Two traces with different stand-ins show any use of the count that is not the bare number."""
    counts = (rf"(?<![\d.]){n}(?!\d)" for n in STAND_INS)
    texts = {re.sub(count, "count", _text(j)) for j, count in zip(jaxprs, counts, strict=True)}
    constants = ([c for c in jaxpr.consts if isinstance(c, np.ndarray)] for jaxpr in jaxprs)
    pairs = zip(*constants, strict=False)
    return len(texts) == 1 and all(a.tobytes() == b.tobytes() for a, b in pairs)


def _every_path(tracing: Tracing, scope: Scope, decided: int = 0) -> Iterator[Trace]:
    """One trace for each way through the function's branches on a size."""
    try:
        trace = Trace(scope, tracing(scope.variables))
    except Exception as error:
        trace = Trace(scope, error=error)
    if scope.refused and not trace.error:  # the function caught it, and went another way
        trace = Trace(scope, error=scope.refused)
    scope.is_tracing = False
    yield trace
    answers = [branch.answer for branch in scope.branches]
    for i in reversed(range(decided, len(answers))):
        if scope.branches[i].is_users or (trace.error and i == len(answers) - 1):
            other = Scope(scope.multiples, [*answers[:i], not answers[i]])
            yield from _every_path(tracing, other, i + 1)


def _trace(tracing: Tracing, scope: Scope) -> Trace:
    """A branch of which only one side can be traced is an assertion, and becomes a condition."""
    paths = _every_path(tracing, scope)
    first = next(paths)
    working = (trace for trace in paths if trace.error is None)
    found = first if first.error is None else next(working, first)
    if (second := next(working, None)) is None:
        return found
    pairs = zip(found.scope.branches, second.scope.branches, strict=False)
    text = next(a.text for a, b in pairs if a.answer != b.answer)
    return Trace(scope, error=TypeError(f"{_ONE_PROGRAM}, but Python branches on {text}."))


_ONE_PROGRAM = "one program must serve items of all sizes"


def _explained(tracing: Tracing, trace: Trace) -> Exception:
    """An error that ordinary sizes would not cause becomes a `TypeError` that says so."""
    error = trace.error
    assert error is not None
    if not isinstance(error, symbolic.UndecidedComparison) and (
        str(error).startswith(_ONE_PROGRAM) or not _works_for_one_size(tracing, trace.scope)
    ):
        return error
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    first: BaseException = error
    while first.__context__ and type(first.__context__) is type(error):  # Keras rewords errors
        first = first.__context__
    cause = str(first).partition("\n")[0].rstrip(".")
    explained = TypeError(f"{_ONE_PROGRAM}, but{users_line(frames[::-1])}: {cause}.")
    explained.__cause__ = error
    return explained


def _works_for_one_size(tracing: Tracing, scope: Scope) -> bool:
    sizes = [scope.samples(variable) for variable in scope.variables]
    try:
        tracing([int(each[np.abs(each - 256).argmin()]) for each in sizes])
    except Exception:
        return False
    return True


def _prime_factors(number: int) -> list[int]:
    first = next((p for p in range(2, number + 1) if number % p == 0), None)
    return [first, *_prime_factors(number // first)] if first else []


def _rule_out_coincidences(tracing: Tracing, trace: Trace) -> None:
    """A ResNet compares the shapes before and after a stride, which are equal for a size of 1.

    It usually goes the same way even so, because the channels differ, and then takes such items.
    """
    if trace.scope.coincidences:
        other = _trace(tracing, Scope(trace.scope.multiples, sizes_coincide=True))
        if other.error or _text(other.result) != _text(trace.result):
            for truth in trace.scope.coincidences:
                trace.scope.require(truth, False)


def trace_item(tracing: Tracing, multiples: Sequence[int]) -> Trace:
    """With the least multiples of these that work: a skip connection may need even sizes."""
    trace = _trace(tracing, Scope(multiples))
    while trace.error is not None:
        larger = tuple(map(math.lcm, trace.scope.multiples, trace.scope.strides))
        if larger == trace.scope.multiples:
            raise _explained(tracing, trace)
        trace = _trace(tracing, Scope(larger))
    for axis, multiple in enumerate(multiples):
        failed = set()
        for prime in _prime_factors(trace.scope.multiples[axis] // multiple):
            smaller = [m // prime if i == axis else m for i, m in enumerate(trace.scope.multiples)]
            if prime not in failed and not (other := _trace(tracing, Scope(smaller))).error:
                trace = other
            else:
                failed.add(prime)
    _rule_out_coincidences(tracing, trace)
    return trace


def trace_array(tracing: Tracing, shape: Sequence[int]) -> Trace:
    """For axes of known sizes. They are still symbolic, so that their uses show."""
    trace = _trace(tracing, Scope(shape, is_pinned=True))
    if trace.error is not None:
        raise _explained(tracing, trace)
    return trace
