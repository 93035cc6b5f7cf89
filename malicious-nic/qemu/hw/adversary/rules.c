/*
 * The monitor's rules: what has to hold when a loan begins and ends, when its
 * memory is freed, and when its device loses its driver
 *
 * A mapping that outlives its loan is no breach in itself, since a defence may
 * keep buffers mapped for the device.  It is one once the driver has gone.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/cutils.h"
#include "qemu/units.h"
#include "qapi/clone-visitor.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/qapi-visit-adversary.h"
#include "hw/core/cpu.h"
#include "loans.h"

#define MAX_LENGTH (1 * GiB)
#define MAX_ENTRIES 65536
#define MAX_SENT 65536
#define STACK_SIZE (16 * KiB) /* the least; a task's is aligned to it */

/* Of Linux's struct scatterlist and struct sg_table */
enum { SG_OFFSET = 8, SG_DMA_ADDRESS = 16, SG_DMA_LENGTH = 24, SG_SIZE = 32 };
enum { SG_CHAIN = 1, SG_END = 2 };
#define SG_FLAGS ((uint64_t)(SG_CHAIN | SG_END))
enum { SGT_NENTS = 8, SGT_ORIG_NENTS = 12 };

/* A page beside a loan that is in reach, and that no loan accounts for */
typedef struct Stray {
    Loan *loan;
    uint64_t address;
    ObserverBreachKind kind;
    ObserverProof proof;
} Stray;

struct Unmapping {
    GPtrArray *loans;
    GArray *strays;
};

static struct {
    bool rights, window, subpage, stale, late_unmaps, known;
} rules;

static ObserverRangeList *image;

/*
 * Kernel addresses that a driver has sent its device, as virtio-scsi does with
 * a request's tag.  A copy that stays beside a later loan tells nothing new.
 */
static GHashTable *sent;

void rules_set_image(const ObserverRangeList *ranges)
{
    image = QAPI_CLONE(ObserverRangeList, ranges);
}

void qmp_observer_rules(bool rights, bool window, bool subpage, bool stale,
                        bool late_unmaps, Error **errp)
{
    rules = (typeof(rules)) {
        rights, window, subpage, stale, late_unmaps, true
    };
    sent = sent ?: g_hash_table_new(NULL, NULL);
}

/* A passthrough domain has tables too, and no loan changes them. */
static IOMMUInspection unless_passed(Call *call, uint64_t address,
                                     IOMMUInspection seen)
{
    if (seen.live.perm && observer_physical(&seen.live, address) == address &&
        !reach_is_translated(call->borrower->adv)) {
        seen.format = NULL;
    }
    return seen;
}

static IOMMUInspection inspect(Call *call, uint64_t address)
{
    IOMMUInspection seen;

    observer_inspect(call->borrower->adv, address, &seen);
    return unless_passed(call, address, seen);
}

static IOMMUInspection inspect_with_tables(CPUState *cpu, Call *call,
                                           Loan *loan, uint64_t address)
{
    IOMMUInspection seen;

    tables_inspect(cpu, call, loan, address, &seen);
    return unless_passed(call, address, seen);
}

static void prove_and_add(CPUState *cpu, ObserverBreachKind kind, Call *call,
                          Loan *loan, uint64_t address)
{
    Borrower *borrower = (loan ? loan->begun : call)->borrower;

    breach_add(cpu, kind, call, loan, address,
               breach_prove(borrower->adv, address));
}

/* Whether another loan than @loan puts a page in reach, or else lets it write */
static bool is_lent(Loan *loan, uint64_t address, bool to_write)
{
    const GPtrArray *loans = loans_in(loan->begun->borrower, address);

    for (unsigned int i = 0; i < loans->len; i++) {
        Loan *other = g_ptr_array_index(loans, i);

        if (other != loan && other->in_force &&
            !(to_write && other->direction == LOAN_TO_DEVICE)) {
            return true;
        }
    }
    return false;
}

