/*
 * The monitor's rule for a device's context, PASID or device-table entry
 *
 * An IOMMU may fetch an entry between any two of the CPU's stores.  So a kernel
 * fills an entry before it makes it live, and changes a live one by one store,
 * which it follows with an invalidation.  A live state that is overwritten at
 * once, on the way from or to another live one, is one that nobody meant.
 *
 * VT-d fetches only 128 bits at a time, and the root of a PASID entry's first
 * stage lies beyond those that say that it is present.  That root has to stay
 * until the invalidation.  Linux's account of this is its commit "iommu/vt-d:
 * Clear Present bit before tearing down PASID entry".
 *
 * Any command counts as the invalidation here.  walks.c asks for the right one.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "exec/cputlb.h"
#include "exec/target_page.h"
#include "hw/core/cpu.h"
#include "loans.h"

#define MAX_ENTRIES 8
#define WORDS 3 /* no later one says where a device's DMA goes */
#define FAR_WORD 2
/* A new entry needs no invalidation, so one that lasts this long is meant. */
#define AT_ONCE (5 * SCALE_MS)

#define POINTER MAKE_64BIT_MASK(12, 40)
#define DTE_VALID BIT_ULL(0)
#define DTE_TRANSLATION_VALID BIT_ULL(1)
#define DTE_RIGHTS MAKE_64BIT_MASK(61, 2)

static const struct {
    ObserverBreachKind breach;
    uint64_t fields[WORDS]; /* the root, its format and the domain's ID */
} formats[] = {
    [ENTRY_CONTEXT] = {
        OBSERVER_BREACH_KIND_TORN_CONTEXT, { POINTER | 0xc, 0xffff07 }
    },
    [ENTRY_SCALABLE_CONTEXT] = {
        OBSERVER_BREACH_KIND_TORN_CONTEXT, { POINTER | 0xe00, 0xfffff }
    },
    [ENTRY_PASID] = {
        OBSERVER_BREACH_KIND_TORN_PASID,
        { POINTER | 0x1dc, 0xffff, POINTER | 0xc }
    },
    [ENTRY_DEVICE_TABLE] = {
        OBSERVER_BREACH_KIND_TORN_DEVICE,
        { POINTER | DTE_RIGHTS | 0xe03, 0xffff }
    },
};

typedef struct State {
    uint64_t fields[WORDS];
    bool live; /* it lets the device's DMA through */
} State;

typedef struct Entry {
    Borrower *borrower; /* NULL if this place is free */
    EntryKind kind;
    hwaddr address;
    State state;
    /* These three last only until the next command. */
    int64_t since;   /* the store that made the state, or 0 */
    bool after_live; /* the state before it was live */
    bool withdrawn;  /* it was live, and is not */
} Entry;

static Entry entries[MAX_ENTRIES];

/* The latest store to a page with an entry, until its effect has been seen */
static Call store;
static CPUState *storing;
static uint64_t store_pc;

static State state_of(const Entry *entry)
{
    const uint64_t *fields = formats[entry->kind].fields;
    State state = {};

    for (int i = 0; i < WORDS && fields[i]; i++) {
        const uint8_t *bytes = observer_ram(entry->address + 8 * i, 8);
        uint64_t word = bytes ? ldq_le_p(bytes) : 0;

        state.fields[i] = word & fields[i];
        if (!i && entry->kind != ENTRY_DEVICE_TABLE) {
            state.live = word & 1;
        } else if (!i) { /* without its valid bit, all passes */
            state.live = !(word & DTE_VALID) ||
                         (word & DTE_TRANSLATION_VALID && word & DTE_RIGHTS);
        }
    }
    return state;
}

static bool is_torn(const Entry *entry, const State *next)
{
    if (entry->withdrawn) {
        return next->fields[FAR_WORD] != entry->state.fields[FAR_WORD];
    }
    return entry->state.live && (entry->after_live || next->live) &&
           entry->since && store.clock - entry->since < AT_ONCE;
}

static void report(const Entry *entry)
{
    ObserverFunction function = { .address = store_pc };

    store.function = &function;
    store.borrower = entry->borrower;
    breach_add(storing, formats[entry->kind].breach, &store, NULL,
               entry->address, OBSERVER_PROOF_NONE);
    store.function = NULL;
}

/* Its table may be freed once the context no longer leads there. */
static void forget_pasid_entry(const Borrower *borrower)
{
    for (Entry *each = entries; each < entries + MAX_ENTRIES; each++) {
        if (each->borrower == borrower && each->kind == ENTRY_PASID) {
            each->borrower = NULL;
        }
    }
}

static void look_at(Entry *entry)
{
    State next = state_of(entry);

    if (next.live == entry->state.live &&
        !memcmp(next.fields, entry->state.fields, sizeof(next.fields))) {
        return;
    }
    if (is_torn(entry, &next)) {
        report(entry);
    }
    entry->since = store.clock;
    entry->after_live = entry->state.live;
    entry->withdrawn = !next.live && (entry->withdrawn || entry->state.live);
    entry->state = next;
    if (entry->kind == ENTRY_SCALABLE_CONTEXT) {
        forget_pasid_entry(entry->borrower);
    }
}

static void look(void)
{
    for (Entry *each = entries; storing && each < entries + MAX_ENTRIES;
         each++) {
        if (each->borrower) {
            look_at(each);
        }
    }
    storing = NULL;
}

bool entries_in_page(hwaddr page)
{
    for (Entry *each = entries; each < entries + MAX_ENTRIES; each++) {
        if (each->borrower && (each->address & TARGET_PAGE_MASK) == page) {
            return true;
        }
    }
    return false;
}

void entries_store(CPUState *cpu)
{
    const Convention *convention = guest_convention();

    BQL_LOCK_GUARD();
    look();
    storing = cpu;
    store_pc = cpu->cc->get_pc(cpu); /* its block's, and so in its function */
    store = (Call) {
        .clock = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL),
        .sp = guest_register(cpu, convention->stack_pointer),
    };
    convention->save_stack(cpu, &store);
}

void entries_settle(void)
{
    look();
    for (Entry *each = entries; each < entries + MAX_ENTRIES; each++) {
        each->since = 0;
        each->withdrawn = false;
    }
}

/* A store that came before this was not seen, so the states begin anew. */
static void flush_tlb(CPUState *cpu, run_on_cpu_data data)
{
    Entry *entry = data.host_ptr;

    tlb_flush(cpu);
    *entry = (Entry) {
        entry->borrower, entry->kind, entry->address, state_of(entry)
    };
}

void entries_watch(uint16_t device, EntryKind kind, hwaddr address)
{
    Borrower *borrower;
    Entry *place = NULL;
    CPUState *cpu;

    for (Entry *each = entries; each < entries + MAX_ENTRIES; each++) {
        if (each->borrower && each->address == address) {
            return;
        }
        place = each->borrower ? place : each;
    }
    borrower = borrower_with_id(device);
    if (!borrower || !place) {
        return;
    }
    if (kind == ENTRY_PASID) {
        forget_pasid_entry(borrower);
    }
    *place = (Entry) { borrower, kind, address };
    place->state = state_of(place);
    CPU_FOREACH(cpu) {
        async_run_on_cpu(cpu, flush_tlb, RUN_ON_CPU_HOST_PTR(place));
    }
}
