//! Which of a folder's or a repository's files make up one GGUF model, going by their names.

use std::collections::{BTreeMap, BTreeSet};

pub const GGUF_SUFFIX: &str = ".gguf";
const MAX_SHARDS: u16 = 2048;
/// How many tags an error lists.
const MAX_LISTED: usize = 40;

/// The GGUF models among some files. A name may start with a folder.
#[derive(Debug, Default)]
pub struct GgufModels {
    /// Each model's first file, by its lower-case name without the folder, number or suffix.
    first_files: BTreeMap<String, String>,
}

impl GgufModels {
    pub fn among<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let names: BTreeSet<&str> = names.into_iter().filter(|name| is_of_model(name)).collect();
        let mut first_files = BTreeMap::new();
        for name in names {
            let first = || numbered(name).map_or_else(|| name.to_owned(), |it| it.name(1));
            first_files.entry(stem(name).to_ascii_lowercase()).or_insert_with(first);
        }
        Self { first_files }
    }

    /// As [`Self::among`], but none beside safetensors, which are then the model.
    pub fn unless_safetensors<'a>(names: impl IntoIterator<Item = &'a str> + Clone) -> Self {
        let is_safetensors = |name: &str| name.contains(".safetensors") && !name.contains('/');
        if names.clone().into_iter().any(is_safetensors) {
            return Self::default();
        }
        Self::among(names)
    }

    pub fn count(&self) -> usize {
        self.first_files.len()
    }

    /// The files of the model that `tag` names, or of the only one, whether or not all are there.
    pub fn choose(&self, tag: Option<&str>) -> Result<Vec<String>, String> {
        let found = tag.map_or_else(|| self.first_files.values().collect(), |tag| self.named(tag));
        let fault = match (&found[..], tag) {
            ([first], _) => return Ok(shards_of(first)),
            _ if self.count() == 0 => return Err("it has no GGUF files".into()),
            ([], Some(tag)) => format!("it has no GGUF file for {tag}"),
            (_, Some(tag)) => format!("it has several GGUF files for {tag}"),
            (_, None) => "it has several GGUF models".to_owned(),
        };
        let tags: Vec<_> = self.tags().take(MAX_LISTED).collect();
        Err(format!("{fault}; name one as OWNER/NAME:TAG, where TAG is {}", tags.join(" or ")))
    }

    /// For each model, the shortest end of its name that has a digit and names no other.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.first_files.values().map(|first| {
            let stem = stem(first);
            let mut ends = stem.rmatch_indices(['-', '.']).map(|(at, _)| &stem[at + 1..]);
            let has_digit = |end: &str| end.contains(|it: char| it.is_ascii_digit());
            ends.find(|end| has_digit(end) && self.named(end) == [first]).unwrap_or(stem)
        })
    }

    /// The closest kind of match wins: the whole name, its last words, or any of its words.
    fn named(&self, tag: &str) -> Vec<&String> {
        let tag = tag.to_ascii_lowercase();
        let tag = tag.strip_suffix(GGUF_SUFFIX).unwrap_or(&tag);
        let ends =
            |stem: &str| stem.strip_suffix(tag).is_some_and(|it| it.ends_with(['-', '.', '_']));
        let words = |text: &str| format!("-{}-", text.replace('.', "-"));
        let rules: [&dyn Fn(&str) -> bool; 4] = [
            &|stem| stem == tag,
            // Unsloth has `UD-Q4_K_M` beside `Q4_K_M`.
            &|stem| ends(stem) && !stem[..stem.len() - tag.len()].ends_with("-ud-"),
            &ends,
            &|stem| words(stem).contains(&words(tag)),
        ];
        let mut matches = rules.iter().map(|rule| {
            let found = self.first_files.iter().filter(|(stem, _)| rule(stem));
            found.map(|(_, first)| first).collect::<Vec<_>>()
        });
        matches.find(|found| !found.is_empty()).unwrap_or_default()
    }
}

/// Vision towers, draft heads and importance matrices are GGUF files too.
fn is_of_model(name: &str) -> bool {
    let stem = stem(name).to_ascii_lowercase();
    name.ends_with(GGUF_SUFFIX)
        && !stem.contains("mmproj")
        && ![".", "imatrix", "mtp-"].iter().any(|start| stem.starts_with(start))
}

fn stem(name: &str) -> &str {
    let path = numbered(name).map_or(name.strip_suffix(GGUF_SUFFIX).unwrap_or(name), |it| it.start);
    path.rsplit_once('/').map_or(path, |(_, stem)| stem)
}

/// All the files of the series that `name` belongs to, or else it alone.
pub(super) fn shards_of(name: &str) -> Vec<String> {
    match numbered(name) {
        Some(series) => (1..=series.count).map(|number| series.name(number)).collect(),
        None => vec![name.to_owned()],
    }
}

struct Series<'a> {
    start: &'a str,
    count: u16,
}

impl Series<'_> {
    fn name(&self, number: u16) -> String {
        format!("{}-{number:05}-of-{:05}{GGUF_SUFFIX}", self.start, self.count)
    }
}

fn numbered(name: &str) -> Option<Series<'_>> {
    let (rest, count) = name.strip_suffix(GGUF_SUFFIX)?.rsplit_once("-of-")?;
    let (start, number) = rest.rsplit_once('-')?;
    let (number, count) = (number.parse().ok()?, count.parse().ok()?);
    let series = Series { start, count };
    (count <= MAX_SHARDS && (1..=count).contains(&number) && series.name(number) == name)
        .then_some(series)
}
