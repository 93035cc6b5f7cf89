// SPDX-License-Identifier: GPL-2.0-only
/*
 * KUnit tests of shadow buffers and DAMN.
 */
#include <linux/cpu.h>
#include <linux/dma-arena-test.h>
#include <linux/dma-mapping.h>
#include <linux/file.h>
#include <linux/mman.h>
#include <linux/pci.h>
#include <linux/prandom.h>
#include <linux/shmem_fs.h>

#include "damn.h"

#define LIVE	64

/* In 6.12 they are a number. */
#ifndef EMPTY_VMA_FLAGS
#define EMPTY_VMA_FLAGS	0
#endif

static void shadow_copies_by_direction(struct kunit *test)
{
	u8 *buffer = kunit_kmalloc(test, 300, GFP_KERNEL), *copy;
	struct device *dev = test->priv;
	dma_addr_t dma;

	memset(buffer, 'a', 300);
	dma = dma_map_single(dev, buffer, 300, DMA_TO_DEVICE);
	KUNIT_ASSERT_FALSE(test, dma_mapping_error(dev, dma));
	copy = as_device(dev, dma);
	KUNIT_EXPECT_PTR_NE(test, virt_to_page(copy), virt_to_page(buffer));
	KUNIT_EXPECT_MEMEQ(test, copy, buffer, 300);
	copy[0] = 'x';
	dma_unmap_single(dev, dma, 300, DMA_TO_DEVICE);
	KUNIT_EXPECT_EQ(test, buffer[0], 'a');

	dma = dma_map_single(dev, buffer, 300, DMA_FROM_DEVICE);
	KUNIT_ASSERT_FALSE(test, dma_mapping_error(dev, dma));
	copy = as_device(dev, dma);
	KUNIT_EXPECT_NULL(test, memchr_inv(copy, 0, 300));
	memset(copy, 'b', 300);
	dma_sync_single_range_for_cpu(dev, dma, 100, 50, DMA_FROM_DEVICE);
	dma_unmap_single_attrs(dev, dma, 300, DMA_FROM_DEVICE, DMA_ATTR_SKIP_CPU_SYNC);
	KUNIT_EXPECT_NULL(test, memchr_inv(buffer, 'a', 100));
	KUNIT_EXPECT_NULL(test, memchr_inv(buffer + 100, 'b', 50));
	KUNIT_EXPECT_NULL(test, memchr_inv(buffer + 150, 'a', 150));
}

static void shadow_clamps_a_sync(struct kunit *test)
{
	u8 *buffer = kunit_kzalloc(test, 256, GFP_KERNEL);
	struct device *dev = test->priv;
	dma_addr_t dma = dma_map_single(dev, buffer, 100, DMA_FROM_DEVICE);

	KUNIT_ASSERT_FALSE(test, dma_mapping_error(dev, dma));
	memset(as_device(dev, dma), 'b', 128);
	/* Below the DMA API, whose debug code would rightly complain. */
	dma_arena_sync(dev_dma_arena(dev), dma, 256, true);
	dma_unmap_single(dev, dma, 100, DMA_FROM_DEVICE);
	KUNIT_EXPECT_NULL(test, memchr_inv(buffer, 'b', 100));
	KUNIT_EXPECT_NULL(test, memchr_inv(buffer + 100, 0, 156));
}

static void an_external_device_has_the_same_limit(struct kunit *test)
{
	struct pci_dev *pdev = to_pci_dev((struct device *)test->priv);
	size_t limit = dma_max_mapping_size(&pdev->dev);
	bool was_untrusted = pdev->untrusted;

	pdev->untrusted = true;
	KUNIT_EXPECT_EQ(test, dma_max_mapping_size(&pdev->dev), limit);
	pdev->untrusted = was_untrusted;
}

struct mapping {
	u8 *buffer;
	size_t size;
	dma_addr_t dma;
	bool is_damn;
};

