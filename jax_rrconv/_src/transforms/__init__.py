"""Transformations of whole functions: `accelerate`, `per_item` and `per_region`."""
