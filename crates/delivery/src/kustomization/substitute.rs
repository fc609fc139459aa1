//! `postBuild`: `${name}` and bash's forms of it, filled into the built manifests as text.

use std::collections::BTreeMap;

use farside_api::flux::{PostBuild, Reason, SubstituteStrategy, ValuesKind};
use farside_api::{Result, permanent};
use farside_manifest::Redactor;

use super::Context;
use crate::error::{ReconcileResult, blocked};

const MAX_NESTING: usize = 16;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// Matching is quadratic in the length of a value.
const MAX_MATCHED_CHARS: usize = 2048;

#[derive(Default, Clone)]
pub(super) struct Variables {
    values: BTreeMap<String, String>,
    strategy: SubstituteStrategy,
    pub secrets: Redactor,
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl Variables {
    pub async fn load(ctx: &Context<'_>, spec: &PostBuild) -> ReconcileResult<Self> {
        let invalid =
            |cause: String| blocked(Reason::BuildFailed, format!("spec.postBuild: {cause}"));
        let mut variables = Self { strategy: spec.substitute_strategy, ..Self::default() };
        for from in &spec.substitute_from {
            let name = from.kind.object_ref(ctx.object.namespace(), &from.name);
            let found = ctx.get_referenced(&name).await?;
            if found.is_none() && !from.optional {
                let cause = format!("{name} does not exist; create it, or mark it optional");
                return Err(invalid(cause));
            }
            for (key, value) in found.as_deref().into_iter().flat_map(super::text_data) {
                let value = value.replace('\n', "");
                if from.kind == ValuesKind::Secret {
                    variables.secrets.add_secret(&value.as_str().into());
                }
                variables.values.insert(key, value);
            }
        }
        variables.values.extend(
            spec.substitute.iter().map(|(key, value)| (key.clone(), value.replace('\n', ""))),
        );
        match variables.values.keys().find(|key| {
            !key.chars().all(is_name_char) || key.starts_with(|c: char| c.is_ascii_digit())
        }) {
            Some(key) => Err(invalid(format!(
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

    pub fn expand(&self, mut text: &str) -> Result<String> {
        self.expand_until(&mut text, "", 0)
    }

    /// Expands up to one of `stops`, which is left unread.
    fn expand_until(&self, text: &mut &str, stops: &str, depth: usize) -> Result<String> {
        let mut output = String::new();
        while let Some(next) = text.chars().next().filter(|next| !stops.contains(*next)) {
            if let Some(rest) = text.strip_prefix("${") {
                *text = rest;
                output += &self.expand_expression(text, depth + 1)?;
                if output.len() > MAX_OUTPUT_BYTES {
                    return Err(permanent!("it grows past 64 MiB"));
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
    fn expand_expression(&self, text: &mut &str, depth: usize) -> Result<String> {
        let take = |text: &mut &str, start: &str| {
            text.strip_prefix(start).map(|rest| *text = rest).is_some()
        };
        let wants_length = take(text, "#");
        let (name, rest) = text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()));
        *text = rest;
        let invalid = || {
            permanent!(
                "${{{name}…}} is not a substitution that Flux knows; write $${{ to keep it as it is"
            )
        };
        let operators = [
            ":-", ":=", ":?", ":+", "+", "?", "^^", ",,", "##", "%%", "//", "/#", "/%", "-", "=",
            "^", ",", "#", "%", "/", ":",
        ];
        let operator =
            operators.into_iter().find(|operator| take(text, operator)).unwrap_or_default();
        if name.is_empty() || depth > MAX_NESTING {
            return Err(invalid());
        }
        let splits = match operator {
            ":" => ":",
            _ if operator.starts_with('/') => "/",
            _ => "",
        };
        let first = self.expand_until(text, &format!("}}{splits}"), depth)?;
        let has_second = !splits.is_empty() && take(text, splits);
        let second = has_second.then(|| self.expand_until(text, "}", depth)).transpose()?;
        let value = self.values.get(name).map(String::as_str);
        if value.is_none() && !has_default(operator) && text.starts_with('}') {
            return Err(permanent!(
                "the variable {name} is not set; set it, give it a default as in ${{{name}:=text}}, or write $${{ to keep it as it is"
            ));
        }
        let value = value.unwrap_or_default();
        let result = apply(operator, value, &first, second.as_deref());
        let result = result.filter(|_| take(text, "}")).ok_or_else(invalid)?;
        Ok(if wants_length { result.len().to_string() } else { result })
    }
}

/// Unlike bash, Flux takes all of these to give a default.
fn has_default(operator: &str) -> bool {
    operator.ends_with(['-', '=', '?', '+'])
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
        _ if has_default(operator) => if value.is_empty() { first } else { value }.into(),
        ":" => {
            let offset: i64 = first.trim().parse().ok()?;
            let length = value.chars().count() as i64;
            let start = if offset < 0 { (length + offset).max(0) } else { offset };
            let count = second.map_or(Some(usize::MAX), |count| count.trim().parse().ok())?;
            value.chars().skip(start as usize).take(count).collect()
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
    let value = ordered(value);
    let pattern = ordered(pattern);
    if value.len().max(pattern.len()) > MAX_MATCHED_CHARS || pattern.contains(&'[') {
        return None;
    }
    // For each length, whether the pattern so far matches that much of the value.
    let mut matches: Vec<_> = (0..=value.len()).map(|length| length == 0).collect();
    for wanted in pattern {
        let before = matches.clone();
        matches[0] &= wanted == '*';
        for (index, found) in value.iter().enumerate() {
            matches[index + 1] = match wanted {
                '*' => before[index + 1] || matches[index],
                _ => before[index] && (wanted == '?' || wanted == *found),
            };
        }
    }
    let mut lengths = (0..=value.len()).filter(|length| matches[*length]);
    let cut = if longest { lengths.next_back() } else { lengths.next() };
    Some(ordered(&value[cut.unwrap_or(0)..].iter().collect::<String>()).into_iter().collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expand(text: &str) -> Result<String> {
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
            ("${#host} ${host: -7}", "16 example"),
            ("${unset:?a} ${unset:+b} ${host:+c}", "a b upf.edge.example"),
            ("${host^} ${host^^}", "Upf.edge.example UPF.EDGE.EXAMPLE"),
            ("${host#*.} ${host##*.} ${host#x}", "edge.example example upf.edge.example"),
            ("${host%.*} ${host%%.*}", "upf.edge upf"),
            (r"${host/./-} ${host//./\/}", "upf-edge.example upf/edge/example"),
            ("${host/#upf/smf} ${host/%e/E}", "smf.edge.example upf.edge.examplE"),
        ] {
            assert_eq!(expand(text).unwrap(), expected);
        }
        for unset in ["${unset}", "${#unset}", "${unset^^}", "${unset/a/b}", "${host:-${unset}}"] {
            let error = expand(unset).unwrap_err();
            assert!(error.message().contains("the variable unset is not set"), "{unset}");
        }
        for invalid in ["${host", "${}", "${a.b}", "${list[@]}"] {
            assert!(expand(invalid).unwrap_err().message().contains("$${"), "{invalid}");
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
