//! Short names, and suggestions for misspelt ones.

use std::collections::BTreeSet;

use exo_types::ModelId;
use exo_types::settings::without_latest;

use crate::links::is_of_link;
use crate::{HubError, Result};

/// How many candidates an error lists.
const MAX_LISTED: usize = 8;
const MAX_SUGGESTIONS: usize = 3;
/// Longer than any id.
const MAX_NAME_BYTES: usize = 200;

/// Without what Ollama's users and a browser's address bar add to a name.
pub(super) fn bare(name: &str) -> &str {
    let address = name.strip_prefix("https://").unwrap_or(name);
    let mut paths = ["hf.co/", "huggingface.co/"].iter().filter_map(|it| address.strip_prefix(it));
    // With one slash in all, the host's name is an owner's.
    let path = paths.next().map(|path| path.trim_end_matches('/')).filter(|it| it.contains('/'));
    without_latest(path.unwrap_or(name))
}

/// The one id that `name` stands for. The closest kind of match wins, ignoring case: the id, what
/// follows its slash, a run of that name's words, or some of its words in order.
pub(super) fn resolve<'a>(name: &str, ids: &'a BTreeSet<ModelId>) -> Result<Option<&'a ModelId>> {
    let wanted = words(name);
    // With an owner, the user means a repository, which the Hub may have even if we do not.
    let is_short = !name.contains('/') && !wanted.is_empty();
    // A copy of another revision must not make a short name ambiguous.
    let fits = |id: &ModelId| is_short && id.revision().is_some() == name.contains('@');
    let rules: [&dyn Fn(&ModelId) -> bool; 5] = [
        &|id| id.as_str() == name,
        &|id| id.as_str().eq_ignore_ascii_case(name) || id.folder_name() == name,
        &|id| fits(id) && words(id.name()) == wanted,
        &|id| fits(id) && words(id.name()).windows(wanted.len()).any(|run| run == wanted),
        &|id| {
            let mut own = words(id.name()).into_iter();
            fits(id) && wanted.iter().all(|word| own.any(|other| other == *word))
        },
    ];
    // Nor must a folder of GGUF files, or a path that was run, so those are tried last.
    let among = |is_last: bool| {
        let comes_last = |id: &ModelId| id.tag().is_some() || is_of_link(id);
        let ids = move || ids.iter().filter(move |id| comes_last(id) == is_last);
        rules.iter().map(move |rule| ids().filter(|id| rule(id)).collect::<Vec<_>>())
    };
    let mut matches = among(false).chain(among(true));
    match matches.find(|found| !found.is_empty()).unwrap_or_default()[..] {
        [] => Ok(None),
        [id] => Ok(Some(id)),
        ref several => Err(HubError::invalid(format!(
            "{name:?} could mean {}; give more of the name",
            list(several)
        ))),
    }
}

/// A sentence to append to an error, or nothing if no id is close.
pub(super) fn suggestion(name: &str, ids: &BTreeSet<ModelId>) -> String {
    let typed = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    if typed.len() > MAX_NAME_BYTES {
        return String::new();
    }
    let distance =
        |id: &ModelId| edits_to_find(typed.as_bytes(), id.name().to_ascii_lowercase().as_bytes());
    let least = ids.iter().map(distance).min().filter(|least| *least <= typed.len() / 4);
    let closest: Vec<_> =
        ids.iter().filter(|id| Some(distance(id)) == least).take(MAX_SUGGESTIONS).collect();
    if closest.is_empty() { String::new() } else { format!(". Did you mean {}?", list(&closest)) }
}

fn words(name: &str) -> Vec<String> {
    name.split(['-', '_', ':', ' ', '@'])
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
        .collect()
}

fn list(ids: &[&ModelId]) -> String {
    let shown = ids.iter().take(MAX_LISTED).map(|id| id.as_str()).collect::<Vec<_>>().join(" or ");
    match ids.len().saturating_sub(MAX_LISTED) {
        0 => shown,
        more => format!("{shown}, or {more} more"),
    }
}

/// The fewest edits that turn `needle` into some part of `text`.
fn edits_to_find(needle: &[u8], text: &[u8]) -> usize {
    let mut row = vec![0; text.len() + 1];
    for (done, letter) in needle.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (column, other) in text.iter().enumerate() {
            let best = (diagonal + usize::from(letter != other))
                .min(row[column] + 1)
                .min(row[column + 1] + 1);
            diagonal = std::mem::replace(&mut row[column + 1], best);
        }
    }
    row.into_iter().min().unwrap_or_default()
}
