//! The manifests that Helm rendered, read exactly as Helm would before it sends them to a cluster.
//! Go's library is a port of libyaml, which accepts more than YAML 1.2 and has its own scalars.

use std::collections::HashMap;
use std::io::{BufRead, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};

use base64::prelude::{BASE64_STANDARD, Engine};
use libyaml_safer::{EventData, Mark, Parser, ScalarStyle};
use serde_json::{Map, Value};

use crate::go_yaml::plain_scalar;
use crate::yaml::{MAX_ALIAS_BYTES, MAX_ALIAS_NODES, MAX_DEPTH, Position, YamlError};

const MERGE_KEY: &str = "<<";

/// Every document that is not empty.
pub fn parse_helm_manifests(text: &str) -> Result<Vec<Value>, YamlError> {
    let mut parser = Parser::new();
    // Helm reads line by line, so a block scalar at the very end keeps its line break.
    parser.set_input(text.as_bytes().chain(&b"\n"[usize::from(text.ends_with('\n'))..]));
    let mut reader = Reader {
        parser,
        anchors: HashMap::new(),
        mark: Mark::default(),
        spare_nodes: text.len() + MAX_ALIAS_NODES,
        spare_bytes: MAX_ALIAS_BYTES,
    };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            EventData::StreamEnd => return Ok(documents),
            EventData::DocumentStart { .. } => {
                let root = reader.next()?;
                documents.extend(Some(reader.node(root, 0)?).filter(|root| !root.is_null()));
            }
            _ => reader.anchors.clear(),
        }
    }
}

struct Reader<R> {
    parser: Parser<R>,
    anchors: HashMap<String, Value>,
    /// Where the last event began.
    mark: Mark,
    /// How much more anchors and aliases may copy.
    spare_nodes: usize,
    spare_bytes: usize,
}

fn position(mark: Option<Mark>) -> Position {
    Position(mark.map(|mark| (mark.line + 1, mark.column + 1)))
}

impl<R: BufRead> Reader<R> {
    fn next(&mut self) -> Result<EventData, YamlError> {
        // The parser panics on some text that Go refuses, such as a comma straight after a tag.
        let event = catch_unwind(AssertUnwindSafe(|| self.parser.parse()));
        let event = event.map_err(|_| self.malformed("a tag or a value is not valid"))?;
        let event = event.map_err(|error| {
            YamlError::Malformed(error.problem().into(), position(error.problem_mark()))
        })?;
        self.mark = event.start_mark;
        Ok(event.data)
    }

    fn malformed(&self, problem: &str) -> YamlError {
        YamlError::Malformed(problem.into(), position(Some(self.mark)))
    }

    fn too_large(&self) -> YamlError {
        YamlError::TooLarge(position(Some(self.mark)))
    }

    fn node(&mut self, event: EventData, depth: usize) -> Result<Value, YamlError> {
        if depth > MAX_DEPTH {
            return Err(self.too_large());
        }
        let (anchor, value) = match event {
            EventData::Alias { anchor } => {
                let value = self.anchors.get(&anchor).cloned();
                let value = value.ok_or_else(|| self.malformed("an alias has no anchor"))?;
                return self.count_copy(&value, depth).map(|()| value);
            }
            EventData::Scalar { anchor, tag, value, style, .. } => {
                let value = scalar(value, style, tag.as_deref());
                (anchor, value.ok_or_else(|| self.malformed("a value has no form in JSON"))?)
            }
            EventData::SequenceStart { anchor, .. } => (anchor, self.sequence(depth + 1)?),
            EventData::MappingStart { anchor, .. } => (anchor, self.mapping(depth + 1)?),
            _ => return Err(self.malformed("a value is missing")),
        };
        if let Some(anchor) = anchor {
            self.count_copy(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn count_copy(&mut self, value: &Value, depth: usize) -> Result<(), YamlError> {
        let keys = value.as_object().into_iter().flat_map(Map::keys);
        let bytes = value.as_str().map_or(0, str::len) + keys.map(String::len).sum::<usize>();
        if depth > MAX_DEPTH || self.spare_nodes == 0 || self.spare_bytes < bytes {
            return Err(self.too_large());
        }
        self.spare_nodes -= 1;
        self.spare_bytes -= bytes;
        let fields = value.as_object().into_iter().flat_map(Map::values);
        let mut children = fields.chain(value.as_array().into_iter().flatten());
        children.try_for_each(|child| self.count_copy(child, depth + 1))
    }

    fn sequence(&mut self, depth: usize) -> Result<Value, YamlError> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                EventData::SequenceEnd => return Ok(items.into()),
                item => items.push(self.node(item, depth)?),
            }
        }
    }

