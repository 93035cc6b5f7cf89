/*
 * What makes an IOMMU's model as unforgiving as its specification
 *
 * A device is named by its requester ID.  The BQL protects all of this.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_ADVERSARY_IOMMU_H
#define HW_ADVERSARY_IOMMU_H

#include "exec/hwaddr.h"

/* observer.c: NULL unless all of it is RAM.  The BQL keeps it there. */
const uint8_t *observer_ram(hwaddr physical, hwaddr length);

/* backlog.c: a command takes effect only once it has been waited for */

typedef void BacklogRun(void *iommu, void *command);

/* @command has at most 32 bytes. */
void backlog_add(BacklogRun *run, void *iommu, const void *command, size_t len);

/* The commands so far are done when a CPU reads what is now at @status. */
void backlog_awaited_at(hwaddr status, size_t len);

void backlog_finish(void);

/* A device is about to use the IOMMU. */
void backlog_before_dma(void);

/* The page of the latest status, and what to call before a CPU loads from it */
extern hwaddr backlog_polled;
void backlog_load(hwaddr address, size_t len);

/* walks.c: the tables that the IOMMU may have cached the way to */

#define WALKS_ANY (-1)

/* Begin a walk.  The first table that is passed then is the device's root. */
void walks_begin(uint16_t device, int domain);

/* @table translates the low @bits of addresses that are like @address. */
void walks_pass(hwaddr table, hwaddr address, int bits);

/* An invalidation of context, PASID, device-table or stream entries */
void walks_drop_roots(int domain, int first_device, int last_device);

/* One of translations that is not for leaves alone */
void walks_drop_tables(int domain, hwaddr first, hwaddr last);

/* entries.c: a device's entry is never left half written */

typedef enum EntryKind {
    ENTRY_CONTEXT,
    ENTRY_SCALABLE_CONTEXT,
    ENTRY_PASID,
    ENTRY_DEVICE_TABLE,
} EntryKind;

/* The observer has found one of a device's entries, by way of no cache. */
void entries_watch(uint16_t device, EntryKind kind, hwaddr address);

/* Whether a page has one, and what to call before a CPU stores to that page */
bool entries_in_page(hwaddr page);
void entries_store(CPUState *cpu);

/* The guest has given the IOMMU a command. */
void entries_settle(void);

/* ats.c: a device's own TLB */

void ats_invalidate(uint16_t device, hwaddr first, hwaddr last);

#endif
