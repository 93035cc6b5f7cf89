// SPDX-License-Identifier: GPL-2.0-only
/*
 * page_pool under DAMN.
 *
 * The pool's own pages are never mapped, so all that a driver builds in them is
 * out of the device's reach.  While the driver has such a front page, one of
 * DAMN's stands behind it, and the device writes there.
 *
 * page_pool_dma_sync_for_cpu() copies only the start of a frame to the front,
 * and marks the rest as pending.  When the skb enters the stack, the pending
 * bytes become a frag of the back page.  From then on, net/core/damn.c's rules
 * hold for it.
 *
 * That suits a driver that reads no more than a frame's headers.  All is copied
 * for one that syncs through the DMA API, runs XDP, lets the user set its
 * copybreak, or is seen to have taken pending bytes.
 */
#include <linux/damn-front.h>
#include <linux/ethtool.h>
#include <linux/if_arp.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/memblock.h>
#include <linux/skbuff_ref.h>
#include <linux/tcp.h>
#include <net/gro.h>
#include <net/page_pool/helpers.h>
#include <net/tcp.h>

#include "netmem_priv.h"
#include "page_pool_damn.h"
#include "page_pool_priv.h"

/* Always copied: a device's own header, Ethernet, IPv6, and TCP with time stamps */
#define HEADERS		112
/* Copied whole: a device's own header, and all that fits a small skb head */
#define COPYBREAK	(32 + L1_CACHE_BYTES + SKB_DATA_ALIGN(MAX(MAX_TCP_HEADER, GRO_MAX_HEAD)))

/* A front page has no mapping to track, so its DMA index holds the back page's number. */
static bool pfn_fits(unsigned long pfn)
{
	return pfn < BIT(PP_DMA_INDEX_BITS);
}

static __always_inline struct page *back_of(const struct page *page)
{
	return pfn_to_page((page->pp_magic & PP_DMA_INDEX_MASK) >> PP_DMA_INDEX_SHIFT);
}

static __always_inline bool is_front(const struct page *page)
{
	return page && page_pool_page_is_pp(page) && page->pp->damn;
}

/* Any other pool of the device has shadow buffers. */
void page_pool_damn_init(struct page_pool *pool)
{
	struct net_device *netdev = pool->slow.netdev;

	if (!pool->dma_map || !netdev || !dev_uses_damn(pool->p.dev))
		return;

	WRITE_ONCE(netdev->damn_dev, pool->p.dev);
	if (pool->p.order || pool->p.dma_dir != DMA_FROM_DEVICE || !pfn_fits(max_pfn) ||
	    netdev->type != ARPHRD_ETHER)
		return;

	if (netdev->ethtool_ops && netdev->ethtool_ops->set_tunable)
		WRITE_ONCE(netdev->damn_copies, true);
	pool->damn = true;
	pool->dma_map = false;
}

bool page_pool_damn_attach(struct page_pool *pool, netmem_ref netmem, gfp_t gfp)
{
	struct page *back;
	dma_addr_t dma;

	back = damn_front_attach(pool->p.dev, netmem_to_page(netmem), &dma,
				 gfp & ~(GFP_ZONEMASK | __GFP_COMP));
	if (unlikely(!back))
		return false;
	if (unlikely(!pfn_fits(page_to_pfn(back)))) {
		damn_front_detach(back);
		return false;
	}

	netmem_or_pp_magic(netmem, page_to_pfn(back) << PP_DMA_INDEX_SHIFT);
	netmem_set_dma_addr(netmem, dma);
	return true;
}

/* An idle front page has no back page, and so pins no chunk. */
void page_pool_damn_detach(netmem_ref netmem)
{
	struct page *page = netmem_to_page(netmem);

	if (page->pp_magic & PP_DMA_INDEX_MASK) {
		damn_front_detach(back_of(page));
		page->pp_magic &= ~PP_DMA_INDEX_MASK;
		page->dma_addr = 0;
	}
}

