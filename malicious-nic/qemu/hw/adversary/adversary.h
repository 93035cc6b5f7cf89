/*
 * An adversary that rides on any PCI device model
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_ADVERSARY_H
#define HW_ADVERSARY_H

#include "hw/adversary/iommu.h"
#include "hw/pci/pci_device.h"
#include "qapi/qapi-types-adversary.h"
#include "system/dma.h"

#define ADVERSARY_LEDGER_SIZE 4096

/* What stands for the IOMMU of a confidential guest.  It has no tables. */
#define TYPE_SHARED_REGION "shared-only-region"

typedef struct Race Race;

/* Everything here is protected by the BQL. */
typedef struct Adversary {
    DMATap tap;
    PCIDevice *dev;
    Race *race;
    GHashTable *pages; /* the numbers of those that the model has accessed */
    GHashTable *tlb;   /* by page number, what it has kept by ATS */
    bool has_lied;     /* it was told to write, since its driver last went */
    uint64_t accesses;
    AdversaryAccess ledger[ADVERSARY_LEDGER_SIZE];
} Adversary;

static inline uint64_t observer_physical(const IOMMUTLBEntry *entry,
                                         hwaddr addr)
{
    return (entry->translated_addr & ~entry->addr_mask) |
           (addr & entry->addr_mask);
}

/* Each file calls only those before it.  ledger.c comes last. */

/* clock.c: the guest's clock */

/* Move it on while it is held.  No timer runs. */
void clock_advance(int64_t nanoseconds);

/* backlog.c: the IOMMU's commands that nobody has waited for */

extern bool backlog_held; /* while the adversary makes an access */

/* Let them take effect if hardware would long have been done. */
void backlog_expire(void);

/* ats.c: the device's own TLB */

/* Whether a port on the way to the IOMMU refuses translated requests */
bool ats_port_blocks(Adversary *adv);

const IOMMUTLBEntry *ats_lookup(Adversary *adv, hwaddr addr);
void ats_keep(Adversary *adv, hwaddr addr, const IOMMUTLBEntry *answer);
void ats_outline(Adversary *adv, IOMMUOutline *outline);
void ats_forget_disabled(void);

/* walks.c: the tables that the IOMMU may have cached the way to */

typedef struct WalkedTable {
    hwaddr table;
    hwaddr first, last; /* the I/O addresses that it is for */
    int domain;
    uint16_t device;
    bool root;
    bool told, freed; /* it was reported as stale, or as freed */
    uint64_t mark;
} WalkedTable;

/* One for @address that no walk has passed since walks_mark() */
void walks_mark(void);
WalkedTable *walks_missed(uint16_t device, hwaddr address);

/* Without the BQL, the answer is only a hint. */
WalkedTable *walks_table_in(hwaddr first, hwaddr length);

/* adversary.c: accesses under the device's identity */

/* NULL if the address is not translated.  The BQL keeps the region alive. */
IOMMUMemoryRegion *adversary_iommu_at(Adversary *adv, hwaddr addr);

/* With the device's own TLB, which comes before the IOTLB */
void adversary_inspect(Adversary *adv, IOMMUMemoryRegion *iommu, hwaddr addr,
                       IOMMUInspection *seen);

/* If ATS is on, ask for a translation and keep it.  Returns what is kept. */
const IOMMUTLBEntry *adversary_ask(Adversary *adv, hwaddr addr);

PCIDevice *adversary_device(const char *id, Error **errp);
Adversary *adversary_find(const char *id, Error **errp);
/* Without @adv, @addr is physical. */
AdversaryResult *adversary_read_result(Adversary *adv, hwaddr addr,
                                       uint32_t len, Error **errp);
bool adversary_read(Adversary *adv, hwaddr addr, void *buf, size_t len);
bool adversary_write(Adversary *adv, hwaddr addr, const void *buf, size_t len);

/* observer.c: what the IOMMU would do */

/* Take a command's optional page size. */
bool observer_page_size(bool given, uint32_t value, uint32_t *size,
                        Error **errp);

void observer_inspect(Adversary *adv, hwaddr addr, IOMMUInspection *seen);

/* Put an address that is mapped with these rights into the IOTLB. */
void observer_warm(Adversary *adv, hwaddr addr, IOMMUAccessFlags rights);

/* From here on observer_ram() remembers where the RAM is. */
void observer_start(void);

/* Where an access to @addr would land, and whether only the IOTLB says so. */
bool observer_resolve(Adversary *adv, hwaddr addr, uint64_t *physical,
                      bool *only_cached);

/* Whether an address that the device has used has left the IOTLB since. */
bool observer_was_invalidated(Adversary *adv, hwaddr addr);

/* race.c: a write that is repeated */

/* Tell the race, if there is one, of a write by the device model. */
void race_notice(Adversary *adv, hwaddr addr, hwaddr len);

/* reach.c: all that the IOMMU translates */

/* False if the device's addresses are physical, by any means */
bool reach_is_translated(Adversary *adv);

/* The I/O address of each page of RAM that the tables hold for the device */
GArray *reach_live_pages(Adversary *adv, uint32_t page_size);

#endif
