//! `farside site upgrade`, `retry` and `rollback`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::release::ReleaseSpec;
use farside_api::rollout::{Assignment, Known, Phase, Track};
use farside_api::site::{Mode, Role, SiteSpec, SiteState, SiteStatus, Stage};
use farside_api::upgrade::{Versions, minor, path};
use farside_api::{GoDuration, Object, READY, kinds};
use serde_json::{Value, json};

use super::repair::Nodes;
use crate::commands::rollout::Emergency;
use crate::connection::Hub;
use crate::output::{print, printable, table};

const LOOK_AGAIN: Duration = Duration::from_millis(500);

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
    /// Sign, with this private release key, leave for the site to take an older Release that it never ran
    #[arg(long, value_name = "KEY")]
    allow_older: Option<PathBuf>,
    #[command(flatten)]
    emergency: Emergency,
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

/// A managed site, with what its nodes run, and the hub's Releases.
struct Standing {
    site: Object,
    spec: SiteSpec,
    status: SiteStatus,
    nodes: Vec<(String, Role, Versions)>,
    releases: Vec<(String, ReleaseSpec)>,
}

impl Standing {
    async fn of(hub: &Hub, site: &str) -> Result<Self> {
        let site = hub.site(site).await?;
        let (spec, status): (SiteSpec, SiteStatus) = (SiteSpec::in_effect(&site)?, site.status()?);
        ensure!(
            spec.mode == Mode::Managed,
            "{} is {}, so whoever runs its cluster upgrades it",
            site.name(),
            spec.mode
        );
        let nodes = hub.nodes(&site).await?.into_iter().filter(|node| !node.spec.revoked);
        let nodes = nodes
            .filter_map(|node| Some((node.status.node?, node.status.role?, node.status.versions?)))
            .collect();
        let releases = hub.cluster.list(&kinds::RELEASE, "", "").await?;
        let releases = releases
            .iter()
            .filter_map(|release| Some((release.name().into(), release.spec().ok()?)))
            .collect();
        Ok(Self { site, spec, status, nodes, releases })
    }

    fn release(&self, name: &str) -> Result<&ReleaseSpec> {
        let found = self.releases.iter().find(|(own, _)| own == name).map(|(_, release)| release);
        found.with_context(|| {
            format!("there is no Release {name:?}; `kubectl get releases.farside.dev` lists them")
        })
    }

    fn current(&self) -> Option<&ReleaseSpec> {
        self.release(self.status.release.as_ref()?).ok()
    }

    /// The Releases on the way, if the nodes would take the first.
    fn route<'a>(&'a self, to: &'a str) -> Result<Vec<&'a str>> {
        let (target, Some(from)) = (self.release(to)?, self.current()) else { return Ok(vec![to]) };
        let key = |release: &ReleaseSpec| {
            release.signature.as_ref().map(|signature| signature.public_key.clone())
        };
        ensure!(
            key(from) == key(target),
            "{to} is signed by another key than the one that the site's nodes trust"
        );
        let stops = path(from, (to, target), &self.releases).map_err(|why| anyhow!(why))?;
        for (name, _, versions) in &self.nodes {
            if let Some(why) = versions.obstacle(self.release(stops[0])?) {
                bail!("{name}: {why}. Send a newer Release that mends it");
            }
        }
        Ok(stops)
    }

    async fn ask(&self, hub: &Hub, patch: Value, target: &Target) -> Result<()> {
        let changed = hub.cluster.merge(&self.site.reference(), &patch).await?;
        refuse_undone(hub, &changed).await?;
        let release = SiteSpec::in_effect(&changed)?.release.unwrap_or_default();
        if !target.wait {
            return print(&format!(
                "{} is to run {release}; `farside site show {0}` says how far it is",
                target.site
            ));
        }
        let followed = tokio::time::timeout(target.timeout.0, follow(hub, &changed)).await;
        followed.with_context(|| {
            format!(
                "after {}, {} is not there yet; the upgrade goes on",
                target.timeout, target.site
            )
        })??;
        print(&format!("{} runs {release}", target.site))
    }
}

/// The change that pins a site.
fn pin(release: &str, permit: Value, emergency: &Emergency) -> Value {
    let Emergency { ignore_windows, ignore_budgets } = *emergency;
    let overrides = json!({"release": release, "ignoreWindows": ignore_windows, "ignoreBudgets": ignore_budgets});
    json!({"spec": {"release": release, "permit": permit, "emergency": emergency.announce().then_some(overrides)}})
}

