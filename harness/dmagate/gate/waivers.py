"""Waivers: cells and causes that the gate is told to overlook."""

import re
from collections.abc import Collection, Mapping
from datetime import date
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from dmagate.errors import Piece, UsageError
from dmagate.host.files import first_problem, read_toml
from dmagate.results.model import RecordedWaiver
from dmagate.sources import bugs


class Waiver(BaseModel):
    # A misspelt `until` must not make a waiver last for ever.
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    cell: str = Field(default="*", min_length=1)
    cause: str = Field(default="", min_length=1)
    reason: str = Field(min_length=1)
    until: date | None = None
    lacks: list[Piece] = Field(default=[], min_length=1)  # an empty list must not make it cover everything

    @field_validator("lacks", mode="before")
    @classmethod
    def _as_typed(cls, given: object) -> list[str]:
        names = (name for each in (given if isinstance(given, list) else [given]) for name in str(each).split(","))
        return [re.sub(r"[\s_-]+", "-", name.strip().lower()) for name in names]

    @model_validator(mode="after")
    def _names_something(self) -> "Waiver":
        if not self.cause and "cell" not in self.model_fields_set:
            raise ValueError("it has neither a `cell` nor a `cause`")
        if self.cause and self.lacks:
            raise ValueError("`cause` and `lacks` need a waiver each")
        return self

    def recorded(self, known: Collection[str] | None = None, *, shipped: bool = False) -> RecordedWaiver:
        """`known` has the id of every cell that there could be."""
        waiver = RecordedWaiver(**self.model_dump(mode="json"), shipped=shipped)
        waiver.stray = known is not None and not any(map(waiver.matches, known))
        return waiver


class ShippedWaiver(Waiver):
    since: tuple[int, ...] = Field(default=(), exclude=True)
    by_chance: bool = False
    exposes: list[str] = []
    variants: list[str] = []

    def holds_for(self, release: str) -> bool:
        return tuple(map(int, re.findall(r"\d+", release))) >= self.since


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    waiver: list[Waiver] = []


def load(path: Path) -> list[Waiver]:
    try:
        return _File.model_validate(read_toml(path)).waiver
    except ValidationError as error:
        form = "Each [[waiver]] has `cell` or `cause`, `reason`, and optionally `lacks` and `until = YYYY-MM-DD`."
        raise UsageError(f"{path}: {first_problem(error)}. {form}") from error


def shipped(*inheritances: Mapping[str, str]) -> list[ShippedWaiver]:
    """dmagate's own waivers. Each mapping gives, for a user's names, the name whose waivers it inherits."""
    found = [ShippedWaiver(**table) for bug in bugs.load() for table in bug.waiver_tables()]
    for heirs in inheritances:
        found += [
            waiver.model_copy(update={"cell": waiver.cell.replace(f".{base}.", f".{heir}.")})
            for waiver in found
            for heir, base in heirs.items()
            if f".{base}." in waiver.cell
        ]
    return found
