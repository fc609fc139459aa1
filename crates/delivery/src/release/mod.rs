//! HelmRelease: gathers what is wanted, and runs a round when that changes or the interval is up.

mod chart;
mod drift;
mod helm;
mod history;
mod namespaces;
mod outage;
mod plan;
mod post_render;
mod preview;
mod quiet;
mod relay;
mod round;
mod settings;
mod sql;
mod terms;
mod values;

use std::time::Duration;

use farside_api::flux::{
    FORCE_AT, HelmReleaseSpec, HelmReleaseStatus, REQUESTED_AT, RESET_AT, Reason, ReleaseAddress,
    ReleaseState, given,
};
use farside_api::{Kind, kinds};
use farside_cluster::helm_storage::record_name;
use tokio::time::Instant;

use self::chart::{Choice, Known};
use self::drift::Detector;
use self::helm::Helm;
pub use self::post_render::post_render;
pub use self::preview::preview;
use self::round::{Awaited, Round};
use self::settings::retry_pause;
use self::sql::Database;
use self::values::Values;
use crate::dependencies;
use crate::driver::{Delivery, Outcome};
use crate::halt::Halt;
use crate::target::Delivered;

type Pass<'a> = crate::pass::Pass<'a, HelmReleaseStatus>;

#[derive(Default)]
pub(crate) struct HelmRelease {
    chart: Option<Known>,
    awaited: Option<Awaited>,
    /// The change that is waiting to be complete, and since when.
    change: Option<(String, Instant)>,
}

impl Delivery for HelmRelease {
    type Spec = HelmReleaseSpec;
    type Status = HelmReleaseStatus;
    const KIND: Kind = kinds::HELM_RELEASE;
    const HAS_FINALIZER: bool = true;

    fn interval(spec: &Self::Spec) -> Duration {
        let own = spec.interval.map_or(Duration::from_secs(600), |interval| interval.0);
        let of_chart = spec
            .chart
            .as_ref()
            .and_then(|chart| chart.spec.interval)
            .filter(|interval| !interval.0.is_zero());
        of_chart.map_or(own, |interval| interval.0.min(own))
    }

    fn retry_interval(spec: &Self::Spec) -> Option<Duration> {
        [spec.install.strategy, spec.upgrade.strategy].into_iter().filter_map(retry_pause).min()
    }

    async fn deliver(&mut self, pass: &mut Pass<'_>, spec: &Self::Spec) -> Result<Outcome, Halt> {
        let address = spec.address(&pass.object.reference());
        check_names(&address)?;
        pass.health_rules()?;
        let invalid = |why| Halt::Stalled(Reason::InvalidSpec, why);
        let drift = Detector::of(&spec.drift_detection)
            .map_err(|why| invalid(format!("spec.driftDetection.ignore: {why}")))?;
        let database = Database::of(pass).await?;
        if database.is_some()
            && given(&spec.storage_namespace).is_some_and(|named| named != address.namespace)
        {
            return Err(invalid("in a database, records lie under the release's own namespace; remove spec.storageNamespace".into()));
        }
        let chart = Choice::of(pass, spec, Self::interval(spec), &mut self.chart).await?;
        let values = Values::of(pass, spec).await?;
        let begins = pass.begins((
            &chart.version,
            values.digest(),
            database.as_ref().map(|database| &database.secret_version),
        ));
        if begins {
            self.awaited = None;
            if database.is_some() {
                sql::check_alone(pass, &address).await?;
            }
            let is_change = attempt(pass, &chart, &values) != last_attempt(&pass.status);
            if is_change && !pass.status.history.is_empty() {
                quiet::wait(
                    pass,
                    spec,
                    format!("{:?}", attempt(pass, &chart, &values)),
                    &mut self.change,
                )
                .await?;
            }
            dependencies::check(pass, is_change, |_| None).await?;
        } else if self.awaited.is_none() {
            return Ok(Outcome::Idle);
        }
        let site = pass.target(Reason::RESTClientError).await?;
        let helm = Helm {
            tools: &pass.tools(),
            cluster: site.cluster(),
            address: &address,
            spec,
            database: database.as_ref(),
        };
        let mut is_forced = false;
        if begins {
            leave_old_cluster(pass, &helm).await?;
            if let Some(old) = pass.status.address().filter(|old| *old != address) {
                uninstall(pass, &Helm { address: &old, ..helm }).await?;
            }
            is_forced = note_attempt(pass, &chart, &values);
            pass.status.storage_namespace = Some(address.storage_namespace.clone());
        }
        let round =
            Round { pass, helm, site: &site, chart: &chart, values: &values, drift, is_forced };
        round.run(&mut self.awaited).await
    }

    fn has_delivered(status: &Self::Status) -> bool {
        status.address().is_some()
    }

