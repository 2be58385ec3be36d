"""Rewrites of a `Program` that make it faster on a canvas. None changes what it computes."""
