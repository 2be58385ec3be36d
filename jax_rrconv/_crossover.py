"""Where XLA's own convolution beats the CUDA kernels. docs/performance.md has the measurements."""

from collections.abc import Mapping

from jax_rrconv import _xla
from jax_rrconv._spec import Direction, Shaped, Spec, channels

# From this many channels a group, in and out, XLA's own convolution beats the CUDA families.
_WIDE_GROUP = 64


def xla_is_fastest(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    if spec.pool is not None or not _xla.has_own_operation(spec, arrays):
        return False
    ins, groups, outs = channels(arrays)
    return min(ins, outs) >= _WIDE_GROUP or (groups == 1 and spec.window.taps == 1)
