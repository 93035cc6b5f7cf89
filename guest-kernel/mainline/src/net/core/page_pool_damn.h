/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __PAGE_POOL_DAMN_H
#define __PAGE_POOL_DAMN_H

#include <linux/netdevice.h>
#include <net/page_pool/types.h>

void page_pool_damn_init(struct page_pool *pool);
void page_pool_damn_uninit(struct page_pool *pool);
bool page_pool_damn_attach(struct page_pool *pool, netmem_ref netmem, gfp_t gfp);
void page_pool_damn_detach(netmem_ref netmem);
void __skb_damn_enter(struct sk_buff *skb);
void __skb_damn_complete(struct sk_buff *skb);

static __always_inline bool page_pool_uses_damn(const struct page_pool *pool)
{
	return IS_ENABLED(CONFIG_DAMN) && pool->damn;
}

static __always_inline bool skb_may_be_incomplete(const struct sk_buff *skb)
{
	return IS_ENABLED(CONFIG_DAMN) && IS_ENABLED(CONFIG_PAGE_POOL) &&
	       static_branch_unlikely(&damn_enabled) && skb->pp_recycle && !skb->skb_iif &&
	       !skb->cloned;
}

/* An skb goes from its driver to the stack, and has to have all its bytes from now on. */
static __always_inline void skb_damn_enter(struct sk_buff *skb)
{
	if (skb_may_be_incomplete(skb))
		__skb_damn_enter(skb);
}

/* The same, if the driver has the bytes moved before that.  The layout stays as it is. */
static __always_inline void skb_damn_complete(struct sk_buff *skb)
{
	if (skb_may_be_incomplete(skb))
		__skb_damn_complete(skb);
}

/* Call this before the driver gets an XDP program, which may read any byte. */
static inline void netdev_damn_copy_all(struct net_device *dev)
{
	WRITE_ONCE(dev->damn_copies, true);
	if (READ_ONCE(dev->damn_dev))
		synchronize_net();
}

#endif /* __PAGE_POOL_DAMN_H */
