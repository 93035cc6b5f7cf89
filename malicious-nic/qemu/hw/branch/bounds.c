/*
 * Finds the accesses that a false value sends out of their object
 *
 * Without a sanitizer, a kernel notices few of them, and those by luck.  So the
 * allocators are followed here.  A copy has to stay within its object.  And if
 * an instruction uses another address for a false value than for the true one,
 * both have to be in one object.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/host-utils.h"
#include "qemu/interval-tree.h"
#include "qemu/units.h"
#include "qapi/clone-visitor.h"
#include "qapi/qapi-visit-branch.h"
#include "qapi/util.h"
#include "accel/tcg/cpu-loop.h"
#include "hw/core/cpu.h"
#include "branch.h"

#define MAX_OPEN 16
#define MAX_STRAYS 16
#define MAX_OBJECT (1 * GiB)

/* A call of an allocator that has not returned */
typedef struct Open {
    uint64_t sp, returns_to, size;
} Open;

static const Convention *convention;
static GHashTable *functions, *returns;
static IntervalTreeRoot objects;
static Open open_calls[MAX_OPEN];
static unsigned int opened;

void bounds_begin(CPUState *cpu, BranchFunctionList *list)
{
    convention = guest_convention();
    functions = g_hash_table_new(NULL, NULL);
    returns = g_hash_table_new(NULL, NULL);
    for (; list; list = list->next) {
        g_hash_table_insert(functions, (void *)list->value->address,
                            QAPI_CLONE(BranchFunction, list->value));
        retranslate(cpu, list->value->address);
    }
}

bool bounds_hooks(uint64_t pc)
{
    return g_hash_table_contains(functions, (void *)pc) ||
           g_hash_table_contains(returns, (void *)pc);
}

static uint64_t argument(CPUState *cpu, int number)
{
    return guest_register(cpu, convention->arguments[number]);
}

/* At a function's entry */
static uint64_t return_address(CPUState *cpu)
{
    return convention->pushed ?
           guest_word(cpu, guest_register(cpu, convention->stack_pointer)) :
           guest_register(cpu, convention->link);
}

ObserverFrameList *bounds_stack(CPUState *cpu)
{
    const ObserverFunction none = {};
    Call call = { &none, .sp = guest_register(cpu, convention->stack_pointer) };
    g_autoptr(ObserverCall) described = NULL;

    convention->save_stack(cpu, &call);
    described = call_describe(cpu, &call);
    return g_steal_pointer(&described->stack);
}

static BranchStray *add_stray(CPUState *cpu, uint64_t pc, uint64_t size,
                              int64_t offset)
{
    BranchStray stray = { pc, size, offset };
    BranchStrayList **tail = &outcome.strays;

    for (int i = 0; *tail; tail = &(*tail)->next) {
        if ((*tail)->value->pc == pc || ++i == MAX_STRAYS) {
            return NULL;
        }
    }
    stray.stack = bounds_stack(cpu);
    *tail = g_new0(BranchStrayList, 1);
    (*tail)->value = g_memdup2(&stray, sizeof(stray));
    return (*tail)->value;
}

static IntervalTreeNode *object_at(vaddr address)
{
    return interval_tree_iter_first(&objects, address, address);
}

static void end_objects(vaddr first, vaddr last)
{
    IntervalTreeNode *object;

    while ((object = interval_tree_iter_first(&objects, first, last))) {
        interval_tree_remove(object, &objects);
        g_free(object);
    }
}

static void allocated(CPUState *cpu, vaddr address, uint64_t size)
{
    IntervalTreeNode *object;
    uint64_t physical;

    if ((int64_t)address < 0 && size && size <= MAX_OBJECT &&
        address + size > address) {
        object = g_new0(IntervalTreeNode, 1);
        object->start = address;
        object->last = address + size - 1;
        end_objects(object->start, object->last);
        interval_tree_insert(object, &objects);
        if (guest_kernel_address(cpu, address, &physical)) {
            buffers_replace(physical,
                            MIN(size, BRANCH_PAGE - physical % BRANCH_PAGE));
        }
    }
}

