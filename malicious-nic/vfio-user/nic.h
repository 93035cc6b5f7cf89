/*
 * A virtio-net device in a process of its own, with an adversary inside
 *
 * There is one thread and one device.  Control commands are served between
 * frames, so a fault never meets half-finished work.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef NIC_H
#define NIC_H

#include <glib.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

#include <linux/if_ether.h>

#define QUEUE_SIZE 256
#define MAX_FRAME 65536

/* Each file calls only those before it.  main.c comes last. */

/* port.c: a Unix stream socket with one peer at a time */

typedef struct Port {
    int listener, fd;
    GByteArray *in, *out;
    void (*connected)(void);
} Port;

void port_open(Port *port, const char *where);
struct pollfd port_wants(Port *port, bool input);
void port_serve(Port *port, short events);
void port_flush(Port *port);
void port_hang_up(Port *port);

/* pci.c: the function, as libvfio-user presents it */

enum { BAR_MSIX = 1, BAR_VIRTIO = 4 };
enum { NR_VECTORS = 3 };

/* What lies behind BAR_VIRTIO */
typedef struct Registers {
    uint32_t (*read)(uint64_t offset, unsigned int size);
    void (*write)(uint64_t offset, unsigned int size, uint32_t value);
    void (*reset)(void);
} Registers;

void pci_open(const char *path, Registers behind_bar);
int pci_fd(void);
bool pci_serve(void);
void pci_interrupt(uint16_t vector);

typedef enum {
    DMA_DONE,
    DMA_REFUSED,  /* by QEMU, which means by the IOMMU */
    DMA_NOT_SENT, /* the IOMMU was not asked */
} DmaResult;

DmaResult pci_dma(uint64_t address, void *buf, uint32_t length, bool write);
extern uint64_t pci_dma_messages;

/* registers.c: the modern virtio PCI transport */

enum {
    COMMON_AT = 0x0000,
    ISR_AT = 0x1000,
    CONFIG_AT = 0x2000,
    NOTIFY_AT = 0x3000,
    REGISTERS_SIZE = 0x4000,
    NOTIFY_STRIDE = 4,
};

enum { QUEUE_RX, QUEUE_TX, NR_QUEUES };

typedef struct Queue {
    uint64_t descriptors, available, used;
    uint16_t size, vector, enabled;
    bool kicked;
    uint16_t next, end;          /* of the available ring, as last read */
    uint16_t heads[QUEUE_SIZE];
    uint16_t filled, published;  /* of the used ring */
} Queue;

typedef struct Device {
    uint8_t status;
    uint64_t features;
    uint32_t offer_select, feature_select;
    uint16_t config_vector, queue_select;
    Queue queues[NR_QUEUES];
} Device;

extern Device device;
extern uint8_t mac[ETH_ALEN];

void device_reset(void);
bool device_has(int feature);
bool device_runs(const Queue *queue);
bool device_fail(const char *why);
uint32_t register_read(uint64_t offset, unsigned int size);
void register_write(uint64_t offset, unsigned int size, uint32_t value);

/* faults.c: the adversary's accesses */

typedef struct Race {
    GBytes *data; /* NULL if there is no race */
    uint64_t address;
    uint32_t period;
    int64_t due;  /* in microseconds; 0 if no write is planned */
    bool started;
    uint64_t turns, writes;
} Race;

extern Race race;

DmaResult fault_access(uint64_t address, void *buf, size_t length, bool write);
void fault_notice_write(uint64_t address, uint32_t length);
void fault_work(void);

/* dma.c: the honest model's accesses to packet buffers */

#define LEDGER_SIZE 4096

typedef struct Access {
    uint64_t address, length;
    uint64_t message; /* its number among all DMA messages */
    bool write;
} Access;

extern Access ledger[LEDGER_SIZE];
extern uint64_t ledger_next;

bool dma_packet(uint64_t address, void *buf, uint32_t length, bool write);

/* virtqueue.c: split rings */

typedef struct Chain {
    uint16_t head, count;
    uint64_t length;
    struct {
        uint64_t address;
        uint32_t length;
    } buffers[QUEUE_SIZE];
} Chain;

bool queue_pop(Queue *queue, Chain *chain, bool writable);
void queue_fill(Queue *queue, uint16_t head, uint32_t length);
void queue_publish(Queue *queue);

/* net.c: frames between the wire and the rings */

extern Port wire;

void net_work(void);
bool net_has_work(void);
bool net_wants_input(void);

/* qmp.c: the control socket */

extern Port control;

void control_greet(void);
void control_work(void);

#endif