    async fn withdraw(pass: &mut Pass<'_>, spec: &Self::Spec) -> Result<Outcome, Halt> {
        let Some(address) = pass.status.address() else { return Ok(Outcome::Done) };
        let Some(access) = pass.access_for_deletion().await? else {
            pass.leave_behind("that Secret is gone").await;
            return Ok(Outcome::Done);
        };
        let cluster = pass.target_by(&access, Reason::RESTClientError).await?.cluster().clone();
        let database = Database::of(pass).await?;
        if !pass.begins("withdraw") {
            return Ok(Outcome::Idle);
        }
        uninstall(
            pass,
            &Helm {
                tools: &pass.tools(),
                cluster: &cluster,
                address: &address,
                spec,
                database: database.as_ref(),
            },
        )
        .await?;
        Ok(Outcome::Done)
    }
}

async fn uninstall(pass: &mut Pass<'_>, helm: &Helm<'_>) -> Result<(), Halt> {
    let name = &helm.address.name;
    let is_kept = |state| state == ReleaseState::Uninstalled && helm.spec.uninstall.keep_history;
    if let Some(mut latest) = helm.latest().await?.filter(|latest| !is_kept(latest.state())) {
        helm.disown_kept_namespaces(&mut latest).await?;
        let failed =
            |why| Halt::Failed(Reason::UninstallFailed, format!("cannot uninstall {name}: {why}"));
        helm.uninstall()
            .await
            .map_err(|why| helm.rule_out_outage(&why).err().unwrap_or_else(|| failed(why)))?;
    }
    pass.status.history.clear();
    Ok(())
}

/// After a change of `kubeConfig`, uninstalls the release from the cluster that it was on.
async fn leave_old_cluster(pass: &mut Pass<'_>, helm: &Helm<'_>) -> Result<(), Halt> {
    if let Some(address) = pass.status.address() {
        let revision = pass
            .status
            .history
            .iter()
            .find(|entry| !entry.status.is_pending())
            .or(pass.status.history.first());
        let objects = match helm.database {
            Some(_) => pass.status.inventory.clone().unwrap_or_default().objects(),
            None => Vec::from_iter(
                revision.map(|revision| record_name(&address.storage_namespace, revision)),
            ),
        };
        match pass.locate(helm.cluster, &objects).await? {
            Delivered::Here => {}
            Delivered::Nowhere => pass.status.history.clear(),
            Delivered::On(old) => {
                uninstall(pass, &Helm { cluster: &old, address: &address, ..*helm }).await?
            }
            Delivered::OutOfReach(why) => {
                pass.leave_behind(&why).await;
                pass.status.history.clear();
            }
        }
    }
    pass.status.delivered_to = Some(pass.delivered_to(helm.cluster));
    Ok(())
}

/// These go into helm's arguments, label selectors and request paths.
fn check_names(address: &ReleaseAddress) -> Result<(), Halt> {
    for (field, name) in [
        ("releaseName", &address.name),
        ("targetNamespace", &address.namespace),
        ("storageNamespace", &address.storage_namespace),
    ] {
        if !name.split('.').all(farside_api::is_label) {
            let message = format!(
                "spec.{field}: {name:?} is not a valid name; use lower-case letters, digits and inner dashes"
            );
            return Err(Halt::Stalled(Reason::InvalidSpec, message));
        }
    }
    Ok(())
}

/// A generation, a chart's version, and a digest of values.
type Attempt = (Option<i64>, Option<String>, Option<String>);

fn attempt(pass: &Pass<'_>, chart: &Choice, values: &Values) -> Attempt {
    (Some(pass.object.generation()), Some(chart.version.clone()), Some(values.digest()))
}

fn last_attempt(status: &HelmReleaseStatus) -> Attempt {
    (
        status.last_attempted_generation,
        status.last_attempted_revision.clone(),
        status.last_attempted_config_digest.clone(),
    )
}

/// Records what is being tried, and starts the count of failures anew if that is new or a reset
/// is asked for. Tells whether an upgrade is forced.
fn note_attempt(pass: &mut Pass<'_>, chart: &Choice, values: &Values) -> bool {
    let attempt = attempt(pass, chart, values);
    let earlier = last_attempt(&pass.status);
    let is_hidden_change =
        values.integers.any_inexact() && earlier.2.is_some() && earlier.2 != attempt.2;
    let (object, status) = (&pass.object, &mut pass.status);
    // Either counts only when it equals requestedAt, and only once.
    let is_asked = |annotation, handled: &mut Option<String>| {
        let asked = object.annotation(annotation).map(String::from);
        let is_new = asked.is_some()
            && asked != *handled
            && asked.as_deref() == object.annotation(REQUESTED_AT);
        *handled = asked.or(handled.take());
        is_new
    };
    let is_reset = is_asked(RESET_AT, &mut status.last_handled_reset_at);
    if is_reset || attempt != earlier {
        (status.failures, status.install_failures, status.upgrade_failures) = (0, 0, 0);
    }
    (
        status.last_attempted_generation,
        status.last_attempted_revision,
        status.last_attempted_config_digest,
    ) = attempt;
    is_asked(FORCE_AT, &mut status.last_handled_force_at) || is_hidden_change
}
