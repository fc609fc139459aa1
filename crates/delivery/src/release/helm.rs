//! The helm command, for one release on one cluster.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use farside_api::flux::{
    HelmReleaseSpec, Reason, ReleaseAction, ReleaseAddress, ServerSideApply, WaitStrategyName,
};
use farside_api::{GoDuration, Result, kinds, sha256_hex, transient};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Cluster, ClusterError};
use farside_fetch::local::{disk_error, temp_dir};
use farside_manifest::{Integers, Redactor, to_flow_yaml};
use serde_json::{Value, json};

use super::chart::{ChartHints, PackagedChart};
use super::outage::is_outage;
use super::post_render;
use super::relay::{ClusterRelay, DatabaseRelay, RenderReads, Route};
use super::settings::{ActionSettings, timeout};
use super::sql::SqlStorage;
use crate::error::{ReconcileResult, retryable};
use crate::managed_fields::take_over;
use crate::tool::{Tool, Tools};
use crate::wait::exceeded_deadline;

/// The same field manager as Flux's, so that either can take over from the other.
pub(super) const MANAGER: &str = "helm-controller";
/// helm's own timeout is for each hook and each wait; ours bounds the whole run.
const TIMEOUTS_PER_RUN: u32 = 4;
const MARGIN: Duration = Duration::from_secs(60);
const LARGE_CHART_BYTES: usize = 256 << 10;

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

impl ReleaseRequest<'_> {
    pub fn hints(&self) -> ChartHints {
        self.package.hints.with_values(self.values)
    }
}

