//! What each Site yields: the key for its tokens, a WorkloadCluster, and a kubeconfig whose
//! credential rotates.

use std::sync::{Arc, Weak};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::site::{Mode, SITE_LABEL, SiteSecret};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{ClusterError, Observer, data_of};
use farside_link::random_hex;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::Fleet;

/// The credential before the present one is still accepted, so each lives twice this long.
const ROTATION: SignedDuration = SignedDuration::from_hours(7 * 24);
const ROTATED_AT: &str = "farside.dev/rotated-at";

pub(crate) enum Access {
    /// With the time until the credential must rotate.
    Kept(Duration),
    /// Someone else's object has one of the names.
    Taken(ObjectRef),
}

/// The objects that a pass found to be as they should, so that the next need not build them to see.
pub(crate) struct Checked(Mode, Vec<Weak<Object>>);

impl Checked {
    fn of(mode: Mode, found: &[Option<Arc<Object>>]) -> Self {
        Self(
            mode,
            found.iter().map(|own| own.as_ref().map_or(Weak::new(), Arc::downgrade)).collect(),
        )
    }

    fn is(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.iter().zip(&other.1).all(|(one, other)| one.ptr_eq(other))
    }
}

pub(crate) async fn keep(
    fleet: &Fleet,
    observer: &Observer,
    site: &Object,
    mode: Mode,
    checked: &mut Option<Checked>,
) -> Result<Access, ClusterError> {
    let (name, now) = (site.reference(), Timestamp::now());
    let names = [
        SiteSecret::Enrolment.of(&name),
        SiteSecret::Kubeconfig.of(&name),
        ObjectRef::new(kinds::WORKLOAD_CLUSTER, &name.namespace, &name.name),
    ];
    // For a new Site the watch is believed, as creating fails where it is wrong.
    let (is_new, mut found, mut is_absent) =
        (site.at("/status/state").is_none(), Vec::new(), Vec::new());
    for name in &names {
        let object = match is_new {
            true => observer.get(fleet.hub(), name).await?,
            false => fleet.find(observer, name).await?,
        };
        is_absent.push(object.is_none());
        let has_site = |object: &Object| {
            object.metadata.owner_references.iter().flatten().any(|owner| owner.kind == site.kind)
        };
        if object.as_ref().is_some_and(|object| !has_site(object)) {
            return Ok(Access::Taken(name.clone()));
        }
        // What an earlier Site of this name left behind gives this one nothing.
        found.push(object.filter(|object| object.is_owned_by(site)));
    }
    let rotated = found[1]
        .as_ref()
        .and_then(|secret| secret.annotation(ROTATED_AT)?.parse::<Timestamp>().ok())
        .filter(|at| now.duration_since(*at).abs() < ROTATION);
    let kept = |rotated| Access::Kept((ROTATION - now.duration_since(rotated)).unsigned_abs());
    let (present, mut is_right) = (Checked::of(mode, &found), true);
    if let Some(rotated) = rotated.filter(|_| checked.as_ref().is_some_and(|own| own.is(&present)))
    {
        return Ok(kept(rotated));
    }
    let text = |index: usize, key| {
        Some(String::from_utf8_lossy(&data_of(found[index].as_ref()?, key)?).into_owned())
    };
    let data = |pairs: &[(&str, &str)]| {
        pairs.iter().map(|(key, text)| (*key, BASE64_STANDARD.encode(text))).collect::<Value>()
    };

    let enrolment =
        json!({"data": data(&[("key", &text(0, "key").unwrap_or_else(|| random_hex(32)))])});
    let (token, previous, rotated) = match (text(1, "token"), rotated) {
        (Some(token), Some(rotated)) => (token, text(1, "previousToken"), rotated),
        (old, _) => (format!("{}{}", farside_link::SITE_CREDENTIAL, random_hex(24)), old, now),
    };
    let value = fleet.info.kubeconfig(&name, &json!({"token": token})).to_string();
    let kubeconfig = json!({
        "type": "cluster.x-k8s.io/secret",
        "metadata": {"annotations": {ROTATED_AT: rotated}},
        "data": data(&[("value", &value), ("token", &token), ("previousToken", previous.as_ref().unwrap_or(&token))]),
    });
    let wanted = [
        (mode != Mode::Imported).then_some(enrolment),
        Some(kubeconfig),
        Some(
            json!({"metadata": {"labels": {SITE_LABEL: name.name}}, "spec": {"clusterName": name.name}}),
        ),
    ];
    for (((name, found), is_absent), body) in names.iter().zip(&found).zip(is_absent).zip(wanted) {
        let Some(mut manifest) = body.map(|body| name.manifest(body)) else { continue };
        manifest["metadata"]["ownerReferences"] = site.as_owner();
        if is_absent {
            let invalid =
                |error: farside_api::DecodeError| ClusterError::Invalid(error.to_string());
            fleet.hub().create(&Object::from_value(manifest).map_err(invalid)?).await?;
            is_right = false;
        } else if found.as_ref().is_none_or(|found| !found.includes(&manifest)) {
            // So that a watch that lags cannot make us rotate twice.
            manifest["metadata"]["resourceVersion"] =
                json!(found.as_ref().and_then(|found| found.metadata.resource_version.clone()));
            farside_cluster::drop_nulls(&mut manifest);
            fleet.hub().apply("farside", &manifest).await?;
            is_right = false;
        }
    }
    *checked = is_right.then_some(present);
    Ok(kept(rotated))
}
