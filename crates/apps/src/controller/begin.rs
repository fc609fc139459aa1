//! Beginning an operation. Every check comes before anything is touched.

use anyhow::{Result, bail, ensure};
use farside_api::app::{AppSpec, AppState, AppStatus, Contents, Operation, OperationKind, Outcome};
use farside_cluster::Objects;

use super::{Memory, Pass};
use crate::admission::{self, Neighbour};
use crate::lifecycle::{last_good, shown};
use crate::revision::Revision;
use crate::{Report, Shelved, Wait, facts, helm_releases, is_passing, versions};

impl Pass<'_> {
    pub(super) async fn begin_delivery(&mut self, request: String) -> Result<()> {
        let asked = self.package(&self.spec.package).await?;
        // A later change to the spec must not undo an automatic update.
        let is_ahead = self
            .status
            .version
            .as_ref()
            .is_some_and(|own| versions::compare(own, &asked.contents.version).is_gt());
        let restores = self.restore().is_some();
        self.status.superseded.take_if(|old| restores || *old != self.spec.package);
        let target = match &self.status.package {
            Some(own) if self.status.superseded.is_some() => self.package(own).await?,
            Some(own) if self.spec.auto_update && self.spec.restore.is_none() && is_ahead => {
                self.package(own).await?
            }
            _ => asked,
        };
        self.begin_with(&target, Some(request)).await
    }

    pub(super) async fn begin_with(
        &mut self,
        target: &Shelved,
        request: Option<String>,
    ) -> Result<()> {
        let good = last_good(&self.status.history).cloned();
        let kind = match &good {
            Some(_) if self.restore().is_some() => OperationKind::Rollback,
            Some(good) if good.package != target.object.name() => OperationKind::Update,
            _ => OperationKind::Apply,
        };
        let mut warnings = Vec::new();
        let revision = match self.admit(kind, good.as_ref(), target, &mut warnings).await {
            Err(error) if is_passing(&error) && self.status.operation.is_none() => {
                self.status.state = shown(kind, false);
                return Err(error);
            }
            admitted => admitted?,
        };
        revision.write(self.hub(), &self.app, self.next_number()).await?;
        (self.status.cause, self.status.warnings) = (None, warnings);
        self.status.handled = request.or(self.status.handled.take());
        if kind == OperationKind::Apply {
            self.take_on(target);
        }
        self.start(kind, target.object.name().into(), target.contents.version.clone()).await
    }

    async fn admit(
        &mut self,
        kind: OperationKind,
        good: Option<&Operation>,
        target: &Shelved,
        warnings: &mut Vec<String>,
    ) -> Result<Revision> {
        let (contents, name) = (&target.contents, target.object.name());
        if let Some(own) =
            self.status.application.as_ref().filter(|_| self.status.settled_state.is_installed())
        {
            ensure!(
                *own == contents.application,
                "{name} is a package of {}, not of {own}; give it an App of its own",
                contents.application
            );
        }
        admission::refuse_retired(
            self.hub(),
            self.app.namespace(),
            self.spec.site.as_deref(),
            contents,
        )
        .await?;
        let old = match good.filter(|good| good.package != name) {
            Some(good) => Some(self.package(&good.package).await?.contents),
            None => None,
        };
        if let Some(old) = &old {
            if kind == OperationKind::Update && old.version != contents.version {
                admission::check_origin(contents, &old.version)?;
            }
            admission::check_dependents(old, Some(&contents.version), &self.neighbours().await?)?;
        }
        let site = self.site().await?;
        if contents.rules.minimum_kubernetes.is_some()
            || contents.rules.maximum_kubernetes.is_some()
        {
            admission::check_kubernetes(
                contents,
                &facts::kubernetes_version(site.cluster()).await?,
            )?;
        }
        let package =
            self.library.open(&target.object, &target.digest).await?.placed(&self.spec)?;
        let mut spec = AppSpec { restore: self.restore(), ..self.spec.clone() };
        // They were given for the package in the spec, and not for an automatic update.
        if name != spec.package {
            (spec.reuse_user_overrides, spec.reuse_attributes) = (None, None);
        }
        let revision = Revision::compose(&self.live, &self.app, &spec, name, &package).await?;
        for wanted in helm_releases(&self.app.reference(), &self.spec, &revision, &package)? {
            wanted.refuse_claimed(self.live.get(&wanted.name).await?.as_deref())?;
        }
        if !contents.rules.dependencies.is_empty() {
            self.status.needs = admission::awaited(
                self.app.name(),
                &contents.rules,
                &self.neighbours().await?,
                warnings,
            )?;
            if !self.status.needs.is_empty() {
                bail!(Wait(format!(
                    "waiting for {} to be applied",
                    self.status.needs.join(" and ")
                )));
            }
        }
        Ok(revision)
    }

    pub(super) async fn begin_removal(&mut self, request: String) -> Result<()> {
        let name = self.status.package.clone().unwrap_or_else(|| self.spec.package.clone());
        // With its Site gone nothing is uninstalled, so there is nothing to forbid.
        let target = self.live.target(self.app.namespace(), &self.spec.access()).await;
        let is_free =
            self.spec.force || matches!(target, Err(farside_cluster::AccessError::NoSecret(_)));
        // With its package gone, nothing is known that would forbid it.
        if let Some(Shelved { contents, .. }) = self.package(&name).await.ok().filter(|_| !is_free)
        {
            let Contents { application, rules, .. } = &contents;
            let is_forbidden =
                rules.forbids_remove || (rules.forbids_delete && self.app.is_deleting());
            ensure!(
                !is_forbidden,
                "the metadata of {application} forbids its removal; give --force, or set spec.force"
            );
            admission::check_dependents(&contents, None, &self.neighbours().await?)?;
        }
        (self.status.cause, self.status.handled) = (None, Some(request));
        self.status.warnings.clear();
        self.start(OperationKind::Remove, name, self.status.version.clone().unwrap_or_default())
            .await
    }

    /// Applies the last good revision again, as it was.
    pub(super) async fn begin_repair(&mut self, good: Operation) -> Result<()> {
        let revision = Revision::read(self.hub(), &self.app.reference(), good.revision).await?;
        revision.write(self.hub(), &self.app, self.next_number()).await?;
        self.start(OperationKind::Apply, good.package, good.version).await
    }

    /// How `status.restored` names what the spec asks to have restored.
    pub(super) fn restoration(&self) -> Option<String> {
        self.spec.restore.map(|revision| format!("{revision}/{}", self.spec.attempt))
    }

    /// It is done once, so that later changes are not lost to it.
    fn restore(&self) -> Option<u32> {
        self.spec.restore.filter(|_| self.status.restored != self.restoration())
    }

    fn next_number(&self) -> u32 {
        let newest = self.status.operation.as_ref().or(self
            .status
            .history
            .first()
            .map(|past| &past.operation));
        newest.map_or(1, |newest| newest.revision.saturating_add(1))
    }

    /// Nothing is done for an operation until its start is stored.
    async fn start(&mut self, kind: OperationKind, package: String, version: String) -> Result<()> {
        let revision = self.next_number();
        self.close(Outcome::Superseded);
        self.status.operation = Some(Operation {
            kind,
            revision,
            package,
            version,
            attempt: self.spec.attempt,
            failure: None,
        });
        // However it is cut short, some of it may be at the site from now on.
        if !self.status.settled_state.is_installed() {
            self.status.settled_state = AppState::ApplyFailed;
        }
        self.restart_phase(format!("starting the {kind}")).await
    }

    pub(super) async fn restart_phase(&mut self, message: String) -> Result<()> {
        *self.memory = Memory::default();
        self.status.releases.clear();
        self.save(&Report::Working(message))
            .await
            .map_err(|error| Wait(format!("cannot store its status: {error}")).into())
    }

    pub(super) fn take_on(&mut self, package: &Shelved) {
        self.status.package = Some(package.object.name().into());
        self.status.application = Some(package.contents.application.clone());
        self.status.version = Some(package.contents.version.clone());
    }

    async fn neighbours(&self) -> Result<Vec<Neighbour>> {
        let mut neighbours = Vec::new();
        for app in self.others().await? {
            let AppStatus { package, state, needs, .. } = app.status().unwrap_or_default();
            let Some(package) = package else { continue };
            let Ok(Shelved { contents, .. }) = self.package(&package).await else { continue };
            neighbours.push(Neighbour {
                name: app.name().into(),
                application: contents.application,
                version: contents.version,
                state,
                is_free: app.at("/spec/state").is_none()
                    && app.at("/spec/abort") != Some(&true.into()),
                needs,
                dependencies: contents.rules.dependencies,
            });
        }
        Ok(neighbours)
    }
}
