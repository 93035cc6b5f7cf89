"""A cell's own part of a console that it shares with the other cells of its boot."""

from dmagate.machine.console import Console

LAST_LINES, REPORT_LINES = 12, 120
ANCHOR = 2000  # characters


class Excerpt:
    """Starts where the console ends now."""

    def __init__(self, console: Console) -> None:
        self._console = console
        text = console.text()
        self._start, self._anchor = len(text), text[-ANCHOR:]

    def _lines(self) -> list[str]:
        text, start = self._console.text(), self._start
        if not text.endswith(self._anchor, 0, start):  # the middle of a long log has been cut out since
            start = found + len(self._anchor) if (found := text.rfind(self._anchor)) >= 0 else 0
        return [line[:200] for line in text[start:].split("\n") if line]

    def evidence(self) -> dict[str, list[str]]:
        """Its last lines, and the kernel's first bug report with the trace."""
        lines, start = self._lines(), self._console.report_start
        first = next((number for number, line in enumerate(lines) if start.match(line.encode())), None)
        if first is None:
            return {"console": lines[-LAST_LINES:]}
        report = lines[first:][:REPORT_LINES]
        end = next((number + 1 for number, line in enumerate(report) if "---[ end trace" in line), None)
        return {"console": lines[-LAST_LINES:], "report": report[:end]}
