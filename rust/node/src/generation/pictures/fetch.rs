//! Gets one file for a client, who must not be able to reach through us what it could not itself.
//!
//! Every hop's name is looked up once, and the connection goes to the addresses that were checked.

use std::error::Error;
use std::io;
use std::net::{IpAddr, SocketAddr};

use reqwest::header::{ACCEPT, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};

use super::addresses;
use crate::tasks::blocking;

/// For all of a prompt's links together.
pub(super) const MAX_BYTES: usize = 20 << 20;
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

pub(super) fn too_large() -> String {
    format!("a prompt's linked images may have {} MiB together", MAX_BYTES >> 20)
}

/// At most `room` bytes, or else why not.
pub(super) async fn fetch(web: &impl Web, url: &str, room: usize) -> Result<Vec<u8>, String> {
    let mut url = Url::parse(url);
    for _ in 0..=MAX_REDIRECTS {
        let here = url.map_err(|error| format!("its URL is invalid: {error}"))?;
        let response = get(web, &here).await?;
        let next =
            response.headers().get(LOCATION).map(|it| String::from_utf8_lossy(it.as_bytes()));
        match (response.status(), next) {
            (status, Some(next)) if status.is_redirection() => url = here.join(&next),
            (status, _) if status.is_success() => return body(response, room).await,
            (status, _) => return Err(format!("its server answered {status}")),
        }
    }
    Err(format!("it is redirected more than {MAX_REDIRECTS} times"))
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

async fn body(mut response: Response, room: usize) -> Result<Vec<u8>, String> {
    if response.content_length().is_some_and(|length| length > room as u64) {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(cause)? {
        if bytes.len() + chunk.len() > room {
            return Err(too_large());
        }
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
