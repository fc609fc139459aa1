//! A Cluster's StatefulSet, ConfigMap and Services.

use farside_api::gnmic::{ClusterSpec, ClusterTls, ServiceOptions, ServiceType};
use farside_api::{Object, ObjectRef, fingerprint, kinds};
use farside_cluster::{data_of, drop_nulls};
use serde_json::{Value, json};

use super::certificates::Purpose;
use super::owner::Owner;
use crate::names::{CLUSTER_LABEL, Names, fitted};
use crate::plan::Plan;

const CONFIG: &str = "/etc/gnmic/config.yaml";
pub(super) const API_TLS: &str = "/etc/gnmic/tls";
const CONTROLLER_CA: &str = "/etc/gnmic/controller-ca";
const TUNNEL_TLS: &str = "/etc/gnmic/tunnel-tls";
const TUNNEL_CA: &str = "/etc/gnmic/tunnel-ca";
pub(crate) const CLIENT_TLS: &str = "/etc/gnmic/client-tls";
pub(crate) const CLIENT_CA: &str = "/etc/gnmic/client-ca";
/// On the template: a file that is mounted by subPath never changes, so a new one needs new pods.
pub(super) const CONFIG_DIGEST: &str = "farside.dev/config";
/// On the StatefulSet: the digest of our template, while one from gNMIc's operator stands in for it.
const ADOPTED: &str = "farside.dev/adopted-as";
const RESTARTED: &str = "kubectl.kubernetes.io/restartedAt";

fn ports(spec: &ClusterSpec) -> Vec<(&'static str, i32)> {
    [("rest", spec.rest_port())]
        .into_iter()
        .chain(spec.gnmi_port().map(|port| ("gnmi", port)))
        .collect()
}

fn bootstrap(spec: &ClusterSpec) -> Value {
    let server = |port: i32| json!({"address": format!(":{port}"), "enable-metrics": true});
    let tls = |own: &str, authority: Option<&str>| json!({"cert-file": format!("{own}/tls.crt"), "key-file": format!("{own}/tls.key"), "ca-file": authority.map(|own| format!("{own}/ca.crt")), "client-auth": authority.map(|_| "require-verify")});
    let mut config = json!({"log": true, "api-server": server(spec.rest_port()), "gnmi-server": spec.gnmi_port().map(server)});
    config["api-server"]["tls"] =
        json!(Purpose::Api.of(spec).map(|_| tls(API_TLS, Some(CONTROLLER_CA))));
    if spec.gnmi_port().is_some() {
        config["gnmi-server"]["tls"] = json!(Purpose::Api.of(spec).map(|_| tls(API_TLS, None)));
    }
    if let Some(tunnel) = &spec.grpc_tunnel {
        config["tunnel-server"] = server(tunnel.port);
        config["tunnel-server"]["tls"] =
            json!(tunnel.tls.as_ref().map(|own| tls(TUNNEL_TLS, own.bundle().map(|_| TUNNEL_CA))));
    }
    drop_nulls(&mut config);
    config
}

#[derive(Default)]
struct Files {
    volumes: Vec<Value>,
    mounts: Vec<Value>,
}

impl Files {
    /// Each mount is a path, and what else it has.
    fn add(
        &mut self,
        name: &str,
        mut source: Value,
        mounts: impl IntoIterator<Item = (String, Value)>,
    ) {
        source["name"] = name.into();
        self.volumes.push(source);
        for (path, mut mount) in mounts {
            (mount["name"], mount["mountPath"], mount["readOnly"]) =
                (name.into(), path.into(), true.into());
            self.mounts.push(mount);
        }
    }

    fn config_map(&mut self, name: &str, object: &str, folder: &str) {
        self.add(name, json!({"configMap": {"name": object}}), [(folder.into(), json!({}))]);
    }

