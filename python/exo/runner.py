"""A runner process: one rank of one instance, which a node drives over standard input and output.

With `--device`, it prints what it would compute on, as JSON, and exits.

Every import here delays the loading of a model.
"""

import sys

from exo_rs import ExoError, _native


def _describe_device() -> None:
    import json

    try:
        print(json.dumps(_native._device()))
    except ExoError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    if sys.argv[1:] == ["--device"]:
        _describe_device()
    else:
        _native.run_runner()
