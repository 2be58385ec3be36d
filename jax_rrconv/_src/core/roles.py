"""The parts that an array can play in a primitive, and the axes that each has.

Below the public functions every array has the same number of leading *batch axes*, each either
full or of size 1 (shared), followed by the axes of its role.
"""

import enum


class Axes(enum.Enum):
    INPUT = "(*in_shape, groups, in_per_group)"
    SUMS = "(*out_shape, groups, out_per_group)"
    OUTPUT = "like SUMS, or with a pool (*pooled_shape, groups, out_per_group)"
    FACTORS = "like SUMS, or (*out_shape, 1, 1) if all channels have the same"
    KERNEL = "(*window, in_per_group, groups, out_per_group)"
    CHANNELS = "(groups, out_per_group)"
    PIXELS = "in_shape or out_shape"


ROLES = {
    "x": Axes.INPUT,
    "dx": Axes.INPUT,
    "residual": Axes.SUMS,
    "dresidual": Axes.SUMS,
    "dz": Axes.SUMS,  # the cotangent before the activation and the pool
    "sums": Axes.SUMS,  # what the activation takes
    "given_sums": Axes.SUMS,  # the same, as an operand of a derivative
    "y": Axes.OUTPUT,
    "dy": Axes.OUTPUT,
    "winners": Axes.OUTPUT,  # the position of the maximum in each window of a pool
    "output": Axes.OUTPUT,  # y, as an operand of a derivative
    "output_winners": Axes.OUTPUT,  # winners, likewise
    "factors": Axes.FACTORS,  # what normalisation multiplied the sums by
    "given_factors": Axes.FACTORS,  # the same, as an operand
    "quotients": Axes.SUMS,  # those products, as an operand of a derivative
    "empty_value": Axes.CHANNELS,
    "kernel": Axes.KERNEL,
    "dkernel": Axes.KERNEL,
    "bias": Axes.CHANNELS,
    "dbias": Axes.CHANNELS,
    "scale": Axes.CHANNELS,
    "out_scale": Axes.CHANNELS,
    "regions": Axes.PIXELS,
    "out_regions": Axes.PIXELS,
}

LABELS = tuple(role for role, axes in ROLES.items() if axes is Axes.PIXELS)
PER_CHANNEL = tuple(role for role, axes in ROLES.items() if axes is Axes.CHANNELS)
OUTPUTS = ("output", "output_winners", "given_sums")
PARAMETERS = ("kernel", "bias")
