//! The ten CRDs. What upstream checks in webhooks is CEL here, so no pod has to be up for it.

use serde_json::{Value, json};

use super::*;
use crate::crds::{SCHEMA, generate, rule};

const QUANTITY: &str = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$";
const PROCESSORS: &str = "add-tag allow combine convert data-convert date-string delete drop duration-convert extract-tags group-by ieee-float32 jq merge override-ts plugin rate-limit starlark strings time-epoch to-tag trigger value-tag write";

struct Draft(Value);

impl Draft {
    /// Adds `more` to the schema of each of some dotted paths.
    fn with(mut self, paths: &str, more: Value) -> Self {
        for path in paths.split(' ') {
            let steps = path.split('.').filter(|step| !step.is_empty());
            let pointer: String = steps.map(|step| format!("/properties/{step}")).collect();
            if let Some(Value::Object(schema)) = self.0.pointer_mut(&format!("{SCHEMA}{pointer}")) {
                schema.extend(more.as_object().cloned().unwrap_or_default());
                schema.retain(|_, own| !own.is_null());
            }
        }
        self
    }

    fn default(self, paths: &str, value: impl Into<Value>) -> Self {
        self.with(paths, json!({"default": value.into()}))
    }

    fn rules(self, paths: &str, rules: &[(&str, &str)]) -> Self {
        let rules: Vec<_> = rules.iter().map(|(test, message)| rule(test, message)).collect();
        self.with(paths, json!({"x-kubernetes-validations": rules}))
    }

    fn filled(self, paths: &str) -> Self {
        self.with(paths, json!({"minLength": 1}))
    }

    fn lasts(self, paths: &str, least: &str) -> Self {
        let test = format!("duration(self) >= duration('{least}')");
        self.rules(paths, &[(&test, &format!("it must be at least {least}"))])
    }

    fn one_of(self, path: &str, first: &str, second: &str) -> Self {
        let test = format!("has(self.{first}) != has(self.{second})");
        self.rules(path, &[(&test, &format!("give one of {first} and {second}"))])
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
        let all = columns.split(' ').filter_map(|own| own.split_once('=')).map(column).collect();
        self.0["spec"]["versions"][0]["additionalPrinterColumns"] = all;
        self
    }
}

/// An object, from fields of which those that end in `*` are required. A null is a string.
fn fields(given: Value) -> Value {
    let (mut properties, mut required) = (json!({}), Vec::new());
    for (name, schema) in given.as_object().into_iter().flatten() {
        required.extend(name.strip_suffix('*'));
        properties[name.trim_end_matches('*')] =
            if schema.is_null() { json!({"type": "string"}) } else { schema.clone() };
    }
    let required = (!required.is_empty()).then_some(required);
    let mut schema = json!({"type": "object", "properties": properties, "required": required});
    if let Some(schema) = schema.as_object_mut() {
        schema.retain(|_, own| !own.is_null());
    }
    schema
}

