/* SPDX-License-Identifier: GPL-2.0-only */
/* For damn-test.c: the readers that hash, whose interfaces differ between versions of Linux. */
#include <crypto/hash.h>
#include <net/tcp.h>

#if IS_BUILTIN(CONFIG_CRYPTO_HASH)
static struct ahash_request *start_hash(struct kunit *test)
{
	struct crypto_ahash *hash = crypto_alloc_ahash("crc32c", 0, CRYPTO_ALG_ASYNC);
	struct ahash_request *request;

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, hash);
	request = ahash_request_alloc(hash, GFP_KERNEL);
	KUNIT_ASSERT_NOT_NULL(test, request);
	ahash_request_set_callback(request, 0, NULL, NULL);
	KUNIT_ASSERT_EQ(test, crypto_ahash_init(request), 0);
	return request;
}

static void end_hash(struct ahash_request *request)
{
	struct crypto_ahash *hash = crypto_ahash_reqtfm(request);

	ahash_request_free(request);
	crypto_free_ahash(hash);
}

#define HAVE_LOOK_BY_DIGEST
static void look_by_digest(struct kunit *test, struct sk_buff *skb, struct iov_iter *to)
{
	struct ahash_request *request = start_hash(test);

	KUNIT_EXPECT_EQ(test, skb_copy_and_hash_datagram_iter(skb, SEEN, to, 1, request), 0);
	end_hash(request);
}
#endif

#if IS_BUILTIN(CONFIG_TCP_SIGPOOL) && IS_BUILTIN(CONFIG_CRYPTO_HASH)
#define HAVE_LOOK_BY_SIGNATURE
static void look_by_signature(struct kunit *test, struct sk_buff *skb)
{
	struct tcp_sigpool pool = { .req = start_hash(test) };

	skb_reset_transport_header(skb);
	KUNIT_EXPECT_EQ(test, tcp_sigpool_hash_skb_data(&pool, skb, 0), 0);
	end_hash(pool.req);
}
#endif
