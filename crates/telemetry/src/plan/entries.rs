//! From a resource's fields to gnmic's keys.

use farside_api::gnmic::rest::{Pings, SubscriptionConfig, TargetConfig};
use farside_api::gnmic::*;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{ClusterError, Objects, data_of};
use serde_json::{Map, Value};

use super::Planner;
use super::shelf::{Shelf, spec_of};
use crate::cluster::{CLIENT_CA, CLIENT_TLS};

pub(super) fn keys_of(config: &Value) -> Result<Map<String, Value>, String> {
    match config {
        Value::Null => Ok(Map::new()),
        Value::Object(keys) => Ok(keys.clone()),
        _ => Err("spec.config must be a map".into()),
    }
}

pub(super) fn typed(config: &Value, type_: Value) -> Result<Value, String> {
    let mut keys = keys_of(config)?;
    keys.insert("type".into(), type_);
    Ok(keys.into())
}

fn plain_subscription(name: String, spec: SubscriptionSpec) -> Result<SubscriptionConfig, String> {
    let mode = serde_json::json!(spec.mode);
    let mode = mode.as_str().unwrap_or_default();
    let (mode, stream_mode) = mode.split_once('/').unwrap_or((mode, ""));
    let count = |field: &str, given: Option<i32>| {
        given.map(u32::try_from).transpose().map_err(|_| format!("spec.{field} is less than 0"))
    };
    Ok(SubscriptionConfig {
        name,
        prefix: spec.prefix,
        target: spec.target,
        paths: spec.paths,
        mode: mode.into(),
        stream_mode: stream_mode.into(),
        encoding: spec.encoding,
        qos: count("qos", spec.qos)?,
        sample_interval: spec.sample_interval.filter(|own| own.0 > 0),
        heartbeat_interval: spec.heartbeat_interval.filter(|own| own.0 > 0),
        suppress_redundant: spec.suppress_redundant,
        updates_only: spec.updates_only,
        depth: count("depth", spec.depth)?.unwrap_or_default(),
        history: spec.history.filter(|own| *own != History::default()),
        ..SubscriptionConfig::default()
    })
}

pub(super) fn subscription(
    shelf: &Shelf,
    object: &Object,
    key: &str,
) -> Result<SubscriptionConfig, String> {
    let spec: SubscriptionSpec = spec_of(object)?;
    if spec.paths.is_empty() && spec.stream_subscriptions.is_empty() {
        return Err("give spec.paths or spec.streamSubscriptions".into());
    }
    let inner = |name: &String| {
        let own: SubscriptionSpec = spec_of(shelf.get(&SUBSCRIPTION, name)?)?;
        if !own.stream_subscriptions.is_empty() || matches!(own.mode, Some(Mode::Once | Mode::Poll))
        {
            return Err(format!(
                "Subscription/{name} cannot share a stream: it must be a STREAM of paths alone"
            ));
        }
        let of_stream = [
            ("encoding", own.encoding.is_some_and(|own| Some(own) != spec.encoding)),
            ("target", !own.target.is_empty() && own.target != spec.target),
            ("qos", own.qos.is_some() && own.qos != spec.qos),
            ("depth", own.depth.is_some() && own.depth != spec.depth),
            ("history", own.history.is_some() && own.history != spec.history),
            ("updatesOnly", own.updates_only && !spec.updates_only),
        ];
        if let Some((field, _)) = of_stream.iter().find(|(_, differs)| *differs) {
            return Err(format!(
                "a stream has one {field}, and Subscription/{name} asks for another; make them agree"
            ));
        }
        let own = plain_subscription(name.clone(), own)?;
        let paths = own.paths.iter().map(|path| below(&own.prefix, path)).collect();
        Ok(part_of_stream(SubscriptionConfig { paths, ..own }))
    };
    let mut parts: Vec<_> =
        spec.stream_subscriptions.iter().map(inner).collect::<Result<_, _>>()?;
    if !parts.is_empty() && matches!(spec.mode, Some(Mode::Once | Mode::Poll)) {
        return Err("spec.streamSubscriptions needs the mode STREAM".into());
    }
    let outer = plain_subscription(key.into(), spec)?;
    if parts.is_empty() {
        return Ok(outer);
    }
    // Given paths beside parts, gnmic takes the configuration and then subscribes to nothing.
    if !outer.paths.is_empty() {
        parts.insert(0, part_of_stream(outer.clone()));
    }
    Ok(SubscriptionConfig {
        paths: Vec::new(),
        stream_mode: String::new(),
        sample_interval: None,
        heartbeat_interval: None,
        suppress_redundant: false,
        stream_subscriptions: parts,
        ..outer
    })
}

