//! The names of what belongs to packages and Apps. They are stored, so they never change.

use farside_api::app::{Contents, PackageFormat};
use farside_api::{ObjectRef, kinds, sha256_hex};

/// Real Flux puts a HelmRelease's name in a label.
const MAX_LEN: usize = 63;
/// Stands for the hub's own cluster in a name. It is not a valid Site name.
const LOCAL: &str = "local.cluster";

/// `text` if it can be an object's name; otherwise a sanitized form with a hash.
pub(crate) fn sanitize(text: &str) -> String {
    let is_valid = text.len() <= MAX_LEN && text.split('.').all(farside_api::is_dns_label);
    if is_valid { text.into() } else { with_hash(text, text) }
}

fn with_hash(text: &str, identity: &str) -> String {
    let sanitized = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let stem = sanitized[..sanitized.len().min(MAX_LEN - 9)].trim_matches('-');
    format!("{stem}-{}", &sha256_hex(identity.as_bytes())[..8]).trim_start_matches('-').into()
}

pub fn package(contents: &Contents) -> String {
    let form = if contents.format == PackageFormat::Armada { "-armada" } else { "" };
    sanitize(&format!("{}-{}{form}", contents.application, contents.version))
}

pub fn app(application: &str, site: Option<&str>) -> String {
    sanitize(&site.map_or(application.into(), |site| format!("{application}.{site}")))
}

/// It depends on the release alone. So both formats of a package give the same name, and two Apps
/// that claim one release collide on it.
pub(crate) fn helm_release(site: Option<&str>, namespace: &str, release: &str) -> String {
    let prefix = site.map_or(release.into(), |site| format!("{site}-{release}"));
    with_hash(&prefix, &format!("{}/{namespace}/{release}", site.unwrap_or(LOCAL)))
}

fn secret(owner: &ObjectRef, suffix: &str) -> ObjectRef {
    ObjectRef::new(kinds::SECRET, &owner.namespace, &format!("{}-{suffix}", owner.name))
}

pub(crate) fn revision(app: &ObjectRef, number: u32) -> ObjectRef {
    secret(app, &format!("app-revision-{number}"))
}

pub(crate) fn stored_overrides(app: &ObjectRef) -> ObjectRef {
    secret(app, "app-overrides")
}

/// A package's HelmRepository, and the Secret with its credentials.
pub(crate) fn repository(package: &ObjectRef) -> [ObjectRef; 2] {
    let login = secret(package, "app-charts");
    [ObjectRef { kind: kinds::HELM_REPOSITORY, ..login.clone() }, login]
}

/// The ConfigMap that records that a site has completed its migration from Armada.
pub fn migration(namespace: &str, site: Option<&str>) -> ObjectRef {
    let name = format!("{}-armada-retired", site.unwrap_or(LOCAL));
    ObjectRef::new(kinds::CONFIG_MAP, namespace, &name)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn stored_names_stay() {
        assert_eq!(app("vault", Some("site-1")), "vault.site-1");
        let hash = &sha256_hex(b"site-1/vault/sva-vault")[..8];
        let name = helm_release(Some("site-1"), "vault", "sva-vault");
        assert_eq!(name, format!("site-1-sva-vault-{hash}"));
    }

    proptest! {
        #[test]
        fn any_texts_give_valid_and_distinct_names(a in ".{0,80}", b in ".{0,80}") {
            prop_assert!(sanitize(&a).len() <= MAX_LEN && sanitize(&a).split('.').all(farside_api::is_dns_label));
            prop_assert_eq!(sanitize(&a) == sanitize(&b), a == b);
        }
    }
}
