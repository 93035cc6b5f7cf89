/*
 * Remembers which calls lent each page of I/O addresses, and took it back
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/util.h"
#include "hw/core/cpu.h"
#include "loans.h"

#define KEPT_PER_PAGE 8
#define MAX_LENGTH (16 * MiB)
#define MAX_SEGMENTS 1024
#define NEARBY_PAGES 4

/* Of Linux's struct scatterlist */
enum { SG_DMA_ADDRESS = 16, SG_DMA_LENGTH = 24, SG_SIZE = 32 };
enum { SG_CHAIN = 1, SG_END = 2 };

typedef struct Loan {
    uint64_t number, address, length;
    Call *begun, *ended;
} Loan;

QemuMutex calls_lock;
uint32_t loans_page = 4 * KiB;

/* By device and page, a GPtrArray of the latest loans, the oldest first */
static GHashTable *pages;

static void loan_clear(void *opaque)
{
    Loan *loan = opaque;

    g_rc_box_release(loan->begun);
    g_clear_pointer(&loan->ended, g_rc_box_release);
}

static void loan_release(void *loan)
{
    g_rc_box_release_full(loan, loan_clear);
}

static GPtrArray *loans_in(const char *device, uint64_t address)
{
    char *key = g_strdup_printf("%s %" PRIx64, device, address / loans_page);
    GPtrArray *loans;

    pages = pages ?: g_hash_table_new(g_str_hash, g_str_equal);
    loans = g_hash_table_lookup(pages, key);
    if (loans) {
        g_free(key);
    } else {
        loans = g_ptr_array_new_with_free_func(loan_release);
        g_hash_table_insert(pages, key, loans);
    }
    return loans;
}

static void begin(Call *call, uint64_t address, uint64_t length)
{
    static uint64_t count;
    Loan *loan = g_rc_box_new0(Loan);

    *loan = (Loan) { ++count, address, length, g_rc_box_acquire(call) };
    for (uint64_t at = 0; at < address % loans_page + length; at += loans_page) {
        GPtrArray *loans = loans_in(call->device, address + at);

        if (loans->len == KEPT_PER_PAGE) {
            g_ptr_array_remove_index(loans, 0);
        }
        g_ptr_array_add(loans, g_rc_box_acquire(loan));
    }
    loan_release(loan);
}

/* One call may end the loans of many, if their addresses follow each other. */
static void end(Call *call, uint64_t address, uint64_t length)
{
    for (uint64_t at = 0; at < address % loans_page + length; at += loans_page) {
        GPtrArray *loans = loans_in(call->device, address + at);

        for (unsigned int i = loans->len; i--;) {
            Loan *loan = g_ptr_array_index(loans, i);

            if (!loan->ended && loan->address - address < length) {
                loan->ended = g_rc_box_acquire(call);
                break;
            }
        }
    }
}

static bool note_range(Call *call, uint64_t address, uint64_t length)
{
    if (!length || length > MAX_LENGTH || address == UINT64_MAX) {
        return false;
    }
    (call->function->ends ? end : begin)(call, address, length);
    return true;
}

static void note_list(CPUState *cpu, Call *call, uint64_t sg)
{
    for (int i = 0; i < MAX_SEGMENTS; i++) {
        uint64_t link = guest_word(cpu, sg);

        if (link & SG_CHAIN) {
            sg = link & ~(uint64_t)(SG_CHAIN | SG_END);
            continue;
        }
        if (!note_range(call, guest_word(cpu, sg + SG_DMA_ADDRESS),
                        (uint32_t)guest_word(cpu, sg + SG_DMA_LENGTH)) ||
            link & SG_END) {
            break;
        }
        sg += SG_SIZE;
    }
}

void loans_note(CPUState *cpu, Call *call)
{
    const ObserverFunction *function = call->function;
    uint64_t operand = call->operands[function->operand];

    if (function->fails_with_zero && !call->operands[CALL_RESULT]) {
        return;
    }
    if (function->indirect) {
        operand = guest_word(cpu, operand);
    }
    if (function->has_offset) {
        operand += call->operands[function->offset];
    }
    if (function->has_length) {
        note_range(call, operand, call->operands[function->length]);
    } else {
        note_list(cpu, call, operand);
    }
}

static ObserverCall *describe_call(const Call *call)
{
    ObserverCall *described = g_new0(ObserverCall, 1);

    described->function = call->function->address;
    described->age = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - call->clock;
    for (unsigned int i = call->stack_len; i--;) {
        ObserverFrame frame = { .address = call->stack[i] };

        if (guest_convention()->follows_call(&frame)) {
            QAPI_LIST_PREPEND(described->stack,
                              g_memdup2(&frame, sizeof(frame)));
        }
    }
    for (unsigned int i = call->inside_len; i--;) {
        QAPI_LIST_PREPEND(described->inside, call->inside[i]);
    }
    return described;
}

static ObserverLoan *describe_loan(const Loan *loan)
{
    ObserverLoan *described = g_new0(ObserverLoan, 1);
    const ObserverFunction *function = loan->begun->function;

    described->address = loan->address;
    described->length = loan->length;
    described->has_direction = function->has_direction;
    described->direction = loan->begun->operands[function->direction];
    described->begun = describe_call(loan->begun);
    described->ended = loan->ended ? describe_call(loan->ended) : NULL;
    return described;
}

/*
 * Behind an IOMMU a page's loans mostly follow one another, so the latest is
 * the one.  Without one, they lie side by side.
 */
static Loan *loan_at(const char *device, uint64_t address, bool translated)
{
    GPtrArray *loans = loans_in(device, address);

    for (unsigned int i = loans->len; i--;) {
        Loan *loan = g_ptr_array_index(loans, i);

        if (address - loan->address < loan->length &&
            !(translated && loan->ended)) {
            return loan;
        }
    }
    return loans->len ? g_ptr_array_index(loans, loans->len - 1) : NULL;
}

ObserverLoanList *qmp_observer_loans(const char *name, uint64_t address,
                                     bool translated, Error **errp)
{
    ObserverLoanList *found = NULL, **tail = &found;
    Loan *own;

    QEMU_LOCK_GUARD(&calls_lock);
    own = loan_at(name, address, translated);
    if (own) {
        QAPI_LIST_APPEND(tail, describe_loan(own));
    }
    if (!translated || (own && !own->ended)) {
        return found;
    }

    for (int i = 0; i < 2 * NEARBY_PAGES; i++) {
        int64_t distance = (i / 2 + 1) * (i % 2 ? 1LL : -1LL) * loans_page;
        Loan *near = loan_at(name, address + distance, true);

        if (near && near != own &&
            (!own || (!near->ended && near->number > own->number))) {
            QAPI_LIST_APPEND(tail, describe_loan(near));
            break;
        }
    }
    return found;
}

static void __attribute__((constructor)) calls_lock_init(void)
{
    qemu_mutex_init(&calls_lock);
}
