"""Which cells there are, which were asked for, and what keeps one from running."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from dmagate.errors import Missing, NotApplicable, Piece, UsageError
from dmagate.kernels.kernel import Kernel
from dmagate.machine.spec import Spec
from dmagate.machine.tables import CONFIDENTIAL, IOMMUS, NO_IOMMU, Tables, Weakness
from dmagate.scenarios import programs
from dmagate.scenarios.definition import Need, Scenario, Variant

STRING_MATCH_OPTIONS = ("NFT_COMPAT", "NETFILTER_XT_MATCH_STRING")
DEVICE_LACKS = {
    Need.NETWORK: "{} is not a NIC",
    Need.DISK: "{} is not a disk",
    Need.LENGTHS: "no field is known in which {} reports a length",
    Need.IDS: "{}'s ring has no buffer ids",
    Need.REREAD: "no descriptor is known that {}'s driver reads back",
}


@dataclass(frozen=True)
class CellKey:
    scenario: str
    protection: str
    device: str
    iommu: str

    @property
    def boot(self) -> str:
        """Cells with the same value share a guest."""
        return f"{self.protection}.{self.device}.{self.iommu}"

    @property
    def id(self) -> str:
        return f"{self.scenario}.{self.boot}"


def hint(word: str, known: Sequence[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, known, 1))


def cells_of(
    scenarios: Sequence[str], protections: Sequence[str], devices: Sequence[str], iommus: Sequence[str], tables: Tables
) -> list[CellKey]:
    real = [name for name in iommus if name != NO_IOMMU]
    return [
        CellKey(scenario, protection, device, iommu)
        for device in devices
        for protection in protections
        for iommu in (real if tables.protections[protection].iommu else [NO_IOMMU])
        for scenario in scenarios
    ]


def every_id(scenarios: Sequence[str], tables: Tables) -> list[str]:
    return [key.id for key in cells_of(scenarios, list(tables.protections), list(tables.devices), list(IOMMUS), tables)]


class Filter:
    """A -k expression, matched against cell ids alone."""

    def __init__(self, text: str, scenarios: Sequence[str], tables: Tables) -> None:
        self._expression = None
        if not text.strip():
            return
        from _pytest.mark.expression import Expression  # it loads most of pytest

        try:
            self._expression = Expression.compile(text)
        except (SyntaxError, RecursionError) as error:
            raise UsageError(f"-k '{text[:200]}' is not an expression: {error}") from error
        known = "\n".join(every_id(scenarios, tables))
        for term in text.replace("(", " ").replace(")", " ").split():
            if term not in ("and", "or", "not") and term.lower() not in known:
                near = hint(term, [*scenarios, *sorted(set(known.replace("\n", ".").split(".")))])
                raise UsageError(f"the -k term '{term}' matches no cell id.{near} See `dmagate list`.")

    def matches(self, key: CellKey) -> bool:
        return not self._expression or self._expression.evaluate(lambda term, /, **_: term.lower() in key.id)


def _lacking(kernel: Kernel, options: Sequence[str]) -> str:
    missing = kernel.lacks(options)
    return f"the kernel lacks {', '.join(missing)}" if missing else ""


def _cannot_exist(need: Need, spec: Spec) -> str:
    device, kernel = spec.device, spec.kernel
    if need in DEVICE_LACKS and need not in device.can:
        unknown = device.generic and need not in (Need.NETWORK, Need.DISK)
        return ("dmagate does not know {}'s rings" if unknown else DEVICE_LACKS[need]).format(device.name)
    if need is Need.APART and spec.protection.shares:
        return "all the devices of a confidential guest are one hypervisor's, and share one reach"
    if need is Need.FORK and device.standalone:
        return f"{device.name} is a process of its own, which a fork of QEMU leaves behind"
    if need is Need.OFFSET_POOL and not kernel.older_than(6, 4):
        return "dmapool has not linked its blocks by offset since Linux 6.4"
    return _lacking(kernel, ["IPV6"]) if need is Need.IPV6 else ""


def _why_not_variant(variant: Variant, spec: Spec) -> str:
    return next(filter(None, (_cannot_exist(need, spec) for need in variant.needs)), "")


def why_not(scenario: Scenario, spec: Spec) -> str:
    """Why what a cell tests cannot exist, or nothing."""
    protection, device, iommu, kernel = spec.protection, spec.device, spec.iommu, spec.kernel
    # A kernel that ships without a driver for the IOMMU is exposed, and that is the finding.
    options = [*device.options, *protection.options, *(() if protection.as_found else iommu.options)]
    by_variant = [_why_not_variant(variant, spec) for variant in scenario.variants]
    reasons = [
        kernel.architecture.no_external_port if protection.needs_external_port else "",
        *(_cannot_exist(need, spec) for need in scenario.needs),
        _lacking(kernel, options),
        iommu.hides.get(scenario.weakness, ""),
        "; ".join(dict.fromkeys(by_variant)) if all(by_variant) else "",
    ]
    return next(filter(None, reasons), "")


def obstacle_to(scenario: Scenario, variant: Variant, spec: Spec) -> NotApplicable | Missing | None:
    """What is known, before any boot, to keep a variant of a cell that applies from running."""
    if reason := _why_not_variant(variant, spec):
        return NotApplicable(reason)
    kernel, needs, options = spec.kernel, {*scenario.needs, *variant.needs}, ["KALLSYMS"]
    if Need.NETWORK in spec.device.can:
        options.append("INET")
    if scenario.weakness is Weakness.DRIVER:
        options.append("BUG")  # the kernel's reports are the effect
    fix = f"build it with what `{kernel.architecture.config_command}` prints"
    if reason := _lacking(kernel, options):
        return Missing(Piece.OPTION, f"{reason}; {fix}")
    if Need.STRING_MATCH in needs and (reason := _lacking(kernel, STRING_MATCH_OPTIONS)):
        return Missing(Piece.STRING_MATCH, f"{reason}; {fix}")
    if reason := programs.why_not(scenario, kernel.architecture):
        return Missing(Piece.PROGRAM, f"{reason}; give one that is, or a script")
    return None


def why_no_guest(spec: Spec) -> str:
    """As `why_not`, for a guest that is audited or measured."""
    return _lacking(spec.kernel, [*spec.device.options, *spec.protection.options, *spec.iommu.options])


def protections_of(kernel: Kernel, earlier: Collection[str], tables: Tables) -> list[str]:
    """The default: those that the kernel is known to have, and the baseline's, so that losing one is noticed."""
    built = set(kernel.options or ())
    usual = {name for name, each in tables.protections.items() if set(each.options) <= built}
    return [name for name in tables.protections if name in earlier or name in usual - {CONFIDENTIAL}]
