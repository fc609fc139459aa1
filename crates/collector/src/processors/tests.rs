use serde_json::json;

use super::values::{Type, to_type};
use super::*;
use crate::event::EventValue;

fn plugin(names: &[String], processors: farside_api::gnmic::rest::Entries) -> PluginConfig {
    PluginConfig { entry: json!({PROCESSORS_KEY: names}), processors, ..PluginConfig::default() }
}

/// The processor `p`, which may name the `others`.
fn chain(entry: Value, mut others: Value) -> Result<Processors> {
    others["p"] = entry;
    let entries = serde_json::from_value(others).unwrap();
    let plugin = plugin(&["p".into()], entries);
    Processors::new(&plugin).map(|(processors, _)| processors)
}

/// With how many values were lost.
fn process(processors: &Processors, events: Value) -> (Value, u64) {
    let mut events = serde_json::from_value(events).unwrap();
    let lost = processors.apply(&mut events);
    (json!(events), lost.map_or(0, |(count, _)| count))
}

/// The event after one processor, or null.
fn after(entry: Value) -> Result<Value> {
    let event = json!({"name": "sub", "tags": {"if": "Ethernet1/2"}, "values": {"/state/in-octets": "12", "/state/status": "UP"}});
    Ok(process(&chain(entry, json!({}))?, json!([event])).0[0].clone())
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
        (EventValue::Float(f64::NAN), Type::Int, None),
        (EventValue::Float(2.9), Type::Int, Some(EventValue::Int(2))),
        (EventValue::Bytes(1.5f32.to_be_bytes().into()), Type::Float, Some(EventValue::Float(1.5))),
        (EventValue::Float(3.0), Type::String, Some(EventValue::Text("3".into()))),
    ] {
        assert_eq!(to_type(&value, to), expected);
    }
}

#[test]
fn an_invalid_processor_is_reported() {
    let drop_if = |condition: &str| json!({"event-drop": {"condition": condition}});
    for (entry, expected) in [
        (json!({"event-plugin": {}}), "lacks event-plugin"),
        (json!({"event-starlark": {}}), "either a source or a script"),
        (json!({"event-starlark": {"source": "x = 1"}}), "no function apply"),
        (json!({"event-starlark": {"source": "x = 1\ndef apply("}}), "line 2: Parse error"),
        (json!({"event-starlark": {"source": "load('os.star', 'os')"}}), "os.star"),
        (json!({"event-trigger": {"actions": ["a"]}}), "action a is not in the collector's file"),
        (json!({"event-trigger": {"min-occurrences": 2}}), "at least min-occurrences"),
        (json!({"event-combine": {"processors": [{"name": "p"}]}}), "names itself"),
        (json!({"event-combine": {"processors": [{"name": "q"}]}}), "processor q does not exist"),
        (json!({"event-data-convert": {"to": "kB"}}), "to: it must be a unit"),
        (json!({"event-date-string": {}}), "needs a precision"),
        (json!({"event-date-string": {"precision": "s", "location": "Mars"}}), "not a zone"),
        (json!({"event-rate-limit": {}}), "per-second: it must be more than 0"),
        (json!({"event-value-tag-v2": {"rules": [{}]}}), "rules: it needs a value-name"),
        (json!({"event-jq": {"expression": "."}, "event-drop": {}}), "from one type"),
        (json!({"event-drop": {"tags": ["("]}}), "tags: \"(\" is not a regular expression"),
        (drop_if("len(.values) == 0"), "jq has no len"),
        (drop_if("1 +"), "not valid jq"),
        (json!({"event-convert": {"type": "long"}}), "type: it must be one of `int`"),
        (json!({"event-strings": {"transforms": [{"title": {}}]}}), "title: it needs apply-on"),
    ] {
        let cause = after(entry).unwrap_err();
        assert!(cause.message().contains(expected), "{cause}");
    }
}

