"""The sizes with which one item is traced. They stand in shapes, where JAX expects integers.

A trace at fixed sizes would bake them into every mean and every SAME padding. With a `Size`, each
use shows in the jaxpr, and each comparison comes here. If the answer depends on the item, as for
``length >= 400``, we pick one and keep it as a *condition* that every item has to meet.
"""

import dataclasses
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_rrconv._src.core import symbolic
from jax_rrconv._src.transforms.errors import is_in_library, users_line
from jax_rrconv._src.transforms.formulas import LARGE, RUN, Formula, algebra

Dim = Any  # an int or a Size
Shape = tuple[Dim, ...]
_NO_LIMIT = 2**30  # JAX compares sizes with such numbers to choose an integer type


class DependsOnSize(TypeError, symbolic.UndecidedComparison):  # type: ignore[misc]
    """Python needs a value that differs from item to item."""


@dataclasses.dataclass(frozen=True)
class Branch:
    """A comparison whose other answer is worth a second trace."""

    answer: bool
    text: str
    is_users: bool  # if not, JAX may have been checking a limit, which matters only if it fails


def _asker() -> Any:
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _is_asked_by_jax() -> bool:
    """JAX and this library are written for symbolic sizes: to them, ``==`` means always equal."""
    return _asker().f_globals.get("__name__", "").partition(".")[0] in ("jax", "jax_rrconv")


class Scope:
    """The sizes of one trace, and what it has assumed about them.

    Args:
        multiples: For each variable, a number that divides it.
        answers: For the first branches.
        is_pinned: Whether the variables equal those numbers, as the axes of an array do.
        sizes_coincide: The answer to whether two sizes are equal, if they are so only at 1.
    """

    def __init__(
        self,
        multiples: Sequence[int],
        answers: Sequence[bool] = (),
        is_pinned: bool = False,
        sizes_coincide: bool = False,
    ) -> None:
        self._sizes_coincide = sizes_coincide
        self.multiples, self.is_pinned = tuple(multiples), is_pinned
        self._algebra, self._answers = algebra(self.multiples), answers
        self._sizes: dict[Formula, Size] = {}
        self.variables = [self._size(formula) for formula in self._algebra.variables]
        self.conditions: dict[Formula, bool] = {}
        self.allowed = np.arange(3 * RUN) < (1 if is_pinned else 3 * RUN)  # of the samples
        self.branches: list[Branch] = []
        self.strides = [1] * len(multiples)  # multiples that would make every quotient exact
        self.coincidences: list[Size] = []  # where that was asked
        self.refused: Exception | None = None  # the last error that we raised in the user's code
        self.is_tracing = True

    def _size(self, formula: Formula | int) -> Dim:
        if isinstance(formula, int):
            return formula
        return self._sizes.setdefault(formula, Size(self, formula))

    def apply(self, symbol: str, a: Dim, b: Dim) -> Dim:
        if any(isinstance(x, Size) and x.scope is not self for x in (a, b)):
            raise TypeError("sizes from two calls of per_item or per_region cannot be combined.")
        operands = (x.formula if isinstance(x, Size) else operator.index(x) for x in (a, b))
        return self._size(self._algebra.apply(symbol, *operands))

    def divide(self, a: Dim, b: Dim) -> Dim:
        quotient = self.apply("//", a, b)
        if not isinstance(b, Size):
            for axis in a.axes:
                stride = (a.slope / b).denominator if len(a.axes) == 1 else 1
                if stride > RUN * self.multiples[axis]:
                    raise DependsOnSize(f"({a}) // {b} takes a total stride of over {RUN}")
                self.strides[axis] = math.lcm(self.strides[axis], stride)
            return quotient
        if quotient * b == a:
            return quotient
        if not isinstance(a, Size) and b >= abs(a) + (a > 0):
            return -1 if a < 0 else 0
        raise DependsOnSize(f"{a} is divided by {b}, which leaves a remainder")

    def samples(self, size: Dim) -> np.ndarray:
        """Its values for items that meet the conditions."""
        return size.formula.samples[self.allowed] if isinstance(size, Size) else np.array([size])

    def decide(
        self, symbol: str, a: Dim, b: Dim, prefer: bool | None = None, may_be_check: bool = False
    ) -> bool:
        """``a >= b`` or ``a == b``.

        If that changes at some size, the answer is ``prefer``, or else that of large items. If it
        keeps changing, as with a remainder, there is none.
        """
        truth = self.apply(symbol, a, b)
        if not isinstance(truth, Size):
            return bool(truth)
        holds = self.samples(truth) == 1
        answer = bool(holds[0])
        if holds.any() and not holds.all():
            large = truth.formula.samples[LARGE]
            if large.min() != large.max():
                raise DependsOnSize(f"{a} {symbol} {b} is true of some items and false of others")
            longest = np.maximum.reduce([self.samples(x) for x in (a, b) if isinstance(x, Size)])
            # An axis of 1 or 0 is a special case in much code, and no reason to refuse it.
            if is_trivial := longest[holds != large[0]].max(initial=0) <= 1:
                prefer = None
            answer = bool(large[0]) if prefer is None else prefer
            is_users = not _is_asked_by_jax()
            if (
                is_trivial
                and is_users
                and symbol == "=="
                and isinstance(b, Size)
                and self.is_tracing
            ):
                self.coincidences.append(truth)
                return self._sizes_coincide
            if not is_trivial and (is_users or (may_be_check and self.is_tracing)):
                answer = self._branch(answer, f"{a} {symbol} {b}", is_users)
        self.require(truth, answer)
        return answer

    def require(self, truth: "Size", answer: bool) -> None:
        self.conditions[truth.formula] = answer
        self.allowed = self.allowed & (truth.formula.samples == answer)

    def _branch(self, answer: bool, text: str, is_users: bool) -> bool:
        if not self.is_tracing:
            raise DependsOnSize(f"a derivative rule branches on {text}")
        if len(self.branches) < len(self._answers):
            answer = self._answers[len(self.branches)]
        self.branches.append(Branch(answer, f"{text}{users_line()}", is_users))
        return answer


