//! Webhooks in, by Receivers, and Events out, by Alerts and Providers.

mod alert;
mod cursor;
mod payload;
mod provider;
mod receiver;
mod signature;
mod webhook;

pub use alert::run_alerts;
pub(crate) use provider::check_providers;
pub(crate) use receiver::ReceiverReconciler;
pub use webhook::serve_webhooks;

use farside_api::flux::{ObjectSelector, non_empty};
use farside_api::{Kind, Object, ObjectRef, Result, kinds, permanent};
use farside_cluster::{Clusters, ObjectHandle, data_value};

const FLUX_KINDS: [Kind; 5] = [
    kinds::GIT_REPOSITORY,
    kinds::HELM_REPOSITORY,
    kinds::OCI_REPOSITORY,
    kinds::KUSTOMIZATION,
    kinds::HELM_RELEASE,
];

/// The kind and the namespace that a selector in `owner`'s spec means, with its name or `*`.
fn resolve(
    clusters: &Clusters,
    owner: &Object,
    selector: &ObjectSelector,
    allowed: &[Kind],
) -> Result<ObjectRef> {
    let group = non_empty(&selector.api_version).and_then(|version| version.split('/').next());
    let is_meant = |kind: &&Kind| {
        kind.name == selector.kind && group.is_none_or(|group| group == kind.group())
    };
    let Some(kind) = allowed.iter().find(is_meant) else {
        let names = Vec::from_iter(allowed.iter().map(|kind| &*kind.name)).join(", ");
        return Err(permanent!("the kind {} is not supported; give one of {names}", selector.kind));
    };
    let name = ObjectRef::new(kind.clone(), selector.namespace(owner.namespace()), &selector.name);
    if !clusters.trust().may_refer(&owner.object_ref(), &name) {
        let flag = format!("--trusted-namespace={}", owner.namespace());
        return Err(permanent!(
            "{name} is in another namespace; remove it, or have the hub started with {flag}"
        ));
    }
    Ok(name)
}

/// Without the line break that an editor or `echo` adds.
fn secret_text(secret: &Object, key: &str) -> Option<String> {
    let text = String::from_utf8(data_value(secret, key)?).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// As in Flux, Alerts and Providers have no status, so a problem is told by an Event. It is told once.
#[derive(Default)]
struct LastWarning(Option<String>);

impl LastWarning {
    fn report(
        &mut self,
        handle: &ObjectHandle,
        reason: farside_api::flux::Reason,
        message: String,
    ) {
        if self.0.as_ref() != Some(&message) {
            tracing::warn!(object = %handle.object().object_ref(), %reason, ?message);
            handle.record_event(false, reason, &message);
            self.0 = Some(message);
        }
    }
}
