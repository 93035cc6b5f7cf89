"""How distributions split a kernel's modules over packages."""

import re
from collections.abc import Mapping

# By a pattern for the release and CONFIG_VERSION_SIGNATURE: the package of the main modules, and that of the others
PACKAGES = {
    r"Ubuntu": ("linux-modules-{release}", "linux-modules-extra-{release}"),
    r"\+deb\d": ("linux-modules-{release} if there is one, or else linux-image-{release}",) * 2,
    r"\.(fc|el)\d": ("kernel-modules-core and kernel-modules", "kernel-modules and kernel-modules-extra"),
    r"-default\b": ("kernel-default", "kernel-default-extra and kernel-default-optional"),
}
ELSEWHERE = ("the folder or package of the kernel's modules", "the package of further modules, such as modules-extra")


def modules_package(release: str, options: Mapping[str, str], *, has_some: bool) -> str:
    """What is likely to hold a module that was built and not given."""
    marks = f"{release} {options.get('VERSION_SIGNATURE', '')}"
    names = next((names for pattern, names in PACKAGES.items() if re.search(pattern, marks)), ELSEWHERE)
    return names[has_some].format(release=release)
