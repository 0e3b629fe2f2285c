"""Reading the stack of a thread that is running."""

import subprocess
import sys

from tests.processes import environment

# A collection in the middle of the walk lets the other thread leave the frames that are being read.
WATCHED = """
import gc, sys, threading, time
from mindspeed_mm.parallel.mesh.liveness._places import place_of_thread

def down(depth):
    return down(depth - 1) if depth else time.sleep(0)

def work():
    while True:
        for depth in (3, 300, 30):
            down(depth)

worker = threading.Thread(target=work, daemon=True)
worker.start()
gc.freeze()
gc.set_threshold(5)
gc.callbacks.append(lambda *_: time.sleep(0))
places = {place_of_thread(worker.ident).text.partition(" ")[0] for _ in range(300)}
assert "down" in places and gc.isenabled(), places
"""


def test_a_collection_during_the_walk_does_not_crash_the_rank():
    subprocess.run([sys.executable, "-c", WATCHED], check=True, env=environment(), timeout=120)
