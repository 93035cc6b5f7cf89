// SPDX-License-Identifier: GPL-2.0-only
/*
 * Ways into the guest's network stack that no stream takes.
 *
 *	netprobe xdp INTERFACE generic|native LENGTH	drop longer frames, until killed
 *	netprobe tap INTERFACE				copy every frame, until killed
 *	netprobe ring INTERFACE				print the length of a frame that overflows a ring
 *	netprobe frames INTERFACE			send such frames, until killed
 *	netprobe accept PORT				print the length of the data in an IPv6 SYN
 *	netprobe open ADDRESS PORT			send such a SYN
 *	netprobe answer ADDRESS PORT			send the data with the answer to the SYN-ACK
 *	netprobe fragment				hold one page in eight of free memory, until killed
 *
 * Those that run until killed go into the background once they are ready.
 */
#include <arpa/inet.h>
#include <err.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_link.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#define PAGE 4096

static char data[1000];

static long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static void set(int fd, int level, int option, int value)
{
	must(setsockopt(fd, level, option, &value, sizeof(value)), "setsockopt");
}

static void attach_xdp(const char *interface, const char *mode, int longest)
{
	struct bpf_insn program[] = {
		{ BPF_LDX | BPF_MEM | BPF_W, 2, 1, __builtin_offsetof(struct xdp_md, data), 0 },
		{ BPF_LDX | BPF_MEM | BPF_W, 3, 1, __builtin_offsetof(struct xdp_md, data_end), 0 },
		{ BPF_ALU64 | BPF_ADD | BPF_K, 2, 0, 0, longest },
		{ BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, XDP_PASS },
		{ BPF_JMP | BPF_JGE | BPF_X, 2, 3, 1, 0 },
		{ BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, XDP_DROP },
		{ BPF_JMP | BPF_EXIT, 0, 0, 0, 0 },
	};
	static union bpf_attr load, link;

	load.prog_type = BPF_PROG_TYPE_XDP;
	load.expected_attach_type = BPF_XDP;
	load.insns = (unsigned long)program;
	load.insn_cnt = sizeof(program) / sizeof(struct bpf_insn);
	load.license = (unsigned long)"GPL";
	link.link_create.prog_fd = must(syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load)), "load");
	link.link_create.target_ifindex = if_nametoindex(interface);
	link.link_create.attach_type = BPF_XDP;
	link.link_create.flags = strcmp(mode, "native") ? XDP_FLAGS_SKB_MODE : XDP_FLAGS_DRV_MODE;
	must(syscall(SYS_bpf, BPF_LINK_CREATE, &link, sizeof(link)), "attach");
}

static int packet_socket(const char *interface, int protocol)
{
	struct sockaddr_ll at = { .sll_family = AF_PACKET, .sll_protocol = htons(protocol) };
	int fd = must(socket(AF_PACKET, SOCK_RAW, 0), "socket");

	at.sll_ifindex = if_nametoindex(interface);
	must(bind(fd, (void *)&at, sizeof(at)), "bind");
	return fd;
}

/* As the only handler of its protocol, the socket queues the skb itself and not a clone. */
static void overflow_ring(const char *interface)
{
	struct tpacket_req ring = { PAGE, 1, 256, PAGE / 256 };
	int fd = packet_socket(interface, 0);
	struct sockaddr_ll at = { .sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_802_EX1) };

	set(fd, SOL_PACKET, PACKET_COPY_THRESH, 1);
	must(setsockopt(fd, SOL_PACKET, PACKET_RX_RING, &ring, sizeof(ring)), "ring");
	at.sll_ifindex = if_nametoindex(interface);
	must(bind(fd, (void *)&at, sizeof(at)), "bind");
	printf("%ld\n", must(read(fd, data, sizeof(data)), "read"));
}

static void send_frames(const char *interface)
{
	int fd = packet_socket(interface, ETH_P_802_EX1);
	struct ethhdr *header = (void *)data;

	memset(header->h_dest, 0xff, ETH_ALEN);
	header->h_proto = htons(ETH_P_802_EX1);
	must(daemon(0, 0), "daemon");
	while (must(write(fd, data, sizeof(data)), "write"))
		usleep(50000);
}

/* A listener that asks for a packet's details keeps the SYN's skb. */
static void accept_data(struct sockaddr_in6 *at)
{
	int fd = must(socket(AF_INET6, SOCK_STREAM, 0), "socket");

	set(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
	must(bind(fd, (void *)at, sizeof(*at)), "bind");
	must(listen(fd, 1), "listen");
	fd = must(accept(fd, NULL, NULL), "accept");
	printf("%ld\n", must(read(fd, data, sizeof(data)), "read"));
}

static void open_with_data(struct sockaddr_in6 *to)
{
	int fd = must(socket(AF_INET6, SOCK_STREAM, 0), "socket");

	must(sendto(fd, data, sizeof(data), MSG_FASTOPEN, (void *)to, sizeof(*to)), "sendto");
}

static void answer_with_data(struct sockaddr_in6 *to)
{
	int fd = must(socket(AF_INET6, SOCK_STREAM, 0), "socket");

	set(fd, IPPROTO_TCP, TCP_QUICKACK, 0);
	must(connect(fd, (void *)to, sizeof(*to)), "connect");
	must(write(fd, data, sizeof(data)), "write");
}

static void fragment(void)
{
	struct sysinfo info;
	size_t size, at;
	char *memory;

	must(sysinfo(&info), "sysinfo");
	size = (info.freeram * info.mem_unit - (32 << 20)) / PAGE * PAGE;
	memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
		      -1, 0);
	must(memory == MAP_FAILED ? -1 : 0, "mmap");
	/* That leaves no free block that a chunk would fit. */
	for (at = 0; at + 8 * PAGE <= size; at += 8 * PAGE)
		must(madvise(memory + at, 7 * PAGE, MADV_DONTNEED), "madvise");
}

static int is(char **argv, int argc, const char *command, int arguments)
{
	return argc == arguments + 2 && !strcmp(argv[1], command);
}

int main(int argc, char **argv)
{
	struct sockaddr_in6 address = { .sin6_family = AF_INET6 };

	address.sin6_port = htons(atoi(argv[argc - 1]));
	if (is(argv, argc, "xdp", 3)) {
		attach_xdp(argv[2], argv[3], atoi(argv[4]));
		must(daemon(0, 0), "daemon");
		pause();
	} else if (is(argv, argc, "tap", 1)) {
		int fd = packet_socket(argv[2], ETH_P_ALL);

		must(daemon(0, 0), "daemon");
		while (must(read(fd, data, sizeof(data)), "read"))
			continue;
	} else if (is(argv, argc, "ring", 1)) {
		overflow_ring(argv[2]);
	} else if (is(argv, argc, "frames", 1)) {
		send_frames(argv[2]);
	} else if (is(argv, argc, "accept", 1)) {
		accept_data(&address);
	} else if (is(argv, argc, "open", 2) && inet_pton(AF_INET6, argv[2], &address.sin6_addr)) {
		open_with_data(&address);
	} else if (is(argv, argc, "answer", 2) && inet_pton(AF_INET6, argv[2], &address.sin6_addr)) {
		answer_with_data(&address);
	} else if (is(argv, argc, "fragment", 0)) {
		fragment();
		must(daemon(0, 0), "daemon");
		pause();
	} else {
		errx(2, "wrong usage");
	}
	return 0;
}
