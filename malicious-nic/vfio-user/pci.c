/*
 * The PCI function, as libvfio-user presents it
 *
 * No guest memory is ever mapped.  QEMU announces nearly all addresses, and
 * each access is a message that its IOMMU may refuse.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <err.h>
#include <errno.h>
#include <sys/mman.h>

#include <libvfio-user.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_net.h>
#include <linux/virtio_pci.h>

#include "nic.h"

#define VIRTIO_VENDOR 0x1af4
#define MODERN_DEVICE 0x1040
#define MSIX_SIZE 0x1000
#define MSIX_PBA_AT 0x800
#define MAX_REGIONS 64

uint64_t pci_dma_messages;
static Registers registers;
static vfu_ctx_t *context;
static dma_sg_t *sg;
static bool attached;

static void must(bool worked, const char *what)
{
    if (!worked) {
        err(1, "%s", what);
    }
}

static void log_line(vfu_ctx_t *ctx, int level, const char *message)
{
    warnx("libvfio-user: %s", message);
}

static ssize_t access_virtio(vfu_ctx_t *ctx, char *buf, size_t size,
                             loff_t offset, bool is_write)
{
    uint32_t value = 0;

    if (size != 1 && size != 2 && size != 4) {
        errno = EINVAL;
        return -1;
    }
    if (is_write) {
        memcpy(&value, buf, size);
        registers.write(offset, size, value);
    } else {
        value = registers.read(offset, size);
        memcpy(buf, &value, size);
    }
    return size;
}

/* QEMU keeps the table, and holds masked interrupts back. */
static ssize_t access_msix(vfu_ctx_t *ctx, char *buf, size_t size,
                           loff_t offset, bool is_write)
{
    if (!is_write) {
        memset(buf, 0, size);
    }
    return size;
}

static int reset(vfu_ctx_t *ctx, vfu_reset_type_t type)
{
    registers.reset();
    return 0;
}

static void region_added(vfu_ctx_t *ctx, vfu_dma_info_t *info)
{
    if (info->vaddr) {
        errx(1, "QEMU shares guest memory; give it x-dma-messages=on");
    }
}

static void region_removed(vfu_ctx_t *ctx, vfu_dma_info_t *info)
{
}

static void add_capability(void *capability)
{
    must(vfu_pci_add_capability(context, 0, 0, capability) >= 0,
         "adding a capability");
}

static void add_virtio_capability(uint8_t type, uint32_t at, uint32_t length)
{
    struct virtio_pci_notify_cap notify = {
        .cap = {
            .cap_vndr = PCI_CAP_ID_VNDR,
            .cap_len = type == VIRTIO_PCI_CAP_NOTIFY_CFG ? sizeof(notify) :
                                                           sizeof(notify.cap),
            .cfg_type = type,
            .bar = BAR_VIRTIO,
            .offset = at,
            .length = length,
        },
        .notify_off_multiplier = NOTIFY_STRIDE,
    };

    add_capability(&notify);
}

static void add_bar(int bar, size_t size, vfu_region_access_cb_t *access)
{
    must(!vfu_setup_region(context, bar, size, access,
                           VFU_REGION_FLAG_RW | VFU_REGION_FLAG_MEM,
                           NULL, 0, -1, 0), "adding a BAR");
}

void pci_open(const char *path, Registers behind_bar)
{
    struct pxcap express = { .hdr.id = PCI_CAP_ID_EXP, .pxcaps.ver = 2 };
    struct msixcap msix = {
        .hdr.id = PCI_CAP_ID_MSIX,
        .mxc.ts = NR_VECTORS - 1,
        .mtab = { .tbir = BAR_MSIX },
        .mpba = { .pbir = BAR_MSIX, .pbao = MSIX_PBA_AT >> 3 },
    };

    registers = behind_bar;
    sg = g_malloc0(dma_sg_size());
    context = vfu_create_ctx(VFU_TRANS_SOCK, path, LIBVFIO_USER_FLAG_ATTACH_NB,
                             NULL, VFU_DEV_TYPE_PCI);
    if (!context) {
        err(2, "cannot listen on %s", path);
    }
    vfu_setup_log(context, log_line, LOG_WARNING);
    must(!vfu_pci_init(context, VFU_PCI_TYPE_EXPRESS, PCI_HEADER_TYPE_NORMAL,
                       1), "making the configuration space");
    vfu_pci_set_id(context, VIRTIO_VENDOR, MODERN_DEVICE + VIRTIO_ID_NET,
                   VIRTIO_VENDOR, MODERN_DEVICE);
    vfu_pci_set_class(context, 2, 0, 0);
    add_bar(BAR_MSIX, MSIX_SIZE, access_msix);
    add_bar(BAR_VIRTIO, REGISTERS_SIZE, access_virtio);

    add_capability(&express);
    add_capability(&msix);
    add_virtio_capability(VIRTIO_PCI_CAP_COMMON_CFG, COMMON_AT,
                          VIRTIO_PCI_COMMON_Q_USEDHI + 4);
    add_virtio_capability(VIRTIO_PCI_CAP_ISR_CFG, ISR_AT, 1);
    add_virtio_capability(VIRTIO_PCI_CAP_DEVICE_CFG, CONFIG_AT,
                          sizeof(struct virtio_net_config));
    add_virtio_capability(VIRTIO_PCI_CAP_NOTIFY_CFG, NOTIFY_AT,
                          NR_QUEUES * NOTIFY_STRIDE);

    must(!vfu_setup_device_nr_irqs(context, VFU_DEV_MSIX_IRQ, NR_VECTORS) &&
         !vfu_setup_device_reset_cb(context, reset) &&
         !vfu_setup_device_dma(context, MAX_REGIONS, region_added,
                               region_removed) &&
         !vfu_realize_ctx(context), "making the device");
}

int pci_fd(void)
{
    return vfu_get_poll_fd(context);
}

/* Handles all that QEMU has sent.  Returns false once it has gone. */
bool pci_serve(void)
{
    int handled;

    if (!attached) {
        attached = !vfu_attach_ctx(context);
        must(attached || errno == EAGAIN, "greeting QEMU");
        return true;
    }
    do {
        handled = vfu_run_ctx(context);
    } while (handled > 0);
    if (handled < 0) {
        must(errno == ENOTCONN, "serving QEMU");
        vfu_destroy_ctx(context);
    }
    return !handled;
}

void pci_interrupt(uint16_t vector)
{
    if (vector < NR_VECTORS) {
        vfu_irq_trigger(context, vector);
    }
}

/* One message, so @length is from 1 to 1 MiB. */
DmaResult pci_dma(uint64_t address, void *buf, uint32_t length, bool write)
{
    if (!attached || address + length <= address ||
        vfu_addr_to_sgl(context, (vfu_dma_addr_t)address, length, sg, 1,
                        write ? PROT_WRITE : PROT_READ) != 1) {
        return DMA_NOT_SENT;
    }
    pci_dma_messages++;
    if (!(write ? vfu_sgl_write : vfu_sgl_read)(context, sg, 1, buf, 0)) {
        return DMA_DONE;
    }
    return errno == EFAULT ? DMA_REFUSED : DMA_NOT_SENT;
}
