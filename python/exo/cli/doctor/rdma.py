"""Whether RDMA over Thunderbolt is ready. It only makes models faster, so nothing here fails."""

from collections.abc import Iterator
from ipaddress import ip_address

from exo.cli.doctor.finding import Finding
from exo.cli.doctor.running import Running
from exo.state import JsonObject, variant

ENABLE = "start the Mac in Recovery, run `rdma_ctl enable` in Terminal, and restart"


def check(
    facts: list[JsonObject] | None, addresses: list[JsonObject], running: Running | None
) -> Iterator[Finding]:
    """`facts` are this machine's Thunderbolt reports, which only a Mac has, and `addresses` are
    those of its Thunderbolt ports."""
    known = dict(map(variant, facts or ()))
    if "RdmaCtlStatus" not in known:
        yield Finding("rdma", "skip", "it needs a Mac with Thunderbolt 5 and macOS 26.2 or later")
        return
    cables = len(known.get("MacThunderboltConnections", {}).get("conns", ()))
    if not known["RdmaCtlStatus"]["enabled"]:
        if cables:
            detail = "it is off, so Thunderbolt carries only slower TCP"
            yield Finding("rdma", "warn", detail, f"on Macs with Thunderbolt 5, {ENABLE}")
        else:
            yield Finding("rdma", "skip", "it is off, and no other Mac is cabled to this one")
        return
    yield Finding("rdma", "ok", f"it is on; Thunderbolt cables to other Macs: {cables}")
    if cables and known["ThunderboltBridgeInfo"]["status"]["enabled"]:
        detail = "Thunderbolt Bridge is on, and holds the ports that RDMA needs"
        yield Finding("rdma", "warn", detail, "turn it off in System Settings, under Network")
    yield from _unaddressed(known, addresses)
    if running:
        yield from _peers(running)


def _unaddressed(known: dict[str, JsonObject], addresses: list[JsonObject]) -> Iterator[Finding]:
    """JACCL names each port by its IPv4 address."""
    cables = known.get("MacThunderboltConnections", {}).get("conns", ())
    cabled = {cable["source_uuid"] for cable in cables}
    addressed = {one["interface"] for one in addresses if ip_address(one["ip"]).version == 4}
    for port in known.get("MacThunderboltIdentifiers", {}).get("idents", ()):
        device = port["rdma_interface"].removeprefix("rdma_")
        if port["domain_uuid"] in cabled and device not in addressed:
            remedy = (
                "in System Settings, under Network, add a service that uses DHCP for that "
                f"Thunderbolt port; or, until a restart, run `sudo ipconfig set {device} DHCP`"
            )
            yield Finding("rdma", "warn", f"{device} has a cable but no IPv4 address", remedy)


def _peers(running: Running) -> Iterator[Finding]:
    for node in running.fellow_workers():
        if (status := running.state["nodeRdmaCtl"].get(node)) is None:
            continue
        name = running.name(node)
        if not status["enabled"]:
            yield Finding("rdma", "warn", f"it is off on {name}", ENABLE)
        elif not any("sourceRdmaIface" in edge for edge in running.edges(node)):
            remedy = "join the two with a Thunderbolt 5 cable, which can take a minute to show"
            yield Finding("rdma", "warn", f"there is no RDMA link to {name}", remedy)
