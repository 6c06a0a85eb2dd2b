"""Installs exo as a user would, into a new environment outside the checkout, and tries it.

python tests/installed.py WHEEL | SOURCE_PACKAGE | git+URL
"""

import subprocess
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from support.models import ANSWER, MODEL, QUESTION, models_root
from support.nodes import Cluster

DASHBOARD = Path(__file__).parent.parent.resolve() / "python/exo/dashboard"
#: The environment has no pytest, so the plugin is found and what lies beneath it is imported.
PLUGINS = """
import exo.testing
from importlib import metadata, util
for entry in metadata.distribution("exo").entry_points.select(group="pytest11"):
    print(util.find_spec(entry.value).name)
"""


def check(url, folder):
    python, exo = folder / "env/bin/python", folder / "env/bin/exo"
    subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, "env"], check=True)
    install = ["uv", "pip", "install", "--quiet", "--python", python, f"exo[mlx] @ {url}"]
    subprocess.run(install, check=True)
    where = subprocess.check_output([python, "-c", "import exo_rs; print(exo_rs.__file__)"])
    package = Path(where.decode().strip()).parent
    assert package.resolve().is_relative_to(folder), package
    # Without its own copy, the extension would fall back on the one in the build's folder.
    assert list(package.glob("libexo_mlx.*")) and (package / "_native.pyi").is_file()
    assert subprocess.check_output([python, "-c", PLUGINS], text=True) == "exo.pytest_plugin\n"

    with closing(Cluster(folder, quiet=True)) as cluster:
        online = {"EXO_OFFLINE": None, "EXO_DEFAULT_MODELS_DIR": models_root(), "PYTHONPATH": None}
        # Some build machines are slow, and the report must be whole.
        node = cluster.prepare(env=online | {"EXO_SELF_TEST_SECONDS": 600, "EXO_THREADS": None})
        doctor = [exo, *node.flags, "doctor", "--report"]
        report = subprocess.run(doctor, env=node.env, stdout=subprocess.PIPE, text=True)
        assert report.returncode == 0 and "ok    attention, bfloat16" in report.stdout, (
            report.stdout
        )

        run = [exo, *node.flags, "run", MODEL, "--temperature=0", QUESTION[0]["content"]]
        said = subprocess.check_output(run, env=node.env, stdin=subprocess.DEVNULL, text=True)
        assert said.strip() == ANSWER, said

        node.start(command=[exo])
        assert "<title>exo</title>" in node.http.get("/").text
        for file in filter(Path.is_file, DASHBOARD.rglob("*")):
            assert node.http.get(f"/{file.relative_to(DASHBOARD)}").content == file.read_bytes()
        reply = {"text": "$x^2$ http://a\n```py\npass\n```", "streaming": False}
        rendered = node.http.post("/dashboard/markdown", json={"texts": [reply]}).text
        assert all(it in rendered for it in ('"msup"', '"href"', '"keyword"')), rendered
        assert node.http.get("/docs").content == (DASHBOARD / "docs.html").read_bytes()
        assert node.stop() == 0, node.output()


if __name__ == "__main__":
    (source,) = sys.argv[1:]
    url = source if "://" in source else Path(source).resolve().as_uri()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        check(url, Path(folder).resolve())
    print(f"{source} installs, passes the self-test, answers and serves the dashboard")
