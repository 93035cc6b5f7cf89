"""Cross-builds a small arm64 kernel that holds every regression of arm64/smmu.toml."""

import os
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dmagate.architectures import ARM64
from dmagate.builds import cross, linux
from dmagate.builds.tree import BuildTree, build_tree
from dmagate.errors import SetupError
from dmagate.host import cache, commands
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES
from mutants import building, planting
from mutants.regressions import Regression

FOLDER = Path(__file__).with_name("arm64")
FRAGMENTS = (linux.CONFIGS / ARM64.testable, FOLDER / "kernel.config")


def regressions() -> list[Regression]:
    tables = tomllib.loads((FOLDER / "smmu.toml").read_text())["regression"]
    return [Regression.model_validate(table | {"half": FOLDER.name}) for table in tables]


def _configure(tree: BuildTree, make: commands.Command) -> None:
    config = tree.objects / ".config"
    tree.run("configuring Linux", [*make, "tinyconfig"])
    commands.output([tree.tree / "scripts/kconfig/merge_config.sh", "-m", config, *FRAGMENTS], cwd=tree.objects)
    wanted = {name: value for name, value in linux.options_in(config).items() if name in _named()}
    tree.run("merging the config fragments", [*make, "olddefconfig"])
    if refused := wanted.items() - linux.options_in(config).items():
        raise SetupError(f"Linux for arm64 did not take {', '.join(sorted(f'CONFIG_{name}' for name, _ in refused))}")


def _named() -> set[str]:
    return {name for fragment in FRAGMENTS for name in linux.options_in(fragment)}


def build(planted: Sequence[Regression]) -> Path:
    """Return the build folder, as a user would give it to --kernel."""
    gcc = cross.tool(ARM64, "gcc")
    with tempfile.TemporaryDirectory(prefix="dmagate-mutants-") as scratch:
        patch = Path(scratch, "mutants.patch")
        patch.write_text(planting.patch(building.originals(planting.files_of(planted)), planted))
        changes = replace(CHANGES["linux"], extra_patches=(patch,))
        with build_tree(origin.find("linux"), changes, ARM64.name) as tree:
            stamp, key = tree.objects / "built", cache.key(changes.key, *FRAGMENTS, gcc)
            if not stamp.exists() or stamp.read_text() != key:
                stamp.unlink(missing_ok=True)
                make = ["make", "-C", str(tree.tree), f"O={tree.objects}", f"ARCH={ARM64.kbuild}", f"CC={gcc}"]
                make += [f"CROSS_COMPILE={Path(gcc).parent}{os.sep}{cross.prefix(ARM64)}", f"-j{commands.cores()}"]
                _configure(tree, make)
                tree.run("building Linux for arm64", [*make, *linux.IDENTITY, "Image", "modules"])
                stamp.write_text(key)
            return tree.objects
