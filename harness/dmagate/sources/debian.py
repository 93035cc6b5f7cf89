"""Fetches from Debian's archive through the machine's own mirror or the user's, without root.

apt checks the archive's signature and each file's hash. It works in a scratch folder, so the system's
own lists are neither needed nor changed.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.errors import SetupError
from dmagate.host import commands

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
MIRROR = "DMAGATE_DEBIAN_MIRROR"
# Where packages are unpacked, this has a file for each: a line of these fields, and then its files
CONTENTS, SOURCE_FIELDS = ".packages", "${Package},${source:Package}=${source:Version},${Built-Using}\n"
BACKPORTS = "trixie-backports"
# Debian strips the firmware from QEMU's tarball, which then builds only with these of its patches.
QEMU_FIXES = ("skip-unpack-edk2-blobs.patch", "skip-install-dtb.patch")


def mirror() -> str:
    question = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    if not (listed := (os.environ.get(MIRROR) or commands.output(question)).split()):
        update = "run `apt-get update`, or " if commands.system()[0] == "debian" else ""
        raise SetupError(
            f"this needs Debian's packages, and apt knows no mirror of them; {update}set {MIRROR} to a URL"
        )
    if not Path(KEYRING).is_file():
        raise SetupError("this needs Debian's packages, and their keys are missing; install debian-archive-keyring")
    return listed[0]


@contextmanager
def _apt(into: Path, source: str | None = None, architecture: Architecture = X86_64) -> Iterator[Callable[..., str]]:
    with tempfile.TemporaryDirectory(prefix="dmagate-apt-") as scratch:
        Path(scratch, "lists/partial").mkdir(parents=True)
        settings = [f"Dir::State::lists={scratch}/lists", f"Dir::Cache={scratch}", "Acquire::Retries=3"]
        settings += ["APT::Update::Post-Invoke-Success=", "APT::Update::Post-Invoke="]
        if not architecture.native:
            settings += [f"APT::Architecture={architecture.debian}", f"APT::Architectures={architecture.debian}"]
        if source:
            Path(scratch, "sources.list").write_text(source)
            settings += [f"Dir::Etc::sourcelist={scratch}/sources.list", "Dir::Etc::sourceparts=-"]
            settings += ["Dir::State::status=/dev/null"]  # nothing of another suite is installed

        def apt(*arguments: str, program: str = "apt-get") -> str:
            return commands.output([program, *(f"-o{setting}" for setting in settings), *arguments], cwd=into)

        apt("update")
        yield apt


def _line(suite: str, kind: str = "deb", architecture: Architecture = X86_64) -> str:
    return f"{kind} [arch={architecture.debian} signed-by={KEYRING}] {mirror()} {suite} main\n"


def download(pattern: str, into: Path, suite: str | None = None, architecture: Architecture = X86_64) -> Path:
    """Download the newest binary package whose name matches a regular expression, by default of the host's suites."""
    with _apt(into, suite and _line(suite, "deb", architecture), architecture) as apt:
        found = apt("search", "--names-only", f"^{pattern}$", program="apt-cache").splitlines()
        if not found:
            raise SetupError(f"the Debian mirror has no package {pattern}")
        names = "\n".join(line.split()[0] for line in found)
        name = commands.output(["sort", "--version-sort"], stdin=names.encode()).split()[-1]
        apt("download", name)
    return next(into.glob(f"{name}_*.deb"))


def _unpack(apt: Callable[..., str], packages: Sequence[str], into: Path) -> None:
    with tempfile.TemporaryDirectory(dir=into) as debs:
        Path(debs, "partial").mkdir()
        settings = ["-oDebug::NoLocking=true", f"-oDir::Cache::Archives={debs}"]
        apt(*settings, "install", "--yes", "--reinstall", "--download-only", "--no-install-recommends", *packages)
        (into / CONTENTS).mkdir()
        for deb in Path(debs).glob("*.deb"):
            described = commands.output(["dpkg-deb", "--show", f"--showformat={SOURCE_FIELDS}", deb])
            (into / CONTENTS / deb.stem).write_text(described + commands.output(["dpkg-deb", "--vextract", deb, into]))


def unpack_uninstalled(package: str, into: Path) -> None:
    """Unpack a package, and those that it needs and the host lacks. Nothing is installed, so no daemon starts."""
    with _apt(into) as apt:
        _unpack(apt, [package], into)


def unpack_whole(packages: Sequence[str], suite: str, into: Path, architecture: Architecture) -> None:
    """Unpack packages with all that they need."""
    with _apt(into, _line(suite, "deb", architecture), architecture) as apt:
        _unpack(apt, packages, into)


def download_sources(packages: Sequence[str], into: Path, suite: str) -> dict[str, SetupError]:
    """Download source packages of the host's suites or of `suite`, each as NAME=VERSION. Returns those that failed."""
    line = f"deb-src [signed-by={KEYRING}] $(REPO_URI) $(RELEASE) $(COMPONENT)"
    suites = commands.output(["apt-get", "indextargets", "--format", line, "Origin: Debian"]).splitlines()
    suites.append(f"deb-src [signed-by={KEYRING}] {mirror()} {suite} main")
    failed = {}
    with _apt(into, "\n".join(dict.fromkeys(suites))) as apt:
        for package in packages:
            try:
                apt("source", "--download-only", "--only-source", package)
            except SetupError as error:
                failed[package] = error
    return failed


def _take_tarball(package: Path, into: Path) -> None:
    commands.output(["dpkg-deb", "--extract", package, into / "package"])
    next(into.glob("package/usr/src/linux-source-*.tar.xz")).rename(into / "source.tar.xz")
    package.unlink()


def fetch_linux(into: Path) -> None:
    _take_tarball(download(r"linux-source-6\.12", into), into)


def fetch_mainline(into: Path) -> None:
    _take_tarball(download(r"linux-source-[0-9]+\.[0-9]+", into, BACKPORTS), into)


def fetch_qemu(into: Path) -> None:
    with _apt(into, _line(BACKPORTS, "deb-src")) as apt:
        apt("source", "--download-only", "qemu")
    next(into.glob("qemu_*.orig.tar.xz")).rename(into / "source.tar.xz")
    packaging = next(into.glob("qemu_*.debian.tar.xz"))
    fixes = [f"debian/patches/{name}" for name in QEMU_FIXES]
    commands.output(["tar", "-xf", packaging, "--strip-components=2", *fixes], cwd=into)
