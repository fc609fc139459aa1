//! Downloads, checked by SHA-256. The usual proxy and CA variables apply.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_fetch::Fetcher;
use indicatif::{ProgressBar, ProgressStyle};

const ATTEMPTS: u32 = 3;

pub(super) struct MirrorClient<'a> {
    pub fetcher: &'a Fetcher,
    pub url: &'a str,
}

impl MirrorClient<'_> {
    /// False if the mirror does not have it.
    pub async fn fetch(&self, path: &str, sha256: Option<&str>, to: &Path) -> Result<bool> {
        let url = url::Url::parse(&format!("{}/{path}", self.url.trim_end_matches('/')))
            .context("the mirror's address is not a URL")?;
        let mut result = self.fetch_once(&url, to).await;
        for attempt in 1..ATTEMPTS {
            if result.is_err() {
                tokio::time::sleep(Duration::from_millis(250 << attempt)).await;
                result = self.fetch_once(&url, to).await;
            }
        }
        // Only the host is named, as a mirror's address may hold a password.
        let host = url.host_str().unwrap_or_default();
        let is_found = result.with_context(|| format!("cannot fetch {path} from {host}"))?;
        sha256.filter(|_| is_found).map_or(Ok(()), |sha256| verify(to, sha256))?;
        Ok(is_found)
    }

    async fn fetch_once(&self, url: &url::Url, to: &Path) -> Result<bool> {
        let Some(mut response) = self.fetcher.open(url.as_str()).await? else { return Ok(false) };
        let name = url.path().rsplit('/').next().unwrap_or_default().to_owned();
        if !std::io::stderr().is_terminal() {
            eprintln!("Fetching {name}");
        }
        let style = ProgressStyle::with_template("{msg:48!} {bar:20} {bytes}/{total_bytes}")?;
        let size = response.content_length().unwrap_or(0);
        let bar = ProgressBar::new(size).with_style(style).with_message(name);
        let mut file = File::create(to)?;
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        bar.finish();
        Ok(true)
    }
}

pub(super) fn verify(path: &Path, expected: &str) -> Result<()> {
    let (digest, _) =
        crate::digest_of(path).with_context(|| format!("cannot read {}", path.display()))?;
    let found = digest.hex();
    let name = path.file_name().unwrap_or_default().display();
    ensure!(
        found == expected,
        "{name} has the SHA-256 {found}, not {expected}; it is damaged or was tampered with"
    );
    Ok(())
}
