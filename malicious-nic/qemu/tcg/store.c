/*
 * Keeps translated blocks in a file, for every QEMU that meets the same code
 *
 * Most of a boot goes to translating code that runs once, and every boot of a
 * kernel translates the same.  A block is taken from the file only if all that
 * its translation depended on is equal: the guest's bytes, their place in the
 * page, the block's flags, the CPU model, the host's CPU and this program.  So
 * it is the code that the translator would make, whatever kernel runs.
 *
 * The file is a hash table that only grows, and needs no lock.  Any part of it
 * may be damaged: offsets are checked, and each record has a checksum.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/cacheinfo.h"
#include "qemu/error-report.h"
#include "qemu/plugin.h"
#include "qemu/units.h"
#include "qemu/xxhash.h"
#include "qapi/error.h"
#include "accel/tcg/code-hook.h"
#include "exec/target_page.h"
#include "exec/translation-block.h"
#include "host/cpuinfo.h"
#include "hw/core/cpu.h"
#include "tcg/store.h"
#include "tcg/tcg.h"

#define BUCKETS (1 << 19)
#define MAX_CHAIN 24
#define MAX_BRANCHES 256
#define MAX_GUEST_CODE (4 * KiB)
/* A block's length is known only once it is found, so its key has its start. */
#define KEY_BYTES 16

typedef struct Store {
    uint64_t used; /* of the bytes after this structure; may pass their end */
    uint32_t buckets[BUCKETS]; /* offsets in the file, or 0 */
} Store;

typedef struct Key {
    uint64_t setting;
    uint64_t cs_base;
    uint32_t flags, cflags;
    uint64_t page_offset;
    uint8_t start[KEY_BYTES];
} Key;

typedef struct Branch {
    uint16_t place;
    uint16_t to_prologue; /* or else to one of QEMU's functions */
    int32_t target; /* from base_of() */
} Branch;

/* Followed by the branches, the guest's code, and the host's */
typedef struct Record {
    uint32_t next;
    uint32_t size; /* a multiple of 8 */
    uint64_t checksum; /* of all that follows */
    Key key;
    uint32_t host_size, code_size; /* with the search data, and without */
    uint16_t guest_size, icount;
    uint16_t jmp_reset_offset[2], jmp_insn_offset[2];
    uint32_t branch_count;
    Branch branches[];
} Record;

/* Of the block that this thread translates */
typedef struct Draft {
    bool wanted;
    Key key;
    const Record *known;
    const uint8_t *code;
    size_t guest_size, branch_count;
    uint8_t guest_code[MAX_GUEST_CODE];
    Branch branches[MAX_BRANCHES];
} Draft;

static Store *store;
static size_t capacity;
static uint64_t program, setting;
static bool checking;
static __thread Draft draft;

static uint64_t digest(uint64_t sum, const void *data, size_t size)
{
    for (size_t at = 0; at + 8 <= size; at += 8) {
        sum = XXH64_round(sum, ldq_he_p(data + at));
    }
    return XXH64_avalanche(sum);
}

static uint64_t checksum_of(const Record *record)
{
    return digest(record->size, &record->key,
                  record->size - offsetof(Record, key));
}

static uint8_t *guest_code_of(const Record *record)
{
    return (uint8_t *)&record->branches[record->branch_count];
}

static uint8_t *host_code_of(const Record *record)
{
    return guest_code_of(record) + record->guest_size;
}

static uint32_t *bucket_of(const Key *key)
{
    return &store->buckets[digest(0, key, sizeof(*key)) % BUCKETS];
}

static intptr_t base_of(const Branch *branch)
{
    return (intptr_t)(branch->to_prologue ? tcg_code_gen_epilogue
                                          : (const void *)__executable_start);
}

void *tb_store_buffer_hint(size_t size)
{
    uintptr_t end = QEMU_ALIGN_DOWN((uintptr_t)__executable_start, 2 * MiB);

    return end > size ? (void *)QEMU_ALIGN_DOWN(end - size, 2 * MiB) : NULL;
}