static void mapping_make(struct kunit *test, struct mapping *m, u8 mark, struct rnd_state *random)
{
	struct device *dev = test->priv;

	m->is_damn = prandom_u32_state(random) & 1;
	m->size = 1 + prandom_u32_state(random) % (1 << prandom_u32_state(random) % 18);
	if (m->is_damn) {
		m->size = min(m->size, DAMN_MAX_SIZE);
		m->buffer = damn_alloc(dev, DMA_BIDIRECTIONAL, m->size, GFP_KERNEL);
	} else {
		/* Two mappings may not share a cache line. */
		m->buffer = kmalloc(L1_CACHE_ALIGN(m->size), GFP_KERNEL);
	}
	KUNIT_ASSERT_NOT_NULL(test, m->buffer);

	memset(m->buffer, mark, m->size);
	m->dma = dma_map_single(dev, m->buffer, m->size, DMA_BIDIRECTIONAL);
	KUNIT_ASSERT_FALSE(test, dma_mapping_error(dev, m->dma));
	KUNIT_ASSERT_EQ(test, as_device(dev, m->dma) == m->buffer, m->is_damn);
}

/* Had two live mappings overlapped, one would have lost its mark. */
static void mapping_end(struct kunit *test, struct mapping *m, u8 mark)
{
	struct device *dev = test->priv;

	KUNIT_ASSERT_NULL(test, memchr_inv(as_device(dev, m->dma), mark, m->size));
	memset(as_device(dev, m->dma), (u8)~mark, m->size);
	dma_unmap_single(dev, m->dma, m->size, DMA_BIDIRECTIONAL);
	KUNIT_ASSERT_NULL(test, memchr_inv(m->buffer, (u8)~mark, m->size));
	if (m->is_damn)
		damn_free(m->buffer);
	else
		kfree(m->buffer);
	m->buffer = NULL;
}

static void random_mappings_stay_apart(struct kunit *test)
{
	struct mapping *live = kunit_kcalloc(test, LIVE, sizeof(*live), GFP_KERNEL);
	struct rnd_state random;
	int step, i;

	prandom_seed_state(&random, 1);
	for (step = 0; step < 2000; step++) {
		i = prandom_u32_state(&random) % LIVE;
		if (live[i].buffer)
			mapping_end(test, &live[i], i);
		else
			mapping_make(test, &live[i], i, &random);
	}
	for (i = 0; i < LIVE; i++)
		if (live[i].buffer)
			mapping_end(test, &live[i], i);
}

static void damn_checks_the_direction(struct kunit *test)
{
	struct device *dev = test->priv;
	struct page *page = damn_alloc_pages(dev, DMA_TO_DEVICE, 1, GFP_KERNEL);
	dma_addr_t dma;

	KUNIT_ASSERT_NOT_NULL(test, page);
	dma = dma_map_page(dev, page, 0, 2 * PAGE_SIZE, DMA_TO_DEVICE);
	KUNIT_ASSERT_FALSE(test, dma_mapping_error(dev, dma));
	KUNIT_EXPECT_PTR_EQ(test, as_device(dev, dma), page_address(page));
	dma_unmap_page(dev, dma, 2 * PAGE_SIZE, DMA_TO_DEVICE);

	dma = dma_map_page(dev, page, 0, PAGE_SIZE, DMA_FROM_DEVICE);
	KUNIT_ASSERT_FALSE(test, dma_mapping_error(dev, dma));
	KUNIT_EXPECT_PTR_NE(test, as_device(dev, dma), page_address(page));
	dma_unmap_page(dev, dma, PAGE_SIZE, DMA_FROM_DEVICE);
	damn_free_pages(page, 1);

	KUNIT_EXPECT_NULL(test, damn_alloc(dev, DMA_TO_DEVICE, DAMN_MAX_SIZE + 1, GFP_KERNEL));
	page = damn_alloc_pages(NULL, DMA_TO_DEVICE, 1, GFP_KERNEL);
	KUNIT_ASSERT_NOT_NULL(test, page);
	KUNIT_EXPECT_NULL(test, damn_chunk_of(page));
	damn_free_pages(page, 1);
}

static void damn_reuses_chunks(struct kunit *test)
{
	struct dma_arena *arena = dev_dma_arena(test->priv);
	unsigned long maps = dma_arena_stat(arena, STAT_MAPS);
	int i;

	for (i = 0; i < 1000; i++) {
		void *buffer = damn_alloc(test->priv, DMA_TO_DEVICE, SZ_32K, GFP_KERNEL);

		KUNIT_ASSERT_NOT_NULL(test, buffer);
		damn_free(buffer);
	}
	KUNIT_EXPECT_LE(test, dma_arena_stat(arena, STAT_MAPS) - maps, 2 * num_online_cpus());
}

