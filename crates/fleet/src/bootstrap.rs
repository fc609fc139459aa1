//! What a hub sets up for itself: its authority, its public facts, and the roles that it ships.

use anyhow::Result;
use farside_api::{Kind, ObjectRef};
use farside_cluster::{Cluster, SYSTEM_NAMESPACE};
use farside_link::{HubAuthority, HubInfo};
use serde_json::{Value, json};

const RBAC: &str = "rbac.authorization.k8s.io";

/// The Secret that holds the hub's CA.
pub const AUTHORITY: &str = "farside-hub-ca";

/// The hub's CA, made on first use. Every node pins it, so it is never replaced.
pub async fn authority(hub: &Cluster) -> Result<HubAuthority> {
    HubAuthority::kept_in(hub, AUTHORITY).await
}

pub async fn publish(hub: &Cluster, info: &HubInfo) -> Result<()> {
    let rule = |group, resources: &[&str], verbs: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    let rbac = |kind, namespace, name| {
        ObjectRef::new(Kind::new(format!("{RBAC}/v1"), kind), namespace, name)
    };
    let role = |name, access: Value| {
        let reads = rule("farside.dev", &["sites", "registrations"], &["get", "list", "watch"]);
        rbac("ClusterRole", "", name).manifest(json!({"rules": [reads, access]}))
    };
    let mut reads_info = rule("", &["configmaps"], &["get"]);
    reads_info["resourceNames"] = json!([HubInfo::name().name]);
    let everyone = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "farside-hub-info"},
        "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": "system:authenticated"}],
    });
    let reads_lease =
        json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get"]});
    for manifest in [
        HubInfo::name().manifest(json!({"data": info})),
        rbac("Role", SYSTEM_NAMESPACE, "farside-hub-info")
            .manifest(json!({"rules": [reads_info, reads_lease]})),
        rbac("RoleBinding", SYSTEM_NAMESPACE, "farside-hub-info").manifest(everyone),
        role("farside-site-user", rule("farside.dev", &["sites/proxy"], &["get", "create"])),
        role("farside-site-troubleshooter", rule("farside.dev", &["sites/troubleshoot"], &["get"])),
    ] {
        let found = hub.get(&ObjectRef::of_manifest(&manifest)).await?;
        if !found.is_some_and(|found| found.includes(&manifest)) {
            hub.apply("farside", &manifest).await?;
        }
    }
    Ok(())
}
