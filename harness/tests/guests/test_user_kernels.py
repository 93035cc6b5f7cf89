"""Kernels as people have them."""

import gzip
import lzma
import shutil
import struct
import subprocess
import sys

import pytest
from expected import pieces_lacking
from helpers import DEBIAN, WAIVER, as_options, debian_kernel, debian_package

from dmagate.builds.tree import build_tree
from dmagate.host import cache
from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

QUICK = "run -p as-shipped -d virtio-net -k rights.transmit"


def debian_612():
    return kernel.from_parts([debian_package(DEBIAN["6.12"])], ALL_MODULES)


def test_nvme_corrupts_the_pool_of_an_unmodified_kernel(command, reference):
    ran = command("run -p untrusted -d nvme -k", "pool and not sweep", "--kernel", debian_package(DEBIAN["6.12"]))
    assert pieces_lacking(ran.exits(3)) == {"canary-module"}
    assert [cell["variants"]["prp-pool"]["verdict"] for cell in ran.cells.values()] == ["exposed"] * 3


def test_headers_bring_the_module_unless_the_kernel_is_locked_down(command, reference):
    words, parts = "run -p as-shipped -d virtio-net -k pool.handle", as_options(*debian_kernel("6.12", headers=True))
    assert command(words, *parts).exits(0).cell["verdict"] == "exposed"
    assert "locked down" in command(words, *parts, "--append", "lockdown=integrity").exits(3).cell["reason"]
    assert "no headers" in command(words, *parts[:2]).exits(3).cell["reason"]


def install(opened, root, lib):
    """Lay a kernel out as packages do, with every kind of compression and no modules.dep."""
    folder = root / lib / "modules" / opened.release / "kernel"
    folder.mkdir(parents=True)
    (root / "boot").mkdir()
    shutil.copy(opened.image, root / "boot" / f"vmlinuz-{opened.release}")
    (folder.parent / "build").symlink_to("/nowhere")
    packers = {
        ".xz": lambda data: lzma.compress(data, preset=0),
        ".gz": gzip.compress,
        ".zst": lambda data: subprocess.check_output(["zstd", "-c"], input=data),
        "": bytes,
    }
    for number, module in enumerate(sorted(opened.modules.glob("*.ko"))):
        suffix = list(packers)[number % len(packers)]
        (folder / f"{module.name}{suffix}").write_bytes(packers[suffix](module.read_bytes()))


def blocks_without_the_module(ran):
    assert pieces_lacking(ran.exits(3)) == {"canary-module"}
    assert ran.cell["variants"]["user"]["verdict"] == "blocked"


def boots_as(form, command, tmp_path):
    root = tmp_path / "ünusual, 'path' $HOME;\t" / ("long" * 50)
    install(debian_612(), root, "usr/lib" if form == "rpm" else "lib")
    parts = [root.with_name(f"linux.{form}")]
    if form == "tar":
        subprocess.run(["tar", "-cf", parts[0], "."], cwd=root, check=True)
    elif form == "rpm":
        payload = subprocess.check_output("find . | cpio -o -H newc | gzip -1", shell=True, cwd=root)
        lead, empty_header = b"\xed\xab\xee\xdb\x03".ljust(96, b"\0"), b"\x8e\xad\xe8\x01" + struct.pack(">3I", 0, 0, 0)
        parts[0].write_bytes(lead + 2 * empty_header + payload)
    else:
        parts = [*root.glob("boot/*"), root / "lib/modules"]
    ran = command(QUICK, *as_options(*parts), "--out", root.with_name("out"))
    ran.out = root.with_name("out")
    blocks_without_the_module(ran)


def test_an_rpm(command, reference, tmp_path):
    boots_as("rpm", command, tmp_path)


def test_modules_of_another_build(command, reference):
    assert "another build" in command("run", *as_options(reference.kernel.image, debian_612().modules)).exits(2).stderr


def test_a_build_folder_gets_the_module_and_is_not_written_to(command, reference, inject, tmp_path):
    def uncached(real, kind, name, make):
        with pytest.MonkeyPatch.context() as patched:
            if kind == "canary":
                patched.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))
            return real(kind, name, make)

    inject(cache, "entry", uncached)
    with build_tree(origin.find("linux"), CHANGES["linux"]) as building:
        listing = ["find", building.objects, building.tree, "-printf", r"%p %T@\n"]
        before = subprocess.check_output(listing)
        ran = command("run -p strict -d virtio-net -k pool.handle --kernel", building.objects)
        assert "building the canary module" in ran.stderr
        assert subprocess.check_output(listing) == before
        assert ran.exits(0).cell["verdict"] == "exposed"
        assert "O=" in command("run --kernel", building.tree).exits(2).stderr


def test_a_regression_is_named_first_and_found_by_bisect(command, reference, planted, tmp_path):
    """The reference kernel ignores the argument. Bare images have no canary module."""
    good, bad = reference.kernel.image, planted.parts[0]
    (tmp_path / "w.toml").write_text(WAIVER.format("canary-module"))
    words = "run -j1 -p strict -d nvme -k window.read --append mutant=strict-defers --waivers w.toml"
    command(f"{words} --out good --kernel", good).exits(0)
    first_lines = command(f"{words} --baseline good/results.json --kernel", bad).exits(1).stdout.splitlines()[:3]
    assert first_lines[0] == "window.read.strict.nvme.intel fails (weakness: window)"
    assert "drivers/iommu/dma-iommu.c" in first_lines[2]

    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    git("init")
    for number, image in enumerate([good, good, bad, bad]):
        shutil.copy(image, tmp_path)
        git("add", "bzImage")
        git("commit", "--allow-empty", "-m", f"commit {number}")
    git("bisect", "start", "HEAD", "HEAD~3")
    git("bisect", "run", sys.executable, "-m", "dmagate", *words.split(), "--bisect", "--kernel", "bzImage")
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "commit 2\n"
