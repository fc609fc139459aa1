//! Each operation is a change to an App's spec. The hub makes every check, and a change that it
//! refuses is taken back, so that it cannot take effect later by surprise.

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{AppState, Goal};
use farside_api::{Object, READY, kinds};
use farside_apps::lifecycle::{Verb, last_good, refusal};
use farside_apps::revision::Revision;
use farside_apps::{REFUSED, names, refuse_retired, versions};
use farside_cluster::{Observer, drop_nulls};
use serde_json::{Value, json};

use super::client::{App, Apps};
use super::packages::Source;
use crate::connection::PATIENCE;
use crate::output::print;

const STOPS_FOLLOWING: &str =
    "going back turns automatic updates off; spec.autoUpdate turns them on";

pub(super) enum Change {
    Apply,
    Abort,
    Rollback(Option<u32>),
    Remove { force: bool },
}

#[derive(clap::Args, Clone, Copy)]
pub(super) struct Reuse {
    /// Keep the stored values [default: as the new metadata.yaml says]
    #[arg(long, value_name = "true|false", value_parser = clap::builder::BoolishValueParser::new())]
    pub reuse_user_overrides: Option<bool>,
    /// Keep the stored switches [default: as the new metadata.yaml says]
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

impl App {
    fn permit(&self, verb: Verb) -> Result<()> {
        if let Some(set) = self.object.label(farside_api::app_set::SET) {
            bail!(
                "{} belongs to the AppSet {set}; change that, or use `farside rollout`",
                self.object.name()
            );
        }
        match refusal(self.status.state, verb) {
            Some(why) => bail!("cannot {verb} {}: {why}", self.application()),
            None => Ok(()),
        }
    }
}

impl Apps {
    pub async fn upload(&self, source: &Source, placement: Placement) -> Result<App> {
        let (contents, site) = (&source.package.contents, self.site.as_deref());
        let is_it =
            |app: &App| app.spec.site == self.site && app.application() == contents.application;
        if let Some(app) = self.list().await?.into_iter().find(is_it) {
            bail!("{} already; use `farside app update`, or delete it first", app.summary());
        }
        if let Some(site) = site.map(|site| self.name(kinds::SITE, site)) {
            ensure!(
                self.cluster().get(&site).await?.is_some(),
                "{site} does not exist; `farside site list` shows those that do"
            );
        }
        refuse_retired(self.cluster(), &self.hub.namespace, site, contents).await?;
        let mut spec = json!(placement);
        source.package.placed(&serde_json::from_value(spec.clone())?)?;
        self.with_package(source, async |package| {
            (spec["package"], spec["site"]) = (json!(package), json!(site));
            let mut manifest = self
                .name(kinds::APP, &names::app(&contents.application, site))
                .manifest(json!({"spec": spec}));
            drop_nulls(&mut manifest);
            self.heard(&self.cluster().create(&Object::from_value(manifest)?).await?).await
        })
        .await
    }

    pub async fn update(&self, source: &Source, reuse: Reuse) -> Result<App> {
        let mut app = self.find(&source.package.contents.application).await?;
        app.permit(Verb::Update)?;
        ensure!(
            app.package() != source.name(),
            "{}; give another version, or use `farside app apply`",
            app.summary()
        );
        // Otherwise storing the package would start an update of the hub's own, without these flags.
        let (name, follows) = (app.object.reference(), app.spec.auto_update);
        let follow = async |on: bool| {
            self.cluster().merge(&name, &json!({"spec": {"autoUpdate": on}})).await
        };
        if follows {
            app = App::of(follow(false).await?)?;
        }
        let outcome = self.with_package(source, async |package| {
            let spec = json!({"package": package, "state": Goal::Applied, "reuseUserOverrides": reuse.reuse_user_overrides, "reuseAttributes": reuse.reuse_attributes});
            self.request(&app, Verb::Update, spec).await
        })
        .await;
        let own = app.status.version.as_deref().unwrap_or_default();
        if follows
            && outcome.is_ok()
            && versions::compare(&source.package.contents.version, own).is_lt()
        {
            super::warn(&[STOPS_FOLLOWING.into()]);
        } else if follows {
            follow(true).await?;
        }
        outcome
    }

    /// A package that was stored for nothing is deleted again.
    async fn with_package(
        &self,
        source: &Source,
        work: impl AsyncFnOnce(&str) -> Result<App>,
    ) -> Result<App> {
        let (package, is_new) = self.store(source).await?;
        let outcome = work(package.object.name()).await;
        if outcome.is_err() && is_new {
            self.delete_unused([package.object.name()]).await?;
        }
        outcome
    }

