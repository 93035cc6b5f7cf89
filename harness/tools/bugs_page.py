"""Prints docs/bugs.md, from the table of known bugs."""

from collections.abc import Iterator

from dmagate.host import paths
from dmagate.sources import bugs

HEAD = """\
# Known bugs of stock Linux

dmagate has found these in unmodified kernels. A run that meets one names it under "Known findings", with its fix, and
accepts it by [a waiver](gate.md#waivers) of dmagate's own. It still fails if your baseline does not have the bug.
A waiver covers no stall, warning or crash, so some may still make a run exit 1 or 3:

- Under `untrusted`, `vmxnet3-failed-map` mostly ends in a crash.
{unsteady}

Each fix applies to mainline by itself. Its message has the cause, the trace and a command. None has been sent upstream,
and none is signed off. This writes them all, with a cover letter:

```sh
dmagate tree export mainline ~/fixes --series fixes
```

The kernels are Debian's, of which 6.1, 6.12 and 7.3 were tried. `make soak` runs each command on those kernels, and
`make test-slow JOB=fixes` on mainline without the fix and with it. The reference kernels have the bugs too, except
where the fix lies in `mainline/patches`, and `amd-torn-entry`.

`make docs` writes this page from [bugs.toml](../guest-kernel/fixes/bugs.toml).
"""


def _rows() -> Iterator[list[str]]:
    yield ["bug", "what happens", "kernels", "shown by `dmagate ...`", "fix"]
    yield ["---"] * 5
    for bug in bugs.load():
        fix = f"[patch](../{bug.fix.relative_to(paths.ROOT)})" if bug.fix else f"none. {bug.no_fix}"
        command = f"`{bug.command}`" if bug.command else bug.unshown
        yield [f"`{bug.name}`", bug.what, ", ".join(bug.kernels), command, fix]


def page() -> str:
    unsteady = "\n".join(f"- After `{bug.name}`, {bug.unsteady}." for bug in bugs.load() if bug.unsteady)
    return "\n".join([HEAD.format(unsteady=unsteady), *(f"| {' | '.join(row)} |" for row in _rows()), ""])


if __name__ == "__main__":
    print(page(), end="")
