//! The error that crosses modules. It says whether trying again can help.

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The same request may succeed later, as after a timeout.
    #[error("{0}")]
    Transient(String),
    /// It fails until someone changes the input, as with an invalid spec.
    #[error("{0}")]
    Permanent(String),
}

impl Error {
    pub fn transient(message: impl Display) -> Self {
        Self::Transient(message.to_string())
    }

    pub fn permanent(message: impl Display) -> Self {
        Self::Permanent(message.to_string())
    }

    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Permanent(_))
    }

    pub fn message(&self) -> &str {
        let (Self::Transient(message) | Self::Permanent(message)) = self;
        message
    }

    /// Changes the message, and keeps whether the failure is permanent.
    pub fn map_message(self, change: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Transient(message) => Self::Transient(change(message)),
            Self::Permanent(message) => Self::Permanent(change(message)),
        }
    }

    /// Puts what was being done before the message.
    pub fn context(self, context: impl Display) -> Self {
        self.map_message(|message| format!("{context}: {message}"))
    }
}

impl From<crate::DecodeError> for Error {
    fn from(error: crate::DecodeError) -> Self {
        Self::permanent(error)
    }
}

/// An [`Error::Transient`] from a format string.
#[macro_export]
macro_rules! transient {
    ($($format:tt)+) => { $crate::Error::Transient(format!($($format)+)) };
}

/// An [`Error::Permanent`] from a format string.
#[macro_export]
macro_rules! permanent {
    ($($format:tt)+) => { $crate::Error::Permanent(format!($($format)+)) };
}
