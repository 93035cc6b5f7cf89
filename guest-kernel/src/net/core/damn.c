// SPDX-License-Identifier: GPL-2.0-only
/*
 * skbs on DAMN's buffers.
 *
 * A device can write its receive buffers at any time, so they are only ever
 * frags.  The head, and with it skb_shared_info, is private memory into which
 * the headers are copied.  Code that looks at a frag first seals it: copies it
 * to private memory, and swaps its page.  That leaves the head where it is, and
 * as the page tells whether a frag is sealed, the state survives GRO and splits.
 *
 * Bytes that are read once, on their way to user space, are not sealed.  The
 * device could as well have written its changes in the first place.
 */
#include <linux/damn.h>
#include <linux/dma-testing.h>
#include <linux/etherdevice.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/netdevice.h>
#include <linux/skbuff.h>
#include <linux/tcp.h>
#include <net/dst.h>
#include <net/sock.h>

/* Copied first: Ethernet, IPv4 and TCP without options */
#define LEAST_HEADERS	(ETH_HLEN + sizeof(struct iphdr) + sizeof(struct tcphdr))
/* Enough for IPv6 and TCP with all its options, and for the stack to pull more */
#define HEAD_ROOM	128U
/* A frame up to this size is copied whole, and pins no chunk. */
#define COPYBREAK	256

static __always_inline void copy_out(void *to, const void *from, unsigned int size)
{
	memcpy(to, damn_read_once(from), size);
	/* The compiler must not go back to the original. */
	barrier_data(to);
}

static noinline void *unpin(struct page *page, void *data, unsigned int len)
{
	void *copy = napi_alloc_frag(len);

	if (copy) {
		copy_out(copy, data, len);
		damn_count_copy(page, len, DAMN_COPY_UNPIN);
	}
	put_page(page);
	return copy;
}

static __always_inline bool should_unpin(struct page *page, unsigned int len)
{
	return unlikely(damn_is_overdrawn(page)) && len <= PAGE_SIZE;
}

/**
 * damn_rx_frag - prepare received bytes to become a frag
 * @data: in a buffer from damn_alloc(), which this takes over
 * @len: the caller has checked that the buffer holds this many
 *
 * Return: the bytes, with a reference to their page, or NULL without memory.
 */
void *damn_rx_frag(void *data, unsigned int len)
{
	struct page *page = virt_to_head_page(data);

	return should_unpin(page, len) ? unpin(page, data, len) : data;
}
EXPORT_SYMBOL_GPL(damn_rx_frag);

/*
 * GRO merges best if the head ends where TCP's header does.  Find that out from
 * what has been copied so far, so that no byte is read from @frame twice.  The
 * stack pulls any other headers itself.  The frame is longer than COPYBREAK.
 */
static unsigned int copy_headers(void *head, const void *frame)
{
	const struct ethhdr *eth = head;
	const struct iphdr *ip = head + ETH_HLEN;
	const struct ipv6hdr *ipv6 = head + ETH_HLEN;
	unsigned int copied = LEAST_HEADERS, tcp_at, end;

	copy_out(head, frame, LEAST_HEADERS);
	if (eth->h_proto == htons(ETH_P_IP) && ip->ihl == 5 && ip->protocol == IPPROTO_TCP) {
		tcp_at = ETH_HLEN + sizeof(*ip);
	} else if (eth->h_proto == htons(ETH_P_IPV6) && ipv6->nexthdr == IPPROTO_TCP) {
		tcp_at = ETH_HLEN + sizeof(*ipv6);
		copy_out(head + tcp_at, frame + tcp_at, sizeof(struct tcphdr));
		copied = tcp_at + sizeof(struct tcphdr);
	} else {
		return copied;
	}

	end = max(copied, tcp_at + __tcp_hdrlen(head + tcp_at));
	copy_out(head + copied, frame + copied, end - copied);
	return end;
}

/**
 * damn_build_skb - make an skb of the start of a received frame
 * @napi: the caller runs in its poll
 * @data: the frame, in a buffer from damn_alloc(), which this takes over
 * @len: the caller has checked that the buffer holds this many bytes
 * @truesize: of the buffer
 *
 * Return: the skb, or NULL without memory or for less than an Ethernet header.
 */
