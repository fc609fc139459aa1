//! Releases' files or packages, as `v1/sha256/<hex>` under one folder. A blob with that name is
//! complete and verified; one that is being written is `<hex>.partial`, and can be resumed.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use farside_api::Digest;

#[derive(Debug, Clone)]
pub struct Blobs(PathBuf);

/// A blob that is being written.
pub struct BlobWriter {
    file: File,
    received: u64,
    digest: Digest,
    path: PathBuf,
}

/// Turns NotFound into `None`: a blob that is missing is not the same as a store that does not answer.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A file's digest and size.
pub fn digest_of(file: &Path) -> io::Result<(Digest, u64)> {
    let mut source = File::open(file)?;
    let mut hash = Context::new(&SHA256);
    let mut size = 0;
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = source.read(&mut buffer)? {
        hash.update(&buffer[..length]);
        size += length as u64;
    }
    Ok((Digest::from_hash(hash.finish()), size))
}

/// The digest that a blob's file name stands for.
pub(crate) fn digest_from_hex(hex: &str) -> Option<Digest> {
    format!("sha256:{hex}").try_into().ok()
}

impl Blobs {
    pub fn at(folder: &Path) -> Self {
        Self(folder.join("v1/sha256"))
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.0.join(digest.hex())
    }

    pub fn has(&self, digest: &Digest) -> bool {
        self.path(digest).is_file()
    }

    /// The complete blobs.
    pub(crate) fn digests(&self) -> Vec<Digest> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| digest_from_hex(entry.file_name().to_str()?)).collect()
    }

    /// Adds a local file, with no copy where the file system allows.
    pub fn add(&self, file: &Path) -> io::Result<(Digest, u64)> {
        let (digest, size) = digest_of(file)?;
        fs::create_dir_all(&self.0)?;
        if !self.has(&digest) && fs::hard_link(file.canonicalize()?, self.path(&digest)).is_err() {
            let mut copy = tempfile::NamedTempFile::new_in(&self.0)?;
            io::copy(&mut File::open(file)?, &mut copy)?;
            copy.persist(self.path(&digest))?;
        }
        Ok((digest, size))
    }

    pub fn put(&self, digest: &Digest, content: &[u8]) -> io::Result<()> {
        let mut blob = self.receive(digest)?;
        blob.truncate()?;
        blob.write(content)?;
        blob.finish()
    }

    /// Removes each blob, complete or not, for whose digest and age `keep` is false.
    pub fn retain(&self, keep: impl Fn(&Digest, std::time::Duration) -> bool) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let path = entry.path();
            if let Some(digest) = path.file_stem().and_then(|hex| digest_from_hex(hex.to_str()?))
                && let Ok(modified) = entry.metadata().and_then(|metadata| metadata.modified())
                && !keep(&digest, modified.elapsed().unwrap_or_default())
            {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// Opens a blob for writing. It resumes where an earlier attempt stopped.
    pub fn receive(&self, digest: &Digest) -> io::Result<BlobWriter> {
        fs::create_dir_all(&self.0)?;
        let path = self.path(digest);
        let mut options = File::options();
        options.read(true).append(true).create(true).mode(0o755);
        let file = options.open(path.with_extension("partial"))?;
        file.try_lock().map_err(|_| io::Error::other("another transfer of it is under way"))?;
        Ok(BlobWriter { received: file.metadata()?.len(), file, digest: digest.clone(), path })
    }
}

impl BlobWriter {
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn truncate(&mut self) -> io::Result<()> {
        self.received = 0;
        self.file.set_len(0)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.received += bytes.len() as u64;
        Ok(())
    }

    /// Fails with `InvalidData`, and drops what arrived, if it is not what its digest says.
    pub fn finish(self) -> io::Result<()> {
        let partial = self.path.with_extension("partial");
        let (found, _) = digest_of(&partial)?;
        if found != self.digest {
            fs::remove_file(partial)?;
            let message =
                format!("its digest is {found}, not {}; it is damaged or was altered", self.digest);
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        self.file.sync_all()?;
        fs::rename(partial, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_resumes_and_is_stored_only_if_its_digest_matches() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::at(folder.path());
        let digest = Digest::from_hash(aws_lc_rs::digest::digest(&SHA256, b"whole"));
        for (rest, is_valid) in [(b"ng", false), (b"le", true)] {
            blobs.receive(&digest).unwrap().write(b"who").unwrap();
            let mut resumed = blobs.receive(&digest).unwrap();
            assert!(resumed.received() == 3 && blobs.receive(&digest).is_err());
            resumed.write(rest).unwrap();
            assert_eq!((resumed.finish().is_ok(), blobs.has(&digest)), (is_valid, is_valid));
        }
    }
}
