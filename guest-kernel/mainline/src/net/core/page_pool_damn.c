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
 * That is only for a driver that reads no more than a frame's headers, and says
 * so by PP_FLAG_READS_HEADERS.  Even then all is copied once it syncs through
 * the DMA API, runs XDP, or is seen to have taken pending bytes.
 */
#include <linux/damn-front.h>
#include <linux/if_arp.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/memblock.h>
#include <linux/skbuff_ref.h>
#include <linux/slab.h>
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

static __always_inline unsigned long back_pfn(const struct page *page)
{
	return (page->pp_magic & PP_DMA_INDEX_MASK) >> PP_DMA_INDEX_SHIFT;
}

static __always_inline struct page *back_of(const struct page *page)
{
	return pfn_to_page(back_pfn(page));
}

static __always_inline bool is_front(const struct page *page)
{
	return page_pool_page_is_pp(page) && page->pp->damn;
}

/* Any other pool of the device has shadow buffers. */
void page_pool_damn_init(struct page_pool *pool)
{
	struct net_device *netdev = pool->slow.netdev;

	if (!pool->dma_map || !netdev || !dev_uses_damn(pool->p.dev))
		return;

	WRITE_ONCE(netdev->damn_dev, pool->p.dev);
	if (!(pool->slow.flags & PP_FLAG_READS_HEADERS) || pool->p.order ||
	    pool->p.dma_dir != DMA_FROM_DEVICE || !pfn_fits(max_pfn) || netdev->type != ARPHRD_ETHER)
		return;

	pool->damn = kzalloc_obj(*pool->damn);
	if (pool->damn)
		pool->dma_map = false;
}

void page_pool_damn_uninit(struct page_pool *pool)
{
	damn_reserve_empty(pool->damn);
	kfree(pool->damn);
}

static noinline bool refill_and_attach(struct page_pool *pool, netmem_ref netmem, gfp_t gfp)
{
	struct damn_reserve *reserve = pool->damn;

	if (damn_reserve_fill(reserve, pool->p.dev, gfp & ~(GFP_ZONEMASK | __GFP_COMP)) &&
	    !pfn_fits(reserve->pfn + reserve->count - 1))
		damn_reserve_empty(reserve);
	return reserve->count && page_pool_damn_attach(pool, netmem, gfp);
}

/* The reserve needs no lock, since the driver keeps a pool's allocations apart. */
bool page_pool_damn_attach(struct page_pool *pool, netmem_ref netmem, gfp_t gfp)
{
	struct page *page = __netmem_to_page(netmem);
	struct damn_reserve *reserve = pool->damn;

	if (unlikely(!reserve->count))
		return refill_and_attach(pool, netmem, gfp);

	page->pp_magic |= reserve->pfn << PP_DMA_INDEX_SHIFT;
	netmem_set_dma_addr(netmem, reserve->dma);
	damn_front_attach(reserve, page);
	return true;
}

/* An idle front page has no back page, and so pins no chunk. */
void page_pool_damn_detach(netmem_ref netmem)
{
	struct page *page = __netmem_to_page(netmem);
	unsigned long pfn = back_pfn(page);

	if (pfn) {
		page->pp_magic &= ~PP_DMA_INDEX_MASK;
		page->dma_addr = 0;
		damn_front_detach(pfn_to_page(pfn));
	}
}