    fn certificates(&mut self, names: &Names, purpose: Purpose, tls: &ClusterTls) {
        let (volume, folder, bundle, bundle_folder) = match purpose {
            Purpose::Api => ("tls-certs", API_TLS, "ca-bundle", "/etc/certs/ca"),
            Purpose::Tunnel => ("tunnel-tls-certs", TUNNEL_TLS, "tunnel-ca-bundle", TUNNEL_CA),
            Purpose::Client => ("client-tls-certs", CLIENT_TLS, "client-ca-bundle", CLIENT_CA),
        };
        let (whole, secret) = (
            [(folder.into(), json!({}))],
            json!({"secret": {"secretName": purpose.mounted_secret(names)}}),
        );
        if tls.use_csi_driver {
            let (common_name, hosts) = purpose.subject(names, "${POD_NAME}");
            let attributes = [
                ("issuer-name", tls.issuer_ref.clone()),
                ("issuer-kind", "Issuer".into()),
                ("common-name", common_name),
                ("dns-names", hosts.join(",")),
            ];
            let attributes: Value = attributes
                .into_iter()
                .map(|(key, value)| (format!("csi.cert-manager.io/{key}"), value))
                .collect();
            self.add(volume, json!({"csi": {"driver": "csi.cert-manager.io", "readOnly": true, "volumeAttributes": attributes}}), whole);
        } else if purpose == Purpose::Client {
            self.add(volume, secret, whole);
        } else {
            self.add(
                volume,
                secret,
                ["crt", "key"].map(|part| {
                    (
                        format!("{folder}/tls.{part}"),
                        json!({"subPathExpr": format!("$(POD_NAME).{part}")}),
                    )
                }),
            );
        }
        tls.bundle().into_iter().for_each(|name| self.config_map(bundle, name, bundle_folder));
    }
}

