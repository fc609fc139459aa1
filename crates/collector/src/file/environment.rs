//! What gnmic takes from the environment: `${NAME}` in a file's text, and `GNMIC_*` for its keys.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use farside_api::{Error, Result, permanent};
use regex::Regex;
use serde_json::{Value, json};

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

pub(crate) type Environment = BTreeMap<String, String>;
type Lookup<'a> = &'a Environment;

const MAP_KEYS: [&str; 7] = [
    "tls",
    "authentication",
    "authorization",
    "headers",
    "metadata",
    "event-tags",
    "grpc-keepalive",
];
const LIST_KEYS: [&str; 5] = ["paths", "outputs", "subscriptions", "event-processors", "models"];

/// gnmic makes an unset variable empty. Here `${NAME}` is then refused, and `$NAME` stays, as it may
/// be part of a password.
pub(super) fn expand_text(text: &str, key: &str, variable: Lookup) -> Result<String> {
    let takes_bare = !["password", "token"].contains(&key) || text.starts_with('$');
    let mut unset = None;
    let reference = REFERENCE.as_ref().map_err(Error::permanent)?;
    let expanded = reference.replace_all(text, |found: &regex::Captures| {
        let value = match (found.get(1), found.get(2)) {
            (Some(name), _) => variable
                .get(name.as_str())
                .cloned()
                .or_else(|| unset.replace(name.as_str().to_owned())),
            (_, bare) => {
                bare.filter(|_| takes_bare).and_then(|name| variable.get(name.as_str()).cloned())
            }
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
            fields.iter_mut().try_for_each(|(name, field)| expand(field, name, variable))?
        }
        _ => {}
    }
    Ok(())
}

/// Kubernetes sets these for each Service, and one may be named `gnmic` or `gnmic-api`.
fn is_service_link(name: &str, value: &str) -> bool {
    let names_port = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || name.split("_PORT_").skip(1).any(names_port)
            && (name.contains("_TCP") || name.contains("_UDP"))
        || name.ends_with("_PORT") && value.contains("://")
}

/// The variables of this process that are text.
pub(crate) fn from_process() -> Environment {
    let all = std::env::vars_os();
    all.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

/// Sets the key that each `GNMIC_*` names. An underscore there is a hyphen or a step down.
pub(super) fn override_keys(file: &mut Value, top_keys: &[&str], environment: &Environment) {
    for (name, text) in environment.iter().filter(|(name, text)| !is_service_link(name, text)) {
        let Some(path) = name.strip_prefix("GNMIC_") else { continue };
        let path = path.to_lowercase().replace('_', "-");
        let Some((top, mut rest)) = longest_key(&path, top_keys.iter().copied()) else { continue };
        let is_section = super::SECTIONS.contains(&top.as_str());
        if !rest.is_empty()
            && !is_section
            && !["api-server", "loader", "clustering", "gnmi-server", "tunnel-server"]
                .contains(&top.as_str())
        {
            continue;
        }
        // A target has `tls-ca` and the like, and no map of them.
        let new_maps = &MAP_KEYS[usize::from(top == "targets")..];
        let mut needs_entry = is_section;
        let mut key = top;
        let mut place = &mut file[&key];
        while !rest.is_empty() {
            if !place.is_object() {
                *place = json!({});
            }
            let existing = place.as_object().into_iter().flatten();
            let maps = existing.filter(|(_, value)| needs_entry || value.is_object());
            let first_word = rest.split_once('-').filter(|_| needs_entry).unwrap_or((rest, ""));
            (key, rest) = longest_key(
                rest,
                maps.map(|(key, _)| key.as_str()).chain(new_maps.iter().copied()),
            )
            .unwrap_or((first_word.0.into(), first_word.1));
            needs_entry = false;
            place = &mut place[&key];
        }
        *place = match text.parse::<Value>() {
            // References are filled in once, so this keeps the text as it is.
            _ if text.contains('$') && !VERBATIM.contains(&key.as_str()) => {
                format!("${{{name}}}").into()
            }
            _ if key == "targets" => text.as_str().into(),
            _ if LIST_KEYS.contains(&key.as_str()) => text.split(',').map(str::trim).collect(),
            _ if place.is_string() || ["username", "password", "token"].contains(&key.as_str()) => {
                text.as_str().into()
            }
            Ok(scalar @ (Value::Bool(_) | Value::Number(_))) => scalar,
            _ => text.as_str().into(),
        };
    }
}

/// The longest of `keys` that `path` starts with, and the rest of the path.
fn longest_key<'a, 'k>(
    path: &'a str,
    keys: impl Iterator<Item = &'k str>,
) -> Option<(String, &'a str)> {
    let split = |key: &str| {
        let rest = path.strip_prefix(&key.replace('_', "-"))?;
        Some((key.to_owned(), if rest.is_empty() { rest } else { rest.strip_prefix('-')? }))
    };
    keys.filter_map(split).max_by_key(|(key, _)| key.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_filled_in_once_or_named() {
        let environment = Environment::from([("SET".into(), "${x}".into())]);
        let expanded = |mut file| expand(&mut file, "", &environment).map(|()| file);
        let file = json!({"password": "${SET}", "paths": ["/$SET/a"]});
        assert_eq!(expanded(file), Ok(json!({"password": "${x}", "paths": ["/${x}/a"]})));
        let bare = json!({"password": "a$SET", "token": "$UNSET"});
        assert_eq!(expanded(bare.clone()), Ok(bare));
        let verbatim = json!({"new": "${SET}", "tags": ["${UNSET}"]});
        assert_eq!(expanded(verbatim.clone()), Ok(verbatim));
        let unset = permanent!("password: the environment has no variable UNSET; set it");
        assert_eq!(expanded(json!({"password": "a${UNSET}"})), Err(unset));
    }

    #[test]
    fn a_variable_sets_the_key_that_it_names() {
        let file = json!({"outputs": {"my_page": {"tls": {}}}});
        let top_keys =
            ["password", "port", "skip-verify", "api", "api-server", "outputs", "subscriptions"];
        for (variable, pointer, expected) in [
            ("GNMIC_PASSWORD=1234", "/password", json!("1234")),
            ("GNMIC_SKIP_VERIFY=true", "/skip-verify", json!(true)),
            ("GNMIC_API_SERVER_ADDRESS=:1", "/api-server/address", json!(":1")),
            ("GNMIC_OUTPUTS_MY_PAGE_METRIC_PREFIX=a", "/outputs/my_page/metric-prefix", json!("a")),
            ("GNMIC_OUTPUTS_MY_PAGE_TLS_CA_FILE=a", "/outputs/my_page/tls/ca-file", json!("a")),
            ("GNMIC_OUTPUTS_NEW_FILE_TYPE=stderr", "/outputs/new/file-type", json!("stderr")),
            ("GNMIC_SUBSCRIPTIONS_S_PATHS=/a, /b", "/subscriptions/s/paths", json!(["/a", "/b"])),
            ("GNMIC_API_SERVER_TLS_CERT_FILE=a", "/api-server/tls/cert-file", json!("a")),
            ("GNMIC_OUTPUTS_TCP_ADDRESS=a:1", "/outputs/tcp/address", json!("a:1")),
            ("GNMIC_OUTPUTS_PORTS_URL=http://a", "/outputs/ports/url", json!("http://a")),
            ("GNMIC_PASSWORD=a${b}", "/password", json!("${GNMIC_PASSWORD}")),
            ("GNMIC_API_SERVER_PORT_7890_TCP_ADDR=10.0.0.1", "", file.clone()),
            ("GNMIC_PORT=tcp://10.0.0.1:7890", "", file.clone()),
            ("GNMIC_API_SERVER_SERVICE_HOST=10.0.0.1", "", file.clone()),
            ("GNMIC_PASSWORD_FILE=a", "", file.clone()),
            ("GNMIC_VERSION=1", "", file.clone()),
        ] {
            let (name, value) = variable.split_once('=').unwrap();
            let mut changed = file.clone();
            override_keys(&mut changed, &top_keys, &[(name.into(), value.into())].into());
            assert_eq!(changed.pointer(pointer), Some(&expected), "{variable}");
        }
    }
}
