/*
 * Follows what a device can reach, by watching the CPU write VT-d's tables
 *
 * A mapping that has left the tables counts until the IOTLB is invalidated,
 * whether or not the model has cached it: a hostile device would have.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "audit.h"

#define ENTRIES 512
#define PTE_READ 1
#define PTE_WRITE 2
#define PTE_HUGE 0x80
#define PTE_ADDRESS 0xffffffffff000ULL
#define PTE_MEANING (PTE_ADDRESS | PTE_HUGE | PTE_READ | PTE_WRITE)

struct Table {
    uint64_t physical, iova;
    int level;
    uint64_t entries[ENTRIES];
};

typedef struct Mapping {
    uint64_t iova, size, pte;
    bool late;
} Mapping;

static GArray *stale;
static ReachFunc *on_reach;
Page *pages[MAX_PAGES];

static Page *page_at(uint64_t pfn)
{
    static Page beyond;

    if (pfn >= MAX_PAGES) {
        shared->overflowed = true;
        return &beyond;
    }
    if (!pages[pfn]) {
        pages[pfn] = g_new0(Page, 1);
    }
    return pages[pfn];
}

static void begin_loan(Page *page, uint64_t iova, bool writable)
{
    Loan loan = { .iova = iova, .writable = writable };
    uint64_t caller = callers_lending(&loan);

    loan.lender = count_loan(&loan, caller);
    if (!page->loans) {
        page->loans = g_array_new(false, false, sizeof(Loan));
    }
    g_array_append_val(page->loans, loan);
}

static void end_loan(Page *page, uint64_t iova)
{
    for (unsigned int i = page->loans->len; i--;) {
        if (g_array_index(page->loans, Loan, i).iova == iova) {
            page->last_ended = g_array_index(page->loans, Loan, i);
            g_array_remove_index(page->loans, i);
        }
    }
}

static Mark way_by(const Loan *loan, uint16_t way)
{
    return (Mark) { .lender = loan->lender,
                    .flags = way | (loan->writable ? IS_WRITABLE : 0) };
}

/* Of several ways the most direct, which would remain without the others */
Mark reach_way_to(const Page *page, unsigned int offset, bool to_write)
{
    Mark way = { };

    if (!(to_write ? page->writers : page->readers)) {
        return way;
    }
    for (unsigned int i = 0; page->loans && i < page->loans->len; i++) {
        const Loan *loan = &g_array_index(page->loans, Loan, i);

        if (to_write && !loan->writable) {
            continue;
        }
        if (loan->first <= offset && offset < loan->end) {
            return way_by(loan, WAY_INSIDE);
        }
        if (!loan->end) {
            way = way_by(loan, WAY_UNBOUNDED);
        } else if (!(way.flags & WAY_UNBOUNDED)) {
            way = way_by(loan, WAY_BESIDE);
        }
    }
    if (way.flags) {
        return way;
    }
    /* If it is not late, an unmap is under way. */
    return page->late ? (Mark) { .flags = WAY_LATE } :
                        way_by(&page->last_ended, WAY_BESIDE);
}

static void count_late(const Mapping *mapping, int late)
{
    uint64_t first = (mapping->pte & PTE_ADDRESS) >> PAGE_SHIFT;

    for (uint64_t i = 0; i < mapping->size >> PAGE_SHIFT; i++) {
        page_at(first + i)->late += late;
    }
}

/* No unmap is under way, so what is stale now has outlived its own. */
void reach_now_late(void)
{
    for (unsigned int i = 0; i < stale->len; i++) {
        Mapping *mapping = &g_array_index(stale, Mapping, i);

        if (!mapping->late) {
            mapping->late = true;
            count_late(mapping, 1);
            shared->late_unmaps++;
        }
    }
}

