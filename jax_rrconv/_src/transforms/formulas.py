"""Integer formulas in the sizes of an item, such as ``(height + 1) // 2``.

Two formulas are one object if they are one function, however they were written. JAX's own symbolic
dimensions lack that, and so cannot add a ResNet's shortcut to its branch.

No algebra is needed to tell. Sums, products and quotients by constants are polynomials on each
class of remainders, so their values on a long run of sizes determine them. Each formula keeps its
values at such a set of *samples*.
"""

import dataclasses
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

# The samples are three runs of this length: the smallest sizes, scattered ones, and large ones.
RUN = 8192
LARGE = slice(2 * RUN, None)
_FAR = 10**40  # so many multiples that only a formula's leading term matters

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    ">=": lambda a, b: (a >= b) * 1,
    "==": lambda a, b: (a == b) * 1,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    samples: np.ndarray
    far: int  # its value far beyond the samples
    symbol: str  # an operation, or the name of a variable
    operands: tuple["Formula | int", ...] = ()
    variable: int | None = None

    def evaluate(self, variables: Sequence[Any], known: dict[Any, Any]) -> Any:
        """On NumPy or JAX arrays. ``known`` keeps the values of its parts."""
        if self.variable is not None:
            return variables[self.variable]
        if self not in known:
            a, b = (
                x if isinstance(x, int) else x.evaluate(variables, known) for x in self.operands
            )
            if self.symbol in (">=", "==") and any(isinstance(x, jax.Array) for x in (a, b)):
                a, b = (
                    min(max(x, -(2**31)), 2**31 - 1) if isinstance(x, int) else x for x in (a, b)
                )
            known[self] = _OPERATIONS[self.symbol](a, b)
        return known[self]

    def evaluate_as(self, dtype: Any, variables: Sequence[Any], largest: Sequence[int]) -> Any:
        """In a float type, which takes over from 32-bit integers wherever they might overflow."""
        parts: dict[Any, Any] = {}
        self.evaluate(largest, parts)
        if all(abs(part) < 2**30 for part in parts.values()):
            return self.evaluate(variables, {}).astype(dtype)
        convert = lambda x: (
            float(x) if isinstance(x, int) else x.evaluate_as(dtype, variables, largest)
        )
        return _OPERATIONS[self.symbol](*map(convert, self.operands))

    @functools.cached_property
    def _variables(self) -> dict[int, "Formula"]:
        if self.variable is not None:
            return {self.variable: self}
        parts = (x._variables for x in self.operands if isinstance(x, Formula))
        return functools.reduce(operator.or_, parts)

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        """The variables on which it depends, which may be fewer than it mentions."""
        if len(self._variables) == 1:
            return tuple(self._variables)
        points = {axis: x.samples[::16].astype(object) for axis, x in self._variables.items()}
        moved = lambda axis: self.evaluate(points | {axis: np.roll(points[axis], 1)}, {})  # type: ignore[arg-type]
        return tuple(axis for axis in sorted(points) if (moved(axis) != self.samples[::16]).any())

    @functools.cached_property
    def slope(self) -> Fraction:
        """Its ratio to the product of its variables, for large items: 1/2 after a stride of 2."""
        product = math.prod(self._variables[axis].far for axis in self.axes)
        return Fraction(self.far, product).limit_denominator(10**12)

    def __repr__(self) -> str:
        if not self.operands:
            return self.symbol
        if len(self.axes) == 1 and self.slope:  # most are (a * size + b) // c
            variable, (a, c) = self._variables[self.axes[0]], self.slope.as_integer_ratio()
            b = int((c * self.samples - a * variable.samples).max())
            if ((a * variable.samples + b) // c == self.samples).all():
                text = f"{a} * " * (a != 1) + f"{variable}" + f" {'+-'[b < 0]} {abs(b)}" * (b != 0)
                return text if c == 1 else f"({text}) // {c}" if b else f"{text} // {c}"
        parts = (f"({x})" if getattr(x, "operands", ()) else str(x) for x in self.operands)
        return f" {self.symbol} ".join(parts)


class Algebra:
    """The formulas in variables that are multiples of the given numbers."""

    def __init__(self, multiples: tuple[int, ...]) -> None:
        rng, large = np.random.default_rng(0), 2**28 if len(multiples) == 1 else 2**14
        names = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
        self._distinct: dict[tuple[bytes, int], Formula] = {}
        self._results: dict[tuple[Any, ...], Formula | int] = {}
        self.variables = []
        for axis, multiple in enumerate(multiples):
            first = max(large // multiple, 2)
            scattered = np.exp(rng.uniform(0, math.log(first), RUN)).astype(np.int64)
            runs = np.arange(1, RUN + 1), scattered, first + rng.permutation(RUN)
            name = names[len(multiples)][axis] if len(multiples) in names else f"size{axis}"
            variable = Formula(
                multiple * np.concatenate(runs), multiple * _FAR, name, variable=axis
            )
            self.variables.append(self._intern(variable))

    def _intern(self, formula: Formula) -> Formula | int:
        """Only a comparison needs the small samples, where a size may be 0 or divide another."""
        telling = formula.samples if formula.symbol in (">=", "==") else formula.samples[LARGE]
        if (telling == telling[0]).all() and telling[0] == formula.far:
            return int(formula.far)
        digest = hashlib.md5((telling % 2**62).astype(np.int64), usedforsecurity=False).digest()
        return self._distinct.setdefault((digest, formula.far), formula)

    def apply(self, symbol: str, a: Formula | int, b: Formula | int) -> Formula | int:
        """An int if the result is the same for all sizes."""
        if (symbol, a, b) not in self._results:
            self._results[symbol, a, b] = self._apply(symbol, a, b)
        return self._results[symbol, a, b]

    def _apply(self, symbol: str, a: Formula | int, b: Formula | int) -> Formula | int:
        x, y = (np.asarray(getattr(operand, "samples", operand)) for operand in (a, b))
        largest = [int(np.abs(side).max()) for side in (x, y)]
        if (math.prod(largest) if symbol == "*" else sum(largest)) >= 2**63:
            x, y = x.astype(object), y.astype(object)
        far_x, far_y = (getattr(operand, "far", operand) for operand in (a, b))
        if symbol == "//" and isinstance(b, Formula):  # which is 0 for some sizes, as n % 4 is
            if a is b:
                return 1
            y, far_y = np.where(y == 0, 1, y), far_y or 1
        samples = _OPERATIONS[symbol](x, y)
        if np.abs(samples).max() < 2**63:
            samples = samples.astype(np.int64)
        return self._intern(Formula(samples, _OPERATIONS[symbol](far_x, far_y), symbol, (a, b)))


algebra = functools.lru_cache(maxsize=8)(Algebra)
