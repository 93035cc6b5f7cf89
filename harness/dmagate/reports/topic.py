"""A titled list of facts about a run, which every report can show."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fact:
    name: str
    text: str
    cells: list[str] = field(default_factory=list)  # the ids that a page links to

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"


@dataclass(frozen=True)
class Topic:
    title: str
    facts: list[Fact]
    toml: list[str] = field(default_factory=list)  # lines to paste into a file

    @property
    def lines(self) -> list[str]:
        return [self.title, *map(str, self.facts), *self.toml]


def count(number: int, noun: str = "cell") -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str], most: int = 10, between: str = ", ") -> str:
    found = list(dict.fromkeys(names))
    return between.join(found[:most]) + (f" and {len(found) - most} more" if len(found) > most else "")
