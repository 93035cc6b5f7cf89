/*
 * Notices each value that the guest reads from its device, and makes one false
 *
 * The device has only its own powers.  It answers a register's read, and it
 * writes memory through the IOMMU: coherent memory just before the CPU's load,
 * and a buffer just after the honest model's write.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qapi/clone-visitor.h"
#include "qapi/qapi-visit-adversary.h"
#include "qapi/util.h"
#include "accel/tcg/cpu-loop.h"
#include "exec/target_page.h"
#include "hw/core/cpu.h"
#include "tcg/insn-start-words.h"
#include "branch.h"

/* Of one instruction: its reads of a ring in a step, and a buffer's offsets */
#define READS_LISTED 3
#define MAX_OFFSETS 16
#define READS_PER_TURN 64 /* a guest may poll a register without a pause */

/* An instruction that reads coherent memory, or else it and its place */
typedef struct Site {
    uint64_t first_offset, stride;
    GSList *values;
} Site;

static enum { UNWATCHED, HONEST, AWAITING, TRACING, AFTERWARDS } phase;
static Borrower *borrower;
static DMATap *ledger;
static ObserverRangeList *movers;
static GHashTable *sites, *offsets;
static GHashTable *coherent; /* by physical page, the I/O address */
static uint64_t coherent_digest;

static uint32_t events;
static const uint32List *pauses;
static bool listing, has_written;
static BranchTrial *trial;

static uint32_t next_event(void)
{
    compare_event(++events);
    return events;
}

static uint64_t instruction(CPUState *cpu, uintptr_t host_pc)
{
    uint64_t data[INSN_START_WORDS], block = cpu->cc->get_pc(cpu);

    if (!cpu_unwind_state_data(cpu, host_pc, data)) {
        return block;
    }
    return data[0] & TARGET_PAGE_MASK ? data[0] :
                                        (block & TARGET_PAGE_MASK) | data[0];
}

static bool in_movers(uint64_t pc)
{
    for (ObserverRangeList *each = movers; each; each = each->next) {
        if (each->value->first <= pc && pc <= each->value->last) {
            return true;
        }
    }
    return false;
}

/* A copy that is one instruction is followed from its first load that is seen. */
static bool only_moves(CPUState *cpu, const WatchedAccess *access)
{
    static struct {
        uintptr_t host_pc;
        vaddr source, end;
    } latest;
    const Convention *convention = guest_convention();
    uint64_t pc;
    Copy copy;

    if (access->host_pc == latest.host_pc && access->address > latest.source &&
        access->address < latest.end) {
        latest.source = access->address;
        return true;
    }
    pc = instruction(cpu, access->host_pc);
    if (in_movers(pc)) {
        return true;
    }
    if (!convention->is_copy || !convention->is_copy(cpu, pc, &copy)) {
        return false;
    }
    if (access->is_store) {
        return buffers_at(access->physical, 1)->is_copy;
    }
    if (copy.source + copy.length != latest.end || copy.source <= latest.source) {
        if (bounds_copying(cpu, pc, copy)) {
            watch_anew();
        }
    }
    latest.host_pc = access->host_pc;
    latest.source = copy.source;
    latest.end = copy.source + copy.length;
    return true;
}

static bool is_coherent(const Loan *loan)
{
    return loan->in_force && !loan->begun->function->streaming;
}

/* A driver hands such memory over by a register, before it reads it. */
static void find_coherent(void)
{
    uint64_t digest = 0, physical;

    for (GList *each = borrower->live.head; each; each = each->next) {
        digest += is_coherent(each->data) ? ((Loan *)each->data)->number : 0;
    }
    if (digest == coherent_digest) {
        return;
    }
    coherent_digest = digest;
    g_hash_table_remove_all(coherent);
    for (GList *each = borrower->live.head; each; each = each->next) {
        Loan *loan = each->data;

        for (uint64_t at = 0; is_coherent(loan) && at < loan->length;
             at += BRANCH_PAGE) {
            if (observer_resolve(borrower->adv, loan->address + at, &physical,
                                 NULL)) {
                g_hash_table_insert(coherent, (void *)physical,
                                    (void *)(loan->address + at));
            }
        }
    }
    watch_anew();
}

static Loan *coherent_at(hwaddr physical, uint64_t *address)
{
    hwaddr page = QEMU_ALIGN_DOWN(physical, BRANCH_PAGE);
    const GPtrArray *loans;

    *address = (uintptr_t)g_hash_table_lookup(coherent, (void *)page);
    loans = *address ? loans_in(borrower, *address) : NULL;
    *address += physical - page;
    for (unsigned int i = 0; loans && i < loans->len; i++) {
        Loan *loan = g_ptr_array_index(loans, i);

        if (is_coherent(loan) && *address - loan->address < loan->length) {
            return loan;
        }
    }
    return NULL;
}

