"""Traces a function for one item of any size, or says why that cannot be done."""

import dataclasses
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax_rrconv._src.core.compat import UndecidedComparison
from jax_rrconv._src.transforms.errors import users_line
from jax_rrconv._src.transforms.sizes import Scope

# From the sizes of an item's varying axes to a jaxpr, or anything else that is made by tracing.
Tracing = Callable[[Sequence[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Trace:
    scope: Scope
    result: Any = None
    error: Exception | None = None


def _every_path(tracing: Tracing, scope: Scope, decided: int = 0) -> Iterator[Trace]:
    """One trace for each way through the function's branches on a size."""
    try:
        trace = Trace(scope, tracing(scope.variables))
    except Exception as error:
        trace = Trace(scope, error=error)
    scope.is_tracing = False
    yield trace
    answers = [branch.answer for branch in scope.branches]
    for i in reversed(range(decided, len(answers))):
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


def _explained(error: Exception) -> Exception:
    if not isinstance(error, UndecidedComparison):
        return error
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    cause = str(error).partition("\n")[0].rstrip(".")
    explained = TypeError(f"{_ONE_PROGRAM}, but{users_line(frames[::-1])}, {cause}.")
    return explained.with_traceback(error.__traceback__)


def _prime_factors(number: int) -> list[int]:
    first = next((p for p in range(2, number + 1) if number % p == 0), None)
    return [first, *_prime_factors(number // first)] if first else []


def trace_item(tracing: Tracing, multiples: Sequence[int]) -> Trace:
    """With the least multiples of these that work: a skip connection may need even sizes."""
    given = trace = _trace(tracing, Scope(multiples))
    while trace.error is not None:
        larger = tuple(map(math.lcm, trace.scope.multiples, trace.scope.strides))
        if larger == trace.scope.multiples:
            raise _explained(trace.error if given.error is None else given.error)
        trace = _trace(tracing, Scope(larger))
    for axis, multiple in enumerate(multiples):
        failed = set()
        for prime in _prime_factors(trace.scope.multiples[axis] // multiple):
            smaller = [m // prime if i == axis else m for i, m in enumerate(trace.scope.multiples)]
            if prime not in failed and not (other := _trace(tracing, Scope(smaller))).error:
                trace = other
            else:
                failed.add(prime)
    return trace


def trace_array(tracing: Tracing, shape: Sequence[int]) -> Trace:
    """For axes of known sizes. They are still symbolic, so that their uses show."""
    trace = _trace(tracing, Scope(shape, is_pinned=True))
    if trace.error is not None:
        raise _explained(trace.error)
    return trace
