//! The CUDA device that MLX uses, as `nvidia-smi` sees it.

use exo_types::Memory;
use tokio::sync::watch;

use super::command;

const QUERY: &str =
    "--query-gpu=memory.free,memory.used,utilization.gpu,temperature.gpu,power.draw";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Gpu {
    /// Unset on a device that shares the system's memory.
    pub free: Option<Memory>,
    pub used: Memory,
    pub usage: f64,
    pub celsius: f64,
    pub watts: f64,
}

pub(super) async fn follow(latest: &watch::Sender<Option<Gpu>>) {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let first = visible.split(',').next().filter(|id| !id.is_empty()).unwrap_or("0");
    let arguments = [QUERY, "--format=csv,noheader,nounits", "--loop=1", &format!("--id={first}")];
    command::follow("nvidia-smi".as_ref(), &arguments, parse, latest).await;
}

fn parse(line: &str) -> Option<Gpu> {
    let fields: Vec<Option<f64>> = line.split(',').map(|field| field.trim().parse().ok()).collect();
    let [free, used, percent, celsius, watts] = fields[..] else { return None };
    let memory = |mebibytes: f64| Memory::from((mebibytes * f64::from(1 << 20)) as u64);
    Some(Gpu {
        free: free.map(memory),
        used: used.map(memory).unwrap_or_default(),
        usage: percent.unwrap_or(0.0) / 100.0,
        celsius: celsius.unwrap_or(0.0),
        watts: watts.unwrap_or(0.0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_card_and_a_device_with_shared_memory() {
        let card = parse("80000, 1024, 37, 41, 71.25").unwrap();
        assert_eq!((card.free, card.used), (Some((80_000 << 20).into()), (1 << 30).into()));
        assert_eq!((card.usage, card.celsius, card.watts), (0.37, 41.0, 71.25));
        assert_eq!(parse("[N/A], [N/A], 0, 35, 4.1").unwrap().free, None);
        assert_eq!(parse("No devices were found"), None);
    }
}
