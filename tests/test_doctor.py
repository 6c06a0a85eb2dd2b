"""`exo doctor`, and the warnings that it shares with the dashboard."""

import signal
import socket
from pathlib import Path

import pytest

from exo.cli.doctor import backend, peers, rdma
from exo.cli.doctor.running import Running
from exo.cli.nvidia import IdleGpu
from support import namespaces
from support.doctor import Report
from support.nodes import EXO, WITHOUT_MLX, free_port
from support.waiting import wait_for

NEEDS_NAMESPACES = pytest.mark.skipif(not namespaces.are_available(), reason="needs namespaces")


def warnings(node):
    return node.get("/v1/cluster")["warnings"]


def name_of(node):
    return node.get(f"/state/nodeIdentities/{node.id}/friendlyName")


def test_a_healthy_machine_with_no_node(cluster):
    node = cluster.prepare()
    result = node.command("doctor")
    assert result.returncode == 0, result.stdout
    checks = ["mlx", "kernels", "api port", "zenoh port", "discovery port", "multicast", "peers"]
    assert all(f"ok    {check}" in result.stdout for check in checks), result.stdout
    assert f"TCP {node.zenoh_port} is free" in result.stdout
    assert str(node.home / "models") in result.stdout and "rdma" in result.stdout
    assert list(node.home.iterdir()) == []


def test_a_running_cluster_is_described_and_left_alone(cluster):
    nodes = cluster.form(2, "--cluster-key", "one")
    first, second = nodes
    wait_for(lambda: first.get("/state/topology/connections").get(first.id), "a measured link")
    report = Report(first)
    assert report.failed == []
    assert all("the running node" in report.says(f"{it} port", "ok") for it in ("api", "zenoh"))
    assert f"{name_of(second)} ({second.id[:8]})" in report.says("peers", "ok")

    assert "the node's flags" in Report(first, "--cluster-key", "two").says("peers", "warn")
    newcomer = cluster.prepare()
    assert Report(newcomer, "--cluster-key", "one").says("peers", "ok").count("would join") == 2
    refusals = Report(newcomer, "--cluster-key", "two").says("peers", "fail")
    assert refusals.count("key is different => give both the same --cluster-key") == 2
    assert [warnings(node) for node in nodes] == [[], []]
    assert len(first.get("/v1/cluster")["nodes"]) == 2


