//! A Cluster's StatefulSet, ConfigMap and Services.

use farside_api::gnmic::{ClusterSpec, ClusterTls, ServiceType};
use farside_api::{Error, Object, Result, fingerprint, kinds};
use farside_cluster::{data_value, drop_nulls};
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec};
use k8s_openapi::api::core::v1::*;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::certificates::TlsPurpose;
use super::owned::OwnedObjects;
use crate::names::{API_TLS_DIR, CLIENT_CA_DIR, CLIENT_TLS_DIR, ClusterNames, to_dns_label};
use crate::plan::Plan;

const CONFIG_FILE: &str = "/etc/gnmic/config.yaml";

const CSI_DRIVER: &str = "csi.cert-manager.io";
const CONTROLLER_CA_DIR: &str = "/etc/gnmic/controller-ca";
const TUNNEL_TLS_DIR: &str = "/etc/gnmic/tunnel-tls";
const TUNNEL_CA_DIR: &str = "/etc/gnmic/tunnel-ca";

/// On the template: a file that is mounted by subPath never changes, so a new one needs new pods.
pub(super) const CONFIG_DIGEST: &str = "farside.dev/config";
/// On the StatefulSet: the digest of our template, while one from gNMIc's operator stands in for it.
const ADOPTED_AS: &str = "farside.dev/adopted-as";
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

fn ports(spec: &ClusterSpec) -> Vec<(&'static str, i32)> {
    let gnmi = spec.gnmi_port().map(|port| ("gnmi", port));
    [("rest", spec.rest_port())].into_iter().chain(gnmi).collect()
}

/// The file that a pod starts with. The rest of its configuration comes over the REST API.
fn bootstrap_config(spec: &ClusterSpec) -> Value {
    let server = |port: i32, tls_dir: Option<&str>, ca_dir: Option<&str>| {
        let tls = tls_dir.map(|dir| json!({"cert-file": format!("{dir}/tls.crt"), "key-file": format!("{dir}/tls.key"), "ca-file": ca_dir.map(|dir| format!("{dir}/ca.crt")), "client-auth": ca_dir.map(|_| "require-verify")}));
        json!({"address": format!(":{port}"), "enable-metrics": true, "tls": tls})
    };
    let api_tls = TlsPurpose::Api.tls(spec).map(|_| API_TLS_DIR);
    let api = server(spec.rest_port(), api_tls, Some(CONTROLLER_CA_DIR));
    let gnmi = spec.gnmi_port().map(|port| server(port, api_tls, None));
    let tunnel = spec.grpc_tunnel.as_ref().map(|tunnel| {
        let tls = tunnel.tls.as_ref();
        let ca_dir = tls.and_then(ClusterTls::bundle).and(Some(TUNNEL_CA_DIR));
        server(tunnel.port, tls.and(Some(TUNNEL_TLS_DIR)), ca_dir)
    });
    let mut config =
        json!({"log": true, "api-server": api, "gnmi-server": gnmi, "tunnel-server": tunnel});
    drop_nulls(&mut config);
    config
}

#[derive(Default)]
struct Volumes {
    volumes: Vec<Volume>,
    mounts: Vec<VolumeMount>,
}

impl Volumes {
    fn add(&mut self, name: &str) -> &mut Volume {
        self.volumes.push_mut(Volume { name: name.into(), ..Default::default() })
    }

    fn mount(&mut self, volume: &str, path: &str) -> &mut VolumeMount {
        let mount =
            VolumeMount { name: volume.into(), mount_path: path.into(), ..Default::default() };
        self.mounts.push_mut(VolumeMount { read_only: Some(true), ..mount })
    }

    fn config_map(&mut self, volume: &str, name: String, path: &str) -> &mut VolumeMount {
        self.add(volume).config_map.get_or_insert_default().name = name;
        self.mount(volume, path)
    }

