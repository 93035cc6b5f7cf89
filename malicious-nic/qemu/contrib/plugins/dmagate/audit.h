/*
 * Watches one CPU's accesses to the memory that one device can reach
 *
 * machine/plugins.py mirrors struct Shared, and docs/audit.md has the rules.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef DMAGATE_AUDIT_H
#define DMAGATE_AUDIT_H

#include "shared.h"

#define PAGE_SHIFT 12
#define PAGE_BYTES (1 << PAGE_SHIFT)
#define MAX_PAGES (5 << 18) /* physical addresses below 5 GiB */
#define MAX_SITES 0x7fff
#define MAX_EVENTS (1 << 18)

/* What a function that works on its caller's memory does there */
enum { HELPER_COPIES = 1, HELPER_CLEARS, HELPER_SUMS };

/* An instruction, or the call of a helper */
typedef struct Site {
    uint64_t pc;
    uint64_t saw_news;    /* has been the first to read what the device wrote */
    uint64_t saw_data;    /* has read what the device wrote, first or not */
    uint64_t saw_nothing; /* has read bytes that the device had not written */
    uint64_t updates;     /* changes memory in place, and keeps no value */
} Site;

enum { DOUBLE_READ, POINTER_EXPOSED, POINTER_TRUSTED, LOAN };

/* Why the device could reach some bytes.  With no WAY_ bit, it could not. */
enum {
    WAY_INSIDE = 1,     /* they lie in a buffer that is mapped */
    WAY_UNBOUNDED = 2,  /* on the page of one whose ends are not known */
    WAY_BESIDE = 4,     /* on the page of one, and outside it */
    WAY_LATE = 8,       /* the unmap has returned, and the IOTLB lags */
    WAYS = 15,
    IS_WRITABLE = 16,
    IS_DATA = 32,       /* the device wrote them */
    IS_SHARED_INFO = 64,
    IS_AT_MAP = 128,    /* they were there when the page was mapped */
    IS_AT_ONCE = 256,   /* just read elsewhere, with no call or return since */
};

/* A double read has the lender and flags of the earlier access. */
typedef struct Event {
    uint16_t kind;
    uint16_t size;
    uint16_t site, earlier_site;
    uint64_t address; /* physical, in coherent memory; else zero */
    uint32_t lender;  /* the site that mapped the page, or zero */
    uint32_t flags;
    uint64_t count;
} Event;

enum { REACH_READ = 1, REACH_WRITE = 2, REACH_LIVE = 4 };

typedef struct Shared {
    uint64_t state;
    /* From the harness */
    uint64_t root, levels, domain;
    uint64_t pool, pool_size; /* of a confidential guest, which has no tables */
    Entries alloc, free, map, unmap;
    Entries map_page, map_phys; /* those of map that say where a buffer ends */
    Ranges helpers;
    Ranges builders;        /* functions that set up an skb_shared_info */
    /* To the harness */
    uint64_t overflowed;
    uint64_t accesses;      /* by the CPU, to memory in the device's reach */
    uint64_t late_unmaps;   /* returned before their invalidation */
    uint64_t nr_sites, nr_events;
    Site sites[MAX_SITES];
    Event events[MAX_EVENTS];
    uint8_t reach[MAX_PAGES];
} Shared;

typedef struct Table Table;

/* One page of a live mapping */
typedef struct Loan {
    uint64_t iova;
    uint16_t first, end; /* the buffer's part of the page; 0, 0 if unknown */
    uint16_t lender;
    bool writable;
} Loan;

/* The last access to a byte, and how the device could reach it then */
typedef struct Mark {
    uint16_t site, lender, flags;
} Mark;

/* A physical page that the device or the IOMMU has had to do with */
typedef struct Page {
    uint32_t readers, writers; /* mappings, live or not yet invalidated */
    uint32_t live, late;
    bool coherent;
    Table *table;
    GArray *loans;
    Loan last_ended;
    Mark *marks;
} Page;

/* Each file calls only those before it.  audit.c comes last. */

/* events.c: what the harness is told */
extern Shared *shared;

void events_start(void);
uint16_t site_at(uint64_t pc);
void count_event(Event event);
uint16_t count_loan(const Loan *loan, uint64_t caller);

/* callers.c: on whose behalf the kernel runs */
typedef void ShareFunc(uint64_t physical, uint64_t size, bool begins);

/* @share is told of a confidential guest's coherent memory. */
void callers_start(void (*unmap_returned)(void), ShareFunc *share);
void callers_instrument(struct qemu_plugin_insn *insn, uint8_t opcode);
uint64_t callers_calls_so_far(void);
uint64_t callers_of_helper(void);
uint64_t callers_of_last_map(void);
bool callers_allocating_coherent(void);
uint64_t callers_lending(Loan *loan);

/* reach.c: what the device can reach */
extern Page *pages[MAX_PAGES];

/* Is told when the device gains a right to a page */
typedef void ReachFunc(uint64_t pfn, bool readable, bool writable);

void reach_start(ReachFunc *now_in_reach);
void reach_share(uint64_t physical, uint64_t size, bool begins);
void reach_table_written(Table *table, unsigned int offset, unsigned int size);
void reach_invalidated(uint64_t first, uint64_t last);
void reach_now_late(void);
Mark reach_way_to(const Page *page, unsigned int offset, bool to_write);

#endif
