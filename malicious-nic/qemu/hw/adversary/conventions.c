/*
 * How a call looks in a Linux kernel, on each architecture
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/target-info.h"
#include "qemu/units.h"
#include "exec/gdbstub.h"
#include "hw/core/cpu.h"
#include "loans.h"

#define X86_KERNEL_TEXT 0xffffffff80000000ULL
#define X86_STACK_SEARCHED (3 * KiB)
enum { X86_CALL = 0xe8, X86_GROUP5 = 0xff, X86_GROUP5_CALL = 2 };

enum { ARM64_FP = 29, ARM64_LR = 30 };
#define ARM64_BL 0x94000000
#define ARM64_BL_MASK 0xfc000000
#define ARM64_BLR 0xd63f0000
#define ARM64_BLR_MASK 0xfffffc1f

uint64_t guest_word(CPUState *cpu, uint64_t address)
{
    uint64_t word;

    return cpu_memory_rw_debug(cpu, address, &word, sizeof(word), false) ?
           0 : le64_to_cpu(word);
}

uint64_t guest_register(CPUState *cpu, int number)
{
    g_autoptr(GByteArray) value = g_byte_array_new();

    return gdb_read_register(cpu, value, number) == 8 ?
           ldq_le_p(value->data) : 0;
}

/*
 * There may be no frame pointers, so this takes every word that points into
 * code.  The stack's last page is followed by a hole, so it is read page by
 * page.
 */
static void x86_save_stack(CPUState *cpu, Call *call)
{
    uint64_t words[X86_STACK_SEARCHED / 8] = {};
    size_t first = MIN(sizeof(words), 4 * KiB - call->sp % (4 * KiB));

    cpu_memory_rw_debug(cpu, call->sp, words, first, false);
    cpu_memory_rw_debug(cpu, call->sp + first, (uint8_t *)words + first,
                        sizeof(words) - first, false);
    for (int i = 0; i < ARRAY_SIZE(words); i++) {
        uint64_t word = le64_to_cpu(words[i]);

        if (word >= X86_KERNEL_TEXT && call->stack_len < CALL_MAX_STACK) {
            call->stack[call->stack_len++] = word;
        }
    }
}

static bool x86_follows_call(ObserverFrame *frame)
{
    uint8_t code[7] = {}, *after = code + sizeof(code);
    bool is_call = false;

    cpu_memory_rw_debug(first_cpu, frame->address - sizeof(code), code,
                        sizeof(code), false);
    for (int size = 2; size <= sizeof(code); size++) {
        is_call |= after[-size] == X86_GROUP5 &&
                   extract8(after[1 - size], 3, 3) == X86_GROUP5_CALL;
    }
    if (after[-5] == X86_CALL) {
        frame->has_target = is_call = true;
        frame->target = frame->address + (int32_t)ldl_le_p(after - 4);
    }
    return is_call;
}

/* Linux always keeps a chain of records: the next one, and a return address. */
static void arm64_save_stack(CPUState *cpu, Call *call)
{
    uint64_t record = guest_register(cpu, ARM64_FP);

    call->stack[call->stack_len++] = guest_register(cpu, ARM64_LR);
    while (record && call->stack_len < CALL_MAX_STACK) {
        call->stack[call->stack_len++] = guest_word(cpu, record + 8);
        record = guest_word(cpu, record);
    }
}

static bool arm64_follows_call(ObserverFrame *frame)
{
    uint32_t insn = guest_word(first_cpu, frame->address - 4);

    return (insn & ARM64_BL_MASK) == ARM64_BL ||
           (insn & ARM64_BLR_MASK) == ARM64_BLR;
}

const Convention *guest_convention(void)
{
    static const Convention x86_64 = {
        .arguments = { 5, 4, 3, 2, 8, 9 },
        .result = 0,
        .stack_pointer = 7,
        .pushed = 8,
        .save_stack = x86_save_stack,
        .follows_call = x86_follows_call,
    };
    static const Convention arm64 = {
        .arguments = { 0, 1, 2, 3, 4, 5 },
        .result = 0,
        .stack_pointer = 31,
        .pushed = 0,
        .save_stack = arm64_save_stack,
        .follows_call = arm64_follows_call,
    };

    return target_aarch64() ? &arm64 : &x86_64;
}
