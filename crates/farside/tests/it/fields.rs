//! `docs/flux-fields.md` against Flux's own CRDs, ours, and what the engine does.

use std::collections::BTreeMap;

use farside_api::{Kind, flux_crds};
use farside_artifacts::Program;
use farside_manifest::parse_rendered;
use serde_json::{Value, json};

use crate::harness::{Case, pinned, succeeded};
use crate::manifests::{merged, object};

const ACCEPTS_ANY_VALUE: [&str; 2] = ["persistentClient", "rollback.recreate"];

/// By kind and path, whether the page calls a field supported. `a.{b,c}` stands for two fields.
fn documented() -> BTreeMap<(String, String), bool> {
    let mut fields = BTreeMap::new();
    let mut kind = "";
    for line in include_str!("../../../../docs/flux-fields.md").lines() {
        kind = line.strip_prefix("## ").unwrap_or(kind);
        let ["", listed, verdict @ ("Supported" | "Refused"), ..] =
            line.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            continue;
        };
        for written in listed.split('`').skip(1).step_by(2) {
            let (start, ends) =
                written.trim_end_matches('}').split_once('{').unwrap_or((written, ""));
            for end in ends.split(", ") {
                assert_eq!(
                    fields
                        .insert((kind.to_owned(), format!("{start}{end}")), verdict == "Supported"),
                    None
                );
            }
        }
    }
    fields
}

/// The path of each field that holds no other, and a manifest's spec that sets it.
fn leaves(schema: &Value) -> Vec<(String, Value)> {
    if let Some(fields) = schema["properties"].as_object() {
        let within = |(name, field): (&String, &Value)| {
            let name = name.clone();
            leaves(field).into_iter().map(move |(path, value)| {
                (format!("{name}.{path}").trim_end_matches('.').into(), json!({&name: value}))
            })
        };
        return fields.iter().flat_map(within).collect();
    }
    match schema["type"].as_str() {
        Some("array") => leaves(&schema["items"])
            .into_iter()
            .map(|(path, value)| (path, json!([value])))
            .collect(),
        Some("boolean") => vec![(String::new(), json!(true))],
        Some("object") => vec![(String::new(), json!({"a": "b"}))],
        _ => vec![(String::new(), json!("other"))],
    }
}

fn fields_of(crds: &[Value]) -> BTreeMap<(String, String), Value> {
    let mut fields = BTreeMap::new();
    for crd in crds.iter().filter(|crd| crd["kind"] == "CustomResourceDefinition") {
        let mut versions = crd["spec"]["versions"].as_array().unwrap().iter();
        let stored = versions.find(|version| version["storage"] == true).unwrap();
        let spec = &stored["schema"]["openAPIV3Schema"]["properties"]["spec"];
        let kind = crd["spec"]["names"]["kind"].as_str().unwrap();
        fields
            .extend(leaves(spec).into_iter().map(|(path, value)| ((kind.to_owned(), path), value)));
    }
    fields
}

#[tokio::test]
async fn the_page_lists_every_field_and_the_engine_refuses_what_it_says() {
    let documented = documented();
    let ours = fields_of(&flux_crds());
    let case = Case::new("fields").await;
    let exported = std::process::Command::new(pinned(Program::Flux).await)
        .args(["install", "--export"])
        .env_clear()
        .output()
        .unwrap();
    let mut theirs = fields_of(&parse_rendered(succeeded(exported).as_bytes()).unwrap());
    theirs.retain(|(kind, _), _| ours.keys().any(|(our_kind, _)| our_kind == kind));
    assert!(theirs.len() > 200);
    let covers = |(kind, path): &(String, String), (its_kind, its_path): &(String, String)| {
        kind == its_kind && (path == its_path || its_path.starts_with(&format!("{path}.")))
    };
    let mut wrong = Vec::new();
    for field in theirs.keys().chain(ours.keys()) {
        let verdicts: Vec<_> = documented
            .iter()
            .filter(|(listed, _)| covers(listed, field))
            .map(|(_, verdict)| *verdict)
            .collect();
        wrong.extend((verdicts != [ours.contains_key(field)]).then_some(field));
    }
    wrong.extend(
        documented
            .iter()
            .filter(|(listed, is_supported)| {
                **is_supported && !ours.keys().any(|field| covers(listed, field))
            })
            .map(|(listed, _)| listed),
    );
    assert!(wrong.is_empty(), "the page is wrong about {wrong:?}");

    for crd in flux_crds() {
        let [group, version, name] = ["/spec/group", "/spec/versions/0/name", "/spec/names/kind"]
            .map(|at| crd.pointer(at).unwrap().as_str().unwrap());
        let source = json!({"kind": "GitRepository", "name": "none"});
        let mut spec = match name {
            "Kustomization" => {
                json!({"sourceRef": source, "prune": false, "decryption": {"provider": "sops"}})
            }
            "HelmRelease" => json!({"chart": {"spec": {"chart": "a", "sourceRef": source}}}),
            "Receiver" => json!({"type": "generic", "resources": [], "secretRef": {"name": "a"}}),
            // These have no status.
            "Alert" | "Provider" => continue,
            _ => json!({"url": "none"}),
        };
        let refused: Vec<_> = theirs
            .iter()
            .filter(|(field, _)| field.0 == name && !ours.contains_key(field))
            .filter(|((_, path), _)| !ACCEPTS_ANY_VALUE.contains(&path.as_str()))
            .collect();
        spec["interval"] = "1h".into();
        let spec = refused.iter().fold(spec, |spec, (_, value)| merged(spec, (*value).clone()));
        let applied = case
            .apply(object(
                &Kind::new(format!("{group}/{version}"), name),
                case.name,
                json!({"spec": spec}),
            ))
            .await;
        let output = case
            .wait_for_ready(&applied, "UnsupportedField", "")
            .await
            .conditions()
            .get("Ready")
            .unwrap()
            .message
            .clone();
        let named: Vec<_> = output
            .split([' ', ',', ';'])
            .filter_map(|word| word.strip_prefix("spec."))
            .map(|path| (name.to_owned(), path.to_owned()))
            .collect();
        for (field, _) in refused {
            assert!(named.iter().any(|named| covers(named, field)), "{field:?}: {output}");
        }
    }
}
