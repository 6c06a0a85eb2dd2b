//! Turns the Hub's error statuses into sentences that name the request and the remedy.

use std::time::Duration;

use reqwest::{Response, StatusCode};

use super::text;
use super::token::Login;
use crate::retry::Failure;
use crate::{ErrorKind, HubError};

/// `sent` is the request's method and URL, and `what` is what it was for.
pub(super) fn refusal(sent: &str, response: &Response, what: &str, login: &Login) -> Failure {
    let status = response.status();
    let headers = response.headers();
    let exchange = format!("{sent} answered {status}");
    let remedy = login.remedy();
    let (kind, message) = match (status.as_u16(), text(headers, "x-error-code")) {
        (_, Some("GatedRepo")) => (
            ErrorKind::Denied,
            format!(
                "{what} is gated ({exchange}): accept the terms on the model's Hugging Face page, \
                 and {remedy}"
            ),
        ),
        // Whether this means that the model does not exist depends on what has been found so far.
        (404, _) | (_, Some("RepoNotFound")) => {
            (ErrorKind::NotFound, format!("cannot get {what}: {exchange}"))
        }
        (401 | 403, _) => (
            ErrorKind::Denied,
            format!(
                "the Hub refused {what} ({exchange}): it is gated, private or misspelt; {remedy}"
            ),
        ),
        (429, _) => (
            ErrorKind::Unavailable,
            format!(
                "the Hub's rate limit was reached while fetching {what} ({exchange}); to raise \
                 it, {remedy}"
            ),
        ),
        // A route that is not implemented stays so.
        (408 | 500 | 502.., _) => {
            (ErrorKind::Unavailable, format!("cannot get {what}: {exchange}"))
        }
        _ => (ErrorKind::Invalid, format!("cannot get {what}: {exchange}")),
    };
    // `RateLimit: "api";r=0;t=55` comes with every answer, but means a wait only in a 429.
    let limit = text(headers, "ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
    let reset = limit.and_then(|limit| {
        limit.split([';', ',']).find_map(|field| field.trim().strip_prefix("t="))
    });
    let seconds = reset.or(text(headers, "retry-after")).and_then(|seconds| seconds.parse().ok());
    Failure { error: HubError::new(kind, message), retry_after: seconds.map(Duration::from_secs) }
}
