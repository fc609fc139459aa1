//! A tree of plain files in memory: a Git checkout or a chart.
//!
//! A tree has no links and no path that climbs out of it, so writing one to a folder is safe.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

const MAX_BYTES: usize = 256 << 20;
const MAX_FILES: usize = 100_000;
const MAX_LINKS_FOLLOWED: usize = 8;

/// Each link, and where it leads unless that is outside.
type Links = BTreeMap<String, Option<String>>;

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Tree {
    files: BTreeMap<String, Vec<u8>>,
    bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error("the path {0:?} leaves the archive")]
    Escapes(String),
    #[error("unpacks to more than 256 MiB or 100,000 files; make it smaller")]
    TooLarge,
    #[error("not a readable .tar.gz archive: {0}")]
    Unreadable(#[from] io::Error),
    #[error("the link {0:?} does not lead to a file in the archive; put a copy in its place")]
    Link(String),
    #[error("cannot read {0:?}: {1}")]
    File(String, io::Error),
}

/// `path` as seen from the folder `base`, with no `.` or `..`; `None` if it leaves the root.
pub fn clean_path(base: &str, path: &str) -> Option<String> {
    if path.starts_with('/') || path.contains('\0') {
        return None;
    }
    let mut parts = Vec::new();
    for part in base.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()?),
            name => parts.push(name),
        }
    }
    Some(parts.join("/"))
}

