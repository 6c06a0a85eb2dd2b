//! Measures networking between nodes in this process, over loopback:
//! `cargo run --release -p exo-net --example net_bench`.

use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use exo_net::link::{LinkEvent, RingConfig, RingLink};
use exo_net::{Bytes, Events, Net, NetConfig, Result, Traffic};
use futures::future::try_join_all;

const DEADLINE: Duration = Duration::from_secs(30);
const ROUNDS: usize = 1000;
const BULK_MIB: u32 = 512;
const CROWD: usize = 16;
const IDLE_TIME: Duration = Duration::from_secs(4);

#[tokio::main]
async fn main() -> Result<()> {
    for key in [None, Some("a cluster key")] {
        println!("{} a cluster key", if key.is_some() { "with" } else { "without" });
        pair(key).await?;
        std::thread::spawn(move || ring(key)).join().expect("the ring ran")?;
    }
    crowd().await
}

async fn start(id: &str, cluster: &str, key: Option<&str>) -> Result<(Net, Events)> {
    Net::start(NetConfig {
        port: 0,
        interfaces: vec!["lo".to_owned()],
        cluster_key: key.map(str::to_owned),
        ..NetConfig::new(id, format!("bench-{}-{cluster}", std::process::id()))
    })
    .await
}

async fn has_peers(net: &Net, count: usize) {
    net.peers().wait_for(|peers| peers.len() == count).await.expect("the node is running");
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

async fn pair(key: Option<&str>) -> Result<()> {
    let began = Instant::now();
    let (a, _events) = start("a", "pair", key).await?;
    println!("  start: {:.1?}", began.elapsed());
    let began = Instant::now();
    let (b, _events) = start("b", "pair", key).await?;
    tokio::join!(has_peers(&a, 1), has_peers(&b, 1));
    println!("  a second node started and joined: {:.1?}", began.elapsed());

    let mut listener = b.listen("bench")?;
    let mut near = a.open("b", "bench", Traffic::Interactive).await?;
    let mut far = listener.accept().await.expect("the node is running");
    let mut token = async || {
        let began = Instant::now();
        near.sender.send(Bytes::from_static(&[0; 100])).await?;
        far.receiver.recv().await.map(|_| began.elapsed())
    };
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        times.push(token().await?);
    }
    println!("  100 bytes on a stream, one way: {:.1?}", median(times));

    let mut source = a.open("b", "bench", Traffic::Bulk).await?;
    let mut sink = listener.accept().await.expect("the node is running");
    let began = Instant::now();
    tokio::spawn(async move {
        let chunk = Bytes::from(vec![0; 1 << 20]);
        for _ in 0..BULK_MIB {
            source.sender.send(chunk.clone()).await.expect("the stream stays open");
        }
    });
    let copy = tokio::spawn(async move { while sink.receiver.recv().await.is_ok() {} });
    let mut times = Vec::new();
    while !copy.is_finished() {
        times.push(token().await?);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let rate = f64::from(BULK_MIB) / began.elapsed().as_secs_f64();
    println!("  bulk: {rate:.0} MiB/s, with 100 bytes beside it taking {:.1?}", median(times));
    tokio::join!(a.shutdown(), b.shutdown());
    Ok(())
}

fn ring(key: Option<&str>) -> Result<()> {
    let free = || TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr());
    let hosts: Vec<SocketAddr> = (0..2).map(|_| free().expect("a port is free")).collect();
    let open = |rank| {
        let (group, cluster_key) = ("bench".to_owned(), key.map(str::to_owned));
        let config = RingConfig {
            group,
            rank,
            hosts: hosts.clone(),
            cluster_key,
            has_mlx_ring: false,
            deadline: DEADLINE,
        };
        let (sender, events) = channel::<LinkEvent>();
        RingLink::open(config, move |event| drop(sender.send(event)), drop)
            .map(|link| (link, events))
    };
    let began = Instant::now();
    let (first, second) = std::thread::scope(|scope| {
        let second = scope.spawn(|| open(1));
        (open(0), second.join().expect("the rank ran"))
    });
    let ((link, _events), (_link, events)) = (first?, second?);
    println!("  ring opened: {:.1?}", began.elapsed());
    for (bytes, rounds) in [(100, ROUNDS), (8 << 10, ROUNDS), (256 << 20, 3)] {
        let hop = |_| {
            let (message, began) = (vec![1; bytes], Instant::now());
            link.send(message)?;
            let _message = events.recv_timeout(DEADLINE).expect("the message arrives");
            Ok(began.elapsed())
        };
        let times = (0..rounds).map(hop).collect::<Result<_>>()?;
        println!("  {bytes} bytes over one hop of the ring: {:.1?}", median(times));
    }
    Ok(())
}

async fn crowd() -> Result<()> {
    let (ids, began) = (Vec::from_iter((0..CROWD).map(|id| id.to_string())), Instant::now());
    let nodes = try_join_all(ids.iter().map(|id| start(id, "crowd", None))).await?;
    for (net, _) in &nodes {
        has_peers(net, CROWD - 1).await;
    }
    println!("{CROWD} nodes formed a cluster: {:.1?}", began.elapsed());
    tokio::time::sleep(IDLE_TIME / 2).await;
    let before = cpu_time();
    tokio::time::sleep(IDLE_TIME).await;
    let share = (cpu_time() - before).div_duration_f64(IDLE_TIME) / CROWD as f64;
    println!("  each idles at {:.2}% of a core", share * 100.0);
    Ok(())
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a timespec that outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
