/*
 * Follows a guest's calls of Linux's DMA API, without stopping it
 *
 * A call is opened at its function's entry.  Its return address is then hooked
 * too, and the stack pointer tells which open call returns there.  All this
 * runs on the one thread that the guest's CPUs share.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/qapi-visit-adversary.h"
#include "accel/tcg/code-hook.h"
#include "accel/tcg/cpu-loop.h"
#include "hw/core/cpu.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "loans.h"

#define MAX_OPEN 32
#define MAX_ORDER 10
#define LATEST_BITS 10

typedef struct Hooked {
    uint64_t pc;
    const ObserverFunction *function;
    bool entry; /* of a function, and not only a place that a call returns to */
} Hooked;

typedef struct Open {
    Call *call;
    Unmapping *unmapping;
} Open;

static const Convention *convention;
static GHashTable *functions; /* by address */
static GHashTable *inner, *returns;
static Open open_calls[MAX_OPEN];
static unsigned int open_len;

static uint64_t argument(CPUState *cpu, int number)
{
    return guest_register(cpu, convention->arguments[number]);
}

static Call *new_call(CPUState *cpu, const ObserverFunction *function,
                      Borrower *borrower, uint64_t sp)
{
    Call *call = g_rc_box_new0(Call);

    call->function = function;
    call->borrower = borrower;
    call->sp = sp;
    call->clock = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    for (int i = 0; i < CALL_RESULT; i++) {
        call->operands[i] = argument(cpu, i);
    }
    convention->save_stack(cpu, call);
    proxy_claim(call);
    return call;
}

static void close_call(unsigned int i)
{
    if (open_calls[i].unmapping) {
        rules_forget(open_calls[i].unmapping);
    }
    g_rc_box_release(open_calls[i].call);
    memmove(&open_calls[i], &open_calls[i + 1],
            (--open_len - i) * sizeof(Open));
}

/* Returns whether the call was made to fail. */
static bool open_call(CPUState *cpu, const ObserverFunction *function,
                      uint64_t sp)
{
    char name[16] = {};
    Borrower *borrower;
    Open *open;

    /* A struct device begins with a pointer to its name. */
    cpu_memory_rw_debug(cpu, guest_word(cpu, argument(cpu, 0)), name,
                        sizeof(name) - 1, false);
    borrower = borrower_named(name);
    if (!borrower) {
        return false;
    }
    for (unsigned int i = 0; i < open_len; i++) {
        const Call *outer = open_calls[i].call;

        if (is_about_device(function) &&
            outer->function->role == function->role &&
            outer->borrower == borrower && outer->sp - sp < CALL_DEPTH) {
            return false;
        }
    }

    BQL_LOCK_GUARD();
    if (open_len == MAX_OPEN) {
        close_call(0);
    }
    open = &open_calls[open_len++];
    *open = (Open) { new_call(cpu, function, borrower, sp) };
    if (failure_made(cpu, open->call)) {
        close_call(open_len - 1);
        return true;
    }
    if (function->role == OBSERVER_ROLE_UNMAP ||
        function->role == OBSERVER_ROLE_UNLINK) {
        open->unmapping = rules_unmapping(cpu, open->call);
    }
    if (g_hash_table_add(returns, (void *)open->call->stack[0])) {
        retranslate(cpu, open->call->stack[0]);
    }
    return false;
}

static void returned(CPUState *cpu, unsigned int i)
{
    Call *call = open_calls[i].call;

    BQL_LOCK_GUARD();
    call->operands[CALL_RESULT] = guest_register(cpu, convention->result);
    honest_tell(cpu);
    if (call->function->role == OBSERVER_ROLE_MAP) {
        rules_mapped(cpu, call);
    } else if (call->function->role == OBSERVER_ROLE_UNBIND) {
        rules_unbound(cpu, call);
    } else if (is_about_device(call->function)) {
        honest_stopped(cpu, call);
    } else if (open_calls[i].unmapping) {
        rules_unmapped(cpu, call, open_calls[i].unmapping);
    }
    close_call(i);
}

