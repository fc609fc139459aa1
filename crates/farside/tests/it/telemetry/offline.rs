//! The commands that need no cluster.

use std::process::{Command, Output};

use serde_json::{Value, json};

use super::resources;
use crate::apps::assert_contains;
use crate::harness::{FARSIDE, failed, succeeded};

fn run(line: &str, file: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("in.yaml"), file).unwrap();
    Command::new(FARSIDE).env_clear().current_dir(&folder).args(line.split(' ')).output().unwrap()
}

#[test]
fn a_plan_shows_each_pods_part_and_no_credential() {
    let all = resources(
        "lab",
        "Cluster c: {image: i, replicas: 2, targetDistribution: {podCapacity: 1}}
        Secret login: {username: horse, password: horse, token: horse}
        TargetProfile p: {credentialsRef: login}
        Target a: {address: 'a:1', profile: p}
        Target b: {address: 'b:1', profile: p}
        Target c: {address: 'c:1', profile: p}
        Subscription s: {paths: [/x]}
        Output o: {type: nats, config: {address: 'nats://u:horse@bus:4222'}}
        Pipeline one: {clusterRef: c, enabled: true, targetRefs: [a, b, c, d], subscriptionRefs: [s], outputs: {outputRefs: [o]}}",
    );
    let file: String = all.iter().map(|manifest| format!("---\n{manifest}\n")).collect();
    assert_contains(
        &succeeded(run("telemetry plan -f in.yaml", &file)),
        &["gnmic-c-1", "No pod has room for lab/", "Pipeline/one: Target/d"],
    );
    let text = succeeded(run("telemetry plan -f in.yaml -o json", &file));
    assert!(!text.contains("horse"), "{text}");
    for pod in text.parse::<Value>().unwrap()["clusters"][0]["pods"].as_array().unwrap() {
        let targets = Vec::from_iter(
            pod["targets"].as_object().unwrap().values().map(|target| &target["subscriptions"]),
        );
        assert_eq!(targets, [&json!(["lab/one/s"])]);
    }
    assert_contains(
        &failed(run("telemetry plan -f in.yaml", &file.replace("replicas", "replica"))),
        &["in.yaml", "replica"],
    );
}

#[test]
fn a_collectors_file_is_refused_by_name_and_cause() {
    for (file, words) in [
        ("", "it has no api-server"),
        ("clustering: {}", "the key clustering"),
        ("api-server: {address: 'no such'}", "cannot listen on no such"),
        ("api-server: {}\noutputs: {bus: {type: kafka}}", "outputs bus: "),
    ] {
        assert_contains(&failed(run("collector --config in.yaml", file)), &["in.yaml", words]);
    }
}
