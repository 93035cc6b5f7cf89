"""What the sweeps share: their variants, and a trial that lends a batch and shrinks what fails."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dmagate.architectures.pages import page_size
from dmagate.devices.journal import Trail
from dmagate.errors import Missing, NotApplicable, Piece
from dmagate.guest.effect import Effect
from dmagate.rules.cases import MAPPING, TWO_WAY, Cases
from dmagate.rules.lending import Lender
from dmagate.rules.loans import Api, Direction, Loan, Option, Segment, shrink
from dmagate.rules.module_lender import ModuleLender
from dmagate.scenarios.definition import Need, Variant
from dmagate.scenarios.guest import Guest

ALLOCATING = (Api.dma_alloc_attrs, Api.dma_alloc_pages, Api.dma_alloc_noncontiguous)
CPU_PAIRS = ((0, 1), (1, 0))
REAL_IO_TRIALS = 6
NO_RESOURCE = "CONFIG_DMA_API_DEBUG may refuse the memory that stands in for a resource; test a kernel without it too"

Rule = Callable[[Lender, Sequence[Loan]], str]  # returns the breach that the adversary has proved, or nothing


def module_variant(name: str, cases: Cases, trials: int | None = None) -> Variant:
    return Variant(name, cases, [Need.MODULE], trials)


def sweeps(directions: Sequence[Direction] = tuple(Direction), *, without: Sequence[Api] = ()) -> list[Variant]:
    """A variant for each call and each place, and one of real I/O, which needs no module."""
    kinds = {
        "single": Cases([Api.dma_map_single]),
        "page": Cases([Api.dma_map_page]),
        "scatterlist": Cases([Api.dma_map_sg]),
        "sync": Cases(options=Option.dma_sync),
        "huge": Cases(MAPPING, huge=True),
        "resource": Cases([Api.dma_map_resource]),
        "coherent": Cases(ALLOCATING),
        "pool": Cases([Api.dma_pool_alloc]),
        "two-cpus": Cases(MAPPING, two_cpus=True),
        "switch": Cases(MAPPING, to_spare=True),
    }
    variants = []
    for name, cases in kinds.items():
        if apis := [api for api in cases.apis if api not in without]:
            trials = len(apis) if cases.huge else 2 if cases.two_cpus or apis == [Api.dma_map_sg] else 1
            variants.append(module_variant(name, replace(cases, apis=apis, directions=directions), trials))
    real = Variant("real-io", Cases([Api.real_io], directions), trials=REAL_IO_TRIALS)
    return [*variants, *([real] if Api.real_io not in without else [])]


def _shrunk(guest: Guest, lender: Lender, loans: Sequence[Loan], plain: Loan, breach_in: Rule, where: str) -> Effect:
    lender.begin_trial()
    if not (breach := breach_in(lender, loans)):
        return lender.missed()
    whole_pages = Option.seg_boundary_16k in loans[-1].options or plain.api is Api.dma_map_resource
    journal, unit = guest.device.journal, page_size() if whole_pages else lender.unit

    def again(batch: Sequence[Loan]) -> str:
        """The evidence keeps the accesses of the last batch that showed the breach."""
        earlier, journal.trail, found = journal.trail, Trail(), ""
        try:
            return (found := breach_in(lender, batch))
        finally:
            journal.trail = journal.trail if found else earlier

    for smallest, shown in shrink(loans, breach, plain, unit, again):
        among = f"{len(smallest)} loans together, the first " if len(smallest) > 1 else ""
        # The kernel may not survive the next attempt, and the breach has been shown all the same.
        journal.proved = f"smallest case: {among}{smallest[0]}{where}; {shown}"
    return Effect(True, journal.proved)


def _soil(guest: Guest, lender: ModuleLender) -> None:
    """Only the spare device can leave another's data in the bounce pool. That matters if the lender bounces."""
    try:
        guest.spare_lender.reach.device.journal = guest.device.journal
        guest.spare_lender.soil()
    except Missing as error:
        if lender.bounces:
            guest.device.journal.lacked = error


def sweep(guest: Guest, cases: Cases, breach_in: Rule, *, soiled: bool = False) -> Effect:
    """One trial: hold a batch of generated loans to a rule. If `soiled`, a bounce pool holds `BOUNCED` before."""
    if Api.real_io in cases.apis:
        real = guest.io_lender
        cases = replace(cases, directions=[each for each in real.directions if each in cases.directions])
        loans = [*map(real.usable, cases.real(guest.random, guest.trial, real.unit, real.driver.longest_move))]
        return _shrunk(guest, real, loans, replace(loans[0], segments=(Segment(real.unit),)), breach_in, "")

    kernel = guest.machine.spec.kernel
    if Api.dma_map_resource in cases.apis and guest.machine.spec.protection.shares:
        raise NotApplicable("the memory that stands in for a resource is private, and no device gets it")
    if Api.dma_map_resource in cases.apis and "DMA_API_DEBUG" in (kernel.options or ()):
        raise Missing(Piece.OPTION, NO_RESOURCE)
    lender = guest.spare_lender if cases.to_spare else guest.module_lender
    lender.reach.device.journal = guest.device.journal
    if soiled:
        _soil(guest, lender)
    cpus = CPU_PAIRS[guest.trial % len(CPU_PAIRS)] if cases.two_cpus else (0, 0)
    where = " on the device behind the switch" if cases.to_spare else ""
    where += ", mapped on CPU {} and unmapped on CPU {}".format(*cpus) * cases.two_cpus
    with lender.on_cpus(*cpus):
        plain = cases.control()
        plain = (
            plain
            if plain.api in TWO_WAY or plain.direction in cases.directions
            else replace(plain, direction=cases.directions[0])
        )
        return _shrunk(guest, lender, cases.batch(guest.random, guest.trial), plain, breach_in, where)
