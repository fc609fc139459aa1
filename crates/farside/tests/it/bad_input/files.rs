//! What a command may be given.

use std::io::Write;
use std::process::Command;

use serde_json::json;

use super::CAP_KIB;
use crate::apps::armada;
use crate::harness::FARSIDE;
use crate::manifests::tree;

/// An archive of one file of zeroes, which claims `bytes` and has the first MiB.
fn bomb(bytes: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    header.set_path("zeroes").unwrap();
    header.set_size(bytes);
    header.set_cksum();
    packed.write_all(&[header.as_bytes(), &vec![0; 1 << 20][..]].concat()).unwrap();
    packed.finish().unwrap()
}

/// Each of its charts embeds all of them.
fn nested_armada() -> Vec<(&'static str, String)> {
    let names = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
    armada("nested", "nested", "1", "", &names.map(|name| (name, json!({"dependencies": names}))))
}

#[test]
fn each_is_refused_under_a_cap_on_memory() {
    let folder = tempfile::tempdir().unwrap();
    let alias = |level| {
        format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 9].join(","))
    };
    let files = [
        (
            "aliases.yaml",
            format!("a0: &a0 lol\n{}", String::from_iter((1..12).map(alias))).into_bytes(),
        ),
        ("deep.yaml", format!("a: {}", "[".repeat(100_000)).into_bytes()),
        ("deep.json", "{\"a\":".repeat(100_000).into_bytes()),
        ("bomb.tgz", bomb(1 << 32)),
        ("wide.csv", format!("name{}\na", ",var.a".repeat(1 << 20)).into_bytes()),
        ("nested.tgz", tree(&nested_armada()).pack().unwrap()),
    ];
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    std::fs::File::create(folder.path().join("huge")).unwrap().set_len(8 << 30).unwrap();
    let set = "install hub --image i --dry-run --set";
    let render = concat!(
        "appset render -f '",
        env!("CARGO_MANIFEST_DIR"),
        "/../../examples/greeting.yaml' --inventory"
    );
    for (line, words) in [
        ("health -f aliases.yaml", "alias"),
        ("health -f deep.yaml", "deep.yaml"),
        ("health -f deep.json", "deep.json"),
        ("health -f huge", "256 MiB"),
        ("health -f - </dev/zero", "256 MiB"),
        ("app plan bomb.tgz", "256 MiB"),
        ("app plan huge", "256 MiB"),
        ("site enrol --state-dir node <huge", "token"),
        (&format!("{render} huge"), "64 MiB"),
        (&format!("{render} wide.csv"), "16,384 columns"),
        ("app plan nested.tgz", "over 8 deep"),
        (&format!("{set} {}=1", ["a"; 10_000].join(".")), "30 deep"),
        (&format!("{set} a[4000000000]=1"), "65536"),
        (&format!("{set} a{}=1", "[65536]".repeat(25)), "262,144"),
    ] {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit -d {CAP_KIB} && exec \"$0\" {line}"), FARSIDE]);
        let output = shell.current_dir(&folder).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && stderr.contains(words), "{line}: {stderr}");
    }
}