#[test]
fn values_are_converted_or_left_as_they_are() {
    for (type_, mut keys, value, expected) in [
        ("data-convert", json!({"to": "KiB"}), json!(2048), json!({"v": 2})),
        (
            "data-convert",
            json!({"to": "b", "keep": true}),
            json!("1.5 KB"),
            json!({"v": "1.5 KB", "v_b": 12288}),
        ),
        (
            "data-convert",
            json!({"from": "mb", "to": "kb", "old": "^", "new": "k"}),
            json!("2"),
            json!({"kv": 2000}),
        ),
        ("data-convert", json!({"to": "KB"}), json!("3 crab"), json!({"v": "3 crab"})),
        ("duration-convert", json!({}), json!("1w2d3h4m5s"), json!({"v": 788_645})),
        (
            "duration-convert",
            json!({"keep": true}),
            json!("2m"),
            json!({"v": "2m", "v_seconds": 120}),
        ),
        ("duration-convert", json!({}), json!("never"), json!({"v": "never"})),
        ("ieeefloat32", json!({}), json!("PczMzQ=="), json!({"v": 0.1f32})),
        ("ieeefloat32", json!({"condition": "false"}), json!("PczMzQ=="), json!({"v": "PczMzQ=="})),
        (
            "time-epoch",
            json!({"precision": "ms"}),
            json!("1970-01-01T01:00:01.5+01:00"),
            json!({"v": 1500}),
        ),
        (
            "date-string",
            json!({"precision": "s", "location": "UTC"}),
            json!(60),
            json!({"v": "1970-01-01T00:01:00Z"}),
        ),
        ("date-string", json!({"precision": "s"}), json!(1e30), json!({"v": 1e30})),
        ("delete", json!({}), json!(1), Value::Null),
    ] {
        keys["value-names"] = json!(["^v$"]);
        let processors = chain(json!({format!("event-{type_}"): keys}), json!({})).unwrap();
        let (events, _) = process(&processors, json!([{"values": {"v": value}}]));
        assert_eq!(events[0]["values"], expected, "{type_}: {keys}");
    }
}

