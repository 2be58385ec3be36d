"""The steps that `fuse_epilogues` has joined to a convolution or a norm, as a kernel takes them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_rrconv._src.core.spec import accumulator
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.reshaping import reshaped
from jax_rrconv._src.transforms.values import Operand, Value


class Epilogue:
    """``activation(scale * y + bias + residual)``. Any of the four may be None."""

    def __init__(
        self, items: Items, step: Step, operands: Sequence[Operand], channels: int
    ) -> None:
        self.dtype, self._items, self._shape = step.outputs[0].dtype, items, step.shape
        self.shape = step.params.get("unfused_shape", step.shape)
        self.activation = step.params.get("activation")
        self.scale: Any = None
        self.bias: Any = None
        self.residual: Any = None
        for link, operand in zip(step.params.get("links", ()), operands, strict=True):
            if link == "residual":
                self.residual = reshaped(items, operand, self.shape)
                continue
            vector = jnp.broadcast_to(
                jnp.ravel(operand).astype(accumulator(self.dtype)), (channels,)
            )
            vector = {"sub": jnp.negative, "div": jnp.reciprocal}.get(link, jnp.asarray)(vector)
            if link in ("add", "sub"):
                self.bias = vector if self.bias is None else self.bias + vector
            else:
                self.scale = vector if self.scale is None else self.scale * vector
                self.bias = None if self.bias is None else self.bias * vector

    def finish(self, y: Value) -> Value:
        """The kernel's result, in the shape that the last of the steps gives it."""
        return reshaped(self._items, y, self._shape)
