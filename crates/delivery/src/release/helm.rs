//! The helm command, for one release on one cluster.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{HelmReleaseSpec, Reason, ReleaseAction, ReleaseAddress};
use farside_api::{GoDuration, kinds};
use farside_cluster::Cluster;
use farside_cluster::helm_storage::{RECENT_RECORDS, Release};
use serde_json::{Value, json};

use super::chart::Package;
use super::storage_relay::StorageRelay;
use crate::halt::Halt;
use crate::tool::{Tool, Tools, disk_error};

/// helm's own timeout is for each hook and each wait; ours is a net under all of them.
const TIMEOUTS_PER_RUN: u32 = 4;
const MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Helm<'a> {
    pub tools: &'a Tools,
    pub cluster: &'a Arc<Cluster>,
    pub address: &'a ReleaseAddress,
    pub spec: &'a HelmReleaseSpec,
}

/// An install or an upgrade.
pub(super) struct Change<'a> {
    pub action: ReleaseAction,
    pub package: &'a Package,
    pub values: &'a Value,
    /// The revision that it follows.
    pub over: Option<&'a Release>,
}

/// What the spec says about one kind of action.
pub(super) struct Settings {
    pub timeout: Duration,
    pub waits: bool,
    pub checks_schema: bool,
}

impl Settings {
    /// With no action, those of a rollback or an uninstall.
    pub fn of(spec: &HelmReleaseSpec, action: Option<ReleaseAction>) -> Self {
        let (install, upgrade) = (&spec.install, &spec.upgrade);
        let (timeout, no_wait, no_schema) = match action {
            Some(ReleaseAction::Install) => {
                (install.timeout, install.disable_wait, install.disable_schema_validation)
            }
            Some(ReleaseAction::Upgrade) => {
                (upgrade.timeout, upgrade.disable_wait, upgrade.disable_schema_validation)
            }
            None => (None, true, true),
        };
        let timeout =
            timeout.or(spec.timeout).map_or(Duration::from_secs(300), |timeout| timeout.0);
        Self { timeout, waits: !no_wait, checks_schema: !no_schema }
    }
}

