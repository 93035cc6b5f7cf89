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

static_assert(!offsetof(struct damn_chunk, notes), "damn_front_of() looks there");

static noinline bool chunk_make_fronts(struct damn_chunk *chunk, gfp_t gfp)
{
	void *fronts = kcalloc(chunk->base.size >> PAGE_SHIFT, sizeof(struct damn_front),
			       gfp | __GFP_NOWARN);

	if (fronts && cmpxchg(&chunk->notes, NULL, fronts))
		kfree(fronts);
	return fronts;
}

/**
 * damn_reserve_fill - take back pages, which is cheaper for many than for each by itself
 * @reserve: an empty one
 * @dev: a device that uses DAMN
 * @gfp: in case a chunk has to be made
 *
 * Return: whether @reserve now has at least one page.
 */
bool damn_reserve_fill(struct damn_reserve *reserve, struct device *dev, gfp_t gfp)
{
	struct damn_chunk *chunk;
	struct page *head, *back;
	size_t size;

	chunk = damn_carve_rx_pages(dev, &size, &reserve->dma, gfp);
	if (unlikely(!chunk))
		return false;

	head = chunk->base.page;
	if (unlikely(!READ_ONCE(chunk->notes)) && !chunk_make_fronts(chunk, gfp)) {
		put_page(head);
		return false;
	}

	back = head + ((reserve->dma - chunk->base.iova) >> PAGE_SHIFT);
	reserve->pfn = page_to_pfn(back);
	reserve->front = damn_front_of(head, back);
	reserve->count = size >> PAGE_SHIFT;
	reserve->copied = &chunk->base.arena->stats[STAT_HEAD_BYTES];
	page_ref_add(head, reserve->count - 1);
	arena_count(chunk->base.arena, STAT_DAMN_MAPS, reserve->count);
	return true;
}

void damn_reserve_empty(struct damn_reserve *reserve)
{
	if (reserve->count)
		folio_put_refs(page_folio(pfn_to_page(reserve->pfn)), reserve->count);
	reserve->count = 0;
}

/* Copies the bytes from @start up to @end, whose granules are then no longer pending. */
void damn_front_copy(const struct page *back, unsigned int start, unsigned int end,
		     enum damn_copy why)
{
	const struct page *head = compound_head(back);
	struct damn_front *front = damn_front_of(head, back);

	if (start >= end)
		return;

	memcpy(page_address(front->page) + start, damn_read_once(page_address(back)) + start,
	       end - start);
	front->pending &= ~damn_granules(start, end);
	damn_count_copy(head, end - start, why);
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
	if (READ_ONCE(chunk->notes) && damn_front_of(base->page, back)->page)
		damn_front_copy(back, start, start + min(size, PAGE_SIZE - start), DAMN_COPY_HEAD);
}