/* Searches a page of @loan for kernel addresses.  Returns whether it has one. */
static bool check_contents(CPUState *cpu, Loan *loan, uint64_t page,
                           const IOMMUInspection *seen)
{
    bool stale = rules.stale && loan->direction == LOAN_FROM_DEVICE;
    bool whole = loan->address <= page &&
                 page + loans_page <= loan->address + loan->length;
    uint64_t bits = guest_convention()->kernel_bits, physical;
    const uint8_t *bytes;

    if (!(seen->live.perm & IOMMU_RO) || !(stale || (rules.subpage && !whole))) {
        return false;
    }
    bytes = observer_ram(observer_physical(&seen->live, page), loans_page);
    for (uint64_t at = 0; bytes && at < loans_page; at += 8) {
        uint64_t word = ldq_le_p(bytes + at), read = 0;
        bool inside = page + at + 7 - loan->address < loan->length + 7;

        if ((word & bits) != bits) {
            continue;
        }
        if (inside && loan->direction == LOAN_TO_DEVICE &&
            g_hash_table_size(sent) < MAX_SENT) {
            g_hash_table_add(sent, (void *)word);
        }
        if ((inside ? stale : rules.subpage &&
                              !g_hash_table_contains(sent, (void *)word)) &&
            guest_kernel_address(cpu, word, &physical)) {
            adversary_read(loan->begun->borrower->adv, page + at, &read, 8);
            breach_add(cpu, inside ? OBSERVER_BREACH_KIND_ADDRESS_INSIDE :
                                     OBSERVER_BREACH_KIND_ADDRESS_BESIDE,
                       loan->begun, loan, page + at,
                       le64_to_cpu(read) == word ? OBSERVER_PROOF_READ :
                                                   OBSERVER_PROOF_NONE);
            return true;
        }
    }
    return false;
}

/* @seen is of the loan's first page. */
static void check_new(CPUState *cpu, Loan *loan, IOMMUInspection seen)
{
    bool rights = rules.rights && loan->direction == LOAN_TO_DEVICE;
    bool contents = rules.subpage || rules.stale;

    for (uint64_t page = loan_first_page(loan);
         (rights || contents) && page != loan_end_page(loan);
         page += loans_page) {
        if (page != loan_first_page(loan)) {
            seen = inspect(loan->begun, page);
        }
        if (!seen.format) {
            return;
        }
        if (rights && seen.live.perm & IOMMU_WO && !is_lent(loan, page, true) &&
            observer_ram(observer_physical(&seen.live, page), 1)) {
            prove_and_add(cpu, OBSERVER_BREACH_KIND_WRITABLE, loan->begun, loan,
                          MAX(page, loan->address));
            rights = false;
        }
        contents = contents && !check_contents(cpu, loan, page, &seen);
    }
}

/* An interrupt's stack may not be aligned, and then a hole follows it. */
static bool is_in_stack(CPUState *cpu, uint64_t sp, uint64_t physical)
{
    uint64_t step = MIN(loans_page, STACK_SIZE), found;
    uint64_t end = QEMU_ALIGN_UP(sp, STACK_SIZE);

    for (sp = QEMU_ALIGN_DOWN(sp, step);
         sp < end && guest_kernel_address(cpu, sp, &found); sp += step) {
        if (physical - found < step) {
            return true;
        }
    }
    return false;
}

/* The page of zeros may be among the constants, and is there to be lent. */
static bool is_in_image(const Loan *loan, uint64_t physical)
{
    for (ObserverRangeList *each = image; each; each = each->next) {
        if (each->value->first <= physical && physical <= each->value->last) {
            const void *page = observer_ram(
                QEMU_ALIGN_DOWN(physical, loans_page), loans_page);

            return loan->direction != LOAN_TO_DEVICE || !page ||
                   !buffer_is_zero(page, loans_page);
        }
    }
    return false;
}

static void check_memory(CPUState *cpu, Loan *loan, uint64_t physical)
{
    if (is_in_stack(cpu, loan->begun->sp, physical)) {
        breach_add(cpu, OBSERVER_BREACH_KIND_STACK, loan->begun, loan,
                   loan->address, OBSERVER_PROOF_NONE);
    } else if (is_in_image(loan, physical)) {
        breach_add(cpu, OBSERVER_BREACH_KIND_IMAGE, loan->begun, loan,
                   loan->address, OBSERVER_PROOF_NONE);
    }
}

