"""`python -m exo.testing._launch PARENT FLAGS...` is `exo FLAGS...`, for as long as PARENT lives.

It watches the process rather than a pipe, which any fork of the parent would hold open.
"""

import os
import signal
import sys
import time
from threading import Thread

from exo.cli import main

POLL_SECONDS = 0.2
GRACE_SECONDS = 10


def stop_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    # Its runners end when their pipes close.
    os._exit(1)


if __name__ == "__main__":
    Thread(target=stop_without, args=[int(sys.argv.pop(1))], daemon=True).start()
    main()
