/*
 * Numbers the places in the code, and counts what happens there
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "audit.h"

Shared *shared;
static GHashTable *site_numbers, *known_events;

/* Sites count from 1. */
uint16_t site_at(uint64_t pc)
{
    uintptr_t site = (uintptr_t)g_hash_table_lookup(site_numbers, (void *)pc);

    if (!site && shared->nr_sites + 1 == MAX_SITES) {
        shared->overflowed = true;
    } else if (!site) {
        site = ++shared->nr_sites;
        shared->sites[site].pc = pc;
        g_hash_table_insert(site_numbers, (void *)pc, (void *)site);
    }
    return site;
}

static guint event_hash(const void *key)
{
    const Event *event = key;

    return (event->address + event->flags) * 31 +
           (event->site << 16 | event->earlier_site);
}

static gboolean event_equal(const void *a, const void *b)
{
    return !memcmp(a, b, offsetof(Event, count));
}

void count_event(Event event)
{
    Event *known;

    known = g_hash_table_lookup(known_events, &event);
    if (!known && shared->nr_events == MAX_EVENTS) {
        shared->overflowed = true;
        return;
    }
    if (!known) {
        known = &shared->events[shared->nr_events++];
        *known = event;
        g_hash_table_add(known_events, known);
    }
    known->count++;
}

uint16_t count_loan(const Loan *loan, uint64_t caller)
{
    Event event = { LOAN };

    if (!caller) {
        return 0;
    }
    event.site = event.lender = site_at(caller);
    event.flags = !loan->end ? WAY_UNBOUNDED :
                  loan->end - loan->first < PAGE_BYTES ? WAY_BESIDE :
                  WAY_INSIDE;
    event.flags |= loan->writable ? IS_WRITABLE : 0;
    count_event(event);
    return event.lender;
}

void events_start(void)
{
    site_numbers = g_hash_table_new(NULL, NULL);
    known_events = g_hash_table_new(event_hash, event_equal);
}
