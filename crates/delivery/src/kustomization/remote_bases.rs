//! kustomize never fetches. Each remote base is copied beside the kustomization that names it, and
//! is then checked like the rest of the source.

use std::collections::BTreeMap;
use std::path::Path;

use farside_api::{Error, Result, permanent, sha256_hex};
use farside_fetch::{Fetcher, RemoteBase, RemoteContent};
use farside_manifest::Tree;

const COPY_PREFIX: &str = ".remote-base-";
const MAX_REMOTE_BASES: usize = 100;

/// By the place of each copy, the folder in it that is meant.
#[derive(Default)]
pub(super) struct RemoteBases(BTreeMap<String, String>);

pub(super) fn copy_name(target: &str) -> String {
    format!("{COPY_PREFIX}{}", &sha256_hex(target.as_bytes())[..12])
}

/// The innermost copy that a path lies in, with a slash at its end. Empty if there is none.
pub(super) fn repository_of(path: &str) -> &str {
    let end = path.rfind(COPY_PREFIX).and_then(|start| Some(start + path[start..].find('/')? + 1));
    &path[..end.unwrap_or(0)]
}

impl RemoteBases {
    pub fn folder_at(&self, place: &str) -> Option<&str> {
        self.0.get(place).map(String::as_str)
    }

    pub async fn fetch(
        &mut self,
        missing: BTreeMap<String, RemoteBase>,
        source: &mut Tree,
        fetcher: Option<&Fetcher>,
        scratch: &Path,
    ) -> Result<()> {
        let fetcher = fetcher.ok_or(permanent!(
            "a package must be whole, and a kustomization names a remote address; copy its files in"
        ))?;
        if self.0.len() + missing.len() > MAX_REMOTE_BASES {
            return Err(permanent!(
                "it has more than {MAX_REMOTE_BASES} remote bases; look for a cycle"
            ));
        }
        for (place, base) in missing {
            let content = base.fetch(fetcher, scratch).await;
            let (inserted, folder) =
                match content.map_err(|error| error.context("a remote base"))? {
                    RemoteContent::File(file) => (source.insert(&place, file), String::new()),
                    RemoteContent::Repository(files, folder) => {
                        (source.insert_tree(&place, &files), folder)
                    }
                };
            inserted.map_err(Error::permanent)?;
            self.0.insert(place, folder);
        }
        Ok(())
    }
}
