//! The credentials and certificates in the Secrets that a source names.

use std::fmt;
use std::sync::Arc;

use farside_api::Object;
use farside_cluster::{data_value, registry_login};
use url::Url;

use crate::{FetchError, FetchResult};

/// Displays as the names of the Secrets.
#[derive(Default)]
pub struct SourceSecrets {
    /// The one in `secretRef`.
    pub login: Option<Arc<Object>>,
    /// The one in `certSecretRef`.
    pub certificates: Option<Arc<Object>>,
}

pub(crate) enum Credentials {
    None,
    Basic(String, String),
    Bearer(String),
}

impl From<Option<Arc<Object>>> for SourceSecrets {
    fn from(login: Option<Arc<Object>>) -> Self {
        Self { login, certificates: None }
    }
}

impl fmt::Display for SourceSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.iter().map(|secret| secret.object_ref().to_string()).collect();
        f.write_str(&names.join(" and "))
    }
}

/// Each key of a Secret, with its text.
pub(crate) fn text_entries(secret: &Object) -> impl Iterator<Item = (&str, String)> {
    let keys = secret.at("/data").and_then(|data| data.as_object()).into_iter().flatten();
    keys.filter_map(|(key, _)| {
        let text = String::from_utf8_lossy(&data_value(secret, key)?).into_owned();
        Some((key.as_str(), text.trim_start_matches('\u{feff}').replace("\r\n", "\n")))
    })
}

impl SourceSecrets {
    fn iter(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.certificates.iter().chain(&self.login)
    }

    pub fn resource_versions(&self) -> Vec<Option<String>> {
        self.iter().map(|secret| secret.metadata.resource_version.clone()).collect()
    }

    pub(crate) fn login_value(&self, key: &str) -> Option<String> {
        let bytes = data_value(self.login.as_ref()?, key)?;
        Some(String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).to_owned())
    }

    /// Under its current key or its deprecated one, in either Secret.
    fn pem(&self, keys: [&str; 2]) -> Option<Vec<u8>> {
        self.iter().find_map(|secret| keys.iter().find_map(|key| data_value(secret, key)))
    }

    pub(crate) fn ca_bundle(&self) -> Option<Vec<u8>> {
        self.pem(["ca.crt", "caFile"])
    }

    /// A client's certificate and its key.
    pub(crate) fn tls_identity(&self) -> Option<Vec<u8>> {
        let certificate = self.pem(["tls.crt", "certFile"])?;
        Some([certificate, b"\n".into(), self.pem(["tls.key", "keyFile"])?].concat())
    }

    pub(crate) fn credentials(&self, url: &Url) -> FetchResult<Credentials> {
        let invalid = |cause: &str| FetchError::InvalidSecret(format!("{self} {cause}"));
        if let Some(config) = self.login_value(".dockerconfigjson") {
            let no_login = || invalid(&format!("has no login for {}", url.authority()));
            let repository =
                format!("{}/{}", url.authority(), url.path().trim_start_matches("/v2/"));
            let (user, password) = registry_login(&config, &repository).ok_or_else(no_login)?;
            return Ok(Credentials::Basic(user, password));
        }
        let is_for_tls = || self.ca_bundle().or(self.tls_identity()).is_some();
        match ["bearerToken", "username", "password"].map(|key| self.login_value(key)) {
            [Some(token), ..] => Ok(Credentials::Bearer(token)),
            [_, Some(user), Some(password)] => Ok(Credentials::Basic(user, password)),
            [_, None, None] if self.login.is_none() || is_for_tls() => Ok(Credentials::None),
            _ => Err(invalid("needs the keys username and password, or bearerToken, or ca.crt")),
        }
    }
}
