//! `${NAME}` and `$NAME` in a configuration file, which gnmic fills in from the environment.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

/// These hold regular expressions, scripts or templates, in which a dollar means something else.
const VERBATIM: [&str; 11] = [
    "condition",
    "expression",
    "value-names",
    "values",
    "tag-names",
    "tags",
    "old",
    "new",
    "source",
    "msg-template",
    "target-template",
];

static REFERENCE: LazyLock<Result<Regex, regex::Error>> =
    LazyLock::new(|| Regex::new(r"\$(?:\{([A-Za-z_][A-Za-z0-9_]*)\}|([A-Za-z_][A-Za-z0-9_]*))"));

/// gnmic makes an unset variable empty. Here `${NAME}` is then refused, and `$NAME` stays, as it may
/// be part of a password.
fn expand_text(
    text: &str,
    key: &str,
    variable: &impl Fn(&str) -> Option<String>,
) -> Result<String, String> {
    let takes_bare = !["password", "token"].contains(&key) || text.starts_with('$');
    let mut unset = None;
    let expanded = REFERENCE.as_ref().map_err(ToString::to_string)?.replace_all(
        text,
        |found: &regex::Captures| {
            let value = match (found.get(1), found.get(2)) {
                (Some(name), _) => {
                    variable(name.as_str()).or_else(|| unset.replace(name.as_str().to_owned()))
                }
                (_, bare) => bare.filter(|_| takes_bare).and_then(|name| variable(name.as_str())),
            };
            value.unwrap_or_else(|| found[0].into())
        },
    );
    match unset {
        Some(name) => Err(format!("{key}: the environment has no variable {name}; set it")),
        None => Ok(expanded.into()),
    }
}

/// `key` is the one that `value` lies under.
pub(crate) fn expand(
    value: &mut Value,
    key: &str,
    variable: &impl Fn(&str) -> Option<String>,
) -> Result<(), String> {
    match value {
        Value::String(_) if VERBATIM.contains(&key) => {}
        Value::String(text) => *text = expand_text(text, key, variable)?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| expand(item, key, variable))?,
        Value::Object(fields) => {
            for (name, mut field) in std::mem::take(fields) {
                expand(&mut field, &name, variable)?;
                // A target's name may be its address.
                let name = if key == "targets" { expand_text(&name, key, variable)? } else { name };
                fields.insert(name, field);
            }
        }
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_variable_is_filled_in_once_or_named() {
        let variable = |name: &str| (name == "SET").then(|| "${x}".to_owned());
        for (mut file, expected) in [
            (
                json!({"password": "${SET}", "paths": ["/$SET/a"]}),
                Ok(json!({"password": "${x}", "paths": ["/${x}/a"]})),
            ),
            (
                json!({"password": "a$SET", "token": "$UNSET"}),
                Ok(json!({"password": "a$SET", "token": "$UNSET"})),
            ),
            (json!({"targets": {"${SET}:1": null}}), Ok(json!({"targets": {"${x}:1": null}}))),
            (
                json!({"new": "${SET}", "tags": ["${UNSET}"]}),
                Ok(json!({"new": "${SET}", "tags": ["${UNSET}"]})),
            ),
            (
                json!({"password": "a${UNSET}"}),
                Err("password: the environment has no variable UNSET; set it".into()),
            ),
        ] {
            assert_eq!(expand(&mut file, "", &variable).map(|()| file), expected);
        }
    }
}
