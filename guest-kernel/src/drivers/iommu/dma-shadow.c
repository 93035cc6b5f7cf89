// SPDX-License-Identifier: GPL-2.0-only
/*
 * Shadow buffers: the streaming DMA API, by copying through an arena.
 *
 * A mapping takes a slot in a chunk, and the device never sees the driver's own
 * memory.  There is a pool for each direction and each power-of-two size, so a
 * page never mixes rights.  What is known of a slot is kept outside the chunk,
 * and every copy is clamped to it.
 *
 * The device learns nothing from a slot but what it was given before.  A buffer
 * that it is only to write is not copied in, and its slot is zeroed, so a short
 * write yields zeroes and not an earlier owner's bytes.
 */
#include <linux/dma-mapping.h>
#include <linux/list.h>
#include <linux/mm.h>
#include <linux/slab.h>

#include "dma-arena.h"

#define MIN_SLOT_SHIFT	7
#define NR_SIZES	(DMA_ARENA_MAX_SHIFT - MIN_SLOT_SHIFT + 1)

struct shadow_slot {
	void *buffer;			/* the driver's; NULL if the slot is free */
	u32 size;
	union {
		u32 padding;		/* in use: bytes before the copy */
		u32 next_free;
	};
};

struct shadow_chunk {
	struct dma_chunk base;
	struct shadow_pool *pool;
	struct list_head list;		/* in the pool, unless all slots are in use */
	unsigned int slot_shift;
	unsigned int nr_slots, nr_free, first_free;
	struct shadow_slot slots[] __counted_by(nr_slots);
};

struct shadow_pool {
	spinlock_t lock;		/* the list, and its chunks' slots */
	struct list_head chunks;	/* idle ones last */
	unsigned long idle_pages;
};

struct shadow {
	struct shadow_pool pools[NR_DIRECTIONS * NR_SIZES];
};

#define for_each_pool(pool, shadow) \
	for (pool = (shadow)->pools; pool < (shadow)->pools + NR_DIRECTIONS * NR_SIZES; pool++)

static struct shadow_chunk *to_shadow_chunk(struct dma_chunk *chunk)
{
	return container_of(chunk, struct shadow_chunk, base);
}

static bool chunk_is_idle(struct shadow_chunk *chunk)
{
	return chunk->nr_free == chunk->nr_slots;
}

static struct shadow_chunk *chunk_create(struct dma_arena *arena, struct shadow_pool *pool,
					 unsigned int slot_shift, unsigned int order,
					 enum dma_data_direction dir)
{
	unsigned int i, nr_slots = (PAGE_SIZE << order) >> slot_shift;
	struct shadow_chunk *chunk;

	chunk = kzalloc(struct_size(chunk, slots, nr_slots), GFP_ATOMIC | __GFP_NOWARN);
	if (!chunk)
		return NULL;

	chunk->base.is_shadow = true;
	chunk->pool = pool;
	chunk->slot_shift = slot_shift;
	chunk->nr_slots = nr_slots;
	chunk->nr_free = nr_slots;
	for (i = 0; i < nr_slots; i++)
		chunk->slots[i].next_free = i + 1;

	if (dma_chunk_init(&chunk->base, arena, order, dir, dev_to_node(arena->dev), GFP_ATOMIC)) {
		kfree(chunk);
		return NULL;
	}
	return chunk;
}

static void chunk_destroy(struct shadow_chunk *chunk)
{
	dma_chunk_exit(&chunk->base);
	put_page(chunk->base.page);
	kfree(chunk);
}

/* Memory may be too fragmented for a whole chunk, and I/O has to go on. */
static noinline bool pool_grow(struct dma_arena *arena, struct shadow_pool *pool,
			       unsigned int slot_shift, enum dma_data_direction dir)
{
	unsigned int least = get_order(1UL << slot_shift);
	struct shadow_chunk *chunk = NULL;

	if (least < CHUNK_ORDER)
		chunk = chunk_create(arena, pool, slot_shift, CHUNK_ORDER, dir);
	if (!chunk)
		chunk = chunk_create(arena, pool, slot_shift, least, dir);
	if (!chunk)
		return false;

	guard(spinlock_irqsave)(&pool->lock);
	list_add_tail(&chunk->list, &pool->chunks);
	pool->idle_pages += chunk->base.size >> PAGE_SHIFT;
	return true;
}

