"""A jaxpr as a flat list of steps, in which each value knows the step that makes it."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_rrconv._src.core import compat, symbolic
from jax_rrconv._src.core.primitives import vary_alike
from jax_rrconv._src.transforms.errors import users_line
from jax_rrconv._src.transforms.sizes import Shape, Size, varying_axes

_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr", "composite")


@dataclasses.dataclass(eq=False)
class Node:
    """A value, with the shape that it has for one item."""

    shape: Shape
    dtype: Any
    is_shared: bool  # known to be the same for all items
    step: "Step | None" = None
    constant: Any = None

    @property
    def number(self) -> Any:
        """Its value, if it is a scalar that is known while tracing."""
        is_known = isinstance(self.constant, np.ndarray) and self.shape == ()
        return self.constant.item() if is_known else None

    def made_by(self, *names: str) -> "Step | None":
        return self.step if self.step and self.step.name in names else None


@dataclasses.dataclass(eq=False)
class Step:
    name: str  # of the primitive, or of a step of our own
    inputs: list[Node]
    params: Mapping[str, Any]
    origin: tuple[JaxprEqn, ...]  # its equation, then the calls around that
    outputs: list[Node] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    def giving(self, *types: Any) -> "Step":
        """Adds results with these shapes and types."""
        is_shared = all(node.is_shared for node in self.inputs) and not mentions_size(self.params)
        self.outputs = [Node(getattr(t, "shape", ()), t.dtype, is_shared, self) for t in types]
        return self

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """The primitive on other arrays, with some parameters changed."""
        primitive = self.origin[0].primitive
        params = {
            k: None if k in ("sharding", "out_sharding") else v for k, v in self.params.items()
        }
        return primitive.bind(
            *vary_alike(list(arrays)), **primitive.get_bind_params(params | changes)
        )

    def refusal(self, reason: object) -> TypeError:
        """It names the operation, the library function around it, and the user's line."""
        frames = [
            (frame.file_name, frame.line_num)
            for eqn in self.origin
            for frame in getattr(eqn.source_info.traceback, "frames", ())
        ]
        names = [eqn.params["name"] for eqn in self.origin[1:] if "name" in eqn.params]
        outer = f" (in {names[0]})" if names else ""
        what = f"{self.name}{outer}{users_line(frames)}"
        return TypeError(f"{what} cannot be done exactly for each item: {reason}.")


def mentions_size(value: Any) -> bool:
    """Whether there is a varying size anywhere in these parameters or the jaxprs among them."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        return any(map(mentions_size, value))
    if hasattr(value, "eqns"):
        return any(mentions_size(compat.name_and_params(eqn)[1]) for eqn in value.eqns)
    return isinstance(value, Size)


# A function to trace in the place of a step, and the values to call it with.
Substitute = tuple[Callable[..., Any], Sequence[Node]]


class Program:
    """Nested calls are inlined, and ``substitute`` may put simpler steps in the place of any."""

    def __init__(
        self,
        jaxpr: Any,
        shared: Sequence[bool],
        substitute: Callable[[Step], Substitute | None] = lambda _: None,
    ) -> None:
        self._substitute = substitute
        self.steps: list[Step] = []
        variables = zip(compat.opened(jaxpr)[0].invars, shared, strict=True)
        self.inputs = [Node(var.aval.shape, var.aval.dtype, flag) for var, flag in variables]
        self.outputs = self._inline(jaxpr, self.inputs, ())
        self.prune()

    def _inline(self, closed: Any, inputs: Sequence[Node], calls: tuple[Any, ...]) -> list[Node]:
        jaxpr, constants = compat.opened(closed)
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = Node(var.aval.shape, var.aval.dtype, True, constant=value)

        def read(var: Any) -> Node:
            if not isinstance(var, Literal):
                return nodes[var]
            value = np.asarray(var.val, var.aval.dtype)  # type: ignore[attr-defined]
            return Node(value.shape, value.dtype, True, constant=value)

        for eqn in jaxpr.eqns:
            name, params = compat.name_and_params(eqn)
            step = Step(name, list(map(read, eqn.invars)), params, (eqn, *calls))
            step.giving(*(var.aval for var in eqn.outvars))
            nodes.update(zip(eqn.outvars, self._add(step), strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, step: Step) -> list[Node]:
        if found := self._substitute(step):
            function, inputs = found
            try:
                jaxpr = trace(function, inputs)
            except symbolic.UndecidedComparison as error:
                raise step.refusal(error) from None
            return self._inline(jaxpr, inputs, step.origin)
        if step.name in _CALLS:
            return self._inline(compat.inner_jaxprs(step.origin[0])[0], step.inputs, step.origin)
        self.steps.append(step)
        return step.outputs

    def prune(self) -> None:
        """Drops the steps whose results nothing uses."""
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            has_effect = any(eqn.effects for eqn in step.origin[:1])
            if has_effect or needed.intersection(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        self.steps = kept[::-1]

    def users(self) -> dict[Node, list[Step | None]]:
        """None stands for the program's results."""
        users: dict[Node, list[Step | None]] = collections.defaultdict(list)
        for step in self.steps:
            for node in dict.fromkeys(step.inputs):
                users[node].append(step)
        for node in self.outputs:
            users[node].append(None)
        return users


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """The jaxpr of a function of values with these shapes and types."""
    with compat.keeping_types(inputs), jax.disable_jit(False), symbolic.lenient_wrappers():
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))


def varies(step: Step) -> bool:
    """Whether any of its shapes or parameters depends on the item's size."""
    nodes = (*step.inputs, *step.outputs)
    return any(varying_axes(node.shape) for node in nodes) or mentions_size(step.params)
