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

/// The user and the password for `HOST` or `HOST/PATH`, in the text of a `.dockerconfigjson`. Of the
/// entries that name a path, the longest one that covers the repository wins.
pub fn registry_login(config: &str, repository: &str) -> Option<(String, String)> {
    let (host, path) = repository.split_once('/').unwrap_or((repository, ""));
    let config =
        DockerConfig::deserialize(serde_json::from_str::<serde_json::Value>(config).ok()?).ok()?;
    // One large registry goes by its bare name, and by that after `index.` or `registry-1.`.
    let host = host.trim_start_matches("registry-1.").trim_start_matches("index.");
    let names = ["", "index.", "registry-1."].map(|alias| format!("{alias}{host}"));
    let rank = |address: &str| {
        let address = address.rsplit("://").next()?.trim_end_matches('/');
        let (named, prefix) = address.split_once('/').unwrap_or((address, ""));
        let prefix = if matches!(prefix, "v1" | "v2") { "" } else { prefix };
        let covers = prefix.is_empty() || format!("{path}/").starts_with(&format!("{prefix}/"));
        names.iter().any(|name| name == named).then_some((covers, prefix.len()))
    };
    let ranked =
        config.auths.into_iter().filter_map(|(address, entry)| Some((rank(&address)?, entry)));
    let (_, entry) = ranked.max_by_key(|(rank, _)| *rank)?;
    if let Some(login) = entry.username.zip(entry.password) {
        return Some(login);
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(entry.auth?).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.into(), password.into()))
}
