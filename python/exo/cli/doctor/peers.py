"""Whether other nodes can be found, and whether those that are found would join."""

import re
from collections.abc import Iterator
from dataclasses import replace
from ipaddress import ip_address

from exo.cli.doctor.finding import Finding, Status
from exo.cli.doctor.running import Running
from exo.state import JsonObject
from exo_rs.types import WarningDetail

BOOTSTRAP = "name a peer with --bootstrap-peers HOST:PORT"
#: A Mac has these, with link-local addresses, even when no network is connected.
MAC_INTERNAL = re.compile(r"(lo|utun|awdl|llw|anpi|ap)\d+")


def _leads_to_others(station: JsonObject) -> bool:
    is_local = ip_address(station["ip"]).is_loopback
    return not (is_local or MAC_INTERNAL.fullmatch(station["interface"]))


def multicast(survey: JsonObject, chosen: list[str] | None) -> Iterator[Finding]:
    network, check = survey["network"], "multicast"
    for warning in network["warnings"]:
        yield Finding(check, "warn", warning, "plug it in, or correct --interface")
    stations = network["stations"]
    if any(station["port_is_at_fault"] for station in stations):
        yield Finding(check, "skip", "it needs the discovery port")
        return
    outward = [station for station in stations if _leads_to_others(station)]
    inward = [station for station in stations if ip_address(station["ip"]).is_loopback]
    working = dict.fromkeys(one["interface"] for one in stations if not one["problem"])
    # Tunnels carry no multicast, so a fault counts only when no network works.
    if any(not station["problem"] for station in outward):
        yield Finding(check, "ok", f"this machine sends and receives it on {', '.join(working)}")
    elif faults := [station for station in outward or inward if station["problem"]]:
        status: Status = "warn" if network["named"] else "fail"
        detail = f"it fails on {faults[0]['interface']}: {faults[0]['problem']}"
        remedy = f"let UDP {survey['discovery_port']} through the firewall, or {BOOTSTRAP}"
        yield Finding(check, status, detail, remedy)
    elif chosen and working and set(chosen) <= {"lo", "lo0"}:
        yield Finding(check, "ok", "it works on loopback, to which --interface keeps the node")
    else:
        detail = "no network is connected, so no other machine can be found"
        yield Finding(check, "warn", detail, "connect to a network, or check --interface")


def check(survey: JsonObject, running: Running | None) -> Iterator[Finding]:
    network = survey["network"]
    own = running.id if running else survey["node_id"]
    holder = [network["peer_port"]["by"]] if "by" in network["peer_port"] else []
    selves = [one for one in holder + network["heard"] if own and one["node"] == own]
    warnings = list(running.warnings) if running else []
    if running:
        yield from _cluster(survey, running)
    if any(one["outcome"] in ("refused", "other_namespace") for one in selves):
        detail = "the running node has another namespace or cluster key, so no peer was tried"
        yield Finding("peers", "warn", detail, "give `exo doctor` the node's flags and variables")
    else:
        joined = {own, *(running.nodes if running else ())} - {None}
        named = {one["node"] for one in network["named"]}
        others = [
            (one, is_named)
            for is_named, contacts in ((True, network["named"]), (False, network["heard"]))
            for one in contacts
            if one["node"] not in joined and (is_named or one["node"] not in named)
        ]
        for contact, is_named in others:
            finding = _stranger(contact, is_named=is_named, is_running=running is not None)
            # The node may have said the same, and its words are the ones that the dashboard has.
            if said := next((one for one in warnings if _concerns(one, contact)), None):
                warnings.remove(said)
                finding = replace(finding, detail=said["message"], remedy=None)
            yield finding
        if not (running or others):
            yield _alone(survey, "no other node was heard")
    for warning in warnings:
        yield Finding("cluster", "warn", warning["message"])


def _concerns(warning: WarningDetail, contact: JsonObject) -> bool:
    """Whether the warning says why the node has not joined this contact."""
    if contact["node"]:
        kinds, subject = ["refused_peer", "unreadable_peer"], contact["node"]
    else:
        kinds, subject = ["unreachable_peer"], contact["address"]
    if warning["kind"] == "unknown":
        return subject in warning["message"]
    return warning["kind"] in kinds and warning["subject"] == subject


def _alone(survey: JsonObject, fact: str) -> Finding:
    advice = f"let UDP {survey['discovery_port']} through both firewalls, or {BOOTSTRAP}"
    return Finding("peers", "ok", f"{fact}; if you expect one, {advice}")


def _cluster(survey: JsonObject, running: Running) -> Iterator[Finding]:
    if len(running.nodes) == 1:
        yield _alone(survey, "no other node has joined")
        return
    names = ", ".join(map(running.name, running.nodes))
    detail = f"{len(running.nodes)} nodes: {names}; the master is {running.name(running.master)}"
    yield Finding("peers", "ok", detail)
    for node in running.fellow_workers():
        if not running.edges(node):
            detail = f"this node cannot dial {running.name(node)}, so they cannot share a model"
            remedy = "put both on one network, and let its zenoh port through its firewall"
            yield Finding("peers", "warn", detail, remedy)


def _stranger(contact: JsonObject, *, is_named: bool, is_running: bool) -> Finding:
    address, outcome = contact["address"], contact["outcome"]
    who = f"the bootstrap peer {address}" if is_named else f"node {contact['node']:.8} at {address}"
    if outcome == "accepted" and is_running:
        remedy = "if this lasts, restart the node with the flags that `exo doctor` was given"
        return Finding("peers", "warn", f"{who} answers, but has not joined", remedy)
    if outcome == "accepted":
        return Finding("peers", "ok", f"{who} would join")
    if outcome == "unreachable":
        port = address.rpartition(":")[2]
        remedy = f"check that exo runs there with --zenoh-port {port}, and no firewall blocks it"
        return Finding("peers", "fail", f"cannot reach {who}: {contact['reason']}", remedy)
    cause, _, remedy = contact["reason"].rpartition("; ")
    # Two clusters may share a network on purpose.
    status: Status = "warn" if outcome == "other_namespace" and not is_named else "fail"
    return Finding("peers", status, f"{who} would be refused: {cause}", remedy)
