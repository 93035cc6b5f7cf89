// SPDX-License-Identifier: GPL-2.0-only
/*
 * DAMN's allocator, after Markuze et al., "DAMN: Overhead-Free IOMMU Protection
 * for Networking", ASPLOS 2018.
 *
 * A device has a cache for each direction and NUMA node.  On each CPU, a cache
 * carves buffers from a chunk by bumping an offset.  A buffer is a reference to
 * the chunk's page; when the last one goes, the page allocator hands the page
 * to damn_reclaim(), which keeps it, still mapped, in one of the CPU's two
 * magazines.  Whole magazines are exchanged with the cache's depot.
 *
 * A chunk that had to be made smaller, for want of contiguous memory, is freed
 * instead.
 *
 * The per-CPU state exists once for each context, so that nothing has to mask
 * interrupts.  It is used with preemption off, which is also what lets
 * damn_destroy() wait for its users.
 */
#include <linux/cpu.h>
#include <linux/device.h>
#include <linux/dma-testing.h>
#include <linux/moduleparam.h>
#include <linux/slab.h>
#include <linux/smp.h>
#include <linux/workqueue.h>

#include "damn.h"

#define MAGAZINE_CHUNKS	4
#define HUGE_ORDER	get_order(SZ_2M)
/* References taken in advance: more than a chunk has bytes. */
#define CARVER_BIAS	SZ_4M

enum { CONTEXT_TASK, CONTEXT_SOFTIRQ, CONTEXT_HARDIRQ, NR_CONTEXTS };
/* Pages have a carver of their own, so that aligning them wastes nothing. */
enum { CARVE_BYTES, CARVE_PAGES, NR_CARVERS };

struct carver {
	struct damn_chunk *chunk;
	void *next, *end;
	dma_addr_t to_dma;	/* added to an address, gives the device's */
	unsigned int bias;
};

struct magazine {
	struct damn_chunk *top;
	unsigned int count;
};

struct damn_local {
	struct carver carvers[NR_CARVERS];
	struct magazine loaded, previous;	/* previous is full or empty */
};

struct damn_cpu {
	struct damn_local contexts[NR_CONTEXTS];
};

struct damn_cache {
	struct damn_cpu __percpu *cpus;
	struct damn *damn;
	enum dma_data_direction dir;
	int node;
	spinlock_t depot_lock;
	struct damn_chunk *depot;
};

struct damn {
	struct dma_arena *arena;
	bool dying;
	bool overdrawn;				/* receive_charge is past its limit */
	atomic_long_t idle_pages;		/* in magazines and depots */
	atomic_long_t receive_charge;		/* of writable chunks that are in use */
	atomic_long_t send_charge;		/* of all other chunks */
	struct work_struct drain_work;
	unsigned int nr_caches;
	struct damn_cache caches[] __counted_by(nr_caches);
};

#define for_each_cache(cache, damn) \
	for (cache = (damn)->caches; cache < (damn)->caches + (damn)->nr_caches; cache++)

static bool wanted __ro_after_init;

#undef MODULE_PARAM_PREFIX
#define MODULE_PARAM_PREFIX "iommu."

static bool huge;
module_param_named(damn_huge, huge, bool, 0444);

static unsigned long receive_limit_mb;
module_param_named(damn_receive_limit_mb, receive_limit_mb, ulong, 0644);

static unsigned long send_limit_mb;
module_param_named(damn_send_limit_mb, send_limit_mb, ulong, 0644);

static int __init damn_setup(char *str)
{
	return kstrtobool(str, &wanted);
}
early_param("iommu.damn", damn_setup);

static int __init damn_init(void)
{
	unsigned long share = max(totalram_pages() >> (20 - PAGE_SHIFT + 5), 4UL);

	receive_limit_mb = receive_limit_mb ?: share;
	send_limit_mb = send_limit_mb ?: share;
	if (!wanted)
		return 0;
	static_branch_enable(&damn_enabled);
	return damn_guard_init();
}
core_initcall(damn_init);

bool damn_wanted(void)
{
	return wanted;
}

static long chunk_pages(struct damn_chunk *chunk)
{
	return chunk->base.size >> PAGE_SHIFT;
}

