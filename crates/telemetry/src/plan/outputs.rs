//! Outputs: the addresses that Services give them, and the ports and Services of those that are scraped.

use std::collections::BTreeSet;

use farside_api::gnmic::rest::Entries;
use farside_api::gnmic::*;
use farside_api::{Object, ObjectRef, Result, kinds, permanent};
use farside_cluster::{ClusterError, ObjectReader};
use serde_json::{Value, json};

use super::{PipelineScope, Planner, entries};
use crate::decode::strict_spec;
use crate::names::{label_value, to_dns_label, with_hash};

const FIRST_PORT: u32 = 9804;
const POOL_SIZE: u32 = 1009;

/// An output of the type `prometheus`.
pub(super) struct PrometheusOutput {
    pipeline: String,
    output: String,
    service: ServiceConfig,
    /// That of its own `listen`.
    port: Option<i32>,
}

fn fnv(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// Every port of the pool, in the order that gNMIc's operator tries them.
fn candidate_ports(key: &str) -> impl Iterator<Item = i32> {
    let first = fnv(key) % POOL_SIZE;
    let step = 1 + fnv(&format!("step:{key}")) % (POOL_SIZE - 1);
    (0..POOL_SIZE).map(move |tries| (FIRST_PORT + (first + tries * step) % POOL_SIZE) as i32)
}

farside_api::views! {
    struct ServiceSpecView { ports: Vec<ServicePortView> }
    struct ServicePortView { name: String, port: Option<i64> }
}

fn non_empty(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.is_empty())
}

fn service_port(service: &Object, wanted: &str) -> Result<i64> {
    let ports = service.spec_view::<ServiceSpecView>().ports;
    let named = ports.iter().find(|port| wanted.is_empty() || port.name == wanted);
    let number = wanted.parse::<u16>().ok().map(i64::from).or(named.and_then(|named| named.port));
    number.ok_or_else(|| permanent!("Service/{} has no port {wanted}", service.name()))
}

