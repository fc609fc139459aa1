//! Input past a limit is refused by name, by a process that has little memory to spend on it.

use std::io::Write;
use std::process::Command;

use crate::lab::FARSIDE;

/// The largest input that is taken is 256 MiB, and a growing buffer may be twice its content.
const CAP_KIB: u64 = 700 << 10;

/// An archive of one file of zeroes, which claims `bytes` and has the first MiB.
fn bomb(bytes: u64) -> Vec<u8> {
    let (mut header, mut packed) =
        (tar::Header::new_gnu(), flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    header.set_path("zeroes").unwrap();
    header.set_size(bytes);
    header.set_cksum();
    packed.write_all(&[header.as_bytes(), &vec![0; 1 << 20][..]].concat()).unwrap();
    packed.finish().unwrap()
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
    ];
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    std::fs::File::create(folder.path().join("huge")).unwrap().set_len(8 << 30).unwrap();
    for (line, words) in [
        ("health -f aliases.yaml", "alias"),
        ("health -f deep.yaml", "deep.yaml"),
        ("health -f deep.json", "deep.json"),
        ("health -f huge", "256 MiB"),
        ("health -f - </dev/zero", "256 MiB"),
        ("app plan bomb.tgz", "256 MiB"),
        ("app plan huge", "256 MiB"),
        ("site enrol --state-dir node <huge", "token"),
    ] {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit -d {CAP_KIB} && exec \"$0\" {line}"), FARSIDE]);
        let output = shell.current_dir(&folder).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(words), "{line}: {said}");
    }
}