/// Nothing in it depends on how many pods there are, so scaling restarts none.
fn template(names: &Names, spec: &ClusterSpec) -> Value {
    let (mut files, mut env) = (Files::default(), spec.env.clone());
    files.add(
        "config",
        json!({"configMap": {"name": names.part("config")}}),
        [(CONFIG.into(), json!({"subPath": "config.yaml"}))],
    );
    for (purpose, tls) in Purpose::wanted(spec) {
        files.certificates(names, purpose, tls);
    }
    if files.volumes.len() > 1 {
        env.retain(|own| own["name"] != "POD_NAME");
        env.insert(
            0,
            json!({"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
        );
    }
    let mut probe = json!({"periodSeconds": 2, "timeoutSeconds": 5});
    if Purpose::Api.of(spec).is_some() {
        files.config_map("controller-ca", &names.part("controller-ca"), CONTROLLER_CA);
        probe["tcpSocket"] = json!({"port": "rest"});
    } else {
        probe["httpGet"] = json!({"port": "rest", "path": farside_api::gnmic::rest::HEALTH});
    }
    let ports =
        ports(spec).into_iter().chain(spec.grpc_tunnel.as_ref().map(|own| ("tunnel", own.port)));
    let container = json!({
        "name": "gnmic", "image": spec.image, "command": ["/app/gnmic", "collector", "--config", CONFIG], "env": env, "resources": spec.resources,
        "ports": ports.map(|(name, port)| json!({"name": name, "containerPort": port})).collect::<Value>(),
        "volumeMounts": files.mounts, "readinessProbe": probe,
    });
    let metadata = json!({"labels": names.labels(), "annotations": {CONFIG_DIGEST: fingerprint(&bootstrap(spec))}});
    let mut template = json!({"metadata": metadata, "spec": {"automountServiceAccountToken": false, "containers": [container], "volumes": files.volumes}});
    drop_nulls(&mut template);
    template
}

impl Owner<'_> {
    /// Gives what went wrong.
    pub async fn keep_services(&mut self, plan: &Plan) -> Vec<String> {
        let names = self.names;
        let mut headless =
            names.service(&names.stem(), "rest-api", &ports(self.spec), ServiceOptions::default());
        headless["spec"]["clusterIP"] = "None".into();
        let tunnel = self.spec.grpc_tunnel.as_ref().map(|own| {
            let options = own.service.clone().unwrap_or_default();
            names.service(
                &fitted(&names.part("grpc-tunnel")),
                "tunnel",
                &[("tunnel", own.port)],
                ServiceOptions {
                    type_: options.type_.or(Some(ServiceType::LoadBalancer)),
                    ..options
                },
            )
        });
        let (mut kept, mut troubles) = (Vec::new(), Vec::new());
        for service in [headless].into_iter().chain(tunnel).chain(plan.services.clone()) {
            let name = ObjectRef::of_manifest(&service);
            // An apply would keep another writer's port, and the two would share a name.
            let numbers = |ports: &Value| {
                ports
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|own| own["port"].clone())
                    .collect::<Vec<_>>()
            };
            if self.get(&name).await.is_ok_and(|found| {
                found.is_some_and(|own| {
                    numbers(&own.body["spec"]["ports"]) != numbers(&service["spec"]["ports"])
                })
            }) {
                troubles.extend(self.put_by(service.clone(), Some(json!([{"op": "add", "path": "/spec/ports", "value": service["spec"]["ports"]}]))).await.err());
            }
            troubles.extend(self.put(service).await.err());
            kept.push(name.name);
        }
        troubles.extend(self.prune(&kinds::SERVICE, &kept).await.err());
        troubles
    }

    /// Whether the pods that gNMIc's operator made will do as they are.
    async fn can_adopt(&self, set: &Object, ours: &Value) -> bool {
        let file = self
            .need(kinds::CONFIG_MAP, &self.names.part("config"))
            .await
            .ok()
            .and_then(|own| data_of(&own, "config.yaml"));
        let mut config =
            file.and_then(|own| farside_manifest::parse_document(&own).ok()).unwrap_or_default();
        drop_nulls(&mut config);
        let [theirs, ours] =
            [&set.body["spec"]["template"], ours].map(|own| &own["spec"]["containers"][0]);
        let is_empty = |own: &Value| own.is_null() || *own == json!([]) || *own == json!({});
        let is_same = |field: &&str| {
            theirs[field] == ours[field] || (is_empty(&theirs[field]) && is_empty(&ours[field]))
        };
        Purpose::wanted(self.spec).next().is_none()
            && config == bootstrap(self.spec)
            && ["image", "command", "env", "resources"].iter().all(is_same)
    }

    pub async fn keep_pods(&mut self, set: Option<&Object>, size: usize) -> Result<(), String> {
        let (names, mut template) = (self.names, template(self.names, self.spec));
        let (digest, mut patch) = (
            fingerprint(&template),
            vec![json!({"op": "add", "path": "/spec/replicas", "value": size})],
        );
        let mut is_adopted = false;
        if let Some(set) = set {
            let annotations = &set.body["spec"]["template"]["metadata"]["annotations"];
            is_adopted = annotations[CONFIG_DIGEST].is_null()
                && match set.annotation(ADOPTED) {
                    Some(known) => known == digest,
                    None => self.can_adopt(set, &template).await,
                };
            if is_adopted && set.annotation(ADOPTED).is_none() {
                self.api
                    .merge(
                        &set.reference(),
                        &json!({"metadata": {"annotations": {ADOPTED: digest}}}),
                    )
                    .await
                    .map_err(|error| error.to_string())?;
            }
            if let Some(time) = annotations.get(RESTARTED) {
                template["metadata"]["annotations"][RESTARTED] = time.clone();
            }
        }
        if !is_adopted {
            patch.push(json!({"op": "add", "path": "/spec/template", "value": template}));
        }
        let file =
            farside_manifest::to_yaml(&bootstrap(self.spec)).map_err(|error| error.to_string())?;
        self.put(
            self.near(kinds::CONFIG_MAP, &names.part("config"))
                .manifest(json!({"data": {"config.yaml": file}})),
        )
        .await?;
        // In parallel, so that one pod that is not ready holds up no other.
        let spec = json!({"replicas": size, "serviceName": names.stem(), "podManagementPolicy": "Parallel", "selector": {"matchLabels": {CLUSTER_LABEL: names.cluster}}, "template": template});
        self.put_by(
            self.near(kinds::STATEFUL_SET, &names.stem()).manifest(json!({"spec": spec})),
            Some(patch.into()),
        )
        .await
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
            serde_json::from_value(
                json!({"image": "i", "replicas": replicas, "api": api, "grpcTunnel": tunnel}),
            )
            .unwrap()
        };
        let names = Names { cluster: "c", namespace: "n", domain: "d" };
        let (config, pod) = (bootstrap(&spec(1)), template(&names, &spec(1)));
        assert_eq!(pod, template(&names, &spec(9)));
        let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array().unwrap();
        for (server, address, files) in
            [("api-server", ":7890", 3), ("gnmi-server", ":2", 2), ("tunnel-server", ":3", 3)]
        {
            assert_eq!(config[server]["address"], address);
            let paths =
                config[server]["tls"].as_object().unwrap().values().filter_map(Value::as_str);
            let is_mounted = |path: &&str| {
                mounts.iter().any(|own| {
                    std::path::Path::new(path).starts_with(own["mountPath"].as_str().unwrap())
                })
            };
            assert_eq!(paths.filter(is_mounted).count(), files, "{server}");
        }
        let volumes = &pod["spec"]["volumes"];
        let hosts = volumes[1]["csi"]["volumeAttributes"]["csi.cert-manager.io/dns-names"]
            .as_str()
            .unwrap();
        assert!(hosts.ends_with(",${POD_NAME}.gnmic-c.n.svc.d"), "{hosts}");
        assert_eq!(volumes[2]["secret"]["secretName"], "gnmic-c.tunnel-tls");
    }
}
