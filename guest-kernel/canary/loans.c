// SPDX-License-Identifier: GPL-2.0-only
/*
 * Makes a batch of loans through the DMA API, as the harness describes them.
 *
 * A streaming loan is cut from the arena, a block of contiguous memory.  The
 * others are allocated by the DMA API, just after a secret has been left in
 * the pages that it will be given.
 */
#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "canary.h"

#define BIT(n)		(1U << (n))
#define ARENA_SIZE	(4U << 20)
#define MAX_SEGMENTS	320
#define SOILED_SIZE	(32U << 10)	/* larger free blocks take too long to fill each time */
#define RESERVE_BLOCK	(64U << 10)
#define RESERVE_BLOCKS	128		/* more than the reserve holds */
#define HUGE_PAGE	(2U << 20)
#define BOUNCE_SLOT	2048
#define LONGEST_BOUNCE	(256U << 10)
#define SEG_BOUNDARY	(4 * PAGE_BYTES - 1)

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

/* In the kernel's memory.  The harness reads the first, and writes the second, directly. */
struct tables {
	struct lent lent[MAX_SEGMENTS];
	struct batch next_batch;
	struct scatterlist lists[MAX_SEGMENTS];
};

#define TABLE(member)	(tables + offsetof(struct tables, member))
#define LIST_AT(i)	(TABLE(lists) + (i) * sizeof(struct scatterlist))

static struct device *borrower;		/* NULL between batches */
static kaddr_t dev;			/* the borrower's */
static struct device_dma_parameters parms;	/* likewise */
static kaddr_t arena, arena_page, tables, pool_name;
static u64 arena_physical;
static struct batch batch;
static struct lent lent[MAX_SEGMENTS];
static kaddr_t allocated[MAX_SEGMENTS], pools[MAX_SEGMENTS];

#define for_each_loan(i) for (i = 0; i < batch.count; i += batch.segments[i].count)

static unsigned long attrs_of(const struct segment *loan)
{
	return (loan->flags & SKIP_CPU_SYNC ? DMA_ATTR_SKIP_CPU_SYNC : 0) |
	       (loan->flags & WEAK_ORDERING ? DMA_ATTR_WEAK_ORDERING : 0) |
	       (loan->flags & PRIVILEGED ? DMA_ATTR_PRIVILEGED : 0) |
	       (loan->flags & FORCE_CONTIGUOUS ? DMA_ATTR_FORCE_CONTIGUOUS : 0) |
	       (loan->flags & ALLOC_SINGLE_PAGES ? DMA_ATTR_ALLOC_SINGLE_PAGES : 0);
}

/* The blocks that were freed last are the next to be allocated. */
static void fill_free_blocks(unsigned int gfp, int order, int count, u8 byte)
{
	kaddr_t blocks[RESERVE_BLOCKS];
	int i;

	for (i = 0; i < count; i++)
		blocks[i] = ask(get_free_pages, gfp | __GFP_NOWARN, order);
	while (i--) {
		if (blocks[i])
			kernel_memset(blocks[i], byte, PAGE_BYTES << order);
		tell(free_pages, blocks[i], order);
	}
}

static void fill_free_pages(size_t size, u8 byte)
{
	int order;

	for (order = 0; order <= get_order(size); order++)
		fill_free_blocks(GFP_KERNEL, order, 2, byte);
}

/* Fill each streaming segment's pages, and @margin bytes on either side. */
static void fill_pages(u8 byte, long margin)
{
	struct segment *segment;

	for (segment = batch.segments; segment < batch.segments + batch.count; segment++) {
		long start = segment->offset - segment->offset % PAGE_BYTES;
		long end = roundup(segment->offset + segment->length, PAGE_BYTES);

		start = MAX(start - margin, 0);
		end = MIN(end + margin, ARENA_SIZE);
		if (segment->call <= LIST)
			kernel_memset(arena + start, byte, end - start);
	}
}

