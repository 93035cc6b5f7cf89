"""Runs each upstream project's own checkpatch on our patches and C files."""

import subprocess
import sys
from pathlib import Path

from dmagate.builds.tree import build_tree
from dmagate.host import paths
from dmagate.sources import bugs, origin
from dmagate.sources.changes import CHANGES, NEW_FILE

# Whoever sends a patch upstream signs it off and adds the MAINTAINERS entry.
LINUX = ["--no-signoff", "--ignore=FILE_PATH_CHANGES"]
OPTIONS = {"linux": LINUX, "mainline": LINUX, "qemu": ["--no-signoff"]}
OTHER_FILES = {
    "linux": [paths.GUEST_KERNEL / "canary", paths.GUEST_KERNEL / "agent", paths.ROOT / "harness/tests"],
    "mainline": [],
    "qemu": [paths.MALICIOUS_NIC / "vfio-user"],
}


def check(project: str) -> bool:
    changes = CHANGES[project]
    with build_tree(origin.find(project), changes) as building:

        def run(name: Path, *arguments: str | Path, stdin: str | None = None) -> bool:
            command = [building.tree / "scripts/checkpatch.pl", "--terse", *OPTIONS[project], *arguments]
            done = subprocess.run(command, cwd=building.tree, input=stdin, capture_output=True, text=True)
            if done.returncode:
                print(f"{name.relative_to(paths.ROOT)}:\n{done.stdout}{done.stderr}")
            return not done.returncode

        files = [file for folder in (changes.overlay, *OTHER_FILES[project]) for file in folder.rglob("*.[ch]")]
        patches = dict.fromkeys([*changes.patches, *(bugs.fixes() if project == "mainline" else ())])
        passed = [run(patch, "-", stdin=NEW_FILE.sub("", patch.read_text())) for patch in patches]
        passed += [run(file, "--file", file) for file in files]
    print(f"checkpatch: {sum(passed)} of {len(passed)} files for {project} are clean")
    return all(passed)


if __name__ == "__main__":
    outcomes = [check(project) for project in CHANGES]
    sys.exit(not all(outcomes))
