"""Times jax_rrconv beside plain JAX: ``python -m benchmarks --help``."""
