"""The programs that each release exports: every direction, role and attribute of the custom calls.

Each is a function of an implementation and of operands, which comes with the operands' types.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_rrconv as rr


def pattern(shape, dtype, salt=0):
    """-1, 0 and 1 from a hash of the index. Unlike a random stream, it is the same everywhere."""
    state = (np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(salt)) * np.uint32(0x9E3779B1)
    state = (state ^ state >> 15) * np.uint32(0x85EBCA6B)
    return ((state >> 16) % 3 - 1.0).reshape(shape).astype(jnp.dtype(dtype))


def operands(types):
    return [pattern(t.shape, t.dtype, 1000 * i) for i, t in enumerate(types)]


def _with_gradients(f, *values):
    y, pull = jax.vjp(f, *values)
    by_channel = jnp.asarray(np.resize([1, -1, 0, 1, -1], y.shape[-1:]), y.dtype)
    return [y, *pull(jnp.broadcast_to(by_channel, y.shape))]


def _program(conv, shape, kernel, dtype="float32", wanted=(0, 1, 2), parameters=None, **options):
    """It gives y and the wanted gradients. ``parameters`` is their type, if not that of x."""
    options["feature_group_count"] = shape[-1] // kernel[-2]

    def step(implementation, x, kernel, bias, regions):
        def f(x, kernel, bias):
            labels = () if conv in (rr.grouped_conv, rr.conv_pool) else (regions,)
            return conv(x, kernel, *labels, bias=bias, implementation=implementation, **options)

        y, *gradients = _with_gradients(f, x, kernel, bias)
        return [y, *(gradients[i] for i in wanted)]

    values = [jax.ShapeDtypeStruct(s, parameters or dtype) for s in (kernel, kernel[-1:])]
    x, regions = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[:-1], "int32")
    return step, [x, *values, regions]


def _types(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _with_residual(x, kernel, regions, **options):
    return rr.region_conv(x, kernel, regions, residual=x, **options)


def _weighted(x, kernel, regions, **options):
    return rr.region_conv(x, kernel + 2, regions, normalize="weight", empty_value=3, **options)


def _partial(x, kernel, regions, **options):
    return rr.partial_conv(x, kernel, regions, **options)[0]


def _transposed(x, kernel, regions, **options):
    out_regions = regions.repeat(2, 1).repeat(2, 2)
    return rr.region_conv_transpose(x, kernel, regions, out_regions, strides=2, **options)


def _channels_first(x, kernel, regions, **options):
    numbers = ("NCHW", "HWIO", "NCHW")
    y = rr.region_conv(jnp.moveaxis(x, 3, 1), kernel, regions, dimension_numbers=numbers, **options)
    return jnp.moveaxis(y, 1, 3)


def _half(x, kernel, regions, **options):
    return rr.region_conv(x, kernel, regions, dtype=x.dtype, **options)


def _pool(pool, implementation, x, regions):
    options = {"pool_window": 3, "pool_strides": 2, "pool_padding": "SAME", "pad_label": -1}
    f = partial(rr.region_pool, regions=regions, pool=pool, implementation=implementation)
    return _with_gradients(partial(f, **options), x)


def _int8(implementation, x, kernel, bias):
    scales = {"x_scale": 0.5, "kernel_scale": np.linspace(1, 9, 16), "out_scale": 0.3}
    options = {"bias": bias, "activation": "hard_swish", "implementation": implementation}
    return [rr.quantized_conv(x, kernel, **scales, **options)]


def _sliced_mixer(implementation, x, kernel, bias, regions):
    parts = [slice(first, first + 256) for first in range(0, 1024, 256)]
    options = dict(zip(("in_gate", "channels", "skip", "out_gate"), parts, strict=True))
    options |= {"pad_label": -1, "activation": "relu", "implementation": implementation}
    f = lambda x, kernel, bias: rr.causal_conv1d(x, kernel, regions, bias=bias, **options)
    return _with_gradients(f, x, kernel, bias)


def _gated_mixer(implementation, *values):
    def f(x, in_gate, out_gate, skip, kernel):
        gates = {"in_gate": in_gate, "out_gate": out_gate, "skip": skip}
        return rr.causal_conv1d(x, kernel, **gates, implementation=implementation)

    return _with_gradients(f, *values)


def _update(is_ragged, implementation, pool, x, kernel, bias):
    options = {"bias": bias, "channels": slice(256, 512), "implementation": implementation}
    if not is_ragged:
        return list(rr.causal_conv1d_update(pool, x, kernel, np.int32([4, -1, 0]), **options))
    options |= {"in_gate": slice(256), "out_gate": x[:, :256], "skip": slice(256, 512)}
    options |= {"has_state": np.array([True, False, True]), "rejected": np.int32([2, 0, 1])}
    requests = np.int32([3, 1, 0]), np.int32([0, 1, 7, 9])
    return list(rr.causal_conv1d_update(pool, x, kernel, *requests, activation="relu", **options))


def _norm(options, implementation, x, residual, scale, bias, regions):
    def f(x, residual, scale, bias):
        arrays = {"residual": residual, "scale": scale, "bias": bias}
        return rr.region_norm(x, regions, 2, **arrays, **options, implementation=implementation)

    return _with_gradients(f, x, residual, scale, bias)


def _reductions(count, implementation, x, regions):
    reduce = partial(
        rr.region_reduce, regions=regions, num_regions=count, implementation=implementation
    )
    return [*_with_gradients(reduce, x), reduce(x, reduction="max"), reduce(x, reduction="min")]


def programs(platform):
    region, image, depthwise = partial(_program, rr.region_conv), (2, 9, 10, 8), (3, 3, 1, 8)
    photo, rgb, weights = (2, 40, 64, 3), (5, 5, 1, 3), _types("float32", (4, 256), (256,))
    found = {
        "forward": _program(_with_residual, image, depthwise, wanted=(), activation="gelu"),
        "input-grad": region(image, (2, 3, 4, 6), wanted=(0,), strides=(2, 1), pad_label=-1),
        "kernel-grad": region((1, 4, 5, 6, 4), (2, 3, 2, 1, 4), wanted=(1,), kernel_dilation=2),
        "backward": region(image, depthwise, "bfloat16"),
        "backward-1d": region((2, 40, 8), (4, 1, 8), padding="CAUSAL", activation="silu"),
        "backward-relu": region(image, (3, 3, 8, 16), activation="relu", precision="default"),
        "mask": _program(rr.masked_conv, image, (3, 3, 4, 8), "float16"),
        "max-pool": _program(rr.conv_pool, image, (3, 3, 8, 16), pool_window=2, activation="relu"),
        "avg-pool": _program(rr.conv_pool, image, (3, 3, 4, 8), pool_window=2, pool="avg"),
        "wide-gradients": _program(_half, image, depthwise, "bfloat16", parameters="float32"),
        "count": region(photo, rgb, normalize="count", pad_label=-1),
        "count-groups": region(image, (3, 3, 4, 8), normalize="count", precision="highest"),
        "weight": _program(_weighted, photo, rgb),
        "weight-groups": _program(_weighted, image, (3, 3, 4, 8), precision="highest"),
        "partial": _program(_partial, image, (3, 3, 8, 16), precision="highest"),
        "wrap-reflect": region(photo, rgb, padding_mode=("wrap", "reflect")),
        "symmetric-edge": region(photo, rgb, padding_mode=("symmetric", "edge")),
        "channels-first": _program(_channels_first, photo, rgb),
        "transposed": _program(_transposed, image, (4, 4, 8, 16), activation="relu"),
        "mixer-slices": (
            _sliced_mixer,
            [*_types("bfloat16", (2, 24, 1024)), *weights, *_types("int32", (2, 24))],
        ),
        "mixer-gates": (_gated_mixer, _types("float32", *[(2, 24, 256)] * 4, (3, 256))),
        "decode": (partial(_update, False), _types("float32", (5, 3, 256), (3, 512)) + weights),
        "prefill": (partial(_update, True), _types("bfloat16", (5, 6, 256), (10, 512)) + weights),
    }
    for pool in ("max", "avg"):
        types = _types("float32", image) + _types("int32", image[:-1])
        found[f"region-{pool}"] = partial(_pool, pool), types
    x, labels, by_channel = (
        *_types("float32", (2, 8, 8)),
        *_types("int32", (2, 8)),
        _types("float32", (8,), (8,)),
    )
    norms = {"norm": {"activation": "silu"}, "norm-first": {"center": False, "channel_axis": 1}}
    for name, options in norms.items():
        found[name] = partial(_norm, options | {"groups": 2}), [x, x, *by_channel, labels]
    for count in 2, 300:
        found[f"reduce-{count}"] = partial(_reductions, count), [x, labels]
    if platform == "cpu":
        return found
    shapes = {(2, 9, 10, 8): "int8", (3, 3, 8, 16): "int8", (16,): "int32"}
    # These fill a GPU, so the scratch memory that they reserved depends on its size.
    large = (16, 56, 56, 128)
    return found | {
        "int8": (_int8, [jax.ShapeDtypeStruct(*entry) for entry in shapes.items()]),
        "large-3x3": region(large, (3, 3, 1, 128)),
        "large-7x7": region(large, (7, 7, 1, 128)),
        "large-kept-sums": region(large, (5, 5, 1, 128), activation="hard_swish"),
        "large-13x13": region(large, (13, 13, 1, 128), "bfloat16"),
        "large-dense": region(large, (3, 3, 128, 128), "bfloat16"),
        "large-groups": region(large, (3, 3, 8, 128), "bfloat16", activation="relu"),
        "large-sequence": region((4, 2048, 256), (64, 1, 256), "bfloat16", padding="CAUSAL"),
        "large-stem": region((8, 112, 112, 3), (7, 7, 3, 64), "bfloat16", strides=2),
        "large-rgb": region((4, 512, 512, 3), (7, 7, 1, 3)),
        "narrow-7x7": region((32, 112, 14, 4), (7, 7, 1, 4)),
    }
