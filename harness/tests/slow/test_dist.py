"""The wheel from `make dist`, as a user with no compiler and no root has it."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from expected import lacking
from helpers import Ran, as_options, debian_arm64, debian_kernel

from dmagate.builds import linux
from dmagate.host import commands, paths
from dmagate.sources import origin

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}
# Each Python process of the venv notes the programs that it starts, and the network addresses that it turns to.
SPY = """
import os, sys

def note(event, arguments):
    if event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system", "socket.getaddrinfo") or (
        event == "socket.connect" and isinstance(arguments[1], tuple)
    ):
        with open(os.environ["HOME"] + "/started", "a") as file:
            print(arguments[event == "socket.connect"], file=file)

sys.addaudithook(note)
"""
# What manylinux promises, less glib
SYSTEM = re.compile(r"(ld-linux-x86-64|lib(c|m|z|gcc_s|stdc\+\+))\.so")


@dataclass
class User:
    venv: Path
    home: Path

    def __call__(self, words, *more):
        command = [self.venv / "bin/dmagate", *words.split(), *more]
        env = {"HOME": str(self.home), "PATH": str(self.venv / "bin")}
        done = subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True, **NOBODY)
        return Ran(done.returncode, done.stdout, done.stderr, self.home / "dmagate-out")

    @property
    def outside_help(self):
        started = set((self.home / "started").read_text().splitlines())
        assert any("/qemu-system-" in name for name in started)
        return {name for name in started if not Path(name).is_relative_to(self.venv)}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The folder that DMAGATE_DIST names, so that a release tests its own files, or else a new one."""
    if given := os.environ.get("DMAGATE_DIST"):
        return Path(given).absolute()
    out = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, paths.ROOT / "harness/tools/dist.py", "--out", out], check=True)
    return out


@pytest.fixture(scope="module")
def venv(dist):
    """Of the system's Python, and outside pytest's folder, so that another user can reach it."""
    with tempfile.TemporaryDirectory(prefix="dmagate-wheel-") as name:
        (folder := Path(name)).chmod(0o755)
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", folder], check=True)
        [wheel] = dist.glob("*manylinux*.whl")
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        subprocess.run([*pip, "install", "--quiet", "--only-binary=:all:", wheel], check=True)
        [site] = folder.glob("lib/*/site-packages")
        (site / "spy.py").write_text(SPY)
        (site / "spy.pth").write_text("import spy")
        yield folder


@pytest.fixture
def user(venv):
    with tempfile.TemporaryDirectory(prefix="dmagate-home-") as home:
        Path(home).chmod(0o777)
        yield User(venv, Path(home))


def test_a_first_verdict_needs_nothing_else(user):
    ran = user("run -j1 -p strict -d e1000e -k firewall.rewrite").exits(0)
    assert ran.cell["verdict"] == "blocked"
    assert ran.results["sources"] == {name: str(origin.find(name)) for name in ("qemu", "linux")}
    assert not user.outside_help
    kept = {kind.name for kind in (user.home / ".cache/dmagate").iterdir()}
    assert kept == {"initramfs", "symbols", "translations", "witnesses"}


def test_it_holds_the_standalone_nic_the_acpi_table_and_the_canary_module(user):
    ran = user("run -j1 -p untrusted -d vfio-user,nvme -k", "window.read or subpage.read.untrusted.nvme").exits(0)
    assert list(ran.verdicts.values()) == ["blocked"] * 3
    assert not user.outside_help
    assert "MISSING" not in user("doctor").exits(0).stdout


def test_iptables_finds_its_extensions_in_the_wheels_guest(user):
    script = "ipt='xtables-nft-multi iptables'; $ipt -A INPUT -m string --algo bm --string needle -j DROP && $ipt -S"
    assert "needle" in user("shell -c", script).exits(0).stdout


def test_it_holds_the_tools_of_check(user):
    user("check -j1 -c", "ethtool -i $DEVICE && ip -json link show $DEVICE && ping -c1 $PEER").exits(0)
    assert not user.outside_help


@pytest.mark.parametrize("packages", [lambda: debian_kernel("6.12"), debian_arm64], ids=["x86-64", "arm64"])
def test_it_tests_a_kernel_package_under_lockdown_with_its_own_tools(user, packages):
    given = "--append", "lockdown=integrity", *as_options(*(shutil.copy(each, user.home) for each in packages()))
    assert "ok      the canary module" in user("doctor", *given).exits(0).stdout
    ran = user("run -j1 -p deferred -d virtio-net -k", "window.read or sweep.pool or firewall.payload", *given).exits(0)
    assert (set(ran.verdicts.values()), lacking(ran)) == ({"exposed"}, {})
    user("check -j1 -d virtio-net -c", "ethtool -i $DEVICE && ping -c1 -w9 $PEER", *given).exits(0)
    assert not user.outside_help


def test_its_programs_take_only_basic_libraries_from_the_host(venv):
    [built] = venv.glob("lib/*/site-packages/dmagate/_built")
    # QEMU's plugins use the glib that it has loaded.
    files = [file for pattern in ("bin/*", "libarchive/*", "nic/*", "qemu*/qemu-*") for file in built.glob(pattern)]
    listed = commands.output(["ldd", *files])
    libraries = {Path(name) for name in re.findall(r"(/\S+) \(0x", listed)}
    assert "not found" not in listed
    assert any(path.name.startswith("libglib") for path in libraries)
    assert not [path for path in libraries if not path.is_relative_to(venv) and not SYSTEM.match(path.name)]


def test_it_comes_with_licences_and_has_each_source_or_says_that_it_lacks_it(dist):
    [wheel], [archive] = dist.glob("*manylinux*.whl"), dist.glob("*-sources.tar")
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(archive) as tar:
        assert zipped.read("dmagate/_built/linux/bzImage") == (linux.build() / "bzImage").read_bytes()
        assert b"GPL-2.0" in zipped.read("dmagate/_built/licences/linux/COPYING")
        notice = zipped.read("dmagate/_built/licences/README").decode()
        packages = dict(re.findall(r"^(\S+) +(\S+=.*)", notice, re.M))
        assert {"busybox-static", "libc6", "nftables", "seabios", "kmod", "libglib2.0-0"} <= set(packages)
        assert {"busybox-static:arm64", "libc6:arm64", "bash:arm64", "libc6-dev-arm64-cross"} <= set(packages)
        assert all(zipped.read(f"dmagate/_built/licences/debian/{name}") for name in packages)
        held = {name.partition("/")[2] for name in tar.getnames()}
        for source in " ".join(packages.values()).split():
            name, version = source.split("=")
            if source not in notice.splitlines()[0]:
                listing = tar.extractfile(f"{archive.stem}/debian/{name}_{version.rpartition(':')[2]}.dsc").read()
                files = re.findall(r"^ [0-9a-f]{64} \d+ (\S+)$", listing.decode(), re.M)
                assert files and {f"debian/{file}" for file in files} <= held
    assert {f"{project}/{origin.find(project).path.name}" for project in ("linux", "qemu")} <= held
    assert {"README", "linux/config", archive.name.replace("-sources.tar", ".tar.gz")} <= held
