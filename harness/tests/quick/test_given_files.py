"""Every file that is given is used or refused. The kernels here are small fakes."""

import errno
import gzip
import lzma
import re
import shutil
import subprocess
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest
from guests.test_kernel_files import cpio_of

from dmagate import errors
from dmagate.architectures import ARM64
from dmagate.builds import initramfs, linux
from dmagate.cli import additions, common, doctor
from dmagate.cli.common import open_kernel
from dmagate.errors import Inconclusive, NotApplicable, UsageError
from dmagate.guest import loading
from dmagate.host import cache, commands
from dmagate.kernels import distributions, kernel
from dmagate.machine.spec import DUT, PEER, Spec
from dmagate.machine.tables import BUILT_IN, DEVICES, IOMMUS, PROTECTIONS, Tables
from dmagate.sources import debian
from quick.test_arm64 import plain
from quick.test_kernel_files import uki_of

RELEASE = "6.12.1"
TREE = f"lib/modules/{RELEASE}"
OPTIONS = dict.fromkeys(("ARM64", "MODULES", *ARM64.vital_options, *kernel.VITAL_OPTIONS), "y")
OPTIONS |= {"E1000": "m", "E1000E": "m", "VIRTIO_PCI": "y", "VIRTIO_NET": "m"}
PACKERS = {".ko": bytes, ".xz": lzma.compress, ".gz": gzip.compress}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def config(path, **more):
    return write(path, "".join(f"CONFIG_{name}={value}\n" for name, value in (OPTIONS | more).items() if value))


def module(path, name, maker="user", release=RELEASE, code="", info=()):
    fields = "".join(f"{each}\\0" for each in (f"name={name}", f"vermagic={release} SMP", f"author={maker}", *info))
    source = f'const char info[] __attribute__((section(".modinfo"))) = "{fields}";\n{code}'
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-xc", "-c", "-", "-o", path], input=source.encode(), check=True)
    data = bytearray(path.read_bytes())
    data[18:20] = ARM64.elf_machine.to_bytes(2, "little")
    return write(path, PACKERS[path.suffix](bytes(data)))


def packed(folder):
    subprocess.run(["tar", "-cf", archive := folder.with_suffix(".tar"), "-C", folder, "."], check=True)
    return archive