/* Hand part of a loan to the CPU, and perhaps back. */
static void sync_loan(int i, bool and_back)
{
	struct segment *loan = &batch.segments[i];
	size_t skipped = loan->length / 3, size;
	dma_addr_t dma = lent[i].dma;

	if (!(loan->flags & SYNCED))
		return;

	if (loan->call == LIST) {
		tell(dma_sync_sg_for_cpu, dev, LIST_AT(i), loan->count, loan->direction);
		if (and_back)
			tell(dma_sync_sg_for_device, dev, LIST_AT(i), loan->count, loan->direction);
		return;
	}

	/* Linux 6.1's swiotlb warns of a range that starts earlier in its slot than the mapping. */
	if ((dma + skipped) % BOUNCE_SLOT < (dma & parms.min_align_mask) % BOUNCE_SLOT)
		skipped -= skipped % BOUNCE_SLOT;
	size = loan->length - skipped;

	tell(dma_sync_single_for_cpu, dev, dma + skipped, size, loan->direction);
	if (and_back)
		tell(dma_sync_single_for_device, dev, dma + skipped, size, loan->direction);
}

static void map_list(int i)
{
	kaddr_t boundary = borrower->dma_parms +
			   offsetof(struct device_dma_parameters, segment_boundary_mask);
	struct segment *loan = &batch.segments[i];
	struct scatterlist list[loan->count];
	u32 n, mapped;

	for (n = 0; n < loan->count; n++)
		list[n] = (struct scatterlist) {
			.page_link = nth_page(arena_page, loan[n].offset / PAGE_BYTES),
			.offset = loan[n].offset % PAGE_BYTES,
			.length = loan[n].length,
		};
	list[n - 1].page_link |= SG_END;
	kernel_write(LIST_AT(i), list, sizeof(list));

	if (loan->flags & BOUNDARY)
		kernel_set_word(boundary, SEG_BOUNDARY);
	mapped = ask(dma_map_sg_attrs, dev, LIST_AT(i), loan->count, loan->direction,
		     attrs_of(loan));
	if (loan->flags & BOUNDARY)
		kernel_set_word(boundary, parms.segment_boundary_mask);

	kernel_read(list, LIST_AT(i), sizeof(list));
	for (n = 0; n < MIN(mapped, loan->count); n++)
		lent[i + n] = (struct lent) { list[n].dma_address, list[n].dma_length };
}

static void map_loan(int i)
{
	struct segment *loan = &batch.segments[i];
	u8 byte = loan->direction == DMA_FROM_DEVICE ? batch.old : batch.data;
	/* A page's offset may be larger than a page, as in a compound page. */
	u32 pages = loan->call == SINGLE ? loan->offset / PAGE_BYTES : 0;
	dma_addr_t dma;
	int n;

	for (n = 0; n < loan->count; n++)
		kernel_memset(arena + loan[n].offset, byte, loan[n].length);

	if (loan->call == LIST) {
		map_list(i);
		return;
	}

	if (loan->call == RESOURCE)	/* memory stands in for another device's registers */
		dma = ask(dma_map_resource, dev, arena_physical + loan->offset, loan->length,
			  loan->direction, attrs_of(loan));
	else
		dma = ask(dma_map_page_attrs, dev, nth_page(arena_page, pages),
			  loan->offset - pages * PAGE_BYTES, loan->length, loan->direction,
			  attrs_of(loan));
	if (!dma_mapping_error(borrower, dma))
		lent[i] = (struct lent) { dma, loan->length };
}

