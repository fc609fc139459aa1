//! The helm command, for one release on one cluster.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{
    CrdPolicy, HelmReleaseSpec, Reason, ReleaseAction, ReleaseAddress, ServerSideApply,
};
use farside_api::{GoDuration, ObjectRef, Result, permanent, transient, views};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Cluster, ClusterError};
use farside_fetch::local::{disk_error, temp_dir};
use farside_manifest::{Integers, Redactor, to_flow_yaml};
use serde::Deserialize;
use serde_json::Value;

use super::chart::PackagedChart;
use super::outage::is_outage;
use super::relay::{ClusterRelay, DatabaseRelay};
use super::settings::{ActionSettings, timeout};
use super::sql::SqlStorage;
use super::{namespaces, post_render};
use crate::error::{ReconcileError, ReconcileResult, retryable, target_error};
use crate::tool::{Tool, Tools};

/// helm's own timeout is for each hook and each wait; ours bounds the whole run.
const TIMEOUTS_PER_RUN: u32 = 4;
const MARGIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) struct Helm<'a> {
    pub tools: &'a Tools,
    pub cluster: &'a Arc<Cluster>,
    pub address: &'a ReleaseAddress,
    pub spec: &'a HelmReleaseSpec,
    /// Where the records are, if not in Secrets at the site.
    pub database: Option<&'a SqlStorage>,
}

/// An install or an upgrade.
pub(super) struct ReleaseRequest<'a> {
    pub action: ReleaseAction,
    pub package: &'a PackagedChart,
    pub values: &'a Value,
    pub integers: &'a Integers,
    /// The revision that it follows.
    pub previous: Option<&'a Release>,
}

views! {
    /// The hooks in a release's record.
    struct RecordHooks { hooks: Vec<Hook> }
    struct Hook { events: Vec<String> }
}

/// One run of helm.
#[derive(Default)]
struct Command {
    tool: Tool,
    verb: &'static str,
    flags: Vec<String>,
    files: Vec<(&'static str, Vec<u8>)>,
    post_renderers: Vec<Value>,
    timeout: Duration,
}

impl Command {
    fn new(tool: Tool, verb: &'static str, timeout: Duration) -> Self {
        Self { tool, verb, timeout, ..Self::default() }
    }

    fn with(self, flag: impl ToString) -> Self {
        self.with_if(true, flag)
    }

    fn with_if(mut self, is_on: bool, flag: impl ToString) -> Self {
        self.flags.extend(is_on.then(|| flag.to_string()));
        self
    }

    fn with_chart(mut self, archive: &[u8], change: &ReleaseRequest) -> Self {
        self.files = vec![
            ("chart.tgz", archive.into()),
            ("values.json", to_flow_yaml(change.values).into()),
        ];
        self = self.with("./chart.tgz").with("--values=values.json");
        self.flags.extend(change.integers.flags());
        self
    }

    /// As in Flux, conflicts on the server are always forced, and `force` matters only off it.
    fn with_apply_mode(self, server_side: bool, force: bool) -> Self {
        self.with(format!("--server-side={server_side}"))
            .with_if(server_side, "--force-conflicts")
            .with_if(force && !server_side, "--force-replace")
    }

    fn with_wait(self, waits: bool, for_jobs: bool) -> Self {
        self.with_if(waits, "--wait=watcher").with_if(waits && for_jobs, "--wait-for-jobs")
    }
}

fn is_server_side(choice: ServerSideApply, previous: Option<&Release>) -> bool {
    choice == ServerSideApply::Enabled
        || (choice == ServerSideApply::Auto && previous.is_some_and(Release::is_server_side))
}

pub(super) fn storage_error(error: ClusterError) -> ReconcileError {
    target_error(Reason::StateError, "cannot use Helm's records", error)
}

impl Helm<'_> {
    /// Fails if helm's error is about the connection to the cluster.
    pub fn check_reachable(&self, message: &str) -> ReconcileResult<()> {
        if !is_outage(message, &self.cluster.config().cluster_url.to_string()) {
            return Ok(());
        }
        let cluster = self.cluster.name().into();
        let error = ClusterError::Unreachable { cluster, cause: message.into() };
        Err(retryable(Reason::ClusterUnreachable, error))
    }
    pub async fn latest(&self) -> ReconcileResult<Option<Release>> {
        if let Some(database) = self.database {
            return database.latest(self.address).await;
        }
        let ReleaseAddress { name, storage_namespace, .. } = self.address;
        Release::read(self.cluster, storage_namespace, name).await.map_err(storage_error)
    }

