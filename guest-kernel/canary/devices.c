// SPDX-License-Identifier: GPL-2.0-only
/*
 * Finds the device under test, and is the driver of the spare device, which does no I/O of its own.
 *
 * A kernel need not tell the layout of its structures, so the few members that are needed are
 * known by what they point to.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "canary.h"

#define SEARCHED_WORDS	192	/* a struct pci_dev is longer */
#define PCI_ANY_ID	(~0U)

/* These follow each other in a struct device. */
struct dma_members {
	kaddr_t dma_mask;
	u64 coherent_dma_mask, bus_dma_limit;
	kaddr_t dma_range_map, dma_parms;
};

/* These begin a struct pci_driver, after an unused list head before Linux 6.8. */
struct driver_members {
	kaddr_t name, id_table, probe;
};

static struct device tested, spare;
static kaddr_t spare_driver;

static bool points_to(kaddr_t word, const char *text)
{
	char found[16];

	return (int64_t)word < 0 && kernel_try_read(found, word, strlen(text) + 1) &&
	       !memcmp(found, text, strlen(text) + 1);
}

/*
 * A struct device begins with a pointer to its name.  Its mask and its parameters lie before it in
 * the struct pci_dev.
 */
static void find_members(struct device *device)
{
	kaddr_t words[SEARCHED_WORDS], start = device->pci_dev;
	struct dma_members members;
	char name[16];
	int i = 0;

	sprintf(name, "0000:%02x:%02x.%x", device->id >> 8, device->id >> 3 & 31, device->id & 7);
	kernel_read(words, start, sizeof(words));
	while (i < SEARCHED_WORDS && !points_to(words[i], name))
		i++;
	device->dev = start + 8 * i;
	if (i < SEARCHED_WORDS)
		kernel_read(words, device->dev, sizeof(words));

	for (size_t at = 0; i < SEARCHED_WORDS && at + sizeof(members) <= sizeof(words); at += 8) {
		memcpy(&members, (char *)words + at, sizeof(members));
		if (start < members.dma_mask && members.dma_mask < members.dma_parms &&
		    members.dma_parms < device->dev) {
			device->bus_dma_limit = device->dev + at +
						offsetof(struct dma_members, bus_dma_limit);
			device->usual_limit = members.bus_dma_limit;
			device->dma_parms = members.dma_parms;
			return;
		}
	}
	device->pci_dev = 0;
	longjmp(kernel_failure, EPROTO);
}

/* A device that is removed and found again has a new struct device.  The latest is held. */
static bool look_up(struct device *device)
{
	kaddr_t found = ask(pci_get_domain_bus_and_slot, 0, device->id >> 8, device->id & 0xff);
	kaddr_t held = device->pci_dev;

	if (found && held)
		tell(pci_dev_put, held);
	if (found && found != held) {
		device->pci_dev = found;
		find_members(device);
	}
	return device->pci_dev;
}

struct device *tested_device(void)
{
	if (!look_up(&tested))
		longjmp(kernel_failure, ENODEV);
	return &tested;
}

struct device *spare_device(void)
{
	return spare_driver && ask(pci_dev_driver, spare.pci_dev) == spare_driver ? &spare : NULL;
}

bool dma_mapping_error(struct device *device, dma_addr_t dma)
{
	if (kernel.debug_dma_mapping_error)
		tell(debug_dma_mapping_error, device->dev, dma);
	return dma == DMA_MAPPING_ERROR;
}

/* Reads the first driver that has a device.  Returns the offset of the members, or -1. */
static int read_a_driver(struct driver_members *members)
{
	kaddr_t pci_dev = 0, driver;

	while ((pci_dev = ask(pci_get_device, PCI_ANY_ID, PCI_ANY_ID, pci_dev))) {
		int offset;

		driver = ask(pci_dev_driver, pci_dev);
		if (!driver)
			continue;
		offset = kernel_word(driver) ? 0 : 16;
		kernel_read(members, driver + offset, sizeof(*members));
		if (members->name && members->probe) {
			tell(pci_dev_put, pci_dev);
			return offset;
		}
	}
	return -1;
}

static void spare_probe(void)
{
	kernel_memset(spare.dma_parms + offsetof(struct device_dma_parameters, max_segment_size),
		      0xff, sizeof(u32));
	tell(dma_set_mask, spare.dev, ~0ULL);
	tell(dma_set_coherent_mask, spare.dev, ~0ULL);
}

/* With kCFI, only a driver's probe can be called as one.  So we stand in for another driver's. */
static long register_spare_driver(void)
{
	/* The start of a struct pci_device_id, for QEMU's pci-testdev */
	const u32 id[] = { 0x1b36, 0x0005, PCI_ANY_ID, PCI_ANY_ID };
	struct driver_members members;
	int offset = read_a_driver(&members);

	if (offset < 0)
		return 0;
	spare_driver = kernel_pages(PAGE_BYTES);
	members.name = kernel_string("dmagate-spare");
	members.id_table = spare_driver + PAGE_BYTES / 2;
	kernel_write(members.id_table, id, sizeof(id));
	kernel_write(spare_driver + offset, &members, sizeof(members));

	kernel_stand_in(members.probe, spare.pci_dev);
	spare_probe();
	kernel_result();
	return (int)ask(pci_register_driver, spare_driver, 0, 0);
}

long devices_start(u16 tested_id, u16 spare_id)
{
	tested.id = tested_id;
	spare.id = spare_id;
	tested_device();
	return look_up(&spare) ? register_spare_driver() : 0;
}
