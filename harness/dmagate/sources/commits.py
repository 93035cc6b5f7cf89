"""A patch as a git commit, and a commit as a patch."""

import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dmagate.errors import SetupError, UsageError
from dmagate.host import commands
from dmagate.sources.changes import NEW_FILE

BASE = "dmagate-base"
NAME, EMAIL = "dmagate developers", "dmagate@example.invalid"
AUTHOR = ("-c", f"user.name={NAME}", "-c", f"user.email={EMAIL}")
# Whatever the user's own configuration says
SETTINGS = (
    "commit.gpgsign=false",
    "core.autocrlf=false",
    "core.hooksPath=/dev/null",
    "apply.whitespace=nowarn",
    "diff.noprefix=false",
    "format.signOff=false",
    "format.coverLetter=false",
    "format.useAutoBase=false",
    "format.suffix=.patch",
)
FORMAT = ("format-patch", "--quiet", "--zero-commit", "--no-signature", "--no-numbered", "--abbrev=12", "--no-renames")


def git(tree: Path, *arguments: str | Path, stdin: str = "", index: Path | None = None) -> str:
    command = ["git", *AUTHOR, *(word for each in SETTINGS for word in ("-c", each)), *arguments]
    environment = ["env", f"GIT_INDEX_FILE={index}"] if index else []
    return commands.output([*environment, *command], cwd=tree, stdin=encoded(stdin))


def text_of(file: Path) -> str:
    """`encoded` gives the same bytes back, whatever they are."""
    return file.read_bytes().decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dmagate-tree-") as folder:
        yield Path(folder).absolute()


@dataclass(frozen=True)
class Patch:
    name: str
    text: str

    @classmethod
    def read(cls, file: Path) -> "Patch":
        return cls(file.name, text_of(file))

    @property
    def new_files(self) -> list[str]:
        return NEW_FILE.findall(self.text)

    @property
    def files(self) -> set[str]:
        """Those that its diff edits, adds or removes."""
        return set(re.findall(r"^(?:--- a|\+\+\+ b)/(\S+)", self.text, re.M))

    @property
    def mail(self) -> str:
        """For `git am`. A bare diff is called after its file."""
        head = "" if re.search(r"^Subject: ", self.text, re.M) else f"From: {NAME} <{EMAIL}>\nSubject: {self.name}\n\n"
        return head + NEW_FILE.sub("", self.text)

    def message(self, tree: Path) -> list[str]:
        """As Commit.message has it."""
        with scratch() as folder:
            told = git(tree, "mailinfo", folder / "body", folder / "diff", stdin=self.mail)
            head = dict(re.findall(r"^(\w+): (.*)", told, re.M))
            body = git(tree, "stripspace", stdin=text_of(folder / "body"))
        return [*(head.get(field, "") for field in ("Subject", "Author", "Email")), body.strip()]


@dataclass(frozen=True)
class Commit:
    tree: Path
    id: str

    @property
    def message(self) -> list[str]:
        """The subject, the author's name and address, and the body."""
        told = git(self.tree, "log", "-1", "--no-show-signature", "--format=%s%x00%an%x00%ae%x00%b", self.id)
        return [part.strip() for part in told.split("\0")]

    def added(self, since: str = "") -> list[str]:
        options = "-r", "-z", "--name-only", "--diff-filter=A"
        return git(self.tree, "diff-tree", *options, since or f"{self.id}~", self.id).split("\0")[:-1]

    def copy_out(self, names: Collection[str], folder: Path) -> None:
        with scratch() as own:
            restore = "--literal-pathspecs", "restore", f"--source={self.id}", "--", *names
            if names:
                git(self.tree, f"--work-tree={folder}", *restore, index=own / "index")

    def has_edits_of(self, patch: Patch, ignored: Collection[str]) -> bool:
        """Whether the patch, applied to the parent, gives this commit. Its line numbers may be out of date."""
        with scratch() as folder:
            index = folder / "index"
            git(self.tree, "read-tree", f"{self.id}~", index=index)
            try:
                git(self.tree, "apply", "--cached", stdin=patch.text, index=index)
            except SetupError:
                return False
            left = git(self.tree, "diff-index", "--cached", "-z", "--name-only", self.id, index=index)
        return set(left.split("\0")[:-1]) <= set(ignored)

    def as_patch(self, ignored: Collection[str], new_files: Collection[str]) -> Patch:
        """Its name has no number yet."""
        paths = [".", *(f":(exclude,literal){name}" for name in ignored)]
        with scratch() as folder:
            git(self.tree, *FORMAT, "-o", folder, f"{self.id}~..{self.id}", "--", *paths)
            made = [Patch.read(file) for file in folder.iterdir()]
        if not made or "\ndiff --git " not in made[0].text:
            raise UsageError(
                f"commit {self.id[:12]} edits no upstream file, so it cannot be a patch. Fold it into another commit."
            )
        message, _, diff = made[0].text.partition("\n---\n")
        trailers = "".join(f"New-file: {name}\n" for name in new_files)
        text = message + ("\n\n" if trailers else "\n") + f"{trailers}---\n{diff}"
        return Patch(made[0].name.partition("-")[2], text)
