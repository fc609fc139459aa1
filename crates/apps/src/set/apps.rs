//! Making, changing and removing an AppSet's Apps.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use farside_api::app::AppSpec;
use farside_api::app_set::{CONFIRMATION, REVISION, Removal, Renderer, SET};
use farside_api::rollout::{Known, Track};
use farside_api::{Object, ObjectRef, fingerprint, kinds};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::Pass;
use crate::{is_passing, names};

const NAMES_SHOWN: usize = 10;
const WRITES_AT_ONCE: usize = 16;

/// The Site's resourceVersion, and the App's uid and generation.
pub(super) type Versions = (Option<String>, String, i64);

fn site_of(app: &Object) -> &str {
    app.text("/spec/site").unwrap_or_default()
}

/// The revision that a site is to have, if any, and its App's attempt.
fn choose_revision(
    set: &str,
    site: &Object,
    app: Option<&Object>,
    rollouts: &[Known],
) -> (Option<String>, u32) {
    if let Some(assigned) = Track::AppSet(set).assignment(site)
        && (assigned.goal.is_none()
            || app.is_some()
            || rollouts.iter().any(|own| own.spec.revision == assigned.goal))
    {
        return (assigned.goal, assigned.attempt);
    }
    if let Some(app) = app {
        let attempt = app.integer("/spec/attempt").and_then(|attempt| attempt.try_into().ok());
        return (app.annotation(REVISION).map(String::from), attempt.unwrap_or(0));
    }
    // A site that has just been made does not wait for a Rollout that is yet to prove itself.
    let made = site.origin().born;
    let is_new =
        site.at("/spec/maintenanceWindow").is_none() && made > rollouts.last().map(|own| own.born);
    let proven =
        rollouts.iter().rposition(Known::is_proven).filter(|at| is_new && at + 1 < rollouts.len());
    (proven.and_then(|at| rollouts[at].spec.revision.clone()), 0)
}

/// It stands for just these Apps, so an old confirmation confirms nothing.
fn removal_token(apps: &[&Arc<Object>]) -> String {
    fingerprint(&apps.iter().map(|app| app.uid()).collect())
}

/// A site's App, unless it is so already.
fn manifest(
    set: &Object,
    site: &Object,
    app: Option<&Object>,
    spec: &AppSpec,
    revision: &str,
) -> Option<Value> {
    let is_so = |app: &Object| {
        app.annotation(REVISION) == Some(revision)
            && app.spec::<AppSpec>().is_ok_and(|own| json!(own) == json!(spec))
    };
    if app.is_some_and(is_so) {
        return None;
    }
    let name =
        ObjectRef::new(kinds::APP, set.namespace(), &names::app(set.name(), Some(site.name())));
    // A null among the values is Helm's way to drop a default, so only our own are left out.
    let mut spec = json!(spec);
    let tidy = |fields: &mut Value| {
        if let Value::Object(fields) = fields {
            fields.retain(|_, field| !field.is_null());
        }
    };
    spec["overrides"].as_array_mut().into_iter().flatten().for_each(tidy);
    tidy(&mut spec);
    Some(name.manifest(json!({"metadata": {"labels": {SET: set.name()}, "annotations": {REVISION: revision}}, "spec": spec})))
}

