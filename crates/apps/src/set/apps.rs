//! Making, changing and removing an AppSet's Apps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use farside_api::app::AppSpec;
use farside_api::app_set::{
    AppliedInputs, CONFIRMATION, Inputs, PendingChange, REVISION, Removal, Renderer, SET,
};
use farside_api::rollout::{Assignment, Known, Outcome, Phase, Track};
use farside_api::{Object, ObjectRef, READY, Truth, fingerprint, kinds};
use futures::{StreamExt, stream};
use serde_json::json;

use super::Pass;
use super::plan::{Observed, plan};
use super::secrets::copy_of;
use super::write::AppWrite;
use crate::is_passing;

const NAMES_SHOWN: usize = 10;
const WRITES_AT_ONCE: usize = 16;

/// What a site and its App were last found to agree on.
#[derive(PartialEq)]
pub(super) struct Agreed {
    site_version: Option<u128>,
    app_uid: String,
    app_generation: i64,
    /// The Secret of `overridesFrom`, and its version.
    secret: Option<(String, Option<u128>)>,
}

/// What one pass is to do to the Apps.
#[derive(Default)]
struct Changes<'a> {
    writes: Vec<AppWrite<'a>>,
    /// The Secrets that those need copies of, by name.
    secrets: BTreeMap<String, Arc<Object>>,
    /// What has changed at the sites that no Rollout carries yet.
    causes: BTreeSet<String>,
    deletions: Vec<&'a Arc<Object>>,
    blocked: Vec<String>,
}

fn site_of(app: &Object) -> &str {
    app.text("/spec/site").unwrap_or_default()
}

fn readiness(app: &Object) -> Option<Truth> {
    Some(app.conditions().get(READY)?.status)
}

/// The revision that a site is to have, if any.
fn choose_revision(
    set: &str,
    site: &Object,
    app: Option<&Object>,
    rollouts: &[Known],
) -> Option<String> {
    if let Some(assigned) = Track::AppSet(set).assignment(site)
        && (assigned.goal.is_none()
            || app.is_some()
            || rollouts.iter().any(|own| own.spec.revision == assigned.goal))
    {
        return assigned.goal;
    }
    if let Some(app) = app {
        return app.annotation(REVISION).map(String::from);
    }
    // A site that has just been made does not wait for a Rollout that is yet to prove itself.
    let made = site.origin().born;
    let is_new =
        site.at("/spec/maintenanceWindow").is_none() && made > rollouts.last().map(|own| own.born);
    let proven =
        rollouts.iter().rposition(Known::is_proven).filter(|at| is_new && at + 1 < rollouts.len());
    proven.and_then(|at| rollouts[at].spec.revision.clone())
}

/// It stands for just these Apps, so an old confirmation confirms nothing.
fn removal_token(apps: &[&Arc<Object>]) -> String {
    fingerprint(&apps.iter().map(|app| app.uid()).collect())
}

/// Its removal has been allowed, and waits for its turn.
fn is_leaving(app: &Object) -> bool {
    PendingChange::of(app).is_some_and(|pending| pending.inputs.is_none())
}

