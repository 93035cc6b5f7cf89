/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __DMA_ARENA_H
#define __DMA_ARENA_H

#include <linux/dma-arena.h>
#include <linux/kref.h>
#include <linux/percpu.h>
#include <linux/sizes.h>
#include <linux/spinlock.h>

/* The window is cut into cells.  A chunk starts at one, and may span several. */
#define CHUNK_SHIFT	MAX(16, PAGE_SHIFT + 2)
#define CHUNK_SIZE	(1UL << CHUNK_SHIFT)
#define CHUNK_ORDER	(CHUNK_SHIFT - PAGE_SHIFT)
#define WINDOW_CELLS	(SZ_4G >> CHUNK_SHIFT)
#define ROW_CELLS	256

#define NR_DIRECTIONS	DMA_NONE

enum dma_arena_stat {
	STAT_MAPS,		/* chunks mapped in the IOMMU */
	STAT_UNMAPS,		/* chunks unmapped, with one invalidation each */
	STAT_MAPPED_BYTES,
	STAT_SHADOW_MAPS,
	STAT_SHADOW_BYTES,
	STAT_DAMN_MAPS,
	STAT_HEAD_BYTES,	/* copied into the head of a received skb */
	STAT_SEALED_BYTES,
	STAT_RESERVE_SEALS,	/* seals that had to use the chunk's twin */
	STAT_UNPINNED_BYTES,	/* copied because too many chunks were in use */
	STAT_UNSEALED,		/* accesses that CONFIG_DAMN_DEBUG has caught */
	NR_ARENA_STATS
};

/**
 * struct dma_chunk - zeroed pages that one device can reach for as long as they live
 * @arena: holds a reference
 * @page: the head of a compound page
 * @iova: the device's address of @page
 * @size: in bytes
 * @dir: what the device may do
 * @mapped: false once the driver is gone; protected by the arena's lock
 * @is_shadow: whether this is part of a shadow_chunk or of a damn_chunk
 */
struct dma_chunk {
	struct dma_arena *arena;
	struct page *page;
	dma_addr_t iova;
	unsigned int size;
	enum dma_data_direction dir;
	bool mapped;
	bool is_shadow;
};

struct dma_arena {
	/* Read by every map and unmap */
	dma_addr_t base;
	size_t size;			/* of the window; 0 until the first chunk */
	struct shadow *shadow;
	struct damn *damn;		/* NULL without iommu.damn */
	unsigned long __percpu *stats;
	struct dma_chunk **rows[WINDOW_CELLS / ROW_CELLS];	/* chunks by cell */

	struct device *dev;
	struct iommu_domain *domain;
	struct iova *window;
	struct shrinker *shrinker;
	struct dentry *debugfs;
	struct kref ref;
	void (*release)(struct kref *ref);
	spinlock_t lock;		/* the window, its cells, and unmapping */
	DECLARE_BITMAP(cells, WINDOW_CELLS);
};

#define arena_count(arena, stat, n)	this_cpu_add((arena)->stats[stat], n)

static __always_inline bool dma_arena_covers(struct dma_arena *arena, dma_addr_t dma)
{
	/* Pairs with arena_reserve_window() */
	size_t size = smp_load_acquire(&arena->size);

	return dma - arena->base < size;
}

/* Two loads, where an xarray would cost as much as the rest of an unmap.  Rows are never freed. */
static __always_inline struct dma_chunk *arena_chunk_in(struct dma_arena *arena, unsigned long cell)
{
	struct dma_chunk **row = READ_ONCE(arena->rows[cell / ROW_CELLS]);

	return row ? READ_ONCE(row[cell % ROW_CELLS]) : NULL;
}

/* dma-chunk.c, on which dma-shadow.c and damn.c build */
bool dma_arena_unmap_one(struct dma_arena *arena);
void dma_arena_warn_unmapped(struct dma_arena *arena, dma_addr_t dma);
void dma_arena_put(struct dma_arena *arena);
int dma_chunk_init(struct dma_chunk *chunk, struct dma_arena *arena, unsigned int order,
		   enum dma_data_direction dir, int node, gfp_t gfp);
void dma_chunk_exit(struct dma_chunk *chunk);

/* dma-iommu.c */
struct iova_domain *iommu_dma_iovad(struct iommu_domain *domain);

/* dma-shadow.c */
struct shadow *shadow_create(void);
void shadow_destroy(struct dma_arena *arena);
unsigned long shadow_idle_pages(struct shadow *shadow);
unsigned long shadow_shrink(struct shadow *shadow, unsigned long pages);
dma_addr_t shadow_map(struct dma_arena *arena, void *buffer, size_t size,
		      enum dma_data_direction dir, unsigned long attrs);
void shadow_unmap(struct dma_chunk *chunk, dma_addr_t dma, size_t size, unsigned long attrs);
void shadow_sync(struct dma_chunk *chunk, dma_addr_t dma, size_t size, bool for_cpu);

/* dma-arena.c, which hands each request to one of those two */
unsigned long dma_arena_stat(struct dma_arena *arena, enum dma_arena_stat stat);

#endif /* __DMA_ARENA_H */
