// SPDX-License-Identifier: GPL-2.0-only
/*
 * Makes a batch of loans through the DMA API, as the harness describes them.
 *
 * A streaming loan is cut from the arena, a block of contiguous memory.  The
 * others are allocated by the DMA API, just after a secret has been left in
 * the pages that it will be given.
 *
 * This is also the driver of the spare device, which does no I/O of its own.
 */
#include <linux/dma-mapping.h>
#include <linux/dmapool.h>
#include <linux/iommu.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/scatterlist.h>
#include <linux/sizes.h>
#include <linux/uaccess.h>

#include "loans.h"

#define ARENA_SIZE	SZ_4M
#define MAX_SEGMENTS	320
#define SOILED_SIZE	((u32)SZ_32K)	/* larger free blocks take too long to fill each time */
#define SEG_BOUNDARY	(4 * PAGE_SIZE - 1)

/* All up to struct lent is mirrored in harness/dmagate/rules/module_lender.py. */
enum loans_command {
	LOANS_DESCRIBE = 0xdd00, LOANS_BEGIN, LOANS_END, LOANS_SOIL, LOANS_STARVE, LOANS_GO_HIGH
};

enum loan_call { SINGLE, PAGE, RESOURCE, LIST, COHERENT, POOL, PAGES, NONCONTIGUOUS };

enum loan_flag {
	SKIP_CPU_SYNC = BIT(0),
	WEAK_ORDERING = BIT(1),
	PRIVILEGED = BIT(2),
	FORCE_CONTIGUOUS = BIT(3),
	ALLOC_SINGLE_PAGES = BIT(4),
	ATOMIC = BIT(5),
	SYNCED = BIT(6),
	BOUNDARY = BIT(7),
};

/* A loan is described by its first segment, and the others follow that. */
struct segment {
	u32 offset;
	u32 length;
	u16 call, direction, flags, count;
};

struct batch {
	u16 count;
	u8 to_spare;
	/* What memory is filled with: beside a loan, in one to read, and in one to write */
	u8 around, data, old;
	u8 soil_first;		/* leave @old in free memory, for a protection's own buffers */
	u8 unused;
	struct segment segments[MAX_SEGMENTS];
};

/* One for each segment.  The length is 0 if it was refused, or merged into another. */
struct lent {
	u64 dma, length;
};

static DEFINE_MUTEX(loans_lock);
static struct device *tested_dev, *spare_dev;
static struct device *borrower;		/* NULL between batches */
static u64 usual_limit;
static void *arena;
static struct lent *lent;
static struct batch *next_batch;	/* the harness writes it directly */
static struct batch batch;
static struct scatterlist lists[MAX_SEGMENTS];
static void *allocated[MAX_SEGMENTS];
static struct dma_pool *pools[MAX_SEGMENTS];

#define for_each_loan(i) for (i = 0; i < batch.count; i += batch.segments[i].count)

static unsigned long attrs_of(const struct segment *loan)
{
	return (loan->flags & SKIP_CPU_SYNC ? DMA_ATTR_SKIP_CPU_SYNC : 0) |
	       (loan->flags & WEAK_ORDERING ? DMA_ATTR_WEAK_ORDERING : 0) |
	       (loan->flags & PRIVILEGED ? DMA_ATTR_PRIVILEGED : 0) |
	       (loan->flags & FORCE_CONTIGUOUS ? DMA_ATTR_FORCE_CONTIGUOUS : 0) |
	       (loan->flags & ALLOC_SINGLE_PAGES ? DMA_ATTR_ALLOC_SINGLE_PAGES : 0);
}

/* The pages that were freed last are the next to be allocated. */
static void fill_free_pages(size_t size, u8 byte)
{
	unsigned long pages[2];
	unsigned int order;
	int i;

	for (order = 0; order <= get_order(size); order++) {
		for (i = 0; i < ARRAY_SIZE(pages); i++)
			pages[i] = __get_free_pages(GFP_KERNEL | __GFP_NOWARN, order);
		while (i--) {
			if (pages[i])
				memset((void *)pages[i], byte, PAGE_SIZE << order);
			free_pages(pages[i], order);
		}
	}
}

/* Fill each streaming segment's pages, and @margin bytes on either side. */
static void fill_pages(u8 byte, long margin)
{
	struct segment *segment;

	for (segment = batch.segments; segment < batch.segments + batch.count; segment++) {
		long start = ALIGN_DOWN(segment->offset, PAGE_SIZE);
		long end = PAGE_ALIGN(segment->offset + segment->length);

		start = max_t(long, start - margin, 0);
		end = min_t(long, end + margin, ARENA_SIZE);
		if (segment->call <= LIST)
			memset(arena + start, byte, end - start);
	}
}

