//! containerd's files of mirrors and CAs. It reads them at each pull.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::write_private;

/// How one registry's images are pulled.
pub struct Mirrors {
    pub host: String,
    /// Tried in order, before the host itself.
    pub urls: Vec<String>,
    /// In PEM.
    pub authority: Option<String>,
}

impl Mirrors {
    pub const ANY_HOST: &str = "_default";

    pub(crate) fn folder(state: &Path) -> PathBuf {
        state.join("config/registries")
    }

    /// Writes these, and removes the files of any other registry.
    pub fn write(state: &Path, all: &[Self]) -> Result<()> {
        for Self { host, urls, authority } in all {
            let is_host = !host.contains('/') && !host.starts_with('.');
            ensure!(is_host, "{host:?} is not a registry's host");
            let folder = Self::folder(state).join(host);
            let write = |pem| write_private(folder.join("ca.pem"), pem);
            let file = authority.as_ref().map(write).transpose()?;
            // A JSON string is a TOML string.
            let trust = file.map(|file| format!("ca = {}\n", json!(file))).unwrap_or_default();
            let mut text = format!("{trust}[host]\n");
            for url in urls {
                let has_path = url.trim_end_matches('/').matches('/').count() > 2;
                text += &format!(
                    "[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\noverride_path = {has_path}\n{}",
                    json!(url),
                    if url.starts_with("https:") { trust.as_str() } else { "" }
                );
            }
            write_private(folder.join("hosts.toml"), text)?;
        }
        for entry in Self::folder(state).read_dir().into_iter().flatten().flatten() {
            if !all.iter().any(|mirrors| entry.file_name() == mirrors.host.as_str()) {
                std::fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }
}
