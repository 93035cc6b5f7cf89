// SPDX-License-Identifier: GPL-2.0-only
/*
 * Kernel memory for dmagate's canaries.
 *
 * The module owns a page, two kmalloc objects that share a page, and a
 * dma_pool.  On request it maps them for the device under test, as that
 * device's driver might, so a scenario can test the DMA API where no real I/O
 * has the needed shape.  It touches no memory but its own.
 */
#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "canary.h"

#define OBJECT_SIZE	1024
#define BLOCK_BYTES	64
#define MAX_BLOCKS	4
#define FLUSH_MSECS	30	/* Linux sets its timer for 10, and rounds that up to ticks. */

/* These and the request are mirrored in harness/dmagate/guest/module.py. */
enum canary_command {
	CANARY_DESCRIBE = 0xdc00,
	CANARY_FILL,
	CANARY_COUNT,
	CANARY_MAP,
	CANARY_UNMAP,
	CANARY_UNMAP_AT_UNBIND,
	CANARY_POOL_ALLOC,
	CANARY_POOL_FREE,
	CANARY_POOL_DESTROY,
};

enum { CANARY_PAGE, CANARY_BUFFER, CANARY_NEIGHBOUR, CANARY_OBJECTS };

struct canary_request {
	u32 object;
	u32 device_writes;
	u8 pattern[16];
	/* results */
	u64 address;
	u64 physical;
	u64 dma;
};

struct canary {
	kaddr_t address;
	size_t size;
	bool mapped;
	dma_addr_t dma;
	int direction;
};

static struct canary canaries[CANARY_OBJECTS];

static kaddr_t pool, name;
static struct canary blocks[MAX_BLOCKS];
static unsigned int nr_blocks;

static long canary_count(struct canary *canary, const u8 pattern[16])
{
	u8 bytes[canary->size];
	long count = 0;

	kernel_read(bytes, canary->address, canary->size);
	for (size_t offset = 0; offset < canary->size; offset += 16)
		count += !memcmp(bytes + offset, pattern, 16);
	return count;
}

static int canary_map(struct canary *canary, bool device_writes)
{
	struct device *device = tested_device();
	kaddr_t page = virt_to_page(canary->address);

	if (canary->mapped)
		return -EBUSY;

	canary->direction = device_writes ? DMA_FROM_DEVICE : DMA_TO_DEVICE;
	canary->dma = ask(dma_map_page_attrs, device->dev, page, canary->address % PAGE_BYTES,
			  canary->size, canary->direction, 0);
	if (dma_mapping_error(device, canary->dma))
		return -ENOMEM;
	canary->mapped = true;
	return 0;
}

static int canary_unmap(struct canary *canary, kaddr_t dev)
{
	if (!canary->mapped)
		return -EINVAL;

	tell(dma_unmap_page_attrs, dev, canary->dma, canary->size, canary->direction, 0);
	canary->mapped = false;
	return 0;
}

/*
 * As the driver goes, unmap the memory and give it its next owner.  There is a stop point on either
 * side, the second before the rest of the teardown can sleep until a flush.  kfree_link() is only a
 * function of the right type to stand in for.
 *
 * The driver's own unmaps have set the flush timer.  It has to expire first: every unbind takes
 * about as long, so a timer that closed the window once could do so in each trial.
 */
static int canary_unmap_at_unbind(struct canary *canary, const u8 next_pattern[16])
{
	kaddr_t dev = tested_device()->dev;

	if (!canary->mapped)
		return -EINVAL;

	kernel_stand_in(kernel.kfree_link, canary->address);
	tell(msleep, FLUSH_MSECS);
	tell(getppid, 0);
	canary_unmap(canary, dev);
	kernel_fill(canary->address, canary->size, next_pattern);
	tell(getppid, 0);
	kernel_result();
	return (int)ask(devm_add_action, dev, kernel.kfree_link, canary->address, name);
}

static struct canary *canary_pool_alloc(void)
{
	struct canary *block = &blocks[nr_blocks];