async fn rollouts(hub: &Hub) -> Result<Vec<Known>> {
    Ok(Known::all(&hub.cluster.list(&kinds::ROLLOUT, &hub.namespace, "").await?))
}

/// The Rollout of the site's pin, for a person who may see it.
async fn rollout_of(hub: &Hub, site: &Object) -> Option<Known> {
    Known::of_pin(site.text("/spec/release")?, &rollouts(hub).await.ok()?).cloned()
}

async fn refuse_undone(hub: &Hub, site: &Object) -> Result<()> {
    let undone = Assignment::of_release(site).filter(|assigned| assigned.undoes);
    let Some(Assignment { rollout, pin: Some(pin), .. }) = undone else { return Ok(()) };
    let cause = rollout_of(hub, site).await.and_then(|rollout| rollout.status.cause);
    let cause = cause.map(|cause| format!(", as {cause}")).unwrap_or_default();
    bail!(
        "Rollout {rollout} takes the upgrade to {pin} back{cause}; `farside site retry {}` tries again",
        site.name()
    )
}

pub(super) async fn upgrade(hub: &Hub, args: Args) -> Result<()> {
    let now = Standing::of(hub, &args.target.site).await?;
    let (stops, to) = (now.route(&args.to)?, now.release(&args.to)?);
    let has_run =
        [&now.status.release, &now.status.previous_release].contains(&&Some(args.to.clone()));
    let is_older = !has_run && now.current().is_some_and(|own| to.serial < own.serial);
    ensure!(
        !is_older || args.allow_older.is_some(),
        "{} is older than what the site runs, and its nodes would refuse it; give --allow-older",
        args.to
    );
    if args.dry_run {
        return print(&printable(&rehearse(&now, &stops)?));
    }
    let key = args.allow_older.as_deref().map(crate::commands::release::read_key).transpose()?;
    let permit = key.map(|key| {
        key.permit(
            &now.site.reference(),
            now.status.release.as_deref().unwrap_or_default(),
            &args.to,
        )
    });
    now.ask(hub, pin(&args.to, json!(permit), &args.emergency), &args.target).await
}

pub(super) async fn retry(hub: &Hub, target: Target) -> Result<()> {
    let now = Standing::of(hub, &target.site).await?;
    let mut patch =
        json!({"spec": {"attempt": now.site.spec::<SiteSpec>()?.attempt.wrapping_add(1)}});
    let rollout = rollout_of(hub, &now.site).await;
    match rollout
        .filter(|rollout| matches!(rollout.status.phase, Some(Phase::Undone | Phase::Aborted)))
    {
        // Neither goes on again, so the pin gets a new one.
        Some(ended) => {
            let next = Known::for_pin(ended.spec.goal(), &now.site, &rollouts(hub).await?);
            hub.cluster.create(&Object::from_value(next)?).await?;
            patch["metadata"] = json!({"annotations": {Track::Pinned.assigned(): null}});
        }
        None => {
            ensure!(now.status.upgrade.is_some(), "{} has no upgrade to try again", target.site)
        }
    }
    now.ask(hub, patch, &target).await
}

pub(super) async fn unpin(hub: &Hub, site: &str) -> Result<()> {
    let Standing { site, spec, status, .. } = Standing::of(hub, site).await?;
    ensure!(
        site.at("/spec/release").is_none() || spec.release == status.release,
        "{} has not reached the Release that it is pinned to; wait for that, or roll it back",
        site.name()
    );
    hub.cluster
        .merge(
            &site.reference(),
            &json!({"spec": {"release": null, "permit": null, "emergency": null}}),
        )
        .await?;
    print(&format!("{} follows rollouts", site.name()))
}