def add_headers(folder, release=RELEASE):
    write(folder / "Makefile", "")
    write(folder / "Module.symvers", "")
    write(folder / "arch/Kconfig", "")
    config(folder / "include/config/auto.conf")
    write(folder / "include/generated/utsrelease.h", f'#define UTS_RELEASE "{release}"\n')
    return folder


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An installed kernel."""
    monkeypatch.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))
    root = tmp_path / "root"
    write(root / f"boot/vmlinuz-{RELEASE}", plain())
    config(root / f"boot/config-{RELEASE}")
    write(root / TREE / "modules.builtin", "kernel/net/ipv6/ipv6.ko\n")
    for file in ("e1000.ko.xz", "e1000e.ko", "virtio_net.ko", "usb-storage.ko"):
        module(root / TREE / "kernel" / file, file.partition(".")[0].replace("-", "_"), "distribution")
    return root


def spec_of(opened, device, tables=BUILT_IN):
    return Spec(Path(), opened, Path(), PROTECTIONS["strict"], tables.devices[device], IOMMUS["smmuv3"])


def makers(parts, device="e1000", tables=BUILT_IN):
    """Of the modules that a guest loads, in that order."""
    opened = open_kernel(parts, [device], tables=tables)
    files = [opened.guest_files[f"modules/{name}"] for name in spec_of(opened, device, tables).modules]
    return [file.read_bytes().partition(b"author=")[2].partition(b"\0")[0].decode() for file in files]


@pytest.mark.parametrize("file", ["e1000.ko", "e1000.ko.gz", "e1000-new.ko.xz", f"{TREE}/kernel/e1000.ko.xz"])
@pytest.mark.parametrize("form", ["file", "folder", "package"])
def test_a_users_module_takes_the_place_of_the_kernels(root, tmp_path, capsys, file, form):
    mine = module(tmp_path / "my" / file, "e1000")
    given = {"file": mine, "folder": tmp_path / "my", "package": packed(tmp_path / "my")}[form]
    for parts in (*permutations([root, given]), *permutations([packed(root), given])):
        assert makers(parts) == ["user", "distribution"]
        [line] = [line for line in capsys.readouterr().err.splitlines() if "takes the place of" in line]
        ours, _, theirs = line.partition(" takes the place of ")
        assert ours.startswith(str(given)) and ours.endswith(mine.name)
        assert theirs.startswith(str(root)) and theirs.endswith("e1000.ko.xz")


def test_a_dash_is_an_underscore(root, tmp_path):
    mine = module(tmp_path / "usb_storage.ko", "usb_storage")
    assert makers([mine, root], "xhci") == makers([root, mine], "xhci") == ["user", "distribution"]


def test_an_out_of_tree_build_folder_is_not_taken_for_headers(root, tmp_path):
    for name in ("Makefile", "Module.symvers", "modules.order", "include/e1000.h"):
        write(tmp_path / "my" / name, "")
    module(tmp_path / "my/e1000.ko", "e1000")
    assert makers([tmp_path / "my", root]) == ["user", "distribution"]


def test_installed_modules_go_before_a_build_folders_and_a_users_before_both(root, tmp_path):
    build = add_headers(tmp_path / "build")
    config(build / ".config")
    write(build / "arch/arm64/boot/Image", plain())
    write(build / "modules.builtin", "")
    write(build / "modules.order", "drivers/e1000.o\ndrivers/virtio_net.o\n")
    for name in ("e1000", "virtio_net"):
        module(build / f"drivers/{name}.ko", name, "unsigned")
    module(tmp_path / "my/e1000.ko", "e1000")
    for parts in permutations([build, root / "lib/modules", tmp_path / "my"]):
        assert makers(parts) == ["user", "distribution"]


def test_a_ukis_other_modules_stay(root, tmp_path):
    image = write(tmp_path / "linux.efi", uki_of(initrd=cpio_of(root / TREE), linux=plain()))
    assert makers([image, module(tmp_path / "e1000.ko", "e1000")]) == ["user", "distribution"]


def test_a_module_that_is_built_again_reaches_the_guest(root, tmp_path):
    for maker in ("one", "two"):
        assert makers([root, module(tmp_path / "e1000.ko", "e1000", maker)])[0] == maker


def test_two_modules_of_one_name_are_refused_unless_they_are_alike(root, tmp_path):
    one, two = module(tmp_path / "a/e1000.ko", "e1000"), module(tmp_path / "b/e1000.ko.xz", "e1000")
    assert makers([root, one, two])[0] == "user"
    module(two, "e1000", "other")
    for parts in ([one, two], [one.parent, two.parent], [packed(one.parent), packed(two.parent)]):
        with pytest.raises(UsageError, match="are both the module e1000, and they differ"):
            makers([root, *parts])
    with pytest.raises(UsageError, match=f"nothing in {two.parent} would be used: {one} takes the place of {two}"):
        makers([root, one, two.parent])
    shutil.copy(two, root / TREE / "kernel/e1000-old.ko.xz")
    module(root / TREE / "extra/e1000.ko", "e1000")
    with pytest.raises(UsageError, match="are both the module e1000"):
        makers([root])


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize(
    ("file", "release", "cause"),
    [
        ("e1000.ko", RELEASE, "no guest of this command would load .* -d e1000 would load it"),
        ("e1000e.ko", RELEASE, "no guest of this command would load .* -d e1000e would load it"),
        ("mine.ko", RELEASE, "--define would, with mine as its `driver`"),
        ("ipv6.ko", RELEASE, "ipv6, which is built into the kernel"),
        ("virtio_pci.ko", RELEASE, "virtio_pci, which is built into the kernel"),
        ("lib/modules/6.1.0/virtio_net.ko", "6.1.0", f"virtio_net.ko is for 6.1.0, not {RELEASE}"),
    ],
)
def test_a_module_that_would_not_run_is_refused(root, tmp_path, file, release, cause, as_folder):
    config(root / f"boot/config-{RELEASE}", VIRTIO_BLK="y")
    mine = module(tmp_path / "my" / file, Path(file).stem, release=release)
    with pytest.raises(UsageError, match=cause):
        open_kernel([root, mine.parent if as_folder else mine], ["nvme"])


def test_a_helper_of_a_driver_is_traced_to_its_device(root, tmp_path):
    module(root / TREE / "kernel/ahci.ko", "ahci", "distribution", code="extern int help; int *use = &help;")
    exports = 'int help; const char names[] __attribute__((section("__ksymtab_strings"))) = "help";'
    mine = module(tmp_path / "libahci.ko", "libahci", code=exports)
    assert makers([root, mine], "ahci") == ["user", "distribution", "distribution"]
    with pytest.raises(UsageError, match="-d ahci would load it"):
        makers([root, mine], "nvme")


def test_soft_dependencies_are_found_by_their_aliases(root):
    module(root / TREE / "kernel/e1000.ko.xz", "e1000", "driver", info=["softdep=pre: crypto-sum post: late"])
    module(root / TREE / "kernel/sum.ko", "sum", "before", info=["alias=crypto-s*"])
    module(root / TREE / "kernel/late.ko", "late", "after")
    assert makers([root]) == ["before", "driver", "after", "distribution"]


def test_a_defined_module_stands_in_by_its_own_name_after_what_it_needs(root, tmp_path):
    module(root / TREE / "kernel/mii.ko", "mii", "helper")
    mine = module(tmp_path / "e1000-new.ko", "e1000", info=["depends=mii"])
    device = DEVICES["e1000"].model_copy(
        update={"name": "mine", "modules": ("e1000", str(mine)), "defined_at": "my.toml"}
    )
    assert makers([root], "mine", Tables((device,))) == ["helper", "user", "distribution"]
    other = module(tmp_path / "e1000.ko", "e1000", "other")
    tables = Tables((device.model_copy(update={"modules": (str(other), str(mine))}),))
    with pytest.raises(UsageError, match="are both the module e1000"):
        additions.require_loaded([spec_of(open_kernel([root], ["mine"], tables=tables), "mine", tables)], tables)


HOSTS_CMDLINE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#define REDIRECT(call) int call(const char *path, int flags, int mode) { \\
    int (*real)(const char *, int, int) = dlsym(RTLD_NEXT, #call); \\
    return real(strcmp(path, "/proc/cmdline") ? path : FILE, flags, mode); }
REDIRECT(open) REDIRECT(open64)
"""


