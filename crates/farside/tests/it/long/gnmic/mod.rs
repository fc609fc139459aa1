//! Beside gnmic, which is in the folder that `FARSIDE_PEERS` names.

mod files;
mod network;
mod outputs;
mod pair;
mod processors;
mod recording;
mod requests;
