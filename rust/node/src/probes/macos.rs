//! What macOS tells through its command-line tools, and through macmon where that is installed.

use std::collections::BTreeMap;
use std::path::Path;

use exo_types::{
    InterfaceType, Memory, NodeInfo, RdmaCtl, SystemProfile, ThunderboltBridge,
    ThunderboltConnection, ThunderboltInterface,
};
use serde_json::Value;
use tokio::sync::watch;

use super::command::{self, output};

/// Hardware port names by device, such as `en2` to `Thunderbolt 1`.
pub(super) type Ports = BTreeMap<String, String>;

pub(super) struct Hardware {
    pub model: Option<String>,
    pub chip: Option<String>,
    pub build: Option<String>,
}

/// As in System Settings, under About.
pub(super) async fn computer_name() -> Option<String> {
    output("scutil", &["--get", "ComputerName"]).await.filter(|name| !name.is_empty())
}

pub(super) async fn hardware() -> Hardware {
    let (profile, build) = tokio::join!(
        output("system_profiler", &["SPHardwareDataType"]),
        output("sw_vers", &["-buildVersion"]),
    );
    let labelled = |label| values(profile.as_deref()?, label).next().map(String::from);
    Hardware { model: labelled("Model Name:"), chip: labelled("Chip:"), build }
}

/// Metal's recommended working set, which only a process that has loaded MLX can ask for.
pub(super) async fn working_set(runner_command: &[String]) -> Option<Memory> {
    let (program, arguments) = runner_command.split_first()?;
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).chain(["--device"]).collect();
    let printed = output(program, &arguments).await?;
    let device: Value = serde_json::from_str(printed.lines().last()?).ok()?;
    device["working_set"].as_u64().filter(|&bytes| bytes > 0).map(Memory::from)
}

/// The administrator's wired limit, or else the default of macOS 15. Later systems allow more.
pub(super) async fn estimated_working_set(ram: Memory) -> Memory {
    let limit = output("sysctl", &["-n", "iogpu.wired_limit_mb"]).await;
    parse_working_set(limit.as_deref(), ram)
}

pub(super) async fn ports() -> Ports {
    parse_ports(&output("networksetup", &["-listallhardwareports"]).await.unwrap_or_default())
}

/// Thunderbolt ports and cables, the bridge, and whether RDMA is on.
pub(super) async fn thunderbolt(ports: &Ports) -> Vec<NodeInfo> {
    let (profile, bridge, rdma) = tokio::join!(
        output("system_profiler", &["SPThunderboltDataType", "-json"]),
        bridge(ports),
        output("rdma_ctl", &["status"]),
    );
    let mut facts = vec![NodeInfo::ThunderboltBridgeInfo { status: bridge }];
    facts.extend(rdma.as_deref().and_then(parse_rdma).map(NodeInfo::RdmaCtlStatus));
    if let Some((idents, conns)) = profile.and_then(|json| parse_thunderbolt(&json, ports)) {
        facts.push(NodeInfo::MacThunderboltIdentifiers { idents });
        facts.push(NodeInfo::MacThunderboltConnections { conns });
    }
    facts
}

async fn bridge(ports: &Ports) -> ThunderboltBridge {
    let order = output("networksetup", &["-listnetworkserviceorder"]).await.unwrap_or_default();
    for (service, device) in parse_bridge_services(&order) {
        if output("ifconfig", &[device]).await.is_some_and(|it| bridges_thunderbolt(&it, ports)) {
            let answer = output("networksetup", &["-getnetworkserviceenabled", service]).await;
            let enabled = answer.as_deref() == Some("Enabled");
            return ThunderboltBridge { enabled, exists: true, service_name: Some(service.into()) };
        }
    }
    ThunderboltBridge::default()
}

pub(super) async fn follow_macmon(
    path: Option<&Path>,
    latest: &watch::Sender<Option<SystemProfile>>,
) {
    let program = path.unwrap_or("macmon".as_ref()).as_os_str();
    command::follow(program, &["pipe", "--interval", "1000"], parse_macmon, latest).await;
}

pub(super) fn interface_type(ports: &Ports, device: &str) -> InterfaceType {
    let Some(port) = ports.get(device) else { return InterfaceType::Unknown };
    if port.contains("Wi-Fi") {
        InterfaceType::Wifi
    } else if device.starts_with("en") && !["en0", "en1"].contains(&device) {
        // Adapters and Thunderbolt links go by the same names.
        InterfaceType::MaybeEthernet
    } else if port.contains("Ethernet") || port.contains("LAN") {
        InterfaceType::Ethernet
    } else if port.starts_with("Thunderbolt") {
        InterfaceType::Thunderbolt
    } else {
        InterfaceType::Unknown
    }
}

