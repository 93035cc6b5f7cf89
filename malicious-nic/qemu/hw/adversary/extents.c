/*
 * Remembers which memory each live loan lends, to find it when that is freed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/host-utils.h"
#include "qemu/units.h"
#include "hw/core/cpu.h"
#include "loans.h"

/* Linux's array of struct page begins at a multiple of this much memory. */
#define FIRST_PAGE_ALIGNMENT (512 * MiB)
/* kmalloc() takes anything larger straight from the page allocator. */
#define OBJECT_PAGES 2

/* Of Linux's struct page, and struct slab from Linux 6.2 on and before that */
enum { PAGE_HEAD = 8, SLAB_CACHE = 8, OLD_SLAB_CACHE = 24 };
/* The sizes in a struct kmem_cache lie among this many 32-bit words. */
#define CACHE_WORDS 48

uint32_t loans_page = 4 * KiB;

/*
 * The extents, by the address of each struct page that they cover, and by the
 * number of their first physical page.  The two kinds of key never meet.
 */
static GHashTable *extents;

static uint64_t first_page; /* the struct page of physical address 0 */

/* The struct page of physical address 0 if @page is that of @physical, or 0 */
static uint64_t page_of_zero(uint64_t page, uint64_t physical)
{
    uint64_t found = page - physical / loans_page * STRUCT_PAGE_SIZE;

    return found % (FIRST_PAGE_ALIGNMENT / loans_page * STRUCT_PAGE_SIZE) ?
           0 : found;
}

void pages_learn(uint64_t page, uint64_t physical)
{
    first_page = page_of_zero(page, physical) ?: first_page;
}

uint64_t pages_physical(uint64_t page)
{
    return first_page ?
           (page - first_page) / STRUCT_PAGE_SIZE * loans_page : UINT64_MAX;
}

uint64_t pages_at(uint64_t physical)
{
    return first_page ?
           first_page + physical / loans_page * STRUCT_PAGE_SIZE : 0;
}

static GSList *extents_at(uint64_t key)
{
    return extents ? g_hash_table_lookup(extents, (void *)key) : NULL;
}

static void index_extent(Extent *extent, GSList *(*change)(GSList *, void *))
{
    uint64_t end = extent->physical % loans_page + extent->length;
    uint64_t pages = extent->page ? DIV_ROUND_UP(end, loans_page) : 0;

    extents = extents ?: g_hash_table_new(NULL, NULL);
    for (uint64_t i = 0; i <= pages; i++) {
        uint64_t key = i < pages ? extent->page + i * STRUCT_PAGE_SIZE :
                                   extent->physical / loans_page;
        GSList *changed = change(extents_at(key), extent);

        if (changed) {
            g_hash_table_insert(extents, (void *)key, changed);
        } else {
            g_hash_table_remove(extents, (void *)key);
        }
    }
}

void extent_add(const Extent *given)
{
    Extent *extent = g_memdup2(given, sizeof(*given));

    extent->loan->extents = g_slist_prepend(extent->loan->extents, extent);
    index_extent(extent, g_slist_prepend);
}

static GSList *without(GSList *list, void *extent)
{
    return g_slist_remove(list, extent);
}

static void forget(void *extent)
{
    index_extent(extent, without);
    g_free(extent);
}

void extents_forget(Loan *loan)
{
    g_clear_slist(&loan->extents, forget);
}

const Extent *extent_of_pages(uint64_t page, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        GSList *found = extents_at(page + i * STRUCT_PAGE_SIZE);

        if (found) {
            return found->data;
        }
    }
    return NULL;
}

/*
 * The size of a struct kmem_cache's objects, or 0 if it is none.  Its layout
 * varies, but it has their distance, their size, and the distance's reciprocal
 * in a row, which nothing else has.
 */
static uint32_t size_in_cache(CPUState *cpu, uint64_t cache)
{
    uint32_t words[CACHE_WORDS];

    if (cpu_memory_rw_debug(cpu, cache, words, sizeof(words), false)) {
        return 0;
    }
    for (int i = 0; i + 3 < CACHE_WORDS; i++) {
        uint32_t step = le32_to_cpu(words[i]), size = le32_to_cpu(words[i + 1]);
        int bits = 32 - clz32(step - 1);

        if (size && size <= step && step >= 8 &&
            le32_to_cpu(words[i + 2]) ==
            ((BIT_ULL(bits) - step) << 32) / step + 1 &&
            lduw_le_p(&words[i + 3]) == ((bits - 1) << 8 | 1)) {
            return size;
        }
    }
    return 0;
}

/* Whether the slab object at @physical has some of the extent */
static bool is_in_object(CPUState *cpu, const Extent *extent, uint64_t physical)
{
    uint64_t zero = page_of_zero(extent->page, extent->physical), head, size;

    if (extent->physical <= physical) {
        return physical - extent->physical < extent->length;
    }
    if (!extent->page || !zero) {
        return false; /* the device has a copy, or its page is not known */
    }

    /* A tail page has its head's address or a mask for it, and bit 0 set. */
    head = guest_word(cpu, extent->page + PAGE_HEAD);
    head = head & 1 ? extent->page & head : extent->page;
    if (zero + physical / loans_page * STRUCT_PAGE_SIZE < head) {
        return false;
    }
    size = size_in_cache(cpu, guest_word(cpu, head + SLAB_CACHE)) ?:
           size_in_cache(cpu, guest_word(cpu, head + OLD_SLAB_CACHE));
    return extent->physical - physical < size;
}

static const Extent *extent_from(CPUState *cpu, uint64_t physical)
{
    for (int i = 0; i <= OBJECT_PAGES; i++) {
        for (GSList *each = extents_at(physical / loans_page + i); each;
             each = each->next) {
            if (is_in_object(cpu, each->data, physical)) {
                return each->data;
            }
        }
    }
    return NULL;
}

/* Slab objects lie in the kernel's linear map, so one translation serves all. */
const Extent *extent_of_object(CPUState *cpu, uint64_t object)
{
    static uint64_t offset;
    uint64_t untagged = extract64(object, 0, 56), physical;

    if ((offset && !extent_from(cpu, untagged - offset)) ||
        !guest_kernel_address(cpu, object, &physical)) {
        return NULL;
    }
    offset = untagged - physical;
    return extent_from(cpu, physical);
}
