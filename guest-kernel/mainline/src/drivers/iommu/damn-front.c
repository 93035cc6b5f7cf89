// SPDX-License-Identifier: GPL-2.0-only
/*
 * Private pages that stand in front of DAMN's.
 *
 * A driver has the front page, and the DMA address of the back page.  Syncing
 * that address for the CPU copies from back to front, as with a shadow buffer.
 * But the back page has a count of its own, so it can be lent to an skb, and
 * then its bytes need not be copied at all.
 */
#include <linux/damn-front.h>
#include <linux/slab.h>

#include "damn.h"

static __always_inline struct damn_front *front_in(struct damn_chunk *chunk,
						   const struct page *back)
{
	return (struct damn_front *)READ_ONCE(chunk->notes) + (back - chunk->base.page);
}

struct damn_front *damn_front_of(const struct page *back)
{
	return front_in(damn_head_chunk(compound_head(back)), back);
}

static noinline bool chunk_make_fronts(struct damn_chunk *chunk, gfp_t gfp)
{
	void *fronts = kcalloc(chunk->base.size >> PAGE_SHIFT, sizeof(struct damn_front),
			       gfp | __GFP_NOWARN);

	if (fronts && cmpxchg(&chunk->notes, NULL, fronts))
		kfree(fronts);
	return fronts;
}

/**
 * damn_front_attach - put a back page behind a private one
 * @dev: a device that uses DAMN
 * @page: the front page
 * @dma: is set to the address at which the device can write the back page
 * @gfp: in case a chunk has to be made
 *
 * Return: the back page, which may be a tail page, or NULL.
 */
struct page *damn_front_attach(struct device *dev, struct page *page, dma_addr_t *dma, gfp_t gfp)
{
	struct page *back = damn_alloc_pages(dev, DMA_FROM_DEVICE, 0, gfp);
	struct damn_chunk *chunk = back ? damn_chunk_of(back) : NULL;

	if (unlikely(!chunk || (!READ_ONCE(chunk->notes) && !chunk_make_fronts(chunk, gfp)))) {
		if (back)
			damn_free_pages(back, 0);
		return NULL;
	}

	*front_in(chunk, back) = (struct damn_front){ .page = page };
	*dma = chunk->base.iova + ((back - chunk->base.page) << PAGE_SHIFT);
	arena_count(chunk->base.arena, STAT_DAMN_MAPS, 1);
	return back;
}

/* The device's driver may have gone.  An skb that was lent the back page keeps it. */
void damn_front_detach(struct page *back)
{
	damn_front_of(back)->page = NULL;
	damn_free_pages(back, 0);
}

/* Copies the bytes from @start up to @end, whose granules are then no longer pending. */
struct damn_front *damn_front_copy(const struct page *back, unsigned int start, unsigned int end,
				   enum damn_copy why)
{
	const struct page *head = compound_head(back);
	struct damn_front *front = front_in(damn_head_chunk(head), back);

	memcpy(page_address(front->page) + start, damn_read_once(page_address(back)) + start,
	       end - start);
	front->pending &= ~damn_granules(start, end);
	damn_count_copy(head, end - start, why);
	return front;
}

/* For a driver that syncs through the DMA API, and may then read all of it. */
void damn_front_sync(struct dma_arena *arena, dma_addr_t dma, size_t size)
{
	struct dma_chunk *base = arena_chunk_in(arena, (dma - arena->base) >> CHUNK_SHIFT);
	unsigned int start = offset_in_page(dma);
	struct damn_chunk *chunk;
	struct page *back;

	if (!base || base->is_shadow || dma - base->iova >= base->size)
		return;

	chunk = container_of(base, struct damn_chunk, base);
	back = base->page + ((dma - base->iova) >> PAGE_SHIFT);
	if (READ_ONCE(chunk->notes) && front_in(chunk, back)->page)
		damn_front_copy(back, start, start + min(size, PAGE_SIZE - start), DAMN_COPY_HEAD);
}
