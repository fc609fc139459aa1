//! The helm command, for one release on one cluster.

use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{
    CrdPolicy, HelmReleaseSpec, Reason, ReleaseAction, ReleaseAddress, ServerSide,
};
use farside_api::{GoDuration, ObjectRef};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::{Integers, to_flow_yaml};
use serde_json::Value;

use super::chart::Package;
use super::outage::is_outage;
use super::post_render;
use super::relay::{ClusterRelay, DatabaseRelay};
use super::settings::{Settings, timeout};
use super::sql::Database;
use crate::halt::Halt;
use crate::tool::{Tool, Tools, disk_error};
use farside_manifest::Secrets;

/// helm's own timeout is for each hook and each wait; ours is a net under all of them.
const TIMEOUTS_PER_RUN: u32 = 4;
const MARGIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) struct Helm<'a> {
    pub tools: &'a Tools,
    pub cluster: &'a Arc<Cluster>,
    pub address: &'a ReleaseAddress,
    pub spec: &'a HelmReleaseSpec,
    /// Where the records are, if not in Secrets at the site.
    pub database: Option<&'a Database>,
}

/// An install or an upgrade.
pub(super) struct Change<'a> {
    pub action: ReleaseAction,
    pub package: &'a Package,
    pub values: &'a Value,
    pub integers: &'a Integers,
    /// The revision that it follows.
    pub over: Option<&'a Release>,
}

/// One run of helm.
struct Run<'a> {
    tool: Tool,
    verb: &'a str,
    flags: Vec<String>,
    files: Vec<(&'a str, Vec<u8>)>,
    post_renderers: Vec<Value>,
    timeout: Duration,
}

impl<'a> Run<'a> {
    fn new(tool: Tool, verb: &'a str, timeout: Duration) -> Self {
        Self {
            tool,
            verb,
            flags: Vec::new(),
            files: Vec::new(),
            post_renderers: Vec::new(),
            timeout,
        }
    }

    fn with(self, flag: impl ToString) -> Self {
        self.with_if(true, flag)
    }

    fn with_if(mut self, is_on: bool, flag: impl ToString) -> Self {
        self.flags.extend(is_on.then(|| flag.to_string()));
        self
    }

    fn with_chart(mut self, archive: &[u8], change: &Change) -> Self {
        self.files = vec![
            ("chart.tgz", archive.into()),
            ("values.json", to_flow_yaml(change.values).into()),
        ];
        self = self.with("./chart.tgz").with("--values=values.json");
        self.flags.extend(change.integers.flags());
        self
    }

    /// As in Flux, conflicts on the server are always forced, and `force` matters only off it.
    fn applying(self, choice: ServerSide, over: Option<&Release>, force: bool) -> Self {
        let on_server = is_on_server(choice, over);
        self.with(format!("--server-side={on_server}"))
            .with_if(on_server, "--force-conflicts")
            .with_if(force && !on_server, "--force-replace")
    }

    fn waiting(self, waits: bool, for_jobs: bool) -> Self {
        self.with_if(waits, "--wait=watcher").with_if(waits && for_jobs, "--wait-for-jobs")
    }
}

fn is_on_server(choice: ServerSide, over: Option<&Release>) -> bool {
    choice == ServerSide::Enabled
        || (choice == ServerSide::Auto && over.is_some_and(Release::is_server_side))
}

pub(super) fn storage_error(error: ClusterError) -> Halt {
    Halt::at_target(Reason::StateError, "cannot use Helm's records", &error)
}

