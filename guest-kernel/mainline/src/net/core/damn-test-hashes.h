/* SPDX-License-Identifier: GPL-2.0-only */
/* For damn-test.c: the readers that hash, whose interfaces differ between versions of Linux. */
#include <crypto/md5.h>
#include <net/tcp.h>

#ifdef CONFIG_NET_CRC32C
#define HAVE_LOOK_BY_DIGEST
static void look_by_digest(struct kunit *test, struct sk_buff *skb, struct iov_iter *to)
{
	u32 crc = 0;

	KUNIT_EXPECT_EQ(test, skb_copy_and_crc32c_datagram_iter(skb, SEEN, to, 1, &crc), 0);
}
#endif

#ifdef CONFIG_TCP_MD5SIG
#define HAVE_LOOK_BY_SIGNATURE
static void look_by_signature(struct kunit *test, struct sk_buff *skb)
{
	struct md5_ctx hash;

	md5_init(&hash);
	skb_reset_transport_header(skb);
	tcp_md5_hash_skb_data(&hash, skb, 0);
}
#endif
