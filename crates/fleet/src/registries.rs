//! The registry mirrors and logins that a site's nodes get.

use farside_api::registry::Registry;
use farside_api::rollout::Track;
use farside_api::site::SiteSpec;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{data_value, registry_login};
use farside_link::protocol::{ImagePullConfig, Login, RegistryAccess};

use crate::{Result, SiteContext};

fn registry_access(registry: &Registry, secret: Option<&Object>) -> RegistryAccess {
    let text = |key| String::from_utf8(data_value(secret?, key)?).ok();
    let login = |host: &str| {
        let password = || Some(text("password")?.trim_end_matches(['\r', '\n']).into());
        let plain = || Some((text("username")?.trim_end().into(), password()?));
        let (user, password) =
            text(".dockerconfigjson").and_then(|all| registry_login(&all, host)).or_else(plain)?;
        Some((host.into(), Login { user, password }))
    };
    RegistryAccess {
        host: registry.host.clone(),
        mirrors: registry.mirrors.clone(),
        authority: text("ca.crt"),
        logins: registry.hosts().into_iter().filter_map(login).collect(),
    }
}

impl SiteContext<'_> {
    /// Also says what is wrong with a Secret. The nodes get the rest all the same.
    pub async fn image_pull(self, spec: &SiteSpec) -> Result<(ImagePullConfig, Option<String>)> {
        let Self { fleet, observer, site } = self;
        let named = |kind, name: &str| ObjectRef::new(kind, site.namespace(), name);
        let mut image_pull =
            ImagePullConfig { from_hub: spec.pull_from_hub, ..ImagePullConfig::default() };
        let mut secret_error = None;
        for registry in &spec.registries {
            let secret = registry.secret_ref.as_ref();
            let name = named(kinds::SECRET, secret.map_or("", |secret| &secret.name));
            let found = observer.get(fleet.hub(), &name).await?;
            let access = registry_access(registry, found.as_deref());
            if secret.is_some() && access.authority.is_none() && access.logins.is_empty() {
                let hosts = registry.hosts().join(" or ");
                secret_error = Some(format!(
                    "{name} is missing, or has neither a ca.crt nor a login for {hosts}"
                ));
            }
            image_pull.registries.push(access);
        }
        let annotations = site.metadata.annotations.iter().flatten().filter(|_| spec.pull_from_hub);
        let prefix = Track::AppSet("").prefetch_key();
        for (_, package) in annotations.filter(|(key, _)| key.starts_with(&prefix)) {
            let package = observer.get(fleet.hub(), &named(kinds::APP_PACKAGE, package)).await?;
            let held = package.iter().flat_map(|package| crate::endpoint::stored_images(package));
            image_pull.prefetch.extend(held.map(|image| image.name));
        }
        Ok((image_pull, secret_error))
    }
}
