"""Stops a Python that starts QEMU, a build or a download, or leaves this host, while $DMAGATE_FENCE names a log."""

import os
import re
import sys

BARRED = re.compile(r"qemu-.*|ninja|meson|apt.*|npm|pip.*|chromium|node|curl|wget|ssh")
KBUILD = {"tinyconfig", "bzImage", "modules"}
LOCAL = ("127.0.0.1", "localhost")


def _trespass(event, arguments):
    if event == "subprocess.Popen":
        program = os.fsdecode(arguments[0]).rpartition("/")[2]
        builds = program == "make" and KBUILD & {str(word) for word in arguments[1]}
        return f"start {program}" if builds or BARRED.fullmatch(program) else ""
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        return "" if arguments[1][0] in LOCAL else f"connect to {arguments[1][0]}"
    return f"look up {arguments[0]}" if event == "socket.getaddrinfo" and arguments[0] not in LOCAL else ""


def _watch(event, arguments):
    if (what := _trespass(event, arguments)) and (log := os.environ.get("DMAGATE_FENCE")):
        with open(log, "a") as file:  # noqa: PTH123
            print(what, file=file)  # the error may be caught
        raise PermissionError(f"a quick test may not {what}")


sys.addaudithook(_watch)
