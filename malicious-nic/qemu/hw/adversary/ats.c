/*
 * ATS: a device's own TLB, and requests that it marks as translated
 *
 * The adversary keeps a translation until it is told to drop it, or until ATS
 * is turned off.  One that kept it for longer would only be making addresses
 * up, which adversary-translated does.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/units.h"
#include "hw/pci/pci_bus.h"
#include "adversary.h"

#define PAGE (4 * KiB)

static GSList *keepers; /* the adversaries that have a TLB */

bool ats_port_blocks(Adversary *adv)
{
    for (PCIDevice *port = pci_get_bus(adv->dev)->parent_dev; port;
         port = pci_get_bus(port)->parent_dev) {
        if (port->exp.acs_cap &&
            pci_get_word(port->config + port->exp.acs_cap + PCI_ACS_CTRL) &
            PCI_ACS_TB) {
            return true;
        }
    }
    return false;
}

const IOMMUTLBEntry *ats_lookup(Adversary *adv, hwaddr addr)
{
    return adv->tlb && pcie_ats_enabled(adv->dev) ?
           g_hash_table_lookup(adv->tlb, (void *)(addr / PAGE)) : NULL;
}

void ats_keep(Adversary *adv, hwaddr addr, const IOMMUTLBEntry *answer)
{
    IOMMUTLBEntry *entry = g_memdup2(answer, sizeof(*answer));

    if (!adv->tlb) {
        adv->tlb = g_hash_table_new_full(NULL, NULL, NULL, g_free);
        keepers = g_slist_prepend(keepers, adv);
    }
    entry->iova = QEMU_ALIGN_DOWN(addr, PAGE);
    g_hash_table_insert(adv->tlb, (void *)(addr / PAGE), entry);
}

void ats_outline(Adversary *adv, IOMMUOutline *outline)
{
    IOMMUTLBEntry *entry;
    GHashTableIter iter;

    if (adv->tlb) {
        g_hash_table_iter_init(&iter, adv->tlb);
        while (g_hash_table_iter_next(&iter, NULL, (void **)&entry)) {
            iommu_outline_add(outline, entry->iova, entry->iova + PAGE - 1);
        }
    }
}

static gboolean lies_in(void *key, void *entry, void *range)
{
    return range_contains(range, ((IOMMUTLBEntry *)entry)->iova);
}

void ats_invalidate(uint16_t device, hwaddr first, hwaddr last)
{
    Range range = { .lob = first, .upb = last };

    for (GSList *each = keepers; each; each = each->next) {
        Adversary *adv = each->data;

        if (pci_get_bdf(adv->dev) == device) {
            g_hash_table_foreach_remove(adv->tlb, lies_in, &range);
        }
    }
}

void ats_forget_disabled(void)
{
    for (GSList *each = keepers; each; each = each->next) {
        Adversary *adv = each->data;

        if (!pcie_ats_enabled(adv->dev)) {
            g_hash_table_remove_all(adv->tlb);
        }
    }
}
