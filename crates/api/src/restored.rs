//! What `farside hub restore` notes on the objects that it makes again.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Object;

/// The annotation that holds an [`Origin`], in version 1.
pub const ORIGIN: &str = "farside.dev/origin-v1";
/// On a Site or a HelmRelease: what it stands for may have moved on since the backup.
pub const UNCONFIRMED: &str = "farside.dev/unconfirmed";

/// What a new cluster cannot give an object again, and revisions and rollouts are known by.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub uid: String,
    pub born: Option<Timestamp>,
}

impl Object {
    /// As it was first made, on this cluster or an earlier one.
    pub fn origin(&self) -> Origin {
        self.annotation(ORIGIN).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(
            || Origin {
                uid: self.uid().into(),
                born: self.metadata.creation_timestamp.as_ref().map(|time| time.0),
            },
        )
    }
}
