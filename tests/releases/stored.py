"""What users store with a release, and how the fixtures of one are made and read.

The folder of a format version never changes. A release that adds to the format gets a new folder:
install it with CUDA and the oldest supported JAX, and run ``python -m tests.releases.stored N``.
"""

import importlib
import inspect
import json
import pathlib
import pickle
import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import jax_rrconv as rr

FOLDER = pathlib.Path(__file__).parent
MODULES = ("jax_rrconv", "jax_rrconv.nnx", "jax_rrconv.linen", "jax_rrconv.megengine")


def pattern(shape, dtype, salt=0):
    """-1, 0 and 1 from a hash of the index. Unlike a random stream, it is the same everywhere."""
    state = (np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(salt)) * np.uint32(0x9E3779B1)
    state = (state ^ state >> 15) * np.uint32(0x85EBCA6B)
    return ((state >> 16) % 3 - 1.0).reshape(shape).astype(jnp.dtype(dtype))


def operands(types):
    return [pattern(t.shape, t.dtype, 1000 * i) for i, t in enumerate(types)]


def sample(result):
    """At most 256 elements, spread over the array."""
    values = np.asarray(result, np.float32).ravel()
    return values[np.linspace(0, len(values) - 1, min(len(values), 256)).astype(int)]


def _program(conv, shape, kernel, dtype="float32", wanted=(0, 1, 2), **options):
    """A function of an implementation that gives y and the wanted gradients, and operand types."""
    options["feature_group_count"] = shape[-1] // kernel[-2]

    def step(implementation, x, kernel, bias, regions):
        def f(x, kernel, bias):
            labels = () if conv in (rr.grouped_conv, rr.conv_pool) else (regions,)
            return conv(x, kernel, *labels, bias=bias, implementation=implementation, **options)

        y, pull = jax.vjp(f, x, kernel, bias)
        by_channel = jnp.asarray(np.resize([1, -1, 0, 1, -1], y.shape[-1:]), y.dtype)
        gradients = pull(jnp.broadcast_to(by_channel, y.shape))
        return [y, *(gradients[i] for i in wanted)]

    values = [jax.ShapeDtypeStruct(s, dtype) for s in (shape, kernel, kernel[-1:])]
    return step, [*values, jax.ShapeDtypeStruct(shape[:-1], "int32")]


def _with_residual(x, kernel, regions, **options):
    return rr.region_conv(x, kernel, regions, residual=x, **options)


def _int8(implementation, x, kernel, bias):
    scales = {"x_scale": 0.5, "kernel_scale": np.linspace(1, 9, 16), "out_scale": 0.3}
    options = {"bias": bias, "activation": "hard_swish", "implementation": implementation}
    return [rr.quantized_conv(x, kernel, **scales, **options)]


def programs(platform):
    """Every direction, role and attribute of the custom call."""
    region, image, depthwise = partial(_program, rr.region_conv), (2, 9, 10, 8), (3, 3, 1, 8)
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
    }
    if platform == "cpu":
        return found
    shapes = {(2, 9, 10, 8): "int8", (3, 3, 8, 16): "int8", (16,): "int32"}
    # These fill a GPU, so the scratch memory that they reserved depends on its size.
    large = (16, 56, 56, 128)
    return found | {
        "int8": (_int8, [jax.ShapeDtypeStruct(*entry) for entry in shapes.items()]),
        "large-3x3": region(large, (3, 3, 1, 128)),
        "large-7x7": region(large, (7, 7, 1, 128)),
        "large-13x13": region(large, (13, 13, 1, 128), "bfloat16"),
        "large-dense": region(large, (3, 3, 128, 128), "bfloat16"),
        "large-groups": region(large, (3, 3, 8, 128), "bfloat16", activation="relu"),
    }


def write_programs(folder):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_rrconv_conv")]
    results = {}
    for platform in ("cpu", "cuda"):
        for name, (step, types) in programs(platform).items():
            native = jax.jit(partial(step, "native"))
            exported = jax.export.export(native, platforms=[platform], disabled_checks=allowed)
            (folder / f"{platform}-{name}.export").write_bytes(exported(*types).serialize())
            for i, result in enumerate(jax.jit(partial(step, "xla"))(*operands(types))):
                results[f"{name}/{i}"] = sample(result)
    return results


