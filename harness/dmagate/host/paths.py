"""Where dmagate's own files are, in a checkout or in an installed wheel."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
ROOT = PACKAGE / "_data" if (PACKAGE / "_data").is_dir() else PACKAGE.parents[1]
BUILT = PACKAGE / "_built"  # only in the wheel from `make dist`

ATTACKS = ROOT / "attacks"
GUEST_KERNEL = ROOT / "guest-kernel"
MALICIOUS_NIC = ROOT / "malicious-nic"
QEMU_PATCHES = ROOT / "qemu-patches"


def expanded(text: str) -> Path:
    """A ~ stays if it has no home folder, where Path's own method raises."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
