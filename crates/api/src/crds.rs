//! CustomResourceDefinitions, generated from the types.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::{app, app_set, flux, nephio, product, release, rollout, site};

/// The label, with the value `farside`, on a CRD that Farside installed and so may update.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

pub(crate) const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

/// The schema of the field at a dotted path. An empty path gives that of the whole object.
pub(crate) fn schema_at<'a>(crd: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    let mut steps = path.split('.').filter(|step| !step.is_empty());
    steps.try_fold(crd.pointer_mut(SCHEMA)?, |schema, step| {
        schema.get_mut("properties")?.get_mut(step)
    })
}

pub(crate) fn rule(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

fn fixed(field: &str, default: &str) -> Value {
    let [new, old] = ["self", "oldSelf"]
        .map(|spec| format!("(has({spec}.{field}) ? {spec}.{field} : {default})"));
    rule(&format!("{new} == {old}"), &format!("{field} cannot be changed"))
}

/// A boolean field that stays true once it is.
fn irreversible(field: &str, message: &str) -> Value {
    let was_unset = format!("!has(oldSelf.{field}) || !oldSelf.{field}");
    rule(&format!("{was_unset} || (has(self.{field}) && self.{field})"), message)
}

fn immutable(kind: &str, advice: &str) -> Value {
    rule("self == oldSelf", &format!("{kind} cannot be changed; {advice}"))
}

fn name(pattern: &str, message: &str) -> Vec<Value> {
    vec![rule(&format!("self.metadata.name.matches('^{pattern}$')"), message)]
}

fn lower_case_name(whose: &str, limit: u32) -> Vec<Value> {
    let message = format!("{whose} name has at most {limit} lower-case letters, digits and dashes");
    name(&format!("[a-z0-9-]{{1,{limit}}}"), &message)
}

/// Adds rules of the spec, and of the name.
fn with_rules((mut crd, of_spec, of_name): (Value, Vec<Value>, Vec<Value>)) -> Value {
    if let Some(schema) = crd.pointer_mut(SCHEMA) {
        if !of_spec.is_empty() {
            schema["properties"]["spec"]["x-kubernetes-validations"] = of_spec.into();
        }
        // These are the kinds that people write, and wait on by kstatus.
        if !of_name.is_empty() {
            schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
            schema["x-kubernetes-validations"] = of_name.into();
        }
    }
    crd
}

/// The hub's kinds.
pub fn farside_crds() -> Vec<Value> {
    let site_rules = vec![
        fixed("mode", "'Managed'"),
        fixed("highAvailability", "false"),
        rule(
            "!has(self.mode) || self.mode == 'Managed' || !(has(self.registries) && size(self.registries) > 0 || has(self.pullFromHub) && self.pullFromHub)",
            "only a Managed site has registries or pullFromHub; set up another cluster's nodes yourself",
        ),
        rule(
            "!has(self.mode) || self.mode == 'Managed' || !(has(self.maintenanceWindow) || has(self.cloudProvider) || has(self.downloadLimit) || has(self.backup) || has(self.restore) || has(self.permit) || (has(self.drain) && self.drain))",
            "only a Managed site is upgraded, backed up or restored",
        ),
        rule(
            "!has(self.mode) || self.mode == 'Managed' || !(has(self.release) || has(self.initialRelease) || (has(self.highAvailability) && self.highAvailability))",
            "only a Managed site has a release or highAvailability",
        ),
        rule(
            "!has(self.mode) || self.mode != 'Imported' || !has(self.requireApproval) || !self.requireApproval",
            "an Imported site has no node to approve",
        ),
    ];
    let registration_rules = vec![
        rule(
            "self.site == oldSelf.site && self.keyId == oldSelf.keyId",
            "site and keyId cannot be changed",
        ),
        irreversible("approved", "an approval stands; revoke the node instead"),
        irreversible("revoked", "a node is revoked for good"),
    ];
    let release_rules = vec![
        immutable("a Release", "push a new one under another name"),
        rule("has(self.signature)", "a Release must be signed; run `farside release sign`"),
    ];
    let one_package =
        || rule("has(self.package) != has(self.source)", "give one of package and source");
    let placement =
        || vec![fixed("targetNamespace", "''"), fixed("releaseName", "''"), one_package()];
    let app_rules = [placement(), vec![fixed("site", "''")]].concat();
    let rollout_rules = vec![
        rule(
            "has(self.release) ? !has(self.appSet) && !has(self.revision) && !has(self.changes) : (has(self.appSet) || has(self.changes)) && has(self.revision) != has(self.changes) && !has(self.selector)",
            "give a release with any selector, or an appSet and its revision",
        ),
        rule(
            "!has(self.pinned) || !self.pinned || has(self.release) && !has(self.selector)",
            "pinned needs a release, and takes no selector",
        ),
        fixed("pinned", "false"),
        fixed("appSet", "''"),
        fixed("revision", "''"),
        fixed("release", "''"),
        irreversible("aborted", "aborted cannot be unset; start another rollout"),
        irreversible("undo", "undo cannot be unset; start another rollout"),
    ];
    let one_origin = rule(
        "[has(self.url), has(self.chart), has(self.git)].filter(given, given).size() in (has(self.digest) ? [0, 1] : [1])",
        "give one of url, chart and git, or a digest",
    );
    let package_rules =
        vec![immutable("an AppPackage", "make a new one under another name"), one_origin.clone()];
    let short_name = name(".{1,63}", "its name has at most 63 characters");
    let mut app = generate::<app::App>();
    if let Some(spec) = schema_at(&mut app, "spec") {
        spec["properties"]["source"]["x-kubernetes-validations"] = json!([one_origin]);
        for field in ["package", "site"] {
            spec["properties"][field]["minLength"] = 1.into();
        }
    }
    let mut set = generate::<app_set::AppSet>();
    if let Some(template) = schema_at(&mut set, "spec.template") {
        template["x-kubernetes-validations"] = placement().into();
        template["properties"]["source"]["x-kubernetes-validations"] = json!([one_origin]);
    }
    let kinds = [
        (generate::<site::Site>(), site_rules, lower_case_name("a site's", 50)),
        (generate::<site::Registration>(), registration_rules, Vec::new()),
        (generate::<release::Release>(), release_rules, Vec::new()),
        (generate::<app::AppPackage>(), package_rules, short_name.clone()),
        (app, app_rules, short_name.clone()),
        (set, Vec::new(), lower_case_name("an AppSet's", 40)),
        (generate::<rollout::Rollout>(), rollout_rules, short_name),
    ];
    kinds.map(with_rules).into()
}

/// The operator's kinds.
pub fn product_crds() -> Vec<Value> {
    let frozen = immutable("a Product", "make a new version, or delete this one first");
    // A release is named after its instance and its part, in 53 characters.
    let short = lower_case_name("an instance's", 24);
    let mut crds = [
        (generate::<product::Product>(), vec![frozen], Vec::new()),
        (generate::<product::ProductInstance>(), vec![fixed("product", "''")], short),
        (generate::<product::Component>(), Vec::new(), Vec::new()),
    ]
    .map(with_rules);
    let unseen = |type_| json!({"type": type_, "status": "Unknown", "reason": "Pending", "message": "waiting for `farside operator`"});
    let conditions = [product::RECONCILED, product::AVAILABLE].map(unseen);
    for status in crds.iter_mut().filter_map(|crd| schema_at(crd, "status")) {
        status["default"] = json!({"observedGeneration": -1, "conditions": conditions});
    }
    crds.into()
}

pub fn nephio_crds() -> Vec<Value> {
    let mut deployment = generate::<nephio::NfDeployment>();
    if let Some(selector) = schema_at(&mut deployment, "spec.selector") {
        selector["x-kubernetes-validations"] = json!([{
            "rule": "!has(self.matchExpressions) || self.matchExpressions.all(e, (e.operator in ['In', 'NotIn']) == (has(e.values) && size(e.values) > 0))",
            "message": "In and NotIn need values; Exists and DoesNotExist take none",
        }]);
        selector["properties"]["matchExpressions"]["maxItems"] = json!(64);
        // Kept, so that a misspelt part is reported and not pruned to a selector of everything.
        selector["x-kubernetes-preserve-unknown-fields"] = json!(true);
    }
    let mut older = generate::<nephio::v1alpha1::NfDeployment>();
    let mut config = generate::<nephio::NfConfig>();
    let mut cluster = generate::<nephio::WorkloadCluster>();
    for crd in [&mut deployment, &mut older, &mut config, &mut cluster] {
        // Nephio's kinds need no spec.
        schema_at(crd, "").and_then(|schema| schema.as_object_mut()?.remove("required"));
    }
    let [newer, mut older] =
        [&mut deployment, &mut older].map(|crd| crd["spec"]["versions"][0].take());
    older["storage"] = false.into();
    deployment["spec"]["versions"] = json!([newer, older]);
    // Whoever serves the webhook puts its own address and CA here.
    let service = json!({"namespace": "farside-system", "name": "farside-operator", "path": "/convert", "port": 443});
    deployment["spec"]["conversion"] = json!({
        "strategy": "Webhook",
        "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"service": service}},
    });
    vec![deployment, config, cluster]
}

pub fn flux_crds() -> Vec<Value> {
    let mut crds = [
        (generate::<flux::GitRepository>(), &["v1beta2", "v1beta1"][..]),
        (generate::<flux::HelmRepository>(), &["v1beta2", "v1beta1"]),
        (generate::<flux::OciRepository>(), &["v1beta2"]),
        (generate::<flux::Kustomization>(), &["v1beta2", "v1beta1"]),
        (generate::<flux::HelmRelease>(), &["v2beta2", "v2beta1"]),
        (generate::<flux::Receiver>(), &["v1beta2", "v1beta1"]),
        (generate::<flux::Alert>(), &["v1beta2", "v1beta1"]),
        (generate::<flux::Provider>(), &["v1beta2", "v1beta1"]),
    ];
    for (crd, older) in &mut crds {
        let Some(schema) = crd.pointer_mut(SCHEMA) else { continue };
        // The API server would drop a field that we lack; the engine must see it to refuse it.
        each_schema(&mut schema["properties"]["spec"], &|schema| {
            if schema.get("properties").is_some() {
                schema["x-kubernetes-preserve-unknown-fields"] = json!(true);
            }
        });
        // Alerts and Providers have no status.
        if let Some(status) = schema["properties"].get_mut("status") {
            // Without this, kstatus would call an object that nobody has looked at Current.
            status["default"] = json!({"observedGeneration": -1});
            crd["spec"]["versions"][0]["additionalPrinterColumns"] = json!([
                {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
                {"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"},
                {"name": "Status", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message"},
            ]);
        }
        // Older versions differ only by fields that one schema can hold, so nothing is converted.
        let newest = crd["spec"]["versions"][0].take();
        let copies = older.iter().map(|name| {
            let mut version = newest.clone();
            (version["name"], version["storage"]) = (json!(name), json!(false));
            version
        });
        crd["spec"]["versions"] = [newest.clone()].into_iter().chain(copies).collect();
    }
    crds.map(|(crd, _)| crd).into()
}

pub(crate) fn generate<K: CustomResourceExt>() -> Value {
    let mut crd = json!(K::crd());
    crd["metadata"]["labels"] = json!({MANAGED_BY: "farside"});
    if let Some(schema) = crd.pointer_mut(SCHEMA) {
        // Defaults stay in the code, so that a stored object holds only what its author wrote.
        each_schema(schema, &|schema| {
            if let Some(fields) = schema.as_object_mut() {
                fields.remove("default");
                fields.remove("nullable");
                if let Some(Value::Array(choices)) = fields.get_mut("enum") {
                    choices.retain(|choice| !choice.is_null());
                }
            }
        });
    }
    crd
}

fn each_schema(schema: &mut Value, visit: &impl Fn(&mut Value)) {
    visit(schema);
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().for_each(|property| each_schema(property, visit));
    }
    for inner in ["items", "additionalProperties"] {
        if let Some(inner) = schema.get_mut(inner).filter(|inner| inner.is_object()) {
            each_schema(inner, visit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_has_a_description() {
        for mut crd in [nephio_crds(), flux_crds(), farside_crds(), product_crds()].concat() {
            let name = crd["metadata"]["name"].clone();
            each_schema(crd.pointer_mut(SCHEMA).unwrap(), &|schema| {
                for (field, property) in
                    schema["properties"].take().as_object().into_iter().flatten()
                {
                    assert!(property["description"].is_string(), "{name}: {field}");
                    schema["properties"][field] = property.clone();
                }
            });
        }
    }
}
