"""A titled list of facts about a run, which every report can show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fact:
    name: str
    text: str
    cells: list[str] = field(default_factory=list)  # the ids that a page links to

    def __str__(self) -> str:
        return f"{self.name}: {self.text}" if self.name else self.text


@dataclass(frozen=True)
class Topic:
    title: str
    facts: list[Fact]
    toml: list[str] = field(default_factory=list)  # lines to paste into a file
    blocks: Mapping[str, Sequence[str]] = field(default_factory=dict)  # such as call traces, by title

    @property
    def lines(self) -> list[str]:
        return [*self.text, *self.toml]

    @property
    def text(self) -> list[str]:
        blocks = (line for name, lines in self.blocks.items() for line in (f"{name}:", *(f"| {at}" for at in lines)))
        return [self.title, *map(str, self.facts), *blocks]


def count(number: int, noun: str = "cell") -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str], most: int = 10, between: str = ", ") -> str:
    found = list(dict.fromkeys(names))
    return between.join(found[:most]) + (f" and {len(found) - most} more" if len(found) > most else "")
