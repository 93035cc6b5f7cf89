/*
 * Looks into the SMMUv3's tables and TLB, and changes neither
 *
 * This serves stage 1, which is all that the device offers by default.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "qemu/range.h"
#include "qemu/units.h"
#include "hw/adversary/iommu.h"
#include "hw/arm/smmuv3.h"
#include "system/address-spaces.h"
#include "smmuv3-internal.h"
#include "smmu-internal.h"

/* Damaged tables may lead to each other, and must not hang QEMU. */
#define MAX_ENTRIES (4 * MiB)

/*
 * What the device's next access would meet.  A configuration that the guest
 * has changed and not invalidated still counts.  @cfg is a copy.
 */
static SMMUTranslationStatus peek_config(SMMUDevice *sdev, SMMUTransCfg *cfg)
{
    SMMUv3State *s = sdev->smmu;
    SMMUTransCfg *cached = g_hash_table_lookup(s->smmu_state.configs, sdev);
    SMMUEventInfo event = { .inval_ste_allowed = true };

    if (!smmu_enabled(s)) {
        return FIELD_EX32(s->gbpa, GBPA, ABORT) ? SMMU_TRANS_ABORT :
                                                  SMMU_TRANS_BYPASS;
    }
    *cfg = cached ? *cached : (SMMUTransCfg) {};
    if (!cached && smmuv3_decode_config(&sdev->iommu, cfg, &event)) {
        return SMMU_TRANS_ERROR;
    }
    if (cfg->aborted) {
        return SMMU_TRANS_ABORT;
    }
    return cfg->bypassed ? SMMU_TRANS_BYPASS : SMMU_TRANS_SUCCESS;
}

void smmuv3_inspect(IOMMUMemoryRegion *mr, hwaddr addr, IOMMUInspection *seen)
{
    SMMUDevice *sdev = container_of(mr, SMMUDevice, iommu);
    SMMUv3State *s = sdev->smmu;
    SMMUState *bs = &s->smmu_state;
    SMMUTLBEntry *cached, live = {};
    SMMUTranslationStatus status;
    SMMUPTWEventInfo info = {};
    SMMUTransTableInfo *tt;
    SMMUTransCfg cfg;

    QEMU_LOCK_GUARD(&s->mutex);
    seen->overflows = bs->iotlb_overflows;
    status = peek_config(sdev, &cfg);
    if (status == SMMU_TRANS_BYPASS) {
        seen->live.translated_addr = addr;
        seen->live.perm = IOMMU_RW;
        seen->takes_translated = !smmu_enabled(s);
        return;
    }

    /* Another stage gets another name, so that no client takes it for this. */
    if (status == SMMU_TRANS_SUCCESS && cfg.stage != SMMU_STAGE_1) {
        seen->format = "smmuv3-stage2";
        return;
    }
    seen->format = "smmuv3";
    tt = status == SMMU_TRANS_SUCCESS ? select_tt(&cfg, addr) : NULL;
    if (!tt || tt->disabled) {
        return;
    }

    cached = smmu_iotlb_lookup(bs, &cfg, tt, addr);
    if (cached) {
        seen->cached = cached->entry;
    }
    walks_begin(smmu_get_sid(sdev), cfg.asid);
    /* Whatever can be written can be read, and the entry has all its rights. */
    if (!smmu_ptw(bs, &cfg, addr, IOMMU_RO, &live, &info)) {
        seen->live = live.entry;
    }
}

typedef struct Walk {
    IOMMUOutline *outline;
    int granule;
    int64_t entries_left;
} Walk;

/* A table of @level translates the @bits low bits of addresses from @base. */
static void outline_table(Walk *walk, hwaddr table, int level, int bits,
                          hwaddr base)
{
    int shift = level_shift(level, walk->granule);
    size_t count = 1ULL << (bits - shift);
    g_autofree uint64_t *entries = g_new(uint64_t, count);

    walk->entries_left -= count;
    if (walk->entries_left < 0 ||
        address_space_read(&address_space_memory, table, MEMTXATTRS_UNSPECIFIED,
                           entries, count * sizeof(*entries)) != MEMTX_OK) {
        return;
    }

    for (hwaddr i = 0; i < count; i++) {
        uint64_t pte = le64_to_cpu(entries[i]);
        hwaddr addr = base + (i << shift);

        if (is_table_pte(pte, level)) {
            outline_table(walk, PTE_ADDRESS(pte, walk->granule), level + 1,
                          shift, addr);
        } else if (!is_invalid_pte(pte)) {
            iommu_outline_add(walk->outline, addr, addr + (1ULL << shift) - 1);
        }
    }
}

static void outline_tables(IOMMUOutline *seen, SMMUTransCfg *cfg, bool upper)
{
    SMMUTransTableInfo *tt = &cfg->tt[upper];
    Walk walk = { seen, tt->granule_sz, MAX_ENTRIES };
    int bits = 64 - tt->tsz, stride = VMSA_STRIDE(tt->granule_sz), level;

    if (tt->disabled) {
        return;
    }
    level = VMSA_LEVELS - (bits - 4) / stride;
    outline_table(&walk, tt->ttb & ~VMSA_IDXMSK(bits, stride, level), level,
                  bits, upper ? -(1ULL << bits) : 0);
    if (walk.entries_left < 0) { /* then any address may be translated */
        iommu_outline_add(seen, 0, HWADDR_MAX);
    }
}

static int compare_starts(const void *one, const void *other)
{
    const Range *a = one, *b = other;

    return (a->lob > b->lob) - (a->lob < b->lob);
}

/* What is both mapped and cached is to be listed once. */
static void join_overlapping(GArray *ranges)
{
    Range *all = (Range *)ranges->data;
    unsigned int kept = 0;

    g_array_sort(ranges, compare_starts);
    for (unsigned int i = 0; i < ranges->len; i++) {
        if (kept && all[i].lob <= all[kept - 1].upb) {
            all[kept - 1].upb = MAX(all[kept - 1].upb, all[i].upb);
        } else {
            all[kept++] = all[i];
        }
    }
    g_array_set_size(ranges, kept);
}

void smmuv3_outline(IOMMUMemoryRegion *mr, IOMMUOutline *seen)
{
    SMMUDevice *sdev = container_of(mr, SMMUDevice, iommu);
    SMMUv3State *s = sdev->smmu;
    SMMUTranslationStatus status;
    SMMUTLBEntry *cached;
    GHashTableIter iter;
    SMMUIOTLBKey *key;
    SMMUTransCfg cfg;

    QEMU_LOCK_GUARD(&s->mutex);
    status = peek_config(sdev, &cfg);
    seen->bypassed = status == SMMU_TRANS_BYPASS;
    if (status != SMMU_TRANS_SUCCESS) {
        return;
    }
    if (cfg.stage != SMMU_STAGE_1) {
        iommu_outline_add(seen, 0, HWADDR_MAX);
        return;
    }

    outline_tables(seen, &cfg, false);
    outline_tables(seen, &cfg, true);
    g_hash_table_iter_init(&iter, s->smmu_state.iotlb);
    while (g_hash_table_iter_next(&iter, (void **)&key, (void **)&cached)) {
        if (key->asid == cfg.asid && key->vmid == cfg.s2cfg.vmid) {
            iommu_outline_add(seen, key->iova,
                              key->iova | cached->entry.addr_mask);
        }
    }
    join_overlapping(seen->others);
}
