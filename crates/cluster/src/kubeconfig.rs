//! Kubeconfigs: a tenant's, which must be self-contained, and ours, for other programs.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Error, Result, permanent};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Map, Value, json};

use crate::drop_nulls;

const CLUSTER_FIELDS: &[&str] =
    &["server", "certificate-authority-data", "tls-server-name", "disable-compression"];
const USER_FIELDS: &[&str] = &[
    "token",
    "client-certificate-data",
    "client-key-data",
    "username",
    "password",
    "as",
    "as-groups",
];

/// Reads a tenant's kubeconfig. Errors never quote it.
pub async fn from_tenant(bytes: &[u8]) -> Result<Config> {
    let document = farside_manifest::parse_document(bytes).map_err(Error::permanent)?;
    let kubeconfig: Kubeconfig = serde_json::from_value(sanitize(&document)?)
        .map_err(|_| permanent!("a field of its cluster or user has the wrong type"))?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
        .await
        .map_err(|_| permanent!("its server address or certificate data does not decode"))?;
    // A site is dialled directly, whatever proxy this process's environment names.
    config.proxy_url = None;
    Ok(config)
}

/// The current context alone, refusing any field that would read a file or run a program.
fn sanitize(document: &Value) -> Result<Value> {
    let current = &document["current-context"];
    let context = match document["contexts"].as_array().map(Vec::as_slice) {
        Some([only]) if current.as_str().is_none_or(str::is_empty) => &only["context"],
        _ => entry(document, "context", current)?,
    };
    let cluster = allowed_fields(entry(document, "cluster", &context["cluster"])?, CLUSTER_FIELDS)?;
    let user = allowed_fields(entry(document, "user", &context["user"])?, USER_FIELDS)?;
    let server = cluster["server"].as_str().unwrap_or_default();
    if !server.starts_with("https://") || server.contains('@') {
        return Err(permanent!("its server must be an https:// address with no user in it"));
    }
    Ok(single_context("target", &cluster, &user))
}

fn entry<'a>(document: &'a Value, section: &str, name: &Value) -> Result<&'a Value> {
    let mut entries = document[format!("{section}s")].as_array().into_iter().flatten();
    let found = entries.find(|entry| entry["name"] == *name).map(|entry| &entry[section]);
    found.ok_or_else(|| permanent!("it has no current {section}; `kubectl config view --minify --flatten` writes a complete one"))
}

fn allowed_fields(section: &Value, allowed: &[&str]) -> Result<Value> {
    let mut kept = Map::new();
    for (field, value) in section.as_object().into_iter().flatten() {
        let unset = value.is_null() || *value == false || *value == "";
        if allowed.contains(&field.as_str()) {
            kept.insert(field.clone(), value.clone());
        } else if !unset && field != "extensions" {
            return Err(permanent!(
                "it sets {field}, which is refused; give the CA, and a token or a client certificate, inline"
            ));
        }
    }
    Ok(kept.into())
}

/// A kubeconfig whose one cluster, user and context are all called `name`.
pub fn single_context(name: &str, cluster: &Value, user: &Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    })
}

pub(crate) fn from_config(config: &Config) -> Value {
    let pem = |der: &Vec<u8>| {
        let body = BASE64_STANDARD.encode(der);
        format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
    };
    let authority =
        config.root_cert.as_ref().map(|certs| certs.iter().map(pem).collect::<String>());
    let cluster = json!({
        "server": config.cluster_url.to_string().trim_end_matches('/'),
        "certificate-authority-data": authority.map(|pem| BASE64_STANDARD.encode(pem)),
        "insecure-skip-tls-verify": config.accept_invalid_certs,
        "tls-server-name": config.tls_server_name,
        "proxy-url": config.proxy_url.as_ref().map(ToString::to_string),
    });
    let mut kubeconfig = single_context("target", &cluster, &json!(config.auth_info));
    drop_nulls(&mut kubeconfig);
    kubeconfig
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_cannot_reach_for_files_programs_or_plain_http() {
        let server = json!({"server": "https://site"});
        let with = |field: &str, value: Value| json!({"server": "https://site", field: value});
        for (cluster, user, refused) in [
            (server.clone(), json!({"exec": {"command": "id"}}), "exec"),
            (server.clone(), json!({"auth-provider": {"name": "gcp"}}), "auth-provider"),
            (server.clone(), json!({"tokenFile": "/var/run/token"}), "tokenFile"),
            (server.clone(), json!({"client-key": "/key"}), "client-key"),
            (server.clone(), json!({"Exec": {"command": "id"}}), "Exec"),
            (with("certificate-authority", json!("/ca")), json!({}), "certificate-authority"),
            (with("insecure-skip-tls-verify", json!(true)), json!({}), "insecure-skip-tls-verify"),
            (json!({"server": "http://127.0.0.1:8001"}), json!({}), "https://"),
        ] {
            let error = sanitize(&single_context("target", &cluster, &user)).unwrap_err();
            assert!(error.message().contains(refused), "{error}");
        }
        let plain = single_context("target", &server, &json!({"token": "t"}));
        assert_eq!(sanitize(&plain), Ok(plain));
        assert!(sanitize(&json!("words")).unwrap_err().message().contains("no current context"));
    }
}
