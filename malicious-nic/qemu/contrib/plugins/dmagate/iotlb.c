/*
 * An IOMMU's IOTLB and page-table caches, at many sizes at once
 *
 * Each is fully associative, and evicts the entry that was used least recently.
 * So a cache of N entries holds the first N of one stack.  An invalidation
 * leaves a hole there, since a small cache does not get back what it evicted.
 *
 * The page-table caches see every translation, and not only the IOTLB's misses,
 * so that their counts do not depend on its size.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <string.h>

#include "iotlb.h"

#define LOWEST_TABLE_BITS 21
#define BITS_PER_LEVEL 9

typedef struct Entry {
    uint64_t first, last; /* a hole's are zero */
    int domain;
} Entry;

typedef struct Stack {
    unsigned int depth;
    Entry entries[IOTLB_MAX_ENTRIES];
} Stack;

static IotlbCounts *counts;
static Stack stacks[IOTLB_CACHES];

/* Put it on top.  Returns how many entries lay above it. */
static uint64_t use(Stack *stack, Entry wanted)
{
    Entry *entries = stack->entries;
    unsigned int at, room = 0;
    uint64_t above = UINT64_MAX;

    for (at = 0; at < stack->depth; at++) {
        if (entries[at].first == wanted.first &&
            entries[at].last == wanted.last &&
            entries[at].domain == wanted.domain) {
            entries[at] = (Entry) { };
            above = at;
            break;
        }
    }
    while (room < IOTLB_MAX_ENTRIES - 1 && entries[room].last) {
        room++;
    }
    memmove(entries + 1, entries, room * sizeof(*entries));
    entries[0] = wanted;
    if (room == stack->depth) {
        stack->depth++;
    }
    return above;
}

static void look_up(unsigned int cache, int domain, uint64_t first,
                    uint64_t last)
{
    uint64_t above = use(&stacks[cache], (Entry) { first, last, domain });

    for (int i = 0; i < IOTLB_SIZES && counts->sizes[i]; i++) {
        counts->misses[cache][i] +=
            (uint64_t)domain == counts->domain && above >= counts->sizes[i];
    }
}

void iotlb_translate(int domain, uint64_t first, uint64_t last)
{
    if (!counts->sizes[0]) {
        return;
    }
    look_up(IOTLB_SHARED, domain, first, last);
    if ((uint64_t)domain == counts->domain) {
        look_up(IOTLB_PRIVATE, domain, first, last);
    }
    for (int level = 0; IOTLB_TABLES + level < IOTLB_CACHES; level++) {
        int bits = LOWEST_TABLE_BITS + level * BITS_PER_LEVEL;
        uint64_t mask = (1ULL << bits) - 1;

        if (last - first < mask) { /* or the walk ends at this level */
            look_up(IOTLB_TABLES + level, domain, first & ~mask, first | mask);
        }
    }
}

void iotlb_invalidate(int domain, uint64_t first, uint64_t last, bool tables)
{
    for (int i = 0; i < (tables ? IOTLB_CACHES : IOTLB_TABLES); i++) {
        for (unsigned int at = 0; at < stacks[i].depth; at++) {
            Entry *entry = &stacks[i].entries[at];

            if ((domain < 0 || domain == entry->domain) &&
                entry->first <= last && first <= entry->last) {
                *entry = (Entry) { };
            }
        }
    }
}

void iotlb_start(IotlbCounts *given)
{
    counts = given;
    memset(stacks, 0, sizeof(stacks));
}
