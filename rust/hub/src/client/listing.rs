//! Pins a model to one commit and lists its files there.
//!
//! Mirrors serve only parts of the Hub's API, so each question has several routes. Whichever
//! answers, the files are those of one commit, with every hash that the server tells.

use exo_checkpoint::diffusion::{SUBFOLDERS, is_pipeline};
use exo_checkpoint::{GGUF_SUFFIX, is_adapter_file};
use exo_types::ModelId;
use reqwest::header::{self, HeaderMap};
use reqwest::{Response, Url};
use serde::Deserialize;

use super::{Client, METADATA_TIMEOUT, text};
use crate::hash::FileHash;
use crate::manifest::{DEFAULT_REVISION, FileEntry, SUPPORT_FOLDERS, is_commit, is_model_file};
use crate::retry::RetryPolicy;
use crate::{ErrorKind, HubError, Result, gguf};

/// A page of the Hub's holds a thousand entries.
const MAX_PAGES: usize = 1000;

pub(crate) struct Listing {
    /// From a mirror that does not tell, the branch's name. Then only the hashes pin the files.
    pub commit: String,
    /// Those that could be part of a model.
    pub files: Vec<FileEntry>,
}

#[derive(Deserialize)]
struct RevisionInfo {
    sha: Option<String>,
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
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

/// What a revision stands for, as far as the server says.
#[derive(Default)]
struct Pin {
    /// Whether any route knew the repository.
    is_found: bool,
    commit: Option<String>,
    /// Of the commit's files.
    paths: Option<Vec<String>>,
}

#[derive(Clone, Copy)]
enum Route {
    TreeOfCommit,
    FoldersOfCommit,
    /// Of use only if the branch is still at the commit afterwards.
    TreeOfBranch,
    /// The paths that came with the commit. Each file then takes a request of its own.
    Siblings,
}

struct Lister<'a> {
    client: &'a Client,
    model: &'a ModelId,
    /// A branch, a tag or a commit.
    revision: &'a str,
    policy: RetryPolicy,
}

impl Client {
    pub async fn list(&self, model: &ModelId, policy: RetryPolicy) -> Result<Listing> {
        self.list_at(model, None, policy).await
    }

    /// At this branch, tag or commit, rather than the one that the id stands for.
    pub async fn list_at(
        &self,
        model: &ModelId,
        revision: Option<&str>,
        policy: RetryPolicy,
    ) -> Result<Listing> {
        let revision = revision.or(model.revision()).unwrap_or(DEFAULT_REVISION);
        Lister { client: self, model, revision, policy }.list().await
    }
}