static uint64_t common_divisor(uint64_t a, uint64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

/* Code that reads a buffer at many offsets takes it for data. */
static Site *site_of(const BranchValue *value)
{
    bool in_ring = value->source == BRANCH_SOURCE_COHERENT;
    bool in_bar = value->source == BRANCH_SOURCE_REGISTER;
    void *pc = (void *)value->pc;
    uint64_t place = (in_ring ? 0 : value->offset) << 8 |
                     (in_bar ? value->address : 0) << 4 | value->source;
    void *key = (void *)(value->pc ^ place * 0x9e3779b97f4a7c15ULL);
    uintptr_t known = (uintptr_t)g_hash_table_lookup(offsets, pc);
    Site *site = g_hash_table_lookup(sites, key);

    if (!site && (value->source != BRANCH_SOURCE_BUFFER || known < MAX_OFFSETS)) {
        site = g_new0(Site, 1);
        site->first_offset = value->offset;
        g_hash_table_insert(sites, key, site);
        g_hash_table_insert(offsets, pc, (void *)(known + 1));
    }
    return site;
}

static bool is_same_ring(const BranchValue *one, const BranchValue *other)
{
    return one->source != BRANCH_SOURCE_COHERENT ||
           one->address - one->offset == other->address - other->offset;
}

static void list_value(CPUState *cpu, BranchValue value, Call *owner)
{
    Site *site = site_of(&value);
    int listed = 0;

    if (!site) {
        return;
    }
    value.step = solo_steps();
    site->stride = common_divisor(site->stride,
                                  llabs(value.offset - site->first_offset));
    for (GSList *each = site->values; each; each = each->next) {
        BranchValue *other = each->data;

        other->stride = site->stride;
        if (other->step == value.step && is_same_ring(other, &value)) {
            listed += other->truth == value.truth ? READS_LISTED : 1;
        }
    }
    if (listed < READS_LISTED) {
        value.stride = site->stride;
        value.stack = bounds_stack(cpu);
        value.owner = call_describe(cpu, owner);
        site->values = g_slist_prepend(site->values,
                                       g_memdup2(&value, sizeof(value)));
        QAPI_LIST_PREPEND(outcome.values, site->values->data);
    }
}

/* Returns true in each trial that is forked at this event. */
static bool pause_if_asked(void)
{
    BranchRequest *request;

    if (phase != HONEST || !pauses || pauses->value != events) {
        return false;
    }
    solo_reply(&(BranchReply) { .has_paused = true, .paused = events });
    while ((request = solo_request())) {
        if (solo_fork()) {
            trial = request->trial;
            phase = AWAITING;
            solo_limit(qapi_BranchTrial_base(trial));
            return true;
        }
        qapi_free_BranchRequest(request);
    }
    pauses = pauses->next;
    if (!pauses) {
        solo_conclude();
        _exit(0);
    }
    return false;
}

static void write_one(uint64_t address, int size, uint64_t lie)
{
    lie = cpu_to_le64(lie);
    adversary_write(borrower->adv, address, &lie, size);
}

static void write_lie(void)
{
    BQL_LOCK_GUARD();
    if (trial->beside) {
        write_one(trial->beside->address, trial->beside->size,
                  trial->beside->lie);
    }
    if (trial->has_lie) {
        write_one(trial->address, trial->size, trial->lie);
    }
}

/* The guest is about to get @value. */
static void check_heard(uint64_t value, hwaddr physical)
{
    if (phase != AWAITING || events != trial->read) {
        return;
    }
    if (trial->has_lie && value != trial->lie) {
        solo_conclude();
        _exit(0);
    }
    outcome.heard = true;
    phase = TRACING;
    compare_start(trial, physical);
    watch_anew();
}

static uint64_t answer(BranchValue value)
{
    if (!current_cpu || phase == UNWATCHED) {
        return value.truth;
    }
    if (next_event() % READS_PER_TURN == 0) {
        solo_yield();
    }
    if (listing) {
        value.pause = value.read = events;
        value.pc = current_cpu->cc->get_pc(current_cpu);
        list_value(current_cpu, value, NULL);
    }
    if (pause_if_asked() && trial->has_lie) {
        value.truth = trial->lie;
    }
    check_heard(value.truth, 0);
    return value.truth;
}

static uint64_t bar_read(MemoryRegion *mr, hwaddr offset, int size,
                         uint64_t truth)
{
    for (; mr; offset += mr->addr, mr = mr->container) {
        for (int bar = 0; bar < PCI_ROM_SLOT; bar++) {
            if (mr == borrower->adv->dev->io_regions[bar].memory) {
                return answer((BranchValue) {
                    BRANCH_SOURCE_REGISTER, .address = bar, .offset = offset,
                    .size = size, .truth = truth,
                });
            }
        }
    }
    return truth;
}

static uint64_t config_read(PCIDevice *dev, hwaddr offset, int size,
                            uint64_t truth)
{
    return dev != borrower->adv->dev ? truth : answer((BranchValue) {
        BRANCH_SOURCE_CONFIG, .offset = offset, .size = size, .truth = truth,
    });
}

static uint64_t in_memory(const WatchedAccess *access)
{
    uint64_t value = 0;

    memcpy(&value, observer_ram(access->physical, access->size), access->size);
    return le64_to_cpu(value);
}

static void loading(CPUState *cpu, const WatchedAccess *access)
{
    BranchValue value = { BRANCH_SOURCE_COHERENT, .size = access->size };
    Loan *loan = coherent_at(access->physical, &value.address);
    Written *buffer = loan ? NULL : buffers_at(access->physical, access->size);

    if (!loan && !buffer && buffers_end_at(access->physical)) {
        only_moves(cpu, access);
    }
    if ((!loan && !(buffer && buffer->landing)) || only_moves(cpu, access) ||
        phase == AFTERWARDS || access->size > sizeof(uint64_t)) {
        return;
    }
    value.pc = instruction(cpu, access->host_pc);
    value.pause = value.read = next_event();
    if (loan) {
        value.offset = value.address - loan->address;
    } else {
        value.source = BRANCH_SOURCE_BUFFER;
        value.pause = buffer->landing;
        value.address = buffer->address + access->physical - buffer->physical;
        value.offset = buffer->offset + access->physical - buffer->physical;
    }
    if (listing) {
        value.truth = in_memory(access);
        list_value(cpu, value, loan ? loan->begun : buffer->owner);
    }
    if (pause_if_asked()) {
        write_lie();
    }
    check_heard(in_memory(access), access->physical);
}

static void trace(CPUState *cpu, const WatchedAccess *access)
{
    switch (compare_access(cpu, instruction(cpu, access->host_pc), access)) {
    case COMPARISON_ALIKE:
        outcome.ending = BRANCH_ENDING_ALIKE;
        solo_conclude();
        _exit(0);
    case COMPARISON_DIFFERS:
        phase = AFTERWARDS;
        watch_anew();
        break;
    default:
        break;
    }
}

static void accessing(CPUState *cpu, const WatchedAccess *access)
{
    if (listing) {
        compare_note(access);
    } else if (phase == TRACING) {
        trace(cpu, access);
    }
    if (!access->is_store) {
        loading(cpu, access);
    } else if (buffers_at(access->physical, 1) && !only_moves(cpu, access) &&
               buffers_replace(access->physical, access->size)) {
        watch_anew();
    }
}

static bool wanted(hwaddr page)
{
    page = QEMU_ALIGN_DOWN(page, BRANCH_PAGE);
    return listing || phase == TRACING || buffers_in_page(page) ||
           (phase != AFTERWARDS &&
            g_hash_table_contains(coherent, (void *)page));
}

static void record(DMATap *tap, hwaddr address, hwaddr length, bool is_write)
{
    ledger->record(ledger, address, length, is_write);
    if (is_write && phase != UNWATCHED) {
        buffers_written(borrower, address, length, phase == AFTERWARDS);
        has_written = true;
        solo_yield();
    }
}

void values_landed(void)
{
    if (has_written && trial && !--trial->transfers) {
        trial->until = 0;
        solo_limit(qapi_BranchTrial_base(trial));
    }
    has_written = false;
    if (phase != UNWATCHED && phase != AFTERWARDS) {
        find_coherent();
    }
    if (buffers_land(events + 1)) {
        next_event();
        watch_anew();
        if (pause_if_asked()) {
            write_lie();
        }
    }
}

void values_begin(Borrower *own, ObserverRangeList *ranges)
{
    static const Watch ours = { wanted, accessing, bar_read, config_read };
    static DMATap tap = { record };

    borrower = own;
    movers = QAPI_CLONE(ObserverRangeList, ranges);
    sites = g_hash_table_new(NULL, NULL);
    offsets = g_hash_table_new(NULL, NULL);
    coherent = g_hash_table_new(NULL, NULL);
    ledger = borrower->adv->dev->bus_master_as.tap;
    borrower->adv->dev->bus_master_as.tap = &tap;
    watch = &ours;
}

void values_play(const uint32List *asked)
{
    phase = HONEST;
    pauses = asked;
    listing = !asked;
    watch_anew();
}
