//! A tar file of one description and the blobs that it names.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use farside_api::Digest;

use crate::blobs::digest_from_hex;
use crate::{Blobs, is_newer_format};

/// The layout of such a file.
pub struct BlobArchive {
    /// The name of the description's entry.
    pub description: &'static str,
    pub blob_prefix: &'static str,
    pub max_description_mib: u64,
}

impl BlobArchive {
    pub fn write<'a>(
        &self,
        out: &Path,
        description: &[u8],
        blobs: &Blobs,
        digests: impl IntoIterator<Item = &'a Digest>,
    ) -> Result<()> {
        let write = || {
            let file =
                tempfile::NamedTempFile::new_in(std::path::absolute(out)?.parent().unwrap_or(out))?;
            let mut archive = tar::Builder::new(file);
            let mut header = tar::Header::new_gnu();
            header.set_size(description.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, self.description, description)?;
            for digest in digests {
                let name = format!("{}{}", self.blob_prefix, digest.hex());
                let added = archive.append_path_with_name(blobs.path(digest), name);
                added.with_context(|| format!("the file {digest}"))?;
            }
            let file = archive.into_inner()?;
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist(out).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", out.display()))
    }

    /// Returns the description. No path in the archive is used as one: each blob is known by its
    /// name, and checked against it.
    pub fn unpack(&self, file: &Path, to: &Blobs) -> Result<Vec<u8>> {
        let mut archive = tar::Archive::new(std::fs::File::open(file)?);
        let mut description = Vec::new();
        for entry in archive.entries()? {
            let mut entry = entry.ok().context("it is not a whole, uncompressed tar file")?;
            let name =
                String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
            if name == self.description {
                entry.take(self.max_description_mib << 20).read_to_end(&mut description)?;
            } else if is_newer_format(&name, self.description) {
                bail!("it holds {name}, so a later Farside wrote it; open it with that one");
            } else if let Some(digest) =
                name.strip_prefix(self.blob_prefix).and_then(digest_from_hex)
            {
                let mut blob = to.receive(&digest)?;
                let mut buffer = vec![0; 1 << 20];
                blob.truncate()?;
                while let length @ 1.. = entry.read(&mut buffer)? {
                    blob.write(&buffer[..length])?;
                }
                blob.finish()?;
            }
        }
        ensure!(!description.is_empty(), "it holds no {}", self.description);
        Ok(description)
    }
}
