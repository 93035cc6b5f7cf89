"""Chooses the headers that belong to a kernel. Only their config is of use, if no other came."""

import re
from collections.abc import Mapping
from pathlib import Path

from dmagate.architectures import Version
from dmagate.builds import linux
from dmagate.errors import UsageError
from dmagate.kernels.parts import Parts, filed_under

# Distributions edit the first in the config that they ship, and the rest follow the host's tools.
INCIDENTAL = re.compile(r"MODULE_SIG_.*|(CC|AS|LD|TOOLS|PAHOLE|RUSTC)_.*|RUST_IS_AVAILABLE|.*_VERSION")
SETTINGS = "include/config/auto.conf"


def _version_of(headers: Path) -> Version:
    """Not every package says which build it is of."""
    files = (headers / "include/generated" / name for name in ("utsrelease.h", "utsversion.h", "compile.h"))
    text = "".join(file.read_text(errors="replace") for file in files if file.is_file())
    defined = dict(re.findall(r'^#define UTS_(\w+)\s+"(.*)"', text, re.M))
    return Version(defined.get("RELEASE", ""), defined.get("VERSION", "").strip())


def options_of(headers: Path) -> dict[str, str]:
    """Some packages have no .config."""
    file = headers / SETTINGS
    return linux.options_in(file) if file.is_file() else {}


def _essence(options: Mapping[str, str]) -> set[tuple[str, str]]:
    return {pair for pair in options.items() if re.fullmatch(r"y|m|\d+", pair[1]) and not INCIDENTAL.fullmatch(pair[0])}


def _fits(headers: Path, parts: Parts, version: Version, options: Mapping[str, str] | None) -> bool:
    """Another build of the same release will do only if the kernel's config shows that nothing has changed."""
    theirs = _version_of(headers)
    if theirs.release != version.release:
        return False
    if headers in parts.builds or theirs.build == version.build:
        return True
    return _essence(options_of(headers)) == _essence(options) if options else not theirs.build


def choose(parts: Parts, version: Version, options: Mapping[str, str] | None) -> Path | None:
    prepared = [each for each in parts.headers if _version_of(each).release]
    if fitting := [each for each in prepared if _fits(each, parts, version, options)]:
        # Headers that the user asked for go before those that come with a build or with its modules.
        return min(
            fitting, key=lambda each: (each not in parts.named and bool(filed_under(each)), each in parts.builds)
        )
    for each in prepared:
        theirs = _version_of(each)
        other_config = " and another config" if theirs.release == version.release and bool(options) else ""
        mismatch = f"the headers are of another build: {each} is for {theirs}{other_config}, not {version}"
        # /lib/modules/RELEASE/build comes unasked, and often leads to a folder that has since been built again.
        if each in parts.named or not filed_under(each):
            raise UsageError(mismatch)
    return None
