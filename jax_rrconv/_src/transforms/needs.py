"""What a function needs of the way in which its items are packed."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_rrconv._src.core import compat
from jax_rrconv._src.transforms.passes.simplify import simplified
from jax_rrconv._src.transforms.program import varies
from jax_rrconv._src.transforms.sizes import Scope, Shape, Size, replaced
from jax_rrconv._src.transforms.tracing import trace_function, trace_item


def _shapes(jaxpr: Any) -> Iterator[Shape]:
    """Those of the arrays that running it would make."""
    program = simplified(jaxpr, [False] * len(compat.opened(jaxpr)[0].invars))
    for step in program.steps:
        yield from (node.shape for node in step.outputs)
        for inner in compat.inner_jaxprs(step.origin[0]) if varies(step) else ():
            yield from _shapes(inner)


def meets_conditions(scope: Scope, variables: Any) -> Any:
    """For each item, from NumPy or JAX arrays of their sizes."""
    known: dict[Any, Any] = {}
    meets = variables[0] >= 0
    for formula, answer in scope.conditions.items():
        meets &= formula.evaluate(variables, known) == answer
    return meets


@dataclasses.dataclass(frozen=True)
class Needs:
    """Each tuple has an entry for each varying axis."""

    scope: Scope
    grids: tuple[tuple[Size, ...], ...]  # the sizes that each axis of the canvas takes

    @classmethod
    def of(cls, scope: Scope, jaxpr: Any, rank: int) -> "Needs":
        """The first ``rank`` of the scope's variables lie on the canvas."""
        grids: list[dict[Size, None]] = [{} for _ in range(rank)]
        for shape in dict.fromkeys(_shapes(jaxpr)):
            sizes = [n for n in shape if isinstance(n, Size) and n.slope > 0]
            for size in sizes:
                scope.decide(">=", size, 1, prefer=True)
            if {size.axes for size in sizes} >= {(axis,) for axis in range(rank)}:
                for size in (size for size in sizes if size.axes < (rank,) and len(size.axes) == 1):
                    grids[size.axes[0]][size] = None
        return cls(scope, tuple(map(tuple, grids)))

    @property
    def align(self) -> tuple[int, ...]:
        return tuple(math.lcm(*(size.slope.denominator for size in sizes)) for sizes in self.grids)

    @property
    def multiple_of(self) -> tuple[int, ...]:
        return self.scope.multiples[: len(self.grids)]

    @property
    def gap(self) -> tuple[int, ...]:
        return self.gap_for(self.align)

    def gap_for(self, aligns: Sequence[int]) -> tuple[int, ...]:
        """The least with which an item stays inside its slot on every grid."""
        gaps = [0] * len(self.grids)
        for axis, (sizes, align) in enumerate(zip(self.grids, aligns, strict=True)):
            for size in sizes:
                last_cell = (self.scope.samples(size) - 1) // int(size.slope * align)
                beyond = last_cell * align + 1 - self.scope.samples(self.scope.variables[axis])
                gaps[axis] = max(gaps[axis], int(beyond.max()))
        return tuple(gaps)

    def _smallest(self, axis: int) -> int:
        """With the other axes as in an item that suits. It may lie between two samples."""
        scope, multiple = self.scope, self.scope.multiples[axis]
        others = [int(np.median(scope.samples(v))) for v in scope.variables]
        sampled = scope.variables[axis].formula.samples
        found = scope.samples(scope.variables[axis]).min()
        below = sampled[sampled < found].max(initial=found - multiple)
        near = np.arange(below + multiple, found, multiple)
        sizes = replaced([np.full_like(near, n) for n in others], {axis: near})
        return int(near[meets_conditions(scope, sizes)].min(initial=found))

    @property
    def smallest(self) -> tuple[int, ...]:
        return tuple(map(self._smallest, range(len(self.scope.variables))))

    def check_packing(self, *given: tuple[int, ...]) -> None:
        """Of items packed with this ``align``, ``gap`` and ``multiple_of``."""
        align = tuple(a if a % n == 0 else n for a, n in zip(given[0], self.align, strict=True))
        wanted = align, tuple(map(max, given[1], self.gap_for(align))), self.multiple_of
        options = zip(("align", "gap", "multiple_of"), given, wanted, strict=True)
        if changes := [(name, pair) for name, *pair in options if pair[0] != pair[1]]:
            show = lambda value: value[0] if len(set(value)) == 1 else value
            old, new = (", ".join(f"{n}={show(pair[i])}" for n, pair in changes) for i in (0, 1))
            raise ValueError(
                f"per_item: the items are packed with {old}, which this function cannot work with. "
                f"Pack them with {new}."
            )

    def check(self, sizes: np.ndarray) -> None:
        """``sizes`` is ``(items, axes)``, with zeros for an unused slot."""
        sizes = np.asarray(sizes, np.int64)
        unsuited = np.flatnonzero(~meets_conditions(self.scope, sizes.T) & sizes.any(1))
        if not len(unsuited):
            return
        own = tuple(sizes[unsuited[0]].tolist())
        if any(n < least for n, least in zip(own, self.smallest, strict=True)):
            reason = f"is too small for the function, which needs at least {self.smallest}"
        else:
            conditions = self.scope.conditions.items()
            formula, answer = next((f, a) for f, a in conditions if f.evaluate(own, {}) != a)
            reason = f"does not suit the function, which needs {formula} to be {answer}"
        raise ValueError(f"item {unsuited[0]}, of size {own}, {reason}.")


def find_needs(fn: Callable[[Any], Any], item: Any, spatial_axes: Sequence[int]) -> Needs:
    """For a function of one array, with the type and the other axes of ``item``."""

    def tracing(sizes: Sequence[Size]) -> Any:
        shape = replaced(item.shape, dict(zip(spatial_axes, sizes, strict=True)))
        dtype = jax.dtypes.canonicalize_dtype(item.dtype)
        return trace_function(fn, [jax.ShapeDtypeStruct(shape, dtype)])[0]

    found = trace_item(tracing, [1] * len(spatial_axes))
    return Needs.of(found.scope, found.result, len(spatial_axes))
