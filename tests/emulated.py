"""Has the exo of an emulated Arm Python pass the self-test and answer a question.

`.ci/arm` runs this as: python tests/emulated.py PYTHON
"""

import json
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from exo_rs import _native
from support.models import ANSWER, MODEL, QUESTION, models_root
from support.nodes import Cluster

#: qemu's CPUs, and the kernels for each. The second is a Raspberry Pi 4's, which lacks dotprod.
KERNELS = {"neoverse-n1": "neon", "cortex-a72": "neon-plain"}
EMULATED_SECONDS = 1200


def check(python, cpu, cluster):
    online = {"EXO_OFFLINE": None, "EXO_DEFAULT_MODELS_DIR": models_root()}
    emulated = {"QEMU_CPU": cpu, "EXO_THREADS": None, "EXO_SELF_TEST_SECONDS": EMULATED_SECONDS}
    node = cluster.prepare(env=online | emulated)

    def exo(*words):
        command = [python, "-P", "-m", "exo", *node.flags, *words]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, env=node.env, timeout=EMULATED_SECONDS, **options).stdout

    checks = json.loads(exo("doctor", "--self-test", "--json"))["checks"]
    (in_use,) = (one["detail"] for one in checks if one["check"] == "kernels")
    assert in_use.startswith(f"{KERNELS[cpu]} kernels"), in_use
    cases = {name for name, _ in _native._self_test_cases() if not name.startswith("Metal")}
    assert cases <= {one["check"] for one in checks if one["status"] == "ok"}, checks
    print(f"{cpu}: {len(cases)} cases of the self-test pass")

    said = exo("run", MODEL, "--temperature=0", QUESTION[0]["content"]).strip()
    print(f"{cpu}, {in_use}: {said}")
    assert said == ANSWER


if __name__ == "__main__":
    (python,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as root, closing(Cluster(Path(root), quiet=True)) as cluster:
        for cpu in KERNELS:
            check(python, cpu, cluster)
