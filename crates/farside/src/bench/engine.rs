//! The engine against scripts that do the same work, on the hub's own cluster.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farside_api::{Kind, Object, ObjectRef, READY, kinds};
use farside_artifacts::{Program, Programs, Supply, tied_command};
use farside_cluster::{Cluster, Observer};
use farside_manifest::Tree;
use farside_node::output_of;
use farside_sandbox::{BUSYBOX_IMAGE, Layout, Origin};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::Measurement;
use super::gauges::Process;
use super::load::reach;

const RACED: usize = 100;
const SETTLED: usize = 1000;
const KUSTOMIZE_SPEEDUP: f64 = 2.0;

struct Rig<'a> {
    layout: &'a Layout,
    hub: Arc<Cluster>,
    origin: Origin,
    observer: Observer,
}

/// Its Deployment has no pods, as a kubelet's pace would hide the rest.
fn application(name: &str) -> [(&'static str, Value); 3] {
    let (labels, metadata) = (json!({"app": name}), json!({"name": name}));
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": BUSYBOX_IMAGE}]}});
    let workload = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": pod});
    let service = json!({"clusterIP": "None", "selector": labels, "ports": [{"port": 80}]});
    [
        (
            "map.yaml",
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"name": name}}),
        ),
        (
            "service.yaml",
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}),
        ),
        (
            "workload.yaml",
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": workload}),
        ),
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

