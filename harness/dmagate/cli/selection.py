"""What -p, -d, --iommu and -k select."""

from collections.abc import Sequence

from dmagate.cell import plan
from dmagate.cli.options import chosen, defaults
from dmagate.errors import UsageError
from dmagate.machine.tables import DEVICES, IOMMUS, NO_IOMMU, PEERS, PROTECTIONS, Part

Given = Sequence[str] | None


class Guests:
    """The protections and devices of a run, a bench or an audit."""

    def __init__(self, protections: Given, devices: Given) -> None:
        self.named = {
            "protection": chosen("protection", protections, PROTECTIONS),
            "device": chosen("device", devices, DEVICES),
        }
        self.devices = self.named["device"] or defaults(DEVICES)

    def protections(self, usual: Sequence[str]) -> Sequence[str]:
        return self.named["protection"] or usual


class Selection(Guests):
    """The cells of a run."""

    def __init__(
        self, scenarios: Sequence[str], protections: Given, devices: Given, iommus: Given, expressions: Given
    ) -> None:
        super().__init__(protections, devices)
        self.named["IOMMU"] = chosen("IOMMU", iommus, IOMMUS)
        self._scenarios, self._iommus = scenarios, self.named["IOMMU"] or defaults(IOMMUS)
        self._filters = [plan.Filter(text, scenarios) for text in expressions or [""]]

    @property
    def parts(self) -> list[Part]:
        """The devices and IOMMUs that the guests may have, the honest NIC included."""
        return [*(DEVICES[name] for name in (*self.devices, PEERS[0])), *(IOMMUS[name] for name in self._iommus)]

    def require_an_iommu(self) -> None:
        protections = self.named["protection"] or PROTECTIONS
        if self._iommus == [NO_IOMMU] and any(PROTECTIONS[name].iommu for name in protections):
            raise UsageError(f"--iommu {NO_IOMMU} goes only with -p off")

    def cells(self, usual_protections: Sequence[str]) -> list[plan.CellKey]:
        keys = plan.cells_of(self._scenarios, self.protections(usual_protections), self.devices, self._iommus)
        return [key for key in keys if any(each.matches(key) for each in self._filters)]
