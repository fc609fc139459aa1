//! Releases' files or packages, as `v1/sha256/<hex>` under one folder. A blob that is in place is
//! whole and was checked; one that is arriving is `<hex>.partial`, and can be resumed.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use farside_api::Digest;

#[derive(Debug, Clone)]
pub struct Blobs(PathBuf);

/// A blob on its way in.
pub struct Incoming {
    file: File,
    received: u64,
    digest: Digest,
    place: PathBuf,
}

/// A file's digest and size.
pub fn digest_of(file: &Path) -> io::Result<(Digest, u64)> {
    let mut source = File::open(file)?;
    let (mut hash, mut size, mut buffer) = (Context::new(&SHA256), 0, vec![0; 1 << 16]);
    while let length @ 1.. = source.read(&mut buffer)? {
        hash.update(&buffer[..length]);
        size += length as u64;
    }
    Ok((Digest::from_hash(hash.finish()), size))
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

    /// Those that are whole.
    pub(crate) fn all(&self) -> Vec<Digest> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter_map(|own| format!("sha256:{}", own.file_name().display()).try_into().ok())
            .collect()
    }

    /// Takes in a local file, with no copy where the file system allows.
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
        blob.start_over()?;
        blob.write(content)?;
        blob.finish()
    }

    /// Removes each blob, whole or not, that `keeps` does not, given its digest and age.
    pub fn retain(&self, keeps: impl Fn(&Digest, std::time::Duration) -> bool) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let (path, age) = (
                entry.path(),
                entry.metadata().and_then(|about| about.modified()).map(|time| time.elapsed()),
            );
            let digest = Digest::try_from(format!(
                "sha256:{}",
                path.file_stem().unwrap_or_default().display()
            ));
            if let (Ok(digest), Ok(age)) = (digest, age)
                && !keeps(&digest, age.unwrap_or_default())
            {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// Goes on from where an earlier try stopped.
    pub fn receive(&self, digest: &Digest) -> io::Result<Incoming> {
        fs::create_dir_all(&self.0)?;
        let (place, mut options) = (self.path(digest), File::options());
        let file = options
            .read(true)
            .append(true)
            .create(true)
            .mode(0o755)
            .open(place.with_extension("partial"))?;
        file.try_lock().map_err(|_| io::Error::other("another transfer of it is under way"))?;
        Ok(Incoming { received: file.metadata()?.len(), file, digest: digest.clone(), place })
    }
}

impl Incoming {
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn start_over(&mut self) -> io::Result<()> {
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
        let partial = self.place.with_extension("partial");
        let (found, _) = digest_of(&partial)?;
        if found != self.digest {
            fs::remove_file(partial)?;
            let message =
                format!("its digest is {found}, not {}; it is damaged or was altered", self.digest);
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        self.file.sync_all()?;
        fs::rename(partial, self.place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_resumes_and_is_in_place_only_if_it_is_right() {
        let folder = tempfile::tempdir().unwrap();
        let (blobs, digest) = (
            Blobs::at(folder.path()),
            Digest::from_hash(aws_lc_rs::digest::digest(&SHA256, b"whole")),
        );
        for (rest, is_right) in [(b"ng", false), (b"le", true)] {
            blobs.receive(&digest).unwrap().write(b"who").unwrap();
            let mut resumed = blobs.receive(&digest).unwrap();
            assert!(resumed.received() == 3 && blobs.receive(&digest).is_err());
            resumed.write(rest).unwrap();
            assert_eq!((resumed.finish().is_ok(), blobs.has(&digest)), (is_right, is_right));
        }
    }
}
