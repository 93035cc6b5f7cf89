/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __DAMN_H
#define __DAMN_H

#include <linux/damn.h>

#include "dma-arena.h"

#ifdef CONFIG_DAMN

/**
 * struct damn_chunk - a chunk that is carved into buffers
 * @notes: for the user of its pages, if that needs any; is freed with the chunk
 * @base: its page's count is the number of buffers, plus the carver's bias
 * @cache: where it goes when that count reaches zero
 * @twin: for a chunk that the device may write, private memory of the same size
 * @next: in its magazine
 * @next_magazine: in the depot, if this is the first of its magazine
 */
struct damn_chunk {
	void *notes;
	struct dma_chunk base;
	struct damn_cache *cache;
	struct page *twin;
	struct damn_chunk *next;
	struct damn_chunk *next_magazine;
};

static __always_inline struct damn_chunk *damn_head_chunk(const struct page *head)
{
	return (struct damn_chunk *)head->lru.prev;
}

static __always_inline struct damn_chunk *damn_chunk_of(const struct page *page)
{
	page = compound_head(page);
	return damn_is_chunk(page) ? damn_head_chunk(page) : NULL;
}

static inline bool chunk_is_writable(struct damn_chunk *chunk)
{
	return chunk->base.dir != DMA_TO_DEVICE;
}

/* Returns 0 unless the buffer is DAMN's, for this device and this direction. */
static inline dma_addr_t damn_map(struct dma_arena *arena, struct page *page, void *buffer,
				  size_t size, enum dma_data_direction dir)
{
	struct damn_chunk *chunk = damn_chunk_of(page);
	size_t offset;

	if (!chunk || chunk->base.arena != arena || chunk->base.dir != dir)
		return 0;
	offset = buffer - page_address(chunk->base.page);
	if (offset + size > chunk->base.size)
		return 0;
	arena_count(arena, STAT_DAMN_MAPS, 1);
	return chunk->base.iova + offset;
}

/* damn.c */
struct damn_chunk *damn_carve_rx_pages(struct device *dev, size_t *size, dma_addr_t *dma, gfp_t gfp);
bool damn_wanted(void);
int damn_create(struct dma_arena *arena);
void damn_destroy(struct damn *damn);
void damn_free_state(struct damn *damn);
unsigned long damn_idle_pages(struct damn *damn);
unsigned long damn_shrink(struct damn *damn, unsigned long pages);
void damn_drain(struct damn *damn);

#else

static inline dma_addr_t damn_map(struct dma_arena *arena, struct page *page, void *buffer,
				  size_t size, enum dma_data_direction dir)
{
	return 0;
}

static inline bool damn_wanted(void) { return false; }
static inline int damn_create(struct dma_arena *arena) { return 0; }
static inline void damn_destroy(struct damn *damn) { }
static inline void damn_free_state(struct damn *damn) { }
static inline unsigned long damn_idle_pages(struct damn *damn) { return 0; }
static inline unsigned long damn_shrink(struct damn *damn, unsigned long pages) { return 0; }

#endif /* CONFIG_DAMN */
#endif /* __DAMN_H */