/* A buffer's first and last granules are never pending, so neighbours do not disturb it. */
void page_pool_damn_sync(const struct page_pool *pool, const struct page *page,
			 unsigned int offset, unsigned int size)
{
	unsigned long start = offset, end = start + size, pfn = back_pfn(page), first, last;
	const struct page *back = pfn_to_page(pfn);
	struct damn_front *front;

	if (size <= MAX(COPYBREAK, HEADERS + 2 * DAMN_GRANULE) ||
	    unlikely(end > PAGE_SIZE || READ_ONCE(pool->slow.netdev->damn_copies)))
		return damn_front_copy(back, start, min(end, PAGE_SIZE), DAMN_COPY_HEAD);

	first = ALIGN(start + HEADERS, DAMN_GRANULE);
	last = BIT((end - 1) / DAMN_GRANULE);
	front = damn_front_of(compound_head(back), back);
	/* This is damn_granules(start, end), which takes more instructions for each packet. */
	front->pending &= ~(last | (last - BIT(start / DAMN_GRANULE)));
	front->pending |= last - BIT(first / DAMN_GRANULE);

	this_cpu_add(*pool->damn->copied, first - start);
	memcpy(page_address(page) + start, damn_read_once(__va(PFN_PHYS(pfn))) + start,
	       first - start);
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
	return min(have, tcp_at + __tcp_hdrlen(data + tcp_at));
}

/* The driver has checked these offsets against the long head, and they may be the device's. */
static __always_inline bool offsets_fit(const struct sk_buff *skb, int head)
{
	if (skb->encapsulation)
		return false;
	if (skb->ip_summed == CHECKSUM_PARTIAL &&
	    skb_checksum_start_offset(skb) + skb->csum_offset + (int)sizeof(__sum16) > head)
		return false;
	return !skb_transport_header_was_set(skb) ||
	       skb_transport_offset(skb) + (int)sizeof(struct tcphdr) <= head;
}

static __always_inline void lend(skb_frag_t *frag, struct page *head, const struct page *back,
				 unsigned int offset, unsigned int size)
{
	page_ref_inc(head);
	skb_frag_fill_page_desc(frag, head, ((back - head) << PAGE_SHIFT) + offset, size);
}

enum outcome { OVERDRAWN = 1, SPOILT = 2 };

static __always_inline int outcome_of(const struct page *head)
{
	return damn_is_overdrawn(head) ? OVERDRAWN : 0;
}

/* The driver has used bytes that were not there.  This frame is lost, and no later one. */
static noinline int spoilt(const struct page *page, unsigned int start, unsigned int end)
{
	struct net_device *netdev = READ_ONCE(page->pp->slow.netdev);

	damn_front_copy(back_of(page), start, end, DAMN_COPY_SEAL);
	if (netdev && netdev != NET_PTR_POISON) {
		netdev_warn_once(netdev, "the driver reads payload, so DAMN will copy it\n");
		WRITE_ONCE(netdev->damn_copies, true);
	}
	return SPOILT;
}

/* Whether the bytes on both sides of @start are pending, so that the driver has passed some. */
static __always_inline bool starts_too_late(const struct damn_front *front, unsigned int start,
					    unsigned int first)
{
	return unlikely(first <= start) && start &&
	       (front->pending & BIT((start - 1) / DAMN_GRANULE));
}

static __always_inline unsigned int first_pending(unsigned long pending)
{
	return __ffs(pending) * DAMN_GRANULE;
}

/* For an skb that the driver has built around a front page */
static __always_inline int complete_front(struct sk_buff *skb, struct page *page,
					  unsigned int nr_frags, bool entering)
{
	unsigned int start = offset_in_page(skb->data), end = start + skb_headlen(skb), first, keep;
	struct page *back = back_of(page), *head = compound_head(back);
	struct damn_front *front = damn_front_of(head, back);
	struct skb_shared_info *shinfo = skb_shinfo(skb);
	/* With those that the driver has trimmed off, where the stack may come to write */
	unsigned long pending = front->pending & damn_granules(start, offset_in_page(shinfo));

	/* Only the pool's own context finds any, so no other may write. */
	if (!pending)
		goto out;
	front->pending ^= pending;
	first = first_pending(pending);
	if (unlikely(first <= start))
		return start == end ? outcome_of(head) : spoilt(page, start, end);
	if (unlikely(first >= end))
		goto out;

	keep = headers_length(skb->protocol, skb->data, first - start);
	if (!entering || nr_frags == MAX_SKB_FRAGS || !offsets_fit(skb, keep)) {
		damn_front_copy(back, first, end, DAMN_COPY_SEAL);
		goto out;
	}

	start += keep;
	skb->tail -= end - start;
	skb->data_len += end - start;
	skb->truesize += end - start;
	if (nr_frags)
		memmove(&shinfo->frags[1], shinfo->frags, nr_frags * sizeof(skb_frag_t));
	shinfo->nr_frags = nr_frags + 1;
	lend(shinfo->frags, head, back, start, end - start);
out:
	return outcome_of(head);
}

