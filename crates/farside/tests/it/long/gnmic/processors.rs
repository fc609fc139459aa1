//! Each processor, on the same events.

use serde_json::{Map, Value, json};

use super::pair::{Pair, has_ended, progress};

/// Each is one output's only processor.
const CASES: &str = r#"
- event-add-tag: {value-names: [octets], add: {Site: Oslo, source: other}}
- event-add-tag: {deletes: [interface], overwrite: true, add: {source: other}}
- event-add-tag: {condition: '.tags.interface_name | startswith("eth1/1")', add: {a: b}}
- event-allow: {tags: ['^eth\d/[\w-.]$'], values: ['^\Q1.5\E']}
- event-allow: {condition: '.values["/types/flag"]'}
- event-combine: {processors: [{name: p0, condition: '.tags.interface_name == "eth1/2"'}, {name: p6}]}
- event-convert: {value-names: [count, octets, double, single, decimal, flag], type: string}
- event-convert: {value-names: [count, double, single, serial, drops, pkts], type: int}
- event-convert: {value-names: [count, drops, decimal, flag], type: uint}
- event-convert: {value-names: [.], type: float}
- event-data-convert: {value-names: [octets, count, size], to: KiB}
- event-data-convert: {value-names: [octets], from: B, to: mb, keep: true}
- event-data-convert: {value-names: [size], to: KB, old: '(size)$', new: '${1}-kb'}
- event-date-string: {value-names: [seconds, mtu], precision: s, location: UTC}
- event-date-string: {value-names: [seconds], tag-names: [queue_id], precision: ms, format: 'Mon Jan _2 3:04:05.000PM -07:00 2006'}
- event-delete: {value-names: [mtu], values: [DOWN], tag-names: [^subscription], tags: [/2$]}
- event-drop: {tag-names: [queue], values: [^UP$]}
- event-drop: {condition: '.tags.absent.deeper == null and (.values | length) > 1'}
- event-duration-convert: {value-names: [uptime, count, double], keep: true}
- event-extract-tags: {tags: ['^eth(?P<slot>\d+)/(?P<port>\d+)$'], value-names: ['^/(?P<root>[a-z]+)/']}
- event-group-by: {tags: [interface_name]}
- event-group-by: {tags: [source], by-name: true}
- event-ieeefloat32: {value-names: [power, bytes, flag]}
- event-merge: {always: false}
- event-merge: {always: true}
- event-rate-limit: {per-second: 0.1}
- event-strings: {value-names: [.], transforms: [{path-base: {apply-on: name}}, {to-upper: {apply-on: name}}]}
- event-strings: {values: ['^(UP|DOWN)$'], transforms: [{replace: {apply-on: value, old: UP, new: '1'}}, {title: {apply-on: value}}]}
- event-strings: {tag-names: [interface_name], transforms: [{split: {apply-on: value, split-on: /, join-with: _, ignore-first: 1}}, {trim-suffix: {apply-on: name, suffix: _name}}]}
- event-time-epoch: {value-names: [booted, uptime], precision: ms}
- event-to-tag: {value-names: [single, double, flag, load, bytes, list, large], values: [^UP$]}
- event-to-tag: {value-names: [role], keep: true}
- event-value-tag: {value-name: 'openconfig:/interfaces/interface/state/oper-status', tag-name: status, consume: true}
- event-value-tag-v2: {rules: [{value-name: 'openconfig:/interfaces/interface/state/in-octets', tag-name: octets}]}
- event-jq: {expression: 'def twice(f): f | f; [range(2) as $n | .[0] | .timestamp += $n | .name |= twice(. + "x")]'}
- event-starlark:
    source: |
      load("math.star", "math")
      load("time.star", "time")
      cache = {}
      def apply(*events):
        rates = []
        for e in events:
          for name, value in e.values.items():
            key = name + "|" + ",".join(sorted(e.tags.values()))
            if name.endswith("octets") and key in cache:
              old = cache[key]
              rate = Event("rate", e.timestamp, tags = {"of": e.tags["interface_name"]})
              rate.values["bps"] = 8 * (value - old.values[name]) / ((e.timestamp - old.timestamp) / 1e9)
              rate.values["root"] = math.floor(math.sqrt(value)) + math.pow(2, -1)
              start = time.from_timestamp(e.timestamp // 1000000000) + 90 * time.minute
              rate.tags["day"] = start.in_location("UTC").format("Jan 2 15:04")
              rate.values["age"] = (start - time.parse_time("2023-11-01T00:00:00Z")).hours > 24
              rates.append(rate)
            cache[key] = copy_event(e)
        return [e for e in events if "queue_id" not in e.tags] + rates
- event-starlark:
    source: |
      def apply(*events):
        for e in events:
          e.name = "%s-%d" % (e.name, len(e.deletes))
          e.tags.pop("source")
          e.tags.update({"kinds": " ".join(sorted([type(v) for v in e.values.values()]))})
          e.tags["role"] = e.values["/m:system/plain/role"] if "plain_host" in e.tags else e.tags["interface_name"]
- event-jq: {expression: '.[] | select(.tags.interface_name == "eth1/1") | .tags.a = .name | del(.tags.source)'}
- event-jq: {condition: '.tags.queue_id == "3" or .values["/types/single"] != null', expression: 'map(.values |= with_entries(.key |= split("/")[-1] | .value |= floor * 2))'}
- event-jq: {expression: '[{name: "n", timestamp: .[0].timestamp, values: {count: length}}]'}
"#;

/// Each is the value of an event that jq makes, mostly where null is concerned.
const EXPRESSIONS: [&str; 24] = [
    ".tags.absent.deeper",
    ".absent | length",
    ".absent + 1",
    ".absent // \"other\"",
    ".absent | tostring",
    ".absent | ltrimstr(\"a\")",
    ".absent[0]",
    "{a: [1, 2, 3]} | del(.a[0, 2], .b.c)",
    "[.absent[]?]",
    "[.absent, 1, \"a\"] | join(\"-\")",
    "[] | add",
    "[] | join(\",\")",
    ".absent < 0",
    ".absent | not",
    "null | .a.b = 1",
    "{} | .a.b += 1",
    "{} | del(.a.b)",
    "{} | .a |= 2",
    "null | getpath([\"a\", \"b\"])",
    "null | setpath([\"a\"]; 1)",
    ".tags.source | IN(\"leaf1\", \"b\")",
    "[{name: \"a\", value: null}] | from_entries",
    ".tags.source | capture(\"(?<n>[0-9])\").n | tonumber / 2",
    "try (.absent | startswith(\"a\")) catch \"failed\"",
];

fn cases() -> Vec<Value> {
    let listed = farside_manifest::parse_document(CASES.as_bytes()).unwrap();
    let program = |expression| json!({"event-jq": {"expression": format!(".[0] | {{values: {{v: ({expression})}}}}")}});
    listed.as_array().unwrap().iter().cloned().chain(EXPRESSIONS.map(program)).collect()
}

#[tokio::test]
#[ignore = "needs gnmic"]
async fn each_gives_the_same_events() {
    let cases = cases();
    let names = Vec::from_iter((0..cases.len()).map(|index| format!("p{index}")));
    let mut processors = Map::from_iter(names.iter().cloned().zip(cases));
    let printer =
        json!({"event-write": {"dst": "written", "condition": "false", "values": ["DOWN"]}});
    processors.insert("printer".into(), printer);
    let output = |name: &String| {
        let entry = json!({"type": "file", "filename": name, "format": "event", "split-events": true, "event-processors": [name]});
        (name.clone(), entry)
    };
    let mut outputs: Value = processors.keys().map(output).collect();
    outputs["progress"] = progress();
    let file = json!({"subscriptions": {"s": {"paths": ["/"]}}, "outputs": outputs, "processors": processors});
    let pair = Pair::start(|_| file.clone()).await;
    let names = [names, vec!["written".into()]].concat();
    pair.assert_same(&names, has_ended, async |side, name| {
        let event =
            |line: &str| line.parse::<Value>().map_or(line.into(), |event| event.to_string());
        side.read(name).lines().map(event).collect()
    })
    .await;
    for name in names {
        assert!(
            !pair.gnmic.read(&name).is_empty(),
            "{name} shows nothing: {:?}",
            processors.get(&name)
        );
    }
}