fn cluster() -> Draft {
    let quantity = json!({"anyOf": [{"type": "integer"}, {"type": "string"}], "pattern": QUANTITY, "x-kubernetes-int-or-string": true});
    let key = fields(
        json!({"key*": null, "name": {"type": "string", "default": ""}, "optional": {"type": "boolean"}}),
    );
    let from = fields(json!({
        "configMapKeyRef": key,
        "secretKeyRef": key,
        "fieldRef": fields(json!({"apiVersion": null, "fieldPath*": null})),
        "fileKeyRef": fields(json!({"key*": null, "path*": null, "volumeName*": null, "optional": {"type": "boolean", "default": false}})),
        "resourceFieldRef": fields(json!({"containerName": null, "resource*": null, "divisor": quantity})),
    }));
    let amounts = json!({"type": "object", "additionalProperties": quantity});
    let claims = json!({"type": "array", "items": fields(json!({"name*": null, "request": null})), "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]});
    let mut draft = Draft(generate::<Cluster>())
        .with("spec.env", json!({"items": fields(json!({"name*": null, "value": null, "valueFrom": from}))}))
        .with("spec.resources", json!({"x-kubernetes-preserve-unknown-fields": null, "additionalProperties": null}))
        .with("spec.resources", fields(json!({"limits": amounts, "requests": amounts, "claims": claims})))
        .filled("spec.image")
        .with("spec.replicas", json!({"default": 1, "minimum": 1}))
        .with("spec.api", json!({"required": ["restPort"]}))
        .default("spec.api.restPort", 7890)
        .with("spec.api.restPort spec.grpcTunnel.port", json!({"minimum": 1, "maximum": 65535}))
        .with("spec.api.gnmiPort", json!({"minimum": 0, "maximum": 65535}))
        .rules("spec.api", &[("!has(self.gnmiPort) || self.gnmiPort != self.restPort", "gnmiPort and restPort must differ")])
        .rules("spec.api.tls spec.clientTLS spec.grpcTunnel.tls", &[("has(self.issuerRef) && self.issuerRef != ''", "TLS needs an issuerRef")])
        .default("spec.grpcTunnel.service.type", "LoadBalancer")
        .columns("Image=spec.image Replicas=spec.replicas Ready=status.readyReplicas Pipelines=status.pipelinesCount Targets=status.targetsCount Unassigned=status.unassignedTargets Subs=status.subscriptionsCount Inputs=status.inputsCount Outputs=status.outputsCount");
    draft.0["spec"]["versions"][0]["subresources"]["scale"] = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.readyReplicas", "labelSelectorPath": ".status.selector"});
    draft
}

fn pipeline() -> Draft {
    let picks = |what: &str| {
        let some = |list| format!("has(self.{what}{list}) && size(self.{what}{list}) > 0");
        let within =
            what.split_once('.').map_or("true".into(), |(outer, _)| format!("has(self.{outer})"));
        format!("{within} && ({} || {})", some("Refs"), some("Selectors"))
    };
    let devices = format!("{} || {}", picks("target"), picks("tunnelTargetPolicy"));
    Draft(generate::<Pipeline>())
        .filled("spec.clusterRef")
        .rules("spec", &[
            (&format!("{devices} || {}", picks("inputs.input")), "a Pipeline needs targets, tunnel target policies or inputs"),
            (&format!("!({devices}) || {}", picks("subscription")), "targets need a subscription"),
            (&picks("outputs.output"), "a Pipeline needs an output"),
        ])
        .columns("Cluster=spec.clusterRef Enabled=spec.enabled Targets=status.targetsCount Tunnel_Target_Policies=status.tunnelTargetPoliciesCount Subscriptions=status.subscriptionsCount Outputs=status.outputsCount Inputs=status.inputsCount Status=status.status")
}

fn subscription() -> Draft {
    let shares = "has(self.streamSubscriptions) && size(self.streamSubscriptions) > 0";
    Draft(generate::<Subscription>())
        .rules(
            "spec",
            &[
                (
                    &format!("has(self.paths) && size(self.paths) > 0 || {shares}"),
                    "give paths or streamSubscriptions",
                ),
                (
                    &format!("!({shares}) || has(self.mode) && self.mode.startsWith('STREAM')"),
                    "streamSubscriptions need a STREAM mode",
                ),
            ],
        )
        .lasts("spec.sampleInterval spec.heartbeatInterval", "0s")
        .rules(
            "spec.history",
            &[(
                "!has(self.start) || !has(self.end) || self.start <= self.end",
                "start must not be after end",
            )],
        )
        .columns("Mode=spec.mode SampleInterval=spec.sampleInterval Encoding=spec.encoding")
}

fn profile() -> Draft {
    Draft(generate::<TargetProfile>())
        .spec_is_optional()
        .default("spec.encoding", "JSON")
        .default("spec.timeout", "10s")
        .default("spec.retryTimer", "2s")
        .lasts("spec.retryTimer", "2s")
        .lasts(
            "spec.timeout spec.tcpKeepAlive spec.grpcKeepAlive.time spec.grpcKeepAlive.timeout",
            "1s",
        )
        .rules(
            "spec.grpcKeepAlive",
            &[("has(self.time) && has(self.timeout)", "give both time and timeout")],
        )
        .rules(
            "spec.tls.minVersion spec.tls.maxVersion",
            &[("self in ['', '1.1', '1.2', '1.3']", "it must be 1.1, 1.2 or 1.3")],
        )
        .columns("Credentials=spec.credentialsRef")
}

fn source() -> Draft {
    let http = |paths: &str| {
        paths
            .split(' ')
            .map(|path| format!("spec.provider.http.{path}"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    Draft(generate::<TargetSource>())
        .spec_is_optional()
        .rules("spec.provider", &[("has(self.http)", "give http")])
        .rules("spec.provider.http", &[("has(self.url) || has(self.push)", "give url, push or both")])
        .one_of(&http("authentication"), "basic", "token")
        .one_of(&http("push.auth"), "bearer", "signature")
        .filled(&http("authentication.token.scheme push.auth.signature.header"))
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
    let typed = |crd| Draft(crd).spec_is_optional().columns("Type=spec.type");
    let processors: Vec<_> = PROCESSORS.split(' ').map(|name| format!("event-{name}")).collect();
    let drafts = [
        cluster(),
        pipeline(),
        Draft(generate::<Target>())
            .filled("spec.profile")
            .rules("spec.address", &[(address, "it must be HOST:PORT, with a port from 1 to 65535")])
            .columns("Address=spec.address Profile=spec.profile Clusters=status.clusters State=status.connectionState"),
        profile(),
        subscription(),
        typed(generate::<Output>()).default("spec.service.type", "ClusterIP"),
        typed(generate::<Input>()).with("spec.type", json!({"enum": ["kafka", "nats", "jetstream"]})),
        typed(generate::<Processor>()).with("spec.type", json!({"enum": processors})),
        Draft(generate::<TunnelTargetPolicy>())
            .filled("spec.profile")
            .rules("spec.match.type spec.match.id", &[("''.matches(self) in [true, false]", "it must be a regular expression")]),
        source(),
    ];
    let whole = |Draft(mut crd)| {
        if let Some(required) = crd.pointer_mut(&format!(
            "{SCHEMA}/properties/status/properties/conditions/items/required"
        )) {
            *required = json!(["lastTransitionTime", "message", "reason", "status", "type"]);
        }
        crd
    };
    drafts.map(whole).into()
}
