"""Refuses an --append that would not reach the kernel whole."""

import re
from collections.abc import Iterable, Sequence

from dmagate.errors import UsageError
from dmagate.machine.spec import Spec

FOR_WORKLOADS = 128  # bytes, for the arguments that a bench or an audit adds


def joined(appends: Sequence[str] | None, what: str = "--append") -> str:
    for text in appends or ():
        if odd := re.search(r"[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff]|(?![\t-\r ])\s", text):
            raise UsageError(f"{what} has {odd[0]!a}, which the kernel takes for neither a letter nor a space")
        if text.count('"') % 2:
            raise UsageError(f'{what} has a " that is never closed, and would swallow the arguments after it')
        if {"--", '"--"'} & set(re.findall(r'(?:"[^"]*"|\S)+', text)):
            raise UsageError(f"{what} has --, and the kernel leaves all that follows it to init")
    return " ".join(filter(None, appends or ()))


def check(specs: Iterable[Spec], reserved: int = 0) -> None:
    for spec in (each for each in specs if each.given_arguments):
        what = "--append" if spec.append else f"{spec.protection.defined_at or spec.device.defined_at}.append"
        config = spec.kernel.options or {}
        if (forced := spec.architecture.forced_arguments) in config:
            raise UsageError(f"the kernel has CONFIG_{forced}, and would ignore {what}")
        limit = spec.kernel.longest_arguments
        built_in = config.get("CMDLINE", "").strip('"')
        if (excess := len(f"{built_in} {spec.kernel_arguments}".lstrip().encode()) + reserved - limit) > 0:
            raise UsageError(
                f"{what} is {excess} bytes too long under {spec.protection.name}: "
                f"the kernel cuts its command line at {limit} bytes, dmagate's own arguments included"
            )