def _is_integer(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.shape == () and value.dtype.kind in "iu"
    return is_array or isinstance(value, int | np.integer | Size)


def _method(
    on_arrays: Callable[[Any, Any], Any], on_sizes: Any = None, is_reflected: bool = False
) -> Any:
    """An operator. With anything but an integer, the size becomes a traced value."""

    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, tuple | list | str):
            return NotImplemented
        order = -1 if is_reflected else 1
        if on_sizes and _is_integer(other):
            return on_sizes(self.scope, *(self, other)[::order])
        return on_arrays(*(self.dimension_as_value(), other)[::order])

    return method


def _methods(on_arrays: Callable[[Any, Any], Any], on_sizes: Any = None) -> tuple[Any, Any]:
    return _method(on_arrays, on_sizes), _method(on_arrays, on_sizes, is_reflected=True)


def _at_least(scope: Scope, a: Dim, b: Dim) -> bool:
    if isinstance(a, Size):
        return scope.decide(">=", a, b, prefer=None if isinstance(b, Size) else True)
    return scope.decide(">=", a, b, prefer=bool(a >= _NO_LIMIT), may_be_check=a < _NO_LIMIT)


def _divmod(scope: Scope, a: Dim, b: Dim) -> tuple[Dim, Dim]:
    quotient = scope.divide(a, b)
    return quotient, a - quotient * b