/* The call of the API on whose behalf the CPU runs, or NULL */
static const Open *open_around(uint64_t sp)
{
    for (unsigned int i = open_len; i--;) {
        if (!is_about_device(open_calls[i].call->function) &&
            open_calls[i].call->sp - sp < CALL_DEPTH) {
            return &open_calls[i];
        }
    }
    return NULL;
}

static const Extent *extent_in(CPUState *cpu, uint64_t subject, uint64_t pages)
{
    return pages ? extent_of_pages(subject, pages) :
                   extent_of_object(cpu, subject);
}

static void freeing(CPUState *cpu, const ObserverFunction *function)
{
    uint64_t subject = argument(cpu, function->operand), pages = 0;
    const Open *open = NULL;
    WalkedTable *table;
    const Extent *lent;

    if (function->has_length) {
        pages = 1 << MIN((uint32_t)argument(cpu, function->length), MAX_ORDER);
        if (open_len) {
            open = open_around(guest_register(cpu, convention->stack_pointer));
        }
    }
    lent = extent_in(cpu, subject, pages);
    if (lent || (open && open->unmapping) ||
        (pages && tables_in_pages(subject, pages))) {
        uint64_t sp = guest_register(cpu, convention->stack_pointer);
        Call *call = new_call(cpu, function, NULL, sp);

        BQL_LOCK_GUARD();
        for (; lent; lent = extent_in(cpu, subject, pages)) {
            rules_freed(cpu, call, lent);
        }
        if (open && open->unmapping) {
            rules_freed_by(cpu, call, open->unmapping, subject, pages);
        }
        while ((table = tables_in_pages(subject, pages))) {
            tables_freed(cpu, call, table,
                         open && open->call->function->role == OBSERVER_ROLE_MAP);
        }
        g_rc_box_release(call);
    }
}

static void note_inside(Call *call, uint64_t pc)
{
    for (unsigned int i = 0; i < call->inside_len; i++) {
        if (call->inside[i] == pc) {
            return;
        }
    }
    if (call->inside_len < CALL_MAX_INSIDE) {
        call->inside[call->inside_len++] = pc;
    }
}

/* A map or an unmap passes dozens of hooks, so the latest ones are at hand. */
static const Hooked *hooked_at(uint64_t pc)
{
    static Hooked latest[1 << LATEST_BITS];
    Hooked *hooked = &latest[pc * 0x9e3779b97f4a7c15ULL >> (64 - LATEST_BITS)];

    if (hooked->pc != pc) {
        hooked->pc = pc;
        hooked->function = g_hash_table_lookup(functions, (void *)pc);
        hooked->entry = hooked->function ||
                        g_hash_table_contains(inner, (void *)pc);
    }
    return hooked;
}

/*
 * One function of the API may leave its work to another of its kind.  Any other
 * call on the same stack is an interrupt's, as when that interrupts a softirq.
 */
static bool works_for(const ObserverFunction *function, uint64_t sp,
                      const Call *outer)
{
    if (function == outer->function) {
        return sp == outer->sp; /* its first block runs again */
    }
    return function->role == outer->function->role &&
           function->family == outer->function->family;
}

static void fail_if_due(CPUState *cpu, uint64_t pc)
{
    const Open *open;

    if (failure_is_possible(pc)) {
        open = open_around(guest_register(cpu, convention->stack_pointer));
        if (failure_made_at(cpu, pc, open ? open->call : NULL)) {
            cpu_loop_exit_noexc(cpu);
        }
    }
}

