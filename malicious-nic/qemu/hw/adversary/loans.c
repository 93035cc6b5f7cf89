/*
 * Remembers which calls lent each page of I/O addresses, and took it back
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/range.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/util.h"
#include "hw/core/cpu.h"
#include "loans.h"

#define ENDED_PER_PAGE 4
#define NEARBY_PAGES 4

static GSList *borrowers;

static void loan_clear(void *opaque)
{
    Loan *loan = opaque;

    g_rc_box_release(loan->begun);
    g_clear_pointer(&loan->ended, g_rc_box_release);
    g_clear_pointer(&loan->beside, g_rc_box_release);
    g_clear_pointer(&loan->successor, g_rc_box_release);
}

void loan_release(void *loan)
{
    g_rc_box_release_full(loan, loan_clear);
}

void borrower_add(const char *name, Adversary *adv, bool all_known)
{
    Borrower *borrower = g_new0(Borrower, 1);

    borrower->name = g_strdup(name);
    borrower->adv = adv;
    borrower->all_known = all_known;
    borrower->pages = g_hash_table_new(NULL, NULL);
    borrowers = g_slist_prepend(borrowers, borrower);
}

const GSList *borrowers_all(void)
{
    return borrowers;
}

Borrower *borrower_named(const char *name)
{
    for (GSList *each = borrowers; each; each = each->next) {
        if (g_str_equal(((Borrower *)each->data)->name, name)) {
            return each->data;
        }
    }
    return NULL;
}

Borrower *borrower_with_id(uint16_t requester)
{
    for (GSList *each = borrowers; each; each = each->next) {
        if (pci_get_bdf(((Borrower *)each->data)->adv->dev) == requester) {
            return each->data;
        }
    }
    return NULL;
}

Borrower *borrower_of(const Adversary *adv)
{
    for (GSList *each = borrowers; each; each = each->next) {
        if (((Borrower *)each->data)->adv == adv) {
            return each->data;
        }
    }
    return NULL;
}

const GPtrArray *loans_in(Borrower *borrower, uint64_t address)
{
    static const GPtrArray none;

    return g_hash_table_lookup(borrower->pages,
                               (void *)(address / loans_page)) ?: &none;
}

Loan *loan_latest_in(Borrower *borrower, uint64_t address)
{
    const GPtrArray *loans = loans_in(borrower, address);

    return loans->len ? g_ptr_array_index(loans, loans->len - 1) : NULL;
}

void loans_note_access(Adversary *adv, uint64_t address, uint64_t length,
                       bool is_write)
{
    Borrower *borrower = borrower_of(adv);

    for (uint64_t at = 0; borrower && at < address % loans_page + length;
         at += loans_page) {
        const GPtrArray *loans = loans_in(borrower, address + at);

        for (unsigned int i = 0; i < loans->len; i++) {
            Loan *loan = g_ptr_array_index(loans, i);

            if (loan->in_force &&
                ranges_overlap(address, length, loan->address, loan->length)) {
                loan->read |= !is_write;
                loan->written |= is_write;
            }
        }
    }
}

static void add_to_page(Loan *loan, uint64_t address)
{
    GHashTable *pages = loan->begun->borrower->pages;
    void *key = (void *)(address / loans_page);
    GPtrArray *loans = g_hash_table_lookup(pages, key);
    unsigned int ended = 0;

    if (!loans) {
        loans = g_ptr_array_new_with_free_func(loan_release);
        g_hash_table_insert(pages, key, loans);
    }
    for (unsigned int i = loans->len; i--;) {
        Loan *old = g_ptr_array_index(loans, i);

        if (!old->in_force && ++ended >= ENDED_PER_PAGE) {
            g_ptr_array_remove_index(loans, i);
        }
    }
    g_ptr_array_add(loans, g_rc_box_acquire(loan));
}

/* The code that replaces a ring and forgets the old one is in no other trace. */
static void tell_predecessors(Call *call)
{
    for (GList *each = call->borrower->live.head; each; each = each->next) {
        Loan *loan = each->data;

        if (!loan->successor && loan->begun->stack[0] == call->stack[0] &&
            loan->begun->sp != call->sp) {
            loan->successor = g_rc_box_acquire(call);
        }
    }
}

