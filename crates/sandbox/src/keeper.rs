//! The process that owns a sandbox: it starts every part, and is the last to go.
//!
//! It reports progress on standard output. Standard input is its lifeline: if that closes before
//! the word to detach, whoever started the sandbox is gone, and it goes too.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use farside_api::nephio::kubeconfig_secret_name;
use farside_api::{Kind, ObjectRef, kinds};
use farside_artifacts::{Program, tied_command};
use farside_cluster::Cluster;
use farside_cluster::lease::{HubState, hub_state};
use farside_node::{
    Authority, ControlPlane, Identity, Supervisor, connect, flag, until, write_private,
};
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::isolation::{self, CgroupClaim};
use crate::layout::{Plan, PortBlock, site_name};
use crate::{Layout, Privilege, origin, role};

pub(crate) const READY: &str = "ready";
pub(crate) const DETACH: &str = "detach";

const START_TIMEOUT: Duration = Duration::from_secs(240);
/// Below the ports that the kernel hands out by itself.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

pub(crate) fn run(layout: &Layout) -> Result<()> {
    let mut lock = File::options().create(true).append(true).open(layout.keeper_lock())?;
    lock.try_lock()
        .map_err(|_| anyhow!("a sandbox is already running in {}", layout.root().display()))?;
    lock.set_len(0)?;
    write!(lock, "{}", std::process::id())?;
    set_child_subreaper(Some(getpid()))?;
    isolation::sweep()?;

    let plan = Plan::read(&layout.plan())?;
    let claim = (plan.privilege == Some(Privilege::Root)).then(CgroupClaim::new).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(keep(layout, plan, claim.as_ref()));
    // This kills our children. Their orphans become ours, so waiting for all leaves nothing.
    drop(runtime);
    while wait(WaitOptions::empty()).is_ok() {}
    drop(claim);
    isolation::sweep()?;
    outcome
}

async fn keep(layout: &Layout, plan: Plan, claim: Option<&CgroupClaim>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (abandon, abandoned) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        if !std::io::stdin().lines().any(|line| line.is_ok_and(|line| line == DETACH)) {
            let _ = abandon.send(());
        }
    });
    let serve = async {
        let mut supervisor = Supervisor::new(&layout.logs("hub"))?;
        let started =
            tokio::time::timeout(START_TIMEOUT, start(layout, plan, claim, &mut supervisor)).await;
        started.with_context(|| {
            format!(
                "not Ready after {START_TIMEOUT:?}; see the logs in {}/*/log",
                layout.root().display()
            )
        })??;
        report(READY);
        std::future::pending().await
    };
    tokio::select! {
        result = serve => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        Ok(()) = abandoned => Ok(()),
    }
}

