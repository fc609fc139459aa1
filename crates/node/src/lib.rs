//! One machine: its facts and network, certificates, a process supervisor, etcd and Kubernetes.

mod authority;
mod control_plane;
pub mod etcd;
mod facts;
mod files;
mod heap;
mod host;
mod launch;
mod mirrors;
pub mod network;
pub mod os;
mod pki;
mod supervisor;
mod worker;

pub use authority::{Authority, Identity};
pub use control_plane::{ControlPlane, SERVICE_RANGE};
pub use facts::facts;
pub use files::write_private;
pub use heap::{keep_heap_trimmed, trim_heap};
pub use host::{Host, Ports};
pub use launch::LaunchSpec;
pub use mirrors::Mirrors;
pub use pki::{Component, Pki, connect};
pub use supervisor::{Service, Supervisor, flag, output_of, until};
pub use worker::{PAUSE_IMAGE, Worker};
