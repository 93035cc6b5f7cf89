/*
 * Tells on whose behalf an x86-64 kernel runs, without debug information
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "audit.h"

#define OPCODE_RET 0xc3
#define OPCODE_CALL 0xe8
#define KERNEL_TEXT 0xffffffff80000000ULL
#define STACK_BYTES (16 * 1024)
#define SAVED_REGISTERS 10 /* the most that a helper pushes */

typedef struct Counters {
    uint64_t calls;
    uint64_t open;
} Counters;

enum { CALL_ALLOC, CALL_MAP, CALL_UNMAP };

/* A call of the DMA API that has not returned */
typedef struct Call {
    int kind;
    uint64_t sp, caller;
    /* What is left to map, counted from the start of the next page */
    uint64_t first, end;
    uint64_t size, handle; /* of an allocation, and where its address goes */
} Call;

static struct qemu_plugin_scoreboard *board;
static struct qemu_plugin_register *rax, *rsp, *rsi, *rdx, *rcx;
static GByteArray *scratch;
static GArray *open_calls;
static uint64_t last_mapper;
static void (*on_unmapped)(void);
static ShareFunc *on_share;

#define COUNTER(name) \
    qemu_plugin_scoreboard_u64_in_struct(board, Counters, name)

static uint64_t value_of(struct qemu_plugin_register *reg)
{
    g_byte_array_set_size(scratch, 0);
    qemu_plugin_read_register(reg, scratch);
    return *(uint64_t *)scratch->data;
}

static uint64_t word_at(uint64_t address)
{
    return qemu_plugin_read_memory_vaddr(address, scratch, 8) ?
           *(uint64_t *)scratch->data : 0;
}

/* The outermost.  An interrupt, or another task, is on another stack. */
static Call *open_call(int kind)
{
    for (unsigned int i = 0; i < open_calls->len; i++) {
        Call *call = &g_array_index(open_calls, Call, i);

        if (call->kind == kind && call->sp - value_of(rsp) < STACK_BYTES) {
            return call;
        }
    }
    return NULL;
}

static void enter(unsigned int cpu, Call call)
{
    call.sp = value_of(rsp);
    call.caller = word_at(call.sp) - 1;
    g_array_append_val(open_calls, call);
    qemu_plugin_u64_set(COUNTER(open), cpu, open_calls->len);
}

static void entered(unsigned int cpu, void *kind)
{
    enter(cpu, (Call) {
        (uintptr_t)kind, .size = value_of(rsi), .handle = value_of(rdx)
    });
}

static void entered_free(unsigned int cpu, void *unused)
{
    if (value_of(rdx)) {
        on_share(value_of(rcx), value_of(rsi), false);
    }
}

static void entered_map(unsigned int cpu, void *pc)
{
    Call call = { CALL_MAP };

    if (entries_have(shared->map_page, (uintptr_t)pc)) {
        call.first = value_of(rdx) % PAGE_BYTES;
        call.end = call.first + value_of(rcx);
    } else if (entries_have(shared->map_phys, (uintptr_t)pc)) {
        call.first = value_of(rsi) % PAGE_BYTES;
        call.end = call.first + value_of(rdx);
    }
    enter(cpu, call);
    last_mapper = word_at(value_of(rsp)) - 1;
}

static void returning(unsigned int cpu, void *unused)
{
    uint64_t sp = value_of(rsp);
    bool unmapped = false, unmapping = false;

    for (unsigned int i = open_calls->len; i--;) {
        Call *call = &g_array_index(open_calls, Call, i);

        if (call->sp == sp) {
            if (call->kind == CALL_ALLOC && shared->pool && value_of(rax)) {
                on_share(word_at(call->handle), call->size, true);
            }
            unmapped |= call->kind == CALL_UNMAP;
            g_array_remove_index(open_calls, i);
        } else {
            unmapping |= call->kind == CALL_UNMAP;
        }
    }
    qemu_plugin_u64_set(COUNTER(open), cpu, open_calls->len);
    if (unmapped && !unmapping) {
        on_unmapped();
    }
}

