//! Hubs, replicas, links and sites that fail.

mod app_updates;
mod broken_links;
mod leadership;
mod outages;
mod replicas;
mod seeds;
