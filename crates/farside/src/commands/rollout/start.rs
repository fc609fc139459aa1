//! `farside rollout plan` and `start`.

use std::fmt::Write;

use anyhow::{Result, anyhow, bail, ensure};
use farside_api::app_set::AppSetSpec;
use farside_api::rollout::{Budget, Known, RolloutSpec, Strategy, Wave};
use farside_api::{GoDuration, LabelSelector, Object, ObjectRef, kinds, some_of};
use farside_cluster::{Observer, drop_nulls};
use farside_rollout::{Snapshot, rehearse};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::connection::Hub;
use crate::output::{Output, table};

/// For an AppSet, each flag takes the place of what its `spec.rollout` says.
#[derive(clap::Args)]
pub struct Proposal {
    /// appset/NAME or release/NAME
    what: String,
    /// The sites that are to run a Release [default: all that are Managed]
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
    emergency: super::Emergency,
}

fn amount(text: &str) -> Result<Wave, String> {
    let percent =
        text.strip_suffix('%').and_then(|n| n.parse().ok()).filter(|n| (1..=100).contains(n));
    let wave = Wave { count: text.parse().ok(), percent, ..Wave::default() };
    (wave != Wave::default()).then_some(wave).ok_or("write a count, or 1% to 100%".into())
}

fn wave(text: &str) -> Result<Wave, String> {
    if text.trim_end_matches('%').chars().all(|c| c.is_ascii_digit() || c == '.') {
        return amount(text);
    }
    Ok(Wave { selector: Some(text.parse()?), ..Wave::default() })
}

fn budget(text: &str) -> Result<Budget, &'static str> {
    let (label, count) = text.split_once('=').unwrap_or((text, "1"));
    let count = count.parse().ok().filter(|count| *count > 0 && !label.is_empty());
    Ok(Budget {
        label: label.into(),
        max_down: Some(count.ok_or("write it like pair, or like ring=2")?),
    })
}

impl Proposal {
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
    async fn prepare(&self, hub: &Hub) -> Result<(Known, Value, Snapshot)> {
        let (mut spec, mut owner) = (RolloutSpec::default(), Value::Null);
        (spec.ignore_windows, spec.ignore_budgets) =
            (self.emergency.ignore_windows, self.emergency.ignore_budgets);
        match self.what.split_once('/') {
            Some(("release", name)) => {
                (spec.release, spec.selector) = (Some(name.into()), self.selector.clone());
            }
            Some(("appset", name)) => {
                ensure!(self.selector.is_none(), "an AppSet has its own selector; leave -l out");
                let (set, status) = hub.settled_set(name).await?;
                (spec.app_set, spec.revision, owner) =
                    (Some(name.into()), status.revision, set.as_owner());
                spec.strategy = set.spec::<AppSetSpec>()?.rollout;
            }
            _ => bail!("write what to roll out as appset/NAME or release/NAME"),
        }
        spec.strategy = self.strategy(spec.strategy);
        let snapshot =
            Snapshot::read(&hub.cluster, &Observer::default(), &hub.namespace, &spec).await?;
        let mut snapshot = snapshot.map_err(|why| anyhow!(why))?;
        for Budget { label, .. } in &self.budgets {
            ensure!(
                snapshot.sites.iter().any(|site| site.label(label).is_some()),
                "--budget: no site has the label {label}"
            );
        }
        let name = match &spec.app_set {
            Some(set) => Known::next_name(set, &snapshot.rollouts),
            None => Known::release_name("release", spec.goal(), &snapshot.rollouts),
        };
        let own = Known { name, born: Timestamp::MAX, spec, status: Default::default() };
        snapshot.rollouts.push(own.clone());
        Ok((own, owner, snapshot))
    }

    pub(super) async fn plan(&self, hub: &Hub, output: &Output) -> Result<()> {
        let (own, _, snapshot) = self.prepare(hub).await?;
        let (plan, waves) =
            (rehearse(&snapshot, &own, Timestamp::now()), own.spec.strategy.all_waves());
        output.print(&plan, || {
            let row = |(number, sites): (usize, &Vec<String>)| {
                let soak = GoDuration(own.spec.strategy.soak_of(Some(number))).to_string();
                let approval = if waves[number].approval { "yes" } else { "no" };
                let name = if number == 0 { "0 (canaries)".into() } else { number.to_string() };
                [name, sites.len().to_string(), soak, approval.into(), some_of(sites, sites.len())]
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
                let _ = writeln!(
                    text,
                    "Waiting for their windows: {}",
                    some_of(&plan.closed, plan.closed.len())
                );
            }
            text + &plan
                .left
                .iter()
                .map(|cause| format!("Not reached: {cause}\n"))
                .collect::<String>()
        })
    }

    pub(super) async fn start(&self, hub: &Hub) -> Result<Object> {
        let (Known { name, spec, .. }, owner, snapshot) = self.prepare(hub).await?;
        ensure!(
            snapshot.sites.iter().any(|site| snapshot.selector.matches(site)),
            "the selector picks no site"
        );
        self.emergency.announce();
        let name = ObjectRef::new(kinds::ROLLOUT, &hub.namespace, &name);
        let mut manifest =
            name.manifest(json!({"metadata": {"ownerReferences": owner}, "spec": spec}));
        drop_nulls(&mut manifest);
        Ok(hub.cluster.create(&Object::from_value(manifest)?).await?)
    }
}
