//! `postBuild`: `${name}` and bash's forms of it, filled into the built manifests as text.

use std::collections::BTreeMap;

use farside_api::flux::{PostBuild, Reason, SubstituteStrategy, ValuesKind};
use farside_cluster::data_of;

use super::Pass;
use crate::halt::Halt;
use farside_manifest::Secrets;

const MAX_NESTING: usize = 16;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// Matching is quadratic in the length of a value.
const MAX_MATCHED_CHARS: usize = 2048;

#[derive(Default, Clone)]
pub(super) struct Variables {
    values: BTreeMap<String, String>,
    strategy: SubstituteStrategy,
    pub secrets: Secrets,
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl Variables {
    pub async fn of(pass: &Pass<'_>, spec: &PostBuild) -> Result<Self, Halt> {
        let fault =
            |why: String| Halt::Blocked(Reason::BuildFailed, format!("spec.postBuild: {why}"));
        let mut variables = Self { strategy: spec.substitute_strategy, ..Self::default() };
        for from in &spec.substitute_from {
            let name = from.kind.named(pass.object.namespace(), &from.name);
            let found = match pass.referred(&name).await? {
                Some(found) => found,
                None if from.optional => continue,
                None => {
                    return Err(fault(format!(
                        "{name} does not exist; create it, or mark it optional"
                    )));
                }
            };
            for key in found.body["data"].as_object().into_iter().flat_map(|data| data.keys()) {
                let value = String::from_utf8_lossy(&data_of(&found, key).unwrap_or_default())
                    .replace('\n', "");
                if from.kind == ValuesKind::Secret {
                    variables.secrets.note(&value.as_str().into());
                }
                variables.values.insert(key.clone(), value);
            }
        }
        variables.values.extend(
            spec.substitute.iter().map(|(key, value)| (key.clone(), value.replace('\n', ""))),
        );
        match variables.values.keys().find(|key| {
            !key.chars().all(is_name_char) || key.starts_with(|c: char| c.is_ascii_digit())
        }) {
            Some(key) => Err(fault(format!(
                "{key:?} is not a variable's name; use letters, digits and underscores"
            ))),
            None => Ok(variables),
        }
    }

    /// As in Flux, nothing is substituted then, not even a default.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.strategy == SubstituteStrategy::WithVariables
    }

    pub fn digest(&self) -> String {
        farside_api::sha256_hex(format!("{:?}", self.values).as_bytes())
    }

    pub fn expand(&self, mut text: &str) -> Result<String, String> {
        self.until(&mut text, "", 0)
    }

    /// Expands up to one of `stops`, which is left unread.
    fn until(&self, text: &mut &str, stops: &str, depth: usize) -> Result<String, String> {
        let mut output = String::new();
        while let Some(next) = text.chars().next().filter(|next| !stops.contains(*next)) {
            if let Some(rest) = text.strip_prefix("${") {
                *text = rest;
                output += &self.expression(text, depth + 1)?;
                if output.len() > MAX_OUTPUT_BYTES {
                    return Err("it grows past 64 MiB".into());
                }
                continue;
            }
            let is_escape = text.starts_with("$$")
                || (depth > 0 && (text.starts_with(r"\/") || text.starts_with(r"\\")));
            let plain = if is_escape { &text[1..2] } else { &text[..next.len_utf8()] };
            output += plain;
            *text = &text[plain.len() + usize::from(is_escape)..];
        }
        Ok(output)
    }

    /// What follows `${`, to its `}`.
    fn expression(&self, text: &mut &str, depth: usize) -> Result<String, String> {
        let take = |text: &mut &str, start: &str| {
            text.strip_prefix(start).map(|rest| *text = rest).is_some()
        };
        let wants_length = take(text, "#");
        let (name, rest) = text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()));
        *text = rest;
        let bad = || {
            format!(
                "${{{name}…}} is not a substitution that Flux knows; write $${{ to keep it as it is"
            )
        };
        let operators = [
            ":-", ":=", "^^", ",,", "##", "%%", "//", "/#", "/%", "-", "=", "^", ",", "#", "%",
            "/", ":",
        ];
        let operator =
            operators.into_iter().find(|operator| take(text, operator)).unwrap_or_default();
        if name.is_empty() || depth > MAX_NESTING {
            return Err(bad());
        }
        let splits = if operator.starts_with('/') {
            "/"
        } else if operator == ":" {
            ":"
        } else {
            ""
        };
        let first = self.until(text, &format!("}}{splits}"), depth)?;
        let second = if !splits.is_empty() && take(text, splits) {
            Some(self.until(text, "}", depth)?)
        } else {
            None
        };
        let value = self.values.get(name).map(String::as_str);
        if value.is_none() && !operator.ends_with(['-', '=']) && text.starts_with('}') {
            return Err(format!(
                "the variable {name} is not set; set it, give it a default as in ${{{name}:=text}}, or write $${{ to keep it as it is"
            ));
        }
        let value = value.unwrap_or_default();
        let result = apply(operator, value, &first, second.as_deref())
            .filter(|_| take(text, "}"))
            .ok_or_else(bad)?;
        Ok(if wants_length { result.len().to_string() } else { result })
    }
}

