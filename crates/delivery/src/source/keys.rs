//! The Secrets that a source names.

use std::sync::Arc;

use farside_api::flux::{LocalRef, Reason};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{data_of, registry_login};
use url::Url;

use super::web::Credentials;
use crate::driver::Status;
use crate::halt::Halt;
use crate::pass::Pass;

#[derive(Default)]
pub(crate) struct Keys {
    login: Option<Arc<Object>>,
    certificates: Option<Arc<Object>>,
}

impl Keys {
    pub async fn of<S: Status>(
        pass: &Pass<'_, S>,
        namespace: &str,
        login: &Option<LocalRef>,
        certificates: &Option<LocalRef>,
    ) -> Result<Self, Halt> {
        let mut keys = Self::default();
        for (field, named, slot) in [
            ("secretRef", login, &mut keys.login),
            ("certSecretRef", certificates, &mut keys.certificates),
        ] {
            let Some(named) = named else { continue };
            let name = ObjectRef::new(kinds::SECRET, namespace, &named.name);
            let absent = format!("{name} does not exist; create it, or correct spec.{field}");
            *slot = Some(
                pass.referred(&name)
                    .await?
                    .ok_or(Halt::Blocked(Reason::AuthenticationFailed, absent))?,
            );
        }
        Ok(keys)
    }

    pub fn in_secret(login: Option<Arc<Object>>) -> Self {
        Self { login, certificates: None }
    }

    fn both(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.certificates.iter().chain(&self.login)
    }

    /// Changes whenever either Secret does.
    pub fn version(&self) -> Vec<Option<String>> {
        self.both().map(|secret| secret.metadata.resource_version.clone()).collect()
    }

    pub fn name(&self) -> String {
        let names: Vec<_> = self.both().map(|secret| secret.reference().to_string()).collect();
        names.join(" and ")
    }

    pub fn text(&self, key: &str) -> Option<String> {
        let bytes = data_of(self.login.as_ref()?, key)?;
        Some(String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).to_owned())
    }

    /// Under its present name or its older one, in either Secret.
    fn pem(&self, names: [&str; 2]) -> Option<Vec<u8>> {
        self.both().find_map(|secret| names.iter().find_map(|name| data_of(secret, name)))
    }

    pub(super) fn authority(&self) -> Option<Vec<u8>> {
        self.pem(["ca.crt", "caFile"])
    }

    /// A client's certificate and its key.
    pub(super) fn identity(&self) -> Option<Vec<u8>> {
        Some(
            [self.pem(["tls.crt", "certFile"])?, b"\n".into(), self.pem(["tls.key", "keyFile"])?]
                .concat(),
        )
    }

    pub(super) fn credentials(&self, url: &Url) -> Result<Credentials, String> {
        if let Some(config) = self.text(".dockerconfigjson") {
            let lacking = || format!("{} has no login for {}", self.name(), url.authority());
            let (user, password) = registry_login(&config, url.authority()).ok_or_else(lacking)?;
            return Ok(Credentials::Basic(user, password));
        }
        match (self.text("bearerToken"), self.text("username"), self.text("password")) {
            (Some(token), ..) => Ok(Credentials::Bearer(token)),
            (_, Some(user), Some(password)) => Ok(Credentials::Basic(user, password)),
            (_, None, None)
                if self.login.is_none() || self.authority().or(self.identity()).is_some() =>
            {
                Ok(Credentials::None)
            }
            _ => Err(format!(
                "{} needs the keys username and password, or bearerToken, or ca.crt",
                self.name()
            )),
        }
    }
}
