//! What Linux tells through /proc and /sys. Every reader takes the root, so tests can supply one.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use exo_types::InterfaceType;

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim_matches([' ', '\n', '\0']).to_owned())
}

fn number(path: impl AsRef<Path>) -> Option<u64> {
    text(path)?.parse().ok()
}

/// The rest of the first line that starts with `key`.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim_start_matches([' ', '\t', ':']).trim_end())
}

/// Of the real file system. Tests pass a folder of their own.
pub(super) fn root() -> &'static Path {
    Path::new("/")
}

pub(super) fn model(root: &Path) -> Option<String> {
    text(root.join("sys/class/dmi/id/product_name"))
        .or_else(|| text(root.join("proc/device-tree/model")))
        .filter(|model| !model.is_empty())
}

pub(super) fn chip(root: &Path) -> Option<String> {
    field(&text(root.join("proc/cpuinfo"))?, "model name").map(String::from)
}

pub(super) fn interface_type(root: &Path, name: &str) -> InterfaceType {
    let folder = root.join("sys/class/net").join(name);
    if folder.join("wireless").exists() || folder.join("phy80211").exists() {
        InterfaceType::Wifi
    } else if name.starts_with("thunderbolt") {
        InterfaceType::Thunderbolt
    } else if folder.join("device").exists() {
        InterfaceType::Ethernet
    } else {
        InterfaceType::Unknown
    }
}

/// The CPU package's thermometer and energy counter, where they exist and can be read.
pub(super) struct Sensors {
    thermometer: Option<PathBuf>,
    energy_counter: PathBuf,
    last_energy: Option<(Instant, u64)>,
}

impl Sensors {
    pub fn find(root: &Path) -> Self {
        const DRIVERS: [&str; 4] = ["coretemp", "k10temp", "zenpower", "cpu_thermal"];
        let monitors = fs::read_dir(root.join("sys/class/hwmon")).into_iter().flatten().flatten();
        let is_cpu = |folder: &PathBuf| {
            text(folder.join("name")).is_some_and(|name| DRIVERS.contains(&name.as_str()))
        };
        Self {
            thermometer: monitors.map(|it| it.path()).find(is_cpu).map(|it| it.join("temp1_input")),
            energy_counter: root.join("sys/class/powercap/intel-rapl:0/energy_uj"),
            last_energy: None,
        }
    }

    pub fn celsius(&self) -> Option<f64> {
        Some(number(self.thermometer.as_ref()?)? as f64 / 1000.0)
    }

    /// The mean since the last call; unset on the first, and when the counter has wrapped.
    pub fn watts(&mut self, now: Instant) -> Option<f64> {
        let microjoules = number(&self.energy_counter)?;
        let (then, before) = self.last_energy.replace((now, microjoules))?;
        let micros = now.duration_since(then).as_micros();
        Some(microjoules.checked_sub(before)? as f64 / micros.max(1) as f64)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn put(root: &Path, files: &[(&str, &str)]) {
        for (path, content) in files {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }

    #[test]
    fn reads_the_machine_and_its_sensors() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let energy = "sys/class/powercap/intel-rapl:0/energy_uj";
        put(
            root,
            &[
                ("proc/device-tree/model", "Raspberry Pi 5\0"),
                ("proc/cpuinfo", "processor\t: 0\nmodel\t\t: 97\nmodel name\t: Ryzen 9\n"),
                ("sys/class/net/wlan0/wireless/x", ""),
                ("sys/class/net/eth0/device/x", ""),
                ("sys/class/hwmon/hwmon0/name", "nvme\n"),
                ("sys/class/hwmon/hwmon1/name", "k10temp\n"),
                ("sys/class/hwmon/hwmon1/temp1_input", "48500\n"),
                (energy, "1000000\n"),
            ],
        );
        assert_eq!(model(root).unwrap(), "Raspberry Pi 5");
        assert_eq!(chip(root).unwrap(), "Ryzen 9");
        let types = ["wlan0", "eth0", "thunderbolt0", "lo"].map(|name| interface_type(root, name));
        use InterfaceType::*;
        assert_eq!(types, [Wifi, Ethernet, Thunderbolt, Unknown]);

        let (mut sensors, start) = (Sensors::find(root), Instant::now());
        assert_eq!((sensors.celsius(), sensors.watts(start)), (Some(48.5), None));
        put(root, &[(energy, "61000000\n")]);
        assert_eq!(sensors.watts(start + Duration::from_secs(2)), Some(30.0));
    }
}
