//! A node in a child process, which can be killed, frozen or given a network of its own.
//!
//! The child is this test binary, running the one test that begins by calling `serve_if_child`.
//! It takes commands on its input and prints its events and answers.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use exo_net::{Bytes, Net, NetConfig};

use crate::support::{Cluster, PATIENCE};

const HOST_TEST: &str = "faults::a_killed_peer_is_lost_at_once_and_its_streams_fail";
const CHILD_VARIABLE: &str = "EXO_NET_TEST_CHILD";
const MARK: &str = "child says: ";
pub const SILENCE_LIMIT: Duration = Duration::from_secs(3);

pub struct Process {
    child: Child,
    lines: Receiver<String>,
    unclaimed: Vec<String>,
}

impl Process {
    pub fn spawn() -> Self {
        Self::run(Command::new(std::env::current_exe().unwrap()))
    }

    /// In a new network namespace, or `None` where we may not make one.
    pub fn isolated() -> Option<Self> {
        let trial = ["--net", "ip", "link", "add", "a", "type", "veth", "peer", "name", "b"];
        if !Command::new("unshare").args(trial).output().is_ok_and(|out| out.status.success()) {
            eprintln!("skipped: cannot make network namespaces here");
            return None;
        }
        let mut command = Command::new("unshare");
        command.arg("--net").arg(std::env::current_exe().unwrap());
        let process = Self::run(command);
        process.ip("link set lo up");
        Some(process)
    }

    /// In the network namespace of `other`.
    pub fn beside(other: &Self) -> Self {
        let mut command = other.nsenter();
        command.arg(std::env::current_exe().unwrap());
        Self::run(command)
    }

    fn nsenter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.pid().to_string()]);
        command
    }

    fn run(mut command: Command) -> Self {
        command.args([HOST_TEST, "--exact", "--nocapture"]).env(CHILD_VARIABLE, "1");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        let pid = child.id();
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                println!("child {pid}: {line}");
                let _ = line.split_once(MARK).map(|(_, said)| sender.send(said.to_owned()));
            }
        });
        let mut process = Self { child, lines, unclaimed: Vec::new() };
        process.expect("running");
        process
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Runs a command inside the child's network namespace.
    pub fn inside(&self, command: &str) {
        assert!(
            self.nsenter().args(["sh", "-c", command]).status().unwrap().success(),
            "{command}"
        );
    }

    pub fn ip(&self, arguments: &str) {
        self.inside(&format!("ip {arguments}"));
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: sending a signal touches no memory, and the child has not been reaped.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// `options` are words such as `interface=lo` and `key=secret`.
    pub fn start(&mut self, id: &str, cluster: &Cluster, options: &str) {
        self.tell(&format!(
            "start {id} {} {} {options}",
            cluster.namespace, cluster.discovery_port
        ));
        self.expect("started");
    }

    fn tell(&mut self, command: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    pub fn ask(&mut self, command: &str) -> String {
        self.tell(command);
        self.expect("answer ")["answer ".len()..].to_owned()
    }

    pub fn ask_until(&mut self, command: &str, wanted: &str) {
        let start = Instant::now();
        loop {
            let answer = self.ask(command);
            if answer == wanted {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "{command} gives {answer}, not {wanted}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Takes the first line, past or future, that starts with `prefix`.
    pub fn expect(&mut self, prefix: &str) -> String {
        loop {
            if let Some(index) = self.unclaimed.iter().position(|line| line.starts_with(prefix)) {
                return self.unclaimed.remove(index);
            }
            let line = self.lines.recv_timeout(PATIENCE);
            let line = line.unwrap_or_else(|_| panic!("no {prefix:?} in {:?}", self.unclaimed));
            self.unclaimed.push(line);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// In a child, serves until the input closes and then exits.
pub fn serve_if_child() {
    if std::env::var_os(CHILD_VARIABLE).is_none() {
        return;
    }
    zenoh::try_init_log_from_env();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    println!("{MARK}running");
    let mut commands = std::io::stdin().lines().map_while(Result::ok);
    if let Some(first) = commands.next() {
        let net = runtime.block_on(start(&first));
        println!("{MARK}started");
        commands.for_each(|line| println!("{MARK}answer {}", runtime.block_on(obey(&net, &line))));
    }
    std::process::exit(0);
}

async fn start(command: &str) -> Net {
    let words: Vec<_> = command.split_whitespace().collect();
    let option = |name| words.iter().filter_map(move |word| word.strip_prefix(name));
    let config = NetConfig {
        port: 0,
        discovery_port: words[3].parse().unwrap(),
        interfaces: option("interface=").map(str::to_owned).collect(),
        cluster_key: option("key=").map(str::to_owned).next(),
        silence_limit: SILENCE_LIMIT,
        ..NetConfig::new(words[1], words[2])
    };
    let (net, mut events) = Net::start(config).await.unwrap();
    tokio::spawn(net.listen("echo").unwrap().answer(|_, request| async { request }));
    let mut sink = net.listen("sink").unwrap();
    tokio::spawn(async move {
        while let Some(mut stream) = sink.accept().await {
            tokio::spawn(async move { while let Ok(Some(_)) = stream.receiver.recv().await {} });
        }
    });
    tokio::spawn(async move {
        while let Some(event) = events.recv().await {
            println!("{MARK}{event:?}");
        }
    });
    net
}

async fn obey(net: &Net, command: &str) -> String {
    match command.split(' ').collect::<Vec<_>>()[..] {
        ["peers"] => Vec::from_iter(net.peers().borrow().clone()).join(" "),
        ["echo", node] => {
            format!("{:?}", net.request(node, "echo", Bytes::from("hi"), PATIENCE).await)
        }
        ["put", key, value] => format!("{:?}", net.storage().put(key, value.to_owned()).await),
        ["delete", key] => format!("{:?}", net.storage().delete(key).await),
        ["dump"] => format!("{:?}", net.storage().dump("")),
        ["paths", node] => match net.paths().borrow().get(node) {
            Some(paths) => {
                let mut ips = Vec::from_iter(paths.iter().map(|path| path.address.ip()));
                ips.sort();
                format!("{ips:?}")
            }
            None => "unknown".to_owned(),
        },
        _ => panic!("no such command: {command}"),
    }
}
