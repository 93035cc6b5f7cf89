"""The exported series, cross-compiled for arm64. Only the files that a series changes are compiled."""

import re
import subprocess

import pytest
from helpers import Dmagate

from dmagate.architectures import ARM64
from dmagate.builds import cross, linux
from dmagate.builds.linux import Reference
from dmagate.host import commands
from dmagate.sources import origin

FRAGMENTS = (ARM64.testable, "network.config", "reference.config")
# With these, every file that has a hook is compiled.
MORE = "BLOCK BLK_DEV_NVME VIRTIO_IOMMU NUMA SWIOTLB"
INCLUDED = {"mm/dmapool_kunit.c", "net/ipv4/tcp-damn-test.c", "drivers/nvme/host/pci-test.c"}  # by what they test
OURS = re.compile("damn|arena|^shadow_|skb_seal|dma_testing|distrust")
# The defences' options are independent but for DAMN's need of shadow buffers, so several can be off at once.
CONFIGS = {
    "16k": ("ARM64_16K_PAGES", "DMA_TESTING"),
    "64k": ("ARM64_64K_PAGES", ""),
    "no-damn": ("ARM64_4K_PAGES", "DAMN DMAPOOL_OUT_OF_LINE DMA_DISTRUST"),
    "no-shadow": ("ARM64_4K_PAGES", "IOMMU_DMA_SHADOW KUNIT"),
}


class Tree:
    def __init__(self, project, folder):
        self.project, self.dmagate, self.root = project, Dmagate(folder), folder / "linux"
        self.root.mkdir()
        origin.find(project).unpack(self.root)
        self.applied = []

    def export(self, *series):
        out = self.root.with_name("-".join(["patches", *series]))
        if not out.exists():
            self.dmagate(f"tree export {self.project}", out, *(f"--series={name}" for name in series)).exits(0)
        return sorted(out.iterdir())

    def apply(self, patches):
        """Leave just these applied."""
        while self.applied != patches[: len(self.applied)]:
            commands.output(["patch", "-p1", "-R", "-i", self.applied.pop()], cwd=self.root)
        for patch in patches[len(self.applied) :]:
            commands.output(["patch", "-p1", "-F0", "-i", patch], cwd=self.root)
            self.applied.append(patch)

    def make(self, *targets):
        gcc = cross.tool(ARM64, "gcc")
        tools = [f"CC={gcc}", f"CROSS_COMPILE={gcc.rpartition('gcc')[0]}", "KCFLAGS=-Werror"]
        done = subprocess.run(
            ["make", "-sk", f"-j{commands.cores()}", f"ARCH={ARM64.kbuild}", *tools, *targets],
            cwd=self.root,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[:5000]

    def configure(self, pages="ARM64_4K_PAGES", off="", more=()):
        lines = [line for name in (*FRAGMENTS, *more) for line in (linux.CONFIGS / name).read_text().splitlines()]
        lines += [f"CONFIG_{name}=y" for name in (*MORE.split(), pages, "EXPERT", "CC_OPTIMIZE_FOR_SIZE")]
        kept = [line for line in lines if line[:1] == "C" and line[7:].partition("=")[0] not in off.split()]
        (self.root / "wanted.config").write_text("\n".join([*kept, *(f"CONFIG_{name}=n" for name in off.split()), ""]))
        self.make("KCONFIG_ALLCONFIG=wanted.config", "allnoconfig")
        options = linux.options_in(self.root / ".config")
        assert pages in options and not options.keys() & off.split()
        return options

    def compile(self, patches):
        """Returns the objects of the C files that the patches change, and that the config asks for."""
        files = {name for patch in patches for name in re.findall(r"^\+\+\+ b/(\S+\.c)$", patch.read_text(), re.M)}
        objects = [f"{name[:-2]}.o" for name in sorted(files - INCLUDED) if not name.startswith("arch/x86")]
        self.make(*(objects := list(filter(self.is_wanted, objects))) or ["prepare"])
        return objects

    def is_wanted(self, name):
        folder, _, file = name.rpartition("/")
        makefile = (self.root / folder / "Makefile").read_text()
        needs = re.findall(rf"^\S+-\$\(CONFIG_(\w+)\)\s*[+:]=.*\s{re.escape(file)}\b", makefile, re.M)
        options = linux.options_in(self.root / ".config")
        if folder.endswith("/vmxnet3"):  # as its Kconfig has it
            return "PAGE_SIZE_LESS_THAN_64KB" in options
        return not needs or bool(options.keys() & needs)

    def unresolved(self, objects):
        """Our own symbols that these objects use and none of them defines."""
        lines = commands.output([cross.tool(ARM64, "nm"), "--portability", *objects], cwd=self.root).splitlines()
        symbols = {tuple(line.split()[:2]) for line in lines if " " in line and OURS.search(line)}
        return {name for name, kind in symbols if kind == "U"} - {name for name, kind in symbols if kind != "U"}


@pytest.fixture(scope="module", params=Reference)
def tree(request, tmp_path_factory):
    return Tree(request.param.project, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("series", ["dmapool", "damn"])
def test_each_patch_builds_by_itself(tree, series):
    cover, *patches = tree.export(series)
    assert "dmagate run" in cover.read_text()
    objects = set()
    for count, patch in enumerate(patches, 1):
        tree.apply(patches[:count])
        options = tree.configure()
        objects.update(tree.compile([patch]))
        assert tree.unresolved(objects) == set(), patch.name
    assert ("DAMN" in options) == (series == "damn")


@pytest.mark.parametrize("tree", [Reference.MAINLINE], indirect=True)
def test_each_fix_builds_on_mainline_alone(tree):
    _, *patches = tree.export("fixes")
    tree.apply([])
    tree.configure(more=("drivers.config", "vmxnet3.config"))
    for patch in patches:
        tree.apply([patch])
        assert tree.compile([patch]), patch.name


@pytest.mark.parametrize("name", CONFIGS)
def test_all_compiles_with_other_pages_and_with_options_off(tree, name):
    tree.apply(patches := tree.export())
    options = tree.configure(*CONFIGS[name])
    assert ("DAMN" in options) == (not name.startswith("no-"))
    assert tree.unresolved(tree.compile(patches)) == set()
