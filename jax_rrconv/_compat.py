"""All that depends on a version of JAX, or on parts of it that are not public."""

import jax

# On a CPU, a maximum that XLA fuses into a reduction ignores NaN. JAX 0.12.1 does not.
MAXIMUM_DROPS_NAN = jax.__version_info__ < (0, 12, 1)
