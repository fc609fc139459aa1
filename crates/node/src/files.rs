//! Writing a node's state.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Replaces a file whole or not at all, readable by its owner alone, and returns its path.
pub fn write_private(path: PathBuf, content: impl AsRef<[u8]>) -> Result<PathBuf> {
    let is_private =
        |file: std::fs::Metadata| std::os::unix::fs::MetadataExt::mode(&file) & 0o077 == 0;
    if std::fs::read(&path).is_ok_and(|old| old == content.as_ref())
        && path.metadata().is_ok_and(is_private)
    {
        return Ok(path);
    }
    let write = || {
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&path).map_err(|failed| failed.error)?;
        // The rename must outlast a power cut too.
        std::fs::File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
