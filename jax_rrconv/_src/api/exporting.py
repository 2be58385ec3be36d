"""What ``jax.export`` must be told."""

import jax

from jax_rrconv._src.backends import native


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The ``disabled_checks`` with which ``jax.export.export`` allows all our custom calls::

        jax.export.export(jax.jit(fn), disabled_checks=rr.export_checks())(*args)

    Every later release runs the exported program. Import ``jax_rrconv`` before you call it.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in native.TARGETS]