/* It would be changed behind the process's back, or never be. */
static void shared_memory_is_refused(struct kunit *test)
{
	unsigned long address = kunit_vm_mmap(test, NULL, 0, PAGE_SIZE, PROT_READ | PROT_WRITE,
					      MAP_ANONYMOUS | MAP_PRIVATE, 0);
	struct device *dev = test->priv;
	struct page *page;
	dma_addr_t dma;

	KUNIT_ASSERT_EQ(test, pin_user_pages_fast(address, 1, FOLL_WRITE, &page), 1);
	dma = dma_map_page(dev, page, 0, PAGE_SIZE, DMA_BIDIRECTIONAL);
	KUNIT_EXPECT_TRUE(test, dma_mapping_error(dev, dma));
	dma = dma_map_page_attrs(dev, page, 0, PAGE_SIZE, DMA_TO_DEVICE, DMA_ATTR_NO_KERNEL_MAPPING);
	KUNIT_EXPECT_TRUE(test, dma_mapping_error(dev, dma));

	/* Direct I/O goes one way, and ends. */
	dma = dma_map_page(dev, page, 0, PAGE_SIZE, DMA_FROM_DEVICE);
	KUNIT_ASSERT_FALSE(test, dma_mapping_error(dev, dma));
	dma_unmap_page(dev, dma, PAGE_SIZE, DMA_FROM_DEVICE);
	unpin_user_page(page);
}

static bool can_share(struct device *dev, struct page *page)
{
	dma_addr_t dma = dma_map_page(dev, page, 0, PAGE_SIZE, DMA_BIDIRECTIONAL);

	if (dma_mapping_error(dev, dma))
		return false;
	dma_unmap_page(dev, dma, PAGE_SIZE, DMA_BIDIRECTIONAL);
	return true;
}

/* As TTM maps a buffer, which no process has yet */
static void a_gpu_gets_no_copy(struct kunit *test)
{
	struct page *page = virt_to_page(kunit_kzalloc(test, PAGE_SIZE, GFP_KERNEL));
	struct pci_dev *pdev = to_pci_dev((struct device *)test->priv);
	unsigned int class = pdev->class;

	KUNIT_EXPECT_TRUE(test, can_share(&pdev->dev, page));
	pdev->class = PCI_CLASS_DISPLAY_VGA << 8;
	KUNIT_EXPECT_FALSE(test, can_share(&pdev->dev, page));
	pdev->class = PCI_BASE_CLASS_ACCELERATOR << 16;
	KUNIT_EXPECT_FALSE(test, can_share(&pdev->dev, page));
	pdev->class = class;
}

/* As GEM does, on any bus */
static void shmem_gets_no_copy(struct kunit *test)
{
	struct file *file;
	struct page *page;

	if (!IS_ENABLED(CONFIG_SHMEM))
		kunit_skip(test, "needs CONFIG_SHMEM");

	file = shmem_file_setup("buffer", PAGE_SIZE, EMPTY_VMA_FLAGS);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, file);
	page = shmem_read_mapping_page(file->f_mapping, 0);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, page);
	KUNIT_EXPECT_FALSE(test, can_share(test->priv, page));
	put_page(page);
	fput(file);
}

/* While the group is claimed, writing its type cannot free the domain. */
static void the_domain_outlasts_the_claim_of_the_bus(struct kunit *test)
{
	struct device *dev = test->priv;

	iommu_device_unuse_default_domain(dev);
	KUNIT_EXPECT_TRUE(test, iommu_group_dma_owner_claimed(dev->iommu_group));
	KUNIT_EXPECT_EQ(test, iommu_device_use_default_domain(dev), 0);
}

/* One byte of each chunk is kept, as by a peer that does not acknowledge it. */
static void senders_pin_a_bounded_amount(struct kunit *test)
{
	unsigned long most = max(totalram_pages() << PAGE_SHIFT >> 5, SZ_4M) / CHUNK_SIZE;
	void **kept = kunit_kcalloc(test, most + 1, sizeof(*kept), GFP_KERNEL);
	struct device *dev = test->priv;
	unsigned long count;
	void *received;

	for (count = 0; count <= most; count++) {
		size_t size = CHUNK_SIZE;

		kept[count] = damn_alloc_stream(dev, &size, GFP_KERNEL);
		if (!kept[count])
			break;
	}
	KUNIT_EXPECT_LE(test, count, most);
	KUNIT_EXPECT_GT(test, count, most / 2);
	received = damn_alloc(dev, DMA_FROM_DEVICE, DAMN_MAX_SIZE, GFP_KERNEL);
	KUNIT_EXPECT_NOT_NULL(test, received);

	if (received)
		damn_free(received);
	while (count--)
		damn_free(kept[count]);
	damn_drain(dev_dma_arena(dev)->damn);
}

