/*
 * Has the guest's kernel call its own functions for the agent, as a debugger
 * would
 *
 * The agent seeks in /dev/null to the address of a request, which is a list of
 * steps.  They run in the place of the function that serves that, on its stack,
 * and it returns the last one's result.  No code is added to the kernel.
 *
 * This sets the stage, as a driver would, and is no power of the device's.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/units.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "accel/tcg/code-hook.h"
#include "accel/tcg/cpu-loop.h"
#include "hw/core/cpu.h"
#include "hw/pci/pci_host.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "loans.h"

/* All up to struct Request is mirrored in guest-kernel/canary/kernel.c. */
#define REQUEST_MAGIC 0x0165746167616d64ULL
#define STEP_FAILED (~REQUEST_MAGIC) /* the result, if one cannot be taken */
#define MAX_STEPS 64

/* What a step has in the place of a function, and its arguments */
enum {
    STEP_FILL = 1, /* to, length, and two words to repeat */
    STEP_COPY,     /* to, from, length */
    STEP_PHYSICAL, /* address */
    /*
     * function, first argument.  The later steps are kept, and run in the place
     * of each such call.
     */
    STEP_STAND_IN,
};

typedef struct Step {
    uint64_t function, arguments[CALL_RESULT];
    char caller[24]; /* the agent's function that asks for it */
} Step;

typedef struct Request {
    uint64_t magic;
    uint64_t count; /* of the steps that follow; set to 0 once they are taken */
} Request;

#define MAX_BYTES (64 * MiB)
#define MAX_RUNS 8
#define MAX_STAND_INS 8

typedef struct Run {
    uint64_t sp, back; /* of the call that it runs in the place of */
    unsigned int next, count;
    Step steps[];
} Run;

typedef struct StandIn {
    uint64_t function, argument;
    Run *run;
} StandIn;

static const Convention *convention;
static const CodeHook *monitor;
static uint64_t entry;
/* Calls return just past the entry, where the kernel can unwind its stack. */
static uint64_t landing;
static GQueue runs; /* that wait for a call to return, the newest first */
static StandIn stand_ins[MAX_STAND_INS];

static Run *new_run(const Step *steps, unsigned int count)
{
    Run *run = g_malloc0(sizeof(Run) + count * sizeof(Step));

    run->count = count;
    memcpy(run->steps, steps, count * sizeof(Step));
    return run;
}

static uint64_t argument_of(const Step *step, int number)
{
    return le64_to_cpu(step->arguments[number]);
}

static bool fill(CPUState *cpu, const Step *step)
{
    uint64_t to = argument_of(step, 0), length = argument_of(step, 1);
    uint64_t words[4 * KiB / 8];
    bool done = length <= MAX_BYTES;

    for (int i = 0; i < ARRAY_SIZE(words) && 8 * i < length; i++) {
        words[i] = step->arguments[2 + i % 2];
    }
    for (uint64_t at = 0; done && at < length; at += sizeof(words)) {
        done = !cpu_memory_rw_debug(cpu, to + at, words,
                                    MIN(sizeof(words), length - at), true);
    }
    return done;
}

static bool copy(CPUState *cpu, uint64_t to, uint64_t from, uint64_t length)
{
    g_autofree void *bytes = length <= MAX_BYTES ? g_malloc(length) : NULL;

    return bytes && !cpu_memory_rw_debug(cpu, from, bytes, length, false) &&
           !cpu_memory_rw_debug(cpu, to, bytes, length, true);
}

/* The one for this call, or else the first that is unused, or NULL */
static StandIn *stand_in_for(uint64_t function, uint64_t argument)
{
    for (StandIn *each = stand_ins; each < stand_ins + MAX_STAND_INS; each++) {
        if (!each->run ||
            (each->function == function && each->argument == argument)) {
            return each;
        }
    }
    return NULL;
}

static bool keep_the_rest(CPUState *cpu, Run *run, uint64_t function,
                          uint64_t argument)
{
    StandIn *stand_in = stand_in_for(function, argument);

    if (!stand_in) {
        return false;
    }
    if (!stand_in->run) {
        BQL_LOCK_GUARD();
        retranslate(cpu, function);
    }
    g_free(stand_in->run);
    *stand_in = (StandIn) {
        function, argument,
        new_run(&run->steps[run->next], run->count - run->next)
    };
    run->next = run->count;
    return true;
}

static bool call(CPUState *cpu, const Run *run, const Step *step)
{
    uint64_t sp = run->sp - convention->pushed, back = cpu_to_le64(landing);

    if (!convention->pushed) {
        guest_set_register(cpu, convention->link, landing);
    } else if (cpu_memory_rw_debug(cpu, sp, &back, sizeof(back), true)) {
        return false;
    }
    for (int i = 0; i < CALL_RESULT; i++) {
        guest_set_register(cpu, convention->arguments[i], argument_of(step, i));
    }
    guest_set_register(cpu, convention->stack_pointer, sp);
    cpu_set_pc(cpu, le64_to_cpu(step->function));
    return true;
}