/* What a chunk counts for against a limit.  A small one still takes a cell of the window. */
static long charge_of(size_t size)
{
	return max(size, CHUNK_SIZE);
}

/* Whatever the limits say, half of the window is left to rings and shadow buffers. */
static bool is_over_limit(struct damn *damn, long charge, unsigned long limit_mb)
{
	size_t window = READ_ONCE(damn->arena->size);

	return DIV_ROUND_UP(charge, SZ_1M) > limit_mb || (window && charge > window / 4);
}

static void charge_receive(struct damn *damn, long charge)
{
	charge = atomic_long_add_return(charge, &damn->receive_charge);
	WRITE_ONCE(damn->overdrawn, is_over_limit(damn, charge, READ_ONCE(receive_limit_mb)));
}

/* One byte that a peer never acknowledges pins a whole chunk, and no socket pays for that. */
static bool charge_send(struct damn *damn, long charge)
{
	if (!is_over_limit(damn, atomic_long_add_return(charge, &damn->send_charge),
			   READ_ONCE(send_limit_mb)))
		return true;
	atomic_long_sub(charge, &damn->send_charge);
	return false;
}

static void chunk_guard(struct damn_chunk *chunk, bool on)
{
	if (chunk->base.dir == DMA_FROM_DEVICE)
		damn_guard(page_address(chunk->base.page), chunk->base.size, on);
}

/* Sealing must not fail, so a writable chunk is used only while it has a twin to itself. */
static bool chunk_reserve_twin(struct damn_chunk *chunk, gfp_t gfp)
{
	struct page *twin;

	if (!chunk_is_writable(chunk) || (chunk->twin && page_count(chunk->twin) == 1))
		return true;

	twin = alloc_pages_node(chunk->cache->node, gfp | __GFP_COMP | __GFP_NOWARN,
				get_order(chunk->base.size));
	if (!twin)
		return false;
	if (chunk->twin)
		put_page(chunk->twin);
	chunk->twin = twin;
	return true;
}

/* Leaves the page to the caller, as an ordinary one. */
static void chunk_dissolve(struct damn_chunk *chunk)
{
	if (!chunk_is_writable(chunk))
		atomic_long_sub(charge_of(chunk->base.size), &chunk->cache->damn->send_charge);
	chunk_guard(chunk, false);
	INIT_LIST_HEAD(&chunk->base.page->lru);
	dma_chunk_exit(&chunk->base);
	if (chunk->twin)
		put_page(chunk->twin);
	kfree(chunk->notes);
	kfree(chunk);
}

static void chunk_destroy(struct damn_chunk *chunk)
{
	struct page *page = chunk->base.page;

	chunk_dissolve(chunk);
	put_page(page);
}

/* A chunk that nobody uses has a count of one, which is the cache's. */
static struct damn_chunk *chunk_create(struct damn_cache *cache, unsigned int order, gfp_t gfp)
{
	long charge = cache->dir == DMA_TO_DEVICE ? charge_of(PAGE_SIZE << order) : 0;
	struct damn *damn = cache->damn;
	struct damn_chunk *chunk;

	if (charge && !charge_send(damn, charge))
		return NULL;

	/* An skb on emergency reserves is dropped, and a chunk lasts. */
	gfp |= __GFP_NOMEMALLOC | __GFP_NORETRY;
	chunk = kzalloc_node(sizeof(*chunk), gfp | __GFP_NOWARN, cache->node);
	if (!chunk || dma_chunk_init(&chunk->base, damn->arena, order, cache->dir, cache->node, gfp)) {
		atomic_long_sub(charge, &damn->send_charge);
		kfree(chunk);
		return NULL;
	}
	chunk->cache = cache;
	if (!chunk_reserve_twin(chunk, gfp)) {
		chunk_destroy(chunk);
		return NULL;
	}
	chunk->base.page->lru.prev = (struct list_head *)chunk;
	chunk->base.page->lru.next = DAMN_SIGNATURE;
	return chunk;
}

static __always_inline struct damn_local *cache_local(struct damn_cache *cache)
{
	int context = in_hardirq() ? CONTEXT_HARDIRQ :
		      in_softirq() ? CONTEXT_SOFTIRQ : CONTEXT_TASK;

	return &this_cpu_ptr(cache->cpus)->contexts[context];
}

