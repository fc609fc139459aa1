//! GitRepository. Its artifact is the files of one commit, as a .tar.gz.

mod checkout;
mod protocol;

use std::time::Duration;

use farside_api::flux::{GitRef, GitRepositorySpec, Reason, SourceStatus, given};
use farside_api::{Kind, kinds};
use gix_hash::ObjectId;

use self::protocol::Advertisement;
use super::{Fetched, Remote, refresh, remote};
use crate::driver::{Delivery, Outcome};
use crate::halt::Halt;
use crate::pass::Pass;
use crate::tool::{Tools, off_thread};
use crate::version_range::VersionRange;

const FAILED: Reason = Reason::GitOperationFailed;

#[derive(Default)]
pub(crate) struct GitRepository;

enum Wanted<'a> {
    Branch(&'a str),
    Tag(&'a str),
    Range(&'a str, VersionRange),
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
        let remote = remote(pass, &pass.object, &spec.url, spec.secret_ref.as_ref()).await?;
        let tools = &pass.engine.tools;
        refresh(pass, &remote, spec.timeout, |stored| fetch(tools, &remote, &wanted, stored)).await
    }
}

async fn fetch(
    tools: &Tools,
    remote: &Remote,
    wanted: &Wanted<'_>,
    stored: Option<String>,
) -> Result<Fetched, Halt> {
    let failed = |why| Halt::Failed(FAILED, format!("{}: {why}", remote.url));
    let (refs, landed) =
        remote.get(remote.at("info/refs?service=git-upload-pack").map_err(failed)?, FAILED).await?;
    let offered = Advertisement::parse(&refs).map_err(failed)?;
    let Choice { revision, commit, wants, needs_history } =
        wanted.choose(&offered).map_err(failed)?;
    if stored.as_ref() == Some(&revision) {
        return Ok(Fetched { revision, content: None });
    }
    let service = landed.join("../git-upload-pack").map_err(|e| failed(e.to_string()))?;
    let request = offered.request(&wants, needs_history);
    let answer =
        remote.post(service, "application/x-git-upload-pack-request", request, FAILED).await?;
    let folder = tools.folder().map_err(failed)?;
    let archive = off_thread(move || {
        let files = checkout::files(&protocol::pack_in(&answer)?, commit, folder.path())?;
        files.pack().map_err(|e| e.to_string())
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
            let path = format!("refs/{folder}/{name}");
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
            Self::Range(text, range) => {
                let tags = offered.refs.keys().filter_map(|path| path.strip_prefix("refs/tags/"));
                let tag = range.highest(tags.filter(|tag| !tag.ends_with("^{}")), |tag| tag);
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
