/*
 * Runs the whole machine on one thread, so that it can be forked at any moment
 *
 * A fork keeps the translated code and the state of every model, which no
 * snapshot does.  The guest's clock moves only while the guest idles or spins,
 * and the devices get their turn only then, so a run repeats exactly.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include "qemu/guest-random.h"
#include "qemu/main-loop.h"
#include "qemu/units.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-branch.h"
#include "qapi/qobject-input-visitor.h"
#include "qapi/qobject-output-visitor.h"
#include "qapi/util.h"
#include "qobject/qjson.h"
#include "qobject/qobject.h"
#include "accel/tcg/cpu-loop.h"
#include "accel/tcg/tcg-accel-ops.h"
#include "chardev/char.h"
#include "exec/cpu-common.h"
#include "hw/core/cpu.h"
#include "net/net.h"
#include "system/cpu-timers.h"
#include "system/runstate.h"
#include "branch.h"

#define MAX_CLIENTS 8
#define MAX_FDS 256
/* What a turn of a spinning guest takes, and after how many that doubles */
#define SPIN (10 * SCALE_US)
#define SPINS_PER_DOUBLING 8
#define MAX_DOUBLINGS 7

/* In memory that a parent shares, since its child may die at any moment */
typedef struct Console {
    size_t len;
    uint8_t text[24 * KiB];
} Console;

BranchOutcome outcome;

static FILE *requests;
static Console *console;
static Chardev *console_port, *agent_port;
static GByteArray *output;

static uint32_t steps;
static BranchLimits limits;
static int64_t first_clock, first_work;
static bool in_trial, yielded;
static volatile sig_atomic_t overworked;

static int keep_bytes(Chardev *port, const uint8_t *bytes, int len)
{
    if (port == console_port) {
        size_t kept = MIN(len, sizeof(console->text) - console->len);

        memcpy(console->text + console->len, bytes, kept);
        console->len += kept;
    } else if (port == agent_port) {
        g_byte_array_append(output, bytes, len);
    }
    return len;
}

static ssize_t drop_frame(NetClientState *wire, const uint8_t *bytes,
                          size_t len)
{
    return len;
}

static void cut_wires(void)
{
    NetClientState *wires[MAX_CLIENTS];
    int count = qemu_find_net_clients_except(NULL, wires, NET_CLIENT_DRIVER_NIC,
                                             MAX_CLIENTS);

    for (int i = 0; i < MIN(count, MAX_CLIENTS); i++) {
        wires[i]->info = g_memdup2(wires[i]->info, sizeof(NetClientInfo));
        wires[i]->info->receive = drop_frame;
        wires[i]->receive_disabled = false;
    }
}

/* A disk becomes an empty one.  All else is as quiet as an unused eventfd. */
static void replace_file(int fd)
{
    g_autofree char *link = g_strdup_printf("/proc/self/fd/%d", fd);
    g_autofree char *name = g_file_read_link(link, NULL);
    struct pollfd ready = { fd, POLLIN };
    int other;

    if (!name) {
        return;
    } else if (g_str_has_prefix(name, "/memfd:")) {
        other = memfd_create("branch", 0);
        if (ftruncate(other, lseek(fd, 0, SEEK_END))) {
            abort();
        }
    } else {
        other = eventfd(strstr(name, "[eventfd]") && poll(&ready, 1, 0),
                        EFD_NONBLOCK);
    }
    dup2(other, fd);
    close(other);
}

static void replace_files(int kept)
{
    g_autoptr(GDir) folder = g_dir_open("/proc/self/fd", 0, NULL);
    g_autoptr(GArray) fds = g_array_new(false, false, sizeof(int));

    for (const char *name; (name = g_dir_read_name(folder));) {
        int fd = g_ascii_strtoll(name, NULL, 10);

        if (fd > STDERR_FILENO && fd != kept) {
            g_array_append_val(fds, fd);
        }
    }
    g_clear_pointer(&folder, g_dir_close);
    for (unsigned int i = 0; i < fds->len; i++) {
        replace_file(g_array_index(fds, int, i));
    }
}

