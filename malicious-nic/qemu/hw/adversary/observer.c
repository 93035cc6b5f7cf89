/*
 * The observer: sees what a device cannot, and changes nothing
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/host-utils.h"
#include "qemu/main-loop.h"
#include "qemu/units.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "hw/core/cpu.h"
#include "system/address-spaces.h"
#include "adversary.h"

bool observer_page_size(bool given, uint32_t value, uint32_t *size,
                        Error **errp)
{
    if (given && (value < 4 * KiB || !is_power_of_2(value))) {
        error_setg(errp, "A page's size is a power of two, from 4 KiB");
        return false;
    }
    *size = given ? value : 4 * KiB;
    return true;
}

void observer_inspect(Adversary *adv, hwaddr addr, IOMMUInspection *seen)
{
    adversary_inspect(adv, adversary_iommu_at(adv, addr), addr, seen);
}

void observer_warm(Adversary *adv, hwaddr addr, IOMMUAccessFlags rights)
{
    IOMMUMemoryRegion *iommu = adversary_iommu_at(adv, addr);

    if (iommu) {
        memory_region_get_iommu_class_nocheck(iommu)->translate(
            iommu, addr, rights & IOMMU_WO ? IOMMU_WO : IOMMU_RO, 0);
        adversary_ask(adv, addr);
    }
}

static const uint8_t *find_ram(hwaddr physical, hwaddr length)
{
    hwaddr offset, found = length;
    MemoryRegion *mr;

    RCU_READ_LOCK_GUARD();
    mr = address_space_translate(&address_space_memory, physical, &offset,
                                 &found, false, MEMTXATTRS_UNSPECIFIED);
    return memory_region_is_ram(mr) && found == length ?
           (uint8_t *)memory_region_get_ram_ptr(mr) + offset : NULL;
}

/* A listing of the reach reads millions of the tables' entries. */
#define CHUNK (2 * MiB)
static const uint8_t *chunks[8 * GiB / CHUNK];

static void forget_chunks(MemoryListener *listener)
{
    for (size_t i = 0; i < ARRAY_SIZE(chunks); i++) {
        qatomic_set(&chunks[i], NULL);
    }
}

static MemoryListener listener = { .name = "observer", .commit = forget_chunks };

void observer_start(void)
{
    if (!listener.address_space) {
        memory_listener_register(&listener, &address_space_memory);
    }
}

const uint8_t *observer_ram(hwaddr physical, hwaddr length)
{
    hwaddr number = physical / CHUNK, offset = physical % CHUNK;
    const uint8_t *chunk = NULL;

    if (number < ARRAY_SIZE(chunks) && length <= CHUNK - offset) {
        chunk = qatomic_read(&chunks[number]);
        if (!chunk && listener.address_space && bql_locked()) {
            chunk = find_ram(physical - offset, CHUNK);
            qatomic_set(&chunks[number], chunk);
        }
    }
    return chunk ? chunk + offset : find_ram(physical, length);
}

bool observer_resolve(Adversary *adv, hwaddr addr, uint64_t *physical,
                      bool *only_cached)
{
    IOMMUInspection seen;
    IOMMUTLBEntry *entry;

    observer_inspect(adv, addr, &seen);
    entry = seen.cached.perm ? &seen.cached : &seen.live;
    *physical = observer_physical(entry, addr);
    if (only_cached) {
        *only_cached = !seen.live.perm ||
                       observer_physical(&seen.live, addr) != *physical;
    }
    return entry->perm;
}

bool observer_was_invalidated(Adversary *adv, hwaddr addr)
{
    IOMMUInspection seen;

    observer_inspect(adv, addr, &seen);
    return seen.format && !seen.cached.perm;
}

static ObserverMapping *describe(const IOMMUTLBEntry *entry, hwaddr addr)
{
    ObserverMapping *mapping;

    if (!entry->perm) {
        return NULL;
    }
    mapping = g_new0(ObserverMapping, 1);
    mapping->physical = observer_physical(entry, addr);
    mapping->read = entry->perm & IOMMU_RO;
    mapping->write = entry->perm & IOMMU_WO;
    return mapping;
}

ObserverRouteList *qmp_observer_routes(const char *device,
                                       uint64List *addresses, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    ObserverRouteList *routes = NULL, **tail = &routes;

    for (; adv && addresses; addresses = addresses->next) {
        IOMMUMemoryRegion *iommu = adversary_iommu_at(adv, addresses->value);
        ObserverRoute *route = g_new0(ObserverRoute, 1);
        IOMMUInspection seen;

        observer_inspect(adv, addresses->value, &seen);
        route->format = g_strdup(seen.format);
        route->live = describe(&seen.live, addresses->value);
        route->cached = describe(&seen.cached, addresses->value);
        route->overflows = seen.overflows;
        route->refusals = iommu ? qatomic_read(&iommu->refusals) : 0;
        QAPI_LIST_APPEND(tail, route);
    }
    return routes;
}

static ObserverEntry *describe_entry(const IOMMUTLBEntry *cached)
{
    ObserverEntry *entry = g_new0(ObserverEntry, 1);

    entry->address = cached->iova;
    entry->length = cached->addr_mask + 1;
    entry->physical = observer_physical(cached, cached->iova);
    entry->read = cached->perm & IOMMU_RO;
    entry->write = cached->perm & IOMMU_WO;
    return entry;
}

ObserverIommu *qmp_observer_iommu(const char *device, Error **errp)
{
    g_autoptr(GArray) cached = g_array_new(false, false, sizeof(IOMMUTLBEntry));
    Adversary *adv = adversary_find(device, errp);
    IOMMUSurvey seen = { .cached = cached };
    IOMMUMemoryRegion *iommu;
    ObserverIommu *state;

    if (!adv) {
        return NULL;
    }
    iommu = adversary_iommu_at(adv, 0);
    if (iommu) {
        IOMMUMemoryRegionClass *imrc =
            memory_region_get_iommu_class_nocheck(iommu);

        if (!imrc->survey || !imrc->survey(iommu, &seen)) {
            error_setg(errp, "Only VT-d in legacy mode can be surveyed");
            return NULL;
        }
    }

    state = g_new0(ObserverIommu, 1);
    state->hits = seen.hits;
    state->misses = seen.misses;
    state->invalidations = seen.invalidations;
    if (seen.levels) {
        state->tables = g_new0(ObserverTables, 1);
        state->tables->root = seen.root;
        state->tables->levels = seen.levels;
        state->tables->domain = seen.domain;
    }
    for (unsigned int i = 0; i < cached->len; i++) {
        IOMMUTLBEntry *entry = &g_array_index(cached, IOMMUTLBEntry, i);

        QAPI_LIST_PREPEND(state->cached, describe_entry(entry));
    }
    return state;
}

ObserverAddress *qmp_observer_translate(uint16_t cpu, uint64_t address,
                                        Error **errp)
{
    CPUState *state = qemu_get_cpu(cpu);
    TranslateForDebugResult result = {};
    ObserverAddress *found;

    if (!state) {
        error_setg(errp, "There is no CPU %u", cpu);
        return NULL;
    }

    found = g_new0(ObserverAddress, 1);
    found->has_physical = cpu_translate_for_debug(state, address, &result);
    found->physical = result.physaddr;
    return found;
}

AdversaryResult *qmp_observer_read(uint64_t address, uint32_t length,
                                   Error **errp)
{
    return adversary_read_result(NULL, address, length, errp);
}