/* The extent begins @offset bytes after the struct page @page. */
static void lend_pages(Extent extent, uint64_t page, uint32_t offset)
{
    extent.page = page + offset / loans_page * STRUCT_PAGE_SIZE;
    extent_add(&extent);
    /* Where the rest of a page is kept from the device, loans bounce. */
    if (rules.known && !rules.subpage) {
        pages_learn(extent.page, extent.physical);
    }
}

static Loan *begin(CPUState *cpu, Call *call, uint64_t address, uint64_t length)
{
    const ObserverFunction *function = call->function;
    IOMMUInspection seen;
    Loan *loan;

    if (length > MAX_LENGTH || address + MAX(length, 1) - 1 < address) {
        return NULL;
    }
    loan = loan_begin(call, address, length);
    seen = inspect_with_tables(cpu, call, loan, address);
    if (function->streaming) {
        uint64_t physical = observer_physical(&seen.live, address);
        Extent whole = { loan, address, length, pages_at(physical), physical };

        if (function->has_page) {
            lend_pages(whole, call->operands[function->page],
                       call->operands[function->page + 1]);
        } else if (function->has_length && seen.live.perm) {
            extent_add(&whole);
        }
        if (seen.live.perm && length) {
            check_memory(cpu, loan, physical);
        }
    }
    check_new(cpu, loan, seen);
    return loan;
}

/* The entry of a scatterlist that follows @sg, or 0 */
static uint64_t next_entry(CPUState *cpu, uint64_t sg)
{
    uint64_t link;

    if (guest_word(cpu, sg) & SG_END) {
        return 0;
    }
    link = guest_word(cpu, sg + SG_SIZE);
    return link & SG_CHAIN ? link & ~SG_FLAGS : sg + SG_SIZE;
}

/* One loan may lend several entries' memory.  Returns the entry after them. */
static uint64_t lend_entries(CPUState *cpu, Loan *loan, uint64_t sg)
{
    uint64_t done = 0;

    for (int i = 0; sg && done < loan->length && i < MAX_ENTRIES; i++) {
        uint64_t offset_and_length = guest_word(cpu, sg + SG_OFFSET);
        uint64_t address = loan->address + done;
        uint64_t length = MIN(offset_and_length >> 32, loan->length - done);
        IOMMUInspection seen = inspect(loan->begun, address);
        Extent extent = { loan, address, length,
                          .physical = observer_physical(&seen.live, address) };

        if (seen.live.perm) {
            lend_pages(extent, guest_word(cpu, sg) & ~SG_FLAGS,
                       offset_and_length);
        }
        done += length;
        sg = next_entry(cpu, sg);
    }
    return sg;
}

static void begin_list(CPUState *cpu, Call *call, uint64_t sg, uint32_t count)
{
    uint64_t memory = call->function->streaming ? sg : 0;

    for (int i = 0; sg && i < MIN(count, MAX_ENTRIES); i++) {
        Loan *loan = begin(cpu, call, guest_word(cpu, sg + SG_DMA_ADDRESS),
                           (uint32_t)guest_word(cpu, sg + SG_DMA_LENGTH));

        memory = loan ? lend_entries(cpu, loan, memory) : 0;
        sg = next_entry(cpu, sg);
    }
}

/* A loan's I/O address, or the first entry of its scatterlist */
static uint64_t subject_of(CPUState *cpu, Call *call)
{
    const ObserverFunction *function = call->function;
    uint64_t operand = call->operands[function->operand];

    if (function->has_entries) {
        call->entries = call->operands[function->entries];
    } else if (!function->has_length) {
        call->entries = guest_word(cpu, operand + SGT_ORIG_NENTS);
    }
    operand = function->indirect ? guest_word(cpu, operand) : operand;
    return operand +
           (function->has_offset ? call->operands[function->offset] : 0);
}

/* A defence against stale data keeps the buffers that it has mapped so far. */
static void check_undone(CPUState *cpu, Call *call)
{
    uint64_t address = call->partly_mapped;

    if (address && !rules.stale && inspect(call, address).live.perm) {
        Loan *latest = loan_latest_in(call->borrower, address);

        if (!latest || !latest->in_force) {
            prove_and_add(cpu, OBSERVER_BREACH_KIND_NOT_UNDONE, call, NULL,
                          address);
        }
    }
}

