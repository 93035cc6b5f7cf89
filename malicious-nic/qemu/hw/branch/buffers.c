/*
 * Remembers the bytes that the device has lately written, and their copies
 *
 * A driver may read them only once they have left a bounce buffer, or been
 * copied into a structure of its own.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "qemu/range.h"
#include "branch.h"

#define MAX_WRITTEN 64
#define MAX_STORES 32 /* after which a buffer is taken to have a new use */

bool buffers_bounce;

static Written pieces[MAX_WRITTEN];
static unsigned int count; /* of all that were added since they were forgotten */

#define NEWEST_FIRST(each)                                                 \
    for (unsigned int i = count;                                           \
         i && count - i < MAX_WRITTEN &&                                   \
         (each = &pieces[(i - 1) % MAX_WRITTEN]); i--)

static Written *add(const Written *model, hwaddr physical, uint64_t length)
{
    Written *piece = &pieces[count++ % MAX_WRITTEN];
    Call *owner = model->owner ? g_rc_box_acquire(model->owner) : NULL;

    g_clear_pointer(&piece->owner, g_rc_box_release);
    memmove(piece, model, offsetof(Written, replaced));
    piece->owner = owner;
    piece->stores = 0;
    piece->physical = physical;
    piece->length = MIN(length, BRANCH_PAGE - physical % BRANCH_PAGE);
    bitmap_zero(piece->replaced, piece->length);
    return piece;
}

static Loan *loan_holding(Borrower *borrower, uint64_t address)
{
    const GPtrArray *loans = loans_in(borrower, address);

    for (unsigned int i = loans->len; i--;) {
        Loan *loan = g_ptr_array_index(loans, i);

        if (loan->in_force && address - loan->address < loan->length) {
            return loan;
        }
    }
    return NULL;
}

void buffers_written(Borrower *borrower, uint64_t address, uint64_t length,
                     bool bounded)
{
    Loan *loan = loan_holding(borrower, address);
    uint64_t first = loan ? loan->address : address, physical;
    /* Only a single map is sure to be of one piece of memory. */
    bool whole = loan && loan->begun->function->streaming &&
                 loan->begun->function->has_length;

    for (uint64_t at = address;
         at - address < length &&
         observer_resolve(borrower->adv, at, &physical, NULL) &&
         observer_ram(physical, 1);) {
        Written model = { .address = at, .offset = at - first };

        if (bounded && !whole) {
            /* The memory of an earlier buffer may now be part of this one. */
            uint64_t some = MIN(address + length - at,
                                BRANCH_PAGE - physical % BRANCH_PAGE);

            buffers_replace(physical, some);
            at += some;
            continue;
        }
        model.owner = loan ? loan->begun : NULL;
        if (whole) {
            model.start = physical - model.offset;
            model.end = model.start + loan->length;
        }
        at += add(&model, physical, address + length - at)->length;
    }
}

bool buffers_land(uint32_t event)
{
    bool any = false;
    Written *each;

    NEWEST_FIRST(each) {
        if (each->landing) {
            break;
        }
        each->landing = event;
        any = true;
    }
    return any;
}

void buffers_forget(void)
{
    count = 0;
}

bool buffers_in_page(hwaddr page)
{
    Written *each;

    NEWEST_FIRST(each) {
        if (each->length && each->physical - page < BRANCH_PAGE) {
            return true;
        }
    }
    return false;
}

Written *buffers_at(hwaddr physical, uint64_t length)
{
    Written *each;

    NEWEST_FIRST(each) {
        uint64_t at = physical - each->physical, end = at + length;

        if (at < each->length) {
            return end <= each->length &&
                   find_next_bit(each->replaced, end, at) == end ? each : NULL;
        }
    }
    return NULL;
}

/* How many of these bytes @piece has, and the first of them */
static uint64_t common(const Written *piece, hwaddr physical, uint64_t length,
                       hwaddr *first)
{
    hwaddr end = MIN(physical + length, piece->physical + piece->length);

    *first = MAX(physical, piece->physical);
    return end > *first ? end - *first : 0;
}

bool buffers_replace(hwaddr physical, uint64_t length)
{
    bool dropped = false;
    Written *each;

    NEWEST_FIRST(each) {
        hwaddr first;
        uint64_t some = common(each, physical, length, &first);

        if (some && (some == each->length || ++each->stores > MAX_STORES)) {
            each->length = each->end = 0;
            dropped = true;
        } else if (some) {
            bitmap_set(each->replaced, first - each->physical, some);
        }
    }
    return dropped;
}

bool buffers_copy(hwaddr target, hwaddr source, uint64_t length)
{
    unsigned int before = count;

    /* The oldest come first, and a copy takes the place of none that is left. */
    for (unsigned int i = before - MIN(before, MAX_WRITTEN / 2); i < before;
         i++) {
        Written *from = &pieces[i % MAX_WRITTEN];
        hwaddr first, moved = target - source;
        uint64_t some = common(from, source, length, &first);

        for (uint64_t at = 0; at < some && buffers_at(first + at, 1) == from &&
                              count - before < MAX_WRITTEN / 2;) {
            Written *copy = add(from, first + at + moved, some - at);
            bool whole = buffers_bounce && from->end && !from->is_copy;

            copy->address += first + at - from->physical;
            copy->offset += first + at - from->physical;
            copy->start = whole ? from->start + moved : 0;
            copy->end = whole ? from->end + moved : 0;
            copy->is_copy = true;
            at += copy->length;
        }
    }
    return count != before;
}

Written *buffers_end_at(hwaddr physical)
{
    Written *each;

    NEWEST_FIRST(each) {
        if (each->end == physical && each->drained_by) {
            return each;
        }
    }
    return NULL;
}

/* Buffers that lie side by side may be read as one, if both were written. */
Written *buffers_overrun(hwaddr source, uint64_t length, uint64_t pc)
{
    Written *found = buffers_at(source, 1);

    if (found && found->end) {
        /* The code that bounces one buffer may go on to its neighbour. */
        bool bounced = buffers_bounce && !found->is_copy &&
                       source == found->start;

        found->drained_by = !bounced && source + length == found->end ? pc : 0;
        return source + length > found->end && !buffers_at(found->end, 1) ?
               found : NULL;
    }
    found = found ? NULL : buffers_end_at(source);
    return found && found->drained_by == pc ? found : NULL;
}
