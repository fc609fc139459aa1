//! A Cluster's pods: a link to each, and how long each has been down.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farside_api::gnmic::ClusterSpec;
use farside_api::gnmic::rest::Config;
use farside_api::{Object, READY};
use farside_cluster::Observer;
use tokio::time::Instant;

use super::link::{Address, Contact, Knowledge, Link, Tls};
use super::workload::{API_TLS, CONFIG_DIGEST};
use crate::handover::{Health, Seat};
use crate::names::Names;

/// Long enough for a pod to be made again on its node.
const GRACE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Pods {
    links: BTreeMap<usize, Link>,
    down_since: BTreeMap<usize, Instant>,
    /// When the next grace period ends.
    due: Option<Instant>,
}

/// One pod, for statuses.
pub(super) struct Sight {
    pub name: String,
    pub known: Knowledge,
    /// Why nothing is known to be collected by it.
    pub trouble: Option<String>,
    pub is_ready: bool,
}

/// By the pod's own spec, as it may be older than the Cluster's.
fn address(
    pod: &Object,
    host: String,
    spec: &ClusterSpec,
    tls: Option<&Arc<Tls>>,
) -> Result<Address, String> {
    let port = pod
        .items("/spec/containers/0/ports")
        .iter()
        .find(|own| own["name"] == "rest")
        .and_then(|own| own["containerPort"].as_i64());
    let ip = pod.text("/status/podIP").and_then(|own| own.parse().ok()).ok_or("it is starting")?;
    let is_mounted = |own: &serde_json::Value| {
        own["mountPath"].as_str().is_some_and(|path| path.starts_with(API_TLS))
    };
    let has_tls = pod.items("/spec/containers/0/volumeMounts").iter().any(is_mounted);
    let tls =
        has_tls.then(|| tls.cloned().ok_or("its certificate cannot be checked yet")).transpose()?;
    Ok(Address {
        uid: pod.uid().into(),
        socket: SocketAddr::new(ip, port.unwrap_or(spec.rest_port().into()) as u16),
        host,
        tls,
    })
}

impl Pods {
    /// Every pod that is, or is to be. Until one has said what it holds, it holds what `claims` give it.
    pub fn look(
        &mut self,
        observer: &Observer,
        names: &Names,
        spec: &ClusterSpec,
        pods: &BTreeMap<usize, Arc<Object>>,
        tls: Option<&Arc<Tls>>,
        claims: &[(&str, Option<usize>)],
    ) -> (Vec<Seat>, Vec<Sight>) {
        let (count, now) = (
            pods.keys().next_back().map_or(0, |last| last + 1).max(spec.replicas()),
            Instant::now(),
        );
        let mut links = std::mem::take(&mut self.links);
        self.down_since.retain(|at, _| *at < count);
        self.due = None;
        let look = |at: usize| {
            let (pod, [.., host]) = (pods.get(&at), names.pod_hosts(at));
            let known = pod
                .ok_or("it does not exist yet".into())
                .and_then(|pod| address(pod, host, spec, tls))
                .map(|address| {
                    let link = links
                        .remove(&at)
                        .filter(|own| own.address == address)
                        .unwrap_or_else(|| Link::new(address));
                    self.links.entry(at).or_insert(link).look(observer)
                });
            let ailment = |otherwise| {
                pod.and_then(|own| farside_diagnose::pod_trouble(own))
                    .map_or(otherwise, |own| own.summary())
            };
            let trouble = match &known {
                Err(why) => Some(ailment(why.clone())),
                Ok(Knowledge { contact: Contact::Lost(why), .. }) => {
                    Some(ailment(format!("it does not answer: {why}")))
                }
                Ok(Knowledge { refusal, .. }) => {
                    refusal.as_ref().map(|why| format!("it refuses its configuration: {why}"))
                }
            };
            let known = known.unwrap_or_default();
            let is_ready =
                pod.is_some_and(|own| own.conditions().is_true(READY) && !own.is_deleting());
            let health = if is_ready && known.contact == Contact::Made && trouble.is_none() {
                self.down_since.remove(&at);
                Health::Up
            } else if is_ready
                && tls.is_some()
                && pod.is_some_and(|own| own.annotation(CONFIG_DIGEST).is_none())
            {
                // It trusts only gNMIc's operator, and goes on collecting until its turn to restart.
                Health::Down
            } else {
                let end = Some(*self.down_since.entry(at).or_insert(now) + GRACE)
                    .filter(|end| *end > now);
                self.due = self.due.into_iter().chain(end).min();
                if end.is_some() { Health::Down } else { Health::Lost }
            };
            let presumed = || {
                claims
                    .iter()
                    .filter(|own| own.1 == Some(at) && self.links.contains_key(&at))
                    .map(|own| own.0.to_owned())
                    .collect()
            };
            (
                Seat { health, holds: known.holds().unwrap_or_else(presumed) },
                Sight { name: names.part(at), known, trouble, is_ready },
            )
        };
        (0..count).map(look).unzip()
    }

    pub fn tell(&self, pod: usize, config: impl FnOnce() -> Config) {
        self.links
            .get(&pod)
            .into_iter()
            .zip([config])
            .for_each(|(link, config)| link.tell(config()));
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}
