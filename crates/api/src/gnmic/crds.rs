//! The ten CRDs. What upstream checks in webhooks is CEL here, so no pod has to be up for it.

use serde_json::{Value, json};

use super::*;
use crate::crds::{SCHEMA, generate, rule, schema_at};

const QUANTITY: &str = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$";
const PROCESSORS: &str = "add-tag allow combine convert data-convert date-string delete drop duration-convert extract-tags group-by ieee-float32 jq merge override-ts plugin rate-limit starlark strings time-epoch to-tag trigger value-tag write";

struct CrdBuilder(Value);

impl CrdBuilder {
    /// Adds `keywords` to the schema of each of some dotted paths.
    fn with(mut self, paths: &str, keywords: Value) -> Self {
        for path in paths.split(' ') {
            if let Some(Value::Object(schema)) = schema_at(&mut self.0, path) {
                schema.extend(keywords.as_object().cloned().unwrap_or_default());
                schema.retain(|_, value| !value.is_null());
            }
        }
        self
    }

    fn default(self, paths: &str, value: impl Into<Value>) -> Self {
        self.with(paths, json!({"default": value.into()}))
    }

    fn rules(self, paths: &str, rules: &[(&str, &str)]) -> Self {
        let rules: Vec<_> =
            rules.iter().map(|(expression, message)| rule(expression, message)).collect();
        self.with(paths, json!({"x-kubernetes-validations": rules}))
    }

    fn non_empty(self, paths: &str) -> Self {
        self.with(paths, json!({"minLength": 1}))
    }

    fn min_duration(self, paths: &str, minimum: &str) -> Self {
        let expression = format!("duration(self) >= duration('{minimum}')");
        self.rules(paths, &[(&expression, &format!("it must be at least {minimum}"))])
    }

    fn one_of(self, path: &str, first: &str, second: &str) -> Self {
        let expression = format!("has(self.{first}) != has(self.{second})");
        self.rules(path, &[(&expression, &format!("give one of {first} and {second}"))])
    }

    fn spec_is_optional(self) -> Self {
        self.with("", json!({"required": null}))
    }

    /// Each is `Name=path`, and takes the type of its field.
    fn columns(mut self, columns: &str) -> Self {
        let column = |(name, path): (&str, &str)| {
            let field = format!("{SCHEMA}/properties/{}/type", path.replace('.', "/properties/"));
            json!({"name": name, "jsonPath": format!(".{path}"), "type": self.0.pointer(&field)})
        };
        let all =
            columns.split(' ').filter_map(|value| value.split_once('=')).map(column).collect();
        self.0["spec"]["versions"][0]["additionalPrinterColumns"] = all;
        self
    }
}

/// An object, from fields of which those that end in `*` are required. A null is a string.
fn object_schema(given: Value) -> Value {
    let mut properties = json!({});
    let mut required = Vec::new();
    for (name, schema) in given.as_object().into_iter().flatten() {
        required.extend(name.strip_suffix('*'));
        properties[name.trim_end_matches('*')] =
            if schema.is_null() { json!({"type": "string"}) } else { schema.clone() };
    }
    let mut schema = json!({"type": "object", "properties": properties});
    if !required.is_empty() {
        schema["required"] = required.into();
    }
    schema
}

