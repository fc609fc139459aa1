//! A Product's checks, from what it says to what one instance demands.

use farside_api::product::{Check, Probe, Scope, Severity};
use serde_json::{Value, json};

use super::Cel;
use crate::discovery::probes::{Minimum, Terms, traits};

/// The expressions of one check.
pub(super) struct Compiled {
    when: Option<Cel>,
    minimum: Option<Cel>,
    names: Option<Cel>,
    own: Option<Own>,
}

/// A check of the product's own.
#[derive(Clone)]
pub(crate) struct Own {
    pub holds: Cel,
    pub found: Option<Cel>,
    pub needs: String,
}

pub(crate) enum Test {
    Probe(Probe, Terms),
    Own(Own),
    /// Its `when` does not hold.
    None,
}

pub(crate) struct Demand {
    pub name: String,
    pub scope: Scope,
    pub severity: Severity,
    pub test: Test,
    pub remedy: Option<String>,
}

fn compile_one(check: &Check, place: &str) -> Result<Compiled, String> {
    let takes = check.probe.map(traits);
    let is_own = check.expression.is_some();
    if takes.is_some() == is_own {
        return Err(format!("{place}: give one of probe and expression"));
    }
    let is_on_nodes = takes.is_some_and(|takes| takes.scope != Scope::Cluster);
    let takes_minimum = takes.is_some_and(|takes| takes.minimum.is_some());
    let needs_minimum = takes.is_some_and(|takes| takes.minimum == Some(""));
    for (field, is_given, is_taken, is_needed) in [
        ("name", check.name.is_some(), true, is_own),
        (
            "scope",
            check.scope.is_some(),
            is_own || (is_on_nodes && check.scope != Some(Scope::Cluster)),
            false,
        ),
        ("minimum", check.minimum.is_some(), takes_minimum, needs_minimum),
        ("names", check.names.is_some(), takes.is_some_and(|takes| takes.has_names), false),
        ("variable", check.variable.is_some(), check.probe == Some(Probe::Cni), false),
        ("found", check.found.is_some(), is_own, false),
        ("needs", check.needs.is_some(), is_own, is_own),
        ("remedy", check.remedy.is_some(), true, is_own),
    ] {
        match (is_given, is_taken, is_needed) {
            (true, false, _) => {
                return Err(format!("{place}.{field}: this check has no use for that; remove it"));
            }
            (false, _, true) => return Err(format!("{place}.{field}: this check needs it")),
            _ => {}
        }
    }
    let cel = |field: &str, text| Cel::of(format!("{place}.{field}"), text);
    // What starts with a digit stands for itself.
    let minimum = check.minimum.as_ref().map(|minimum| match json!(minimum) {
        Value::String(text)
            if !text.starts_with(|c: char| c.is_ascii_digit()) || text.contains(' ') =>
        {
            text
        }
        plain => plain.to_string(),
    });
    let (found, needs) = (cel("found", &check.found)?, check.needs.clone().unwrap_or_default());
    Ok(Compiled {
        when: cel("when", &check.when)?,
        minimum: cel("minimum", &minimum)?,
        names: cel("names", &check.names)?,
        own: cel("expression", &check.expression)?.map(|holds| Own { holds, found, needs }),
    })
}

pub(super) fn compile(checks: &[Check]) -> Result<Vec<Compiled>, String> {
    let one = |(at, check): (usize, &Check)| {
        let place = format!("spec.checks[{at}]");
        let compiled = compile_one(check, &place)?;
        if checks[..at].iter().any(|earlier| earlier.name() == check.name()) {
            return Err(format!(
                "{place}.name: another check is called {}; give this one a name",
                check.name()
            ));
        }
        Ok(compiled)
    };
    checks.iter().enumerate().map(one).collect()
}

impl Compiled {
    pub fn demand(&self, check: &Check, variables: &Value) -> Result<Demand, String> {
        let takes = check.probe.map(traits);
        let applies = self.when.as_ref().map_or(Ok(true), |when| when.holds(variables))?;
        let test = match (check.probe, &self.own) {
            (Some(probe), _) if applies => Test::Probe(probe, self.terms(probe, check, variables)?),
            (_, Some(own)) if applies => Test::Own(own.clone()),
            _ => Test::None,
        };
        Ok(Demand {
            name: check.name(),
            scope: check.scope.or(takes.map(|takes| takes.scope)).unwrap_or(Scope::Cluster),
            severity: check
                .severity
                .or(takes.map(|takes| takes.severity))
                .unwrap_or(Severity::Warn),
            test,
            remedy: check.remedy.clone(),
        })
    }

    fn terms(&self, probe: Probe, check: &Check, variables: &Value) -> Result<Terms, String> {
        let minimum = match &self.minimum {
            None => Minimum::parse(probe, traits(probe).minimum.unwrap_or("0")).unwrap_or_default(),
            Some(cel) => {
                let value = cel.value(variables)?;
                let minimum =
                    Minimum::parse(probe, &value.as_str().map_or(value.to_string(), String::from));
                minimum.ok_or_else(|| {
                    format!("{}: it must be like 4 or 16Gi, or for Doca like 2.9.2", cel.place)
                })?
            }
        };
        let names = self.names.as_ref().map(|cel| {
            let names = match cel.value(variables)? {
                none if none == "" => json!([]),
                one @ Value::String(_) => json!([one]),
                many => many,
            };
            serde_json::from_value::<Vec<String>>(names)
                .map_err(|_| format!("{}: it must give a name, or a list of names", cel.place))
        });
        Ok(Terms {
            minimum,
            names: names.transpose()?.unwrap_or_default(),
            variable: check.variable.clone(),
        })
    }
}
