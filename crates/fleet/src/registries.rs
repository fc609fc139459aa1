//! What a site's nodes are told of registries.

use farside_api::registry::Registry;
use farside_api::rollout::Track;
use farside_api::site::SiteSpec;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{ClusterError, Observer, data_of, registry_login};
use farside_link::protocol::{Login, Pulling, RegistryAccess};

use crate::Fleet;

fn access(registry: &Registry, secret: Option<&Object>) -> RegistryAccess {
    let text = |key| String::from_utf8(data_of(secret?, key)?).ok();
    let login = |host: &str| {
        let plain = || {
            Some((
                text("username")?.trim_end().into(),
                text("password")?.trim_end_matches(['\r', '\n']).into(),
            ))
        };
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

impl Fleet {
    /// Also says what is amiss with a Secret. The nodes get the rest all the same.
    pub(crate) async fn pulling(
        &self,
        observer: &Observer,
        site: &Object,
        spec: &SiteSpec,
    ) -> Result<(Pulling, Option<String>), ClusterError> {
        let named = |kind, name: &str| ObjectRef::new(kind, site.namespace(), name);
        let (mut pulling, mut fault) =
            (Pulling { from_hub: spec.pull_from_hub, ..Pulling::default() }, None);
        for registry in &spec.registries {
            let name =
                named(kinds::SECRET, registry.secret_ref.as_ref().map_or("", |own| &own.name));
            let access = access(registry, observer.get(self.hub(), &name).await?.as_deref());
            if registry.secret_ref.is_some()
                && access.authority.is_none()
                && access.logins.is_empty()
            {
                let hosts = registry.hosts().join(" or ");
                fault = Some(format!(
                    "{name} is missing, or has neither a ca.crt nor a login for {hosts}"
                ));
            }
            pulling.registries.push(access);
        }
        let annotations = site.metadata.annotations.iter().flatten().filter(|_| spec.pull_from_hub);
        for (_, package) in
            annotations.filter(|(key, _)| key.starts_with(&Track::AppSet("").ahead()))
        {
            let package = observer.get(self.hub(), &named(kinds::APP_PACKAGE, package)).await?;
            let held = package.iter().flat_map(|package| crate::endpoint::held(package));
            pulling.ahead.extend(held.map(|image| image.name));
        }
        Ok((pulling, fault))
    }
}