    fn certificates(&mut self, names: &ClusterNames, purpose: TlsPurpose, tls: &ClusterTls) {
        let (volume, dir, bundle_volume, bundle_dir) = match purpose {
            TlsPurpose::Api => ("tls-certs", API_TLS_DIR, "ca-bundle", "/etc/certs/ca"),
            TlsPurpose::Tunnel => {
                ("tunnel-tls-certs", TUNNEL_TLS_DIR, "tunnel-ca-bundle", TUNNEL_CA_DIR)
            }
            TlsPurpose::Client => {
                ("client-tls-certs", CLIENT_TLS_DIR, "client-ca-bundle", CLIENT_CA_DIR)
            }
        };
        if tls.use_csi_driver {
            let (common_name, hosts) = purpose.subject(names, "${POD_NAME}");
            let attributes = [
                ("issuer-name", tls.issuer_ref.clone()),
                ("issuer-kind", "Issuer".into()),
                ("common-name", common_name),
                ("dns-names", hosts.join(",")),
            ];
            let attributes = attributes.map(|(key, value)| (format!("{CSI_DRIVER}/{key}"), value));
            let csi = self.add(volume).csi.get_or_insert_default();
            csi.driver = CSI_DRIVER.into();
            csi.read_only = Some(true);
            csi.volume_attributes = Some(attributes.into());
        } else {
            let secret = self.add(volume).secret.get_or_insert_default();
            secret.secret_name = Some(purpose.mounted_secret(names));
        }
        if tls.use_csi_driver || purpose == TlsPurpose::Client {
            self.mount(volume, dir);
        } else {
            for extension in ["crt", "key"] {
                let mount = self.mount(volume, &format!("{dir}/tls.{extension}"));
                mount.sub_path_expr = Some(format!("$(POD_NAME).{extension}"));
            }
        }
        if let Some(bundle) = tls.bundle() {
            self.config_map(bundle_volume, bundle.into(), bundle_dir);
        }
    }
}

/// Nothing in it depends on how many pods there are, so scaling restarts none. It is JSON because
/// the spec's `env` and `resources` go in as written: k8s-openapi would drop or refuse some of them.
fn template(names: &ClusterNames, spec: &ClusterSpec) -> Value {
    let mut volumes = Volumes::default();
    volumes.config_map("config", names.with_suffix("config"), CONFIG_FILE).sub_path =
        Some("config.yaml".into());
    let mut env = spec.env.clone();
    for (purpose, tls) in TlsPurpose::enabled(spec) {
        volumes.certificates(names, purpose, tls);
    }
    if volumes.volumes.len() > 1 {
        env.retain(|variable| variable["name"] != "POD_NAME");
        let pod_name = json!({"fieldRef": {"fieldPath": "metadata.name"}});
        env.insert(0, json!({"name": "POD_NAME", "valueFrom": pod_name}));
    }
    let mut probe = Probe { period_seconds: Some(2), timeout_seconds: Some(5), ..Probe::default() };
    let port = IntOrString::String("rest".into());
    if TlsPurpose::Api.tls(spec).is_some() {
        volumes.config_map("controller-ca", names.with_suffix("controller-ca"), CONTROLLER_CA_DIR);
        probe.tcp_socket = Some(TCPSocketAction { port, host: None });
    } else {
        let path = Some(farside_api::gnmic::rest::HEALTH.into());
        probe.http_get = Some(HTTPGetAction { port, path, ..Default::default() });
    }
    let tunnel = spec.grpc_tunnel.as_ref().map(|tunnel| ("tunnel", tunnel.port));
    let ports = ports(spec).into_iter().chain(tunnel).map(|(name, container_port)| ContainerPort {
        name: Some(name.into()),
        container_port,
        ..Default::default()
    });
    let command = ["/app/gnmic", "collector", "--config", CONFIG_FILE];
    let container = Container {
        name: "gnmic".into(),
        image: Some(spec.image.clone()),
        command: Some(command.map(String::from).into()),
        ports: Some(ports.collect()),
        volume_mounts: Some(volumes.mounts),
        readiness_probe: Some(probe),
        ..Default::default()
    };
    let pod = PodSpec {
        automount_service_account_token: Some(false),
        containers: vec![container],
        volumes: Some(volumes.volumes),
        ..Default::default()
    };
    let annotations = Some([(CONFIG_DIGEST.into(), fingerprint(&bootstrap_config(spec)))].into());
    let metadata = ObjectMeta { labels: Some(names.labels()), annotations, ..Default::default() };
    let mut template = json!(PodTemplateSpec { metadata: Some(metadata), spec: Some(pod) });
    template["spec"]["containers"][0]["env"] = env.into();
    template["spec"]["containers"][0]["resources"] = json!(spec.resources);
    drop_nulls(&mut template);
    template
}

