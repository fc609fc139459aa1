//! Outputs: the addresses that Services give them, and the ports and Services of those that are scraped.

use std::collections::BTreeSet;

use farside_api::gnmic::rest::Entries;
use farside_api::gnmic::*;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{ClusterError, Objects};
use serde_json::{Value, json};

use super::shelf::spec_of;
use super::{Draft, Planner, entries};
use crate::names::{fitted, hashed, label_value};

const FIRST_PORT: u32 = 9804;
const SLOTS: u32 = 1009;

/// An output of the type `prometheus`.
pub(super) struct Exporter {
    pipeline: String,
    output: String,
    service: ServiceOptions,
    /// That of its own `listen`.
    port: Option<i32>,
}

fn fnv(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// Every port of the pool, in the order that gNMIc's operator tries them.
fn ports_for(key: &str) -> impl Iterator<Item = i32> {
    let (first, step) = (fnv(key) % SLOTS, 1 + fnv(&format!("step:{key}")) % (SLOTS - 1));
    (0..SLOTS).map(move |tries| (FIRST_PORT + (first + tries * step) % SLOTS) as i32)
}

fn port_of(service: &Object, wanted: &str) -> Result<i64, String> {
    let found =
        service.items("/spec/ports").iter().find(|own| wanted.is_empty() || own["name"] == wanted);
    let number = wanted.parse::<u16>().ok().map(i64::from);
    number
        .or(found.and_then(|own| own["port"].as_i64()))
        .ok_or_else(|| format!("Service/{} has no port {wanted}", service.name()))
}

impl<O: Objects> Planner<'_, O> {
    /// Writes into `entry` the addresses of the Services that the spec names.
    async fn locate(
        &self,
        spec: &OutputSpec,
        entry: &mut Value,
    ) -> Result<Result<(), String>, ClusterError> {
        let (namespace, port, path) = match (&spec.service_ref, &spec.service_selector) {
            (None, None) => return Ok(Ok(())),
            (Some(ServiceRef { namespace, port, url, .. }), None)
            | (None, Some(ServiceSelector { namespace, port, url, .. })) => (namespace, port, url),
            (Some(_), Some(_)) => {
                return Ok(Err("give one of serviceRef and serviceSelector".into()));
            }
        };
        let namespace =
            namespace.as_deref().filter(|own| !own.is_empty()).unwrap_or(self.names.namespace);
        let (key, scheme) = match spec.type_ {
            _ if !farside_api::is_label(namespace) => {
                return Ok(Err(format!("{namespace:?} is not a namespace's name")));
            }
            OutputType::Nats | OutputType::Jetstream => ("address", "nats://"),
            OutputType::Kafka | OutputType::Tcp | OutputType::Udp => ("address", ""),
            OutputType::PrometheusWrite | OutputType::Influxdb => {
                ("url", if entry["tls"].is_null() { "http://" } else { "https://" })
            }
            OutputType::File | OutputType::Prometheus => {
                return Ok(Err("its type takes no address from a Service".into()));
            }
        };
        let (mut services, none) = match (&spec.service_ref, &spec.service_selector) {
            (Some(own), _) => {
                let name = ObjectRef::new(kinds::SERVICE, namespace, &own.name);
                (Vec::from_iter(self.objects.get(&name).await?), format!("{name} does not exist"))
            }
            _ => (
                self.objects.list(&kinds::SERVICE, namespace, "").await?,
                format!("its serviceSelector picks no Service in {namespace}"),
            ),
        };
        if let Some(ServiceSelector { match_labels, .. }) = &spec.service_selector {
            services.retain(|own| {
                !match_labels.is_empty()
                    && match_labels.iter().all(|(key, value)| own.label(key) == Some(value))
            });
        }
        let path = path
            .as_deref()
            .filter(|own| !own.is_empty())
            .map(|own| format!("/{}", own.trim_start_matches('/')))
            .unwrap_or_default();
        let address = |own: &std::sync::Arc<Object>| {
            Ok(format!(
                "{scheme}{}.{namespace}.svc.{}:{}{path}",
                own.name(),
                self.names.domain,
                port_of(own, port.as_deref().unwrap_or_default())?
            ))
        };
        let all: Result<BTreeSet<_>, String> =
            if services.is_empty() { Err(none) } else { services.iter().map(address).collect() };
        Ok(all.map(|all| entry[key] = Vec::from_iter(all).join(",").into()))
    }

    fn own_port(&self, entry: &Value) -> Result<Option<i32>, String> {
        if self.exporters.len() + 3 >= SLOTS as usize {
            return Err("the Cluster has no port left for it".into());
        }
        let Some(listen) = entry.get("listen").filter(|own| !own.is_null() && **own != "") else {
            return Ok(None);
        };
        let port = listen
            .as_str()
            .and_then(|own| own.rsplit_once(':')?.1.parse::<u16>().ok())
            .filter(|port| *port != 0);
        let port = i32::from(port.ok_or("spec.config.listen must be like :9804")?);
        match self.ports.get(&port) {
            Some(other) => Err(format!(
                "{other} listens on {port} already; leave out spec.config.listen, and each gets a port of its own"
            )),
            None if self.pod_ports().any(|own| own == port) => {
                Err(format!("the Cluster itself listens on {port}"))
            }
            None => Ok(Some(port)),
        }
    }

    fn pod_ports(&self) -> impl Iterator<Item = i32> + use<O> {
        [
            Some(self.cluster.rest_port()),
            self.cluster.gnmi_port(),
            self.cluster.grpc_tunnel.as_ref().map(|own| own.port),
        ]
        .into_iter()
        .flatten()
    }

    /// Unless they are `in_use`, they are only checked.
    pub(super) async fn outputs(
        &mut self,
        draft: &mut Draft<'_>,
        wanted: &Outputs,
        in_use: bool,
    ) -> Result<Entries, ClusterError> {
        let mut all = Entries::new();
        for own in self.shelf.pick(
            &OUTPUT,
            &wanted.output_refs,
            &wanted.output_selectors,
            &mut draft.problems,
        ) {
            let read = spec_of(&own).and_then(|spec: OutputSpec| {
                Ok((entries::typed(&spec.config, json!(spec.type_))?, spec))
            });
            let Some((mut entry, spec)) = draft.keep(&own, read) else { continue };
            let (located, key) = (self.locate(&spec, &mut entry).await?, draft.key(own.name()));
            let is_scraped = spec.type_ == OutputType::Prometheus;
            let port = located.and_then(|()| match spec.service {
                _ if is_scraped => self.own_port(&entry),
                Some(_) => Err("only the type prometheus has a spec.service".into()),
                None => Ok(None),
            });
            let Some(port) = draft.keep(&own, port).filter(|_| in_use) else { continue };
            if is_scraped {
                self.ports.extend(port.map(|port| (port, key.clone())));
                self.exporters.insert(
                    key.clone(),
                    Exporter {
                        pipeline: draft.name.into(),
                        output: own.name().into(),
                        service: spec.service.unwrap_or_default(),
                        port,
                    },
                );
            }
            all.insert(key, entry);
        }
        Ok(all)
    }

    pub(super) fn expose(&mut self) {
        let (mut taken, mut names): (BTreeSet<_>, _) =
            (self.ports.keys().copied().chain(self.pod_ports()).collect(), BTreeSet::new());
        for (key, Exporter { pipeline, output, mut service, port: own }) in
            std::mem::take(&mut self.exporters)
        {
            let port = own.or_else(|| ports_for(&key).find(|port| taken.insert(*port)));
            let (Some(port), Some(entry)) = (port, self.plan.shared.outputs.get_mut(&key)) else {
                continue;
            };
            if own.is_none() {
                entry["listen"] = format!(":{port}").into();
            }
            let path = entry["path"]
                .as_str()
                .filter(|own| !own.is_empty())
                .unwrap_or("/metrics")
                .to_owned();
            entry["path"] = path.clone().into();
            let annotations =
                [("scrape", "true".into()), ("port", port.to_string()), ("path", path)];
            service
                .annotations
                .extend(annotations.map(|(key, value)| (format!("prometheus.io/{key}"), value)));
            service.labels.extend(
                [("pipeline", &pipeline), ("output", &output)]
                    .map(|(key, name)| (format!("operator.gnmic.dev/{key}"), label_value(name))),
            );
            let usual = fitted(&self.names.part(format!("prom-{pipeline}-{output}")));
            let name = if names.insert(usual.clone()) { usual } else { hashed(&usual, &key) };
            self.plan.services.push(self.names.service(
                &name,
                "prometheus-output",
                &[("metrics", port)],
                service,
            ));
        }
    }
}