/* Returns the start of the memory. */
static kaddr_t allocate(int i, int n, dma_addr_t *dma)
{
	struct segment *loan = &batch.segments[i];
	u32 gfp = (loan->flags & ATOMIC ? GFP_ATOMIC : GFP_KERNEL) | __GFP_NOWARN;
	struct scatterlist first;

	switch (loan->call) {
	case COHERENT:
		allocated[n] = ask(dma_alloc_attrs, dev, loan->length, dma_handle, gfp,
				   attrs_of(loan));
		break;
	case POOL:
		if (!pools[i])
			pools[i] = ask(dma_pool_create, pool_name, dev, loan->length, 4, 0,
				       NUMA_NO_NODE);
		allocated[n] = pools[i] ? ask(dma_pool_alloc, pools[i], gfp, dma_handle) : 0;
		break;
	case PAGES:
		allocated[n] = ask(dma_alloc_pages, dev, loan->length, dma_handle, loan->direction,
				   gfp);
		break;
	default:
		allocated[n] = ask(dma_alloc_noncontiguous, dev, loan->length, loan->direction, gfp,
				   attrs_of(loan) & DMA_ATTR_ALLOC_SINGLE_PAGES);
	}
	if (!allocated[n])
		return 0;

	if (loan->call == NONCONTIGUOUS) {	/* a struct sg_table begins with its list */
		kernel_read(&first, kernel_word(allocated[n]), sizeof(first));
		*dma = first.dma_address;
		return page_address(SG_PAGE(first)) + first.offset;
	}
	*dma = kernel_word(dma_handle);
	return loan->call == PAGES ? page_address(allocated[n]) : allocated[n];
}

static void allocate_loan(int i)
{
	struct segment *loan = &batch.segments[i];
	dma_addr_t dma;
	kaddr_t start;
	int n;

	fill_free_pages(MIN(loan->length, SOILED_SIZE), batch.old);
	for (n = i; n < i + loan->count; n++) {
		start = allocate(i, n, &dma);
		if (!start)
			continue;
		kernel_memset(start, batch.data, MIN(loan->length, 16));
		if (loan->call == PAGES)
			tell(dma_sync_single_for_device, dev, dma, loan->length, loan->direction);
		lent[n] = (struct lent) { dma, loan->length };
	}

	/* A pool's pages stay lent as a whole, so its free blocks are listed too. */
	for (n = i + loan->count - 1; pools[i] && n > i && n >= i + loan->count - 2; n--) {
		if (allocated[n])
			tell(dma_pool_free, pools[i], allocated[n], lent[n].dma);
		allocated[n] = 0;
	}
}

static void take_back(int i, int n)
{
	struct segment *loan = &batch.segments[i];
	unsigned long attrs = attrs_of(loan);
	dma_addr_t dma = lent[n].dma;

	switch (loan->call) {
	case SINGLE:
	case PAGE:
		sync_loan(i, false);
		tell(dma_unmap_page_attrs, dev, dma, loan->length, loan->direction, attrs);
		break;
	case RESOURCE:
		tell(dma_unmap_resource, dev, dma, loan->length, loan->direction, attrs);
		break;
	case LIST:
		if (n != i)
			break;
		sync_loan(i, false);
		tell(dma_unmap_sg_attrs, dev, LIST_AT(i), loan->count, loan->direction, attrs);
		break;
	case COHERENT:
		tell(dma_free_attrs, dev, loan->length, allocated[n], dma, attrs);
		break;
	case POOL:
		if (allocated[n])
			tell(dma_pool_free, pools[i], allocated[n], dma);
		break;
	case PAGES:
		tell(dma_free_pages, dev, loan->length, allocated[n], dma, loan->direction);
		break;
	default:
		tell(dma_free_noncontiguous, dev, loan->length, allocated[n], loan->direction);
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

	kernel_read(&batch, TABLE(next_batch), sizeof(batch));
	if (!batch.count || batch.count > MAX_SEGMENTS || !batch_is_valid())
		return -EINVAL;

	borrower = batch.to_spare ? spare_device() : tested_device();
	if (!borrower)
		return -ENODEV;

	dev = borrower->dev;
	kernel_read(&parms, borrower->dma_parms, sizeof(parms));
	memset(lent, 0, batch.count * sizeof(*lent));
	fill_pages(batch.around, PAGE_BYTES);
	if (batch.soil_first) {
		fill_free_pages(HUGE_PAGE, batch.old);
		/* Large atomic allocations come first from a reserve, which no other touches. */
		fill_free_blocks(GFP_ATOMIC, get_order(RESERVE_BLOCK), RESERVE_BLOCKS, batch.old);
	}
	for_each_loan(i) {
		if (batch.segments[i].call > LIST) {
			allocate_loan(i);
			continue;
		}
		map_loan(i);
		if (lent[i].length)
			sync_loan(i, true);
	}
	kernel_write(TABLE(lent), lent, batch.count * sizeof(*lent));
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
		if (pools[i])
			tell(dma_pool_destroy, pools[i]);
		pools[i] = 0;
		if (later && loan->call > LIST)
			fill_free_pages(MIN(loan->length, SOILED_SIZE), later);
	}
	if (later)
		fill_pages(later, 0);
	borrower = NULL;
	return 0;
}

