"""Says which kernels a function will run, without compiling or running it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import backend

from jax_rrconv._src.arguments.checks import check_choice, names_errors
from jax_rrconv._src.backends import native
from jax_rrconv._src.core.spec import Op
from jax_rrconv._src.lowering.plan import Call, Offer, calls_in, choose, without_dead_code


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """One convolution, mixer or statistic, and the kernel that will run it.

    Attributes:
        direction: ``"forward"``, ``"input_grad"``, ``"kernel_grad"``, ``"backward"`` for several
            gradients in one pass, or ``"update"`` for `causal_conv1d_update`.
        problem: The call's type and sizes, in words.
        kernel: ``"cuda:<family>"``, ``"cpu:<family>"``, ``"xla:taps"``, ``"xla:conv"`` or
            ``"xla:dot"``. Family names may change; a CPU family's ends in its instruction set.
        reason: Why that kernel: its estimate and the runner-up's, or why there is no other.
        refusals: Why each other family does not take the call.
        scratch_bytes: The temporary device memory that is reserved for a native kernel.
        slower: The families in ``refusals`` that could run the call, but not as fast.
        microseconds: The estimate by which the kernel was chosen, or None without one.
    """

    direction: str
    problem: str
    kernel: str
    reason: str
    refusals: Mapping[str, str]
    scratch_bytes: int
    slower: frozenset[str] = frozenset()
    microseconds: float | None = None

    def __str__(self) -> str:
        return f"{self.direction}: {self.problem}\n  runs {self.kernel}: {self.reason}"


class Explanation(tuple[KernelChoice, ...]):
    """The `KernelChoice` of each call, in program order.

    It prints as a report, in which equal choices stand once with their number.
    """

    def _report(self, entry: Callable[[KernelChoice], str]) -> str:
        entries = (
            text if count == 1 else text.replace("\n", f" ({count} calls)\n", 1)
            for text, count in collections.Counter(map(entry, self)).items()
        )
        return "\n".join(entries) or "no jax_rrconv convolutions"

    def __repr__(self) -> str:
        return self._report(str)

    def details(self) -> str:
        """The report, with the reason why each other family of kernels does not run a call."""
        refusals = lambda c: (f"\n  not {name}: it {why}" for name, why in c.refusals.items())
        return self._report(lambda choice: "".join([str(choice), *refusals(choice)]))


def _kernel(offer: Offer, platform: str) -> str:
    if offer.form is not None:
        return f"xla:{offer.form if offer.form in ('conv', 'dot') else 'taps'}"
    return f"{platform}:{offer.family}" if offer.family else offer.name


def _about(microseconds: float) -> str:
    return f"about {float(f'{microseconds:.2g}'):g} microseconds"


def _reason(call: Call, offers: list[Offer]) -> str:
    best, name = offers[0], lambda offer: _kernel(offer, call.device.platform)
    if call.obstacle or math.isnan(best.microseconds):
        return call.obstacle or "the one kernel that takes this call"
    others = (o for o in offers if name(o) != name(best) and math.isfinite(o.microseconds))
    second = next(others, None)
    runner_up = f"; next is {name(second)}, at {_about(second.microseconds)}" if second else ""
    return _about(best.microseconds) + runner_up


def _choices(
    call: Call, cannot: Mapping[str, str], slower: Mapping[str, str]
) -> Iterator[KernelChoice]:
    """A rewritten call is listed as its parts. They inherit why it was not run whole."""
    offers, refusals = choose(call)
    best, families = offers[0], {offer.family for offer in offers} | set(refusals)
    slower = {name: why for name, why in slower.items() if name not in families} | {
        offer.family: f"is slower, at {_about(offer.microseconds)}"
        for offer in reversed(offers)
        if offer.family not in (None, best.family) and offer.family
    }
    cannot = {name: why for name, why in cannot.items() if name not in families} | {
        name: why for name, why in refusals.items() if name != best.family
    }
    if best.expand is not None:
        for part in call.parts(best.expand):
            yield from _choices(part, cannot, slower)
    elif best.family or not (isinstance(call.op, Op) and call.op.spec.replaces_lax):
        yield KernelChoice(
            call.primitive.direction,
            call.kind.describe(call),
            _kernel(best, call.device.platform),
            _reason(call, offers),
            {**cannot, **slower},
            call.kind.scratch_bytes(call, best) if best.family else 0,
            frozenset(slower),
            None if math.isnan(best.microseconds) else best.microseconds,
        )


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
    """For each of our calls in ``fn(*args)`` under ``jit``: the kernel that will run, and why.

    ``fn`` is traced, not run. It may use ``jit``, ``vmap``, ``grad`` and control flow. A
    call whose result is unused is not listed, and one inside a loop is listed once.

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
    platform = platform or ("cuda" if gpu else _platform_of(args))
    calls = calls_in(without_dead_code(jaxpr), native.find_device(platform, gpu))
    return Explanation(choice for call in calls for choice in _choices(call, {}, {}))
