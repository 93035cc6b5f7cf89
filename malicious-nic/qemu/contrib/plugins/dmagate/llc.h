/*
 * A last-level cache that the CPUs and devices share, at many sizes at once
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef DMAGATE_LLC_H
#define DMAGATE_LLC_H

#include <stdbool.h>
#include <stdint.h>

#define LLC_LINE 64
#define LLC_SIZES 16
#define LLC_CPUS 4
#define LLC_DEVICES LLC_CPUS /* the index that all devices share */

/* Counts are of lines, by CPU and then by size. */
typedef struct LlcCounts {
    uint64_t sizes[LLC_SIZES]; /* in lines, rising; unused ones are zero */
    uint64_t reads[LLC_CPUS + 1][LLC_SIZES];  /* from memory */
    uint64_t writes[LLC_CPUS + 1][LLC_SIZES]; /* back, by the last writer */
    /* The reads that no prefetcher would foresee */
    uint64_t scattered[LLC_CPUS][LLC_SIZES];
} LlcCounts;

/* Empty the cache.  With no sizes, nothing is simulated. */
void llc_start(LlcCounts *counts);

void llc_cpu_access(unsigned int cpu, uint64_t physical, bool write);
void llc_device_access(uint64_t first, uint64_t last, bool write);

#endif