static void reached(CPUState *cpu, uint64_t pc)
{
    const Hooked *hooked = hooked_at(pc);
    const ObserverFunction *function = hooked->function;
    uint64_t sp;

    if (function && function->role == OBSERVER_ROLE_FREE) {
        freeing(cpu, function);
        return;
    }
    fail_if_due(cpu, pc);
    if (!function && !open_len) {
        return;
    }
    sp = guest_register(cpu, convention->stack_pointer);
    for (unsigned int i = open_len; i--;) {
        Call *call = open_calls[i].call;

        if (sp == call->sp + convention->pushed && pc == call->stack[0]) {
            returned(cpu, i);
        } else if (hooked->entry && call->sp - sp < CALL_DEPTH &&
                   !is_about_device(call->function)) {
            note_inside(call, pc);
            if (function && works_for(function, sp, call)) {
                function = NULL;
            }
        }
    }
    if (function && open_call(cpu, function, sp)) {
        cpu_loop_exit_noexc(cpu);
    }
}

static bool wanted(uint64_t pc)
{
    return g_hash_table_contains(functions, (void *)pc) ||
           g_hash_table_contains(inner, (void *)pc) ||
           g_hash_table_contains(returns, (void *)pc);
}

void qmp_observer_fallible(uint64List *allocators, uint64List *registrars,
                           uint64List *mappers, ObserverRangeList *callers,
                           ObserverRangeList *wrappers, Error **errp)
{
    uint64List *lists[] = { allocators, registrars, mappers };

    if (runstate_is_running() || !returns) {
        error_setg(errp, "This needs a stopped guest that is followed");
        return;
    }
    failures_allow(allocators, registrars, mappers, callers, wrappers);
    for (int i = 0; i < ARRAY_SIZE(lists); i++) {
        for (uint64List *each = lists[i]; each; each = each->next) {
            g_hash_table_add(returns, (void *)each->value);
            retranslate(first_cpu, each->value);
        }
    }
}

static bool operands_exist(const ObserverFunction *function)
{
    const int operands[] = {
        function->operand, function->length, function->offset,
        function->direction, function->entries, function->memory,
        function->page + 1,
    };

    for (int i = 0; i < ARRAY_SIZE(operands); i++) {
        if (operands[i] > CALL_RESULT ||
            (operands[i] == CALL_RESULT &&
             function->role != OBSERVER_ROLE_MAP)) {
            return false;
        }
    }
    return true;
}

void qmp_observer_follow(ObserverBorrowerList *devices,
                         ObserverFunctionList *api, uint64List *others,
                         ObserverRangeList *image, bool has_page_size,
                         uint32_t page_size, Error **errp)
{
    static const CodeHook hook = { wanted, reached };

    if (runstate_is_running() || code_hook ||
        (qemu_tcg_mttcg_enabled() && CPU_NEXT(first_cpu))) {
        error_setg(errp, "This works once, in a stopped guest on one thread");
        return;
    }
    for (ObserverFunctionList *each = api; each; each = each->next) {
        if (!operands_exist(each->value)) {
            error_setg(errp, "A call has operands 0 to %d", CALL_RESULT);
            return;
        }
    }
    if (!observer_page_size(has_page_size, page_size, &loans_page, errp)) {
        return;
    }
    for (; devices; devices = devices->next) {
        Adversary *adv = adversary_find(devices->value->device, errp);

        if (!adv) {
            return;
        }
        borrower_add(devices->value->name, adv, !devices->value->bound);
    }
    rules_set_image(image);
    convention = guest_convention();
    functions = g_hash_table_new(NULL, NULL);
    inner = g_hash_table_new(NULL, NULL);
    returns = g_hash_table_new(NULL, NULL);
    for (; api; api = api->next) {
        g_hash_table_insert(functions, (void *)api->value->address,
                            QAPI_CLONE(ObserverFunction, api->value));
        retranslate(first_cpu, api->value->address);
    }
    for (; others; others = others->next) {
        g_hash_table_add(inner, (void *)others->value);
        retranslate(first_cpu, others->value);
    }
    code_hook = &hook;
}