impl Rig<'_> {
    async fn put(&self, kind: Kind, name: &str, spec: Value) -> Result<()> {
        let namespace = if kind == kinds::NAMESPACE { "" } else { "default" };
        let manifest = ObjectRef::new(kind, namespace, name).manifest(json!({"spec": spec}));
        Ok(self.hub.create(&Object::from_value(manifest)?).await.map(drop)?)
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
            if all.iter().filter(|own| own.conditions().is_true(READY)).count() == total {
                return Ok(());
            }
            let changed = tokio::time::timeout(Duration::from_secs(120), self.observer.changed());
            changed.await.with_context(|| format!("not every {} turned Ready", kind.name))?;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// `home` starts empty, so the command's caches are cold.
    fn command(&self, program: &Path, home: &str, line: &str) -> Command {
        let mut command = tied_command(program);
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
        stream::iter(0..RACED)
            .map(|number| each(name(number)))
            .buffer_unordered(at_once)
            .try_collect::<Vec<_>>()
            .await?;
        let took = started.elapsed();
        self.check(namespace).await.map(|()| took)
    }

    /// Waits for the controller manager to catch up too, so that the next side starts level.
    async fn check(&self, namespace: &str) -> Result<()> {
        let is_seen = |own: &&Object| own.at("/status/conditions").is_some();
        reach("Deployments exist", RACED, async || {
            Ok(self
                .hub
                .list(&kinds::DEPLOYMENT, namespace, "")
                .await?
                .iter()
                .filter(is_seen)
                .count())
        })
        .await?;
        tokio::time::sleep(Duration::from_secs(10)).await;
        Ok(())
    }

    async fn kustomizations(&self) -> Result<Measurement> {
        let mut files = Tree::default();
        for name in (0..RACED).map(name) {
            let parts = application(&name);
            let index = json!({"resources": parts.each_ref().map(|part| part.0), "labels": [{"pairs": {"part-of": name}}]});
            for (file, content) in parts.into_iter().chain([("kustomization.yaml", index)]) {
                files.insert(&format!("{name}/{file}"), content.to_string())?;
            }
        }
        files.write_to(&self.layout.root().join("folders"))?;
        self.origin.commit("git/folders", "main", &files)?;
        let programs = Programs::get(&Supply::of_this_machine()?, &[Program::Kustomize]).await?;
        let pipe = async |name: String| {
            let mut build = self.command(
                programs.path(Program::Kustomize)?,
                "piped",
                &format!("build folders/{name}"),
            );
            build.stdout(Stdio::piped());
            let mut build = tokio::process::Command::from(build).kill_on_drop(true).spawn()?;
            let mut apply = self.command(
                &self.layout.bin().join("kubectl"),
                "piped",
                "apply --server-side -n piped -f -",
            );
            apply.stdin(TryInto::<Stdio>::try_into(build.stdout.take().context("no pipe")?)?);
            let said = output_of(apply).await;
            ensure!(build.wait().await?.success(), "kustomize failed");
            said
        };
        let scripted = self.script("piped", 2, pipe).await?;

        self.put(kinds::NAMESPACE, "built", json!({})).await?;
        let (started, url) = (Instant::now(), self.origin.url("git/folders"));
        self.put(
            kinds::GIT_REPOSITORY,
            "folders",
            json!({"url": url, "ref": {"branch": "main"}, "interval": "1h"}),
        )
        .await?;
        let source = json!({"kind": "GitRepository", "name": "folders"});
        let spec = |number| json!({"sourceRef": source, "path": name(number), "targetNamespace": "built", "interval": "1h", "prune": true});
        self.deliver(kinds::KUSTOMIZATION, 0..RACED, spec).await?;
        let took = started.elapsed();
        self.check("built").await?;
        eprintln!("kustomizations: {scripted:.2?} by script, and {took:.2?} by the engine");
        Ok(Measurement::at_least(
            "kustomizations",
            scripted.div_duration_f64(took),
            "times a script's speed",
            KUSTOMIZE_SPEEDUP,
        ))
    }

    fn release(chart: &str, namespace: &str) -> Value {
        let source = json!({"kind": "HelmRepository", "name": "charts"});
        json!({"chart": {"spec": {"chart": chart, "sourceRef": source}}, "targetNamespace": namespace, "storageNamespace": namespace, "interval": "1h"})
    }

    async fn releases(&self) -> Result<[Measurement; 2]> {
        for name in (0..RACED).map(name) {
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
        let (waited, hurried) = (helm("waited", " --wait").await?, helm("hurried", "").await?);

        self.put(kinds::NAMESPACE, "released", json!({})).await?;
        let (started, url) = (Instant::now(), self.origin.url("charts/all"));
        self.put(kinds::HELM_REPOSITORY, "charts", json!({"url": url, "interval": "1h"})).await?;
        self.deliver(kinds::HELM_RELEASE, 0..RACED, |number| {
            Self::release(&name(number), "released")
        })
        .await?;
        let took = started.elapsed();
        eprintln!(
            "releases: {waited:.2?} by script, {hurried:.2?} with no --wait, and {took:.2?} by the engine"
        );
        Ok([
            Measurement::at_most(
                "releases",
                took.div_duration_f64(waited),
                "of a script's time",
                1.0,
            ),
            Measurement::of(
                "releases-no-wait",
                took.div_duration_f64(hurried),
                "of a script's time",
            ),
        ])
    }

    async fn routine_pass(&self) -> Result<[Measurement; 2]> {
        let spec = |number: usize| Self::release("small", &format!("settled-{}", number % 10));
        for number in 0..10 {
            self.put(kinds::NAMESPACE, &format!("settled-{number}"), json!({})).await?;
        }
        self.deliver(kinds::HELM_RELEASE, RACED..SETTLED, spec).await?;
        let hub = Process::at_hub(self.layout, "farside")?;
        let (faults, worked) = (hub.faults_of_children()?, hub.processor_seconds()?);
        ensure!(faults > 0.0, "the kernel does not count children's page faults");
        // It starts the same pass as the interval does, and the status says when that is over.
        let request =
            json!({"metadata": {"annotations": {farside_api::flux::REQUESTED_AT: "now"}}});
        let ask = async |number| {
            self.hub
                .merge(&ObjectRef::new(kinds::HELM_RELEASE, "default", &name(number)), &request)
                .await
                .map(drop)
        };
        stream::iter(0..SETTLED).map(ask).buffer_unordered(4).try_collect::<()>().await?;
        let is_done = |own: &&Arc<Object>| {
            own.at("/status/lastHandledReconcileAt").is_some() && own.conditions().is_true(READY)
        };
        reach("passes are made", SETTLED, async || {
            Ok(self
                .observer
                .list(&self.hub, &kinds::HELM_RELEASE, "default", "")
                .await?
                .iter()
                .filter(is_done)
                .count())
        })
        .await?;
        let each = (hub.processor_seconds()? - worked) * 1000.0 / SETTLED as f64;
        Ok([
            Measurement::at_most(
                "settled",
                hub.faults_of_children()? - faults,
                "page faults of child processes",
                0.0,
            ),
            Measurement::of("settled-pass", each, "ms of a core"),
        ])
    }
}

pub(super) async fn run(layout: &Layout) -> Result<Vec<Measurement>> {
    let (hub, origin) = (layout.connect("hub").await?, Origin::of(layout)?);
    let rig = Rig { layout, hub, origin, observer: Observer::default() };
    let mut figures = vec![rig.kustomizations().await?];
    figures.extend(rig.releases().await?);
    figures.extend(rig.routine_pass().await?);
    Ok(figures)
}