@pytest.mark.parametrize("arguments", ["e1000.copybreak=240", "modprobe.blacklist=sum"])
def test_the_hosts_kernel_arguments_do_not_count(root, tmp_path, monkeypatch, arguments):
    module(root / TREE / "kernel/e1000.ko.xz", "e1000", "driver", info=["softdep=pre: crypto-sum"])
    module(root / TREE / "kernel/sum.ko", "sum", "helper", info=["alias=crypto-sum"])
    file, source = write(tmp_path / "cmdline", f"quiet {arguments}\n"), write(tmp_path / "host.c", HOSTS_CMDLINE)
    subprocess.run(["gcc", "-shared", "-fPIC", f'-DFILE="{file}"', source, "-o", tmp_path / "host.so"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "host.so"))
    assert makers([root]) == ["helper", "driver", "distribution"]


def test_configs_have_to_agree(root, tmp_path):
    one, two = config(tmp_path / "a/config", OURS="y"), config(tmp_path / "b/config", OURS="y")
    assert "OURS" in open_kernel([root, one, two]).options
    config(two, OURS="m")
    with pytest.raises(UsageError, match=f"{one} and {two} differ, as in CONFIG_OURS"):
        open_kernel([root, one, two])
    with pytest.raises(UsageError, match="differ, as in CONFIG_OURS"):
        open_kernel([root, one.parent])
    with pytest.raises(UsageError, match=f"config in {two.parent} is not that of the kernel"):
        open_kernel([root, one, two.parent])


def test_headers_are_accepted_and_serve_only_for_want_of_a_config(root, tmp_path):
    mine, second = add_headers(tmp_path / "mine"), add_headers(tmp_path / "second")
    with (mine / "include/config/auto.conf").open("a") as file:
        file.write("CONFIG_CC_MINE=y\n")
    assert open_kernel([root, mine, second]) == open_kernel([root])
    (root / f"boot/config-{RELEASE}").unlink()
    assert open_kernel([root]).options is None
    assert "CC_MINE" in open_kernel([root, mine]).options


def test_what_brings_nothing_is_refused(root, tmp_path):
    folder = write(tmp_path / "notes/e1000.c", "").parent
    for given in (folder, packed(folder)):
        with pytest.raises(UsageError, match=f"{given} holds no kernel image, module, config or headers"):
            open_kernel([root, given])


def test_the_packages_that_come_with_a_kernel_are_accepted(root, tmp_path):
    files = {
        "dbg": f"usr/lib/debug/{TREE}/kernel/e1000.ko",
        "libc-dev": "usr/include/linux/types.h",
        "common": f"usr/src/linux-headers-{RELEASE}-common/Makefile",
        "kbuild": f"usr/lib/linux-kbuild-{RELEASE}/scripts/Makefile",
    }
    for name, file in files.items():
        write(tmp_path / name / file, "")
    given = [packed(root), write(tmp_path / "linux.changes", "x"), *(packed(tmp_path / name) for name in files)]
    assert open_kernel(given).release == RELEASE
    add_headers(tmp_path / f"headers/usr/src/linux-headers-{RELEASE}")
    assert open_kernel([*given, packed(tmp_path / "headers")]).release == RELEASE


