//! One machine: certificates, a process supervisor, etcd and Kubernetes.

mod control_plane;
mod files;
mod pki;
mod supervisor;
mod worker;

pub use control_plane::{ControlPlane, Ports, SERVICE_RANGE, connect, flag};
pub use files::write_private;
pub use pki::{Authority, Identity};
pub use supervisor::{Supervisor, until};
pub use worker::{Confinement, Worker};
