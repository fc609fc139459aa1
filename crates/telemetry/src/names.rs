//! The names and labels that gNMIc's operator gives to what it makes.

use farside_api::gnmic::{Labels, ServiceOptions, ServiceType};
use farside_api::{Object, ObjectRef, is_label, kinds, sha256_hex};
use serde_json::{Value, json};

pub(crate) const CLUSTER_LABEL: &str = "operator.gnmic.dev/cluster";
pub(crate) const SERVICE_TYPE: &str = "operator.gnmic.dev/service-type";

/// Those of one Cluster.
pub(crate) struct Names<'a> {
    pub cluster: &'a str,
    pub namespace: &'a str,
    pub domain: &'a str,
}

/// As the environment gives it, or the resolver's search list.
pub fn cluster_domain() -> String {
    let searched = || {
        let file = std::fs::read_to_string("/etc/resolv.conf").ok()?;
        let mut domains = file
            .lines()
            .filter_map(|line| line.strip_prefix("search"))
            .flat_map(str::split_whitespace);
        domains.find_map(|own| own.strip_prefix("svc.")).map(String::from)
    };
    let domain =
        std::env::var("CLUSTER_DOMAIN").ok().filter(|own| !own.is_empty()).or_else(searched);
    domain.as_deref().unwrap_or("cluster.local").trim_matches('.').into()
}

/// A name that fits a DNS label, and is still that of `whole` alone.
pub(crate) fn hashed(name: &str, whole: &str) -> String {
    let start = name[..name.floor_char_boundary(54)].replace('.', "-");
    format!("{}-{}", start.trim_end_matches('-'), &sha256_hex(whole.as_bytes())[..8])
}

pub(crate) fn fitted(name: &str) -> String {
    if is_label(name) { name.into() } else { hashed(name, name) }
}

pub(crate) fn label_value(name: &str) -> String {
    if name.len() <= 63 { name.into() } else { hashed(name, name) }
}

impl<'a> Names<'a> {
    pub fn of(cluster: &'a Object, domain: &'a str) -> Self {
        Self {
            cluster: cluster.name(),
            namespace: Some(cluster.namespace()).filter(|own| !own.is_empty()).unwrap_or("default"),
            domain,
        }
    }

    /// That of the StatefulSet and the headless Service.
    pub fn stem(&self) -> String {
        format!("gnmic-{}", self.cluster)
    }

    pub fn part(&self, part: impl std::fmt::Display) -> String {
        format!("gnmic-{}-{part}", self.cluster)
    }

    pub fn ordinal(&self, pod: &str) -> Option<usize> {
        pod.strip_prefix(&self.part(""))?.parse().ok()
    }

    /// The longest name of a pod is last.
    pub fn host_names(&self, host: &str) -> [String; 4] {
        let (namespace, domain) = (self.namespace, self.domain);
        [
            host.into(),
            format!("{host}.{namespace}"),
            format!("{host}.{namespace}.svc"),
            format!("{host}.{namespace}.svc.{domain}"),
        ]
    }

    pub fn pod_hosts(&self, ordinal: usize) -> [String; 4] {
        self.host_names(&format!("{}.{}", self.part(ordinal), self.stem()))
    }

    /// That of a target, or of a policy, in a configuration.
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.namespace)
    }

    pub fn labels(&self) -> Labels {
        let all = [
            ("app.kubernetes.io/name", "gnmic"),
            ("app.kubernetes.io/managed-by", "gnmic-operator"),
            (CLUSTER_LABEL, self.cluster),
        ];
        all.map(|(key, value)| (key.into(), value.into())).into()
    }

    /// A Service of all its pods. Its own labels count for more than those of `options`.
    pub fn service(
        &self,
        name: &str,
        role: &str,
        ports: &[(&str, i32)],
        mut options: ServiceOptions,
    ) -> Value {
        options.labels.extend(self.labels());
        options.labels.insert(SERVICE_TYPE.into(), role.into());
        let ports: Vec<_> = ports.iter().map(|(name, port)| json!({"name": name, "port": port, "targetPort": port, "protocol": "TCP"})).collect();
        let spec = json!({"type": options.type_.unwrap_or(ServiceType::ClusterIP), "selector": {CLUSTER_LABEL: self.cluster}, "ports": ports});
        let metadata = json!({"labels": options.labels, "annotations": options.annotations});
        ObjectRef::new(kinds::SERVICE, self.namespace, name)
            .manifest(json!({"metadata": metadata, "spec": spec}))
    }
}
