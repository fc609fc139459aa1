//! Where a site's nodes get images.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flux::LocalRef;

/// How nodes reach the images of one registry.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Registry {
    /// The host, with any port, as images' names have it.
    #[schemars(length(max = 253), extend("pattern" = "^[a-z0-9][a-z0-9.-]*(:[0-9]+)?$"))]
    pub host: String,
    /// Addresses to try before it, in order. One with a path gives the whole of it, `/v2` too.
    #[serde(default)]
    #[schemars(
        length(max = 8),
        inner(
            length(max = 512),
            regex(pattern = "^https?://[a-z0-9][a-z0-9.-]*(:[0-9]+)?(/[A-Za-z0-9._/-]*)?$")
        )
    )]
    pub mirrors: Vec<String>,
    /// A Secret with a login, a `ca.crt`, or both. The login is for the mirrors, if there are any.
    pub secret_ref: Option<LocalRef>,
}

impl Registry {
    /// The hosts that are given the login.
    pub fn hosts(&self) -> Vec<&str> {
        let mirrors = self.mirrors.iter().filter_map(|url| url.split('/').nth(2));
        mirrors.chain(self.mirrors.is_empty().then_some(self.host.as_str())).collect()
    }
}
