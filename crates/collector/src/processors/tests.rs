use serde_json::json;

use super::*;

/// The event after one processor, or null.
fn after(entry: Value) -> Result<Value, String> {
    let event = json!({"name": "sub", "tags": {"if": "Ethernet1/2"}, "values": {"/state/in-octets": "12", "/state/status": "UP"}});
    let mut events = vec![serde_json::from_value(event).unwrap()];
    Processors(vec![Processor::new(&entry)?]).apply(&mut events);
    Ok(json!(events.pop()))
}

#[test]
fn each_processor_does_as_gnmics() {
    let strings = |pick: &str, pattern: &str, transform: Value| json!({"event-strings": {pick: [pattern], "transforms": [transform]}});
    let of_tag = |transform| strings("tag-names", "if", transform);
    for (entry, pointer, expected) in [
        (json!({"event-drop": {"values": ["^UP$"]}}), "", Value::Null),
        (json!({"event-drop": {"tag-names": ["other"]}}), "/name", json!("sub")),
        (
            json!({"event-drop": {"condition": r#".tags.if | test("^Eth") and endswith("2")"#}}),
            "",
            Value::Null,
        ),
        (
            json!({"event-drop": {"condition": r#".values["/state/in-octets"] | tonumber > 12"#, "values": ["UP"]}}),
            "/name",
            json!("sub"),
        ),
        (json!({"event-drop": {"condition": ".name"}}), "/name", json!("sub")),
        (json!({"event-drop": {"condition": ".tags.absent"}}), "/name", json!("sub")),
        (
            json!({"event-drop": {"condition": r#".tags.absent | startswith("a") | not"#}}),
            "/name",
            json!("sub"),
        ),
        (json!({"event-drop": {"condition": r#".tags.absent == "a""#}}), "/name", json!("sub")),
        (json!({"event-drop": {"condition": r#".tags.absent.deeper == null"#}}), "", Value::Null),
        (json!({"event-add-tag": {"add": {"site": "a"}}}), "/tags", json!({"if": "Ethernet1/2"})),
        (
            json!({"event-add-tag": {"value-names": ["octets"], "add": {"site": "a", "if": "b"}}}),
            "/tags",
            json!({"if": "Ethernet1/2", "site": "a"}),
        ),
        (
            json!({"event-add-tag": {"condition": r#".name == "sub""#, "overwrite": true, "add": {"if": "b"}}}),
            "/tags",
            json!({"if": "b"}),
        ),
        (
            json!({"event-extract-tags": {"tags": [r"(?P<slot>\d)/(?P<if>\d)"]}}),
            "/tags",
            json!({"if": "Ethernet1/2", "slot": "1"}),
        ),
        (
            json!({"event-extract-tags": {"value-names": ["/(?P<if>in)-"], "overwrite": true}}),
            "/tags",
            json!({"if": "in"}),
        ),
        (
            json!({"event-convert": {"value-names": ["."], "type": "uint"}}),
            "/values",
            json!({"/state/in-octets": 12, "/state/status": "UP"}),
        ),
        (
            strings("value-names", ".", json!({"path-base": {"apply-on": "name"}})),
            "/values",
            json!({"in-octets": "12", "status": "UP"}),
        ),
        (
            strings("values", "UP", json!({"title": {"apply-on": "value"}})),
            "/values/~1state~1status",
            json!("Up"),
        ),
        (
            of_tag(
                json!({"replace": {"apply-on": "value", "old": r"Ethernet(\d)", "new": "e${1}"}}),
            ),
            "/tags/if",
            json!("e1/2"),
        ),
        (
            of_tag(json!({"to-upper": {"apply-on": "name", "keep": true}})),
            "/tags",
            json!({"if": "Ethernet1/2", "IF": "Ethernet1/2"}),
        ),
        (of_tag(json!({"to-lower": {"apply-on": "value"}})), "/tags/if", json!("ethernet1/2")),
        (
            of_tag(json!({"trim-prefix": {"apply-on": "value", "prefix": "Ether"}})),
            "/tags/if",
            json!("net1/2"),
        ),
        (
            of_tag(json!({"trim-suffix": {"apply-on": "value", "suffix": "/2"}})),
            "/tags/if",
            json!("Ethernet1"),
        ),
        (
            of_tag(
                json!({"split": {"apply-on": "value", "split-on": "e", "join-with": "-", "ignore-first": 1}}),
            ),
            "/tags/if",
            json!("rn-t1/2"),
        ),
        (
            of_tag(
                json!({"split": {"apply-on": "value", "split-on": "/", "ignore-first": 3, "ignore-last": 9}}),
            ),
            "/tags/if",
            json!(""),
        ),
    ] {
        assert_eq!(after(entry.clone()).unwrap().pointer(pointer), Some(&expected), "{entry}");
    }
}

#[test]
fn a_value_that_does_not_fit_is_left_as_it_is() {
    for (value, to, expected) in [
        (Datum::Uint(u64::MAX), Type::Int, None),
        (Datum::Int(-4), Type::Uint, Some(Datum::Uint(0))),
        (Datum::Float(2.9), Type::Int, Some(Datum::Int(2))),
        (Datum::Bytes(1.5f32.to_be_bytes().into()), Type::Float, Some(Datum::Float(1.5))),
        (Datum::Float(3.0), Type::String, Some(Datum::Text("3".into()))),
    ] {
        assert_eq!(convert(&value, to), expected);
    }
}

#[test]
fn what_cannot_be_run_is_named() {
    for (entry, words) in [
        (json!({"event-starlark": {}}), "lacks event-starlark"),
        (json!({"event-drop": {"value": []}}), "lacks the key value"),
        (json!({"event-drop": {"tags": ["("]}}), "tags: \"(\" is not a regular expression"),
        (json!({"event-drop": {"condition": "len(.values) == 0"}}), "jq has no len"),
        (json!({"event-drop": {"condition": "1 +"}}), "not valid jq"),
        (json!({"event-drop": {"condition": "def f: 1 + f; f"}}), "define functions"),
        (
            json!({"event-drop": {"condition": "def f(a;b): 1 + f(a;b); f(1;2)"}}),
            "define functions",
        ),
        (json!({"event-drop": {"condition": "[range(1e10)] | length > 0"}}), "loop"),
        (json!({"event-drop": {"condition": "last(repeat (1))"}}), "loop"),
        (json!({"event-convert": {"type": "long"}}), "type: it must be one of `int`"),
        (json!({"event-strings": {"transforms": [{"title": {}}]}}), "title: it needs apply-on"),
    ] {
        let why = after(entry).unwrap_err();
        assert!(why.contains(words), "{why}");
    }
}
