"""The rules of `per_item` and `per_region`, one module for each subject.

A rule takes the items, a step and its operands, and gives exactly what each item would get alone,
or raises `NoRule`. `values` describes the operands.
"""

from jax_rrconv._src.transforms.rules import (  # noqa: F401
    control,
    convolutions,
    derivatives,
    elementwise,
    indexing,
    library,
    pools,
    products,
    reductions,
    shapes,
    slicing,
    sources,
)
