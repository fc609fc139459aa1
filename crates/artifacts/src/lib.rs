//! The blob store, images, and getting the programs that Farside runs.

mod blobs;
mod bucket;
mod depot;
mod fenced_client;
mod format;
mod held_images;
mod image;
mod process;
mod programs;
mod signature;
mod store;

pub use blobs::{Blobs, Incoming, digest_of};
pub use depot::{Depot, Shelf, absent_or};
pub use format::{is_later_name, refuse_later_store};
pub use held_images::{MAX_MANIFEST_BYTES, Manifest};
pub use image::{Image, busybox_image, farside_image};
pub use process::tied_command;
pub use programs::{Program, Programs, RUNTIME_PREFIX, Supply, find_on_path};
pub use signature::{PublicKey, ReleaseKey};
pub use store::{Blob, Store};
