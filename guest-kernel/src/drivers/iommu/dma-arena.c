// SPDX-License-Identifier: GPL-2.0-only
/*
 * DMA arenas: memory that is mapped for one device once, and stays mapped.
 *
 * Mapping each buffer as it is used shows the device whole pages, and costs an
 * IOTLB invalidation to take back.  A device with an arena reaches only chunks:
 * zeroed pages that hold nothing but its own I/O.  Shadow buffers (dma-shadow.c)
 * copy any driver's data through chunks, and DAMN (damn.c) lets the network
 * stack allocate from them, so that there is nothing to copy.  Both get their
 * chunks from dma-chunk.c.
 *
 * An arena lasts while a driver is bound.
 */
#include <linux/debugfs.h>
#include <linux/dma-map-ops.h>
#include <linux/iommu-dma.h>
#include <linux/iova.h>
#include <linux/moduleparam.h>
#include <linux/pci.h>
#include <linux/seq_file.h>
#include <linux/shrinker.h>
#include <linux/slab.h>

#include "damn.h"
#include "dma-arena.h"

static bool shadow_enabled __ro_after_init;
static struct dentry *debugfs_root;

static int __init shadow_setup(char *str)
{
	return kstrtobool(str, &shadow_enabled);
}
early_param("iommu.shadow", shadow_setup);

#undef MODULE_PARAM_PREFIX
#define MODULE_PARAM_PREFIX "iommu."

static char *exempt[16];
module_param_array_named(shadow_exempt, exempt, charp, NULL, 0);

static void arena_release(struct kref *ref)
{
	struct dma_arena *arena = container_of(ref, struct dma_arena, ref);
	int row;

	for (row = 0; row < ARRAY_SIZE(arena->rows); row++)
		kfree(arena->rows[row]);
	damn_free_state(arena->damn);
	free_percpu(arena->stats);
	kfree(arena);
}

static bool is_gpu_or_accelerator(struct device *dev)
{
	unsigned int class = dev_is_pci(dev) ? to_pci_dev(dev)->class >> 16 : 0;

	return class == PCI_BASE_CLASS_DISPLAY || class == PCI_BASE_CLASS_ACCELERATOR;
}

/*
 * GPUs and RDMA adapters share memory with a process, and nobody ever syncs it.
 * The device would work on a copy, which the unmap then writes over the original.
 *
 * A GPU's buffer is mapped before any process has it.  GEM's is then known as
 * shmem, but TTM's are plain pages, so only the device's class tells.
 */
static bool is_never_synced(struct device *dev, struct page *page, enum dma_data_direction dir,
			    unsigned long attrs)
{
	struct folio *folio;

	if ((attrs & DMA_ATTR_NO_KERNEL_MAPPING) || is_gpu_or_accelerator(dev))
		return true;
	if (dir != DMA_BIDIRECTIONAL)
		return false;

	folio = page_folio(page);
	return folio_mapped(folio) || folio_test_swapbacked(folio);
}

dma_addr_t dma_arena_map(struct dma_arena *arena, struct page *page, unsigned long offset,
			 size_t size, enum dma_data_direction dir, unsigned long attrs)
{
	void *buffer = page_address(page) + offset;
	dma_addr_t dma = damn_map(arena, page, buffer, size, dir);

	if (dma)
		return dma;
	if (unlikely(is_never_synced(arena->dev, page, dir, attrs))) {
		dev_warn_once(arena->dev, "cannot shadow shared memory; see iommu.shadow_exempt\n");
		return DMA_MAPPING_ERROR;
	}
	return shadow_map(arena, buffer, size, dir, attrs);
}

/* The shadow chunk that has @dma, if one does.  DAMN's buffers need no unmap and no sync. */
static __always_inline struct dma_chunk *arena_shadow_chunk(struct dma_arena *arena, dma_addr_t dma)
{
	struct dma_chunk *chunk = arena_chunk_in(arena, (dma - arena->base) >> CHUNK_SHIFT);

	if (unlikely(!chunk)) {
		dma_arena_warn_unmapped(arena, dma);
		return NULL;
	}
	return chunk->is_shadow ? chunk : NULL;
}

/* For these two, dma_arena_covers() has to hold. */
void dma_arena_unmap(struct dma_arena *arena, dma_addr_t dma, size_t size, unsigned long attrs)
{
	struct dma_chunk *chunk = arena_shadow_chunk(arena, dma);

	if (chunk)
		shadow_unmap(chunk, dma, size, attrs);
}

void dma_arena_sync(struct dma_arena *arena, dma_addr_t dma, size_t size, bool for_cpu)
{
	struct dma_chunk *chunk = arena_shadow_chunk(arena, dma);

	if (chunk)
		shadow_sync(chunk, dma, size, for_cpu);
}

static unsigned long arena_shrink_count(struct shrinker *shrinker, struct shrink_control *sc)
{
	struct dma_arena *arena = shrinker->private_data;

	return shadow_idle_pages(arena->shadow) + damn_idle_pages(arena->damn);
}

static unsigned long arena_shrink_scan(struct shrinker *shrinker, struct shrink_control *sc)
{
	struct dma_arena *arena = shrinker->private_data;
	unsigned long freed = damn_shrink(arena->damn, sc->nr_to_scan);

	if (freed < sc->nr_to_scan)
		freed += shadow_shrink(arena->shadow, sc->nr_to_scan - freed);
	return freed ?: SHRINK_STOP;
}

