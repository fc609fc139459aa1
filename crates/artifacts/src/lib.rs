//! The blob store, images, and getting the programs that Farside runs.

mod image;
mod process;
mod programs;
mod store;

pub use image::busybox_image;
pub use process::tied_command;
pub use programs::{Program, Programs, RUNTIME_PREFIX, Supply, find_on_path};
pub use store::{Blob, Store};