impl<O: ObjectReader> Planner<'_, O> {
    /// Writes into `entry` the addresses of the Services that the spec names.
    async fn resolve_address(
        &self,
        spec: &OutputSpec,
        entry: &mut Value,
    ) -> Result<Result<()>, ClusterError> {
        let (namespace, port, path) = match (&spec.service_ref, &spec.service_selector) {
            (None, None) => return Ok(Ok(())),
            (Some(ServiceRef { namespace, port, url, .. }), None)
            | (None, Some(ServiceSelector { namespace, port, url, .. })) => (namespace, port, url),
            (Some(_), Some(_)) => {
                return Ok(Err(permanent!("give one of serviceRef and serviceSelector")));
            }
        };
        let namespace = non_empty(namespace.as_deref()).unwrap_or(self.names.namespace);
        let (key, scheme) = match spec.type_ {
            _ if !farside_api::is_dns_label(namespace) => {
                return Ok(Err(permanent!("{namespace:?} is not a namespace's name")));
            }
            OutputType::Nats | OutputType::Jetstream => ("address", "nats://"),
            OutputType::Kafka | OutputType::Tcp | OutputType::Udp => ("address", ""),
            OutputType::PrometheusWrite | OutputType::Influxdb => {
                ("url", if entry["tls"].is_null() { "http://" } else { "https://" })
            }
            OutputType::File | OutputType::Prometheus => {
                return Ok(Err(permanent!("its type takes no address from a Service")));
            }
        };
        let (services, not_found) = if let Some(ServiceRef { name, .. }) = &spec.service_ref {
            let name = ObjectRef::new(kinds::SERVICE, namespace, name);
            (Vec::from_iter(self.objects.get(&name).await?), permanent!("{name} does not exist"))
        } else {
            let labels =
                || spec.service_selector.iter().flat_map(|selector| &selector.match_labels);
            let mut services = self.objects.list(&kinds::SERVICE, namespace, "").await?;
            services.retain(|service| {
                labels().count() > 0
                    && labels().all(|(key, value)| service.label(key) == Some(value))
            });
            (services, permanent!("its serviceSelector picks no Service in {namespace}"))
        };
        let path = non_empty(path.as_deref());
        let path = path.map_or(String::new(), |path| format!("/{}", path.trim_start_matches('/')));
        let domain = self.names.domain;
        let address = |service: &std::sync::Arc<Object>| {
            let port = service_port(service, port.as_deref().unwrap_or_default())?;
            Ok(format!("{scheme}{}.{namespace}.svc.{domain}:{port}{path}", service.name()))
        };
        if services.is_empty() {
            return Ok(Err(not_found));
        }
        let addresses: Result<BTreeSet<_>> = services.iter().map(address).collect();
        Ok(addresses.map(|addresses| entry[key] = Vec::from_iter(addresses).join(",").into()))
    }

    fn requested_port(&self, entry: &Value) -> Result<Option<i32>> {
        if self.prometheus_outputs.len() + 3 >= POOL_SIZE as usize {
            return Err(permanent!("the Cluster has no port left for it"));
        }
        let listen = &entry["listen"];
        if listen.is_null() || listen == "" {
            return Ok(None);
        }
        let port = listen.as_str().and_then(|listen| listen.rsplit_once(':')?.1.parse().ok());
        let port = port.map(std::num::NonZeroU16::get).map(i32::from);
        let port = port.ok_or(permanent!("spec.config.listen must be like :9804"))?;
        match self.ports.get(&port) {
            Some(other) => Err(permanent!(
                "{other} listens on {port} already; leave out spec.config.listen, and each gets a port of its own"
            )),
            None if self.pod_ports().any(|used| used == port) => {
                Err(permanent!("the Cluster itself listens on {port}"))
            }
            None => Ok(Some(port)),
        }
    }

    fn pod_ports(&self) -> impl Iterator<Item = i32> + use<O> {
        let tunnel = self.cluster.grpc_tunnel.as_ref().map(|tunnel| tunnel.port);
        [Some(self.cluster.rest_port()), self.cluster.gnmi_port(), tunnel].into_iter().flatten()
    }

    /// Unless they are `in_use`, they are only checked.
    pub(super) async fn outputs(
        &mut self,
        scope: &mut PipelineScope<'_>,
        selector: &OutputSelector,
        in_use: bool,
    ) -> Result<Entries, ClusterError> {
        let mut outputs = Entries::new();
        let OutputSelector { output_refs, output_selectors, .. } = selector;
        for output in self.index.select(&OUTPUT, output_refs, output_selectors, &mut scope.problems)
        {
            let parsed = strict_spec(&output).and_then(|spec: OutputSpec| {
                Ok((entries::with_type(&spec.config, json!(spec.type_))?, spec))
            });
            let Some((mut entry, spec)) = scope.or_report(&output, parsed) else { continue };
            let resolved = self.resolve_address(&spec, &mut entry).await?;
            let key = scope.key(output.name());
            let is_scraped = spec.type_ == OutputType::Prometheus;
            let port = resolved.and_then(|()| match spec.service {
                _ if is_scraped => self.requested_port(&entry),
                Some(_) => Err(permanent!("only the type prometheus has a spec.service")),
                None => Ok(None),
            });
            let Some(port) = scope.or_report(&output, port).filter(|_| in_use) else { continue };
            if is_scraped {
                self.ports.extend(port.map(|port| (port, key.clone())));
                let service = spec.service.unwrap_or_default();
                let output = output.name().into();
                let exporter =
                    PrometheusOutput { pipeline: scope.name.into(), output, service, port };
                self.prometheus_outputs.insert(key.clone(), exporter);
            }
            outputs.insert(key, entry);
        }
        Ok(outputs)
    }

    pub(super) fn expose_prometheus_outputs(&mut self) {
        let mut taken: BTreeSet<_> = self.ports.keys().copied().chain(self.pod_ports()).collect();
        let mut names = BTreeSet::new();
        for (key, exporter) in std::mem::take(&mut self.prometheus_outputs) {
            let PrometheusOutput { pipeline, output, mut service, port: requested } = exporter;
            let port = requested.or_else(|| candidate_ports(&key).find(|port| taken.insert(*port)));
            let Some((port, entry)) = port.zip(self.plan.shared.outputs.get_mut(&key)) else {
                continue;
            };
            if requested.is_none() {
                entry["listen"] = format!(":{port}").into();
            }
            let path = non_empty(entry["path"].as_str()).unwrap_or("/metrics").to_owned();
            entry["path"] = path.clone().into();
            for (key, value) in [("scrape", "true"), ("port", &port.to_string()), ("path", &path)] {
                service.annotations.insert(format!("prometheus.io/{key}"), value.into());
            }
            for (key, name) in [("pipeline", &pipeline), ("output", &output)] {
                service.labels.insert(format!("operator.gnmic.dev/{key}"), label_value(name));
            }
            let name = to_dns_label(&self.names.with_suffix(format!("prom-{pipeline}-{output}")));
            let name = if names.insert(name.clone()) { name } else { with_hash(&name, &key) };
            let service =
                self.names.service(&name, "prometheus-output", &[("metrics", port)], service);
            self.plan.services.push(service);
        }
    }
}
