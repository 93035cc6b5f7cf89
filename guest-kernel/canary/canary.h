/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The canary module: the part of the agent that lends kernel memory to a device, as a driver would.
 * It is not loaded into the kernel.  QEMU has the kernel call its own functions for it.
 */
#ifndef DMAGATE_CANARY_H
#define DMAGATE_CANARY_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef u64 kaddr_t;	/* in the kernel's memory */
typedef u64 dma_addr_t;

#define LENGTH_OF(array)	((int)(sizeof(array) / sizeof(*(array))))
#define PAGE_BYTES		((u64)getpagesize())

/* Linux's, alike in every version from 5.15.  kernel_start() has the kernel confirm the first. */
#define __GFP_HIGH		0x20
#define __GFP_KSWAPD_RECLAIM	0x800
#define __GFP_NOWARN		0x2000
#define __GFP_COMP		0x40000
#define GFP_KERNEL		0xcc0
#define GFP_ATOMIC		(__GFP_HIGH | __GFP_KSWAPD_RECLAIM)

#define DMA_ATTR_WEAK_ORDERING		0x2
#define DMA_ATTR_SKIP_CPU_SYNC		0x20
#define DMA_ATTR_FORCE_CONTIGUOUS	0x40
#define DMA_ATTR_ALLOC_SINGLE_PAGES	0x80
#define DMA_ATTR_NO_WARN		0x100
#define DMA_ATTR_PRIVILEGED		0x200
#define DMA_ATTR_MMIO			0x400
#define DMA_MAPPING_ERROR		(~0ULL)
#define NUMA_NO_NODE			(-1)

enum { DMA_BIDIRECTIONAL, DMA_TO_DEVICE, DMA_FROM_DEVICE, DMA_NONE };

struct scatterlist {
	kaddr_t page_link;
	u32 offset, length;
	dma_addr_t dma_address;
	u32 dma_length, dma_flags;
};

#define SG_END		2
#define SG_PAGE(sg)	((sg).page_link & ~3ULL)

struct device_dma_parameters {
	u32 max_segment_size, min_align_mask;
	u64 segment_boundary_mask;
};

/* Their addresses, in the order of FUNCTIONS in harness/dmagate/guest/module.py */
struct functions {
	kaddr_t get_free_pages, free_pages, kmemdup_nul, kfree, sg_init_one, snprintf;
	kaddr_t devm_add_action, kfree_link, msleep, getppid;
	kaddr_t pci_get_domain_bus_and_slot, pci_get_device, pci_dev_put, pci_dev_driver;
	kaddr_t pci_register_driver;
	kaddr_t dma_set_mask, dma_set_coherent_mask;
	kaddr_t dma_map_page_attrs, dma_unmap_page_attrs, dma_map_resource, dma_unmap_resource;
	kaddr_t dma_map_sg_attrs, dma_unmap_sg_attrs;
	kaddr_t dma_sync_single_for_cpu, dma_sync_single_for_device;
	kaddr_t dma_sync_sg_for_cpu, dma_sync_sg_for_device;
	kaddr_t dma_alloc_attrs, dma_free_attrs, dma_alloc_pages, dma_free_pages;
	kaddr_t dma_alloc_noncontiguous, dma_free_noncontiguous;
	kaddr_t dma_pool_create, dma_pool_destroy, dma_pool_alloc, dma_pool_free;
	/* These may be 0. */
	kaddr_t debug_dma_mapping_error, iommu_dma_map_resource;
};

/* Each file calls only those before it.  canary.c comes last. */

/* kernel.c: the kernel's functions and memory.  What has no result may wait for the next result. */

extern struct functions kernel;
extern jmp_buf kernel_failure;	/* gets an errno, if QEMU could not take a step */
extern kaddr_t dma_handle;	/* room for an allocation's */

#define tell(function, ...)	kernel_call(__func__, kernel.function, (u64[6]) { __VA_ARGS__ })
#define ask(function, ...)	(tell(function, __VA_ARGS__), kernel_result())

long kernel_start(const struct functions *functions);
void kernel_call(const char *caller, kaddr_t function, const u64 arguments[6]);
u64 kernel_result(void);

/* The steps up to the next result are not taken now, but in the place of each such call. */
void kernel_stand_in(kaddr_t function, u64 first_argument);

void kernel_fill(kaddr_t to, size_t length, const u8 pattern[16]);
void kernel_memset(kaddr_t to, u8 byte, size_t length);
void kernel_set_word(kaddr_t to, u64 word);
void kernel_write(kaddr_t to, const void *from, size_t length);
void kernel_read(void *to, kaddr_t from, size_t length);
bool kernel_try_read(void *to, kaddr_t from, size_t length);
u64 kernel_word(kaddr_t from);
kaddr_t kernel_string(const char *text);	/* it is never freed */

int get_order(size_t size);
kaddr_t kernel_pages(size_t size);	/* zeroed, and never freed */
u64 virt_to_phys(kaddr_t address);
kaddr_t virt_to_page(kaddr_t address);
kaddr_t nth_page(kaddr_t page, u64 n);
kaddr_t page_address(kaddr_t page);

/* devices.c: the two devices */

struct device {
	u16 id;			/* its bus, slot and function */
	kaddr_t pci_dev, dev;
	kaddr_t bus_dma_limit, dma_parms;	/* where they lie */
	u64 usual_limit;
};

long devices_start(u16 tested_id, u16 spare_id);
struct device *tested_device(void);
struct device *spare_device(void);	/* NULL unless it is bound to its driver */

/* As every driver has to ask.  CONFIG_DMA_API_DEBUG sees to that. */
bool dma_mapping_error(struct device *device, dma_addr_t dma);

/* objects.c and loans.c: the harness's commands */

long objects_start(void);
long objects_execute(unsigned int command, void *request);
long loans_execute(unsigned int command, unsigned long arg);

/* canary.c */

long canary_execute(unsigned int command, unsigned long arg);

#endif
