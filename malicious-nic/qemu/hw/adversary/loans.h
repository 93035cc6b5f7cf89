/*
 * The monitor: follows a guest's calls of Linux's DMA API, and holds the
 * device's reach to the loans that they make
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_ADVERSARY_LOANS_H
#define HW_ADVERSARY_LOANS_H

#include "adversary.h"

#define CALL_RESULT 6 /* the operand after the arguments */
#define CALL_MAX_STACK 64
#define CALL_MAX_INSIDE 48
/* How far below a call its callees' frames may lie.  Stacks are further apart. */
#define CALL_DEPTH (6 * KiB)
#define STRUCT_PAGE_SIZE 64

/* Linux's enum dma_data_direction */
enum { LOAN_BIDIRECTIONAL, LOAN_TO_DEVICE, LOAN_FROM_DEVICE };

/* A device that is followed.  Its loans change only with the BQL held. */
typedef struct Borrower {
    char *name; /* Linux's */
    Adversary *adv;
    bool all_known;    /* it has no loan from before it was followed */
    GHashTable *pages; /* by page of I/O addresses, its loans, oldest first */
    GQueue live;       /* in the order in which they began */
    uint64_t loans, unbinds;
    uint64_t loans_before; /* of its earlier drivers */
} Borrower;

/* Counted with g_rc_box_acquire() */
typedef struct Call {
    const ObserverFunction *function;
    Borrower *borrower;
    int64_t clock;
    uint64_t sp;
    uint64_t operands[CALL_RESULT + 1];
    uint32_t entries; /* of its scatterlist */
    uint64_t partly_mapped; /* an I/O address, if it was made to fail halfway */
    /* What may be return addresses, the innermost first */
    uint64_t stack[CALL_MAX_STACK];
    /* The noted functions that ran before it returned */
    uint64_t inside[CALL_MAX_INSIDE];
    unsigned int stack_len, inside_len;
    const char *agent; /* its function for which this is made, or NULL */
} Call;

/* Whether a function only holds others' calls, and is none of the DMA API */
static inline bool is_about_device(const ObserverFunction *function)
{
    return function->role == OBSERVER_ROLE_UNBIND ||
           function->role == OBSERVER_ROLE_SUSPEND ||
           function->role == OBSERVER_ROLE_SHUT_DOWN;
}

/* Counted with g_rc_box_acquire() */
typedef struct Loan {
    GList link; /* in its borrower's queue, until it ends */
    uint64_t number, address, length;
    uint8_t direction;
    Call *begun, *ended;
    Call *beside;      /* the last to end a loan that began next to this one */
    Call *successor;   /* the next to allocate from the same place meanwhile */
    GSList *extents;   /* of a streaming loan, until it ends */
    bool read, written; /* by the device's model */
    bool in_force;     /* until the call that ends it has returned */
    bool kept;         /* its address stayed mapped after that */
    bool told;         /* a breach that explains why has been reported */
} Loan;

/* A contiguous piece of the memory that a loan lends */
typedef struct Extent {
    Loan *loan;
    uint64_t address, length;
    uint64_t page;     /* the struct page of its first byte, or 0 if not known */
    uint64_t physical; /* where @address led, which may be to a copy */
} Extent;

typedef struct Copy {
    uint64_t target, source, length; /* an address is 0 if there is none */
} Copy;

/* Registers are numbered as gdb numbers them. */
typedef struct Convention {
    int arguments[CALL_RESULT], result, stack_pointer;
    int registers; /* how many general ones there are */
    int pushed; /* the bytes that a call puts on the stack */
    int link;   /* if it puts none, the register with its return address */
    int step;   /* the least bytes from one instruction to the next */
    uint64_t kernel_bits; /* are set in every address of the kernel's */
    /* Fill in @call's stack, at its function's entry. */
    void (*save_stack)(CPUState *cpu, Call *call);
    /* Whether a call may end at @frame's address.  It may tell the target. */
    bool (*follows_call)(CPUState *cpu, ObserverFrame *frame);
    /* Where the @code at @address leads if it is a direct call or jump, or 0 */
    uint64_t (*jump_target)(const uint8_t *code, uint64_t address);
    /* Whether the instruction at @pc is a whole copy, and what is left of it */
    bool (*is_copy)(CPUState *cpu, uint64_t pc, Copy *left);
} Convention;

/* Each file calls only those before it, and those not named here come last. */

/* conventions.c: a call's registers and stack */

const Convention *guest_convention(void);
uint64_t guest_register(CPUState *cpu, int number);
void guest_set_register(CPUState *cpu, int number, uint64_t value);

/* What was translated before it was hooked has to be translated again. */
void retranslate(CPUState *cpu, uint64_t pc);

/* 0 if there is nothing at the address */
uint64_t guest_word(CPUState *cpu, uint64_t address);

/* Whether the word is an address of the kernel's, and where it leads */
bool guest_kernel_address(CPUState *cpu, uint64_t word, uint64_t *physical);

