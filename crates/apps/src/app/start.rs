//! Starting an operation. Every check comes before anything is touched.

use anyhow::{Result, bail, ensure};
use farside_api::app::{AppSpec, AppState, AppStatus, Contents, Operation, OperationKind, Outcome};
use farside_api::transient;
use farside_cluster::{AccessError, ObjectReader};

use super::AppContext;
use crate::admission::{self, SiblingApp};
use crate::lifecycle::{last_good, operation_state};
use crate::revision::Revision;
use crate::views::app_spec;
use crate::{StoredPackage, facts, helm_releases, is_transient, versions};

impl AppContext<'_> {
    pub(super) async fn start_delivery(&mut self, digest: String) -> Result<()> {
        let requested = self.package(&self.spec.package).await?;
        // A later change to the spec must not undo an automatic update.
        let is_newer = |version| versions::compare(version, &requested.contents.version).is_gt();
        let is_ahead = self.status.version.as_deref().is_some_and(is_newer);
        let restores = self.pending_restore().is_some();
        self.status.superseded.take_if(|old| restores || *old != self.spec.package);
        let keeps_current = self.status.superseded.is_some()
            || (self.spec.auto_update && self.spec.restore.is_none() && is_ahead);
        let target = match &self.status.package {
            Some(current) if keeps_current => self.package(current).await?,
            _ => requested,
        };
        self.start_with(&target, Some(digest)).await
    }

    pub(super) async fn start_with(
        &mut self,
        target: &StoredPackage,
        digest: Option<String>,
    ) -> Result<()> {
        let last_success = last_good(&self.status.history).cloned();
        let name = target.object.name();
        let kind = match &last_success {
            Some(_) if self.pending_restore().is_some() => OperationKind::Rollback,
            Some(last_success) if last_success.package != name => OperationKind::Update,
            _ => OperationKind::Apply,
        };
        let mut warnings = Vec::new();
        let revision = match self.admit(kind, last_success.as_ref(), target, &mut warnings).await {
            Err(error) if is_transient(&error) && self.status.operation.is_none() => {
                self.status.state = operation_state(kind, false);
                return Err(error);
            }
            admitted => admitted?,
        };
        revision.write(self.hub(), &self.app, self.next_revision()).await?;
        self.status.cause = None;
        self.status.warnings = warnings;
        self.status.handled = digest.or(self.status.handled.take());
        if kind == OperationKind::Apply {
            self.set_package(target);
        }
        self.start_operation(kind, name.into(), target.contents.version.clone()).await
    }

    async fn admit(
        &mut self,
        kind: OperationKind,
        last_success: Option<&Operation>,
        target: &StoredPackage,
        warnings: &mut Vec<String>,
    ) -> Result<Revision> {
        let contents = &target.contents;
        let name = target.object.name();
        if let Some(installed) = &self.status.application
            && self.status.settled_state.is_installed()
        {
            ensure!(
                *installed == contents.application,
                "{name} is a package of {}, not of {installed}; give it an App of its own",
                contents.application
            );
        }
        self.check_not_retired(contents).await?;
        if let Some(last_success) = last_success.filter(|last_success| last_success.package != name)
        {
            let old = &self.package(&last_success.package).await?.contents;
            if kind == OperationKind::Update && old.version != contents.version {
                admission::check_update_path(contents, &old.version)?;
            }
            admission::check_dependents(old, Some(&contents.version), &self.siblings().await?)?;
        }
        let site = self.site().await?;
        let rules = &contents.rules;
        if rules.minimum_kubernetes.is_some() || rules.maximum_kubernetes.is_some() {
            let version = facts::kubernetes_version(site.cluster()).await?;
            admission::check_kubernetes(contents, &version)?;
        }
        let package =
            self.store.open(&target.object, &target.digest).await?.with_placement(&self.spec)?;
        let mut spec = AppSpec { restore: self.pending_restore(), ..self.spec.clone() };
        // They were given for the package in the spec, and not for an automatic update.
        if name != spec.package {
            spec.reuse_user_overrides = None;
            spec.reuse_attributes = None;
        }
        let revision = Revision::compose(&self.reader, &self.app, &spec, name, &package).await?;
        for desired in helm_releases(&self.app.object_ref(), &self.spec, &revision, &package)? {
            desired
                .check_owner(self.app.name(), self.reader.get(&desired.name).await?.as_deref())?;
        }
        if !rules.dependencies.is_empty() {
            let siblings = self.siblings().await?;
            self.status.needs =
                admission::pending_dependencies(self.app.name(), rules, &siblings, warnings)?;
            if !self.status.needs.is_empty() {
                bail!(transient!("waiting for {} to be applied", self.status.needs.join(" and ")));
            }
        }
        Ok(revision)
    }

    pub(super) async fn check_not_retired(&self, contents: &Contents) -> Result<()> {
        let site = self.spec.site.as_deref();
        admission::reject_retired_version(self.hub(), self.app.namespace(), site, contents).await
    }

    pub(super) async fn start_removal(&mut self, digest: String) -> Result<()> {
        let name = self.status.package.clone().unwrap_or_else(|| self.spec.package.clone());
        // With its Site gone nothing is uninstalled, so there is nothing to forbid.
        let target = self.connect().await;
        let skips_checks = self.spec.force || matches!(target, Err(AccessError::NoSecret(_)));
        // With its package gone, nothing is known that would forbid it.
        if let Ok(StoredPackage { contents, .. }) = self.package(&name).await
            && !skips_checks
        {
            let Contents { application, rules, .. } = &contents;
            let is_forbidden =
                rules.forbids_remove || (rules.forbids_delete && self.app.is_deleting());
            ensure!(
                !is_forbidden,
                "the metadata of {application} forbids its removal; give --force, or set spec.force"
            );
            admission::check_dependents(&contents, None, &self.siblings().await?)?;
        }
        self.status.cause = None;
        self.status.handled = Some(digest);
        self.status.warnings.clear();
        let version = self.status.version.clone().unwrap_or_default();
        self.start_operation(OperationKind::Remove, name, version).await
    }

    /// Applies the last good revision again, as it was.
    pub(super) async fn start_repair(&mut self, last_success: Operation) -> Result<()> {
        let Operation { revision, package, version, .. } = last_success;
        let revision = Revision::read(self.hub(), &self.app.object_ref(), revision).await?;
        revision.write(self.hub(), &self.app, self.next_revision()).await?;
        self.start_operation(OperationKind::Apply, package, version).await
    }

    /// A restore is done only once, so that it does not undo later changes.
    fn pending_restore(&self) -> Option<u32> {
        self.spec.restore.filter(|_| self.status.restored != self.restore_key())
    }

    fn next_revision(&self) -> u32 {
        let last_finished = self.status.history.first().map(|past| &past.operation);
        let newest = self.status.operation.as_ref().or(last_finished);
        newest.map_or(1, |newest| newest.revision.saturating_add(1))
    }

    /// Nothing is done for an operation until its start is stored.
    async fn start_operation(
        &mut self,
        kind: OperationKind,
        package: String,
        version: String,
    ) -> Result<()> {
        let revision = self.next_revision();
        self.archive_operation(Outcome::Superseded);
        let attempt = self.spec.attempt;
        let operation = Operation { kind, revision, package, version, attempt, failure: None };
        self.status.operation = Some(operation);
        // However it is interrupted, some of it may be at the site from now on.
        if !self.status.settled_state.is_installed() {
            self.status.settled_state = AppState::ApplyFailed;
        }
        self.restart_phase(format!("starting the {kind}")).await
    }

    pub(super) fn set_package(&mut self, package: &StoredPackage) {
        self.status.package = Some(package.object.name().into());
        self.status.application = Some(package.contents.application.clone());
        self.status.version = Some(package.contents.version.clone());
    }

    async fn siblings(&self) -> Result<Vec<SiblingApp>> {
        let mut siblings = Vec::new();
        for app in self.sibling_apps().await? {
            let AppStatus { package, state, needs, .. } = app.status().unwrap_or_default();
            let Some(package) = package else { continue };
            let Ok(StoredPackage { contents, .. }) = self.package(&package).await else { continue };
            let spec = app_spec(&app);
            siblings.push(SiblingApp {
                name: app.name().into(),
                application: contents.application,
                version: contents.version,
                state,
                is_on_demand: spec.state.is_none() && !spec.abort,
                needs,
                dependencies: contents.rules.dependencies,
            });
        }
        Ok(siblings)
    }
}
