"""Has the exo of an emulated Arm Python answer a question, on two CPUs. `.ci/arm` runs this.

python tests/emulated.py PYTHON
"""

import json
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from support.models import ANSWER, MODEL, QUESTION, models_root
from support.nodes import Cluster

#: qemu's CPUs, and the kernels for each. The second is a Raspberry Pi 4's, which lacks dotprod.
KERNELS = {"neoverse-n1": "neon", "cortex-a72": "neon-plain"}
EMULATED_SECONDS = 1200


def check(python, cpu, cluster):
    online = {"EXO_OFFLINE": None, "EXO_DEFAULT_MODELS_DIR": models_root()}
    node = cluster.prepare(env=online | {"QEMU_CPU": cpu, "EXO_THREADS": None})

    def exo(*words):
        command = [python, "-P", "-m", "exo", *node.flags, *words]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, env=node.env, timeout=EMULATED_SECONDS, **options).stdout

    checks = json.loads(exo("doctor", "--json"))["checks"]
    (in_use,) = (one["detail"] for one in checks if one["check"] == "kernels")
    assert in_use.startswith(f"{KERNELS[cpu]} kernels"), in_use
    said = exo("run", MODEL, "--temperature=0", QUESTION[0]["content"]).strip()
    print(f"{cpu}, {in_use}: {said}")
    assert said == ANSWER


if __name__ == "__main__":
    (python,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as root, closing(Cluster(Path(root), quiet=True)) as cluster:
        for cpu in KERNELS:
            check(python, cpu, cluster)
