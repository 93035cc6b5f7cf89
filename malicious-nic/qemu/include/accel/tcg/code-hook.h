/*
 * Calls a function whenever the guest jumps to, or returns to, chosen code
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef ACCEL_TCG_CODE_HOOK_H
#define ACCEL_TCG_CODE_HOOK_H

typedef struct CodeHook {
    /* Asked once for each translation block, with its first address */
    bool (*wanted)(uint64_t pc);
    /*
     * Called before that block runs.  It may read registers and memory.  If it
     * writes registers, it has to leave by cpu_loop_exit_noexc().
     */
    void (*reached)(CPUState *cpu, uint64_t pc);
} CodeHook;

extern const CodeHook *code_hook;

#define CODE_HOOK_START 16

/* Told of each block that is translated, with up to so many of its bytes */
extern void (*code_translated)(uint64_t pc, uint16_t size,
                               const uint8_t *start);

#endif
