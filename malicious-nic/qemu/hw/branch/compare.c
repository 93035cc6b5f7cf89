/*
 * Compares what follows a false value with what follows the true one
 *
 * Most values are thrown away, or stored and never used.  If the guest does the
 * same for a while, and then differs only in memory that it will not read
 * again, the rest of the trial would be the honest run, and is left out.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/units.h"
#include "branch.h"

#define MAX_TRACE 8192
#define WORD 8
#define WORDS (8 * GiB / WORD) /* of RAM */
#define MAX_REGISTERS 32
#define DEAD_STACK (4 * KiB) /* below its pointer */
#define ACCESS_BITS 14

typedef struct Traced {
    uint64_t pc;
    WatchedAccess made;
    uint64_t stored; /* what is in its place at the end */
} Traced;

/* Of the latest honest trial */
typedef struct Trace {
    unsigned int len;
    Traced accesses[MAX_TRACE];
    uint64_t registers[MAX_REGISTERS];
} Trace;

/* These two lie in memory that all plays and trials share. */
static Trace *trace;
static uint32_t *last_loads; /* by word of RAM, a `moment` */

static uint32_t moment; /* the latest event, and the accesses since */
static unsigned int traced, wanted;
static bool recording;
static hwaddr false_word;

static void *shared(size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE,
                MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void compare_begin(void)
{
    trace = shared(sizeof(*trace));
    last_loads = shared(WORDS * sizeof(*last_loads));
}

void compare_event(uint32_t number)
{
    moment = MIN((uint64_t)number << ACCESS_BITS, UINT32_MAX);
}

static void count_access(void)
{
    moment += !!(~moment & MAKE_64BIT_MASK(0, ACCESS_BITS));
}

void compare_note(const WatchedAccess *access)
{
    count_access();
    for (hwaddr word = access->physical / WORD;
         !access->is_store && word * WORD < access->physical + access->size;
         word++) {
        last_loads[word % WORDS] = moment;
    }
}

void compare_start(const BranchTrial *trial, hwaddr physical)
{
    recording = !trial->has_lie;
    wanted = MIN(trial->compared, MAX_TRACE);
    false_word = physical;
    if (recording) {
        trace->len = 0;
    }
}

static bool is_read_again(hwaddr physical, int size)
{
    return last_loads[physical / WORD % WORDS] >= moment ||
           last_loads[(physical + size - 1) / WORD % WORDS] >= moment;
}

/* A store has at most 16 bytes, and lies within its page. */
static uint64_t digest_at(hwaddr physical, int size)
{
    const uint8_t *bytes = observer_ram(physical, size);
    uint64_t words[2] = {};

    memcpy(words, bytes, MIN(size, sizeof(words)));
    return words[0] + words[1] * 0x9e3779b97f4a7c15ULL;
}

static bool end_is_alike(CPUState *cpu)
{
    const Convention *convention = guest_convention();
    uint64_t sp = guest_register(cpu, convention->stack_pointer);
    bool alike = !false_word || !is_read_again(false_word, 1);

    for (int i = 0; i < convention->registers; i++) {
        uint64_t value = guest_register(cpu, i);

        alike &= trace->registers[i] == value;
        trace->registers[i] = recording ? value : trace->registers[i];
    }
    for (int i = 0; i < traced && (alike || recording); i++) {
        Traced *each = &trace->accesses[i];
        const WatchedAccess *made = &each->made;

        if (!made->is_store || sp - made->address - 1 < DEAD_STACK) {
            continue;
        } else if (recording) {
            each->stored = digest_at(made->physical, made->size);
        } else if (is_read_again(made->physical, made->size)) {
            alike = each->stored == digest_at(made->physical, made->size);
        }
    }
    return alike;
}

Comparison compare_access(CPUState *cpu, uint64_t pc,
                          const WatchedAccess *access)
{
    Traced *known = &trace->accesses[traced];

    count_access();
    if (traced == wanted) {
        return (end_is_alike(cpu) && !outcome.moved) || recording ?
               COMPARISON_ALIKE : COMPARISON_DIFFERS;
    }
    if (recording) {
        known->pc = pc;
        known->made = *access;
        trace->len++;
    } else if (traced == trace->len) {
        return COMPARISON_DIFFERS;
    } else if (known->pc != pc) {
        outcome.has_parting = true;
        outcome.parting = traced;
        return COMPARISON_DIFFERS;
    } else if (known->made.address != access->address && !outcome.moved) {
        /* Later addresses may follow from what this one held. */
        outcome.moved = true;
        bounds_moved(cpu, pc, access->address, &known->made);
    }
    traced++;
    return COMPARISON_OPEN;
}
