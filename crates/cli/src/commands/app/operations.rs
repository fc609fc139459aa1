//! Each operation is a change to an App's spec. The hub makes every check, and a change that it
//! refuses is reverted, so that it cannot take effect later by surprise.

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{AppReason, AppState, DesiredState};
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_apps::lifecycle::Verb;
use farside_apps::revision::Revision;
use farside_apps::{ObservedApp, names, reject_retired_version, versions};
use farside_cluster::Observer;
use serde_json::{Value, json};

use super::client::AppClient;
use super::packages::LoadedPackage;
use crate::connection::RECONCILE_TIMEOUT;
use crate::output::{print, warn};

const AUTO_UPDATE_OFF_WARNING: &str =
    "going back turns automatic updates off; spec.autoUpdate turns them on";

pub(super) enum Operation {
    Apply,
    Abort,
    Rollback(Option<u32>),
    Remove { force: bool },
}

#[derive(clap::Args, Clone, Copy)]
pub(super) struct ReuseArgs {
    /// Keep the stored values [default: as the new metadata.yaml says]
    #[arg(long, value_name = "true|false", value_parser = clap::builder::BoolishValueParser::new())]
    pub reuse_user_overrides: Option<bool>,
    /// Keep which charts are enabled [default: as the new metadata.yaml says]
    #[arg(long, value_name = "true|false", value_parser = clap::builder::BoolishValueParser::new())]
    pub reuse_attributes: Option<bool>,
}

/// What a new App says beside its package and its site.
#[derive(clap::Args, Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Placement {
    /// Follow newer packages of the application, where their metadata allows it
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    auto_update: bool,
    /// The namespace of a plain chart or a kustomize folder [default: the application's name]
    #[arg(long, value_name = "NAMESPACE")]
    target_namespace: Option<String>,
    /// Its Helm release's name [default: the application's name]
    #[arg(long, value_name = "NAME")]
    release_name: Option<String>,
}

impl AppClient {
    pub async fn upload(&self, source: &LoadedPackage, place: Placement) -> Result<ObservedApp> {
        let contents = &source.package.contents;
        let site = self.site.as_deref();
        let is_it = |app: &ObservedApp| {
            app.spec.site == self.site && app.application() == contents.application
        };
        if let Some(app) = self.list().await?.into_iter().find(is_it) {
            bail!("{} already; use `farside app update`, or delete it first", app.summary());
        }
        if let Some(site) = site.map(|site| self.hub.object_ref(kinds::SITE, site)) {
            let exists = self.cluster().get(&site).await?.is_some();
            ensure!(
                exists,
                "{site} does not exist; {} shows those that do",
                self.hub.command("site list")
            );
        }
        reject_retired_version(self.cluster(), &self.hub.namespace, site, contents).await?;
        let mut spec = json!(place);
        source.package.with_placement(&serde_json::from_value(spec.clone())?)?;
        self.with_package(source, async |package| {
            (spec["package"], spec["site"]) = (json!(package), json!(site));
            let name = self.hub.object_ref(kinds::APP, &names::app(&contents.application, site));
            self.wait_until_observed(&self.hub.create(&name, json!({"spec": spec})).await?).await
        })
        .await
    }

    pub async fn update(&self, source: &LoadedPackage, reuse: ReuseArgs) -> Result<ObservedApp> {
        let mut app = self.find(source.application()).await?;
        app.check_allowed(Verb::Update)?;
        let is_new = app.package() != source.name();
        ensure!(is_new, "{}; give another version, or use `farside app apply`", app.summary());
        // Otherwise storing the package would start an update of the hub's own, without these flags.
        let name = app.object.object_ref();
        let follows = app.spec.auto_update;
        let follow = async |on: bool| self.hub.patch_spec(&name, json!({"autoUpdate": on})).await;
        if follows {
            app = ObservedApp::from_object(follow(false).await?)?;
        }
        let request = async |package: &str| {
            let spec = json!({"package": package, "state": DesiredState::Applied, "reuseUserOverrides": reuse.reuse_user_overrides, "reuseAttributes": reuse.reuse_attributes});
            self.request(&app, Verb::Update, spec).await
        };
        let outcome = self.with_package(source, request).await;
        let is_downgrade =
            versions::compare(&source.package.contents.version, app.version()).is_lt();
        if follows && outcome.is_ok() && is_downgrade {
            warn(AUTO_UPDATE_OFF_WARNING);
        } else if follows {
            follow(true).await?;
        }
        outcome
    }

    /// A package that was stored for nothing is deleted again.
    async fn with_package(
        &self,
        source: &LoadedPackage,
        work: impl AsyncFnOnce(&str) -> Result<ObservedApp>,
    ) -> Result<ObservedApp> {
        let (package, is_new) = self.store_package(source).await?;
        let outcome = work(package.object.name()).await;
        if outcome.is_err() && is_new {
            self.delete_unused([package.object.name()]).await?;
        }
        outcome
    }

