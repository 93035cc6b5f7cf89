/*
 * The reach: every address that the IOMMU translates for a device
 *
 * The walk of the tables only finds addresses that are worth asking about.
 * Where they lead, and with which rights, is for the IOMMU's model to say.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/rcu.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "system/address-spaces.h"
#include "adversary.h"

#define PAGE (4 * KiB)
#define TABLE_ENTRIES 512
#define ENTRY_ADDRESS MAKE_64BIT_MASK(12, 40)
#define ENTRY_PRESENT 0x3
#define ENTRY_HUGE 0x80
/* Damaged tables may loop, and must not hang QEMU. */
#define MAX_STEPS (4 * MiB)

/* Beside IOMMU_RO and IOMMU_WO */
#define WAY_LIVE 4

typedef struct Way {
    uint64_t address, physical, length, flags;
} Way;

typedef struct Reach {
    Adversary *adv;
    IOMMUMemoryRegion *iommu;
    IOMMUOutline outline;
    GArray *ways;
    int64_t steps_left;
} Reach;

static void add_way(Reach *reach, Way way)
{
    GArray *ways = reach->ways;
    Way *last = ways->len ? &g_array_index(ways, Way, ways->len - 1) : NULL;

    if (last && last->flags == way.flags &&
        last->address + last->length == way.address &&
        last->physical + last->length == way.physical) {
        last->length += way.length;
    } else {
        g_array_append_val(ways, way);
    }
}

/* A cached entry counts only if it allows what the tables no longer do. */
static bool is_stale(const IOMMUInspection *seen, hwaddr addr)
{
    return (seen->cached.perm & ~seen->live.perm) ||
           (seen->cached.perm && observer_physical(&seen->cached, addr) !=
                                 observer_physical(&seen->live, addr));
}

static void add_range(Reach *reach, hwaddr addr, hwaddr last, bool live)
{
    while (reach->steps_left-- > 0) {
        IOMMUInspection seen;
        IOMMUTLBEntry *entry = live ? &seen.live : &seen.cached;
        hwaddr end;

        adversary_inspect(reach->adv, reach->iommu, addr, &seen);
        end = MIN(last, addr | (live ? entry->addr_mask : 0) | (PAGE - 1));
        if (live ? entry->perm : is_stale(&seen, addr)) {
            add_way(reach, (Way) {
                addr, observer_physical(entry, addr), end - addr + 1,
                (entry->perm & IOMMU_RW) | (live ? WAY_LIVE : 0)
            });
        }
        if (end == last) {
            return;
        }
        addr = end + 1;
    }
}

static void walk(Reach *reach, hwaddr table, int level, hwaddr base)
{
    int shift = 12 + 9 * (level - 1);
    uint64_t entries[TABLE_ENTRIES];

    reach->steps_left -= TABLE_ENTRIES;
    if (reach->steps_left < 0 ||
        address_space_read(&address_space_memory, table, MEMTXATTRS_UNSPECIFIED,
                           entries, sizeof(entries)) != MEMTX_OK) {
        return;
    }

    for (hwaddr i = 0; i < TABLE_ENTRIES; i++) {
        uint64_t entry = le64_to_cpu(entries[i]);
        hwaddr addr = base + (i << shift);
        int below = entry & ENTRY_HUGE ? 0 : level - 1;

        if (!(entry & ENTRY_PRESENT)) {
            continue;
        }
        if (reach->outline.names_levels) {
            below = extract64(entry, 9, 3);
        }
        if (below && below < level) {
            walk(reach, entry & ENTRY_ADDRESS, below, addr);
        } else {
            add_range(reach, addr, addr + (1ULL << shift) - 1, true);
        }
    }
}

static void reach_clear(Reach *reach)
{
    g_array_unref(reach->ways);
    g_array_unref(reach->outline.others);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Reach, reach_clear)

static bool reach_find(Reach *reach, Adversary *adv, Error **errp)
{
    IOMMUOutline *outline = &reach->outline;

    reach->ways = g_array_new(false, false, sizeof(Way));
    reach->steps_left = MAX_STEPS;
    outline->others = g_array_new(false, false, sizeof(Range));
    if (!adv) {
        return false;
    }

    reach->adv = adv;
    reach->iommu = adversary_iommu_at(adv, 0);
    if (!reach->iommu) {
        outline->bypassed = true;
        return true;
    }

    memory_region_get_iommu_class_nocheck(reach->iommu)->outline(reach->iommu,
                                                                 outline);
    ats_outline(adv, outline);
    if (outline->levels) {
        walk(reach, outline->root, outline->levels, 0);
    }
    for (unsigned int i = 0; i < outline->others->len; i++) {
        Range *range = &g_array_index(outline->others, Range, i);

        add_range(reach, range->lob, range->upb, false);
        if (!outline->levels && !outline->bypassed) {
            add_range(reach, range->lob, range->upb, true);
        }
    }
    if (reach->steps_left < 0) {
        error_setg(errp, "The device's tables are too large to list");
        return false;
    }
    return true;
}

