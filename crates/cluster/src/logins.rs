//! The login for a registry, in a Secret.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

#[derive(Deserialize)]
struct DockerConfig {
    auths: std::collections::BTreeMap<String, RegistryAuth>,
}

farside_api::views! {
    struct RegistryAuth { username: Option<String>, password: Option<String>, auth: Option<String> }
}

/// The user and the password for `host`, in the text of a `.dockerconfigjson`.
pub fn registry_login(config: &str, host: &str) -> Option<(String, String)> {
    let config =
        DockerConfig::deserialize(serde_json::from_str::<serde_json::Value>(config).ok()?).ok()?;
    // One large registry goes by its bare name, and by that after `index.` or `registry-1.`.
    let host = host.trim_start_matches("registry-1.").trim_start_matches("index.");
    let names = ["", "index.", "registry-1."].map(|alias| format!("{alias}{host}"));
    let is_for_host = |address: &str| {
        let named = address.rsplit("://").next().and_then(|rest| rest.split('/').next());
        names.iter().any(|name| named == Some(name))
    };
    let (_, entry) = config.auths.into_iter().find(|(address, _)| is_for_host(address))?;
    if let Some(login) = entry.username.zip(entry.password) {
        return Some(login);
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(entry.auth?).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.into(), password.into()))
}