static void count_mapping(const Mapping *mapping, int usable, int live)
{
    uint64_t first = (mapping->pte & PTE_ADDRESS) >> PAGE_SHIFT;
    bool coherent = usable > 0 && callers_allocating_coherent();

    for (uint64_t i = 0; i < mapping->size >> PAGE_SHIFT; i++) {
        uint64_t pfn = first + i;
        Page *page = page_at(pfn);
        bool new_reader = !page->readers, new_writer = !page->writers;

        if (usable > 0 && !page->live) {
            page->coherent = coherent;
        }
        page->readers += mapping->pte & PTE_READ ? usable : 0;
        page->writers += mapping->pte & PTE_WRITE ? usable : 0;
        page->live += live;
        if (pfn >= MAX_PAGES) {
            continue;
        }
        if (live > 0) {
            begin_loan(page, mapping->iova + i * PAGE_BYTES,
                       mapping->pte & PTE_WRITE);
        } else if (live < 0) {
            end_loan(page, mapping->iova + i * PAGE_BYTES);
        }
        shared->reach[pfn] = (page->readers ? REACH_READ : 0) |
                             (page->writers ? REACH_WRITE : 0) |
                             (page->live ? REACH_LIVE : 0);
        new_reader &= page->readers > 0;
        new_writer &= page->writers > 0;
        if (new_reader || new_writer) {
            on_reach(pfn, new_reader, new_writer);
        }
    }
}

static void set_entry(Table *table, unsigned int index, uint64_t pte);

static void load_entries(Table *table, unsigned int first, unsigned int count)
{
    g_autoptr(GByteArray) bytes = g_byte_array_new();

    qemu_plugin_read_memory_hwaddr(table->physical + 8 * first, bytes,
                                   8 * count);
    for (unsigned int i = 0; i < count; i++) {
        set_entry(table, first + i, ((uint64_t *)bytes->data)[i] & PTE_MEANING);
    }
}

static void link_table(uint64_t physical, uint64_t iova, int level)
{
    Page *page = page_at(physical >> PAGE_SHIFT);

    if (page->table) {
        shared->overflowed = true; /* Linux links no table twice */
        return;
    }
    page->table = g_new(Table, 1);
    *page->table = (Table) { physical, iova, level };
    load_entries(page->table, 0, ENTRIES);
}

static void unlink_table(uint64_t physical)
{
    Table *table = g_steal_pointer(&page_at(physical >> PAGE_SHIFT)->table);

    for (unsigned int i = 0; table && i < ENTRIES; i++) {
        set_entry(table, i, 0);
    }
    g_free(table);
}

static bool is_present(uint64_t pte)
{
    return pte & (PTE_READ | PTE_WRITE);
}

static bool is_leaf(Table *table, uint64_t pte)
{
    return table->level == 1 || pte & PTE_HUGE;
}

static void set_entry(Table *table, unsigned int index, uint64_t pte)
{
    uint64_t size = 1ULL << (PAGE_SHIFT + 9 * (table->level - 1));
    Mapping old = { table->iova + index * size, size, table->entries[index] };
    Mapping new = { old.iova, size, pte };

    if (old.pte == pte) {
        return;
    }
    table->entries[index] = pte;

    if (is_present(old.pte) && is_leaf(table, old.pte)) {
        count_mapping(&old, 0, -1);
        g_array_append_val(stale, old);
    } else if (is_present(old.pte)) {
        unlink_table(old.pte & PTE_ADDRESS);
    }

    if (is_present(pte) && is_leaf(table, pte)) {
        count_mapping(&new, 1, 1);
    } else if (is_present(pte)) {
        link_table(pte & PTE_ADDRESS, new.iova, table->level - 1);
    }
}

void reach_table_written(Table *table, unsigned int offset, unsigned int size)
{
    load_entries(table, offset / 8, (offset + size - 1) / 8 - offset / 8 + 1);
}

void reach_invalidated(uint64_t first, uint64_t last)
{
    for (unsigned int i = stale->len; i--;) {
        Mapping *mapping = &g_array_index(stale, Mapping, i);

        if (mapping->iova <= last && first < mapping->iova + mapping->size) {
            count_mapping(mapping, -1, 0);
            count_late(mapping, -mapping->late);
            g_array_remove_index_fast(stale, i);
        }
    }
}

void reach_share(uint64_t physical, uint64_t size, bool begins)
{
    Mapping pages = {
        physical, size + PAGE_BYTES - 1, physical | PTE_READ | PTE_WRITE
    };

    if (begins || page_at(physical >> PAGE_SHIFT)->live) {
        count_mapping(&pages, begins ? 1 : -1, begins ? 1 : -1);
    }
}

void reach_start(ReachFunc *now_in_reach)
{
    on_reach = now_in_reach;
    stale = g_array_new(false, false, sizeof(Mapping));
    if (shared->pool) {
        reach_share(shared->pool, shared->pool_size, true);
    } else {
        link_table(shared->root, 0, shared->levels);
    }
}
