import time

#: Long enough for a machine that is busy with other work.
DEADLINE_SECONDS = 120


def wait_for(condition, what, *, seconds=DEADLINE_SECONDS):
    """Polls until `condition()` is true, and returns its value. `what` may be a function."""
    deadline = time.monotonic() + seconds
    pause = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value