#[test]
fn events_of_one_message_are_seen_together() {
    let event = |time: u8, port: &str, values: Value| json!({"timestamp": time, "tags": {"port": port}, "values": values});
    let named = |time: u8, values: Value| json!({"timestamp": time, "tags": {"port": "a", "name": "up"}, "values": values});
    let [x, y, name] = [json!({"x": 1}), json!({"y": 2}), json!({"name": "up"})];
    let events =
        json!([event(1, "a", x.clone()), event(1, "b", y.clone()), event(2, "a", name.clone())]);
    let others = json!({"all": {"event-merge": {"always": true}}});
    let both = json!({"x": 1, "name": "up"});
    for (entry, expected) in [
        (json!({"event-merge": {}}), json!([event(1, "b", json!({"x": 1, "y": 2})), events[2]])),
        (
            json!({"event-group-by": {"tags": ["port"]}}),
            json!([event(1, "a", both.clone()), events[1]]),
        ),
        (json!({"event-group-by": {"tags": ["absent"]}}), events.clone()),
        (json!({"event-allow": {"value-names": ["y"]}}), json!([events[1]])),
        (json!({"event-rate-limit": {"per-second": 1}}), json!([events[0], events[1]])),
        (json!({"event-rate-limit": {"per-second": 1, "cache-size": 1}}), events.clone()),
        (
            json!({"event-to-tag": {"values": ["up"], "keep": true}}),
            json!([events[0], events[1], named(2, name.clone())]),
        ),
        (
            json!({"event-value-tag": {"value-name": "name"}}),
            json!([named(1, x), events[1], named(2, name.clone())]),
        ),
        (
            json!({"event-value-tag-v2": {"rules": [{"value-name": "name"}]}}),
            json!([events[0], events[1], named(2, name)]),
        ),
        (
            json!({"event-combine": {"processors": [{"name": "all", "condition": r#".tags.port == "a""#}]}}),
            json!([events[1], event(2, "a", both)]),
        ),
        (
            json!({"event-jq": {"condition": ".timestamp == 1", "expression": "{values: {n: length}}"}}),
            json!([events[2], {"values": {"n": 2}}]),
        ),
    ] {
        let processors = chain(entry.clone(), others.clone()).unwrap();
        assert_eq!(process(&processors, events.clone()), (expected, 0), "{entry}");
    }
}

#[test]
fn a_value_tag_of_the_second_version_outlasts_its_message() {
    let rules = json!([{"value-name": "name", "tag-name": "n", "consume": true}]);
    let processors = chain(json!({"event-value-tag-v2": {"rules": rules}}), json!({})).unwrap();
    let (first, _) = process(&processors, json!([{"tags": {"port": "a"}, "values": {"name": 7}}]));
    assert_eq!(first, json!([{"tags": {"port": "a", "n": "7"}}]));
    let (later, _) = process(
        &processors,
        json!([{"tags": {"port": "a", "queue": "1"}}, {"tags": {"port": "b"}}]),
    );
    assert_eq!(
        later,
        json!([{"tags": {"port": "a", "queue": "1", "n": "7"}}, {"tags": {"port": "b"}}])
    );
}

#[test]
fn what_jq_fails_on_is_counted_as_lost_and_it_sees_no_environment() {
    let run = |expression: &str| {
        let processors = chain(json!({"event-jq": {"expression": expression}}), json!({}));
        process(&processors.unwrap(), json!([{"values": {"a": 1, "b": 2}}]))
    };
    assert_eq!(run(r#"error("no")"#), (json!([]), 2));
    let tagged = json!([{"tags": {"a": "b"}, "values": {"a": 2, "b": 2}}]);
    assert_eq!(run(r#".[] | del(.tags.c) | .tags.a = "b" | .values.a += 1"#), (tagged, 0));
    assert_eq!(run("{tags: 1}"), (json!([]), 2));
    assert_eq!(run("{values: {n: (env | length)}}"), (json!([{"values": {"n": 0}}]), 0));
}

#[test]
fn jq_keeps_a_whole_float_a_float() {
    let expression =
        r#".[] | .tags = {a: "\(.values.v)", b: (.values.v | tostring)} | .values.n = 1"#;
    let processors = chain(json!({"event-jq": {"expression": expression}}), json!({})).unwrap();
    let mut events =
        vec![Event { values: [("v".into(), EventValue::Float(3.0))].into(), ..Event::default() }];
    processors.apply(&mut events);
    let values = [("n".into(), EventValue::Int(1)), ("v".into(), EventValue::Float(3.0))];
    assert_eq!(
        (&events[0].values, json!(events[0].tags)),
        (&values.into(), json!({"a": "3", "b": "3"}))
    );
}

#[test]
fn a_condition_is_cached_only_if_it_reads_no_more_than_the_series() {
    for (code, expected) in [
        (r#".tags.a == "b" and .name != null"#, true),
        (r#".tags["a-b"] // "" | test("^x") | not"#, true),
        (r#"if .tags.a then [.name, "\(.tags.b)"] else 1 end"#, true),
        (".values.a > 1", false),
        (".timestamp > 1", false),
        (".tags[.values.a]", false),
        (". | .values", false),
        (r#".name as $name | .values[$name]"#, false),
        (r#""\(.values)" | length > 9"#, false),
        (r#"has("values")"#, false),
        (".tags.a | now > 1", false),
        (".tags.a = 1 | .values.a", false),
        ("if .tags.a then 1 end | .values", false),
        ("{values} | .values.a", false),
        ("@json | length > 9", false),
        (".[] | length > 9", false),
    ] {
        let mut keys = ConfigKeys::new(&json!({"condition": code})).unwrap();
        let condition = Condition::read(&mut keys).unwrap().unwrap();
        assert_eq!(condition.depends_only_on_series(), expected, "{code}");
    }
}

#[test]
fn a_trigger_fires_between_its_least_and_most_and_then_once_in_a_window() {
    use std::time::{Duration, Instant};
    let start = Instant::now();
    for (least, most, seconds, expected) in [
        (1, 1, [0, 1, 2, 11, 12], [true, false, false, true, false]),
        (2, 3, [0, 1, 2, 3, 4], [false, true, true, false, false]),
        (2, 2, [0, 20, 40, 41, 42], [false, false, false, true, false]),
    ] {
        let window = Duration::from_secs(10);
        let times = Default::default();
        let mut occurrences =
            trigger::Occurrences { least, most, window, times, last_trigger: None };
        let fired = seconds.map(|second| occurrences.triggers(start + Duration::from_secs(second)));
        assert_eq!(fired, expected, "{least} to {most}");
    }
}

#[test]
fn starlark_keeps_its_globals_through_a_garbage_collection() {
    let source = "cache = {'n': 0}\ndef apply(*events):\n  cache['n'] += len(list(range(9999)))\n  cache['last'] = events[0]\n  events[0].values['n'] = cache['n']";
    let processors = chain(json!({"event-starlark": {"source": source}}), json!({})).unwrap();
    for count in 1..200 {
        assert_eq!(
            process(&processors, json!([{}])),
            (json!([{"values": {"n": count * 9999}}]), 0)
        );
    }
}

fn cacheable_and_other_processors() -> Vec<Value> {
    let rename = json!({"replace": {"apply-on": "name", "old": "[ab]", "new": "c", "keep": true}});
    vec![
        json!({"event-add-tag": {"value-names": ["a"], "add": {"t": "x"}, "overwrite": true}}),
        json!({"event-add-tag": {"deletes": ["a"], "add": {"u": "y"}}}),
        json!({"event-add-tag": {"values": ["x"], "add": {"u": "x"}}}),
        json!({"event-drop": {"condition": r#".tags.t == "y" and .name == "x""#}}),
        json!({"event-drop": {"condition": ".values.a == 1"}}),
        json!({"event-allow": {"value-names": ["[bc]"], "tags": ["x"]}}),
        json!({"event-delete": {"value-names": ["b"], "tag-names": ["u"]}}),
        json!({"event-delete": {"values": ["y"]}}),
        json!({"event-extract-tags": {"value-names": ["(?P<v>[ac])"], "tags": ["(?P<w>y)"]}}),
        json!({"event-strings": {"value-names": ["."], "transforms": [rename]}}),
        json!({"event-strings": {"value-names": ["a"], "transforms": [{"to-upper": {"apply-on": "value"}}]}}),
        json!({"event-strings": {"tag-names": ["t"], "transforms": [{"to-upper": {"apply-on": "value"}}]}}),
        json!({"event-to-tag": {"value-names": ["c"]}}),
    ]
}

fn any_event() -> impl proptest::strategy::Strategy<Value = Event> {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    let value = prop_oneof![(0..3i64).prop_map(EventValue::Int), "[xy]".prop_map(EventValue::Text)];
    let parts = (
        "[xy]",
        0..3i64,
        btree_map("[tu]", "[xy]", 0..3),
        btree_map("[abc]", value, 0..3),
        vec("[ab]", 0..2),
    );
    parts.prop_map(|(name, timestamp, tags, values, deletes)| Event {
        name: name.into(),
        timestamp,
        tags: tags.into(),
        values,
        deletes,
    })
}

proptest::proptest! {
    #[test]
    fn the_cache_of_series_changes_no_result(
        entries in proptest::collection::vec(proptest::sample::select(cacheable_and_other_processors()), 1..5),
        messages in proptest::collection::vec(proptest::collection::vec(any_event(), 0..8), 1..6),
    ) {
        let names = Vec::from_iter((0..entries.len()).map(|index| index.to_string()));
        let plugin = plugin(&names, names.iter().cloned().zip(entries).collect());
        let (cached, _) = Processors::new(&plugin).unwrap();
        let (plain, _) = Processors::without_caches(&plugin).unwrap();
        for (index, message) in messages.iter().chain(&messages).enumerate() {
            let mut expected = message.clone();
            // The same series come again, with other values.
            for value in expected.iter_mut().flat_map(|event| event.values.values_mut()) {
                *value = if index % 3 == 2 { EventValue::Int(1) } else { value.clone() };
            }
            let mut events = expected.clone();
            plain.apply(&mut expected);
            cached.apply(&mut events);
            proptest::prop_assert_eq!(events, expected);
        }
    }
}
