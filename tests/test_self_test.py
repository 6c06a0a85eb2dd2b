"""`exo doctor --self-test` and `--report`."""

import socket
import sys
import time

import pytest

import exo_rs
from exo.cli.doctor import self_test
from exo_rs import _native
from models import blueprints
from support import preload
from support.doctor import Report
from support.nodes import environment
from support.waiting import DEADLINE_SECONDS

CASES = [name for name, _ in _native._self_test_cases()]
#: The machine may be busy with other work.
UNHURRIED = {"EXO_SELF_TEST_SECONDS": 4 * DEADLINE_SECONDS, "EXO_THREADS": None}
ON_MLX = {"EXO_CPU_KERNELS": "off", "EXO_DEVICE": "cpu"}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs LD_PRELOAD")
    return ON_MLX | {"LD_PRELOAD": preload.build("faulty_norm", tmp_path_factory.mktemp("faulty"))}


def of_cases(report):
    return {one["check"]: one for one in report.checks if one["check"] in CASES}


@pytest.mark.parametrize("env", [{"EXO_DEVICE": None}, ON_MLX], ids=["own device", "MLX on a CPU"])
def test_every_case_passes_and_nothing_is_written(cluster, env):
    node = cluster.prepare(env=UNHURRIED | env)
    report = Report(node, "--self-test")
    cases = of_cases(report)
    assert list(cases) == CASES and len(CASES) > 60
    has_metal = sys.platform == "darwin" and "GPU" in report.says("kernels", "ok")
    for name, case in cases.items():
        expected = "skip" if name.startswith("Metal kernel") and not has_metal else "ok"
        assert case["status"] == expected, case
    assert report.failed == [] and list(node.home.iterdir()) == []


def test_a_wrong_kernel_fails_the_cases_that_use_it_and_no_others(cluster, faulty):
    report = Report(cluster.prepare(env=UNHURRIED | faulty | {"FAULT": "no weight"}), "--self-test")
    latent = [f"{name} latent attention" for name in ("4-bit", "FP8", "NVFP4")]
    in_float16 = ("float16", "4-bit with float16", *latent)
    assert report.failed == [f"weights, {name}" for name in in_float16]
    said = report.says("weights, float16", "fail")
    assert "prefill is off by" in said and "exo doctor --report" in said
    assert list(of_cases(report)) == CASES


def test_the_cases_after_a_crash_still_run(faulty):
    children = self_test.Children(
        environment(**faulty, FAULT="crash"), time.monotonic() + DEADLINE_SECONDS, DEADLINE_SECONDS
    )
    before, crashed, after = children.alone(
        ["weights, mxfp4", "weights, float16", "sampler, top_k"]
    )
    assert (before.status, crashed.status, after.status) == ("ok", "fail", "ok")
    assert crashed.detail == "it crashed (Segmentation fault)"


def test_a_hang_fails_its_case(faulty):
    children = self_test.Children(
        environment(**faulty, FAULT="hang"), time.monotonic() + DEADLINE_SECONDS, case_seconds=2
    )
    (hung,) = children.alone(["weights, float16"])
    assert (hung.status, hung.detail) == ("fail", "no answer in 2 s")


def test_cases_that_had_no_time_are_not_called_passed():
    findings = self_test.check(environment(), seconds=1, began=time.monotonic() - 1)
    assert [finding.check for finding in findings] == CASES
    assert {finding.status for finding in findings} == {"warn"}


def test_a_bad_deadline_is_named(cluster):
    result = cluster.prepare(env={"EXO_SELF_TEST_SECONDS": "soon"}).command("doctor", "--self-test")
    assert result.returncode == 1 and "EXO_SELF_TEST_SECONDS must be a number" in result.stderr


def test_a_report_has_versions_and_hardware_and_nothing_private(cluster):
    secrets = {"EXO_CLUSTER_KEY": "open-sesame", "HF_TOKEN": "hf_abracadabra"}
    node = cluster.start(env=secrets | {"EXO_SELF_TEST_SECONDS": 1}, api_key="swordfish")
    text = node.command("doctor", "--report").stdout
    assert all(it in text for it in (exo_rs.__version__, "mlx-", "cores", "GiB", "EXO_THREADS=1"))
    assert all(name in text for name in CASES) and "api port" in text
    private = [*secrets.values(), "swordfish", cluster.namespace, node.id[:8], "127.0.0.1"]
    private += [str(node.home), sys.prefix, socket.gethostname()]
    assert [word for word in private if f" {word}" in text or f"={word}" in text] == []


def test_the_blueprints_are_current():
    assert blueprints.RECORDED.read_text() == blueprints.text(), "see models/blueprints.py"
