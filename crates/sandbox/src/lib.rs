//! A real hub and real sites on one machine, for the demo, the tests and the benchmarks.
//!
//! One daemon (`sandbox process daemon`) is the ancestor of everything in a sandbox, and every
//! process dies with its parent:
//!
//! ```text
//! daemon ─┬─ etcd, kube-apiserver, kube-controller-manager, farside hub
//!         └─ gateway (a site's network) ─┬─ DHCP
//!                                        └─ launcher ── init (a node's PID 1) ── farside node
//! ```

mod api_server;
mod browser;
mod daemon;
mod doctor;
mod enrolment;
mod flux;
mod gateway;
mod handle;
mod hub;
mod isolation;
mod kafka;
mod layout;
mod origin;
mod process;
mod reaper;
mod relay;
mod role;

pub use api_server::{ApiServer, free_port};
pub use browser::Browser;
pub use doctor::check_machine;
pub use enrolment::RELEASE;
pub use flux::{Flux, FluxController, peer};
pub use handle::{Options, Sandbox, down, load, remove, set_link, set_power};
pub use isolation::privilege;
pub use kafka::KafkaBroker;
pub use layout::{Layout, Privilege};
pub use origin::Origin;
pub use relay::Link;
pub use role::Role;

/// An image that every site has: busybox, with `sh`, `httpd` and `wget`.
pub const BUSYBOX_IMAGE: &str = "localhost/farside/busybox:1";