unsigned long dma_arena_stat(struct dma_arena *arena, enum dma_arena_stat stat)
{
	unsigned long sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*per_cpu_ptr(&arena->stats[stat], cpu));
	return sum;
}

static int arena_stats_show(struct seq_file *file, void *unused)
{
	static const char * const names[NR_ARENA_STATS] = {
		[STAT_MAPS] = "maps",
		[STAT_UNMAPS] = "unmaps",
		[STAT_MAPPED_BYTES] = "mapped_bytes",
		[STAT_SHADOW_MAPS] = "shadow_maps",
		[STAT_SHADOW_BYTES] = "shadow_bytes",
		[STAT_DAMN_MAPS] = "damn_maps",
		[STAT_HEAD_BYTES] = "head_bytes",
		[STAT_SEALED_BYTES] = "sealed_bytes",
		[STAT_RESERVE_SEALS] = "reserve_seals",
		[STAT_UNPINNED_BYTES] = "unpinned_bytes",
		[STAT_UNSEALED] = "unsealed_accesses",
	};
	struct dma_arena *arena = file->private;
	int stat;

	seq_printf(file, "chunks %lu\n",
		   dma_arena_stat(arena, STAT_MAPS) - dma_arena_stat(arena, STAT_UNMAPS));
	for (stat = 0; stat < NR_ARENA_STATS; stat++)
		seq_printf(file, "%s %lu\n", names[stat], dma_arena_stat(arena, stat));
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(arena_stats);

static ssize_t dma_protection_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%s\n", dev_dma_arena(dev)->damn ? "damn" : "shadow");
}
static DEVICE_ATTR_RO(dma_protection);

/* A driver like vfio brings a domain of its own, and its bus then leaves the group unclaimed. */
static bool driver_manages_dma(struct device *dev)
{
	if (dev_is_pci(dev))
		return to_pci_driver(dev->driver)->driver_managed_dma;
	return !iommu_group_dma_owner_claimed(dev->iommu_group);
}

/* Whether the boot arguments ask for an arena for @dev */
bool dma_arena_wanted(struct device *dev)
{
	return (shadow_enabled || damn_wanted()) &&
	       match_string((const char **)exempt, ARRAY_SIZE(exempt), dev_name(dev)) < 0;
}

/**
 * dma_arena_attach - give a device an arena, if the boot arguments ask for that
 * @dev: is about to be probed
 *
 * Return: 0, or an error that fails the probe.  Carrying on would leave the
 * device less confined than was asked for.
 */
int dma_arena_attach(struct device *dev)
{
	struct dma_arena *arena;
	int err;

	if (!dma_arena_wanted(dev) || !use_dma_iommu(dev) || driver_manages_dma(dev))
		return 0;
	if (!dev_is_dma_coherent(dev) || dev->iommu->attach_deferred) {
		dev_warn(dev, "cannot use shadow buffers\n");
		return 0;
	}

	/* The bus gives its claim up before the detach, and the domain must last until then. */
	err = iommu_device_use_default_domain(dev);
	if (err)
		return err;

	arena = kzalloc(sizeof(*arena), GFP_KERNEL);
	if (!arena) {
		iommu_device_unuse_default_domain(dev);
		return -ENOMEM;
	}
	kref_init(&arena->ref);
	arena->release = arena_release;
	spin_lock_init(&arena->lock);
	arena->dev = dev;
	arena->domain = iommu_get_dma_domain(dev);
	dev->iommu->arena = arena;

	arena->stats = __alloc_percpu(NR_ARENA_STATS * sizeof(long), sizeof(long));
	arena->shadow = shadow_create();
	arena->shrinker = shrinker_alloc(0, "dma-arena-%s", dev_name(dev));
	if (!arena->stats || !arena->shadow || !arena->shrinker || damn_create(arena) ||
	    device_create_file(dev, &dev_attr_dma_protection)) {
		dma_arena_detach(dev);
		return -ENOMEM;
	}

	arena->shrinker->count_objects = arena_shrink_count;
	arena->shrinker->scan_objects = arena_shrink_scan;
	arena->shrinker->private_data = arena;
	arena->shrinker->batch = 1 << CHUNK_ORDER;
	shrinker_register(arena->shrinker);
	arena->debugfs = debugfs_create_file(dev_name(dev), 0400, debugfs_root, arena,
					     &arena_stats_fops);
	dma_reset_need_sync(dev);
	return 0;
}

/**
 * dma_arena_detach - take every chunk away from a device
 * @dev: its driver has gone
 *
 * Chunks that sockets still hold stay, unmapped, until they are let go.
 */
void dma_arena_detach(struct device *dev)
{
	struct dma_arena *arena = dev_dma_arena(dev);

	if (!arena)
		return;

	device_remove_file(dev, &dev_attr_dma_protection);
	debugfs_remove(arena->debugfs);
	shrinker_free(arena->shrinker);
	WRITE_ONCE(dev->iommu->arena, NULL);
	damn_destroy(arena->damn);
	shadow_destroy(arena);

	while (dma_arena_unmap_one(arena))
		cond_resched();
	if (arena->window)
		__free_iova(iommu_dma_iovad(iommu_get_dma_domain(dev)), arena->window);
	dma_arena_put(arena);
	iommu_device_unuse_default_domain(dev);
}

static int __init dma_arena_init(void)
{
	/* What still has to be mapped, such as rings, must not leave a window either. */
	if (shadow_enabled || damn_wanted())
		iommu_set_dma_strict();
	debugfs_root = debugfs_create_dir("dma_arena", NULL);
	return 0;
}
postcore_initcall(dma_arena_init);