fn report(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

async fn start(
    layout: &Layout,
    mut plan: Plan,
    claim: Option<&CgroupClaim>,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let executable = std::env::current_exe()?;
    let (ports, first) = claim_ports(plan.first_port)?;
    plan.first_port = Some(ports.0);
    plan.write(layout.plan())?;
    link_tools(layout, &plan, &executable)?;
    origin::serve(layout, &plan, first).await?;

    for number in 1..=plan.sites {
        let site = site_name(number);
        let kubeconfig = Authority::of_cluster(&layout.state(&site))?.kubeconfig(
            &site,
            ports.site(number),
            Identity::administrator("admin"),
        )?;
        write_private(layout.kubeconfig(&site), kubeconfig)?;
        let off = layout.off_switch(&site);
        let _ = std::fs::remove_file(&off);
        let cgroup = claim.map(|claim| claim.name_for(&site)).unwrap_or_default();
        let launcher =
            role::command(&executable, "launcher", &[&layout.root(), &number.to_string(), &cgroup]);
        supervisor.keep_while(&site, launcher, move || !off.exists())?;
    }
    let hub = start_hub(layout, &plan, &executable, supervisor).await?;
    report(&format!("hub is Ready at https://127.0.0.1:{}", ports.hub().api));

    for number in 1..=plan.sites {
        let site = site_name(number);
        await_site(layout, &site).await?;
        register(layout, &hub, &site, ports.site(number)).await?;
        let isolation = claim.map_or("rootless, no cgroups", CgroupClaim::version);
        report(&format!(
            "{site} is Ready at https://127.0.0.1:{} ({isolation})",
            ports.site(number)
        ));
    }
    Ok(())
}

/// Prefers the block that this sandbox had before, as its objects name the origin's address.
fn claim_ports(earlier: Option<u16>) -> Result<(PortBlock, TcpListener)> {
    let bind = |port| TcpListener::bind(("127.0.0.1", port)).ok();
    let mut candidates = earlier
        .filter(|port| PORTS.contains(port))
        .into_iter()
        .chain(PORTS.step_by(PortBlock::SIZE.into()));
    let claimed = candidates.find_map(|first| {
        let held = bind(first)?;
        (first + 1..first + PortBlock::SIZE)
            .all(|port| bind(port).is_some())
            .then_some((PortBlock(first), held))
    });
    claimed.with_context(|| {
        format!("no {} free loopback ports in a row in {PORTS:?}", PortBlock::SIZE)
    })
}

fn link_tools(layout: &Layout, plan: &Plan, executable: &Path) -> Result<()> {
    std::fs::create_dir_all(layout.bin())?;
    let [kubectl, helm] =
        [Program::Kubectl, Program::Helm].map(|program| plan.programs.path(program));
    for (name, target) in [("kubectl", kubectl?), ("helm", helm?), ("farside", executable)] {
        let _ = std::fs::remove_file(layout.bin().join(name));
        std::os::unix::fs::symlink(target, layout.bin().join(name))?;
    }
    Ok(())
}

async fn start_hub(
    layout: &Layout,
    plan: &Plan,
    executable: &Path,
    supervisor: &mut Supervisor,
) -> Result<Arc<Cluster>> {
    let (state, ports) = (layout.state("hub"), plan.ports()?.hub());
    // Writes are the scarce resource, so the sandbox keeps a record of each one that the hub makes.
    let audited = json!({"level": "Metadata", "users": ["farside-hub"], "verbs": ["create", "update", "patch", "delete"]});
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [audited]});
    let extra_api_flags = vec![
        flag("audit-policy-file", write_private(state.join("audit.json"), policy.to_string())?),
        flag("audit-log-path", layout.logs("hub").join("writes.jsonl")),
        "--audit-log-maxsize=50".into(),
        "--audit-log-maxbackup=1".into(),
    ];
    let control_plane = ControlPlane {
        programs: &plan.programs,
        state: &state,
        ports,
        address: None,
        extra_api_flags,
    };
    let cluster = control_plane.start(supervisor).await?;

    let authority = Authority::of_cluster(&state)?;
    let kubeconfig = |user| authority.kubeconfig("hub", ports.api, Identity::administrator(user));
    write_private(layout.kubeconfig("hub"), kubeconfig("admin")?)?;
    let mut hub = tied_command(executable);
    // The hub fetches users' sources, so it needs their proxy and CA settings.
    hub.envs(std::env::vars_os()).args(["hub", "--trusted-namespace=default"]).args([
        flag(
            "kubeconfig",
            write_private(state.join("pki/hub.kubeconfig"), kubeconfig("farside-hub")?)?,
        ),
        flag("state-dir", state.join("hub")),
    ]);
    let started = jiff::Timestamp::now();
    supervisor.keep("farside", hub)?;
    // A Lease from an earlier run may still look fresh, so it must be so a whole term from now.
    let later = started + farside_cluster::lease::DURATION;
    until(|| async { (hub_state(&cluster, later).await == Ok(HubState::Running)).then_some(()) })
        .await;
    for kind in
        [kinds::HELM_RELEASE, kinds::KUSTOMIZATION, kinds::WORKLOAD_CLUSTER, kinds::NF_DEPLOYMENT]
    {
        until(|| async { cluster.is_namespaced(&kind).await.ok() }).await;
    }
    Ok(cluster)
}

/// Waits until a pod would be admitted and scheduled.
async fn await_site(layout: &Layout, site: &str) -> Result<()> {
    let cluster = connect(site, &std::fs::read_to_string(layout.kubeconfig(site))?).await?;
    let node = ObjectRef::new(Kind::new("v1", "Node"), "", site);
    let account = ObjectRef::new(Kind::new("v1", "ServiceAccount"), "default", "default");
    until(|| async {
        cluster.readiness().await.ok()?;
        let node = cluster.get(&node).await.ok()??;
        cluster.get(&account).await.ok()??;
        (node.conditions().is_true("Ready") && node.items("/spec/taints").is_empty()).then_some(())
    })
    .await;
    Ok(())
}

async fn register(layout: &Layout, hub: &Cluster, site: &str, port: u16) -> Result<()> {
    let authority = Authority::of_cluster(&layout.state(site))?;
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "type": "cluster.x-k8s.io/secret",
        "metadata": {"name": kubeconfig_secret_name(site), "namespace": "default"},
        "stringData": {"value": authority.kubeconfig(site, port, Identity::administrator("farside-hub"))?},
    });
    let cluster = json!({
        "apiVersion": kinds::WORKLOAD_CLUSTER.api_version, "kind": kinds::WORKLOAD_CLUSTER.name,
        "metadata": {"name": site, "namespace": "default"},
        "spec": {"clusterName": site},
    });
    for manifest in [secret, cluster] {
        hub.apply("farside-sandbox", &manifest).await?;
    }
    Ok(())
}
