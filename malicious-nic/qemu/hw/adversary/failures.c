/*
 * Makes a call of the DMA API fail, as it would if memory had run out
 *
 * This sets the stage for a driver's error paths, and is no power of the
 * device's.  The call returns at once, so it has nothing to undo.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/qapi-visit-adversary.h"
#include "hw/core/cpu.h"
#include "loans.h"

#define LINUX_ENOMEM 12

static struct {
    Borrower *borrower; /* until one of its calls has failed */
    uint8_t depth;
    ObserverFailureList *spared;
    GHashTable *counts; /* of the calls so far, by the place that made them */
    ObserverFailureList *made;
} plan;

ObserverFailureList *qmp_observer_fail(const char *name, uint8_t depth,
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
    plan.borrower = depth ? borrower : NULL;
    plan.depth = depth;
    plan.spared = QAPI_CLONE(ObserverFailureList, spared);
    plan.counts = g_hash_table_new(NULL, NULL);
    return g_steal_pointer(&plan.made);
}

static bool is_due(ObserverFailure *failure)
{
    void *key = (void *)failure->site;
    uintptr_t count = (uintptr_t)g_hash_table_lookup(plan.counts, key) + 1;

    g_hash_table_insert(plan.counts, key, (void *)count);
    for (ObserverFailureList *each = plan.spared; each; each = each->next) {
        if (each->value->site == failure->site && each->value->nth == count) {
            return false;
        }
    }
    failure->nth = count;
    return count <= plan.depth;
}

bool failure_made(CPUState *cpu, const Call *call)
{
    static const int64_t results[OBSERVER_RESULT__MAX] = {
        [OBSERVER_RESULT_ERROR] = -LINUX_ENOMEM,
        [OBSERVER_RESULT_ADDRESS] = -1,
    };
    const Convention *convention = guest_convention();
    ObserverFailure failure = { .site = call->stack[0] };

    if (call->borrower != plan.borrower ||
        call->function->role != OBSERVER_ROLE_MAP || !is_due(&failure)) {
        return false;
    }
    plan.borrower = NULL;
    QAPI_LIST_PREPEND(plan.made, g_memdup2(&failure, sizeof(failure)));
    guest_set_register(cpu, convention->result,
                       results[call->function->result]);
    guest_set_register(cpu, convention->stack_pointer,
                       call->sp + convention->pushed);
    cpu_set_pc(cpu, failure.site);
    return true;
}
