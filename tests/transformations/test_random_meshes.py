"""Random calls on random meshes, against one device. RRCONV_CASES and RRCONV_SEED choose them.

Values are small integers and most sums exact, so a misplaced tap or a sum taken twice stands out.
"""

import contextlib
import math
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from tests.support.meshes import partitioner
from tests.support.sampling import EXHAUSTIVE
from tests.support.tolerance import assert_trees_close

CASES = int(os.environ.get("RRCONV_CASES", 100 if EXHAUSTIVE else 24))
SEED = int(os.environ.get("RRCONV_SEED", 0))
MESHES = [(2,), (4,), (8,), (3,), (2, 2), (2, 4), (4, 2), (2, 3), (3, 2), (2, 2, 2)]
KINDS = ["region", "grouped", "dense", "masked", "partial", "pooled", "transposed", "pool"]
KINDS += ["mixer", "drop-in", "int8", "grow", "dense"]
STYLES = ["placed", "placed", "explicit", "constrained", "in_shardings", "manual", "partly manual"]


class Draw:
    """A mesh, a function of a dict of arrays, those arrays, and how each is split."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.kind, shape = self.pick(KINDS), self.pick(MESHES)
        self.rank = 1 if self.kind == "mixer" else self.pick([1, 1, 1, 2, 2])
        self.style = self.pick(STYLES)
        # An export stands for a TPU: neither can call our partitioning rule.
        self.path = self.pick([None, None, "xla", "exported", "native" if native.cpu else None])
        needs_shardy = self.style in ("explicit", "partly manual") or self.path == "exported"
        self.shardy = needs_shardy or rng.random() < 0.85
        names, devices = "abc"[: len(shape)], np.array(jax.devices("cpu"))
        devices = rng.permutation(devices) if rng.random() < 0.2 else devices
        axis_type = AxisType.Explicit if self.style == "explicit" else AxisType.Auto
        self.mesh = Mesh(
            devices[: math.prod(shape)].reshape(shape), tuple(names), (axis_type,) * len(shape)
        )
        # For the batch, each spatial axis and the channels: the mesh axes that split it.
        self.splits = [[] for _ in range(self.rank + 2)]
        for name in rng.permutation(list(names)).tolist():
            axis = self.pick([None, 0, -1, *list(range(1, self.rank + 1)) * (4 // self.rank)])
            if axis is not None:
                self.splits[axis].append(name)
        ways = [math.prod(self.mesh.shape[name] for name in split) for split in self.splits]
        factors = [[1, 2], *[[1, 1, 2, 2, 3, 4, 6, 8, 12]] * self.rank, [1, 2, 4]]
        if self.kind in ("dense", "drop-in"):  # XLA's own convolution gets only wide groups
            factors[-1] += [32, 64, 64]
        sizes = [n * self.pick(choices) for n, choices in zip(ways, factors, strict=True)]
        if self.style == "constrained":  # only a constraint can split unevenly
            sizes = [size + self.pick([0, 0, 1, 3]) for size in sizes]
        self.batch, *self.spatial, self.channels = sizes
        self.arrays, self.options = {"x": self.integers(*sizes)}, {}
        self.function = self.draw_call()
        split = [tuple(axes) or None for axes in self.splits]
        by_role = {"x": P(*split), "labels": self.pick([P(*split[:-1])] * 3 + [P()])}
        if "kernel" in self.arrays and "manual" not in self.style and rng.random() < 0.4:
            shape, name, axis = (
                self.arrays["kernel"].shape,
                self.pick(names),
                self.pick([-2, -1, -1]),
            )
            if shape[axis] % self.mesh.shape[name] == 0:
                by_role["kernel"] = P(*[None] * (len(shape) + axis), name)
        self.specs = {name: by_role.get(name, P()) for name in self.arrays}

    def __repr__(self):
        shapes = {name: array.shape for name, array in self.arrays.items()}
        how = f"{self.path} {self.style} shardy={self.shardy} {dict(self.mesh.shape)}"
        return f"{self.kind} {how} {self.specs} {shapes} {self.options}"

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def each_axis(self, *choices):
        return tuple(self.pick(choices) for _ in range(self.rank))

    def integers(self, *shape):
        return self.rng.integers(-2, 3, shape).astype(np.float32)

    def draw_call(self):
        kind, arrays, options, pick = self.kind, self.arrays, self.options, self.pick
        window = self.each_axis(1, 2, 3, 3, 4, 5, *[7, 15, 35] * (self.rank == 1))
        strides, dilation = self.each_axis(1, 1, 1, 2, 2, 3), self.each_axis(1, 1, 1, 2, 3)
        pairs = tuple(zip(self.each_axis(-1, 0, 1, 2, 6), self.each_axis(0, 1, 3), strict=True))
        padding = pick(["SAME", "SAME", "SAME", "VALID", pairs])
        takes_labels = kind not in ("grouped", "dense", "pooled", "drop-in", "int8")
        if takes_labels and self.rng.random() < 0.8:
            arrays["labels"] = np.int32(self.integers(self.batch, *self.spatial) // 2 + 1)
        implementation = self.path if self.path in ("xla", "native") else None
        if kind == "grow":
            options |= {"kernel_size": window, "strides": strides, "padding": padding}
            grow = partial(pick([rr.propagate_mask, rr.propagate_regions]), **options)
            return lambda a: jnp.float32(grow(jnp.int32(a["x"].sum(-1))))
        if kind == "pool":
            options |= {"pool_window": window, "pool_strides": strides, "pool_padding": padding}
            options |= {"pool": pick(["max", "avg"]), "implementation": implementation}
            return lambda a, **more: rr.region_pool(a["x"], a.get("labels"), **options, **more)

        divisors = [n for n in range(1, self.channels + 1) if self.channels % n == 0]
        groups = pick([1, self.channels, self.channels, pick(divisors)])
        groups = {"dense": 1, "mixer": self.channels}.get(kind, groups)
        outs = self.channels * (1 if kind == "mixer" else pick([1, 1, 1, 2]))
        arrays["kernel"] = self.integers(*window, self.channels // groups, outs)
        if kind == "drop-in":
            spread = pick([None, None, self.each_axis(1, 2, 3)])
            layouts = [("NWC", "WIO", "NWC"), ("NHWC", "HWIO", "NHWC")][self.rank - 1]
            options |= {"window_strides": strides, "padding": pairs if spread else padding}
            options |= {"lhs_dilation": spread, "rhs_dilation": dilation}
            options |= {"feature_group_count": groups, "dimension_numbers": layouts}
            return lambda a: rr.conv_general_dilated(a["x"], a["kernel"], **options)

        arrays["bias"] = self.integers(outs)
        options |= {"kernel_dilation": dilation, "activation": pick([None, "relu"])}
        has_no_kernel = kind == "int8" and self.path == "native"
        options["implementation"] = None if has_no_kernel else implementation
        if kind == "mixer":
            options |= {"pad_label": pick([None, 0]), "in_gate": pick([None, slice(None)])}
            options["l2_norm"] = pick([None, None, 1 + (self.channels % 2 == 0)])
            options["l2_epsilon"], has_own_taps = 1, pick([False, False, True])
            own_taps = lambda x: x[..., None, :].repeat(*window, -2) if has_own_taps else None
            conv = lambda x, *rest, **o: rr.causal_conv1d(x, *rest, token_kernel=own_taps(x), **o)
        else:
            options |= {"strides": strides, "padding": padding, "feature_group_count": groups}
            modes = ["zeros"] * 6 + ["wrap", "reflect", "symmetric", "edge"]
            options["padding_mode"] = "zeros" if kind == "transposed" else pick(modes)
            conv = self.draw_conv()
        return lambda a, **more: conv(
            a["x"], a["kernel"], a.get("labels"), bias=a["bias"], **options, **more
        )

    def draw_conv(self):
        """A function of x, the kernel, any labels and the options."""
        options, pick = self.options, self.pick
        if self.kind == "pooled":
            options |= {
                "pool_window": self.each_axis(1, 2, 2, 3, 3, 5),
                "pool": pick(["max", "avg"]),
            }
            options |= {"pool_strides": pick([None, self.each_axis(1, 2, 3)])}
            options |= {"pool_padding": pick(["VALID", "SAME", "SAME", 1])}
            return lambda x, kernel, _, **o: rr.conv_pool(x, kernel, **o)
        if self.kind == "int8":
            options |= {"x_scale": 1.0, "kernel_scale": 1.0, "out_scale": 1.0}
            return lambda x, kernel, _, bias, **o: jnp.float32(
                rr.quantized_conv(jnp.int8(x), jnp.int8(kernel), bias=jnp.int32(bias), **o)
            )
        if self.kind == "partial" and "labels" in self.arrays:
            return lambda *operands, **o: rr.partial_conv(*operands, **o)[0]
        if self.kind in ("masked", "transposed"):
            conv = rr.grouped_conv if self.kind == "masked" else rr.region_conv_transpose

            def with_output_labels(x, kernel, labels, **o):
                shape = jax.eval_shape(partial(conv, **o), x, kernel).shape[:-1]
                outs = np.arange(math.prod(shape), dtype=np.int32).reshape(shape) // 3 % 3
                if self.kind == "masked":
                    return rr.masked_conv(x, kernel, outs, **o)
                return conv(x, kernel, labels, None if labels is None else outs, **o)

            return with_output_labels
        if self.kind == "region":
            options |= {"pad_label": pick([None, 0]), "normalize": pick([None, None, "count"])}
        return rr.region_conv

    def step(self, arrays, function=None):
        labels = {name: a for name, a in arrays.items() if name == "labels"}
        values = {name: a for name, a in arrays.items() if name != "labels"}
        y, pull = jax.vjp(lambda values: (function or self.function)(values | labels), values)
        return y, pull(jnp.sign(jnp.round(y)) + 2)

    def in_shard_map(self):
        """Over the batch's mesh axes, or over all but the channels' with the halos named."""
        batch, *spatial, _ = (tuple(axes) or None for axes in self.splits)
        if self.kind in ("masked", "transposed"):
            raise ValueError("these make the outputs' labels from the shape of a shard")
        if self.style == "manual":
            spec, names = P(batch, *spatial), self.mesh.axis_names
            function = partial(self.function, spatial_axis_names=spatial)
        else:
            spec, names, function = P(batch), batch or (), self.function
        specs = {name: spec if name in ("x", "labels") else P() for name in self.arrays}
        options = {"in_specs": (specs,), "out_specs": spec, "axis_names": set(names)}
        return jax.shard_map(function, mesh=self.mesh, **options) if names else function

    def program(self):
        """The step on the mesh, and its operands."""
        shardings = {name: NamedSharding(self.mesh, spec) for name, spec in self.specs.items()}
        # Without Shardy, XLA may choose a sharding for a result that JAX cannot express.
        jit = (
            jax.jit
            if self.shardy
            else partial(jax.jit, out_shardings=NamedSharding(self.mesh, P()))
        )
        if self.style == "constrained":
            step = jit(lambda a: self.step(jax.lax.with_sharding_constraint(a, shardings)))
            return step, jax.device_put(self.arrays, NamedSharding(self.mesh, P()))
        if self.style == "in_shardings" and self.path != "exported":
            return jit(self.step, in_shardings=(shardings,)), self.arrays
        function = self.in_shard_map() if "manual" in self.style else None
        step = jit(partial(self.step, function=function))
        return step, jax.device_put(self.arrays, shardings)

    def context(self):
        return jax.set_mesh(self.mesh) if self.style == "explicit" else contextlib.nullcontext()

    def is_allowed(self):
        """Manual halos must line up, and on an Explicit mesh the drop-in has the errors of lax."""
        if self.kind == "drop-in" and self.style == "in_shardings":
            # With both kinds of stride, and no mesh in the types, the program is lax's own.
            steps = self.options["window_strides"], self.options["lhs_dilation"] or [1]
            return min(map(max, steps)) == 1
        if "manual" in self.style:
            jax.eval_shape(self.in_shard_map(), self.arrays)
        elif self.kind == "drop-in" and self.style == "explicit":
            theirs = lambda a: jax.lax.conv_general_dilated(a["x"], a["kernel"], **self.options)
            with self.context(), contextlib.suppress(Exception):
                return jax.eval_shape(partial(self.step, function=theirs), self.program()[1])
            return False
        return True

    def on_mesh(self):
        step, arrays = self.program()
        with self.context():
            if self.path == "exported":
                step = jax.jit(jax.export.export(step, platforms=["cpu"])(arrays).call)
            return step(arrays)


def valid_draw(seed):
    """Passes over calls without a result, and those that are refused for a documented reason."""
    for attempt in range(100):
        draw = Draw([*seed, attempt])
        with contextlib.suppress(ValueError, TypeError):
            if jax.eval_shape(draw.step, draw.arrays)[0].size and draw.is_allowed():
                return draw
    raise AssertionError("no draw is valid")


def check(draw):
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.jit(draw.step)(draw.arrays)
    with partitioner(draw.shardy):
        assert_trees_close(draw.on_mesh(), wanted)


@pytest.mark.parametrize("number", range(CASES))
def test_as_on_one_device(number):
    draw = valid_draw((SEED, number))
    print(draw)
    check(draw)
