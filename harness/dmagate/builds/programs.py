"""The real programs that run in the guest: the host's, or else Debian's, unpacked into the cache."""

from collections.abc import Iterable
from pathlib import Path

from dmagate.builds.initramfs import with_libraries
from dmagate.errors import SetupError
from dmagate.host import cache, commands, progress
from dmagate.sources import debian

PACKAGES = {"memccp": "libmemcached-tools", "memccat": "libmemcached-tools", "ip": "iproute2", "xargs": "findutils"}
PACKAGES |= {"env": "coreutils", "timeout": "coreutils", "taskset": "util-linux", "ping": "iputils-ping"}


def package_of(name: str) -> str:
    return PACKAGES.get(name, name)


def unpacked(name: str, root: Path) -> Path:
    return next(path for path in root.glob(f"**/*bin/{name}") if not path.is_symlink())


def _files_of(name: str) -> dict[str, Path]:
    if installed := commands.find(name):
        return with_libraries(Path(installed))
    package = package_of(name)
    if not commands.find("apt-get"):
        raise SetupError(f"{name} is not installed (Debian package: {package})")

    def fetch(folder: Path) -> None:
        with progress.step(f"fetching {package}"):
            debian.unpack_uninstalled(package, folder)

    root = cache.entry("programs", package, fetch)
    return with_libraries(unpacked(name, root), root)


def files_of(names: Iterable[str]) -> dict[str, Path]:
    return {inside: path for name in sorted(set(names)) for inside, path in _files_of(name).items()}
