// SPDX-License-Identifier: GPL-2.0-only
/*
 * The guest's init: makes system calls for the harness, which sends them over
 * the second serial port.  The build defines PORT as its path.
 *
 * A request is a batch of calls.  They run back to back, so that no trip to
 * the host falls between them, and then all the replies are sent.  Numbers are
 * little-endian.
 *
 *	batch:	  u8 count, calls
 *	call:	  u16 number, u8 count, arguments
 *	argument: u8 ARG_INT, s32
 *		  u8 ARG_LONG, u64
 *		  u8 ARG_BUFFER or ARG_TRIMMED, u16 in, u16 out, u8[in]
 *	reply:	  s64 result or -errno, u8[out] for each buffer
 *
 * Of an ARG_TRIMMED buffer, only as many bytes as the result come back.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/param.h>
#include <termios.h>
#include <unistd.h>

#include "../canary/canary.h"

#define MAX_ARGS	6
#define GREETING	"dmagate\n"

enum { ARG_INT, ARG_LONG, ARG_BUFFER, ARG_TRIMMED };

/* The agent's own calls, numbered after Linux's. */
enum { CALL_SHELL = 1000, CALL_FILL, CALL_FIND, CALL_SYMBOLS, CALL_REPEAT, CALL_CANARY };

struct call {
	uint16_t number;
	uint8_t count;
	uint8_t kind[MAX_ARGS];
	uint16_t out[MAX_ARGS];
	long arg[MAX_ARGS];
	int64_t result;
};

static FILE *from_host, *to_host;

/* Run a script.  Returns the length of its output, of which the start is kept. */
static long shell(const char *script, char *out, size_t size, int *status)
{
	FILE *pipe = popen(script, "re");
	size_t length;

	if (!pipe)
		return -errno;
	length = fread(out, 1, size, pipe);
	while (getc(pipe) != EOF)
		;
	*status = pclose(pipe);
	return length;
}

static long fill(char *to, size_t size, const char *pattern, size_t length)
{
	memcpy(to, pattern, MIN(length, size));
	for (; length < size; length *= 2)
		memcpy(to + length, to, MIN(length, size - length));
	return 0;
}

/* Returns how often the pattern occurs. */
static long find(char *in, size_t size, const char *pattern, size_t length)
{
	char *end = in + size;
	long count = 0;

	for (; (in = memmem(in, end - in, pattern, length)); in += length)
		count++;
	return count;
}

/*
 * Copy the lines of /proc/kallsyms whose name, less any suffix from the
 * compiler, is among @names.  Each of those has a space before and after it.
 *
 * All lines go to @all, as far as they fit into *@room, which becomes their length.
 */
static long symbols(const char *names, char *out, size_t size, char *all, size_t *room)
{
	FILE *file = fopen("/proc/kallsyms", "re");
	const size_t before_name = strlen("0123456789abcdef T");
	size_t used = 0, copied = 0;
	char line[1024];

	if (!file)
		return -errno;
	while (fgets(line, sizeof(line), file)) {
		char *name = line + before_name;
		size_t length = strcspn(name, ".\t\n");
		const char *at = names;

		while ((at = memmem(at, strlen(at), name, length)) && at[length] != ' ')
			at++;
		if (at && used + strlen(line) < size)
			used = stpcpy(out + used, line) - out;
		if (copied + strlen(line) < *room)
			copied = stpcpy(all + copied, line) - all;
	}
	*room = copied;
	fclose(file);
	return used;
}

static long execute(const struct call *call)
{
	const long *a = call->arg;
	long result;

	switch (call->number) {
	case CALL_SHELL:
		return shell((char *)a[0], (char *)a[1], a[2], (int *)a[3]);
	case CALL_FILL:
		return fill((char *)a[0], a[1], (char *)a[2], a[3]);
	case CALL_FIND:
		return find((char *)a[0], a[1], (char *)a[2], a[3]);
	case CALL_SYMBOLS:
		return symbols((char *)a[0], (char *)a[1], a[2], (char *)a[3], (size_t *)a[4]);
	case CALL_CANARY:
		return canary_execute(a[0], a[1]);
	}
	result = syscall(call->number, a[0], a[1], a[2], a[3], a[4], a[5]);
	return result == -1 ? -errno : result;
}

