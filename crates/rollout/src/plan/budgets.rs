//! Who is down, among sites that back each other up.

use farside_api::rollout::Budget;
use farside_api::some_of;
use foldhash::HashMap;

use super::{Site, Standing};

struct Group<'a> {
    label: &'a str,
    value: &'a str,
    max_down: usize,
    /// By standing.
    counts: [usize; 4],
    /// A few that are ailing, and a few that are broken.
    failing: [Vec<usize>; 2],
}

pub(super) struct Tally<'a> {
    groups: Vec<Group<'a>>,
    /// For each budget, each site's group.
    places: Vec<Vec<Option<usize>>>,
}

pub(super) enum Hold {
    /// It ends with a partner's change.
    Passing,
    /// It lasts until a partner in this group is mended.
    Lasting(usize),
}

impl<'a> Tally<'a> {
    pub fn of(budgets: &'a [Budget], sites: &[Site<'a>]) -> Self {
        let (mut groups, mut places) = (Vec::new(), Vec::new());
        for Budget { label, max_down } in budgets {
            let mut by_value = HashMap::default();
            let place = |(at, site): (usize, &Site<'a>)| {
                let value = site.labels.get(label)?.as_str();
                let place = *by_value.entry(value).or_insert(groups.len());
                if place == groups.len() {
                    let max_down = max_down.unwrap_or(1) as usize;
                    groups.push(Group {
                        label,
                        value,
                        max_down,
                        counts: [0; 4],
                        failing: Default::default(),
                    });
                }
                let group = &mut groups[place];
                group.counts[site.standing as usize] += 1;
                if let Standing::Ailing | Standing::Broken = site.standing
                    && group.counts[site.standing as usize] <= 5
                {
                    group.failing[site.standing as usize - 1].push(at);
                }
                Some(place)
            };
            places.push(sites.iter().enumerate().map(place).collect());
        }
        Self { groups, places }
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
        let Group { label, value, counts, failing, .. } = &self.groups[group];
        let worse = failing.iter().skip(site.standing as usize).flatten();
        let names: Vec<_> = worse.map(|at| sites[*at].name).collect();
        let count = counts[site.standing as usize + 1..].iter().rev().skip(1).sum();
        format!("its budget ({label}={value}) is used up by {}", some_of(&names, count))
    }
}
