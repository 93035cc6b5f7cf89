/*
 * Branches: copies of the machine in which the device reports false values
 *
 * qapi/branch.json explains the words.  A branch has one thread, so nothing
 * here needs a lock.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_BRANCH_H
#define HW_BRANCH_H

#include "hw/adversary/loans.h"
#include "hw/adversary/watch.h"
#include "qapi/qapi-types-branch.h"

#define BRANCH_PAGE 4096

/* Each file calls only those before it.  branch.c comes last. */

/* solo.c: a machine on one thread, which can be forked at any moment */

/* Of the play or trial that this process runs */
extern BranchOutcome outcome;

/* In a child of QEMU's: cut all ties but @fd, and resume the guest. */
void solo_begin(int fd);

/* True in the child.  The parent waits for it, and replies if it could not. */
bool solo_fork(void);

/* NULL if it is empty.  The process ends if the harness has gone. */
BranchRequest *solo_request(void);
void solo_reply(BranchReply *reply);

/* From now on, the guest runs within these. */
void solo_limit(const BranchLimits *limits);

/* @landed is called whenever the devices have done what they had to do. */
void solo_play(const BranchPlay *play, const char *wire, void (*landed)(void));
void solo_step(void);
uint32_t solo_steps(void);

/* Leave the guest's code soon, so that the devices get their turn. */
void solo_yield(void);

/* Reply with @outcome, and start a new one. */
void solo_conclude(void);

/* buffers.c: the bytes that the device has written, wherever they are copied */

typedef struct Written {
    uint32_t landing;  /* the event, or 0 if that is yet to come */
    uint64_t address;  /* the I/O address of its first byte */
    uint64_t offset;   /* of that byte in its loan */
    hwaddr physical;
    uint32_t length;   /* within one page */
    hwaddr start, end; /* of the whole buffer, if those are known */
    Call *owner;
    bool is_copy;
    uint32_t stores;     /* of the CPUs', into it */
    uint64_t drained_by; /* the last copy to end where the buffer does */
    DECLARE_BITMAP(replaced, BRANCH_PAGE);
} Written;

extern bool buffers_bounce;

/* If @bounded, only a buffer whose end is known is of interest. */
void buffers_written(Borrower *borrower, uint64_t address, uint64_t length,
                     bool bounded);
/* Returns whether any were waiting for their event. */
bool buffers_land(uint32_t event);
void buffers_forget(void);
bool buffers_in_page(hwaddr page);
/* NULL unless all these bytes are still the device's */
Written *buffers_at(hwaddr physical, uint64_t length);
/* Returns whether some piece is now of no more interest. */
bool buffers_replace(hwaddr physical, uint64_t length);
/* Returns whether any of the device's bytes were among them. */
bool buffers_copy(hwaddr target, hwaddr source, uint64_t length);
/* The buffer that ends here, if a copy has just read up to here */
Written *buffers_end_at(hwaddr physical);
/* The buffer whose end the code at @pc passes by reading these bytes */
Written *buffers_overrun(hwaddr source, uint64_t length, uint64_t pc);

/* bounds.c: accesses that leave their object */

void bounds_begin(CPUState *cpu, BranchFunctionList *functions);
bool bounds_hooks(uint64_t pc);
/* Returns whether other pages have to be watched. */
bool bounds_reached(CPUState *cpu, uint64_t pc);

/* As that, for a copy that the code at @pc makes by itself */
bool bounds_copying(CPUState *cpu, uint64_t pc, Copy copy);

ObserverFrameList *bounds_stack(CPUState *cpu);

/* The instruction at @pc uses @address, and with an honest device @truth. */
void bounds_moved(CPUState *cpu, uint64_t pc, vaddr address,
                  const WatchedAccess *truth);

/* compare.c: what follows a false value, beside what follows the true one */

typedef enum {
    COMPARISON_OPEN,
    COMPARISON_ALIKE, /* and so would all the rest be */
    COMPARISON_DIFFERS,
} Comparison;

void compare_begin(void);
void compare_event(uint32_t number);
/* Each access of the play that lists the values */
void compare_note(const WatchedAccess *access);
/* @physical is where the value lies, or 0 for a register. */
void compare_start(const BranchTrial *trial, hwaddr physical);
Comparison compare_access(CPUState *cpu, uint64_t pc,
                          const WatchedAccess *access);

/* values.c: what the guest reads from its device, and how that is made false */

void values_begin(Borrower *borrower, ObserverRangeList *movers);
void values_play(const uint32List *pauses);
void values_landed(void);

#endif
