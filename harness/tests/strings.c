// SPDX-License-Identifier: GPL-2.0-or-later
/* Holds REP MOVS and REP STOS to a loop, with overlaps, across pages, backwards and into a fault. */
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define PAGE 4096
#define SIZE (4 * PAGE) /* and then a page that faults */
#define CASES 1500

struct state {
	uint8_t *to, *from;
	size_t count;
};

static uint8_t *memory, expected[SIZE];
static struct state faulted;
static sigjmp_buf landing;

static void fault(int number, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

	faulted = (struct state){ (void *)registers[REG_RDI], (void *)registers[REG_RSI], registers[REG_RCX] };
	siglongjmp(landing, 1);
}

#define REP(text) ({ \
	asm volatile("test %4, %4\njz 1f\nstd\n1: rep " text "\ncld" \
		     : "+D"(s.to), "+S"(s.from), "+c"(s.count) : "a"(value), "r"(back) : "memory", "cc"); \
})

static struct state run(struct state s, int kind, uint64_t value, int back)
{
	if (sigsetjmp(landing, 1))
		return faulted;
	switch (kind) {
	case 0:
		REP("stosb");
		break;
	case 1:
		REP("stosw");
		break;
	case 2:
		REP("stosl");
		break;
	case 3:
		REP("stosq");
		break;
	case 4:
		REP("movsb");
		break;
	case 5:
		REP("movsw");
		break;
	case 6:
		REP("movsl");
		break;
	case 7:
		REP("movsq");
		break;
	}
	return s;
}

static struct state model(struct state s, int kind, uint64_t value, int back)
{
	int size = 1 << kind % 4, step = back ? -size : size, copies = kind / 4;

	for (; s.count && s.to + size <= memory + SIZE && (!copies || s.from + size <= memory + SIZE); s.count--) {
		if (copies)
			memcpy(&value, expected + (s.from - memory), size);
		memcpy(expected + (s.to - memory), &value, size);
		s.to += step;
		s.from += copies ? step : 0;
	}
	return s;
}

int main(void)
{
	int faults = 0;

	memory = mmap(NULL, SIZE + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	mprotect(memory + SIZE, PAGE, PROT_NONE);
	sigaction(SIGSEGV, &(struct sigaction){ .sa_sigaction = fault, .sa_flags = SA_SIGINFO }, NULL);
	for (int i = 0; i < CASES; i++) {
		int kind = rand() % 8, back = !(rand() % 8), to = 2 * PAGE * back + rand() % (2 * PAGE);
		int from = rand() % 2 ? 2 * PAGE * back + rand() % (2 * PAGE) : abs(to + rand() % 64 - 32);
		size_t count = (rand() % (back ? PAGE : rand() % 2 ? 3 * PAGE : 300)) >> kind % 4;
		uint64_t value = rand() % 2 ? 0x5a5a5a5a5a5a5a5a : 0x0123456789abcdefULL * rand();
		struct state start = { memory + to, memory + from, count }, got, wanted;

		for (int at = 0; at < SIZE / 8; at++)
			((uint64_t *)memory)[at] = ((uint64_t *)expected)[at] = (at + i) * 0x9e3779b97f4a7c15ULL;
		got = run(start, kind, value, back);
		wanted = model(start, kind, value, back);
		faults += !!wanted.count;
		if (memcmp(&got, &wanted, sizeof(got)) || memcmp(memory, expected, SIZE)) {
			printf("case %d differs: kind %d, %zu from %d to %d\n", i, kind, count, from, to);
			return 1;
		}
	}
	printf("all agree, and %d faulted\n", faults);
	return 0;
}
