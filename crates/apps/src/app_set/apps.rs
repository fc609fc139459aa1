//! Creating, updating and deleting an AppSet's Apps.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use farside_api::app::AppSpec;
use farside_api::app_set::{
    AppliedInputs, Inputs, PendingChange, REVISION, Renderer, Revision, SET,
};
use farside_api::rollout::{Assignment, DecodedRollout, Outcome, Phase, Track};
use farside_api::{ConditionStatus, Error, Object, kinds, permanent, views};
use futures::{StreamExt, stream};
use serde_json::json;

use super::plan::{Observed, plan};
use super::secrets::secret_copy;
use super::write::AppWrite;
use super::{AppSetContext, NAMES_SHOWN, PlannedChanges, SyncedVersions, ready_status, site_name};
use crate::is_transient;
use crate::views::app_spec;

const WRITES_AT_ONCE: usize = 16;

views! {
    struct SiteSpecView { maintenance_window: Option<serde::de::IgnoredAny> }
}

/// The revision that a site should have, if any.
fn choose_revision(
    set: &str,
    site: &Object,
    app: Option<&Object>,
    rollouts: &[DecodedRollout],
) -> Option<String> {
    if let Some(assigned) = Track::AppSet(set).assignment(site)
        && (assigned.goal.is_none()
            || app.is_some()
            || rollouts.iter().any(|rollout| rollout.spec.revision == assigned.goal))
    {
        return assigned.goal;
    }
    if let Some(app) = app {
        return app.annotation(REVISION).map(String::from);
    }
    // A site that has just been created gets the last proven revision, and does not wait.
    let SiteSpecView { maintenance_window } = site.spec_view();
    let is_new = maintenance_window.is_none()
        && site.origin().born > rollouts.last().map(|rollout| rollout.born);
    let proven = rollouts.iter().rposition(DecodedRollout::is_completed);
    let proven = proven.filter(|index| is_new && index + 1 < rollouts.len());
    proven.and_then(|index| rollouts[index].spec.revision.clone())
}

