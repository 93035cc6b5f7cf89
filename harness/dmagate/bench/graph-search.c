// SPDX-License-Identifier: GPL-2.0-only
/*
 * Three breadth-first searches of a Kronecker graph, after Graph500
 *
 * It builds the graph and stops itself.  Once continued, it searches for ever,
 * and sleeps after each 64th of the edges, so that each step of the guest's
 * clock gets the same work.  Each search starts from its own root again and
 * again, and prints how many vertices it has reached.
 */

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define SCALE 15
#define VERTICES (1 << SCALE)
#define EDGES (16 * VERTICES)
#define SEARCHES 3
#define TURNS 64

struct search {
	int64_t parent[VERTICES];
	uint32_t queue[VERTICES];
	uint32_t root, head, tail;
	long credit; /* edges that it may still follow in this turn */
};

static uint32_t ends[EDGES][2], label[VERTICES];
static uint32_t first[VERTICES + 1], neighbours[2 * EDGES];
static struct search searches[SEARCHES];

static uint64_t next_random(uint64_t *state)
{
	*state ^= *state << 13;
	*state ^= *state >> 7;
	*state ^= *state << 17;
	return *state;
}

/* Each bit falls in a quadrant, with Graph500's odds of 57, 19, 19 and 5%. */
static void draw_edge(uint64_t *state, uint32_t *edge)
{
	uint32_t from = 0, to = 0;
	uint64_t bytes = 0;

	for (int bit = 0; bit < SCALE; bit++, bytes >>= 8) {
		uint8_t draw;

		if (bit % 8 == 0)
			bytes = next_random(state);
		draw = bytes;
		from = 2 * from + (draw >= 195);
		to = 2 * to + ((draw >= 146) ^ (draw >= 195) ^ (draw >= 243));
	}
	edge[0] = label[from];
	edge[1] = label[to];
}

static void build_graph(void)
{
	uint64_t state = 0x9e3779b97f4a7c15;

	for (uint32_t vertex = 0; vertex < VERTICES; vertex++) {
		uint32_t other = next_random(&state) % (vertex + 1);

		label[vertex] = label[other];
		label[other] = vertex;
	}
	for (int i = 0; i < EDGES; i++) {
		draw_edge(&state, ends[i]);
		first[ends[i][0]]++;
		first[ends[i][1]]++;
	}
	for (int vertex = 0; vertex < VERTICES; vertex++)
		first[vertex + 1] += first[vertex];
	for (int i = 0; i < EDGES; i++) {
		neighbours[--first[ends[i][0]]] = ends[i][1];
		neighbours[--first[ends[i][1]]] = ends[i][0];
	}
}

static void restart(struct search *search)
{
	memset(search->parent, -1, sizeof(search->parent));
	search->parent[search->root] = search->root;
	search->queue[0] = search->root;
	search->head = 0;
	search->tail = 1;
}

static void advance(struct search *search, long edges)
{
	for (search->credit += edges; search->credit > 0;) {
		uint32_t vertex = search->queue[search->head++];
		uint32_t end = first[vertex + 1];

		for (uint32_t i = first[vertex]; i < end; i++) {
			uint32_t other = neighbours[i];

			if (search->parent[other] < 0) {
				search->parent[other] = vertex;
				search->queue[search->tail++] = other;
			}
		}
		search->credit -= end - first[vertex];
		if (search->head == search->tail) {
			dprintf(1, "%u\n", search->tail);
			restart(search);
		}
	}
}

int main(void)
{
	build_graph();
	for (int i = 0; i < SEARCHES; i++) {
		searches[i].root = ends[i][0];
		restart(&searches[i]);
		/* Out of step, so that none finds another's edges in the cache */
		advance(&searches[i], 2L * EDGES * i / SEARCHES);
	}
	raise(SIGSTOP);
	for (;;) {
		for (int i = 0; i < SEARCHES; i++)
			advance(&searches[i], 2 * EDGES / TURNS);
		nanosleep(&(struct timespec) { .tv_nsec = 1000 }, NULL);
	}
}