pub(super) async fn rollback(hub: &Hub, target: Target, emergency: Emergency) -> Result<()> {
    let now = Standing::of(hub, &target.site).await?;
    let (left, good) = match &now.status.upgrade {
        Some(upgrade) if Some(&upgrade.release) != now.status.release.as_ref() => {
            (Some(&upgrade.release), &now.status.release)
        }
        _ if now.spec.release != now.status.release => (None, &now.status.release),
        _ => (now.status.release.as_ref(), &now.status.previous_release),
    };
    let good =
        good.as_ref().with_context(|| format!("{} has no earlier good Release", target.site))?;
    let unsafe_because = || format!("it is not safe to go back to {good}");
    now.route(good).with_context(unsafe_because)?;
    let has_migrated = now.status.upgrade.is_none()
        || hub.nodes(&now.site).await?.iter().filter_map(|node| node.status.progress.as_ref()).any(
            |progress| Some(&progress.release) == left && progress.has_passed(Stage::Workloads),
        );
    let old = &now.release(good)?.migrations;
    let mut new =
        left.and_then(|left| now.release(left).ok()).into_iter().flat_map(|left| &left.migrations);
    if let Some(migration) =
        new.find(|new| has_migrated && !old.iter().any(|old| old.name == new.name))
    {
        bail!(
            "{}: the migration {} may have changed stored data; `farside site upgrade --to {good}` goes back all the same",
            unsafe_because(),
            migration.name
        );
    }
    now.ask(hub, pin(good, Value::Null, &emergency), &target).await
}

fn rehearse(now: &Standing, stops: &[&str]) -> Result<String> {
    let (mut text, mut nodes, mut before) = (String::new(), now.nodes.clone(), now.current());
    if let Some(opens) = now
        .spec
        .maintenance_window
        .as_ref()
        .map(|window| window.opens(jiff::Timestamp::now()))
        .transpose()
        .map_err(|why| anyhow!(why))?
        .flatten()
    {
        text += &format!("It would download now, and start when the window opens at {opens}.\n");
    }
    for stop in stops {
        let (to, mut rows) = (now.release(stop)?, Vec::new());
        for (name, role, versions) in &mut nodes {
            let steps = steps(before, to, versions, *role == Role::Control, now);
            rows.extend(
                steps.into_iter().map(|(stage, step)| [name.clone(), stage.to_string(), step]),
            );
            versions.os = to.os.as_ref().map_or(versions.os.clone(), |os| os.version.clone());
            versions.kubelet = to.kubernetes.version.clone();
            versions
                .control_plane
                .iter_mut()
                .for_each(|own| own.clone_from(&to.kubernetes.version));
        }
        text += &format!(
            "To {stop}:\n{}\n",
            if rows.is_empty() {
                "nothing changes".into()
            } else {
                table(["NODE", "STAGE", "STEP"], rows)
            }
        );
        text.extend(to.applications.iter().map(|app| {
            format!(
                "If the platform manages {} here, it is updated to {}.\n",
                app.name, app.version
            )
        }));
        before = Some(to);
    }
    Ok(text)
}

fn steps(
    from: Option<&ReleaseSpec>,
    to: &ReleaseSpec,
    own: &Versions,
    is_control: bool,
    now: &Standing,
) -> Vec<(Stage, String)> {
    let differs = |field: &str| from.is_none_or(|from| json!(from)[field] != json!(to)[field]);
    let (drain, kubernetes) =
        (if now.nodes.len() > 1 { "drain, " } else { "" }, &to.kubernetes.version);
    let (os, is_patch) = (
        to.os.as_ref().filter(|os| os.version != own.os),
        minor(&own.kubelet) == minor(kubernetes),
    );
    let os_step = os.map(|os| match os.driver {
        Some(_) => format!("stage {}, {drain}reboot from {}, confirm", os.version, own.os),
        None => format!(
            "block: it runs {}, and the Release needs {} and does not bring it",
            own.os, os.version
        ),
    });
    let has_new_kubernetes = differs("kubernetes") || own.kubelet != *kubernetes;
    let by_node = if now.spec.drain { ", DaemonSets node by node" } else { "" };
    let steps = [
        (
            Stage::Agent,
            differs("agent"),
            format!("replace the agent with {}, on trial", to.agent.version),
        ),
        (Stage::OperatingSystem, os.is_some(), os_step.unwrap_or_default()),
        (
            Stage::Etcd,
            is_control && differs("etcd"),
            format!("take a snapshot, restart as {}", to.etcd.version),
        ),
        (Stage::DataPlane, differs("bootstrap"), "write the bootstrap files".into()),
        (
            Stage::Kubelet,
            differs("runtime"),
            format!("restart the runtime as {}", to.runtime.version),
        ),
        (
            Stage::Kubelet,
            has_new_kubernetes && is_patch,
            format!("restart the kubelet as {kubernetes}"),
        ),
        (
            Stage::Kubernetes,
            is_control && (differs("kubernetes") || own.control_plane.as_ref() != Some(kubernetes)),
            format!("restart the control plane as {kubernetes}"),
        ),
        (
            Stage::Kubernetes,
            !is_patch,
            format!("after every API server, {drain}restart the kubelet as {kubernetes}"),
        ),
        (
            Stage::CloudProvider,
            is_control && now.spec.cloud_provider.is_some(),
            "if it leads: check the credential, apply the integration".into(),
        ),
        (Stage::Workloads, differs("images"), "load the images".into()),
        (
            Stage::Workloads,
            is_control && differs("manifests"),
            format!("if it leads: apply and prune the manifests{by_node}"),
        ),
        (
            Stage::Storage,
            is_control && (differs("storage") || differs("migrations")),
            "if it leads: apply the settings, run new migrations".into(),
        ),
        (
            Stage::Finish,
            is_control && differs("ongoing"),
            "if it leads: apply the ongoing objects".into(),
        ),
    ];
    steps
        .into_iter()
        .filter(|(_, is_due, _)| *is_due)
        .map(|(stage, _, step)| (stage, step))
        .collect()
}

