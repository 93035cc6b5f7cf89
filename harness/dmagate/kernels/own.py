"""Adds a user's own modules, which are .ko files, to those of a kernel."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dmagate.errors import SetupError, UsageError
from dmagate.host import cache
from dmagate.kernels import modules
from dmagate.kernels.depmod import name_of as name_of
from dmagate.kernels.kernel import Kernel

PREFIX = "own-"  # of its file in the guest, which may also hold the kernel's module of the same name


def is_file(module: str) -> bool:
    return module.endswith(modules.SUFFIXES)


@dataclass(frozen=True)
class Module:
    file: Path  # uncompressed
    release: str
    depends: list[str]
    where: str  # it was asked for


@contextmanager
def _blamed(where: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, UsageError, OSError) as error:
        raise UsageError(f"{where}: not a kernel module that can be read: {error}") from error


def read(path: str, where: str) -> Module:
    with _blamed(f"{where}: {path}"):
        info = modules.info(Path(path))
        name = modules.file_name(info.name)
        key = cache.key(name, Path(path))
        file = cache.entry("own-modules", key, lambda folder: modules.expand(Path(path), folder / name)) / name
    return Module(file, info.release, info.depends, where)


def added(kernel: Kernel, given: Mapping[str, Module]) -> Kernel:
    """`given` is by path, and so is the load order of each."""
    if not given:
        return kernel
    for path, module in given.items():
        if module.release != kernel.release:
            raise UsageError(f"{module.where}: {path} is for {module.release or 'no kernel'}, not {kernel.release}")
    names = {path: f"{PREFIX}{cache.key(module.file)}.{module.file.name}" for path, module in given.items()}

    def gather(folder: Path) -> None:
        if kernel.modules:
            shutil.copytree(kernel.modules, folder, dirs_exist_ok=True)
        for path, module in given.items():
            shutil.copyfile(module.file, folder / names[path])

    folder = cache.entry("modules", cache.key(str(kernel.modules), *names.values()), gather)
    order = {path: [*kernel.module_files(module.depends), names[path]] for path, module in given.items()}
    theirs = kernel.users_modules | {*names.values()}
    return replace(kernel, modules=folder, load_order={**kernel.load_order, **order}, users_modules=theirs)
