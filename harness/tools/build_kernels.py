"""Builds the named kernels, such as `mainline` or `lts+network`, in what time the other processes leave idle."""

import os
import sys

from dmagate.builds import linux

if __name__ == "__main__":
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    for name in sys.argv[1:]:
        reference, _, flavour = name.partition("+")
        linux.build(reference=linux.Reference(reference), flavour=flavour or None)
