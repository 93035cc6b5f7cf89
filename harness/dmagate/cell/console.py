"""A cell's own part of a console that it shares with the other cells of its boot."""

from dmagate.machine.console import WIDTH, Console

LAST_LINES = 12
ANCHOR = 2000  # characters


def report_in(console: Console, number: int) -> list[str]:
    """The lines of `console.reports[number]` that have come so far, with the trace, even if the log has lost them."""
    return list(console.traces[range(len(console.reports))[number]])


class Excerpt:
    """Starts where the console ends now."""

    def __init__(self, console: Console) -> None:
        self._console = console
        text = console.text()
        self._start, self._anchor = len(text), text[-ANCHOR:]
        self._earlier_reports = len(console.reports)

    def _lines(self) -> list[str]:
        text, start = self._console.text(), self._start
        if not text.endswith(self._anchor, 0, start):  # the middle of a long log has been cut out since
            start = found + len(self._anchor) if (found := text.rfind(self._anchor)) >= 0 else 0
        return [line[:WIDTH] for line in text[start:].split("\n") if line]

    def evidence(self) -> dict[str, list[str]]:
        """Its last lines, and the kernel's first bug report with the trace."""
        evidence = {"console": self._lines()[-LAST_LINES:]}
        if len(self._console.reports) > self._earlier_reports:
            evidence["report"] = report_in(self._console, self._earlier_reports)
        return evidence
