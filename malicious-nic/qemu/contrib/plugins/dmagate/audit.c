/*
 * Finds double reads, and kernel addresses, in memory that a device can reach
 *
 * Each byte that the kernel touches while the device can write it is marked
 * with the place in the code.  Reading a marked byte is a double read, also
 * after the device has lost the page.  The device's honest write, or the
 * kernel's once the page is private, takes the mark away.
 *
 * What the device wrote is followed on a private page too.  Reading that twice
 * is harmless, and is reported with no WAY_ bit, so that the harness knows
 * what another run may find if its IOTLB is invalidated a little later.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "audit.h"

#define KERNEL_SPACE 0xffff800000000000ULL
#define MARK_NONE 0
#define MARK_NEWS 0xffff /* the device wrote it */

/* struct skb_shared_info starts on a cache line. */
#define LINE_BYTES 64
#define SHARED_INFO_LINES 0x1fULL
#define SHARED_INFO_DATAREF 32

#define RECENT_LOADS 8

/* An instruction's callback gets its address, with these in the top bits. */
#define INFO_SHIFT 48
#define INFO_KIND 3     /* of helper */
#define INFO_REPEATS 4  /* a string move, which starts over after a fault */
#define INFO_BUILDS 8   /* in a function that sets up an skb_shared_info */
#define INFO_LOGIC 16   /* and, or, xor, or arithmetic with a constant */

typedef struct Access {
    uint64_t pc, vaddr, physical, value;
    unsigned int size, info;
    bool is_store;
} Access;

/* Devices write from other threads. */
static GMutex lock;

/* The call of a helper that is running, and the bytes that it has read */
static struct {
    uint64_t number, caller, first, end;
} call;

/* The last load of a string move */
static struct {
    uint64_t pc, physical;
    bool faulted;
} move;

/* The last loads of the device's data from coherent memory */
static struct {
    uint64_t pc, physical, calls;
    unsigned int size;
} recent[RECENT_LOADS];

/* For each page, a bit for each cache line that holds an skb_shared_info */
static uint64_t shared_infos[MAX_PAGES];

static uint16_t site_of(const Access *access)
{
    if (!(access->info & INFO_KIND)) {
        return site_at(access->pc);
    }
    if (call.number != callers_calls_so_far()) {
        call.number = callers_calls_so_far();
        call.caller = callers_of_helper() ?: access->pc;
        call.first = UINT64_MAX;
        call.end = 0;
    }
    return site_at(call.caller);
}

static void report(Event event, Mark way, uint64_t physical)
{
    if (way.flags & WAYS && pages[physical >> PAGE_SHIFT]->coherent) {
        event.address = physical;
    }
    event.lender = way.lender;
    event.flags |= way.flags;
    count_event(event);
}

static void unmap_returned(void)
{
    g_mutex_lock(&lock);
    reach_now_late();
    g_mutex_unlock(&lock);
}

static uint64_t line_of(uint64_t physical)
{
    return 1ULL << physical % PAGE_BYTES / LINE_BYTES;
}

static Mark way_to(uint64_t physical, bool to_write)
{
    uint64_t pfn = physical >> PAGE_SHIFT;
    Mark way = reach_way_to(pages[pfn], physical % PAGE_BYTES, to_write);

    if (way.flags && shared_infos[pfn] & line_of(physical)) {
        way.flags |= IS_SHARED_INFO;
    }
    return way;
}

/* One begins when its dataref is set to 1, and ends when it is wiped. */
static void follow_shared_info(uint64_t physical, unsigned int info,
                               qemu_plugin_meminfo_t meminfo)
{
    uint64_t *lines = &shared_infos[physical >> PAGE_SHIFT];
    Page *page = pages[physical >> PAGE_SHIFT];

    if (!qemu_plugin_mem_is_store(meminfo)) {
        return;
    }
    if (!(info & INFO_BUILDS)) {
        *lines &= ~line_of(physical);
    } else if (physical % LINE_BYTES == SHARED_INFO_DATAREF &&
               qemu_plugin_mem_size_shift(meminfo) == 2 &&
               qemu_plugin_mem_get_value(meminfo).data.u32 == 1) {
        *lines |= SHARED_INFO_LINES * line_of(physical);
        /* The fields before dataref have just been zeroed. */
        for (int i = 1; page && page->marks && i <= SHARED_INFO_DATAREF; i++) {
            page->marks[physical % PAGE_BYTES - i].flags |= IS_SHARED_INFO;
        }
    }
}

