/*
 * The monitor's rules for the IOMMU's own tables
 *
 * An IOMMU that has cached the way to a table goes on reading it, even when
 * the page has a new owner.  Whatever that one writes there becomes a mapping.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "loans.h"

void tables_inspect(CPUState *cpu, Call *call, Loan *loan, uint64_t address,
                    IOMMUInspection *seen)
{
    Adversary *adv = call->borrower->adv;
    WalkedTable *missed;

    walks_mark();
    observer_inspect(adv, address, seen);
    missed = walks_missed(pci_get_bdf(adv->dev), address);
    if (missed && seen->format) {
        missed->told = true;
        breach_add(cpu, missed->root ? OBSERVER_BREACH_KIND_STALE_ROOT :
                                       OBSERVER_BREACH_KIND_STALE_TABLE,
                   call, loan, address, OBSERVER_PROOF_NONE);
    }
}

WalkedTable *tables_in_pages(uint64_t page, uint64_t count)
{
    uint64_t physical = pages_physical(page);

    return physical == UINT64_MAX ? NULL :
           walks_table_in(physical, count * loans_page);
}

void tables_freed(CPUState *cpu, Call *call, WalkedTable *table, bool in_map)
{
    table->freed = true;
    call->borrower = borrower_with_id(table->device);
    if (call->borrower) {
        breach_add(cpu, table->root ? OBSERVER_BREACH_KIND_FREED_ROOT :
                        in_map ? OBSERVER_BREACH_KIND_REPLACED_TABLE :
                                 OBSERVER_BREACH_KIND_FREED_TABLE,
                   call, NULL, table->first, OBSERVER_PROOF_NONE);
    }
}
