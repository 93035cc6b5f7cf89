// SPDX-License-Identifier: GPL-2.0
/*
 * Uses the DMA API on the device under test, rightly or wrongly. Writing a
 * function's name to /sys/module/borrower/parameters/call runs it.
 */
#include <linux/ctype.h>
#include <linux/dma-mapping.h>
#include <linux/kprobes.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/scatterlist.h>
#include <linux/slab.h>

#define SIZE 512

static struct device *dev;
static struct scatterlist list[2];
static void *buffer;

static __always_inline dma_addr_t lend(void *memory)
{
	return dma_map_single(dev, memory, SIZE, DMA_FROM_DEVICE);
}

static noinline void rightly(void)
{
	dma_addr_t first = lend(buffer), second = lend(buffer), handle;
	void *ring = dma_alloc_coherent(dev, SIZE, &handle, GFP_KERNEL);

	dma_unmap_single(dev, first, SIZE, DMA_FROM_DEVICE);
	dma_unmap_single(dev, second, SIZE, DMA_FROM_DEVICE);
	dma_free_coherent(dev, SIZE, ring, handle);
	if (dma_map_sg(dev, list, 2, DMA_TO_DEVICE))
		dma_unmap_sg(dev, list, 2, DMA_TO_DEVICE);
}

static noinline void other_size(void)
{
	dma_unmap_single(dev, lend(buffer), SIZE / 2, DMA_FROM_DEVICE);
}

static dma_addr_t earlier;

static int interrupt(struct kprobe *probe, struct pt_regs *regs)
{
	dma_unmap_single(dev, earlier, SIZE / 2, DMA_FROM_DEVICE);
	return 0;
}

/* The probe runs inside a map and on its stack, as an interrupt of a softirq does. */
static noinline void interrupted(void)
{
	struct kprobe probe = { .symbol_name = "iommu_dma_map_page", .pre_handler = interrupt };
	dma_addr_t handle;

	earlier = lend(buffer);
	if (register_kprobe(&probe))
		return;
	handle = lend(buffer);
	unregister_kprobe(&probe);
	dma_unmap_single(dev, handle, SIZE, DMA_FROM_DEVICE);
}

static noinline void other_direction(void)
{
	dma_unmap_single(dev, lend(buffer), SIZE, DMA_TO_DEVICE);
}

static noinline void other_call(void)
{
	dma_addr_t handle;

	if (dma_alloc_coherent(dev, SIZE, &handle, GFP_KERNEL))
		dma_unmap_single(dev, handle, SIZE, DMA_BIDIRECTIONAL);
}

static noinline void other_entries(void)
{
	if (dma_map_sg(dev, list, 2, DMA_TO_DEVICE))
		dma_unmap_sg(dev, list, 1, DMA_TO_DEVICE);
}

static noinline void other_memory(void)
{
	dma_addr_t first, second;
	void *one = dma_alloc_coherent(dev, SIZE, &first, GFP_KERNEL);
	void *other = dma_alloc_coherent(dev, SIZE, &second, GFP_KERNEL);

	dma_free_coherent(dev, SIZE, other, first);
	dma_free_coherent(dev, SIZE, one, second);
}

static __always_inline void show(struct page *page, size_t offset)
{
	dma_addr_t handle = dma_map_page(dev, page, offset, 1, DMA_TO_DEVICE);

	dma_unmap_page(dev, handle, 1, DMA_TO_DEVICE);
}

static noinline void stack(void)
{
	char byte = 0;

	show(vmalloc_to_page(&byte), offset_in_page(&byte));
}

static noinline void constant(void)
{
	show(virt_to_page(_ctype), offset_in_page(_ctype));
}

static noinline void twice(void)
{
	dma_addr_t handle = lend(buffer);

	dma_unmap_single(dev, handle, SIZE, DMA_FROM_DEVICE);
	dma_unmap_single(dev, handle, SIZE, DMA_FROM_DEVICE);
}

static noinline void free_object(void)
{
	void *object = kzalloc(SIZE, GFP_KERNEL);
	dma_addr_t handle = lend(object);

	kfree(object);
	dma_unmap_single(dev, handle, SIZE, DMA_FROM_DEVICE);
}

static noinline void free_a_page(void)
{
	unsigned long page = get_zeroed_page(GFP_KERNEL);
	dma_addr_t handle = lend((void *)page);

	free_page(page);
	dma_unmap_single(dev, handle, SIZE, DMA_FROM_DEVICE);
}

static noinline void free_around(void)
{
	void *object = kzalloc(2 * SIZE, GFP_KERNEL);
	dma_addr_t first = lend(object + SIZE / 2), second = lend(object + SIZE);

	kfree(object);
	kfree(kzalloc(2 * SIZE, GFP_KERNEL));	/* its next owner is not to blame */
	dma_unmap_single(dev, first, SIZE, DMA_FROM_DEVICE);
	dma_unmap_single(dev, second, SIZE, DMA_FROM_DEVICE);
}