impl Pass<'_> {
    /// Gives all its Apps, as they were.
    pub(super) async fn keep_apps(&mut self) -> Result<Vec<Arc<Object>>> {
        let (hub, set) = (self.library.hub(), self.set.clone());
        let sites = self.observer.list(hub, &kinds::SITE, set.namespace(), "").await?;
        let mut all = self.observer.list(hub, &kinds::APP, set.namespace(), "").await?;
        all.retain(|app| app.label(SET) == Some(set.name()));
        let mut apps: BTreeMap<_, _> = all.iter().map(|app| (site_of(app), app)).collect();
        let (mut writes, mut blocked, mut unpicked, mut spent) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let newest = Renderer::new(farside_api::app_set::Revision::of(&self.spec)).ok();
        (self.status.sites, self.status.current) = (0, 0);
        for site in &sites {
            let app = apps.remove(site.name());
            if set.is_deleting() || !self.spec.selector.matches(site) {
                unpicked.extend(app);
                continue;
            }
            let has = app.and_then(|app| app.annotation(REVISION));
            self.status.sites += 1;
            self.status.current += u32::from(has == self.status.revision.as_deref());
            let outcome =
                match choose_revision(set.name(), site, app.map(AsRef::as_ref), &self.rollouts) {
                    _ if app.is_some_and(|app| app.is_deleting()) => Ok(None),
                    (Some(revision), attempt) => self.wanted(site, app, &revision, attempt).await?,
                    (None, _) => {
                        spent.extend(app);
                        Ok(None)
                    }
                };
            let next = newest.as_ref().filter(|_| has != self.status.revision.as_deref());
            blocked.extend(
                outcome
                    .as_ref()
                    .err()
                    .cloned()
                    .or_else(|| next?.check(site).err())
                    .map(|why| format!("{}: {why}", site.name())),
            );
            writes.extend(outcome.ok().flatten().map(|manifest| (site.name(), app, manifest)));
        }
        let write =
            |(site, app, manifest)| async move { (site, self::write(hub, app, manifest).await) };
        let writes: Vec<_> = writes.into_iter().map(write).collect();
        let (mut written, mut passing) =
            (stream::iter(writes).buffer_unordered(WRITES_AT_ONCE), Ok(()));
        while let Some((site, outcome)) = written.next().await {
            match outcome {
                Err(error) if is_passing(&error) => passing = Err(error),
                Err(error) => blocked.push(format!("{site}: {error:#}")),
                Ok(()) => {}
            }
        }
        blocked.sort();
        self.status.blocked = blocked.len() as u32;
        self.status.blockages = blocked.into_iter().take(NAMES_SHOWN).collect();
        // With its Site gone, or by an undo, a removal is no accident of the selector.
        spent.extend(apps.into_values());
        spent.extend(self.confirmed(&unpicked));
        for app in spent.iter().filter(|app| !app.is_deleting()) {
            hub.delete(&app.reference()).await?;
        }
        drop(written);
        passing.map(|()| all.clone())
    }

    /// The inner error blocks this site alone.
    async fn wanted(
        &mut self,
        site: &Object,
        app: Option<&Arc<Object>>,
        revision: &str,
        attempt: u32,
    ) -> Result<Result<Option<Value>, String>> {
        let versions = app.map(|app| {
            (site.metadata.resource_version.clone(), app.uid().into(), app.generation())
        });
        if versions.is_some() && self.memory.agreed.get(site.name()) == versions.as_ref() {
            return Ok(Ok(None));
        }
        let Some(renderer) = self.renderer(revision).await? else { return Ok(Ok(None)) };
        let wanted = renderer.app(site).map(|spec| {
            // It is the one thing that only a person can decide, of a removal that is stuck.
            let force = app.is_some_and(|app| app.body["spec"]["force"] == true);
            manifest(
                &self.set,
                site,
                app.map(AsRef::as_ref),
                &AppSpec { attempt, force, ..spec },
                revision,
            )
        });
        if let (Ok(None), Some(versions)) = (&wanted, versions) {
            self.memory.agreed.insert(site.name().into(), versions);
        }
        Ok(wanted)
    }

    /// Those that are still going count too, so that a removal cannot slip through in pieces.
    fn confirmed<'o>(&mut self, unpicked: &[&'o Arc<Object>]) -> Vec<&'o Arc<Object>> {
        let doomed: Vec<_> = unpicked.iter().copied().filter(|app| !app.is_deleting()).collect();
        let token = removal_token(&doomed);
        let is_allowed = doomed.is_empty()
            || unpicked.len() <= self.spec.removal_limit() as usize
            || self.set.annotation(CONFIRMATION) == Some(&token);
        let sites = doomed.iter().take(NAMES_SHOWN).map(|app| site_of(app).into()).collect();
        self.status.removal =
            (!is_allowed).then_some(Removal { count: doomed.len() as u32, sites, token });
        if is_allowed { doomed } else { Vec::new() }
    }
}

/// The whole spec is replaced, so that nothing which a person has added stays in it.
async fn write(
    hub: &farside_cluster::Cluster,
    app: Option<&Arc<Object>>,
    manifest: Value,
) -> Result<()> {
    let name = ObjectRef::of_manifest(&manifest);
    let Some(app) = app else {
        let owner = hub.get(&name).await?.map(|found| found.label(SET).map(String::from));
        ensure!(
            owner != Some(None),
            "{name} is not this AppSet's; delete it, or name the AppSet otherwise"
        );
        if owner.is_none() {
            hub.create(&Object::from_value(manifest)?).await?;
        }
        return Ok(());
    };
    let mut annotations = app.metadata.annotations.clone().unwrap_or_default();
    annotations.insert(
        REVISION.into(),
        manifest["metadata"]["annotations"][REVISION].as_str().unwrap_or_default().into(),
    );
    let patch = json!([
        {"op": "add", "path": "/metadata/annotations", "value": annotations},
        {"op": "add", "path": "/spec", "value": manifest["spec"]},
    ]);
    Ok(hub.patch(crate::MANAGER, &name, patch).await.map(drop)?)
}