/* Hand part of a loan to the CPU, and perhaps back. */
static void sync_loan(int i, bool and_back)
{
	struct segment *loan = &batch.segments[i];
	size_t skipped = loan->length / 3, size;

	if (!(loan->flags & SYNCED))
		return;

	if (loan->call == LIST) {
		dma_sync_sg_for_cpu(borrower, &lists[i], loan->count, loan->direction);
		if (and_back)
			dma_sync_sg_for_device(borrower, &lists[i], loan->count, loan->direction);
		return;
	}

	/* Linux 6.1's swiotlb warns of a range that starts earlier in its slot than the mapping. */
	if ((lent[i].dma + skipped) % SZ_2K < (lent[i].dma & dma_get_min_align_mask(borrower)) % SZ_2K)
		skipped = round_down(skipped, SZ_2K);
	size = loan->length - skipped;

	dma_sync_single_range_for_cpu(borrower, lent[i].dma, skipped, size, loan->direction);
	if (and_back)
		dma_sync_single_range_for_device(borrower, lent[i].dma, skipped, size,
						 loan->direction);
}

static void map_list(int i)
{
	unsigned long boundary = dma_get_seg_boundary(borrower);
	struct segment *loan = &batch.segments[i];
	int n, mapped;

	sg_init_table(&lists[i], loan->count);
	for (n = 0; n < loan->count; n++)
		sg_set_buf(&lists[i + n], arena + loan[n].offset, loan[n].length);

	if (loan->flags & BOUNDARY)
		dma_set_seg_boundary(borrower, SEG_BOUNDARY);
	mapped = dma_map_sg_attrs(borrower, &lists[i], loan->count, loan->direction,
				  attrs_of(loan));
	dma_set_seg_boundary(borrower, boundary);

	for (n = i; n < i + mapped; n++)
		lent[n] = (struct lent) { sg_dma_address(&lists[n]), sg_dma_len(&lists[n]) };
}

static void map_loan(int i)
{
	struct segment *loan = &batch.segments[i];
	u8 byte = loan->direction == DMA_FROM_DEVICE ? batch.old : batch.data;
	void *buffer = arena + loan->offset;
	dma_addr_t dma;
	int n;

	for (n = 0; n < loan->count; n++)
		memset(arena + loan[n].offset, byte, loan[n].length);

	if (loan->call == LIST) {
		map_list(i);
		return;
	}

	/* A page's offset may be larger than a page, as in a compound page. */
	if (loan->call == SINGLE)
		dma = dma_map_single_attrs(borrower, buffer, loan->length, loan->direction,
					   attrs_of(loan));
	else if (loan->call == RESOURCE)	/* memory stands in for another device's registers */
		dma = dma_map_resource(borrower, virt_to_phys(buffer), loan->length,
				       loan->direction, attrs_of(loan));
	else
		dma = dma_map_page_attrs(borrower, virt_to_page(arena), loan->offset,
					 loan->length, loan->direction, attrs_of(loan));
	if (!dma_mapping_error(borrower, dma))
		lent[i] = (struct lent) { dma, loan->length };
}

/* Returns the start of the memory. */
static void *allocate(int i, int n, dma_addr_t *dma)
{
	struct segment *loan = &batch.segments[i];
	gfp_t gfp = (loan->flags & ATOMIC ? GFP_ATOMIC : GFP_KERNEL) | __GFP_NOWARN;
	struct sg_table *table;
	struct page *page;

	switch (loan->call) {
	case COHERENT:
		allocated[n] = dma_alloc_attrs(borrower, loan->length, dma, gfp, attrs_of(loan));
		return allocated[n];
	case POOL:
		if (!pools[i])
			pools[i] = dma_pool_create("loans", borrower, loan->length, 4, 0);
		allocated[n] = pools[i] ? dma_pool_alloc(pools[i], gfp, dma) : NULL;
		return allocated[n];
	case PAGES:
		page = dma_alloc_pages(borrower, loan->length, dma, loan->direction, gfp);
		allocated[n] = page;
		return page ? page_address(page) : NULL;
	default:
		table = dma_alloc_noncontiguous(borrower, loan->length, loan->direction, gfp,
						attrs_of(loan) & DMA_ATTR_ALLOC_SINGLE_PAGES);
		if (!table)
			return NULL;
		allocated[n] = table;
		*dma = sg_dma_address(table->sgl);
		return sg_virt(table->sgl);
	}
}

