//! Where packages come from on this machine, and where they are kept.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};

use super::catalog::{Builds, Pin};
use super::debian;

#[derive(Debug, Clone)]
pub struct Mirrors {
    pub(super) cache: PathBuf,
    /// A folder of package files. With one, nothing is downloaded.
    pub(super) offline: Option<PathBuf>,
    /// The channel's linux-64 folder.
    pub(super) conda: String,
    /// Tried in order; none on another distribution.
    pub(super) debian: Vec<String>,
    pub(super) debian_keyring: PathBuf,
    /// A folder that receives a copy of each package file.
    pub(super) save_to: Option<PathBuf>,
}

impl Mirrors {
    /// Reads the `FARSIDE_*` settings and apt's sources.
    pub fn from_env() -> Result<Self> {
        let setting = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let cache = (setting("FARSIDE_CACHE").map(PathBuf::from))
            .or_else(|| Some(PathBuf::from(setting("XDG_CACHE_HOME")?).join("farside")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/farside")))
            .context("there is no home folder for the cache; set FARSIDE_CACHE")?;
        let channel = setting("FARSIDE_CONDA_MIRROR").unwrap_or_else(|| "conda-forge".into());
        let channel = Channel::from_str(channel, &ChannelConfig::default_with_root_dir("/".into()))
            .context("FARSIDE_CONDA_MIRROR is not the URL of a channel")?;
        Ok(Self {
            cache: std::path::absolute(cache)?,
            offline: setting("FARSIDE_PACKAGES").map(PathBuf::from),
            conda: channel.platform_url(Subdir::Linux64).to_string(),
            debian: setting("FARSIDE_DEBIAN_MIRROR")
                .map_or_else(debian::configured_mirrors, |url| vec![url]),
            debian_keyring: "/usr/share/keyrings/debian-archive-keyring.gpg".into(),
            save_to: None,
        })
    }

    /// Also leaves each package file in `folder`, for use as `FARSIDE_PACKAGES` elsewhere.
    pub fn saving_packages_to(self, folder: PathBuf) -> Self {
        Self { save_to: Some(folder), ..self }
    }

    pub fn cache(&self) -> &std::path::Path {
        &self.cache
    }

    /// The build to use here, if there is one.
    pub(super) fn select_build<'a>(&self, builds: &'a Builds) -> Option<&'a Pin> {
        let in_folder = |pin: &Pin| {
            self.offline.as_ref().is_some_and(|folder| folder.join(pin.file_name()).exists())
        };
        let debian = builds.debian.as_ref().filter(|pin| !self.debian.is_empty() || in_folder(pin));
        debian.or(builds.conda.as_ref()).filter(|_| cfg!(target_arch = "x86_64"))
    }
}