/// What follows the label, on each line that starts with it.
fn values<'a>(text: &'a str, label: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| Some(line.trim().strip_prefix(label)?.trim()))
}

fn parse_working_set(wired_limit_mb: Option<&str>, ram: Memory) -> Memory {
    const SMALL_MACHINE: u64 = 32 << 30;
    match wired_limit_mb.and_then(|limit| limit.parse::<u64>().ok()) {
        Some(limit) if limit > 0 => limit.saturating_mul(1 << 20),
        _ if ram.in_bytes <= SMALL_MACHINE => ram.in_bytes / 3 * 2,
        _ => ram.in_bytes / 4 * 3,
    }
    .into()
}

fn parse_ports(listing: &str) -> Ports {
    let pairs = values(listing, "Device:").zip(values(listing, "Hardware Port:"));
    pairs.map(|(device, port)| (device.into(), port.into())).collect()
}

/// Each service's name and device. A service is two lines: `(1) NAME`, or `(*) NAME` when it is
/// off, then `(Hardware Port: PORT, Device: DEVICE)`.
fn parse_bridge_services(order: &str) -> Vec<(&str, &str)> {
    let pairs = order.lines().zip(order.lines().skip(1));
    let services = pairs.filter_map(|(title, details)| {
        let device = details.trim().strip_suffix(')')?.rsplit_once("Device: ")?.1;
        Some((title.split_once(") ")?.1.trim(), device))
    });
    services.filter(|(_, device)| device.starts_with("bridge")).collect()
}

fn bridges_thunderbolt(ifconfig: &str, ports: &Ports) -> bool {
    let members = values(ifconfig, "member:").filter_map(|line| line.split(' ').next());
    members.filter_map(|device| ports.get(device)).any(|port| port.starts_with("Thunderbolt"))
}

fn parse_rdma(status: &str) -> Option<RdmaCtl> {
    let status = status.to_lowercase();
    let enabled = status.contains("enabled");
    (enabled || status.contains("disabled")).then_some(RdmaCtl { enabled })
}

fn parse_thunderbolt(
    json: &str,
    ports: &Ports,
) -> Option<(Vec<ThunderboltInterface>, Vec<ThunderboltConnection>)> {
    let profile: Value = serde_json::from_str(json).ok()?;
    let buses = profile["SPThunderboltDataType"].as_array()?;
    let domain = |entry: &Value| entry["domain_uuid_key"].as_str().map(String::from);
    let interface = |bus: &Value| {
        let receptacle = &bus["receptacle_1_tag"];
        let port = format!("Thunderbolt {}", receptacle["receptacle_id_key"].as_str()?);
        let (device, _) = ports.iter().find(|(_, name)| **name == port)?;
        Some(ThunderboltInterface {
            rdma_interface: format!("rdma_{device}"),
            domain_uuid: domain(bus)?,
            link_speed: receptacle["current_speed_key"].as_str().unwrap_or_default().into(),
        })
    };
    let cable = |bus: &Value| {
        let sink_uuid = bus["_items"].as_array()?.iter().find_map(domain)?;
        Some(ThunderboltConnection { source_uuid: domain(bus)?, sink_uuid })
    };
    Some((buses.iter().filter_map(interface).collect(), buses.iter().filter_map(cable).collect()))
}

fn parse_macmon(line: &str) -> Option<SystemProfile> {
    let sample: Value = serde_json::from_str(line).ok()?;
    let figure = |path| sample.pointer(path).and_then(Value::as_f64).unwrap_or(0.0);
    Some(SystemProfile {
        gpu_usage: figure("/gpu_usage/1"),
        temp: figure("/temp/gpu_temp_avg"),
        sys_power: figure("/sys_power"),
        pcpu_usage: figure("/pcpu_usage/1"),
        ecpu_usage: figure("/ecpu_usage/1"),
    })
}

// The samples follow the tools' documented formats; they are not captures from a Mac.
#[cfg(test)]
mod tests {
    use super::*;

