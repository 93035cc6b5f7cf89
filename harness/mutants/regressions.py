"""The regressions, which are the [[regression]] tables of the TOML files in the folders beside this."""

import tomllib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dmagate.errors import UsageError
from dmagate.host.files import first_problem
from dmagate.machine.tables import DEVICES, IOMMUS, PROTECTIONS

FOLDER = Path(__file__).parent
HALVES = ("first", "second", "third")  # these make the score
EXAMPLES = "examples"  # single tests need these
VALUES = "values"  # these test the sweep of false values, in a kernel with more drivers
MUTANT = "MUTANT"  # in an edit: true if the kernel was booted with this regression
OLD = "OLD"  # in an edit's `new`: the old text


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Edit(Strict):
    """Any number of edits can share a place, unless one has a `new` that does not keep OLD."""

    old: str = Field(min_length=1, description="Occurs once in the file, as the project's patches leave it.")
    before: str = Field(default="", description="Whole statements to put before it.")
    after: str = Field(default="", description="Whole statements to put after it.")
    new: str = Field(default=OLD, description="What takes its place.")

    @model_validator(mode="after")
    def _is_switched(self) -> "Edit":
        texts = [text for text in (self.before, self.after, self.new) if text not in ("", OLD)]
        if not texts or not all(MUTANT in text for text in texts):
            raise ValueError(f"an edit needs `before`, `after` or `new`, and each must test {MUTANT}")
        if self.new.count(OLD) > 1:
            raise ValueError(f"`new` may have {OLD} once")
        return self


class Regression(Strict):
    name: str = Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)+$")
    half: str
    file: str
    function: str = Field(description="Where the first edit lies.")
    effect: str = Field(min_length=1, description="What it lets a device do.")
    protection: str
    device: str
    iommu: str = "intel"
    reverts: str = Field(default="", description="The subject of the fix in Linux's history that it takes out.")
    no_effect: str = Field(default="", description="Why it turned out to widen nothing. It may then survive.")
    missed: str = Field(default="", description="What the checks lack to catch it. It counts as a survivor.")
    edits: tuple[Edit, ...] = Field(alias="edit", min_length=1)

    @model_validator(mode="after")
    def _can_run(self) -> "Regression":
        for name, table in ((self.protection, PROTECTIONS), (self.device, DEVICES), (self.iommu, IOMMUS)):
            if name not in table:
                raise ValueError(f"'{name}' is not one of {', '.join(table)}")
        return self

    @property
    def options(self) -> tuple[str, ...]:
        """Those of the narrowest `dmagate run` that should notice it."""
        return ("-p", self.protection, "-d", self.device, "--iommu", self.iommu)


class _File(Strict):
    regression: list[dict[str, Any]]


def _read(path: Path) -> list[Regression]:
    try:
        tables = _File.model_validate(tomllib.loads(path.read_text())).regression
        return [Regression.model_validate(table | {"half": path.parent.name}) for table in tables]
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        raise UsageError(f"{path}: {first_problem(error)}") from error


def load(folder: Path = FOLDER, halves: Sequence[str] = (*HALVES, EXAMPLES)) -> list[Regression]:
    files = (path for half in halves for path in sorted(folder.glob(f"{half}/*.toml")))
    found = [each for path in files for each in _read(path)]
    if repeated := [name for name, count in Counter(each.name for each in found).items() if count > 1]:
        raise UsageError(f"more than one regression is called {repeated[0]}")
    return found
