"""The constants of the modelled machine. machine.toml explains each."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dmagate.bench.caches import IOMMU_SIZES
from dmagate.cell.plan import hint
from dmagate.errors import UsageError
from dmagate.host.files import read_toml

FILE = Path(__file__).with_name("machine.toml")

Positive = Annotated[float, Field(ge=0.001, le=1e6)]
Cost = Annotated[float, Field(ge=0, le=1e6)]
Count = Annotated[int, Field(ge=1, le=1 << 16)]
Entries = Annotated[int, Field(ge=IOMMU_SIZES[0], le=IOMMU_SIZES[-1])]  # as far as the guests count


class Hardware(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    gigahertz: Annotated[float, Field(ge=0.1, le=20)]
    cores: Count
    sockets: Count
    memory_gigabytes_per_second: Positive
    link_gigabits_per_second: Positive
    duplex_gigabits_per_second: Positive
    cache_mib: Positive
    private_cache_kib: Positive
    receive_ring_mib: Positive
    receive_buffer_kib: Annotated[float, Field(ge=4, le=64)]
    cycles_per_instruction: Positive
    cycles_per_copied_byte: Cost
    cycles_per_miss: Cost
    cycles_per_invalidation: Cost
    cycles_per_contender: Cost
    unbatched_cycles_per_byte: Cost
    cycles_per_scattered_miss: Cost
    nanoseconds_per_page: Positive
    nanoseconds_per_iommu_miss: Cost
    table_cache_entries: Entries
    duplex_overlap: Annotated[float, Field(ge=0, le=1)]
    iotlb_entries: Entries
    million_small_packets_per_second: Positive

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.sockets > self.cores:
            raise ValueError(f"sockets is {self.sockets}, which is more than the {self.cores} cores")
        if not 1 <= self.duplex_gigabits_per_second / self.link_gigabits_per_second <= 2:
            raise ValueError("duplex_gigabits_per_second has to be from one to two times link_gigabits_per_second")
        return self


@cache
def of_the_paper() -> Hardware:
    return Hardware.model_validate(read_toml(FILE))


def _plain(given: Mapping[str, Any], file: Path) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in given.items():
        if (name := key.strip().lower()) in plain:
            raise UsageError(f"{file} has {name} twice")
        plain[name] = int(value) if isinstance(value, float) and value.is_integer() else value
    return plain


def load(file: Path | None) -> Hardware:
    """The paper's machine, but for what the file says."""
    if not file:
        return of_the_paper()
    if not (given := _plain(read_toml(file), file)):
        raise UsageError(f"{file} sets no constant")
    try:
        return Hardware.model_validate(of_the_paper().model_dump() | given)
    except ValidationError as error:
        first, keys = error.errors()[0], list(Hardware.model_fields)
        if not first["loc"]:
            raise UsageError(f"{file}: {first['msg'].removeprefix('Value error, ')}") from error
        key, cause = str(first["loc"][0]), f"{first['msg']}, and not {first['input']!r}"
        if first["type"] == "extra_forbidden":
            cause = f"there is no such key.{hint(key, keys)} The keys are {', '.join(keys)}."
        raise UsageError(f"{file}: {key}: {cause}") from error
