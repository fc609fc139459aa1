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
        ("api-server: {}\noutputs: {bus: {type: snmp}}", "outputs bus: "),
    ] {
        assert_contains(&failed(run("collector --config in.yaml", file)), &["in.yaml", words]);
    }
}

#[test]
fn a_plan_says_what_the_built_in_collector_would_refuse() {
    let all = resources(
        "lab",
        "Cluster c: {image: GIVEN, replicas: 2}
        TargetProfile p: {}
        Target a: {address: 'a:1', profile: p}
        Subscription s: {paths: [/x]}
        Output text: {type: file, config: {rotation: {max-size: 1}}}
        Output page: {type: prometheus, config: {format: event}}
        Output slow: {type: tcp, config: {address: 'a:1', rate: 50ms}}
        Pipeline one: {clusterRef: c, enabled: true, targetRefs: [a], subscriptionRefs: [s], outputs: {outputRefs: [text, page, slow]}}",
    );
    let file: String = all.iter().map(|manifest| format!("---\n{manifest}\n")).collect();
    let plan = |image| {
        let output = run("telemetry plan -f in.yaml -o json", &file.replace("GIVEN", image));
        let warnings = String::from_utf8_lossy(&output.stderr).into_owned();
        (succeeded(output).parse::<Value>().unwrap()["clusters"][0]["problems"].take(), warnings)
    };
    let (problems, warnings) = plan("gnmic-team/farside:1");
    let refusal = "outputs lab/one/text: Farside's collector lacks the key rotation; do without it, or run gnmic's image";
    assert_eq!(problems, json!([refusal]));
    assert_contains(&warnings, &["outputs lab/one/page: the key format has no effect"]);
    assert_eq!(plan("openconfig/gnmic:0.47.0"), (json!([]), String::new()));
}

#[test]
fn a_dry_run_lists_every_refusal_and_opens_nothing() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let file = format!(
        "targets: {{'{address}': }}\nsubscriptions: {{s: {{paths: [/a]}}}}\noutputs:\n  page: {{type: prometheus, listen: '{address}'}}\n"
    );
    let line = "collector --config in.yaml --dry-run";
    assert_eq!(succeeded(run(line, &file)).trim(), "Nothing would be refused");
    let refused = failed(run(line, &format!("{file}  a: {{type: snmp}}\n  b: {{type: tcp}}")));
    assert_contains(&refused, &["in.yaml", "outputs a: ", "outputs b: address"]);
    taken.set_nonblocking(true).unwrap();
    assert!(taken.accept().is_err());

    // A port that is taken may be free at the next start, so the collector does not go on without it.
    let started = run("collector --config in.yaml", &format!("{file}  a: {{type: file}}"));
    assert_contains(&failed(started), &["outputs page: cannot listen"]);
}
