//! What a HelmRelease would make, with nothing changed.

use std::sync::Arc;

use farside_api::Object;
use farside_api::flux::{HelmReleaseSpec, ReleaseAction, ReleaseState};
use farside_cluster::Cluster;
use farside_cluster::helm_storage::Release;
use farside_manifest::Integers;
use farside_manifest::Tree;
use serde_json::Value;

use super::chart::Package;
use super::helm::{Change, Helm};
use super::settings::Settings;
use crate::Tools;

/// The revision that installing the chart in `archive`, or upgrading from `over` to it, would store.
pub async fn preview(
    tools: &Tools,
    cluster: &Arc<Cluster>,
    release: &Object,
    archive: &[u8],
    values: &Value,
    integers: &Integers,
    over: Option<&Release>,
) -> Result<Release, String> {
    let spec: HelmReleaseSpec = release.spec().map_err(|error| error.to_string())?;
    let is_there = over.is_some_and(|over| over.state() != ReleaseState::Uninstalled);
    let action = if is_there { ReleaseAction::Upgrade } else { ReleaseAction::Install };
    let files = Tree::unpack(archive).map_err(|error| error.to_string())?;
    let package = Package::of(&files, Settings::of(&spec, action).checks_schema)?;
    let helm = Helm {
        tools,
        cluster,
        address: &spec.address(&release.reference()),
        spec: &spec,
        database: None,
    };
    helm.render(&Change { action, package: &package, values, integers, over })
        .await
        .map(Release::of_record)
}
