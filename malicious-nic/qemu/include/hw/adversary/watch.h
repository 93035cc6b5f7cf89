/*
 * Lets a branch see what the guest's CPUs read and write
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_ADVERSARY_WATCH_H
#define HW_ADVERSARY_WATCH_H

#include "exec/hwaddr.h"
#include "exec/vaddr.h"

typedef struct WatchedAccess {
    vaddr address;
    hwaddr physical;
    int size;
    bool is_store;
    uintptr_t host_pc;
} WatchedAccess;

typedef struct Watch {
    /* Asked when a page of RAM enters a CPU's TLB */
    bool (*wanted)(hwaddr page);
    /* Called before each access to such a page */
    void (*accessing)(CPUState *cpu, const WatchedAccess *access);
    /* These return what the CPU is to get in place of @value. */
    uint64_t (*register_read)(MemoryRegion *mr, hwaddr offset, int size,
                              uint64_t value);
    uint64_t (*config_read)(PCIDevice *dev, hwaddr offset, int size,
                            uint64_t value);
} Watch;

extern const Watch *watch;

/* Have every page asked for again.  Unlike a flush, it is safe in an access. */
void watch_anew(void);

/* The calling thread takes over from the CPUs', which a fork has left behind. */
void tcg_adopt_thread(void);

/* The process has one thread, which does the thread pool's work itself. */
extern bool thread_pool_is_absent;

#endif