fn stateful_set(names: &ClusterNames, replicas: usize, template: Value) -> Value {
    let mut spec = StatefulSetSpec {
        replicas: Some(replicas as i32),
        service_name: Some(names.base_name()),
        // So that one pod that is not ready holds up no other.
        pod_management_policy: Some("Parallel".into()),
        ..Default::default()
    };
    spec.selector.match_labels = Some(names.selector());
    let metadata = names.object_ref(kinds::STATEFUL_SET, &names.base_name()).metadata();
    let mut set = json!(StatefulSet { metadata, spec: Some(spec), status: None });
    set["spec"]["template"] = template;
    set
}

/// The headless Service, and the tunnel's.
fn services(names: &ClusterNames, spec: &ClusterSpec) -> Vec<Service> {
    let mut headless =
        names.service(&names.base_name(), "rest-api", &ports(spec), Default::default());
    headless.spec.get_or_insert_default().cluster_ip = Some("None".into());
    let tunnel = spec.grpc_tunnel.as_ref().map(|tunnel| {
        let mut options = tunnel.service.clone().unwrap_or_default();
        options.type_.get_or_insert(ServiceType::LoadBalancer);
        let name = to_dns_label(&names.with_suffix("grpc-tunnel"));
        names.service(&name, "tunnel", &[("tunnel", tunnel.port)], options)
    });
    [headless].into_iter().chain(tunnel).collect()
}

