//! Why a download failed.

use farside_api::Error;
use farside_api::flux::Reason;

pub type FetchResult<T> = Result<T, FetchError>;

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("spec.url {0}")]
    InvalidUrl(&'static str),
    /// The Secret's credentials or certificates cannot be used, so no request was made.
    #[error("{0}")]
    InvalidSecret(String),
    /// Logging in to the server failed.
    #[error("{0}")]
    Unauthorized(String),
    /// It lacks the signature that it must have.
    #[error("{1}")]
    Unverified(Reason, String),
    #[error("{0}")]
    Failed(String),
}

impl From<Error> for FetchError {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<FetchError> for Error {
    fn from(error: FetchError) -> Self {
        match error {
            FetchError::InvalidUrl(_) | FetchError::InvalidSecret(_) => Self::permanent(error),
            FetchError::Unauthorized(_) | FetchError::Unverified(..) | FetchError::Failed(_) => {
                Self::transient(error)
            }
        }
    }
}
