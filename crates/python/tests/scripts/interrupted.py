"""Rank 2 never comes. Another thread of the given rank sends it Ctrl-C."""

import os
import signal
import threading
import time

from reporting import ARGUMENTS, fields_of, report

import meshplan.torch

rank = int(os.environ["RANK"])
signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupt_once_all_wait():
    while len(os.listdir(os.environ["OUT"])) < 2:
        time.sleep(0.05)
    # This thread runs at all only if the wait has released the GIL.
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGINT)


if rank == ARGUMENTS[0]:
    threading.Thread(target=interrupt_once_all_wait).start()
report(rank, None)
try:
    meshplan.torch.init(timeout=100_000)
except (KeyboardInterrupt, meshplan.Error) as error:
    report(rank, fields_of(error))