    pub async fn start(&self, name: &str, change: Operation) -> Result<ObservedApp> {
        self.start_on(&self.find(name).await?, change).await
    }

    pub async fn start_on(&self, app: &ObservedApp, change: Operation) -> Result<ObservedApp> {
        let (verb, spec) = match change {
            Operation::Apply => {
                (Verb::Apply, json!({"state": DesiredState::Applied, "package": app.package()}))
            }
            Operation::Abort => (
                Verb::Abort,
                json!({"abort": true, "attempt": app.spec.attempt, "restore": app.spec.restore, "force": app.spec.force}),
            ),
            Operation::Remove { force: false } if app.status.state == AppState::Recovering => {
                bail!("{}; wait for that to end, or give --force", app.summary())
            }
            Operation::Remove { force } => (
                Verb::Remove,
                json!({"state": DesiredState::Uploaded, "package": app.package(), "force": force.then_some(true)}),
            ),
            Operation::Rollback(to) => {
                app.check_allowed(Verb::Rollback)?;
                let number = app.rollback_revision(to)?;
                let Revision { package, declared, .. } =
                    Revision::read(self.cluster(), &app.object.object_ref(), number).await?;
                self.get_package(&package).await?;
                let mut spec = json!({"state": DesiredState::Applied, "package": package, "values": null, "overrides": declared, "restore": number, "autoUpdate": null});
                if app.spec.auto_update {
                    warn(AUTO_UPDATE_OFF_WARNING);
                }
                let entries = spec["overrides"].as_array_mut().into_iter().flatten();
                for entry in entries.filter_map(Value::as_object_mut) {
                    entry.retain(|_, field| !field.is_null());
                }
                (Verb::Rollback, spec)
            }
        };
        self.request(app, verb, spec).await
    }

    async fn request(&self, app: &ObservedApp, verb: Verb, fields: Value) -> Result<ObservedApp> {
        self.require_hub().await?;
        let name = app.object.object_ref();
        let mut app = app.clone();
        let spec = app.spec_patch(fields);
        let changed = loop {
            app.check_allowed(verb)?;
            let patch = json!({"metadata": {"resourceVersion": app.object.metadata.resource_version}, "spec": spec});
            match self.cluster().merge_patch(&name, &patch).await {
                Err(error) if error.is_conflict() => {
                    let now = self.cluster().get(&name).await?;
                    let now = now.filter(|now| now.generation() == app.object.generation());
                    app = ObservedApp::from_object(now.with_context(|| {
                        format!("someone else has just changed {name}; look at it again")
                    })?)?;
                }
                changed => break changed?,
            }
        };
        let observed = self.wait_until_observed(&changed).await?;
        let reason = observed.status.conditions.get(READY).and_then(|ready| ready.reason());
        if reason == Some(AppReason::Refused) {
            let keys = spec.as_object().into_iter().flat_map(|fields| fields.keys());
            let before = keys.map(|key| (key.clone(), app.object.body["spec"][key].clone()));
            self.patch_and_wait(&name, before.collect()).await?;
            bail!("cannot {verb} {}: {}", app.application(), observed.message());
        }
        Ok(observed)
    }

    pub async fn patch_and_wait(&self, app: &ObjectRef, spec: Value) -> Result<ObservedApp> {
        self.wait_until_observed(&self.hub.patch_spec(app, spec).await?).await
    }

    /// The App once the hub has observed this generation.
    async fn wait_until_observed(&self, app: &Object) -> Result<ObservedApp> {
        ObservedApp::from_object(self.hub.wait_until_observed(app).await?)
    }

    pub async fn delete(&self, name: &str, force: bool) -> Result<()> {
        let app = self.find(name).await?;
        app.check_allowed(Verb::Delete)?;
        self.require_hub().await?;
        let package = self.get_package(app.package()).await;
        let is_allowed = force || !package.is_ok_and(|found| found.contents.rules.forbids_delete);
        let application = app.application();
        ensure!(is_allowed, "the metadata of {application} forbids its deletion; give --force");
        let observer = Observer::default();
        let app_ref = app.object.object_ref();
        self.cluster().delete(&app_ref).await?;
        let gone = async {
            while observer.get(self.cluster(), &app_ref).await?.is_some() {
                observer.changed().await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(RECONCILE_TIMEOUT.0, gone).await.with_context(|| {
            let show = self.hub.command(format_args!("app show {}", app_ref.name));
            format!("{app_ref} is still there; {show} says why")
        })??;
        self.delete_unused(app.referenced_packages()).await?;
        print(&format!("Application {application} deleted."))
    }

    async fn delete_unused(&self, packages: impl IntoIterator<Item = &str>) -> Result<()> {
        let apps = self.all().await?;
        let used = Vec::from_iter(apps.iter().flat_map(ObservedApp::referenced_packages));
        for package in packages.into_iter().filter(|name| !used.contains(name)) {
            self.cluster().delete(&self.hub.object_ref(kinds::APP_PACKAGE, package)).await?;
        }
        Ok(())
    }
}
