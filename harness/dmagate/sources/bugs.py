"""The known bugs of stock Linux, and the patches that fix them."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dmagate.errors import SetupError
from dmagate.host import paths
from dmagate.host.files import first_problem, read_toml
from dmagate.sources.changes import CHANGES, FIXES

TABLE = FIXES / "bugs.toml"
EACH_PROTECTION = "{under}"


class Bug(BaseModel):
    """The table's own comment explains the keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)+$")
    what: str
    kernels: tuple[str, ...] = Field(min_length=1)
    since: tuple[int, ...] = ()
    command: str = ""
    finding: str = ""
    unshown: str = ""
    under: tuple[str, ...] = ()
    waivers: tuple[dict[str, Any], ...] = ()
    carried: str = ""
    no_fix: str = ""
    unsteady: str = ""

    @model_validator(mode="after")
    def _is_consistent(self) -> "Bug":
        if bool(self.under) != any(EACH_PROTECTION in each.get("cell", "") for each in self.waivers):
            raise ValueError(f"`under` and a cell with {EACH_PROTECTION} need each other")
        if not bool(self.command) == bool(self.finding) != bool(self.unshown):
            raise ValueError("it needs either `command` and `finding`, or `unshown`")
        if self.carried and self.no_fix:
            raise ValueError("it has both `carried` and `no_fix`")
        return self

    @cached_property
    def fix(self) -> Path | None:
        """It applies to mainline by itself."""
        if self.no_fix:
            return None
        folder, name = (CHANGES["mainline"].patch_folder, f"*-{self.carried}") if self.carried else (FIXES, self.name)
        if len(found := list(folder.glob(f"{name}.patch"))) != 1:
            raise SetupError(f"{TABLE}: {folder} does not have exactly one {name}.patch, the fix of {self.name}")
        return found[0]

    @property
    def line(self) -> str:
        """What a run says of it."""
        remedy = f"Fix: {self.fix.relative_to(paths.ROOT)}" if self.fix else self.no_fix
        return f"stock {self.what}. {remedy}"

    def waiver_tables(self) -> Iterator[dict[str, Any]]:
        for table in self.waivers:
            cell = table.get("cell", "*")
            for each in dict.fromkeys(cell.replace(EACH_PROTECTION, name) for name in self.under or [""]):
                yield table | {"cell": each, "reason": self.line, "since": self.since}


def load() -> list[Bug]:
    try:
        return [Bug(name=name, **table) for name, table in read_toml(TABLE).items()]
    except ValidationError as error:
        raise SetupError(f"{TABLE}: {first_problem(error)}") from error


def fixes() -> list[Path]:
    return [bug.fix for bug in load() if bug.fix]