/* A granule is pending only if all of it is this buffer's, so neighbours do not disturb it. */
void page_pool_damn_sync(const struct page_pool *pool, const struct page *page,
			 unsigned int offset, unsigned int size)
{
	unsigned int end = min_t(u64, (u64)offset + size, PAGE_SIZE);
	unsigned int first = ALIGN(offset + HEADERS, DAMN_GRANULE);
	unsigned int last = ALIGN_DOWN(end, DAMN_GRANULE);
	struct damn_front *front;

	if (unlikely(offset >= end))
		return;
	if (size <= COPYBREAK || first >= last || READ_ONCE(pool->slow.netdev->damn_copies)) {
		damn_front_copy(back_of(page), offset, end, DAMN_COPY_HEAD);
		return;
	}

	front = damn_front_copy(back_of(page), offset, first, DAMN_COPY_HEAD);
	front->pending = (front->pending & ~damn_granules(last, end)) | damn_granules(first, last);
}
EXPORT_SYMBOL(page_pool_damn_sync);

/* GRO merges best if the head ends where TCP's header does.  @have bytes of @data are there. */
static __always_inline unsigned int headers_length(__be16 protocol, const void *data,
						   unsigned int have)
{
	const struct ipv6hdr *ipv6 = data;
	const struct iphdr *ip = data;
	unsigned int tcp_at;

	if (have < sizeof(*ipv6) + sizeof(struct tcphdr))
		return have;
	if (protocol == htons(ETH_P_IP) && ip->ihl == 5 && ip->protocol == IPPROTO_TCP)
		tcp_at = sizeof(*ip);
	else if (protocol == htons(ETH_P_IPV6) && ipv6->nexthdr == IPPROTO_TCP)
		tcp_at = sizeof(*ipv6);
	else
		return have;
	return min(have, tcp_at + max_t(u32, __tcp_hdrlen(data + tcp_at), sizeof(struct tcphdr)));
}

/* The driver has checked these offsets against the long head, and they may be the device's. */
static bool offsets_fit(const struct sk_buff *skb, int head)
{
	if (skb->encapsulation)
		return false;
	if (skb->ip_summed == CHECKSUM_PARTIAL &&
	    skb_checksum_start_offset(skb) + skb->csum_offset + (int)sizeof(__sum16) > head)
		return false;
	return !skb_transport_header_was_set(skb) ||
	       skb_transport_offset(skb) + (int)sizeof(struct tcphdr) <= head;
}

static __always_inline void lend(skb_frag_t *frag, struct page *back, unsigned int offset,
				 unsigned int size)
{
	struct page *head = compound_head(back);

	page_ref_inc(head);
	skb_frag_fill_page_desc(frag, head, ((back - head) << PAGE_SHIFT) + offset, size);
}

enum outcome { OVERDRAWN = 1, SPOILT = 2 };

static __always_inline int outcome_of(const struct page *back)
{
	return damn_is_overdrawn(compound_head(back)) ? OVERDRAWN : 0;
}

/* The driver has used bytes that were not there.  This frame is lost, and no later one. */
static noinline int spoilt(const struct page *page)
{
	struct net_device *netdev = READ_ONCE(page->pp->slow.netdev);

	if (netdev && netdev != NET_PTR_POISON) {
		netdev_warn_once(netdev, "the driver reads payload, so DAMN will copy it\n");
		WRITE_ONCE(netdev->damn_copies, true);
	}
	return SPOILT;
}

/* Whether the bytes just before @start are pending too, so that the driver has passed some. */
static __always_inline bool starts_too_late(const struct damn_front *front, unsigned int start)
{
	return start && (front->pending & BIT((start - 1) / DAMN_GRANULE)) &&
	       (front->pending & BIT(start / DAMN_GRANULE));
}

static __always_inline unsigned int first_pending(unsigned long pending)
{
	return __ffs(pending) * DAMN_GRANULE;
}

