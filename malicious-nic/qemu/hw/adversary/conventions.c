/*
 * How a call looks in a Linux kernel, on each architecture
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/target-info.h"
#include "qemu/units.h"
#include "exec/gdbstub.h"
#include "exec/translation-block.h"
#include "hw/core/cpu.h"
#include "system/address-spaces.h"
#include "system/memory.h"
#include "loans.h"

#define X86_KERNEL_TEXT 0xffffffff80000000ULL
#define X86_STACK_SEARCHED (3 * KiB)
enum { X86_RCX = 2, X86_RSI = 4, X86_RDI };
enum { X86_CALL = 0xe8, X86_JUMP, X86_GROUP5 = 0xff, X86_GROUP5_CALL = 2 };

enum { ARM64_FP = 29, ARM64_LR = 30 };
#define ARM64_BL 0x94000000
#define ARM64_BL_MASK 0xfc000000
#define ARM64_LINKS 0x80000000 /* tells BL from B */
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
    static __thread GByteArray *value;

    value = g_byte_array_set_size(value ?: g_byte_array_new(), 0);
    return gdb_read_register(cpu, value, number) == 8 ?
           ldq_le_p(value->data) : 0;
}

void guest_set_register(CPUState *cpu, int number, uint64_t value)
{
    value = cpu_to_le64(value);
    gdb_write_register(cpu, (uint8_t *)&value, number);
}

void retranslate(CPUState *cpu, uint64_t pc)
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

bool guest_kernel_address(CPUState *cpu, uint64_t word, uint64_t *physical)
{
    uint64_t bits = guest_convention()->kernel_bits;
    TranslateForDebugResult found = {};

    if ((word & bits) != bits || !cpu_translate_for_debug(cpu, word, &found)) {
        return false;
    }
    *physical = found.physaddr;
    return true;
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

static bool x86_follows_call(CPUState *cpu, ObserverFrame *frame)
{
    uint8_t code[7] = {}, *after = code + sizeof(code);
    bool is_call = false;

    cpu_memory_rw_debug(cpu, frame->address - sizeof(code), code,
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

static uint64_t x86_jump_target(const uint8_t *code, uint64_t address)
{
    return *code == X86_CALL || *code == X86_JUMP ?
           address + 5 + (int32_t)ldl_le_p(code + 1) : 0;
}

/* rep movs, which a compiler may put in place of memcpy() */
static bool x86_is_copy(CPUState *cpu, uint64_t pc, Copy *left)
{
    uint64_t code = guest_word(cpu, pc);
    int unit = (uint16_t)code == 0xa4f3 ? 1 : (uint16_t)code == 0xa5f3 ? 4 :
               extract64(code, 0, 24) == 0xa548f3 ? 8 : 0;

    if (unit) {
        *left = (Copy) {
            guest_register(cpu, X86_RDI), guest_register(cpu, X86_RSI),
            guest_register(cpu, X86_RCX) * unit,
        };
    }
    return unit;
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

static bool arm64_follows_call(CPUState *cpu, ObserverFrame *frame)
{
    uint32_t insn = guest_word(cpu, frame->address - 4);

    return (insn & ARM64_BL_MASK) == ARM64_BL ||
           (insn & ARM64_BLR_MASK) == ARM64_BLR;
}

static uint64_t arm64_jump_target(const uint8_t *code, uint64_t address)
{
    uint32_t insn = ldl_le_p(code);

    return ((insn | ARM64_LINKS) & ARM64_BL_MASK) == ARM64_BL ?
           address + 4 * sextract64(insn, 0, 26) : 0;
}

const Convention *guest_convention(void)
{
    static const Convention x86_64 = {
        .arguments = { 5, 4, 3, 2, 8, 9 },
        .result = 0,
        .stack_pointer = 7,
        .registers = 16,
        .pushed = 8,
        .step = 1,
        .kernel_bits = MAKE_64BIT_MASK(47, 17),
        .jump_target = x86_jump_target,
        .is_copy = x86_is_copy,
        .save_stack = x86_save_stack,
        .follows_call = x86_follows_call,
    };
    static const Convention arm64 = {
        .arguments = { 0, 1, 2, 3, 4, 5 },
        .result = 0,
        .stack_pointer = 31,
        .registers = 32,
        .pushed = 0,
        .link = ARM64_LR,
        .step = 4,
        .kernel_bits = MAKE_64BIT_MASK(48, 8), /* below KASAN's tag */
        .jump_target = arm64_jump_target,
        .save_stack = arm64_save_stack,
        .follows_call = arm64_follows_call,
    };

    return target_aarch64() ? &arm64 : &x86_64;
}
