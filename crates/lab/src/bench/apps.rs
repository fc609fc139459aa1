//! Planning a large application, and applying a chain of charts against a script that does the same.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use farside_artifacts::child_command;
use farside_manifest::{Tree, to_yaml};
use farside_node::output_of;
use farside_sandbox::{BUSYBOX_IMAGE, Layout};
use serde_json::{Value, json};

use super::{Measurement, median, sandbox_command};

const PLAN_TARGET_MS: f64 = 1000.0;
const CHAINED: usize = 10;
const ROUNDS: usize = 3;

/// An Armada application whose charts each have a Deployment, and each wait for the one before.
pub(super) fn package(name: &str, charts: usize, pods: u8, values: &Value) -> Result<Tree> {
    let document = |kind: &str, name: &str, data: Value| {
        let schema = format!("armada/{kind}/v1");
        to_yaml(&json!({"schema": schema, "metadata": {"name": name}, "data": data}))
    };
    let mut files = Tree::default();
    let mut documents = Vec::new();
    let names: Vec<_> = (0..charts).map(|number| format!("part-{number}")).collect();
    for part in &names {
        let labels = json!({"app": part});
        let container = json!({"name": "main", "image": BUSYBOX_IMAGE});
        let pod = json!({"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}});
        let spec = json!({"replicas": pods, "selector": {"matchLabels": labels}, "template": pod});
        let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": part}, "spec": spec});
        files.insert(&format!("charts/{part}/templates/a.yaml"), deployment.to_string())?;
        let metadata = format!("apiVersion: v2\nname: {part}\nversion: 1.0.0\n");
        files.insert(&format!("charts/{part}/Chart.yaml"), metadata)?;
        let source = json!({"location": format!("{part}-1.0.0.tgz")});
        let chart = json!({"chart_name": part, "release": part, "namespace": name, "source": source, "test": false, "values": values});
        documents.push(document("Chart", part, chart)?);
    }
    let group = json!({"sequenced": true, "chart_group": names});
    let manifest = json!({"release_prefix": "p", "chart_groups": ["all"]});
    documents
        .extend([document("ChartGroup", "all", group)?, document("Manifest", name, manifest)?]);
    files.insert("manifest.yaml", documents.join("---\n"))?;
    files.insert("metadata.yaml", format!("app_name: {name}\napp_version: 1.0-1\n"))?;
    Ok(files)
}

pub(super) async fn plan(given: Option<&Path>) -> Result<Measurement> {
    let made = tempfile::tempdir()?;
    let settings: Value =
        (0..15).map(|key| (format!("setting{key}"), "a value of usual length")).collect();
    let values = (0..10).map(|section| (format!("section{section}"), settings.clone())).collect();
    package("large", 30, 1, &values)?.write_to(made.path())?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let mut command = child_command(std::env::current_exe()?);
        let started = Instant::now();
        command.args("app plan -o json -n large -v 1.0-1".split(' '));
        command.arg(given.unwrap_or(made.path()));
        output_of(command).await?;
        times.push(started.elapsed());
    }
    Ok(Measurement::millis_at_most("apps-plan", median(times), PLAN_TARGET_MS))
}

/// A kubelet looks at its containers once a second, which hides most of what either side spends
/// between two charts. With no pods, that is all there is.
pub(super) async fn apply(layout: &Layout) -> Result<[Measurement; 2]> {
    let with_pods = compare(layout, "apps-apply", 1).await?;
    Ok([with_pods, compare(layout, "apps-handover", 0).await?])
}

/// Times a script and an application that install the same charts.
async fn compare(layout: &Layout, figure: &'static str, pods: u8) -> Result<Measurement> {
    let run =
        async |cluster, line: String| output_of(sandbox_command(layout, cluster, &line)).await;
    let helm = async |namespace: &str, package: &str, part: usize| {
        run("site-1", format!("helm upgrade --install --wait --create-namespace -n {namespace} p-part-{part} {package}/charts/part-{part}")).await
    };
    // Or the kubelet would stop one side's pods in the other's time. With a grace period, a pod
    // is listed until it has stopped.
    let emptied = async |namespace: &str| {
        run("site-1", format!("kubectl -n {namespace} wait --for=delete --timeout=5m pods --all"))
            .await
    };
    let mut scripted = Vec::new();
    let mut applied = Vec::new();
    for round in 0..ROUNDS {
        let [name, other, starter] =
            ["chain", "script", "starter"].map(|name| format!("{name}-{pods}-{round}"));
        package(&name, CHAINED, pods, &json!({}))?.write_to(&layout.root().join(&name))?;
        run("hub", format!("farside app upload {name} --site site-1")).await?;

        // Each side starts as a pod turns Ready, and so at the same point of the kubelet's second.
        helm(&starter, &name, 0).await?;
        let started = Instant::now();
        for part in 0..CHAINED {
            helm(&other, &name, part).await?;
        }
        scripted.push(started.elapsed());
        run("site-1", format!("kubectl -n {other} delete deployments --all")).await?;
        emptied(&other).await?;

        helm(&starter, &name, 1).await?;
        let started = Instant::now();
        run("hub", format!("farside app apply {name} --wait")).await?;
        applied.push(started.elapsed());
        run("hub", format!("farside app remove {name} --wait")).await?;
        emptied(&name).await?;
    }
    let scripted = median(scripted);
    let applied = median(applied);
    eprintln!("{figure}: {scripted:.2?} by script, and {applied:.2?} as an application");
    Ok(Measurement::at_most(figure, applied.div_duration_f64(scripted), "of a script's time", 1.0))
}
