"""Says where in the user's code something cannot be done."""

import os
import sysconfig
import traceback
from collections.abc import Iterable

import jax

_OURS_AND_JAX = tuple(
    folder + os.sep for folder in (os.path.dirname(os.path.dirname(__file__)), *jax.__path__)
)
_PYTHON = (sysconfig.get_path("stdlib"), "<frozen")


class NoRule(Exception):
    """Raised by a rule, with the reason. The interpreter adds the operation and the line."""


def is_in_library(file: str) -> bool:
    return "-packages" + os.sep in file


def users_line(frames: Iterable[tuple[str, int | None]] | None = None) -> str:
    """Of files and lines from the innermost call out, by default those of the current stack.

    A line in a library such as Flax is named only if there is none outside the installed packages.
    """
    if frames is None:
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    others = [(file, line) for file, line in frames if not file.startswith(_OURS_AND_JAX)]
    in_library = [(file, line) for file, line in others if is_in_library(file)]
    own = [
        frame for frame in others if frame not in in_library and not frame[0].startswith(_PYTHON)
    ]
    return next((f" at {file}:{line}" for file, line in own + in_library), "")
