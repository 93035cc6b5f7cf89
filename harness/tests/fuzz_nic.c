// SPDX-License-Identifier: GPL-2.0-only
/*
 * libFuzzer's way into the standalone NIC, in place of main.c and pci.c.  With
 * FUZZ_RINGS the input is the guest's memory, and else the control socket's.
 */
#include <linux/virtio_pci.h>

#include "nic.h"

#define RING_SIZE	4
#define ALL_READY	0xf

uint64_t pci_dma_messages;
static uint8_t memory[1024];

void pci_interrupt(uint16_t vector)
{
}

DmaResult pci_dma(uint64_t address, void *buf, uint32_t length, bool write)
{
	if (address > sizeof(memory) || length > sizeof(memory) - address)
		return DMA_REFUSED;
	memcpy(write ? memory + address : buf, write ? buf : memory + address, length);
	return DMA_DONE;
}

static void start(uint32_t features)
{
	device_reset();
	register_write(VIRTIO_PCI_COMMON_GF, 4, features & register_read(VIRTIO_PCI_COMMON_DF, 4));
	register_write(VIRTIO_PCI_COMMON_GFSELECT, 4, 1);
	register_write(VIRTIO_PCI_COMMON_GF, 4, 3);
	for (int i = 0; i < NR_QUEUES; i++)
		device.queues[i] = (Queue) { 128 * i + 16, 128 * i, 128 * i + 80, RING_SIZE, 0, 1 };
	register_write(VIRTIO_PCI_COMMON_STATUS, 1, ALL_READY);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const uint8_t frame[4 + 100] = { 0, 0, 0, 100 };

	if (!wire.in) {
		port_open(&wire, "1000");
		port_open(&control, "1000");
	}
	port_hang_up(&wire);
	port_hang_up(&control);
	control_greet();
	memset(memory, 0, sizeof(memory));
#ifdef FUZZ_RINGS
	memcpy(memory, data, MIN(size, sizeof(memory)));
#else
	g_byte_array_append(control.in, data, size);
#endif
	start(-(size % 2));
	for (int round = 0; round < 3; round++) {
		g_byte_array_append(wire.in, frame, sizeof(frame));
		control_work();
		net_work();
		fault_work();
	}
	return 0;
}
