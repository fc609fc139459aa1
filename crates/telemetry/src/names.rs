//! The names and labels that gNMIc's operator gives to what it makes.

use farside_api::gnmic::{Labels, ServiceConfig, ServiceType};
use farside_api::{Kind, Object, ObjectRef, is_dns_label, kinds, sha256_hex};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

pub(crate) const CLUSTER_LABEL: &str = "operator.gnmic.dev/cluster";
pub(crate) const SERVICE_TYPE: &str = "operator.gnmic.dev/service-type";

// Where a pod mounts its certificates.
pub(crate) const API_TLS_DIR: &str = "/etc/gnmic/tls";
pub(crate) const CLIENT_TLS_DIR: &str = "/etc/gnmic/client-tls";
pub(crate) const CLIENT_CA_DIR: &str = "/etc/gnmic/client-ca";

/// The names of one Cluster's objects.
pub(crate) struct ClusterNames<'a> {
    pub cluster: &'a str,
    pub namespace: &'a str,
    pub domain: &'a str,
}

/// As the environment gives it, or the resolver's search list.
pub fn cluster_domain() -> String {
    let searched = || {
        let file = std::fs::read_to_string("/etc/resolv.conf").ok()?;
        let lists = file.lines().filter_map(|line| line.strip_prefix("search"));
        let mut domains = lists.flat_map(str::split_whitespace);
        domains.find_map(|domain| domain.strip_prefix("svc.")).map(String::from)
    };
    let domain =
        std::env::var("CLUSTER_DOMAIN").ok().filter(|domain| !domain.is_empty()).or_else(searched);
    domain.as_deref().unwrap_or("cluster.local").trim_matches('.').into()
}

/// A name that fits a DNS label, and is still that of `full_name` alone.
pub(crate) fn with_hash(name: &str, full_name: &str) -> String {
    let start = name[..name.floor_char_boundary(54)].replace('.', "-");
    format!("{}-{}", start.trim_end_matches('-'), &sha256_hex(full_name.as_bytes())[..8])
}

pub(crate) fn to_dns_label(name: &str) -> String {
    if is_dns_label(name) { name.into() } else { with_hash(name, name) }
}

pub(crate) fn label_value(name: &str) -> String {
    if name.len() <= 63 { name.into() } else { with_hash(name, name) }
}

impl<'a> ClusterNames<'a> {
    pub fn new(cluster: &'a Object, domain: &'a str) -> Self {
        let namespace =
            if cluster.namespace().is_empty() { "default" } else { cluster.namespace() };
        Self { cluster: cluster.name(), namespace, domain }
    }

    pub fn object_ref(&self, kind: Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, self.namespace, name)
    }

    /// That of the StatefulSet and the headless Service.
    pub fn base_name(&self) -> String {
        format!("gnmic-{}", self.cluster)
    }

    pub fn with_suffix(&self, suffix: impl std::fmt::Display) -> String {
        format!("gnmic-{}-{suffix}", self.cluster)
    }

    pub fn ordinal(&self, pod: &str) -> Option<usize> {
        pod.strip_prefix(&self.with_suffix(""))?.parse().ok()
    }

    /// The longest name of a pod is last.
    pub fn host_names(&self, host: &str) -> [String; 4] {
        let Self { namespace, domain, .. } = self;
        let service = format!("{host}.{namespace}.svc");
        [host.into(), format!("{host}.{namespace}"), service.clone(), format!("{service}.{domain}")]
    }

    pub fn pod_hosts(&self, ordinal: usize) -> [String; 4] {
        self.host_names(&format!("{}.{}", self.with_suffix(ordinal), self.base_name()))
    }

    /// That of a target, or of a policy, in a configuration.
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.namespace)
    }

    pub fn labels(&self) -> Labels {
        let labels = [
            ("app.kubernetes.io/name", "gnmic"),
            ("app.kubernetes.io/managed-by", "gnmic-operator"),
            (CLUSTER_LABEL, self.cluster),
        ];
        labels.map(|(key, value)| (key.into(), value.into())).into()
    }

    /// A Service of all its pods. Its own labels count for more than those of `options`.
    pub fn service(
        &self,
        name: &str,
        role: &str,
        ports: &[(&str, i32)],
        mut options: ServiceConfig,
    ) -> Service {
        options.labels.extend(self.labels());
        options.labels.insert(SERVICE_TYPE.into(), role.into());
        let mut metadata = self.object_ref(kinds::SERVICE, name).metadata();
        metadata.labels = Some(options.labels);
        metadata.annotations = Some(options.annotations);
        let port = |&(name, port): &(&str, i32)| ServicePort {
            name: Some(name.into()),
            port,
            target_port: Some(IntOrString::Int(port)),
            protocol: Some("TCP".into()),
            ..Default::default()
        };
        let spec = ServiceSpec {
            type_: Some(options.type_.unwrap_or(ServiceType::ClusterIP).to_string()),
            selector: Some(self.selector()),
            ports: Some(ports.iter().map(port).collect()),
            ..Default::default()
        };
        Service { metadata, spec: Some(spec), status: None }
    }

    pub fn selector(&self) -> Labels {
        [(CLUSTER_LABEL.into(), self.cluster.into())].into()
    }
}