impl Pass<'_> {
    /// Gives all its Apps, as they were.
    pub(super) async fn keep_apps(&mut self) -> Result<Vec<Arc<Object>>> {
        let hub = self.library.hub();
        let set = self.set.clone();
        let sites = self.observer.list(hub, &kinds::SITE, set.namespace(), "").await?;
        let mut all = self.observer.list(hub, &kinds::APP, set.namespace(), "").await?;
        all.retain(|app| app.label(SET) == Some(set.name()));
        let mut apps: BTreeMap<_, _> = all.iter().map(|app| (site_of(app), app)).collect();
        let mut changes = Changes::default();
        let mut unpicked = Vec::new();
        let newest = Renderer::new(farside_api::app_set::Revision::of(&self.spec)).ok();
        (self.status.sites, self.status.current) = (0, 0);
        for site in &sites {
            let app = apps.remove(site.name());
            if set.is_deleting() || !self.spec.selector.matches(site) {
                unpicked.extend(app.map(|app| (site, app)));
                continue;
            }
            let has_newest =
                app.and_then(|app| app.annotation(REVISION)) == self.status.revision.as_deref();
            let waiting = self.waiting;
            let outcome =
                match choose_revision(set.name(), site, app.map(AsRef::as_ref), &self.rollouts) {
                    _ if app.is_some_and(|app| app.is_deleting()) => Ok(()),
                    Some(revision) => self.follow(site, app, &revision, &mut changes).await?,
                    None => {
                        changes.deletions.extend(app);
                        Ok(())
                    }
                };
            self.status.sites += 1;
            self.status.current += u32::from(has_newest && waiting == self.waiting);
            self.failing.extend(app.filter(|app| readiness(app) == Some(Truth::False)).cloned());
            let next = newest.as_ref().filter(|_| !has_newest);
            let lack = outcome.err().or_else(|| next?.check(site).err());
            changes.blocked.extend(lack.map(|why| format!("{}: {why}", site.name())));
        }
        // With its Site gone, or by an undo, a removal is no accident of the selector.
        changes.deletions.extend(apps.into_values());
        self.remove_unpicked(&unpicked, &mut changes);
        let is_quiet = changes.writes.is_empty() && changes.deletions.is_empty();
        self.carry_out(changes).await?;
        if is_quiet && !self.memory.has_swept {
            self.delete_unused_copies(&all).await?;
        }
        self.memory.has_swept = is_quiet;
        Ok(all)
    }

    async fn carry_out(&mut self, mut changes: Changes<'_>) -> Result<()> {
        let hub = self.library.hub();
        for secret in changes.secrets.values() {
            self.store_copy(secret).await?;
        }
        let mut new = None;
        if changes.writes.iter().any(AppWrite::lacks_rollout) {
            let (name, manifest) = self.rollout_for(&changes.causes).await?;
            changes.writes.iter_mut().for_each(|write| write.give_to(&name));
            new = manifest;
        }
        let set = self.set.clone();
        let writes: Vec<_> = changes
            .writes
            .iter()
            .map(|write| async { (write.site, write.send(hub, &set).await) })
            .collect();
        let mut written = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE);
        let mut passing = Ok(());
        while let Some((site, outcome)) = written.next().await {
            match outcome {
                Err(error) if is_passing(&error) => passing = Err(error),
                Err(error) => changes.blocked.push(format!("{site}: {error:#}")),
                Ok(()) => {}
            }
        }
        // After the Apps name it, so that it never takes itself for complete.
        if let Some(rollout) = new {
            self.value_rollouts.extend(Known::of(&hub.create(&rollout).await?));
        }
        changes.blocked.sort();
        self.status.blocked = changes.blocked.len() as u32;
        self.status.blockages = changes.blocked.into_iter().take(NAMES_SHOWN).collect();
        for app in changes.deletions.iter().filter(|app| !app.is_deleting()) {
            hub.delete(&app.reference()).await?;
        }
        passing
    }

    async fn secret(&mut self, name: &str) -> Result<Option<Arc<Object>>> {
        if !self.secrets.contains_key(name) {
            let reference = ObjectRef::new(kinds::SECRET, self.set.namespace(), name);
            self.secrets
                .insert(name.into(), self.observer.get(self.library.hub(), &reference).await?);
        }
        Ok(self.secrets[name].clone())
    }

    async fn is_agreed(&mut self, site: &Object, app: &Object) -> Result<bool> {
        let is_same = |agreed: &&Agreed| {
            agreed.site_version == site.version()
                && agreed.app_uid == app.uid()
                && agreed.app_generation == app.generation()
        };
        let agreed = self.memory.agreed.get(site.name()).filter(is_same);
        Ok(match agreed.map(|agreed| agreed.secret.clone()) {
            None => false,
            Some(None) => true,
            Some(Some((name, version))) => {
                self.secret(&name).await?.and_then(|secret| secret.version()) == version
            }
        })
    }

    /// Brings a site's App to what it has been assigned, and notes a change that must wait for a
    /// Rollout. The inner error blocks this site alone.
    async fn follow<'a>(
        &mut self,
        site: &'a Object,
        app: Option<&'a Arc<Object>>,
        revision: &str,
        changes: &mut Changes<'a>,
    ) -> Result<Result<(), String>> {
        if let Some(app) = app
            && PendingChange::of(app).is_none()
            && self.is_agreed(site, app).await?
        {
            return Ok(Ok(()));
        }
        self.memory.agreed.remove(site.name());
        let Some(renderer) = self.renderer(revision).await? else { return Ok(Ok(())) };
        let mut present =
            renderer.inputs(site).map(|inputs| Inputs { revision: revision.into(), ..inputs });
        let secret_name = present.as_ref().ok().and_then(|inputs| renderer.secret(inputs).ok()?);
        let secret = match &secret_name {
            Some(name) => self.secret(name).await?,
            None => None,
        };
        if let Ok(present) = &mut present {
            present.secret = secret.as_ref().map(|secret| copy_of(&self.set, secret));
        }
        let stored = app.and_then(|app| AppliedInputs::of(app));
        if let (Some(app), Ok(inputs)) = (app, &present)
            && let Some(why) = refusal(&renderer, app, stored.as_ref(), inputs)
        {
            present = Err(why);
        }

        let assigned: Vec<_> = [Track::AppSet, Track::Values]
            .iter()
            .filter_map(|track| track(self.set.name()).assignment(site))
            .collect();
        let last = assigned.iter().max_by_key(|assigned| assigned.attempt);
        let attempt = last.map_or(0, |last| last.attempt);
        let applied = stored.clone().or_else(|| adopt(&renderer, app?, present.as_ref().ok()?));
        let is_unrecorded = applied.is_none()
            && app.is_some_and(|app| {
                app.annotation(REVISION) == Some(revision) && spec_attempt(app) >= attempt
            });
        let wanted = match is_unrecorded {
            true => None,
            false => {
                let is_changing = last.is_some_and(|last| self.is_watched(last))
                    && app.is_some_and(|app| readiness(app) != Some(Truth::True));
                let present = present.as_ref().map_err(String::as_str);
                let planned = plan(&Observed {
                    revision,
                    applied: applied.as_ref(),
                    present,
                    assigned: &assigned,
                    is_changing,
                });
                let with_spec = |applied: AppliedInputs| {
                    Ok((renderer.app_with(site.name(), &applied.current)?, applied))
                };
                match planned.and_then(with_spec) {
                    Ok(wanted) => Some(wanted),
                    Err(why) => return Ok(Err(why)),
                }
            }
        };

        let current = wanted.as_ref().map(|(_, applied)| &applied.current);
        let differing = present
            .as_ref()
            .ok()
            .filter(|present| Some(present.digest()) != current.map(Inputs::digest));
        self.waiting += usize::from(differing.is_some());
        let pending =
            app.zip(differing).filter(|_| !self.awaits_revision(revision)).map(|(app, present)| {
                // What an undo takes away stays with the Rollout that failed at it.
                let undone = last.filter(|last| {
                    last.undoes
                        && applied
                            .as_ref()
                            .is_some_and(|applied| applied.current.digest() == present.digest())
                });
                let undone = undone.map(|last| PendingChange {
                    inputs: Some(present.digest()),
                    rollout: last.rollout.clone(),
                });
                let pending =
                    self.pending(undone.or_else(|| PendingChange::of(app)), Some(present.digest()));
                if pending.rollout.is_empty() {
                    changes.causes.extend(
                        current.map_or(vec!["values".into()], |current| current.changes(present)),
                    );
                }
                pending
            });
        if last.is_some_and(|last| matches!(last.outcome, Some(Outcome::Failed(_)))) {
            self.holders.extend(last.map(|last| last.rollout.clone()));
        } else if differing.is_none()
            && present.is_ok()
            && let Some(app) = app
        {
            let secret =
                secret_name.map(|name| (name, secret.as_ref().and_then(|secret| secret.version())));
            let agreed = Agreed {
                site_version: site.version(),
                app_uid: app.uid().into(),
                app_generation: app.generation(),
                secret,
            };
            self.memory.agreed.insert(site.name().into(), agreed);
        }
        let takes_copy = current.is_some_and(|current| {
            present.as_ref().is_ok_and(|present| present.digest() == current.digest())
        });
        let write = AppWrite { site: site.name(), app, wanted, pending };
        if write.is_needed() {
            self.memory.agreed.remove(site.name());
            changes
                .secrets
                .extend(secret.filter(|_| takes_copy).map(|secret| (secret.name().into(), secret)));
            changes.writes.push(write);
        }
        Ok(present.map(drop))
    }

    /// Whether a Rollout is still to judge how this assignment ends.
    fn is_watched(&self, assigned: &Assignment) -> bool {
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

    /// A change stays with the Rollout that has it. A new one names none yet.
    fn pending(&mut self, known: Option<PendingChange>, inputs: Option<String>) -> PendingChange {
        let is_live = |name: &str| {
            self.value_rollouts
                .iter()
                .any(|rollout| rollout.name == name && !rollout.is_superseded())
        };
        let pending = match known.filter(|known| known.inputs == inputs) {
            Some(known) if is_live(&known.rollout) => known,
            // It then waits for a Rollout that a person starts, which is one that comes after this.
            known if self.spec.manual && inputs.is_some() => known.unwrap_or_else(|| {
                let rollout =
                    self.rollouts.last().map(|newest| newest.name.clone()).unwrap_or_default();
                PendingChange { inputs, rollout }
            }),
            _ => PendingChange { inputs, rollout: String::new() },
        };
        self.holders.insert(pending.rollout.clone());
        pending
    }

    /// An App that serves is removed in its turn, and any other at once.
    fn remove_unpicked<'a>(
        &mut self,
        unpicked: &[(&'a Arc<Object>, &'a Arc<Object>)],
        changes: &mut Changes<'a>,
    ) {
        let is_confirmed = self.confirm(&Vec::from_iter(unpicked.iter().map(|(_, app)| *app)));
        for (site, app) in unpicked
            .iter()
            .filter(|(_, app)| !app.is_deleting() && (is_confirmed || is_leaving(app)))
        {
            let assigned = Track::Values(self.set.name()).assignment(site);
            let is_due = assigned.is_some_and(|assigned| {
                assigned.goal.is_none() && assigned.attempt > spec_attempt(app)
            });
            if is_due || self.set.is_deleting() || readiness(app) != Some(Truth::True) {
                changes.deletions.push(app);
                continue;
            }
            self.waiting += 1;
            let pending = Some(self.pending(PendingChange::of(app), None));
            let write = AppWrite { site: site.name(), app: Some(app), wanted: None, pending };
            if write.is_needed() {
                changes.causes.insert("removal".into());
                changes.writes.push(write);
            }
        }
    }

    /// Those that are still going count too, so that a removal cannot slip through in pieces.
    fn confirm(&mut self, unpicked: &[&Arc<Object>]) -> bool {
        let doomed: Vec<_> =
            unpicked.iter().copied().filter(|app| !app.is_deleting() && !is_leaving(app)).collect();
        // A pass that is cut short has marked only some of those that were confirmed.
        let with_marked: Vec<_> =
            unpicked.iter().copied().filter(|app| !app.is_deleting()).collect();
        let token = removal_token(&doomed);
        let given = self.set.annotation(CONFIRMATION);
        let is_allowed = doomed.is_empty()
            || unpicked.len() <= self.spec.removal_limit() as usize
            || given.is_some_and(|given| given == token || given == removal_token(&with_marked));
        let sites = doomed.iter().take(NAMES_SHOWN).map(|app| site_of(app).into()).collect();
        self.status.removal =
            (!is_allowed).then_some(Removal { count: doomed.len() as u32, sites, token });
        is_allowed
    }
}

