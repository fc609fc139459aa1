use std::io::{Read, Write};

use farside_testkit::fuzz;
use serde_json::json;

use crate::*;

#[test]
fn assignments() {
    let samples = ["a.b[2].c=1,d={x,y},e=null", r"a\.b=c\,d,f[0][1]=g=h", r#"a={"b":[1]},c="d""#];
    fuzz(2000, &samples, |input| {
        let set = |mode| {
            let mut values = json!({"a": {"b": [1, {}]}, "d": "text"});
            set_values(&mut values, &String::from_utf8_lossy(input), mode)
                .map_err(|it| it.to_string())
        };
        format!("{:?}", [SetMode::Typed, SetMode::Text].map(set)).replace('"', "")
    });
}

#[test]
fn version_ranges() {
    let samples = [">=1.2.3-rc.1, <2 || ~3.x", "^0.0.1 != v0.0.2+b", "1.2 - 1.4.*", "*"];
    fuzz(5000, &samples, |input| match VersionRange::parse(&String::from_utf8_lossy(input)) {
        Ok(range) => format!(
            "{:?}",
            range.highest(["0.0.1", "1.3.0", "v3.1.0-a"].map(String::from), |it| it)
        ),
        Err(error) => error.to_string(),
    });
}

#[test]
fn archives() {
    let mut files = Tree::default();
    let mut sample = Vec::new();
    files.insert("a/b.yaml", "c: d").unwrap();
    files.insert(&format!("{}/e", "long".repeat(30)), "").unwrap();
    flate2::read::GzDecoder::new(&files.pack().unwrap()[..]).read_to_end(&mut sample).unwrap();
    fuzz(300, &[sample], |input| {
        // A wrong checksum would end nearly every input at its first header.
        let mut input = input.to_vec();
        for header in input.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar"))
        {
            header[148..156].fill(b' ');
            let sum: u32 = header.iter().copied().map(u32::from).sum();
            header[148..156].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
        }
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
        packed.write_all(&input).unwrap();
        Tree::unpack_following_links(&packed.finish().unwrap())
            .err()
            .map(|it| it.to_string())
            .unwrap_or_default()
    });
}
