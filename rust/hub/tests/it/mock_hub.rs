//! A Hub with one repository, on loopback, that can be told to misbehave.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::fixtures::{Files, MODEL, Machine, sharded};

const PAGE_SIZE: usize = 3;

pub enum Fault {
    /// A status and header lines.
    Status(u16, &'static str),
    /// Closes the connection after this many bytes.
    Cut(usize),
    /// Pauses after this many bytes, until `released`.
    Hold(usize),
    Corrupt,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub headers: BTreeMap<String, String>,
}

impl Seen {
    pub fn has_token(&self, token: &str) -> bool {
        self.headers.get("authorization") == Some(&format!("Bearer {token}"))
    }
}

#[derive(Default)]
pub struct State {
    /// The first has the tag `v0`, and the last is `main`.
    pub revisions: Vec<Files>,
    /// For the next requests whose paths end in the key.
    pub faults: BTreeMap<String, VecDeque<Fault>>,
    pub released: bool,
    pub ignore_range: bool,
    /// No revision route, and listings without hashes.
    pub bare_mirror: bool,
    /// Answers 404 to the requests whose path and query this accepts, as a mirror may.
    pub unserved: Option<fn(&str) -> bool>,
    /// Becomes the newest revision when `main` is next listed.
    pub pushed_while_listing: Option<Files>,
    /// Answered with 401 on every route.
    pub expired_token: Option<&'static str>,
    /// A GET of more bytes than this is answered with 400.
    pub longest_answer: Option<usize>,
    pub gated_by: Option<&'static str>,
    /// Where requests for weights are redirected.
    pub storage: Option<String>,
    /// Those redirects tell neither the file's size nor its hash.
    pub bare_redirects: bool,
    /// Listed besides the files.
    pub extra_entries: Vec<Value>,
    pub seen: Vec<Seen>,
}

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub async fn start(files: &Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state =
            Arc::new(Mutex::new(State { revisions: vec![files.clone()], ..State::default() }));
        let hub = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: state.clone(),
        };
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, state.clone()));
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn fail(&self, path_end: &str, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.entry(path_end.into()).or_default().extend(faults);
    }

    /// The `Range` header of each GET of a file, or "" where there was none.
    pub fn ranges(&self, name: &str) -> Vec<String> {
        let state = self.state();
        let gets = state
            .seen
            .iter()
            .filter(|seen| seen.method == "GET" && seen.target.ends_with(&format!("/{name}")));
        gets.map(|seen| seen.headers.get("range").cloned().unwrap_or_default()).collect()
    }
}