static noinline void free_before_a_page(void)
{
	void *object = kzalloc(2 * PAGE_SIZE, GFP_KERNEL);
	dma_addr_t handle = lend(object + PAGE_SIZE + SIZE);

	kfree(object);
	dma_unmap_single(dev, handle, SIZE, DMA_FROM_DEVICE);
}

static noinline void free_from_a_cache(void)
{
	struct kmem_cache *cache = kmem_cache_create("borrower", SIZE + 88, 0, 0, NULL);
	void *object = kmem_cache_zalloc(cache, GFP_KERNEL);
	dma_addr_t handle = lend(object + 88);

	kmem_cache_free(cache, object);
	dma_unmap_single(dev, handle, SIZE, DMA_FROM_DEVICE);
	kmem_cache_destroy(cache);
}

/* The objects fill several slabs, and every other one is lent. */
static noinline void free_neighbours(void)
{
	dma_addr_t handles[32];
	void *objects[64];

	for (int i = 0; i < ARRAY_SIZE(objects); i++)
		objects[i] = kzalloc(i % 4 ? SIZE : 8 * SIZE, GFP_KERNEL);
	for (int i = 0; i < ARRAY_SIZE(handles); i++)
		handles[i] = lend(objects[2 * i]);
	for (int i = 0; i < ARRAY_SIZE(handles); i++)
		kfree(objects[2 * i + 1]);
	for (int i = 0; i < ARRAY_SIZE(handles); i++) {
		dma_unmap_single(dev, handles[i], SIZE, DMA_FROM_DEVICE);
		kfree(objects[2 * i]);
	}
}

/* Behind an IOMMU, the two entries become one loan. */
static __always_inline void lend_second(struct scatterlist *entries, void *memory)
{
	sg_init_table(entries, 2);
	sg_set_buf(&entries[0], buffer, PAGE_SIZE);
	sg_set_buf(&entries[1], memory, SIZE);
	WARN_ON(!dma_map_sg(dev, entries, 2, DMA_FROM_DEVICE));
}

static noinline void free_listed_page(void)
{
	unsigned long page = get_zeroed_page(GFP_KERNEL);
	struct scatterlist entries[2];

	lend_second(entries, (void *)page);
	free_page(page);
	dma_unmap_sg(dev, entries, 2, DMA_FROM_DEVICE);
}

static noinline void free_listed_object(void)
{
	void *object = kzalloc(2 * SIZE, GFP_KERNEL);
	struct scatterlist entries[2];

	lend_second(entries, object + SIZE);
	kfree(object);
	dma_unmap_sg(dev, entries, 2, DMA_FROM_DEVICE);
}

static noinline void leak(void)
{
	lend(buffer);
}

static noinline void leak_and_free(void)
{
	void *object = kzalloc(SIZE, GFP_KERNEL);

	lend(object);
	kfree(object);
}

static noinline void leak_two_sorts(void)
{
	dma_addr_t handle;

	lend(buffer);
	dma_alloc_coherent(dev, SIZE, &handle, GFP_KERNEL);
}

static const struct {
	const char *name;
	void (*function)(void);
} calls[] = {
	{ "rightly", rightly },
	{ "other_size", other_size },
	{ "interrupted", interrupted },
	{ "other_direction", other_direction },
	{ "other_call", other_call },
	{ "other_entries", other_entries },
	{ "other_memory", other_memory },
	{ "stack", stack },
	{ "constant", constant },
	{ "twice", twice },
	{ "free_object", free_object },
	{ "free_a_page", free_a_page },
	{ "free_around", free_around },
	{ "free_before_a_page", free_before_a_page },
	{ "free_from_a_cache", free_from_a_cache },
	{ "free_neighbours", free_neighbours },
	{ "free_listed_page", free_listed_page },
	{ "free_listed_object", free_listed_object },
	{ "leak", leak },
	{ "leak_and_free", leak_and_free },
	{ "leak_two_sorts", leak_two_sorts },
};

static int call(const char *name, const struct kernel_param *param)
{
	for (int i = 0; i < ARRAY_SIZE(calls); i++) {
		if (sysfs_streq(name, calls[i].name)) {
			calls[i].function();
			return 0;
		}
	}
	return -EINVAL;
}
module_param_call(call, call, NULL, NULL, 0200);

static int __init borrower_init(void)
{
	struct pci_dev *pdev = pci_get_domain_bus_and_slot(0, 1, 0);

	buffer = (void *)get_zeroed_page(GFP_KERNEL);
	if (!pdev || !buffer)
		return -ENOMEM;
	dev = &pdev->dev;
	sg_init_table(list, 2);
	sg_set_buf(&list[0], buffer, SIZE);
	sg_set_buf(&list[1], buffer + 2 * SIZE, SIZE);
	return 0;
}
module_init(borrower_init);

MODULE_DESCRIPTION("Misuses the DMA API, for the tests of dmagate's monitor");
MODULE_LICENSE("GPL");
