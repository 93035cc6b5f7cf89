"""Opens the kernel under test from whatever parts the user has."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from dmagate.architectures import ARCHITECTURES, X86_64, Architecture, pages
from dmagate.builds import linux
from dmagate.errors import UsageError
from dmagate.host import cache, progress
from dmagate.kernels import config, distributions, headers, image, layouts, modules, uki
from dmagate.kernels.depmod import name_of
from dmagate.kernels.layouts import Layouts
from dmagate.kernels.parts import Parts, PartSource, gather, of_release
from dmagate.kernels.ranking import Ranking, holds_tree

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
class Addition:
    """A file, folder or package of modules that the user has put beside the kernel's own."""

    path: Path
    names: frozenset[str]
    needed_by: frozenset[str]  # the modules whose loading loads one of these
    only_modules: bool  # it brings nothing else

    @property
    def files(self) -> set[str]:
        return set(map(modules.file_name, self.names))


@dataclass(frozen=True)
class Kernel:
    image: Path
    release: str
    sha256: str
    options: Mapping[str, str] | None  # None if no config came with the image
    modules: Path | None = None
    load_order: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the files that each module needs
    vmlinux: Path | None = None
    layouts: Layouts = field(default_factory=dict)  # empty without BTF or DWARF
    architecture: Architecture = X86_64
    page_size: int = pages.SMALLEST
    longest_arguments: int = 2047  # bytes of command line, as in the reference kernel
    whole: bool = True  # its own modules came with it, if it has any
    built_in: frozenset[str] = frozenset()  # as far as a modules.builtin came with it
    withheld: frozenset[str] = frozenset()  # the modules that its modules.order lists, and that did not come with it
    modules_fix: str = "build the kernel with it"  # for a module that should have come
    additions: tuple[Addition, ...] = ()
    users_modules: frozenset[str] = frozenset()  # the files in the guest that are not the kernel's own

    def lacks(self, options: Sequence[str]) -> list[str]:
        """Those of the options that the kernel is known not to have."""
        known = self.options
        return [f"CONFIG_{name}" for name in options if known is not None and not config.has(known, name)]

    def older_than(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.release)[: len(version)])) < version

    @property
    def guest_files(self) -> dict[str, Path]:
        """The modules, by their paths in the guest."""
        found = sorted(self.modules.glob("*.ko")) if self.modules else []
        return {f"modules/{module.name}": module for module in found}

    def lacks_modules(self, options: Sequence[str], names: Sequence[str]) -> bool:
        """Whether one of the modules that these options make was built, and not given."""
        absent = {name_of(name) for name in names if name not in self.load_order} - self.built_in
        promised = sum((self.options or {}).get(option) == "m" for option in options)
        given = sum(name in self.load_order for name in names)
        return bool(absent & self.withheld or (absent and promised > given))

    def module_files(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(file for name in names for file in self.load_order.get(name, ())))


def _identity(path: Path) -> str:
    """The same for one kernel however it is packed, since Image and Image.gz often lie side by side."""
    try:
        return cache.key(image.architecture_of(path).read_image(path).bootable)
    except UsageError:  # which is told if it is the only one
        return cache.key(path)


def _identity_in(parts: Parts, path: Path) -> str:
    return _identity(uki.split(path) / "linux" if path in parts.ukis else path)


def _the_image(parts: Parts, given: Sequence[Path]) -> Path:
    """One that the user names goes before those that lie among the modules."""
    found = [path for path in parts.bootable if path in parts.named] or parts.bootable
    images = {_identity_in(parts, path): path for path in reversed(found)}
    if len(images) != 1:
        listed = ", ".join(sorted(map(str, images.values()))) or "none"
        where = ", ".join(map(str, given))
        raise UsageError(f"expected one kernel image (bzImage, Image, vmlinuz or UKI) in {where}, and found {listed}")
    [path] = images.values()
    return path


def _open_uki(path: Path) -> tuple[Path, PartSource]:
    """Its kernel, and its initrd."""
    folder = uki.split(path)
    if arguments := (folder / "cmdline").read_text(errors="replace").strip("\0\n "):
        progress.console.print(f"{path.name}'s own arguments are not used; --append takes them: {arguments[:500]!r}")
    return folder / "linux", PartSource(path, path, folder.parent, unpacked=True, initrd=True)


def _config_in(files: Iterable[Path], release: str) -> tuple[Path, dict[str, str]] | None:
    return next(((file, options) for file in files if (options := config.read(file, release))), None)


def _options(parts: Parts, path: Path, release: str) -> dict[str, str] | None:
    """A config that the user names goes before one in a folder or package, and that before one beside the image."""
    named = {source: [each for each in source.configs if each in source.named] for source in parts.sources}
    files = named if any(named.values()) else {source: of_release(source.configs, release) for source in parts.sources}
    found = [(source.describe(each[0]), each[1]) for source in files if (each := _config_in(files[source], release))]
    for (one, ours), (other, theirs) in pairwise(found):
        if differing := sorted(name for name, _ in ours.items() ^ theirs.items()):
            raise UsageError(
                f"the configs {one} and {other} differ, as in CONFIG_{differing[0]}. Name only the kernel's."
            )
    beside = filter(Path.is_file, (each.with_name(f"config-{release}") for each in (path, path.resolve())))
    chosen = found[0] if found else _config_in(beside, release)
    return chosen[1] if chosen else None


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