/// One run of helm.
#[derive(Default)]
struct Command {
    tool: Tool,
    verb: &'static str,
    flags: Vec<String>,
    files: Vec<(&'static str, Bytes)>,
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

    fn with_chart(mut self, archive: &Bytes, change: &ReleaseRequest) -> Self {
        if self.tool != Tool::HelmWithHooks && archive.len() > LARGE_CHART_BYTES {
            self.tool = Tool::HelmWithLargeChart;
        }
        self.files = vec![
            ("chart.tgz", archive.clone()),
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

    fn with_wait(self, strategy: WaitStrategyName, waits: bool, for_jobs: bool) -> Self {
        let flag = match strategy {
            WaitStrategyName::Poller => "--wait=watcher",
            WaitStrategyName::Legacy => "--wait=legacy",
        };
        self.with_if(waits, flag).with_if(waits && for_jobs, "--wait-for-jobs")
    }
}

pub(super) fn is_server_side(choice: ServerSideApply, previous: Option<&Release>) -> bool {
    choice == ServerSideApply::Enabled
        || (choice == ServerSideApply::Auto && previous.is_some_and(Release::is_server_side))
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

    /// Takes over the fields of a revision that the helm command applied, or that was not applied on
    /// the server, ahead of a server-side apply. Otherwise those that the chart drops would stay.
    pub async fn take_over_fields(&self, release: &Release) -> Result<(), ClusterError> {
        for name in release.objects()? {
            // A conflict means that it has just changed, as a workload's status often does.
            while let Some(live) = self.cluster.get(&name).await?
                && let Err(error) =
                    take_over(self.cluster, &live, MANAGER, |name| name == "helm").await
            {
                if !error.is_conflict() {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// The files in `crds/` of the chart, and of those subcharts that the values turn on.
    pub async fn render_crds(
        &self,
        archive: &Bytes,
        change: &ReleaseRequest<'_>,
    ) -> Result<String> {
        let timeout = ActionSettings::new(self.spec, change.action).timeout;
        let run = Command::new(Tool::Helm, "template", timeout).with_chart(archive, change);
        let run = run
            .with("--include-crds")
            .with("--dry-run=server")
            .with("--disable-openapi-validation");
        let output =
            self.run(run.with("--skip-schema-validation").with("--take-ownership")).await?;
        String::from_utf8(output).map_err(|_| transient!("helm's output is not text"))
    }

    /// The revision that the change would store. helm only reads the cluster for this.
    pub async fn render(&self, change: &ReleaseRequest<'_>) -> Result<Release> {
        let settings = ActionSettings::new(self.spec, change.action);
        let reads = RenderReads::new(self.cluster.clone(), change, settings.takes_ownership);
        let render = async {
            let has_answers = reads.prefetch(&self.tools.discovery).await?;
            let reads_schemas =
                settings.checks_open_api && !is_server_side(settings.server_side, change.previous);
            let is_local = has_answers && !reads_schemas && self.database.is_none();
            let run = self.change(change, if is_local { Tool::HelmRender } else { Tool::Helm });
            let run = run.with("--dry-run=server").with("--output=json");
            let output = self.run_with(run, Route::Render(reads.clone())).await?;
            reads.record_discovery(&self.tools.discovery);
            Ok(Bytes::from(output))
        };
        let output = match self.shared_render_key(change) {
            Some(key) => self.tools.renders.get_or_render(key, &reads, render).await?,
            None => render.await?,
        };
        let record = serde_json::from_slice(&output);
        let record = record.ok().filter(|record: &Value| record["info"].is_object());
        let mut release =
            Release::from_record(record.ok_or(transient!("helm's output is not JSON"))?);
        release.follow(change.previous, change.action == ReleaseAction::Upgrade);
        Ok(release)
    }

    /// A digest of all that helm is given, if that could be the same for another site.
    fn shared_render_key(&self, change: &ReleaseRequest<'_>) -> Option<String> {
        let is_shareable = self.spec.kube_config.is_some()
            && self.database.is_none()
            && !change.hints().is_unrepeatable;
        is_shareable.then(|| {
            let Command { verb, flags, post_renderers, .. } = self.change(change, Tool::Helm);
            let ReleaseAddress { name, namespace, .. } = self.address;
            let previous = change.previous.map(|last| (last.version(), last.manifest_text()));
            let chart = (&change.package.digest, change.values, previous);
            let input =
                json!([self.tools.tenant, name, namespace, verb, flags, post_renderers, chart]);
            sha256_hex(input.to_string().as_bytes())
        })
    }

    /// A client-side apply is helm's own three-way merge. helm waits for health only where hooks
    /// must follow.
    pub async fn apply_client_side(&self, change: &ReleaseRequest<'_>, waits: bool) -> Result<()> {
        let has_hooks = change.hints().has_hooks;
        let run = self.change(change, if has_hooks { Tool::HelmWithHooks } else { Tool::Helm });
        let for_jobs = ActionSettings::new(self.spec, change.action).waits_for_jobs;
        self.run(run.with_wait(self.spec.wait_strategy.name, waits, for_jobs)).await.map(drop)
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
        format!("--history-max={}", self.max_history())
    }

    pub async fn rollback(&self, revision: i64, previous: Option<&Release>) -> Result<()> {
        let options = &self.spec.rollback;
        let mut strategy = self.spec.wait_strategy.name;
        // helm's watcher would take the failed revision's deadline for a failure of the rollback.
        let objects = previous.map(Release::objects).transpose()?;
        for name in objects.iter().flatten().filter(|name| name.kind.is(&kinds::DEPLOYMENT)) {
            if matches!(self.cluster.get(name).await, Ok(Some(live)) if exceeded_deadline(&live).is_some())
            {
                strategy = WaitStrategyName::Legacy;
            }
        }
        let run =
            Command::new(Tool::HelmWithHooks, "rollback", timeout(self.spec, options.timeout))
                .with(revision)
                .with(self.history_limit())
                .with_apply_mode(is_server_side(options.server_side_apply, previous), options.force)
                .with_wait(strategy, !options.disable_wait, !options.disable_wait_for_jobs)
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
                .with_wait(self.spec.wait_strategy.name, !options.disable_wait, false)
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

    async fn run(&self, run: Command) -> Result<Vec<u8>> {
        self.run_with(run, Route::Forward(self.address.clone())).await
    }

    async fn run_with(&self, mut run: Command, route: Route) -> Result<Vec<u8>> {
        // The permit comes first, so that a long queue holds no ports and no copies of charts.
        let permit = self.tools.acquire(run.tool).await;
        let folder = temp_dir(&self.tools.scratch)?;
        let relay = ClusterRelay::start(self.cluster, route).await?;
        let mut database_relay = None;
        let mut redactor = Redactor::default();
        // helm would write a file for each API group, which no later run reads.
        let mut settings = vec![("KUBECACHEDIR", "/dev/null".to_owned())];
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
