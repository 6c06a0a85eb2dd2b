//! Which token goes with a request.

use parking_lot::Mutex;

use crate::config::TokenSource;
use crate::{HubError, Result};

pub(super) enum Login {
    Token(String),
    Anonymous,
    /// There is a token, and the Hub answers 401 to it.
    Rejected,
    /// The user has asked that no token be sent.
    Disabled,
}

impl Login {
    /// What gives more access than this.
    pub(super) fn remedy(&self) -> &'static str {
        match self {
            Self::Token(_) => "check that HF_TOKEN, or the token of `hf auth login`, has access",
            Self::Anonymous => "set HF_TOKEN or run `hf auth login`",
            Self::Rejected => {
                "renew the token, which the Hub rejected: correct HF_TOKEN or run `hf auth login`"
            }
            Self::Disabled => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which holds the token back",
        }
    }
}

pub(super) struct Tokens {
    source: TokenSource,
    /// A browser login's token expires, and the Hub then refuses even public models. Renewing it
    /// would mean writing to huggingface_hub's files.
    rejected: Mutex<Option<String>>,
}

impl Tokens {
    pub(super) fn new(source: TokenSource) -> Self {
        Self { source, rejected: Mutex::default() }
    }

    pub(super) fn login(&self) -> Result<Login> {
        let text = match &self.source {
            TokenSource::Disabled => return Ok(Login::Disabled),
            TokenSource::Given(token) => token.clone(),
            TokenSource::File(path) => std::fs::read_to_string(path).unwrap_or_default(),
        };
        let token = text.trim();
        if token.is_empty() {
            Ok(Login::Anonymous)
        } else if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            Err(HubError::invalid("the Hugging Face token has spaces or other stray characters"))
        } else {
            Ok(Login::Token(token.to_owned()))
        }
    }

    /// What might give access to a repository that was not found.
    pub(super) fn remedy(&self) -> Result<&'static str> {
        let login = match self.login()? {
            Login::Token(token) if self.rejected.lock().as_ref() == Some(&token) => Login::Rejected,
            login => login,
        };
        Ok(login.remedy())
    }

    /// Warns once for each token. It is still sent first, since the refusal may not last.
    pub(super) fn note_rejected(&self, token: &str) {
        if self.rejected.lock().replace(token.to_owned()).as_deref() != Some(token) {
            tracing::warn!(
                "the Hub rejected the Hugging Face token, which may have expired; public models \
                 are fetched without it until you correct HF_TOKEN or run `hf auth login`"
            );
        }
    }
}
