//! The files of a commit in a pack. Links and submodules are left out.

use std::path::Path;
use std::sync::atomic::AtomicBool;

use farside_api::{Error, Result, transient};
use farside_manifest::Tree;
use gix_hash::{Kind, ObjectId};
use gix_object::{CommitRefIter, TreeRefIter};
use gix_pack::Bundle;
use gix_pack::bundle::write::Options;

const MAX_OBJECT_BYTES: usize = 256 << 20;
/// Folders may be shared, so a small pack can describe a vast tree of them.
const MAX_FOLDERS: usize = 100_000;

fn damaged(error: impl std::fmt::Display) -> Error {
    transient!("it sent a damaged pack: {error}")
}

/// Reads an object by its id. The pack is indexed here, so an id is truly its object's.
pub(super) trait ReadObject: FnMut(ObjectId) -> Result<Vec<u8>> {}
impl<F: FnMut(ObjectId) -> Result<Vec<u8>>> ReadObject for F {}

pub(super) fn open(mut pack: &[u8], scratch: &Path) -> Result<impl ReadObject + use<>> {
    let options = Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(MAX_OBJECT_BYTES),
        ..Options::default()
    };
    let progress = &mut gix_utils::progress::Discard;
    let no_bases = None::<gix_object::find::Never>;
    let written = Bundle::write_to_directory(
        &mut pack,
        Some(scratch),
        progress,
        &AtomicBool::new(false),
        no_bases,
        Kind::Sha1,
        options,
    );
    let bundle = written.map_err(damaged)?.to_bundle();
    let bundle = bundle.ok_or_else(|| transient!("it sent an empty pack"))?.map_err(damaged)?;
    let mut inflate = gix_zlib::Inflate::default();
    Ok(move |id: ObjectId| {
        let mut buffer = Vec::new();
        let found = bundle.find(&id, &mut buffer, &mut inflate, &mut gix_pack::cache::Never);
        let data = found.map_err(damaged)?.map(|(object, _)| object.data.to_vec());
        data.ok_or_else(|| transient!("it has no object {id}; correct spec.ref"))
    })
}

pub(super) fn files(mut read: impl ReadObject, commit: ObjectId) -> Result<Tree> {
    let root = CommitRefIter::from_bytes(&read(commit)?, Kind::Sha1).tree_id().map_err(damaged)?;
    let mut files = Tree::default();
    let mut folders = vec![(String::from("."), root)];
    for _ in 0..MAX_FOLDERS {
        let Some((folder, id)) = folders.pop() else { return Ok(files) };
        for entry in TreeRefIter::from_bytes(&read(id)?, Kind::Sha1) {
            let entry = entry.map_err(damaged)?;
            let path = format!("{folder}/{}", entry.filename);
            if path.len() > 4096 || folders.len() > MAX_FOLDERS {
                return Err(transient!("its folders are too deep or too many"));
            } else if entry.mode.is_tree() {
                folders.push((path, entry.oid.into()));
            } else if entry.mode.is_blob() {
                files.insert(&path, read(entry.oid.into())?).map_err(Error::permanent)?;
            }
        }
    }
    Err(transient!("it has more than 100,000 folders"))
}
