/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * DAMN: DMA-aware malloc for networking.  See Documentation/networking/damn.rst.
 */
#ifndef _LINUX_DAMN_H
#define _LINUX_DAMN_H

#include <linux/dma-direction.h>
#include <linux/jump_label.h>
#include <linux/mm.h>
#include <linux/poison.h>
#include <linux/sizes.h>

struct device;
struct napi_struct;
struct pt_regs;
struct sk_buff;
struct sock;

#define DAMN_MAX_SIZE	SZ_64K

/*
 * A chunk's head page is on no list, so its list head is free to mark it: next
 * is this value, and prev points to the chunk.
 */
#define DAMN_SIGNATURE	((struct list_head *)(0x80 + POISON_POINTER_DELTA))

#ifdef CONFIG_DAMN
DECLARE_STATIC_KEY_FALSE(damn_enabled);

static __always_inline bool damn_is_chunk(const struct page *head)
{
	return static_branch_unlikely(&damn_enabled) && head->lru.next == DAMN_SIGNATURE;
}

bool dev_uses_damn(struct device *dev);
#else
static inline bool damn_is_chunk(const struct page *head)
{
	return false;
}

static inline bool dev_uses_damn(struct device *dev)
{
	return false;
}
#endif

void *damn_alloc(struct device *dev, enum dma_data_direction dir, size_t size, gfp_t gfp);
struct page *damn_alloc_pages(struct device *dev, enum dma_data_direction dir,
			      unsigned int order, gfp_t gfp);
void *damn_alloc_rx(struct device *dev, size_t size, dma_addr_t *dma, gfp_t gfp);
void *damn_alloc_stream(struct device *dev, size_t *size, gfp_t gfp);

/**
 * damn_free - free a buffer from damn_alloc()
 * @address: anywhere in the buffer
 *
 * A buffer is a reference to its page, so put_page() does as well, and an skb
 * needs no destructor.
 */
static inline void damn_free(void *address)
{
	put_page(virt_to_head_page(address));
}

/**
 * damn_free_pages - free pages from damn_alloc_pages()
 * @page: the first of them
 * @order: as they were allocated
 */
static inline void damn_free_pages(struct page *page, unsigned int order)
{
	put_page(page);
}

#ifdef CONFIG_DAMN_DEBUG
void *damn_read_once(const void *address);
int damn_guard_init(void);
void damn_guard(void *start, size_t size, bool on);
bool damn_handle_fault(unsigned long address, struct pt_regs *regs);
#else
/**
 * damn_read_once - get at received bytes without sealing them
 * @address: in the direct map
 *
 * Only for a reader that cannot be misled by a later change: one that moves the
 * bytes to their next place, or checks a sum that the device could as well forge.
 *
 * Return: where to read.  With CONFIG_DAMN_DEBUG, reading @address is reported.
 */
static inline void *damn_read_once(const void *address)
{
	return (void *)address;
}

static inline int damn_guard_init(void)
{
	return 0;
}

static inline void damn_guard(void *start, size_t size, bool on)
{
}

static inline bool damn_handle_fault(unsigned long address, struct pt_regs *regs)
{
	return false;
}
#endif

/* For the page allocator */
bool damn_reclaim(struct page *head);

/* For net/core/damn.c */
enum damn_copy { DAMN_COPY_HEAD, DAMN_COPY_SEAL, DAMN_COPY_UNPIN };

bool damn_is_exposed(const struct page *page);
bool damn_is_overdrawn(const struct page *head);
void *damn_get_twin(const void *buffer);
void damn_count_copy(const struct page *head, size_t size, enum damn_copy why);
void damn_count_unsealed(const struct page *page);

/* For network drivers and TCP; net/core/damn.c */
struct sk_buff *damn_build_skb(struct napi_struct *napi, void *data, unsigned int len,
			       unsigned int truesize);
void *damn_rx_frag(void *data, unsigned int len);
void *damn_sk_alloc(struct sock *sk, size_t *size);

#endif /* _LINUX_DAMN_H */
