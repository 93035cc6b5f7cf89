// SPDX-License-Identifier: GPL-2.0-only
/* KUnit tests of what the network stack does with DAMN's buffers and shadow buffers. */
#include <linux/dma-arena-test.h>
#include <linux/etherdevice.h>
#include <linux/net.h>
#include <linux/skbuff.h>
#include <net/dst.h>
#include <net/lwtunnel.h>
#include <net/page_pool/helpers.h>
#include <net/sock.h>

#define LENGTH	1000
#define SEEN	500
#define OUR_PROTOCOL	cpu_to_be16(ETH_P_802_EX1)

#include "damn-test-hashes.h"

KUNIT_DEFINE_ACTION_WRAPPER(release_socket, sock_release, struct socket *);

static struct socket *make_socket(struct kunit *test, int type)
{
	struct socket *sock;

	KUNIT_ASSERT_EQ(test, sock_create_kern(&init_net, AF_INET, type, 0, &sock), 0);
	KUNIT_ASSERT_EQ(test, kunit_add_action_or_reset(test, release_socket, sock), 0);
	return sock;
}

static void look_by_copy(struct kunit *test, struct sk_buff *skb)
{
	u8 byte;

	skb_copy_bits(skb, SEEN, &byte, 1);
}

static void look_by_checksum_copy(struct kunit *test, struct sk_buff *skb)
{
	u8 bytes[2];

	skb_copy_and_csum_bits(skb, SEEN, bytes, 2);
}

static void look_by_store(struct kunit *test, struct sk_buff *skb)
{
	skb_store_bits(skb, SEEN, "a", 1);
}

static void look_by_sequence(struct kunit *test, struct sk_buff *skb)
{
	struct skb_seq_state state;
	const u8 *data;

	skb_prepare_seq_read(skb, SEEN, SEEN + 1, &state);
	skb_seq_read(0, &data, &state);
	skb_abort_seq_read(&state);
}

static void look_by_clone(struct kunit *test, struct sk_buff *skb)
{
	consume_skb(skb_clone(skb, GFP_KERNEL));
}

/* A copy of a reassembled packet shares the parts. */
static void look_by_list_copy(struct kunit *test, struct sk_buff *skb)
{
	struct sk_buff *whole = alloc_skb(0, GFP_KERNEL);

	KUNIT_ASSERT_NOT_NULL(test, whole);
	skb_shinfo(whole)->frag_list = skb;
	whole->len = skb->len;
	whole->data_len = skb->len;
	consume_skb(pskb_copy(whole, GFP_KERNEL));
	skb_frag_list_init(whole);
	consume_skb(whole);
}

static void look_by_scatterlist(struct kunit *test, struct sk_buff *skb)
{
	struct scatterlist sg;

	sg_init_table(&sg, 1);
	KUNIT_EXPECT_EQ(test, skb_to_sgvec(skb, &sg, SEEN, 1), 1);
}

static void look_by_pull(struct kunit *test, struct sk_buff *skb)
{
	KUNIT_EXPECT_TRUE(test, pskb_may_pull(skb, SEEN + 1));
}

#ifdef HAVE_LOOK_BY_DIGEST
static void look_by_hashing_copy(struct kunit *test, struct sk_buff *skb)
{
	u8 byte;
	struct kvec vector = { &byte, 1 };
	struct iov_iter to;

	iov_iter_kvec(&to, ITER_DEST, &vector, 1, 1);
	look_by_digest(test, skb, &to);
}
#endif

/* As sockmap redirects.  The socket refuses the bytes only once it has been handed their page. */
static void look_by_sending(struct kunit *test, struct sk_buff *skb)
{
	KUNIT_EXPECT_EQ(test, skb_send_sock(make_socket(test, SOCK_DGRAM)->sk, skb, SEEN, 1),
			-EDESTADDRREQ);
}

static void look_by_forwarding(struct kunit *test, struct sk_buff *skb)
{
	bool again = false;

	skb->skb_iif = LOOPBACK_IFINDEX;
	local_bh_disable();
	KUNIT_EXPECT_PTR_EQ(test, validate_xmit_skb_list(skb, skb->dev, &again), skb);
	local_bh_enable();
}

/* Keeps the skb for the test, without a reference of its own. */
static int keep(struct sk_buff *skb, struct net_device *dev, struct packet_type *type,
		struct net_device *first_dev)
{
	type->af_packet_priv = skb;
	if (skb_shared(skb))
		consume_skb(skb);
	return NET_RX_SUCCESS;
}

/* Every handler but the last shares the skb. */
static void look_by_tap(struct kunit *test, struct sk_buff *skb)
{
	struct packet_type handlers[2] = { [0 ... 1] = { .type = OUR_PROTOCOL, .func = keep } };

	dev_add_pack(&handlers[0]);
	dev_add_pack(&handlers[1]);
	local_bh_disable();
	netif_receive_skb(skb);
	local_bh_enable();
	dev_remove_pack(&handlers[0]);
	dev_remove_pack(&handlers[1]);
	KUNIT_ASSERT_TRUE(test, handlers[0].af_packet_priv && handlers[1].af_packet_priv);
}

