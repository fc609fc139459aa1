//! The commands that need no cluster.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use farside_api::kinds;
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::harness::{FARSIDE, failed, succeeded};
use crate::manifests::*;

pub fn farside(line: &str, input: &str) -> Output {
    let mut command = Command::new(FARSIDE);
    command
        .args(line.split(' '))
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A command that refuses its arguments reads nothing.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

pub fn data(line: &str, input: &str) -> Value {
    serde_json::from_str(&succeeded(farside(line, input))).unwrap()
}

#[test]
fn health_keeps_the_order_and_exits_0_when_unhealthy() {
    let input = format!("{}\n---\n{}", deployment("b", json!({})), config_map("a", "1"));
    let rows = data("health -f - -o json", &input);
    let expected = json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": "", "name": "b", "status": "InProgress", "message": "0 of 1 pods created"});
    assert_eq!((&rows[0], &rows[1]["status"]), (&expected, &json!("Current")));
}

#[test]
fn nf_status_is_computed_from_a_list() {
    let failed = json!({"status": {"conditions": [{"type": "Ready", "status": "False", "reason": "BuildFailed", "message": "no"}]}});
    let items = [
        function("upf"),
        merged(kustomization("upf", json!({})), failed),
        object(&kinds::WORKLOAD_CLUSTER, "site-1", json!({})),
    ];
    let functions = data(
        "nf status -f - -o json",
        &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    );
    let status = &functions[0]["status"];
    assert_eq!(
        (&status["nfoNfDeploymentStatus"], &status["deployedCluster"]),
        (&json!("Failed"), &json!("site-1"))
    );
    assert_eq!(functions[0]["spec"], function("upf")["spec"]);
}

#[test]
fn bad_input_exits_1_and_bad_usage_2() {
    let wrong_type =
        object(&kinds::NF_DEPLOYMENT, "a", json!({"spec": {"selector": "a=b"}})).to_string();
    for (line, input, code, says) in [
        ("health -f -", "a: [", 1, "standard input: malformed YAML at line 1"),
        ("health -f -", "a: 1", 1, "document 1: not a Kubernetes object"),
        ("health -f missing.yaml", "", 1, "cannot read missing.yaml"),
        ("nf status -f -", &wrong_type, 1, "NFDeployment/a: spec.selector"),
        (
            "status --kubeconfig /dev/stdin",
            "users: [{token: right-horse",
            1,
            "not a well-formed kubeconfig",
        ),
        ("health", "", 2, "--filename"),
        ("why teapot/a", "", 2, "must be one of site, appset, rollout, app"),
    ] {
        let output = farside(line, input);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && error.contains(says), "{line}: {error}");
        assert!(output.stdout.is_empty() && !error.contains("horse"));
    }
}

#[test]
fn files_that_lack_what_a_command_needs_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("other.yaml").display().to_string();
    std::fs::write(&file, config_map("a", "1")).unwrap();
    for (command, kind) in [
        ("appset render", "AppSet"),
        ("product plan", "Product"),
        ("product import", "CNEInstance"),
    ] {
        let output = failed(farside(&format!("{command} -f {file} -f -"), &config_map("b", "1")));
        assert_contains(
            &output,
            &[&format!("no {kind}"), &format!("in {file}, standard input; add it")],
        );
    }
}

#[test]
fn nf_status_counts_a_local_function_of_the_same_name() {
    let ready = json!([{"type": "Ready", "status": "True", "reason": "ReconciliationSucceeded"}]);
    let inventory = json!({"entries": [{"id": "default_upf_workload.nephio.org_NFDeployment", "v": "v1alpha1"}]});
    let delivered = merged(
        kustomization("upf", json!({})),
        json!({"status": {"conditions": ready, "inventory": inventory}}),
    );
    for (earlier, type_, expected) in [
        ("Deploying", "Reconciling", "Deploying"),
        ("Ready", "Reconciling", "Not Ready"),
        ("Ready", "Stalled", "Failed"),
        ("Failed", "Ready", "Ready"),
    ] {
        let conditions = json!([{"type": type_, "status": "True", "reason": "So"}, {"type": "Peering", "status": "True"}]);
        let local = object(
            &kinds::NF_DEPLOYMENT_V1ALPHA1,
            "upf",
            json!({"status": {"conditions": conditions}}),
        );
        let with_earlier =
            merged(function("upf"), json!({"status": {"nfoNfDeploymentStatus": earlier}}));
        let status =
            &data("nf status -f - -o json", &json!([local, with_earlier, delivered]).to_string())
                [1]["status"];
        let copied: Vec<_> = status["localNfDeploymentStatus"]
            .as_array()
            .unwrap()
            .iter()
            .map(|copy| &copy["type"])
            .collect();
        assert_eq!(json!([status["nfoNfDeploymentStatus"], copied]), json!([expected, [type_]]));
    }
}

#[test]
fn the_api_reference_is_current() {
    let page = succeeded(farside("crds --markdown", ""));
    assert!(
        page == include_str!("../../../../docs/api.md"),
        "run `farside crds --markdown > docs/api.md`"
    );
}

#[test]
fn the_printed_crds_can_be_read_back() {
    let rows = data("health -f - -o json", &succeeded(farside("crds", "")));
    assert!(
        rows.as_array()
            .unwrap()
            .iter()
            .any(|row| row["name"] == "nfdeployments.workload.nephio.org")
    );
}
