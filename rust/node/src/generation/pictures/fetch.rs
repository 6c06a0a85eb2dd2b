//! Gets one file for a client, who must not be able to reach through us what it could not itself.
//!
//! Every hop's name is looked up once, and the connection goes to the addresses that were checked.

use std::error::Error;
use std::io;
use std::net::{IpAddr, SocketAddr};

use exo_types::generation::GenerationError;
use reqwest::header::{ACCEPT, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};

use super::addresses;
use crate::request_memory::{REQUEST_COPIES, Reservation};
use crate::tasks::blocking;

/// For all of a prompt's links together.
const MAX_BYTES: usize = 20 << 20;
const MAX_REDIRECTS: usize = 5;

/// Names and the rule on addresses, which tests replace.
pub(super) trait Web: Sync {
    fn resolve(
        &self,
        host: &str,
        port: u16,
    ) -> impl Future<Output = io::Result<Vec<SocketAddr>>> + Send;
    fn allows(&self, address: SocketAddr) -> bool;
}

pub(super) struct Internet {
    pub(super) allows_private: bool,
}

impl Web for Internet {
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host((host, port)).await?.collect())
    }

    fn allows(&self, address: SocketAddr) -> bool {
        self.allows_private || addresses::is_public(address.ip())
    }
}

pub(super) enum Fault {
    Refused(String),
    NoMemory(GenerationError),
}

impl From<String> for Fault {
    fn from(reason: String) -> Self {
        Self::Refused(reason)
    }
}

/// What a prompt's links may still take.
pub(super) struct Allowance<'a> {
    room: usize,
    memory: &'a Reservation,
}

impl<'a> Allowance<'a> {
    pub fn new(memory: &'a Reservation) -> Self {
        Self { room: MAX_BYTES, memory }
    }

    fn check(&self, bytes: u64) -> Result<(), Fault> {
        if bytes > self.room as u64 {
            let limit = MAX_BYTES >> 20;
            return Err(format!("a prompt's linked images may have {limit} MiB together").into());
        }
        Ok(())
    }

    /// Counts these bytes of an image, which the request will hold in base64.
    pub fn take(&mut self, bytes: usize) -> Result<(), Fault> {
        self.check(bytes as u64)?;
        self.room -= bytes;
        self.memory.grow(REQUEST_COPIES * bytes * 4 / 3).map_err(Fault::NoMemory)
    }
}

pub(super) async fn fetch(
    web: &impl Web,
    url: &str,
    allowance: &mut Allowance<'_>,
) -> Result<Vec<u8>, Fault> {
    let mut url = Url::parse(url);
    for _ in 0..=MAX_REDIRECTS {
        let here = url.map_err(|error| format!("its URL is invalid: {error}"))?;
        let response = get(web, &here).await?;
        let next =
            response.headers().get(LOCATION).map(|it| String::from_utf8_lossy(it.as_bytes()));
        match (response.status(), next) {
            (status, Some(next)) if status.is_redirection() => url = here.join(&next),
            (status, _) if status.is_success() => return body(response, allowance).await,
            (status, _) => return Err(format!("its server answered {status}").into()),
        }
    }
    Err(format!("it is redirected more than {MAX_REDIRECTS} times").into())
}

async fn get(web: &impl Web, url: &Url) -> Result<Response, String> {
    let (host, port) = match (url.scheme(), url.host_str(), url.port_or_known_default()) {
        ("http" | "https", Some(host), Some(port)) => (host.to_owned(), port),
        _ => return Err("it is redirected to something other than HTTP".into()),
    };
    // Parsing has already put every spelling of an address, such as 0x7f.1, into the usual one.
    let found = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => vec![SocketAddr::new(ip, port)],
        Err(_) => web.resolve(&host, port).await.unwrap_or_default(),
    };
    if found.is_empty() {
        return Err(format!("{host:.100} was not found"));
    }
    if !found.iter().all(|address| web.allows(*address)) {
        return Err(format!(
            "{host:.100} is a private, loopback or link-local address. Send the image itself, or \
             start the node with EXO_ALLOW_PRIVATE_IMAGE_URLS=true"
        ));
    }
    // This reads the system's certificates. A proxy would look the name up again, so none is used.
    let build = move || {
        #[allow(deprecated, reason = "the Hub's client and zenoh use the same provider")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let agent = concat!("exo/", env!("CARGO_PKG_VERSION"));
        let client = Client::builder().no_proxy().redirect(Policy::none()).user_agent(agent);
        client.resolve_to_addrs(&host, &found).build()
    };
    let client = blocking(build).await.map_err(|error| error.to_string())?.map_err(cause)?;
    let formats = "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1";
    client.get(url.clone()).header(ACCEPT, formats).send().await.map_err(cause)
}

async fn body(mut response: Response, allowance: &mut Allowance<'_>) -> Result<Vec<u8>, Fault> {
    allowance.check(response.content_length().unwrap_or(0))?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(cause)? {
        allowance.take(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// The innermost one, which says the most and does not repeat the URL.
fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
