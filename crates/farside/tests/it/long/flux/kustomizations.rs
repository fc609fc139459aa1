//! Kustomizations on both sides.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Kind, ObjectRef, kinds};
use serde_json::{Value, json};

use super::pair::{Pair, SERVICE_ACCOUNT};
use crate::harness::eventually;
use crate::long::servers::{folder, read, run, secret};
use crate::manifests::*;

pub const APPLIED: &str = "Ready=True/ReconciliationSucceeded";
const BUILD_FAILED: &str = "Ready=False/BuildFailed";
const APPLY_FAILED: &str = "Ready=False/ReconciliationFailed";

fn annotated(manifest: String, key: &str, value: &str) -> String {
    let annotations = json!({format!("kustomize.toolkit.fluxcd.io/{key}"): value});
    merged(manifest.parse().unwrap(), json!({"metadata": {"annotations": annotations}})).to_string()
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn every_field_that_changes_a_build() {
    let pair = Pair::new("k-build").await;
    let component = json!({"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component", "resources": ["extra.yaml"]});
    let idle = merged(
        deployment("web", json!({"image": "web:1"})).parse().unwrap(),
        json!({"spec": {"replicas": 0}}),
    );
    pair.commit(&[
        ("app/a.yaml", config_map("a", "1")),
        ("app/.hidden/b.yml", config_map("b", "1")),
        ("app/web.yaml", idle.to_string()),
        ("app/notes.md", "not a manifest".into()),
        ("part/kustomization.yaml", component.to_string()),
        ("part/extra.yaml", config_map("extra", "1")),
    ])
    .await;
    let name = pair.apply(kustomization(pair.name, json!({"path": "./app"}))).await;
    pair.compare(&name, APPLIED).await;
    let operations = r#"[{"op": "add", "path": "/data/added", "value": "<yes>"}]"#;
    let patches = json!([{"patch": config_map("a", "merged")}, {"patch": operations, "target": {"kind": "ConfigMap"}}]);
    let metadata = json!({"labels": {"tier": "front"}, "annotations": {"note": "a: b"}});
    for (spec, expected) in [
        (json!({"patches": patches, "commonMetadata": metadata}), APPLIED),
        (json!({"images": [{"name": "web", "newName": "other", "newTag": "2"}]}), APPLIED),
        (json!({"namePrefix": "p-", "nameSuffix": "-s", "commonMetadata": null}), APPLIED),
        (json!({"components": ["../part", "../absent"]}), BUILD_FAILED),
        (json!({"ignoreMissingComponents": true}), APPLIED),
        (json!({"path": "absent"}), "Ready=False/ArtifactFailed"),
    ] {
        pair.edit(&name, spec, expected).await;
    }
    pair.delete(&name).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn kustomizations_as_people_write_them() {
    let pair = Pair::new("k-files").await;
    let idle = merged(
        deployment("web", json!({"image": "web:1"})).parse().unwrap(),
        json!({"spec": {"replicas": 0}}),
    );
    let labels = "apiVersion: builtin\nkind: LabelTransformer\nmetadata: {name: l}\nlabels: {added: 'yes'}\nfieldSpecs: [{path: metadata/labels, create: true}]\n";
    let odd = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: odd}\ndata: {commit: 12e4567, a: oN, b: yES}\n";
    let name = pair.apply(kustomization(pair.name, json!({"path": "app", "wait": true}))).await;
    for text in [
        "resources: [web.yaml, odd.yaml]\nimages: [{name: web, newTag: 2}]\n",
        "resources: [web.yaml]\ntransformers: [../labels.yaml]\n",
        "resources: [odd.yaml]\nowner: someone\nconfigMapGenerator: [{name: made, literals: [a=b]}]\n",
        "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\nresources:\n",
    ] {
        let files = [
            ("app/web.yaml", idle.to_string()),
            ("app/odd.yaml", odd.into()),
            ("labels.yaml", labels.into()),
            ("app/kustomization.yaml", text.into()),
        ];
        pair.commit(&files).await;
        pair.compare(&name, APPLIED).await;
    }
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn variables_are_substituted() {
    let pair = Pair::new("k-variables").await;
    let forms = "${a} ${b} ${c} ${u:=d} ${u:-e} ${u:?f} ${u:+g} ${a:+h} ${a^^} ${#a} ${a:1:2} ${a/n/N} ${a%e} $a $${a}";
    let kept = annotated(config_map("kept", "${u}"), "substitute", "disabled");
    pair.commit(&[("a.yaml", config_map("a", forms)), ("kept.yaml", kept)]).await;
    pair.apply(object(&kinds::CONFIG_MAP, pair.name, json!({"data": {"a": "lost", "b": "two"}})))
        .await;
    let from = |kind, name, optional| json!({"kind": kind, "name": name, "optional": optional});
    let sources = [
        from("ConfigMap", pair.name, false),
        from("Secret", pair.name, false),
        from("Secret", "absent", true),
    ];
    let post_build = json!({"substitute": {"a": "one"}, "substituteFrom": sources});
    let name = pair.apply(kustomization(pair.name, json!({"postBuild": post_build}))).await;
    pair.compare(&name, BUILD_FAILED).await;
    pair.apply(secret(pair.name, json!({"other": "x"}))).await;
    pair.compare(&name, BUILD_FAILED).await;
    pair.apply(secret(pair.name, json!({"c": "three\n"}))).await;
    pair.compare(&name, APPLIED).await;
    pair.edit(&name, json!({"postBuild": null}), APPLIED).await;
    pair.commit(&[("a.yaml", config_map("a", "${u:=default}"))]).await;
    pair.edit(&name, json!({"postBuild": {"substituteStrategy": "Always"}}), APPLIED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn drift_is_corrected_and_objects_are_pruned_unless_they_opt_out() {
    let pair = Pair::new("k-prune").await;
    let files = |value: &str| {
        let directives =
            [("prune", "disabled"), ("ssa", "Merge"), ("ssa", "IfNotPresent"), ("ssa", "Ignore")];
        let marked = directives
            .map(|(key, word)| annotated(config_map(&word.to_lowercase(), value), key, word));
        let login = secret("login", json!({value: "x"})).to_string();
        [
            ("marked.yaml", marked.join("\n---\n")),
            ("a.yaml", config_map("a", value)),
            ("login.yaml", login),
        ]
    };
    pair.commit(&files("one")).await;
    let name = pair.apply(kustomization(pair.name, json!({}))).await;
    pair.compare(&name, APPLIED).await;
    for map in ["a", "merge"] {
        pair.put(
            "kubectl",
            object(&kinds::CONFIG_MAP, map, json!({"data": {"key": "edited", "extra": "1"}})),
        )
        .await;
    }
    pair.put("other", object(&kinds::CONFIG_MAP, "a", json!({"data": {"theirs": "1"}}))).await;
    pair.compare(&name, APPLIED).await;
    pair.commit(&files("two")).await;
    pair.compare(&name, APPLIED).await;
    pair.commit(&[("b.yaml", config_map("b", "1"))]).await;
    pair.compare(&name, APPLIED).await;
    pair.edit(&name, json!({"prune": false}), APPLIED).await;
    pair.commit(&[("c.yaml", config_map("c", "1"))]).await;
    pair.compare(&name, APPLIED).await;
    pair.delete(&name).await;
    for policy in ["Orphan", "Delete", "WaitForTermination"] {
        pair.apply(kustomization(pair.name, json!({"deletionPolicy": policy}))).await;
        pair.compare(&name, APPLIED).await;
        pair.delete(&name).await;
    }
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn an_object_that_is_refused_stops_the_whole_apply() {
    let pair = Pair::new("k-refused").await;
    let fixed = |value| {
        merged(config_map("z", value).parse().unwrap(), json!({"immutable": true})).to_string()
    };
    pair.commit(&[("a.yaml", config_map("a", "1")), ("z.yaml", fixed("1"))]).await;
    let name = pair.apply(kustomization(pair.name, json!({"retryInterval": "1h"}))).await;
    pair.compare(&name, APPLIED).await;
    pair.commit(&[("a.yaml", config_map("a", "2")), ("z.yaml", fixed("2"))]).await;
    pair.compare(&name, APPLY_FAILED).await;
    pair.edit(&name, json!({"force": true}), APPLIED).await;

    let rbac = |kind: &'static str| Kind::from_static("rbac.authorization.k8s.io/v1", kind);
    let rules = json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]}]);
    pair.put("test", object(&rbac("Role"), "maps", json!({"rules": rules}))).await;
    let subject = json!({"kind": "ServiceAccount", "name": pair.name, "namespace": "default"});
    let binding = json!({"subjects": [subject], "roleRef": {"kind": "Role", "name": "maps"}});
    pair.put("test", object(&rbac("RoleBinding"), "maps", binding)).await;
    pair.edit(&name, json!({"serviceAccountName": pair.name}), APPLIED).await;
    pair.commit(&[("a.yaml", config_map("a", "3")), ("web.yaml", deployment("web", json!({})))])
        .await;
    pair.compare(&name, APPLY_FAILED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn health_checks_pass_and_fail() {
    let pair = Pair::new("k-health").await;
    let widget = Kind::new("k-health.example/v1", "Widget");
    let files = |command: &str| {
        [
            ("web.yaml", deployment("web", json!({}))),
            ("job.yaml", job(command, None, json!({"command": [command]}))),
            ("crd.yaml", definition("k-health.example", "Widget")),
            ("widget.yaml", object(&widget, "w", json!({"spec": {"state": "bad"}})).to_string()),
        ]
    };
    pair.commit(&files("true")).await;
    let name = pair.apply(kustomization(pair.name, json!({"wait": true}))).await;
    pair.compare(&name, "Healthy=True/Succeeded").await;
    pair.commit(&files("false")).await;
    pair.compare(&name, "Healthy=False/HealthCheckFailed").await;
    let check = |kind: &Kind, name| json!([{"apiVersion": kind.api_version, "kind": kind.name, "name": name, "namespace": pair.name}]);
    pair.edit(
        &name,
        json!({"wait": false, "healthChecks": check(&kinds::DEPLOYMENT, "web")}),
        APPLIED,
    )
    .await;
    let rule = |current| json!([{"apiVersion": widget.api_version, "kind": "Widget", "current": current, "failed": "spec.state == 'bad'"}]);
    let spec = json!({"healthChecks": check(&widget, "w"), "healthCheckExprs": rule("spec.state == 'good'")});
    pair.edit(&name, spec, "Ready=False/HealthCheckFailed").await;
    pair.edit(
        &name,
        json!({"healthCheckExprs": rule("spec.")}),
        "Stalled=True/InvalidCELExpression",
    )
    .await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_dependent_waits_and_a_suspended_one_is_left_alone() {
    let pair = Pair::new("k-order").await;
    pair.commit(&[("first/a.yaml", config_map("a", "1")), ("second/b.yaml", config_map("b", "1"))])
        .await;
    let spec = json!({"path": "second", "dependsOn": [{"name": "k-order-first"}]});
    let second = pair.apply(kustomization(pair.name, spec)).await;
    pair.compare(&second, "Ready=False/DependencyNotReady").await;
    let first = pair
        .apply(named("k-order-first", kustomization(pair.name, json!({"path": "first"}))))
        .await;
    pair.flux.wait_for_ready(&first, "ReconciliationSucceeded", "").await;
    pair.compare(&second, APPLIED).await;
    let dependency = json!({"name": first.name, "readyExpr": "dep.spec.path == self.spec.path"});
    pair.edit(&second, json!({"dependsOn": [dependency]}), "Ready=False/DependencyNotReady").await;
    pair.change(&first, json!({"suspend": true})).await;
    pair.delete(&first).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn one_that_applies_itself_does_not_wait_for_itself() {
    let pair = Pair::new("k-self").await;
    let spec = json!({"kubeConfig": null, "targetNamespace": "default", "wait": true});
    let mut manifest = kustomization(pair.name, spec);
    farside_cluster::drop_nulls(&mut manifest);
    pair.commit(&[("self.yaml", manifest.to_string())]).await;
    let name = pair.apply(manifest).await;
    pair.compare(&name, APPLIED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn an_object_whose_version_is_no_longer_served_is_pruned() {
    let pair = Pair::new("k-versions").await;
    let mut crd: Value = definition("k-versions.example", "Widget").parse().unwrap();
    let old = Kind::new("k-versions.example/v1", "Widget");
    let second =
        merged(crd["spec"]["versions"][0].clone(), json!({"name": "v2", "storage": false}));
    crd["spec"]["versions"].as_array_mut().unwrap().push(second);
    let account = ("account.yaml", object(&SERVICE_ACCOUNT, "a", json!({})).to_string());
    for side in pair.sides() {
        side.put(&crd).await;
        side.site.await_crd(&crd).await.unwrap();
    }
    pair.commit(&[("w.yaml", object(&old, "w", json!({})).to_string()), account.clone()]).await;
    let name = pair.apply(kustomization(pair.name, json!({}))).await;
    pair.compare(&name, APPLIED).await;
    crd["spec"]["versions"][0]["served"] = false.into();
    let widget = ObjectRef::new(old, pair.name, "w");
    pair.engine.put(&crd).await;
    eventually("v1 is not served", async || {
        !matches!(pair.engine.site.get(&widget).await, Ok(Some(_)))
    })
    .await;
    pair.commit(&[account]).await;
    pair.compare(&name, APPLIED).await;
    let new = Kind::new("k-versions.example/v2", "Widget");
    assert!(!pair.engine.site_has(new, "w").await);
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn what_sops_encrypts_is_decrypted() {
    let pair = Pair::new("k-sops").await;
    let whole = "apiVersion: v1\nkind: Secret\nmetadata:\n  name: whole\nstringData:\n  password: right-horse\n";
    let plain = [("whole.yaml", whole.into()), ("db.env", "USER=me\nPASSWORD=a=b\n".into())];
    let folder = folder(&pair.engine, &plain);
    std::fs::write(folder.join("key.bin"), [0, 159, 146, 150, 255]).unwrap();
    run(&folder, "age-keygen -o key");
    let recipient = run(&folder, "age-keygen -y key");
    let encrypt =
        |flags| run(&folder, &format!("sops --encrypt --age {} {flags}", recipient.trim()));
    let embedded = json!({"data": {"inner.env": BASE64_STANDARD.encode(encrypt("db.env"))}});
    let generator = json!([{"name": "made", "envs": ["db.env"], "files": ["renamed=key.bin"]}]);
    pair.commit(&[
        ("whole.yaml", encrypt("--encrypted-regex ^stringData$ whole.yaml")),
        ("db.env", encrypt("db.env")),
        ("key.bin", encrypt("key.bin")),
        ("embedded.yaml", object(&kinds::SECRET, "embedded", embedded).to_string()),
        (
            "kustomization.yaml",
            json!({"resources": ["whole.yaml", "embedded.yaml"], "secretGenerator": generator})
                .to_string(),
        ),
    ])
    .await;
    let decryption = json!({"provider": "sops", "secretRef": {"name": pair.name}});
    let name = pair.apply(kustomization(pair.name, json!({"decryption": decryption}))).await;
    pair.compare(&name, BUILD_FAILED).await;
    pair.apply(secret(pair.name, json!({"age.agekey": read(folder.join("key"))}))).await;
    pair.compare(&name, APPLIED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn remote_bases_are_built() {
    let pair = Pair::new("k-remote").await;
    pair.commit(&[("kustomization.yaml", crate::remote_bases::overlay(&pair.engine))]).await;
    let name = pair.apply(kustomization(pair.name, json!({}))).await;
    pair.compare(&name, APPLIED).await;
}