def test_a_folder_of_packages_counts_beside_an_image(root, tmp_path):
    module(tmp_path / "my/e1000.ko", "e1000")
    (tmp_path / "rpms").mkdir()
    packed(tmp_path / "my").rename(tmp_path / "rpms/kmod-e1000.rpm")
    assert makers([root, tmp_path / "rpms"])[0] == "user"


@pytest.mark.parametrize(
    ("suffix", "packer"), [("pkg.tar.zst", "zstd"), ("apk", "gzip"), ("txz", "xz"), ("xbps", "zstd")]
)
def test_a_folder_of_any_distributions_packages_is_a_kernel(root, tmp_path, suffix, packer):
    package = write(tmp_path / f"all/linux-6.12.1-1.{suffix}", subprocess.check_output([packer, "-c", packed(root)]))
    signature = write(package.with_name(f"{package.name}.sig"), b"\x88\x75")
    write(tmp_path / "all/linux-6.12.1.tar.xz", "the source, which is not opened")
    assert makers([package.parent]) == makers([package, signature]) == ["distribution"] * 2


@pytest.fixture
def unbuilt(monkeypatch):
    """A run ends where it would need the guest's root file system, and the host lacks nothing."""

    def build(*_, **__):
        raise cache.NotBuilt("not built")

    monkeypatch.setattr(initramfs, "build", build)
    monkeypatch.setattr(linux, "build", build)
    monkeypatch.setattr(common, "_try_to_build_qemu", lambda: None)
    monkeypatch.setattr(doctor, "_host", lambda: iter(()))


@pytest.mark.parametrize("gone", ["e1000e", "virtio_net", "xt_string"])
def test_doctor_and_a_run_name_the_package_of_a_module_that_the_config_promises(root, command, unbuilt, gone):
    more = {"VIRTIO_PCI": "m", "NF_TABLES": "m", "NETFILTER_XT_MATCH_STRING": "m", "IGB": "m"}
    config(root / f"boot/config-{RELEASE}", VERSION_SIGNATURE='"Ubuntu 6.12.1-1.1-generic"', **more)
    for name in ("virtio_pci", "nf_tables", "xt_string"):
        module(root / TREE / f"kernel/{name}.ko", name)
    assert "Note" not in command("run --kernel", root).stderr
    (root / TREE / f"kernel/{gone}.ko").unlink()
    what = {"virtio_net": "virtio-net", "xt_string": "the firewall"}.get(gone, gone)
    fix = f"add linux-modules-extra-{RELEASE} with --kernel"
    assert f"modules for {what} were built and not given; {fix}" in command("run --kernel", root).exits(3).stderr
    said = " ".join(command("doctor --kernel", root).exits(3).stdout.split())
    assert f"MISSING the modules for {what} fix: {fix}" in said and said.count("MISSING the modules") == 1
    assert "note the modules for igb" in said  # which a run uses only if asked to


@pytest.mark.parametrize(
    ("release", "has_some", "package"),
    [
        ("6.12.0-55.el10_0.x86_64", True, "kernel-modules-extra"),
        ("6.14.0-63.fc42.x86_64", False, "kernel-modules-core"),
        ("6.4.0-150600.21-default", True, "kernel-default-extra"),
        ("7.3.8+deb13-amd64", False, "linux-modules-7.3.8+deb13-amd64"),
        ("6.12.1", True, "such as modules-extra"),
    ],
)
def test_the_missing_package_is_the_distributions(release, has_some, package):
    assert package in distributions.modules_package(release, {}, has_some=has_some)


@pytest.mark.parametrize("verb", ["run", "doctor"])
def test_on_ubuntu_an_arm64_guest_asks_for_a_debian_mirror(root, command, monkeypatch, inject, tmp_path, verb):
    inject(commands, "output", lambda real, words, **more: "" if words[0] == "apt-get" else real(words, **more))
    monkeypatch.setattr(commands, "system", lambda: ("ubuntu", "24.04"))
    monkeypatch.setattr(doctor, "_host", lambda: iter(()))
    monkeypatch.setattr(debian, "KEYRING", str(tmp_path / "keys"))
    for mirror, fix in (("", "set DMAGATE_DEBIAN_MIRROR to a URL"), ("file:/m", "install debian-archive-keyring")):
        monkeypatch.setenv(debian.MIRROR, mirror)
        ran = command(f"{verb} --kernel", root).exits(3)
        assert re.search(f"(;|fix:) {fix}$", ran.stdout + ran.stderr, re.M)
    write(tmp_path / "keys", "")
    assert debian.mirror() == "file:/m"


