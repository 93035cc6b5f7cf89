/*
 * The guest's calls of Linux's DMA API, and the loans that they make
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_ADVERSARY_LOANS_H
#define HW_ADVERSARY_LOANS_H

#include "qapi/qapi-types-adversary.h"

#define CALL_RESULT 6 /* the operand after the arguments */
#define CALL_MAX_STACK 64
#define CALL_MAX_INSIDE 48

/* Counted with g_rc_box_acquire().  All here is protected by calls_lock. */
typedef struct Call {
    const ObserverFunction *function;
    char device[16];
    int64_t clock;
    uint64_t sp;
    uint64_t operands[CALL_RESULT + 1];
    /* What may be return addresses, the innermost first */
    uint64_t stack[CALL_MAX_STACK];
    /* The noted functions that ran before it returned */
    uint64_t inside[CALL_MAX_INSIDE];
    unsigned int stack_len, inside_len;
} Call;

/* Registers are numbered as gdb numbers them. */
typedef struct Convention {
    int arguments[CALL_RESULT], result, stack_pointer;
    int pushed; /* the bytes that a call puts on the stack */
    /* Fill in @call's stack, at its function's entry. */
    void (*save_stack)(CPUState *cpu, Call *call);
    /* Whether a call may end at @frame's address.  It may tell the target. */
    bool (*follows_call)(ObserverFrame *frame);
} Convention;

/* Each file calls only those before it.  calls.c comes last. */

/* conventions.c: a call's registers and stack */

const Convention *guest_convention(void);
uint64_t guest_register(CPUState *cpu, int number);

/* 0 if there is nothing at the address */
uint64_t guest_word(CPUState *cpu, uint64_t address);

/* loans.c: who lent each page */

extern QemuMutex calls_lock;
extern uint32_t loans_page; /* the size of the guest's pages */

/* Begin or end the loans that @call names. */
void loans_note(CPUState *cpu, Call *call);

#endif
