"""Names the header fields that changed in a packet, and tells the device's write from the kernel's edits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from dmagate.reports.evidence import Action, Evidence

PORTS = {"source port": 2, "destination port": 2}
SIZES = {
    "IPv4": {"version and header length": 1, "type of service": 1, "total length": 2, "identification": 2}
    | {"flags and fragment offset": 2, "TTL": 1, "protocol": 1, "header checksum": 2}
    | {"source address": 4, "destination address": 4},
    "IPv6": {"version, class and flow label": 4, "payload length": 2, "next header": 1, "hop limit": 1}
    | {"source address": 16, "destination address": 16},
    "UDP": PORTS | {"length": 2, "checksum": 2},
    "TCP": PORTS
    | {"sequence number": 4, "acknowledgement number": 4, "data offset": 1, "flags": 1, "window": 2}
    | {"checksum": 2, "urgent pointer": 2},
}
TRANSPORTS = {6: "TCP", 17: "UDP"}
ROUTED = ("IPv4 TTL", "IPv4 header checksum", "IPv6 hop limit")  # what a kernel edits as it forwards
SMALLEST = 20  # bytes of an IP header
MIN_OVERLAP = 4  # bytes by which a write that leaves the headers is known
DEVICE, KERNEL, UNKNOWN = "the device", "the kernel", "no recorded write"


@dataclass(frozen=True)
class Field:
    name: str
    before: bytes
    after: bytes
    changed_by: str

    def text(self, value: bytes) -> str:
        if self.name.endswith("address") and len(value) in (4, 16):
            return str(ip_address(value))
        if len(value) > 4 or any(word in self.name for word in ("checksum", "flags", "version", "bytes")):
            return f"0x{value.hex()}"
        return str(int.from_bytes(value))

    def __str__(self) -> str:
        return f"{self.name}, {self.text(self.before)} to {self.text(self.after)}"


def _layout(header: bytes) -> Iterator[tuple[str, int]]:
    def of(layer: str) -> list[tuple[str, int]]:
        return [(f"{layer} {name}", size) for name, size in SIZES.get(layer, {}).items()]

    if header[0] >> 4 == 4:
        yield from [*of("IPv4"), ("IPv4 option bytes", max(0, 4 * (header[0] & 15) - SMALLEST))]
        yield from of(TRANSPORTS.get(header[9], ""))
    elif header[0] >> 4 == 6:
        yield from of("IPv6") + of(TRANSPORTS.get(header[6], ""))
    yield "further bytes", len(header)


def _written(before: bytes, after: bytes, actions: Sequence[Action]) -> set[int]:
    """The offsets that hold a write's data. An address cannot tell, since the kernel's packet may be a copy."""
    changed, found = {at for at, (old, new) in enumerate(zip(before, after, strict=False)) if old != new}, set[int]()
    for action in (each for each in actions if changed and each.kind == "write" and each.landed and each.data):
        data, fits = action.data, []
        for start in range(1 - len(data), len(after)):
            low, high = max(start, 0), min(start + len(data), len(after))
            if high - low >= min(len(data), MIN_OVERLAP) and after[low:high] == data[low - start : high - start]:
                fits.append(changed.intersection(range(low, min(start + max(action.length, len(data)), len(after)))))
        found |= max(fits, key=len, default=set())
    return found


def fields(evidence: Evidence) -> list[Field]:
    """Those that have changed."""
    before, after = evidence.packet.before, evidence.packet.after or evidence.packet.meant
    if (size := min(len(before), len(after))) < SMALLEST or before == after:
        return []
    written = _written(before, after, evidence.actions) if evidence.packet.after else set(range(size))
    found, start = [], 0
    for name, length in _layout(before):
        end = min(start + length, size)
        old, new = before[start:end], after[start:end]
        if old != new:
            by = DEVICE if written.intersection(range(start, end)) else KERNEL if name in ROUTED else UNKNOWN
            found.append(Field(name, old, new, by))
        start = end
    return found


def changes(found: Sequence[Field], by: str) -> str:
    changed = [field for field in found if field.changed_by == by]
    if [field.name.partition(" ")[2] for field in changed] == list(PORTS):
        source, destination = changed
        if not sum(int.from_bytes(field.after) - int.from_bytes(field.before) for field in changed) % 0xFFFF:
            return f"{destination} (and {source}, which keeps the checksum right)"
    return "; ".join(map(str, changed))
