//! The objects that each Site owns: the key for its tokens, a WorkloadCluster, and a kubeconfig whose
//! credential rotates.

use std::sync::{Arc, Weak};
use std::time::Duration;

use farside_api::site::{Mode, SITE_LABEL, SiteSecret};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::data_value;
use farside_link::random_hex;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use crate::{Result, SiteContext};

/// The credential before the present one is still accepted, so each lives twice this long.
const ROTATION_PERIOD: SignedDuration = SignedDuration::from_hours(7 * 24);
const ROTATED_AT: &str = "farside.dev/rotated-at";

pub(crate) enum Credentials {
    /// With the time until the credential must rotate.
    Ready(Duration),
    /// Someone else's object has one of the names.
    NameConflict(ObjectRef),
}

/// The objects that a reconcile found up to date, so that the next need not build them to compare.
pub(crate) struct Verified(Mode, Vec<Weak<Object>>);

impl Verified {
    fn new(mode: Mode, found: &[Option<Arc<Object>>]) -> Self {
        let weak = |object: &Option<_>| object.as_ref().map_or(Weak::new(), Arc::downgrade);
        Self(mode, found.iter().map(weak).collect())
    }

    fn is(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.iter().zip(&other.1).all(|(one, other)| one.ptr_eq(other))
    }
}

pub(crate) async fn reconcile(
    SiteContext { fleet, observer, site }: SiteContext<'_>,
    mode: Mode,
    is_new: bool,
    verified: &mut Option<Verified>,
) -> Result<Credentials> {
    let name = site.object_ref();
    let now = Timestamp::now();
    let names = [
        SiteSecret::Enrolment.object_ref(&name),
        SiteSecret::Kubeconfig.object_ref(&name),
        ObjectRef::new(kinds::WORKLOAD_CLUSTER, &name.namespace, &name.name),
    ];

    let mut found = Vec::new();
    let mut is_absent = Vec::new();
    for name in &names {
        // For a new Site the watch is believed, as creating fails where it is wrong.
        let object = match is_new {
            true => observer.get(fleet.hub(), name).await?,
            false => fleet.get_confirmed(observer, name).await?,
        };
        is_absent.push(object.is_none());
        let has_site = |object: &Object| {
            object.metadata.owner_references.iter().flatten().any(|owner| owner.kind == site.kind)
        };
        if object.as_ref().is_some_and(|object| !has_site(object)) {
            return Ok(Credentials::NameConflict(name.clone()));
        }
        // What an earlier Site of this name left behind gives this one nothing.
        found.push(object.filter(|object| object.is_owned_by(site)));
    }
    let rotated = found[1]
        .as_ref()
        .and_then(|secret| secret.annotation(ROTATED_AT)?.parse::<Timestamp>().ok())
        .filter(|at| now.duration_since(*at).abs() < ROTATION_PERIOD);
    let ready = |rotated| {
        Credentials::Ready((ROTATION_PERIOD - now.duration_since(rotated)).unsigned_abs())
    };
    let present = Verified::new(mode, &found);
    let mut is_up_to_date = true;
    let is_verified = verified.as_ref().is_some_and(|last| last.is(&present));
    if let Some(rotated) = rotated.filter(|_| is_verified) {
        return Ok(ready(rotated));
    }
    let text = |index: usize, key| {
        Some(String::from_utf8_lossy(&data_value(found[index].as_ref()?, key)?).into_owned())
    };
    let metadata = |index: usize| ObjectMeta {
        owner_references: Some(vec![site.owner_reference()]),
        ..names[index].metadata()
    };
    let secret = |index, pairs: &[(&str, &str)]| {
        let data = pairs.iter().map(|(key, text)| (key.to_string(), ByteString((*text).into())));
        Secret { metadata: metadata(index), data: Some(data.collect()), ..Secret::default() }
    };

    let enrolment = secret(0, &[("key", &text(0, "key").unwrap_or_else(|| random_hex(32)))]);
    let (token, previous, rotated) = match (text(1, "token"), rotated) {
        (Some(token), Some(rotated)) => (token, text(1, "previousToken"), rotated),
        (old, _) => (format!("{}{}", farside_link::SITE_CREDENTIAL, random_hex(24)), old, now),
    };
    let value = fleet.info.kubeconfig(&name, &json!({"token": token})).to_string();
    let previous = previous.as_ref().unwrap_or(&token);
    let mut kubeconfig =
        secret(1, &[("value", &value), ("token", &token), ("previousToken", previous)]);
    kubeconfig.type_ = Some("cluster.x-k8s.io/secret".into());
    kubeconfig.metadata.annotations = Some([(ROTATED_AT.into(), rotated.to_string())].into());
    let labels = Some([(SITE_LABEL.into(), name.name.clone())].into());
    let cluster = json!({"metadata": ObjectMeta { labels, ..metadata(2) }, "spec": {"clusterName": name.name}});
    let desired = [
        (mode != Mode::Imported).then(|| json!(enrolment)),
        Some(json!(kubeconfig)),
        Some(names[2].manifest(cluster)),
    ];
    for ((found, is_absent), manifest) in found.iter().zip(is_absent).zip(desired) {
        let Some(mut manifest) = manifest else { continue };
        if is_absent {
            fleet.hub().create(&manifest).await?;
            is_up_to_date = false;
        } else if found.as_ref().is_none_or(|found| !found.includes(&manifest)) {
            // So that a watch that lags cannot make us rotate twice.
            manifest["metadata"]["resourceVersion"] =
                json!(found.as_ref().and_then(|found| found.metadata.resource_version.clone()));
            farside_cluster::drop_nulls(&mut manifest);
            fleet.hub().apply("farside", &manifest).await?;
            is_up_to_date = false;
        }
    }
    *verified = is_up_to_date.then_some(present);
    Ok(ready(rotated))
}
