//! What a hub sets up for itself: its CA, the ConfigMap with its addresses, and the roles that it ships.

use anyhow::Result;
use farside_api::ObjectRef;
use farside_cluster::Cluster;
use farside_link::{HubAuthority, HubInfo};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule, Role, RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

const RBAC: &str = "rbac.authorization.k8s.io";
const INFO_ROLE: &str = "farside-hub-info";

/// The Secret that holds the hub's CA.
pub const AUTHORITY: &str = "farside-hub-ca";

/// The hub's CA, made on first use. Every node pins it, so it is never replaced.
pub async fn authority(hub: &Cluster) -> Result<HubAuthority> {
    HubAuthority::load_or_create(hub, AUTHORITY).await
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    let strings = |all: &[&str]| Vec::from_iter(all.iter().map(|text| text.to_string()));
    let api_groups = Some(strings(&[group]));
    let resources = Some(strings(resources));
    PolicyRule { api_groups, resources, verbs: strings(verbs), ..<_>::default() }
}

fn site_role(name: &str, subresource: &str, verbs: &[&str]) -> ClusterRole {
    let reads = rule("farside.dev", &["sites", "registrations"], &["get", "list", "watch"]);
    let rules = Some(vec![reads, rule("farside.dev", &[subresource], verbs)]);
    let metadata = ObjectMeta { name: Some(name.into()), ..<_>::default() };
    ClusterRole { metadata, rules, aggregation_rule: None }
}

pub async fn publish(hub: &Cluster, info: &HubInfo) -> Result<()> {
    let data = serde_json::from_value(json!(info))?;
    let metadata = ObjectMeta { name: Some(INFO_ROLE.into()), ..HubInfo::name().metadata() };
    let mut reads_info = rule("", &["configmaps"], &["get"]);
    reads_info.resource_names = Some(vec![HubInfo::name().name]);
    let rules = Some(vec![reads_info, rule("coordination.k8s.io", &["leases"], &["get"])]);
    let role_ref = RoleRef { api_group: RBAC.into(), kind: "Role".into(), name: INFO_ROLE.into() };
    let everyone = Subject {
        api_group: Some(RBAC.into()),
        kind: "Group".into(),
        name: "system:authenticated".into(),
        namespace: None,
    };
    for manifest in [
        json!(ConfigMap { metadata: HubInfo::name().metadata(), data, ..<_>::default() }),
        json!(Role { metadata: metadata.clone(), rules }),
        json!(RoleBinding { metadata, role_ref, subjects: Some(vec![everyone]) }),
        json!(site_role("farside-site-user", "sites/proxy", &["get", "create"])),
        json!(site_role("farside-site-troubleshooter", "sites/troubleshoot", &["get"])),
    ] {
        let found = hub.get(&ObjectRef::from_manifest(&manifest)).await?;
        if !found.is_some_and(|found| found.includes(&manifest)) {
            hub.apply("farside", &manifest).await?;
        }
    }
    Ok(())
}
