//! A package's files, whatever they came in.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::app::{Contents, PackageFormat};
use farside_fetch::Fetcher;
use farside_manifest::{Tree, clean_path, parse_document, to_yaml};
use md5::{Digest, Md5};

use super::{FLUX_FOLDER, METADATA, Package, PackageDefaults};

const MAX_ARCHIVE_BYTES: usize = 256 << 20;
const TOO_LARGE: &str = "it is larger than 256 MiB; make it smaller";
const CHECKSUMS: &str = "checksum.md5";

/// Files whose checksums are verified, with no wrapping folder.
pub struct Files(pub(super) Tree);

/// What macOS and Git leave beside the real files.
fn is_junk(path: &str) -> bool {
    path.split('/')
        .any(|part| part.starts_with("._") || ["__MACOSX", ".DS_Store", ".git"].contains(&part))
}

impl Files {
    /// A tarball, a folder, or an HTTP or HTTPS address.
    pub async fn load(source: &Path) -> Result<Self> {
        match source.to_str().filter(|text| is_url(text)) {
            Some(url) => Self::unpack(&download(&Fetcher::default(), url).await?),
            None if source.is_dir() => Self::from_tree(Tree::read_folder(source)?),
            None => {
                let size = source.metadata().context("cannot read it")?.len();
                ensure!(size <= MAX_ARCHIVE_BYTES as u64, TOO_LARGE);
                Self::unpack(&std::fs::read(source).context("cannot read it")?)
            }
        }
    }

    /// Builds a folder that is being worked on, whose checksums may be out of date.
    pub fn build(folder: &Path, hints: &PackageDefaults) -> Result<(Self, Contents)> {
        let mut files = Tree::read_folder(folder)?;
        // An earlier build may have left its tarball there.
        files.retain(|path| !is_checksums(path) && (path.contains('/') || !path.ends_with(".tgz")));
        let mut files = Self::from_tree(files)?;
        let contents = Package::read_complete(&files, hints)?.contents;
        if hints.name.is_some() || hints.version.is_some() {
            files.set_identity(&contents.application, &contents.version)?;
        }
        if contents.format == PackageFormat::Armada {
            files.0.retain(|path| !path.starts_with(&format!("{FLUX_FOLDER}/")));
        }
        Ok((files.finish_build()?, contents))
    }

    /// Gives metadata.yaml this name and version, and keeps its comments.
    pub(super) fn set_identity(&mut self, name: &str, version: &str) -> Result<()> {
        let original = String::from_utf8_lossy(self.0.get(METADATA).unwrap_or_default());
        let is_replaced = |line: &&str| {
            ["app_name:", "app_version:", "---", "..."].iter().any(|key| line.starts_with(key))
        };
        let lines = original.trim_start_matches('\u{feff}').lines();
        let kept: Vec<_> = lines.filter(|line| !is_replaced(line)).collect();
        let mut text =
            format!("app_name: {name:?}\napp_version: {version:?}\n{}\n", kept.join("\n"));
        // One that is written as JSON cannot be edited by the line.
        if parse_document(text.as_bytes()).is_err() {
            let mut fields = super::into_values(parse_document(original.as_bytes())?)?;
            fields["app_name"] = name.into();
            fields["app_version"] = version.into();
            text = to_yaml(&fields)?;
        }
        Ok(self.0.insert(METADATA, text)?)
    }

    pub fn unpack(archive: &[u8]) -> Result<Self> {
        Self::from_tree(Tree::unpack_following_links(archive)?)
    }

    pub(crate) fn from_tree(mut files: Tree) -> Result<Self> {
        files.retain(|path| !is_junk(path));
        while let Some(folder) = wrapping_folder(&files) {
            files = files.subtree(&folder);
        }
        for (list, text) in files.under("").filter(|(path, _)| is_checksums(path)) {
            verify_checksums(&files, &String::from_utf8_lossy(text)).context(list.to_owned())?;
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
    pub(super) fn finish_build(self) -> Result<Self> {
        let mut files = super::chart::pack_charts(self.0)?;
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

fn wrapping_folder(files: &Tree) -> Option<String> {
    let (folder, _) = files.under("").next()?.0.split_once('/')?;
    let holds_all = files.under(folder).count() == files.under("").count();
    (holds_all && ![FLUX_FOLDER, "charts"].contains(&folder)).then(|| folder.into())
}

fn md5(content: &[u8]) -> String {
    hex::encode(Md5::digest(content))
}

fn verify_checksums(files: &Tree, list: &str) -> Result<()> {
    for (index, line) in list.trim_start_matches('\u{feff}').lines().enumerate() {
        if line.trim().is_empty() || line.starts_with('#') {
            continue;
        }
        let parts = line.trim_end().split_once(' ').filter(|(sum, _)| sum.len() == 32);
        let (sum, name) =
            parts.with_context(|| format!("line {} is not what md5sum writes", index + 1))?;
        let name = name.strip_prefix([' ', '*']).unwrap_or(name);
        let path = clean_path("", name).with_context(|| format!("{name} leaves the package"))?;
        if is_junk(&path) || is_checksums(&path) {
            continue;
        }
        let content =
            files.get(&path).with_context(|| format!("it lists {path}, which is missing"))?;
        // A checkout on Windows changes the ends of lines, and nothing that matters.
        let normalized_sum = || {
            let text = str::from_utf8(content).ok()?;
            Some(md5(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").as_bytes()))
        };
        let sum = sum.to_lowercase();
        ensure!(
            md5(content) == sum || normalized_sum() == Some(sum),
            "{path} does not match its checksum; fetch the package again, or run `farside app build` if you changed it"
        );
    }
    Ok(())
}

pub async fn download(fetcher: &Fetcher, url: &str) -> Result<Vec<u8>> {
    let response = fetcher.open(url).await?;
    let mut response = response.context("cannot fetch it: 404 Not Found; check the address")?;
    let mut archive = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        ensure!(archive.len() + chunk.len() <= MAX_ARCHIVE_BYTES, TOO_LARGE);
        archive.extend(chunk);
    }
    Ok(archive)
}
