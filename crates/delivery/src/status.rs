//! What the statuses of Flux's kinds have in common.

use farside_api::flux::{
    CommonStatus, DeliveredTo, HelmReleaseStatus, KustomizationStatus, ReceiverStatus, SourceStatus,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) trait FluxStatus: Default + Serialize + DeserializeOwned + Send + Sync {
    fn common(&self) -> &CommonStatus;
    fn common_mut(&mut self) -> &mut CommonStatus;

    fn delivered_to(&self) -> Option<&DeliveredTo> {
        None
    }

    /// What it has on a cluster, in words, if it has anything.
    fn describe_delivered(&self) -> Option<String> {
        None
    }
}

macro_rules! common {
    () => {
        fn common(&self) -> &CommonStatus {
            &self.common
        }
        fn common_mut(&mut self) -> &mut CommonStatus {
            &mut self.common
        }
    };
}

impl FluxStatus for SourceStatus {
    common!();
}

impl FluxStatus for ReceiverStatus {
    common!();
}

impl FluxStatus for KustomizationStatus {
    common!();

    fn delivered_to(&self) -> Option<&DeliveredTo> {
        self.delivered_to.as_ref()
    }

    fn describe_delivered(&self) -> Option<String> {
        let objects = self.inventory.as_ref()?.objects();
        let names: Vec<_> = objects.iter().map(|name| name.to_string()).collect();
        (!names.is_empty()).then(|| farside_api::abbreviated_list(&names, names.len()))
    }
}

impl FluxStatus for HelmReleaseStatus {
    common!();

    fn delivered_to(&self) -> Option<&DeliveredTo> {
        self.delivered_to.as_ref()
    }

    fn describe_delivered(&self) -> Option<String> {
        let address = self.address()?;
        Some(format!("the Helm release {}/{}", address.namespace, address.name))
    }
}
