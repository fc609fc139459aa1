//! HelmRelease: resolves the chart and values, and releases when they change or the interval is up.

mod action_status;
mod apply;
mod atomic_release;
mod chart;
mod crds;
mod debounce;
mod drift;
mod failed_revision;
mod helm;
mod history;
mod namespaces;
mod outage;
mod ownership;
mod plan;
mod post_render;
mod preview;
mod relay;
mod renderer_digests;
mod settings;
mod shared_renders;
mod sql;
mod storage;
mod values;

use std::time::Duration;

use farside_api::flux::{
    FORCE_AT, HelmReleaseSpec, HelmReleaseStatus, REQUESTED_AT, RESET_AT, Reason, ReleaseAddress,
    ReleaseState, non_empty,
};
use farside_api::{Kind, kinds};
use farside_cluster::helm_storage::record_name;
use tokio::time::Instant;

use self::atomic_release::{AtomicRelease, PendingRevision};
pub(crate) use self::chart::PackagedChart;
use self::chart::{CachedResolution, ResolvedChart};
use self::drift::DriftDetector;
use self::helm::Helm;
pub use self::post_render::post_render;
pub use self::preview::preview;
pub(crate) use self::relay::DiscoveryReads;
use self::renderer_digests::RendererDigests;
use self::settings::retry_interval;
pub(crate) use self::shared_renders::SharedRenders;
use self::sql::SqlStorage;
use self::values::Values;
use crate::controller::FluxReconciler;
use crate::dependencies;
use crate::error::{Outcome, ReconcileResult, invalid_spec, retryable};
use crate::target::DeliveryLocation;

type Context<'a> = crate::context::Context<'a, HelmReleaseStatus>;

#[derive(Default)]
pub(crate) struct HelmReleaseReconciler {
    chart: Option<CachedResolution>,
    pending: Option<PendingRevision>,
    /// The change that is waiting to be complete, and since when.
    change: Option<(String, Instant)>,
}

impl FluxReconciler for HelmReleaseReconciler {
    type Spec = HelmReleaseSpec;
    type Status = HelmReleaseStatus;
    const KIND: Kind = kinds::HELM_RELEASE;
    const HAS_FINALIZER: bool = true;

    fn interval(spec: &Self::Spec) -> Duration {
        let interval = spec.interval.map_or(Duration::from_secs(600), |interval| interval.0);
        let chart_interval = spec.chart.as_ref().and_then(|chart| chart.spec.interval);
        let chart_interval = chart_interval.filter(|interval| !interval.0.is_zero());
        chart_interval.map_or(interval, |chart| chart.0.min(interval))
    }

    fn retry_interval(spec: &Self::Spec) -> Option<Duration> {
        [spec.install.strategy, spec.upgrade.strategy].into_iter().filter_map(retry_interval).min()
    }

    async fn reconcile(&mut self, ctx: &mut Context<'_>, spec: &Self::Spec) -> ReconcileResult {
        let address = spec.address(&ctx.object.object_ref());
        check_names(&address)?;
        ctx.health_rules()?;
        let drift = DriftDetector::new(&spec.drift_detection)
            .map_err(|error| invalid_spec(error.context("spec.driftDetection.ignore")))?;
        let database = SqlStorage::from_annotation(ctx).await?;
        if database.is_some()
            && non_empty(&spec.storage_namespace)
                .is_some_and(|namespace| namespace != address.namespace)
        {
            let message = "in a database, records lie under the release's own namespace; remove spec.storageNamespace";
            return Err(invalid_spec(message));
        }
        // Large steps are boxed, so that a release which waits for a permit takes little memory.
        let chart = ResolvedChart::resolve(ctx, spec, Self::interval(spec), &mut self.chart);
        let chart = Box::pin(chart).await?;
        let values = Values::load(ctx, spec).await?;
        let secret_version = database.as_ref().map(|database| &database.secret_version);
        let attempt = Attempt {
            generation: Some(ctx.object.generation()),
            revision: Some(chart.version.clone()),
            config_digest: Some(values.digest()),
        };
        let is_due = ctx.start_if_due((&attempt, secret_version));
        if is_due {
            self.pending = None;
            if database.is_some() {
                sql::check_name_is_unique(ctx, &address).await?;
            }
            let is_change = attempt != Attempt::from_status(&ctx.status);
            if is_change && !ctx.status.history.is_empty() {
                debounce::wait(ctx, spec, format!("{attempt:?}"), &mut self.change).await?;
            }
            dependencies::check(ctx, is_change, |_| None).await?;
        } else if self.pending.is_none() {
            return Ok(Outcome::Idle);
        }
        let site = &ctx.target_cluster(Reason::RESTClientError).await?;
        let tools = &ctx.tools();
        let database = database.as_ref();
        let helm = Helm { tools, cluster: site.cluster(), address: &address, spec, database };
        let mut is_forced = false;
        let mut permit = None;
        if is_due {
            Box::pin(clean_up_old_cluster(ctx, &helm)).await?;
            if let Some(old) = ctx.status.address().filter(|old| *old != address) {
                Box::pin(uninstall(ctx, &Helm { address: &old, ..helm })).await?;
            }
            // Taken before Helm's record is read, as a long queue would hold every record.
            if attempt.needs_revision(&Attempt::from_status(&ctx.status)) {
                permit = Some(tools.start_revision(false).await);
            }
            is_forced = record_attempt(ctx, attempt, &values);
            RendererDigests::migrate(&ctx.object, spec, &mut ctx.status);
            ctx.status.storage_namespace = Some(address.storage_namespace.clone());
        }

        let release =
            AtomicRelease { ctx, helm, site, chart: &chart, values: &values, drift, is_forced };
        Box::pin(release.run(&mut self.pending, permit)).await
    }

