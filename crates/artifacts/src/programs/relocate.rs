//! A conda package's programs name a placeholder for where their libraries are.
//!
//! `LD_LIBRARY_PATH` is not enough for runc, which starts itself again with no environment.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rattler_conda_types::package::{FileMode, PackageFile, PathsJson};

/// Relocated programs look for libraries in `lib` below this, before the machine's own.
pub const RUNTIME_PREFIX: &str = "/run/farside";

pub(super) fn relocate(package: &Path) -> Result<()> {
    for entry in PathsJson::from_package_directory(package)?.paths {
        if let Some(prefix) =
            entry.prefix_placeholder.filter(|prefix| prefix.file_mode == FileMode::Binary)
            && entry.relative_path.starts_with("bin")
        {
            let file = package.join(entry.relative_path);
            let mut program = fs::read(&file)?;
            replace_prefix(&mut program, &prefix.placeholder)
                .context("its placeholder is too short")?;
            fs::write(file, program)?;
        }
    }
    Ok(())
}

/// Each C string keeps its length, padded with zeros, so that nothing after it moves.
fn replace_prefix(program: &mut [u8], placeholder: &str) -> Option<()> {
    placeholder.len().checked_sub(RUNTIME_PREFIX.len())?;
    for text in program.split_mut(|byte| *byte == 0).filter(|text| text.len() >= placeholder.len())
    {
        if let Ok(old) = str::from_utf8(text) {
            let mut new = old.replace(placeholder, RUNTIME_PREFIX).into_bytes();
            new.resize(text.len(), 0);
            text.copy_from_slice(&new);
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn nothing_else_moves() {
        let mut program = *b"a\0/a/long/placeholder/lib\0b";
        super::replace_prefix(&mut program, "/a/long/placeholder").unwrap();
        assert_eq!(&program, b"a\0/run/farside/lib\0\0\0\0\0\0\0\0b");
    }
}
