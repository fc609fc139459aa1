//! The blob store, images, and getting the programs that Farside runs.

mod blob_archive;
mod blobs;
mod bucket;
mod fenced_client;
mod format;
mod image;
mod image_manifest;
mod image_transfer;
mod process;
mod programs;
mod release_builder;
mod signature;
mod source_cache;
mod upload_store;

pub use blob_archive::BlobArchive;
pub use blobs::{BlobWriter, Blobs, digest_of, ignore_not_found};
pub use format::{check_store_format, is_newer_format};
pub use image::{Image, busybox_image, farside_image};
pub use image_manifest::{MAX_MANIFEST_BYTES, Manifest};
pub use image_transfer::pull_image;
pub use process::child_command;
pub use programs::{Mirrors, Program, Programs, RUNTIME_PREFIX, find_on_path};
pub use release_builder::{ReleaseBuilder, parse_release};
pub use signature::{PublicKey, ReleaseKey};
pub use source_cache::{Blob, Store};
pub use upload_store::{BlobRepository, UploadStore};