/* proxy.c: calls that the agent asks for */

/* If @call is within one, name the agent's function, and end its stack there. */
void proxy_claim(Call *call);

/* extents.c: which memory is lent */

extern uint32_t loans_page; /* the size of the guest's pages */

/* @page is the struct page of @physical, unless the loan was bounced. */
void pages_learn(uint64_t page, uint64_t physical);

/* Where a struct page's memory lies, or UINT64_MAX if that is not known */
uint64_t pages_physical(uint64_t page);
/* The reverse, or 0 */
uint64_t pages_at(uint64_t physical);

void extent_add(const Extent *extent);
void extents_forget(Loan *loan);

/* One that lies in @count pages, or in a slab object */
const Extent *extent_of_pages(uint64_t page, uint64_t count);
const Extent *extent_of_object(CPUState *cpu, uint64_t object);

/* loans.c: who lent each page */

void borrower_add(const char *name, Adversary *adv, bool all_known);
const GSList *borrowers_all(void);
Borrower *borrower_named(const char *name);
Borrower *borrower_with_id(uint16_t requester);
Borrower *borrower_of(const Adversary *adv);

Loan *loan_begin(Call *call, uint64_t address, uint64_t length);
/* @call may be NULL, for a loan that nobody will end. */
void loan_end(Loan *loan, Call *call);
void loan_release(void *loan);

static inline uint64_t loan_first_page(const Loan *loan)
{
    return QEMU_ALIGN_DOWN(loan->address, loans_page);
}

/* The address after its last page.  AMD's last page has 0 after it. */
static inline uint64_t loan_end_page(const Loan *loan)
{
    return QEMU_ALIGN_UP(loan->address + MAX(loan->length, 1), loans_page);
}

/* The live loans in an I/O address's page, and the last few that ended */
const GPtrArray *loans_in(Borrower *borrower, uint64_t address);
Loan *loan_latest_in(Borrower *borrower, uint64_t address);

/* The device's model has used these addresses. */
void loans_note_access(Adversary *adv, uint64_t address, uint64_t length,
                       bool is_write);

bool call_has_failed(const Call *call); /* once it has returned */
ObserverCall *call_describe(CPUState *cpu, const Call *call);
ObserverLoan *loan_describe(CPUState *cpu, const Loan *loan);

/* breaches.c: proves and keeps what breaks a rule */

/* Have the adversary use an address.  It puts back what it changes. */
ObserverProof breach_prove(Adversary *adv, uint64_t address);

/* @call is the one at which it was seen, and @loan may be NULL. */
void breach_add(CPUState *cpu, ObserverBreachKind kind, Call *call, Loan *loan,
                uint64_t address, ObserverProof proof);

/* failures.c: error paths */

/* At a call's entry.  If it is to fail, the CPU is set as after its return. */
bool failure_made(CPUState *cpu, const Call *call);

/* The same for the functions of observer-fallible, which run within @around */
void failures_allow(const uint64List *allocators, const uint64List *registrars,
                    const uint64List *mappers,
                    const ObserverRangeList *callers,
                    const ObserverRangeList *wrappers);
bool failure_is_possible(uint64_t pc);
bool failure_made_at(CPUState *cpu, uint64_t pc, Call *around);

/* honest.c: what a driver may leave an honest device to do */

/* The IOMMU has refused the model an address.  honest_tell() reports that. */
void honest_refused(Adversary *adv, uint64_t address);
void honest_tell(CPUState *cpu);

/* @call is about to end @loan, or has returned from stopping its device. */
void honest_ending(CPUState *cpu, Call *call, Loan *loan);
void honest_stopped(CPUState *cpu, Call *call);

/* tables.c: what has to hold for the IOMMU's own tables */

/* As observer_inspect().  No table that the walk misses may still be cached. */
void tables_inspect(CPUState *cpu, Call *call, Loan *loan, uint64_t address,
                    IOMMUInspection *seen);

/* A table in one of @count pages that the IOMMU may have cached the way to */
WalkedTable *tables_in_pages(uint64_t page, uint64_t count);
void tables_freed(CPUState *cpu, Call *call, WalkedTable *table, bool in_map);

/* rules.c: what has to hold when a call begins and when it returns */

typedef struct Unmapping Unmapping;

void rules_set_image(const ObserverRangeList *ranges);
void rules_mapped(CPUState *cpu, Call *call);
Unmapping *rules_unmapping(CPUState *cpu, Call *call);
void rules_unmapped(CPUState *cpu, Call *call, Unmapping *unmapping);
void rules_forget(Unmapping *unmapping);
/* This forgets all extents of its loan. */
void rules_freed(CPUState *cpu, Call *call, const Extent *extent);
/* @call frees these pages on behalf of an unmap. */
void rules_freed_by(CPUState *cpu, Call *call, Unmapping *unmapping,
                    uint64_t page, uint64_t count);
void rules_unbound(CPUState *cpu, Call *call);

#endif
