//! An App as a client sees it, and the changes to its spec that start each operation.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use farside_api::app::{AppSpec, AppState, AppStatus};
use farside_api::{Object, READY, abbreviated_list, command_in};
use serde_json::{Value, json};

use crate::lifecycle::{Verb, last_good, refusal};

#[derive(Clone)]
pub struct ObservedApp {
    pub object: Arc<Object>,
    pub spec: AppSpec,
    pub status: AppStatus,
}

impl ObservedApp {
    pub fn from_object(object: impl Into<Arc<Object>>) -> Result<Self> {
        let object: Arc<Object> = object.into();
        let decode = || anyhow::Ok((AppSpec::from_app(&object)?, object.status()?));
        let (spec, status) = decode().with_context(|| object.object_ref().to_string())?;
        Ok(Self { object, spec, status })
    }

    /// The one that `name` means, as an application's name or an App's. `site` is for messages.
    pub fn select(mut apps: Vec<Self>, name: &str, site: Option<&str>) -> Result<Self> {
        apps.retain(|app| app.application() == name || app.object.name() == name);
        let at_site = site.map(|site| format!(" at {site}")).unwrap_or_default();
        let names: Vec<_> = apps.iter().map(|app| app.object.name()).collect();
        let count = apps.len();
        match (&apps[..], apps.iter().find(|app| app.object.name() == name)) {
            ([app], _) | (_, Some(app)) => Ok(app.clone()),
            ([], _) => bail!(
                "there is no application {name}{at_site}; upload it, or check --site and --namespace"
            ),
            ([first, rest @ ..], _) if rest.iter().all(|app| app.spec.site == first.spec.site) => {
                let names = abbreviated_list(&names, count);
                bail!("{name} has {count} Apps{at_site}; name one of {names}")
            }
            _ => bail!("{name} has {count} Apps at several sites; give --site, or an App's name"),
        }
    }

    pub fn application(&self) -> &str {
        self.status.application.as_deref().unwrap_or(self.object.name())
    }

    /// The AppPackage that it has, which after a failed update is not the one in its spec.
    pub fn package(&self) -> &str {
        self.status.package.as_deref().unwrap_or(&self.spec.package)
    }

    pub fn version(&self) -> &str {
        self.status.version.as_deref().unwrap_or_default()
    }

    /// Every AppPackage that it has, is moving to, or could roll back to.
    pub fn referenced_packages(&self) -> impl Iterator<Item = &str> {
        let history = self.status.history.iter().map(|past| &past.operation);
        let packages = history.chain(&self.status.operation).map(|operation| &*operation.package);
        packages.chain([self.package(), &self.spec.package])
    }

    pub fn message(&self) -> String {
        self.status.conditions.get(READY).map(|ready| ready.message.clone()).unwrap_or_default()
    }

    pub fn summary(&self) -> String {
        let version =
            self.status.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        let site = self.spec.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
        let message = Some(self.message()).filter(|message| message != "completed");
        let message = message.map(|message| format!(": {message}")).unwrap_or_default();
        format!("{}{version}{site} is {}{message}", self.application(), self.status.state)
    }

    pub fn check_allowed(&self, verb: Verb) -> Result<()> {
        if let Some(set) = self.object.label(farside_api::app_set::SET) {
            let name = self.object.name();
            let command =
                command_in(self.object.namespace(), format!("rollout status appset/{set}"));
            bail!("{name} belongs to the AppSet {set}; change that, or see `{command}`");
        }
        match refusal(self.status.state, verb) {
            Some(why) => bail!("cannot {verb} {}: {why}", self.application()),
            None => Ok(()),
        }
    }

    /// `wanted` if it succeeded; by default, the last that did, other than the one that runs.
    pub fn rollback_revision(&self, wanted: Option<u32>) -> Result<u32> {
        let history = &self.status.history;
        let running = last_good(history).filter(|_| self.status.state == AppState::Applied);
        let running = running.map(|operation| operation.revision);
        let mut good =
            history.iter().filter(|past| past.has_succeeded()).map(|past| past.operation.revision);
        let found = good.find(|number| wanted.map_or(Some(*number) != running, |to| *number == to));
        found.context(
            "there is no such earlier revision that succeeded; `farside app history` lists them",
        )
    }

    /// The merge patch of the spec that starts a new attempt, with `fields` changed.
    pub fn spec_patch(&self, fields: Value) -> Value {
        let mut patch = json!({"attempt": self.spec.attempt.wrapping_add(1), "abort": null, "force": null, "restore": null});
        farside_manifest::merge_values(&mut patch, fields);
        // An App has a package or a source, and one that names the same keeps its source.
        if self.spec.source.is_some() && patch["package"].is_string() {
            let unset = if patch["package"] == self.spec.package { "package" } else { "source" };
            patch[unset] = Value::Null;
        }
        patch
    }
}
