/*
 * Holds the guest's clock while the guest runs, and moves it in steps
 *
 * Timer interrupts then depend on the work done and not on the host's speed,
 * as with -icount, but waiting for a peer takes no time.  The steps come from
 * the harness, or from a timer of the host's on the way to a breakpoint.
 * Larger steps pass over the time for which a guest only sleeps.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/seqlock.h"
#include "qemu/timer.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "block/block_int.h"
#include "exec/icount.h"
#include "hw/core/cpu.h"
#include "system/cpus.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "adversary.h"

#define PACE_PERIOD (250 * SCALE_US)
/* About how much slower TCG runs a kernel than the host's CPU would. */
#define PACE_SLOWDOWN 32
/* A CPU that has idled this long is asleep, not waiting for a slow model. */
#define PACE_PATIENCE (20 * SCALE_MS)
/* After a step, and after finding the guest busy */
#define SKIP_PERIOD (60 * SCALE_US)
#define SKIP_PAUSE (400 * SCALE_US)
/* So that a short wait for the host does not use up all that may be skipped */
#define SKIP_STEP (4 * SCALE_MS)

static QEMUTimer *pace_timer, *skip_timer;
static int64_t pace_idled;
static uint64_t skip_left;

static bool clock_can_be_held(void)
{
    return tcg_enabled() && !icount_enabled();
}

void clock_advance(int64_t nanoseconds)
{
    double ticks_per_ns = (double)cpu_get_ticks() / cpu_get_clock();

    seqlock_write_lock(&timers_state.vm_clock_seqlock,
                       &timers_state.vm_clock_lock);
    timers_state.cpu_clock_offset += nanoseconds;
    timers_state.cpu_ticks_offset += (int64_t)(nanoseconds * ticks_per_ns);
    seqlock_write_unlock(&timers_state.vm_clock_seqlock,
                         &timers_state.vm_clock_lock);
}

static void clock_step(uint32_t nanoseconds)
{
    cpu_disable_ticks();
    clock_advance(nanoseconds);

    /* Left enabled, the main loop would keep waking for the next timer. */
    qemu_clock_enable(QEMU_CLOCK_VIRTUAL, true);
    qemu_clock_run_timers(QEMU_CLOCK_VIRTUAL);
    qemu_clock_enable(QEMU_CLOCK_VIRTUAL, false);
}

void qmp_clock_step(uint32_t nanoseconds, Error **errp)
{
    if (!clock_can_be_held() || !runstate_is_running()) {
        error_setg(errp, "The guest must be running under TCG, without icount");
        return;
    }
    clock_step(nanoseconds);
}

void qmp_clock_release(Error **errp)
{
    if (runstate_is_running()) {
        cpu_enable_ticks();
        qemu_clock_enable(QEMU_CLOCK_VIRTUAL, true);
    }
}

static void pace_schedule(void)
{
    timer_mod(pace_timer, qemu_clock_get_ns(QEMU_CLOCK_REALTIME) + PACE_PERIOD);
}

/*
 * The clock is slowed and not stopped, or udelay() would never end.
 * The steps are fixed, so time that the host takes from QEMU does not count.
 */
static void pace_tick(void *opaque)
{
    bool asleep = false;

    if (all_cpu_threads_idle()) {
        pace_idled += PACE_PERIOD;
        asleep = pace_idled > PACE_PATIENCE;
    }
    clock_step(asleep ? PACE_PERIOD : PACE_PERIOD / PACE_SLOWDOWN);
    pace_schedule();
}

/* Resuming has just let the clock go, so a run with no breakpoint is free. */
static void pace_state_changed(void *opaque, bool running, RunState state)
{
    if (running && !QTAILQ_EMPTY(&first_cpu->breakpoints)) {
        cpu_disable_ticks();
        pace_idled = 0;
        pace_schedule();
    } else {
        timer_del(pace_timer);
    }
}

void qmp_clock_pace(Error **errp)
{
    if (first_cpu && clock_can_be_held() && !pace_timer) {
        pace_timer = timer_new_ns(QEMU_CLOCK_REALTIME, pace_tick, NULL);
        qemu_add_vm_change_state_handler(pace_state_changed, NULL);
    }
}

/*
 * No step passes a timer.  A guest that woke late would be that much nearer
 * to its next tick, and so to a flush that closes a window.
 */
static void skip_once(void)
{
    bool held = !timers_state.cpu_ticks_enabled;
    int64_t step;

    qemu_clock_enable(QEMU_CLOCK_VIRTUAL, true);
    step = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL, QEMU_TIMER_ATTR_ALL);
    step = qemu_soonest_timeout(step, MIN(skip_left, SKIP_STEP));
    skip_left -= step;
    clock_step(step);
    if (!held) {
        qmp_clock_release(NULL);
    }
}

/* A thread of the host's does that, and the guest would soon give up on it. */
static bool disk_is_busy(void)
{
    BlockDriverState *each = NULL;

    while ((each = bdrv_next_all_states(each))) {
        if (qatomic_read(&each->in_flight)) {
            return true;
        }
    }
    return false;
}

static void skip_tick(void *opaque)
{
    bool asleep = runstate_is_running() && all_cpu_threads_idle() &&
                  !disk_is_busy();

    if (skip_left && asleep) {
        skip_once();
    }
    if (skip_left) {
        timer_mod(skip_timer, qemu_clock_get_ns(QEMU_CLOCK_REALTIME) +
                              (asleep ? SKIP_PERIOD : SKIP_PAUSE));
    }
}

/* A window may be open from a breakpoint on, and skipping would close it. */
static void skip_state_changed(void *opaque, bool running, RunState state)
{
    if (state == RUN_STATE_DEBUG) {
        skip_left = 0;
    }
}

void qmp_clock_skip(uint64_t nanoseconds, Error **errp)
{
    if (!first_cpu || !clock_can_be_held()) {
        return;
    }
    if (!skip_timer) {
        skip_timer = timer_new_ns(QEMU_CLOCK_REALTIME, skip_tick, NULL);
        qemu_add_vm_change_state_handler(skip_state_changed, NULL);
    }
    skip_left = nanoseconds;
    timer_mod(skip_timer, 0);
}