/* Frees all that is idle first, since the shrinker may do so at any time. */
static unsigned long bytes_in_use(struct dma_arena *arena)
{
	damn_drain(arena->damn);
	shadow_shrink(arena->shadow, ULONG_MAX);
	return dma_arena_stat(arena, STAT_MAPPED_BYTES);
}

static void receive_survives_fragmented_memory(struct kunit *test)
{
	struct dma_arena *arena = dev_dma_arena(test->priv);
	void **buffers = kunit_kcalloc(test, 256, sizeof(*buffers), GFP_KERNEL);
	unsigned long mapped;
	dma_addr_t dma;
	LIST_HEAD(kept);
	int count;

	mapped = bytes_in_use(arena);
	fragment_memory(&kept, CHUNK_ORDER);
	for (count = 0; count < 256; count++) {
		buffers[count] = damn_alloc_rx(test->priv, 2048, &dma, GFP_ATOMIC);
		if (!buffers[count])
			break;
		KUNIT_EXPECT_PTR_EQ(test, as_device(test->priv, dma), buffers[count]);
	}
	KUNIT_EXPECT_EQ(test, count, 256);

	unfragment_memory(&kept);
	while (count--)
		damn_free(buffers[count]);
	KUNIT_EXPECT_EQ(test, bytes_in_use(arena), mapped);
}

static long use_a_chunk(void *dev)
{
	void *buffer = damn_alloc(dev, DMA_FROM_DEVICE, 2048, GFP_KERNEL);

	if (buffer)
		damn_free(buffer);
	return buffer ? 0 : -ENOMEM;
}

static void an_offline_cpu_keeps_no_chunk(struct kunit *test)
{
	struct dma_arena *arena = dev_dma_arena(test->priv);
	bool was_online = cpu_online(1);
	unsigned long mapped;

	if (!IS_ENABLED(CONFIG_HOTPLUG_CPU) || !cpu_present(1))
		kunit_skip(test, "needs a second CPU that can be unplugged");

	mapped = bytes_in_use(arena);
	KUNIT_ASSERT_GE(test, add_cpu(1), 0);
	KUNIT_EXPECT_EQ(test, work_on_cpu(1, use_a_chunk, test->priv), 0);
	KUNIT_EXPECT_EQ(test, remove_cpu(1), 0);
	KUNIT_EXPECT_GT(test, dma_arena_stat(arena, STAT_MAPPED_BYTES), mapped);
	KUNIT_EXPECT_EQ(test, bytes_in_use(arena), mapped);
	if (was_online)
		KUNIT_EXPECT_EQ(test, add_cpu(1), 0);
}

static struct kunit_case arena_cases[] = {
	KUNIT_CASE(shadow_copies_by_direction),
	KUNIT_CASE(shadow_clamps_a_sync),
	KUNIT_CASE(an_external_device_has_the_same_limit),
	KUNIT_CASE(random_mappings_stay_apart),
	KUNIT_CASE(damn_checks_the_direction),
	KUNIT_CASE(damn_reuses_chunks),
	KUNIT_CASE(shared_memory_is_refused),
	KUNIT_CASE(a_gpu_gets_no_copy),
	KUNIT_CASE(shmem_gets_no_copy),
	KUNIT_CASE(the_domain_outlasts_the_claim_of_the_bus),
	KUNIT_CASE(senders_pin_a_bounded_amount),
	KUNIT_CASE_SLOW(receive_survives_fragmented_memory),
	KUNIT_CASE_SLOW(an_offline_cpu_keeps_no_chunk),
	{}
};

static struct kunit_suite arena_suite = {
	.name = "dma-arena",
	.init = arena_test_init,
	.exit = arena_test_exit,
	.test_cases = arena_cases,
};

kunit_test_suite(arena_suite);