struct sk_buff *damn_build_skb(struct napi_struct *napi, void *data, unsigned int len,
			       unsigned int truesize)
{
	struct page *page = virt_to_head_page(data);
	struct sk_buff *skb = NULL;
	unsigned int head = len;

	if (likely(len >= ETH_HLEN))
		skb = napi_alloc_skb(napi, len > COPYBREAK ? HEAD_ROOM : max(len, HEAD_ROOM));
	if (unlikely(!skb)) {
		put_page(page);
		return NULL;
	}

	if (len > COPYBREAK)
		head = copy_headers(skb->data, data);
	else
		copy_out(skb->data, data, len);
	damn_count_copy(page, head, DAMN_COPY_HEAD);
	__skb_put(skb, head);
	if (head == len) {
		put_page(page);
		return skb;
	}

	data += head;
	len -= head;
	if (should_unpin(page, len)) {
		data = unpin(page, data, len);
		if (!data) {
			kfree_skb_reason(skb, SKB_DROP_REASON_NOMEM);
			return NULL;
		}
		page = virt_to_head_page(data);
	}
	skb_add_rx_frag(skb, 0, page, data - page_address(page), len, truesize);
	return skb;
}
EXPORT_SYMBOL_GPL(damn_build_skb);

static void *alloc_private(unsigned int size)
{
	struct page *page;

	if (dma_testing(seal_to_twin))
		return NULL;
	if (size <= PAGE_SIZE)
		return netdev_alloc_frag(size);
	page = alloc_pages(GFP_ATOMIC | __GFP_COMP | __GFP_NOWARN, get_order(size));
	return page ? page_address(page) : NULL;
}

/*
 * This cannot fail.  nftables takes a failed read for a rule that does not
 * match, so a failure would let a forbidden packet through.
 */
static noinline void seal_frag(const struct sk_buff *skb, skb_frag_t *frag)
{
	unsigned int size = skb_frag_size(frag);
	void *data = skb_frag_address(frag);
	struct page *page;
	void *copy;

	WARN_ONCE(IS_ENABLED(CONFIG_DAMN_DEBUG) && (skb_shared(skb) || skb_cloned(skb)),
		  "DAMN: an skb was shared before it was sealed\n");

	/* A twin would be pinned by one packet, so it is the last resort. */
	copy = alloc_private(size) ?: damn_get_twin(data);
	copy_out(copy, data, size);
	damn_count_copy(virt_to_head_page(data), size, DAMN_COPY_SEAL);

	page = virt_to_head_page(copy);
	skb_frag_fill_page_desc(frag, page, copy - page_address(page), size);
	damn_free(data);
}

/* See skb_seal().  No lock is needed, since an skb is sealed whole before it is shared. */
void __skb_seal(const struct sk_buff *skb, int offset, int len)
{
	struct skb_shared_info *shinfo = skb_shinfo(skb);
	int i, start = skb_headlen(skb), end = offset + len;
	struct sk_buff *next;

	if (dma_testing(no_seal) || !skb_frags_readable(skb))
		return;

	for (i = 0; i < shinfo->nr_frags && start < end; i++) {
		skb_frag_t *frag = &shinfo->frags[i];

		start += skb_frag_size(frag);
		if (start > offset && damn_is_exposed(skb_frag_page(frag)))
			seal_frag(skb, frag);
	}
	skb_walk_frags(skb, next) {
		if (start >= end)
			break;
		if (start + (int)next->len > offset)
			__skb_seal(next, offset - start, len);
		start += next->len;
	}
}
EXPORT_SYMBOL_GPL(__skb_seal);

static u32 route_cookie(const struct sock *sk, const struct dst_entry *dst)
{
#if IS_ENABLED(CONFIG_IPV6)
	if (dst->ops->family == AF_INET6)
		return inet6_sk(sk)->dst_cookie;
#endif
	return 0;
}

/* Not so under IPsec, also while packets wait for its keys, or in a lightweight tunnel. */
static bool route_sends_as_is(const struct dst_entry *dst)
{
	return !dst_xfrm(dst) && !(dst->flags & DST_XFRM_QUEUE) && !dst->lwtstate;
}

/**
 * damn_sk_alloc - allocate room for payload where the socket's NIC can read it
 * @sk: a locked, connected socket
 * @size: the bytes wanted; is set to those allocated
 *
 * Return: the buffer, or NULL if the payload should go in ordinary memory.
 */
void *damn_sk_alloc(struct sock *sk, size_t *size)
{
	struct dst_entry *dst = __sk_dst_get(sk);
	struct device *dev;

	/* Plain text is not for the device, and a stale route may hide a new policy. */
	if (!dst || !route_sends_as_is(dst) || !__sk_dst_check(sk, route_cookie(sk, dst)))
		return NULL;

	/* Only RCU keeps the device, so this must not sleep. */
	guard(rcu)();
	dev = READ_ONCE(dst->dev)->damn_dev;
	return dev ? damn_alloc_stream(dev, size, sk->sk_allocation & ~__GFP_DIRECT_RECLAIM) : NULL;
}