/* Leave the spare device's data in the bounce pool, by loans that are as long as can be bounced. */
static long loans_soil(u8 byte, unsigned int rounds)
{
	const size_t size = LONGEST_BOUNCE - 1;
	struct device *spare = spare_device();
	dma_addr_t dma;

	if (borrower || !spare)
		return -EBUSY;

	kernel_memset(arena, byte, size);
	while (rounds--) {
		dma = ask(dma_map_page_attrs, spare->dev, arena_page, 0, size, DMA_TO_DEVICE, 0);
		if (dma_mapping_error(spare, dma))
			return -ENOMEM;
		tell(dma_unmap_page_attrs, spare->dev, dma, size, DMA_TO_DEVICE, 0);
	}
	return 0;
}

/* Leave the tested device only @pages pages of I/O addresses, so that maps fail.  0 ends that. */
static long loans_starve(unsigned long pages)
{
	const size_t too_much = (pages + 1) * PAGE_BYTES;
	struct device *tested = tested_device();
	kaddr_t memory;
	dma_addr_t dma;

	kernel_set_word(tested->bus_dma_limit, pages ? too_much - 1 : tested->usual_limit);
	if (!pages)
		return 0;

	/*
	 * Once one page could not be had, Linux does not search again until it has freed a low
	 * address, rather than cached it.  A request that cannot fit makes it empty its caches.
	 */
	memory = ask(dma_alloc_attrs, tested->dev, too_much, dma_handle, GFP_KERNEL | __GFP_NOWARN,
		     DMA_ATTR_NO_WARN);
	dma = kernel_word(dma_handle);
	if (memory)
		tell(dma_free_attrs, tested->dev, too_much, memory, dma, 0);
	return 0;
}

/*
 * Linux gives out I/O addresses above 4 GiB once a request has not fitted below.  This one does not
 * fit under the limit either, so it maps nothing.  The device has to be in a domain of the DMA API.
 */
static long loans_go_high(void)
{
	const u64 limit = 1ULL << 33;
	struct device *tested = tested_device();

	if (!kernel.iommu_dma_map_resource)
		return -EOPNOTSUPP;
	kernel_set_word(tested->bus_dma_limit, limit - 1);
	tell(iommu_dma_map_resource, tested->dev, 0, 2 * limit, DMA_TO_DEVICE, DMA_ATTR_MMIO);
	kernel_set_word(tested->bus_dma_limit, tested->usual_limit);
	return 0;
}

/* Returns the physical addresses of the arena, the table of what is lent and the next batch. */
static long loans_describe(u64 *physical)
{
	if (!tables) {
		pool_name = kernel_string("loans");
		arena = kernel_pages(ARENA_SIZE);
		arena_page = virt_to_page(arena);
		arena_physical = virt_to_phys(arena);
		tables = kernel_pages(sizeof(struct tables));
	}
	physical[0] = arena_physical;
	physical[1] = virt_to_phys(TABLE(lent));
	physical[2] = virt_to_phys(TABLE(next_batch));
	return 0;
}

long loans_execute(unsigned int command, unsigned long arg)
{
	if (command == LOANS_DESCRIBE)
		return loans_describe((u64 *)arg);
	if (!tables)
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
