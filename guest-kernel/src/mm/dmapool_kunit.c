// SPDX-License-Identifier: GPL-2.0-only
/* KUnit tests of dmapool, with a device that scribbles on all that is free. */
#include <kunit/device.h>
#include <kunit/test.h>
#include <linux/dma-mapping.h>
#include <linux/dmapool.h>
#include <linux/ktime.h>
#include <linux/prandom.h>
#include <linux/vmalloc.h>

#define MAX_BLOCKS	96

/* The model: every block that the pool has handed out, and whether it is out now. */
struct known_block {
	u8 *vaddr;
	dma_addr_t dma;
	bool in_use;
};

struct model {
	struct known_block blocks[MAX_BLOCKS];
	unsigned int count;
};

static const struct shape {
	const char *name;
	size_t size, align, boundary;
} shapes[] = {
	{ "1 byte", 1, 1, 0 },
	{ "5 bytes", 5, 0, 16 },
	{ "16 bytes", 16, 16, 0 },
	{ "68 bytes", 68, 32, 256 },
	{ "1000 bytes", 1000, 8, 0 },
	{ "a page", PAGE_SIZE, PAGE_SIZE, 0 },
	{ "over a page", PAGE_SIZE + 100, 4, 0 },
};

KUNIT_ARRAY_PARAM_DESC(shape, shapes, name);

static int dmapool_test_init(struct kunit *test)
{
	struct device *dev = kunit_device_register(test, "dmapool");

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, dev);
	KUNIT_ASSERT_EQ(test, dma_coerce_mask_and_coherent(dev, DMA_BIT_MASK(64)), 0);
	test->priv = dev;
	return 0;
}

static struct dma_pool *make_pool(struct kunit *test, size_t size, size_t align, size_t boundary)
{
	struct dma_pool *pool = dmam_pool_create("test", test->priv, size, align, boundary);

	KUNIT_ASSERT_NOT_NULL(test, pool);
	return pool;
}

static void need_out_of_line(struct kunit *test)
{
	if (!dma_pool_is_out_of_line())
		kunit_skip(test, "needs dmapool.out_of_line=1");
}

static void model_alloc(struct kunit *test, struct dma_pool *pool, struct model *model, gfp_t gfp)
{
	const struct shape *shape = test->param_value;
	struct known_block *known, *found = NULL;
	dma_addr_t dma;
	u8 *vaddr = dma_pool_alloc(pool, gfp, &dma);

	KUNIT_ASSERT_NOT_NULL(test, vaddr);
	KUNIT_ASSERT_EQ(test, offset_in_page(vaddr), offset_in_page(dma));
	KUNIT_ASSERT_TRUE(test, IS_ALIGNED(dma, shape->align ?: 1));
	if (shape->boundary)
		KUNIT_ASSERT_LT(test, dma ^ (dma + shape->size - 1), shape->boundary);
	if (gfp & __GFP_ZERO)
		KUNIT_ASSERT_NULL(test, memchr_inv(vaddr, 0, shape->size));

	for (known = model->blocks; known < model->blocks + model->count; known++) {
		if (known->vaddr == vaddr)
			found = known;
		else
			KUNIT_ASSERT_GE(test, abs(known->vaddr - vaddr), (long)shape->size);
	}
	if (found) {
		KUNIT_ASSERT_FALSE(test, found->in_use);
		KUNIT_ASSERT_EQ(test, found->dma, dma);
	} else {
		KUNIT_ASSERT_LT(test, model->count, MAX_BLOCKS);
		found = &model->blocks[model->count++];
	}
	*found = (struct known_block){ vaddr, dma, true };
	memset(vaddr, found - model->blocks, shape->size);
}

static void model_free(struct kunit *test, struct dma_pool *pool, struct model *model,
		       struct known_block *block, dma_addr_t dma)
{
	const struct shape *shape = test->param_value;

	KUNIT_ASSERT_NULL(test, memchr_inv(block->vaddr, block - model->blocks, shape->size));
	dma_pool_free(pool, block->vaddr, dma);
	block->in_use = false;
}

/* All of each page that is not a block in use: that takes in the blocks never handed out. */
static void scribble(struct model *model, size_t size, struct rnd_state *random)
{
	size_t allocation = max(size, PAGE_SIZE);
	struct known_block *known, *end = model->blocks + model->count;

	for (known = model->blocks; known < end; known++)
		if (!offset_in_page(known->vaddr))
			prandom_bytes_state(random, known->vaddr, allocation);
	for (known = model->blocks; known < end; known++)
		if (known->in_use)
			memset(known->vaddr, known - model->blocks, size);
}

static void random_use_matches_the_model(struct kunit *test)
{
	static const gfp_t flags[] = { GFP_KERNEL, GFP_ATOMIC, GFP_KERNEL | __GFP_ZERO };
	struct model *model = kunit_kzalloc(test, sizeof(*model), GFP_KERNEL);
	const struct shape *shape = test->param_value;
	struct rnd_state random;
	struct dma_pool *pool;
	unsigned int step, i;

	need_out_of_line(test);
	pool = make_pool(test, shape->size, shape->align, shape->boundary);
	prandom_seed_state(&random, shape->size);
	for (step = 0; step < 400; step++) {
		i = prandom_u32_state(&random) % MAX_BLOCKS;
		/* The handle that a driver passes back may have come from the device. */
		if (i < model->count && model->blocks[i].in_use)
			model_free(test, pool, model, &model->blocks[i], prandom_u32_state(&random));
		else
			model_alloc(test, pool, model, flags[step % ARRAY_SIZE(flags)]);
		scribble(model, shape->size, &random);
	}
	for (i = 0; i < model->count; i++)
		if (model->blocks[i].in_use)
			model_free(test, pool, model, &model->blocks[i], model->blocks[i].dma);
}

