//! One machine: its facts and network, certificates, a process supervisor, etcd and Kubernetes.

mod authority;
mod control_plane;
pub mod etcd;
mod facts;
mod files;
mod heap;
mod launch;
mod mirrors;
pub mod network;
pub mod os;
mod pki;
mod supervisor;
mod worker;

pub use authority::{Authority, Identity};
pub use control_plane::{ControlPlane, Ports, SERVICE_RANGE, flag};
pub use facts::facts;
pub use files::write_private;
pub use heap::trim_heap;
pub use launch::Launch;
pub use mirrors::Mirrors;
pub use pki::{Component, Host, Pki, connect};
pub use supervisor::{Service, Supervisor, output_of, until};
pub use worker::{PAUSE_IMAGE, Worker};
