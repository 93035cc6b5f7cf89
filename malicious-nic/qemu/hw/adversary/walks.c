/*
 * The tables that an IOMMU may have cached the way to
 *
 * An IOMMU caches a device's context, PASID, device-table or stream entry,
 * which leads to the root, and the upper entries that lead to the other tables.
 * It may do so as soon as they are valid, so the observer's walks count too.
 * The models do not translate by this list.  The monitor's rules read it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/units.h"
#include "adversary.h"

/* More tables than this are not cached.  No guest here has a tenth of them. */
#define MAX_TABLES 4096

static WalkedTable tables[MAX_TABLES];
static unsigned int count;
static WalkedTable walk; /* the one in progress */

void walks_begin(uint16_t device, int domain)
{
    walk.device = device;
    walk.domain = domain;
    walk.root = true;
}

static bool serves(const WalkedTable *table, uint16_t device, hwaddr address)
{
    return table->device == device && table->first <= address &&
           address <= table->last;
}

void walks_pass(hwaddr table, hwaddr address, int bits)
{
    hwaddr mask = walk.root ? HWADDR_MAX : MAKE_64BIT_MASK(0, MIN(bits, 64));
    static unsigned int hints[64]; /* where recent tables were in the list */
    unsigned int *hint = &hints[table / (4 * KiB) % ARRAY_SIZE(hints)];
    WalkedTable *latest = &tables[*hint];
    bool known = false;

    /* A listing passes each table again and again, with one mark. */
    if (*hint < count && latest->mark == walk.mark && latest->table == table &&
        latest->root == walk.root && latest->domain == walk.domain &&
        serves(latest, walk.device, address)) {
        walk.root = false;
        return;
    }
    /* A root may become a lower table, when AMD's tree gains a level. */
    for (WalkedTable *each = tables; each < tables + count; each++) {
        if (each->table == table && serves(each, walk.device, address)) {
            each->mark = walk.mark;
            if (each->root == walk.root && each->domain == walk.domain) {
                known = true;
                *hint = each - tables;
            }
        }
    }
    if (!known && count < MAX_TABLES) {
        walk.table = table;
        walk.first = address & ~mask;
        walk.last = address | mask;
        tables[count] = walk;
        qatomic_set(&count, count + 1);
    }
    walk.root = false;
}

static void drop(unsigned int i)
{
    tables[i] = tables[count - 1];
    qatomic_set(&count, count - 1);
}

void walks_drop_roots(int domain, int first_device, int last_device)
{
    for (unsigned int i = count; i--;) {
        const WalkedTable *each = &tables[i];

        if (each->root && (domain == WALKS_ANY || domain == each->domain) &&
            first_device <= each->device && each->device <= last_device) {
            drop(i);
        }
    }
    ats_forget_disabled();
}

void walks_drop_tables(int domain, hwaddr first, hwaddr last)
{
    for (unsigned int i = count; i--;) {
        const WalkedTable *each = &tables[i];

        if (!each->root && (domain == WALKS_ANY || domain == each->domain) &&
            first <= each->last && each->first <= last) {
            drop(i);
        }
    }
}

void walks_mark(void)
{
    walk.mark++;
}

/* A domain's tables are out of reach once no cached entry leads to it. */
static bool is_in_reach(const WalkedTable *table)
{
    for (WalkedTable *each = tables; each < tables + count; each++) {
        if (each->root && each->device == table->device &&
            each->domain == table->domain) {
            return true;
        }
    }
    return false;
}

WalkedTable *walks_missed(uint16_t device, hwaddr address)
{
    for (WalkedTable *each = tables; each < tables + count; each++) {
        if (each->mark != walk.mark && !each->told &&
            serves(each, device, address) && is_in_reach(each)) {
            return each;
        }
    }
    return NULL;
}

WalkedTable *walks_table_in(hwaddr first, hwaddr length)
{
    for (unsigned int i = 0; i < qatomic_read(&count); i++) {
        if (tables[i].table - first < length && !tables[i].freed &&
            is_in_reach(&tables[i])) {
            return &tables[i];
        }
    }
    return NULL;
}
