/*
 * The command line and the event loop
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <err.h>
#include <errno.h>
#include <netinet/ether.h>
#include <signal.h>

#include "nic.h"

static void parse_options(int argc, char **argv)
{
    g_autofree char *socket = NULL, *wire_at = NULL, *control_at = NULL;
    g_autofree char *mac_text = NULL;
    g_autoptr(GOptionContext) context = g_option_context_new(NULL);
    GOptionEntry entries[] = {
        { "socket", 0, 0, G_OPTION_ARG_FILENAME, &socket,
          "Where QEMU connects", "PATH" },
        { "wire", 0, 0, G_OPTION_ARG_FILENAME, &wire_at,
          "Frames, each after its length in 4 big-endian bytes", "PATH|FD" },
        { "control", 0, 0, G_OPTION_ARG_FILENAME, &control_at,
          "The adversary's QMP commands", "PATH|FD" },
        { "mac", 0, 0, G_OPTION_ARG_STRING, &mac_text,
          "Default: 52:54:00:00:00:01", "ADDRESS" },
        { NULL }
    };
    GError *error = NULL;

    g_option_context_add_main_entries(context, entries, NULL);
    if (!g_option_context_parse(context, &argc, &argv, &error)) {
        errx(2, "%s", error->message);
    }
    if (argc > 1 || !socket || !wire_at || !control_at) {
        errx(2, "give --socket, --wire and --control; see --help");
    }
    if (mac_text && !ether_aton_r(mac_text, (struct ether_addr *)mac)) {
        errx(2, "%s is not a MAC address", mac_text);
    }

    /* In this order, the greeting tells that QEMU can connect. */
    pci_open(socket,
             (Registers) { register_read, register_write, device_reset });
    port_open(&wire, wire_at);
    port_open(&control, control_at);
}

static struct timespec *time_to_wait(struct timespec *wait)
{
    bool busy = net_has_work() || (control.in->len && !control.out->len);
    int64_t left = 0;

    if (!busy && !race.due) {
        return NULL;
    }
    if (!busy) {
        left = MAX(0, race.due - g_get_monotonic_time());
    }
    wait->tv_sec = left / G_USEC_PER_SEC;
    wait->tv_nsec = left % G_USEC_PER_SEC * 1000;
    return wait;
}

int main(int argc, char **argv)
{
    signal(SIGPIPE, SIG_IGN);
    device_reset();
    parse_options(argc, argv);

    for (;;) {
        struct pollfd fds[] = {
            { pci_fd(), POLLIN },
            port_wants(&wire, net_wants_input()),
            port_wants(&control, !control.in->len && !control.out->len),
        };
        struct timespec wait;

        if (ppoll(fds, G_N_ELEMENTS(fds), time_to_wait(&wait), NULL) < 0 &&
            errno != EINTR) {
            err(1, "poll");
        }
        if (fds[0].revents && !pci_serve()) {
            return 0;
        }
        port_serve(&wire, fds[1].revents);
        port_serve(&control, fds[2].revents);
        net_work();
        fault_work();
        control_work();
        port_flush(&wire);
        port_flush(&control);
    }
}
