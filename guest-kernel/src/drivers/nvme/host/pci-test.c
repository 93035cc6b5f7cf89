// SPDX-License-Identifier: GPL-2.0-only
/* A KUnit test of the host memory buffer, which QEMU's model lacks.  pci.c includes it. */
#include <linux/dma-arena-test.h>

static void host_memory_is_not_freed_by_its_table(struct kunit *test)
{
	struct nvme_dev *dev = kunit_kzalloc(test, sizeof(*dev), GFP_KERNEL);
	u64 chunk_size = PAGE_SIZE * MAX_ORDER_NR_PAGES;
	dma_addr_t first, second;

	KUNIT_ASSERT_NOT_NULL(test, dev);
	dev->dev = test->priv;
	KUNIT_ASSERT_EQ(test, nvme_alloc_host_mem(dev, 0, chunk_size + 2 * PAGE_SIZE), 0);
	KUNIT_ASSERT_GE(test, dev->nr_host_mem_descs, 2);
	first = le64_to_cpu(dev->host_mem_descs[0].addr);
	second = le64_to_cpu(dev->host_mem_descs[1].addr);
	KUNIT_EXPECT_NOT_NULL(test, as_device(dev->dev, second));

	/* The device swaps one address for the other. */
	dev->host_mem_descs[1].addr = cpu_to_le64(first);
	nvme_free_host_mem(dev);
	KUNIT_EXPECT_NULL(test, as_device(dev->dev, first));
	KUNIT_EXPECT_NULL(test, as_device(dev->dev, second));
}

static struct kunit_case nvme_pci_cases[] = {
	KUNIT_CASE(host_memory_is_not_freed_by_its_table),
	{}
};

static struct kunit_suite nvme_pci_suite = {
	.name = "nvme-pci",
	.init = arena_test_init,
	.exit = arena_test_exit,
	.test_cases = nvme_pci_cases,
};

kunit_test_suite(nvme_pci_suite);
