//! Fetching the files of one commit, over HTTP or SSH.

mod checkout;
mod github;
mod protocol;
mod signature;
mod ssh;

use std::path::Path;

use farside_api::flux::{GitProvider, GitRef, non_empty};
use farside_api::{Error, Result, permanent, transient};
use farside_manifest::VersionRange;
use gix_hash::ObjectId;
use url::Url;

use self::protocol::Advertisement;
pub use self::signature::GitVerifier;
use crate::http::read_body;
use crate::local::{run_blocking, temp_dir};
use crate::{
    FetchError, FetchResult, Fetched, Fetcher, HttpClient, SourceSecrets, http_url, ignore,
};

/// The field of `spec.ref` that takes precedence.
pub enum GitSelector<'a> {
    Branch(&'a str),
    Tag(&'a str),
    Semver(&'a str, VersionRange),
    Name(&'a str),
    /// A name as `git fetch` takes it: a whole one, or else a tag's or a branch's.
    ShortName(&'a str),
    Commit {
        id: ObjectId,
        branch: Option<&'a str>,
    },
}

/// A commit, and what to ask the server for to get it.
struct ResolvedRef {
    revision: String,
    commit: ObjectId,
    /// The name of the tag that selected it, and what that points to.
    tag: Option<(String, ObjectId)>,
    wants: Vec<ObjectId>,
    needs_history: bool,
}

pub struct GitClient<'a> {
    fetcher: &'a Fetcher,
    url: &'a Url,
    secrets: &'a SourceSecrets,
    scratch: &'a Path,
    /// `None` for SSH and for a GitHub App, which log in when they fetch.
    http: Option<HttpClient>,
    pub verifier: Option<GitVerifier>,
}

enum Transport {
    Http(HttpClient),
    Ssh(ssh::Session),
}

pub fn git_url(text: &str, provider: GitProvider) -> FetchResult<Url> {
    let is_ssh = text.starts_with("ssh://") && provider == GitProvider::Generic;
    if is_ssh { ssh::parse_url(text).map_err(FetchError::InvalidUrl) } else { http_url(text) }
}

impl<'a> GitClient<'a> {
    /// `url` is what [`git_url`] gives. Temporary files go in `scratch`.
    pub fn new(
        fetcher: &'a Fetcher,
        url: &'a Url,
        provider: GitProvider,
        secrets: &'a SourceSecrets,
        scratch: &'a Path,
    ) -> FetchResult<Self> {
        let is_http = url.scheme() != "ssh" && provider == GitProvider::Generic;
        let http = is_http.then(|| HttpClient::new(fetcher, url.clone(), secrets)).transpose()?;
        Ok(Self { fetcher, url, secrets, scratch, http, verifier: None })
    }

    /// The commit's files as a .tar.gz, less the ignored ones, unless its revision is `stored`.
    pub async fn fetch(
        self,
        selector: &GitSelector<'_>,
        ignore: Option<String>,
        stored: Option<String>,
    ) -> FetchResult<Fetched> {
        let Self { fetcher, url, secrets, scratch, http, verifier } = self;
        let mut transport = match http {
            Some(client) => Transport::Http(client),
            None if url.scheme() == "ssh" => {
                Transport::Ssh(ssh::Session::open(url, secrets, scratch).await?)
            }
            None => Transport::Http(github::log_in(fetcher, url.clone(), secrets).await?),
        };
        let at_url = |error: Error| error.context(url);
        let mut redirected = url.clone();
        let advertised = match &mut transport {
            Transport::Http(client) => {
                let response = client.send_get("info/refs?service=git-upload-pack").await?;
                redirected = response.url().clone();
                Advertisement::parse_http(&read_body(response).await?)
            }
            Transport::Ssh(session) => {
                let refs = session.read(protocol::is_complete).await;
                refs.and_then(|refs| Advertisement::parse(&refs))
            }
        };
        let advertised = advertised.map_err(at_url)?;
        let ResolvedRef { revision, commit, tag, wants, needs_history } =
            selector.resolve(&advertised).map_err(at_url)?;
        if stored.as_ref() == Some(&revision) {
            return Ok(Fetched { revision, content: None });
        }
        let request = advertised.pack_request(&wants, needs_history);
        let response = match transport {
            Transport::Http(client) => {
                let service = redirected.join("../git-upload-pack");
                let service = service.map_err(|error| transient!("{url}: {error}"))?;
                client.post(service, "application/x-git-upload-pack-request", request).await?
            }
            Transport::Ssh(session) => session.request(request).await.map_err(at_url)?,
        };
        let folder = temp_dir(scratch).map_err(at_url)?;
        let archive = run_blocking(move || {
            let mut read = checkout::open(&protocol::read_pack(&response)?, folder.path())?;
            if let Some(Err(refusal)) = verifier.map(|keys| keys.verify(&mut read, commit, tag)) {
                return Ok(Err(refusal));
            }
            ignore::pack(checkout::files(read, commit)?, ignore.as_deref()).map(Ok)
        });
        Ok(Fetched { revision, content: Some(archive.await.map_err(at_url)??) })
    }
}

impl<'a> GitSelector<'a> {
    pub fn new(reference: &'a GitRef) -> Result<Self> {
        let branch = non_empty(&reference.branch);
        Ok(if let Some(commit) = non_empty(&reference.commit) {
            let invalid = |_| permanent!("spec.ref.commit must be a full SHA-1, 40 hex digits");
            Self::Commit { id: ObjectId::from_hex(commit.as_bytes()).map_err(invalid)?, branch }
        } else if let Some(name) = non_empty(&reference.name) {
            Self::Name(name)
        } else if let Some(range) = non_empty(&reference.semver) {
            let invalid = |cause| permanent!("spec.ref.semver: {cause}");
            Self::Semver(range, VersionRange::parse(range).map_err(invalid)?)
        } else if let Some(tag) = non_empty(&reference.tag) {
            Self::Tag(tag)
        } else {
            Self::Branch(branch.unwrap_or("master"))
        })
    }

    fn resolve(&self, advertised: &Advertisement) -> Result<ResolvedRef> {
        let refs = &advertised.refs;
        let find = |kind: &str, prefix: &str, name: &str| {
            let path = format!("{prefix}{name}");
            let missing = || transient!("it has no {kind} {name}; correct spec.ref");
            let tip = *refs.get(&path).ok_or_else(missing)?;
            // An annotated tag is listed a second time, with the commit that it points to.
            let commit = *refs.get(&format!("{path}^{{}}")).unwrap_or(&tip);
            let revision = format!("{name}@sha1:{commit}");
            let tag = path.strip_prefix("refs/tags/").map(|name| (name.into(), tip));
            Ok(ResolvedRef { revision, commit, tag, wants: vec![tip], needs_history: false })
        };
        match self {
            Self::Branch(branch) => find("branch", "refs/heads/", branch),
            Self::Tag(tag) => find("tag", "refs/tags/", tag),
            Self::Name(name) => find("reference", "", name),
            Self::ShortName(name) => {
                let mut prefixes = ["", "refs/tags/", "refs/heads/"].into_iter();
                let found = prefixes.find_map(|prefix| find("", prefix, name).ok());
                found.ok_or_else(|| transient!("it has no tag or branch {name}; correct ref"))
            }
            Self::Semver(text, range) => {
                let tags = refs.keys().filter_map(|path| path.strip_prefix("refs/tags/"));
                let tag = range.highest_semver(tags.filter(|tag| !tag.ends_with("^{}")), |tag| tag);
                let missing = || transient!("it has no tag in the range {text}; correct spec.ref");
                find("tag", "refs/tags/", tag.ok_or_else(missing)?)
            }
            &Self::Commit { id, branch } => {
                let head = branch.map(|name| find("branch", "refs/heads/", name)).transpose()?;
                let needs_history = !advertised.serves_any_commit();
                let wants = match head {
                    _ if !needs_history => vec![id],
                    Some(head) => head.wants,
                    None => advertised.tips(),
                };
                let branch = branch.map(|branch| format!("{branch}@")).unwrap_or_default();
                let revision = format!("{branch}sha1:{id}");
                Ok(ResolvedRef { revision, commit: id, tag: None, wants, needs_history })
            }
        }
    }
}
