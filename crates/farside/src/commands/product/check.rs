//! `farside product check`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::product::Outcome;
use farside_api::{LabelSelector, ObjectRef, group_causes, kinds};
use farside_cluster::Cluster;
use farside_link::HubInfo;
use farside_products::crds::Bundle;
use farside_products::discovery::{Finding, Survey, worst};
use farside_products::{Depot, Jobs, Order};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::json;

use super::{Given, Inputs};
use crate::connection::{Connection, Hub};
use crate::output::{Output, wide_table};

const SITES_AT_ONCE: usize = 16;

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
    output: Output,
}

#[derive(Serialize)]
struct Checked {
    site: String,
    checks: Vec<Finding>,
}

fn finding(check: &str, outcome: Result<String, String>) -> Finding {
    let (outcome, message) =
        outcome.map_or_else(|why| (Outcome::Fail, why), |said| (Outcome::Pass, said));
    Finding { check: check.into(), node: None, outcome, message }
}

impl Args {
    async fn targets(&self, hub: &Hub) -> Result<Vec<(String, Arc<Cluster>)>> {
        if self.sites.is_empty() && self.selector.is_none() && !self.all_sites {
            return Ok(vec![("cluster".into(), hub.cluster.clone())]);
        }
        let (info, all) = (
            HubInfo::read(&hub.cluster).await?,
            hub.cluster.list(&kinds::SITE, &hub.namespace, "").await?,
        );
        for name in &self.sites {
            let site = ObjectRef::new(kinds::SITE, &hub.namespace, name);
            ensure!(
                all.iter().any(|own| own.name() == name),
                "{site} does not exist; check the name, and -n"
            );
        }
        let is_picked = |site: &&farside_api::Object| {
            self.all_sites
                || self.sites.iter().any(|name| name == site.name())
                || self.selector.as_ref().is_some_and(|own| own.matches(site))
        };
        let connect = |site: &farside_api::Object| {
            anyhow::Ok((
                site.name().into(),
                Cluster::connect("it", info.config(&hub.cluster, Some(&site.reference()))?)?,
            ))
        };
        let picked: Vec<_> = all.iter().filter(is_picked).map(connect).collect::<Result<_>>()?;
        ensure!(
            !picked.is_empty(),
            "no site of the namespace {} is picked; check -l, and -n",
            hub.namespace
        );
        Ok(picked)
    }

    async fn check(
        &self,
        given: &Given,
        order: &Order<'_>,
        (site, cluster): (String, Arc<Cluster>),
    ) -> Result<Checked> {
        let jobs = Jobs::prepare(
            cluster.clone(),
            self.image.clone(),
            format!("check-{}", farside_link::random_hex(8)),
        )
        .await;
        let survey = match &jobs {
            Ok(jobs) => Survey::as_caller(jobs).await,
            Err(why) => Survey::failed(why.clone()),
        };
        if let Ok(jobs) = &jobs {
            // They expire by themselves too.
            let _ = jobs.clear().await;
        }
        if let Some(folder) = &self.save_facts {
            farside_node::write_private(
                folder.join(format!("{site}.json")),
                format!("{:#}\n", json!({"v1": survey})),
            )?;
        }
        let components = order.components(Some(&survey.facts()));
        let mut checks = order.judge(&survey, components.as_deref().unwrap_or_default());
        let depot = Depot {
            fetch: super::fetch(),
            cluster,
            namespace: given.namespace.clone(),
            registry: given.spec.registry.clone(),
        };
        let crds = async {
            Bundle::gather(&given.recipe.spec, &depot).await?.needs.rehearse(&depot.cluster).await
        };
        checks.push(finding(
            "CRDs",
            crds.await.map(|count| format!("{count} would be installed or upgraded")),
        ));
        checks.push(finding(
            "Values",
            components.map(|all| format!("{} components would be installed", all.len())),
        ));
        Ok(Checked { site, checks })
    }

    pub(super) async fn run(self, connection: &Connection) -> Result<()> {
        let all = self.files.instances()?;
        let [given] = &all[..] else {
            return Err(anyhow!("the input describes {} instances; give one", all.len()));
        };
        let (order, hub) = (given.order()?, connection.open().await?);
        let each =
            stream::iter(self.targets(&hub).await?).map(|target| self.check(given, &order, target));
        let all: Vec<_> = each.buffered(SITES_AT_ONCE).try_collect().await?;
        let mut names: Vec<_> = all
            .first()
            .context("there is nothing to check")?
            .checks
            .iter()
            .map(|own| own.check.clone())
            .collect();
        names.dedup();
        self.output.print(&all, || {
            let row = |own: &Checked| {
                let worst = worst(&own.checks);
                let cells = names
                    .iter()
                    .map(|name| worst.get(name).map(Outcome::to_string).unwrap_or_default());
                [own.site.clone()].into_iter().chain(cells).collect()
            };
            let mut text = wide_table(
                ["SITE".to_owned()].into_iter().chain(names.clone()).collect(),
                all.iter().map(row),
            ) + "\n";
            for outcome in [Outcome::Fail, Outcome::Warn] {
                let troubles = all.iter().flat_map(|site| {
                    site.checks
                        .iter()
                        .filter(|own| own.outcome == outcome)
                        .map(|own| (site.site.as_str(), own.to_string()))
                });
                text.extend(
                    group_causes(troubles, usize::MAX, 5).iter().map(|cause| format!("\n{cause}")),
                );
            }
            text
        })?;
        let failed = all
            .iter()
            .filter(|site| site.checks.iter().any(|own| own.outcome == Outcome::Fail))
            .count();
        ensure!(failed == 0, "a check fails at {failed} of {}", all.len());
        Ok(())
    }
}
