//! One stream, with every type of value.

use farside_collector::gnmi::{
    Decimal, LeafList, Notification, Path, SubscribeResponse, Typed, TypedValue, Update,
};
use serde_json::json;

const START: i64 = 1_700_000_000_123_456_789;

fn typed(value: Typed) -> TypedValue {
    TypedValue { value: Some(value) }
}

fn text(text: &str) -> Typed {
    Typed::Text(text.into())
}

fn notification(prefix: &str, updates: Vec<(&str, Typed)>) -> Notification {
    let update =
        |(path, value): (&str, _)| Update { path: path.parse().ok(), val: Some(typed(value)) };
    let prefix = prefix.parse::<Path>().ok().filter(|_| !prefix.is_empty());
    Notification { prefix, update: updates.into_iter().map(update).collect(), ..Default::default() }
}

pub fn responses() -> Vec<SubscribeResponse> {
    let ports = |octets: u64| {
        notification(
            "openconfig:/interfaces",
            vec![
                ("interface[name=eth1/1]/state/in-octets", Typed::Uint(octets)),
                ("interface[name=eth1/1]/state/oper-status", text("UP")),
                ("interface[name=eth1/2]/state/in-octets", Typed::Uint(2 * octets)),
                ("interface[name=eth1/2]/state/oper-status", text("DOWN")),
                ("interface[name=eth1/2]/queue[id=3]/drops", Typed::Int(-4)),
            ],
        )
    };
    let list = LeafList { element: vec![typed(text("a")), typed(Typed::Uint(2))] };
    let scalars = notification(
        "/types",
        vec![
            ("large", Typed::Uint(u64::MAX)),
            ("single", Typed::Float(0.1)),
            ("double", Typed::Double(1_234_567.5)),
            ("decimal", Typed::Decimal(Decimal { digits: -1234, precision: 2 })),
            ("flag", Typed::Bool(true)),
            ("bytes", Typed::Bytes(1.5f32.to_be_bytes().into())),
            ("ascii", Typed::Ascii("a <b> & \"c\"".into())),
            ("list", Typed::List(list)),
            ("serial", text("12E456")),
            ("hex", text("0x1p4")),
            ("count", text("2048")),
            ("size", text("1.5 MB")),
            ("uptime", text("1w2d3h4m5s")),
            ("booted", text("2024-03-05T07:08:09.25+02:00")),
            ("seconds", text("1700000000")),
            ("power", text("PczMzQ==")),
        ],
    );
    let tree = json!({"m:state": {"mtu": 9000, "pkts": "77", "name": "lo", "on": [null], "peers": [{"id": 1.5}]}});
    let trees = notification(
        "/m:system[host=a]",
        vec![
            ("ietf", Typed::JsonIetf(tree.to_string().into())),
            ("plain[host=b]", Typed::Json(br#"{"load": 1e7, "role": "spine"}"#.into())),
            ("array", Typed::Json(br#"[{"e": [null]}]"#.into())),
            ("number", Typed::Json(b"5".into())),
        ],
    );
    let delete = vec!["interface[name=eth1/3]".parse().unwrap()];
    let deletion = Notification { delete, ..notification("/interfaces", Vec::new()) };
    let mut proxied = notification("/", vec![("clock", Typed::Uint(1))]);
    proxied.prefix.get_or_insert_default().target = "far".into();
    let all = [ports(1000), scalars, trees, deletion, proxied, ports(3000)].into_iter().zip(0..);
    let stamp = |(notification, step): (_, i64)| SubscribeResponse {
        update: Some(Notification { timestamp: START + step * 1_000_000_000, ..notification }),
        sync_response: false,
    };
    all.map(stamp).collect()
}
