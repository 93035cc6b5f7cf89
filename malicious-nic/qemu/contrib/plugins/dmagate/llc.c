/*
 * A last-level cache that the CPUs and devices share, at many sizes at once
 *
 * It is fully associative, writes back, and evicts the line that was used least
 * recently.  So each size holds what the smaller ones do, and one list in order
 * of use serves all.  A line's tier is the smallest size that holds it.
 *
 * As with Intel's DDIO, a device writes into the cache without reading memory,
 * and what it reads is not brought in.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <stdlib.h>

#include "llc.h"

#define MAX_LINES ((8ULL << 30) / LLC_LINE)

/* Links are indices, and lines[0] is the head of the list. */
typedef struct Line {
    uint32_t newer, older;
    uint8_t held;  /* by this many sizes, the largest */
    uint8_t dirty; /* in this many, the largest */
    uint8_t writer;
} Line;

static LlcCounts *counts;
static unsigned int tiers;
static Line *lines;
static uint32_t oldest[LLC_SIZES]; /* the line that each size evicts next */
static uint64_t used[LLC_SIZES];

static unsigned int tier_of(uint32_t index)
{
    return tiers - lines[index].held;
}

static void unlink_line(uint32_t index)
{
    lines[lines[index].newer].older = lines[index].older;
    lines[lines[index].older].newer = lines[index].newer;
}

static void evict(unsigned int tier)
{
    uint32_t index = oldest[tier];
    Line *line = &lines[index];

    oldest[tier] = line->newer;
    if (line->dirty == line->held--) {
        counts->writes[line->writer][tier]++;
        line->dirty--;
    }
    if (!line->held) {
        unlink_line(index);
    }
}

static void use(uint32_t index, unsigned int who, bool write)
{
    unsigned int found = tier_of(index);
    Line *line = &lines[index];

    if (write) {
        line->dirty = tiers;
        line->writer = who;
    }
    if (lines[0].older == index) {
        return;
    }
    if (line->held) {
        for (unsigned int t = found; t < tiers && oldest[t] == index; t++) {
            oldest[t] = line->newer;
        }
        unlink_line(index);
    }
    line->held = tiers;
    line->newer = 0;
    line->older = lines[0].older;
    lines[line->older].newer = index;
    lines[0].older = index;

    for (unsigned int tier = 0; tier < found; tier++) {
        if (used[tier] == counts->sizes[tier]) {
            evict(tier);
        } else if (!used[tier]++) {
            oldest[tier] = index;
        }
    }
}

static void count(uint64_t *by_size, unsigned int sizes)
{
    while (sizes--) {
        by_size[sizes]++;
    }
}

void llc_cpu_access(unsigned int cpu, uint64_t physical, bool write)
{
    uint64_t index = physical / LLC_LINE + 1;

    if (!tiers || index > MAX_LINES) {
        return;
    }
    count(counts->reads[cpu], tier_of(index));
    /* It continues a stream if the line before it was used lately. */
    if (tier_of(index) && tier_of(index - 1)) {
        count(counts->scattered[cpu], tier_of(index));
    }
    use(index, cpu, write);
}

void llc_device_access(uint64_t first, uint64_t last, bool write)
{
    if (!tiers || last / LLC_LINE >= MAX_LINES) {
        return;
    }
    for (uint64_t i = first / LLC_LINE + 1; i <= last / LLC_LINE + 1; i++) {
        if (write) {
            use(i, LLC_DEVICES, true);
        } else {
            count(counts->reads[LLC_DEVICES], tier_of(i));
        }
    }
}

void llc_start(LlcCounts *given)
{
    counts = given;
    for (tiers = 0; tiers < LLC_SIZES && counts->sizes[tiers]; tiers++) {
        used[tiers] = 0;
    }
    free(lines);
    /* Only the part for memory that the guest uses is ever touched. */
    lines = tiers ? calloc(MAX_LINES + 1, sizeof(*lines)) : NULL;
    if (tiers && !lines) {
        abort();
    }
}