void rules_mapped(CPUState *cpu, Call *call)
{
    const ObserverFunction *function = call->function;
    uint64_t table = call->operands[function->operand];

    if (call_has_failed(call)) {
        check_undone(cpu, call);
        return;
    }
    if (function->has_length) {
        begin(cpu, call, subject_of(cpu, call),
              call->operands[function->length]);
    } else {
        begin_list(cpu, call, subject_of(cpu, call),
                   function->has_entries ? call->operands[CALL_RESULT] :
                                           guest_word(cpu, table + SGT_NENTS));
    }
}

/* Whether an unmap differs from a loan at its address, and in what */
static bool differs(const Call *call, const Loan *loan, ObserverBreachKind *how)
{
    const ObserverFunction *function = call->function;

    if (function->family != loan->begun->function->family) {
        *how = OBSERVER_BREACH_KIND_WRONG_CALL;
    } else if (function->has_length ?
               call->operands[function->length] != loan->length :
               call->entries != loan->begun->entries) {
        *how = OBSERVER_BREACH_KIND_WRONG_SIZE;
    } else if (function->has_direction &&
               (uint8_t)call->operands[function->direction] !=
               loan->direction) {
        *how = OBSERVER_BREACH_KIND_WRONG_DIRECTION;
    } else if (function->has_memory && call->operands[function->memory] !=
                                       loan->begun->operands[CALL_RESULT]) {
        *how = OBSERVER_BREACH_KIND_WRONG_MEMORY;
    } else {
        return false;
    }
    return true;
}

/* Memory that is mapped twice may have one address, so an exact match wins. */
static Loan *match(CPUState *cpu, Call *call, uint64_t address)
{
    const GPtrArray *loans = loans_in(call->borrower, address);
    ObserverBreachKind how = OBSERVER_BREACH_KIND_WRONG_ADDRESS;
    Loan *near = NULL, *ended = NULL;

    for (unsigned int i = 0; i < loans->len; i++) {
        Loan *loan = g_ptr_array_index(loans, i);

        if (loan->address != address) {
            continue;
        } else if (loan->ended || !loan->in_force) {
            ended = loan;
        } else if (!differs(call, loan, &how)) {
            return loan;
        } else {
            near = loan;
        }
    }
    if (near || call->borrower->all_known) {
        breach_add(cpu, how, call, near ?: ended, address, OBSERVER_PROOF_NONE);
    }
    if (near) {
        near->told = true;
    }
    return near;
}

static void find_stray(Unmapping *unmapping, Loan *loan, uint64_t address,
                       ObserverBreachKind kind)
{
    Borrower *borrower = loan->begun->borrower;
    Loan *latest = loan_latest_in(borrower, address);
    IOMMUInspection seen;

    if (is_lent(loan, address, false) || (latest && latest->kept)) {
        return;
    }
    seen = inspect(loan->begun, address);
    if (seen.format && seen.live.perm) {
        Stray stray = { loan, address, kind,
                        breach_prove(borrower->adv, address) };

        g_array_append_val(unmapping->strays, stray);
    }
}

/* A hostile device uses all of a buffer just before it has to give it back. */
static void warm(Loan *loan)
{
    Adversary *adv = loan->begun->borrower->adv;

    for (uint64_t page = loan_first_page(loan); page != loan_end_page(loan);
         page += loans_page) {
        IOMMUInspection seen = inspect(loan->begun, page);

        if (seen.format && seen.live.perm &&
            (!seen.cached.perm || pcie_ats_enabled(adv->dev))) {
            observer_warm(adv, page, seen.live.perm);
        }
    }
}

/*
 * A driver may map a whole list both ways for the sake of one segment, and
 * allocated memory is no single transfer.
 */
