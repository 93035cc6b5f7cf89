/*
 * An IOMMU's commands that nobody has waited for yet
 *
 * Hardware may take any time over a command.  So here it takes until the guest
 * could know that it is done, by reading the status that a later wait wrote.
 * That status is written at once, so a correct guest runs as it would anyway.
 *
 * Hardware does get done, though, and a guest that never waits has to live
 * long enough to be judged.  So the commands also take effect before any DMA
 * but the adversary's, and after a millisecond.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "exec/cputlb.h"
#include "exec/target_page.h"
#include "hw/core/cpu.h"
#include "system/address-spaces.h"
#include "adversary.h"

#define MAX_ITEMS 256
#define LONGEST SCALE_MS

/* A command, or without @run a wait */
typedef struct Item {
    BacklogRun *run;
    void *iommu;
    hwaddr status;
    size_t len;
    uint64_t bytes[4];
} Item;

hwaddr backlog_polled = HWADDR_MAX;
bool backlog_held;

static Item items[MAX_ITEMS];
static unsigned int count;
static int64_t latest;

static void finish_first(unsigned int some)
{
    static bool busy; /* a change of address space makes devices translate */

    if (busy) {
        return;
    }
    busy = true;
    for (unsigned int i = 0; i < some; i++) {
        if (items[i].run) {
            items[i].run(items[i].iommu, items[i].bytes);
        }
    }
    memmove(items, items + some, (count - some) * sizeof(Item));
    qatomic_set(&count, count - some);
    busy = false;
}

void backlog_finish(void)
{
    finish_first(count);
}

static Item *append(Item item)
{
    if (count == MAX_ITEMS) {
        finish_first(MAX_ITEMS / 2);
    }
    items[count] = item;
    qatomic_set(&count, count + 1);
    return &items[count - 1];
}

void backlog_add(BacklogRun *run, void *iommu, const void *command, size_t len)
{
    assert(len <= sizeof(items->bytes));
    memcpy(append((Item) { run, iommu })->bytes, command, len);
    latest = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
}

static uint64_t status_of(const Item *wait)
{
    uint64_t value = 0;

    address_space_read(&address_space_memory, wait->status,
                       MEMTXATTRS_UNSPECIFIED, &value, wait->len);
    return value;
}

void backlog_awaited_at(hwaddr status, size_t len)
{
    Item *wait;

    if (current_cpu && (status & TARGET_PAGE_MASK) != backlog_polled) {
        backlog_polled = status & TARGET_PAGE_MASK;
        tlb_flush_all_cpus_synced(current_cpu);
    } else if (current_cpu) {
        wait = append((Item) { .status = status, .len = len });
        wait->bytes[0] = status_of(wait);
        return;
    }
    /* No load would be noticed until the CPUs have flushed their TLBs. */
    backlog_finish();
}

void backlog_load(hwaddr address, size_t len)
{
    if (qatomic_read(&count)) {
        BQL_LOCK_GUARD();

        for (unsigned int i = count; i--;) {
            const Item *wait = &items[i];

            if (!wait->run &&
                ranges_overlap(address, len, wait->status, wait->len) &&
                status_of(wait) == wait->bytes[0]) {
                finish_first(i + 1);
                return;
            }
        }
    }
}

void backlog_before_dma(void)
{
    if (qatomic_read(&count)) {
        BQL_LOCK_GUARD();

        finish_first(backlog_held ? 0 : count);
    }
}

void backlog_expire(void)
{
    if (count && qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - latest > LONGEST) {
        backlog_finish();
    }
}
