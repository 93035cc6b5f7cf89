"""The tutorial and the how-to pages: their commands work, and print what they show."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import debian_kernel

from dmagate.host import paths


@pytest.mark.parametrize("page", ["defence", "driver"])
def test_the_commands_of_a_how_to_page(reference, tmp_path, page):
    text = re.sub(r"^   ", "", (paths.ROOT / f"docs/test-your-{page}.md").read_text(), flags=re.M)
    start = f'dmagate() {{ {shlex.quote(sys.executable)} -m dmagate "$@"; }}\n'
    if "$KERNEL" in text:
        (tmp_path / "packages").mkdir()
        for package in debian_kernel("6.12"):
            (tmp_path / "packages" / package.name).symlink_to(package)
        start += "KERNEL=packages\n"
    steps = re.findall(r"```sh\n(.*?)```(?:\s*```text\n(.*?)\n```)?", text, re.S)
    assert len(steps) == 3
    for commands, shown in steps:
        done = subprocess.run(["sh", "-ec", start + commands], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, shown in done.stdout) == (0, True), done.stdout + done.stderr


STEP = re.compile(r"```sh\n(.*?)```(?:\s*```text\n(.*?)\n```)?", re.S)
# Addresses, offsets, versions, times, lengths and the luck of the trials
VARYING = re.compile(r"0x[0-9a-f]+|\d+(?:\.\d+)+|\d+(?= bytes| of \d+ trials)")
START = f'dmagate() {{ {shlex.quote(sys.executable)} -m dmagate "$@"; }}\n'


def not_printed(shown, printed):
    """The first of the page's lines that the output lacks, in that order. `...` stands for anything."""
    lines = iter(VARYING.sub("N", printed).splitlines())
    for line in shown.splitlines():
        pattern = ".*".join(re.escape(part.strip()) for part in VARYING.sub("N", line).split("..."))
        if pattern != ".*" and not any(re.search(pattern, each) for each in lines):
            return line
    return None


def test_the_tutorial_goes_from_green_to_red_and_back(reference, tmp_path):
    """It adds a patch, so it runs in a copy of the checkout. The cache is shared, which keeps the build short."""
    for folder in (paths.PACKAGE, paths.ATTACKS, paths.GUEST_KERNEL, paths.MALICIOUS_NIC, paths.QEMU_PATCHES):
        shutil.copytree(folder, tmp_path / folder.relative_to(paths.ROOT), ignore=shutil.ignore_patterns("__pycache__"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / paths.PACKAGE.parent.relative_to(paths.ROOT))}

    steps = STEP.findall((paths.ROOT / "docs/tutorial.md").read_text())
    for (commands, shown), code in zip(steps, (0, 0, 1, 0), strict=True):
        command = ["sh", "-ec", START + commands]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (done.returncode, not_printed(shown, done.stdout)) == (code, None), done.stdout + done.stderr