/* For an skb that the driver has built around a front page */
static int complete_head(struct sk_buff *skb, struct page *page, bool entering)
{
	unsigned int start = offset_in_page(skb->data), end = start + skb_headlen(skb), keep, rest;
	struct skb_shared_info *shinfo = skb_shinfo(skb);
	struct page *back = back_of(page);
	struct damn_front *front = damn_front_of(back);
	/* With those that the driver has trimmed off, where the stack may come to write */
	unsigned long pending = front->pending & damn_granules(start, offset_in_page(shinfo));

	/* Only the pool's own context finds any, so no other may write. */
	if (pending)
		front->pending &= ~pending;
	pending &= damn_granules(start, end);
	if (!pending)
		return outcome_of(back);
	if (unlikely(first_pending(pending) <= start)) {
		damn_front_copy(back, start, end, DAMN_COPY_SEAL);
		return spoilt(page);
	}

	keep = headers_length(skb->protocol, skb->data, first_pending(pending) - start);
	if (!entering || shinfo->nr_frags == MAX_SKB_FRAGS || !offsets_fit(skb, keep)) {
		damn_front_copy(back, first_pending(pending), end, DAMN_COPY_SEAL);
		return outcome_of(back);
	}

	rest = end - start - keep;
	if (shinfo->nr_frags)
		memmove(&shinfo->frags[1], shinfo->frags, shinfo->nr_frags * sizeof(skb_frag_t));
	shinfo->nr_frags++;
	lend(shinfo->frags, back, start + keep, rest);
	skb->tail -= rest;
	skb->data_len += rest;
	skb->truesize += rest;
	return outcome_of(back);
}

static int complete_frag(struct sk_buff *skb, skb_frag_t *frag, bool take_headers)
{
	unsigned int start = skb_frag_off(frag), end = start + skb_frag_size(frag);
	struct page *page = skb_frag_page(frag), *back = back_of(page);
	struct damn_front *front = damn_front_of(back);
	unsigned long pending = front->pending & damn_granules(start, end);

	if (!pending)
		return outcome_of(back);
	if (unlikely(starts_too_late(front, start))) {
		/* The end of the head was taken from there. */
		memset(skb->data, 0, skb_headlen(skb));
		damn_front_copy(back, start, end, DAMN_COPY_SEAL);
		return spoilt(page);
	}
	front->pending &= ~pending;

	/* GRO would seal a frag that it has to find the headers in. */
	if (take_headers) {
		void *data = page_address(page) + start;
		unsigned int have = min_t(u32, first_pending(pending) - start, skb->end - skb->tail);
		unsigned int take = headers_length(skb->protocol, data, have);

		memcpy(skb_tail_pointer(skb), data, take);
		skb->tail += take;
		skb->data_len -= take;
		start += take;
	}

	lend(frag, back, start, end - start);
	page_pool_put_full_page(page->pp, page, false);
	return outcome_of(back);
}

static int complete_skb(struct sk_buff *skb, bool entering)
{
	struct skb_shared_info *shinfo = skb_shinfo(skb);
	/* Only after eth_type_trans(): napi_gro_frags() has yet to find the protocol. */
	bool bare = entering && !skb_headlen(skb) && skb_mac_header_was_set(skb) &&
		    skb_mac_offset(skb) < 0;
	struct sk_buff *next;
	int i, outcome = 0;

	for (i = 0; i < shinfo->nr_frags; i++)
		if (is_front(skb_frag_page(&shinfo->frags[i])))
			outcome |= complete_frag(skb, &shinfo->frags[i], bare && !i);
	if (skb->head_frag && is_front(virt_to_page(skb->head)))
		outcome |= complete_head(skb, virt_to_page(skb->head), entering);
	skb_walk_frags(skb, next)
		outcome |= complete_skb(next, false);
	return outcome;
}

/* See skb_damn_enter() and skb_damn_complete(). */
void __skb_damn_complete(struct sk_buff *skb, bool entering)
{
	int outcome = complete_skb(skb, entering);

	if (likely(!outcome) || !entering)
		return;

	if (outcome & SPOILT) {
		/* The stack drops an empty frame. */
		___pskb_trim(skb, 0);
	} else if (!skb_shared(skb)) {
		/* A front page pins its back page, so let go of both. */
		if (!pskb_expand_head(skb, 0, skb->data_len, GFP_ATOMIC))
			skb_linearize(skb);
	}
}
