//! Groups Apps and NFDeployments by their site.

use std::cell::LazyCell;

use farside_api::rollout::Track;
use foldhash::HashMap;

use crate::summary::*;

/// One site's objects.
#[derive(Clone, Copy)]
pub(crate) struct SiteObjects<'a> {
    pub site: &'a CachedSite,
    /// The App of the Rollout's AppSet.
    pub app: Option<&'a CachedApp>,
    nf_deployments: &'a [(usize, &'a CachedNfDeployment)],
}

pub(crate) struct SiteIndex<'a> {
    sites: &'a [CachedSite],
    apps: Vec<Option<&'a CachedApp>>,
    /// Each with the index of a site that it runs at, and sorted by that.
    nf_deployments: Vec<(usize, &'a CachedNfDeployment)>,
}

impl<'a> SiteIndex<'a> {
    pub fn new(cache: &'a SummaryCache) -> Self {
        let sites = &cache.sites;
        let name = |site: &'a CachedSite| site.summary.name.as_str();
        let by_name = LazyCell::new(|| HashMap::from_iter(sites.iter().map(name).zip(0..)));
        // Apps and NFDeployments are named after their sites, so mostly the next site is the one.
        let mut next = 0;
        let mut find_site = |site: &str| {
            let is_next = sites.get(next).map(name) == Some(site);
            let index = if is_next { next } else { *by_name.get(site)? };
            next = (index + 1) % sites.len();
            Some(index)
        };
        let mut apps = vec![None; sites.len()];
        for app in &cache.apps {
            if let Some(index) = app.summary.as_ref().and_then(|app| find_site(&app.site)) {
                apps[index] = Some(app);
            }
        }
        let mut nf_deployments = Vec::with_capacity(cache.nf_deployments.len());
        for nf in &cache.nf_deployments {
            let indexes = nf.summary.sites.split(',').filter_map(&mut find_site);
            nf_deployments.extend(indexes.map(|index| (index, nf)));
        }
        nf_deployments.sort_by_key(|(index, _)| *index);
        Self { sites, apps, nf_deployments }
    }

    /// In the snapshot's order.
    pub fn iter(&'a self) -> impl Iterator<Item = SiteObjects<'a>> {
        let mut rest = &self.nf_deployments[..];
        self.sites.iter().enumerate().map(move |(index, site)| {
            let nf_deployments;
            (nf_deployments, rest) =
                rest.split_at(rest.iter().take_while(|nf| nf.0 == index).count());
            SiteObjects { site, app: self.apps[index], nf_deployments }
        })
    }
}

impl<'a> SiteObjects<'a> {
    pub fn app_summary(&self) -> Option<&'a AppSummary> {
        self.app?.summary.as_ref()
    }

    pub fn nf_deployments(&self) -> impl Iterator<Item = &'a CachedNfDeployment> {
        self.nf_deployments.iter().map(|(_, nf)| *nf)
    }

    /// Someone has had its failed upgrade tried again, as `farside site retry` does.
    pub fn is_retried(&self) -> bool {
        let SiteSummary { assignment, pin, attempt, .. } = &self.site.summary;
        let for_pin = assignment.as_ref().filter(|a| a.pin.as_deref() == pin.as_deref());
        for_pin.and_then(|a| a.failed_attempt).is_some_and(|failed| failed != *attempt)
    }

    /// The digest of the variables that its bootstrap files wait to get from this Rollout.
    pub fn pending_variables(&self, rollout: &str) -> Option<&'a str> {
        let bootstrap = &self.site.status().details.bootstrap;
        bootstrap.pending.as_deref().filter(|_| bootstrap.rollout.as_deref() == Some(rollout))
    }

    /// The Release, the revision or the digest of variables that it has now.
    pub fn current(&self, track: Track) -> Option<&'a str> {
        match track {
            Track::Release | Track::Pinned => self.site.summary.release.as_deref(),
            Track::Bootstrap => self.site.status().details.bootstrap.digest.as_deref(),
            Track::AppSet(_) | Track::Values(_) => self.app_summary()?.revision.as_deref(),
        }
    }
}
