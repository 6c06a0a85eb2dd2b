//! Searches the Hub's models.

use serde::{Deserialize, Serialize};

use super::Client;
use crate::retry::RetryPolicy;
use crate::{HubError, Result};

const MAX_SEARCH_RESULTS: usize = 1000;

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

impl Client {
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
            (results, _) = self
                .json::<Vec<SearchResult>>(&url, "the search", RetryPolicy::Interactive)
                .await?;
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
}
