/*
 * Counts instructions, bytes moved and bounced, and IOMMU maps and unmaps
 *
 * A CPU publishes its counts whenever it goes idle.  If the harness gives sizes
 * for the last-level cache or the IOTLB, those are simulated too.
 * machine/plugins.py mirrors struct Shared.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "iotlb.h"
#include "llc.h"
#include "shared.h"

#define MAX_CPUS LLC_CPUS
#define MAX_BLOCKS (1 << 18)

typedef struct Counts {
    uint64_t instructions, moved, bounced, maps, unmaps, loans;
    uint64_t bouncing; /* the last code but memcpy() was swiotlb_bounce() */
} Counts;

enum { CODE_BOUNCE = 1, CODE_MEMCPY };

typedef struct Block {
    uint64_t pc, instructions;
} Block;

typedef struct Shared {
    uint64_t state;
    uint64_t profile;           /* whether to count by block too */
    Entries map, unmap, lend;
    Ranges code;
    Counts counts[MAX_CPUS];
    LlcCounts llc;
    IotlbCounts iotlb;
    Block blocks[MAX_BLOCKS];   /* a hash table, with one for all user code */
} Shared;

static Shared *shared;
static struct qemu_plugin_scoreboard *board;
/* Each on a cache line of its own */
static struct {
    uint64_t moved, bounced;
    uint64_t line[2]; /* of the latest load, and of the latest store */
} __attribute__((aligned(64))) bytes[MAX_CPUS];
static GMutex caches; /* devices run in another thread */

#define COUNTER(name) qemu_plugin_scoreboard_u64_in_struct(board, Counts, name)

/* A string instruction comes here for each byte, so a line counts once. */
static void use_cache(unsigned int cpu, qemu_plugin_meminfo_t info,
                      uint64_t vaddr)
{
    bool store = qemu_plugin_mem_is_store(info);
    struct qemu_plugin_hwaddr *where;

    if (bytes[cpu].line[store] == vaddr / LLC_LINE) {
        return;
    }
    bytes[cpu].line[store] = vaddr / LLC_LINE;
    where = qemu_plugin_get_hwaddr(info, vaddr);
    if (where && !qemu_plugin_hwaddr_is_io(where)) {
        g_mutex_lock(&caches);
        llc_cpu_access(cpu, qemu_plugin_hwaddr_phys_addr(where), store);
        g_mutex_unlock(&caches);
    }
}

static void accessed(unsigned int cpu, qemu_plugin_meminfo_t info,
                     uint64_t vaddr, void *unused)
{
    bytes[cpu].moved += 1 << qemu_plugin_mem_size_shift(info);
    if (shared->llc.sizes[0]) {
        use_cache(cpu, info, vaddr);
    }
}

static void device_acted(enum qemu_plugin_dma_event event, int domain,
                         uint64_t first, uint64_t last)
{
    g_mutex_lock(&caches);
    switch (event) {
    case QEMU_PLUGIN_DMA_READ:
    case QEMU_PLUGIN_DMA_WRITTEN:
        llc_device_access(first, last, event == QEMU_PLUGIN_DMA_WRITTEN);
        break;
    case QEMU_PLUGIN_DMA_TRANSLATED:
        iotlb_translate(domain, first, last);
        break;
    case QEMU_PLUGIN_DMA_INVALIDATED:
        iotlb_invalidate(domain, first, last, last - first == UINT64_MAX);
        break;
    case QEMU_PLUGIN_DMA_TABLES_INVALIDATED:
        iotlb_invalidate(domain, first, last, true);
        break;
    }
    g_mutex_unlock(&caches);
}

static void copied(unsigned int cpu, qemu_plugin_meminfo_t info,
                   uint64_t vaddr, void *unused)
{
    accessed(cpu, info, vaddr, NULL);
    if (qemu_plugin_mem_is_store(info) &&
        qemu_plugin_u64_get(COUNTER(bouncing), cpu)) {
        bytes[cpu].bounced += 1 << qemu_plugin_mem_size_shift(info);
    }
}

/* The argument holds a block's place in the table, and its length. */
static void profiled(unsigned int cpu, void *packed)
{
    uintptr_t value = (uintptr_t)packed;

    __atomic_fetch_add(&shared->blocks[value % MAX_BLOCKS].instructions,
                       value / MAX_BLOCKS, __ATOMIC_RELAXED);
}

/* Blocks that find the table full are counted with the last one tried. */
static uintptr_t place_of(uint64_t pc)
{
    uint64_t key = (int64_t)pc < 0 ? pc : 1;
    uintptr_t place = key % MAX_BLOCKS;

    for (int tries = 0; tries < 1000; tries++) {
        uint64_t found = __sync_val_compare_and_swap(&shared->blocks[place].pc,
                                                     0, key);

        if (!found || found == key) {
            break;
        }
        place = (place + 1) % MAX_BLOCKS;
    }
    return place;
}

static void translated(struct qemu_plugin_tb *tb, void *unused)
{
    size_t length = qemu_plugin_tb_n_insns(tb);
    uint64_t pc = qemu_plugin_tb_vaddr(tb);
    uint64_t code = ranges_kind(shared->code, pc);

    if (code != CODE_MEMCPY) {
        qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
            tb, QEMU_PLUGIN_INLINE_STORE_U64, COUNTER(bouncing), code);
    }
    qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
        tb, QEMU_PLUGIN_INLINE_ADD_U64, COUNTER(instructions), length);
    if (entries_have(shared->map, pc)) {
        qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
            tb, QEMU_PLUGIN_INLINE_ADD_U64, COUNTER(maps), 1);
    }
    if (entries_have(shared->unmap, pc)) {
        qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
            tb, QEMU_PLUGIN_INLINE_ADD_U64, COUNTER(unmaps), 1);
    }
    if (entries_have(shared->lend, pc)) {
        qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
            tb, QEMU_PLUGIN_INLINE_ADD_U64, COUNTER(loans), 1);
    }
    if (shared->profile) {
        qemu_plugin_register_vcpu_tb_exec_cb(
            tb, profiled, QEMU_PLUGIN_CB_NO_REGS,
            (void *)(length * MAX_BLOCKS + place_of(pc)));
    }
    for (size_t i = 0; i < length; i++) {
        struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);
        bool copies = code && !only_touches_stack(opcode_of(insn));

        qemu_plugin_register_vcpu_mem_cb(insn, copies ? copied : accessed,
                                         QEMU_PLUGIN_CB_NO_REGS,
                                         QEMU_PLUGIN_MEM_RW, NULL);
    }
}

static void idle(unsigned int cpu, void *unused)
{
    Counts *counts = qemu_plugin_scoreboard_find(board, cpu);

    counts->moved = bytes[cpu].moved;
    counts->bounced = bytes[cpu].bounced;
    shared->counts[cpu] = *counts;
}

static void arm(qemu_plugin_id_t id)
{
    llc_start(&shared->llc);
    iotlb_start(&shared->iotlb);
    if (shared->llc.sizes[0] || shared->iotlb.sizes[0]) {
        qemu_plugin_register_dma_cb(device_acted);
    }
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated, NULL);
    qemu_plugin_register_vcpu_idle_cb(id, idle, NULL);
}

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info,
                                           int argc, char **argv)
{
    board = qemu_plugin_scoreboard_new(sizeof(Counts));
    shared = shared_open(id, argc, argv, sizeof(*shared), arm);
    return !shared || info->system.max_vcpus > MAX_CPUS;
}
