//! `farside why`. It judges anew, with the caller's own rights.

mod fleet;

use std::fmt::Write;

use anyhow::{Context, Result};
use farside_api::{Kind, ObjectRef, kinds};
use farside_cluster::{Live, Observer};
use farside_diagnose::{
    Finding, HealthRules, Verdict, examine, is_flux_member, is_flux_source, judge, source_finding,
};
use jiff::Timestamp;

use crate::connection::{Connection, Hub};
use crate::output::Output;

/// Each kind, and its short name.
const KINDS: [(Kind, &str); 15] = [
    (kinds::SITE, "site"),
    (kinds::APP_SET, "appset"),
    (kinds::ROLLOUT, "rollout"),
    (kinds::APP, "app"),
    (kinds::NF_DEPLOYMENT, "nf"),
    (kinds::HELM_RELEASE, "hr"),
    (kinds::KUSTOMIZATION, "ks"),
    (kinds::GIT_REPOSITORY, "gitrepo"),
    (kinds::HELM_REPOSITORY, "helmrepo"),
    (kinds::OCI_REPOSITORY, "ocirepo"),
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
        name.namespace = hub.namespace.clone();
    }
    let finding = explain(&hub, &name).await?;
    output.print(&finding, || {
        let mut text = String::new();
        draw(&finding, "", "", &mut text);
        text
    })
}

pub async fn explain(hub: &Hub, name: &ObjectRef) -> Result<Finding> {
    let object = hub.cluster.get(name).await?;
    let object =
        object.with_context(|| format!("{name} does not exist; check the name, and -n"))?;
    let (clusters, observer) = (hub.own_clusters(&name.namespace).await, Observer::default());
    let (live, now) = (Live::hub(&clusters, &observer).with_events_and_logs(), Timestamp::now());
    Ok(if is_flux_member(&name.kind) {
        let Verdict { mut finding, locals, .. } = judge(&live, &object, None, now).await?;
        for local in locals.into_iter().flatten() {
            if !finding.causes.contains(&local.finding) {
                finding.causes.push(local.finding);
            }
        }
        finding
    } else if [kinds::SITE, kinds::APP_SET, kinds::ROLLOUT].contains(&name.kind) {
        fleet::explain(&live, &object).await?
    } else if name.kind == kinds::APP {
        farside_apps::explain(&live, &object).await?
    } else if is_flux_source(&name.kind) {
        source_finding(&object)
    } else if name.kind == kinds::NF_DEPLOYMENT
        && let Some(assessment) = farside_nf::assess(&live, &object, now).await?
    {
        assessment.finding
    } else {
        examine(&live, &object, &HealthRules::default(), now).await
    })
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