static void bad_frees_are_refused(struct kunit *test)
{
	struct dma_pool *pool, *other;
	dma_addr_t dma[4];
	u8 *block[4];

	need_out_of_line(test);
	pool = make_pool(test, 96, 32, 256);
	other = make_pool(test, 96, 32, 256);
	block[0] = dma_pool_alloc(pool, GFP_KERNEL, &dma[0]);
	block[1] = dma_pool_alloc(other, GFP_KERNEL, &dma[1]);

	dma_pool_free(pool, block[1], dma[1]);			/* foreign */
	dma_pool_free(pool, block[0] + 8, dma[0] + 8);		/* misaligned */
	dma_pool_free(pool, block[0] + 192, dma[0] + 192);	/* before a boundary */
	dma_pool_free(pool, block[0] + 96, dma[0] + 96);	/* never allocated */
	dma_pool_free(pool, NULL, 0);
	block[2] = dma_pool_alloc(pool, GFP_KERNEL, &dma[2]);
	KUNIT_EXPECT_PTR_EQ(test, block[2], block[0] + 96);

	dma_pool_free(pool, block[2], dma[2]);
	dma_pool_free(pool, block[2], dma[2]);			/* double */
	block[2] = dma_pool_alloc(pool, GFP_KERNEL, &dma[2]);
	block[3] = dma_pool_alloc(pool, GFP_KERNEL, &dma[3]);
	KUNIT_EXPECT_PTR_EQ(test, block[3], block[0] + 256);

	dma_pool_free(other, block[1], dma[1]);
	dma_pool_free(pool, block[0], dma[0]);
	dma_pool_free(pool, block[2], dma[2]);
	dma_pool_free(pool, block[3], dma[3]);
}

/* Each block costs an entry in its page's header. */
static void tiny_blocks_are_padded(struct kunit *test)
{
	struct dma_pool *pool = make_pool(test, 4, 4, 0);
	dma_addr_t dma[2];
	u8 *first = dma_pool_alloc(pool, GFP_KERNEL, &dma[0]);
	u8 *second = dma_pool_alloc(pool, GFP_KERNEL, &dma[1]);

	KUNIT_EXPECT_EQ(test, second - first, 16);
	dma_pool_free(pool, first, dma[0]);
	dma_pool_free(pool, second, dma[1]);
}

/* The hash table is moved a little with each new page, so free one block after each. */
static void blocks_are_found_while_the_table_moves(struct kunit *test)
{
	struct dma_pool *pool = make_pool(test, PAGE_SIZE, PAGE_SIZE, 0);
	struct known_block *blocks = kunit_kcalloc(test, 600, sizeof(*blocks), GFP_KERNEL);
	unsigned int i;

	for (i = 0; i < 600; i++) {
		struct known_block *old = &blocks[i * 7 / 11];

		blocks[i].vaddr = dma_pool_alloc(pool, GFP_KERNEL, &blocks[i].dma);
		KUNIT_ASSERT_NOT_NULL(test, blocks[i].vaddr);
		dma_pool_free(pool, old->vaddr, old->dma);
		KUNIT_ASSERT_PTR_EQ(test, dma_pool_alloc(pool, GFP_KERNEL, &old->dma), old->vaddr);
	}
	while (i--)
		dma_pool_free(pool, blocks[i].vaddr, blocks[i].dma);
}

/* The second round finds the pool grown.  Its time is for a benchmark to read. */
static void pools_grow_large(struct kunit *test)
{
	unsigned int count, round, i;
	dma_addr_t dma;
	void **blocks;
	u64 start;

	for (count = 1000; count <= 1000000; count *= 10) {
		struct dma_pool *pool = make_pool(test, 16, 16, 0);

		blocks = vmalloc_array(count, sizeof(*blocks));
		KUNIT_ASSERT_NOT_NULL(test, blocks);
		for (round = 0; round < 2; round++) {
			start = ktime_get_ns();
			for (i = 0; i < count; i++)
				blocks[i] = dma_pool_alloc(pool, GFP_KERNEL, &dma);
			KUNIT_ASSERT_NOT_NULL(test, blocks[count - 1]);
			for (i = 0; i < count; i++)
				dma_pool_free(pool, blocks[i], virt_to_phys(blocks[i]));
		}
		kunit_info(test, "blocks:%u ns:%llu\n", count, ktime_get_ns() - start);
		KUNIT_EXPECT_PTR_EQ(test, dma_pool_alloc(pool, GFP_KERNEL, &dma), blocks[count - 1]);
		dma_pool_free(pool, blocks[count - 1], dma);
		vfree(blocks);
		dmam_pool_destroy(pool);
	}
}

static struct kunit_case dmapool_cases[] = {
	KUNIT_CASE_PARAM(random_use_matches_the_model, shape_gen_params),
	KUNIT_CASE(bad_frees_are_refused),
	KUNIT_CASE(tiny_blocks_are_padded),
	KUNIT_CASE(blocks_are_found_while_the_table_moves),
	KUNIT_CASE_SLOW(pools_grow_large),
	{}
};

static struct kunit_suite dmapool_suite = {
	.name = "dmapool",
	.init = dmapool_test_init,
	.test_cases = dmapool_cases,
};

kunit_test_suite(dmapool_suite);