static struct damn_chunk *depot_take(struct damn_cache *cache)
{
	struct damn_chunk *top;

	guard(spinlock_irqsave)(&cache->depot_lock);
	top = cache->depot;
	if (top)
		cache->depot = top->next_magazine;
	return top;
}

/* Only a drain gives the depot a magazine that is not full. */
static void depot_give(struct damn_cache *cache, struct magazine *magazine)
{
	if (!magazine->top)
		return;

	guard(spinlock_irqsave)(&cache->depot_lock);
	magazine->top->next_magazine = cache->depot;
	cache->depot = magazine->top;
	*magazine = (struct magazine){};
}

/* The chunk becomes a magazine of its own, at the bottom. */
static void depot_append(struct damn_cache *cache, struct damn_chunk *chunk)
{
	struct damn_chunk **end = &cache->depot;

	guard(spinlock_irqsave)(&cache->depot_lock);
	while (*end)
		end = &(*end)->next_magazine;
	chunk->next = NULL;
	chunk->next_magazine = NULL;
	*end = chunk;
}

static void magazine_push(struct damn_cache *cache, struct damn_chunk *chunk)
{
	struct damn_local *local = cache_local(cache);

	atomic_long_add(chunk_pages(chunk), &cache->damn->idle_pages);
	if (dma_testing(queue_chunks)) {
		depot_append(cache, chunk);
		return;
	}
	if (local->loaded.count == MAGAZINE_CHUNKS) {
		depot_give(cache, &local->previous);
		swap(local->loaded, local->previous);
	}
	chunk->next = local->loaded.top;
	local->loaded.top = chunk;
	local->loaded.count++;
}

static struct damn_chunk *magazine_pop(struct damn_cache *cache)
{
	struct damn_local *local = cache_local(cache);
	struct damn_chunk *chunk;

	if (!local->loaded.top)
		swap(local->loaded, local->previous);
	if (!local->loaded.top) {
		local->loaded.top = depot_take(cache);
		for (chunk = local->loaded.top; chunk; chunk = chunk->next)
			local->loaded.count++;
	}

	chunk = local->loaded.top;
	if (chunk) {
		local->loaded.top = chunk->next;
		local->loaded.count--;
		atomic_long_sub(chunk_pages(chunk), &cache->damn->idle_pages);
	}
	return chunk;
}

/**
 * damn_reclaim - take a chunk back when its last buffer is freed
 * @head: the chunk's page, whose count is zero
 *
 * Return: false if the page is no longer DAMN's, and is to be freed.
 */
bool damn_reclaim(struct page *head)
{
	struct damn_chunk *chunk = damn_chunk_of(head);
	struct damn *damn = chunk->cache->damn;

	guard(preempt)();
	if (chunk_is_writable(chunk))
		charge_receive(damn, -charge_of(chunk->base.size));
	/* A magazine's chunks have room for any buffer. */
	if (READ_ONCE(damn->dying) || chunk->base.size < CHUNK_SIZE) {
		chunk_dissolve(chunk);
		return false;
	}
	init_page_count(head);
	magazine_push(chunk->cache, chunk);
	return true;
}

static void carver_unload(struct carver *carver)
{
	struct carver old = *carver;

	*carver = (struct carver){};
	if (old.chunk)
		folio_put_refs(page_folio(old.chunk->base.page), old.bias);
}

static void carver_load(struct carver *carver, struct damn_chunk *chunk)
{
	if (chunk_is_writable(chunk))
		charge_receive(chunk->cache->damn, charge_of(chunk->base.size));
	chunk_guard(chunk, true);
	page_ref_add(chunk->base.page, CARVER_BIAS - 1);
	carver->chunk = chunk;
	carver->bias = CARVER_BIAS;
	carver->next = page_address(chunk->base.page);
	carver->end = carver->next + chunk->base.size;
	carver->to_dma = chunk->base.iova - (unsigned long)carver->next;
}

/* Entered with preemption off, which is turned on while the chunk is made. */
static struct damn_chunk *cache_grow(struct damn_cache *cache, size_t least, gfp_t gfp)
{
	struct dma_arena *arena = cache->damn->arena;
	struct damn_chunk *chunk = NULL;

