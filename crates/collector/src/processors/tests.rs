use serde_json::json;

use super::*;

/// The event after one processor, or null.
fn after(entry: Value) -> Result<Value> {
    let event = json!({"name": "sub", "tags": {"if": "Ethernet1/2"}, "values": {"/state/in-octets": "12", "/state/status": "UP"}});
    let mut events = vec![serde_json::from_value(event).unwrap()];
    Processors(vec![Processor::new(&entry)?]).apply(&mut events);
    Ok(json!(events.pop()))
}

#[test]
fn each_processor_behaves_as_in_gnmic() {
    let check = |entry: Value, pointer: &str, expected: Value| {
        assert_eq!(after(entry.clone()).unwrap().pointer(pointer), Some(&expected), "{entry}");
    };
    let drops = |keys| check(json!({"event-drop": keys}), "", Value::Null);
    let keeps = |keys| check(json!({"event-drop": keys}), "/name", json!("sub"));
    drops(json!({"values": ["^UP$"]}));
    drops(json!({"condition": r#".tags.if | test("^Eth") and endswith("2")"#}));
    drops(json!({"condition": ".tags.absent.deeper == null"}));
    keeps(json!({"tag-names": ["other"]}));
    keeps(json!({"condition": r#".values["/state/in-octets"] | tonumber > 12"#, "values": ["UP"]}));
    keeps(json!({"condition": ".name"}));
    keeps(json!({"condition": ".tags.absent"}));
    keeps(json!({"condition": r#".tags.absent | startswith("a") | not"#}));
    keeps(json!({"condition": r#".tags.absent == "a""#}));

    let add_tag = |keys, tags| check(json!({"event-add-tag": keys}), "/tags", tags);
    add_tag(json!({"add": {"site": "a"}}), json!({"if": "Ethernet1/2"}));
    let by_name = json!({"value-names": ["octets"], "add": {"site": "a", "if": "b"}});
    add_tag(by_name, json!({"if": "Ethernet1/2", "site": "a"}));
    let overwrite =
        json!({"condition": r#".name == "sub""#, "overwrite": true, "add": {"if": "b"}});
    add_tag(overwrite, json!({"if": "b"}));

    let extract = |keys, tags| check(json!({"event-extract-tags": keys}), "/tags", tags);
    let slot = json!({"tags": [r"(?P<slot>\d)/(?P<if>\d)"]});
    extract(slot, json!({"if": "Ethernet1/2", "slot": "1"}));
    extract(json!({"value-names": ["/(?P<if>in)-"], "overwrite": true}), json!({"if": "in"}));

    let convert = json!({"event-convert": {"value-names": ["."], "type": "uint"}});
    check(convert, "/values", json!({"/state/in-octets": 12, "/state/status": "UP"}));

    let strings = |key: &str, pattern: &str, transform: Value| json!({"event-strings": {key: [pattern], "transforms": [transform]}});
    let base = strings("value-names", ".", json!({"path-base": {"apply-on": "name"}}));
    check(base, "/values", json!({"in-octets": "12", "status": "UP"}));
    let title = strings("values", "UP", json!({"title": {"apply-on": "value"}}));
    check(title, "/values/~1state~1status", json!("Up"));
    let upper = strings("tag-names", "if", json!({"to-upper": {"apply-on": "name", "keep": true}}));
    check(upper, "/tags", json!({"if": "Ethernet1/2", "IF": "Ethernet1/2"}));
    for (transform, mut keys, expected) in [
        ("replace", json!({"old": r"Ethernet(\d)", "new": "e${1}"}), "e1/2"),
        ("to-lower", json!({}), "ethernet1/2"),
        ("trim-prefix", json!({"prefix": "Ether"}), "net1/2"),
        ("trim-suffix", json!({"suffix": "/2"}), "Ethernet1"),
        ("split", json!({"split-on": "e", "join-with": "-", "ignore-first": 1}), "rn-t1/2"),
        ("split", json!({"split-on": "/", "ignore-first": 3, "ignore-last": 9}), ""),
    ] {
        keys["apply-on"] = "value".into();
        check(strings("tag-names", "if", json!({transform: keys})), "/tags/if", json!(expected));
    }
}

#[test]
fn a_value_that_does_not_fit_is_left_as_it_is() {
    for (value, to, expected) in [
        (EventValue::Uint(u64::MAX), Type::Int, None),
        (EventValue::Int(-4), Type::Uint, Some(EventValue::Uint(0))),
        (EventValue::Float(2.9), Type::Int, Some(EventValue::Int(2))),
        (EventValue::Bytes(1.5f32.to_be_bytes().into()), Type::Float, Some(EventValue::Float(1.5))),
        (EventValue::Float(3.0), Type::String, Some(EventValue::Text("3".into()))),
    ] {
        assert_eq!(convert(&value, to), expected);
    }
}

#[test]
fn an_invalid_processor_is_reported() {
    let drop_if = |condition: &str| json!({"event-drop": {"condition": condition}});
    for (entry, expected) in [
        (json!({"event-starlark": {}}), "lacks event-starlark"),
        (json!({"event-drop": {"value": []}}), "lacks the key value"),
        (json!({"event-drop": {"tags": ["("]}}), "tags: \"(\" is not a regular expression"),
        (drop_if("len(.values) == 0"), "jq has no len"),
        (drop_if("1 +"), "not valid jq"),
        (drop_if("def f: 1 + f; f"), "define functions"),
        (drop_if("def f(a;b): 1 + f(a;b); f(1;2)"), "define functions"),
        (drop_if("[range(1e10)] | length > 0"), "loop"),
        (drop_if("last(repeat (1))"), "loop"),
        (json!({"event-convert": {"type": "long"}}), "type: it must be one of `int`"),
        (json!({"event-strings": {"transforms": [{"title": {}}]}}), "title: it needs apply-on"),
    ] {
        let cause = after(entry).unwrap_err();
        assert!(cause.message().contains(expected), "{cause}");
    }
}