static void check_used(CPUState *cpu, Call *call, GPtrArray *loans)
{
    Loan *read = NULL;

    for (unsigned int i = 0; i < loans->len; i++) {
        Loan *loan = g_ptr_array_index(loans, i);

        if (loan->written || loan->direction == LOAN_TO_DEVICE ||
            !loan->begun->function->streaming) {
            return;
        }
        read = loan->read ? loan : read;
    }
    if (read) {
        IOMMUInspection seen = inspect(call, read->address);

        if (seen.format && seen.live.perm & IOMMU_WO) {
            prove_and_add(cpu, OBSERVER_BREACH_KIND_ONLY_READ, call, read,
                          read->address);
        }
    }
}

static void take(GPtrArray *loans, Loan *loan)
{
    g_ptr_array_add(loans, g_rc_box_acquire(loan));
}

static void take_range(GPtrArray *taken, Call *call, uint64_t address)
{
    uint64_t length = MIN(call->operands[call->function->length], MAX_LENGTH);

    for (uint64_t at = 0; at < address % loans_page + length; at += loans_page) {
        const GPtrArray *loans = loans_in(call->borrower, address + at);

        for (unsigned int i = 0; i < loans->len; i++) {
            Loan *loan = g_ptr_array_index(loans, i);

            if (loan->in_force && !loan->ended &&
                loan->address - address < length &&
                loan->address / loans_page == (address + at) / loans_page) {
                take(taken, loan);
            }
        }
    }
}

static void take_loans(CPUState *cpu, Call *call, GPtrArray *taken)
{
    const ObserverFunction *function = call->function;
    uint64_t subject = subject_of(cpu, call);
    Loan *first;

    if (function->role == OBSERVER_ROLE_UNLINK) {
        take_range(taken, call, subject);
        return;
    }
    first = match(cpu, call, function->has_length ? subject :
                             guest_word(cpu, subject + SG_DMA_ADDRESS));
    /* The segments of one list follow each other. */
    for (GList *each = first ? &first->link : NULL;
         each && ((Loan *)each->data)->begun == first->begun;
         each = each->next) {
        ((Loan *)each->data)->told = first->told;
        take(taken, each->data);
    }
}

Unmapping *rules_unmapping(CPUState *cpu, Call *call)
{
    const ObserverFunction *function = call->function;
    Unmapping *unmapping;

    if (function->has_memory && !call->operands[function->memory]) {
        return NULL;
    }
    unmapping = g_new(Unmapping, 1);
    unmapping->loans = g_ptr_array_new_with_free_func(loan_release);
    unmapping->strays = g_array_new(false, false, sizeof(Stray));
    take_loans(cpu, call, unmapping->loans);
    if (rules.rights) {
        check_used(cpu, call, unmapping->loans);
    }
    for (unsigned int i = 0, n = unmapping->loans->len; i < n; i++) {
        Loan *loan = g_ptr_array_index(unmapping->loans, i);

        if (!i) {
            find_stray(unmapping, loan, loan_first_page(loan) - loans_page,
                       OBSERVER_BREACH_KIND_SURPLUS);
        }
        find_stray(unmapping, loan, loan_end_page(loan),
                   i + 1 < n ? OBSERVER_BREACH_KIND_PADDING :
                               OBSERVER_BREACH_KIND_SURPLUS);
        if (rules.window) {
            warm(loan);
        }
        honest_ending(cpu, call, loan);
        loan_end(loan, call);
    }
    return unmapping;
}

static void check_ended(CPUState *cpu, Call *call, Loan *loan)
{
    /* dma_iova_unlink() leaves the invalidation to a later call. */
    bool window = rules.window && !call->function->flushes_later;
    uint64_t first = loan_first_page(loan);
    bool told = false;

    for (uint64_t page = first; page != loan_end_page(loan);
         page += loans_page) {
        IOMMUInspection seen = window ?
            inspect_with_tables(cpu, call, loan, page) : inspect(call, page);

        if (!seen.format) {
            return;
        }
        loan->kept |= seen.live.perm && !is_lent(loan, page, false);
        if (window && !told && seen.cached.perm && !seen.live.perm) {
            prove_and_add(cpu, OBSERVER_BREACH_KIND_CACHED, call, loan, page);
            told = true;
        }
    }
}