impl AppSetContext<'_> {
    /// Returns all its Apps, as they were before these writes.
    pub(super) async fn reconcile_apps(&mut self) -> Result<Vec<Arc<Object>>> {
        let hub = self.store.hub();
        let set = self.set.clone();
        let sites = self.observer.list(hub, &kinds::SITE, set.namespace(), "").await?;
        let mut all = self.observer.list(hub, &kinds::APP, set.namespace(), "").await?;
        all.retain(|app| app.label(SET) == Some(set.name()));
        let mut apps: BTreeMap<_, _> = all.iter().map(|app| (site_name(app), app)).collect();
        let mut changes = PlannedChanges::default();
        let mut unselected = Vec::new();
        let newest = Renderer::new(Revision::from_spec(&self.spec)).ok();
        self.status.sites = 0;
        self.status.current = 0;
        for site in &sites {
            let app = apps.remove(site.name());
            if set.is_deleting() || !self.spec.selector.matches(site) {
                unselected.extend(app.map(|app| (site, app)));
                continue;
            }
            let has_newest =
                app.and_then(|app| app.annotation(REVISION)) == self.status.revision.as_deref();
            let waiting = self.waiting;
            let revision =
                choose_revision(set.name(), site, app.map(AsRef::as_ref), &self.rollouts);
            let outcome = match revision {
                _ if app.is_some_and(|app| app.is_deleting()) => Ok(()),
                Some(revision) => self.plan_site(site, app, &revision, &mut changes).await?,
                None => {
                    changes.deletions.extend(app);
                    Ok(())
                }
            };
            self.status.sites += 1;
            self.status.current += u32::from(has_newest && waiting == self.waiting);
            let failing = app.filter(|app| ready_status(app) == Some(ConditionStatus::False));
            self.failing.extend(failing.cloned());
            let next = newest.as_ref().filter(|_| !has_newest);
            let blocker = outcome.err().or_else(|| next?.check(site).err());
            changes.blocked.extend(blocker.map(|error| format!("{}: {error}", site.name())));
        }
        // With its Site gone, or by an undo, a removal is no accident of the selector.
        changes.deletions.extend(apps.into_values());
        self.remove_unselected(&unselected, &mut changes);
        let is_idle = changes.writes.is_empty() && changes.deletions.is_empty();
        self.apply_changes(changes).await?;
        if is_idle && !self.cache.has_pruned {
            self.delete_unused_copies(&all).await?;
        }
        self.cache.has_pruned = is_idle;
        Ok(all)
    }

    async fn apply_changes(&mut self, mut changes: PlannedChanges<'_>) -> Result<()> {
        let hub = self.store.hub();
        for secret in changes.secrets.values() {
            self.store_copy(secret).await?;
        }
        let mut new_rollout = None;
        if changes.writes.iter().any(AppWrite::needs_rollout) {
            let (name, manifest) = self.value_rollout(&changes.causes).await?;
            changes.writes.iter_mut().for_each(|write| write.set_rollout(&name));
            new_rollout = manifest;
        }
        let set = self.set.clone();
        let writes = changes.writes.iter();
        let writes: Vec<_> =
            writes.map(|write| async { (write.site, write.send(hub, &set).await) }).collect();
        let mut written = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE);
        let mut transient_result = Ok(());
        while let Some((site, outcome)) = written.next().await {
            match outcome {
                Err(error) if is_transient(&error) => transient_result = Err(error),
                Err(error) => changes.blocked.push(format!("{site}: {error:#}")),
                Ok(()) => {}
            }
        }
        // It is created after the Apps refer to it, or it would complete at once.
        if let Some(rollout) = new_rollout {
            self.value_rollouts.extend(DecodedRollout::from_object(&hub.create(&rollout).await?));
        }
        changes.blocked.sort();
        self.status.blocked = changes.blocked.len() as u32;
        self.status.blockages = changes.blocked.into_iter().take(NAMES_SHOWN).collect();
        for app in changes.deletions.iter().filter(|app| !app.is_deleting()) {
            hub.delete(&app.object_ref()).await?;
        }
        transient_result
    }

    async fn secret(&mut self, name: &str) -> Result<Option<Arc<Object>>> {
        if !self.secrets.contains_key(name) {
            let secret =
                self.observer.get(self.store.hub(), &self.local_ref(kinds::SECRET, name)).await?;
            self.secrets.insert(name.into(), secret);
        }
        Ok(self.secrets[name].clone())
    }

    async fn is_in_sync(&mut self, site: &Object, app: &Object) -> Result<bool> {
        let is_same = |synced: &&SyncedVersions| {
            synced.site_version == site.resource_version()
                && synced.app_uid == app.uid()
                && synced.app_generation == app.generation()
        };
        let synced = self.cache.synced.get(site.name()).filter(is_same);
        let Some(SyncedVersions { secret, .. }) = synced else { return Ok(false) };
        let Some((name, version)) = secret.clone() else { return Ok(true) };
        Ok(self.secret(&name).await?.and_then(|secret| secret.resource_version()) == version)
    }

    /// Brings a site's App to what it has been assigned, and notes a change that must wait for a
    /// Rollout. The inner error blocks this site alone.
    async fn plan_site<'a>(
        &mut self,
        site: &'a Object,
        app: Option<&'a Arc<Object>>,
        revision: &str,
        changes: &mut PlannedChanges<'a>,
    ) -> Result<Result<(), Error>> {
        if let Some(app) = app
            && PendingChange::from_app(app).is_none()
            && self.is_in_sync(site, app).await?
        {
            return Ok(Ok(()));
        }
        self.cache.synced.remove(site.name());
        let Some(renderer) = self.renderer(revision).await? else { return Ok(Ok(())) };
        let mut latest =
            renderer.inputs(site).map(|inputs| Inputs { revision: revision.into(), ..inputs });
        let secret_name = latest.as_ref().ok().and_then(|inputs| renderer.secret(inputs).ok()?);
        let secret = match &secret_name {
            Some(name) => self.secret(name).await?,
            None => None,
        };
        if let Ok(latest) = &mut latest {
            latest.secret = secret.as_ref().map(|secret| secret_copy(&self.set, secret));
        }
        let stored = app.and_then(|app| AppliedInputs::from_app(app));
        if let (Some(app), Ok(inputs)) = (app, &latest)
            && let Some(error) = check_inputs(&renderer, app, stored.as_ref(), inputs)
        {
            latest = Err(error);
        }

        let tracks = [Track::AppSet(self.set.name()), Track::Values(self.set.name())];
        let assigned =
            Vec::from_iter(tracks.into_iter().filter_map(|track| track.assignment(site)));
        let last = assigned.iter().max_by_key(|assigned| assigned.attempt);
        let attempt = last.map_or(0, |last| last.attempt);
        let applied = stored.clone().or_else(|| adopt(&renderer, app?, latest.as_ref().ok()?));
        let is_unrecorded = applied.is_none()
            && app.is_some_and(|app| {
                app.annotation(REVISION) == Some(revision) && app_spec(app).attempt >= attempt
            });
        let plan_app = || {
            let is_changing = last.is_some_and(|last| self.is_under_assessment(last))
                && app.is_some_and(|app| ready_status(app) != Some(ConditionStatus::True));
            let latest = latest.as_ref();
            let applied = applied.as_ref();
            let assigned = &assigned;
            let planned = plan(&Observed { revision, applied, latest, assigned, is_changing })?;
            Ok((renderer.render_from_inputs(site.name(), &planned.current)?, planned))
        };
        let desired = match (!is_unrecorded).then(plan_app).transpose() {
            Ok(desired) => desired,
            Err(error) => return Ok(Err(error)),
        };

        let current = desired.as_ref().map(|(_, applied)| &applied.current);
        let is_current = latest
            .as_ref()
            .is_ok_and(|latest| Some(latest.digest()) == current.map(Inputs::digest));
        let changed = latest.as_ref().ok().filter(|_| !is_current);
        self.waiting += usize::from(changed.is_some());
        let change = app.zip(changed).filter(|_| !self.awaits_revision(revision));
        let pending = change.map(|(app, latest)| {
            // What an undo takes away stays with the Rollout that failed at it.
            let inputs = Some(latest.digest());
            let was_applied = applied.as_ref().map(|applied| applied.current.digest()) == inputs;
            let existing = match last.filter(|last| last.undoes && was_applied) {
                Some(undo) => {
                    Some(PendingChange { inputs: inputs.clone(), rollout: undo.rollout.clone() })
                }
                None => PendingChange::from_app(app),
            };
            let pending = self.track_pending(existing, inputs);
            if pending.rollout.is_empty() {
                let causes = current.map(|current| current.changes(latest));
                changes.causes.extend(causes.unwrap_or(vec!["values".into()]));
            }
            pending
        });
        if let Some(Assignment { outcome: Some(Outcome::Failed(_)), rollout, .. }) = last {
            self.blocking_rollouts.insert(rollout.clone());
        } else if changed.is_none()
            && latest.is_ok()
            && let Some(app) = app
        {
            let version = secret.as_ref().and_then(|secret| secret.resource_version());
            let synced = SyncedVersions {
                site_version: site.resource_version(),
                app_uid: app.uid().into(),
                app_generation: app.generation(),
                secret: secret_name.map(|name| (name, version)),
            };
            self.cache.synced.insert(site.name().into(), synced);
        }
        let write = AppWrite { site: site.name(), app, desired, pending };
        if write.is_needed() {
            self.cache.synced.remove(site.name());
            let secret = secret.filter(|_| is_current);
            changes.secrets.extend(secret.map(|secret| (secret.name().into(), secret)));
            changes.writes.push(write);
        }
        Ok(latest.map(drop))
    }

    /// Whether a Rollout has yet to assess the outcome of this assignment.
    fn is_under_assessment(&self, assigned: &Assignment) -> bool {
        let mut all = self.rollouts.iter().chain(&self.value_rollouts);
        assigned.outcome.is_none()
            && all.any(|rollout| rollout.name == assigned.rollout && !rollout.is_superseded())
    }

    /// A site that is about to get a new revision gets its new values with that.
    fn awaits_revision(&self, revision: &str) -> bool {
        self.rollouts.last().is_some_and(|newest| {
            newest.spec.goal() != revision
                && !newest.is_undoing()
                && matches!(newest.status.phase, None | Some(Phase::Running))
        })
    }
}

