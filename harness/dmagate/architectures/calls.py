"""The calls that the agent makes: Linux's, by their numbers on x86-64, and from 1000 its own."""

from enum import IntEnum


class Sys(IntEnum):
    """Give a call the arguments and flags that it takes on x86-64. For another guest they are translated."""

    READ = 0
    WRITE = 1
    OPEN = 2
    CLOSE = 3
    POLL = 7
    MMAP = 9
    MUNMAP = 11
    IOCTL = 16
    PREAD = 17
    PWRITE = 18
    PIPE = 22
    MREMAP = 25
    NANOSLEEP = 35
    SENDFILE = 40
    SOCKET = 41
    CONNECT = 42
    ACCEPT = 43
    SENDTO = 44
    RECVFROM = 45
    SENDMSG = 46
    RECVMSG = 47
    BIND = 49
    LISTEN = 50
    SETSOCKOPT = 54
    KILL = 62
    FCNTL = 72
    FDATASYNC = 75
    GETPPID = 110
    REBOOT = 169
    SCHED_SETAFFINITY = 203
    FADVISE = 221
    EXIT_GROUP = 231
    SPLICE = 275
    TEE = 276
    FALLOCATE = 285
    PREADV = 295
    PWRITEV = 296
    FINIT_MODULE = 313
    SHELL = 1000
    FILL = 1001
    FIND = 1002
    SYMBOLS = 1003
    REPEAT = 1004
    CANARY = 1005
