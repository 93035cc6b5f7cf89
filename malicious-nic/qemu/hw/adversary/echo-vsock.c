/*
 * A virtio socket device whose peer sends back what it gets
 *
 * QEMU's own models hand their queues to the host's kernel or to a daemon,
 * which the adversary cannot see, and which lead out of the machine.  This peer
 * accepts every connection, and keeps no state.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "qemu/module.h"
#include "qemu/units.h"
#include "hw/virtio/virtio-pci.h"
#include "standard-headers/linux/virtio_vsock.h"

#define TYPE_ECHO_VSOCK "virtio-vsock-device"
OBJECT_DECLARE_SIMPLE_TYPE(EchoVsock, ECHO_VSOCK)
#define TYPE_ECHO_VSOCK_PCI "virtio-vsock-pci-base"
OBJECT_DECLARE_SIMPLE_TYPE(EchoVsockPCI, ECHO_VSOCK_PCI)

#define GUEST_CID 3
#define QUEUE_SIZE 32

enum { RX, TX, EVENT, QUEUES };

typedef struct virtio_vsock_hdr Header;

struct EchoVsock {
    VirtIODevice parent;
    /* The answer that is on its way, and how much of it has gone */
    bool answering;
    Header header;
    uint32_t length, sent;
    uint8_t payload[64 * KiB];
};

struct EchoVsockPCI {
    VirtIOPCIProxy parent;
    EchoVsock vsock;
};

/* The guest's own count of what it has taken serves as its credit here. */
static void take(EchoVsock *vsock, const VirtQueueElement *packet)
{
    static const uint16_t answers[] = {
        [VIRTIO_VSOCK_OP_REQUEST] = VIRTIO_VSOCK_OP_RESPONSE,
        [VIRTIO_VSOCK_OP_SHUTDOWN] = VIRTIO_VSOCK_OP_RST,
        [VIRTIO_VSOCK_OP_RW] = VIRTIO_VSOCK_OP_RW,
        [VIRTIO_VSOCK_OP_CREDIT_UPDATE] = VIRTIO_VSOCK_OP_CREDIT_UPDATE,
        [VIRTIO_VSOCK_OP_CREDIT_REQUEST] = VIRTIO_VSOCK_OP_CREDIT_UPDATE,
    };
    Header asked = {};
    uint16_t op;

    iov_to_buf(packet->out_sg, packet->out_num, 0, &asked, sizeof(asked));
    op = le16_to_cpu(asked.op);
    vsock->answering = op < ARRAY_SIZE(answers) && answers[op];
    vsock->header = asked;
    vsock->header.src_cid = asked.dst_cid;
    vsock->header.dst_cid = asked.src_cid;
    vsock->header.src_port = asked.dst_port;
    vsock->header.dst_port = asked.src_port;
    vsock->header.op = cpu_to_le16(vsock->answering ? answers[op] : 0);
    vsock->sent = 0;
    vsock->length = iov_to_buf(packet->out_sg, packet->out_num, sizeof(asked),
                               vsock->payload, sizeof(vsock->payload));
}

/* Returns how many bytes it has written. */
static size_t give(EchoVsock *vsock, const VirtQueueElement *buffer)
{
    Header header = vsock->header;
    size_t part = 0;

    if (iov_size(buffer->in_sg, buffer->in_num) <= sizeof(header)) {
        return 0;
    }
    part = iov_from_buf(buffer->in_sg, buffer->in_num, sizeof(header),
                        vsock->payload + vsock->sent,
                        vsock->length - vsock->sent);
    vsock->sent += part;
    vsock->answering = vsock->sent < vsock->length;
    header.len = cpu_to_le32(part);
    header.flags = vsock->answering ? 0 : header.flags;
    return part + iov_from_buf(buffer->in_sg, buffer->in_num, 0, &header,
                               sizeof(header));
}

static void kicked(VirtIODevice *vdev, VirtQueue *unused)
{
    EchoVsock *vsock = ECHO_VSOCK(vdev);

    for (;;) {
        VirtQueue *queue = virtio_get_queue(vdev, vsock->answering ? RX : TX);
        g_autofree VirtQueueElement *element = NULL;
        size_t written = 0;

        element = virtqueue_pop(queue, sizeof(*element));
        if (!element) {
            return;
        } else if (vsock->answering) {
            written = give(vsock, element);
        } else {
            take(vsock, element);
        }
        virtqueue_push(queue, element, written);
        virtio_notify(vdev, queue);
    }
}

static void get_config(VirtIODevice *vdev, uint8_t *config)
{
    stq_le_p(config, GUEST_CID);
}

static uint64_t get_features(VirtIODevice *vdev, uint64_t offered, Error **errp)
{
    return offered | BIT_ULL(VIRTIO_VSOCK_F_SEQPACKET);
}

static void reset(VirtIODevice *vdev)
{
    ECHO_VSOCK(vdev)->answering = false;
}

static void realize(DeviceState *dev, Error **errp)
{
    virtio_init(VIRTIO_DEVICE(dev), VIRTIO_ID_VSOCK,
                sizeof(struct virtio_vsock_config));
    for (int i = 0; i < QUEUES; i++) {
        virtio_add_queue(VIRTIO_DEVICE(dev), QUEUE_SIZE, kicked);
    }
}

static void unrealize(DeviceState *dev)
{
    for (int i = 0; i < QUEUES; i++) {
        virtio_del_queue(VIRTIO_DEVICE(dev), i);
    }
    virtio_cleanup(VIRTIO_DEVICE(dev));
}

static void class_init(ObjectClass *klass, const void *data)
{
    static const VMStateDescription state = {
        .name = TYPE_ECHO_VSOCK, .unmigratable = true,
    };
    VirtioDeviceClass *virtio = VIRTIO_DEVICE_CLASS(klass);

    DEVICE_CLASS(klass)->vmsd = &state;
    virtio->realize = realize;
    virtio->unrealize = unrealize;
    virtio->reset = reset;
    virtio->get_config = get_config;
    virtio->get_features = get_features;
}

static void pci_realize(VirtIOPCIProxy *proxy, Error **errp)
{
    proxy->nvectors = QUEUES + 1;
    virtio_pci_force_virtio_1(proxy);
    qdev_realize(DEVICE(&ECHO_VSOCK_PCI(proxy)->vsock), BUS(&proxy->bus), errp);
}

static void pci_class_init(ObjectClass *klass, const void *data)
{
    VIRTIO_PCI_CLASS(klass)->realize = pci_realize;
    PCI_DEVICE_CLASS(klass)->class_id = PCI_CLASS_COMMUNICATION_OTHER;
}

static void pci_init(Object *object)
{
    virtio_instance_init_common(object, &ECHO_VSOCK_PCI(object)->vsock,
                                sizeof(EchoVsock), TYPE_ECHO_VSOCK);
}

static void register_types(void)
{
    static const TypeInfo device = {
        .name = TYPE_ECHO_VSOCK,
        .parent = TYPE_VIRTIO_DEVICE,
        .instance_size = sizeof(EchoVsock),
        .class_init = class_init,
    };
    static const VirtioPCIDeviceTypeInfo pci = {
        .base_name = TYPE_ECHO_VSOCK_PCI,
        .generic_name = "virtio-vsock-pci",
        .instance_size = sizeof(EchoVsockPCI),
        .instance_init = pci_init,
        .class_init = pci_class_init,
    };

    type_register_static(&device);
    virtio_pci_types_register(&pci);
}

type_init(register_types)