/* Make the @count calls that began the batch again, @times times.  Returns how many failed. */
static long repeat(const struct call *calls, int count, long times)
{
	long failed = 0;

	while (times-- > 0)
		for (int i = 0; i < count; i++)
			failed += execute(&calls[i]) < 0;
	return failed;
}

static void receive(void *to, size_t size)
{
	if (fread(to, 1, size, from_host) != size)
		err(1, "reading a request");
}

static uint64_t receive_number(size_t size)
{
	uint64_t number = 0;

	receive(&number, size);
	return number;
}

static void receive_argument(struct call *call, int i)
{
	size_t in;
	void *buffer;

	call->kind[i] = receive_number(1);
	if (call->kind[i] == ARG_INT) {
		call->arg[i] = (int32_t)receive_number(4);
		return;
	}
	if (call->kind[i] == ARG_LONG) {
		call->arg[i] = receive_number(8);
		return;
	}

	in = receive_number(2);
	call->out[i] = receive_number(2);
	/* The spare byte ends a string. */
	buffer = calloc(1, MAX(in, call->out[i]) + 1);
	if (!buffer)
		err(1, "allocating an argument");
	receive(buffer, in);
	call->arg[i] = (long)buffer;
}

static void receive_call(struct call *call)
{
	memset(call, 0, sizeof(*call));
	call->number = receive_number(2);
	call->count = receive_number(1);
	if (call->count > MAX_ARGS)
		errx(1, "too many arguments");
	for (int i = 0; i < call->count; i++)
		receive_argument(call, i);
}

static void reply(const struct call *call)
{
	fwrite(&call->result, sizeof(call->result), 1, to_host);
	for (int i = 0; i < call->count; i++) {
		int64_t length = call->out[i];

		if (call->kind[i] < ARG_BUFFER)
			continue;
		if (call->kind[i] == ARG_TRIMMED)
			length = MAX(0, MIN(length, call->result));
		fwrite((void *)call->arg[i], 1, length, to_host);
		free((void *)call->arg[i]);
	}
}

static void open_port(const char *path)
{
	int fd = open(path, O_RDWR | O_NOCTTY | O_CLOEXEC);
	struct termios mode;

	if (fd < 0 || tcgetattr(fd, &mode))
		err(1, "%s", path);
	cfmakeraw(&mode);
	cfsetspeed(&mode, B115200);
	mode.c_cflag |= CLOCAL;
	if (tcsetattr(fd, TCSANOW, &mode))
		err(1, "%s", path);
	from_host = fdopen(fd, "r");
	to_host = fdopen(fd, "w");
	setvbuf(to_host, NULL, _IOFBF, BUFSIZ);
}

static void mount_or_die(const char *type, const char *path)
{
	if (mount(type, path, type, 0, NULL))
		err(1, "mounting %s", type);
}

int main(void)
{
	static struct call calls[UINT8_MAX];

	mount_or_die("devtmpfs", "/dev");
	mount_or_die("proc", "/proc");
	mount_or_die("sysfs", "/sys");
	setenv("PATH", "/bin", 1);
	if (access("/bin/ls", F_OK) && system("busybox --install -s /bin"))
		errx(1, "installing busybox");
	open_port(PORT);
	fputs(GREETING, to_host);

	for (;;) {
		int count;

		fflush(to_host);
		count = receive_number(1);
		for (int i = 0; i < count; i++)
			receive_call(&calls[i]);
		for (int i = 0; i < count; i++)
			calls[i].result = calls[i].number == CALL_REPEAT ?
				repeat(calls, i, calls[i].arg[0]) : execute(&calls[i]);
		for (int i = 0; i < count; i++)
			reply(&calls[i]);
	}
}