    async fn finalize(ctx: &mut Context<'_>, spec: &Self::Spec) -> ReconcileResult {
        let Some(address) = ctx.status.address() else { return Ok(Outcome::Done) };
        let Some(site) = ctx.cluster_for_deletion().await? else { return Ok(Outcome::Done) };
        let database = SqlStorage::from_annotation(ctx).await?;
        if !ctx.start_if_due("finalize") {
            return Ok(Outcome::Idle);
        }
        let tools = &ctx.tools();
        let database = database.as_ref();
        let helm = Helm { tools, cluster: site.cluster(), address: &address, spec, database };
        uninstall(ctx, &helm).await?;
        Ok(Outcome::Done)
    }
}

async fn uninstall(ctx: &mut Context<'_>, helm: &Helm<'_>) -> ReconcileResult<()> {
    let name = &helm.address.name;
    let is_kept = |state| state == ReleaseState::Uninstalled && helm.spec.uninstall.keep_history;
    if let Some(mut latest) = helm.latest().await?.filter(|latest| !is_kept(latest.state())) {
        helm.disown_kept_namespaces(&mut latest).await?;
        if let Err(error) = helm.uninstall().await {
            helm.check_reachable(error.message())?;
            let message = format!("cannot uninstall {name}: {error}");
            return Err(retryable(Reason::UninstallFailed, message));
        }
        history::record_uninstall(ctx, helm.address);
    }
    ctx.status.history.clear();
    Ok(())
}

/// After a change of `kubeConfig`, uninstalls the release from the cluster that it was on.
async fn clean_up_old_cluster(ctx: &mut Context<'_>, helm: &Helm<'_>) -> ReconcileResult<()> {
    if let Some(address) = ctx.status.address() {
        let history = &ctx.status.history;
        let revision = history.iter().find(|entry| !entry.status.is_pending()).or(history.first());
        let record = revision.map(|revision| record_name(&address.storage_namespace, revision));
        let objects = match helm.database {
            Some(_) => ctx.status.inventory.clone().unwrap_or_default().objects(),
            None => Vec::from_iter(record),
        };
        match ctx.locate_delivered(helm.cluster, &objects).await? {
            DeliveryLocation::Here => {}
            DeliveryLocation::Nowhere => ctx.status.history.clear(),
            DeliveryLocation::On(old) => {
                uninstall(ctx, &Helm { cluster: &old, address: &address, ..*helm }).await?
            }
            DeliveryLocation::Unreachable(cause) => {
                ctx.report_orphaned(&cause).await;
                ctx.status.history.clear();
            }
        }
    }
    ctx.status.delivered_to = Some(ctx.delivered_to(helm.cluster));
    Ok(())
}

/// These go into helm's arguments, label selectors and request paths.
fn check_names(address: &ReleaseAddress) -> ReconcileResult<()> {
    for (field, name) in [
        ("releaseName", &address.name),
        ("targetNamespace", &address.namespace),
        ("storageNamespace", &address.storage_namespace),
    ] {
        if !name.split('.').all(farside_api::is_dns_label) {
            let message = format!(
                "spec.{field}: {name:?} is not a valid name; use lower-case letters, digits and inner dashes"
            );
            return Err(invalid_spec(message));
        }
    }
    Ok(())
}

/// What `status.lastAttempted…` records.
#[derive(Debug, PartialEq)]
struct Attempt {
    generation: Option<i64>,
    revision: Option<String>,
    config_digest: Option<String>,
}

impl Attempt {
    fn needs_revision(&self, earlier: &Self) -> bool {
        (&self.revision, &self.config_digest) != (&earlier.revision, &earlier.config_digest)
    }

    fn from_status(status: &HelmReleaseStatus) -> Self {
        Self {
            generation: status.last_attempted_generation,
            revision: status.last_attempted_revision.clone(),
            config_digest: status.last_attempted_config_digest.clone(),
        }
    }
}

/// Records what is being tried, and starts the count of failures anew if that is new or a reset
/// is asked for. Tells whether an upgrade is forced.
fn record_attempt(ctx: &mut Context<'_>, attempt: Attempt, values: &Values) -> bool {
    let earlier = Attempt::from_status(&ctx.status);
    let is_hidden_change = values.integers.any_inexact()
        && earlier.config_digest.is_some()
        && earlier.config_digest != attempt.config_digest;
    let object = &ctx.object;
    let status = &mut ctx.status;
    // Either counts only when it equals requestedAt, and only once.
    let is_requested = |annotation, handled: &mut Option<String>| {
        let request = object.annotation(annotation).map(String::from);
        let is_new = request.is_some()
            && request != *handled
            && request.as_deref() == object.annotation(REQUESTED_AT);
        *handled = request.or(handled.take());
        is_new
    };
    let is_reset = is_requested(RESET_AT, &mut status.last_handled_reset_at);
    if is_reset || attempt != earlier {
        (status.failures, status.install_failures, status.upgrade_failures) = (0, 0, 0);
    }
    status.last_attempted_generation = attempt.generation;
    status.last_attempted_revision = attempt.revision;
    status.last_attempted_config_digest = attempt.config_digest;
    is_requested(FORCE_AT, &mut status.last_handled_force_at) || is_hidden_change
}
