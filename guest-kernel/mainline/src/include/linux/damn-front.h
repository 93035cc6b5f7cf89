/* SPDX-License-Identifier: GPL-2.0-only */
/* Private pages that stand in front of DAMN's.  See drivers/iommu/damn-front.c. */
#ifndef _LINUX_DAMN_FRONT_H
#define _LINUX_DAMN_FRONT_H

#include <linux/damn.h>

struct dma_arena;

/* A page has one bit of damn_front.pending for each of these. */
#define DAMN_GRANULE	(PAGE_SIZE / BITS_PER_LONG)

/**
 * struct damn_front - what is known of a back page
 * @page: its front page, or NULL
 * @pending: the granules that were received, and that @page does not have yet
 */
struct damn_front {
	struct page *page;
	unsigned long pending;
};

/* The granules that have any of the bytes from @start up to @end */
static __always_inline unsigned long damn_granules(unsigned int start, unsigned int end)
{
	if (start >= end)
		return 0;
	return (~0UL << (start / DAMN_GRANULE)) &
	       (~0UL >> (BITS_PER_LONG - 1 - (end - 1) / DAMN_GRANULE));
}

struct page *damn_front_attach(struct device *dev, struct page *page, dma_addr_t *dma, gfp_t gfp);
void damn_front_detach(struct page *back);
struct damn_front *damn_front_of(const struct page *back);
struct damn_front *damn_front_copy(const struct page *back, unsigned int start, unsigned int end,
				   enum damn_copy why);

#if defined(CONFIG_DAMN) && defined(CONFIG_PAGE_POOL)
void damn_front_sync(struct dma_arena *arena, dma_addr_t dma, size_t size);
#else
static inline void damn_front_sync(struct dma_arena *arena, dma_addr_t dma, size_t size)
{
}
#endif

#endif /* _LINUX_DAMN_FRONT_H */