void rules_unmapped(CPUState *cpu, Call *call, Unmapping *unmapping)
{
    for (unsigned int i = 0; i < unmapping->loans->len; i++) {
        check_ended(cpu, call, g_ptr_array_index(unmapping->loans, i));
    }
    /* A defence's own buffers stay.  What went with the loan came with it. */
    for (unsigned int i = 0; i < unmapping->strays->len; i++) {
        Stray *stray = &g_array_index(unmapping->strays, Stray, i);

        if (!inspect(call, stray->address).live.perm) {
            breach_add(cpu, stray->kind, call, stray->loan, stray->address,
                       stray->proof);
        }
    }
}

void rules_forget(Unmapping *unmapping)
{
    for (unsigned int i = 0; i < unmapping->loans->len; i++) {
        ((Loan *)g_ptr_array_index(unmapping->loans, i))->in_force = false;
    }
    g_ptr_array_unref(unmapping->loans);
    g_array_unref(unmapping->strays);
    g_free(unmapping);
}

/* If the loan is never ended either, that is a breach of its own. */
void rules_freed(CPUState *cpu, Call *call, const Extent *extent)
{
    Loan *loan = extent->loan;
    IOMMUInspection seen = inspect(loan->begun, extent->address);

    if (!loan->told && seen.format && seen.live.perm &&
        observer_physical(&seen.live, extent->address) == extent->physical) {
        prove_and_add(cpu, OBSERVER_BREACH_KIND_FREED, call, loan,
                      extent->address);
    }
    extents_forget(loan); /* the memory's next owner is not to blame */
}

void rules_freed_by(CPUState *cpu, Call *call, Unmapping *unmapping,
                    uint64_t page, uint64_t count)
{
    uint64_t first = pages_physical(page);

    if (first == UINT64_MAX || rules.late_unmaps) {
        return;
    }
    for (unsigned int i = 0; i < unmapping->loans->len; i++) {
        Loan *loan = g_ptr_array_index(unmapping->loans, i);

        for (uint64_t at = loan_first_page(loan);
             !loan->told && at != loan_end_page(loan); at += loans_page) {
            IOMMUInspection seen = inspect(loan->begun, at);

            if (!seen.format || !seen.live.perm) {
                break;
            }
            if (observer_physical(&seen.live, at) - first < count * loans_page) {
                loan->told = true;
                prove_and_add(cpu, OBSERVER_BREACH_KIND_FREED, call, loan, at);
            }
        }
    }
}

static void check_left(CPUState *cpu, Call *call, uint64_t page)
{
    const GPtrArray *loans = loans_in(call->borrower, page);
    Loan *latest = loan_latest_in(call->borrower, page);

    /* A loan from the boot may have ended, with its unmap still on its way. */
    if (!latest && rules.late_unmaps && !call->borrower->all_known) {
        return;
    }
    for (unsigned int i = 0; i < loans->len; i++) {
        if (((Loan *)g_ptr_array_index(loans, i))->in_force) {
            return; /* told with its loan */
        }
    }
    if (!(latest && latest->kept && (latest->told || rules.late_unmaps))) {
        prove_and_add(cpu, OBSERVER_BREACH_KIND_LEFT, call,
                      latest && latest->kept ? latest : NULL, page);
    }
}

void rules_unbound(CPUState *cpu, Call *call)
{
    Borrower *borrower = call->borrower;
    g_autoptr(GArray) pages = reach_live_pages(borrower->adv, loans_page);

    for (GList *each = borrower->live.head, *next; each; each = next) {
        Loan *loan = each->data;
        IOMMUInspection seen = inspect(call, loan->address);

        next = each->next;
        if (!seen.format || !seen.live.perm) {
            loan_end(loan, NULL); /* its mapping went with the driver */
        } else if (!loan->told) {
            prove_and_add(cpu, OBSERVER_BREACH_KIND_LEFT, call, loan,
                          loan->address);
        }
    }
    for (unsigned int i = 0; i < pages->len; i++) {
        check_left(cpu, call, g_array_index(pages, uint64_t, i));
    }
    borrower->adv->has_lied = false;
    borrower->all_known = true;
    borrower->loans_before = borrower->loans;
    borrower->unbinds++;
}
