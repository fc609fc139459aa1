//! A package's files, whatever they came in.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::app::{Contents, Form};
use farside_cluster::root_cause;
use farside_manifest::{Tree, clean_path, parse_document, to_yaml};
use md5::{Digest, Md5};
use regex::Regex;

use super::{FLUX_FOLDER, Hints, METADATA, Package};

const MAX_ARCHIVE_BYTES: usize = 256 << 20;
const CHECKSUMS: &str = "checksum.md5";

/// Files whose checksums hold, with no wrapping folder.
pub struct Files(pub(super) Tree);

/// What macOS and Git leave beside the real files.
fn is_litter(path: &str) -> bool {
    path.split('/')
        .any(|part| part.starts_with("._") || ["__MACOSX", ".DS_Store", ".git"].contains(&part))
}

impl Files {
    /// A tarball, a folder, or an HTTP or HTTPS address.
    pub async fn load(source: &Path) -> Result<Self> {
        match source.to_str().filter(|text| is_url(text)) {
            Some(url) => Self::unpack(&download(url).await?),
            None if source.is_dir() => Self::checked(Tree::read_folder(source)?),
            None => {
                let size = source.metadata().context("cannot read it")?.len();
                ensure!(
                    size <= MAX_ARCHIVE_BYTES as u64,
                    "it is larger than 256 MiB; make it smaller"
                );
                Self::unpack(&std::fs::read(source).context("cannot read it")?)
            }
        }
    }

    /// Builds a folder that is being worked on, whose checksums may be out of date.
    pub fn build(folder: &Path, hints: &Hints) -> Result<(Self, Contents)> {
        let mut files = Tree::read_folder(folder)?;
        // An earlier build may have left its tarball there.
        files.retain(|path| !is_checksums(path) && (path.contains('/') || !path.ends_with(".tgz")));
        let mut files = Self::checked(files)?;
        let contents = Package::whole(&files, hints)?.contents;
        if hints.name.is_some() || hints.version.is_some() {
            files.identify(&contents.application, &contents.version)?;
        }
        if contents.format == Form::Armada {
            files.0.retain(|path| !path.starts_with(&format!("{FLUX_FOLDER}/")));
        }
        Ok((files.built()?, contents))
    }

    /// Gives metadata.yaml this name and version, and keeps its comments.
    pub(super) fn identify(&mut self, name: &str, version: &str) -> Result<()> {
        let original = String::from_utf8_lossy(self.0.get(METADATA).unwrap_or_default());
        let is_replaced = |line: &&str| {
            ["app_name:", "app_version:", "---", "..."].iter().any(|key| line.starts_with(key))
        };
        let kept: Vec<_> = original
            .trim_start_matches('\u{feff}')
            .lines()
            .filter(|line| !is_replaced(line))
            .collect();
        let mut text =
            format!("app_name: {name:?}\napp_version: {version:?}\n{}\n", kept.join("\n"));
        // One that is written as JSON cannot be edited by the line.
        if parse_document(text.as_bytes()).is_err() {
            let mut fields = super::values_of(parse_document(original.as_bytes())?)?;
            (fields["app_name"], fields["app_version"]) = (name.into(), version.into());
            text = to_yaml(&fields)?;
        }
        Ok(self.0.insert(METADATA, text)?)
    }

    pub fn unpack(archive: &[u8]) -> Result<Self> {
        Self::checked(Tree::unpack_whole(archive)?)
    }

    pub(crate) fn checked(mut files: Tree) -> Result<Self> {
        files.retain(|path| !is_litter(path));
        while let Some(folder) = wrapper(&files) {
            files = files.within(&folder);
        }
        for (list, text) in files.under("").filter(|(path, _)| is_checksums(path)) {
            verify(&files, &String::from_utf8_lossy(text)).context(list.to_owned())?;
        }
        Ok(Self(files))
    }

    /// A tarball whose bytes depend on the files alone.
    pub fn pack(&self) -> Result<Vec<u8>> {
        Ok(self.0.pack()?)
    }

    pub fn write_to(&self, folder: &Path) -> std::io::Result<()> {
        self.0.write_to(folder)
    }

    /// With each chart's folder packed, and checksums of it all.
    pub(super) fn built(self) -> Result<Self> {
        let mut files = super::chart::packed(self.0)?;
        files.retain(|path| !is_checksums(path));
        let lines = files.under("").map(|(path, content)| format!("{}  ./{path}\n", md5(content)));
        let list: String = lines.collect();
        files.insert(CHECKSUMS, list)?;
        Ok(Self(files))
    }
}