static int poll_nothing(struct napi_struct *napi, int budget)
{
	return 0;
}

/* The head is empty, so GRO would parse the frag where it lies. */
static void look_by_gro(struct kunit *test, struct sk_buff *skb)
{
	struct napi_struct *napi = kunit_kzalloc(test, sizeof(*napi), GFP_KERNEL);
	struct packet_type handler = { .type = OUR_PROTOCOL, .func = keep };
	struct net_device *dev = alloc_netdev_dummy(0);
	int i;

	KUNIT_ASSERT_TRUE(test, napi && dev);
	netif_napi_add(dev, napi, poll_nothing);
	dev_add_pack(&handler);
	local_bh_disable();
	napi_gro_receive(napi, skb);
	/* GRO passes packets on in batches. */
	for (i = 0; i < 64 && !handler.af_packet_priv; i++) {
		struct sk_buff *filler = netdev_alloc_skb(skb->dev, 0);

		if (filler) {
			skb_reset_mac_header(filler);
			napi_gro_receive(napi, filler);
		}
	}
	local_bh_enable();
	dev_remove_pack(&handler);
	netif_napi_del(napi);
	free_netdev(dev);
	KUNIT_ASSERT_PTR_EQ(test, handler.af_packet_priv, skb);
}

static const struct look {
	const char *name;
	void (*at)(struct kunit *test, struct sk_buff *skb);
} looks[] = {
	{ "copy", look_by_copy },
	{ "checksum copy", look_by_checksum_copy },
	{ "store", look_by_store },
	{ "sequence", look_by_sequence },
	{ "clone", look_by_clone },
	{ "list copy", look_by_list_copy },
	{ "scatterlist", look_by_scatterlist },
	{ "pull", look_by_pull },
	{ "sending", look_by_sending },
	{ "forwarding", look_by_forwarding },
	{ "tap", look_by_tap },
	{ "gro", look_by_gro },
#ifdef HAVE_LOOK_BY_DIGEST
	{ "hashing copy", look_by_hashing_copy },
#endif
#ifdef HAVE_LOOK_BY_SIGNATURE
	{ "signature", look_by_signature },
#endif
};

KUNIT_ARRAY_PARAM_DESC(look, looks, name);

static void a_byte_once_seen_stays(struct kunit *test)
{
	u8 byte, *data = damn_alloc(test->priv, DMA_FROM_DEVICE, LENGTH, GFP_KERNEL);
	struct sk_buff *skb = alloc_skb(ETH_HLEN, GFP_KERNEL);
	const struct look *look = test->param_value;
	struct page *page;

	KUNIT_ASSERT_NOT_NULL(test, data);
	KUNIT_ASSERT_NOT_NULL(test, skb);
	page = virt_to_head_page(data);
	get_page(page);
	skb_reset_mac_header(skb);
	skb_reserve(skb, ETH_HLEN);
	skb_reset_network_header(skb);
	skb_add_rx_frag(skb, 0, page, data - (u8 *)page_address(page), LENGTH, LENGTH);
	skb->dev = init_net.loopback_dev;
	skb->protocol = OUR_PROTOCOL;

	memset(damn_read_once(data), 'a', LENGTH);
	look->at(test, skb);
	memset(damn_read_once(data), 'b', LENGTH);
	KUNIT_EXPECT_EQ(test, skb_copy_bits(skb, SEEN, &byte, 1), 0);
	KUNIT_EXPECT_EQ(test, byte, 'a');
	consume_skb(skb);
	damn_free(data);
}

static bool payload_goes_to_the_device(struct sock *sk)
{
	size_t size = 100;
	void *buffer = damn_sk_alloc(sk, &size);

	if (buffer)
		damn_free(buffer);
	return buffer;
}

static void plain_text_stays_private(struct kunit *test)
{
	struct sock *sk = make_socket(test, SOCK_STREAM)->sk;
	struct net_device *dev = alloc_netdev_dummy(0);
	struct dst_ops ops = { .family = AF_INET };
	struct dst_entry route = { .ops = &ops, .dev = dev };
	struct lwtunnel_state tunnel = {};

	KUNIT_ASSERT_NOT_NULL(test, dev);
	dev->damn_dev = test->priv;
	lock_sock(sk);
	RCU_INIT_POINTER(sk->sk_dst_cache, &route);
	KUNIT_EXPECT_TRUE(test, payload_goes_to_the_device(sk));

	/* IPsec's route while it has no keys yet */
	route.flags = DST_XFRM_QUEUE;
	KUNIT_EXPECT_FALSE(test, payload_goes_to_the_device(sk));

	route.flags = 0;
	route.lwtstate = &tunnel;
	KUNIT_EXPECT_FALSE(test, payload_goes_to_the_device(sk));

	RCU_INIT_POINTER(sk->sk_dst_cache, NULL);
	release_sock(sk);
	free_netdev(dev);
}

