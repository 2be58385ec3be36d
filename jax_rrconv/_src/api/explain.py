"""Says which kernels a function will run, without compiling or running it."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jax.interpreters import partial_eval

from jax_rrconv._src.arguments.checks import check_choice, names_errors
from jax_rrconv._src.backends import native
from jax_rrconv._src.backends.xla import TAP_METHODS
from jax_rrconv._src.core.mixer import PER_TOKEN, Mixer
from jax_rrconv._src.core.spec import Op, Shaped, channels, value_dtype
from jax_rrconv._src.core.update import Update
from jax_rrconv._src.lowering.crossovers import xla_method
from jax_rrconv._src.lowering.survey import PlannedCall, planned_calls


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """One convolution call and the kernel that will run it.

    Attributes:
        direction: ``"forward"``, ``"input_grad"``, ``"kernel_grad"``, ``"backward"`` for several
            gradients in one pass, or ``"update"`` for `causal_conv1d_update`.
        problem: The call's type and sizes, in words.
        kernel: ``"cuda:<family>"``, ``"cpu:<family>"``, ``"xla:taps"``, ``"xla:conv"`` or
            ``"xla:dot"``. Family names may change; a CPU family's ends in its instruction set.
        reason: Why that kernel.
        refusals: Why each faster family does not take the call.
        scratch_bytes: The temporary device memory that is reserved for a native kernel.
        slower: The families in ``refusals`` that could run the call, but not as fast.
    """

    direction: str
    problem: str
    kernel: str
    reason: str
    refusals: Mapping[str, str]
    scratch_bytes: int
    slower: frozenset[str] = frozenset()

    def __str__(self) -> str:
        lines = [f"{self.direction}: {self.problem}", f"  runs {self.kernel}: {self.reason}"]
        return "\n".join(lines + [f"  not {name}: it {why}" for name, why in self.refusals.items()])


class Explanation(tuple[KernelChoice, ...]):
    """The `KernelChoice` of each convolution, in program order.

    It prints as a report, in which equal choices stand once with their number.
    """

    def __repr__(self) -> str:
        counts = collections.Counter(map(str, self))
        entries = (
            text if count == 1 else text.replace("\n", f" ({count} calls)\n", 1)
            for text, count in counts.items()
        )
        return "\n".join(entries) or "no jax_rrconv convolutions"


def _describe(op: Op, arrays: Mapping[str, Shaped]) -> str:
    window, (ins, groups, outs) = op.spec.window, channels(arrays)
    by = lambda sizes: "x".join(map(str, sizes))
    shape = (*op.spec.batch_shape(arrays), *window.in_shape, groups * ins)
    parts = [
        f"{value_dtype(arrays).name} {shape}",
        f"window {by(window.shape)}",
        "depthwise" if ins == outs == 1 else f"{groups} groups of {ins} to {outs} channels",
    ]
    if max(window.strides) > 1:
        parts.append(f"strides {by(window.strides)}")
    if max(window.dilation) > 1:
        parts.append(f"dilation {by(window.dilation)}")
    if op.spec.pool is not None:
        parts.append(f"{by(op.spec.pool.window.shape)} {op.spec.pool.kind} pool")
    return ", ".join([*parts, "labels" if "regions" in arrays else "no labels"])


def _describe_update(arrays: Mapping[str, Shaped]) -> str:
    x, requests, window = arrays["x"], arrays["slots"].shape[0], arrays["kernel"].shape[0]
    pool = f"pool {arrays['pool'].shape}"
    return f"{x.dtype.name} {x.shape}, window {window}, {requests} requests, {pool}"


def _describe_mixer(op: Mixer, arrays: Mapping[str, Shaped]) -> str:
    x, (window, count) = arrays["x"], arrays["kernel"].shape
    given = zip(PER_TOKEN[1:], op.offsets[1:], strict=True)
    parts = [f"{x.dtype.name} {x.shape}", f"window {window}", f"{count} channels"]
    parts += [role for role, first in given if first is not None or role in arrays]
    return ", ".join([*parts, "labels" if "regions" in arrays else "no labels"])


def _report(call: PlannedCall, platform: str) -> KernelChoice:
    direction, op, arrays, chosen = call
    if isinstance(op, Update):
        problem, method = _describe_update(arrays), "taps"
    elif isinstance(op, Mixer):
        problem, method = _describe_mixer(op, arrays), ""
    else:
        problem = _describe(op, arrays)
        method = xla_method(platform, direction, op.spec, arrays)
        method = "taps" if method in TAP_METHODS else method
    return KernelChoice(
        direction,
        problem,
        f"{platform}:{chosen.family}" if chosen.family else f"xla:{method}",
        chosen.reason,
        chosen.refusals,
        chosen.scratch_bytes,
        chosen.slower,
    )


def _is_left_to_lax(call: PlannedCall) -> bool:
    return isinstance(call.op, Op) and call.op.spec.replaces_lax and call.plan.family is None


def _platform_of(args: Any) -> str:
    """Where JAX would run a function of these arguments."""
    devices = [
        device
        for leaf in jax.tree.leaves(args)
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed
        for device in leaf.devices()
    ]
    device = devices[0] if devices else jax.default_device.value or jax.devices()[0]
    client = backend.get_backend(device) if isinstance(device, str) else device.client
    return next(name for name, known in backend.backends().items() if known is client)


@names_errors
def explain(
    fn: Callable[..., Any], *args: Any, platform: str | None = None, gpu: str | None = None
) -> Explanation:
    """For each convolution in ``fn(*args)`` under ``jit``: the kernel that will run, and why.

    ``fn`` is traced, not run. It may use ``jit``, ``vmap``, ``grad`` and control flow. A
    convolution whose result is unused is not listed, and one inside a loop is listed once.

    Args:
        fn: A function of ``args``.
        *args: Pytrees of arrays or ``jax.ShapeDtypeStruct``. Other leaves are passed as they are.
        platform: ``"cpu"``, ``"cuda"``, ``"rocm"`` or ``"tpu"``; that device need not be present.
            The answer is for this build, so without the CUDA kernels ``"cuda"`` gives the XLA path.
            The default is where JAX would run ``fn``.
        gpu: The model to answer for, which implies ``"cuda"``: ``"A100"``, ``"L4"``, ``"H100"``,
            ``"B200"`` or ``"RTX 5090"``. The default is this machine's, or without one an H100.
    """
    if gpu is not None and platform not in (None, "cuda"):
        raise ValueError(f"gpu={gpu!r} needs platform='cuda' or None; got {platform!r}.")
    check_choice("platform", platform, ("cpu", "cuda", "rocm", "tpu"))
    leaves, tree = jax.tree.flatten(args)
    is_array = lambda leaf: isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)

    def of_arrays(arrays: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(tree, [arrays.get(i, a) for i, a in enumerate(leaves)]))

    jaxpr = jax.make_jaxpr(of_arrays)({i: a for i, a in enumerate(leaves) if is_array(a)}).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    platform = platform or ("cuda" if gpu else _platform_of(args))
    calls = planned_calls(jaxpr, native.find_device(platform, gpu))
    return Explanation(_report(call, platform) for call in calls if not _is_left_to_lax(call))
