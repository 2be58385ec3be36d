"""Registers a lowering rule for every platform, and tells it which one to plan for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_rrconv._src.core import compat
from jax_rrconv._src.lowering.plan import NATIVE_PLATFORMS


def register(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """``rule(platform, ctx, *operands, op)`` gets ``"other"`` where no native kernel may run."""

    def lower(platform: str, ctx: Any, *operands: Any, op: Any) -> Any:
        # jax.export refuses custom calls by default, so on a CPU it gets one only by asking for it.
        is_portable = platform == "cpu" and compat.is_exporting(ctx) and op.implementation is None
        # XLA aborts on a custom call in the part of a GPU's program that runs on the host.
        platform = "other" if is_portable or compat.is_moved_to_host(ctx) else platform
        with compat.keeping_types(ctx.avals_in):
            return rule(platform, ctx, *operands, op=op)

    mlir.register_lowering(primitive, partial(lower, "other"))
    for platform in NATIVE_PLATFORMS:
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
