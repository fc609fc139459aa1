use super::*;

fn read(text: &str) -> Result<ConfigFile> {
    let file = farside_manifest::parse_document(text.as_bytes()).unwrap();
    ConfigFile::read(file, &[("HOST".into(), "r9".into())].into())
}

/// With each target as it is dialled.
fn resolved(text: &str) -> Value {
    let ConfigFile { mut config, settings, .. } = read(text).unwrap();
    for (name, entry) in &mut config.targets {
        *entry = json!(settings.defaults.read(name, entry).unwrap().0);
    }
    json!(config)
}

#[test]
fn a_file_means_what_it_means_to_gnmic() {
    for (text, pointer, expected) in [
        ("targets: {r1: }", "/targets/r1/address", json!("r1:57400")),
        ("port: 6030\ntargets: {'::1': }", "/targets/::1/address", json!("[::1]:6030")),
        ("port: '1'\ntargets: {r: {address: 'a, b:2'}}", "/targets/r/address", json!("a:1,b:2")),
        ("address: a,b\ntargets: {c: }", "/targets/b/name", json!("b")),
        ("targets: a b", "/targets/b/address", json!("b:57400")),
        ("targets: {'${HOST}:1': }", "/targets/r9:1/address", json!("r9:1")),
        ("password: 1234\ntargets: {r: }", "/targets/r/password", json!("1234")),
        ("username: a\ntargets: {r: {username: b}}", "/targets/r/username", json!("b")),
        ("insecure: 'true'\ntargets: {r: }", "/targets/r/insecure", json!(true)),
        ("encoding: Json-Ietf\ntargets: {r: }", "/targets/r/encoding", json!("JSON_IETF")),
        ("retry: 1s\ntargets: {r: }", "/targets/r/retry-timer", json!(1_000_000_000)),
        (
            "targets: {Leaf1: {Subscriptions: [Ports]}}",
            "/targets/leaf1/subscriptions",
            json!(["ports"]),
        ),
        ("targets: {Leaf1: {name: Leaf1}}", "/targets/leaf1/name", json!("Leaf1")),
        ("x: &x {gzip: true}\ntargets: {r: {<<: *x}}", "/targets/r/gzip", json!(true)),
        ("targets: {r: }", "/outputs", json!({"default-stdout": {"type": "file"}})),
        ("api: ':1'", "/outputs", json!({})),
        ("format: event\noutputs: {o: {type: file}}", "/outputs/o/format", json!("event")),
        ("subscribe-name: [A]\nsubscriptions: {a: {}, b: {}}", "/subscriptions", json!({"a": {}})),
        ("subscribe-mode: once\nsubscriptions: {a: {}}", "/subscriptions/a/mode", json!("once")),
        ("subscribe-path: [/A]", "/subscriptions/default/paths", json!(["/A"])),
        (
            "processors: {p: {event-combine: {processors: [{name: Q, condition: .A}]}}}",
            "/processors/p/event-combine/processors",
            json!([{"name": "q", "condition": ".A"}]),
        ),
    ] {
        assert_eq!(resolved(text).pointer(pointer), Some(&expected), "{text}");
    }
}

#[test]
fn every_refusal_and_every_key_with_no_effect_is_listed_at_once() {
    let file = read(
        "ip-verify: false
anchors: {a: '${UNSET}'}
gnmi-server: {service-registration: {}}
loader: {type: docker}
targets: {good: {colour: red, tags: [a], buffer-size: 1}, unset: {password: '${UNSET}'}, odd: {gzip: 3}}
subscriptions: {s: {paths: [/a], interval: 1s}, empty: {}}
outputs:
  page: {type: prometheus, format: event, tls: {ca: a}, event-processors: [p]}
  text: {type: file, calculate-latency: true, rotation: {}}
processors: {p: {event-drop: {value: [a]}}}",
    );
    let Findings { refusals, warnings } = file.unwrap().check();
    let expected = [
        "loader: Farside's collector lacks the type \"docker\"",
        "targets unset: password: the environment has no variable UNSET",
        "subscriptions empty: it has no paths",
        "targets odd: gzip: it must be a boolean",
        "outputs gnmi-server: Farside's collector lacks the key service-registration",
        "outputs text: Farside's collector lacks the key rotation, calculate-latency",
    ];
    assert_eq!(refusals.len(), expected.len(), "{refusals:#?}");
    for (refusal, expected) in refusals.iter().zip(expected) {
        assert!(refusal.starts_with(expected), "{refusal}");
    }
    let expected = [
        "the file: the key ip-verify has no effect",
        "subscriptions s: the key interval has no effect",
        "targets good: the key colour has no effect",
        "outputs page: the key format has no effect",
        "outputs page: the key value of the processor p has no effect",
        "outputs page: the key tls.ca has no effect",
    ];
    assert_eq!(warnings, expected);
}

#[test]
fn a_fault_that_would_spoil_every_entry_refuses_the_file() {
    for (text, words) in [
        ("[a]", "it must be a map"),
        ("password: '${UNSET}'", "no variable UNSET"),
        ("clustering: {}", "lacks the key clustering"),
        ("timeout: soon", "timeout: it is not a duration"),
        ("port: 70000", "port: "),
        ("targets: [a]", "targets: it must be a map"),
        ("subscribe-output: [a]", "the file has no \"a\""),
    ] {
        let error = read(text).err().unwrap();
        assert!(error.message().contains(words), "{text}: {error}");
    }
}

#[test]
fn the_api_listens_only_where_the_file_says() {
    let file = read("api: 127.0.0.1:1\napi-server: {enable-metrics: true}").unwrap();
    assert_eq!(file.api.unwrap().address, "127.0.0.1:1");
}

#[test]
fn a_name_that_leads_nowhere_is_found_before_the_start() {
    let check = |text| read(text).unwrap().check();
    assert_eq!(check("targets: {r: }").refusals[0], "targets need a subscription");
    let findings = check(
        "targets: {r: {subscriptions: [t], outputs: [o]}}\nsubscriptions: {s: {paths: [/a]}}",
    );
    assert_eq!(
        findings.refusals,
        ["targets r: each of its subscriptions is missing, or was refused"]
    );
    assert_eq!(findings.warnings, ["targets r: there is no output o"]);
}
