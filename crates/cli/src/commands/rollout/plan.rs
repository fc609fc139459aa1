//! `farside rollout plan` and `start`.

use std::fmt::Write;

use anyhow::{Result, anyhow, bail, ensure};
use farside_api::app_set::AppSetSpec;
use farside_api::rollout::{Budget, DecodedRollout, RolloutSpec, Strategy, Wave};
use farside_api::{GoDuration, LabelSelector, Object, abbreviated_list, kinds};
use farside_cluster::Observer;
use farside_rollout::{Snapshot, dry_run};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;

use crate::connection::Hub;
use crate::output::{OutputArgs, cells, table};

/// For an AppSet, each flag takes the place of what its `spec.rollout` says.
#[derive(clap::Args)]
pub struct RolloutArgs {
    /// appset/NAME or release/NAME
    what: String,
    /// The sites that should run a Release [default: all that are Managed]
    #[arg(short = 'l', long)]
    selector: Option<LabelSelector>,
    /// The sites that go first: a count, a percentage or a selector [default: 1]
    #[arg(long, value_name = "N|N%|SELECTOR", value_parser = wave)]
    canaries: Option<Wave>,
    /// A wave after them; may repeat. The sites that are left make the last
    #[arg(long = "wave", value_name = "N|N%|SELECTOR", value_parser = wave)]
    waves: Vec<Wave>,
    /// Have each wave after the canaries wait for `farside rollout approve`
    #[arg(long, visible_alias = "require-approval")]
    approval: bool,
    /// How long a site must stay healthy [default: 2m]
    #[arg(long)]
    soak: Option<GoDuration>,
    /// How long a site may take to turn healthy [default: 1h]
    #[arg(long)]
    site_timeout: Option<GoDuration>,
    /// How many sites may be changing at once [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_in_progress: Option<u32>,
    /// Of sites that share this label's value, at most N are down at once; may repeat
    #[arg(long = "budget", value_name = "LABEL[=N]", value_parser = budget)]
    budgets: Vec<Budget>,
    /// How many sites other than canaries may fail [default: 0]
    #[arg(long, value_name = "N|N%", value_parser = amount)]
    tolerate: Option<Wave>,
    /// Undo it when a failure stops it
    #[arg(long)]
    roll_back: bool,
    #[command(flatten)]
    emergency: crate::flags::EmergencyArgs,
}

fn amount(text: &str) -> Result<Wave> {
    let percent =
        text.strip_suffix('%').and_then(|n| n.parse().ok()).filter(|n| (1..=100).contains(n));
    let wave = Wave { count: text.parse().ok(), percent, ..Wave::default() };
    (wave != Wave::default()).then_some(wave).ok_or(anyhow!("write a count, or 1% to 100%"))
}

fn wave(text: &str) -> Result<Wave> {
    if text.trim_end_matches('%').chars().all(|c| c.is_ascii_digit() || c == '.') {
        return amount(text);
    }
    Ok(Wave { selector: Some(text.parse().map_err(anyhow::Error::msg)?), ..Wave::default() })
}

fn budget(text: &str) -> Result<Budget, &'static str> {
    let (label, count) = text.split_once('=').unwrap_or((text, "1"));
    let count = count.parse().ok().filter(|count| *count > 0 && !label.is_empty());
    let max_down = Some(count.ok_or("write it like pair, or like ring=2")?);
    Ok(Budget { label: label.into(), max_down })
}

impl RolloutArgs {
    fn strategy(&self, mut base: Strategy) -> Strategy {
        if !self.waves.is_empty() {
            base.waves.clone_from(&self.waves);
        }
        if self.approval {
            base.waves.push(Wave::default());
            base.waves.iter_mut().for_each(|wave| wave.approval = true);
        }
        if let Some(Wave { count, percent, .. }) = self.tolerate {
            (base.tolerate, base.tolerate_percent) = (count, percent);
        }
        base.budgets.extend(self.budgets.clone());
        Strategy {
            canaries: self.canaries.clone().or(base.canaries),
            soak: self.soak.or(base.soak),
            timeout: self.site_timeout.or(base.timeout),
            max_in_progress: self.max_in_progress.or(base.max_in_progress),
            roll_back: self.roll_back || base.roll_back,
            ..base
        }
    }