    pub async fn change(&self, app: &App, change: Change) -> Result<App> {
        let (verb, spec) = match change {
            Change::Apply => {
                (Verb::Apply, json!({"state": Goal::Applied, "package": app.package()}))
            }
            Change::Abort => (
                Verb::Abort,
                json!({"abort": true, "attempt": app.spec.attempt, "restore": app.spec.restore, "force": app.spec.force}),
            ),
            Change::Remove { force: false } if app.status.state == AppState::Recovering => {
                bail!("{}; wait for that to end, or give --force", app.summary())
            }
            Change::Remove { force } => (
                Verb::Remove,
                json!({"state": Goal::Uploaded, "package": app.package(), "force": force.then_some(true)}),
            ),
            Change::Rollback(to) => {
                app.permit(Verb::Rollback)?;
                let running = last_good(&app.status.history)
                    .filter(|_| app.status.state == AppState::Applied)
                    .map(|good| good.revision);
                let mut good = app
                    .status
                    .history
                    .iter()
                    .filter(|past| past.is_good())
                    .map(|past| past.operation.revision);
                let number =
                    good.find(|number| to.map_or(Some(*number) != running, |to| *number == to));
                let number = number.context("there is no such earlier revision that succeeded; `farside app history` lists them")?;
                let Revision { package, declared, .. } =
                    Revision::read(self.cluster(), &app.object.reference(), number).await?;
                self.shelved(&package).await?;
                let mut spec = json!({"state": Goal::Applied, "package": package, "values": null, "overrides": declared, "restore": number, "autoUpdate": null});
                super::warn(&Vec::from_iter(app.spec.auto_update.then(|| STOPS_FOLLOWING.into())));
                spec["overrides"]
                    .as_array_mut()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_object_mut)
                    .for_each(|entry| entry.retain(|_, field| !field.is_null()));
                (Verb::Rollback, spec)
            }
        };
        self.request(app, verb, spec).await
    }

    async fn request(&self, app: &App, verb: Verb, fields: Value) -> Result<App> {
        self.require_hub().await?;
        let (name, mut app) = (app.object.reference(), app.clone());
        let mut spec = json!({"attempt": app.spec.attempt.wrapping_add(1), "abort": null, "force": null, "restore": null});
        farside_manifest::merge_values(&mut spec, fields);
        // An App has a package or a source, and one that names the same keeps its source.
        if app.spec.source.is_some() && spec["package"].is_string() {
            let unset = if spec["package"] == app.spec.package { "package" } else { "source" };
            spec[unset] = Value::Null;
        }
        let changed = loop {
            app.permit(verb)?;
            let patch = json!({"metadata": {"resourceVersion": app.object.metadata.resource_version}, "spec": spec});
            match self.cluster().merge(&name, &patch).await {
                Err(error) if error.is_conflict() => {
                    let now = self
                        .cluster()
                        .get(&name)
                        .await?
                        .filter(|now| now.generation() == app.object.generation());
                    app = App::of(now.with_context(|| {
                        format!("someone else has just changed {name}; look at it again")
                    })?)?;
                }
                changed => break changed?,
            }
        };
        let heard = self.heard(&changed).await?;
        if heard.status.conditions.get(READY).is_some_and(|ready| ready.reason == REFUSED) {
            let keys = spec.as_object().into_iter().flat_map(|fields| fields.keys());
            let before: Value =
                keys.map(|key| (key.clone(), app.object.body["spec"][key].clone())).collect();
            self.heard(&self.cluster().merge(&name, &json!({"spec": before})).await?).await?;
            bail!("cannot {verb} {}: {}", app.application(), heard.message());
        }
        Ok(heard)
    }

    /// The App once the hub has looked at this generation.
    pub async fn heard(&self, app: &Object) -> Result<App> {
        let has_heard =
            |found: &Object| found.integer("/status/observedGeneration") >= Some(app.generation());
        App::of(self.hub.until(&app.reference(), PATIENCE, has_heard).await?)
    }

    pub async fn delete(&self, name: &str, force: bool) -> Result<()> {
        let app = self.find(name).await?;
        app.permit(Verb::Delete)?;
        self.require_hub().await?;
        let is_forbidden = self
            .shelved(app.package())
            .await
            .is_ok_and(|package| package.contents.rules.forbids_delete);
        ensure!(
            force || !is_forbidden,
            "the metadata of {} forbids its deletion; give --force",
            app.application()
        );
        let (observer, own) = (Observer::default(), app.object.reference());
        self.cluster().delete(&own).await?;
        let gone = async {
            while observer.get(self.cluster(), &own).await?.is_some() {
                observer.changed().await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(PATIENCE.0, gone)
            .await
            .with_context(|| format!("{own} is still there; `farside app show` says why"))??;
        self.delete_unused(packages_of(&app)).await?;
        print(&format!("Application {} deleted.", app.application()))
    }

    async fn delete_unused(&self, packages: impl IntoIterator<Item = &str>) -> Result<()> {
        let apps = self.cluster().list(&kinds::APP, &self.hub.namespace, "").await?;
        let apps = apps.into_iter().map(App::of).collect::<Result<Vec<_>>>()?;
        for package in packages
            .into_iter()
            .filter(|name| !apps.iter().any(|app| packages_of(app).any(|used| used == *name)))
        {
            self.cluster().delete(&self.name(kinds::APP_PACKAGE, package)).await?;
        }
        Ok(())
    }
}

fn packages_of(app: &App) -> impl Iterator<Item = &str> {
    let past = app
        .status
        .history
        .iter()
        .map(|past| &past.operation)
        .chain(&app.status.operation)
        .map(|operation| operation.package.as_str());
    past.chain([app.package(), &app.spec.package])
}