/* e1000e's ~0 is not one. */
static bool is_kernel_address(uint64_t value)
{
    uint64_t physical;

    return value >= KERNEL_SPACE &&
           qemu_plugin_translate_vaddr(value, &physical);
}

static Mark *marks_at(Page *page, uint64_t physical)
{
    if (!page->marks) {
        page->marks = g_new0(Mark, PAGE_BYTES);
    }
    return page->marks + physical % PAGE_BYTES;
}

static void mark(Page *page, uint64_t physical, unsigned int size, Mark as)
{
    if (page->marks || as.site != MARK_NONE) {
        Mark *marks = marks_at(page, physical);

        for (unsigned int i = 0; i < size; i++) {
            marks[i] = as;
        }
    }
}

static Mark mark_by(uint16_t site, uint64_t physical)
{
    Mark way = way_to(physical, true);

    way.site = site;
    return way;
}

/* Nobody saw the page being filled, so what it holds goes to who mapped it. */
static void now_in_reach(uint64_t pfn, bool readable, bool writable)
{
    g_autoptr(GByteArray) bytes = g_byte_array_new();
    uint64_t physical = pfn << PAGE_SHIFT;
    uint16_t reported = 0;

    if (shared->state != STATE_ARMED) {
        return;
    }
    qemu_plugin_read_memory_hwaddr(physical, bytes, PAGE_BYTES);
    for (int at = 0; at < PAGE_BYTES; at += 8) {
        uint16_t site;
        Mark way;

        if (!is_kernel_address(*(uint64_t *)(bytes->data + at))) {
            continue;
        }
        site = site_at(callers_of_last_map());
        if (writable) {
            way = mark_by(site, physical + at);
            way.flags |= IS_AT_MAP;
            mark(pages[pfn], physical + at, 8, way);
        }
        way = way_to(physical + at, false);
        if (readable && way.flags & ~reported) { /* once for a page and way */
            report((Event) { POINTER_EXPOSED, 8, site, .flags = IS_AT_MAP },
                   way, physical);
            reported |= way.flags;
        }
    }
}

static void stored(Page *page, const Access *access)
{
    bool relied_on = page->writers &&
                     (access->info & INFO_KIND) != HELPER_CLEARS;
    Mark as = { };

    if (relied_on) {
        as = mark_by(site_of(access), access->physical);
        if (access->info & INFO_LOGIC) {
            shared->sites[as.site].updates = true;
        }
    }
    mark(page, access->physical, access->size, as);
    if (page->readers && is_kernel_address(access->value)) {
        report((Event) { POINTER_EXPOSED, 8, site_of(access) },
               way_to(access->physical, false), access->physical);
    }
}

/* A copy may overlap its loads, but only one of them ends up in the result. */
static bool is_same_copy(const Access *access, unsigned int i)
{
    return access->info & INFO_KIND &&
           call.first <= access->vaddr + i && access->vaddr + i < call.end;
}

/* Has another instruction read these bytes since the last call or return? */
static bool is_at_once(const Access *access)
{
    static unsigned int next;
    uint64_t calls = callers_calls_so_far();
    bool found = false;

    for (int i = 0; i < RECENT_LOADS; i++) {
        found |= recent[i].calls == calls && recent[i].pc != access->pc &&
                 recent[i].physical < access->physical + access->size &&
                 access->physical < recent[i].physical + recent[i].size;
    }
    recent[next++ % RECENT_LOADS] = (typeof(*recent)) {
        access->pc, access->physical, calls, access->size
    };
    return found;
}