def _require_used(parts: Parts, image_file: Path, kernel: Kernel) -> None:
    """Each argument has to bring something. Whether a guest loads its modules is for the command to check.

    Headers are not needed, and are accepted with the packages that serve them.
    """

    def is_used(source: PartSource) -> bool:
        images = [*source.images, *source.ukis]
        return (
            bool(source.modules)
            or source.by_product
            or image_file in images
            or source.for_headers
            or bool(source.headers and not source.builds)
            or any(config.read(each, kernel.release) == kernel.options for each in configs_of(source))
            or any(_identity_in(parts, each) == _identity_in(parts, image_file) for each in images)
        )

    def configs_of(source: PartSource) -> list[Path]:
        return [each for each in source.configs if each in source.named] or of_release(source.configs, kernel.release)

    used = {source.argument for source in parts.sources if is_used(source)}
    for source in reversed(parts.sources):
        if source.argument in used:
            continue
        if source.images or source.ukis or source.configs:
            raise UsageError(f"the image or config in {source.argument} is not that of the kernel {image_file}")
        raise UsageError(f"{source.argument} holds no kernel image, module, config or headers")


def _addition(ranking: Ranking, sources: Sequence[PartSource], orders: Mapping[str, Sequence[str]]) -> Addition:
    """`sources` are those of one argument."""
    path, held = sources[0].argument, [(source, name) for source in sources for name in ranking.added.get(source, ())]
    names = frozenset(name for source, name in held if ranking.in_use(source, name))
    more = any(
        each.images or each.ukis or each.headers or each.configs or (each.modules and each not in ranking.added)
        for each in sources
    )
    if not names and not more:
        raise UsageError(f"nothing in {path} would be used: {ranking.replacement(held[0][1])}")
    return Addition(path, names, frozenset(name for name, order in orders.items() if names & {*order}), not more)


def _listed(lists: Sequence[Path], release: str) -> frozenset[str]:
    lines = (line for each in of_release(lists, release) for line in each.read_text(errors="replace").split())
    return frozenset(map(name_of, lines))


def _with_modules(kernel: Kernel, sources: Sequence[PartSource], wanted: Sequence[str]) -> Kernel:
    ranking, signed = Ranking(sources, kernel.release), _needs_signatures(kernel)
    built = _listed([each for source in sources for each in source.module_lists], kernel.release)
    package = distributions.modules_package(kernel.release, kernel.options or {}, has_some=ranking.has_tree)
    kernel = replace(
        kernel,
        whole=ranking.has_tree or "m" not in (kernel.options or {}).values(),
        built_in=_listed([each for source in sources for each in source.builtin_lists], kernel.release),
        withheld=built.difference(ranking.files),
        modules_fix=f"add {package} with --kernel",
    )
    if not ranking.files:
        return kernel
    dependencies = modules.dependencies(ranking.files, ranking.originals, kernel.release)
    orders = {name: order for name in wanted if (order := dependencies.load_order(name))}
    needed = sorted({name for order in orders.values() for name in order})
    replacements = list(filter(None, map(ranking.replacement, needed)))
    every_order = {name: dependencies.load_order(name) for name in ranking.files} if ranking.added else {}
    additions = tuple(
        _addition(ranking, [source for source in sources if source.argument == argument], every_order)
        for argument in dict.fromkeys(source.argument for source in ranking.added)
    )
    theirs = [name for name in needed if ranking.is_users(name, asked_for=name in map(name_of, wanted))]
    folder = modules.select({name: ranking.files[name] for name in needed}, kernel.release, signed, kernel.architecture)
    for line in replacements:
        progress.console.print(line)
    if signed and (refused := modules.unsigned(folder)):
        progress.console.print(
            f"The kernel takes only signed modules, so cells that need {', '.join(refused)} cannot be judged. "
            "Give the modules as `make modules_install` leaves them, which signs them."
        )
    return replace(
        kernel,
        modules=folder,
        load_order={name: list(map(modules.file_name, order)) for name, order in orders.items()},
        additions=additions,
        users_modules=frozenset(map(modules.file_name, theirs)),
    )


def _open(paths: Sequence[Path], wanted_modules: Sequence[str], admit: Admit) -> Kernel:
    parts = gather(paths)
    path = image_file = _the_image(parts, paths)
    sources = list(parts.sources)
    if image_file in parts.ukis:
        path, initrd = _open_uki(image_file)
        if not any(map(partial(holds_tree, release=image.release_of(path)), sources)):
            initrd.modules = uki.modules_in(path.parent)
            sources.append(initrd)
    architecture, sha256 = image.architecture_of(path), cache.sha256(path)
    read = architecture.read_image(path)
    admit(architecture)
    version, name = read.version, Path(architecture.built_images[0]).name
    options = _options(parts, path, version.release)
    chosen = headers.choose(parts, version, options)
    if chosen:
        options = options or headers.options_of(chosen) or None
    # The user's build may change while the run goes on.
    kept = cache.entry("images", sha256[:16], lambda folder: (folder / name).write_bytes(read.bootable)) / name
    vmlinux = next(filter(Path.is_file, (folder / "vmlinux" for folder in parts.builds)), None)
    kernel = Kernel(kept, version.release, sha256, options, vmlinux=vmlinux, architecture=architecture)
    kernel = replace(kernel, page_size=read.page_size, longest_arguments=read.longest_arguments)
    _require_testable(kernel, path)
    _require_used(parts, image_file, kernel)

    kernel = _with_modules(kernel, sources, wanted_modules)
    return replace(kernel, layouts=layouts.of(kept, sha256, options, vmlinux, architecture))


def _needs_signatures(kernel: Kernel) -> str:
    """The option that says so, or nothing."""
    return "CONFIG_MODULE_SIG_FORCE" if "MODULE_SIG_FORCE" in (kernel.options or ()) else ""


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
    kernel = Kernel(path, image.release_of(path), sha256, options, vmlinux=vmlinux)
    return replace(kernel, layouts=layouts.of(path, sha256, options, vmlinux, X86_64))