@pytest.mark.parametrize("verb", ["run", "shell", "doctor", "audit", "bench"])
def test_in_a_build_folder_it_is_said_that_another_kernel_is_tested(command, tmp_path, unbuilt, verb):
    assert "reference kernel" not in command(verb).stderr
    config(add_headers(tmp_path) / ".config")
    assert "reference kernel, and not the one in this folder. For that, add --kernel .\n" in command(verb).stderr


@pytest.mark.parametrize("verb", ["run", "shell", "build", "doctor", "audit", "bench"])
def test_a_reference_kernel_and_the_users_are_not_both_tested(command, tmp_path, verb):
    assert "Give only one of them" in command(f"{verb} --reference lts --kernel", tmp_path).exits(2).stderr


def session_of(spec, error=0):
    """A guest that has no driver, and answers the loading of each module with the error."""
    agent = SimpleNamespace(
        call=lambda *_: 3,
        run=lambda *_, **__: [SimpleNamespace(value=-error)],
        shell=lambda _: "",
        try_shell=lambda _: (1, ""),
    )
    return SimpleNamespace(agent=agent, machine=SimpleNamespace(spec=spec), stops=SimpleNamespace(forget=lambda: None))


@pytest.mark.parametrize("error", [errno.EEXIST, errno.ENODEV])
def test_only_the_kernels_own_modules_may_decline_to_load(root, tmp_path, error):
    def load(*parts):
        spec = spec_of(open_kernel(parts, ["e1000"]), "e1000")
        loading.load_modules(session_of(spec, error), spec.modules)

    load(root)
    mine = module(tmp_path / "my/e1000.ko", "e1000")
    for parts in ([root, mine], [root, mine.parent], [root / "boot", mine.parent]):
        with pytest.raises(Inconclusive, match="your module e1000 did not load"):
            load(*parts)


@pytest.mark.parametrize(
    ("given", "device", "slot", "lacks"),
    [
        ("all", "igb", DUT, None),
        ("all", "defined", DUT, None),
        ("all", "igb", PEER, "honest-nic"),
        ("no modules", "igb", DUT, None),
        ("no modules", "e1000e", DUT, "driver"),
        ("no modules", "e1000", DUT, "driver"),
        ("no modules", "defined", DUT, "driver"),
        ("no config", "igb", DUT, "driver"),
        ("no config", "defined", DUT, "driver"),
    ],
)
def test_a_driver_is_na_only_if_the_kernel_is_known_to_lack_it(root, given, device, slot, lacks):
    if given == "no config":
        (root / f"boot/config-{RELEASE}").unlink()
    spec = spec_of(open_kernel([root / "boot" if given == "no modules" else root]), "nvme")
    table = DEVICES.get(device) or DEVICES["rtl8139"].model_copy(update={"options": ()})
    with pytest.raises(Inconclusive if lacks else NotApplicable, match="; (add|build) " if lacks else "no ") as raised:
        loading.bound_driver(session_of(spec), slot, table)
    assert not lacks or raised.value.piece is errors.Piece(lacks)


def test_a_driver_in_a_package_that_was_not_given_is_missing_and_not_na(root):
    write(root / TREE / "modules.order", "kernel/e1000e.ko\nkernel/drivers/net/8139cp.ko\n")
    spec = spec_of(open_kernel([root]), "e1000e")
    with pytest.raises(errors.Missing, match="; add the package of further modules"):
        loading.bound_driver(session_of(spec), DUT, DEVICES["rtl8139"].model_copy(update={"options": ()}))
    with pytest.raises(Inconclusive, match="needs one that was not given; add the package of further modules"):
        loading.load_modules(session_of(spec, errno.ENOENT), spec.modules)


def test_the_command_that_repeats_a_cell_has_only_the_modules_that_it_loads(root, tmp_path):
    parts = [root, module(tmp_path / "e1000.ko", "e1000")]
    opened = open_kernel(parts, ["e1000", "nvme"])
    assert [additions.needed_by(spec_of(opened, device), parts) for device in ("e1000", "nvme")] == [parts, [root]]
