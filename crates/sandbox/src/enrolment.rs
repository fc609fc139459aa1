//! Making sites as a user would, with the `farside` command.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, bail};
use farside_api::site::{SiteState, SiteStatus};
use farside_api::{ObjectRef, READY, kinds};
use farside_artifacts::{Program, busybox_image, child_command};
use farside_cluster::{Cluster, Observer};
use farside_node::{output_of, until, write_private};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use serde_json::json;

use crate::layout::{SandboxConfig, site_name};
use crate::{BUSYBOX_IMAGE, Layout, gateway};

/// The Release that every site runs.
pub const RELEASE: &str = "sandbox";

/// Runs `farside` in the sandbox's folder. `line` holds the arguments, separated by spaces.
async fn farside(layout: &Layout, line: &str) -> Result<String> {
    let mut command = child_command(std::env::current_exe()?);
    command.envs(std::env::vars_os()).env("KUBECONFIG", layout.kubeconfig("hub"));
    command.current_dir(layout.root()).args(line.split(' '));
    output_of(command).await
}

/// Builds and signs the Release, unless an earlier run did or no site needs it. This needs no hub.
pub(crate) async fn build_release(config: &SandboxConfig) -> Result<()> {
    let layout = &config.layout;
    let folder = layout.root().join("release");
    if config.sites == 0 || folder.join("signed").exists() {
        return Ok(());
    }
    let _ = std::fs::remove_dir_all(&folder);
    let busybox = std::fs::read(config.programs.path(Program::Busybox)?)?;
    write_private(folder.join("busybox.tar"), busybox_image(BUSYBOX_IMAGE, &busybox)?)?;
    // A node's image rarely holds the very agent that its site needs, so here it never does.
    std::fs::copy(std::env::current_exe()?, folder.join("agent"))?;
    let mut agent = std::fs::File::options().append(true).open(folder.join("agent"))?;
    agent.write_all(RELEASE.as_bytes())?;
    drop(agent);
    let metadata = ObjectRef::new(kinds::NAMESPACE, "", RELEASE).metadata();
    let namespace = Namespace { metadata, ..Default::default() };
    let metadata = ObjectRef::new(kinds::CONFIG_MAP, RELEASE, "note").metadata();
    let about = "The Release's manifests put this on every site.";
    let data = Some([("about".into(), about.into())].into());
    let note = ConfigMap { metadata, data, ..Default::default() };
    write_private(folder.join("first.json"), json!(namespace).to_string())?;
    write_private(folder.join("second.json"), json!(note).to_string())?;
    let contents = format!(
        "--trusted-namespace default --image {BUSYBOX_IMAGE}=release/busybox.tar --manifests 2=release/second.json --manifests 1=release/first.json"
    );
    for line in [
        "release keygen release/signing.key".into(),
        format!("release build {RELEASE} --dir release --agent release/agent {contents}"),
        "release sign --dir release --key release/signing.key".into(),
    ] {
        farside(layout, &line).await?;
    }
    write_private(folder.join("signed"), "").map(drop)
}

pub(crate) async fn push_release(layout: &Layout, hub: &Cluster) -> Result<()> {
    if hub.get(&ObjectRef::new(kinds::RELEASE, "", RELEASE)).await?.is_none() {
        farside(layout, "release push --dir release").await?;
    }
    Ok(())
}

/// Creates a site unless it is there, and writes its kubeconfig and its nodes' user data.
pub(crate) async fn prepare_site(config: &SandboxConfig, hub: &Cluster, site: u16) -> Result<()> {
    let layout = &config.layout;
    let name = site_name(site);
    if hub.get(&ObjectRef::new(kinds::SITE, "default", &name)).await?.is_none() {
        let ha = if config.nodes >= 3 { " --ha" } else { "" };
        farside(layout, &format!("site create {name} --release {RELEASE}{ha}")).await?;
    }
    for node in config.node_ids(site) {
        let mut line = format!("site token {name} --format cloud-init");
        // The first node of a site asks DHCP for its address; its second is given one.
        if node.node == 2 {
            let router = gateway::HUB.ip();
            line += &format!(" --address {}/24 --gateway {router} --dns {router}", node.address());
        }
        write_private(layout.user_data(node), farside(layout, &line).await?)?;
    }
    let kubeconfig = farside(layout, &format!("site kubeconfig {name}")).await?;
    write_private(layout.kubeconfig(&name), kubeconfig).map(drop)
}

/// Waits until every node is Ready, and the proxy leads to them.
pub async fn wait_for_site(config: &SandboxConfig, hub: &Arc<Cluster>, site: u16) -> Result<()> {
    let observer = Observer::default();
    let name = ObjectRef::new(kinds::SITE, "default", &site_name(site));
    // Asked first, as the status may be that of an earlier run.
    let cluster = config.layout.connect(&name.name).await?;
    let mut answers = std::pin::pin!(until(|| async { cluster.readiness().await.ok() }));
    let mut has_answered = false;
    loop {
        let found = observer.get(hub, &name).await.ok().flatten();
        let status: SiteStatus = found.and_then(|site| site.status().ok()).unwrap_or_default();
        match status.state {
            Some(SiteState::Ready) if has_answered && status.nodes.len() >= config.nodes.into() => {
                return Ok(());
            }
            Some(SiteState::Blocked) => bail!(
                "{name} is blocked: {}",
                status.conditions.get(READY).map_or("", |ready| &ready.message)
            ),
            _ => {}
        }
        tokio::select! {
            () = &mut answers, if !has_answered => has_answered = true,
            () = observer.changed() => {}
        }
    }
}