    /// The Rollout, its owner, and what it would find.
    async fn prepare(
        &self,
        hub: &Hub,
    ) -> Result<(DecodedRollout, Option<[OwnerReference; 1]>, Snapshot)> {
        let crate::flags::EmergencyArgs { ignore_windows, ignore_budgets } = self.emergency;
        let mut spec = RolloutSpec { ignore_windows, ignore_budgets, ..Default::default() };
        let mut owner = None;
        match self.what.split_once('/') {
            Some(("release", name)) => {
                (spec.release, spec.selector) = (Some(name.into()), self.selector.clone());
            }
            Some(("appset", name)) => {
                ensure!(self.selector.is_none(), "an AppSet has its own selector; leave -l out");
                let (set, status) = hub.reconciled_app_set(name).await?;
                (spec.app_set, spec.revision) = (Some(name.into()), status.revision);
                owner = Some([set.owner_reference()]);
                spec.strategy = set.spec::<AppSetSpec>()?.rollout;
            }
            _ => bail!("write what to roll out as appset/NAME or release/NAME"),
        }
        spec.strategy = self.strategy(spec.strategy);
        let mut snapshot =
            Snapshot::read(&hub.cluster, &Observer::default(), &hub.namespace, &spec).await??;
        for Budget { label, .. } in &self.budgets {
            let is_used = snapshot.sites.iter().any(|site| site.label(label).is_some());
            ensure!(is_used, "--budget: no site has the label {label}");
        }
        let name = match &spec.app_set {
            Some(set) => DecodedRollout::next_name(set, &snapshot.rollouts),
            None => DecodedRollout::release_name("release", spec.goal(), &snapshot.rollouts),
        };
        let rollout = DecodedRollout {
            namespace: hub.namespace.clone(),
            name,
            born: Timestamp::MAX,
            spec,
            status: Default::default(),
        };
        snapshot.rollouts.push(rollout.clone());
        Ok((rollout, owner, snapshot))
    }

    pub(super) async fn plan(&self, hub: &Hub, output: &OutputArgs) -> Result<()> {
        let (rollout, _, snapshot) = self.prepare(hub).await?;
        let plan = dry_run(&snapshot, &rollout, Timestamp::now());
        let waves = rollout.spec.strategy.all_waves();
        output.print(&plan, || {
            let row = |(number, sites): (usize, &Vec<String>)| {
                let soak = GoDuration(rollout.spec.strategy.soak_for(Some(number)));
                let approval = if waves[number].approval { "yes" } else { "no" };
                let name = if number == 0 { "0 (canaries)".into() } else { number.to_string() };
                cells([
                    &name,
                    &sites.len(),
                    &soak,
                    &approval,
                    &abbreviated_list(sites, sites.len()),
                ])
            };
            let rows =
                plan.waves.iter().enumerate().filter(|(_, sites)| !sites.is_empty()).map(row);
            let mut text = table(["WAVE", "SITES", "SOAK", "APPROVAL", "NAMES"], rows) + "\n";
            if plan.lacks_canary {
                text += "No site can be a canary, so it would go no further.\n";
            }
            if plan.current > 0 {
                let _ = writeln!(text, "Sites that have it already: {}", plan.current);
            }
            if !plan.closed.is_empty() {
                let closed = abbreviated_list(&plan.closed, plan.closed.len());
                let _ = writeln!(text, "Waiting for their windows: {closed}");
            }
            text.extend(plan.left.iter().map(|cause| format!("Not reached: {cause}\n")));
            text
        })
    }

    pub(super) async fn start(&self, hub: &Hub) -> Result<Object> {
        let (DecodedRollout { name, spec, .. }, owner, snapshot) = self.prepare(hub).await?;
        let has_site = snapshot.sites.iter().any(|site| snapshot.selector.matches(site));
        ensure!(has_site, "the selector picks no site");
        self.emergency.announce();
        let body = json!({"metadata": {"ownerReferences": owner}, "spec": spec});
        hub.create(&hub.object_ref(kinds::ROLLOUT, &name), body).await
    }
}
