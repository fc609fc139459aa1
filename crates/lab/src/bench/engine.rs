//! The engine against scripts that do the same work, on the hub's own cluster.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farside_api::{Kind, Object, ObjectRef, READY, kinds};
use farside_artifacts::{Mirrors, Program, Programs, child_command};
use farside_cluster::{Cluster, Observer};
use farside_manifest::Tree;
use farside_node::output_of;
use farside_sandbox::{BUSYBOX_IMAGE, Layout, Origin};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::Measurement;
use super::load_fleet::wait_for_count;
use super::probes::Process;

const COMPARED: usize = 100;
const SETTLED: usize = 1000;
const TARGET_SPEEDUP: f64 = 2.0;

struct EngineBench<'a> {
    layout: &'a Layout,
    hub: Arc<Cluster>,
    origin: Origin,
    observer: Observer,
}

/// Its Deployment has no pods, as a kubelet's pace would hide the rest.
fn application(name: &str) -> [(&'static str, Value); 3] {
    let labels = json!({"app": name});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": BUSYBOX_IMAGE}]}});
    let workload = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": pod});
    let service = json!({"clusterIP": "None", "selector": labels, "ports": [{"port": 80}]});
    let object = |kind: Kind, body| ObjectRef::new(kind, "", name).manifest(body);
    [
        ("map.yaml", object(kinds::CONFIG_MAP, json!({"data": {"name": name}}))),
        ("service.yaml", object(kinds::SERVICE, json!({"spec": service}))),
        ("workload.yaml", object(kinds::DEPLOYMENT, json!({"spec": workload}))),
    ]
}

fn chart(name: &str, templates: &[(&str, Value)]) -> Result<Tree> {
    let mut files = Tree::default();
    files.insert("Chart.yaml", format!("apiVersion: v2\nname: {name}\nversion: 1.0.0\n"))?;
    for (file, manifest) in templates {
        files.insert(&format!("templates/{file}"), manifest.to_string())?;
    }
    Ok(files)
}

fn name(number: usize) -> String {
    format!("app-{number}")
}

impl EngineBench<'_> {
    async fn put(&self, kind: Kind, name: &str, spec: Value) -> Result<()> {
        let namespace = if kind == kinds::NAMESPACE { "" } else { "default" };
        let manifest = ObjectRef::new(kind, namespace, name).manifest(json!({"spec": spec}));
        Ok(self.hub.create(&manifest).await.map(drop)?)
    }

    /// Makes objects, and waits until they and those before them are Ready.
    async fn deliver(
        &self,
        kind: Kind,
        numbers: std::ops::Range<usize>,
        spec: impl Fn(usize) -> Value,
    ) -> Result<()> {
        let total = numbers.end;
        let put = async |number| self.put(kind.clone(), &name(number), spec(number)).await;
        stream::iter(numbers).map(put).buffer_unordered(4).try_collect::<()>().await?;
        loop {
            let all = self.observer.list(&self.hub, &kind, "default", "").await?;
            if all.iter().filter(|object| object.conditions().is_true(READY)).count() == total {
                return Ok(());
            }
            let changed = tokio::time::timeout(Duration::from_secs(120), self.observer.changed());
            changed.await.with_context(|| format!("not every {} turned Ready", kind.name))?;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// `home` starts empty, so the command's caches are cold.
    fn command(&self, program: &Path, home: &str, line: &str) -> Command {
        let mut command = child_command(program);
        command
            .args(line.split(' '))
            .current_dir(self.layout.root())
            .env("HOME", self.layout.root().join(home));
        command.env("KUBECONFIG", self.layout.kubeconfig("hub"));
        command
    }

    /// Times a script for each application, in a namespace of the script's own.
    async fn script(
        &self,
        namespace: &str,
        at_once: usize,
        each: impl AsyncFn(String) -> Result<String>,
    ) -> Result<Duration> {
        self.put(kinds::NAMESPACE, namespace, json!({})).await?;
        let started = Instant::now();
        let runs = stream::iter(0..COMPARED).map(|number| each(name(number)));
        runs.buffer_unordered(at_once).try_collect::<Vec<_>>().await?;
        let took = started.elapsed();
        self.check(namespace).await.map(|()| took)
    }

    /// Waits for the controller manager to catch up too, so that the next side starts level.
    async fn check(&self, namespace: &str) -> Result<()> {
        let is_seen = |deployment: &&Object| deployment.conditions().iter().len() > 0;
        wait_for_count("Deployments exist", COMPARED, async || {
            let deployments = self.hub.list(&kinds::DEPLOYMENT, namespace, "").await?;
            Ok(deployments.iter().filter(is_seen).count())
        })
        .await?;
        tokio::time::sleep(Duration::from_secs(10)).await;
        Ok(())
    }

    async fn kustomizations(&self) -> Result<Measurement> {
        let mut files = Tree::default();
        for name in (0..COMPARED).map(name) {
            let parts = application(&name);
            let index = json!({"resources": parts.each_ref().map(|part| part.0), "labels": [{"pairs": {"part-of": name}}]});
            for (file, content) in parts.into_iter().chain([("kustomization.yaml", index)]) {
                files.insert(&format!("{name}/{file}"), content.to_string())?;
            }
        }
        files.write_to(&self.layout.root().join("folders"))?;
        self.origin.commit("git/folders", "main", &files)?;
        let programs = Programs::get(&Mirrors::from_env()?, &[Program::Kustomize]).await?;
        let pipe = async |name: String| {
            let kustomize = programs.path(Program::Kustomize)?;
            let mut build = self.command(kustomize, "piped", &format!("build folders/{name}"));
            build.stdout(Stdio::piped());
            let mut build = tokio::process::Command::from(build).kill_on_drop(true).spawn()?;
            let kubectl = self.layout.bin().join("kubectl");
            let mut apply = self.command(&kubectl, "piped", "apply --server-side -n piped -f -");
            apply.stdin(TryInto::<Stdio>::try_into(build.stdout.take().context("no pipe")?)?);
            let output = output_of(apply).await;
            ensure!(build.wait().await?.success(), "kustomize failed");
            output
        };
        let scripted = self.script("piped", 2, pipe).await?;

        self.put(kinds::NAMESPACE, "built", json!({})).await?;
        let started = Instant::now();
        let url = self.origin.url("git/folders");
        let repository = json!({"url": url, "ref": {"branch": "main"}, "interval": "1h"});
        self.put(kinds::GIT_REPOSITORY, "folders", repository).await?;
        let source = json!({"kind": "GitRepository", "name": "folders"});
        let spec = |number| json!({"sourceRef": source, "path": name(number), "targetNamespace": "built", "interval": "1h", "prune": true});
        self.deliver(kinds::KUSTOMIZATION, 0..COMPARED, spec).await?;
        let took = started.elapsed();
        self.check("built").await?;
        eprintln!("kustomizations: {scripted:.2?} by script, and {took:.2?} by the engine");
        let speedup = scripted.div_duration_f64(took);
        Ok(Measurement::at_least(
            "kustomizations",
            speedup,
            "times a script's speed",
            TARGET_SPEEDUP,
        ))
    }

    fn release(chart: &str, namespace: &str) -> Value {
        let source = json!({"kind": "HelmRepository", "name": "charts"});
        json!({"chart": {"spec": {"chart": chart, "sourceRef": source}}, "targetNamespace": namespace, "storageNamespace": namespace, "interval": "1h"})
    }

    async fn releases(&self) -> Result<[Measurement; 2]> {
        for name in (0..COMPARED).map(name) {
            let files = chart(&name, &application(&name))?;
            files.write_to(&self.layout.root().join("charts").join(name))?;
            self.origin.publish_chart("charts/all", &files)?;
        }
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "{{ .Release.Name }}"}});
        self.origin.publish_chart("charts/all", &chart("small", &[("map.yaml", map)])?)?;
        let helm = async |namespace: &str, flags: &str| {
            let install = async |name: String| {
                let line = format!("upgrade --install {name} charts/{name} -n {namespace}{flags}");
                output_of(self.command(&self.layout.bin().join("helm"), namespace, &line)).await
            };
            self.script(namespace, 4, install).await
        };
        let waited = helm("waited", " --wait").await?;
        let hurried = helm("hurried", "").await?;

        self.put(kinds::NAMESPACE, "released", json!({})).await?;
        let started = Instant::now();
        let url = self.origin.url("charts/all");
        self.put(kinds::HELM_REPOSITORY, "charts", json!({"url": url, "interval": "1h"})).await?;
        let spec = |number| Self::release(&name(number), "released");
        self.deliver(kinds::HELM_RELEASE, 0..COMPARED, spec).await?;
        let took = started.elapsed();
        eprintln!(
            "releases: {waited:.2?} by script, {hurried:.2?} with no --wait, and {took:.2?} by the engine"
        );
        let unit = "of a script's time";
        Ok([
            Measurement::at_most("releases", took.div_duration_f64(waited), unit, 1.0),
            Measurement::new("releases-no-wait", took.div_duration_f64(hurried), unit),
        ])
    }

    async fn periodic_reconcile(&self) -> Result<[Measurement; 2]> {
        let spec = |number: usize| Self::release("small", &format!("settled-{}", number % 10));
        for number in 0..10 {
            self.put(kinds::NAMESPACE, &format!("settled-{number}"), json!({})).await?;
        }
        self.deliver(kinds::HELM_RELEASE, COMPARED..SETTLED, spec).await?;
        let hub = Process::at_hub(self.layout, "farside")?;
        let faults = hub.faults_of_children()?;
        let worked = hub.processor_seconds()?;
        ensure!(faults > 0.0, "the kernel does not count children's page faults");
        // It starts the same pass as the interval does, and the status says when that is over.
        let request =
            json!({"metadata": {"annotations": {farside_api::flux::REQUESTED_AT: "now"}}});
        let ask = async |number| {
            let release = ObjectRef::new(kinds::HELM_RELEASE, "default", &name(number));
            self.hub.merge_patch(&release, &request).await.map(drop)
        };
        stream::iter(0..SETTLED).map(ask).buffer_unordered(4).try_collect::<()>().await?;
        let is_done = |release: &&Arc<Object>| {
            release.at("/status/lastHandledReconcileAt").is_some()
                && release.conditions().is_true(READY)
        };
        wait_for_count("passes are made", SETTLED, async || {
            let all = self.observer.list(&self.hub, &kinds::HELM_RELEASE, "default", "").await?;
            Ok(all.iter().filter(is_done).count())
        })
        .await?;
        let each = (hub.processor_seconds()? - worked) * 1000.0 / SETTLED as f64;
        let new_faults = hub.faults_of_children()? - faults;
        Ok([
            Measurement::at_most("settled", new_faults, "page faults of child processes", 0.0),
            Measurement::new("settled-pass", each, "ms of a core"),
        ])
    }
}

pub(super) async fn run(layout: &Layout) -> Result<Vec<Measurement>> {
    let hub = layout.connect("hub").await?;
    let origin = Origin::from_layout(layout)?;
    let bench = EngineBench { layout, hub, origin, observer: Observer::default() };
    let mut measurements = vec![bench.kustomizations().await?];
    measurements.extend(bench.releases().await?);
    measurements.extend(bench.periodic_reconcile().await?);
    Ok(measurements)
}