    /// A later key wins, even one that is merged in.
    fn mapping(&mut self, depth: usize) -> Result<Value, YamlError> {
        let mut fields = Map::new();
        loop {
            let key = self.next()?;
            let is_merge = match &key {
                EventData::MappingEnd => return Ok(fields.into()),
                EventData::Scalar { value, plain_implicit, .. } => {
                    *plain_implicit && value == MERGE_KEY
                }
                _ => false,
            };
            let key = match self.node(key, depth)? {
                Value::String(text) => text,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => return Err(self.malformed("a key is neither text nor a number")),
            };
            let value = self.next()?;
            let merged = match self.node(value, depth)? {
                value if !is_merge => {
                    fields.insert(key, value);
                    continue;
                }
                Value::Array(maps) => maps,
                map => vec![map],
            };
            for map in merged.into_iter().rev() {
                let Value::Object(map) = map else { return Err(self.malformed("<< needs a map")) };
                fields.extend(map);
            }
        }
    }
}

fn scalar(text: String, style: ScalarStyle, tag: Option<&str>) -> Option<Value> {
    match tag.map(|tag| tag.trim_start_matches("tag:yaml.org,2002:")) {
        None if style == ScalarStyle::Plain => plain_scalar(text),
        Some("int" | "float" | "bool" | "null") => plain_scalar(text),
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok()?;
            Some(String::from_utf8_lossy(&bytes).into())
        }
        _ => Some(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, expected) in [
            (
                "[yes, yES, n, ~, '1', 0644, 0o17, 0x1F]",
                json!([true, "yES", false, null, "1", 420, 15, 31]),
            ),
            ("[-0b11, 1_000, 08, 1e3, 1.50, +.5, 2.]", json!([-3, 1000, 8, 1000, 1.5, 0.5, 2])),
            (
                "[12e4567, 1:30, 2024-01-02, _1, 0x]",
                json!(["12e4567", "1:30", "2024-01-02", "_1", "0x"]),
            ),
            ("[!!str 1, !!int '2', !!binary YQ==, !own 3]", json!(["1", 2, "a", "3"])),
            ("{on: a, 010: b, c: 1, c: 2}", json!({"true": "a", "8": "b", "c": 2})),
            ("[&a {x: 1}, {x: 2, <<: [*a, {x: 3}]}]", json!([{"x": 1}, {"x": 1}])),
            ("a:\n  b: [\n1,\n2]\n  c: \"x\ny\"", json!({"a": {"b": [1, 2], "c": "x y"}})),
            ("---\n# Source: a\n---\na: |\n  text", json!({"a": "text\n"})),
        ] {
            assert_eq!(parse_helm_manifests(text), Ok(vec![expected]), "{text}");
        }
    }

    #[test]
    fn refuses_bombs_and_quotes_nothing() {
        let mut bomb = "l0: &l0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
        for level in 1..12 {
            let below = vec![format!("*l{}", level - 1); 9].join(", ");
            bomb += &format!("l{level}: &l{level} [{below}]\n");
        }
        for text in [bomb, "[".repeat(200) + &"]".repeat(200)] {
            assert!(matches!(parse_helm_manifests(&text), Err(YamlError::TooLarge(_))));
        }
        for text in ["a: [hunter2", "a: *hunter2", "[hunter2]: a", "hunter2: .inf", "[!hunter2, a]"]
        {
            let message = parse_helm_manifests(text).unwrap_err().to_string();
            assert!(message.contains("line") && !message.contains("hunter2"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]
        #[test]
        fn any_text_is_read_or_refused(text in r#"([-?:,\[\]{}#&*!|>'"%@\\ \n\r\t\u{85}\u{feff}é0ax]|---|<<|: |\\u|!!){0,24}"#) {
            if let Ok(documents) = parse_helm_manifests(&text) {
                let printed = Vec::from_iter(documents.iter().map(crate::to_flow_yaml));
                prop_assert_eq!(parse_helm_manifests(&printed.join("---\n")), Ok(documents));
            }
        }
    }
}
