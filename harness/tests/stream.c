// SPDX-License-Identifier: GPL-2.0-only
/*
 * A TCP stream for tests of the guest's network stack.
 *
 *	stream send ADDRESS PORT MEGABYTES
 *	stream receive PORT [FILE]
 *
 * Both ends print the length and a checksum that depends on every byte's place.
 * With FILE, the receiver reads nothing until that exists, and a reset or two
 * seconds of silence also end the stream.
 *
 * $STREAM may have the words mptcp, tls, md5 and ao (with 10.0.0.0/24) and peek.
 */
#include <arpa/inet.h>
#include <err.h>
#include <inttypes.h>
#include <linux/tls.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORDS 8192

static uint64_t block[WORDS], sum, length;

static int uses(const char *word)
{
	return getenv("STREAM") && strstr(getenv("STREAM"), word);
}

/* struct tcp_ao_add, which the headers of Linux 6.6 and earlier lack */
#define AO_ADD_KEY 38
struct ao_key {
	struct sockaddr_storage peers;
	char algorithm[64], unused[10];
	uint8_t prefix, ids[2], mac_length, flags, length, key[80];
};

static int open_socket(void)
{
	struct tcp_md5sig key = { .tcpm_flags = TCP_MD5SIG_FLAG_PREFIX, .tcpm_prefixlen = 24 };
	struct ao_key ao = { .algorithm = "hmac(sha1)", .prefix = 24, .length = 16 };
	int fd = socket(AF_INET, SOCK_STREAM, uses("mptcp") ? IPPROTO_MPTCP : 0);
	struct sockaddr_in *network = (void *)&key.tcpm_addr;

	network->sin_family = AF_INET;
	network->sin_addr.s_addr = inet_addr("10.0.0.0");
	key.tcpm_keylen = 8;
	if (uses("md5") && setsockopt(fd, IPPROTO_TCP, TCP_MD5SIG_EXT, &key, sizeof(key)))
		err(1, "md5");
	ao.peers = key.tcpm_addr;
	if (uses("ao") && setsockopt(fd, IPPROTO_TCP, AO_ADD_KEY, &ao, sizeof(ao)))
		err(1, "ao");
	return fd;
}

static void start_tls(int fd, int direction)
{
	struct tls12_crypto_info_aes_gcm_128 keys = {
		.info = { TLS_1_2_VERSION, TLS_CIPHER_AES_GCM_128 },
	};

	if (uses("tls") && (setsockopt(fd, IPPROTO_TCP, TCP_ULP, "tls", 4) ||
			    setsockopt(fd, SOL_TLS, direction, &keys, sizeof(keys))))
		err(1, "tls");
}

static ssize_t take(int fd, void *to, size_t room)
{
	ssize_t size = uses("peek") ? recv(fd, to, room, MSG_PEEK) : (ssize_t)room;

	return size > 0 ? read(fd, to, size) : size;
}

static void add_to_sum(size_t size)
{
	uint64_t local = sum;

	for (size_t i = 0; i < size / 8; i++)
		local = local * 3 + block[i];
	sum = local;
	length += size;
}

static void send_stream(struct sockaddr_in *to, uint64_t total)
{
	uint64_t word = 1;
	int fd, tries = 0;

	while (fd = open_socket(), connect(fd, (void *)to, sizeof(*to))) {
		if (++tries == 500)
			err(1, "connect");
		close(fd);
		usleep(20000);
	}
	start_tls(fd, TLS_TX);
	while (length < total) {
		for (size_t i = 0; i < WORDS; i++)
			block[i] = word += 0x9e3779b97f4a7c15;
		if (write(fd, block, sizeof(block)) != sizeof(block))
			err(1, "write");
		add_to_sum(sizeof(block));
	}
	/* A receiver can start TLS only while the connection is still whole. */
	if (uses("tls"))
		sleep(1);
}

/* With a file to wait for, the sender may be cut off, so each word is checked instead. */
static void receive_stream(struct sockaddr_in *at, const char *go)
{
	int fd = open_socket(), tries = 0;
	struct timeval patience = { .tv_sec = 2 };
	size_t filled = 0;
	ssize_t size;

	/* An injected allocation failure shows here as a port in use. */
	while (bind(fd, (void *)at, sizeof(*at)))
		if (++tries == 20)
			err(1, "bind");
	if (listen(fd, 1))
		err(1, "listen");
	fd = accept(fd, NULL, NULL);
	start_tls(fd, TLS_RX);
	while (go && access(go, F_OK))
		usleep(20000);
	if (go)
		setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));

	do {
		size = take(fd, (char *)block + filled, sizeof(block) - filled);
		filled += size > 0 ? size : 0;
		if (filled < sizeof(block) && size > 0)
			continue;
		for (size_t i = 0; go && i < filled / 8; i++)
			if (block[i] != 1 + (length / 8 + i + 1) * 0x9e3779b97f4a7c15)
				errx(1, "a word is wrong");
		add_to_sum(filled);
		filled = 0;
	} while (size > 0);
	if (size < 0 && !go)
		err(1, "read");
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };

	if (argc == 5 && !strcmp(argv[1], "send")) {
		address.sin_addr.s_addr = inet_addr(argv[2]);
		address.sin_port = htons(atoi(argv[3]));
		send_stream(&address, strtoull(argv[4], NULL, 0) << 20);
	} else if (argc >= 3 && !strcmp(argv[1], "receive")) {
		address.sin_port = htons(atoi(argv[2]));
		receive_stream(&address, argv[3]);
	} else {
		errx(2, "wrong usage");
	}
	printf("%" PRIu64 " %016" PRIx64 "\n", length, sum);
	return 0;
}
