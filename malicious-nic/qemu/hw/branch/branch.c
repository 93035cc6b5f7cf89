/*
 * Makes a branch, and serves its plays
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/wait.h>
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/qapi-commands-branch.h"
#include "accel/tcg/code-hook.h"
#include "hw/core/cpu.h"
#include "system/ramblock.h"
#include "system/ramlist.h"
#include "system/runstate.h"
#include "branch.h"

static const CodeHook *monitor_hook;
static uint64_t step_marker;

static bool wanted(uint64_t pc)
{
    return pc == step_marker || bounds_hooks(pc) || monitor_hook->wanted(pc);
}

static void reached(CPUState *cpu, uint64_t pc)
{
    if (pc == step_marker) {
        buffers_forget();
        solo_step();
    } else if (bounds_reached(cpu, pc)) {
        watch_anew();
    }
    monitor_hook->reached(cpu, pc);
}

static void translated(uint64_t pc, uint16_t size, const uint8_t *start)
{
    outcome.fresh += pc * 0x9e3779b97f4a7c15ULL >> 32;
}

/* A trial is forked from the middle of its play, and so ends here too. */
static void play(Borrower *borrower, const BranchPlay *asked)
{
    g_autoptr(ObserverBreaches) found = NULL;

    if (!asked->keep) {
        values_play(asked->pauses);
    }
    qapi_free_ObserverBreaches(qmp_observer_breaches(borrower->name, NULL));
    solo_play(asked, DEVICE(borrower->adv->dev)->id, values_landed);
    found = qmp_observer_breaches(borrower->name, NULL);
    outcome.breaches = found->breaches;
    solo_conclude();
}

static G_NORETURN void serve(Borrower *borrower)
{
    BranchRequest *request;

    while ((request = solo_request())) {
        if (request->play->keep) {
            play(borrower, request->play);
        } else if (solo_fork()) {
            play(borrower, request->play);
            break;
        }
        qapi_free_BranchRequest(request);
    }
    _exit(0);
}

static int allow_fork(RAMBlock *block, void *opaque)
{
    return madvise(qemu_ram_get_host_addr(block),
                   qemu_ram_get_max_length(block), MADV_DOFORK);
}

void qmp_observer_branch(const char *name, int32_t fd, uint64_t marker,
                         BranchFunctionList *functions,
                         ObserverRangeList *movers, bool bounces, Error **errp)
{
    static const CodeHook hook = { wanted, reached };
    static pid_t child;
    Borrower *borrower = borrower_named(name);

    if (!borrower || runstate_is_running()) {
        error_setg(errp, "This needs observer-follow, and a stopped guest");
        return;
    }
    if (child > 0) {
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
    }
    child = qemu_ram_foreach_block(allow_fork, NULL) ? -1 : fork();
    if (child < 0) {
        error_setg_errno(errp, errno, "Cannot fork");
    } else if (!child) {
        solo_begin(fd);
        monitor_hook = code_hook;
        code_hook = &hook;
        code_translated = translated;
        step_marker = marker;
        retranslate(first_cpu, marker);
        buffers_bounce = bounces;
        bounds_begin(first_cpu, functions);
        compare_begin();
        values_begin(borrower, movers);
        serve(borrower);
    }
}
