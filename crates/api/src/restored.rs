//! What `farside hub restore` notes on the objects that it makes again.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Object;

/// The annotation that holds an [`Origin`], in version 1.
pub const ORIGIN: &str = "farside.dev/origin-v1";
/// On a Site or a HelmRelease: what it stands for may have moved on since the backup.
pub const UNCONFIRMED: &str = "farside.dev/unconfirmed";

/// An object's first uid and creation time. A restore changes both, and revisions and rollouts depend on them.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub uid: String,
    pub born: Option<Timestamp>,
}

impl Object {
    /// As it was first made, on this cluster or an earlier one.
    pub fn origin(&self) -> Origin {
        let restored = self.annotation(ORIGIN).and_then(|text| serde_json::from_str(text).ok());
        let born = self.metadata.creation_timestamp.as_ref().map(|time| time.0);
        restored.unwrap_or_else(|| Origin { uid: self.uid().into(), born })
    }
}