/* The second signal finds the process stuck in a model. */
static void overwork(int number)
{
    if (overworked++) {
        _exit(1);
    }
    solo_yield();
}

static int64_t work_done(void)
{
    struct timespec now;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * NANOSECONDS_PER_SECOND + now.tv_nsec;
}

static void never(void *opaque)
{
}

void solo_begin(int fd)
{
    CPUState *cpu;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_DUMPABLE, 0);
    sigaction(SIGPROF, &(struct sigaction) {
        .sa_handler = overwork, .sa_flags = SA_RESTART
    }, NULL);
    replace_files(fd);
    qemu_set_blocking(fd, true, &error_abort);
    requests = fdopen(fd, "r");
    output = g_byte_array_new();
    console = mmap(NULL, sizeof(*console), PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    console_port = qemu_chr_find("console");
    agent_port = qemu_chr_find("agent");
    CHARDEV_GET_CLASS(console_port)->chr_write = keep_bytes;
    cut_wires();
    thread_pool_is_absent = true;
    /* Without a handler that has no polling mode, aio_poll() skips the fds. */
    aio_set_fd_handler(qemu_get_aio_context(), eventfd(0, 0), never, NULL, NULL,
                       NULL, NULL);
    qemu_guest_random_seed_main("1", &error_abort);
    CPU_FOREACH(cpu) {
        qemu_thread_get_self(cpu->thread);
        qemu_cond_init(cpu->halt_cond); /* its waiter has not come along */
    }
    tcg_adopt_thread();
    vm_start();
    cpu_disable_ticks();
}

BranchRequest *solo_request(void)
{
    g_autofree char *line = NULL;
    BranchRequest *request;
    size_t size = 0;
    QObject *object;
    Visitor *visitor;

    if (getline(&line, &size, requests) < 0) {
        _exit(0);
    }
    object = qobject_from_json(line, &error_abort);
    visitor = qobject_input_visitor_new(object);
    visit_type_BranchRequest(visitor, NULL, &request, &error_abort);
    visit_free(visitor);
    qobject_unref(object);
    if (!request->play && !request->trial) {
        g_clear_pointer(&request, qapi_free_BranchRequest);
    }
    return request;
}

void solo_reply(BranchReply *reply)
{
    g_autoptr(GString) line = NULL;
    QObject *object;
    Visitor *visitor = qobject_output_visitor_new(&object);

    visit_type_BranchReply(visitor, NULL, &reply, &error_abort);
    visit_complete(visitor, &object);
    visit_free(visitor);
    line = g_string_append_c(qobject_to_json(object), '\n');
    qobject_unref(object);
    if (qemu_write_full(fileno(requests), line->str, line->len) != line->len) {
        _exit(0);
    }
}

void solo_conclude(void)
{
    setitimer(ITIMER_PROF, &(struct itimerval) {}, NULL);
    outcome.console = g_base64_encode(console->text, console->len);
    outcome.output = g_base64_encode(output->data, output->len);
    solo_reply(&(BranchReply) { .outcome = &outcome });
    outcome = (BranchOutcome) {};
    g_byte_array_set_size(output, 0);
}

static void find_ready(struct pollfd *fds)
{
    for (int fd = 0; fd < MAX_FDS; fd++) {
        bool is_ours = fd <= STDERR_FILENO || fd == fileno(requests);

        fds[fd] = (struct pollfd) { is_ours ? -1 : fd, POLLIN };
    }
    poll(fds, MAX_FDS, 0);
}

/* A child uses its parent's eventfds, which are then put back as they were. */
bool solo_fork(void)
{
    struct pollfd before[MAX_FDS], after[MAX_FDS];
    eventfd_t unused;
    int status;
    pid_t child;

    find_ready(before);
    console->len = 0;
    child = fork();
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        in_trial = steps;
        outcome = (BranchOutcome) {};
        return true;
    }
    if (child < 0 || RETRY_ON_EINTR(waitpid(child, &status, 0)) < 0 || status) {
        outcome = (BranchOutcome) { .ending = BRANCH_ENDING_LOST };
        solo_conclude();
    }
    find_ready(after);
    for (int fd = 0; fd < MAX_FDS; fd++) {
        if (after[fd].revents > before[fd].revents) {
            eventfd_read(fd, &unused);
        } else if (after[fd].revents < before[fd].revents) {
            eventfd_write(fd, 1);
        }
    }
    console->len = 0;
    return false;
}

