/*
 * Makes a map or an allocation fail, as it would if memory had run out
 *
 * This sets the stage for a driver's error paths, and is no power of the
 * device's.  The call returns at once, so it has nothing to undo.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/qapi-visit-adversary.h"
#include "hw/core/cpu.h"
#include "loans.h"

#define LINUX_ENOMEM 12
#define LINUX_GFP_NEVER_FAILS 0x8400 /* __GFP_NOFAIL, __GFP_DIRECT_RECLAIM */
#define GFP_ARGUMENTS 3 /* the flags are among an allocator's first so many */

enum { ALLOCATOR = 1, REGISTRAR, MAPPER };

static GHashTable *fallible; /* by entry, what sort of function it is */
static ObserverRangeList *allocating_code, *wrapping_code;

static struct {
    Borrower *borrower; /* until one of its calls has failed */
    uint32_t first, last;
    ObserverFailureList *spared;
    GHashTable *counts; /* of the calls so far, by the place that made them */
    uint32_t inside;    /* the calls of a mapper since the latest map began */
    uint64_t began_at;  /* the I/O address of the first of them */
    ObserverFailureList *made;
} plan;

static void allow(const uint64List *entries, int sort)
{
    for (; entries; entries = entries->next) {
        g_hash_table_insert(fallible, (void *)entries->value,
                            GINT_TO_POINTER(sort));
    }
}

void failures_allow(const uint64List *allocators, const uint64List *registrars,
                    const uint64List *mappers,
                    const ObserverRangeList *callers,
                    const ObserverRangeList *wrappers)
{
    fallible = fallible ?: g_hash_table_new(NULL, NULL);
    g_hash_table_remove_all(fallible);
    allow(allocators, ALLOCATOR);
    allow(registrars, REGISTRAR);
    allow(mappers, MAPPER);
    qapi_free_ObserverRangeList(allocating_code);
    allocating_code = QAPI_CLONE(ObserverRangeList, callers);
    qapi_free_ObserverRangeList(wrapping_code);
    wrapping_code = QAPI_CLONE(ObserverRangeList, wrappers);
}

ObserverFailureList *qmp_observer_fail(const char *name, uint32_t first,
                                       uint32_t last,
                                       ObserverFailureList *spared,
                                       Error **errp)
{
    Borrower *borrower = borrower_named(name);

    if (!borrower) {
        error_setg(errp, "'%s' is not followed", name);
        return NULL;
    }
    qapi_free_ObserverFailureList(plan.spared);
    g_clear_pointer(&plan.counts, g_hash_table_unref);
    qatomic_set(&plan.borrower, last ? borrower : NULL);
    plan.first = first;
    plan.last = last;
    plan.spared = QAPI_CLONE(ObserverFailureList, spared);
    plan.counts = g_hash_table_new(NULL, NULL);
    return g_steal_pointer(&plan.made);
}

/* A call that ends its function returns to just past that. */
static bool is_in(const ObserverRangeList *code, uint64_t site)
{
    for (; code; code = code->next) {
        if (code->value->first < site && site - 1 <= code->value->last) {
            return true;
        }
    }
    return false;
}

static uint64_t site_of(const Call *call)
{
    unsigned int i = 0;

    while (i + 1 < call->stack_len && is_in(wrapping_code, call->stack[i])) {
        i++;
    }
    return call->stack[i];
}

static ObserverFailure next_like(const Call *call)
{
    uint64_t site = site_of(call);
    uintptr_t nth = (uintptr_t)g_hash_table_lookup(plan.counts, (void *)site);

    nth++;
    g_hash_table_insert(plan.counts, (void *)site, (void *)nth);
    return (ObserverFailure) { .site = site, .nth = nth };
}

static bool is_due(ObserverFailure failure)
{
    uint32_t place = failure.inside ?: failure.nth;

    if (place < plan.first || place > plan.last) {
        return false;
    }
    for (ObserverFailureList *each = plan.spared; each; each = each->next) {
        if (each->value->site == failure.site &&
            each->value->nth == failure.nth &&
            each->value->inside == failure.inside) {
            return false;
        }
    }
    return true;
}

/* The CPU is at the entry of @call. */
static bool fail(CPUState *cpu, const Call *call, ObserverFailure failure,
                 int64_t result)
{
    const Convention *convention = guest_convention();

    if (!is_due(failure)) {
        return false;
    }
    qatomic_set(&plan.borrower, NULL);
    QAPI_LIST_PREPEND(plan.made, g_memdup2(&failure, sizeof(failure)));
    guest_set_register(cpu, convention->result, result);
    guest_set_register(cpu, convention->stack_pointer,
                       call->sp + convention->pushed);
    cpu_set_pc(cpu, call->stack[0]);
    return true;
}

bool failure_made(CPUState *cpu, const Call *call)
{
    static const int64_t results[OBSERVER_RESULT__MAX] = {
        [OBSERVER_RESULT_ERROR] = -LINUX_ENOMEM,
        [OBSERVER_RESULT_ADDRESS] = -1,
    };

    if (call->borrower != plan.borrower ||
        call->function->role != OBSERVER_ROLE_MAP) {
        return false;
    }
    plan.inside = 0;
    return fail(cpu, call, next_like(call), results[call->function->result]);
}

bool failure_is_possible(uint64_t pc)
{
    return qatomic_read(&plan.borrower) && fallible &&
           g_hash_table_contains(fallible, (void *)pc);
}

/* Where the flags are depends on the config.  A size may spare a call too. */
static bool may_not_fail(CPUState *cpu)
{
    for (int i = 0; i < GFP_ARGUMENTS; i++) {
        uint64_t value = guest_register(cpu, guest_convention()->arguments[i]);

        if (value <= UINT32_MAX &&
            (value & LINUX_GFP_NEVER_FAILS) == LINUX_GFP_NEVER_FAILS) {
            return true;
        }
    }
    return false;
}

static bool fail_halfway(CPUState *cpu, const Call *mapper, Call *map)
{
    ObserverFailure failure = { .site = site_of(map), .inside = ++plan.inside };

    if (plan.inside == 1) {
        plan.began_at = guest_register(cpu, guest_convention()->arguments[1]);
    }
    if (!fail(cpu, mapper, failure, -LINUX_ENOMEM)) {
        return false;
    }
    map->partly_mapped = failure.inside > 1 ? plan.began_at : 0;
    return true;
}

bool failure_made_at(CPUState *cpu, uint64_t pc, Call *around)
{
    const Convention *convention = guest_convention();
    Call call = { .sp = guest_register(cpu, convention->stack_pointer) };
    int sort = GPOINTER_TO_INT(g_hash_table_lookup(fallible, (void *)pc));

    convention->save_stack(cpu, &call);

    BQL_LOCK_GUARD();
    if (!plan.borrower) {
        return false;
    }
    if (sort == MAPPER) {
        return around && around->borrower == plan.borrower &&
               around->function->role == OBSERVER_ROLE_MAP &&
               fail_halfway(cpu, &call, around);
    }
    return is_in(allocating_code, call.stack[0]) &&
           (sort == REGISTRAR || !may_not_fail(cpu)) &&
           fail(cpu, &call, next_like(&call),
                sort == REGISTRAR ? -LINUX_ENOMEM : 0);
}
