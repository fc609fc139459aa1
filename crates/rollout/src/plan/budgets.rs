//! Disruption budgets: how many sites are down, in each group of sites that back each other up.

use compact_str::CompactString;
use farside_api::abbreviated_list;
use farside_api::rollout::Budget;
use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;

use super::Availability::*;
use super::{Labels, PlanSite};

/// For each budget, the value that a site has for its label.
#[derive(Debug)]
pub(crate) struct BudgetLabels(SmallVec<[Option<CompactString>; 2]>);

impl BudgetLabels {
    pub fn new(budgets: &[Budget], labels: &Labels) -> Self {
        let value = |budget: &Budget| Some(labels.as_ref()?.get(&budget.label)?.into());
        Self(budgets.iter().map(value).collect())
    }
}

struct Group<'a> {
    label: &'a str,
    value: &'a str,
    max_down: usize,
    /// By availability.
    counts: [usize; 4],
}

pub(super) struct BudgetTracker<'a> {
    groups: Vec<Group<'a>>,
    /// For each budget, each site's group.
    site_groups: Vec<Vec<Option<usize>>>,
    /// By group, a few sites that are degraded, and a few that are down.
    failing: HashMap<usize, [Vec<usize>; 2]>,
}

pub(super) enum BudgetBlock {
    /// It ends with a partner's change.
    Transient,
    /// It lasts until a partner in this group is repaired.
    Persistent(usize),
}

impl<'a> BudgetTracker<'a> {
    pub fn new(budgets: &'a [Budget], sites: &[PlanSite<'a>]) -> Self {
        let mut groups = Vec::with_capacity(sites.len());
        let mut site_groups = Vec::new();
        let mut failing = HashMap::<_, [Vec<_>; 2]>::new();
        for (number, Budget { label, max_down }) in budgets.iter().enumerate() {
            let mut by_value = HashMap::with_capacity(sites.len());
            let join_group = |(index, site): (usize, &PlanSite<'a>)| {
                let value = site.budget_labels.0[number].as_deref()?;
                let group_index = *by_value.entry(value).or_insert(groups.len());
                if group_index == groups.len() {
                    let max_down = max_down.unwrap_or(1) as usize;
                    groups.push(Group { label, value, max_down, counts: [0; 4] });
                }
                let group = &mut groups[group_index];
                group.counts[site.availability as usize] += 1;
                if let Degraded | Down = site.availability
                    && group.counts[site.availability as usize] <= 5
                {
                    failing.entry(group_index).or_default()[site.availability as usize - 1]
                        .push(index);
                }
                Some(group_index)
            };
            site_groups.push(sites.iter().enumerate().map(join_group).collect());
        }
        Self { groups, site_groups, failing }
    }

    pub fn check(&self, index: usize, site: &PlanSite) -> Option<BudgetBlock> {
        let mut block = None;
        for group_index in self.site_groups.iter().filter_map(|groups| groups[index]) {
            let Group { counts, max_down, .. } = &self.groups[group_index];
            let worse = &counts[site.availability as usize + 1..];
            if worse.iter().rev().skip(1).sum::<usize>() >= *max_down {
                return Some(BudgetBlock::Persistent(group_index));
            }
            if worse.iter().sum::<usize>() >= *max_down {
                block = Some(BudgetBlock::Transient);
            }
        }
        block
    }

    pub fn start(&mut self, index: usize, site: &PlanSite) {
        for group_index in self.site_groups.iter().filter_map(|groups| groups[index]) {
            self.groups[group_index].counts[site.availability as usize] -= 1;
            self.groups[group_index].counts[Changing as usize] += 1;
        }
    }

    pub fn exhausted_message(&self, group: usize, site: &PlanSite, sites: &[PlanSite]) -> String {
        let Group { label, value, counts, .. } = &self.groups[group];
        let failing = self.failing.get(&group).into_iter().flatten();
        let worse = failing.skip(site.availability as usize).flatten();
        let names: Vec<_> = worse.map(|index| sites[*index].name).collect();
        let count = counts[site.availability as usize + 1..].iter().rev().skip(1).sum();
        format!("its budget ({label}={value}) is used up by {}", abbreviated_list(&names, count))
    }
}