static void allocate_loan(int i)
{
	struct segment *loan = &batch.segments[i];
	dma_addr_t dma;
	void *start;
	int n;

	fill_free_pages(min(loan->length, SOILED_SIZE), batch.old);
	for (n = i; n < i + loan->count; n++) {
		start = allocate(i, n, &dma);
		if (!start)
			continue;
		memset(start, batch.data, min(loan->length, 16U));
		if (loan->call == PAGES)
			dma_sync_single_for_device(borrower, dma, loan->length, loan->direction);
		lent[n] = (struct lent) { dma, loan->length };
	}

	/* A pool's pages stay lent as a whole, so its free blocks are listed too. */
	for (n = i + loan->count - 1; pools[i] && n > i && n >= i + loan->count - 2; n--) {
		if (allocated[n])
			dma_pool_free(pools[i], allocated[n], lent[n].dma);
		allocated[n] = NULL;
	}
}

static void take_back(int i, int n)
{
	struct segment *loan = &batch.segments[i];
	unsigned long attrs = attrs_of(loan);
	dma_addr_t dma = lent[n].dma;

	switch (loan->call) {
	case SINGLE:
		sync_loan(i, false);
		dma_unmap_single_attrs(borrower, dma, loan->length, loan->direction, attrs);
		break;
	case PAGE:
		sync_loan(i, false);
		dma_unmap_page_attrs(borrower, dma, loan->length, loan->direction, attrs);
		break;
	case RESOURCE:
		dma_unmap_resource(borrower, dma, loan->length, loan->direction, attrs);
		break;
	case LIST:
		if (n != i)
			break;
		sync_loan(i, false);
		dma_unmap_sg_attrs(borrower, &lists[i], loan->count, loan->direction, attrs);
		break;
	case COHERENT:
		dma_free_attrs(borrower, loan->length, allocated[n], dma, attrs);
		break;
	case POOL:
		if (allocated[n])
			dma_pool_free(pools[i], allocated[n], dma);
		break;
	case PAGES:
		dma_free_pages(borrower, loan->length, allocated[n], dma, loan->direction);
		break;
	default:
		dma_free_noncontiguous(borrower, loan->length, allocated[n], loan->direction);
	}
}

static bool batch_is_valid(void)
{
	struct segment *segment;
	int i;

	for (i = 0; i < batch.count; i++) {
		segment = &batch.segments[i];
		if (!segment->length || (u64)segment->offset + segment->length > ARENA_SIZE ||
		    segment->call > NONCONTIGUOUS || segment->direction >= DMA_NONE ||
		    !segment->count || i + segment->count > batch.count)
			return false;
	}
	return true;
}

static long loans_begin(void)
{
	int i;

	if (borrower)
		return -EBUSY;

	batch = *next_batch;
	if (batch.count > MAX_SEGMENTS || !batch_is_valid())
		return -EINVAL;

	borrower = batch.to_spare ? spare_dev : tested_dev;
	if (!borrower)
		return -ENODEV;

	memset(lent, 0, MAX_SEGMENTS * sizeof(*lent));
	fill_pages(batch.around, PAGE_SIZE);
	if (batch.soil_first)
		fill_free_pages(SZ_2M, batch.old);
	for_each_loan(i) {
		if (batch.segments[i].call > LIST) {
			allocate_loan(i);
			continue;
		}
		map_loan(i);
		if (lent[i].length)
			sync_loan(i, true);
	}
	return 0;
}

/* Unless @later is 0, the memory's next owner then fills it with that. */
static long loans_end(u8 later)
{
	struct segment *loan;
	int i, n;

	if (!borrower)
		return -EINVAL;

	for_each_loan(i) {
		loan = &batch.segments[i];
		for (n = i; n < i + loan->count; n++)
			if (lent[n].length)
				take_back(i, n);
		dma_pool_destroy(pools[i]);
		pools[i] = NULL;
		if (later && loan->call > LIST)
			fill_free_pages(min(loan->length, SOILED_SIZE), later);
	}
	if (later)
		fill_pages(later, 0);
	borrower = NULL;
	return 0;
}

