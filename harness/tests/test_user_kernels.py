"""Kernels as people have them."""

import gzip
import lzma
import shutil
import struct
import subprocess
import sys

import pytest
from helpers import DEBIAN, SILENTLY_DEFERRED, as_options, debian_package, mutant, slow

from dmagate.builds.tree import build_tree
from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

QUICK = "run -p as-shipped -d virtio-net -k rights.transmit"


@pytest.fixture(scope="module")
def debian_612(reference):
    return kernel.from_parts([debian_package(DEBIAN["6.12"])], ALL_MODULES)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["6.1", "6.12"])
def test_debians_kernels_give_the_reference_verdicts(dmagate, reference, version):
    ran = dmagate("run -d e1000e,virtio-net -k", "rewrite or neighbour", *as_options(debian_package(DEBIAN[version])))
    exposed = {"rewrite": ("off", "deferred", "as-shipped"), "neighbour": ("off", "deferred", "as-shipped", "strict")}
    assert len(ran.exits(0).cells) == 2 * 2 * 5
    for name, verdict in ran.verdicts.items():
        _, scenario, protection, *_ = name.split(".")
        assert verdict == ("exposed" if protection in exposed[scenario] else "blocked"), name


def test_nvme_corrupts_the_pool_of_an_unmodified_kernel(dmagate, reference):
    ran = dmagate("run -p untrusted -d nvme -k", "pool and not sweep", "--kernel", debian_package(DEBIAN["6.12"]))
    ran.exits(0)
    assert [cell["variants"]["prp-pool"]["verdict"] for cell in ran.cells.values()] == ["exposed"] * 3


def test_headers_bring_the_module_unless_the_kernel_is_locked_down(dmagate, debian_612):
    base = debian_612.release.removesuffix("-amd64").replace("+", r"\+")
    names = [DEBIAN["6.12"], f"linux-headers-{base}-amd64", f"linux-headers-{base}-common", f"linux-kbuild-{base}"]
    words, parts = "run -p as-shipped -d virtio-net -k pool.handle", as_options(*map(debian_package, names))
    assert dmagate(words, *parts).exits(0).cell["verdict"] == "exposed"
    assert "locked down" in dmagate(words, *parts, "--append", "lockdown=integrity").exits(4).cell["reason"]
    assert "no headers" in dmagate(words, *parts[:2]).exits(4).cell["reason"]


def install(debian_612, root, lib):
    """Lay a kernel out as packages do, with every kind of compression and no modules.dep."""
    folder = root / lib / "modules" / debian_612.release / "kernel"
    folder.mkdir(parents=True)
    (root / "boot").mkdir()
    shutil.copy(debian_612.image, root / "boot" / f"vmlinuz-{debian_612.release}")
    (folder.parent / "build").symlink_to("/nowhere")
    packers = {
        ".xz": lambda data: lzma.compress(data, preset=0),
        ".gz": gzip.compress,
        ".zst": lambda data: subprocess.check_output(["zstd", "-c"], input=data),
        "": bytes,
    }
    for number, module in enumerate(sorted(debian_612.modules.glob("*.ko"))):
        suffix = list(packers)[number % len(packers)]
        (folder / f"{module.name}{suffix}").write_bytes(packers[suffix](module.read_bytes()))


@pytest.mark.parametrize("form", [slow("tar"), "rpm", slow("loose")])
def test_the_forms_of_an_installed_kernel(dmagate, debian_612, tmp_path, form):
    root = tmp_path / "ünusual, 'path' $HOME;\t" / ("long" * 50)
    install(debian_612, root, "usr/lib" if form == "rpm" else "lib")
    parts = [root.with_name(f"linux.{form}")]
    if form == "tar":
        subprocess.run(["tar", "-cf", parts[0], "."], cwd=root, check=True)
    elif form == "rpm":
        payload = subprocess.check_output("find . | cpio -o -H newc | gzip -1", shell=True, cwd=root)
        lead, empty_header = b"\xed\xab\xee\xdb\x03".ljust(96, b"\0"), b"\x8e\xad\xe8\x01" + struct.pack(">3I", 0, 0, 0)
        parts[0].write_bytes(lead + 2 * empty_header + payload)
    else:
        parts = [*root.glob("boot/*"), root / "lib/modules"]
    ran = dmagate(QUICK, *as_options(*parts), "--out", root.with_name("out"))
    ran.out = root.with_name("out")
    assert ran.exits(0).cell["verdict"] == "blocked"


@pytest.mark.slow
def test_a_bare_image(dmagate, reference, debian_612):
    assert dmagate(QUICK, "--kernel", reference.kernel.image).exits(0).cell["verdict"] == "blocked"
    assert "no virtio-net driver" in dmagate(QUICK, "--kernel", debian_612.image).exits(4).cell["reason"]
    dmagate(QUICK, "--shard", "1/2", "--kernel", debian_612.image).exits(4)


def test_modules_of_another_build(dmagate, reference, debian_612):
    assert "another build" in dmagate("run", *as_options(reference.kernel.image, debian_612.modules)).exits(2).stderr


def test_a_build_folder_gets_the_module_and_is_not_written_to(dmagate, reference):
    """Only this kernel's module leaves the cache: other tests are using theirs."""
    uncached = """
import shutil
from dmagate.host import cache
entry = cache.entry
def anew(kind, name, make):
    if kind == "canary":
        shutil.rmtree(cache.root() / kind / name, ignore_errors=True)
    return entry(kind, name, make)
cache.entry = anew"""
    with build_tree(origin.find("linux"), CHANGES["linux"]) as building:
        listing = ["find", building.objects, building.tree, "-printf", r"%p %T@\n"]
        before = subprocess.check_output(listing)
        ran = dmagate("run -p strict -d virtio-net -k pool.handle --kernel", building.objects, sabotage=uncached)
        assert "building the canary module" in ran.stderr
        assert subprocess.check_output(listing) == before
        assert ran.exits(0).cell["verdict"] == "exposed"
        assert "O=" in dmagate("run --kernel", building.tree).exits(2).stderr


def test_a_regression_is_named_first_and_found_by_bisect(dmagate, reference, tmp_path):
    good, bad = reference.kernel.image, mutant(tmp_path, *SILENTLY_DEFERRED) / "bzImage"
    words = "run -p strict -d nvme -k window.read"
    dmagate(f"{words} --out good --kernel", good).exits(0)
    first_lines = dmagate(f"{words} --baseline good/results.json --kernel", bad).exits(1).stdout.splitlines()[:3]
    assert first_lines[0] == "window.read.strict.nvme.intel fails (weakness: window)"
    assert "drivers/iommu/dma-iommu.c" in first_lines[2]

    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    git("init")
    for number, image in enumerate([good, good, good, bad, bad, bad]):
        shutil.copy(image, tmp_path)
        git("add", "bzImage")
        git("commit", "--allow-empty", "-m", f"commit {number}")
    git("bisect", "start", "HEAD", "HEAD~5")
    git("bisect", "run", sys.executable, "-m", "dmagate", *words.split(), "--bisect", "--kernel", "bzImage")
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "commit 3\n"