/* Returns the chunk, and the slot's offset in it, or NULL if the pool has none free. */
static struct shadow_chunk *slot_take(struct shadow_pool *pool, const struct shadow_slot *use,
				      size_t *offset)
{
	struct shadow_chunk *chunk;
	unsigned int index;

	guard(spinlock_irqsave)(&pool->lock);
	chunk = list_first_entry_or_null(&pool->chunks, struct shadow_chunk, list);
	if (!chunk)
		return NULL;

	if (chunk_is_idle(chunk))
		pool->idle_pages -= chunk->base.size >> PAGE_SHIFT;
	if (!--chunk->nr_free)
		list_del(&chunk->list);

	index = chunk->first_free;
	chunk->first_free = chunk->slots[index].next_free;
	chunk->slots[index] = *use;
	*offset = (size_t)index << chunk->slot_shift;
	return chunk;
}

static void slot_put(struct shadow_chunk *chunk, struct shadow_slot *slot)
{
	struct shadow_pool *pool = chunk->pool;

	guard(spinlock_irqsave)(&pool->lock);
	if (WARN_ON_ONCE(!slot->buffer))
		return;

	slot->buffer = NULL;
	slot->next_free = chunk->first_free;
	chunk->first_free = slot - chunk->slots;
	if (!chunk->nr_free++)
		list_add(&chunk->list, &pool->chunks);
	if (chunk_is_idle(chunk)) {
		list_move_tail(&chunk->list, &pool->chunks);
		pool->idle_pages += chunk->base.size >> PAGE_SHIFT;
	}
}

dma_addr_t shadow_map(struct dma_arena *arena, void *buffer, size_t size,
		      enum dma_data_direction dir, unsigned long attrs)
{
	/* NVMe, for one, needs a buffer's offset in its page to be kept. */
	u32 align_mask = dma_get_min_align_mask(arena->dev);
	struct shadow_slot use = { buffer, size, { (unsigned long)buffer & align_mask } };
	struct shadow_chunk *chunk;
	struct shadow_pool *pool;
	unsigned int slot_shift;
	size_t offset;
	void *copy;

	if (size > DMA_ARENA_MAX_MAPPING - use.padding) {
		dev_warn_once(arena->dev, "cannot shadow a mapping of %zu bytes\n", size);
		return DMA_MAPPING_ERROR;
	}

	slot_shift = order_base_2(max3(use.padding + size, (size_t)align_mask + 1,
				       (size_t)1 << MIN_SLOT_SHIFT));
	pool = &arena->shadow->pools[dir * NR_SIZES + slot_shift - MIN_SLOT_SHIFT];
	while (!(chunk = slot_take(pool, &use, &offset)))
		if (!pool_grow(arena, pool, slot_shift, dir))
			return DMA_MAPPING_ERROR;

	offset += use.padding;
	copy = page_address(chunk->base.page) + offset;
	if (dir == DMA_FROM_DEVICE || (attrs & DMA_ATTR_SKIP_CPU_SYNC)) {
		memset(copy, 0, size);
	} else {
		memcpy(copy, buffer, size);
		arena_count(arena, STAT_SHADOW_BYTES, size);
	}
	arena_count(arena, STAT_SHADOW_MAPS, 1);
	return chunk->base.iova + offset;
}

/* Finds the mapping that has @dma, and how far into it that is. */
static __always_inline struct shadow_slot *slot_find(struct shadow_chunk *chunk, dma_addr_t dma,
						     size_t *into)
{
	size_t offset = dma - chunk->base.iova;
	struct shadow_slot *slot;

	if (offset < chunk->base.size) {
		slot = &chunk->slots[offset >> chunk->slot_shift];
		*into = (offset & (BIT(chunk->slot_shift) - 1)) - slot->padding;
		if (slot->buffer && *into <= slot->size)
			return slot;
	}
	dma_arena_warn_unmapped(chunk->base.arena, dma);
	return NULL;
}

