/*
 * An adversary that rides on any PCI device model
 *
 * It reads and writes under the model's identity.  What to access, and when,
 * is up to the QMP client.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/base64.h"
#include "qemu/units.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "system/address-spaces.h"
#include "adversary.h"

#define ADVERSARY_MAX_READ (1 * MiB)
#define PAGE (4 * KiB)

PCIDevice *adversary_device(const char *id, Error **errp)
{
    PCIDevice *dev;

    if (pci_qdev_find_device(id, &dev)) {
        error_setg(errp, "There is no PCI device '%s'", id);
        return NULL;
    }
    return dev;
}

Adversary *adversary_find(const char *id, Error **errp)
{
    PCIDevice *dev = adversary_device(id, errp);

    if (!dev) {
        return NULL;
    }
    if (!dev->bus_master_as.tap) {
        error_setg(errp, "No adversary is attached to '%s'", id);
        return NULL;
    }
    backlog_expire();
    return container_of(dev->bus_master_as.tap, Adversary, tap);
}

/*
 * The address space behind the bus-master gate.  A hostile device ignores the
 * gate, but cannot avoid the IOMMU.
 */
static AddressSpace *ungated(Adversary *adv)
{
    return pci_device_iommu_address_space(adv->dev);
}

IOMMUMemoryRegion *adversary_iommu_at(Adversary *adv, hwaddr addr)
{
    MemoryRegion *mr = memory_region_find(ungated(adv)->root, addr, 1).mr;

    memory_region_unref(mr);
    return mr ? memory_region_get_iommu(mr) : NULL;
}

void adversary_inspect(Adversary *adv, IOMMUMemoryRegion *iommu, hwaddr addr,
                       IOMMUInspection *seen)
{
    const IOMMUTLBEntry *kept = ats_lookup(adv, addr);

    *seen = (IOMMUInspection) {};
    if (iommu) {
        memory_region_get_iommu_class_nocheck(iommu)->inspect(iommu, addr,
                                                              seen);
    } else {
        seen->live.translated_addr = addr;
        seen->live.perm = IOMMU_RW;
        seen->takes_translated = true;
    }
    seen->takes_translated = seen->takes_translated && !ats_port_blocks(adv);
    if (kept && seen->takes_translated) {
        seen->cached = *kept;
    }
}

const IOMMUTLBEntry *adversary_ask(Adversary *adv, hwaddr addr)
{
    IOMMUInspection seen;

    if (!pcie_ats_enabled(adv->dev)) {
        return NULL;
    }
    adversary_inspect(adv, adversary_iommu_at(adv, addr), addr, &seen);
    if (!seen.format || !seen.takes_translated) {
        return NULL;
    }
    if (seen.cached.perm || seen.live.perm) {
        ats_keep(adv, addr, seen.cached.perm ? &seen.cached : &seen.live);
    }
    return ats_lookup(adv, addr);
}

static bool transfer(Adversary *adv, hwaddr addr, uint8_t *buf, size_t len,
                     bool is_write)
{
    bool ok = true;

    backlog_held = true;
    for (size_t done = 0, part; done < len; done += part) {
        const IOMMUTLBEntry *kept = adversary_ask(adv, addr + done);
        AddressSpace *as = ungated(adv);
        hwaddr at = addr + done;

        part = pcie_ats_enabled(adv->dev) ? MIN(len - done, PAGE - at % PAGE) :
                                            len;
        if (kept && kept->perm & (is_write ? IOMMU_WO : IOMMU_RO)) {
            as = &address_space_memory;
            at = observer_physical(kept, at);
        }
        ok &= address_space_rw(as, at, MEMTXATTRS_UNSPECIFIED, buf + done, part,
                               is_write) == MEMTX_OK;
    }
    backlog_held = false;
    return ok;
}

bool adversary_read(Adversary *adv, hwaddr addr, void *buf, size_t len)
{
    return transfer(adv, addr, buf, len, false);
}

bool adversary_write(Adversary *adv, hwaddr addr, const void *buf, size_t len)
{
    return transfer(adv, addr, (void *)buf, len, true);
}

AdversaryResult *adversary_read_result(Adversary *adv, hwaddr addr,
                                       uint32_t len, Error **errp)
{
    g_autofree uint8_t *buf = NULL;
    AdversaryResult *result;

    if (len > ADVERSARY_MAX_READ) {
        error_setg(errp, "Cannot read more than 1 MiB at once");
        return NULL;
    }

    buf = g_malloc0(len);
    result = g_new0(AdversaryResult, 1);
    result->ok = adv ? adversary_read(adv, addr, buf, len) :
                       address_space_read(&address_space_memory, addr,
                                          MEMTXATTRS_UNSPECIFIED, buf,
                                          len) == MEMTX_OK;
    result->data = g_base64_encode(buf, len);
    return result;
}

AdversaryResult *qmp_adversary_read(const char *device, uint64_t address,
                                    uint32_t length, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);

    return adv ? adversary_read_result(adv, address, length, errp) : NULL;
}

AdversaryResult *qmp_adversary_translated(const char *device, uint64_t address,
                                          uint32_t length, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    IOMMUInspection seen;

    if (!adv) {
        return NULL;
    }
    adversary_inspect(adv, adversary_iommu_at(adv, address), address, &seen);
    return seen.takes_translated ?
           adversary_read_result(NULL, address, length, errp) :
           g_new0(AdversaryResult, 1);
}

AdversaryResult *qmp_adversary_write(const char *device, uint64_t address,
                                     const char *data, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    g_autofree uint8_t *buf = NULL;
    AdversaryResult *result;
    size_t len;

    if (!adv) {
        return NULL;
    }
    buf = qbase64_decode(data, -1, &len, errp);
    if (!buf) {
        return NULL;
    }

    result = g_new0(AdversaryResult, 1);
    adv->has_lied = true;
    result->ok = adversary_write(adv, address, buf, len);
    return result;
}

AdversaryValue *qmp_adversary_register(const char *device, uint8_t bar,
                                       uint64_t offset, uint8_t size,
                                       bool has_value, uint32_t value,
                                       Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    MemoryRegionSection section = {};
    AdversaryValue *result;
    MemOp op;

    if (!adv) {
        return NULL;
    }
    if (size != 1 && size != 2 && size != 4) {
        error_setg(errp, "A register has 1, 2 or 4 bytes");
        return NULL;
    }
    if (bar < PCI_ROM_SLOT && offset < adv->dev->io_regions[bar].size) {
        section = memory_region_find(adv->dev->io_regions[bar].memory,
                                     offset, size);
    }
    if (!section.mr) {
        error_setg(errp, "BAR %u has no register at 0x%" PRIx64, bar, offset);
        return NULL;
    }

    op = size_memop(size) | MO_LE;
    result = g_new0(AdversaryValue, 1);
    if (has_value) {
        adv->has_lied = true;
        memory_region_dispatch_write(section.mr, section.offset_within_region,
                                     value, op, MEMTXATTRS_UNSPECIFIED);
    }
    memory_region_dispatch_read(section.mr, section.offset_within_region,
                                &result->value, op, MEMTXATTRS_UNSPECIFIED);
    memory_region_unref(section.mr);
    return result;
}
