//! Who is down, among sites that back each other up.

use compact_str::CompactString;
use farside_api::rollout::Budget;
use farside_api::some_of;
use foldhash::{HashMap, HashMapExt};

use smallvec::SmallVec;

use super::{Labels, Site, Standing};

/// For each budget, the value that a site has for its label.
#[derive(Debug)]
pub(crate) struct Groups(SmallVec<[Option<CompactString>; 2]>);

impl Groups {
    pub fn of(budgets: &[Budget], labels: &Labels) -> Self {
        let value = |budget: &Budget| Some(labels.as_ref()?.get(&budget.label)?.into());
        Self(budgets.iter().map(value).collect())
    }
}

struct Group<'a> {
    label: &'a str,
    value: &'a str,
    max_down: usize,
    /// By standing.
    counts: [usize; 4],
}

pub(super) struct Tally<'a> {
    groups: Vec<Group<'a>>,
    /// For each budget, each site's group.
    places: Vec<Vec<Option<usize>>>,
    /// By group, a few that are ailing, and a few that are broken.
    failing: HashMap<usize, [Vec<usize>; 2]>,
}

pub(super) enum Hold {
    /// It ends with a partner's change.
    Passing,
    /// It lasts until a partner in this group is mended.
    Lasting(usize),
}

impl<'a> Tally<'a> {
    pub fn of(budgets: &'a [Budget], sites: &[Site<'a>]) -> Self {
        let (mut groups, mut places) = (Vec::with_capacity(sites.len()), Vec::new());
        let mut failing = HashMap::<_, [Vec<_>; 2]>::new();
        for (number, Budget { label, max_down }) in budgets.iter().enumerate() {
            let mut by_value = HashMap::with_capacity(sites.len());
            let place = |(at, site): (usize, &Site<'a>)| {
                let value = site.groups.0[number].as_deref()?;
                let place = *by_value.entry(value).or_insert(groups.len());
                if place == groups.len() {
                    let max_down = max_down.unwrap_or(1) as usize;
                    groups.push(Group { label, value, max_down, counts: [0; 4] });
                }
                let group = &mut groups[place];
                group.counts[site.standing as usize] += 1;
                if let Standing::Ailing | Standing::Broken = site.standing
                    && group.counts[site.standing as usize] <= 5
                {
                    failing.entry(place).or_default()[site.standing as usize - 1].push(at);
                }
                Some(place)
            };
            places.push(sites.iter().enumerate().map(place).collect());
        }
        Self { groups, places, failing }
    }

    pub fn hold(&self, at: usize, site: &Site) -> Option<Hold> {
        let mut hold = None;
        for place in self.places.iter().filter_map(|places| places[at]) {
            let Group { counts, max_down, .. } = &self.groups[place];
            let worse = &counts[site.standing as usize + 1..];
            if worse.iter().rev().skip(1).sum::<usize>() >= *max_down {
                return Some(Hold::Lasting(place));
            }
            if worse.iter().sum::<usize>() >= *max_down {
                hold = Some(Hold::Passing);
            }
        }
        hold
    }

    pub fn start(&mut self, at: usize, site: &Site) {
        for place in self.places.iter().filter_map(|places| places[at]) {
            self.groups[place].counts[site.standing as usize] -= 1;
            self.groups[place].counts[Standing::Busy as usize] += 1;
        }
    }

    pub fn blame(&self, group: usize, site: &Site, sites: &[Site]) -> String {
        let Group { label, value, counts, .. } = &self.groups[group];
        let worse =
            self.failing.get(&group).into_iter().flatten().skip(site.standing as usize).flatten();
        let names: Vec<_> = worse.map(|at| sites[*at].name).collect();
        let count = counts[site.standing as usize + 1..].iter().rev().skip(1).sum();
        format!("its budget ({label}={value}) is used up by {}", some_of(&names, count))
    }
}