bool callers_allocating_coherent(void)
{
    return open_call(CALL_ALLOC);
}

/*
 * Fill in the buffer's part of the page that is being mapped, and return who
 * asked for that.  Linux maps a buffer's pages in order.
 */
uint64_t callers_lending(Loan *loan)
{
    Call *call = open_call(CALL_MAP);

    if (!call) {
        return 0;
    }
    loan->first = call->first;
    loan->end = MIN(call->end, PAGE_BYTES);
    call->first = 0;
    call->end -= loan->end;
    return call->caller;
}

uint64_t callers_of_last_map(void)
{
    return last_mapper;
}

uint64_t callers_calls_so_far(void)
{
    return qemu_plugin_u64_get(COUNTER(calls), 0);
}

/* A helper calls nothing, so its return address is high on the stack. */
uint64_t callers_of_helper(void)
{
    uint64_t sp = value_of(rsp);

    for (int i = 0; i <= SAVED_REGISTERS; i++) {
        uint64_t address = word_at(sp + 8 * i);

        if (address >= KERNEL_TEXT &&
            (uint8_t)word_at(address - 5) == OPCODE_CALL) {
            return address - 1;
        }
    }
    return 0;
}

void callers_instrument(struct qemu_plugin_insn *insn, uint8_t opcode)
{
    uint64_t pc = qemu_plugin_insn_vaddr(insn);

    if (entries_have(shared->alloc, pc)) {
        qemu_plugin_register_vcpu_insn_exec_cb(
            insn, entered, QEMU_PLUGIN_CB_R_REGS, (void *)CALL_ALLOC);
    }
    if (shared->pool && entries_have(shared->free, pc)) {
        qemu_plugin_register_vcpu_insn_exec_cb(
            insn, entered_free, QEMU_PLUGIN_CB_R_REGS, NULL);
    }
    if (entries_have(shared->unmap, pc)) {
        qemu_plugin_register_vcpu_insn_exec_cb(
            insn, entered, QEMU_PLUGIN_CB_R_REGS, (void *)CALL_UNMAP);
    }
    if (entries_have(shared->map, pc)) {
        qemu_plugin_register_vcpu_insn_exec_cb(
            insn, entered_map, QEMU_PLUGIN_CB_R_REGS, (void *)pc);
    }
    if (opcode == OPCODE_RET) {
        qemu_plugin_register_vcpu_insn_exec_cond_cb(
            insn, returning, QEMU_PLUGIN_CB_R_REGS, QEMU_PLUGIN_COND_NE,
            COUNTER(open), 0, NULL);
    }
    /* A helper may also be reached by a jump, but then one has returned. */
    if (opcode == OPCODE_CALL || opcode == OPCODE_RET) {
        qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
            insn, QEMU_PLUGIN_INLINE_ADD_U64, COUNTER(calls), 1);
    }
}

void callers_start(void (*unmap_returned)(void), ShareFunc *share)
{
    g_autoptr(GArray) registers = qemu_plugin_get_registers();

    for (unsigned int i = 0; i < registers->len; i++) {
        qemu_plugin_reg_descriptor *found =
            &g_array_index(registers, qemu_plugin_reg_descriptor, i);

        if (g_str_equal(found->name, "rsp")) {
            rsp = found->handle;
        } else if (g_str_equal(found->name, "rax")) {
            rax = found->handle;
        } else if (g_str_equal(found->name, "rsi")) {
            rsi = found->handle;
        } else if (g_str_equal(found->name, "rdx")) {
            rdx = found->handle;
        } else if (g_str_equal(found->name, "rcx")) {
            rcx = found->handle;
        }
    }
    on_unmapped = unmap_returned;
    on_share = share;
    board = qemu_plugin_scoreboard_new(sizeof(Counters));
    scratch = g_byte_array_new();
    open_calls = g_array_new(false, false, sizeof(Call));
}
