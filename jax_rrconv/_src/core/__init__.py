"""The primitives and their rules.

Each of these modules registers the rules that it defines. They are imported here so that no code
can reach a primitive that lacks its derivatives.
"""

from jax_rrconv._src.core import derivatives, normalize_derivatives, pool_derivatives, taylor

__all__ = ["derivatives", "normalize_derivatives", "pool_derivatives", "taylor"]
