// SPDX-License-Identifier: GPL-2.0-only
/*
 * Calls the kernel's functions, and reads and writes its memory, through QEMU's proxy.
 *
 * Steps are gathered until a result is needed, and then all are taken in one system call.
 */
#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "canary.h"

/* All up to the request is mirrored in malicious-nic/qemu/hw/adversary/proxy.c. */
#define REQUEST_MAGIC	0x0165746167616d64ULL
#define STEP_FAILED	(~REQUEST_MAGIC)	/* a result that no function leaves by chance */
#define MAX_STEPS	64

enum { STEP_FILL = 1, STEP_COPY, STEP_PHYSICAL, STEP_STAND_IN };

struct step {
	u64 function, arguments[6];
	char caller[24];
};

static struct {
	u64 magic, count;
	struct step steps[MAX_STEPS];
} request = { .magic = REQUEST_MAGIC };

/* In the kernel's memory */
struct scratch {
	dma_addr_t dma_handle;
	struct scatterlist entry;
	u32 gfp;
	char text[128];
};

#define SCRATCH(member)	(scratch + offsetof(struct scratch, member))

struct functions kernel;
jmp_buf kernel_failure;
kaddr_t dma_handle;

static int null_fd;
static kaddr_t scratch, scratch_page;
static int64_t struct_page_size;

static u64 take_steps(void)
{
	off_t result;

	if (!request.count)
		return 0;
	result = lseek(null_fd, (off_t)&request, SEEK_SET);
	if (request.count) {	/* the kernel has served the seek itself */
		request.count = 0;
		longjmp(kernel_failure, ENOTCONN);
	}
	return result == -1 ? -errno : result;
}

u64 kernel_result(void)
{
	u64 result = take_steps();

	if (result == STEP_FAILED)
		longjmp(kernel_failure, EFAULT);
	return result;
}

void kernel_call(const char *caller, kaddr_t function, const u64 arguments[6])
{
	struct step *step;

	if (request.count == MAX_STEPS)
		kernel_result();
	step = &request.steps[request.count++];
	step->function = function;
	memcpy(step->arguments, arguments, sizeof(step->arguments));
	memccpy(step->caller, caller, 0, sizeof(step->caller));
}

#define add_step(kind, ...)	kernel_call("", kind, (u64[6]) { __VA_ARGS__ })

void kernel_stand_in(kaddr_t function, u64 first_argument)
{
	kernel_result();	/* so that its steps have room */
	add_step(STEP_STAND_IN, function, first_argument);
}

void kernel_fill(kaddr_t to, size_t length, const u8 pattern[16])
{
	u64 words[2];

	memcpy(words, pattern, sizeof(words));
	add_step(STEP_FILL, to, length, words[0], words[1]);
}

void kernel_memset(kaddr_t to, u8 byte, size_t length)
{
	u64 word = byte * 0x0101010101010101ULL;

	add_step(STEP_FILL, to, length, word, word);
}

void kernel_set_word(kaddr_t to, u64 word)
{
	add_step(STEP_FILL, to, sizeof(word), word);
}

void kernel_write(kaddr_t to, const void *from, size_t length)
{
	add_step(STEP_COPY, to, (u64)from, length);
	kernel_result();
}

static u64 copy_out(void *to, kaddr_t from, size_t length)
{
	/* QEMU takes no page fault, so the pages have to be there, and be our own. */
	memset(to, 0, length);
	add_step(STEP_COPY, (u64)to, from, length);
	return take_steps();
}

void kernel_read(void *to, kaddr_t from, size_t length)
{
	if (length && copy_out(to, from, length))
		longjmp(kernel_failure, EFAULT);
}

bool kernel_try_read(void *to, kaddr_t from, size_t length)
{
	kernel_result();
	return !copy_out(to, from, length);
}

u64 kernel_word(kaddr_t from)
{
	u64 word;

	kernel_read(&word, from, sizeof(word));
	return word;
}

static kaddr_t or_fail(kaddr_t allocated)
{
	if (!allocated)
		longjmp(kernel_failure, ENOMEM);
	return allocated;
}

kaddr_t kernel_string(const char *text)
{
	size_t length = strlen(text);

	kernel_write(SCRATCH(text), text, length);
	return or_fail(ask(kmemdup_nul, SCRATCH(text), length, GFP_KERNEL));
}

int get_order(size_t size)
{
	int order = 0;

	while (PAGE_BYTES << order < size)
		order++;
	return order;
}

kaddr_t kernel_pages(size_t size)
{
	kaddr_t pages = or_fail(ask(get_free_pages, GFP_KERNEL | __GFP_COMP, get_order(size)));

	kernel_memset(pages, 0, size);
	return pages;
}

u64 virt_to_phys(kaddr_t address)
{
	add_step(STEP_PHYSICAL, address);
	return kernel_result();
}

kaddr_t virt_to_page(kaddr_t address)
{
	struct scatterlist entry;

	tell(sg_init_one, SCRATCH(entry), address, 1);
	kernel_read(&entry, SCRATCH(entry), sizeof(entry));
	return SG_PAGE(entry);
}

/* Within one allocation */
kaddr_t nth_page(kaddr_t page, u64 n)
{
	return page + n * struct_page_size;
}

kaddr_t page_address(kaddr_t page)
{
	kaddr_t address = scratch + (int64_t)(page - scratch_page) / struct_page_size * PAGE_BYTES;

	virt_to_phys(address);	/* fails if there is nothing */
	if (virt_to_page(address) != page)
		longjmp(kernel_failure, EPROTO);
	return address;
}

/* The kernel prints each flag by its name. */
static bool flags_are_known(void)
{
	static const struct { u32 flags; const char *name; } known[] = {
		{ GFP_KERNEL, "GFP_KERNEL" },
		{ __GFP_HIGH, "__GFP_HIGH" },
		{ __GFP_NOWARN, "__GFP_NOWARN" },
		{ __GFP_COMP, "__GFP_COMP" },
	};
	kaddr_t format = kernel_string("%pGg");
	char name[32];

	for (int i = 0; i < LENGTH_OF(known); i++) {
		kernel_write(SCRATCH(gfp), &known[i].flags, sizeof(known[i].flags));
		tell(snprintf, SCRATCH(text), sizeof(name), format, SCRATCH(gfp));
		kernel_read(name, SCRATCH(text), sizeof(name));
		if (strcmp(name, known[i].name))
			return false;
	}
	return true;
}

/* sg_init_one() shows both the start of a scatterlist and the size of a struct page. */
static bool learn_pages(void)
{
	struct scatterlist entry;

	scratch_page = virt_to_page(scratch);
	tell(sg_init_one, SCRATCH(entry), scratch + PAGE_BYTES + 3, 5);
	kernel_read(&entry, SCRATCH(entry), sizeof(entry));
	struct_page_size = SG_PAGE(entry) - scratch_page;
	return entry.page_link & SG_END && entry.offset == 3 && entry.length == 5 &&
	       struct_page_size > 0;
}

long kernel_start(const struct functions *functions)
{
	null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
	if (null_fd < 0)
		return -errno;
	kernel = *functions;
	scratch = kernel_pages(2 * PAGE_BYTES);
	dma_handle = SCRATCH(dma_handle);
	return flags_are_known() && learn_pages() ? 0 : -EPROTO;
}