impl Tree {
    pub fn insert(&mut self, path: &str, content: impl Into<Vec<u8>>) -> Result<(), TreeError> {
        let clean = clean_path("", path).filter(|clean| !clean.is_empty());
        let clean = clean.ok_or_else(|| TreeError::Escapes(path.into()))?;
        let content = content.into();
        self.bytes += content.len() + clean.len();
        if self.bytes > MAX_BYTES || self.files.len() >= MAX_FILES {
            return Err(TreeError::TooLarge);
        }
        self.files.insert(clean, content);
        Ok(())
    }

    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.files.retain(|path, _| keeps(path));
    }

    pub fn get(&self, path: &str) -> Option<&[u8]> {
        self.files.get(path).map(Vec::as_slice)
    }

    /// The files at any depth below `folder`, by path. The root is `""`.
    pub fn under<'a>(
        &'a self,
        folder: &str,
    ) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        self.files
            .range(prefix.clone()..)
            .take_while(move |(path, _)| path.starts_with(&prefix))
            .map(|(path, content)| (path.as_str(), content.as_slice()))
    }

    pub fn is_folder(&self, path: &str) -> bool {
        self.under(path).next().is_some()
    }

    pub fn size(&self) -> usize {
        self.bytes
    }

    /// The files of one folder, with that as their root.
    pub fn subtree(&self, folder: &str) -> Self {
        let inner = |(path, content): (&str, &[u8])| {
            (path[folder.len()..].trim_start_matches('/').to_owned(), content.to_vec())
        };
        let files: BTreeMap<_, _> = self.under(folder).map(inner).collect();
        Self { bytes: files.iter().map(|(path, content)| path.len() + content.len()).sum(), files }
    }

    /// Copies another tree into `folder`.
    pub fn insert_tree(&mut self, folder: &str, other: &Self) -> Result<(), TreeError> {
        let mut files = other.under("");
        files.try_for_each(|(path, content)| self.insert(&format!("./{folder}/{path}"), content))
    }

    /// Reads a `.tar.gz`, leaving out links and devices.
    pub fn unpack(archive: &[u8]) -> Result<Self, TreeError> {
        Ok(Self::files_and_links(archive)?.0)
    }

    /// The same, but a link becomes a copy of what it leads to, which must be in the archive.
    pub fn unpack_following_links(archive: &[u8]) -> Result<Self, TreeError> {
        let (tree, links) = Self::files_and_links(archive)?;
        tree.with_copies(links)
    }

    /// Reads a folder as `unpack_following_links` would its archive, less any `.git`.
    pub fn read_folder(root: &Path) -> Result<Self, TreeError> {
        let mut tree = Self::default();
        let mut links = Links::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            let unreadable = |path: &str, error| {
                TreeError::File(if path.is_empty() { "." } else { path }.into(), error)
            };
            let entries = std::fs::read_dir(root.join(&folder));
            for entry in entries.map_err(|e| unreadable(&folder, e))? {
                let entry = entry.map_err(|e| unreadable(&folder, e))?;
                let path = format!("{folder}{}", entry.file_name().to_string_lossy());
                let about = entry.metadata().map_err(|e| unreadable(&path, e))?;
                if about.is_symlink() {
                    let target = entry.path().read_link().map_err(|e| unreadable(&path, e))?;
                    links.insert(path, clean_path(&folder, &target.to_string_lossy()));
                } else if about.is_dir() && entry.file_name() != ".git" {
                    folders.push(path + "/");
                } else if about.len() > MAX_BYTES as u64 {
                    return Err(TreeError::TooLarge);
                } else if about.is_file() {
                    let content = std::fs::read(entry.path()).map_err(|e| unreadable(&path, e))?;
                    tree.insert(&path, content)?;
                }
            }
        }
        tree.with_copies(links)
    }

    fn with_copies(mut self, links: Links) -> Result<Self, TreeError> {
        for (path, target) in &links {
            let chain =
                std::iter::successors(target.as_ref(), |target| links.get(*target)?.as_ref());
            match chain.take(MAX_LINKS_FOLLOWED).last() {
                Some(file) if let Some(content) = self.get(file) => {
                    self.insert(path, content.to_vec())?
                }
                Some(folder) if self.is_folder(folder) => {
                    self.insert_tree(path, &self.subtree(folder))?
                }
                _ => return Err(TreeError::Link(path.clone())),
            }
        }
        Ok(self)
    }

    fn files_and_links(archive: &[u8]) -> Result<(Self, Links), TreeError> {
        let mut tree = Self::default();
        let mut links = Links::new();
        // The outer limit also covers what the tar reader buffers by itself, such as long names.
        let mut archive = tar::Archive::new(GzDecoder::new(archive).take(2 * MAX_BYTES as u64));
        for entry in archive.entries()? {
            let mut entry = entry?;
            let kind = entry.header().entry_type();
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let clean = clean_path("", &path).ok_or_else(|| TreeError::Escapes(path.clone()))?;
            let is_link = kind.is_symlink() || kind.is_hard_link();
            if is_link && let Some(target) = entry.link_name_bytes() {
                let parent = clean.rsplit_once('/').filter(|_| kind.is_symlink());
                let folder = parent.map_or("", |(folder, _)| folder);
                links.insert(clean.clone(), clean_path(folder, &String::from_utf8_lossy(&target)));
            }
            if links.len() > MAX_FILES {
                return Err(TreeError::TooLarge);
            }
            if !kind.is_file() {
                continue;
            }
            if entry.size() > MAX_BYTES.saturating_sub(tree.bytes) as u64 {
                return Err(TreeError::TooLarge);
            }
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            tree.insert(&path, content)?;
        }
        Ok((tree, links))
    }

    /// A `.tar.gz` whose bytes depend on the files alone.
    pub fn pack(&self) -> io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for (path, content) in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, path, content.as_slice())?;
        }
        archive.into_inner()?.finish()
    }

    pub fn write_to(&self, folder: &Path) -> io::Result<()> {
        for (path, content) in &self.files {
            let path = folder.join(path);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::fs::write(path, content)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn archive_with(name: &str, kind: tar::EntryType, size: u64) -> Vec<u8> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        archive.append(&header, io::empty()).unwrap();
        archive.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn unpacking_refuses_what_is_unsafe() {
        let unpack = |name, kind, size| Tree::unpack(&archive_with(name, kind, size));
        let file = tar::EntryType::Regular;
        assert!(matches!(unpack("../x", file, 0), Err(TreeError::Escapes(_))));
        assert!(matches!(unpack("/etc/x", file, 0), Err(TreeError::Escapes(_))));
        assert!(matches!(unpack("big", file, 1 << 30), Err(TreeError::TooLarge)));
        assert_eq!(unpack("link", tar::EntryType::Symlink, 0).unwrap(), Tree::default());
        assert!(matches!(Tree::unpack(b"<html>"), Err(TreeError::Unreadable(_))));
    }

    proptest! {
        #[test]
        fn a_tree_survives_packing(files in prop::collection::btree_map("[a-c]{1,60}(/[a-c]{1,60}){0,2}", any::<Vec<u8>>(), 0..4)) {
            let mut tree = Tree::default();
            for (path, content) in files {
                tree.insert(&path, content).unwrap();
            }
            prop_assert_eq!(Tree::unpack(&tree.pack().unwrap()).unwrap(), tree);
        }

        #[test]
        fn a_clean_path_never_climbs(path in "(\\.\\.|\\.|a|/){0,8}") {
            if let Some(clean) = clean_path("base", &path) {
                prop_assert!(!clean.starts_with('/') && clean.split('/').all(|part| part != ".."));
            }
        }
    }
}