/// All that gnmic lets one part of a stream have.
fn part_of_stream(whole: SubscriptionConfig) -> SubscriptionConfig {
    SubscriptionConfig {
        name: whole.name,
        paths: whole.paths,
        stream_mode: whole.stream_mode,
        sample_interval: whole.sample_interval,
        heartbeat_interval: whole.heartbeat_interval,
        suppress_redundant: whole.suppress_redundant,
        ..SubscriptionConfig::default()
    }
}

/// `path` with `prefix` before it. The path's origin, as in `openconfig:/a`, wins over the prefix's.
fn below(prefix: &str, path: &str) -> String {
    fn split(text: &str) -> (&str, &str) {
        match text.split_once(":/").filter(|(origin, _)| !origin.contains(['/', '['])) {
            Some(parts) => parts,
            None => ("", text.trim_start_matches('/')),
        }
    }
    if prefix.is_empty() {
        return path.into();
    }
    let ((outer, stem), (inner, rest)) = (split(prefix), split(path));
    let origin = [inner, outer].into_iter().find(|origin| !origin.is_empty());
    let parts: Vec<_> =
        [stem.trim_end_matches('/'), rest].into_iter().filter(|part| !part.is_empty()).collect();
    format!("{}/{}", origin.map(|origin| format!("{origin}:")).unwrap_or_default(), parts.join("/"))
}

fn target(profile: TargetProfileSpec, client: Option<&ClusterTls>) -> TargetConfig {
    let (insecure, tls) =
        (profile.tls.is_none() && client.is_none(), profile.tls.unwrap_or_default());
    let is_verified = client.is_some_and(|own| own.bundle().is_some());
    let file = |is_there: bool, folder: &str, name: &str| {
        if is_there { format!("{folder}/{name}") } else { String::new() }
    };
    TargetConfig {
        timeout: profile.timeout.or(Some(Span::seconds(10))),
        retry_timer: profile.retry_timer.or(Some(Span::seconds(2))),
        encoding: Some(profile.encoding.unwrap_or_default()),
        insecure,
        skip_verify: (!insecure).then_some(!is_verified),
        tls_ca: file(is_verified, CLIENT_CA, "ca.crt"),
        tls_cert: file(client.is_some(), CLIENT_TLS, "tls.crt"),
        tls_key: file(client.is_some(), CLIENT_TLS, "tls.key"),
        tls_server_name: tls.server_name.unwrap_or_default(),
        tls_min_version: tls.min_version.unwrap_or_default(),
        tls_max_version: tls.max_version.unwrap_or_default(),
        cipher_suites: tls.cipher_suites,
        tcp_keepalive: profile.tcp_keep_alive,
        grpc_keepalive: profile.grpc_keep_alive.map(
            |KeepAlive { time, timeout, permit_without_stream }| Pings {
                time,
                timeout,
                permit_without_stream,
            },
        ),
        proxy: profile.proxy.unwrap_or_default(),
        gzip: profile.gzip_compression,
        event_tags: profile.labels,
        ..TargetConfig::default()
    }
}

fn log_in(config: TargetConfig, secret: &Object) -> Result<TargetConfig, String> {
    let read = |key: &str| {
        let written = secret.body["stringData"][key].as_str().map(Vec::from);
        String::from_utf8(written.or_else(|| data_of(secret, key)).unwrap_or_default())
            .map_err(|_| format!("the {key} in Secret/{} is not text", secret.name()))
    };
    match [read("username")?, read("password")?, read("token")?] {
        none if none.iter().all(String::is_empty) => {
            Err(format!("Secret/{} has no username, password or token", secret.name()))
        }
        [username, password, token] => Ok(TargetConfig { username, password, token, ..config }),
    }
}

impl<O: Objects> Planner<'_, O> {
    /// All of a target but its name, address and subscriptions.
    pub(super) async fn profile(
        &mut self,
        name: &str,
    ) -> Result<Result<TargetConfig, String>, ClusterError> {
        if let Some(known) = self.profiles.get(name) {
            return Ok(known.clone());
        }
        let read = |own: &std::sync::Arc<Object>| match own.at("/spec") {
            None => Ok(TargetProfileSpec::default()),
            Some(_) => spec_of(own).map_err(|why| format!("TargetProfile/{name}: {why}")),
        };
        let spec = self.shelf.get(&TARGET_PROFILE, name).and_then(read);
        let secret = spec
            .as_ref()
            .ok()
            .and_then(|own| own.credentials_ref.clone())
            .filter(|own| !own.is_empty());
        let mut config = spec.map(|own| target(own, self.cluster.client_tls.as_ref()));
        if let Some(secret) = secret {
            let found = self
                .objects
                .get(&ObjectRef::new(kinds::SECRET, self.names.namespace, &secret))
                .await?;
            let found = found
                .ok_or_else(|| format!("Secret/{secret}, of TargetProfile/{name}, does not exist"));
            config = config.and_then(|config| log_in(config, &*found?));
        }
        Ok(self.profiles.entry(name.into()).or_insert(config).clone())
    }
}