fn cluster() -> CrdBuilder {
    let quantity = json!({"anyOf": [{"type": "integer"}, {"type": "string"}], "pattern": QUANTITY, "x-kubernetes-int-or-string": true});
    let key = object_schema(
        json!({"key*": null, "name": {"type": "string", "default": ""}, "optional": {"type": "boolean"}}),
    );
    let from = object_schema(json!({
        "configMapKeyRef": key,
        "secretKeyRef": key,
        "fieldRef": object_schema(json!({"apiVersion": null, "fieldPath*": null})),
        "fileKeyRef": object_schema(json!({"key*": null, "path*": null, "volumeName*": null, "optional": {"type": "boolean", "default": false}})),
        "resourceFieldRef": object_schema(json!({"containerName": null, "resource*": null, "divisor": quantity})),
    }));
    let amounts = json!({"type": "object", "additionalProperties": quantity});
    let claims = json!({"type": "array", "items": object_schema(json!({"name*": null, "request": null})), "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]});
    let mut builder = CrdBuilder(generate::<Cluster>())
        .with("spec.env", json!({"items": object_schema(json!({"name*": null, "value": null, "valueFrom": from}))}))
        .with("spec.resources", json!({"x-kubernetes-preserve-unknown-fields": null, "additionalProperties": null}))
        .with("spec.resources", object_schema(json!({"limits": amounts, "requests": amounts, "claims": claims})))
        .non_empty("spec.image")
        .with("spec.replicas", json!({"default": 1, "minimum": 1}))
        .with("spec.api", json!({"required": ["restPort"]}))
        .default("spec.api.restPort", 7890)
        .with("spec.api.restPort spec.grpcTunnel.port", json!({"minimum": 1, "maximum": 65535}))
        .with("spec.api.gnmiPort", json!({"minimum": 0, "maximum": 65535}))
        .rules("spec.api", &[("!has(self.gnmiPort) || self.gnmiPort != self.restPort", "gnmiPort and restPort must differ")])
        .rules("spec.api.tls spec.clientTLS spec.grpcTunnel.tls", &[("has(self.issuerRef) && self.issuerRef != ''", "TLS needs an issuerRef")])
        .default("spec.grpcTunnel.service.type", "LoadBalancer")
        .columns("Image=spec.image Replicas=spec.replicas Ready=status.readyReplicas Pipelines=status.pipelinesCount Targets=status.targetsCount Unassigned=status.unassignedTargets Subs=status.subscriptionsCount Inputs=status.inputsCount Outputs=status.outputsCount");
    builder.0["spec"]["versions"][0]["subresources"]["scale"] = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.readyReplicas", "labelSelectorPath": ".status.selector"});
    builder
}

fn pipeline() -> CrdBuilder {
    let selects = |what: &str| {
        let some = |list| format!("has(self.{what}{list}) && size(self.{what}{list}) > 0");
        let within =
            what.split_once('.').map_or("true".into(), |(outer, _)| format!("has(self.{outer})"));
        format!("{within} && ({} || {})", some("Refs"), some("Selectors"))
    };
    let devices = format!("{} || {}", selects("target"), selects("tunnelTargetPolicy"));
    CrdBuilder(generate::<Pipeline>())
        .non_empty("spec.clusterRef")
        .rules("spec", &[
            (&format!("{devices} || {}", selects("inputs.input")), "a Pipeline needs targets, tunnel target policies or inputs"),
            (&format!("!({devices}) || {}", selects("subscription")), "targets need a subscription"),
            (&selects("outputs.output"), "a Pipeline needs an output"),
        ])
        .columns("Cluster=spec.clusterRef Enabled=spec.enabled Targets=status.targetsCount Tunnel_Target_Policies=status.tunnelTargetPoliciesCount Subscriptions=status.subscriptionsCount Outputs=status.outputsCount Inputs=status.inputsCount Status=status.status")
}

fn subscription() -> CrdBuilder {
    let has_streams = "has(self.streamSubscriptions) && size(self.streamSubscriptions) > 0";
    let has_paths = format!("has(self.paths) && size(self.paths) > 0 || {has_streams}");
    let is_stream = format!("!({has_streams}) || has(self.mode) && self.mode.startsWith('STREAM')");
    let spec_rules = [
        (&*has_paths, "give paths or streamSubscriptions"),
        (&*is_stream, "streamSubscriptions need a STREAM mode"),
    ];
    let is_ordered = "!has(self.start) || !has(self.end) || self.start <= self.end";
    CrdBuilder(generate::<Subscription>())
        .rules("spec", &spec_rules)
        .min_duration("spec.sampleInterval spec.heartbeatInterval", "0s")
        .rules("spec.history", &[(is_ordered, "start must not be after end")])
        .columns("Mode=spec.mode SampleInterval=spec.sampleInterval Encoding=spec.encoding")
}

fn profile() -> CrdBuilder {
    let has_both = ("has(self.time) && has(self.timeout)", "give both time and timeout");
    let is_tls_version = ("self in ['', '1.1', '1.2', '1.3']", "it must be 1.1, 1.2 or 1.3");
    CrdBuilder(generate::<TargetProfile>())
        .spec_is_optional()
        .default("spec.encoding", "JSON")
        .default("spec.timeout", "10s")
        .default("spec.retryTimer", "2s")
        .min_duration("spec.retryTimer", "2s")
        .min_duration("spec.timeout spec.tcpKeepAlive", "1s")
        .min_duration("spec.grpcKeepAlive.time spec.grpcKeepAlive.timeout", "1s")
        .rules("spec.grpcKeepAlive", &[has_both])
        .rules("spec.tls.minVersion spec.tls.maxVersion", &[is_tls_version])
        .columns("Credentials=spec.credentialsRef")
}

fn source() -> CrdBuilder {
    let http = |paths: &str| {
        let paths = paths.split(' ').map(|path| format!("spec.provider.http.{path}"));
        Vec::from_iter(paths).join(" ")
    };
    CrdBuilder(generate::<TargetSource>())
        .spec_is_optional()
        .rules("spec.provider", &[("has(self.http)", "give http")])
        .rules("spec.provider.http", &[("has(self.url) || has(self.push)", "give url, push or both")])
        .one_of(&http("authentication"), "basic", "token")
        .one_of(&http("push.auth"), "bearer", "signature")
        .non_empty(&http("authentication.token.scheme push.auth.signature.header"))
        .default(&http("interval"), "30m")
        .default(&http("timeout"), "30s")
        .default(&http("method"), "GET")
        .default(&http("push.enabled tls.insecureSkipVerify"), false)
        .default(&http("push.auth.signature.algorithm"), "sha512")
        .default(&http("authentication.basic.credentialSecretRef.name authentication.token.tokenSecretRef.name push.auth.bearer.tokenSecretRef.name push.auth.signature.secretRef.name tls.caBundleRef.name"), "")
        .with(&http("push"), json!({"required": ["enabled"]}))
        .with(&http("push.auth.signature"), json!({"required": ["algorithm", "header", "secretRef"]}))
}

pub fn crds() -> Vec<Value> {
    let address = r"self.matches('^(\\[[^][]+\\]|[^][:]+):[0-9]{1,9}$') && int(self.substring(self.lastIndexOf(':') + 1)) > 0 && int(self.substring(self.lastIndexOf(':') + 1)) < 65536";
    let typed = |crd| CrdBuilder(crd).spec_is_optional().columns("Type=spec.type");
    let processors: Vec<_> = PROCESSORS.split(' ').map(|name| format!("event-{name}")).collect();
    let builders = [
        cluster(),
        pipeline(),
        CrdBuilder(generate::<Target>())
            .non_empty("spec.profile")
            .rules("spec.address", &[(address, "it must be HOST:PORT, with a port from 1 to 65535")])
            .columns("Address=spec.address Profile=spec.profile Clusters=status.clusters State=status.connectionState"),
        profile(),
        subscription(),
        typed(generate::<Output>()).default("spec.service.type", "ClusterIP"),
        typed(generate::<Input>()).with("spec.type", json!({"enum": ["kafka", "nats", "jetstream"]})),
        typed(generate::<Processor>()).with("spec.type", json!({"enum": processors})),
        CrdBuilder(generate::<TunnelTargetPolicy>())
            .non_empty("spec.profile")
            .rules("spec.match.type spec.match.id", &[("''.matches(self) in [true, false]", "it must be a regular expression")]),
        source(),
    ];
    let finish = |CrdBuilder(mut crd)| {
        if let Some(conditions) = schema_at(&mut crd, "status.conditions") {
            conditions["items"]["required"] =
                json!(["lastTransitionTime", "message", "reason", "status", "type"]);
        }
        crd
    };
    builders.map(finish).into()
}
