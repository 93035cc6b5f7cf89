"""Kernels as people have them."""

import shutil
import subprocess
import sys

import pytest
from helpers import DEBIAN, WAIVER, as_options, debian_package

from dmagate.builds.tree import build_tree
from dmagate.host import cache
from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES


def debian_612():
    return kernel.from_parts([debian_package(DEBIAN["6.12"])], ALL_MODULES)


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
    first_lines = command(f"{words} --baseline good/results.json --kernel", bad).exits(1).stdout.splitlines()[:5]
    assert first_lines[0] == "The cause still-cached:dma_unmap_page_attrs fails (weakness: window)"
    assert "nvme_unmap_data" in first_lines[2] and "fq_ring_free_locked" in first_lines[4]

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
