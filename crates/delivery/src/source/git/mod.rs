//! GitRepository. Its artifact is the files of one commit, as a .tar.gz.

mod checkout;
mod github;
mod protocol;
mod ssh;

use std::time::Duration;

use farside_api::flux::{GitProvider, GitRef, GitRepositorySpec, Reason, SourceStatus, given};
use farside_api::{Kind, kinds};
use gix_hash::ObjectId;
use url::Url;

use self::protocol::Advertisement;
use super::{Fetched, Keys, Remote, Web, checked_url, ignore, refresh, web};
use crate::Tools;
use crate::driver::{Delivery, Outcome};
use crate::halt::Halt;
use crate::pass::Pass;
use crate::tool::off_thread;
use farside_manifest::VersionRange;

const FAILED: Reason = Reason::GitOperationFailed;

#[derive(Default)]
pub(crate) struct GitRepository;

enum Wanted<'a> {
    Branch(&'a str),
    Tag(&'a str),
    Range(&'a str, VersionRange),
    Name(&'a str),
    Commit(ObjectId, Option<&'a str>),
}

/// A commit, and what to ask the server for to get it.
#[derive(Debug, PartialEq)]
struct Choice {
    revision: String,
    commit: ObjectId,
    wants: Vec<ObjectId>,
    needs_history: bool,
}

impl Delivery for GitRepository {
    type Spec = GitRepositorySpec;
    type Status = SourceStatus;
    const KIND: Kind = kinds::GIT_REPOSITORY;

    fn interval(spec: &Self::Spec) -> Duration {
        spec.interval.0
    }

    async fn deliver(
        &mut self,
        pass: &mut Pass<'_, SourceStatus>,
        spec: &Self::Spec,
    ) -> Result<Outcome, Halt> {
        let wanted =
            Wanted::of(&spec.reference).map_err(|why| Halt::Stalled(Reason::InvalidSpec, why))?;
        if matches!(spec.provider, GitProvider::Aws | GitProvider::Azure) {
            let message = "the embedded engine does not support this spec.provider; use a token or an SSH key, or run Flux";
            return Err(Halt::Stalled(Reason::UnsupportedField, message.into()));
        }
        let is_ssh = spec.url.starts_with("ssh://") && spec.provider == GitProvider::Generic;
        let url = checked_url(if is_ssh {
            ssh::parse_url(&spec.url)
        } else {
            web::parse_url(&spec.url)
        })?;
        let (engine, keys) =
            (pass.engine, Keys::of(pass, pass.object.namespace(), &spec.secret_ref, &None).await?);
        let remote = (!is_ssh && spec.provider == GitProvider::Generic)
            .then(|| engine.web.remote(url.clone(), &keys))
            .transpose()?;
        let fetch = async |stored| {
            let server = match remote {
                Some(remote) => Server::Web(remote),
                None if is_ssh => {
                    Server::Ssh(ssh::Session::open(&engine.tools, &url, &keys).await?)
                }
                None => Server::Web(github::remote(&engine.web, url.clone(), &keys).await?),
            };
            fetch(&engine.tools, server, &url, &wanted, spec.ignore.clone(), stored).await
        };
        refresh(pass, url.as_str(), &keys, spec.timeout, fetch).await
    }
}

enum Server {
    Web(Remote),
    Ssh(ssh::Session),
}

/// The files of one commit, as a .tar.gz.
pub(crate) async fn fetch_commit(
    web: &Web,
    tools: &Tools,
    url: &str,
    reference: &GitRef,
    keys: &Keys,
) -> Result<Vec<u8>, Halt> {
    let wanted = Wanted::of(reference).map_err(|why| Halt::Failed(FAILED, why))?;
    let is_ssh = url.starts_with("ssh://");
    let url = checked_url(if is_ssh { ssh::parse_url(url) } else { web::parse_url(url) })?;
    let server = match is_ssh {
        true => Server::Ssh(ssh::Session::open(tools, &url, keys).await?),
        false => Server::Web(web.remote(url.clone(), keys)?),
    };
    Ok(fetch(tools, server, &url, &wanted, None, None).await?.content.unwrap_or_default())
}

async fn fetch(
    tools: &Tools,
    mut server: Server,
    url: &Url,
    wanted: &Wanted<'_>,
    patterns: Option<String>,
    stored: Option<String>,
) -> Result<Fetched, Halt> {
    let failed = |why| Halt::Failed(FAILED, format!("{url}: {why}"));
    let (offered, landed) = match &mut server {
        Server::Web(remote) => {
            let (refs, landed) = remote
                .get(remote.at("info/refs?service=git-upload-pack").map_err(failed)?, FAILED)
                .await?;
            (Advertisement::over_http(&refs), landed)
        }
        Server::Ssh(session) => (
            Advertisement::parse(&session.read(protocol::is_whole).await.map_err(failed)?),
            url.clone(),
        ),
    };
    let offered = offered.map_err(failed)?;
    let Choice { revision, commit, wants, needs_history } =
        wanted.choose(&offered).map_err(failed)?;
    if stored.as_ref() == Some(&revision) {
        return Ok(Fetched { revision, content: None });
    }
    let request = offered.request(&wants, needs_history);
    let answer = match server {
        Server::Web(remote) => {
            let service = landed.join("../git-upload-pack").map_err(|e| failed(e.to_string()))?;
            remote.post(service, "application/x-git-upload-pack-request", request, FAILED).await?
        }
        Server::Ssh(session) => session.ask(request).await.map_err(failed)?,
    };
    let folder = tools.folder().map_err(failed)?;
    let archive = off_thread(move || {
        ignore::pack(
            checkout::files(&protocol::pack_in(&answer)?, commit, folder.path())?,
            patterns.as_deref(),
        )
    });
    Ok(Fetched { revision, content: Some(archive.await.map_err(failed)?) })
}

impl<'a> Wanted<'a> {
    fn of(reference: &'a GitRef) -> Result<Self, String> {
        let branch = given(&reference.branch);
        Ok(if let Some(commit) = given(&reference.commit) {
            let id = ObjectId::from_hex(commit.as_bytes());
            Self::Commit(
                id.map_err(|_| "spec.ref.commit must be a full SHA-1, 40 hex digits")?,
                branch,
            )
        } else if let Some(name) = given(&reference.name) {
            Self::Name(name)
        } else if let Some(range) = given(&reference.semver) {
            Self::Range(
                range,
                VersionRange::parse(range).map_err(|why| format!("spec.ref.semver: {why}"))?,
            )
        } else if let Some(tag) = given(&reference.tag) {
            Self::Tag(tag)
        } else {
            Self::Branch(branch.unwrap_or("master"))
        })
    }

    fn choose(&self, offered: &Advertisement) -> Result<Choice, String> {
        let named = |kind: &str, folder: &str, name: &str| {
            let path =
                if folder.is_empty() { name.into() } else { format!("refs/{folder}/{name}") };
            let tip = *offered
                .refs
                .get(&path)
                .ok_or_else(|| format!("it has no {kind} {name}; correct spec.ref"))?;
            // An annotated tag is listed a second time, with the commit that it points to.
            let commit = *offered.refs.get(&format!("{path}^{{}}")).unwrap_or(&tip);
            Ok(Choice {
                revision: format!("{name}@sha1:{commit}"),
                commit,
                wants: vec![tip],
                needs_history: false,
            })
        };
        match self {
            Self::Branch(branch) => named("branch", "heads", branch),
            Self::Tag(tag) => named("tag", "tags", tag),
            Self::Name(name) => named("reference", "", name),
            Self::Range(text, range) => {
                let tags = offered.refs.keys().filter_map(|path| path.strip_prefix("refs/tags/"));
                let tag = range.highest_semver(tags.filter(|tag| !tag.ends_with("^{}")), |tag| tag);
                named(
                    "tag",
                    "tags",
                    tag.ok_or_else(|| {
                        format!("it has no tag in the range {text}; correct spec.ref")
                    })?,
                )
            }
            Self::Commit(commit, branch) => {
                let on_branch =
                    branch.map(|branch| named("branch", "heads", branch)).transpose()?;
                let needs_history = !offered.serves_any_commit();
                let wants = match on_branch {
                    _ if !needs_history => vec![*commit],
                    Some(branch) => branch.wants,
                    None => offered.tips(),
                };
                let branch = branch.map(|branch| format!("{branch}@")).unwrap_or_default();
                Ok(Choice {
                    revision: format!("{branch}sha1:{commit}"),
                    commit: *commit,
                    wants,
                    needs_history,
                })
            }
        }
    }
}
