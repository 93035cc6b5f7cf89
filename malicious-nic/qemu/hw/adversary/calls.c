/*
 * Follows a guest's calls of Linux's DMA API, without stopping it
 *
 * A call is opened at its function's entry.  Its return address is then hooked
 * too, and the stack pointer tells which open call returns there.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/qapi-visit-adversary.h"
#include "accel/tcg/code-hook.h"
#include "exec/translation-block.h"
#include "hw/core/cpu.h"
#include "system/address-spaces.h"
#include "system/memory.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "adversary.h"
#include "loans.h"

#define STACK_SIZE (16 * KiB)
#define MAX_OPEN 32

static GHashTable *functions; /* by address */
static GHashTable *inner, *returns;
static GPtrArray *open_calls;

/* What was translated before it was hooked has to be translated again. */
static void retranslate(CPUState *cpu, uint64_t pc)
{
    TranslateForDebugResult found = {};
    hwaddr offset, len = 1;
    MemoryRegion *mr;

    RCU_READ_LOCK_GUARD();
    if (!cpu_translate_for_debug(cpu, pc, &found)) {
        return;
    }
    mr = address_space_translate(&address_space_memory, found.physaddr,
                                 &offset, &len, false, MEMTXATTRS_UNSPECIFIED);
    if (memory_region_is_ram(mr)) {
        offset += memory_region_get_ram_addr(mr);
        tb_invalidate_phys_range(NULL, offset, offset);
    }
}

static void open_call(CPUState *cpu, const ObserverFunction *function,
                      uint64_t sp)
{
    const Convention *convention = guest_convention();
    Call *call = g_rc_box_new0(Call);

    call->function = function;
    call->sp = sp;
    call->clock = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    for (int i = 0; i < CALL_RESULT; i++) {
        call->operands[i] = guest_register(cpu, convention->arguments[i]);
    }
    /* A struct device begins with a pointer to its name. */
    cpu_memory_rw_debug(cpu, guest_word(cpu, call->operands[0]), call->device,
                        sizeof(call->device) - 1, false);
    convention->save_stack(cpu, call);
    if (function->ends) {
        loans_note(cpu, call);
    }

    if (g_hash_table_add(returns, (void *)call->stack[0])) {
        retranslate(cpu, call->stack[0]);
    }
    if (open_calls->len == MAX_OPEN) {
        g_ptr_array_remove_index(open_calls, 0);
    }
    g_ptr_array_add(open_calls, call);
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

static void reached(CPUState *cpu, uint64_t pc)
{
    const Convention *convention = guest_convention();
    uint64_t sp = guest_register(cpu, convention->stack_pointer);
    const ObserverFunction *function;
    bool entry;

    QEMU_LOCK_GUARD(&calls_lock);
    function = g_hash_table_lookup(functions, (void *)pc);
    entry = function || g_hash_table_contains(inner, (void *)pc);
    for (unsigned int i = open_calls->len; i--;) {
        Call *call = g_ptr_array_index(open_calls, i);

        if (sp == call->sp + convention->pushed && pc == call->stack[0]) {
            call->operands[CALL_RESULT] = guest_register(cpu,
                                                         convention->result);
            if (!call->function->ends) {
                loans_note(cpu, call);
            }
            g_ptr_array_remove_index(open_calls, i);
        } else if (entry && call->sp - sp < STACK_SIZE) {
            note_inside(call, pc);
            if (sp == call->sp) { /* it has jumped here, and is the same call */
                function = NULL;
            }
        }
    }
    if (function) {
        open_call(cpu, function, sp);
    }
}

static bool wanted(uint64_t pc)
{
    QEMU_LOCK_GUARD(&calls_lock);
    return g_hash_table_contains(functions, (void *)pc) ||
           g_hash_table_contains(inner, (void *)pc) ||
           g_hash_table_contains(returns, (void *)pc);
}

static bool operands_exist(const ObserverFunction *function)
{
    return MAX(MAX(function->operand, function->length),
               MAX(function->offset, function->direction)) <= CALL_RESULT;
}

void qmp_observer_follow(ObserverFunctionList *api, uint64List *others,
                         bool has_page_size, uint32_t page_size, Error **errp)
{
    static const CodeHook hook = { wanted, reached };

    if (!tcg_enabled() || runstate_is_running() || code_hook) {
        error_setg(errp, "This works once, in a stopped guest under TCG");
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

    functions = g_hash_table_new(NULL, NULL);
    inner = g_hash_table_new(NULL, NULL);
    returns = g_hash_table_new(NULL, NULL);
    open_calls = g_ptr_array_new_with_free_func(g_rc_box_release);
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