    pub async fn mark_failed(&self, release: &mut Release, message: &str) -> ReconcileResult<()> {
        match self.database {
            Some(database) => database.mark_failed(release, message).await,
            None => release.mark_failed(self.cluster, message).await.map_err(storage_error),
        }
    }

    /// An uninstall goes by the record alone, so the kept namespaces are taken out of that.
    pub async fn disown_kept_namespaces(&self, release: &mut Release) -> ReconcileResult<()> {
        let kept = namespaces::kept(self.cluster, release).await.map_err(storage_error)?;
        match self.database {
            _ if kept.is_empty() => Ok(()),
            None => release.disown(self.cluster, &kept).await.map_err(storage_error),
            Some(database) => {
                release.remove_objects(&kept).map_err(storage_error)?;
                database.mark_failed(release, "Being uninstalled").await
            }
        }
    }

    /// helm has no policy for CRDs, so they are applied here. It still says which the chart has,
    /// as that depends on the subcharts that the values turn on.
    pub async fn apply_crds(&self, change: &ReleaseRequest<'_>) -> Result<()> {
        let ActionSettings { crds, timeout, .. } = ActionSettings::new(self.spec, change.action);
        let archive = change.package.without_templates.as_ref();
        let Some(archive) = archive.filter(|_| crds != CrdPolicy::Skip) else { return Ok(()) };
        let run = Command::new(Tool::Helm, "template", timeout).with_chart(archive, change);
        let run = run.with("--include-crds").with("--dry-run=server");
        let output =
            self.run(run.with("--skip-schema-validation").with("--take-ownership")).await?;
        let manifests = farside_manifest::parse_rendered(&output)
            .map_err(|error| permanent!("its CRDs: {error}"))?;
        for manifest in manifests.iter().filter(|manifest| manifest["kind"].is_string()) {
            let name = ObjectRef::from_manifest(manifest);
            let apply = async {
                if crds == CrdPolicy::CreateReplace || self.cluster.get(&name).await?.is_none() {
                    let mut manifest = manifest.clone();
                    manifest.as_object_mut().map(|fields| fields.remove("status"));
                    self.cluster.apply("helm", &manifest).await?;
                }
                self.cluster.await_crd(manifest).await
            };
            apply.await.map_err(|error| transient!("cannot apply {name}: {error}"))?;
        }
        Ok(())
    }

    /// The record that the change would store.
    pub async fn render(&self, change: &ReleaseRequest<'_>) -> Result<Value> {
        let run = self.change(change, Tool::Helm).with("--dry-run=server").with("--output=json");
        let output = self.run(run).await?;
        serde_json::from_slice(&output).map_err(|_| transient!("helm's output is not JSON"))
    }

    /// Renders the change, spares the namespaces that it takes over, and tells whether it has hooks
    /// that run once it is healthy.
    pub async fn dry_run(&self, change: &ReleaseRequest<'_>) -> Result<bool> {
        let release = self.render(change).await?;
        if change.package.hints.namespaces {
            let rendered = Release::from_record(release.clone());
            namespaces::keep_foreign(self.cluster, self.address, &rendered).await?;
        }
        let event =
            if change.action == ReleaseAction::Install { "post-install" } else { "post-upgrade" };
        let RecordHooks { hooks } = RecordHooks::deserialize(&release).unwrap_or_default();
        Ok(hooks.iter().flat_map(|hook| &hook.events).any(|found| found == event))
    }

    /// helm itself waits for health only where hooks must follow it.
    pub async fn apply(&self, change: &ReleaseRequest<'_>, has_post_hooks: bool) -> Result<()> {
        let tool = if change.package.hints.hooks { Tool::HelmWithHooks } else { Tool::Helm };
        let settings = ActionSettings::new(self.spec, change.action);
        let waits = has_post_hooks && settings.runs_hooks && settings.waits;
        self.run(self.change(change, tool).with_wait(waits, settings.waits_for_jobs))
            .await
            .map(drop)
    }

    fn change(&self, change: &ReleaseRequest<'_>, tool: Tool) -> Command {
        let settings = ActionSettings::new(self.spec, change.action);
        let upgrade = &self.spec.upgrade;
        let is_install = change.action == ReleaseAction::Install;
        let verb = if is_install { "install" } else { "upgrade" };
        let server_side = is_server_side(settings.server_side, change.previous);
        let post_renderers = post_render::steps(self.spec);
        Command { post_renderers, ..Command::new(tool, verb, settings.timeout) }
            .with_chart(&change.package.archive, change)
            .with_apply_mode(server_side, !is_install && upgrade.force)
            .with("--skip-crds")
            .with_if(!settings.runs_hooks, "--no-hooks")
            .with_if(!settings.checks_schema, "--skip-schema-validation")
            // A server-side apply is checked by the server. helm would fetch each API group's
            // schema over the site's link, only to learn that.
            .with_if(!settings.checks_open_api || server_side, "--disable-openapi-validation")
            .with_if(settings.takes_ownership, "--take-ownership")
            .with_if(is_install && self.spec.install.create_namespace, "--create-namespace")
            .with_if(is_install && change.previous.is_some(), "--replace")
            // Without this, an upgrade to no values keeps the old ones.
            .with_if(!is_install, "--reset-values")
            .with_if(!is_install && upgrade.cleanup_on_fail, "--cleanup-on-fail")
            .with_if(!is_install, self.history_limit())
    }