def test_ports_that_other_programs_hold(cluster, hub):
    node = cluster.prepare()
    with (
        socket.create_server(("127.0.0.1", node.zenoh_port)),
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        # The group's own address, since macOS sees no conflict with any other.
        udp.bind(("239.255.222.137", cluster.discovery_port))
        report = Report(node, "--api-port", str(hub.server_port))
    assert report.failed == ["api port", "zenoh port", "discovery port"]
    for name in ("api", "zenoh", "discovery"):
        assert f"--{name}-port" in report.says(f"{name} port", "fail")


def test_a_node_is_known_without_its_api(cluster):
    keyed = cluster.start(api_key="secret")
    del keyed.env["EXO_API_KEY"]
    report = Report(keyed)
    assert report.failed == [] and "EXO_API_KEY" in report.says("api port", "warn")
    assert "the running node" in report.says("zenoh port", "ok")
    other = Report(cluster.prepare(), "--zenoh-port", str(keyed.zenoh_port))
    assert f"another node, {keyed.id[:8]}" in other.says("zenoh port", "fail")


def test_a_frozen_node_does_not_hang_it(cluster):
    node = cluster.start()
    node.process.send_signal(signal.SIGSTOP)
    assert "has not answered" in Report(node).says("api port", "fail")


def test_bootstrap_peers_are_greeted(cluster):
    peer = cluster.start("--discovery-port", str(free_port()))
    good, closed, api = (f"127.0.0.1:{it}" for it in (peer.zenoh_port, free_port(), peer.api_port))
    report = Report(cluster.prepare(), "--bootstrap-peers", f"{good},{closed},{api}")
    assert f"{good} would join" in report.says("peers", "ok")
    first, second = report.says("peers", "fail").splitlines()
    assert closed in first and "refused" in first and "--zenoh-port" in first
    assert api in second and "not an exo node's peer port" in second


def test_a_refused_peer_is_a_warning_until_it_joins(cluster):
    node, stranger = cluster.start(), cluster.start("--namespace", f"{cluster.namespace}-other")
    (warning,) = wait_for(lambda: warnings(node), "a refusal")
    assert stranger.id in warning and "the same --namespace" in warning
    detail = {"kind": "refused_peer", "subject": stranger.id, "message": warning}
    assert node.get("/v1/cluster")["warning_details"] == [detail]
    assert Report(node).says("peers", "warn") == f"{warning} => None"
    stranger.stop()
    assert Report(node).says("cluster", "warn") == f"{warning} => None"
    stranger.flags += ["--namespace", cluster.namespace]
    cluster.wait_until_joined([node, stranger.start()])
    assert warnings(node) == []


def test_an_absent_bootstrap_peer_is_a_warning_until_it_answers(cluster):
    late = cluster.prepare("--discovery-port", str(free_port()))
    node = cluster.start("--bootstrap-peers", f"127.0.0.1:{late.zenoh_port}")
    (warning,) = wait_for(lambda: warnings(node), "a warning")
    assert Report(node).says("peers", "fail") == f"{warning} => None"
    late.start()
    wait_for(lambda: warnings(node) == [], "the warning to end")


def test_every_node_warns_of_a_worker_without_mlx(cluster):
    node = cluster.start()
    bare = cluster.prepare().start(command=WITHOUT_MLX)
    front = cluster.prepare("--no-worker").start(command=WITHOUT_MLX)
    wait_for(lambda: len(node.get("/v1/cluster")["nodes"]) == 3, "three nodes")
    for each in (node, bare, front):
        (warning,) = wait_for(lambda each=each: warnings(each), "a warning")
        assert f" ({bare.id[:8]}) has no usable MLX" in warning
    wait_for(lambda: warnings(node)[0].startswith(f"{name_of(bare)} ("), "the node's name")
    assert "uv sync --extra mlx" in Report(bare, command=WITHOUT_MLX).says("mlx", "fail")
    assert Report(front, command=WITHOUT_MLX).failed == []
    assert node.output().count("MLX") == 1
    bare.stop()
    wait_for(lambda: warnings(node) == [], "the warning to end")


def test_without_mlx_a_node_says_so_once(cluster):
    node = cluster.prepare().start(command=WITHOUT_MLX)
    node.stop()
    assert node.output().count("uv sync --extra mlx") == 1


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [("portable", "warn", "portable kernels"), ("avx9", "fail", "not an instruction set")],
)
def test_the_kernels_are_those_that_a_runner_would_use(cluster, setting, status, words):
    report = Report(cluster.prepare(env={"EXO_CPU_KERNELS": setting, "EXO_DEVICE": "cpu"}))
    assert words in report.says("kernels", status)


@pytest.mark.parametrize(
    ("in_use", "backends", "has_nvidia", "remedy"),
    [
        ("MLX on the GPU", ["MlxCuda", "MlxCpu"], True, None),
        ("avx2 kernels, 2 threads", ["MlxCuda", "MlxCpu"], True, "driver"),
        ("avx2 kernels, 2 threads", ["MlxCpu"], True, "mlx-cuda13"),
        ("MLX on the CPU", ["MlxCpu"], False, "EXO_CPU_KERNELS"),
    ],
)
def test_an_idle_gpu_is_noticed(in_use, backends, has_nvidia, remedy):
    finding = backend.judge(in_use, backends, IdleGpu("", "mlx-cuda13") if has_nvidia else None)
    assert finding.status == ("warn" if remedy else "ok")
    assert remedy is None or remedy in finding.remedy


def test_an_unknown_device_is_named(cluster):
    report = Report(cluster.prepare(env={"EXO_DEVICE": "tpu"}))
    assert "must be auto or cpu" in report.says("kernels", "fail")


def test_a_macs_own_interfaces_are_no_network():
    def status(*more):
        own = [("lo0", "127.0.0.1", None), ("lo0", "fe80::1", None), ("utun0", "fe80::2", "no")]
        keys = ("interface", "ip", "problem", "port_is_at_fault")
        stations = [dict(zip(keys, (*one, False), strict=True)) for one in [*own, *more]]
        network = {"warnings": [], "named": [], "stations": stations}
        (finding,) = peers.multicast({"network": network, "discovery_port": 1}, None)
        return finding.status

    assert status() == "warn"
    assert status(("en0", "10.0.0.2", "No route to host")) == "fail"
    assert status(("en0", "10.0.0.2", None)) == "ok"


def test_bad_settings_are_named(cluster):
    node = cluster.prepare()
    assert "HOST:PORT" in Report(node, "--bootstrap-peers", "studio").says("settings", "fail")
    node.flags[node.flags.index("lo")] = "nope0"
    assert "nope0" in Report(node).says("settings", "fail")


