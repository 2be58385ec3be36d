"""The calls that are left to XLA on a CPU. docs/cpu.md has the measurements."""

from collections.abc import Mapping

from jax_rrconv import _xla
from jax_rrconv._spec import Direction, Shaped, Spec, channels, is_depthwise

# XLA's vectors run along pixels and ours along channels, so XLA wins where a pixel has little work.
_LITTLE_WORK = ((8, 9), (3, 49))  # at most this many channels and taps


def xla_is_fastest(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    groups = channels(arrays)[1]
    if not is_depthwise(arrays):
        return groups == 1 and _xla.has_own_operation(spec, arrays)
    little_work = any(groups <= most and spec.window.taps <= taps for most, taps in _LITTLE_WORK)
    return groups == 1 or (little_work and direction != "kernel_grad")