Loan *loan_begin(Call *call, uint64_t address, uint64_t length)
{
    const ObserverFunction *function = call->function;
    Borrower *borrower = call->borrower;
    Loan *loan = g_rc_box_new0(Loan);

    if (!function->streaming) {
        tell_predecessors(call);
    }
    loan->link.data = loan;
    loan->number = ++borrower->loans;
    loan->address = address;
    loan->length = length;
    loan->direction = function->has_direction ?
                      call->operands[function->direction] : LOAN_BIDIRECTIONAL;
    loan->begun = g_rc_box_acquire(call);
    loan->in_force = true;
    for (uint64_t at = loan_first_page(loan); at != loan_end_page(loan);
         at += loans_page) {
        add_to_page(loan, at);
    }
    g_queue_push_tail_link(&borrower->live, &loan->link);
    return loan;
}

/* The code that skips an unmap is in no trace, but it ended the neighbours. */
static void tell_neighbour(GList *link, uint64_t number, Call *call)
{
    Loan *loan = link ? link->data : NULL;

    if (call && loan && loan->number == number) {
        g_clear_pointer(&loan->beside, g_rc_box_release);
        loan->beside = g_rc_box_acquire(call);
    }
}

void loan_end(Loan *loan, Call *call)
{
    tell_neighbour(loan->link.prev, loan->number - 1, call);
    tell_neighbour(loan->link.next, loan->number + 1, call);
    g_queue_unlink(&loan->begun->borrower->live, &loan->link);
    g_clear_pointer(&loan->beside, g_rc_box_release);
    loan->ended = call ? g_rc_box_acquire(call) : NULL;
    loan->in_force = call;
    extents_forget(loan);
    loan_release(loan);
}

bool call_has_failed(const Call *call)
{
    uint64_t result = call->operands[CALL_RESULT];

    switch (call->function->result) {
    case OBSERVER_RESULT_ADDRESS:
        return result == UINT64_MAX;
    case OBSERVER_RESULT_POINTER:
        return !result;
    case OBSERVER_RESULT_COUNT:
        return !(uint32_t)result;
    default:
        return (uint32_t)result;
    }
}

ObserverCall *call_describe(CPUState *cpu, const Call *call)
{
    ObserverCall *described;

    if (!call) {
        return NULL;
    }
    described = g_new0(ObserverCall, 1);
    described->function = call->function->address;
    described->agent = g_strdup(call->agent);
    described->age = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - call->clock;
    for (unsigned int i = call->stack_len; i--;) {
        ObserverFrame frame = { .address = call->stack[i] };

        if (guest_convention()->follows_call(cpu, &frame)) {
            QAPI_LIST_PREPEND(described->stack,
                              g_memdup2(&frame, sizeof(frame)));
        }
    }
    for (unsigned int i = call->inside_len; i--;) {
        QAPI_LIST_PREPEND(described->inside, call->inside[i]);
    }
    return described;
}

ObserverLoan *loan_describe(CPUState *cpu, const Loan *loan)
{
    ObserverLoan *described = g_new0(ObserverLoan, 1);

    described->address = loan->address;
    described->length = loan->length;
    described->has_direction = loan->begun->function->has_direction;
    described->direction = loan->direction;
    described->begun = call_describe(cpu, loan->begun);
    described->ended = call_describe(cpu, loan->ended);
    described->beside = call_describe(cpu, loan->beside);
    described->successor = call_describe(cpu, loan->successor);
    return described;
}

/*
 * Behind an IOMMU a page's loans mostly follow one another, so the latest is
 * the one.  Without one, they lie side by side.
 */
static Loan *loan_at(Borrower *borrower, uint64_t address, bool translated)
{
    const GPtrArray *loans = loans_in(borrower, address);

    for (unsigned int i = loans->len; i--;) {
        Loan *loan = g_ptr_array_index(loans, i);

        if (address - loan->address < loan->length &&
            !(translated && loan->ended)) {
            return loan;
        }
    }
    return loan_latest_in(borrower, address);
}

ObserverLoanList *qmp_observer_loans(const char *name, uint64_t address,
                                     bool translated, Error **errp)
{
    Borrower *borrower = borrower_named(name);
    ObserverLoanList *found = NULL, **tail = &found;
    Loan *own = borrower ? loan_at(borrower, address, translated) : NULL;

    if (own) {
        QAPI_LIST_APPEND(tail, loan_describe(first_cpu, own));
    }
    if (!borrower || !translated || (own && !own->ended)) {
        return found;
    }
    for (int i = 0; i < 2 * NEARBY_PAGES; i++) {
        int64_t distance = (i / 2 + 1) * (i % 2 ? 1LL : -1LL) * loans_page;
        Loan *near = loan_at(borrower, address + distance, true);

        if (near && near != own &&
            (!own || (!near->ended && near->number > own->number))) {
            QAPI_LIST_APPEND(tail, loan_describe(first_cpu, near));
            break;
        }
    }
    return found;
}