impl Lister<'_> {
    async fn list(&self) -> Result<Listing> {
        let mut refusals = Vec::new();
        let pin = self.pin(&mut refusals).await?;
        let commit = pin.commit.as_deref().unwrap_or(self.revision);
        if pin.is_found {
            refusals.clear();
        }
        for route in
            [Route::TreeOfCommit, Route::FoldersOfCommit, Route::TreeOfBranch, Route::Siblings]
        {
            match self.entries(route, &pin, commit).await {
                Ok(Some(entries)) => {
                    let files = self.files(commit, entries).await.map_err(HubError::of_found)?;
                    return Ok(Listing { commit: commit.to_owned(), files });
                }
                Ok(None) => {}
                Err(error) if error.is_permanent() => refusals.push(error),
                Err(error) => return Err(error),
            }
        }
        Err(if pin.is_found { self.unlisted(&refusals) } else { self.not_found(refusals)? })
    }

    /// Adds to `refusals` the routes that the server does not answer.
    async fn pin(&self, refusals: &mut Vec<HubError>) -> Result<Pin> {
        let Self { client, model, policy, .. } = *self;
        let mut pin = Pin::default();
        let url = client.url(&["api/models", model.repo(), "revision", self.revision]);
        match client.json::<RevisionInfo>(&url, model.as_str(), policy).await {
            Ok((RevisionInfo { sha, siblings }, _)) => {
                let paths = siblings.map(|all| all.into_iter().map(|it| it.rfilename).collect());
                pin = Pin { is_found: true, commit: sha, paths };
            }
            Err(error) if error.is_permanent() => refusals.push(error),
            Err(error) => return Err(error),
        }
        if pin.commit.is_none() {
            match self.head(&client.direct, self.revision, "config.json").await {
                Ok(answer) => {
                    pin.is_found = true;
                    pin.commit = text(answer.headers(), "x-repo-commit").map(String::from);
                }
                Err(error) if error.is_permanent() => refusals.push(error),
                Err(error) => return Err(error),
            }
        }
        if let Some(commit) = &pin.commit
            && is_commit(self.revision)
            && !commit.eq_ignore_ascii_case(self.revision)
        {
            let message = format!("the server answers for {model} with another commit, {commit}");
            return Err(HubError::invalid(message));
        }
        Ok(pin)
    }

    /// `None` if the route has nothing to add to those before it.
    async fn entries(
        &self,
        route: Route,
        pin: &Pin,
        commit: &str,
    ) -> Result<Option<Vec<TreeEntry>>> {
        Ok(match route {
            Route::TreeOfCommit => Some(self.tree(&[commit], Some("recursive=true")).await?),
            Route::FoldersOfCommit => Some(self.folders(commit).await?),
            Route::TreeOfBranch if commit == self.revision => None,
            Route::TreeOfBranch => {
                let entries = self.tree(&[self.revision], Some("recursive=true")).await?;
                if self.pin(&mut Vec::new()).await?.commit != pin.commit {
                    let model = self.model;
                    let message = format!("{model} changed while it was listed; try again");
                    return Err(HubError::unavailable(message));
                }
                Some(entries)
            }
            Route::Siblings => {
                pin.paths.as_ref().map(|paths| paths.iter().map(TreeEntry::bare_file).collect())
            }
        })
    }

    /// The model's own folder, and those in it that can hold a model's files.
    async fn folders(&self, commit: &str) -> Result<Vec<TreeEntry>> {
        let top: Vec<&str> = [commit].into_iter().chain(self.model.subfolder()).collect();
        let mut entries = self.tree(&top, None).await?;
        let tag = self.model.tag().map(str::to_ascii_lowercase);
        let has_tag = |name: &&str| tag.as_ref().is_some_and(|it| name.to_lowercase().contains(it));
        let inner = entries.iter().filter(|entry| entry.r#type == "directory");
        let tagged = inner.filter_map(|entry| self.name_of(&entry.path)).filter(has_tag);
        let tagged: Vec<String> = tagged.map(str::to_owned).collect();
        for folder in tagged.iter().map(String::as_str).chain(SUPPORT_FOLDERS).chain(SUBFOLDERS) {
            let is_it = |entry: &TreeEntry| self.name_of(&entry.path) == Some(folder);
            if entries.iter().any(is_it) {
                entries.extend(self.tree(&[&top[..], &[folder]].concat(), None).await?);
            }
        }
        Ok(entries)
    }

    /// A path of the repository as seen from the model's folder, if it is inside that.
    fn name_of<'p>(&self, path: &'p str) -> Option<&'p str> {
        match self.model.subfolder() {
            Some(subfolder) => path.strip_prefix(subfolder)?.strip_prefix('/'),
            None => Some(path),
        }
    }

    /// Every page of a listing. `place` is a revision, and perhaps a folder in it.
    async fn tree(&self, place: &[&str], query: Option<&str>) -> Result<Vec<TreeEntry>> {
        let Self { client, model, policy, .. } = *self;
        let mut url = client.url(&[&["api/models", model.repo(), "tree"], place].concat());
        url.set_query(query);
        let mut entries = Vec::new();
        for _ in 0..MAX_PAGES {
            let (page, headers) =
                client.json::<Vec<TreeEntry>>(&url, model.as_str(), policy).await?;
            entries.extend(page);
            // Mirrors pass on the Hub's own address, where neither we nor the token should go.
            match next_page(&url, &headers) {
                Some(next) if next.origin() == url.origin() => url = next,
                Some(next) => url.set_query(next.query()),
                None => return Ok(entries),
            }
        }
        Err(HubError::invalid(format!("the listing of {model} has more than {MAX_PAGES} pages")))
    }

    async fn files(&self, commit: &str, entries: Vec<TreeEntry>) -> Result<Vec<FileEntry>> {
        let paths: Vec<_> = entries.iter().filter_map(|entry| self.name_of(&entry.path)).collect();
        if (self.model.tag().is_some() || !is_pipeline(paths.iter().copied()))
            && let Some(shards) = gguf::choose_remote(self.model, &paths)?
        {
            return self.gguf_files(commit, entries, &shards).await;
        }
        let mut files = Vec::new();
        let entries = entries.into_iter().filter(|entry| !entry.path.ends_with(GGUF_SUFFIX));
        for entry in entries {
            let is_telling = |name: &&str| is_model_file(name) || is_adapter_file(name);
            let name = self.name_of(&entry.path).filter(is_telling);
            if let Some(name) = name.filter(|_| entry.r#type == "file") {
                files.push(self.file(commit, name.to_owned(), entry).await?);
            }
        }
        Ok(files)
    }

    async fn gguf_files(
        &self,
        commit: &str,
        entries: Vec<TreeEntry>,
        shards: &[String],
    ) -> Result<Vec<FileEntry>> {
        let mut files = Vec::new();
        for entry in entries {
            if let Some(path) = shards.iter().find(|it| self.name_of(&entry.path) == Some(it)) {
                let mut file = self.file(commit, path.clone(), entry).await?;
                if let Some((folder, name)) = path.split_once('/') {
                    (file.remote_folder, file.name) = (Some(folder.to_owned()), name.to_owned());
                }
                files.push(file);
            }
        }
        Ok(files)
    }

    /// Asks for whatever the listing left out, as it does with a gated repository's hashes.
    async fn file(&self, commit: &str, name: String, entry: TreeEntry) -> Result<FileEntry> {
        let (oid, size) = entry
            .lfs
            .map_or((entry.oid, entry.size), |lfs| (Some(lfs.oid), lfs.size.or(entry.size)));
        let hash = oid.as_deref().and_then(FileHash::parse);
        if let (Some(size), Some(_)) = (size, &hash) {
            return Ok(FileEntry { name, size, hash, remote_folder: None });
        }
        let answer = self.head(&self.client.direct, commit, &name).await?;
        let hash = hash.or_else(|| FileHash::parse(of_file(&answer, "x-linked-etag", "etag")?));
        let mut size = size.or_else(|| size_of_file(&answer));
        if size.is_none() && answer.status().is_redirection() {
            // Storage knows the size, but its ETag is no hash of ours.
            size = size_of_file(&self.head(&self.client.http, commit, &name).await?);
        }
        let size = size.ok_or_else(|| {
            HubError::invalid(format!("the Hub gives no size for {name} of {}", self.model))
        })?;
        if hash.is_none() {
            let model = self.model;
            tracing::warn!("the Hub gives no hash for {name} of {model}; only its size is checked");
        }
        Ok(FileEntry { name, size, hash, remote_folder: None })
    }

    async fn head(&self, http: &reqwest::Client, revision: &str, name: &str) -> Result<Response> {
        let Self { client, model, policy, .. } = *self;
        let url = client.file_url(model, revision, name);
        let request = || http.head(url.clone()).timeout(METADATA_TIMEOUT);
        let what = format!("{name} of {model}");
        client.retries(policy).run(|| client.send(request(), &what)).await
    }

    /// For a repository that exists, and that no route lists.
    fn unlisted(&self, refusals: &[HubError]) -> HubError {
        if let Some(denial) = refusals.iter().find(|error| error.kind() == ErrorKind::Denied) {
            return denial.clone();
        }
        let reasons: Vec<String> = refusals.iter().map(ToString::to_string).collect();
        HubError::invalid(format!(
            "{} exists, but the server lists none of its files; if HF_ENDPOINT is a mirror, try \
             another ({})",
            self.model,
            reasons.join("; ")
        ))
    }

    fn not_found(&self, mut refusals: Vec<HubError>) -> Result<HubError> {
        let first = refusals.swap_remove(0);
        if first.kind() != ErrorKind::NotFound {
            return Ok(first);
        }
        let remedy = self.client.tokens.remedy()?;
        let advice = match self.revision {
            DEFAULT_REVISION => String::new(),
            other => format!("check that it has a branch, tag or commit {other:?}, and "),
        };
        Ok(HubError::not_found(format!(
            "{} was not found on the Hub ({first}); {advice}if it is private, {remedy}",
            self.model
        )))
    }
}

impl TreeEntry {
    fn bare_file(path: impl Into<String>) -> Self {
        Self { r#type: "file".into(), path: path.into(), size: None, oid: None, lfs: None }
    }
}

/// A redirect describes the file in `linked`. Its `plain` header describes the redirect itself.
fn of_file<'a>(answer: &'a Response, linked: &str, plain: &str) -> Option<&'a str> {
    let plain = text(answer.headers(), plain).filter(|_| answer.status().is_success());
    text(answer.headers(), linked).or(plain)
}

fn size_of_file(answer: &Response) -> Option<u64> {
    of_file(answer, "x-linked-size", "content-length")?.parse().ok()
}

fn next_page(url: &Url, headers: &HeaderMap) -> Option<Url> {
    let links = headers.get_all(header::LINK).iter().filter_map(|value| value.to_str().ok());
    let mut links =
        links.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    let (target, _) =
        links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next"))?;
    url.join(target).ok()
}