/// Why an App cannot be given these inputs.
fn check_inputs(
    renderer: &Renderer,
    app: &Object,
    stored: Option<&AppliedInputs>,
    inputs: &Inputs,
) -> Option<Error> {
    let spec = renderer.render_from_inputs(&site_name(app), inputs).ok()?;
    let had_secret = stored.is_some_and(|stored| stored.current.secret.is_some());
    if let Some(name) = spec.overrides_from.filter(|_| had_secret && inputs.secret.is_none()) {
        return Some(permanent!("the Secret {name}, which overridesFrom names, does not exist"));
    }
    let current = app_spec(app);
    let placement = [
        ("targetNamespace", current.target_namespace, spec.target_namespace),
        ("releaseName", current.release_name, spec.release_name),
    ];
    let (field, ..) = placement.iter().find(|(_, old, new)| old != new)?;
    Some(permanent!(
        "its {field} would change; undo that, or remove the site from the AppSet first"
    ))
}

/// An App that has no record of its inputs adopts the latest ones, if they render exactly its spec.
fn adopt(renderer: &Renderer, app: &Object, latest: &Inputs) -> Option<AppliedInputs> {
    let spec: AppSpec = app.spec().ok()?;
    let rendered = renderer.render_from_inputs(&site_name(app), latest).ok()?;
    let rendered = AppSpec { attempt: spec.attempt, force: spec.force, ..rendered };
    let is_same =
        json!(rendered) == json!(spec) && app.annotation(REVISION) == Some(&latest.revision);
    let current = latest.clone();
    is_same.then_some(AppliedInputs { attempt: spec.attempt, current, earlier: Vec::new() })
}