bool tb_store_open(const char *path, bool check, Error **errp)
{
    struct stat file, self;
    void *mapped = MAP_FAILED;
    int fd = qemu_open(path, O_RDWR, errp);

    if (fd < 0) {
        return false;
    }
    errno = EINVAL;
    if (!fstat(fd, &file) && !stat("/proc/self/exe", &self) &&
        file.st_size > sizeof(Store) && file.st_size <= UINT32_MAX) {
        mapped = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED,
                      fd, 0);
    }
    if (mapped == MAP_FAILED) {
        error_setg_errno(errp, errno, "Cannot keep translations in %s", path);
    } else {
        uint64_t identity[] = {
            self.st_ino, self.st_size, self.st_mtim.tv_sec,
            self.st_mtim.tv_nsec, self.st_ctim.tv_sec, self.st_ctim.tv_nsec,
            cpuinfo, qemu_icache_linesize,
        };

        store = mapped;
        capacity = file.st_size;
        checking = check;
        program = digest(0, identity, sizeof(identity));
    }
    close(fd);
    return store;
}

void tb_store_describe(const void *cpu_model, size_t size)
{
    assert(size % 8 == 0);
#if defined(HOST_X86_64) && !defined(CONFIG_TCG_INTERPRETER)
    /* Only this backend notes its branches. */
    if (store && !setting && !tcg_splitwx_diff) {
        setting = digest(program, cpu_model, size);
    }
#endif
}

static bool is_instrumented(CPUState *cpu, uint64_t pc)
{
#ifdef CONFIG_PLUGIN
    if (test_bit(QEMU_PLUGIN_EV_VCPU_TB_TRANS, cpu->plugin_state->event_mask)) {
        return true;
    }
#endif
    return code_hook && code_hook->wanted(pc);
}

static bool is_for(const Record *record, const uint8_t *guest_code, size_t room)
{
    size_t before = sizeof(*record) + record->branch_count * sizeof(Branch);

    return !memcmp(&record->key, &draft.key, sizeof(Key)) &&
           record->guest_size <= room &&
           before + record->guest_size + record->host_size <= record->size &&
           !memcmp(guest_code_of(record), guest_code, record->guest_size) &&
           checksum_of(record) == record->checksum;
}

/* KASLR makes new versions of some blocks in each boot, so chains are cut. */
static const Record *find(const uint8_t *guest_code, size_t room)
{
    size_t at = qatomic_load_acquire(bucket_of(&draft.key));

    for (int i = 0; i < MAX_CHAIN; i++) {
        const Record *record = (void *)store + at;

        if (at < sizeof(Store) || at > capacity - sizeof(Record) ||
            record->size > capacity - at) {
            return NULL;
        }
        if (is_for(record, guest_code, room)) {
            return record;
        }
        at = record->next;
    }
    return NULL;
}

/* Writes to @to the code that would run at @code. */
static bool place(const Record *record, uint8_t *to, const uint8_t *code)
{
    memcpy(to, host_code_of(record), record->host_size);
    for (size_t i = 0; i < record->branch_count; i++) {
        const Branch *branch = &record->branches[i];
        intptr_t distance = base_of(branch) + branch->target -
                            (intptr_t)(code + branch->place + 4);

        if (distance != (int32_t)distance) {
            return false;
        }
        stl_he_p(to + branch->place, distance);
    }
    return true;
}

