// SPDX-License-Identifier: GPL-2.0-only
/*
 * Kernel memory for dmagate's canaries.
 *
 * The module owns a page, two kmalloc objects that share a page, and a
 * dma_pool.  On request it maps them for the device under test, as that
 * device's driver might, so a scenario can test the DMA API where no real I/O
 * has the needed shape.  It touches no memory but its own.
 */
#include <linux/dma-mapping.h>
#include <linux/dmapool.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/pci.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "loans.h"

#define OBJECT_SIZE	1024
#define BLOCK_BYTES	64
#define MAX_BLOCKS	4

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
	void *address;
	size_t size;
	bool mapped;
	dma_addr_t dma;
	enum dma_data_direction direction;
	u8 next_pattern[16];
};

static char *device;
module_param(device, charp, 0444);
MODULE_PARM_DESC(device, "PCI address of the device under test");

static DEFINE_MUTEX(canary_lock);
static struct device *canary_dev;
static struct canary canaries[CANARY_OBJECTS];

static struct dma_pool *pool;
static struct canary blocks[MAX_BLOCKS];
static unsigned int nr_blocks;

static void canary_fill(struct canary *canary, const u8 pattern[16])
{
	size_t offset;

	for (offset = 0; offset < canary->size; offset += 16)
		memcpy(canary->address + offset, pattern, 16);
}

static long canary_count(struct canary *canary, const u8 pattern[16])
{
	size_t offset;
	long count = 0;

	for (offset = 0; offset < canary->size; offset += 16)
		count += !memcmp(canary->address + offset, pattern, 16);
	return count;
}

static int canary_map(struct canary *canary, bool device_writes)
{
	if (canary->mapped)
		return -EBUSY;

	canary->direction = device_writes ? DMA_FROM_DEVICE : DMA_TO_DEVICE;
	canary->dma = dma_map_single(canary_dev, canary->address, canary->size,
				     canary->direction);
	if (dma_mapping_error(canary_dev, canary->dma))
		return -ENOMEM;
	canary->mapped = true;
	return 0;
}

static int canary_unmap(struct canary *canary)
{
	if (!canary->mapped)
		return -EINVAL;

	dma_unmap_single(canary_dev, canary->dma, canary->size, canary->direction);
	canary->mapped = false;
	return 0;
}

/* A stop point, before the rest of the driver's teardown can sleep until a flush. */
static noinline void canary_unbound(void)
{
	barrier();
}

/* A stop point.  Runs as the driver goes; the memory then gets its next owner. */
static void canary_unbinding(void *data)
{
	struct canary *canary = data;

	mutex_lock(&canary_lock);
	canary_unmap(canary);
	canary_fill(canary, canary->next_pattern);
	canary_unbound();
	mutex_unlock(&canary_lock);
}

static struct canary *canary_pool_alloc(void)
{
	struct canary *block = &blocks[nr_blocks];

	if (!pool)
		pool = dma_pool_create("canary", canary_dev, BLOCK_BYTES, BLOCK_BYTES, 0);
	if (!pool || nr_blocks == MAX_BLOCKS)
		return NULL;

	block->address = dma_pool_alloc(pool, GFP_KERNEL, &block->dma);
	if (!block->address)
		return NULL;
	nr_blocks++;
	return block;
}

/* The block that was allocated first is freed last, and so heads the free list. */
static void canary_pool_free(void)
{
	for (; nr_blocks; nr_blocks--)
		dma_pool_free(pool, blocks[nr_blocks - 1].address, blocks[nr_blocks - 1].dma);
}

static long canary_execute(unsigned int command, struct canary_request *request)
{
	struct canary *canary = &canaries[request->object];
	long result = 0;

	switch (command) {
	case CANARY_DESCRIBE:
		request->physical = virt_to_phys(canary->address);
		break;
	case CANARY_FILL:
		canary_fill(canary, request->pattern);
		break;
	case CANARY_COUNT:
		return canary_count(canary, request->pattern);
	case CANARY_MAP:
		result = canary_map(canary, request->device_writes);
		break;
	case CANARY_UNMAP:
		return canary_unmap(canary);
	case CANARY_UNMAP_AT_UNBIND:
		memcpy(canary->next_pattern, request->pattern, sizeof(request->pattern));
		return devm_add_action(canary_dev, canary_unbinding, canary);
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
		dma_pool_destroy(pool);
		pool = NULL;
		break;
	default:
		return -ENOTTY;
	}

	request->address = (unsigned long)canary->address;
	request->dma = canary->dma;
	return result;
}