fn spec_attempt(app: &Object) -> u32 {
    app.integer("/spec/attempt").and_then(|attempt| attempt.try_into().ok()).unwrap_or(0)
}

/// Why an App cannot be given these inputs.
fn refusal(
    renderer: &Renderer,
    app: &Object,
    stored: Option<&AppliedInputs>,
    inputs: &Inputs,
) -> Option<String> {
    let spec = renderer.app_with(site_of(app), inputs).ok()?;
    let had_secret = stored.is_some_and(|stored| stored.current.secret.is_some());
    if let Some(name) = spec.overrides_from.filter(|_| had_secret && inputs.secret.is_none()) {
        return Some(format!("the Secret {name}, which overridesFrom names, does not exist"));
    }
    let placement =
        [("targetNamespace", spec.target_namespace), ("releaseName", spec.release_name)];
    let (field, _) =
        placement.iter().find(|(field, name)| app.body["spec"][field] != json!(name))?;
    Some(format!(
        "its {field} would change; take that back, or remove the site from the AppSet first"
    ))
}

/// An App that has no record of its inputs has the present ones, if they give just its spec.
fn adopt(renderer: &Renderer, app: &Object, present: &Inputs) -> Option<AppliedInputs> {
    let spec: AppSpec = app.spec().ok()?;
    let rendered = AppSpec {
        attempt: spec.attempt,
        force: spec.force,
        ..renderer.app_with(site_of(app), present).ok()?
    };
    let is_same =
        json!(rendered) == json!(spec) && app.annotation(REVISION) == Some(&present.revision);
    is_same.then(|| AppliedInputs {
        attempt: spec.attempt,
        current: present.clone(),
        earlier: Vec::new(),
    })
}
