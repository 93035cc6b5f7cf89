"""Puts the sources that dmagate builds at run time into its wheel. An editable install uses the checkout.

`make dist` also has the built parts put in, from the folder that DMAGATE_BUILT names.
"""

import os
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ("attacks", "guest-kernel", "malicious-nic", "qemu-patches")


class IncludeSources(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"].update({name: f"dmagate/_data/{name}" for name in FOLDERS})
        if built := os.environ.get("DMAGATE_BUILT"):
            build_data["force_include"][built] = "dmagate/_built"
            build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
