"""Kernels as people have them."""

import shutil
import subprocess
import sys

from helpers import DEBIAN, as_options, debian_package

from dmagate.builds.tree import build_tree
from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES


def debian_612():
    return kernel.from_parts([debian_package(DEBIAN["6.12"])], ALL_MODULES)


def test_modules_of_another_build(command, reference):
    assert "another build" in command("run", *as_options(reference.kernel.image, debian_612().modules)).exits(2).stderr


def test_a_build_folder_is_not_written_to(command, reference):
    with build_tree(origin.find("linux"), CHANGES["linux"]) as building:
        listing = ["find", building.objects, building.tree, "-printf", r"%p %T@\n"]
        before = subprocess.check_output(listing)
        ran = command("run -p strict -d virtio-net -k pool.handle --kernel", building.objects)
        assert subprocess.check_output(listing) == before
        assert ran.exits(0).cell["verdict"] == "exposed"
        assert "O=" in command("run --kernel", building.tree).exits(2).stderr


def test_a_regression_is_named_first_and_found_by_bisect(command, reference, planted, tmp_path):
    """The reference kernel ignores the argument."""
    good, bad = reference.kernel.image, planted.parts[0]
    words = "run -j1 -p strict -d nvme -k window.read --append mutant=strict-defers"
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
