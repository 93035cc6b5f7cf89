/*
 * Tells which of the kernel's code has run
 *
 * TCG translates a block only when it is about to run, so noting the
 * translations costs nothing while the guest runs.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "qemu/units.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "qapi/util.h"
#include "accel/tcg/code-hook.h"
#include "hw/core/cpu.h"
#include "system/runstate.h"
#include "loans.h"

#define PAGE (4 * KiB)

/* A module may take the place of freed code, so a block has its first bytes. */
typedef struct Block {
    uint16_t offset, size;
    uint8_t start[CODE_HOOK_START];
} Block;

static QemuMutex lock;
static GHashTable *pages; /* by address, a GArray of the blocks in each */

static void translated(uint64_t pc, uint16_t size, const uint8_t *start)
{
    Block block = { pc % PAGE, size };
    GArray *blocks;

    if ((int64_t)pc >= 0) {
        return;
    }
    memcpy(block.start, start, MIN(size, sizeof(block.start)));

    QEMU_LOCK_GUARD(&lock);
    blocks = g_hash_table_lookup(pages, (void *)(pc - block.offset));
    if (!blocks) {
        blocks = g_array_new(false, false, sizeof(Block));
        g_hash_table_insert(pages, (void *)(pc - block.offset), blocks);
    }
    for (unsigned int i = 0; i < blocks->len; i++) {
        if (!memcmp(&g_array_index(blocks, Block, i), &block, sizeof(block))) {
            return;
        }
    }
    g_array_append_val(blocks, block);
}

void qmp_observer_cover(Error **errp)
{
    if (!pages) {
        qemu_mutex_init(&lock);
        pages = g_hash_table_new(NULL, NULL);
        code_translated = translated;
    }
}

static void add_blocks(GArray *ran, uint64_t page, const uint8_t *code)
{
    GArray *blocks = g_hash_table_lookup(pages, (void *)page);

    for (unsigned int i = 0; blocks && i < blocks->len; i++) {
        Block *block = &g_array_index(blocks, Block, i);
        uint64_t found[] = { page + block->offset, block->size };

        if (!memcmp(code + block->offset, block->start,
                    MIN(block->size, sizeof(block->start)))) {
            g_array_append_vals(ran, found, ARRAY_SIZE(found));
        }
    }
}

static void add_sites(ObserverCoverage *coverage, uint64_t page,
                      const uint8_t *code, GHashTable *targets)
{
    const Convention *convention = guest_convention();

    for (int at = 0; at < PAGE; at += convention->step) {
        ObserverFrame site = { .address = page + at, .has_target = true };

        site.target = convention->jump_target(code + at, site.address);
        if (g_hash_table_contains(targets, (void *)site.target)) {
            QAPI_LIST_PREPEND(coverage->sites, g_memdup2(&site, sizeof(site)));
        }
    }
}

ObserverCoverage *qmp_observer_coverage(uint64List *addresses,
                                        uint64List *callees, Error **errp)
{
    g_autoptr(GArray) ran = g_array_new(false, false, sizeof(uint64_t));
    g_autoptr(GHashTable) targets = g_hash_table_new(NULL, NULL);
    ObserverCoverage *coverage;

    if (!pages || runstate_is_running()) {
        error_setg(errp, "This needs observer-cover, and a stopped guest");
        return NULL;
    }
    for (; callees; callees = callees->next) {
        g_hash_table_add(targets, (void *)callees->value);
    }

    QEMU_LOCK_GUARD(&lock);
    coverage = g_new0(ObserverCoverage, 1);
    for (; addresses; addresses = addresses->next) {
        uint64_t page = QEMU_ALIGN_DOWN(addresses->value, PAGE);
        uint8_t code[PAGE + CODE_HOOK_START] = {};

        if (!cpu_memory_rw_debug(first_cpu, page, code, PAGE, false)) {
            cpu_memory_rw_debug(first_cpu, page + PAGE, code + PAGE,
                                CODE_HOOK_START, false);
            add_blocks(ran, page, code);
            add_sites(coverage, page, code, targets);
        }
    }
    coverage->blocks = g_base64_encode((guchar *)ran->data,
                                       ran->len * sizeof(uint64_t));
    return coverage;
}
