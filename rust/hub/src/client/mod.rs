//! The Hugging Face Hub's HTTP API.

mod body;
mod listing;
mod refusal;
mod search;
mod token;

use std::ops::Range;
use std::time::Duration;

use exo_types::ModelId;
use reqwest::header::{self, HeaderMap};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;

pub(crate) use self::body::Body;
use self::body::{MAX_DOCUMENT_BYTES, body, causes, collect, window};
pub(crate) use self::listing::Listing;
use self::refusal::refusal;
pub use self::search::SearchResult;
use self::token::{Login, Tokens};
use crate::hash::Hasher;
use crate::manifest::FileEntry;
use crate::retry::{Failure, Retries, RetryPolicy};
use crate::{HubConfig, HubError, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const METADATA_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Client {
    http: reqwest::Client,
    /// For requests whose own headers matter, not those of the storage they redirect to.
    direct: reqwest::Client,
    endpoint: Url,
    tokens: Tokens,
    config: HubConfig,
}

impl Client {
    /// Blocks while it reads the system's certificates.
    pub fn new(config: HubConfig) -> Result<Self> {
        let endpoint = Url::parse(&config.endpoint)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| {
                HubError::invalid("HF_ENDPOINT must be a URL that starts with http:// or https://")
            })?;
        // It fails only if a provider is installed already, which serves as well.
        #[allow(
            deprecated,
            reason = "it lacks only post-quantum key exchange, and zenoh uses it too"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // macOS's verifier does not read SSL_CERT_FILE by itself.
        let certificates = config.ca_file.as_deref().map_or(Ok(Vec::new()), |path| {
            let unusable = |reason: String| {
                HubError::invalid(format!("SSL_CERT_FILE ({}): {reason}", path.display()))
            };
            let pem = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
            reqwest::Certificate::from_pem_bundle(&pem).map_err(|error| unusable(causes(error)))
        })?;
        let proxy = config.proxy.as_deref().map(proxy).transpose()?;
        let proxy =
            proxy.map(|proxy| proxy.no_proxy(reqwest::NoProxy::from_string(&config.no_proxy)));
        let build = |redirects| {
            proxy
                .iter()
                .cloned()
                .fold(reqwest::Client::builder().no_proxy(), reqwest::ClientBuilder::proxy)
                .user_agent(concat!("exo/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(config.idle_timeout)
                .tls_certs_merge(certificates.clone())
                .redirect(redirects)
                .build()
                .map_err(|error| {
                    HubError::invalid(format!("cannot set up HTTPS: {}", causes(error)))
                })
        };
        let same_host = reqwest::redirect::Policy::custom(|hop| match hop.previous() {
            [first] if first.origin() == hop.url().origin() => hop.follow(),
            _ => hop.stop(),
        });
        let http = build(Default::default())?;
        let direct = build(same_host)?;
        Ok(Self { http, direct, endpoint, tokens: Tokens::new(config.token.clone()), config })
    }

    pub fn retries(&self, policy: RetryPolicy) -> Retries {
        Retries::new(policy, self.config.retry_delay)
    }

    /// The part of `bytes` to ask for in one request.
    pub fn next_range(&self, bytes: Range<u64>) -> Range<u64> {
        bytes.start..bytes.end.min(bytes.start + self.config.max_request_bytes)
    }

    /// One attempt at exactly these bytes of a file.
    pub async fn open(
        &self,
        model: &ModelId,
        revision: &str,
        file: &FileEntry,
        bytes: Range<u64>,
    ) -> Result<Body, Failure> {
        let what = format!("{} of {model}", file.name);
        let mut request = self.http.get(self.file_url(model, revision, &file.remote_path()));
        if bytes.end < file.size {
            request =
                request.header(header::RANGE, format!("bytes={}-{}", bytes.start, bytes.end - 1));
        } else if bytes.start > 0 {
            request = request.header(header::RANGE, format!("bytes={}-", bytes.start));
        }
        let response = self.send(request, &what).await?;
        // A server that ignores Range starts from the beginning.
        let start = match response.status() {
            StatusCode::PARTIAL_CONTENT => {
                range_start(response.headers()).filter(|start| *start <= bytes.start)
            }
            _ => Some(0),
        };
        let start = start.ok_or_else(|| {
            HubError::unavailable(format!("the Hub sent the wrong part of {what}"))
        })?;
        Ok(window(body(response, what), bytes.start - start, bytes.end - bytes.start))
    }

    /// Reads part of a file into memory.
    pub async fn read(
        &self,
        model: &ModelId,
        revision: &str,
        file: &FileEntry,
        bytes: Range<u64>,
        policy: RetryPolicy,
    ) -> Result<Vec<u8>> {
        let length = bytes.end - bytes.start;
        if length > MAX_DOCUMENT_BYTES {
            return Err(HubError::invalid(format!(
                "{} of {model} is too large to read",
                file.name
            )));
        }
        let attempt = || async {
            let data = collect(self.open(model, revision, file, bytes.clone()).await?).await?;
            if data.len() as u64 != length {
                return Err(HubError::unavailable(format!(
                    "the Hub sent only part of {} of {model}",
                    file.name
                ))
                .into());
            }
            if length == file.size && !Hasher::new(file).with(&data).agrees(file.hash.as_ref()) {
                return Err(HubError::unavailable(format!(
                    "{} of {model} failed its hash check",
                    file.name
                ))
                .into());
            }
            Ok(data)
        };
        if length == 0 {
            return Ok(Vec::new());
        }
        self.retries(policy).run(attempt).await.map_err(HubError::of_found)
    }

    fn file_url(&self, model: &ModelId, revision: &str, name: &str) -> Url {
        let path: Vec<&str> = model.subfolder().into_iter().chain([name]).collect();
        self.url(&[model.repo(), "resolve", revision, &path.join("/")])
    }

    fn url(&self, parts: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        let segments = parts.iter().flat_map(|part| part.split('/'));
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    async fn json<T: DeserializeOwned>(
        &self,
        url: &Url,
        what: &str,
        policy: RetryPolicy,
    ) -> Result<(T, HeaderMap)> {
        let attempt = || async {
            let response =
                self.send(self.http.get(url.clone()).timeout(METADATA_TIMEOUT), what).await?;
            let headers = response.headers().clone();
            let value = serde_json::from_slice(&collect(body(response, what.to_owned())).await?)
                .map_err(|error| {
                    HubError::unavailable(format!(
                        "the Hub's answer for {what} (GET {}) is malformed: {error}",
                        shown(url)
                    ))
                })?;
            Ok((value, headers))
        };
        self.retries(policy).run(attempt).await
    }

    /// Sends the token along, and the request again without it if the Hub rejects it.
    async fn send(&self, request: RequestBuilder, what: &str) -> Result<Response, Failure> {
        let mut login = self.tokens.login()?;
        let mut first = request.try_clone().expect("no request has a body");
        if let Login::Token(token) = &login {
            first = first.bearer_auth(token);
        }
        let (sent, mut response) = execute(first, what).await?;
        if let Login::Token(token) = &login
            && response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == self.endpoint.origin()
        {
            (_, response) = execute(request, what).await?;
            // Only a success shows that the token was at fault, and not its rights to one model.
            if is_success(&response) {
                self.tokens.note_rejected(token);
            }
            login = Login::Rejected;
        }
        if is_success(&response) {
            Ok(response)
        } else {
            Err(refusal(&sent, &response, what, &login))
        }
    }
}

/// reqwest would connect directly if it did not know the proxy's scheme.
fn proxy(url: &str) -> Result<reqwest::Proxy> {
    let (scheme, address) = url.split_once("://").unwrap_or(("http", url));
    let url = match scheme.to_ascii_lowercase().as_str() {
        // As GNOME writes it.
        "socks" => Some(format!("socks5h://{address}")),
        "http" | "https" | "socks4" | "socks4a" | "socks5" | "socks5h" => {
            Some(format!("{scheme}://{address}"))
        }
        _ => None,
    };
    url.and_then(|url| reqwest::Proxy::all(url).ok()).ok_or_else(|| {
        HubError::invalid(
            "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not the URL of an HTTP or SOCKS proxy",
        )
    })
}

/// The request in words, and its answer.
async fn execute(request: RequestBuilder, what: &str) -> Result<(String, Response)> {
    let (http, request) = request.build_split();
    let request = request.map_err(|error| HubError::invalid(causes(error)))?;
    let sent = format!("{} {}", request.method(), shown(request.url()));
    match http.execute(request).await {
        Ok(response) => Ok((sent, response)),
        Err(error) => Err(HubError::unavailable(format!(
            "cannot reach the Hub for {what} ({sent}): {}",
            causes(error)
        ))),
    }
}

fn is_success(response: &Response) -> bool {
    let status = response.status();
    status.is_success()
        || status.is_redirection() && response.headers().contains_key(header::LOCATION)
}

/// Without the password that `HF_ENDPOINT` may hold.
fn shown(url: &Url) -> String {
    let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("{}{}{query}", url.origin().ascii_serialization(), url.path())
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn range_start(headers: &HeaderMap) -> Option<u64> {
    text(headers, "content-range")?.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
}
