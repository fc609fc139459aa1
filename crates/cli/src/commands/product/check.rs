//! `farside product check`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::product::Outcome;
use farside_api::{LabelSelector, Object, group_causes, kinds};
use farside_cluster::Cluster;
use farside_link::HubInfo;
use farside_products::crds::Bundle;
use farside_products::discovery::{DiscoverySnapshot, Finding, worst_outcomes};
use farside_products::{Jobs, RegistryClient, ResolvedInstance};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::json;

use super::{Inputs, InstanceInput};
use crate::connection::{ClusterArgs, Hub};
use crate::output::{OutputArgs, or_empty, wide_table};

const CONCURRENT_SITES: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Inputs,
    /// Check this site, through the hub; may repeat [default: the cluster itself]
    #[arg(long = "site", value_name = "NAME", group = "some")]
    sites: Vec<String>,
    /// Check the sites that have these labels
    #[arg(short = 'l', long, group = "some")]
    selector: Option<LabelSelector>,
    /// Check every site of the namespace
    #[arg(long, group = "some")]
    all_sites: bool,
    /// An image of this program, for the Jobs that look at nodes [default: the one that Farside runs there]
    #[arg(long)]
    image: Option<String>,
    /// Write each cluster's facts to this folder, for `product plan --facts`
    #[arg(long, value_name = "FOLDER")]
    save_facts: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct SiteChecks {
    site: String,
    checks: Vec<Finding>,
}

impl SiteChecks {
    fn with(&self, outcome: Outcome) -> impl Iterator<Item = &Finding> {
        self.checks.iter().filter(move |finding| finding.outcome == outcome)
    }
}

fn finding(check: &str, outcome: Result<String, impl ToString>) -> Finding {
    let (outcome, message) = match outcome {
        Ok(message) => (Outcome::Pass, message),
        Err(why) => (Outcome::Fail, why.to_string()),
    };
    Finding { check: check.into(), node: None, outcome, message }
}

impl Args {
    async fn targets(&self, hub: &Hub) -> Result<Vec<(String, Arc<Cluster>)>> {
        if self.sites.is_empty() && self.selector.is_none() && !self.all_sites {
            return Ok(vec![("cluster".into(), hub.cluster.clone())]);
        }
        let info = HubInfo::read(&hub.cluster).await?;
        let all = hub.list(kinds::SITE).await?;
        for name in &self.sites {
            let exists = all.iter().any(|site| site.name() == name);
            ensure!(
                exists,
                "{} does not exist; check the name, and -n",
                hub.object_ref(kinds::SITE, name)
            );
        }
        let is_selected = |site: &&Object| {
            self.all_sites
                || self.sites.iter().any(|name| name == site.name())
                || self.selector.as_ref().is_some_and(|selector| selector.matches(site))
        };
        let mut selected = Vec::new();
        for site in all.iter().filter(is_selected) {
            let config = info.config(&hub.cluster, Some(&site.object_ref()))?;
            selected.push((site.name().into(), Cluster::connect("it", config)?));
        }
        let namespace = &hub.namespace;
        ensure!(
            !selected.is_empty(),
            "no site of the namespace {namespace} is picked; check -l, and -n"
        );
        Ok(selected)
    }

    async fn check(
        &self,
        instance: &InstanceInput,
        resolved: &ResolvedInstance<'_>,
        (site, cluster): (String, Arc<Cluster>),
    ) -> Result<SiteChecks> {
        let run = format!("check-{}", farside_link::random_hex(8));
        let jobs = Jobs::prepare(cluster.clone(), self.image.clone(), run).await;
        let snapshot = match &jobs {
            Ok(jobs) => DiscoverySnapshot::as_caller(jobs).await,
            Err(why) => DiscoverySnapshot::failed(why.clone()),
        };
        if let Ok(jobs) = &jobs {
            // They expire by themselves too.
            let _ = jobs.clear().await;
        }
        if let Some(folder) = &self.save_facts {
            let facts = format!("{:#}\n", json!({"v1": snapshot}));
            farside_node::write_private(folder.join(format!("{site}.json")), facts)?;
        }
        let components = resolved.components(Some(&snapshot.facts()));
        let mut checks =
            resolved.evaluate_checks(&snapshot, components.as_deref().unwrap_or_default());
        let registry = RegistryClient {
            fetcher: Default::default(),
            cluster,
            namespace: instance.namespace.clone(),
            registry: instance.spec.registry.clone(),
        };
        let crds = async {
            let bundle = Bundle::fetch(&instance.compiled.spec, &registry).await?;
            bundle.needs.apply_dry_run(&registry.cluster).await
        };
        let crds = crds.await.map(|count| format!("{count} would be installed or upgraded"));
        let values = components.map(|all| format!("{} components would be installed", all.len()));
        checks.extend([finding("CRDs", crds), finding("Values", values)]);
        Ok(SiteChecks { site, checks })
    }

    pub(super) async fn run(self, connection: &ClusterArgs) -> Result<()> {
        let all = self.files.instances()?;
        let [instance] = &all[..] else {
            return Err(anyhow!("the input describes {} instances; give one", all.len()));
        };
        let resolved = instance.resolved()?;
        let hub = connection.open().await?;
        let targets = self.targets(&hub).await?;
        let each = stream::iter(targets).map(|target| self.check(instance, &resolved, target));
        let all: Vec<_> = each.buffered(CONCURRENT_SITES).try_collect().await?;
        let first = all.first().context("there is nothing to check")?;
        let mut names: Vec<_> = first.checks.iter().map(|finding| finding.check.clone()).collect();
        names.dedup();
        self.output.print(&all, || {
            let row = |site: &SiteChecks| {
                let worst = worst_outcomes(&site.checks);
                let cells = names.iter().map(|name| or_empty(&worst.get(name)));
                [site.site.clone()].into_iter().chain(cells).collect()
            };
            let header = ["SITE".to_owned()].into_iter().chain(names.clone()).collect();
            let mut text = wide_table(header, all.iter().map(row)) + "\n";
            for outcome in [Outcome::Fail, Outcome::Warn] {
                let problems = all.iter().flat_map(|site| {
                    site.with(outcome).map(|finding| (site.site.as_str(), finding.to_string()))
                });
                let causes = group_causes(problems, usize::MAX, 5);
                text.extend(causes.iter().map(|cause| format!("\n{cause}")));
            }
            text
        })?;
        let failed = all.iter().filter(|site| site.with(Outcome::Fail).next().is_some()).count();
        ensure!(failed == 0, "a check fails at {failed} of {}", all.len());
        Ok(())
    }
}
