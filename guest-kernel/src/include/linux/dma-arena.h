/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What the driver core, the DMA API and the page allocator need to know of
 * DMA arenas.  See drivers/iommu/dma-arena.c.
 */
#ifndef _LINUX_DMA_ARENA_H
#define _LINUX_DMA_ARENA_H

#include <linux/dma-direction.h>
#include <linux/iommu.h>
#include <linux/minmax.h>
#include <linux/types.h>

struct dma_arena;
struct page;

/* The largest streaming mapping of a device that has an arena */
#define DMA_ARENA_MAX_SHIFT	MIN(22, PAGE_SHIFT + MAX_PAGE_ORDER)
#define DMA_ARENA_MAX_MAPPING	(1UL << DMA_ARENA_MAX_SHIFT)

#ifdef CONFIG_IOMMU_DMA_SHADOW

/* For the device's driver, or under RCU. */
static __always_inline struct dma_arena *dev_dma_arena(struct device *dev)
{
	return dev->iommu ? READ_ONCE(dev->iommu->arena) : NULL;
}

bool dma_arena_wanted(struct device *dev);
int dma_arena_attach(struct device *dev);
void dma_arena_detach(struct device *dev);

dma_addr_t dma_arena_map(struct dma_arena *arena, struct page *page, unsigned long offset,
			 size_t size, enum dma_data_direction dir, unsigned long attrs);
void dma_arena_unmap(struct dma_arena *arena, dma_addr_t dma, size_t size, unsigned long attrs);
void dma_arena_sync(struct dma_arena *arena, dma_addr_t dma, size_t size, bool for_cpu);

#else

static inline struct dma_arena *dev_dma_arena(struct device *dev)
{
	return NULL;
}

static inline bool dma_arena_wanted(struct device *dev)
{
	return false;
}

static inline int dma_arena_attach(struct device *dev)
{
	return 0;
}

static inline void dma_arena_detach(struct device *dev)
{
}

static inline dma_addr_t dma_arena_map(struct dma_arena *arena, struct page *page,
				       unsigned long offset, size_t size,
				       enum dma_data_direction dir, unsigned long attrs)
{
	return 0;
}

static inline void dma_arena_unmap(struct dma_arena *arena, dma_addr_t dma, size_t size,
				   unsigned long attrs)
{
}

static inline void dma_arena_sync(struct dma_arena *arena, dma_addr_t dma, size_t size,
				  bool for_cpu)
{
}

#endif /* CONFIG_IOMMU_DMA_SHADOW */
#endif /* _LINUX_DMA_ARENA_H */
