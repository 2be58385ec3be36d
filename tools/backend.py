"""The build backend: scikit-build-core's, with nvcc as a requirement on machines that need it."""

from typing import Any

import toolchain
from scikit_build_core import build

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + toolchain.requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + toolchain.requirements()


def build_wheel(*args: Any, **kwargs: Any) -> str:
    toolchain.tell_cmake()
    return build.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    toolchain.tell_cmake()
    return build.build_editable(*args, **kwargs)
