/*
 * A character device that sends back what it gets, and leads nowhere
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/module.h"
#include "qemu/units.h"
#include "chardev/char.h"

#define TYPE_CHARDEV_ECHO "chardev-echo"
OBJECT_DECLARE_SIMPLE_TYPE(EchoChardev, CHARDEV_ECHO)

struct EchoChardev {
    Chardev parent;
    QEMUBH *answer;
    int len;
    uint8_t held[64 * KiB]; /* what does not fit is lost */
};

static void echo_answer(void *opaque)
{
    EchoChardev *echo = opaque;
    int part;

    while ((part = MIN(echo->len, qemu_chr_be_can_write(opaque))) > 0) {
        qemu_chr_be_write(opaque, echo->held, part);
        echo->len -= part;
        memmove(echo->held, echo->held + part, echo->len);
    }
}

static void echo_accept_input(Chardev *chr)
{
    qemu_bh_schedule(CHARDEV_ECHO(chr)->answer);
}

static int echo_write(Chardev *chr, const uint8_t *bytes, int len)
{
    EchoChardev *echo = CHARDEV_ECHO(chr);
    int kept = MIN(len, sizeof(echo->held) - echo->len);

    memcpy(echo->held + echo->len, bytes, kept);
    echo->len += kept;
    echo_accept_input(chr);
    return len;
}

static bool echo_open(Chardev *chr, ChardevBackend *backend, Error **errp)
{
    qemu_chr_be_event(chr, CHR_EVENT_OPENED);
    return true;
}

static void echo_init(Object *object)
{
    CHARDEV_ECHO(object)->answer = aio_bh_new_guarded(
        qemu_get_aio_context(), echo_answer, object, NULL);
}

static void echo_finalize(Object *object)
{
    qemu_bh_delete(CHARDEV_ECHO(object)->answer);
}

static void echo_class_init(ObjectClass *klass, const void *data)
{
    CHARDEV_CLASS(klass)->chr_open = echo_open;
    CHARDEV_CLASS(klass)->chr_write = echo_write;
    CHARDEV_CLASS(klass)->chr_accept_input = echo_accept_input;
}

static const TypeInfo types[] = {
    {
        .name = TYPE_CHARDEV_ECHO,
        .parent = TYPE_CHARDEV,
        .instance_size = sizeof(EchoChardev),
        .instance_init = echo_init,
        .instance_finalize = echo_finalize,
        .class_init = echo_class_init,
    },
};

DEFINE_TYPES(types)