impl OwnedObjects<'_> {
    /// Goes on after an error, and returns them all.
    pub async fn reconcile_services(&mut self, plan: &Plan) -> Vec<Error> {
        let mut kept = Vec::new();
        let mut errors = Vec::new();
        for service in services(self.names, self.spec).iter().chain(&plan.services) {
            let name = service.metadata.name.clone().unwrap_or_default();
            let ports = service.spec.clone().and_then(|spec| spec.ports).unwrap_or_default();
            // An apply would keep another writer's port, and the two would share a name.
            if let Ok(found) = self.require(kinds::SERVICE, &name).await {
                let found = found.spec::<ServiceSpec>().unwrap_or_default().ports;
                let numbers = found.iter().flatten().map(|port| port.port);
                if numbers.ne(ports.iter().map(|port| port.port)) {
                    let patch = json!([{"op": "add", "path": "/spec/ports", "value": ports}]);
                    errors.extend(self.write(json!(service), Some(patch)).await.err());
                }
            }
            errors.extend(self.apply(service).await.err());
            kept.push(name);
        }
        errors.extend(self.prune(&kinds::SERVICE, &kept).await.err());
        errors
    }

    /// Whether the pods that gNMIc's operator made will do as they are.
    async fn can_adopt(&self, set: &Object, ours: &Value) -> bool {
        let config_map = self.require(kinds::CONFIG_MAP, &self.names.with_suffix("config")).await;
        let file = config_map.ok().and_then(|config_map| data_value(&config_map, "config.yaml"));
        let mut config =
            file.and_then(|file| farside_manifest::parse_document(&file).ok()).unwrap_or_default();
        drop_nulls(&mut config);
        // That operator opens the port, but starts no server on it. The next restart will.
        let mut expected = bootstrap_config(self.spec);
        expected.as_object_mut().and_then(|servers| servers.remove("gnmi-server"));
        let [theirs, ours] =
            [&set.body["spec"]["template"], ours].map(|pod| &pod["spec"]["containers"][0]);
        let is_empty =
            |value: &Value| value.is_null() || *value == json!([]) || *value == json!({});
        let is_same = |field: &&str| {
            theirs[field] == ours[field] || (is_empty(&theirs[field]) && is_empty(&ours[field]))
        };
        TlsPurpose::enabled(self.spec).next().is_none()
            && config == expected
            && ["image", "command", "env", "resources"].iter().all(is_same)
    }

    pub async fn reconcile_workload(
        &mut self,
        set: Option<&Object>,
        replicas: usize,
    ) -> Result<()> {
        let mut template = template(self.names, self.spec);
        let digest = fingerprint(&template);
        let mut patch = vec![json!({"op": "add", "path": "/spec/replicas", "value": replicas})];
        let mut is_adopted = false;
        if let Some(set) = set {
            let observed: StatefulSetSpec = set.spec().unwrap_or_default();
            let annotations = observed.template.metadata.and_then(|metadata| metadata.annotations);
            let annotations = annotations.unwrap_or_default();
            is_adopted = !annotations.contains_key(CONFIG_DIGEST)
                && match set.annotation(ADOPTED_AS) {
                    Some(adopted_as) => adopted_as == digest,
                    None => self.can_adopt(set, &template).await,
                };
            if is_adopted && set.annotation(ADOPTED_AS).is_none() {
                let annotate = json!({"metadata": {"annotations": {ADOPTED_AS: digest}}});
                self.api.merge_patch(&set.object_ref(), &annotate).await?;
            }
            if let Some(time) = annotations.get(RESTARTED_AT) {
                template["metadata"]["annotations"][RESTARTED_AT] = json!(time);
            }
        }
        if !is_adopted {
            patch.push(json!({"op": "add", "path": "/spec/template", "value": template}));
        }
        let file =
            farside_manifest::to_yaml(&bootstrap_config(self.spec)).map_err(Error::permanent)?;
        self.apply_config_map("config", "config.yaml", file).await?;
        self.write(stateful_set(self.names, replicas, template), Some(patch.into())).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_server_is_configured_and_finds_its_certificate() {
        let spec = |replicas: u8| {
            let tunnel = json!({"port": 3, "tls": {"issuerRef": "ca", "bundleRef": "trust"}});
            let api = json!({"gnmiPort": 2, "tls": {"issuerRef": "ca", "useCSIDriver": true}});
            let spec =
                json!({"image": "i", "replicas": replicas, "api": api, "grpcTunnel": tunnel});
            serde_json::from_value(spec).unwrap()
        };
        let names = ClusterNames { cluster: "c", namespace: "n", domain: "d" };
        let config = bootstrap_config(&spec(1));
        let pod = template(&names, &spec(1));
        assert_eq!(pod, template(&names, &spec(9)));
        let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array().unwrap();
        for (server, address, file_count) in
            [("api-server", ":7890", 3), ("gnmi-server", ":2", 2), ("tunnel-server", ":3", 3)]
        {
            assert_eq!(config[server]["address"], address);
            let paths =
                config[server]["tls"].as_object().unwrap().values().filter_map(Value::as_str);
            let is_mounted = |path: &&str| {
                mounts.iter().any(|mount| {
                    std::path::Path::new(path).starts_with(mount["mountPath"].as_str().unwrap())
                })
            };
            assert_eq!(paths.filter(is_mounted).count(), file_count, "{server}");
        }
        let volumes = &pod["spec"]["volumes"];
        let attributes = &volumes[1]["csi"]["volumeAttributes"];
        let hosts = attributes["csi.cert-manager.io/dns-names"].as_str().unwrap();
        assert!(hosts.ends_with(",${POD_NAME}.gnmic-c.n.svc.d"), "{hosts}");
        assert_eq!(volumes[2]["secret"]["secretName"], "gnmic-c.tunnel-tls");
    }
}
