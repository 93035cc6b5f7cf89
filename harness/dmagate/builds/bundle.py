"""What --with names, with all that it needs to start. The guest gets copies, at the paths of the originals."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.builds import elf, initramfs, python
from dmagate.errors import SetupError, UsageError
from dmagate.host import commands

ROOT = Path("/")
MOST = 128 << 20  # bytes. While it boots, the guest holds them twice in its 512 MiB.
RESERVED = ("/dev", "/proc", "/sys", "/init", "/modules")
GUESTS_OWN = ("sh", "bash", "env")  # in its /bin
LOADER_CACHE = Path("/etc/ld.so.cache")


def locate(given: str) -> Path:
    """A name that is not in the current folder is sought on the PATH."""
    path, search = Path(given), os.pathsep.join([*os.get_exec_path(), commands.search_path()])
    if not given or not os.path.exists(given):  # noqa: PTH110, as Path's raises for want of a permission
        if "/" in given or not (found := shutil.which(given, path=search)):
            raise UsageError(f"--with '{given}' is not a file, a folder or a program on the PATH")
        path = Path(found)
    return path.resolve() if ".." in path.parts else path.absolute()


def _interpreters(script: Path) -> Iterator[str]:
    """The program on its first line, and the one that `env` would start."""
    with script.open("rb") as file:
        line = os.fsdecode(file.readline(256))
    if line.startswith("#!") and (words := line[2:].split()) and words[0].startswith("/"):
        yield words[0]
        if Path(words[0]).name == "env":
            yield from [word for word in words[1:] if not re.match(r"-|\w+=", word)][:1]


class Bundle:
    def __init__(self, paths: Iterable[Path], architecture: Architecture) -> None:
        self._architecture = architecture
        self._files: dict[Path, Path] = {}  # by their paths in the guest, as are the next two
        self._links: dict[Path, Path] = {}
        self._folders: set[Path] = set()
        self._started: set[Path] = set()  # the programs whose needs are in
        self._scripts: list[Path] = []  # in Python
        self._pythons: list[python.Python] = []
        self._size = 0
        self.library_path = [Path(each).absolute() for each in os.getenv("LD_LIBRARY_PATH", "").split(":") if each]
        paths = list(paths)
        self._named = {path.name: path for path in reversed(paths) if path.is_file() and os.access(path, os.X_OK)}
        self.path = [path.parent for path in paths if self._named.get(path.name) == path]  # for the guest's PATH
        for path in paths:
            try:
                self._add_given(path)
            except (SetupError, UsageError) as error:
                raise UsageError(f"--with {path}: {error}") from error
            except OSError as error:
                raise UsageError(f"--with {path}: cannot read {error.filename}: {error.strerror}") from error
        given = (file for inside, file in self._files.items() if any(map(inside.is_relative_to, paths)))
        sources = [*self._scripts, *(file for file in given if file.suffix == ".py")]
        for found in self._pythons:
            self._add_modules(found, found.installed(sources))

    @property
    def modules(self) -> list[Path]:
        return sorted(file for file in self._files.values() if ".ko" in file.suffixes)

    def _add_given(self, path: Path) -> None:
        if path.resolve() == ROOT or any(
            each.is_relative_to(name) for each in (path, path.resolve()) for name in RESERVED
        ):
            raise UsageError(f"the guest needs its own /, {', '.join(RESERVED)}")
        if path.is_dir():
            self._add_folder(path, path.resolve())
        elif not path.is_file():
            raise UsageError("it is neither a file nor a folder")
        elif ":" in str(path.parent) and path in self._named.values():
            raise UsageError("a folder with a colon in its name cannot be on the PATH")
        else:
            self._add_program(path)

    def _add(self, inside: Path, source: Path) -> None:
        if (inside := Path(os.path.normpath(inside))) not in self._files:
            with source.open("rb") as file:
                self._size += os.fstat(file.fileno()).st_size
            self._files[inside] = source
        if self._size > MOST:
            raise UsageError(f"the guest has room for {MOST >> 20} MiB, and {source} goes beyond that; name less")

    def _add_linked(self, path: Path) -> None:
        """A program may look for its other files beside its real one."""
        self._add(real := path.resolve(), real)
        if real != path:
            self._links[path] = real

    def _add_folder(self, folder: Path, top: Path) -> None:
        self._folders.add(folder)
        for path in folder.iterdir():
            if path.is_symlink() and (not path.is_file() or path.resolve().is_relative_to(top)):
                self._links[path] = path.readlink()
            elif path.is_dir():
                self._add_folder(path, top)
            elif path.is_file():
                self._add(path, path)
                if os.access(path, os.X_OK) or ".so" in path.suffixes:
                    with suppress(SetupError):  # the command need not run all that a folder holds
                        self._add_needs(path)

    def _add_program(self, path: Path) -> None:
        if python.NAME.fullmatch(path.name) and os.access(path, os.X_OK):
            self._add_python(path)
        elif path.name != "sh" or path.parent not in (Path("/bin"), Path("/usr/bin")):
            self._add_linked(path)
            self._add_needs(path)

    def _add_needs(self, program: Path, root: Path = ROOT) -> None:
        if program in self._started:
            return
        self._started.add(program)
        architecture, machine = self._architecture, elf.machine_of(program)
        try:
            if machine is None:
                return self._add_interpreters(program)
            if machine != architecture.elf_machine:
                raise SetupError(f"{program} is not built for {architecture.name}")
            if root != ROOT:
                libraries = elf.libraries_of(program, root)
            else:
                libraries = initramfs.libraries_for(program, architecture, self.library_path)
        except SetupError:
            self._started.remove(program)  # it is an error each time that it is needed
            raise
        for inside, source in libraries.items():
            self._add(ROOT / inside, source)
        if architecture.native and LOADER_CACHE.is_file():
            self._add(LOADER_CACHE, LOADER_CACHE)

    def _add_interpreters(self, script: Path) -> None:
        for word in _interpreters(script):
            path, own = Path(word), Path("/bin", Path(word).name)
            if path.name in GUESTS_OWN:
                self._links |= {path: own} if path.is_absolute() and path != own else {}
                continue
            self._scripts += [script] if python.NAME.fullmatch(path.name) else []
            found = str(self._named[word]) if word in self._named else shutil.which(word)
            if python.NAME.fullmatch(path.name) and not self._architecture.native:
                found = str(path if path.is_absolute() else "/usr/bin" / path)
                self._add_python(Path(found))
            elif found:
                self._add_program(Path(found).absolute())
            else:
                raise SetupError(f"{script} needs {word}, which the host lacks")
            if not path.is_absolute():
                self.path.append(Path(found).absolute().parent)

    def _add_python(self, path: Path) -> None:
        if path in self._started:
            return
        found = python.of_host(path) if self._architecture.native else python.of_debian(self._architecture)
        self._started.add(path)
        real, inside = found.program.resolve(), found.inside
        self._add(inside(real), real)
        self._links |= {name: inside(real) for name in (path, inside(found.program)) if name != inside(real)}
        self._started.discard(real)
        self._add_needs(real, found.root)
        if (settings := found.program.parent.with_name("pyvenv.cfg")).is_file():
            self._add(inside(settings), settings)
        self._pythons.append(found)
        self._add_modules(found, found.files())

    def _add_modules(self, found: python.Python, files: Iterable[Path]) -> None:
        for file in files:
            self._add(found.inside(file), file)
            if file.suffix == ".so":
                with suppress(SetupError):  # then it cannot be imported on the host either
                    self._add_needs(file, found.root)

    def pack(self, archive: Path) -> None:
        with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:

            def staged(inside: Path) -> Path:
                return scratch / inside.relative_to(ROOT)

            for folder in {*self._folders, *(each.parent for each in (*self._files, *self._links))}:
                staged(folder).mkdir(parents=True, exist_ok=True)
            for inside, source in self._files.items():
                if source.suffix == ".pyc":
                    staged(inside).write_bytes(python.lasting(source))
                else:
                    shutil.copy(source, staged(inside))
            for inside, target in self._links.items():  # last, so that nothing is written through one
                with suppress(FileExistsError):
                    staged(inside).symlink_to(target)
            initramfs.pack(Path(scratch), archive)