/* Leave the spare device's data in the bounce pool, by loans that are as long as can be bounced. */
static long loans_soil(u8 byte, unsigned int rounds)
{
	const size_t size = SZ_256K - 1;
	dma_addr_t dma;

	if (borrower || !spare_dev)
		return -EBUSY;

	memset(arena, byte, size);
	while (rounds--) {
		dma = dma_map_single(spare_dev, arena, size, DMA_TO_DEVICE);
		if (dma_mapping_error(spare_dev, dma))
			return -ENOMEM;
		dma_unmap_single(spare_dev, dma, size, DMA_TO_DEVICE);
		cond_resched();
	}
	return 0;
}

/* Leave the tested device only @pages pages of I/O addresses, so that maps fail.  0 ends that. */
static long loans_starve(unsigned long pages)
{
	const size_t too_much = (pages + 1) * PAGE_SIZE;
	dma_addr_t dma;
	void *memory;

	tested_dev->bus_dma_limit = pages ? too_much - 1 : usual_limit;
	if (!pages)
		return 0;

	/*
	 * Once one page could not be had, Linux does not search again until it has freed a low
	 * address, rather than cached it.  A request that cannot fit makes it empty its caches.
	 */
	memory = dma_alloc_coherent(tested_dev, too_much, &dma, GFP_KERNEL | __GFP_NOWARN);
	if (memory)
		dma_free_coherent(tested_dev, too_much, memory, dma);
	return 0;
}

/* Do what Linux does once the device's I/O addresses below 4 GiB have run out. */
static long loans_go_high(void)
{
#if defined(CONFIG_IOMMU_DMA) && defined(HAVE_32BIT_WORKAROUND)
	if (tested_dev->iommu)
		tested_dev->iommu->pci_32bit_workaround = false;
#endif
	return 0;
}

/* Returns the physical addresses of the arena, the table of what is lent and the next batch. */
static long loans_describe(u64 __user *user)
{
	if (!arena)
		arena = (void *)__get_free_pages(GFP_KERNEL | __GFP_COMP, get_order(ARENA_SIZE));
	if (!lent)
		lent = kcalloc(MAX_SEGMENTS, sizeof(*lent), GFP_KERNEL);
	if (!next_batch)
		next_batch = kzalloc(sizeof(*next_batch), GFP_KERNEL);
	if (!arena || !lent || !next_batch)
		return -ENOMEM;
	return put_user(virt_to_phys(arena), user) ?: put_user(virt_to_phys(lent), user + 1) ?:
	       put_user(virt_to_phys(next_batch), user + 2);
}

static long loans_execute(unsigned int command, unsigned long arg)
{
	if (command == LOANS_DESCRIBE)
		return loans_describe((void __user *)arg);
	if (!arena || !lent || !next_batch)
		return -EINVAL;

	switch (command) {
	case LOANS_BEGIN:
		return loans_begin();
	case LOANS_END:
		return loans_end(arg);
	case LOANS_SOIL:
		return loans_soil(arg, arg >> 8);
	case LOANS_STARVE:
		return loans_starve(arg);
	case LOANS_GO_HIGH:
		return loans_go_high();
	default:
		return -ENOTTY;
	}
}

static long loans_ioctl(struct file *file, unsigned int command, unsigned long arg)
{
	long result;

	mutex_lock(&loans_lock);
	result = loans_execute(command, arg);
	mutex_unlock(&loans_lock);
	return result;
}

static const struct file_operations loans_fops = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = loans_ioctl,
};

static struct miscdevice loans_misc = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "dmagate-loans",
	.fops = &loans_fops,
};

static int spare_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	spare_dev = &pdev->dev;
	dma_set_max_seg_size(spare_dev, UINT_MAX);
	return dma_set_mask_and_coherent(spare_dev, DMA_BIT_MASK(64));
}

static void spare_remove(struct pci_dev *pdev)
{
	spare_dev = NULL;
}

static const struct pci_device_id spare_ids[] = {
	{ PCI_DEVICE(PCI_VENDOR_ID_REDHAT, 0x0005) },	/* QEMU's pci-testdev */
	{ }
};

static struct pci_driver spare_driver = {
	.name = "dmagate-spare",
	.id_table = spare_ids,
	.probe = spare_probe,
	.remove = spare_remove,
};

void loans_set_device(struct device *tested)
{
	tested_dev = tested;
	usual_limit = tested->bus_dma_limit;
}

int loans_init(void)
{
	int err;

	err = misc_register(&loans_misc);
	if (err)
		return err;

	err = pci_register_driver(&spare_driver);
	if (err)
		misc_deregister(&loans_misc);
	return err;
}