size_t tb_store_take(CPUState *cpu, TranslationBlock *tb, uint64_t pc,
                     const uint8_t *guest_code)
{
    size_t room = MIN(-(pc | TARGET_PAGE_MASK), MAX_GUEST_CODE);
    uint8_t *code = (uint8_t *)tb->tc.ptr;
    const Record *record;

    draft.wanted = false;
    if (!setting || tb_page_addr0(tb) == -1 || !(tb->cflags & CF_PCREL) ||
        is_instrumented(cpu, pc)) {
        return 0;
    }
    draft.key = (Key) {
        setting, tb->cs_base, tb->flags, tb->cflags, pc & ~TARGET_PAGE_MASK
    };
    memcpy(draft.key.start, guest_code, MIN(room, KEY_BYTES));
    record = find(guest_code, room);
    if (!record || checking) {
        draft.wanted = true;
        draft.known = record;
        draft.code = code;
        draft.branch_count = 0;
        draft.guest_size = room;
        memcpy(draft.guest_code, guest_code, room);
        return 0;
    }
    if (code + record->host_size > (uint8_t *)tcg_ctx->code_gen_highwater ||
        !place(record, code, code)) {
        return 0;
    }
    tb->size = record->guest_size;
    tb->icount = record->icount;
    tb->tc.size = record->code_size;
    for (int i = 0; i < 2; i++) {
        tb->jmp_reset_offset[i] = record->jmp_reset_offset[i];
        tb->jmp_insn_offset[i] = record->jmp_insn_offset[i];
    }
    if (code_translated) {
        code_translated(pc, tb->size, guest_code_of(record));
    }
    return record->host_size;
}

void tb_store_refuse(void)
{
    draft.wanted = false;
}

void tb_store_note_branch(const void *at, const void *target)
{
    Branch branch = { (const uint8_t *)at - draft.code,
                      in_code_gen_buffer(target) };
    bool in_program = target >= (const void *)__executable_start &&
                      target < (const void *)etext;

    if (!draft.wanted || (target >= (const void *)draft.code && target < at)) {
        return; /* a slow path returns to its own block */
    }
    if (draft.branch_count == MAX_BRANCHES ||
        !(in_program || branch.to_prologue)) {
        tb_store_refuse();
        return;
    }
    branch.target = (intptr_t)target - base_of(&branch);
    draft.branches[draft.branch_count++] = branch;
}

static void check(const Record *known, const TranslationBlock *tb, size_t size)
{
    g_autofree uint8_t *code = g_malloc(known->host_size);

    if (known->guest_size != tb->size || known->icount != tb->icount ||
        known->host_size != size || known->code_size != tb->tc.size ||
        !place(known, code, draft.code) || memcmp(code, draft.code, size)) {
        error_report("A stored block differs from its translation");
        abort();
    }
}

static void add(const TranslationBlock *tb, size_t host_size)
{
    size_t branches = draft.branch_count * sizeof(Branch);
    size_t size = ROUND_UP(sizeof(Record) + branches + tb->size + host_size, 8);
    uint64_t at = qatomic_fetch_add(&store->used, size);
    uint32_t *bucket = bucket_of(&draft.key);
    Record *record;

    if (at > capacity || sizeof(Store) + at + size > capacity) {
        return;
    }
    /* It is summed where no other process can write, whatever the file says. */
    record = g_malloc0(size);
    *record = (Record) {
        .next = qatomic_read(bucket), .size = size, .key = draft.key,
        .host_size = host_size, .code_size = tb->tc.size,
        .guest_size = tb->size, .icount = tb->icount,
        .branch_count = draft.branch_count,
    };
    for (int i = 0; i < 2; i++) {
        record->jmp_reset_offset[i] = tb->jmp_reset_offset[i];
        record->jmp_insn_offset[i] = tb->jmp_insn_offset[i];
    }
    memcpy(record->branches, draft.branches, branches);
    memcpy(guest_code_of(record), draft.guest_code, tb->size);
    memcpy(host_code_of(record), draft.code, host_size);
    record->checksum = checksum_of(record);
    memcpy((void *)(store + 1) + at, record, size);
    /* If two add to a bucket at once, one's block is translated again. */
    qatomic_store_release(bucket, sizeof(Store) + at);
    g_free(record);
}

void tb_store_put(const TranslationBlock *tb, const uint8_t *guest_code,
                  size_t size)
{
    /* A device may have written the code while it was being translated. */
    if (draft.wanted && tb_page_addr0(tb) != -1 && tb_page_addr1(tb) == -1 &&
        tb->size <= draft.guest_size &&
        !memcmp(guest_code, draft.guest_code, tb->size)) {
        if (draft.known) {
            check(draft.known, tb, size);
        } else {
            add(tb, size);
        }
    }
    draft.wanted = false;
}
