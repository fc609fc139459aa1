//! From a resource's fields to gnmic's keys.

use farside_api::gnmic::rest::{GrpcKeepalive, SubscriptionConfig, TargetConfig};
use farside_api::gnmic::*;
use farside_api::{Object, Result, kinds, permanent};
use farside_cluster::{ClusterError, ObjectReader, data_value};
use serde_json::{Map, Value};

use super::Planner;
use super::index::ResourceIndex;
use crate::decode::strict_spec;
use crate::names::{CLIENT_CA_DIR, CLIENT_TLS_DIR};

pub(super) fn config_map(config: &Value) -> Result<Map<String, Value>> {
    match config {
        Value::Null => Ok(Map::new()),
        Value::Object(keys) => Ok(keys.clone()),
        _ => Err(permanent!("spec.config must be a map")),
    }
}

pub(super) fn with_type(config: &Value, type_: Value) -> Result<Value> {
    let mut keys = config_map(config)?;
    keys.insert("type".into(), type_);
    Ok(keys.into())
}

fn subscription_config(name: String, spec: SubscriptionSpec) -> Result<SubscriptionConfig> {
    let mode = serde_json::json!(spec.mode);
    let mode = mode.as_str().unwrap_or_default();
    let (mode, stream_mode) = mode.split_once('/').unwrap_or((mode, ""));
    let count = |field: &str, given: Option<i32>| {
        given.map(u32::try_from).transpose().map_err(|_| permanent!("spec.{field} is less than 0"))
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
        sample_interval: spec.sample_interval.filter(|span| span.0 > 0),
        heartbeat_interval: spec.heartbeat_interval.filter(|span| span.0 > 0),
        suppress_redundant: spec.suppress_redundant,
        updates_only: spec.updates_only,
        depth: count("depth", spec.depth)?.unwrap_or_default(),
        history: spec.history.filter(|history| *history != History::default()),
        ..SubscriptionConfig::default()
    })
}

/// Whether it is a STREAM, as one with no mode is.
fn is_stream(spec: &SubscriptionSpec) -> bool {
    !matches!(spec.mode, Some(SubscriptionMode::Once | SubscriptionMode::Poll))
}