pub async fn hub_and_machine() -> (MockHub, Machine) {
    let hub = MockHub::start(&sharded(0)).await;
    let machine = Machine::online(&hub.url);
    (hub, machine)
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn object_id(name: &str, data: &[u8]) -> String {
    if name.ends_with(".safetensors") {
        return hex(digest(&SHA256, data));
    }
    hex(digest(
        &SHA1_FOR_LEGACY_USE_ONLY,
        &[format!("blob {}\0", data.len()).as_bytes(), data].concat(),
    ))
}

type Answer = (u16, String, Vec<u8>);

impl State {
    fn commit(&self) -> String {
        format!("{:040}", self.revisions.len() - 1)
    }

    fn files(&self, revision: &str) -> &Files {
        &self.revisions[revision.parse().unwrap_or(self.revisions.len() - 1)]
    }

    fn answer(&self, seen: &Seen, path: &str, query: &str) -> Answer {
        let json = |value: Value| (200, String::new(), value.to_string().into());
        if self.unserved.is_some_and(|is_unserved| is_unserved(&seen.target)) {
            return (404, String::new(), Vec::new());
        }
        if self.expired_token.is_some_and(|token| seen.has_token(token)) {
            return (401, String::new(), Vec::new());
        }
        let route = path.replace(MODEL, "MODEL");
        match route.splitn(5, '/').skip(1).collect::<Vec<_>>()[..] {
            ["api", "models"] if query.contains("author=mlx-community") => json(json!([])),
            ["api", "models"] => {
                json(json!([{"id": MODEL, "downloads": 7, "lastModified": "today", "tags": null}]))
            }
            ["api", "models", "MODEL", "revision/main"] if !self.bare_mirror => {
                let siblings = self.files("main").keys().map(|name| json!({"rfilename": name}));
                json(json!({"sha": self.commit(), "siblings": siblings.collect::<Vec<_>>()}))
            }
            ["api", "models", "MODEL", "revision/v0"] => json(json!({"sha": "0".repeat(40)})),
            ["api", "models", "MODEL", rest] if rest.starts_with("tree/") => {
                self.page(path, &rest[5..], query)
            }
            ["MODEL", "resolve", revision, name] => match self.file(seen, revision, name) {
                (_, _, body)
                    if seen.method == "GET"
                        && self.longest_answer.is_some_and(|most| body.len() > most) =>
                {
                    (400, String::new(), Vec::new())
                }
                answer => answer,
            },
            _ => (404, String::new(), Vec::new()),
        }
    }

    fn page(&self, path: &str, place: &str, query: &str) -> Answer {
        let (revision, folder) = place.split_once('/').unwrap_or((place, ""));
        let is_recursive = query.contains("recursive=true");
        let entry = |(name, data): (&String, &Vec<u8>)| {
            let mut entry = json!({"type": "file", "path": name, "size": data.len()});
            match object_id(name, data) {
                _ if self.bare_mirror => {}
                oid if oid.len() == 64 => entry["lfs"] = json!({"oid": oid, "size": data.len()}),
                oid => entry["oid"] = oid.into(),
            }
            entry
        };
        let mut entries = Vec::new();
        for file @ (name, _) in self.files(revision) {
            let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
            match name.strip_prefix(&prefix).map(|rest| rest.split_once('/')) {
                Some(Some((inner, _))) if !is_recursive => {
                    entries.push(json!({"type": "directory", "path": format!("{prefix}{inner}")}));
                }
                Some(_) => entries.push(entry(file)),
                None => {}
            }
        }
        entries.dedup();
        entries.extend(self.extra_entries.clone());
        let start = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
        let end = entries.len().min(start + PAGE_SIZE);
        let link =
            format!("Link: <{path}?recursive={is_recursive}&cursor={end}>; rel=\"next\"\r\n");
        (
            200,
            if end < entries.len() { link } else { String::new() },
            json!(entries[start..end]).to_string().into(),
        )
    }

    fn file(&self, seen: &Seen, revision: &str, name: &str) -> Answer {
        if self.gated_by.is_some_and(|token| !seen.has_token(token)) {
            return (401, "X-Error-Code: GatedRepo\r\n".into(), Vec::new());
        }
        let Some(data) = self.files(revision).get(name) else {
            return (404, String::new(), Vec::new());
        };
        if let Some(storage) = self.storage.as_ref().filter(|_| name.ends_with(".safetensors")) {
            let linked = format!(
                "X-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}\r\n",
                object_id(name, data),
                data.len()
            );
            let linked = if self.bare_redirects { "" } else { &linked };
            let headers = format!("Location: {storage}{}\r\n{linked}", seen.target);
            return (302, headers, b"Found".to_vec());
        }
        let headers =
            format!("ETag: \"{}\"\r\nX-Repo-Commit: {}\r\n", object_id(name, data), self.commit());
        let Some(range) = seen.headers.get("range").filter(|_| !self.ignore_range) else {
            return (200, headers, data.clone());
        };
        let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
        let (first, last): (usize, usize) =
            (first.parse().unwrap(), last.parse().unwrap_or(data.len() - 1));
        (
            206,
            format!("Content-Range: bytes {first}-{last}/{}\r\n", data.len()),
            data[first..=last].to_vec(),
        )
    }
}

async fn serve(socket: TcpStream, state: Arc<Mutex<State>>) -> Option<()> {
    let mut socket = BufReader::new(socket);
    let mut lines = (&mut socket).lines();
    let request = lines.next_line().await.ok()??;
    let (method, rest) = request.split_once(' ')?;
    let mut seen = Seen {
        method: method.into(),
        target: rest.split(' ').next()?.into(),
        headers: BTreeMap::new(),
    };
    while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
        seen.headers.insert(name.to_ascii_lowercase(), value.into());
    }
    // As a proxy, it is given whole URLs.
    let target =
        seen.target.strip_prefix("http://").and_then(|url| url.find('/').map(|at| &url[at..]));
    let target = target.unwrap_or(&seen.target);
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let (fault, (status, headers, mut body)) = {
        let mut state = state.lock();
        state.seen.push(seen.clone());
        if path.ends_with("tree/main")
            && let Some(files) = state.pushed_while_listing.take()
        {
            state.revisions.push(files);
        }
        let fault = state
            .faults
            .iter_mut()
            .filter(|(end, _)| path.ends_with(*end))
            .find_map(|(_, faults)| faults.pop_front());
        match fault {
            Some(Fault::Status(status, headers)) => (None, (status, headers.into(), Vec::new())),
            fault => (fault, state.answer(&seen, path, query)),
        }
    };
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    );
    socket.write_all(head.as_bytes()).await.ok()?;
    match fault {
        _ if seen.method == "HEAD" => body.clear(),
        Some(Fault::Corrupt) => *body.last_mut()? ^= 1,
        Some(Fault::Cut(count)) => body.truncate(count),
        Some(Fault::Hold(count)) => {
            socket.write_all(&body.drain(..count).collect::<Vec<_>>()).await.ok()?;
            while !state.lock().released {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
        _ => {}
    }
    socket.write_all(&body).await.ok()
}
