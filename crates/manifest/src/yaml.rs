//! YAML as Kubernetes tools read it, with a ceiling on what aliases may expand to.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

pub(crate) const MAX_DEPTH: usize = 100;
pub(crate) const MAX_ALIAS_NODES: usize = 250_000;
pub(crate) const MAX_ALIAS_BYTES: usize = 32 << 20;

/// Why a text is not usable YAML. It never quotes the text, which may be a Secret's.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum YamlError {
    #[error("not UTF-8 text (byte {0}); save it as UTF-8")]
    Encoding(usize),
    #[error("too deeply nested, or its aliases expand too far{0}; write the values out")]
    TooLarge(Position),
    #[error("a key appears twice{0}; remove one")]
    DuplicateKey(Position),
    #[error("malformed YAML{1}: {0}")]
    Malformed(String, Position),
    #[error("holds {0} YAML documents where one is expected")]
    NotOneDocument(usize),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Position(pub(crate) Option<(u64, u64)>);

impl std::fmt::Display for Position {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Some((line, column)) => write!(f, " at line {line}, column {column}"),
            None => Ok(()),
        }
    }
}

/// Every document of a YAML or JSON text, less the empty ones.
pub fn parse_documents(bytes: &[u8]) -> Result<Vec<Value>, YamlError> {
    parse(bytes, DuplicateKeyPolicy::Error)
}

/// Like `parse_documents`, but a key may repeat. Helm allows that, and real charts do it.
pub fn parse_rendered(bytes: &[u8]) -> Result<Vec<Value>, YamlError> {
    parse(bytes, DuplicateKeyPolicy::LastWins)
}

/// The first document that is not empty. A `String` in `T` gets a scalar as it is written, so a
/// version such as 1.10 stays whole.
pub fn parse_as<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<T>, YamlError> {
    Ok(decode::<Option<T>>(bytes, DuplicateKeyPolicy::LastWins)?.into_iter().flatten().next())
}

fn parse(bytes: &[u8], duplicate_keys: DuplicateKeyPolicy) -> Result<Vec<Value>, YamlError> {
    let mut documents: Vec<Value> = decode(bytes, duplicate_keys)?;
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

fn decode<T: DeserializeOwned>(
    bytes: &[u8],
    duplicate_keys: DuplicateKeyPolicy,
) -> Result<Vec<T>, YamlError> {
    let text = std::str::from_utf8(bytes).map_err(|e| YamlError::Encoding(e.valid_up_to()))?;
    let text = &crate::go_yaml::quote_misread_scalars(text.trim_start_matches('\u{feff}'));
    // A text without aliases cannot outgrow its own length, so limits that scale with the
    // length admit any honest file and still stop a bomb.
    let nodes = text.len() + MAX_ALIAS_NODES;
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: duplicate_keys,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: nodes,
            max_nodes: nodes,
            max_events: 2 * nodes,
            max_total_scalar_bytes: text.len() + MAX_ALIAS_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|e| explain(&e))
}

/// The only document of a text; null if it is empty.
pub fn parse_document(bytes: &[u8]) -> Result<Value, YamlError> {
    let mut documents = parse_documents(bytes)?;
    match documents.len() {
        0 | 1 => Ok(documents.pop().unwrap_or_default()),
        count => Err(YamlError::NotOneDocument(count)),
    }
}

pub fn to_yaml(value: &impl Serialize) -> std::io::Result<String> {
    serde_saphyr::to_string(value).map_err(std::io::Error::other)
}

