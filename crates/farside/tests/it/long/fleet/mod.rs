//! Rollouts across several real sites.

mod pair;
mod three_sites;
