// SPDX-License-Identifier: GPL-2.0-only
/*
 * Maps and unmaps the chunks of a DMA arena.
 *
 * An arena's chunks lie in one window of I/O addresses, so a subtraction tells
 * whether an address is the arena's, and a shift which chunk it is in.
 */
#include <linux/dma-mapping.h>
#include <linux/iommu.h>
#include <linux/iova.h>
#include <linux/slab.h>

#include "dma-arena.h"

/* Not at attach, since the driver has yet to set its mask then. */
static int arena_reserve_window(struct dma_arena *arena)
{
	struct iova_domain *iovad = iommu_dma_iovad(arena->domain);
	u64 limit = min_not_zero(dma_get_mask(arena->dev), arena->dev->bus_dma_limit);
	unsigned long shift = iova_shift(iovad);
	size_t size;

	if (arena->domain->geometry.force_aperture)
		limit = min_t(u64, limit, arena->domain->geometry.aperture_end);

	/* Leave most of a narrow device's addresses to coherent memory. */
	for (size = min_t(u64, SZ_4G, (limit >> 2) + 1); size >= SZ_1M; size /= 2) {
		arena->window = alloc_iova(iovad, size >> shift, limit >> shift, true);
		if (arena->window) {
			arena->base = iova_dma_addr(iovad, arena->window);
			/* Pairs with dma_arena_covers() */
			smp_store_release(&arena->size, size);
			return 0;
		}
	}
	return -ENOSPC;
}

static unsigned long chunk_cells(struct dma_chunk *chunk)
{
	return DIV_ROUND_UP(chunk->size, CHUNK_SIZE);
}

/* Being aligned to its size, a chunk lies within one row. */
static void chunk_set_cells(struct dma_chunk *chunk, struct dma_chunk *to)
{
	struct dma_arena *arena = chunk->arena;
	unsigned long cell, first = (chunk->iova - arena->base) >> CHUNK_SHIFT;

	BUILD_BUG_ON(DIV_ROUND_UP(DMA_ARENA_MAX_MAPPING, CHUNK_SIZE) > ROW_CELLS);
	for (cell = first; cell < first + chunk_cells(chunk); cell++) {
		WRITE_ONCE(arena->rows[cell / ROW_CELLS][cell % ROW_CELLS], to);
		__assign_bit(cell, arena->cells, to);
	}
}

static bool arena_has_row(struct dma_arena *arena, unsigned long row)
{
	if (!arena->rows[row])
		/* Pairs with the dependent loads in arena_chunk_in() */
		smp_store_release(&arena->rows[row],
				  kcalloc(ROW_CELLS, sizeof(void *), GFP_ATOMIC | __GFP_NOWARN));
	return arena->rows[row];
}

/* Chunks are aligned to their size, so that a huge one gets a huge IOMMU page. */
static int chunk_map(struct dma_chunk *chunk)
{
	static const int rights[NR_DIRECTIONS] = {
		[DMA_BIDIRECTIONAL] = IOMMU_READ | IOMMU_WRITE,
		[DMA_TO_DEVICE] = IOMMU_READ,
		[DMA_FROM_DEVICE] = IOMMU_WRITE,
	};
	struct dma_arena *arena = chunk->arena;
	unsigned long first, cells = chunk_cells(chunk);
	int err;

	lockdep_assert_held(&arena->lock);
	if (!arena->domain || (!arena->size && arena_reserve_window(arena)))
		return -ENOSPC;

	first = bitmap_find_next_zero_area(arena->cells, arena->size >> CHUNK_SHIFT, 0, cells,
					   cells - 1);
	if (first >= arena->size >> CHUNK_SHIFT)
		return -ENOSPC;
	if (!arena_has_row(arena, first / ROW_CELLS))
		return -ENOMEM;

	chunk->iova = arena->base + (first << CHUNK_SHIFT);
	err = iommu_map(arena->domain, chunk->iova, page_to_phys(chunk->page), chunk->size,
			rights[chunk->dir] | IOMMU_CACHE, GFP_ATOMIC | __GFP_NOWARN);
	if (err)
		return err;

	chunk_set_cells(chunk, chunk);
	chunk->mapped = true;
	arena_count(arena, STAT_MAPS, 1);
	arena_count(arena, STAT_MAPPED_BYTES, chunk->size);
	return 0;
}

static void chunk_unmap(struct dma_chunk *chunk)
{
	struct dma_arena *arena = chunk->arena;

	lockdep_assert_held(&arena->lock);
	if (!chunk->mapped)
		return;

	/* This also invalidates the IOTLB, and waits for that. */
	WARN_ON(iommu_unmap(arena->domain, chunk->iova, chunk->size) != chunk->size);
	chunk_set_cells(chunk, NULL);
	chunk->mapped = false;
	arena_count(arena, STAT_UNMAPS, 1);
	arena_count(arena, STAT_MAPPED_BYTES, -(long)chunk->size);
}

int dma_chunk_init(struct dma_chunk *chunk, struct dma_arena *arena, unsigned int order,
		   enum dma_data_direction dir, int node, gfp_t gfp)
{
	int err;

	gfp |= __GFP_COMP | __GFP_ZERO | __GFP_NOWARN;
	chunk->page = alloc_pages_node(node, gfp, order);
	if (!chunk->page)
		return -ENOMEM;
	chunk->arena = arena;
	chunk->size = PAGE_SIZE << order;
	chunk->dir = dir;

	scoped_guard(spinlock_irqsave, &arena->lock)
		err = chunk_map(chunk);
	if (err)
		put_page(chunk->page);
	else
		kref_get(&arena->ref);
	return err;
}

void dma_arena_put(struct dma_arena *arena)
{
	kref_put(&arena->ref, arena->release);
}

/* Take the pages from the device, in any context.  The caller then frees them. */
void dma_chunk_exit(struct dma_chunk *chunk)
{
	scoped_guard(spinlock_irqsave, &chunk->arena->lock)
		chunk_unmap(chunk);
	dma_arena_put(chunk->arena);
}

/* Returns false once no chunk is left, and from then on none can be mapped. */
bool dma_arena_unmap_one(struct dma_arena *arena)
{
	unsigned long cell;

	guard(spinlock_irqsave)(&arena->lock);
	cell = find_first_bit(arena->cells, WINDOW_CELLS);
	if (cell < WINDOW_CELLS)
		chunk_unmap(arena_chunk_in(arena, cell));
	else
		arena->domain = NULL;
	return arena->domain;
}

noinline void dma_arena_warn_unmapped(struct dma_arena *arena, dma_addr_t dma)
{
	dev_WARN_ONCE(arena->dev, 1, "DMA address %pad is not mapped\n", &dma);
}
