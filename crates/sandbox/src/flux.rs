//! Flux's own controllers, as processes beside a sandbox, to compare the engine with.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use farside_api::{ObjectRef, kinds};
use farside_artifacts::child_command;
use farside_cluster::Cluster;
use farside_manifest::read_inputs;
use farside_node::Supervisor;
use serde_json::json;
use tokio::sync::oneshot;

use crate::{BUSYBOX_IMAGE, Layout, free_port};

/// A file in the folder of other projects' programs.
pub fn peer(name: &str) -> Result<PathBuf> {
    let advice = "CONTRIBUTING.md says how to fill it";
    let folder = std::env::var_os("FARSIDE_PEERS");
    let folder = folder.with_context(|| format!("set FARSIDE_PEERS to a folder; {advice}"))?;
    let path = std::path::absolute(folder)?.join(name);
    ensure!(path.exists(), "FARSIDE_PEERS has no {name}; {advice}");
    Ok(path)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FluxController {
    Source,
    Kustomize,
    Helm,
}

impl FluxController {
    pub const ALL: [Self; 3] = [Self::Source, Self::Kustomize, Self::Helm];

    pub fn name(self) -> &'static str {
        match self {
            Self::Source => "source-controller",
            Self::Kustomize => "kustomize-controller",
            Self::Helm => "helm-controller",
        }
    }
}

/// The controllers run until this is dropped.
pub struct Flux {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<std::thread::JoinHandle<Result<()>>>,
}

impl Flux {
    /// The Deployment that tells Farside that Flux is deployed. It has no pods.
    pub fn marker() -> ObjectRef {
        ObjectRef::new(kinds::DEPLOYMENT, "kube-system", FluxController::Helm.name())
    }

    pub fn logs(layout: &Layout) -> PathBuf {
        layout.root().join("flux/log")
    }

    /// Does to a cluster what `flux install` would. Farside then turns its engine off.
    pub async fn install(cluster: &Cluster) -> Result<()> {
        let labels = json!({"app.kubernetes.io/part-of": "flux"});
        let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": BUSYBOX_IMAGE}]}});
        let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": pod});
        let marker = Self::marker().manifest(json!({"metadata": {"labels": labels}, "spec": spec}));
        cluster.apply("flux", &marker).await?;
        for document in read_inputs(&[peer("crds")?])? {
            cluster.apply("flux", &document.value).await?;
            cluster.await_crd(&document.value).await?;
        }
        Ok(())
    }

    /// Against `hub` or a site, with default settings but for what `configure` adds.
    pub fn start(
        layout: &Layout,
        cluster: &str,
        controllers: &[FluxController],
        configure: impl Fn(FluxController, &mut Command),
    ) -> Result<Self> {
        let folder = layout.root().join("flux");
        std::fs::create_dir_all(folder.join("storage"))?;
        // A sandbox that resumes writes its kubeconfig again.
        std::fs::copy(layout.kubeconfig(cluster), folder.join("kubeconfig"))?;
        // Each would listen on every address.
        let address = || anyhow::Ok(format!("127.0.0.1:{}", free_port()?));
        let mut commands = Vec::new();
        for &controller in controllers {
            let mut command = child_command(peer(controller.name())?);
            command.env("KUBECONFIG", folder.join("kubeconfig"));
            command.env("HOME", &folder).env("TMPDIR", &folder);
            command.args(["--metrics-addr", &address()?, "--health-addr", &address()?]);
            if controller == FluxController::Source {
                let storage = address()?;
                command.args(["--storage-addr", &storage, "--storage-adv-addr", &storage]);
                command.arg("--storage-path").arg(folder.join("storage"));
            }
            configure(controller, &mut command);
            commands.push((controller.name(), command));
        }
        let (stop, stopped) = oneshot::channel();
        let logs = Self::logs(layout);
        // They may outlive the caller's runtime.
        let thread = std::thread::spawn(move || {
            tokio::runtime::Runtime::new()?.block_on(async {
                let mut supervisor = Supervisor::new(&logs)?;
                for (name, command) in commands {
                    supervisor.start(name, command)?;
                }
                let _ = stopped.await;
                Ok(())
            })
        });
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for Flux {
    fn drop(&mut self) {
        self.stop = None;
        if let Some(Ok(Err(error))) = self.thread.take().map(|thread| thread.join()) {
            eprintln!("Flux's controllers did not start: {error:#}");
        }
    }
}