/// Passing stages are only in the hub's memory, so they are asked for, and not watched.
async fn follow(hub: &Hub, asked: &Object) -> Result<()> {
    let (nodes, spec, mut said) =
        (Nodes::of(hub, asked).await?, SiteSpec::in_effect(asked)?, BTreeMap::new());
    let mut say = |who: &str, what: String| {
        if said.insert(who.to_owned(), what.clone()).as_ref() != Some(&what) {
            eprintln!("{}", printable(&format!("{who}: {what}")));
        }
    };
    loop {
        // An outage of the hub does not end the upgrade, so it does not end the wait.
        match tokio::try_join!(hub.site(asked.name()), nodes.reports()) {
            Err(error) => say(asked.name(), format!("{error:#}")),
            Ok((site, reports)) => {
                let status: SiteStatus = site.status()?;
                let ordered = status
                    .upgrade
                    .as_ref()
                    .map(|upgrade| &upgrade.release)
                    .or(status.release.as_ref());
                refuse_undone(hub, &site).await?;
                ensure!(
                    SiteSpec::in_effect(&site)?.release == spec.release,
                    "someone has given {} another Release",
                    site.name()
                );
                for (name, report) in &reports {
                    let progress = report
                        .as_ref()
                        .and_then(|report| report.progress.as_ref())
                        .filter(|progress| Some(&progress.release) == ordered);
                    let stage = progress.map(|progress| {
                        Stage::ALL.into_iter().find(|stage| !progress.has_passed(*stage))
                    });
                    let doing = report
                        .as_ref()
                        .and_then(|report| report.doing.as_ref())
                        .map(|doing| format!(": {doing}"))
                        .unwrap_or_default();
                    match (report, stage) {
                        (None, _) => say(name, "no tunnel".into()),
                        (_, Some(Some(stage))) => say(name, format!("{stage}{doing}")),
                        (_, Some(None)) if ordered == spec.release.as_ref() => {
                            say(name, "done".into())
                        }
                        _ => {}
                    }
                }
                let message = status.conditions.get(READY).map_or("", |ready| &ready.message);
                match status.state.filter(|_| status.observed_generation >= asked.generation()) {
                    Some(_) if status.upgrade.is_none() && status.release == spec.release => {
                        return Ok(());
                    }
                    Some(SiteState::Blocked) => bail!("{} is blocked: {message}", site.name()),
                    Some(_)
                        if status
                            .upgrade
                            .as_ref()
                            .is_some_and(|upgrade| upgrade.started_at.is_none())
                            && let Some(rollout) = rollout_of(hub, &site).await =>
                    {
                        ensure!(
                            !rollout.is_stopped() || !message.contains(&rollout.name),
                            "{} is blocked: {message}",
                            site.name()
                        );
                        say(site.name(), message.into());
                        say(&rollout.name, rollout.message().into());
                    }
                    Some(_) => say(site.name(), message.into()),
                    None => {}
                }
            }
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}