	kref_get(&arena->ref);
	preempt_enable();
	if (huge)
		chunk = chunk_create(cache, HUGE_ORDER, gfp);
	if (!chunk)
		chunk = chunk_create(cache, CHUNK_ORDER, gfp);
	/* Memory may be too fragmented for that.  A sender can use ordinary pages. */
	if (!chunk && cache->dir != DMA_TO_DEVICE && get_order(least) < CHUNK_ORDER)
		chunk = chunk_create(cache, get_order(least), gfp);
	preempt_disable();

	if (chunk && READ_ONCE(cache->damn->dying)) {
		chunk_destroy(chunk);
		chunk = NULL;
	}
	dma_arena_put(arena);
	return chunk;
}

/* Returns a carver with room for @least bytes, which may be another CPU's than before. */
static noinline struct carver *carver_refill(struct damn_cache *cache, int kind, size_t least,
					     gfp_t gfp)
{
	struct carver *carver = &cache_local(cache)->carvers[kind];
	struct damn_chunk *chunk;

	carver_unload(carver);
	chunk = magazine_pop(cache);
	if (chunk && !chunk_reserve_twin(chunk, GFP_ATOMIC | __GFP_NOMEMALLOC)) {
		chunk_destroy(chunk);
		chunk = NULL;
	}
	if (!chunk) {
		chunk = cache_grow(cache, least, gfp);
		if (!chunk)
			return NULL;
		carver = &cache_local(cache)->carvers[kind];
		carver_unload(carver);
	}
	carver_load(carver, chunk);
	return carver;
}

/* @most is set to the size that was carved, and @dma and @chunk to where it lies. */
struct carving {
	int carver;
	size_t least, most, align;
	dma_addr_t dma;
	struct damn_chunk *chunk;
};

static __always_inline void *damn_carve(struct device *dev, enum dma_data_direction dir,
					struct carving *what, gfp_t gfp)
{
	struct damn_cache *cache;
	struct dma_arena *arena;
	struct carver *carver;
	void *start;

	if (unlikely(!what->least || what->least > DAMN_MAX_SIZE || !valid_dma_direction(dir)))
		return NULL;

	guard(preempt)();
	arena = dev_dma_arena(dev);
	if (unlikely(!arena || !arena->damn))
		return NULL;
	cache = &arena->damn->caches[numa_mem_id() * NR_DIRECTIONS + dir];
	carver = &cache_local(cache)->carvers[what->carver];
	start = PTR_ALIGN(carver->next, what->align);
	if (unlikely(carver->end - start < (long)what->least)) {
		carver = carver_refill(cache, what->carver, what->least, gfp);
		if (!carver)
			return NULL;
		start = carver->next;
	}
	if (what->most != what->least)
		what->most = min_t(size_t, what->most, carver->end - start);
	what->dma = (unsigned long)start + carver->to_dma;
	what->chunk = carver->chunk;
	carver->next = start + what->most;
	carver->bias--;
	return start;
}

/**
 * dev_uses_damn - whether DAMN's buffers save a device's driver the copy
 * @dev: the device that does the DMA, or NULL
 *
 * Return: the same for as long as the driver is bound.
 */
bool dev_uses_damn(struct device *dev)
{
	struct dma_arena *arena = dev ? dev_dma_arena(dev) : NULL;

	return arena && arena->damn;
}
EXPORT_SYMBOL_GPL(dev_uses_damn);

/**
 * damn_alloc_pages - allocate pages that are mapped for a device
 * @dev: the device; without DAMN, or if NULL, the pages are ordinary ones
 * @dir: the direction with which they will be given to dma_map_page()
 * @order: at most that of %DAMN_MAX_SIZE
 * @gfp: in case a chunk has to be made
 *
 * Return: the first page, which may be a tail page, or NULL.
 */
struct page *damn_alloc_pages(struct device *dev, enum dma_data_direction dir,
			      unsigned int order, gfp_t gfp)
{
	struct carving what = { CARVE_PAGES, PAGE_SIZE << order, PAGE_SIZE << order, PAGE_SIZE };
	void *buffer;

	if (!dev_uses_damn(dev))
		return alloc_pages(gfp | __GFP_COMP, order);
	buffer = damn_carve(dev, dir, &what, gfp);
	return buffer ? virt_to_page(buffer) : NULL;
}
EXPORT_SYMBOL_GPL(damn_alloc_pages);