/// JSON that Go's YAML readers take as it is meant, for helm, kustomize and Flux. They refuse some
/// characters that JSON leaves bare, and fold others as line breaks. helm also drops a last line
/// that has no newline, if it fills its 4,096-byte buffer exactly.
pub fn to_flow_yaml(value: &Value) -> String {
    let mut text = String::new();
    for c in value.to_string().chars() {
        let is_line_break = matches!(c, '\u{2028}' | '\u{2029}');
        if is_line_break || matches!(c, '\u{7f}'..='\u{9f}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
        {
            text += &format!("\\u{:04x}", u32::from(c));
        } else {
            text.push(c);
        }
    }
    text + "\n"
}

fn explain(error: &serde_saphyr::Error) -> YamlError {
    let position = Position(error.location().map(|at| (at.line(), at.column())));
    let text = error.to_string();
    let lower = text.to_lowercase();
    if ["budget", "limit", "replay"].iter().any(|word| lower.contains(word)) {
        return YamlError::TooLarge(position);
    }
    if lower.contains("duplicate") {
        return YamlError::DuplicateKey(position);
    }
    // The parser puts any words of the input between quotes or after a colon.
    let words = text.split(" at line").next().unwrap_or_default();
    let words = words.split(['`', '"', '\n']).next().unwrap_or_default();
    let words = words.split(": ").next().unwrap_or_default();
    YamlError::Malformed(words.trim().to_owned(), position)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_scalars_as_kubernetes_does() {
        let value =
            parse_document(b"mode: 0644\nflag: yes\nquoted: 'yes'\nb: &b {x: 1}\nc: {<<: *b}");
        let expected =
            json!({"mode": 420, "flag": true, "quoted": "yes", "b": {"x": 1}, "c": {"x": 1}});
        assert_eq!(value.unwrap(), expected);
    }

    #[test]
    fn skips_a_byte_order_mark_and_empty_documents() {
        let documents = parse_documents("\u{feff}---\n# none\n---\na: 1\r\n---\n".as_bytes());
        assert_eq!(documents.unwrap(), [json!({"a": 1})]);
    }

    #[test]
    fn refuses_an_alias_bomb() {
        let mut bomb = "l0: &l0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
        for level in 1..12 {
            let below = vec![format!("*l{}", level - 1); 9].join(", ");
            bomb += &format!("l{level}: &l{level} [{below}]\n");
        }
        assert!(matches!(parse_documents(bomb.as_bytes()), Err(YamlError::TooLarge(_))));
    }

    #[test]
    fn refuses_a_bomb_of_few_but_long_scalars() {
        let bomb = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), vec!["*a"; 5000].join(","));
        assert!(matches!(parse_documents(bomb.as_bytes()), Err(YamlError::TooLarge(_))));
    }

    #[test]
    fn errors_give_the_line_and_never_the_text() {
        for text in [
            "a: 1\npassword: [hunter2",
            "a: 1\npassword: *hunter2",
            "a: 1\npassword: !!int hunter2",
            "hunter2: 1\nhunter2: 2",
        ] {
            let message = parse_documents(text.as_bytes()).unwrap_err().to_string();
            assert!(message.contains("line") && !message.contains("hunter2"), "{message}");
        }
    }

    proptest! {
            #[test]
    fn flow_yaml_reads_back_whole(key in "(?s).{0,8}", text in "(?s)(.|[\u{7f}-\u{a0}\u{2028}\u{feff}]){0,20}") {
                let value = json!({key: [text, 1, 0.5, null]});
                let printed = to_flow_yaml(&value);
                prop_assert!(printed.ends_with('\n'));
                prop_assert_eq!(parse_document(printed.as_bytes()).unwrap(), value);
            }

            #[test]
            fn printed_text_reads_back_as_text(text in "(yes|no|on|~|0644|1e3|0x1F|[ -~\n]{0,20})") {
                let value = json!({"key": text});
                prop_assert_eq!(parse_document(to_yaml(&value).unwrap().as_bytes()).unwrap(), value);
            }
        }

    #[test]
    fn the_deepest_nesting_leaves_room_on_a_threads_stack_of_2_mib() {
        for (open, close) in [("{a: ", "}"), ("[", "]")] {
            let parses = move |depth: usize| {
                let text = format!("{}1{}", open.repeat(depth), close.repeat(depth));
                parse_document(text.as_bytes()).is_ok()
            };
            let thread = std::thread::Builder::new().stack_size(1800 << 10);
            let parsed = thread.spawn(move || [MAX_DEPTH - 1, 2 * MAX_DEPTH].map(parses));
            assert_eq!(parsed.unwrap().join().unwrap(), [true, false]);
        }
    }
}