#ifdef CONFIG_PAGE_POOL
/* Drivers make such a pool for XDP. */
static void a_bidirectional_pool_shows_no_old_contents(struct kunit *test)
{
	struct page_pool_params params = {
		.flags = PP_FLAG_DMA_MAP | PP_FLAG_DMA_SYNC_DEV,
		.dma_dir = DMA_BIDIRECTIONAL,
		.max_len = PAGE_SIZE,
		.nid = NUMA_NO_NODE,
		.dev = test->priv,
	};
	struct page_pool *pool = page_pool_create(&params);
	struct page *pages[PP_ALLOC_CACHE_REFILL], *page;
	void *seen;
	int i;

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, pool);
	for (i = 0; i < ARRAY_SIZE(pages); i++) {
		pages[i] = alloc_page(GFP_KERNEL);
		KUNIT_ASSERT_NOT_NULL(test, pages[i]);
		memset(page_address(pages[i]), 'a', PAGE_SIZE);
	}
	while (i--)
		__free_page(pages[i]);

	page = page_pool_alloc_pages(pool, GFP_KERNEL);
	KUNIT_ASSERT_NOT_NULL(test, page);
	seen = as_device(params.dev, page_pool_get_dma_addr(page));
	/* Some drivers do this themselves. */
	dma_sync_single_for_device(params.dev, page_pool_get_dma_addr(page), PAGE_SIZE,
				   DMA_BIDIRECTIONAL);
	KUNIT_EXPECT_NULL(test, memchr_inv(seen, 0, PAGE_SIZE));

	memset(page_address(page), 'b', PAGE_SIZE);
	page_pool_put_full_page(pool, page, false);
	KUNIT_EXPECT_NULL(test, memchr(seen, 'b', PAGE_SIZE));
	page_pool_destroy(pool);
}

static void a_recycled_page_shows_nothing_of_the_stack(struct kunit *test)
{
	struct page_pool_params params = {
		.flags = PP_FLAG_DMA_MAP,
		.dma_dir = DMA_BIDIRECTIONAL,
		.nid = NUMA_NO_NODE,
		.dev = test->priv,
	};
	struct page_pool *pool = page_pool_create(&params);
	struct page *page;
	dma_addr_t dma;

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, pool);
	page = page_pool_alloc_pages(pool, GFP_KERNEL);
	KUNIT_ASSERT_NOT_NULL(test, page);
	memset(page_address(page), 'b', PAGE_SIZE);
	local_bh_disable();
	page_pool_recycle_direct(pool, page);
	local_bh_enable();

	KUNIT_ASSERT_PTR_EQ(test, page_pool_alloc_pages(pool, GFP_KERNEL), page);
	dma = page_pool_get_dma_addr(page);
	dma_sync_single_for_device(params.dev, dma, PAGE_SIZE, DMA_BIDIRECTIONAL);
	KUNIT_EXPECT_NULL(test, memchr(as_device(params.dev, dma), 'b', PAGE_SIZE));
	page_pool_put_full_page(pool, page, false);
	page_pool_destroy(pool);
}

static bool a_sync_brings_the_whole_frame(struct kunit *test, unsigned int flags)
{
	struct page_pool_params params = {
		.flags = PP_FLAG_DMA_MAP | flags,
		.dma_dir = DMA_FROM_DEVICE,
		.nid = NUMA_NO_NODE,
		.dev = test->priv,
		.netdev = alloc_etherdev(0),
	};
	struct page_pool *pool;
	struct page *page;
	bool whole;

	KUNIT_ASSERT_NOT_NULL(test, params.netdev);
	pool = page_pool_create(&params);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, pool);
	page = page_pool_alloc_pages(pool, GFP_KERNEL);
	KUNIT_ASSERT_NOT_NULL(test, page);

	memset(damn_read_once(as_device(params.dev, page_pool_get_dma_addr(page))), 'a', LENGTH);
	page_pool_dma_sync_for_cpu(pool, page, 0, LENGTH);
	whole = !memchr_inv(page_address(page), 'a', LENGTH);

	page_pool_put_full_page(pool, page, false);
	page_pool_destroy(pool);
	free_netdev(params.netdev);
	return whole;
}

/* As one with a large copybreak does */
static void a_driver_may_read_all_that_it_has_synced(struct kunit *test)
{
	KUNIT_EXPECT_TRUE(test, a_sync_brings_the_whole_frame(test, 0));
#ifdef PP_FLAG_READS_HEADERS
	KUNIT_EXPECT_FALSE(test, a_sync_brings_the_whole_frame(test, PP_FLAG_READS_HEADERS));
#endif
}
#endif

static struct kunit_case damn_net_cases[] = {
	KUNIT_CASE_PARAM(a_byte_once_seen_stays, look_gen_params),
	KUNIT_CASE(plain_text_stays_private),
#ifdef CONFIG_PAGE_POOL
	KUNIT_CASE(a_bidirectional_pool_shows_no_old_contents),
	KUNIT_CASE(a_recycled_page_shows_nothing_of_the_stack),
	KUNIT_CASE(a_driver_may_read_all_that_it_has_synced),
#endif
	{}
};

static struct kunit_suite damn_net_suite = {
	.name = "damn-net",
	.init = arena_test_init,
	.exit = arena_test_exit,
	.test_cases = damn_net_cases,
};

kunit_test_suite(damn_net_suite);