class Size(symbolic.SymbolicDimension):  # type: ignore[misc]
    """A formula in one trace. Equal sizes are the same object."""

    __array_priority__ = 1000  # so that NumPy leaves its operators to us

    def __init__(self, scope: Scope, formula: Formula) -> None:
        self._scope, self.formula = scope, formula

    scope = property(lambda self: self._scope)
    axes = property(lambda self: self.formula.axes)
    slope = property(lambda self: self.formula.slope)

    __add__, __radd__ = _methods(operator.add, lambda scope, a, b: scope.apply("+", a, b))
    __sub__, __rsub__ = _methods(operator.sub, lambda scope, a, b: scope.apply("-", a, b))
    __mul__, __rmul__ = _methods(operator.mul, lambda scope, a, b: scope.apply("*", a, b))
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv, Scope.divide)
    __mod__, __rmod__ = _methods(operator.mod, lambda *args: _divmod(*args)[1])
    __divmod__, __rdivmod__ = _methods(divmod, _divmod)
    __truediv__, __rtruediv__ = _methods(operator.truediv)
    __ge__, __le__ = _methods(operator.ge, _at_least)
    __lt__, __gt__ = _methods(operator.lt, lambda *args: not _at_least(*args))
    __rpow__ = _method(operator.pow, is_reflected=True)
    __hash__ = object.__hash__

    def __pow__(self, power: Any) -> Any:
        if isinstance(power, int) and power >= 0:
            return math.prod([self] * power)
        return self.dimension_as_value() ** (power * 1.0)

    def __neg__(self) -> Dim:
        return 0 - self

    def __eq__(self, other: Any) -> bool:
        if self is other:
            return True
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        scope = self.scope
        if not _is_integer(other) or getattr(other, "scope", scope) is not scope:
            return False
        if not _is_asked_by_jax():
            return scope.decide("==", self, other)
        # An array's axis may meet a table of just its length. Only axes of 1 are broadcast.
        is_alike = getattr(other, "axes", self.axes) == self.axes if scope.is_pinned else False
        return is_alike and scope.is_tracing and 1 != scope.samples(self) == scope.samples(other)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        error = DependsOnSize(
            f"len, range, math, NumPy and static arguments need a fixed number, which {self} is not"
        )
        # Libraries try this to tell whether a size is symbolic.
        if not (_is_asked_by_jax() or is_in_library(_asker().f_code.co_filename)):
            self.scope.refused = error
        raise error

    __int__ = sqrt = log = log2 = __index__  # NumPy looks its functions up by name

    def __repr__(self) -> str:
        return repr(self.formula)

    __str__ = __repr__

    def __deepcopy__(self, _: Any) -> "Size":
        return self

    def dimension_as_value(self) -> jax.Array:
        return symbolic.dimension_as_value(self)

    __jax_array__ = dimension_as_value

    # JAX's max_dim and min_dim call these. With a constant first, they call rmax and rmin.

    def _choose(self, a: Dim, b: Dim, is_maximum: bool) -> Dim:
        """The larger or smaller of two, for items in which ``a >= b`` if that has a threshold."""
        try:
            is_ordered = self.scope.decide(
                ">=", a, b, None if isinstance(a, Size) and isinstance(b, Size) else True
            )
        except DependsOnSize:
            is_ordered = self.scope.apply(">=", a, b)
        return b + is_ordered * (a - b) if is_maximum else a + is_ordered * (b - a)

    def max(self, other: Dim) -> Dim:
        return self._choose(self, other, is_maximum=True)

    rmax = max

    def min(self, other: Dim) -> Dim:
        """As in ``x[:2]``, which needs an item of at least 2."""
        return self._choose(self, other, is_maximum=False)

    def rmin(self, other: Dim) -> Dim:
        """As in ``table[:length]``, which needs an item no longer than the table."""
        return self._choose(other, self, is_maximum=False)


symbolic.register_dimension_type(Size)


def varying_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, dim in enumerate(shape) if isinstance(dim, Size))


def collapsed(shape: Shape) -> tuple[int, ...]:
    """With 1 for each varying axis."""
    return tuple(1 if isinstance(dim, Size) else dim for dim in shape)


def replaced(shape: Sequence[Any], entries: dict[int, Any]) -> Shape:
    return tuple(entries.get(axis, dim) for axis, dim in enumerate(shape))
