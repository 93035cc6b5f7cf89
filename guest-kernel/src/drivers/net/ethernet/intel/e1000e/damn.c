// SPDX-License-Identifier: GPL-2.0
/*
 * Receiving into DAMN's buffers.
 *
 * One path serves every MTU: the ring holds bare buffers, and a jumbo frame
 * spans several.  Packet split would gain nothing, as the headers have to be
 * copied out of the device's reach anyway.
 */
#include <linux/damn.h>
#include <linux/netdevice.h>

#include "e1000.h"

/* As e1000_setup_rctl() tells the hardware */
static unsigned int e1000_damn_buffer_size(struct e1000_adapter *adapter)
{
	return max(adapter->rx_buffer_len, 2048U);
}

void e1000_damn_alloc_rx_buffers(struct e1000_ring *rx_ring, int count, gfp_t gfp)
{
	struct e1000_adapter *adapter = rx_ring->adapter;
	unsigned int size = e1000_damn_buffer_size(adapter);
	struct device *dev = &adapter->pdev->dev;
	unsigned int i = rx_ring->next_to_use;

	while (count--) {
		struct e1000_buffer *buffer_info = &rx_ring->buffer_info[i];

		buffer_info->data = damn_alloc_rx(dev, size, &buffer_info->dma, gfp);
		if (unlikely(!buffer_info->data)) {
			adapter->alloc_rx_buff_failed++;
			break;
		}
		E1000_RX_DESC_EXT(*rx_ring, i)->read.buffer_addr = cpu_to_le64(buffer_info->dma);
		if (++i == rx_ring->count)
			i = 0;
	}

	if (i != rx_ring->next_to_use) {
		rx_ring->next_to_use = i;
		e1000e_set_rx_tail(rx_ring, (i ?: rx_ring->count) - 1);
	}
}

/* Adds a buffer to the frame so far, if any.  On failure both are freed. */
static struct sk_buff *e1000_damn_add_buffer(struct e1000_adapter *adapter, struct sk_buff *skb,
					     void *data, unsigned int length)
{
	unsigned int size = e1000_damn_buffer_size(adapter);
	struct page *page;

	if (unlikely(!length || length > size ||
		     (skb && skb_shinfo(skb)->nr_frags == MAX_SKB_FRAGS))) {
		damn_free(data);
		goto drop;
	}
	if (!skb)
		return damn_build_skb(&adapter->napi, data, length, size);

	data = damn_rx_frag(data, length);
	if (!data)
		goto drop;
	page = virt_to_head_page(data);
	skb_add_rx_frag(skb, skb_shinfo(skb)->nr_frags, page, data - page_address(page), length,
			size);
	return skb;

drop:
	dev_kfree_skb_any(skb);
	return NULL;
}

static bool e1000_damn_frame_is_good(struct e1000_adapter *adapter, struct sk_buff *skb,
				     u32 staterr)
{
	netdev_features_t features = adapter->netdev->features;

	if (unlikely(staterr & E1000_RXDEXT_ERR_FRAME_ERR_MASK) && !(features & NETIF_F_RXALL))
		return false;
	if ((adapter->flags2 & FLAG2_CRC_STRIPPING) || (features & NETIF_F_RXFCS))
		return true;
	return skb->len >= ETH_HLEN + ETH_FCS_LEN && !pskb_trim(skb, skb->len - ETH_FCS_LEN);
}

bool e1000_damn_clean_rx_irq(struct e1000_ring *rx_ring, int *work_done, int work_to_do)
{
	struct e1000_adapter *adapter = rx_ring->adapter;
	bool cleaned = false;

	while (*work_done < work_to_do && rx_ring->next_to_clean != rx_ring->next_to_use) {
		unsigned int i = rx_ring->next_to_clean;
		union e1000_rx_desc_extended *rx_desc = E1000_RX_DESC_EXT(*rx_ring, i);
		u32 staterr = le32_to_cpu(READ_ONCE(rx_desc->wb.upper.status_error));
		struct sk_buff *skb = rx_ring->rx_skb_top;
		unsigned int length;
		void *data;

		if (!(staterr & E1000_RXD_STAT_DD))
			break;
		dma_rmb();	/* read the rest of the descriptor after its status */
		length = le16_to_cpu(READ_ONCE(rx_desc->wb.upper.length));
		rx_desc->wb.upper.status_error = 0;

		data = e1000_damn_take_buffer(&rx_ring->buffer_info[i]);
		rx_ring->next_to_clean = i + 1 == rx_ring->count ? 0 : i + 1;
		(*work_done)++;
		cleaned = true;

		if (unlikely(adapter->flags2 & FLAG2_IS_DISCARDING))
			damn_free(data);
		else
			skb = e1000_damn_add_buffer(adapter, skb, data, length);

		if (!(staterr & E1000_RXD_STAT_EOP)) {
			if (!skb)
				adapter->flags2 |= FLAG2_IS_DISCARDING;
			rx_ring->rx_skb_top = skb;
			continue;
		}
		adapter->flags2 &= ~FLAG2_IS_DISCARDING;
		rx_ring->rx_skb_top = NULL;

		if (skb && e1000_damn_frame_is_good(adapter, skb, staterr))
			e1000e_receive_frame(adapter, skb, staterr, rx_desc);
		else
			dev_kfree_skb_any(skb);
	}

	e1000_damn_alloc_rx_buffers(rx_ring, e1000_desc_unused(rx_ring), GFP_ATOMIC);
	return cleaned;
}