/* Takes the steps up to the next call, or to the end. */
static G_NORETURN void go_on(CPUState *cpu, Run *run, uint64_t result)
{
    bool well = true;

    while (well && run->next < run->count) {
        const Step *step = &run->steps[run->next++];
        uint64_t first = argument_of(step, 0), second = argument_of(step, 1);

        result = 0;
        switch (le64_to_cpu(step->function)) {
        case STEP_FILL:
            well = fill(cpu, step);
            break;
        case STEP_COPY:
            well = copy(cpu, first, second, argument_of(step, 2));
            break;
        case STEP_PHYSICAL:
            well = guest_kernel_address(cpu, first, &result);
            break;
        case STEP_STAND_IN:
            well = keep_the_rest(cpu, run, first, second);
            break;
        default:
            well = call(cpu, run, step);
            if (well) {
                /* A task that dies in a call leaves its run behind. */
                g_queue_push_head(&runs, run);
                g_free(g_queue_pop_nth(&runs, MAX_RUNS));
                cpu_loop_exit_noexc(cpu);
            }
        }
    }
    guest_set_register(cpu, convention->result, well ? result : STEP_FAILED);
    guest_set_register(cpu, convention->stack_pointer,
                       run->sp + convention->pushed);
    cpu_set_pc(cpu, run->back);
    g_free(run);
    cpu_loop_exit_noexc(cpu);
}

/* At the entry of the function that @steps take the place of */
static G_NORETURN void begin(CPUState *cpu, const Step *steps,
                             unsigned int count)
{
    Run *run = new_run(steps, count);

    run->sp = guest_register(cpu, convention->stack_pointer);
    run->back = convention->pushed ? guest_word(cpu, run->sp) :
                                     guest_register(cpu, convention->link);
    go_on(cpu, run, 0);
}

/* Any other seek goes its way. */
static void entered(CPUState *cpu)
{
    uint64_t request = guest_register(cpu, convention->arguments[1]);
    uint64_t count_at = request + offsetof(Request, count), count, none = 0;
    Step steps[MAX_STEPS];

    if ((int64_t)request <= 0 || guest_word(cpu, request) != REQUEST_MAGIC) {
        return;
    }
    count = guest_word(cpu, count_at);
    if (count <= MAX_STEPS &&
        !cpu_memory_rw_debug(cpu, request + sizeof(Request), steps,
                             count * sizeof(Step), false) &&
        !cpu_memory_rw_debug(cpu, count_at, &none, sizeof(none), true)) {
        begin(cpu, steps, count);
    }
}

static void landed(CPUState *cpu)
{
    uint64_t sp = guest_register(cpu, convention->stack_pointer);

    for (GList *each = runs.head; each; each = each->next) {
        Run *run = each->data;

        if (run->sp == sp) {
            g_queue_delete_link(&runs, each);
            go_on(cpu, run, guest_register(cpu, convention->result));
        }
    }
}

static bool is_stood_in_for(uint64_t pc)
{
    for (int i = 0; i < MAX_STAND_INS && stand_ins[i].run; i++) {
        if (stand_ins[i].function == pc) {
            return true;
        }
    }
    return false;
}

static bool wanted(uint64_t pc)
{
    return pc == entry || pc == landing || is_stood_in_for(pc) ||
           (monitor && monitor->wanted(pc));
}

/* The monitor comes first, since it has to see each call return. */
static void reached(CPUState *cpu, uint64_t pc)
{
    if (monitor) {
        monitor->reached(cpu, pc);
    }
    if (pc == entry) {
        entered(cpu);
    } else if (pc == landing) {
        landed(cpu);
    } else if (is_stood_in_for(pc)) {
        StandIn *stand_in =
            stand_in_for(pc, guest_register(cpu, convention->arguments[0]));

        if (stand_in && stand_in->run) {
            begin(cpu, stand_in->run->steps, stand_in->run->count);
        }
    }
}

void proxy_claim(Call *call)
{
    for (GList *each = runs.head; each; each = each->next) {
        const Run *run = each->data;
        const Step *step = &run->steps[run->next - 1];

        if (run->sp - call->sp < CALL_DEPTH) {
            char name[sizeof(step->caller) + 1] = {};

            memcpy(name, step->caller, sizeof(step->caller));
            call->agent = g_intern_string(
                g_strcanon(name, G_CSET_a_2_z G_CSET_DIGITS, '_'));
            for (unsigned int i = 0; i < call->stack_len; i++) {
                if (call->stack[i] == landing) {
                    call->stack_len = i;
                }
            }
            return;
        }
    }
}

void qmp_proxy_configure(const char *device, uint8_t offset, uint8_t value,
                         Error **errp)
{
    PCIDevice *dev = adversary_device(device, errp);

    if (dev) {
        pci_host_config_write_common(dev, offset, pci_config_size(dev), value,
                                     1);
    }
}

void qmp_proxy_start(uint64_t address, Error **errp)
{
    static const CodeHook hook = { wanted, reached };

    if (runstate_is_running() || convention ||
        (qemu_tcg_mttcg_enabled() && CPU_NEXT(first_cpu))) {
        error_setg(errp, "This works once, in a stopped guest on one thread");
        return;
    }
    convention = guest_convention();
    entry = address;
    landing = address + convention->step;
    monitor = code_hook;
    code_hook = &hook;
    retranslate(first_cpu, entry);
    retranslate(first_cpu, landing);
}
