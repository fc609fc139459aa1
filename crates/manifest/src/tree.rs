//! A tree of plain files in memory: a Git checkout or a chart.
//!
//! A tree has no links and no path that climbs out of it, so writing one to a folder is safe.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use flate2::{Compression, read::GzDecoder, write::GzEncoder};

const MAX_BYTES: usize = 256 << 20;
const MAX_FILES: usize = 100_000;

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

    /// Reads a `.tar.gz`, leaving out links and devices.
    pub fn unpack(archive: &[u8]) -> Result<Self, TreeError> {
        let mut tree = Self::default();
        // The outer limit also covers what the tar reader buffers by itself, such as long names.
        let mut archive = tar::Archive::new(GzDecoder::new(archive).take(2 * MAX_BYTES as u64));
        for entry in archive.entries()? {
            let mut entry = entry?;
            if !entry.header().entry_type().is_file() {
                continue;
            }
            if entry.size() > MAX_BYTES.saturating_sub(tree.bytes) as u64 {
                return Err(TreeError::TooLarge);
            }
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            tree.insert(&path, content)?;
        }
        Ok(tree)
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
    use super::*;
    use proptest::prelude::*;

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
