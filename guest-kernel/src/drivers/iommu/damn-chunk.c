// SPDX-License-Identifier: GPL-2.0-only
/*
 * What can be asked of a page of DAMN's without the allocator, given its chunk.
 */
#include <linux/export.h>

#include "damn.h"

static const enum dma_arena_stat copy_stats[] = {
	[DAMN_COPY_HEAD] = STAT_HEAD_BYTES,
	[DAMN_COPY_SEAL] = STAT_SEALED_BYTES,
	[DAMN_COPY_UNPIN] = STAT_UNPINNED_BYTES,
};

DEFINE_STATIC_KEY_FALSE(damn_enabled);
EXPORT_SYMBOL_GPL(damn_enabled);

/* Whether the device may still write this page */
bool damn_is_exposed(const struct page *page)
{
	struct damn_chunk *chunk = damn_chunk_of(page);

	return chunk && chunk_is_writable(chunk);
}

/* Private memory that is set aside for a buffer's bytes.  Free it with damn_free(). */
void *damn_get_twin(const void *buffer)
{
	struct damn_chunk *chunk = damn_chunk_of(virt_to_page(buffer));

	arena_count(chunk->base.arena, STAT_RESERVE_SEALS, 1);
	get_page(chunk->twin);
	return page_address(chunk->twin) + (buffer - page_address(chunk->base.page));
}

void damn_count_copy(const struct page *head, size_t size, enum damn_copy why)
{
	arena_count(damn_head_chunk(head)->base.arena, copy_stats[why], size);
}

void damn_count_unsealed(const struct page *page)
{
	arena_count(damn_chunk_of(page)->base.arena, STAT_UNSEALED, 1);
}
