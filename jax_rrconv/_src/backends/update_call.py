"""The custom call that updates a pool of states. docs/architecture.md describes its format."""

import jax
import numpy as np

from jax_rrconv._src.backends import native
from jax_rrconv._src.core.spec import Arrays, ForcedFamily
from jax_rrconv._src.core.update import Update


def call(op: Update, arrays: Arrays) -> list[jax.Array]:
    pool, x = arrays["pool"], arrays["x"]
    results = [
        jax.ShapeDtypeStruct((len(x), pool.shape[-1]), x.dtype),
        jax.ShapeDtypeStruct(pool.shape, pool.dtype),
    ]
    aliases = {op.operands.index("pool"): 1}
    run = jax.ffi.ffi_call(native.UPDATE_TARGET, results, input_output_aliases=aliases)
    return list(
        run(
            *(arrays[role] for role in op.operands),
            roles=" ".join(op.operands),
            offsets=np.array(op.offsets, np.int64),
            activation=op.activation or "",
            family=op.implementation.name if isinstance(op.implementation, ForcedFamily) else "",
        )
    )