static __always_inline int complete_head(struct sk_buff *skb, unsigned int nr_frags, bool entering)
{
	if (!skb->head_frag || !is_front(virt_to_page(skb->head)))
		return 0;
	return complete_front(skb, virt_to_page(skb->head), nr_frags, entering);
}

/* Only after eth_type_trans(): napi_gro_frags() has yet to find the protocol. */
static __always_inline bool is_bare(const struct sk_buff *skb)
{
	return !skb_headlen(skb) && skb_mac_header_was_set(skb) && skb_mac_offset(skb) < 0;
}

static __always_inline int complete_frag(struct sk_buff *skb, skb_frag_t *frag, bool may_pull)
{
	unsigned int start = skb_frag_off(frag), end = start + skb_frag_size(frag), first;
	struct page *page = __netmem_to_page(frag->netmem), *back, *head;
	struct damn_front *front;
	unsigned long pending;

	if (netmem_is_net_iov(frag->netmem) || !is_front(page))
		return 0;

	back = back_of(page);
	head = compound_head(back);
	front = damn_front_of(head, back);
	pending = start < end ? front->pending & damn_granules(start, end) : 0;
	if (!pending)
		return outcome_of(head);
	first = first_pending(pending);
	if (starts_too_late(front, start, first)) {
		/* The end of the head was taken from there. */
		memset(skb->data, 0, skb_headlen(skb));
		return spoilt(page, start, end);
	}
	front->pending ^= pending;

	/* GRO would seal a frag that it has to find the headers in. */
	if (may_pull && is_bare(skb)) {
		void *data = page_address(page) + start;
		unsigned int have = min_t(u32, first - start, skb->end - skb->tail);
		unsigned int take = headers_length(skb->protocol, data, have);

		memcpy(skb_tail_pointer(skb), data, take);
		skb->tail += take;
		skb->data_len -= take;
		start += take;
	}

	/* Now the back page lasts, even if the front page goes. */
	lend(frag, head, back, start, end - start);
	page_pool_put_full_page(page->pp, page, false);
	return outcome_of(head);
}

static noinline int complete_skb(struct sk_buff *skb, bool entering)
{
	struct skb_shared_info *shinfo = skb_shinfo(skb);
	struct sk_buff *next;
	int i, outcome = 0;

	for (i = 0; i < shinfo->nr_frags; i++)
		outcome |= complete_frag(skb, &shinfo->frags[i], entering && !i);
	skb_walk_frags(skb, next)
		outcome |= complete_skb(next, false);
	return outcome | complete_head(skb, shinfo->nr_frags, entering);
}

/* See skb_damn_complete(). */
void __skb_damn_complete(struct sk_buff *skb)
{
	complete_skb(skb, false);
}

/* See skb_damn_enter(). */
void __skb_damn_enter(struct sk_buff *skb)
{
	struct skb_shared_info *shinfo = skb_shinfo(skb);
	int outcome;

	/* Most skbs have one received buffer, and the code for that alone is much shorter. */
	if (!shinfo->frag_list && !shinfo->nr_frags)
		outcome = complete_head(skb, 0, true);
	else if (!shinfo->frag_list && shinfo->nr_frags == 1 && !skb->head_frag)
		outcome = complete_frag(skb, shinfo->frags, true);
	else
		outcome = complete_skb(skb, true);
	if (likely(!outcome))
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
