//! The login for a registry, in a Secret.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

/// The user and the password for `host`, in the text of a `.dockerconfigjson`.
pub fn registry_login(config: &str, host: &str) -> Option<(String, String)> {
    let config: Value = serde_json::from_str(config).ok()?;
    // One large registry goes by its bare name, and by that after `index.` or `registry-1.`.
    let host = host.trim_start_matches("registry-1.").trim_start_matches("index.");
    let is_for_host = |address: &str| {
        let named = address.rsplit("://").next().and_then(|rest| rest.split('/').next());
        named.is_some_and(|named| {
            ["", "index.", "registry-1."]
                .iter()
                .any(|alias| named.strip_prefix(alias) == Some(host))
        })
    };
    let (_, entry) =
        config["auths"].as_object()?.iter().find(|(address, _)| is_for_host(address))?;
    if let (Some(user), Some(password)) = (entry["username"].as_str(), entry["password"].as_str()) {
        return Some((user.into(), password.into()));
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.into(), password.into()))
}
