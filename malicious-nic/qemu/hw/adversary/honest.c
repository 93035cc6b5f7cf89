/*
 * The monitor's rules for what a driver leaves an honest device to do
 *
 * Such a device must not be sent to memory that has been taken back.  It has to
 * be stopped before its ring is freed, and before the machine sleeps or shuts
 * down, since the IOMMU may then be off.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/virtio/virtio-pci.h"
#include "net/eth.h"
#include "net/net.h"
#include "loans.h"

/* A model may run while the CPU is where no stack can be read. */
static struct {
    Loan *loan;
    uint64_t address;
} refused;

void honest_refused(Adversary *adv, uint64_t address)
{
    Borrower *borrower = borrower_of(adv);
    Loan *loan = borrower ? loan_latest_in(borrower, address) : NULL;

    /* A model may keep an address from an earlier driver across a reset. */
    if (loan && loan->ended && loan->number > borrower->loans_before &&
        !adv->has_lied && !refused.loan) {
        refused.loan = g_rc_box_acquire(loan);
        refused.address = address;
    }
}

void honest_tell(CPUState *cpu)
{
    if (refused.loan) {
        breach_add(cpu, OBSERVER_BREACH_KIND_USED_LATE, refused.loan->ended,
                   refused.loan, refused.address, OBSERVER_PROOF_NONE);
        g_clear_pointer(&refused.loan, loan_release);
    }
}

static bool may_access(const Adversary *adv)
{
    return pci_get_word(adv->dev->config + PCI_COMMAND) & PCI_COMMAND_MASTER;
}

/* Only virtio has one way for all its devices to tell where their rings are. */
static bool runs_ring_in(const Adversary *adv, const Loan *loan)
{
    Object *proxy = object_dynamic_cast(OBJECT(adv->dev), TYPE_VIRTIO_PCI);
    VirtIODevice *vdev;

    if (!proxy || !may_access(adv)) {
        return false;
    }
    vdev = virtio_bus_get_device(&VIRTIO_PCI(proxy)->bus);
    for (int i = 0; vdev->status & VIRTIO_CONFIG_S_DRIVER_OK &&
                    i < VIRTIO_QUEUE_MAX; i++) {
        hwaddr ring = virtio_queue_get_desc_addr(vdev, i);

        if (ring && ring - loan->address < loan->length) {
            return true;
        }
    }
    return false;
}

void honest_ending(CPUState *cpu, Call *call, Loan *loan)
{
    if (!loan->begun->function->streaming &&
        runs_ring_in(call->borrower->adv, loan)) {
        breach_add(cpu, OBSERVER_BREACH_KIND_LIVE_RING, call, loan,
                   loan->address, OBSERVER_PROOF_NONE);
    }
}

/* Linux may leave it to the power state to stop one that keeps its own. */
static bool sleeps_by_itself(const PCIDevice *dev)
{
    return dev->pm_cap && dev->config[dev->pm_cap + PCI_PM_CTRL] &
                          PCI_PM_CTRL_NO_SOFT_RESET;
}

/* An idle disk makes no access whether it runs or not, but a NIC gets frames. */
void honest_stopped(CPUState *cpu, Call *call)
{
    static const uint8_t frame[ETH_ZLEN] = { [0 ... ETH_ALEN - 1] = 0xff };
    Adversary *adv = call->borrower->adv;
    NetClientState *wire = qemu_find_netdev(DEVICE(adv->dev)->id);
    uint64_t before = adv->accesses;

    if (!wire || !wire->peer || !may_access(adv) ||
        (call->function->role == OBSERVER_ROLE_SUSPEND &&
         (call_has_failed(call) || sleeps_by_itself(adv->dev)))) {
        return;
    }
    qemu_receive_packet(wire->peer, frame, sizeof(frame));
    for (uint64_t i = before; i < adv->accesses; i++) {
        const AdversaryAccess *access = &adv->ledger[i % ADVERSARY_LEDGER_SIZE];

        if (access->write) {
            breach_add(cpu, OBSERVER_BREACH_KIND_RUNNING, call,
                       loan_latest_in(call->borrower, access->address),
                       access->address, OBSERVER_PROOF_NONE);
            return;
        }
    }
}