    const PORTS: &str =
        "\nHardware Port: Ethernet\nDevice: en0\nEthernet Address: 02:00:00:00:00:01\n
Hardware Port: Wi-Fi\nDevice: en1\nEthernet Address: 02:00:00:00:00:02\n
Hardware Port: Thunderbolt 1\nDevice: en2\nEthernet Address: 02:00:00:00:00:03\n
Hardware Port: Thunderbolt 2\nDevice: en3\nEthernet Address: 02:00:00:00:00:04\n
Hardware Port: Thunderbolt Bridge\nDevice: bridge0\nEthernet Address: N/A\n
VLAN Configurations\n===================";

    #[test]
    fn types_interfaces_by_their_hardware_port() {
        let ports = parse_ports(PORTS);
        let types = ["en0", "en1", "en2", "bridge0", "utun3"].map(|it| interface_type(&ports, it));
        use InterfaceType::*;
        assert_eq!(types, [Ethernet, Wifi, MaybeEthernet, Thunderbolt, Unknown]);
    }

    #[test]
    fn finds_a_renamed_and_disabled_thunderbolt_bridge() {
        let order = "An asterisk (*) denotes that a network service is disabled.
(1) Wi-Fi\n(Hardware Port: Wi-Fi, Device: en1)\n
(*) Pont (TB) 5\n(Hardware Port: Thunderbolt Bridge, Device: bridge0)\n";
        assert_eq!(parse_bridge_services(order), [("Pont (TB) 5", "bridge0")]);
        let bridge =
            |member| format!("bridge0: flags=8863<UP>\n\tmember: {member} flags=3<LEARNING>");
        assert!(bridges_thunderbolt(&bridge("en2"), &parse_ports(PORTS)));
        assert!(!bridges_thunderbolt(&bridge("vmenet0"), &parse_ports(PORTS)));
    }

    #[test]
    fn reads_thunderbolt_ports_and_skips_peripherals() {
        let json = r#"{"SPThunderboltDataType": [
            {"domain_uuid_key": "A", "_items": [{"_name": "Dock"}, {"domain_uuid_key": "Z"}],
             "receptacle_1_tag": {"receptacle_id_key": "2", "current_speed_key": "80 Gb/s"}},
            {"domain_uuid_key": "B", "receptacle_1_tag": {"receptacle_id_key": "1"}},
            {"domain_uuid_key": "C", "receptacle_1_tag": {"receptacle_id_key": "9"}}]}"#;
        let (interfaces, cables) = parse_thunderbolt(json, &parse_ports(PORTS)).unwrap();
        let interfaces: Vec<_> = interfaces
            .iter()
            .map(|it| [&it.domain_uuid, &it.rdma_interface, &it.link_speed])
            .collect();
        assert_eq!(interfaces, [["A", "rdma_en3", "80 Gb/s"], ["B", "rdma_en2", ""]]);
        let cable = ThunderboltConnection { source_uuid: "A".into(), sink_uuid: "Z".into() };
        assert_eq!(cables, [cable]);
        assert_eq!(parse_thunderbolt("{}", &Ports::new()), None);
    }

    #[test]
    fn reads_macmon() {
        let line = r#"{"temp": {"cpu_temp_avg": 40.0, "gpu_temp_avg": 36.5}, "sys_power": 12.5,
            "memory": {"ram_total": 1000, "ram_usage": 400, "swap_total": 10, "swap_usage": 12},
            "ecpu_usage": [1181, 0.25], "pcpu_usage": [1974, 0.5], "gpu_usage": [461, 0.75]}"#;
        let system = parse_macmon(line).unwrap();
        let SystemProfile { gpu_usage, temp, sys_power, pcpu_usage, ecpu_usage } = system;
        assert_eq!(
            [gpu_usage, temp, sys_power, pcpu_usage, ecpu_usage],
            [0.75, 36.5, 12.5, 0.5, 0.25]
        );
        assert_eq!(parse_macmon("Error: not Apple Silicon"), None);
    }

    #[test]
    fn reads_small_answers() {
        let rdma =
            ["enabled", "RDMA is Disabled", "usage"].map(|it| parse_rdma(it).map(|it| it.enabled));
        assert_eq!(rdma, [Some(true), Some(false), None]);
        let gibibytes =
            |limit, ram: u64| parse_working_set(limit, (ram << 30).into()).in_bytes >> 30;
        let sets = [gibibytes(Some("0"), 24), gibibytes(None, 128), gibibytes(Some("122880"), 128)];
        assert_eq!(sets, [16, 96, 120]);
        assert_eq!(
            values("Hardware:\n\n      Chip: Apple M4 Pro\n", "Chip:").next(),
            Some("Apple M4 Pro")
        );
    }
}
