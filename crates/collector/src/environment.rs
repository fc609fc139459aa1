//! `${NAME}` and `$NAME` in a configuration file, which gnmic fills in from the environment.

use std::sync::LazyLock;

use farside_api::{Error, Result, permanent};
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

type Lookup = fn(&str) -> Option<String>;

/// gnmic makes an unset variable empty. Here `${NAME}` is then refused, and `$NAME` stays, as it may
/// be part of a password.
fn expand_text(text: &str, key: &str, variable: Lookup) -> Result<String> {
    let takes_bare = !["password", "token"].contains(&key) || text.starts_with('$');
    let mut unset = None;
    let reference = REFERENCE.as_ref().map_err(Error::permanent)?;
    let expanded = reference.replace_all(text, |found: &regex::Captures| {
        let value = match (found.get(1), found.get(2)) {
            (Some(name), _) => {
                variable(name.as_str()).or_else(|| unset.replace(name.as_str().to_owned()))
            }
            (_, bare) => bare.filter(|_| takes_bare).and_then(|name| variable(name.as_str())),
        };
        value.unwrap_or_else(|| found[0].into())
    });
    match unset {
        Some(name) => Err(permanent!("{key}: the environment has no variable {name}; set it")),
        None => Ok(expanded.into()),
    }
}

/// `key` is the one that `value` lies under.
pub(crate) fn expand(value: &mut Value, key: &str, variable: Lookup) -> Result<()> {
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
        let expanded = |mut file| expand(&mut file, "", variable).map(|()| file);
        let file = json!({"password": "${SET}", "paths": ["/$SET/a"]});
        assert_eq!(expanded(file), Ok(json!({"password": "${x}", "paths": ["/${x}/a"]})));
        let file = json!({"targets": {"${SET}:1": null}});
        assert_eq!(expanded(file), Ok(json!({"targets": {"${x}:1": null}})));
        let bare = json!({"password": "a$SET", "token": "$UNSET"});
        assert_eq!(expanded(bare.clone()), Ok(bare));
        let verbatim = json!({"new": "${SET}", "tags": ["${UNSET}"]});
        assert_eq!(expanded(verbatim.clone()), Ok(verbatim));
        let unset = permanent!("password: the environment has no variable UNSET; set it");
        assert_eq!(expanded(json!({"password": "a${UNSET}"})), Err(unset));
    }
}
