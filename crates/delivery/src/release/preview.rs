//! What a HelmRelease would make, with nothing changed.

use std::sync::Arc;

use farside_api::flux::{HelmReleaseSpec, ReleaseAction, ReleaseState};
use farside_api::{Error, Object, Result};
use farside_cluster::Cluster;
use farside_cluster::helm_storage::Release;
use farside_manifest::{Integers, Tree};
use serde_json::Value;

use super::chart::PackagedChart;
use super::helm::{Helm, ReleaseRequest};
use super::settings::ActionSettings;
use crate::Tools;

/// The revision that installing the chart in `archive`, or upgrading from `previous` to it, would store.
pub async fn preview(
    tools: &Tools,
    cluster: &Arc<Cluster>,
    release: &Object,
    archive: &[u8],
    values: &Value,
    integers: &Integers,
    previous: Option<&Release>,
) -> Result<Release> {
    let spec: HelmReleaseSpec = release.spec()?;
    let is_installed =
        previous.is_some_and(|previous| previous.state() != ReleaseState::Uninstalled);
    let action = if is_installed { ReleaseAction::Upgrade } else { ReleaseAction::Install };
    let files = Tree::unpack(archive).map_err(Error::permanent)?;
    let package = PackagedChart::new(&files, ActionSettings::new(&spec, action).checks_schema)?;
    let address = &spec.address(&release.object_ref());
    let helm = Helm { tools, cluster, address, spec: &spec, database: None };
    let change = ReleaseRequest { action, package: &package, values, integers, previous };
    helm.render(&change).await
}
