"""Opens the kernel under test from whatever parts the user has."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dmagate.architectures import ARCHITECTURES, X86_64, Architecture, pages
from dmagate.builds import canary, linux
from dmagate.errors import UsageError
from dmagate.host import cache, progress
from dmagate.kernels import config, headers, image, layouts, modules, uki
from dmagate.kernels.layouts import Layouts
from dmagate.kernels.parts import Parts, gather, of_release

# Without these the guest cannot say a word, so there is no point in booting it. Each architecture adds its own.
VITAL_OPTIONS = (
    "BLK_DEV_INITRD",
    "BINFMT_ELF",
    "DEVTMPFS",
    "PROC_FS",
    "SYSFS",
    "PCI",
    "PRINTK",
    "PROC_SYSCTL",
)

Admit = Callable[[Architecture], object]


@dataclass(frozen=True)
class Kernel:
    image: Path
    release: str
    sha256: str
    options: Mapping[str, str] | None  # None if no config came with the image
    canary: Path | None
    why_no_canary: str = ""
    modules: Path | None = None
    load_order: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the files that each module needs
    vmlinux: Path | None = None
    layouts: Layouts = field(default_factory=dict)  # empty without BTF or DWARF
    architecture: Architecture = X86_64
    page_size: int = pages.SMALLEST
    longest_arguments: int = 2047  # bytes of command line, as in the reference kernel

    def lacks(self, options: Sequence[str]) -> list[str]:
        """Those of the options that the kernel is known not to have."""
        known = self.options
        return [f"CONFIG_{name}" for name in options if known is not None and not config.has(known, name)]

    def older_than(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.release)[: len(version)])) < version

    @property
    def guest_files(self) -> dict[str, Path]:
        """The modules, by their paths in the guest."""
        found = [*(sorted(self.modules.glob("*.ko")) if self.modules else ()), *filter(None, [self.canary])]
        return {f"modules/{module.name}": module for module in found}

    def module_files(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(file for name in names for file in self.load_order.get(name, ())))


def _identity(path: Path) -> str:
    """The same for one kernel however it is packed, since Image and Image.gz often lie side by side."""
    try:
        return cache.key(image.architecture_of(path).read_image(path).bootable)
    except UsageError:  # which is told if it is the only one
        return cache.key(path)


def _the_image(parts: Parts, given: Sequence[Path]) -> Path:
    """One that the user names goes before those that lie among the modules."""
    found = [*parts.images, *parts.ukis]
    found = [path for path in found if path in parts.named] or found
    images = {_identity(uki.split(path) / "linux" if path in parts.ukis else path): path for path in reversed(found)}
    if len(images) != 1:
        listed = ", ".join(sorted(map(str, images.values()))) or "none"
        where = ", ".join(map(str, given))
        raise UsageError(f"expected one kernel image (bzImage, Image, vmlinuz or UKI) in {where}, and found {listed}")
    [path] = images.values()
    if path not in parts.ukis:
        return path
    folder = uki.split(path)
    if arguments := (folder / "cmdline").read_text(errors="replace").strip("\0\n "):
        progress.console.print(f"{path.name}'s own arguments are not used; --append takes them: {arguments[:500]!r}")
    parts.modules = parts.modules or uki.modules_in(folder)
    return folder / "linux"


def _options(parts: Parts, path: Path, release: str) -> dict[str, str] | None:
    named = [each for each in parts.configs if each in parts.named]
    beside = filter(Path.is_file, (each.with_name(f"config-{release}") for each in (path, path.resolve())))
    configs = [*named, *of_release(parts.configs, release), *beside]
    return next(filter(None, (config.read(each, release) for each in configs)), None)


def _require_testable(kernel: Kernel, path: Path) -> None:
    ours = kernel.architecture
    for other in ARCHITECTURES.values():
        if other != ours and other.option in (kernel.options or ()):
            raise UsageError(f"the config is of another build: it is for {other.name}, and {path} for {ours.name}")
    if missing := kernel.lacks([*ours.vital_options, *VITAL_OPTIONS]):
        raise UsageError(f"{path} cannot be tested without {', '.join(missing)}; see `{ours.config_command}`")
    # These options came with sysfs's DMA-FQ, and show that an older kernel has had it backported.
    if kernel.older_than(5, 15) and not {"IOMMU_DEFAULT_DMA_LAZY", "IOMMU_DEFAULT_DMA_STRICT"} & {
        *(kernel.options or ())
    }:
        raise UsageError(
            f"Linux {kernel.release} is too old: before 5.15, sysfs does not tell deferred from strict. "
            "The oldest version that is known to work is 6.1."
        )


def _open(paths: Sequence[Path], wanted_modules: Sequence[str], admit: Admit) -> Kernel:
    parts = gather(paths)
    path = _the_image(parts, paths)
    architecture, sha256 = image.architecture_of(path), cache.sha256(path)
    read = architecture.read_image(path)
    admit(architecture)
    version, name = read.version, Path(architecture.built_images[0]).name
    options = _options(parts, path, version.release)
    chosen = headers.choose(parts, version, options)
    if isinstance(chosen, Path):
        options = options or headers.options_of(chosen) or None
    # The user's build may change while the run goes on.
    kept = cache.entry("images", sha256[:16], lambda folder: (folder / name).write_bytes(read.bootable)) / name
    vmlinux = next(filter(Path.is_file, (folder / "vmlinux" for folder in parts.builds)), None)
    kernel = Kernel(kept, version.release, sha256, options, None, vmlinux=vmlinux, architecture=architecture)
    kernel = replace(kernel, page_size=read.page_size, longest_arguments=read.longest_arguments)
    _require_testable(kernel, path)

    if files := of_release(parts.modules, version.release) or parts.modules:
        selected = modules.select(files, version.release, wanted_modules, _needs_signatures(kernel), architecture)
        kernel = replace(kernel, modules=selected, load_order=json.loads((selected / modules.INDEX).read_text()))
        if _needs_signatures(kernel) and (refused := modules.unsigned(selected)):
            progress.console.print(
                f"The kernel takes only signed modules, so cells that need {', '.join(refused)} cannot be judged. "
                "Give the modules as `make modules_install` leaves them, which signs them."
            )
    if kernel.lacks(["MODULES"]):
        chosen = "the kernel lacks CONFIG_MODULES; build it with that"
    elif option := _needs_signatures(kernel):
        chosen = f"the kernel takes only signed modules; build it without {option}"
    elif isinstance(chosen, Path) and isinstance(chosen := headers.canary_from(chosen, sha256, architecture), str):
        progress.console.print(f"Variants that need the canary module will be n/a, as {chosen}")
    kernel = replace(kernel, canary=chosen) if isinstance(chosen, Path) else replace(kernel, why_no_canary=chosen)
    return replace(kernel, layouts=layouts.of(kept, sha256, options, vmlinux, architecture))


def _needs_signatures(kernel: Kernel) -> str:
    """The option that says so, or nothing."""
    return "CONFIG_MODULE_SIG_FORCE" * ("MODULE_SIG_FORCE" in (kernel.options or ()))


def from_parts(paths: Sequence[Path], wanted_modules: Sequence[str], admit: Admit = lambda _: None) -> Kernel:
    """`admit` may refuse the kernel's architecture, before anything is fetched or built for it."""
    try:
        return _open([path.absolute() for path in paths], wanted_modules, admit)
    except PermissionError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}. Give a copy that you can read.") from error


def from_build(folder: Path) -> Kernel:
    """Open a result of `linux.build`."""
    path, vmlinux = folder / "bzImage", folder / "vmlinux"
    options, sha256 = linux.options_in(folder / "config"), cache.sha256(path)
    kernel = Kernel(path, image.release_of(path), sha256, options, folder / canary.MODULE, vmlinux=vmlinux)
    return replace(kernel, layouts=layouts.of(path, sha256, options, vmlinux, X86_64))
