//! What can go wrong with a request.

use farside_api::Kind;

/// The reason in the Status with which the hub's proxy answers for a site that it cannot reach.
pub const SITE_UNREACHABLE: &str = "SiteUnreachable";
/// How that Status's message begins, for a client such as helm that shows no reason.
pub const SITE_UNREACHABLE_PREFIX: &str = "the hub cannot reach the site: ";

pub type Result<T, E = ClusterError> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ClusterError {
    #[error("{cluster} is unreachable: {cause}")]
    Unreachable { cluster: String, cause: String },
    #[error(
        "the cluster has no kind {} in {}; check the spelling, or install its CRD first",
        .0.name, .0.api_version
    )]
    UnknownKind(Kind),
    #[error("{message}")]
    Refused { code: u16, message: String },
    #[error("{0}")]
    Invalid(String),
}

impl ClusterError {
    pub(crate) fn from_kube(cluster: &str, error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.reason == SITE_UNREACHABLE => {
                let cause = status.message.trim_start_matches(SITE_UNREACHABLE_PREFIX).into();
                Self::Unreachable { cluster: cluster.into(), cause }
            }
            kube::Error::Api(status) => {
                Self::Refused { code: status.code, message: status.message }
            }
            // A decoding error may quote the response, which may be a Secret.
            kube::Error::SerdeError(_) => {
                Self::Invalid(format!("{cluster} sent an unreadable answer"))
            }
            kube::Error::BuildRequest(_) | kube::Error::HttpError(_) | kube::Error::Auth(_) => {
                Self::Invalid(innermost_error(&error))
            }
            other => Self::Unreachable { cluster: cluster.into(), cause: innermost_error(&other) },
        }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::Invalid(message.to_string())
    }

    pub(crate) fn timed_out(cluster: &str) -> Self {
        Self::Unreachable { cluster: cluster.into(), cause: "no answer".into() }
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { code: 404, .. } | Self::UnknownKind(_))
    }

    /// The server asks to be tried again, as it does while a new kind's cache fills.
    pub(crate) fn is_throttled(&self) -> bool {
        matches!(self, Self::Refused { code: 429, .. })
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { code: 409, .. })
    }
}

/// The one place that says which failures of a request are permanent.
impl From<ClusterError> for farside_api::Error {
    fn from(error: ClusterError) -> Self {
        match error {
            ClusterError::Refused { code: 400 | 413 | 422, .. } => Self::permanent(error),
            _ => Self::transient(error),
        }
    }
}

/// The innermost error's text. HTTP clients bury "connection refused" under several layers.
pub fn innermost_error(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
