"""Whether the node's three ports are free, or held by the node itself."""

from argparse import Namespace

from exo.cli.client import ApiFailure
from exo.cli.doctor.finding import Finding
from exo.cli.doctor.running import Running
from exo.cli.error import CliError
from exo.cli.serve import listen
from exo.state import JsonObject


def _evict(protocol: str, port: int, flag: str) -> str:
    return f"stop what `lsof -i {protocol}:{port}` shows, or choose another port with {flag}"


def api(arguments: Namespace, answer: Running | CliError | None) -> Finding:
    check, port = "api port", arguments.api_port
    if isinstance(answer, Running):
        holder = answer.name(answer.id)
        return Finding(check, "ok", f"TCP {port} is held by the running node, {holder}")
    if isinstance(answer, ApiFailure) and answer.status == 401:
        detail = f"the node on TCP {port} wants its API key, so its warnings cannot be read"
        return Finding(check, "warn", detail, "set EXO_API_KEY, or pass --api-key")
    if answer is not None:
        detail = f"TCP {port} is held by something that does not answer as exo: {answer}"
        return Finding(check, "fail", detail, _evict("tcp", port, "--api-port"))
    try:
        listen(arguments.api_host, port).close()
    except CliError as error:
        remedy = "give --api-host an address of this machine, and --api-port a free port above 1023"
        return Finding(check, "fail", str(error), remedy)
    return Finding(check, "ok", f"TCP {port} is free; no node is serving the API")


def zenoh(survey: JsonObject, running: Running | None) -> Finding:
    check, port, found = "zenoh port", survey["zenoh_port"], survey["network"]["peer_port"]
    holder = found["by"]["node"] if found["state"] == "held" else None
    if holder and holder == (running.id if running else survey["node_id"]):
        return Finding(check, "ok", f"TCP {port} is held by the running node")
    for contact in survey["network"]["heard"]:
        if running and contact["node"] == running.id:
            actual = contact["address"].rpartition(":")[2]
            return Finding(check, "ok", f"TCP {actual} is held by the running node")
    if found["state"] == "free":
        return Finding(check, "ok", f"TCP {port} is free")
    if found["state"] == "unusable":
        detail = f"cannot listen on TCP {port}: {found['problem']}"
        return Finding(check, "fail", detail, "choose another port with --zenoh-port")
    if holder:
        remedy = "a second node needs its own EXO_HOME, --api-port and --zenoh-port"
        return Finding(check, "fail", f"TCP {port} is held by another node, {holder[:8]}", remedy)
    detail = f"TCP {port} is held by something that does not answer as exo"
    return Finding(check, "fail", detail, _evict("tcp", port, "--zenoh-port"))


def discovery(survey: JsonObject) -> Finding:
    check, port = "discovery port", survey["discovery_port"]
    for station in survey["network"]["stations"]:
        if station["port_is_at_fault"]:
            remedy = _evict("udp", port, "--discovery-port, on every node")
            return Finding(check, "fail", f"cannot use UDP {port}: {station['problem']}", remedy)
    return Finding(check, "ok", f"UDP {port} is usable; the nodes of one machine share it")