	if (!pool) {
		kaddr_t dev = tested_device()->dev;

		pool = ask(dma_pool_create, name, dev, BLOCK_BYTES, BLOCK_BYTES, 0, NUMA_NO_NODE);
	}
	if (!pool || nr_blocks == MAX_BLOCKS)
		return NULL;

	block->address = ask(dma_pool_alloc, pool, GFP_KERNEL, dma_handle);
	if (!block->address)
		return NULL;
	block->dma = kernel_word(dma_handle);
	nr_blocks++;
	return block;
}

/* The block that was allocated first is freed last, and so heads the free list. */
static void canary_pool_free(void)
{
	for (; nr_blocks; nr_blocks--)
		tell(dma_pool_free, pool, blocks[nr_blocks - 1].address, blocks[nr_blocks - 1].dma);
}

long objects_execute(unsigned int command, void *arg)
{
	struct canary_request *request = arg;
	struct canary *canary;
	long result = 0;

	if (request->object >= CANARY_OBJECTS)
		return -EINVAL;
	canary = &canaries[request->object];

	switch (command) {
	case CANARY_DESCRIBE:
		request->physical = virt_to_phys(canary->address);
		break;
	case CANARY_FILL:
		kernel_fill(canary->address, canary->size, request->pattern);
		break;
	case CANARY_COUNT:
		return canary_count(canary, request->pattern);
	case CANARY_MAP:
		result = canary_map(canary, request->device_writes);
		break;
	case CANARY_UNMAP:
		return canary_unmap(canary, tested_device()->dev);
	case CANARY_UNMAP_AT_UNBIND:
		return canary_unmap_at_unbind(canary, request->pattern);
	case CANARY_POOL_ALLOC:
		canary = canary_pool_alloc();
		if (!canary)
			return -ENOMEM;
		break;
	case CANARY_POOL_FREE:
		canary_pool_free();
		break;
	case CANARY_POOL_DESTROY:
		canary_pool_free();
		tell(dma_pool_destroy, pool);
		pool = 0;
		break;
	default:
		return -ENOTTY;
	}

	request->address = canary->address;
	request->dma = canary->dma;
	return result;
}

/*
 * Allocate until two objects share a page, which takes few tries even in a
 * shuffled slab.  In a page of more than 4 KiB, they lie at opposite ends.
 */
static void canary_find_neighbours(kaddr_t zeros)
{
	const u64 frame = ~(PAGE_BYTES - 1) << 8 >> 8;	/* less KASAN's tag */
	kaddr_t objects[64];
	int count;

	/* The arguments of kmalloc's own functions depend on the config. */
	for (count = 0; count < LENGTH_OF(objects); count++)
		objects[count] = ask(kmemdup_nul, zeros, OBJECT_SIZE - 1, GFP_KERNEL);

	while (count--) {
		for (int i = 0; i < count && !canaries[CANARY_BUFFER].address; i++) {
			kaddr_t one = objects[i], other = objects[count];
			u64 here = one % PAGE_BYTES, there = other % PAGE_BYTES;

			if (one && other && !((one ^ other) & frame) &&
			    MAX(here, there) - MIN(here, there) + 4096 > PAGE_BYTES) {
				canaries[CANARY_BUFFER].address = one;
				canaries[CANARY_NEIGHBOUR].address = other;
				objects[i] = 0;
				objects[count] = 0;
			}
		}
		tell(kfree, objects[count]);
	}
	canaries[CANARY_BUFFER].size = OBJECT_SIZE;
	canaries[CANARY_NEIGHBOUR].size = OBJECT_SIZE;
}

/* Nothing is ever freed: a fault may have left the kernel pointing at this memory. */
long objects_start(void)
{
	name = kernel_string("canary");
	canaries[CANARY_PAGE].address = kernel_pages(PAGE_BYTES);
	canaries[CANARY_PAGE].size = PAGE_BYTES;
	canary_find_neighbours(canaries[CANARY_PAGE].address);
	return canaries[CANARY_BUFFER].address ? 0 : -ENOMEM;
}