/**
 * damn_alloc - allocate a buffer that is mapped for a device
 * @dev: the device; without DAMN, or if NULL, the buffer is ordinary pages
 * @dir: the direction with which it will be given to dma_map_single()
 * @size: at most %DAMN_MAX_SIZE
 * @gfp: in case a chunk has to be made
 *
 * The device can reach the buffer at any time, mapped or not.  Keep nothing in
 * it but that device's I/O.  It holds zeroes, or earlier such I/O.
 *
 * Return: a buffer that starts a cache line, or NULL.
 */
void *damn_alloc(struct device *dev, enum dma_data_direction dir, size_t size, gfp_t gfp)
{
	struct carving what = { CARVE_BYTES, size, size, SMP_CACHE_BYTES };
	struct page *page;

	if (likely(dev_uses_damn(dev)))
		return damn_carve(dev, dir, &what, gfp);
	page = alloc_pages(gfp | __GFP_COMP, get_order(size));
	return page ? page_address(page) : NULL;
}
EXPORT_SYMBOL_GPL(damn_alloc);

/**
 * damn_alloc_rx - allocate a receive buffer, and tell its DMA address
 * @dev: a device that uses DAMN
 * @size: at most %DAMN_MAX_SIZE
 * @dma: is set to the address at which the device can write the buffer
 * @gfp: in case a chunk has to be made
 *
 * As damn_alloc(), for a driver that then leaves the map, sync and unmap out.
 *
 * Return: a buffer that starts a cache line, or NULL.
 */
void *damn_alloc_rx(struct device *dev, size_t size, dma_addr_t *dma, gfp_t gfp)
{
	struct carving what = { CARVE_BYTES, size, size, SMP_CACHE_BYTES };
	void *buffer = damn_carve(dev, DMA_FROM_DEVICE, &what, gfp);

	if (likely(buffer)) {
		*dma = what.dma;
		arena_count(dev_dma_arena(dev), STAT_DAMN_MAPS, 1);
	}
	return buffer;
}
EXPORT_SYMBOL_GPL(damn_alloc_rx);

/* As damn_alloc_rx(), for as many whole pages as are at hand.  They are one buffer, at @dma. */
struct damn_chunk *damn_carve_rx_pages(struct device *dev, size_t *size, dma_addr_t *dma, gfp_t gfp)
{
	struct carving what = { CARVE_PAGES, PAGE_SIZE, DAMN_MAX_SIZE, PAGE_SIZE };

	if (unlikely(!damn_carve(dev, DMA_FROM_DEVICE, &what, gfp)))
		return NULL;
	*size = what.most;
	*dma = what.dma;
	return what.chunk;
}

/**
 * damn_alloc_stream - allocate room for the next bytes of a stream to a device
 * @dev: the device, whose driver may go away during the call
 * @size: the bytes wanted; is set to those allocated, at least one
 * @gfp: in case a chunk has to be made
 *
 * Return: a buffer that follows the previous one if it can, or NULL, also if
 * the device does not use DAMN or has reached iommu.damn_send_limit_mb.
 */
void *damn_alloc_stream(struct device *dev, size_t *size, gfp_t gfp)
{
	struct carving what = { CARVE_BYTES, 1, *size, 1 };
	void *buffer = damn_carve(dev, DMA_TO_DEVICE, &what, gfp);

	*size = what.most;
	return buffer;
}

/* One packet on a socket pins its whole chunk.  Past the limit, packets are copied out. */
bool damn_is_overdrawn(const struct page *head)
{
	return READ_ONCE(damn_head_chunk(head)->cache->damn->overdrawn);
}

static void drain_cpu(struct damn_cache *cache, struct damn_cpu *cpu)
{
	struct damn_local *local;

	for (local = cpu->contexts; local < cpu->contexts + NR_CONTEXTS; local++) {
		carver_unload(&local->carvers[CARVE_BYTES]);
		carver_unload(&local->carvers[CARVE_PAGES]);
	}
	for (local = cpu->contexts; local < cpu->contexts + NR_CONTEXTS; local++) {
		depot_give(cache, &local->loaded);
		depot_give(cache, &local->previous);
	}
}

