"""The command line: wires the commands up, and turns every way of ending into its exit code."""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import typer

from dmagate.cli import auditing, benching, checking, doctor, judging, listing, outputs, running, setup, trees
from dmagate.cli.ending import Done, complain, explain
from dmagate.cli.options import Subcommand
from dmagate.gate.cases import Exit
from dmagate.host import commands, streams

FOR_BISECT: dict[int, int] = {Exit.USAGE: 128, Exit.CANNOT_JUDGE: 125, Exit.NOTHING_APPLIES: 125}

app = typer.Typer(
    help="Find out what a misbehaving PCI device can still do to a Linux kernel.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
command: Callable[..., None]
for command in (running.run, checking.check):
    app.command(cls=Subcommand, context_settings={"allow_extra_args": True})(command)
for command in (judging.compare, judging.merge, judging.report, judging.schema):
    app.command(cls=Subcommand)(command)
app.command("list", cls=Subcommand)(listing.list_)
for command in (auditing.audit, benching.bench, doctor.doctor, setup.build, setup.config, setup.shell):
    app.command(cls=Subcommand)(command)
app.command(cls=Subcommand)(benching.figures)
app.add_typer(trees.app, name="tree")


def _exit_code() -> int:
    try:
        app(prog_name="dmagate")
    except Done as done:
        return done.code
    except SystemExit as error:
        if error.code == Exit.PASSED:  # of a command that judges nothing, and is there for what it prints
            return Exit.CANNOT_JUDGE if streams.loss() else Exit.PASSED
        code = Exit.USAGE if error.code == Exit.USAGE else Exit.CANNOT_JUDGE
    except BaseException as error:
        code = explain(error)
    else:
        code = Exit.CANNOT_JUDGE
    outputs.after_early_end(sys.argv[1:])
    return code


def main() -> NoReturn:
    commands.collect_garbage_rarely()
    streams.harden()
    signals = []

    def interrupt(number: int, _: object) -> None:
        signals.append(number)
        if len(signals) == 1:  # a second one must not break the writing of the partial results
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, interrupt)
    code = _exit_code()
    if signals:
        complain(f"stopped by {signal.Signals(signals[0]).name}")
        sys.exit(128 + signals[0])
    sys.exit(FOR_BISECT.get(code, code) if "--bisect" in sys.argv else code)