impl Helm<'_> {
    /// The newest revision, read from the server: a watch may not have seen what helm just did.
    pub async fn latest(&self) -> Result<Option<Release>, Halt> {
        let ReleaseAddress { name, storage_namespace, .. } = self.address;
        let records = self
            .cluster
            .list(&kinds::SECRET, storage_namespace, &format!("{RECENT_RECORDS},name={name}"))
            .await;
        let latest = records.and_then(|records| Release::latest(&records, name));
        latest.map_err(|error| {
            Halt::at_target(Reason::StateError, "cannot read Helm's records", &error)
        })
    }

    /// Renders the change, and tells whether it has hooks that run once it is healthy.
    pub async fn rehearse(&self, change: &Change<'_>) -> Result<bool, String> {
        let output =
            self.change(change, Tool::Helm, &["--dry-run=server", "--output=json"]).await?;
        let release: Value =
            serde_json::from_slice(&output).map_err(|_| "helm's output is not JSON")?;
        let event =
            if change.action == ReleaseAction::Install { "post-install" } else { "post-upgrade" };
        let hooks = release["hooks"].as_array().into_iter().flatten();
        Ok(hooks
            .flat_map(|hook| hook["events"].as_array().into_iter().flatten())
            .any(|found| found == event))
    }

    /// helm itself waits for health only where hooks must follow it.
    pub async fn apply(&self, change: &Change<'_>, has_post_hooks: bool) -> Result<(), String> {
        let tool = if change.package.mentions.hooks { Tool::HelmWithHooks } else { Tool::Helm };
        let waits = has_post_hooks && Settings::of(self.spec, Some(change.action)).waits;
        self.change(change, tool, if waits { &["--wait=watcher", "--wait-for-jobs"] } else { &[] })
            .await
            .map(drop)
    }

    async fn change(
        &self,
        change: &Change<'_>,
        tool: Tool,
        extra: &[&str],
    ) -> Result<Vec<u8>, String> {
        let settings = Settings::of(self.spec, Some(change.action));
        let mut flags: Vec<String> = extra.iter().map(|flag| (*flag).into()).collect();
        let mut flag = |flag: &str, is_on: bool| flags.extend(is_on.then(|| flag.into()));
        let is_install = change.action == ReleaseAction::Install;
        flag("--values=values.json", true);
        flag("--skip-schema-validation", !settings.checks_schema);
        flag("--force-conflicts", is_install || change.over.is_some_and(Release::is_server_side));
        flag("--create-namespace", is_install && self.spec.install.create_namespace);
        flag("--replace", is_install && change.over.is_some());
        // Without this, an upgrade to no values keeps the old ones.
        flag("--reset-values", !is_install);
        flag(&self.history_limit(), !is_install);
        let values = change.values.to_string();
        let files =
            [("chart.tgz", change.package.archive.as_slice()), ("values.json", values.as_bytes())];
        let verb = if is_install { "install" } else { "upgrade" };
        self.run(tool, [verb, "./chart.tgz"], flags, &files, settings.timeout).await
    }

    fn history_limit(&self) -> String {
        format!("--history-max={}", self.spec.max_history.unwrap_or(5))
    }

    pub async fn rollback(&self, revision: i64, over: Option<&Release>) -> Result<(), String> {
        let mut flags = vec![self.history_limit()];
        if over.is_some_and(Release::is_server_side) {
            flags.extend(["--server-side=true".into(), "--force-conflicts".into()]);
        }
        let timeout = Settings::of(self.spec, None).timeout;
        self.run(Tool::HelmWithHooks, ["rollback", &revision.to_string()], flags, &[], timeout)
            .await
            .map(drop)
    }

    pub async fn uninstall(&self) -> Result<(), String> {
        let timeout = Settings::of(self.spec, None).timeout;
        self.run(Tool::HelmWithHooks, ["uninstall", "--ignore-not-found"], Vec::new(), &[], timeout)
            .await
            .map(drop)
    }

    async fn run(
        &self,
        tool: Tool,
        [verb, operand]: [&str; 2],
        flags: Vec<String>,
        files: &[(&str, &[u8])],
        timeout: Duration,
    ) -> Result<Vec<u8>, String> {
        let (folder, mut kubeconfig) = (self.tools.folder()?, self.cluster.kubeconfig());
        let mut relay = None;
        if self.address.storage_namespace != self.address.namespace {
            let started = StorageRelay::start(self.cluster.clone(), self.address.clone()).await;
            let url =
                &relay.insert(started.map_err(|e| format!("cannot listen on loopback: {e}"))?).url;
            kubeconfig["clusters"][0]["cluster"] = json!({"server": url});
            kubeconfig["users"][0]["user"] = json!({});
        }
        for (name, content) in
            files.iter().chain([&("kubeconfig", kubeconfig.to_string().as_bytes())])
        {
            std::fs::write(folder.path().join(name), content).map_err(disk_error)?;
        }
        let mut arguments = vec![
            verb.into(),
            self.address.name.clone(),
            operand.into(),
            "--kubeconfig=kubeconfig".into(),
        ];
        arguments.extend([
            format!("--namespace={}", self.address.namespace),
            format!("--timeout={}", GoDuration(timeout)),
        ]);
        arguments.extend(flags);
        let outcome = self
            .tools
            .run(tool, folder.path(), &arguments, timeout * TIMEOUTS_PER_RUN + MARGIN)
            .await;
        outcome.map_err(|complaint| {
            let complaint = complaint
                .trim_start_matches("INSTALLATION FAILED: ")
                .trim_start_matches("UPGRADE FAILED: ");
            relay.map_or_else(|| complaint.into(), |relay| complaint.replace(&relay.url, ""))
        })
    }
}