static void loaded(Page *page, const Access *access)
{
    Mark *marks, now, earlier = { }, exposed = { };
    uint16_t at_once = 0;
    bool is_data = false;
    Site *site;

    if ((access->info & INFO_KIND) == HELPER_SUMS ||
        (!page->writers && !page->marks)) {
        return;
    }
    marks = marks_at(page, access->physical);
    for (unsigned int i = 0; i < access->size; i++) {
        is_data |= marks[i].flags & IS_DATA;
        if (marks[i].flags & WAYS) {
            exposed = marks[i];
        }
    }
    if (!page->writers && !exposed.site && !is_data) {
        return;
    }
    if (access->info & INFO_REPEATS) {
        bool again = move.faulted && move.physical == access->physical;

        move = (typeof(move)) { access->pc, access->physical };
        if (again) {
            return;
        }
    }

    now = mark_by(site_of(access), access->physical);
    site = &shared->sites[now.site];
    if (page->writers && page->coherent) {
        site->saw_data |= is_data;
        site->saw_nothing |= !is_data;
        at_once = is_data && is_at_once(access) ? IS_AT_ONCE : 0;
    }
    for (unsigned int i = 0; i < access->size; i++) {
        uint16_t data = marks[i].flags & IS_DATA;

        if (marks[i].site == MARK_NEWS) {
            site->saw_news = true;
        } else if (marks[i].site != MARK_NONE && !is_same_copy(access, i) &&
                   (marks[i].flags & WAYS || !(earlier.flags & WAYS))) {
            earlier = marks[i];
        }
        /* On a private page, this read sees what all later ones will. */
        marks[i] = page->writers || data ? now : (Mark) { };
        marks[i].flags |= data;
    }
    if (access->info & INFO_KIND) {
        call.first = MIN(call.first, access->vaddr);
        call.end = MAX(call.end, access->vaddr + access->size);
    }

    if (earlier.site != MARK_NONE) {
        report((Event) { DOUBLE_READ, access->size, now.site, earlier.site,
                         .flags = at_once }, earlier, access->physical);
    }
    if ((page->writers || exposed.site) && is_kernel_address(access->value)) {
        report((Event) { POINTER_TRUSTED, 8, now.site },
               exposed.site ? exposed : now, access->physical);
    }
}

static void __attribute__((noinline))
page_accessed(Page *page, uint64_t physical, qemu_plugin_meminfo_t meminfo,
              uint64_t vaddr, unsigned int size, uintptr_t packed)
{
    Access access = {
        .pc = packed | UINT64_MAX << INFO_SHIFT,
        .vaddr = vaddr,
        .physical = physical,
        .size = size,
        .info = packed >> INFO_SHIFT,
        .is_store = qemu_plugin_mem_is_store(meminfo),
    };

    if (qemu_plugin_mem_size_shift(meminfo) == 3) {
        access.value = qemu_plugin_mem_get_value(meminfo).data.u64;
    }

    g_mutex_lock(&lock);
    shared->accesses += page->readers || page->writers;
    if (access.is_store) {
        stored(page, &access);
    } else {
        loaded(page, &access);
    }
    if (access.is_store && page->table) {
        reach_table_written(page->table, physical % PAGE_BYTES, size);
    }
    g_mutex_unlock(&lock);
}

static void accessed(unsigned int cpu, qemu_plugin_meminfo_t meminfo,
                     uint64_t vaddr, void *packed)
{
    unsigned int left = 1 << qemu_plugin_mem_size_shift(meminfo);
    unsigned int info = (uintptr_t)packed >> INFO_SHIFT;

    while (left) {
        unsigned int size = MIN(left, PAGE_BYTES - vaddr % PAGE_BYTES);
        uint64_t physical = qemu_plugin_hwaddr_phys_addr(
            qemu_plugin_get_hwaddr(meminfo, vaddr));
        uint64_t pfn = physical >> PAGE_SHIFT;

        if (pfn < MAX_PAGES &&
            (info & INFO_BUILDS ||
             ((info & INFO_KIND) == HELPER_CLEARS && shared_infos[pfn]))) {
            g_mutex_lock(&lock);
            follow_shared_info(physical, info, meminfo);
            g_mutex_unlock(&lock);
        }
        if (pfn < MAX_PAGES && pages[pfn]) {
            page_accessed(pages[pfn], physical, meminfo, vaddr, size,
                          (uintptr_t)packed);
        }
        vaddr += size;
        left -= size;
    }
}

