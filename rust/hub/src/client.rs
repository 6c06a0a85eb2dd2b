//! The Hugging Face Hub's HTTP API.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use exo_types::ModelId;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use reqwest::header::{self, HeaderMap};
use reqwest::{Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::hash::{FileHash, Hasher};
use crate::manifest::{FileEntry, is_model_file};
use crate::retry::{Failure, Patience, Retries};
use crate::{ErrorKind, HubConfig, HubError, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const METADATA_TIMEOUT: Duration = Duration::from_secs(30);
/// The most that is read into memory: an answer of the API, a config, an index or a header.
const MAX_DOCUMENT_BYTES: u64 = 128 << 20;
/// A page of the Hub's holds a thousand entries.
const MAX_PAGES: usize = 1000;
const MAX_SEARCH_RESULTS: usize = 1000;

pub(crate) type Body = BoxStream<'static, Result<Bytes>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SearchResult {
    pub id: String,
    #[serde(deserialize_with = "or_default")]
    pub author: String,
    #[serde(deserialize_with = "or_default")]
    pub downloads: u64,
    #[serde(deserialize_with = "or_default")]
    pub likes: u64,
    #[serde(alias = "lastModified", deserialize_with = "or_default")]
    pub last_modified: String,
    #[serde(deserialize_with = "or_default")]
    pub tags: Vec<String>,
}

fn or_default<'de, D: serde::Deserializer<'de>, T: Default + Deserialize<'de>>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

#[derive(Deserialize)]
struct Revision {
    sha: Option<String>,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    size: Option<u64>,
    oid: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
    size: Option<u64>,
}

pub(crate) struct Client {
    http: reqwest::Client,
    /// For requests whose own headers matter, not those of the storage they redirect to.
    direct: reqwest::Client,
    endpoint: Url,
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
        let proxy = config.proxy.as_ref().map(reqwest::Proxy::all).transpose();
        let proxy =
            proxy.map_err(|_| HubError::invalid("HTTPS_PROXY or HTTP_PROXY is not a URL"))?;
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
        Ok(Self { http: build(Default::default())?, direct: build(same_host)?, endpoint, config })
    }

    pub fn retries(&self, patience: Patience) -> Retries {
        Retries::new(patience, self.config.retry_delay)
    }

    /// The commit that `main` is at. A mirror that does not say gives `main` itself, and then
    /// only the hashes pin the files.
    pub async fn revision(&self, model: &ModelId, patience: Patience) -> Result<String> {
        let url = self.url(&["api/models", model.as_str(), "revision/main"]);
        match self.json::<Revision>(&url, model.as_str(), patience).await {
            Ok((Revision { sha: Some(sha) }, _)) => return Ok(sha),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        match self.head(model, "main", "config.json", patience).await {
            Ok(headers) => Ok(text(&headers, "x-repo-commit").unwrap_or("main").to_owned()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok("main".into()),
            Err(error) => Err(error),
        }
    }

    /// The files at a revision that could be part of a model.
    pub async fn list(
        &self,
        model: &ModelId,
        revision: &str,
        patience: Patience,
    ) -> Result<Vec<FileEntry>> {
        let mut url = self.url(&["api/models", model.as_str(), "tree", revision]);
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (page, headers) =
                self.json::<Vec<TreeEntry>>(&url, model.as_str(), patience).await?;
            for entry in page
                .into_iter()
                .filter(|entry| entry.r#type == "file" && is_model_file(&entry.path))
            {
                files.push(self.complete_entry(model, revision, entry, patience).await?);
            }
            // Mirrors pass on the Hub's own address, where neither we nor the token should go.
            match next_page(&url, &headers) {
                Some(next) if next.origin() == url.origin() => url = next,
                Some(next) => url.set_query(next.query()),
                None => return Ok(files),
            }
        }
        Err(HubError::invalid(format!("the listing of {model} has more than {MAX_PAGES} pages")))
    }

    /// Asks for whatever the listing left out, as it does with a gated repository's hashes.
    async fn complete_entry(
        &self,
        model: &ModelId,
        revision: &str,
        entry: TreeEntry,
        patience: Patience,
    ) -> Result<FileEntry> {
        let (oid, size) = entry
            .lfs
            .map_or((entry.oid, entry.size), |lfs| (Some(lfs.oid), lfs.size.or(entry.size)));
        let (name, hash) = (entry.path, oid.as_deref().and_then(FileHash::parse));
        if let (Some(size), Some(_)) = (size, &hash) {
            return Ok(FileEntry { name, size, hash });
        }
        let headers = self.head(model, revision, &name, patience).await?;
        let either = |linked, plain| text(&headers, linked).or(text(&headers, plain));
        let size = size.or_else(|| either("x-linked-size", "content-length")?.parse().ok());
        let size = size.ok_or_else(|| {
            HubError::invalid(format!("the Hub gives no size for {name} of {model}"))
        })?;
        Ok(FileEntry {
            name,
            size,
            hash: hash.or_else(|| FileHash::parse(either("x-linked-etag", "etag")?)),
        })
    }

    async fn head(
        &self,
        model: &ModelId,
        revision: &str,
        name: &str,
        patience: Patience,
    ) -> Result<HeaderMap> {
        let url = self.url(&[model.as_str(), "resolve", revision, name]);
        let request = || self.direct.head(url.clone()).timeout(METADATA_TIMEOUT);
        let what = format!("{name} of {model}");
        Ok(self.retries(patience).run(|| self.send(request(), &what)).await?.headers().clone())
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
        let mut request =
            self.http.get(self.url(&[model.as_str(), "resolve", revision, &file.name]));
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
        patience: Patience,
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
        if length == 0 { Ok(Vec::new()) } else { self.retries(patience).run(attempt).await }
    }

    /// The most downloaded matches among `mlx-community`'s models, or else on the whole Hub.
    pub async fn search(&self, query: &str, limit: usize) -> Result<Vec<SearchResult>> {
        if !(1..=MAX_SEARCH_RESULTS).contains(&limit) {
            return Err(HubError::invalid(format!("limit must be from 1 to {MAX_SEARCH_RESULTS}")));
        }
        let mut results = Vec::new();
        for author in [Some(("author", "mlx-community")), None] {
            let mut url = self.url(&["api/models"]);
            url.query_pairs_mut()
                .extend_pairs([
                    ("search", query),
                    ("sort", "downloads"),
                    ("direction", "-1"),
                    ("full", "true"),
                ])
                .append_pair("limit", &limit.to_string())
                .extend_pairs(author);
            results = self.json::<Vec<SearchResult>>(&url, "the search", Patience::Brief).await?.0;
            if !results.is_empty() {
                break;
            }
        }
        results.truncate(limit);
        for result in results.iter_mut().filter(|result| result.author.is_empty()) {
            result.author = result.id.split_once('/').map_or("", |(owner, _)| owner).to_owned();
        }
        Ok(results)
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
        patience: Patience,
    ) -> Result<(T, HeaderMap)> {
        let attempt = || async {
            let response =
                self.send(self.http.get(url.clone()).timeout(METADATA_TIMEOUT), what).await?;
            let headers = response.headers().clone();
            let value = serde_json::from_slice(&collect(body(response, what.to_owned())).await?)
                .map_err(|error| {
                    HubError::unavailable(format!(
                        "the Hub's answer for {what} is malformed: {error}"
                    ))
                })?;
            Ok((value, headers))
        };
        self.retries(patience).run(attempt).await
    }

    async fn send(
        &self,
        mut request: reqwest::RequestBuilder,
        what: &str,
    ) -> Result<Response, Failure> {
        let token = self
            .config
            .token
            .clone()
            .or_else(|| std::fs::read_to_string(&self.config.token_file).ok());
        let token = token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        if let Some(token) = token {
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(HubError::invalid(
                    "the Hugging Face token has spaces or other stray characters",
                )
                .into());
            }
            request = request.bearer_auth(token);
        }
        let response = request.send().await.map_err(|error| {
            let hub = self.endpoint.origin().ascii_serialization();
            HubError::unavailable(format!("cannot reach {hub} for {what}: {}", causes(error)))
        })?;
        if response.status().is_success()
            || response.status().is_redirection()
                && response.headers().contains_key(header::LOCATION)
        {
            return Ok(response);
        }
        Err(refusal(&response, what, token.is_some()))
    }
}

fn refusal(response: &Response, what: &str, has_token: bool) -> Failure {
    let (status, headers) = (response.status(), response.headers());
    let remedy = if has_token {
        "check that HF_TOKEN is valid and has access"
    } else {
        "set HF_TOKEN or run `hf auth login`"
    };
    let (kind, message) = match (status.as_u16(), text(headers, "x-error-code")) {
        (_, Some("GatedRepo")) => (
            ErrorKind::Denied,
            format!(
                "{what} is gated: accept the terms on the model's Hugging Face page, and {remedy}"
            ),
        ),
        (404, _) | (_, Some("RepoNotFound")) => (
            ErrorKind::NotFound,
            format!("{what} was not found on the Hub; if it is private, {remedy}"),
        ),
        (401 | 403, _) => (
            ErrorKind::Denied,
            format!(
                "the Hub refused {what} ({status}): it is gated, private or misspelt; {remedy}"
            ),
        ),
        (429, _) => (
            ErrorKind::Unavailable,
            format!("the Hub's rate limit was reached while fetching {what}; {remedy} to raise it"),
        ),
        (408 | 500.., _) => {
            (ErrorKind::Unavailable, format!("the Hub answered {status} for {what}"))
        }
        _ => (ErrorKind::Invalid, format!("the Hub answered {status} for {what}")),
    };
    // `RateLimit: "api";r=0;t=55` comes with every answer, but means a wait only in a 429.
    let limit = text(headers, "ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
    let reset = limit.and_then(|limit| {
        limit.split([';', ',']).find_map(|field| field.trim().strip_prefix("t="))
    });
    let seconds = reset.or(text(headers, "retry-after")).and_then(|seconds| seconds.parse().ok());
    Failure { error: HubError::new(kind, message), retry_after: seconds.map(Duration::from_secs) }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn next_page(url: &Url, headers: &HeaderMap) -> Option<Url> {
    let links = headers.get_all(header::LINK).iter().filter_map(|value| value.to_str().ok());
    let mut links =
        links.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    let (target, _) =
        links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"))?;
    url.join(target).ok()
}

fn range_start(headers: &HeaderMap) -> Option<u64> {
    text(headers, "content-range")?.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
}

/// The reasons under an error, without its URL, which may be signed.
fn causes(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn body(response: Response, what: String) -> Body {
    let chunks = stream::try_unfold(response, |mut response| async {
        Ok(response.chunk().await?.map(|chunk| (chunk, response)))
    });
    chunks
        .map_err(move |error| {
            HubError::unavailable(format!("the transfer of {what} broke off: {}", causes(error)))
        })
        .boxed()
}

/// Drops the first `skip` bytes and ends after `length` more.
fn window(body: Body, skip: u64, length: u64) -> Body {
    stream::try_unfold((body, skip, length), |(mut body, skip, length)| async move {
        let next = if length == 0 { None } else { body.try_next().await? };
        Ok(next.map(|chunk| {
            let start = skip.min(chunk.len() as u64);
            let kept = length.min(chunk.len() as u64 - start);
            (
                chunk.slice(start as usize..(start + kept) as usize),
                (body, skip - start, length - kept),
            )
        }))
    })
    .boxed()
}

async fn collect(mut body: Body) -> Result<Vec<u8>> {
    let mut data = Vec::new();
    while let Some(chunk) = body.try_next().await? {
        data.extend_from_slice(&chunk);
        if data.len() as u64 > MAX_DOCUMENT_BYTES {
            return Err(HubError::invalid(format!(
                "the Hub's answer exceeds {} MiB",
                MAX_DOCUMENT_BYTES >> 20
            )));
        }
    }
    Ok(data)
}
