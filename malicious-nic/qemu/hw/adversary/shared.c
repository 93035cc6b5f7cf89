/*
 * The memory that a confidential guest shares with its devices
 *
 * Under SEV-SNP, TDX or CCA, a device reaches the bounce pool and the coherent
 * allocations, and nothing else.  On a plain CPU the guest tells nobody which
 * those are, so they come from the monitor.  The guest cannot see this filter.
 * The devices on the root bus are honest, and pass it by.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/module.h"
#include "qemu/range.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "hw/pci/pci_bus.h"
#include "hw/pci/pci_host.h"
#include "system/address-spaces.h"
#include "loans.h"

#define TYPE_SHARED_ONLY "shared-only"

static IOMMUMemoryRegion region;
static AddressSpace space;
static Range pool; /* until it is known, all memory is in reach */

static bool is_coherent(const Loan *loan)
{
    return loan->in_force && !loan->ended && !loan->begun->function->streaming;
}

static bool is_allocated(hwaddr address)
{
    for (const GSList *each = borrowers_all(); each; each = each->next) {
        const GPtrArray *loans = loans_in(each->data, address);

        for (unsigned int i = 0; i < loans->len; i++) {
            if (is_coherent(g_ptr_array_index(loans, i))) {
                return true;
            }
        }
    }
    return false;
}

/* Interrupts are writes too, to what is not RAM. */
static IOMMUTLBEntry translate(IOMMUMemoryRegion *iommu, hwaddr address,
                               IOMMUAccessFlags flag, int index)
{
    hwaddr page = QEMU_ALIGN_DOWN(address, loans_page);
    bool shared = range_is_empty(&pool) || range_contains(&pool, address) ||
                  is_allocated(address) || !observer_ram(address, 1);

    return (IOMMUTLBEntry) {
        .target_as = &address_space_memory,
        .iova = page,
        .translated_addr = page,
        .addr_mask = loans_page - 1,
        .perm = shared ? IOMMU_RW : IOMMU_NONE,
    };
}

/* No loan changes what the pool allows, so the rules have nothing to say there. */
static void inspect(IOMMUMemoryRegion *iommu, hwaddr address,
                    IOMMUInspection *seen)
{
    seen->live = translate(iommu, address, IOMMU_NONE, 0);
    if (!range_is_empty(&pool) && !range_contains(&pool, address)) {
        seen->format = "shared";
    }
}

static void outline(IOMMUMemoryRegion *iommu, IOMMUOutline *seen)
{
    seen->bypassed = range_is_empty(&pool);
    if (seen->bypassed) {
        return;
    }
    g_array_append_val(seen->others, pool);
    for (const GSList *each = borrowers_all(); each; each = each->next) {
        const Borrower *borrower = each->data;

        for (GList *link = borrower->live.head; link; link = link->next) {
            Range pages = {
                loan_first_page(link->data), loan_end_page(link->data) - 1
            };

            if (is_coherent(link->data)) {
                g_array_append_val(seen->others, pages);
            }
        }
    }
}

static bool survey(IOMMUMemoryRegion *iommu, IOMMUSurvey *seen)
{
    return true;
}

void qmp_observer_share(uint64_t first, uint64_t last, Error **errp)
{
    if (!space.root || first > last) {
        error_setg(errp, "This needs the device '%s', and a range",
                   TYPE_SHARED_ONLY);
        return;
    }
    range_set_bounds(&pool, first, last);
}

static AddressSpace *space_of(PCIBus *bus, void *opaque, int devfn)
{
    return pci_bus_is_root(bus) ? &address_space_memory : &space;
}

static void realize(DeviceState *dev, Error **errp)
{
    static const PCIIOMMUOps ops = { .get_address_space = space_of };
    Object *host = object_resolve_path_type("", TYPE_PCI_HOST_BRIDGE, NULL);

    if (!host || PCI_HOST_BRIDGE(host)->bus->iommu_ops) {
        error_setg(errp, "This needs one PCI host bridge, with no IOMMU");
        return;
    }
    range_make_empty(&pool);
    memory_region_init_iommu(&region, sizeof(region), TYPE_SHARED_REGION,
                             OBJECT(dev), TYPE_SHARED_ONLY, UINT64_MAX);
    address_space_init(&space, MEMORY_REGION(&region), TYPE_SHARED_ONLY);
    pci_setup_iommu(PCI_HOST_BRIDGE(host)->bus, &ops, NULL);
}

static void device_class_init(ObjectClass *klass, const void *data)
{
    DEVICE_CLASS(klass)->realize = realize;
    DEVICE_CLASS(klass)->hotpluggable = false;
}

static void region_class_init(ObjectClass *klass, const void *data)
{
    IOMMUMemoryRegionClass *iommu = IOMMU_MEMORY_REGION_CLASS(klass);

    iommu->translate = translate;
    iommu->inspect = inspect;
    iommu->outline = outline;
    iommu->survey = survey;
}

static const TypeInfo types[] = {
    {
        .name = TYPE_SHARED_ONLY,
        .parent = TYPE_DEVICE,
        .class_init = device_class_init,
    }, {
        .name = TYPE_SHARED_REGION,
        .parent = TYPE_IOMMU_MEMORY_REGION,
        .class_init = region_class_init,
    },
};

DEFINE_TYPES(types)
