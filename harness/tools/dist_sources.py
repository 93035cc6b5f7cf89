"""The licences that go in the wheel, and the archive of sources that goes beside it."""

import re
import shutil
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.builds import cross, foreign, linux, nic
from dmagate.builds.tree import unpacked
from dmagate.host import commands, progress
from dmagate.sources import debian, origin

LICENCES = {"linux": ("COPYING", "LICENSES"), "qemu": ("COPYING", "COPYING.LIB", "LICENSE", f"{nic.LIBRARY}/LICENSE")}
NOTICE = """\
dmagate's wheel holds builds of Linux and QEMU, with dmagate's changes, and files from the Debian packages below.
Their licences are in the wheel's dmagate/_built/licences/. Their sources are in {archive},
which is published beside the wheel:

  dmagate-*.tar.gz  dmagate, with its patches, its configs and the scripts that build everything (make dist)
  linux/, qemu/     the sources that those are applied to, and the kernel's whole config
  debian/           Debian's source packages

To build from them, name linux/ and qemu/'s tarballs in DMAGATE_LINUX_SOURCE and DMAGATE_QEMU_SOURCE.
Patches that lie beside a tarball have to be applied to it first.

{packages}
"""
INCOMPLETE = "Do not pass this wheel on: its archive lacks the source of {}, which the mirror did not serve."


@dataclass(frozen=True, order=True)
class Package:
    name: str
    sources: tuple[str, ...]  # as NAME=VERSION: its own, and those that are linked into it
    copyright: Path = field(compare=False)


def _owner(file: Path) -> str:
    """dpkg knows a file by the path that its package gives, which may lack /usr."""
    real = str(file.resolve())
    listed = commands.output(["dpkg-query", "--search", f"*{real.removeprefix('/usr')}"]).splitlines()
    found = (line.rpartition(": ") for line in listed)
    return next(name for name, _, path in found if str(Path(path).resolve()) == real)


def _package(line: str, root: Path = Path("/"), suffix: str = "") -> Package:
    name, *sources = line.translate(str.maketrans("", "", " ()")).split(",")
    return Package(name + suffix, tuple(filter(None, sources)), root / "usr/share/doc" / name / "copyright")


def _installed(names: Iterable[str]) -> list[Package]:
    listed = commands.output(["dpkg-query", "--show", f"--showformat={debian.SOURCE_FIELDS}", *names])
    return list(map(_package, listed.splitlines()))


def packages_of(files: Iterable[Path]) -> list[Package]:
    return _installed(set(map(_owner, set(files))))


def unpacked_packages_of(root: Path, files: Iterable[Path], architecture: Architecture) -> Iterator[Package]:
    wanted = {f"./{file.resolve().relative_to(root.resolve())}" for file in files}
    for listing in (root / debian.CONTENTS).iterdir():
        described, *held = listing.read_text().splitlines()
        if not wanted.isdisjoint(held):
            yield _package(described, root, f":{architecture.debian}")


def agents_libc(architecture: Architecture) -> Package:
    """Its package also names the tools that it was built with, of which the agent holds nothing."""
    [package] = _installed([cross.libc_package(architecture)])
    return replace(package, sources=tuple(each for each in package.sources if each.startswith("glibc=")))


def write_licences(packages: Sequence[Package], archive: str, warning: str, into: Path) -> Path:
    """Returns the notice that lists them."""
    shutil.copytree("/usr/share/common-licenses", into / "debian/common-licenses")
    for package in packages:
        shutil.copy(package.copyright, into / "debian" / package.name)
    for project, names in LICENCES.items():
        tree = unpacked(origin.find(project))
        for name in names:
            (into / project / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (tree / name).is_dir() else shutil.copy)(tree / name, into / project / name)
    lines = "\n".join(f"{package.name:27} {' '.join(package.sources)}" for package in packages)
    (into / "README").write_text(f"{warning}\n\n".lstrip() + NOTICE.format(archive=archive, packages=lines))
    return into / "README"


def fetch_debian(packages: Sequence[Package], into: Path) -> list[str]:
    """Returns the source packages that the mirror does not serve, such as versions that it has replaced."""
    wanted = sorted({source for package in packages for source in package.sources})
    into.mkdir()
    with progress.step(f"fetching {len(wanted)} of Debian's source packages"):
        failed = debian.download_sources(wanted, into, foreign.SUITE)
    for source, error in failed.items():
        progress.console.print(f"{source}: {next(iter(re.findall('E: (.*)', str(error))), error)}", markup=False)
    return list(failed)


def write_archive(files: Iterable[Path], archive: Path) -> None:
    """`files` go at its top. It is not compressed, since its members are."""
    members = {file.name: file for file in files} | {"linux/config": linux.build() / "config"}
    for source in map(origin.find, LICENCES):
        members |= {f"{source.project}/{path.name}": path for path in (source.path, *source.fixes)}

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(archive, "w") as tar:
        for name, path in members.items():
            tar.add(path.resolve(), f"{archive.stem}/{name}", filter=anonymous)
