//! Every enum of reasons that a condition may carry.

use crate::{
    CommonReason, ConditionReason, app, app_set, flux, gnmic, nephio, product, rollout, site,
};

impl ConditionReason for CommonReason {}
impl ConditionReason for app::AppPackageReason {}
impl ConditionReason for app::AppReason {}
impl ConditionReason for app_set::AppSetReason {}
impl ConditionReason for flux::Reason {}
impl ConditionReason for gnmic::ClusterReason {}
impl ConditionReason for gnmic::PipelineReason {}
impl ConditionReason for gnmic::TargetSourceReason {}
impl ConditionReason for nephio::NfReason {}
impl ConditionReason for product::DiscoveryReason {}
impl ConditionReason for product::ProductReason {}
impl ConditionReason for rollout::RolloutReason {}
impl ConditionReason for site::RegistrationReason {}
impl ConditionReason for site::SiteState {}