static void faulted(unsigned int cpu, enum qemu_plugin_discon_type type,
                    uint64_t from_pc, uint64_t to_pc, void *unused)
{
    move.faulted |= from_pc == move.pc;
}

static void device_acted(enum qemu_plugin_dma_event event, int domain,
                         uint64_t first, uint64_t last)
{
    g_mutex_lock(&lock);
    if (event == QEMU_PLUGIN_DMA_INVALIDATED) {
        if (domain < 0 || domain == shared->domain) {
            reach_invalidated(first, last);
        }
    } else if (event == QEMU_PLUGIN_DMA_WRITTEN) {
        for (; first <= last; first = (first | (PAGE_BYTES - 1)) + 1) {
            uint64_t pfn = first >> PAGE_SHIFT;
            uint64_t end = MIN(last, first | (PAGE_BYTES - 1));
            Mark news = { MARK_NEWS, .flags = IS_DATA };

            if (pfn < MAX_PAGES && pages[pfn]) {
                mark(pages[pfn], first, end - first + 1,
                     pages[pfn]->writers ? news : (Mark) { });
                shared_infos[pfn] &= ~(2 * line_of(end) - line_of(first));
            }
        }
    }
    g_mutex_unlock(&lock);
}

static bool is_logic(uint8_t opcode)
{
    switch (opcode & ~1) {
    case 0x08: /* or */
    case 0x20: /* and */
    case 0x30: /* xor */
    case 0x80: /* with a constant */
    case 0x82:
        return true;
    default:
        return false;
    }
}

static void translated(struct qemu_plugin_tb *tb, void *unused)
{
    uintptr_t kind;

    if (qemu_plugin_tb_vaddr(tb) < KERNEL_SPACE) {
        return;
    }
    kind = ranges_kind(shared->helpers, qemu_plugin_tb_vaddr(tb));
    if (ranges_kind(shared->builders, qemu_plugin_tb_vaddr(tb))) {
        kind |= INFO_BUILDS;
    }
    for (size_t i = 0; i < qemu_plugin_tb_n_insns(tb); i++) {
        struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);
        uint64_t pc = qemu_plugin_insn_vaddr(insn) % (1ULL << INFO_SHIFT);
        uint8_t opcode = opcode_of(insn);
        uintptr_t info = kind | ((opcode & ~1) == 0xa4 ? INFO_REPEATS : 0);

        info |= is_logic(opcode) ? INFO_LOGIC : 0;
        callers_instrument(insn, opcode);
        if (!only_touches_stack(opcode)) {
            qemu_plugin_register_vcpu_mem_cb(insn, accessed,
                                             QEMU_PLUGIN_CB_R_REGS,
                                             QEMU_PLUGIN_MEM_RW,
                                             (void *)(info << INFO_SHIFT | pc));
        }
    }
}

static void arm(qemu_plugin_id_t id)
{
    events_start();
    callers_start(unmap_returned, reach_share);
    reach_start(now_in_reach);
    qemu_plugin_register_vcpu_discon_cb(id, QEMU_PLUGIN_DISCON_EXCEPTION,
                                        faulted, NULL);
    qemu_plugin_register_dma_cb(device_acted);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated, NULL);
}

QEMU_PLUGIN_EXPORT int qemu_plugin_install(qemu_plugin_id_t id,
                                           const qemu_info_t *info,
                                           int argc, char **argv)
{
    shared = shared_open(id, argc, argv, sizeof(*shared), arm);
    return !shared || info->system.max_vcpus != 1;
}
