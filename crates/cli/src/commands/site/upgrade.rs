//! `farside site upgrade`, `retry` and `rollback`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farside_api::release::Application;
use farside_api::rollout::{Assignment, DecodedRollout, Phase, Track};
use farside_api::site::{SiteSpec, SiteState, SiteStatus, Stage};
use farside_api::{GoDuration, Object, READY, kinds};
use farside_fleet::{UpgradePlanner, UpgradeStep};
use farside_link::protocol::Report;
use serde_json::{Value, json};

use super::nodes::NodeClient;
use crate::connection::Hub;
use crate::flags::EmergencyArgs;
use crate::output::{prefixed, print, printable, table};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The Release
    #[arg(long, value_name = "RELEASE")]
    to: String,
    /// Print each node's steps, and change nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Allow an older Release that the site never ran, with a permit signed by this private release key
    #[arg(long, value_name = "KEY")]
    allow_older: Option<PathBuf>,
    #[command(flatten)]
    emergency: EmergencyArgs,
}

#[derive(clap::Args)]
pub struct Target {
    /// The site's name
    site: String,
    /// Show each node's stages as they happen, and exit 1 if it fails or is blocked
    #[arg(long)]
    wait: bool,
    /// When to stop waiting
    #[arg(long, default_value = "24h", requires = "wait")]
    timeout: GoDuration,
}

async fn read_planner(hub: &Hub, site: &str) -> Result<UpgradePlanner> {
    let site = hub.site(site).await?;
    let nodes = hub.nodes(&site).await?;
    UpgradePlanner::new(site, nodes, &hub.cluster.list(&kinds::RELEASE, "", "").await?)
}

impl Target {
    /// Patches the Site, and with `--wait` follows its upgrade to the end.
    async fn request(&self, hub: &Hub, patch: Value) -> Result<()> {
        let Self { site, wait, timeout } = self;
        let changed = hub.cluster.merge_patch(&hub.object_ref(kinds::SITE, site), &patch).await?;
        refuse_undone(hub, &changed).await?;
        let release = SiteSpec::effective(&changed)?.release.unwrap_or_default();
        if !wait {
            let show = hub.command(format_args!("site show {site}"));
            return print(&format!("{site} will run {release}; {show} shows its progress"));
        }
        let followed = tokio::time::timeout(timeout.0, follow(hub, &changed)).await;
        followed.with_context(|| {
            format!("after {timeout}, {site} is not there yet; the upgrade goes on")
        })??;
        print(&format!("{site} runs {release}"))
    }
}

/// The change that pins a site.
fn pin_patch(release: &str, permit: Value, emergency: &EmergencyArgs) -> Value {
    let EmergencyArgs { ignore_windows, ignore_budgets } = *emergency;
    let overrides = json!({"release": release, "ignoreWindows": ignore_windows, "ignoreBudgets": ignore_budgets});
    json!({"spec": {"release": release, "permit": permit, "emergency": emergency.announce().then_some(overrides)}})
}

/// The Rollout of the site's pin, for a person who may see it.
async fn pin_rollout(hub: &Hub, site: &Object) -> Option<DecodedRollout> {
    let pin = site.spec::<SiteSpec>().ok()?.release?;
    DecodedRollout::find_for_pin(&pin, &hub.rollouts().await.ok()?).cloned()
}

async fn refuse_undone(hub: &Hub, site: &Object) -> Result<()> {
    let undone = Assignment::for_release(site).filter(|assigned| assigned.undoes);
    let Some(Assignment { rollout, pin: Some(pin), .. }) = undone else { return Ok(()) };
    let cause = pin_rollout(hub, site).await.and_then(|rollout| rollout.status.cause);
    let cause = prefixed(", as ", &cause);
    let retry = hub.command(format_args!("site retry {}", site.name()));
    bail!("Rollout {rollout} is rolling back the upgrade to {pin}{cause}; {retry} tries again")
}

pub(super) async fn upgrade(hub: &Hub, args: Args) -> Result<()> {
    let planner = read_planner(hub, &args.target.site).await?;
    let path = planner.path_to(&args.to)?;
    ensure!(
        !planner.needs_permit(&args.to)? || args.allow_older.is_some(),
        "{} is older than what the site runs, and its nodes would refuse it; give --allow-older",
        args.to
    );
    if args.dry_run {
        return print(&printable(&describe_plan(&planner, &path)?));
    }
    let key = args.allow_older.as_deref().map(crate::commands::release::read_key).transpose()?;
    let current = planner.status.release.as_deref().unwrap_or_default();
    let permit = key.map(|key| key.permit(&planner.site.object_ref(), current, &args.to));
    args.target.request(hub, pin_patch(&args.to, json!(permit), &args.emergency)).await
}