fn is_url(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://")
}

fn is_checksums(path: &str) -> bool {
    path.ends_with(".md5") && !path.contains('/')
}

fn wrapper(files: &Tree) -> Option<String> {
    let (folder, _) = files.under("").next()?.0.split_once('/')?;
    let holds_all = files.under(folder).count() == files.under("").count();
    (holds_all && ![FLUX_FOLDER, "charts"].contains(&folder)).then(|| folder.into())
}

fn md5(content: &[u8]) -> String {
    hex::encode(Md5::digest(content))
}

fn verify(files: &Tree, list: &str) -> Result<()> {
    for (index, line) in list.trim_start_matches('\u{feff}').lines().enumerate() {
        if line.trim().is_empty() || line.starts_with('#') {
            continue;
        }
        let parts = line.trim_end().split_once(' ').filter(|(sum, _)| sum.len() == 32);
        let (sum, name) =
            parts.with_context(|| format!("line {} is not what md5sum writes", index + 1))?;
        let name = name.strip_prefix([' ', '*']).unwrap_or(name);
        let path = clean_path("", name).with_context(|| format!("{name} leaves the package"))?;
        if is_litter(&path) || is_checksums(&path) {
            continue;
        }
        let content =
            files.get(&path).with_context(|| format!("it lists {path}, which is missing"))?;
        // A checkout on Windows changes the ends of lines, and nothing that matters.
        let plain = || {
            let text = str::from_utf8(content).ok()?;
            Some(md5(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").as_bytes()))
        };
        let sum = sum.to_lowercase();
        ensure!(
            md5(content) == sum || plain() == Some(sum),
            "{path} does not match its checksum; fetch the package again, or run `farside app build` if you changed it"
        );
    }
    Ok(())
}

/// Refuses a file in which a build should have filled something in.
pub(super) fn refuse_placeholders(path: &str, content: &[u8]) -> Result<()> {
    static PLACEHOLDER: LazyLock<Result<Regex, regex::Error>> =
        LazyLock::new(|| Regex::new("@[A-Z]+_[A-Z_]+@|[A-Z_]*REPLACE_[A-Z_]+"));
    // Values may hold a REPLACE_ME that is the user's to override.
    const FILLED_BY_BUILDS: [&str; 7] =
        ["VERSION", "APP", "REPO", "TAG", "DIST", "CODENAME", "IMAGE"];
    let (pattern, text) =
        (PLACEHOLDER.as_ref().map_err(Clone::clone)?, String::from_utf8_lossy(content));
    for (index, line) in text.lines().enumerate().filter(|(_, line)| line.contains('_')) {
        let code = if line.trim_start().starts_with('#') {
            ""
        } else {
            line.split(" #").next().unwrap_or(line)
        };
        let mut found = pattern.find_iter(code).map(|found| found.as_str());
        if let Some(word) = found.find(|word| {
            path == METADATA || FILLED_BY_BUILDS.iter().any(|part| word.contains(part))
        }) {
            bail!(
                "line {} holds the placeholder {word}; fill it in, as the package's build does",
                index + 1
            );
        }
    }
    Ok(())
}

/// Errors name no part of the address, which may hold a password or a signature.
pub async fn download(url: &str) -> Result<Vec<u8>> {
    let failed =
        |error: reqwest::Error| anyhow!("cannot fetch it: {}", root_cause(&error.without_url()));
    let url = reqwest::Url::parse(url).ok().filter(|url| is_url(url.as_str()));
    let url = url.context("its address must start with http:// or https://")?;
    let patience = Duration::from_secs(60);
    let mut client = reqwest::Client::builder().connect_timeout(patience).read_timeout(patience);
    if matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")) {
        client = client.no_proxy();
    }
    let mut response = client.build().map_err(failed)?.get(url).send().await.map_err(failed)?;
    ensure!(
        response.status().is_success(),
        "cannot fetch it: {}; check the address",
        response.status()
    );
    let mut archive = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        ensure!(
            archive.len() + chunk.len() <= MAX_ARCHIVE_BYTES,
            "it is larger than 256 MiB; make it smaller"
        );
        archive.extend(chunk);
    }
    Ok(archive)
}
