//! `farside why`. It judges anew, with the caller's own rights.

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{Context, Result};
use farside_api::site::SiteSecret;
use farside_api::{Kind, ObjectRef, kinds};
use farside_cluster::{Cluster, Clusters, Live, Observer};
use farside_diagnose::{Finding, examine, is_flux_member, is_flux_source, judge, source_finding};
use farside_link::HubInfo;
use jiff::Timestamp;

use crate::connection::Connection;
use crate::output::Output;

/// Each kind, and its short name.
const KINDS: [(Kind, &str); 10] = [
    (kinds::NF_DEPLOYMENT, "nf"),
    (kinds::HELM_RELEASE, "hr"),
    (kinds::KUSTOMIZATION, "ks"),
    (kinds::GIT_REPOSITORY, "gitrepo"),
    (kinds::HELM_REPOSITORY, "helmrepo"),
    (kinds::DEPLOYMENT, "deploy"),
    (kinds::STATEFUL_SET, "sts"),
    (kinds::DAEMON_SET, "ds"),
    (kinds::JOB, "job"),
    (kinds::POD, "po"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The object, such as nfdeployment/upf or hr/upf
    #[arg(value_name = "KIND/NAME", value_parser = parse_object)]
    object: ObjectRef,
    #[command(flatten)]
    output: Output,
}

/// Takes what kubectl prints, and `KIND/NAMESPACE/NAME` as our own messages have it.
fn parse_object(text: &str) -> Result<ObjectRef, String> {
    let (word, namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
        [word, name] if !name.is_empty() => (word, "", name),
        [word, namespace, name] if !name.is_empty() => (word, namespace, name),
        _ => return Err("write it as KIND/NAME, such as nfdeployment/upf".into()),
    };
    let word = word.split('.').next().unwrap_or(word).to_lowercase();
    let singular = word
        .strip_suffix("ies")
        .map_or(word.trim_end_matches('s').into(), |stem| format!("{stem}y"));
    let known = KINDS
        .into_iter()
        .find(|(kind, short)| word == *short || kind.name.eq_ignore_ascii_case(&singular));
    let names = || KINDS.map(|(kind, _)| kind.name.to_lowercase()).join(", ");
    Ok(ObjectRef::new(
        known.ok_or_else(|| format!("the kind must be one of {}", names()))?.0,
        namespace,
        name,
    ))
}

pub async fn run(Args { object: mut name, output }: Args, connection: &Connection) -> Result<()> {
    let hub = connection.open().await?;
    if name.namespace.is_empty() {
        name.namespace = hub.namespace;
    }
    let object = hub.cluster.get(&name).await?;
    let object =
        object.with_context(|| format!("{name} does not exist; check the name, and -n"))?;
    let own_ways = own_ways(&hub.cluster, &name.namespace).await.unwrap_or_default();
    let (clusters, observer) = (Clusters::for_person(hub.cluster, own_ways), Observer::default());
    let (live, now) = (Live::hub(&clusters, &observer).with_events_and_logs(), Timestamp::now());
    let finding = if is_flux_member(&name.kind) {
        judge(&live, &object, None, now).await?.finding
    } else if is_flux_source(&name.kind) {
        source_finding(&object)
    } else if name.kind == kinds::NF_DEPLOYMENT
        && let Some(assessment) = farside_nf::assess(&live, &object, now).await?
    {
        assessment.finding
    } else {
        examine(&live, &object, now).await
    };
    output.print(&finding, || {
        let mut text = String::new();
        draw(&finding, "", "", &mut text);
        text
    })
}

/// The caller's way through the proxy to each Site. Any other cluster is reached by its Secret, if
/// the caller may read that.
async fn own_ways(hub: &Cluster, namespace: &str) -> Result<HashMap<ObjectRef, kube::Config>> {
    let (info, mut ways) = (HubInfo::read(hub).await?, HashMap::new());
    for site in hub.list(&kinds::SITE, namespace, "").await? {
        let site = site.reference();
        ways.insert(SiteSecret::Kubeconfig.of(&site), info.config(hub, Some(&site))?);
    }
    Ok(ways)
}

/// `lead` starts the finding's own line, and `margin` every line below it.
fn draw(finding: &Finding, lead: &str, margin: &str, text: &mut String) {
    let _ = writeln!(text, "{lead}{} is {}", finding.object, finding.state);
    let bar = if finding.causes.is_empty() { " " } else { "│" };
    for line in
        finding.message.lines().chain(finding.detail.iter().flat_map(|detail| detail.lines()))
    {
        let _ = writeln!(text, "{margin}{bar}  {line}");
    }
    for (index, cause) in finding.causes.iter().enumerate() {
        let (branch, below) = if index + 1 == finding.causes.len() {
            ("└─ ", "   ")
        } else {
            ("├─ ", "│  ")
        };
        draw(cause, &format!("{margin}{branch}"), &format!("{margin}{below}"), text);
    }
}
