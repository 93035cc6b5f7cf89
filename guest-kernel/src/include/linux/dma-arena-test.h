/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * For KUnit suites that need a device with an arena.
 *
 * They borrow the first network device that has one, so boot with iommu.damn=1
 * and leave that interface down.  The tests play the device, by going through
 * the IOMMU's tables.
 */
#ifndef _LINUX_DMA_ARENA_TEST_H
#define _LINUX_DMA_ARENA_TEST_H

#include <kunit/test.h>
#include <linux/damn.h>
#include <linux/io.h>
#include <linux/iommu.h>
#include <linux/pci.h>

static inline void *as_device(struct device *dev, dma_addr_t dma)
{
	phys_addr_t phys = iommu_iova_to_phys(iommu_get_domain_for_dev(dev), dma);

	return phys ? phys_to_virt(phys) : NULL;
}

/* Keeps one page of every free block of that order. */
static inline void fragment_memory(struct list_head *kept, unsigned int order)
{
	struct page *page;
	int i;

	while ((page = alloc_pages(GFP_NOWAIT | __GFP_MEMALLOC | __GFP_NOWARN, order))) {
		split_page(page, order);
		list_add(&page->lru, kept);
		for (i = 1; i < 1 << order; i++)
			__free_page(page + i);
	}
}

static inline void unfragment_memory(struct list_head *kept)
{
	struct page *page, *next;

	list_for_each_entry_safe(page, next, kept, lru)
		__free_page(page);
}

static inline int arena_test_init(struct kunit *test)
{
	struct pci_dev *pdev = NULL;

	while ((pdev = pci_get_base_class(PCI_BASE_CLASS_NETWORK, pdev))) {
		if (dev_uses_damn(&pdev->dev)) {
			test->priv = &pdev->dev;
			return 0;
		}
	}
	kunit_skip(test, "no network device uses DAMN");
}

static inline void arena_test_exit(struct kunit *test)
{
	put_device(test->priv);
}

#endif /* _LINUX_DMA_ARENA_TEST_H */
