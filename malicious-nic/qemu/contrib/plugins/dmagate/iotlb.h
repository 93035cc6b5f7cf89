/*
 * An IOMMU's IOTLB and page-table caches, at many sizes at once
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef DMAGATE_IOTLB_H
#define DMAGATE_IOTLB_H

#include <stdbool.h>
#include <stdint.h>

#define IOTLB_SIZES 16
#define IOTLB_MAX_ENTRIES 1024

enum {
    IOTLB_SHARED,  /* by all devices */
    IOTLB_PRIVATE, /* what an IOTLB of the device's own would do */
    IOTLB_TABLES,  /* three shared caches, of entries for 2 MiB and upwards */
    IOTLB_CACHES = IOTLB_TABLES + 3,
};

typedef struct IotlbCounts {
    uint64_t sizes[IOTLB_SIZES]; /* in entries, rising; unused ones are zero */
    uint64_t domain;             /* only its misses are counted */
    uint64_t misses[IOTLB_CACHES][IOTLB_SIZES];
} IotlbCounts;

/* Empty the caches.  With no sizes, nothing is simulated. */
void iotlb_start(IotlbCounts *counts);

/* A device has used the page, of any size, from @first to @last. */
void iotlb_translate(int domain, uint64_t first, uint64_t last);

/* A @domain of -1 stands for all. */
void iotlb_invalidate(int domain, uint64_t first, uint64_t last, bool tables);

#endif