def reserved_scratch(program):
    """The bytes of scratch memory that an exported program has for its call in each direction."""
    found = {}
    for line in program.mlir_module().splitlines():
        if "@jax_rrconv_conv" in line:
            size = re.search(r"tensor<(\d+)xui8>\)", line) if " scratch" in line else None
            found[re.search(r'direction = "(\w+)"', line)[1]] = int(size[1]) if size else 0
    return found


def stream(state, chunk):
    """One of the two chunks of a stream."""
    x, kernel = pattern((2, 10, 4), "float32"), pattern((4, 4, 4), "float32", 1)
    regions = np.array([[0] * 4 + [1] * 6, [5] * 10])
    part = (slice(None), slice(2) if chunk == 0 else slice(2, None))
    return rr.causal_conv_step(state, x[part], kernel, regions[part], normalize="count")


def write_state(folder):
    _, state = stream(rr.CausalState.empty(2, 4, 4), 0)
    (folder / "state.pickle").write_bytes(pickle.dumps(state))
    return {"state": sample(stream(state, 1)[0])}


LAYER_INPUT = pattern((2, 6, 6, 4), "float32")
LAYERS = {
    "RegionConv": ({"pad_label": -1, "normalize": "count"}, [pattern((2, 6, 6), "int32", 1)]),
    "GroupedConv": ({"feature_group_count": 2, "activation": "relu"}, []),
    "MaskedConv": ({"use_bias": False}, [pattern((6, 6), "bool", 2)]),
    "ConvPool": ({"pool_window": 2}, []),
}


def layer(library, name, seed):
    """A layer's parameters, as a checkpoint holds them, and its output as a function of them."""
    cls = getattr(importlib.import_module(f"jax_rrconv.{library}"), name)
    options, labels = LAYERS[name]
    options = options | {"bias_init": jax.nn.initializers.normal(1)}
    if library == "linen":
        module = cls(6, (3, 3), **options)
        parameters = module.init(jax.random.key(seed), LAYER_INPUT, *labels)
        return parameters, lambda parameters: module.apply(parameters, LAYER_INPUT, *labels)
    nnx = importlib.import_module("flax.nnx")
    graph, state = nnx.split(cls(4, 6, (3, 3), rngs=nnx.Rngs(seed), **options))

    def apply(parameters):
        nnx.replace_by_pure_dict(state, parameters)
        return nnx.merge(graph, state)(LAYER_INPUT, *labels)

    return nnx.to_pure_dict(state), apply


def write_checkpoints(folder):
    results = {}
    for library in ("nnx", "linen"):
        layers = {name: layer(library, name, seed=1) for name in LAYERS}
        checkpoint = {name: parameters for name, (parameters, _) in layers.items()}
        (folder / f"{library}.msgpack").write_bytes(serialization.to_bytes(checkpoint))
        results |= {f"{library}/{name}": sample(f(p)) for name, (p, f) in layers.items()}
    return results


def parameters_of(function):
    """The name, kind and default of each parameter. Of a default from Flax only its presence."""

    def default(value):
        plain = isinstance(value, type(None) | int | float | str)
        return "required" if value is inspect.Parameter.empty else repr(value) if plain else "given"

    parameters = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in parameters]


def public_members(module):
    members = {name: getattr(module, name) for name in module.__all__}
    return {name: member for name, member in members.items() if not inspect.ismodule(member)}


def signatures(module):
    """Of each public function and class, and of the methods that this package defines."""
    found = {}
    for name, member in public_members(module).items():
        found[name] = parameters_of(member)
        for base in getattr(member, "__mro__", ()):
            for method in vars(base) if base.__module__.startswith("jax_rrconv") else ():
                function = getattr(member, method, None)
                is_public = method in ("__init__", "__call__") or not method.startswith("_")
                if is_public and getattr(function, "__module__", "").startswith("jax_rrconv"):
                    found[f"{name}.{method}"] = parameters_of(function)
    return found


def write_api(folder):
    modules = {name: importlib.import_module(name) for name in MODULES}
    text = json.dumps({name: signatures(m) for name, m in modules.items()}, indent=1)
    (folder / "signatures.json").write_text(text + "\n")
    # A pickle refers to a function or a class by the module that defined it.
    (folder / "names.pickle").write_bytes(pickle.dumps(public_members(rr)))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps paths out of the programs
    folder = FOLDER / f"format-{sys.argv[1]}"
    folder.mkdir()
    write_api(folder)
    results = write_programs(folder) | write_state(folder) | write_checkpoints(folder)
    np.savez_compressed(folder / "results.npz", **results)