def test_a_models_folder_that_cannot_be_made(cluster, tmp_path):
    (tmp_path / "file").touch()
    node = cluster.prepare(env={"EXO_DEFAULT_MODELS_DIR": tmp_path / "file" / "models"})
    assert "EXO_DEFAULT_MODELS_DIR" in Report(node).says("disk", "fail")


@NEEDS_NAMESPACES
def test_a_full_disk(cluster):
    node = cluster.prepare()
    mount = 'mount -t tmpfs -o size=1m tmpfs "$EXO_HOME" && exec "$@"'
    report = Report(node, command=["unshare", "--mount", "sh", "-c", mount, "sh", *EXO])
    assert "only 1.0 MB is free for models" in report.says("disk", "fail")


@NEEDS_NAMESPACES
def test_a_peer_across_a_cable_that_is_then_pulled(cluster):
    with namespaces.cabled_pair() as (here, there):
        peer = there.start(cluster.prepare())
        node = cluster.prepare("--interface", namespaces.CABLE)
        with here.entered():
            report = Report(node)
        assert namespaces.CABLE in report.says("multicast", "ok")
        assert peer.id[:8] in report.says("peers", "ok")

        # Announcements still arrive, but nothing can be sent to the peer port.
        here.ip(f"rule add ipproto tcp dport {peer.zenoh_port} prohibit")
        here.ip(f"-6 rule add ipproto tcp dport {peer.zenoh_port} prohibit")
        with here.entered():
            assert "firewall" in Report(node).says("peers", "fail")

        here.ip(f"link set {namespaces.CABLE} down")
        with here.entered():
            assert "no network is connected" in Report(node).says("multicast", "warn")


@NEEDS_NAMESPACES
def test_multicast_that_the_system_refuses(cluster):
    node = cluster.prepare()
    with namespaces.cabled_pair() as (here, _), here.entered():
        # The limit belongs to this namespace alone.
        Path("/proc/sys/net/ipv4/igmp_max_memberships").write_text("0")
        alone, named = Report(node), Report(node, "--bootstrap-peers", "127.0.0.1:9")
    assert alone.failed == ["multicast"] and "--bootstrap-peers" in alone.says("multicast", "fail")
    assert "fails on lo" in named.says("multicast", "warn")


def mac(*, enabled, cables=1, bridge=False):
    return [
        {"ThunderboltBridgeInfo": {"status": {"enabled": bridge, "exists": True}}},
        {"RdmaCtlStatus": {"enabled": enabled}},
        {"MacThunderboltConnections": {"conns": [{"source_uuid": "a", "sink_uuid": "b"}] * cables}},
    ]


def test_rdma_is_judged_from_a_macs_reports():
    def judged(facts, running=None, addresses=()):
        findings = rdma.check(facts, addresses, running)
        return [f"{it.status}: {it.detail} => {it.remedy}" for it in findings]

    ports = [{"rdma_interface": f"rdma_en{n}", "domain_uuid": it} for n, it in enumerate("ac", 2)]
    cabled = [*mac(enabled=True), {"MacThunderboltIdentifiers": {"idents": ports}}]
    _, bare = judged(cabled, addresses=[{"interface": "en2", "ip": "fe80::1"}])
    assert bare.startswith("warn: en2 has a cable but no IPv4 address") and "DHCP" in bare
    assert len(judged(cabled, addresses=[{"interface": "en2", "ip": "169.254.3.1"}])) == 1

    assert judged(mac(enabled=False, cables=0))[0].startswith("skip")
    assert "rdma_ctl enable" in judged(mac(enabled=False))[0]
    assert judged(mac(enabled=True, bridge=True))[1].startswith("warn: Thunderbolt Bridge is on")

    nodes = ["me", "cabled", "loose", "off", "linux"]
    cable = {"sourceRdmaIface": "rdma_en2", "sinkRdmaIface": "rdma_en3"}
    state = {
        "topology": {"nodes": nodes, "connections": {"me": {"cabled": [cable]}}},
        "nodeRdmaCtl": {node: {"enabled": node != "off"} for node in nodes[:4]},
    }
    running = Running("me", "me", nodes, [], state, {"off": "Mini"})
    on, loose, off = judged(mac(enabled=True), running)
    assert on.startswith("ok") and "no RDMA link to loose" in loose and "on Mini" in off