pub(super) fn subscription(
    index: &ResourceIndex,
    object: &Object,
    key: &str,
) -> Result<SubscriptionConfig> {
    let spec: SubscriptionSpec = strict_spec(object)?;
    if spec.paths.is_empty() && spec.stream_subscriptions.is_empty() {
        return Err(permanent!("give spec.paths or spec.streamSubscriptions"));
    }
    let inner = |name: &String| {
        let child: SubscriptionSpec = strict_spec(index.get(&SUBSCRIPTION, name)?)?;
        if !child.stream_subscriptions.is_empty() || !is_stream(&child) {
            return Err(permanent!(
                "Subscription/{name} cannot share a stream: it must be a STREAM of paths alone"
            ));
        }
        let stream_fields = [
            ("encoding", child.encoding.is_some_and(|encoding| Some(encoding) != spec.encoding)),
            ("target", !child.target.is_empty() && child.target != spec.target),
            ("qos", child.qos.is_some() && child.qos != spec.qos),
            ("depth", child.depth.is_some() && child.depth != spec.depth),
            ("history", child.history.is_some() && child.history != spec.history),
            ("updatesOnly", child.updates_only && !spec.updates_only),
        ];
        if let Some((field, _)) = stream_fields.iter().find(|(_, differs)| *differs) {
            return Err(permanent!(
                "a stream has one {field}, and Subscription/{name} asks for another; make them agree"
            ));
        }
        let child = subscription_config(name.clone(), child)?;
        let paths = child.paths.iter().map(|path| join_path(&child.prefix, path)).collect();
        Ok(part_of_stream(SubscriptionConfig { paths, ..child }))
    };
    let mut parts = spec.stream_subscriptions.iter().map(inner).collect::<Result<Vec<_>>>()?;
    if !parts.is_empty() && !is_stream(&spec) {
        return Err(permanent!("spec.streamSubscriptions needs the mode STREAM"));
    }
    let outer = subscription_config(key.into(), spec)?;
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
fn join_path(prefix: &str, path: &str) -> String {
    fn split(text: &str) -> (&str, &str) {
        let parts = text.split_once(":/").filter(|(origin, _)| !origin.contains(['/', '[']));
        parts.unwrap_or(("", text.trim_start_matches('/')))
    }
    if prefix.is_empty() {
        return path.into();
    }
    let (outer, parent) = split(prefix);
    let (inner, rest) = split(path);
    let origin = [inner, outer].into_iter().find(|origin| !origin.is_empty());
    let parts: Vec<_> =
        [parent.trim_end_matches('/'), rest].into_iter().filter(|part| !part.is_empty()).collect();
    format!("{}/{}", origin.map(|origin| format!("{origin}:")).unwrap_or_default(), parts.join("/"))
}

fn target(profile: TargetProfileSpec, client: Option<&ClusterTls>) -> TargetConfig {
    let insecure = profile.tls.is_none() && client.is_none();
    let tls = profile.tls.unwrap_or_default();
    let is_verified = client.is_some_and(|client| client.bundle().is_some());
    let file = |is_mounted: bool, dir: &str, name: &str| {
        if is_mounted { format!("{dir}/{name}") } else { String::new() }
    };
    let keepalive = |KeepAlive { time, timeout, permit_without_stream }| GrpcKeepalive {
        time,
        timeout,
        permit_without_stream,
    };
    TargetConfig {
        timeout: profile.timeout.or(Some(GnmicDuration::seconds(10))),
        retry_timer: profile.retry_timer.or(Some(GnmicDuration::seconds(2))),
        encoding: Some(profile.encoding.unwrap_or_default()),
        insecure,
        skip_verify: (!insecure).then_some(!is_verified),
        tls_ca: file(is_verified, CLIENT_CA_DIR, "ca.crt"),
        tls_cert: file(client.is_some(), CLIENT_TLS_DIR, "tls.crt"),
        tls_key: file(client.is_some(), CLIENT_TLS_DIR, "tls.key"),
        tls_server_name: tls.server_name.unwrap_or_default(),
        tls_min_version: tls.min_version.unwrap_or_default(),
        tls_max_version: tls.max_version.unwrap_or_default(),
        cipher_suites: tls.cipher_suites,
        tcp_keepalive: profile.tcp_keep_alive,
        grpc_keepalive: profile.grpc_keep_alive.map(keepalive),
        proxy: profile.proxy.unwrap_or_default(),
        gzip: profile.gzip_compression,
        event_tags: profile.labels,
        ..TargetConfig::default()
    }
}

fn with_credentials(config: TargetConfig, secret: &Object) -> Result<TargetConfig> {
    // A Secret in a file may have `stringData`, which an API server would fold into `data`.
    let read = |key: &str| {
        let unfolded = secret.body["stringData"][key].as_str().map(Vec::from);
        String::from_utf8(unfolded.or_else(|| data_value(secret, key)).unwrap_or_default())
            .map_err(|_| permanent!("the {key} in Secret/{} is not text", secret.name()))
    };
    let [username, password, token] = [read("username")?, read("password")?, read("token")?];
    if username.is_empty() && password.is_empty() && token.is_empty() {
        return Err(permanent!("Secret/{} has no username, password or token", secret.name()));
    }
    Ok(TargetConfig { username, password, token, ..config })
}

impl<O: ObjectReader> Planner<'_, O> {
    /// All of a target but its name, address and subscriptions.
    pub(super) async fn profile(
        &mut self,
        name: &str,
    ) -> Result<Result<TargetConfig>, ClusterError> {
        if let Some(cached) = self.profiles.get(name) {
            return Ok(cached.clone());
        }
        let spec = self.index.get(&TARGET_PROFILE, name).and_then(|profile| {
            strict_spec::<TargetProfileSpec>(profile)
                .map_err(|error| error.context(format!("TargetProfile/{name}")))
        });
        let secret = spec.as_ref().ok().and_then(|spec| spec.credentials_ref.clone());
        let mut config = spec.map(|spec| target(spec, self.cluster.client_tls.as_ref()));
        if let Some(secret) = secret.filter(|name| !name.is_empty()) {
            let found = self.objects.get(&self.names.object_ref(kinds::SECRET, &secret)).await?;
            let found = found.ok_or_else(|| {
                permanent!("Secret/{secret}, of TargetProfile/{name}, does not exist")
            });
            config = config.and_then(|config| with_credentials(config, &*found?));
        }
        Ok(self.profiles.entry(name.into()).or_insert(config).clone())
    }
}
