// SPDX-License-Identifier: GPL-2.0-only
/* A KUnit test of TCP's zero-copy receive under DAMN.  tcp.c includes it. */
#include <linux/dma-arena-test.h>

#define MOST_CACHED_PAGES	2048

static bool can_map_page(struct page *page)
{
	skb_frag_t frag;

	skb_frag_fill_page_desc(&frag, page, 0, PAGE_SIZE);
	return can_map_frag(&frag);
}

/* When memory is fragmented, a chunk has one page, and so is not compound. */
static void no_process_gets_a_page_of_the_device(struct kunit *test)
{
	void **buffers = kunit_kcalloc(test, MOST_CACHED_PAGES, sizeof(*buffers), GFP_KERNEL);
	struct page *plain = alloc_page(GFP_KERNEL), *single = NULL;
	dma_addr_t dma;
	LIST_HEAD(kept);
	int count;

	KUNIT_ASSERT_TRUE(test, buffers && plain);
	KUNIT_EXPECT_TRUE(test, can_map_page(plain));
	__free_page(plain);

	fragment_memory(&kept, get_order(SZ_64K));
	for (count = 0; count < MOST_CACHED_PAGES && !single; count++) {
		buffers[count] = damn_alloc_rx(test->priv, PAGE_SIZE, &dma, GFP_ATOMIC);
		if (!buffers[count])
			break;
		if (!PageCompound(virt_to_page(buffers[count])))
			single = virt_to_page(buffers[count]);
	}
	unfragment_memory(&kept);

	KUNIT_EXPECT_NOT_NULL(test, single);
	KUNIT_EXPECT_FALSE(test, single && can_map_page(single));
	while (count--)
		damn_free(buffers[count]);
}

static struct kunit_case damn_tcp_cases[] = {
	KUNIT_CASE_SLOW(no_process_gets_a_page_of_the_device),
	{}
};

static struct kunit_suite damn_tcp_suite = {
	.name = "damn-tcp",
	.init = arena_test_init,
	.exit = arena_test_exit,
	.test_cases = damn_tcp_cases,
};

kunit_test_suite(damn_tcp_suite);
