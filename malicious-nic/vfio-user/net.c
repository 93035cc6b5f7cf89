/*
 * Moves frames between the wire and the rings
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <err.h>

#include <linux/virtio_net.h>

#include "nic.h"

#define LENGTH_SIZE 4 /* before each frame on the wire */
/* Frames in one go, after which registers and commands get a turn */
#define BATCH 32

Port wire;
static Queue *const rx = &device.queues[QUEUE_RX];
static Queue *const tx = &device.queues[QUEUE_TX];

static struct {
    struct virtio_net_hdr_v1 header;
    uint8_t frame[MAX_FRAME];
} packet;

/* Moves @length bytes of the packet, from @offset on. */
static bool transfer(const Chain *chain, uint32_t offset, uint32_t length,
                     bool write)
{
    for (int i = 0; length; i++) {
        uint32_t part = MIN(length, chain->buffers[i].length);

        if (!dma_packet(chain->buffers[i].address, (char *)&packet + offset,
                        part, write)) {
            return false;
        }
        offset += part;
        length -= part;
    }
    return true;
}

/* Returns false if the frame has to wait for more buffers. */
static bool receive(const uint8_t *frame, uint32_t length)
{
    static Chain chains[QUEUE_SIZE];
    int most = device_has(VIRTIO_NET_F_MRG_RXBUF) ? rx->size : 1, count = 0;
    uint32_t total = sizeof(packet.header) + length, offset = 0;
    uint64_t room = 0;

    while (room < total && count < most &&
           queue_pop(rx, &chains[count], true)) {
        room += chains[count++].length;
    }
    if (room < total) {
        rx->next -= count;
        return count == most || !device_runs(rx);
    }

    packet.header = (struct virtio_net_hdr_v1) { .num_buffers = count };
    memcpy(packet.frame, frame, length);
    for (int i = 0; i < count; i++) {
        uint32_t part = MIN(total - offset, chains[i].length);

        if (!transfer(&chains[i], offset, part, true)) {
            break;
        }
        queue_fill(rx, chains[i].head, part);
        offset += part;
    }
    return true;
}

static uint32_t announced_length(void)
{
    uint32_t length;

    memcpy(&length, wire.in->data, LENGTH_SIZE);
    return GUINT32_FROM_BE(length);
}

static bool frame_is_whole(void)
{
    return wire.in->len >= LENGTH_SIZE &&
           wire.in->len - LENGTH_SIZE >= announced_length();
}

static bool can_receive(void)
{
    return frame_is_whole() && (rx->kicked || !device_runs(rx));
}

static void receive_batch(void)
{
    for (int i = 0; i < BATCH && wire.in->len >= LENGTH_SIZE; i++) {
        uint32_t length = announced_length();

        if (length > MAX_FRAME) {
            warnx("the wire announces a frame of %u bytes", length);
            port_hang_up(&wire);
            break;
        }
        if (!can_receive() || !receive(wire.in->data + LENGTH_SIZE, length)) {
            break;
        }
        g_byte_array_remove_range(wire.in, 0, LENGTH_SIZE + length);
    }
    queue_publish(rx);
}

static bool finish_checksum(uint32_t length)
{
    uint32_t start = packet.header.csum_start;
    uint32_t field = start + packet.header.csum_offset, sum = 0;

    if (field + 2 > length) {
        return device_fail("a checksum lies outside its frame");
    }
    for (uint32_t i = start; i < length; i++) {
        sum += packet.frame[i] << ((i - start) % 2 ? 0 : 8);
    }
    /* Zero would mean that a UDP packet has no checksum. */
    sum = 0xffff - sum % 0xffff;
    packet.frame[field] = sum >> 8;
    packet.frame[field + 1] = sum;
    return true;
}

static bool transmit(const Chain *chain)
{
    uint32_t length = chain->length - sizeof(packet.header);
    uint32_t announced = GUINT32_TO_BE(length);

    if (chain->length < sizeof(packet.header) ||
        chain->length > sizeof(packet)) {
        return device_fail("a frame is too short or too long");
    }
    if (!transfer(chain, 0, chain->length, false) ||
        (packet.header.flags & VIRTIO_NET_HDR_F_NEEDS_CSUM &&
         !finish_checksum(length))) {
        return false;
    }
    g_byte_array_append(wire.out, (uint8_t *)&announced, LENGTH_SIZE);
    g_byte_array_append(wire.out, packet.frame, length);
    return true;
}

static bool can_transmit(void)
{
    return tx->kicked && device_runs(tx) && wire.out->len < MAX_FRAME;
}

static void transmit_batch(void)
{
    static Chain chain;

    for (int i = 0; i < BATCH && can_transmit(); i++) {
        if (queue_pop(tx, &chain, false) && transmit(&chain)) {
            queue_fill(tx, chain.head, 0);
        }
    }
    queue_publish(tx);
}

void net_work(void)
{
    receive_batch();
    transmit_batch();
}

bool net_has_work(void)
{
    return can_receive() || can_transmit();
}

bool net_wants_input(void)
{
    return !frame_is_whole();
}
