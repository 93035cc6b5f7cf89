// SPDX-License-Identifier: GPL-2.0-only
/* Takes the harness's commands.  Each returns a number, or -errno. */
#include <errno.h>

#include "canary.h"

/* These are mirrored in harness/dmagate/guest/module.py. */
enum { CANARY_START = 0xdb00, FIRST_OF_OBJECTS = 0xdc00, FIRST_OF_LOANS = 0xdd00 };

struct start {
	u64 tested_id, spare_id;
	struct functions functions;
};

static long execute(unsigned int command, unsigned long arg)
{
	const struct start *start = (void *)arg;
	static bool started;
	long err;

	if (command == CANARY_START && !started) {
		err = kernel_start(&start->functions) ?: objects_start() ?:
		      devices_start(start->tested_id, start->spare_id);
		started = !err;
		return err;
	}
	if (!started || command < FIRST_OF_OBJECTS)
		return -EINVAL;
	if (command < FIRST_OF_LOANS)
		return objects_execute(command, (void *)arg);
	return loans_execute(command, arg);
}

long canary_execute(unsigned int command, unsigned long arg)
{
	int failure = setjmp(kernel_failure);
	long result;

	if (failure)
		return -failure;
	result = execute(command, arg);
	kernel_result();
	return result;
}
