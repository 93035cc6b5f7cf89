"""The files in which people have a kernel. They are opened here; test_user_kernels.py boots them."""

import ctypes
import gzip
import lzma
import os
import shutil
import subprocess

import pytest
from helpers import as_options
from quick.test_kernel_files import uki_of

from dmagate.architectures import X86_64
from dmagate.builds.tree import build_tree
from dmagate.errors import UsageError
from dmagate.host import cache
from dmagate.kernels import kernel, layouts, modules
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

MODULE = "dmapool_test"
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH = 24, 1, 2


def opened(*parts):
    return kernel.from_parts(parts, [MODULE])


class System:
    """The reference kernel, installed under a root."""

    def __init__(self, reference, root):
        built, self.release, self.root = reference.kernel.image.parent, reference.kernel.release, root
        self.image, self.config = (root / f"boot/{name}-{self.release}" for name in ("vmlinuz", "config"))
        self.modules = root / "lib/modules" / self.release
        self.module = self.modules / f"kernel/mm/{MODULE}.ko"
        for source, target in (("bzImage", self.image), ("config", self.config), (self.module.name, self.module)):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built / source, target)

    def is_whole(self, found):
        expected = (cache.sha256(self.image), "y", [f"{MODULE}.ko"])
        return (found.sha256, found.options["PCI"], found.module_files([MODULE])) == expected

    def add_headers(self, release=None, build=None, settings=None):
        """Headers that say what they are for, and can build nothing."""
        folder = self.root / f"usr/src/linux-headers-{release or self.release}"
        files = {
            "Makefile": "modules:\n\t@echo 'error: these are broken'; false\n",
            "Module.symvers": "",
            "include/config/auto.conf": settings or self.config.read_text(),
            "include/generated/utsrelease.h": f'#define UTS_RELEASE "{release or self.release}"\n',
            "include/generated/utsversion.h": f'#define UTS_VERSION "{build}"\n' * bool(build),
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        return folder


@pytest.fixture
def system(reference, tmp_path):
    return System(reference, tmp_path / "root")


def move_behind_link(path, to):
    path.rename(to)
    path.symlink_to(os.path.relpath(to, path.parent))


@pytest.mark.parametrize("linked", ["image", "config", "module", "modules", "root"])
def test_a_link_is_followed(system, tmp_path, linked):
    for name, target in (("itself", "itself"), ("here", "."), ("up", "/"), ("nowhere", "gone")):
        (system.modules / name).symlink_to(target)
    move_behind_link(getattr(system, linked), tmp_path / "elsewhere")
    assert system.is_whole(opened(system.root))


def test_a_dangling_link_is_named(system):
    system.module.unlink()
    system.module.symlink_to("/gone.ko")
    with pytest.raises(UsageError, match=f"{system.module} is a link to /gone.ko"):
        opened(system.root)
    (system.root / "vmlinuz").symlink_to("/gone")
    with pytest.raises(UsageError, match="a link to /gone, does not exist"):
        opened(system.root / "vmlinuz")


def test_a_packages_links_are_followed_only_inside_it(system, tmp_path):
    def packed():
        subprocess.run(["tar", "-cf", "../k.tar", "."], cwd=system.root, check=True)
        return tmp_path / "k.tar"

    move_behind_link(system.image, system.root / "blob")
    assert system.is_whole(opened(packed()))
    system.image.unlink()
    system.image.symlink_to(system.root / "blob")
    with pytest.raises(UsageError, match="found none"):
        opened(packed())


def test_an_installed_system_has_several_kernels(system):
    for release in ("5.4.0-1", "9.9.0-1"):
        other = system.modules.with_name(release)
        other.mkdir()
        (other / system.module.name).write_text("of another kernel")
        (other / "vmlinuz").write_bytes(system.image.read_bytes() + release.encode())
        (other / "config").write_text("CONFIG_OTHER=y\n")
        (other / "build").symlink_to(system.add_headers(release))
    assert system.is_whole(opened(system.image, system.modules.parent))


def test_a_module_in_updates_goes_first(system):
    (system.modules / "updates").symlink_to(system.root.parent / "updates")
    (system.root.parent / "updates").mkdir()
    newer = system.module.read_bytes() + bytes(8)
    (system.modules / "updates" / system.module.name).write_bytes(newer)
    assert (opened(system.root).modules / system.module.name).read_bytes() == newer


def test_a_config_may_be_compressed_and_has_to_be_the_kernels(system, tmp_path):
    (tmp_path / "config.gz").write_bytes(gzip.compress(system.config.read_bytes() + b"CONFIG_OURS=y\n"))
    assert "OURS" in opened(system.image, tmp_path / "config.gz").options
    system.config.write_text("# Linux/x86 6.1.7 Kernel Configuration\nCONFIG_PCI=y\n")
    with pytest.raises(UsageError, match=f"is for 6.1.7, not {system.release}"):
        opened(system.root)


def cpio_of(folder):
    return subprocess.check_output("find . | cpio --quiet -o -H newc", shell=True, cwd=folder)


def test_a_uki_brings_its_kernel_and_its_initrds_modules(system, tmp_path, capfd):
    initrd = cpio_of(system.root / "boot") + lzma.compress(cpio_of(system.modules), preset=0)
    data = uki_of(cmdline=b"iommu=pt\0", initrd=initrd, linux=system.image.read_bytes())
    (path := tmp_path / "esp/EFI/Linux/linux.efi").parent.mkdir(parents=True)
    path.write_bytes(data)
    for given_as in (path, tmp_path / "esp"):
        assert system.is_whole(opened(given_as, system.config))
    assert "--append takes them: 'iommu=pt'" in capfd.readouterr().err
    path.write_bytes(data[:-10_000])
    with pytest.raises(UsageError, match=r"linux\.efi is truncated"):
        opened(path)


def test_layouts_come_from_dwarf(reference, tmp_path):
    (tmp_path / "k.c").write_text("struct sk_buff { char pad[40]; struct { long end, tail; }; } one;")
    subprocess.run(["gcc", "-g", "-c", "k.c"], cwd=tmp_path, check=True)
    found = layouts.of(reference.kernel.image, cache.sha256(tmp_path / "k.o"), None, tmp_path / "k.o", X86_64)
    assert found == {"sk_buff": {"pad": 0, "end": 40, "tail": 48}}


def test_debug_information_stays_out_of_the_guest(system, tmp_path, monkeypatch):
    monkeypatch.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))
    with (tmp_path / "zeros").open("wb") as file:
        file.truncate(modules.MAX_BYTES)
    subprocess.run(["objcopy", f"--add-section=.debug_info={tmp_path}/zeros", system.module], check=True)
    with system.module.open("ab") as file:
        file.write(bytes(12) + modules.SIGNATURE)
    [stripped] = opened(system.root).guest_files.values()
    assert stripped.stat().st_size < 100_000

    system.config.write_text(system.config.read_text() + "CONFIG_MODULE_SIG_FORCE=y\n")
    with pytest.raises(UsageError, match="INSTALL_MOD_STRIP=1"):
        opened(system.root)