/* Code that has asked for ksize() may use what the allocator rounded up. */
static void check_copy(CPUState *cpu, uint64_t pc, vaddr address,
                       uint64_t length)
{
    IntervalTreeNode *object = object_at(address);
    uint64_t size = object ? object->last - object->start + 1 : 0;

    if (object && length > pow2ceil(size) - (address - object->start)) {
        add_stray(cpu, pc, size, address + length - object->start);
    }
}

bool bounds_copying(CPUState *cpu, uint64_t pc, Copy copy)
{
    uint64_t length = MIN(copy.length, MAX_OBJECT), from, to;
    bool has_from = length && guest_kernel_address(cpu, copy.source, &from);
    bool has_to = length && guest_kernel_address(cpu, copy.target, &to);
    Written *buffer = has_from ? buffers_overrun(from, length, pc) : NULL;
    bool changed;

    check_copy(cpu, pc, copy.source, copy.length);
    check_copy(cpu, pc, copy.target, copy.length);
    if (buffer) {
        add_stray(cpu, pc, buffer->end - buffer->start,
                  from + length - buffer->start);
    }
    changed = has_to && buffers_replace(to, length);
    return (has_from && has_to && buffers_copy(to, from, length)) || changed;
}

static void returning(CPUState *cpu, uint64_t pc)
{
    uint64_t sp = guest_register(cpu, convention->stack_pointer);

    for (int i = 0; i < MAX_OPEN; i++) {
        Open *open = &open_calls[i];

        if (open->returns_to == pc && open->sp + convention->pushed == sp) {
            allocated(cpu, guest_register(cpu, convention->result), open->size);
            open->returns_to = 0;
        }
    }
}

static void allocating(CPUState *cpu, const BranchFunction *function)
{
    Open open = {
        guest_register(cpu, convention->stack_pointer),
        return_address(cpu), argument(cpu, function->allocates),
    };

    /* One allocator may jump to another, and it is the first that was asked. */
    for (int i = 0; i < MAX_OPEN; i++) {
        if (open_calls[i].returns_to == open.returns_to &&
            open_calls[i].sp == open.sp) {
            return;
        }
    }
    open_calls[opened++ % MAX_OPEN] = open;
    if (g_hash_table_add(returns, (void *)open.returns_to)) {
        retranslate(cpu, open.returns_to);
    }
}

static G_NORETURN void return_at_once(CPUState *cpu, uint64_t result)
{
    uint64_t sp = guest_register(cpu, convention->stack_pointer);

    cpu_set_pc(cpu, return_address(cpu));
    guest_set_register(cpu, convention->result, result);
    guest_set_register(cpu, convention->stack_pointer, sp + convention->pushed);
    cpu_loop_exit_noexc(cpu);
}

bool bounds_reached(CPUState *cpu, uint64_t pc)
{
    const BranchFunction *function = g_hash_table_lookup(functions, (void *)pc);

    if (!function) {
        if (g_hash_table_contains(returns, (void *)pc)) {
            returning(cpu, pc);
        }
        return false;
    }
    if (function->has_returns) {
        return_at_once(cpu, function->returns);
    }
    if (function->has_frees) {
        vaddr address = argument(cpu, function->frees);

        end_objects(address, address);
    }
    if (function->has_allocates) {
        allocating(cpu, function);
    }
    return function->has_length &&
           bounds_copying(cpu, return_address(cpu) - 1, (Copy) {
               function->has_target ? argument(cpu, function->target) : 0,
               function->has_source ? argument(cpu, function->source) : 0,
               argument(cpu, function->length),
           });
}

void bounds_moved(CPUState *cpu, uint64_t pc, vaddr address,
                  const WatchedAccess *truth)
{
    IntervalTreeNode *object = object_at(truth->address);
    Written *buffer = buffers_at(truth->physical, 1);
    BranchStray *stray;
    uint64_t size;
    vaddr start;

    if (object) {
        start = object->start;
        size = object->last - start + 1;
    } else if (buffer && buffer->end) {
        start = truth->address - (truth->physical - buffer->start);
        size = buffer->end - buffer->start;
    } else {
        return;
    }
    stray = address - start < size ? NULL :
                                     add_stray(cpu, pc, size, address - start);
    if (stray) {
        stray->has_true_offset = true;
        stray->true_offset = truth->address - start;
    }
}