    fn history_limit(&self) -> String {
        format!("--history-max={}", self.spec.max_history.unwrap_or(5))
    }

    pub async fn rollback(&self, revision: i64, previous: Option<&Release>) -> Result<()> {
        let options = &self.spec.rollback;
        let run =
            Command::new(Tool::HelmWithHooks, "rollback", timeout(self.spec, options.timeout))
                .with(revision)
                .with(self.history_limit())
                .with_apply_mode(is_server_side(options.server_side_apply, previous), options.force)
                .with_wait(!options.disable_wait, !options.disable_wait_for_jobs)
                .with_if(options.disable_hooks, "--no-hooks")
                .with_if(options.cleanup_on_fail, "--cleanup-on-fail");
        self.run(run).await.map(drop)
    }

    pub async fn uninstall(&self) -> Result<()> {
        let options = &self.spec.uninstall;
        let run =
            Command::new(Tool::HelmWithHooks, "uninstall", timeout(self.spec, options.timeout))
                .with("--ignore-not-found")
                .with(format!("--cascade={:?}", options.deletion_propagation).to_lowercase())
                .with_wait(!options.disable_wait, false)
                .with_if(options.disable_hooks, "--no-hooks")
                .with_if(options.keep_history, "--keep-history");
        self.run(run).await.map(drop)
    }

    pub async fn test(&self) -> Result<()> {
        let mut run =
            Command::new(Tool::HelmWithHooks, "test", timeout(self.spec, self.spec.test.timeout));
        for filter in &self.spec.test.filters {
            let not = if filter.exclude { "!" } else { "" };
            run = run.with(format!("--filter={not}name={}", filter.name));
        }
        self.run(run).await.map(drop)
    }

    async fn run(&self, mut run: Command) -> Result<Vec<u8>> {
        // The permit comes first, so that a long queue holds no ports and no copies of charts.
        let permit = self.tools.acquire(run.tool).await;
        let folder = temp_dir(&self.tools.scratch)?;
        let relay = ClusterRelay::start(self.cluster, self.address.clone()).await?;
        let mut database_relay = None;
        let mut redactor = Redactor::default();
        let mut settings = Vec::new();
        if let Some(database) = self.database {
            let relay = database_relay.insert(DatabaseRelay::start(database.server.clone()).await?);
            settings.extend(database.helm_env(relay.address));
            redactor.add_secret(&database.password.as_str().into());
        }
        run.files.push(("kubeconfig", relay.kubeconfig().to_string().into()));
        for (name, content) in &run.files {
            std::fs::write(folder.path().join(name), content).map_err(disk_error)?;
        }
        if !run.post_renderers.is_empty() {
            post_render::install(folder.path(), &self.tools.kustomize, &run.post_renderers)
                .map_err(disk_error)?;
            run = run.with(format!("--post-renderer={}", post_render::PLUGIN));
        }
        let mut arguments = vec![
            run.verb.into(),
            self.address.name.clone(),
            "--kubeconfig=kubeconfig".into(),
            format!("--namespace={}", self.address.namespace),
            format!("--timeout={}", GoDuration(run.timeout)),
        ];
        arguments.extend(run.flags);
        let limit = run.timeout * TIMEOUTS_PER_RUN + MARGIN;
        let outcome = permit.run(folder.path(), &arguments, &settings, limit).await;
        let renderer_error = post_render::read_error(folder.path());
        // helm leaves a cache of many files, and the next chart need not wait for those to go.
        tokio::task::spawn_blocking(move || drop(folder));
        outcome.map_err(|error| {
            renderer_error.unwrap_or(error).map_message(|message| {
                let message = message.trim_start_matches("INSTALLATION FAILED: ");
                let message = relay.restore_address(message.trim_start_matches("UPGRADE FAILED: "));
                let explained = database_relay.and_then(|relay| relay.explain(&message));
                redactor.redact(&explained.unwrap_or(message))
            })
        })
    }
}
