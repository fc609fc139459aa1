//! Shows each command as a user would type it, and runs that very line.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_api::nephio::{NfDeploymentStatus, NfState};
use farside_api::{ObjectRef, READY, kinds};
use farside_cli::output::print;
use farside_cluster::{Cluster, Observer};
use farside_sandbox::Layout;

const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Terminal<'a> {
    pub layout: &'a Layout,
    hub: Arc<Cluster>,
}

pub(super) fn heading(text: &str) -> Result<()> {
    print(&format!("\n## {text}"))
}

impl<'a> Terminal<'a> {
    pub async fn new(layout: &'a Layout) -> Result<Self> {
        Ok(Self { layout, hub: layout.connect("hub").await? })
    }

    /// Runs kubectl against the first site.
    pub async fn run_at_site(&self, arguments: &str) -> Result<()> {
        self.run(&format!("kubectl --kubeconfig site-1.kubeconfig {arguments}")).await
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
        let mut command = tokio::process::Command::from(farside_artifacts::child_command(program));
        command.args(words).current_dir(self.layout.root()).kill_on_drop(true);
        command.env("KUBECONFIG", self.layout.kubeconfig("hub")).env("HOME", self.layout.root());
        let is_passed_on = |name: &str| name.starts_with("FARSIDE_") || name == "PATH";
        command.envs(std::env::vars().filter(|(name, _)| is_passed_on(name)));
        command.env("FARSIDE_CACHE", farside_artifacts::Mirrors::from_env()?.cache());
        Ok(command.status().await?.success())
    }

    /// Waits until a function is in `state`, with `words` in its message.
    pub async fn wait_for_state(&self, function: &str, state: NfState, words: &str) -> Result<()> {
        let observer = Observer::default();
        let name = ObjectRef::new(kinds::NF_DEPLOYMENT, "default", function);
        let mut last = String::new();
        let watch = async {
            loop {
                let found = observer.get(&self.hub, &name).await.ok().flatten();
                let status: NfDeploymentStatus =
                    found.and_then(|found| found.status().ok()).unwrap_or_default();
                let ready = status.conditions.get(READY);
                last = ready.map(|ready| ready.message.clone()).unwrap_or_default();
                if status.nfo_nf_deployment_status == Some(state) && last.contains(words) {
                    return;
                }
                observer.changed().await;
            }
        };
        let outcome = tokio::time::timeout(TIMEOUT, watch).await;
        outcome.with_context(|| format!("{name} did not become {state}; it says: {last}"))
    }
}
