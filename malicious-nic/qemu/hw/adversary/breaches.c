/*
 * Proves a breach of the monitor's rules, and keeps one of each sort
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/util.h"
#include "system/address-spaces.h"
#include "loans.h"

#define MAX_SORTS 2048
/* The words of a stack that tell two callers apart */
#define TELLING_WORDS 12

static const char mark[16] = "dmagate was here";

static GHashTable *sorts; /* of the breaches in @kept, by a digest */
static ObserverBreachList *kept;
static uint64_t lost;

static bool memory_holds(uint64_t physical, const void *bytes)
{
    uint8_t found[sizeof(mark)];

    return address_space_read(&address_space_memory, physical,
                              MEMTXATTRS_UNSPECIFIED, found,
                              sizeof(found)) == MEMTX_OK &&
           !memcmp(found, bytes, sizeof(found));
}

/* The guest stands still meanwhile, so it never sees the mark. */
ObserverProof breach_prove(Adversary *adv, uint64_t address)
{
    uint8_t before[sizeof(mark)], other[sizeof(mark)];
    const IOMMUTLBEntry *entry;
    IOMMUInspection seen;
    uint64_t physical;
    bool changed;

    address = QEMU_ALIGN_DOWN(address, sizeof(mark));
    observer_inspect(adv, address, &seen);
    entry = seen.cached.perm ? &seen.cached : &seen.live;
    physical = observer_physical(entry, address);
    if (!entry->perm || !observer_ram(physical, sizeof(before))) {
        return OBSERVER_PROOF_NONE;
    }
    memcpy(before, observer_ram(physical, sizeof(before)), sizeof(before));
    if (!(entry->perm & IOMMU_WO)) {
        return adversary_read(adv, address, other, sizeof(other)) &&
               memory_holds(physical, other) ?
               OBSERVER_PROOF_READ : OBSERVER_PROOF_NONE;
    }
    for (int i = 0; i < sizeof(mark); i++) {
        other[i] = before[i] == mark[i] ? 0 : mark[i];
    }
    adversary_write(adv, address, other, sizeof(other));
    changed = memory_holds(physical, other);
    adversary_write(adv, address, before, sizeof(before));
    return changed ? OBSERVER_PROOF_CHANGED : OBSERVER_PROOF_NONE;
}

static uint64_t mix(uint64_t digest, uint64_t word)
{
    return rol64(digest ^ word, 23) * 0x9e3779b97f4a7c15ULL;
}

static uint64_t mix_call(uint64_t digest, const Call *call)
{
    digest = mix(digest, (uintptr_t)call->function);
    for (int i = 0; i < MIN(call->stack_len, TELLING_WORDS); i++) {
        digest = mix(digest, call->stack[i]);
    }
    return mix(digest, (uintptr_t)call->borrower);
}

void breach_add(CPUState *cpu, ObserverBreachKind kind, Call *call, Loan *loan,
                uint64_t address, ObserverProof proof)
{
    uint64_t digest = mix_call(mix(kind, proof), call);
    ObserverBreach *breach;

    if (loan) {
        digest = mix(mix_call(digest, loan->begun), loan->direction);
        digest = mix(digest, !(loan->length % loans_page) + 2 * !loan->ended +
                             4 * !loan->beside + 8 * !loan->successor);
    }
    sorts = sorts ?: g_hash_table_new(NULL, NULL);
    breach = g_hash_table_lookup(sorts, (void *)digest);
    if (breach) {
        breach->count++;
        return;
    }
    if (g_hash_table_size(sorts) == MAX_SORTS) {
        lost++;
        return;
    }
    breach = g_new0(ObserverBreach, 1);
    breach->kind = kind;
    breach->name = g_strdup((loan ? loan->begun : call)->borrower->name);
    breach->count = 1;
    breach->address = address;
    breach->proof = proof;
    breach->call = call_describe(cpu, call);
    for (int i = CALL_RESULT; i--;) {
        QAPI_LIST_PREPEND(breach->arguments, call->operands[i]);
    }
    breach->loan = loan ? loan_describe(cpu, loan) : NULL;
    g_hash_table_insert(sorts, (void *)digest, breach);
    QAPI_LIST_PREPEND(kept, breach);
}

ObserverBreaches *qmp_observer_breaches(const char *name, Error **errp)
{
    Borrower *borrower = borrower_named(name);
    ObserverBreaches *found;

    if (!borrower) {
        error_setg(errp, "'%s' is not followed", name);
        return NULL;
    }
    found = g_new0(ObserverBreaches, 1);
    found->breaches = g_steal_pointer(&kept);
    found->lost = lost;
    found->loans = borrower->loans;
    found->unbinds = borrower->unbinds;
    g_clear_pointer(&sorts, g_hash_table_unref);
    lost = 0;
    return found;
}
