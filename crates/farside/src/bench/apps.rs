//! Planning a large application, and applying a chain of charts against a script that does the same.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use farside_artifacts::tied_command;
use farside_manifest::{Tree, to_yaml};
use farside_node::output_of;
use farside_sandbox::{BUSYBOX_IMAGE, Layout};
use serde_json::{Value, json};

use super::{Measurement, median};

const PLAN_TARGET_MS: f64 = 1000.0;
const CHAINED: usize = 10;
const ROUNDS: usize = 3;

/// An Armada application whose charts each have a Deployment, and each wait for the one before.
pub(super) fn package(name: &str, charts: usize, pods: u8, values: &Value) -> Result<Tree> {
    let document = |kind: &str, name: &str, data: Value| {
        to_yaml(
            &json!({"schema": format!("armada/{kind}/v1"), "metadata": {"name": name}, "data": data}),
        )
    };
    let (mut files, mut documents) = (Tree::default(), Vec::new());
    let names: Vec<_> = (0..charts).map(|number| format!("part-{number}")).collect();
    for part in &names {
        let (labels, container) =
            (json!({"app": part}), json!({"name": "main", "image": BUSYBOX_IMAGE}));
        let pod = json!({"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}});
        let spec = json!({"replicas": pods, "selector": {"matchLabels": labels}, "template": pod});
        let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": part}, "spec": spec});
        files.insert(&format!("charts/{part}/templates/a.yaml"), deployment.to_string())?;
        files.insert(
            &format!("charts/{part}/Chart.yaml"),
            format!("apiVersion: v2\nname: {part}\nversion: 1.0.0\n"),
        )?;
        let source = json!({"location": format!("{part}-1.0.0.tgz")});
        let chart = json!({"chart_name": part, "release": part, "namespace": name, "source": source, "test": false, "values": values});
        documents.push(document("Chart", part, chart)?);
    }
    documents.push(document(
        "ChartGroup",
        "all",
        json!({"sequenced": true, "chart_group": names}),
    )?);
    documents.push(document(
        "Manifest",
        name,
        json!({"release_prefix": "p", "chart_groups": ["all"]}),
    )?);
    files.insert("manifest.yaml", documents.join("---\n"))?;
    files.insert("metadata.yaml", format!("app_name: {name}\napp_version: 1.0-1\n"))?;
    Ok(files)
}

pub(super) async fn plan(given: Option<&Path>) -> Result<Measurement> {
    let made = tempfile::tempdir()?;
    let settings = |section| {
        (
            format!("section{section}"),
            (0..15)
                .map(|key| (format!("setting{key}"), "a value of usual length"))
                .collect::<Value>(),
        )
    };
    package("large", 30, 1, &(0..10).map(settings).collect())?.write_to(made.path())?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let (mut command, started) = (tied_command(std::env::current_exe()?), Instant::now());
        command
            .args("app plan -o json -n large -v 1.0-1".split(' '))
            .arg(given.unwrap_or(made.path()));
        output_of(command).await?;
        times.push(started.elapsed());
    }
    Ok(Measurement::at_most(
        "apps-plan",
        median(times).as_secs_f64() * 1000.0,
        "ms",
        PLAN_TARGET_MS,
    ))
}

/// A kubelet looks at its containers once a second, which hides most of what either side spends
/// between two charts. With no pods, that is all there is.
pub(super) async fn apply(layout: &Layout) -> Result<[Measurement; 2]> {
    Ok([race(layout, "apps-apply", 1).await?, race(layout, "apps-handover", 0).await?])
}

async fn race(layout: &Layout, figure: &'static str, pods: u8) -> Result<Measurement> {
    let run = async |cluster: &str, line: String| {
        let mut words = line.split(' ');
        let mut command = tied_command(layout.bin().join(words.next().unwrap_or_default()));
        command
            .args(words)
            .current_dir(layout.root())
            .env("HOME", layout.root())
            .env("KUBECONFIG", layout.kubeconfig(cluster));
        output_of(command).await
    };
    let helm = async |namespace: &str, package: &str, part: usize| {
        run("site-1", format!("helm upgrade --install --wait --create-namespace -n {namespace} p-part-{part} {package}/charts/part-{part}")).await
    };
    // Or the kubelet would stop one side's pods in the other's time. With a grace period, a pod
    // is listed until it has stopped.
    let emptied = async |namespace: &str| {
        run("site-1", format!("kubectl -n {namespace} wait --for=delete --timeout=5m pods --all"))
            .await
    };
    let (mut scripted, mut applied) = (Vec::new(), Vec::new());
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
    let (scripted, applied) = (median(scripted), median(applied));
    eprintln!("{figure}: {scripted:.2?} by script, and {applied:.2?} as an application");
    Ok(Measurement::at_most(figure, applied.div_duration_f64(scripted), "of a script's time", 1.0))
}
