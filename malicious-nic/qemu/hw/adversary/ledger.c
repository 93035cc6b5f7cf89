/*
 * Attaches the adversary, and keeps a ledger of the device model's DMA
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/units.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/util.h"
#include "loans.h"

static void note_pages(Adversary *adv, const AdversaryAccess *access)
{
    uint64_t physical = access->physical;
    hwaddr addr = QEMU_ALIGN_DOWN(access->address, 4 * KiB);

    do {
        g_hash_table_add(adv->pages, (void *)(physical / (4 * KiB)));
        addr += 4 * KiB;
    } while (addr - access->address < access->length &&
             observer_resolve(adv, addr, &physical, NULL));
}

static void record(DMATap *tap, hwaddr addr, hwaddr len, bool is_write)
{
    Adversary *adv = container_of(tap, Adversary, tap);
    AdversaryAccess *access;

    backlog_before_dma();
    access = &adv->ledger[adv->accesses++ % ADVERSARY_LEDGER_SIZE];
    access->address = addr;
    access->length = len;
    access->write = is_write;
    access->has_physical = observer_resolve(adv, addr, &access->physical,
                                            &access->cached);
    if (access->has_physical) {
        note_pages(adv, access);
    } else {
        honest_refused(adv, addr);
    }
    loans_note_access(adv, addr, len, is_write);
    if (is_write) {
        race_notice(adv, addr, len);
    }
}

void qmp_adversary_attach(const char *device, Error **errp)
{
    PCIDevice *dev = adversary_device(device, errp);
    Adversary *adv;

    if (!dev || dev->bus_master_as.tap) {
        return;
    }

    observer_start();
    /* The adversary is never detached, so its device has to stay. */
    object_ref(dev);
    adv = g_new0(Adversary, 1);
    adv->dev = dev;
    adv->pages = g_hash_table_new(NULL, NULL);
    adv->tap.record = record;
    dev->bus_master_as.tap = &adv->tap;
}

AdversaryLedger *qmp_adversary_ledger(const char *device, bool has_since,
                                      uint64_t since, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    AdversaryLedger *ledger;
    uint64_t wanted, kept, i;

    if (!adv) {
        return NULL;
    }

    wanted = has_since && since < adv->accesses ? adv->accesses - since : 0;
    kept = MIN(wanted, ADVERSARY_LEDGER_SIZE);
    ledger = g_new0(AdversaryLedger, 1);
    ledger->next = adv->accesses;
    ledger->lost = wanted - kept;
    ledger->pages = g_hash_table_size(adv->pages);
    for (i = 1; i <= kept; i++) {
        AdversaryAccess *access =
            &adv->ledger[(adv->accesses - i) % ADVERSARY_LEDGER_SIZE];

        QAPI_LIST_PREPEND(ledger->accesses, g_memdup2(access, sizeof(*access)));
    }
    return ledger;
}
