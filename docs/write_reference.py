"""Writes docs/reference.md from the signatures and docstrings of the public modules."""

import importlib
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

MODULES = ("jax_rrconv", "jax_rrconv.nnx", "jax_rrconv.linen", "jax_rrconv.megengine")
PAGE = pathlib.Path(__file__).with_name("reference.md")


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a Google-style docstring."""
    is_code = False
    for block in inspect.cleandoc(docstring).replace("``", "`").split("\n\n"):
        title, _, body = block.partition(":\n")
        if is_code:
            yield block
        elif title in ("Args", "Attributes", "Raises"):
            entries = re.findall(r"^(\S[^:]*): (.*(?:\n .*)*)", textwrap.dedent(body), re.MULTILINE)
            rows = (f"| `{name}` | {' '.join(text.split())} |" for name, text in entries)
            yield "\n".join([f"| {title} | |", "|---|---|", *rows])
        elif title in ("Returns", "Yields"):
            yield f"**{title}** {textwrap.dedent(body)}"
        else:
            yield block.replace("::", ":")
        is_code = block.endswith("::")


def signature(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"<class '(.*?)'>", r"\1", f"{name}{inspect.Signature(parameters)}")
    return "\n".join(textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8))


def methods(cls: type) -> dict[str, Any]:
    """The public methods that this package defines, which leaves out those of Flax."""
    return {
        name: getattr(cls, name)
        for base in cls.__mro__
        if base.__module__.startswith("jax_rrconv")
        for name, member in vars(base).items()
        if (name == "__call__" or not name.startswith("_"))
        and inspect.isroutine(member)
        and getattr(cls, name).__module__.startswith("jax_rrconv")
    }


def paragraphs() -> Iterator[str]:
    yield "# API reference"
    yield "`make reference` writes this page from the docstrings."
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        yield from markdown(module.__doc__ or "")
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.ismodule(member):
                continue
            yield f"### {name}"
            if inspect.isclass(member):
                yield from markdown(member.__doc__ or "")
            functions = methods(member) if inspect.isclass(member) else {"": member}
            for method, function in functions.items():
                yield signature(f"{name}.{method}".rstrip("."), function)
                if function.__doc__:
                    yield from markdown(function.__doc__)


def page() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
