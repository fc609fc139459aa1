//! Makes a panic in a spawned task, or in a program under test, fail a test.

use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::{fs, panic, thread};

/// Tokio catches these, and nobody may ever ask for the task's result.
static TASK_PANICS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Fails the test when dropped, if a task of this process has panicked or a log shows a panic.
pub struct PanicGuard {
    folder: Option<PathBuf>,
    /// What each log held at the start belongs to earlier tests.
    sizes: Vec<(PathBuf, u64)>,
}

impl PanicGuard {
    /// Watches this process's tasks, and the `.log` files below `folder`.
    pub fn new(folder: Option<&Path>) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let default = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                if let (Some(_), Ok(mut panics)) = (tokio::task::try_id(), TASK_PANICS.lock()) {
                    panics.push(format!("a task {info}"));
                }
                default(info);
            }));
        });
        Self { folder: folder.map(PathBuf::from), sizes: folder.map(logs).unwrap_or_default() }
    }

    fn take_panics(&self) -> Vec<String> {
        let mut panics = TASK_PANICS.lock().map(|mut all| all.split_off(0)).unwrap_or_default();
        for (path, size) in self.folder.as_deref().map(logs).unwrap_or_default() {
            let earlier = self.sizes.iter().find(|(other, old)| *other == path && *old <= size);
            let start = SeekFrom::Start(earlier.map_or(0, |(_, old)| *old));
            let mut added = Vec::new();
            let _ = fs::File::open(&path)
                .and_then(|mut log| log.seek(start).and_then(|_| log.read_to_end(&mut added)));
            let added = String::from_utf8_lossy(&added);
            if let Some(at) = added.find(" panicked at ") {
                let lines: Vec<_> = added[at..].lines().take(2).collect();
                panics.push(format!("{}:{}", path.display(), lines.join(" ")));
            }
        }
        panics
    }
}

impl Drop for PanicGuard {
    fn drop(&mut self) {
        let panics = self.take_panics();
        assert!(panics.is_empty() || thread::panicking(), "{}", panics.join("\n"));
    }
}

/// Each log and its size. The folders of images and programs are large, and hold none.
fn logs(folder: &Path) -> Vec<(PathBuf, u64)> {
    let mut found = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let path = entry.path();
        match entry.metadata() {
            Ok(metadata)
                if metadata.is_dir()
                    && !path.ends_with("containerd")
                    && !path.ends_with("blobs") =>
            {
                found.extend(logs(&path))
            }
            Ok(metadata) if metadata.is_file() && path.extension() == Some("log".as_ref()) => {
                found.push((path, metadata.len()))
            }
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_in_a_task_or_a_log_is_found_and_an_earlier_one_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let line = "thread 'main' panicked at hub.rs:1:\nboom\n";
        fs::write(folder.path().join("old.log"), line).unwrap();
        let guard = PanicGuard::new(Some(folder.path()));
        assert_eq!(guard.take_panics(), [""; 0]);

        tokio::spawn(async { panic!("in a task") }).await.unwrap_err();
        assert!(matches!(&guard.take_panics()[..], [only] if only.ends_with("in a task")));

        fs::write(folder.path().join("hub.log"), line).unwrap();
        let failure = panic::catch_unwind(|| drop(guard)).unwrap_err();
        assert!(failure.downcast_ref::<String>().unwrap().ends_with("hub.rs:1: boom"));
    }
}