/* A task with interrupts off cannot be in the middle of any context's work. */
static long drain_this_cpu(void *data)
{
	struct damn *damn = data;
	struct damn_cache *cache;

	for_each_cache(cache, damn) {
		guard(irqsave)();
		drain_cpu(cache, this_cpu_ptr(cache->cpus));
	}
	return 0;
}

static unsigned long empty_depots(struct damn *damn, unsigned long pages)
{
	struct damn_chunk *chunk, *next;
	struct damn_cache *cache;
	unsigned long freed = 0;

	for_each_cache(cache, damn) {
		while (freed < pages && (next = depot_take(cache))) {
			while ((chunk = next)) {
				next = chunk->next;
				freed += chunk_pages(chunk);
				chunk_destroy(chunk);
			}
		}
	}
	atomic_long_sub(freed, &damn->idle_pages);
	return freed;
}

/* Frees every chunk that has no buffer in use. */
void damn_drain(struct damn *damn)
{
	struct damn_cache *cache;
	int cpu;

	cpus_read_lock();
	/* These first, since a chunk that they let go of comes to this CPU. */
	for_each_cpu_andnot(cpu, cpu_possible_mask, cpu_online_mask)
		for_each_cache(cache, damn)
			drain_cpu(cache, per_cpu_ptr(cache->cpus, cpu));
	for_each_online_cpu(cpu)
		work_on_cpu(cpu, drain_this_cpu, damn);
	cpus_read_unlock();
	empty_depots(damn, ULONG_MAX);
}

static void drain_work(struct work_struct *work)
{
	damn_drain(container_of(work, struct damn, drain_work));
}

unsigned long damn_idle_pages(struct damn *damn)
{
	return damn ? atomic_long_read(&damn->idle_pages) : 0;
}

/* What the CPUs hold cannot be taken from here, so it is freed a little later. */
unsigned long damn_shrink(struct damn *damn, unsigned long pages)
{
	unsigned long freed = damn ? empty_depots(damn, pages) : 0;

	if (freed < pages && damn_idle_pages(damn))
		queue_work(system_long_wq, &damn->drain_work);
	return freed;
}

int damn_create(struct dma_arena *arena)
{
	unsigned int i, nr_caches = nr_node_ids * NR_DIRECTIONS;
	struct damn *damn;

	if (!wanted)
		return 0;

	damn = kzalloc(struct_size(damn, caches, nr_caches), GFP_KERNEL);
	if (!damn)
		return -ENOMEM;
	damn->nr_caches = nr_caches;
	damn->arena = arena;
	INIT_WORK(&damn->drain_work, drain_work);

	for (i = 0; i < nr_caches; i++) {
		struct damn_cache *cache = &damn->caches[i];

		cache->damn = damn;
		cache->dir = i % NR_DIRECTIONS;
		cache->node = i / NR_DIRECTIONS;
		spin_lock_init(&cache->depot_lock);
		cache->cpus = alloc_percpu(struct damn_cpu);
		if (!cache->cpus) {
			damn_free_state(damn);
			return -ENOMEM;
		}
	}
	/* Pairs with the dependent loads in damn_carve() */
	smp_store_release(&arena->damn, damn);
	return 0;
}

/* Frees the idle chunks.  The others free themselves, and the last one the state. */
void damn_destroy(struct damn *damn)
{
	struct damn_cache *cache;
	int cpu;

	if (!damn)
		return;

	cancel_work_sync(&damn->drain_work);
	WRITE_ONCE(damn->dying, true);
	synchronize_rcu();

	for_each_cache(cache, damn)
		for_each_possible_cpu(cpu)
			drain_cpu(cache, per_cpu_ptr(cache->cpus, cpu));
	empty_depots(damn, ULONG_MAX);
}

void damn_free_state(struct damn *damn)
{
	struct damn_cache *cache;

	if (!damn)
		return;
	for_each_cache(cache, damn)
		free_percpu(cache->cpus);
	kfree(damn);
}