static void slot_copy(struct dma_chunk *chunk, struct shadow_slot *slot, dma_addr_t dma,
		      size_t into, size_t size, bool for_cpu)
{
	void *copy = page_address(chunk->page) + (dma - chunk->iova);

	if (chunk->dir == (for_cpu ? DMA_TO_DEVICE : DMA_FROM_DEVICE))
		return;

	size = min(size, slot->size - into);
	if (for_cpu)
		memcpy(slot->buffer + into, copy, size);
	else
		memcpy(copy, slot->buffer + into, size);
	arena_count(chunk->arena, STAT_SHADOW_BYTES, size);
}

void shadow_sync(struct dma_chunk *chunk, dma_addr_t dma, size_t size, bool for_cpu)
{
	size_t into;
	struct shadow_slot *slot = slot_find(to_shadow_chunk(chunk), dma, &into);

	if (slot)
		slot_copy(chunk, slot, dma, into, size, for_cpu);
}

void shadow_unmap(struct dma_chunk *chunk, dma_addr_t dma, size_t size, unsigned long attrs)
{
	size_t into;
	struct shadow_slot *slot = slot_find(to_shadow_chunk(chunk), dma, &into);

	if (!slot || dev_WARN_ONCE(chunk->arena->dev, into, "%pad starts no mapping\n", &dma))
		return;
	if (!(attrs & DMA_ATTR_SKIP_CPU_SYNC))
		slot_copy(chunk, slot, dma, 0, size, true);
	slot_put(to_shadow_chunk(chunk), slot);
}

unsigned long shadow_idle_pages(struct shadow *shadow)
{
	struct shadow_pool *pool;
	unsigned long pages = 0;

	for_each_pool(pool, shadow)
		pages += READ_ONCE(pool->idle_pages);
	return pages;
}

/* A pool keeps its last chunk, since reclaim itself may need to map. */
static struct shadow_chunk *pool_take_idle(struct shadow_pool *pool)
{
	struct shadow_chunk *chunk;

	guard(spinlock_irqsave)(&pool->lock);
	if (!pool->idle_pages || list_is_singular(&pool->chunks))
		return NULL;

	chunk = list_last_entry(&pool->chunks, struct shadow_chunk, list);
	list_del(&chunk->list);
	pool->idle_pages -= chunk->base.size >> PAGE_SHIFT;
	return chunk;
}

unsigned long shadow_shrink(struct shadow *shadow, unsigned long pages)
{
	struct shadow_chunk *chunk;
	struct shadow_pool *pool;
	unsigned long freed = 0;

	for_each_pool(pool, shadow) {
		while (freed < pages && (chunk = pool_take_idle(pool))) {
			freed += chunk->base.size >> PAGE_SHIFT;
			chunk_destroy(chunk);
		}
	}
	return freed;
}

struct shadow *shadow_create(void)
{
	struct shadow *shadow = kzalloc(sizeof(*shadow), GFP_KERNEL);
	struct shadow_pool *pool;

	if (!shadow)
		return NULL;
	for_each_pool(pool, shadow) {
		spin_lock_init(&pool->lock);
		INIT_LIST_HEAD(&pool->chunks);
	}
	return shadow;
}

/* Full chunks are on no list, so go by the window.  DAMN's may be freed meanwhile. */
static struct shadow_chunk *next_shadow_chunk(struct dma_arena *arena, unsigned long *cell)
{
	guard(spinlock_irqsave)(&arena->lock);
	for_each_set_bit_from(*cell, arena->cells, WINDOW_CELLS)
		if (arena_chunk_in(arena, *cell)->is_shadow)
			return to_shadow_chunk(arena_chunk_in(arena, *cell));
	return NULL;
}

void shadow_destroy(struct dma_arena *arena)
{
	struct shadow_chunk *chunk;
	unsigned long cell = 0;

	while ((chunk = next_shadow_chunk(arena, &cell)))
		chunk_destroy(chunk);
	kfree(arena->shadow);
}