impl Helm<'_> {
    /// Fails if helm's complaint is about the way to the cluster.
    pub fn rule_out_outage(&self, complaint: &str) -> Result<(), Halt> {
        if !is_outage(complaint, &self.cluster.config().cluster_url.to_string()) {
            return Ok(());
        }
        let (cluster, cause) = (self.cluster.name().into(), complaint.into());
        Err(Halt::failed(Reason::ClusterUnreachable, ClusterError::Unreachable { cluster, cause }))
    }
    pub async fn latest(&self) -> Result<Option<Release>, Halt> {
        if let Some(database) = self.database {
            return database.latest(self.address).await;
        }
        let ReleaseAddress { name, storage_namespace, .. } = self.address;
        Release::read(self.cluster, storage_namespace, name).await.map_err(storage_error)
    }

    pub async fn mark_failed(&self, release: &mut Release, why: &str) -> Result<(), Halt> {
        match self.database {
            Some(database) => database.mark_failed(release, why).await,
            None => release.mark_failed(self.cluster, why).await.map_err(storage_error),
        }
    }

    /// helm has no policy for CRDs, so they are applied here. It still says which the chart has,
    /// as that depends on the subcharts that the values turn on.
    pub async fn apply_crds(&self, change: &Change<'_>) -> Result<(), String> {
        let Settings { crds: policy, timeout, .. } = Settings::of(self.spec, change.action);
        let Some(archive) =
            change.package.without_templates.as_ref().filter(|_| policy != CrdPolicy::Skip)
        else {
            return Ok(());
        };
        let run = Run::new(Tool::Helm, "template", timeout).with_chart(archive, change);
        let output = self
            .run(
                run.with("--include-crds")
                    .with("--dry-run=server")
                    .with("--skip-schema-validation")
                    .with("--take-ownership"),
            )
            .await?;
        let manifests = farside_manifest::parse_rendered(&output)
            .map_err(|error| format!("its CRDs: {error}"))?;
        for manifest in manifests.iter().filter(|manifest| manifest["kind"].is_string()) {
            let name = ObjectRef::of_manifest(manifest);
            let apply = async {
                if policy == CrdPolicy::CreateReplace || self.cluster.get(&name).await?.is_none() {
                    let mut manifest = manifest.clone();
                    manifest.as_object_mut().map(|fields| fields.remove("status"));
                    self.cluster.apply("helm", &manifest).await?;
                }
                self.cluster.await_crd(manifest).await
            };
            apply.await.map_err(|error| format!("cannot apply {name}: {error}"))?;
        }
        Ok(())
    }

    /// The record that the change would store.
    pub async fn render(&self, change: &Change<'_>) -> Result<Value, String> {
        let output = self
            .run(self.change(change, Tool::Helm).with("--dry-run=server").with("--output=json"))
            .await?;
        serde_json::from_slice(&output).map_err(|_| "helm's output is not JSON".into())
    }

    /// Renders the change, spares the namespaces that it takes over, and tells whether it has hooks
    /// that run once it is healthy.
    pub async fn rehearse(&self, change: &Change<'_>) -> Result<bool, String> {
        let release = self.render(change).await?;
        if change.package.mentions.namespaces {
            let rendered = Release::of_record(release.clone());
            self.keep_foreign_namespaces(&rendered).await.map_err(|error| error.to_string())?;
        }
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
        let settings = Settings::of(self.spec, change.action);
        let waits = has_post_hooks && settings.runs_hooks && settings.waits;
        self.run(self.change(change, tool).waiting(waits, settings.waits_for_jobs)).await.map(drop)
    }

    fn change(&self, change: &Change<'_>, tool: Tool) -> Run<'static> {
        let (settings, upgrade) = (Settings::of(self.spec, change.action), &self.spec.upgrade);
        let is_install = change.action == ReleaseAction::Install;
        let run = Run::new(tool, if is_install { "install" } else { "upgrade" }, settings.timeout);
        Run { post_renderers: post_render::steps(self.spec), ..run }
            .with_chart(&change.package.archive, change)
            .applying(settings.server_side, change.over, !is_install && upgrade.force)
            .with("--skip-crds")
            .with_if(!settings.runs_hooks, "--no-hooks")
            .with_if(!settings.checks_schema, "--skip-schema-validation")
            // A server-side apply is checked by the server. helm would fetch each API group's
            // schema over the site's link, only to learn that.
            .with_if(
                !settings.checks_open_api || is_on_server(settings.server_side, change.over),
                "--disable-openapi-validation",
            )
            .with_if(settings.takes_ownership, "--take-ownership")
            .with_if(is_install && self.spec.install.create_namespace, "--create-namespace")
            .with_if(is_install && change.over.is_some(), "--replace")
            // Without this, an upgrade to no values keeps the old ones.
            .with_if(!is_install, "--reset-values")
            .with_if(!is_install && upgrade.cleanup_on_fail, "--cleanup-on-fail")
            .with_if(!is_install, self.history_limit())
    }

    fn history_limit(&self) -> String {
        format!("--history-max={}", self.spec.max_history.unwrap_or(5))
    }

    pub async fn rollback(&self, revision: i64, over: Option<&Release>) -> Result<(), String> {
        let own = &self.spec.rollback;
        let run = Run::new(Tool::HelmWithHooks, "rollback", timeout(self.spec, own.timeout))
            .with(revision)
            .with(self.history_limit())
            .applying(own.server_side_apply, over, own.force)
            .waiting(!own.disable_wait, !own.disable_wait_for_jobs)
            .with_if(own.disable_hooks, "--no-hooks")
            .with_if(own.cleanup_on_fail, "--cleanup-on-fail");
        self.run(run).await.map(drop)
    }

    pub async fn uninstall(&self) -> Result<(), String> {
        let own = &self.spec.uninstall;
        let run = Run::new(Tool::HelmWithHooks, "uninstall", timeout(self.spec, own.timeout))
            .with("--ignore-not-found")
            .with(format!("--cascade={:?}", own.deletion_propagation).to_lowercase())
            .waiting(!own.disable_wait, false)
            .with_if(own.disable_hooks, "--no-hooks")
            .with_if(own.keep_history, "--keep-history");
        self.run(run).await.map(drop)
    }

    pub async fn test(&self) -> Result<(), String> {
        let mut run =
            Run::new(Tool::HelmWithHooks, "test", timeout(self.spec, self.spec.test.timeout));
        for filter in &self.spec.test.filters {
            run = run.with(format!(
                "--filter={}name={}",
                if filter.exclude { "!" } else { "" },
                filter.name
            ));
        }
        self.run(run).await.map(drop)
    }

    async fn run(&self, mut run: Run<'_>) -> Result<Vec<u8>, String> {
        // The turn comes first, so that a long queue holds no ports and no copies of charts.
        let (turn, folder) = (self.tools.turn(run.tool).await, self.tools.folder()?);
        let relay = ClusterRelay::start(self.cluster, self.address.clone()).await?;
        let (mut to_database, mut hidden, mut settings) = (None, Secrets::default(), Vec::new());
        if let Some(database) = self.database {
            let relay = to_database.insert(DatabaseRelay::start(database.server.clone()).await?);
            settings.extend(database.helm_settings(relay.address));
            hidden.note(&database.password.as_str().into());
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
        let mut arguments =
            vec![run.verb.into(), self.address.name.clone(), "--kubeconfig=kubeconfig".into()];
        arguments.extend([
            format!("--namespace={}", self.address.namespace),
            format!("--timeout={}", GoDuration(run.timeout)),
        ]);
        arguments.extend(run.flags);
        let limit = run.timeout * TIMEOUTS_PER_RUN + MARGIN;
        let outcome = turn.run(folder.path(), &arguments, &settings, limit).await;
        let of_renderer = post_render::complaint(folder.path());
        // helm leaves a cache of many files, and the next chart need not wait for those to go.
        tokio::task::spawn_blocking(move || drop(folder));
        outcome.map_err(|complaint| {
            let complaint = of_renderer.unwrap_or(complaint);
            let complaint = complaint
                .trim_start_matches("INSTALLATION FAILED: ")
                .trim_start_matches("UPGRADE FAILED: ");
            let complaint = relay.readdressed(complaint);
            hidden.redact(&to_database.and_then(|own| own.explain(&complaint)).unwrap_or(complaint))
        })
    }
}
