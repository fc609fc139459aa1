//! A file or a Git folder that a kustomization names by its URL. It is fetched as a source with no
//! Secret would be, so it reaches nothing that its tenant could not.

use std::path::Path;

use farside_api::flux::GitProvider;
use farside_api::{Error, Result, permanent};
use farside_manifest::{Tree, clean_path, objects_in};
use gix_hash::ObjectId;
use url::Url;

use crate::{Fetcher, GitClient, GitSelector, http_url, local};

/// kustomize ignores no file.
const KEEP_ALL: &str = "!*";

#[derive(Debug, PartialEq)]
pub struct RemoteBase {
    /// Its address, unless that can only be a repository's.
    file: Option<Url>,
    repository: Url,
    reference: String,
    folder: String,
}

#[derive(Clone)]
pub enum RemoteContent {
    File(Vec<u8>),
    /// All of a repository, and the folder in it that is meant.
    Repository(Tree, String),
}

impl RemoteBase {
    pub fn is_remote(target: &str) -> bool {
        let has_prefix = |prefix| target.to_lowercase().starts_with(prefix);
        target.contains("://")
            || ["http:", "https:", "git@", "git::", "github.com"].into_iter().any(has_prefix)
    }

    /// Errors never quote the address, which may hold a token.
    pub fn parse(target: &str) -> Result<Self> {
        let address = target.strip_prefix("git::").unwrap_or(target);
        let address = match address.strip_prefix("github.com") {
            Some(path) => format!("https://github.com/{}", path.trim_start_matches([':', '/'])),
            None => address.into(),
        };
        let advice = "give it a GitRepository of its own";
        let url = Url::parse(&address).ok().filter(|url| url.username().is_empty());
        let url = url.and_then(|url| http_url(url.as_str()).ok());
        let url =
            url.ok_or(permanent!("a remote base must be public, on HTTP or HTTPS; {advice}"))?;
        let parameter =
            |name| url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value);
        let reference = parameter("ref").or(parameter("version"));
        let path = url.path();
        let end_of_segments =
            |count| path.match_indices('/').nth(count).map_or(path.len(), |(at, _)| at);
        let azure = path.split('/').position(|segment| segment == "_git");
        let marked =
            (azure.map(|at| end_of_segments(at + 1)))
                .or(path.find("//"))
                .or(format!("{path}/").find(".git/").map(|at| at + ".git".len()));
        let (repository_path, folder) = path.split_at(marked.unwrap_or(end_of_segments(2)));
        let mut repository = url.clone();
        repository.set_path(repository_path);
        repository.set_query(None);
        let folder = percent_encoding::percent_decode_str(folder).decode_utf8_lossy();
        let folder = clean_path("", folder.trim_start_matches('/'));
        let may_be_file = address == target && marked.is_none();
        Ok(Self {
            folder: folder.ok_or(permanent!("a remote base's folder is outside its repository"))?,
            reference: reference.map_or("HEAD".into(), Into::into),
            repository,
            file: may_be_file.then(|| url.clone()),
        })
    }

    /// As in kustomize, it is a file if manifests are served at its address, and else a repository.
    pub async fn fetch(&self, fetcher: &Fetcher, scratch: &Path) -> Result<RemoteContent> {
        if let Some(url) = &self.file {
            let file = fetcher.file(url.as_str(), None).await;
            let has_file_name =
                [".yaml", ".yml", ".json"].iter().any(|end| url.path().ends_with(end));
            if has_file_name || file.as_ref().is_ok_and(|file| objects_in("", file).is_ok()) {
                return file.map(RemoteContent::File);
            }
        }
        let selector = match ObjectId::from_hex(self.reference.as_bytes()) {
            Ok(id) => GitSelector::Commit { id, branch: None },
            Err(_) => GitSelector::ShortName(&self.reference),
        };
        let secrets = None.into();
        let client =
            GitClient::new(fetcher, &self.repository, GitProvider::Generic, &secrets, scratch)?;
        let fetched =
            client.fetch(&selector, Some(KEEP_ALL.into()), None).await.map_err(Error::from)?;
        let files = local::unpack(fetched.content.unwrap_or_default()).await?;
        Ok(RemoteContent::Repository(files, self.folder.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_split_as_kustomize_splits_it() {
        for (target, expected) in [
            ("github.com/a/b/c/d?ref=v1", "https://github.com/a/b c/d v1 false"),
            ("https://git.example/a/b/c?version=v1&timeout=9", "https://git.example/a/b c v1 true"),
            ("https://git.example/a/b", "https://git.example/a/b  HEAD true"),
            ("https://git.example/a/b/c//d/?ref=x/y", "https://git.example/a/b/c d x/y false"),
            ("git::http://git.example/a.git/b", "http://git.example/a.git b HEAD false"),
            ("https://git.example/a/b/_git/c/d", "https://git.example/a/b/_git/c d HEAD false"),
            (
                "https://a.example/a/a.github.io/b.yaml",
                "https://a.example/a/a.github.io b.yaml HEAD true",
            ),
        ] {
            let RemoteBase { file, repository, reference, folder } =
                RemoteBase::parse(target).unwrap();
            assert_eq!(format!("{repository} {folder} {reference} {}", file.is_some()), expected);
        }
    }

    #[test]
    fn only_public_http_is_allowed_and_no_error_quotes_the_address() {
        for target in [
            "file:///hunter2",
            "ssh://git@a.example/hunter2",
            "git@a.example:hunter2/b",
            "https://me:hunter2@a.example/a/b",
            "https://hunter2@a.example/a/b",
            "https://a.example/hunter2/b//..%2F..%2Fc",
        ] {
            assert!(RemoteBase::is_remote(target));
            assert!(!RemoteBase::parse(target).unwrap_err().message().contains("hunter2"));
        }
    }
}
