//! A real hub and real sites on one machine, for the demo, the tests and the benchmarks.
//!
//! One process, the keeper, is the ancestor of everything in a sandbox, and every process dies
//! with its parent:
//!
//! ```text
//! keeper ─┬─ etcd, kube-apiserver, kube-controller-manager, farside hub
//!         └─ gateway (a site's network) ─┬─ DHCP
//!                                        └─ launcher ── init (a node's PID 1) ── farside node
//! ```

mod bare;
mod browser;
mod enrolment;
mod gateway;
mod handle;
mod hub;
mod isolation;
mod keeper;
mod layout;
mod origin;
mod orphans;
mod relay;
mod role;

pub use bare::{ApiServer, free_port};
pub use browser::Browser;
pub use enrolment::RELEASE;
pub use handle::{Options, Sandbox, down, load, remove, set_link, set_power};
pub use isolation::{Privilege, privilege};
pub use layout::Layout;
pub use origin::Origin;
pub use relay::Link;
pub use role::Role;

/// An image that every site has: busybox, with `sh`, `httpd` and `wget`.
pub const BUSYBOX_IMAGE: &str = "localhost/farside/busybox:1";
