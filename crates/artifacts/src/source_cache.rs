//! Fetched sources and charts, as `v1/<owner's uid>/<SHA-256>` under one folder.
//!
//! A folder for each owner keeps tenants apart and makes clearing up simple. Everything here can
//! be fetched again.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use farside_api::sha256_hex;

/// The newest blob, and the one that a reader may still be about to open.
const KEPT_PER_OWNER: usize = 2;

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Blob {
    /// `sha256:<hex>`.
    pub digest: String,
    /// Relative to the store.
    pub path: String,
}

impl Store {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let root = folder.join("v1");
        std::fs::create_dir_all(&root)?;
        Ok(Self { root })
    }

    fn folder(&self, owner: &str) -> io::Result<PathBuf> {
        Ok(self.root.join(checked_name(owner)?))
    }

    fn file(&self, owner: &str, digest: &str) -> io::Result<PathBuf> {
        Ok(self.folder(owner)?.join(checked_name(digest.trim_start_matches("sha256:"))?))
    }

    pub fn put(&self, owner: &str, bytes: &[u8]) -> io::Result<Blob> {
        let folder = self.folder(owner)?;
        let hex = sha256_hex(bytes);
        std::fs::create_dir_all(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(bytes)?;
        // The kernel's own stamp is too coarse to order two quick writes.
        file.as_file().set_modified(SystemTime::now())?;
        file.persist(folder.join(&hex))?;

        let mut blobs = Vec::new();
        for entry in std::fs::read_dir(&folder)? {
            let entry = entry?;
            blobs.push((entry.metadata()?.modified()?, entry.path()));
        }
        blobs.sort();
        let beyond_limit = blobs.iter().rev().skip(KEPT_PER_OWNER);
        for (_, old) in beyond_limit.filter(|(_, path)| !path.ends_with(&hex)) {
            std::fs::remove_file(old)?;
        }
        Ok(Blob { digest: format!("sha256:{hex}"), path: format!("{owner}/{hex}") })
    }

    /// `None` if the blob is missing or damaged. A damaged one is dropped, to be fetched again.
    pub fn get(&self, owner: &str, digest: &str) -> Option<Vec<u8>> {
        let file = self.file(owner, digest).ok()?;
        let bytes = std::fs::read(&file).ok()?;
        if !file.ends_with(sha256_hex(&bytes)) {
            let _ = std::fs::remove_file(file);
            return None;
        }
        Some(bytes)
    }

    pub fn has(&self, owner: &str, digest: &str) -> bool {
        self.file(owner, digest).is_ok_and(|file| file.is_file())
    }

    pub fn forget(&self, owner: &str) {
        let _ = self.folder(owner).and_then(std::fs::remove_dir_all);
    }
}

fn checked_name(name: &str) -> io::Result<&str> {
    let is_safe = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let invalid = || io::Error::other(format!("{name:?} is not a name in the store"));
    is_safe.then_some(name).ok_or_else(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_each_owners_last_two_blobs_to_that_owner() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let blobs = [b"1", b"2", b"3"].map(|bytes| store.put("a", bytes).unwrap().digest);
        assert_eq!(blobs.each_ref().map(|digest| store.has("a", digest)), [false, true, true]);
        assert_eq!(store.get("a", &blobs[2]).unwrap(), b"3");
        assert_eq!(store.get("b", &blobs[2]), None);
        assert_eq!(store.get("b", &format!("../a/{}", sha256_hex(b"3"))), None);
    }

    #[test]
    fn a_damaged_blob_is_not_served() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let blob = store.put("a", b"whole").unwrap();
        std::fs::write(folder.path().join("v1").join(&blob.path), b"who").unwrap();
        assert_eq!(store.get("a", &blob.digest), None);
        assert!(!store.has("a", &blob.digest));
    }
}