void solo_limit(const BranchLimits *new)
{
    struct timeval work = {
        new->work / NANOSECONDS_PER_SECOND,
        new->work % NANOSECONDS_PER_SECOND / SCALE_US,
    };

    limits = *new;
    limits.patience += cpu_get_clock();
    setitimer(ITIMER_PROF, &(struct itimerval) { work, work }, NULL);
}

void solo_yield(void)
{
    yielded = true;
    if (current_cpu) {
        cpu_exit(current_cpu);
    }
}

void solo_step(void)
{
    BranchStepList **tail = &outcome.steps;
    BranchStep step = {
        cpu_get_clock() - first_clock, work_done() - first_work
    };

    while (*tail) {
        tail = &(*tail)->next;
    }
    QAPI_LIST_APPEND(tail, g_memdup2(&step, sizeof(step)));
    steps++;
    solo_yield();
}

uint32_t solo_steps(void)
{
    return steps;
}

static void run_devices(void)
{
    current_cpu = NULL;
    while (!overworked && (aio_poll(qemu_get_aio_context(), false) ||
                           aio_poll(iohandler_get_aio_context(), false) ||
                           qemu_clock_run_timers(QEMU_CLOCK_VIRTUAL))) {
        continue;
    }
}

/* Returns whether the guest still runs. */
static bool run_cpus(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        int why;

        current_cpu = cpu;
        qatomic_set(&cpu->exit_request, false);
        qemu_process_cpu_events_common(cpu);
        if (!cpu_can_run(cpu)) {
            return false;
        }
        bql_unlock();
        why = tcg_cpu_exec(cpu);
        if (why == EXCP_ATOMIC) {
            cpu_exec_step_atomic(cpu);
        }
        bql_lock();
    }
    return !qemu_shutdown_requested_get();
}

static const BranchFrameList *deliver(const BranchFrameList *frames,
                                      const char *wire)
{
    for (; frames && frames->value->step <= steps; frames = frames->next) {
        size_t len;
        g_autofree uint8_t *data = g_base64_decode(frames->value->data, &len);

        qemu_send_packet(qemu_find_netdev(wire), data, len);
    }
    return frames;
}

static BranchEnding run(const BranchPlay *play, const char *wire,
                        void (*landed)(void))
{
    const BranchFrameList *frames = play->frames;
    size_t len, sent = 0, spins = 0;
    g_autofree uint8_t *input = g_base64_decode(play->input, &len);

    for (;;) {
        size_t part = MIN(len - sent, qemu_chr_be_can_write(agent_port));
        int64_t wait;

        if (part) {
            qemu_chr_be_write(agent_port, input + sent, part);
            sent += part;
        }
        frames = deliver(frames, wire);
        run_devices();
        landed();
        if (steps >= limits.until && (in_trial || all_cpu_threads_idle())) {
            return BRANCH_ENDING_DONE;
        }
        if (overworked || console->len == sizeof(console->text)) {
            return BRANCH_ENDING_BUSY;
        }
        if (all_cpu_threads_idle()) {
            wait = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL,
                                              QEMU_TIMER_ATTR_ALL);
            spins = 0;
        } else {
            yielded = false;
            if (!run_cpus()) {
                return BRANCH_ENDING_STOPPED;
            }
            wait = yielded || all_cpu_threads_idle() ? 0 :
                   SPIN << MIN(spins++ / SPINS_PER_DOUBLING, MAX_DOUBLINGS);
        }
        if (wait < 0 || cpu_get_clock() + wait > limits.patience) {
            return BRANCH_ENDING_IDLE;
        }
        clock_advance(wait);
    }
}

void solo_play(const BranchPlay *play, const char *wire, void (*landed)(void))
{
    first_clock = cpu_get_clock();
    first_work = work_done();
    console->len = 0;
    solo_limit(qapi_BranchPlay_base(play));
    outcome.ending = run(play, wire, landed);
    steps = 0;
}
