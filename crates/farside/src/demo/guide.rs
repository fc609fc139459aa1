//! Shows each command as a user would type it, and runs that very line.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_api::nephio::{NfDeploymentStatus, NfState};
use farside_api::{ObjectRef, READY, kinds};
use farside_cluster::{Cluster, Observer};
use farside_sandbox::Layout;

use crate::output::print;

const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Guide<'a> {
    pub layout: &'a Layout,
    hub: Arc<Cluster>,
}

pub(super) fn heading(text: &str) -> Result<()> {
    print(&format!("\n## {text}"))
}

impl<'a> Guide<'a> {
    pub async fn new(layout: &'a Layout) -> Result<Self> {
        Ok(Self { layout, hub: layout.connect("hub").await? })
    }

    pub async fn run(&self, line: &str) -> Result<()> {
        ensure!(self.succeeds(line).await?, "`{line}` failed");
        Ok(())
    }

    pub async fn run_to_failure(&self, line: &str) -> Result<()> {
        ensure!(!self.succeeds(line).await?, "`{line}` was meant to fail");
        Ok(())
    }

    /// Runs a line of plain words, with no shell: a word in single quotes has no space in it.
    async fn succeeds(&self, line: &str) -> Result<bool> {
        print(&format!("$ {line}"))?;
        let mut words = line.split(' ').map(|word| word.trim_matches('\''));
        let program = self.layout.bin().join(words.next().unwrap_or_default());
        let mut command = tokio::process::Command::from(farside_artifacts::tied_command(program));
        command.args(words).current_dir(self.layout.root()).kill_on_drop(true);
        command.env("KUBECONFIG", self.layout.kubeconfig("hub")).env("HOME", self.layout.root());
        command.env("FARSIDE_CACHE", farside_artifacts::Supply::of_this_machine()?.cache());
        command.envs(std::env::vars().filter(|(name, _)| {
            name.starts_with("FARSIDE_") && name != "FARSIDE_CACHE" || name == "PATH"
        }));
        Ok(command.status().await?.success())
    }

    /// Waits until a function is in `state`, with `words` in its message.
    pub async fn expect(&self, function: &str, state: NfState, words: &str) -> Result<()> {
        let (observer, name) =
            (Observer::default(), ObjectRef::new(kinds::NF_DEPLOYMENT, "default", function));
        let mut last = String::new();
        let watch = async {
            loop {
                let found = observer.get(&self.hub, &name).await.ok().flatten();
                let status: NfDeploymentStatus =
                    found.and_then(|found| found.status().ok()).unwrap_or_default();
                last = status
                    .conditions
                    .get(READY)
                    .map(|ready| ready.message.clone())
                    .unwrap_or_default();
                if status.nfo_nf_deployment_status == Some(state) && last.contains(words) {
                    return;
                }
                observer.changed().await;
            }
        };
        let outcome = tokio::time::timeout(PATIENCE, watch).await;
        outcome.with_context(|| format!("{name} did not become {state}; it says: {last}"))
    }
}
