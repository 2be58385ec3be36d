"""Checks of a call, which bring it to the one layout of the primitives."""
