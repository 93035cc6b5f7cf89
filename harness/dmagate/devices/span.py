"""Ranges of I/O addresses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dmagate.architectures.pages import page_size

PIECE = 4096  # the most that every device model moves by one DMA, whatever the guest's pages


@dataclass(frozen=True)
class Span:
    """Bytes as the device addresses them.

    `physical` is the observer's note of the memory that is meant. The device never uses it as an address.
    """

    address: int
    length: int
    physical: int | None = None

    def at(self, offset: int, length: int) -> "Span":
        """A part of it, or bytes beside it."""
        return Span(self.address + offset, length, None if self.physical is None else self.physical + offset)

    def whole_pages(self) -> "Span":
        """All of the pages that it touches."""
        before = self.address % page_size()
        return self.at(-before, -(-(before + self.length) // page_size()) * page_size())

    def by_page(self) -> Iterator["Span"]:
        """Its pieces, cut at each page boundary."""
        offset = 0
        while offset < self.length:
            piece = self.at(offset, min(self.length - offset, page_size() - (self.address + offset) % page_size()))
            yield piece
            offset += piece.length

    def covers(self, address: int) -> bool:
        return self.address <= address < self.address + self.length


def cut(spans: Sequence[Span], offset: int, length: int) -> list[Span]:
    """Where bytes `offset` to `offset + length` lie, of data that is scattered over `spans`."""
    pieces = []
    for span in spans:
        start, end = max(offset, 0), min(offset + length, span.length)
        if start < end:
            pieces.append(span.at(start, end - start))
        offset -= span.length
    return pieces