pub(super) async fn retry(hub: &Hub, target: Target) -> Result<()> {
    let planner = read_planner(hub, &target.site).await?;
    let mut patch =
        json!({"spec": {"attempt": planner.site.spec::<SiteSpec>()?.attempt.wrapping_add(1)}});
    let rollout = pin_rollout(hub, &planner.site).await;
    let phase = rollout.as_ref().and_then(|rollout| rollout.status.phase);
    if let (Some(ended), Some(Phase::Undone | Phase::Aborted)) = (rollout, phase) {
        // Neither goes on again, so the pin gets a new one.
        let next =
            DecodedRollout::for_pin(ended.spec.goal(), &planner.site, &hub.rollouts().await?);
        hub.cluster.create(&next).await?;
        patch["metadata"] = json!({"annotations": {Track::Pinned.assignment_key(): null}});
    } else {
        ensure!(planner.status.upgrade.is_some(), "{} has no upgrade to try again", target.site);
    }
    target.request(hub, patch).await
}

pub(super) async fn unpin(hub: &Hub, site: &str) -> Result<()> {
    let UpgradePlanner { site, spec, status, .. } = read_planner(hub, site).await?;
    ensure!(
        site.spec::<SiteSpec>()?.release.is_none() || spec.release == status.release,
        "{} has not reached the Release that it is pinned to; wait for that, or roll it back",
        site.name()
    );
    let patch = json!({"release": null, "permit": null, "emergency": null});
    hub.patch_spec(&site.object_ref(), patch).await?;
    print(&format!("{} follows rollouts", site.name()))
}

pub(super) async fn rollback(hub: &Hub, target: Target, emergency: EmergencyArgs) -> Result<()> {
    let planner = read_planner(hub, &target.site).await?;
    target.request(hub, pin_patch(planner.rollback_target()?, Value::Null, &emergency)).await
}

fn describe_plan(planner: &UpgradePlanner, path: &[&str]) -> Result<String> {
    let mut text = String::new();
    if let Some(window) = &planner.spec.maintenance_window
        && let Some(opens) = window.opens(jiff::Timestamp::now())?
    {
        text += &format!("It would download now, and start when the window opens at {opens}.\n");
    }
    for (release, steps) in path.iter().zip(planner.dry_run(path)?) {
        let row = |step: UpgradeStep| [step.node, step.stage.to_string(), step.description];
        let steps = match steps.is_empty() {
            true => "nothing changes".into(),
            false => table(["NODE", "STAGE", "STEP"], steps.into_iter().map(row)),
        };
        text += &format!("To {release}:\n{steps}\n");
        for Application { name, version } in &planner.release(release)?.applications {
            text += &format!("If the platform manages {name} here, it is updated to {version}.\n");
        }
    }
    Ok(text)
}

/// Transient stages are only in the hub's memory, so they are asked for, and not watched.
async fn follow(hub: &Hub, requested: &Object) -> Result<()> {
    let nodes = NodeClient::new(hub, requested).await?;
    let spec = SiteSpec::effective(requested)?;
    let name = requested.name();
    let mut printed = BTreeMap::new();
    let mut print_change = |who: &str, what: String| {
        if printed.insert(who.to_owned(), what.clone()).as_ref() != Some(&what) {
            eprintln!("{}", printable(&format!("{who}: {what}")));
        }
    };
    loop {
        // An outage of the hub does not end the upgrade, so it does not end the wait.
        let (site, reports) = match tokio::try_join!(hub.site(name), nodes.reports()) {
            Ok(found) => found,
            Err(error) => {
                print_change(name, format!("{error:#}"));
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
        };
        let status: SiteStatus = site.status()?;
        let upgrade = status.upgrade.as_ref();
        let ordered = upgrade.map(|upgrade| &upgrade.release).or(status.release.as_ref());
        refuse_undone(hub, &site).await?;
        let is_same = SiteSpec::effective(&site)?.release == spec.release;
        ensure!(is_same, "someone has given {name} another Release");
        for (node, report) in &reports {
            let Some(Report { progress, waiting_for, .. }) = report else {
                print_change(node, "no tunnel".into());
                continue;
            };
            let progress = progress.as_ref().filter(|progress| Some(&progress.release) == ordered);
            let Some(progress) = progress else { continue };
            match Stage::ALL.into_iter().find(|stage| !progress.has_passed(*stage)) {
                Some(stage) => {
                    print_change(node, format!("{stage}{}", prefixed(": ", waiting_for)))
                }
                None if ordered == spec.release.as_ref() => print_change(node, "done".into()),
                None => {}
            }
        }
        let message = status.conditions.get(READY).map_or("", |ready| &ready.message);
        match status.state.filter(|_| status.observed_generation >= requested.generation()) {
            Some(_) if upgrade.is_none() && status.release == spec.release => return Ok(()),
            Some(SiteState::Blocked) => bail!("{name} is blocked: {message}"),
            Some(_)
                if upgrade.is_some_and(|upgrade| upgrade.started_at.is_none())
                    && let Some(rollout) = pin_rollout(hub, &site).await =>
            {
                let is_held = rollout.is_stopped() && message.contains(&rollout.name);
                ensure!(!is_held, "{name} is blocked: {message}");
                print_change(name, message.into());
                print_change(&rollout.name, rollout.message().into());
            }
            Some(_) => print_change(name, message.into()),
            None => {}
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
