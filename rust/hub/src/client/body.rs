//! The body of an answer, as a stream of bytes.

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use reqwest::Response;

use crate::{HubError, Result};

/// The most that is read into memory: an answer of the API, a config, an index or a header.
pub(super) const MAX_DOCUMENT_BYTES: u64 = 128 << 20;

pub(crate) type Body = BoxStream<'static, Result<Bytes>>;

/// The reasons under an error, without its URL, which may be signed.
pub(super) fn causes(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

pub(super) fn body(response: Response, what: String) -> Body {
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
pub(super) fn window(body: Body, skip: u64, length: u64) -> Body {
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

pub(super) async fn collect(mut body: Body) -> Result<Vec<u8>> {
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
