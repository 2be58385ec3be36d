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
import numpy as np
from flax import serialization

import jax_rrconv as rr
from tests.releases.programs import operands, pattern, programs

FOLDER = pathlib.Path(__file__).parent
MODULES = ("jax_rrconv", "jax_rrconv.nnx", "jax_rrconv.linen", "jax_rrconv.megengine")


def sample(result):
    """At most 256 elements, spread over the array, or over the first of several."""
    values = np.asarray(jax.tree.leaves(result)[0], np.float32).ravel()
    return values[np.linspace(0, len(values) - 1, min(len(values), 256)).astype(int)]


def write_programs(folder):
    allowed, results = rr.export_checks(), {}
    for platform in ("cpu", "cuda"):
        for name, (step, types) in programs(platform).items():
            native = jax.jit(partial(step, "native"))
            exported = jax.export.export(native, platforms=[platform], disabled_checks=allowed)
            (folder / f"{platform}-{name}.export").write_bytes(exported(*types).serialize())
            for i, result in enumerate(jax.jit(partial(step, "xla"))(*operands(types))):
                results[f"{name}/{i}"] = sample(result)
    return results


def convolutions_of(program):
    """Each convolution's custom call as a module's ``choose`` takes it, and its scratch bytes."""
    names = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "ui8": "uint8"}
    for line in re.findall("@jax_rrconv_conv.*", program.mlir_module()):
        config, types = re.search(r"backend_config = {(.*?)}.* : (\(.*)", line).groups()
        attributes = dict(re.findall(r'(\w+) = "(.*?)"', config))
        for name, values, size in re.findall(r"(\w+) = dense<(.*?)> : tensor<(\d)x", config):
            numbers = re.findall(r"-?\d+", values)
            attributes[name] = np.resize(np.int64(numbers), int(size)).tolist()
        tensors = [text.split("x") for text in re.findall(r"tensor<(\w+)>", types)]
        arrays = {
            role: (names.get(dtype, dtype.replace("i", "int")), [int(size) for size in shape])
            for role, (*shape, dtype) in zip(attributes.pop("roles").split(), tensors, strict=True)
        }
        _, (scratch_bytes,) = arrays.pop("scratch", ("uint8", [0]))
        yield arrays, attributes, scratch_bytes


def load(file):
    return jax.export.deserialize(bytearray(file.read_bytes()))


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
    "PartialConv": ({"padding_mode": "reflect"}, [pattern((2, 6, 6), "bool", 3)]),
    "RegionConvTranspose": (
        {"strides": (2, 2), "activation": "relu"},
        [pattern((2, 6, 6), "int32", 4), pattern((2, 12, 12), "int32", 5)],
    ),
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