def test_unsigned_modules_of_a_kernel_that_demands_signatures_are_named(system, capsys):
    system.config.write_text(system.config.read_text() + "CONFIG_MODULE_SIG_FORCE=y\n")
    opened(system.root)
    assert f"cells that need {MODULE}.ko cannot be judged" in " ".join(capsys.readouterr().err.split())


def test_a_kernel_that_demands_signatures_keeps_them(system, tmp_path):
    subprocess.run(["objcopy", f"--add-section=.debug_info={system.config}", system.module], check=True)
    system.module.write_bytes(system.module.read_bytes() + bytes(12) + modules.SIGNATURE)
    system.config.write_text(system.config.read_text() + "CONFIG_MODULE_SIG_FORCE=y\n")
    found = opened(system.root)
    assert [file.read_bytes() for file in found.guest_files.values()] == [system.module.read_bytes()]


def test_headers_of_another_build_are_refused_with_both_versions(command, system):
    other = system.add_headers("6.1.0-9-amd64")
    said = command("run", *as_options(system.image, other)).exits(2).stderr
    assert f"is for 6.1.0-9-amd64, not {system.release}" in said
    assert "building" not in said
    rebuilt = system.add_headers(build="#99 SMP", settings="CONFIG_KASAN=y\n")
    with pytest.raises(UsageError, match=r"\(#99 SMP\) and another config, not \S+ \(#1 "):
        opened(system.image, rebuilt)

    (system.modules / "build").symlink_to(rebuilt)
    assert system.is_whole(opened(system.image, system.modules))


def test_what_bindeb_pkg_leaves(reference, tmp_path):
    """The headers are laid out by the script that it calls. They have no .config."""
    with build_tree(origin.find("linux"), CHANGES["linux"]) as building:
        release, objects = reference.kernel.release, building.objects
        headers = tmp_path / f"linux-headers/usr/src/linux-headers-{release}"
        variables = {"srctree": str(building.tree), "SRCARCH": "x86", "CC": "gcc", "HOSTCC": "gcc"}
        script = building.tree / "scripts/package/install-extmod-build"
        subprocess.run([script, headers], cwd=objects, env=os.environ | variables, check=True)
        (boot := tmp_path / "linux-image/boot").mkdir(parents=True)
        shutil.copy(objects / "arch/x86/boot/bzImage", boot / f"vmlinuz-{release}")
        shutil.copy(objects / ".config", boot / f"config-{release}")
    (out := tmp_path / "out").mkdir()
    for name in ("linux-headers", "linux-image"):
        (tmp_path / name / "DEBIAN").mkdir(mode=0o755)
        control = f"Package: {name}\nVersion: 1\nArchitecture: amd64\nMaintainer: none\nDescription: none\n"
        (tmp_path / name / "DEBIAN/control").write_text(control)
        subprocess.run(["dpkg-deb", "-Znone", "--build", tmp_path / name, out], check=True)
    (out / "linux-upstream_1_amd64.changes").write_text("Format: 1.8\n")
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))
        for parts in ([out], sorted(out.iterdir())):
            found = opened(*parts)
            assert (found.release, found.options["PCI"]) == (release, "y")


def be_unprivileged():
    """Root then obeys the modes of its own files. For another user these calls fail, and are not needed."""
    for capability in (CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH):
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)


@pytest.mark.parametrize("closed", ["image", "config", "module", "modules"])
def test_what_cannot_be_read_is_named(dmagate, system, closed):
    getattr(system, closed).chmod(0)
    ran = dmagate("run --kernel", system.root, preexec_fn=be_unprivileged)
    getattr(system, closed).chmod(0o755)
    assert f"cannot read {getattr(system, closed)}: Permission denied" in ran.exits(2).stderr


def test_a_kernel_whose_mode_cannot_be_read_back_is_refused(command, system):
    system.image.write_bytes(
        system.image.read_bytes().replace(system.release.encode(), b"5.10" + system.release[4:].encode())
    )
    assert "The oldest version that is known to work is 6.1" in command("run --kernel", system.image).exits(2).stderr
