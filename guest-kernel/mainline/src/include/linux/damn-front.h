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

/**
 * struct damn_reserve - back pages in a row that have no front page yet, each with a reference
 * @count: how many
 * @pfn: of the first
 * @dma: the address at which the device can write the first
 * @front: the first one's record
 * @copied: the device's count of header bytes, which lasts as long as any of its back pages
 */
struct damn_reserve {
	unsigned int count;
	unsigned long pfn;
	dma_addr_t dma;
	struct damn_front *front;
	unsigned long __percpu *copied;
};

/* The granules that have any of the bytes from @start up to @end, which is the greater */
static __always_inline unsigned long damn_granules(unsigned int start, unsigned int end)
{
	return (2UL << ((end - 1) / DAMN_GRANULE)) - BIT(start / DAMN_GRANULE);
}

/* @head is the compound head of @back.  Its chunk starts with a pointer to the fronts. */
static __always_inline struct damn_front *damn_front_of(const struct page *head,
							const struct page *back)
{
	return READ_ONCE(*(struct damn_front **)head->lru.prev) + (back - head);
}

/* Puts the first back page of a reserve behind @page, which takes over its reference. */
static __always_inline void damn_front_attach(struct damn_reserve *reserve, struct page *page)
{
	*reserve->front++ = (struct damn_front){ .page = page };
	reserve->count--;
	reserve->pfn++;
	reserve->dma += PAGE_SIZE;
}

/* The device's driver may have gone.  An skb that was lent the back page keeps it. */
static __always_inline void damn_front_detach(struct page *back)
{
	struct page *head = compound_head(back);

	damn_front_of(head, back)->page = NULL;
	if (unlikely(page_ref_dec_and_test(head)))
		__folio_put(page_folio(head));
}

bool damn_reserve_fill(struct damn_reserve *reserve, struct device *dev, gfp_t gfp);
void damn_reserve_empty(struct damn_reserve *reserve);
void damn_front_copy(const struct page *back, unsigned int start, unsigned int end,
		     enum damn_copy why);

#if defined(CONFIG_DAMN) && defined(CONFIG_PAGE_POOL)
void damn_front_sync(struct dma_arena *arena, dma_addr_t dma, size_t size);
#else
static inline void damn_front_sync(struct dma_arena *arena, dma_addr_t dma, size_t size)
{
}
#endif

#endif /* _LINUX_DAMN_FRONT_H */
