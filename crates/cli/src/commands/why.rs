//! `farside why`. It assesses the object anew, with the caller's own rights.

use std::fmt::Write;

use anyhow::{Context, Result};
use farside_api::{Cause, Kind, ObjectRef, kinds};
use farside_cluster::{ClusterReader, Observer};
use farside_diagnose::{Explainer, Explanation, Finding};
use jiff::Timestamp;

use crate::connection::{ClusterArgs, Hub};
use crate::output::{OutputArgs, cause_block};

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
    output: OutputArgs,
}

/// Takes what kubectl prints, and `KIND/NAMESPACE/NAME` as our own messages have it.
fn parse_object(text: &str) -> Result<ObjectRef> {
    let (kind_name, namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
        [kind_name, name] if !name.is_empty() => (kind_name, "", name),
        [kind_name, namespace, name] if !name.is_empty() => (kind_name, namespace, name),
        _ => anyhow::bail!("write it as KIND/NAME, such as nfdeployment/upf"),
    };
    let kind_name = kind_name.split('.').next().unwrap_or(kind_name).to_lowercase();
    let singular = kind_name.strip_suffix("ies").map(|stem| format!("{stem}y"));
    let singular = singular.as_deref().unwrap_or(kind_name.trim_end_matches('s'));
    let is_meant = |kind: &Kind| kind.name.eq_ignore_ascii_case(singular);
    let known = KINDS.into_iter().find(|(kind, short)| kind_name == *short || is_meant(kind));
    let names = || KINDS.map(|(kind, _)| kind.name.to_lowercase()).join(", ");
    let (kind, _) = known.with_context(|| format!("the kind must be one of {}", names()))?;
    Ok(ObjectRef::new(kind, namespace, name))
}

pub async fn run(Args { object: mut name, output }: Args, connection: &ClusterArgs) -> Result<()> {
    let hub = connection.open().await?;
    if name.namespace.is_empty() {
        name.namespace = hub.namespace.clone();
    }
    let explanation = Explanation::from(explain(&hub, &name).await?);
    output.print(&explanation, || {
        let root = explanation.root_cause.as_ref();
        let mut text = root.map(|cause| cause_block(cause, None) + "\n\n").unwrap_or_default();
        draw_tree(&explanation.finding, root, "", "", &mut text);
        text
    })
}

pub async fn explain(hub: &Hub, name: &ObjectRef) -> Result<Finding> {
    let object = hub.get_existing(name).await?;
    let clusters = hub.clusters_as_caller(&name.namespace).await;
    let observer = Observer::default();
    let explainer = Explainer {
        hub: ClusterReader::hub(&clusters, &observer).with_events_and_logs(),
        explain_app: |hub, app| Box::pin(farside_apps::explain(hub, app)),
        explain_function: |hub, function| {
            Box::pin(async move {
                let assessment = farside_nf::assess(hub, function, Timestamp::now()).await?;
                Ok(assessment.map(|assessment| assessment.finding))
            })
        },
        app_name: farside_apps::names::app,
    };
    explainer.explain(&object).await
}

/// `prefix` starts the finding's own line, and `margin` every line below it. The root cause is
/// printed above the tree, so it is not repeated.
fn draw_tree(
    finding: &Finding,
    root: Option<&Cause>,
    prefix: &str,
    margin: &str,
    text: &mut String,
) {
    let is_root =
        root.is_some_and(|root| root.message == Cause::from_message(&finding.message).message);
    let mark = if is_root { " (root cause)" } else { "" };
    let _ = writeln!(text, "{prefix}{} is {}{mark}", finding.object, finding.state);
    let bar = if finding.causes.is_empty() { " " } else { "│" };
    let message = finding.message.lines().filter(|_| !is_root);
    for line in message.chain(finding.detail.iter().flat_map(|detail| detail.lines())) {
        let _ = writeln!(text, "{margin}{bar}  {line}");
    }
    for (index, cause) in finding.causes.iter().enumerate() {
        let is_last = index + 1 == finding.causes.len();
        let (branch, below) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        draw_tree(cause, root, &format!("{margin}{branch}"), &format!("{margin}{below}"), text);
    }
}
