//! Upgrades of real sites. Each test has a sandbox of its own.

mod applications;
mod first_release;
mod one_node;
mod three_nodes;

use std::process::Command;
use std::time::Duration;

use farside_manifest::{Tree, parse_document, to_yaml};
use farside_sandbox::BUSYBOX_IMAGE;
use serde_json::{Value, json};

use crate::harness::{Case, DedicatedSandbox, FARSIDE, failed, logged, succeeded};
use crate::manifests::merged;

pub async fn dedicated_site(
    name: &'static str,
    nodes: u8,
    settings: &[(&str, &str)],
) -> (Case, DedicatedSandbox) {
    dedicated_sandbox(name, [1, nodes], settings).await
}

/// `settings` are variables for `farside release build`.
pub async fn dedicated_sandbox(
    name: &'static str,
    [sites, nodes]: [u8; 2],
    settings: &[(&str, &str)],
) -> (Case, DedicatedSandbox) {
    dedicated_sandbox_with(name, &format!("--sites={sites} --nodes={nodes}"), settings).await
}

pub async fn dedicated_sandbox_with(
    name: &'static str,
    flags: &str,
    settings: &[(&str, &str)],
) -> (Case, DedicatedSandbox) {
    let sandbox = DedicatedSandbox::folder(name).await;
    let mut up = Command::new(FARSIDE);
    up.args(["sandbox", "up", "--dir"]).arg(sandbox.layout.root()).args(flags.split(' '));
    succeeded(up.envs(settings.iter().copied()).output().unwrap());
    (Case::on(sandbox.layout, name, None).await, sandbox)
}

pub fn closed_window() -> Value {
    let start = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(12);
    json!({"start": start.strftime("%H:%M").to_string(), "duration": "1h", "timeZone": "UTC"})
}

/// One more file makes it another build.
fn rebuild(part: &mut Value) {
    let extra = merged(part["files"][0].clone(), json!({"name": "extra"}));
    part["files"].as_array_mut().unwrap().push(extra);
}

/// Like `eventually`, for what may take a whole upgrade.
async fn at_length(what: &str, mut holds: impl FnMut() -> bool) {
    let ask = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    assert!(
        tokio::time::timeout(Duration::from_secs(600), ask).await.is_ok(),
        "never happened: {what}"
    );
}

impl Case {
    /// Builds and signs a Release with no operator, in a folder of its name.
    fn sign(&self, name: &str, flags: &str, edit: impl FnOnce(&mut Value)) {
        let agent = if flags.contains("--agent") { "" } else { "--agent release/agent " };
        self.farside(&format!("release build {name} --dir {name} --no-operator {agent}--image {BUSYBOX_IMAGE}=release/busybox.tar {flags}"));
        let file = self.layout.root().join(name).join("release.yaml");
        let mut release = parse_document(&std::fs::read(&file).unwrap()).unwrap();
        edit(&mut release["spec"]);
        std::fs::write(file, to_yaml(&release).unwrap()).unwrap();
        self.farside(&format!("release sign --dir {name} --key release/signing.key"));
    }

    pub fn push(&self, name: &str, flags: &str) {
        self.sign(name, flags, |_| {});
        self.farside(&format!("release push --dir {name}"));
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.layout.root().join(name), content).unwrap();
    }

    /// The flags that bring an OS, which has this script as its health check.
    pub fn os(&self, version: u8, check: &str) -> String {
        self.os_with(version, check, "busybox chmod +x /etc/farside/check-health\n")
    }

    fn os_with(&self, version: u8, check: &str, init: &str) -> String {
        let mut slot = Tree::default();
        slot.insert("etc/os-release", format!("IMAGE_VERSION={version}\n")).unwrap();
        slot.insert("etc/farside/check-health", format!("#!/opt/bin/sh\n{check}\n")).unwrap();
        slot.insert("init", init).unwrap();
        self.write(&format!("os-{version}.tgz"), slot.pack().unwrap());
        format!("--os-version {version} --os slots=os-{version}.tgz")
    }

    /// `node` is as `site-1/node-1`.
    fn upgrade_state(&self, node: &str) -> Value {
        let file = self.layout.state(node).join("ledger.json");
        serde_json::from_slice::<Value>(&std::fs::read(file).unwrap()).unwrap()["data"].take()
    }

    /// The kind of change that a node has under way, for which it must hold its site's lock.
    pub fn change_at(&self, node: &str) -> Option<String> {
        let change = &self.upgrade_state(node)["change"];
        change["kind"].as_str().filter(|_| change["phase"] != "Begun").map(String::from)
    }

    async fn wait_for_agent_log(&self, node: &str, words: &str) {
        logged(&self.layout.logs(&format!("site-1/{node}")).join("agent.log"), words).await;
    }

    fn on_node(&self, node: &str, file: &str) -> String {
        std::fs::read_to_string(self.layout.inside("site-1", node).unwrap().join(file))
            .unwrap_or_default()
    }

    /// Runs `farside site <line> --wait`, which must succeed.
    pub fn completes(&self, line: &str) {
        self.farside(&format!("site {line} --wait --timeout 15m"));
    }

    /// Runs `farside site <line> --wait`, which must end blocked, with these words.
    #[track_caller]
    pub fn is_blocked(&self, line: &str, words: &str) {
        let output = failed(self.run("hub", &format!("farside site {line} --wait --timeout 6m")));
        assert!(
            output.split_once("is blocked").is_some_and(|(_, cause)| cause.contains(words)),
            "{output}"
        );
    }
}
