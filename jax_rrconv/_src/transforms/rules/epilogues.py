"""The steps that `fuse_epilogues` has joined to a convolution or a norm, as a kernel takes them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_rrconv._src.core.spec import accumulator
from jax_rrconv._src.transforms.items import Items
from jax_rrconv._src.transforms.moving import laid_out
from jax_rrconv._src.transforms.program import Step
from jax_rrconv._src.transforms.rules.shapes import reshaped
from jax_rrconv._src.transforms.values import Layout, Operand, Value


class Epilogue:
    """``activation(scale * y + bias + residual)``. Any of the four may be None."""

    def __init__(self, step: Step, operands: Sequence[Operand], channels: int) -> None:
        self.dtype, self._shape = step.outputs[0].dtype, step.shape
        self.shape = step.params.get("unfused_shape", step.shape)
        self.activation = step.params.get("activation")
        self.scale: Any = None
        self.bias: Any = None
        self._residual: Any = None
        for link, operand in zip(step.params.get("links", ()), operands, strict=True):
            if link == "residual":
                self._residual = operand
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

    def residual(self, items: Items, layout: Layout) -> Value | None:
        if self._residual is None:
            return None
        return laid_out(items, reshaped(items, self._residual, layout.shape), layout)

    def finish(self, items: Items, y: Value) -> Value:
        return y if y.shape == self._shape else reshaped(items, y, self._shape)
