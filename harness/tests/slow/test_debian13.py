"""A Debian 13 root made by debootstrap: `make run` and the Action's steps, with that system's compiler and Python.

It needs root, or sudo. Its mounts are in a namespace of their own, and go with it.
"""

import json
import os
import re
import shlex
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import debian_kernel

from dmagate.host import commands, paths
from dmagate.sources import debian, origin

SUITE = "trixie"
LINUX = "/linux.tar.xz"  # this host's, since Debian 13's own 6.12 may be older than the patches
SUDO = ["sudo"] if os.getuid() else []
# As on Azure. kmod would pass the second on to the guest's module.
CMDLINE = "BOOT_IMAGE=/vmlinuz nvme_core.io_timeout=240\n"
# How this host reaches apt's and pip's servers
SETTINGS = ("/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf", "/etc/ssl/certs/ca-certificates.crt")
VARIABLES = re.compile(r"PIP_(INDEX_URL|CERT|TRUSTED_HOST)|(https?|no)_proxy")
ENTER = """
root=$1; shift
mount -t proc proc "$root/proc"
mount --bind "$root/cmdline" "$root/proc/cmdline"
mount --rbind /dev "$root/dev"
exec chroot "$root" env -i --chdir=/dmagate "$@"
"""


@dataclass(frozen=True)
class Root:
    folder: Path

    def put(self, inside, data):
        subprocess.run([*SUDO, "install", "-Dm644", "/dev/stdin", f"{self.folder}{inside}"], input=data, check=True)

    def __call__(self, script, stdin=None, **variables):
        """Returns what a script of bash's printed, which has to succeed."""
        usual = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", debian.MIRROR: debian.mirror()}
        usual |= {"DMAGATE_LINUX_SOURCE": LINUX, "DMAGATE_QEMU_SOURCE": "debian"}
        usual |= {name: value for name, value in os.environ.items() if VARIABLES.fullmatch(name)}
        words = [f"{name}={value}" for name, value in (usual | variables).items()]
        enter = [*SUDO, "unshare", "--mount", "sh", "-ec", ENTER, "sh", self.folder, *words]
        done = subprocess.run([*enter, "bash", "-eo", "pipefail", "-c", script], input=stdin, capture_output=True)
        assert done.returncode == 0, (done.stdout[-3000:] + done.stderr[-3000:]).decode(errors="replace")
        return done.stdout.decode()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = Root(tmp_path_factory.mktemp(SUITE))
    options = ["--variant=minbase", "--include=ca-certificates,make,python3"]
    try:
        subprocess.run([*SUDO, commands.tool("debootstrap"), *options, SUITE, root.folder, debian.mirror()], check=True)
        root.put("/cmdline", CMDLINE.encode())
        root.put("/dmagate/.keep", b"")
        root.put(LINUX, origin.find("linux").path.read_bytes())
        for file in filter(Path.is_file, map(Path, SETTINGS)):
            root.put(file, file.read_bytes())
        tracked = subprocess.check_output("git ls-files -z | tar -c --null -T -", shell=True, cwd=paths.ROOT)
        root("tar -x --no-same-owner", stdin=tracked)
        yield root
    finally:
        subprocess.run([*SUDO, "rm", "-rf", "--one-file-system", root.folder], check=True)


def test_it_is_debian_13_on_azure(root):
    assert root("cut -d. -f1 /etc/debian_version; cat /proc/cmdline") == f"13\n{CMDLINE}"
    root("make setup")
    assert root("gcc -dumpversion; .venv/bin/python -V").startswith("14\nPython 3.13.")


def test_make_run_passes_and_doctor_agrees(root):
    assert "The gate passed" in root("make run").splitlines()[-1]
    assert "ok      the canary module" in root(".venv/bin/dmagate doctor")


def test_the_actions_steps_pass(root):
    [package] = debian_kernel("6.12")  # its NVMe driver is a module
    root.put(kernel := f"/work/{package.name}", package.read_bytes())
    variables = {"GITHUB_ACTION_PATH": "/dmagate", "GITHUB_EVENT_NAME": "push", "RUNNER_TEMP": "/work"}
    variables |= {f"GITHUB_{name}": f"/work/{name.lower()}" for name in ("ENV", "OUTPUT", "STEP_SUMMARY")}
    variables |= {"KERNEL": kernel, "ARGS": "-pstrict\n-dnvme", "OUT": "/work/out", "DIFF": "true", "WHEEL": ""}
    steps = re.findall(r"run: \|\n((?: {8}.*\n)+)", (paths.ROOT / "action.yml").read_text())
    assert len(steps) == 3
    root("mkdir -p ~/.cache/dmagate && ln -s ~/.cache/dmagate /work/dmagate")  # as if its cache had been restored
    for step in steps:
        root(textwrap.dedent(step), **variables)
        variables |= dict(line.split("=", 1) for line in root("cat /work/env").splitlines())
    cells = json.loads(root("cat /work/out/results.json"))["cells"]
    assert {cell["verdict"] for cell in cells} == {"exposed", "blocked", "n/a"}
    assert "The gate passed" in root("cat /work/step_summary")
    root(f".venv/bin/dmagate doctor --kernel {shlex.quote(kernel)}", **variables)