/* Linux gives a passthrough domain a table of all memory on some IOMMUs. */
bool reach_is_translated(Adversary *adv)
{
    for (hwaddr addr = 16 * MiB; addr <= 128 * MiB; addr *= 2) {
        IOMMUInspection seen;

        observer_inspect(adv, addr, &seen);
        if (!seen.live.perm || observer_physical(&seen.live, addr) != addr) {
            return true;
        }
    }
    return false;
}

static bool is_shared(Adversary *adv)
{
    return object_dynamic_cast(OBJECT(adversary_iommu_at(adv, 0)),
                               TYPE_SHARED_REGION);
}

GArray *reach_live_pages(Adversary *adv, uint32_t page_size)
{
    GArray *pages = g_array_new(false, false, sizeof(uint64_t));
    g_auto(Reach) reach = {};

    reach_find(&reach, reach_is_translated(adv) && !is_shared(adv) ? adv : NULL,
               NULL);
    for (unsigned int i = 0; i < reach.ways->len; i++) {
        Way *way = &g_array_index(reach.ways, Way, i);

        for (hwaddr at = 0; way->flags & WAY_LIVE && at < way->length;
             at += page_size) {
            uint64_t address = way->address + at;

            if (observer_ram(way->physical + at, 1)) {
                g_array_append_val(pages, address);
            }
        }
    }
    return pages;
}

static void search_page(GArray *found, Way page, uint8_t byte, uint16_t least)
{
    const uint8_t *bytes = observer_ram(page.physical, page.length);
    size_t stride = MAX(least, 1);

    /* A run that is long enough holds one of these places. */
    for (size_t at = stride - 1; bytes && at < page.length; at += stride) {
        size_t first, end;

        if (stride == 1) {
            const uint8_t *next = memchr(bytes + at, byte, page.length - at);

            at = next ? next - bytes : page.length - 1;
        }
        if (bytes[at] != byte) {
            continue;
        }
        for (first = at; first && bytes[first - 1] == byte; first--) {
            continue;
        }
        for (end = at + 1; end < page.length && bytes[end] == byte; end++) {
            continue;
        }
        if (end - first >= least) {
            Way run = { page.address + first, page.physical + first,
                        end - first, page.flags };

            g_array_append_val(found, run);
        }
        at = end;
    }
}

static GArray *search(GArray *ways, ObserverRun *wanted, hwaddr page_size)
{
    GArray *found = g_array_new(false, false, sizeof(Way));

    for (unsigned int i = 0; i < ways->len; i++) {
        Way page = g_array_index(ways, Way, i);

        for (hwaddr left = page.length; left; left -= page.length) {
            page.length = MIN(left, page_size - page.address % page_size);
            if (!wanted->has_page || wanted->page == page.address / page_size) {
                search_page(found, page, wanted->byte, wanted->least);
            }
            page.address += page.length;
            page.physical += page.length;
        }
    }
    return found;
}

ObserverReach *qmp_observer_reach(const char *device, ObserverRun *holding,
                                  bool has_first, uint32_t first,
                                  bool has_pages, uint32_t pages,
                                  bool has_page_size, uint32_t page_size,
                                  Error **errp)
{
    g_auto(Reach) reach = {};
    g_autoptr(GArray) ways = NULL;
    ObserverReach *result;

    if (!reach_find(&reach, adversary_find(device, errp), errp) ||
        !observer_page_size(has_page_size, page_size, &page_size, errp)) {
        return NULL;
    }
    if (pages) {
        hwaddr start = (hwaddr)first * page_size;
        hwaddr length = (hwaddr)pages * page_size;

        g_array_set_size(reach.ways, 0);
        add_way(&reach, (Way) {
            start, start, length, IOMMU_RW | WAY_LIVE
        });
    }
    ways = holding ? search(reach.ways, holding, page_size) :
                     g_array_ref(reach.ways);

    result = g_new0(ObserverReach, 1);
    result->bypassed = reach.outline.bypassed;
    result->clock = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    result->ways = g_base64_encode((guchar *)ways->data,
                                   ways->len * sizeof(Way));
    return result;
}

void qmp_adversary_warm(const char *device, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    g_auto(Reach) reach = {};

    if (!reach_find(&reach, adv, errp)) {
        return;
    }
    for (unsigned int i = 0; i < reach.ways->len; i++) {
        Way *way = &g_array_index(reach.ways, Way, i);

        for (hwaddr at = 0; way->flags & WAY_LIVE && at < way->length;
             at += PAGE) {
            observer_warm(adv, way->address + at, way->flags & IOMMU_RW);
        }
    }
}