fn apply(operator: &str, value: &str, first: &str, second: Option<&str>) -> Option<String> {
    let (head, tail) = value.split_at(value.chars().next().map_or(0, char::len_utf8));
    let with = second.unwrap_or_default();
    Some(match operator {
        "" | "^" | "^^" | "," | ",," if !first.is_empty() => return None,
        "" => value.into(),
        "^" => head.to_uppercase() + tail,
        "," => head.to_lowercase() + tail,
        "^^" => value.to_uppercase(),
        ",," => value.to_lowercase(),
        ":-" | ":=" | "-" | "=" => if value.is_empty() { first } else { value }.into(),
        ":" => {
            let (offset, length): (i64, _) =
                (first.trim().parse().ok()?, value.chars().count() as i64);
            let start = if offset < 0 { (length + offset).max(0) } else { offset };
            value
                .chars()
                .skip(start as usize)
                .take(second.map_or(Some(usize::MAX), |count| count.trim().parse().ok())?)
                .collect()
        }
        "/" => value.replacen(first, with, 1),
        "//" => value.replace(first, with),
        "/#" => value.strip_prefix(first).map_or(value.into(), |rest| format!("{with}{rest}")),
        "/%" => value.strip_suffix(first).map_or(value.into(), |rest| format!("{rest}{with}")),
        _ => trim(value, first, operator.starts_with('%'), operator.len() == 2)?,
    })
}

/// Takes off the shortest or longest start, or end, that a pattern with `*` and `?` matches.
fn trim(value: &str, pattern: &str, at_end: bool, longest: bool) -> Option<String> {
    let ordered = |text: &str| -> Vec<char> {
        if at_end { text.chars().rev().collect() } else { text.chars().collect() }
    };
    let (value, pattern) = (ordered(value), ordered(pattern));
    if value.len().max(pattern.len()) > MAX_MATCHED_CHARS || pattern.contains(&'[') {
        return None;
    }
    // For each length, whether the pattern so far matches that much of the value.
    let mut matches: Vec<_> = (0..=value.len()).map(|length| length == 0).collect();
    for wanted in pattern {
        let before = matches.clone();
        for length in 0..=value.len() {
            let follows =
                length > 0 && before[length - 1] && (wanted == '?' || wanted == value[length - 1]);
            matches[length] = if wanted == '*' {
                before[length] || (length > 0 && matches[length - 1])
            } else {
                follows
            };
        }
    }
    let cut = if longest {
        matches.iter().rposition(|is| *is)
    } else {
        matches.iter().position(|is| *is)
    };
    Some(ordered(&value[cut.unwrap_or(0)..].iter().collect::<String>()).into_iter().collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expand(text: &str) -> Result<String, String> {
        let values = [("host", "upf.edge.example"), ("again", "${host}")]
            .map(|(name, value)| (name.into(), value.into()));
        Variables { values: values.into(), ..Variables::default() }.expand(text)
    }

    #[test]
    fn each_form_gives_what_flux_gives() {
        for (text, expected) in [
            ("${host} $host ${unset:=}. ${again}", "upf.edge.example $host . ${host}"),
            (r"$${host} a\\b", r"${host} a\\b"),
            ("${unset:=a/b} ${host:-x} ${unset=${host:0:3}}", "a/b upf.edge.example upf"),
            (
                "${#host} ${host^} ${host^^} ${host: -7}",
                "16 Upf.edge.example UPF.EDGE.EXAMPLE example",
            ),
            (
                "${host#*.} ${host##*.} ${host%.*} ${host%%.*} ${host#x}",
                "edge.example example upf.edge upf upf.edge.example",
            ),
            (
                r"${host/./-} ${host//./\/} ${host/#upf/smf} ${host/%e/E}",
                "upf-edge.example upf/edge/example smf.edge.example upf.edge.examplE",
            ),
        ] {
            assert_eq!(expand(text).unwrap(), expected);
        }
        for unset in ["${unset}", "${#unset}", "${unset^^}", "${unset/a/b}", "${host:-${unset}}"] {
            assert!(
                expand(unset).unwrap_err().contains("the variable unset is not set"),
                "{unset}"
            );
        }
        for bad in ["${host", "${}", "${a.b}", "${host:?gone}", "${list[@]}"] {
            assert!(expand(bad).unwrap_err().contains("$${"), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn doubling_its_dollars_keeps_any_text(text in r"[${}:#%/\\^,*é\-0-9a-z]{0,20}") {
            let _ = expand(&text);
            prop_assert_eq!(expand(&text.replace('$', "$$")), Ok(text));
        }
    }
}
