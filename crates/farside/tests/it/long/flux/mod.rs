//! Beside Flux's own controllers, which are in the folder that `FARSIDE_PEERS` names.

mod controllers;
mod features;
mod handover;
mod kustomizations;
mod pair;
mod releases;
mod repositories;
mod sequences;
mod sources;
