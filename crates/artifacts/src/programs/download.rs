//! Downloads, checked by SHA-256. The usual proxy and CA variables apply.

use std::fs::File;
use std::io::{IsTerminal, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;

const ATTEMPTS: u32 = 3;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Fetched,
    Gone,
}

pub(super) struct Downloader(reqwest::Client);

impl Downloader {
    pub fn new() -> Result<Self> {
        let patience = Duration::from_secs(60);
        Ok(Self(
            reqwest::Client::builder().connect_timeout(patience).read_timeout(patience).build()?,
        ))
    }

    pub async fn fetch(
        &self,
        base: &str,
        path: &str,
        sha256: Option<&str>,
        to: &Path,
    ) -> Result<Outcome> {
        let url = url::Url::parse(&format!("{}/{path}", base.trim_end_matches('/')))
            .context("the mirror's address is not a URL")?;
        let mut attempt = 1;
        let outcome = loop {
            match self.fetch_once(&url, to).await {
                Err(_) if attempt < ATTEMPTS => {
                    tokio::time::sleep(Duration::from_millis(250 << attempt)).await
                }
                // Only the host is named, as a mirror's address may hold a password.
                result => {
                    break result.with_context(|| {
                        format!("cannot fetch {path} from {}", url.host_str().unwrap_or_default())
                    })?;
                }
            }
            attempt += 1;
        };
        if let (Outcome::Fetched, Some(sha256)) = (&outcome, sha256) {
            verify(to, sha256)?;
        }
        Ok(outcome)
    }

    async fn fetch_once(&self, url: &url::Url, to: &Path) -> Result<Outcome> {
        let response = self.0.get(url.clone()).send().await.map_err(reqwest::Error::without_url)?;
        if matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::GONE) {
            return Ok(Outcome::Gone);
        }
        let mut response = response.error_for_status().map_err(reqwest::Error::without_url)?;
        let name = url.path().rsplit('/').next().unwrap_or_default().to_owned();
        if !std::io::stderr().is_terminal() {
            eprintln!("Fetching {name}");
        }
        let style = ProgressStyle::with_template("{msg:48!} {bar:20} {bytes}/{total_bytes}")?;
        let bar = ProgressBar::new(response.content_length().unwrap_or(0))
            .with_style(style)
            .with_message(name);
        let mut file = File::create(to)?;
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        bar.finish();
        Ok(Outcome::Fetched)
    }
}

pub(super) fn verify(path: &Path, expected: &str) -> Result<()> {
    let mut file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (mut hash, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 16]);
    while let length @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..length]);
    }
    let found = hex::encode(hash.finish());
    let name = path.file_name().unwrap_or_default().display();
    ensure!(
        found == expected,
        "{name} has the SHA-256 {found}, not {expected}; it is damaged or was tampered with"
    );
    Ok(())
}