static long canary_ioctl(struct file *file, unsigned int command, unsigned long arg)
{
	struct canary_request __user *user = (void __user *)arg;
	struct canary_request request;
	long result;

	if (copy_from_user(&request, user, sizeof(request)))
		return -EFAULT;
	if (request.object >= CANARY_OBJECTS)
		return -EINVAL;

	mutex_lock(&canary_lock);
	result = canary_execute(command, &request);
	mutex_unlock(&canary_lock);

	return copy_to_user(user, &request, sizeof(request)) ? -EFAULT : result;
}

static const struct file_operations canary_fops = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = canary_ioctl,
};

static struct miscdevice canary_misc = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "dmagate-canary",
	.fops = &canary_fops,
};

/*
 * Allocate until two objects share a page, which takes few tries even in a
 * shuffled slab.  In a page of more than 4 KiB, they lie at opposite ends.
 */
static void __init canary_find_neighbours(void)
{
	void *objects[64];
	int count, i;

	for (count = 0; count < ARRAY_SIZE(objects); count++)
		objects[count] = kzalloc(OBJECT_SIZE, GFP_KERNEL);

	while (count--) {
		for (i = 0; i < count && !canaries[CANARY_BUFFER].address; i++) {
			unsigned long one = (unsigned long)objects[i];
			unsigned long other = (unsigned long)objects[count];

			if (one && other && PFN_DOWN(one) == PFN_DOWN(other) &&
			    max(one, other) - min(one, other) + SZ_4K > PAGE_SIZE) {
				swap(canaries[CANARY_BUFFER].address, objects[i]);
				swap(canaries[CANARY_NEIGHBOUR].address, objects[count]);
			}
		}
		kfree(objects[count]);
	}
	canaries[CANARY_BUFFER].size = OBJECT_SIZE;
	canaries[CANARY_NEIGHBOUR].size = OBJECT_SIZE;
}

/* A device that is removed and found again has a new struct device. */
static int canary_notice(struct notifier_block *block, unsigned long action, void *dev)
{
	if (action == BUS_NOTIFY_ADD_DEVICE && !strcmp(dev_name(dev), device)) {
		put_device(canary_dev);
		canary_dev = get_device(dev);
		loans_set_device(canary_dev);
	}
	return NOTIFY_DONE;
}

static struct notifier_block canary_notifier = { .notifier_call = canary_notice };

/* There is no exit: a fault may have left the kernel pointing at this memory. */
static int __init canary_init(void)
{
	int err = -ENOMEM;

	canary_dev = device ? bus_find_device_by_name(&pci_bus_type, NULL, device) : NULL;
	if (!canary_dev)
		return -ENODEV;
	loans_set_device(canary_dev);

	canaries[CANARY_PAGE].address = (void *)get_zeroed_page(GFP_KERNEL);
	canaries[CANARY_PAGE].size = PAGE_SIZE;
	canary_find_neighbours();
	if (canaries[CANARY_PAGE].address && canaries[CANARY_BUFFER].address)
		err = misc_register(&canary_misc);
	if (!err) {
		err = loans_init();
		if (err)
			misc_deregister(&canary_misc);
	}

	if (err) {
		free_page((unsigned long)canaries[CANARY_PAGE].address);
		kfree(canaries[CANARY_BUFFER].address);
		kfree(canaries[CANARY_NEIGHBOUR].address);
		put_device(canary_dev);
		return err;
	}
	WARN_ON(bus_register_notifier(&pci_bus_type, &canary_notifier));
	return 0;
}
module_init(canary_init);

MODULE_DESCRIPTION("Kernel memory for dmagate's canaries");
MODULE_LICENSE("GPL");
