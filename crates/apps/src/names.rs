//! The names of what belongs to packages and Apps. They are stored, so they never change.

use farside_api::app::{Contents, Form};
use farside_api::{ObjectRef, kinds, sha256_hex};

/// Real Flux puts a HelmRelease's name in a label.
const LONGEST: usize = 63;
/// What stands for the hub's own cluster in a name. No Site can be called so.
const LOCAL: &str = "local.cluster";

/// `text` if it can be an object's name; otherwise something like it that no other text gives.
pub(crate) fn label(text: &str) -> String {
    let is_fit = text.len() <= LONGEST && text.split('.').all(farside_api::is_label);
    if is_fit { text.into() } else { marked(text, text) }
}

fn marked(text: &str, identity: &str) -> String {
    let plain = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let stem = plain[..plain.len().min(LONGEST - 9)].trim_matches('-');
    format!("{stem}-{}", &sha256_hex(identity.as_bytes())[..8]).trim_start_matches('-').into()
}

pub fn package(contents: &Contents) -> String {
    let form = if contents.format == Form::Armada { "-armada" } else { "" };
    label(&format!("{}-{}{form}", contents.application, contents.version))
}

pub fn app(application: &str, site: Option<&str>) -> String {
    label(&site.map_or(application.into(), |site| format!("{application}.{site}")))
}

/// It follows from the release alone. So both forms of a package give the same one, and two Apps
/// that claim one release meet at it.
pub(crate) fn helm_release(site: Option<&str>, namespace: &str, release: &str) -> String {
    let shown = site.map_or(release.into(), |site| format!("{site}-{release}"));
    marked(&shown, &format!("{}/{namespace}/{release}", site.unwrap_or(LOCAL)))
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

/// A package's HelmRepository, and the Secret that opens it.
pub(crate) fn repository(package: &ObjectRef) -> [ObjectRef; 2] {
    let login = secret(package, "app-charts");
    [ObjectRef { kind: kinds::HELM_REPOSITORY, ..login.clone() }, login]
}

/// The ConfigMap that says that a site has left Armada behind.
pub fn migration(namespace: &str, site: Option<&str>) -> ObjectRef {
    ObjectRef::new(
        kinds::CONFIG_MAP,
        namespace,
        &format!("{}-armada-retired", site.unwrap_or(LOCAL)),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn stored_names_stay() {
        assert_eq!(app("vault", Some("site-1")), "vault.site-1");
        let mark = &sha256_hex(b"site-1/vault/sva-vault")[..8];
        assert_eq!(
            helm_release(Some("site-1"), "vault", "sva-vault"),
            format!("site-1-sva-vault-{mark}")
        );
    }

    proptest! {
        #[test]
        fn any_texts_give_fit_and_different_names(a in ".{0,80}", b in ".{0,80}") {
            prop_assert!(label(&a).len() <= LONGEST && label(&a).split('.').all(farside_api::is_label));
            prop_assert_eq!(label(&a) == label(&b), a == b);
        }
    }
}
