"""Where XLA's own convolution beats the CPU kernels. docs/cpu.md has the measurements."""

from collections.abc import Mapping

from jax_rrconv import _xla
from jax_rrconv._spec import Direction, Shaped, Spec, channels


def xla_is_fastest(direction: Direction, spec: Spec, arrays: Mapping[str, Shaped]) -> bool:
    return _xla.method(spec, arrays) != "taps" and channels(arrays)[1] == 1
