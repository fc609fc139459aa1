//! An inventory: a list of sites, in CSV or YAML.

mod plan;
mod spreadsheet;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use farside_api::{ObjectRef, is_dns_label, kinds};
use ipnet::Ipv4Net;
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::plan::{InventoryPlan, SiteAction, SiteDefaults};

const MAX_BYTES: u64 = 64 << 20;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct InventoryEntry {
    pub name: String,
    pub release: Option<String>,
    pub ha: Option<bool>,
    pub require_approval: Option<bool>,
    /// One with no value must be removed.
    pub labels: BTreeMap<String, Option<String>>,
    pub variables: BTreeMap<String, Option<String>>,
    /// These three go into its token.
    pub address: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub dns: Vec<IpAddr>,
}

impl InventoryEntry {
    /// The merge patch that brings a Site that exists up to date.
    pub fn patch(&self) -> Value {
        let mut patch = json!({"spec": {"initialRelease": self.release, "highAvailability": self.ha, "requireApproval": self.require_approval}});
        farside_cluster::drop_nulls(&mut patch);
        if !self.labels.is_empty() {
            patch["metadata"]["labels"] = json!(self.labels);
        }
        if !self.variables.is_empty() {
            patch["spec"]["variables"] = json!(self.variables);
        }
        patch
    }

    /// A new Site.
    pub fn manifest(&self, namespace: &str) -> Value {
        let mut manifest =
            ObjectRef::new(kinds::SITE, namespace, &self.name).manifest(self.patch());
        farside_cluster::drop_nulls(&mut manifest);
        manifest
    }

    fn check(&self) -> Result<()> {
        ensure!(
            is_dns_label(&self.name) && self.name.len() <= 50,
            "{:?} is no site's name, which has up to 50 lower-case letters, digits and inner dashes",
            self.name
        );
        let is_label_part =
            |text: &str| is_dns_label(&text.to_lowercase().replace(['.', '_'], "-"));
        for (key, value) in &self.labels {
            let value = value.as_deref().unwrap_or_default();
            let (domain, name) = key.split_once('/').unwrap_or(("a", key));
            ensure!(
                domain.split('.').all(is_dns_label)
                    && is_label_part(name)
                    && (value.is_empty() || is_label_part(value)),
                "the label {key}={value:?} must have up to 63 letters, digits and inner -_. on each side; a variable takes any text"
            );
        }
        if let Some((address, gateway)) = self.address.zip(self.gateway) {
            ensure!(address.contains(&gateway), "the gateway {gateway} is not within {address}");
        }
        Ok(())
    }
}

/// A spreadsheet's "Unicode text" is UTF-16.
fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit));
        String::from_utf16(&units).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [b'P', b'K', 3, 4, ..] => bail!("it is a workbook; save it as CSV"),
        _ => String::from_utf8(bytes.into()).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8 text; save it as CSV UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Each entry, with its location in the file.
fn parse(text: &str, extension: &str) -> Result<Vec<(String, InventoryEntry)>> {
    let documents = farside_manifest::parse_documents(text.as_bytes());
    let is_list = documents.as_ref().is_ok_and(|all| all.first().is_some_and(Value::is_array));
    if !is_list && !["yaml", "yml", "json"].contains(&extension) {
        return spreadsheet::parse(text);
    }
    ensure!(
        documents?.len() == 1 && is_list,
        "it must be one list of sites, each with a name; give Site objects to `kubectl apply`"
    );
    let entries: Vec<InventoryEntry> =
        farside_manifest::parse_as(text.as_bytes())?.unwrap_or_default();
    Ok((1..).map(|number| format!("entry {number}")).zip(entries).collect())
}

fn check_entries(entries: Vec<(String, InventoryEntry)>) -> Result<Vec<InventoryEntry>> {
    ensure!(!entries.is_empty(), "it lists no site");
    let mut seen = BTreeSet::new();
    for (location, entry) in &entries {
        entry.check().with_context(|| location.clone())?;
        ensure!(seen.insert(&entry.name), "{location}: {} is listed twice; remove one", entry.name);
    }
    Ok(entries.into_iter().map(|(_, entry)| entry).collect())
}

/// `-` is standard input.
pub fn read(file: &Path) -> Result<Vec<InventoryEntry>> {
    let read = || {
        let source: Box<dyn Read> = if file == Path::new("-") {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(file)?)
        };
        let mut bytes = Vec::new();
        let length = source.take(MAX_BYTES).read_to_end(&mut bytes)?;
        ensure!(length < MAX_BYTES as usize, "it is over 64 MiB; split it");
        let extension = file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        check_entries(parse(&decode(&bytes)?, &extension)?)
    };
    read().with_context(|| file.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "name,ha,label.region,var.vlan,var.note\noslo,true,north,007,\"a, b; c\"\nrome,,south,8,\n";

    fn sites(bytes: impl AsRef<[u8]>) -> farside_api::Result<Vec<InventoryEntry>> {
        let read = || check_entries(parse(&decode(bytes.as_ref())?, "")?);
        read().map_err(|error| farside_api::permanent!("{error:#}"))
    }

    #[test]
    fn every_way_of_saving_a_spreadsheet_reads_the_same() {
        let clean = sites(CLEAN).unwrap();
        assert_eq!(
            (clean[0].ha, clean[0].variables["vlan"].as_deref(), &clean[1].variables["note"]),
            (Some(true), Some("007"), &None)
        );
        let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into_bytes(),
            CLEAN.replace('\n', "\r").into(),
            utf16,
            "Site;;;;\n;;;;\n NAME ;HA;Label.Region;VAR.VLAN;Var.Note;\n\noslo;TRUE;north;007;\"a, b; c\";\n;;;;;\nrome;;south;8;;\n".into(),
            "sep=\t\nsite\tha\tlabels.region\tvariables.vlan\tvar.note\noslo\tyes\tnorth\t007\ta, b; c\nrome\t\tsouth\t8\t\n".into(),
            "- {name: oslo, ha: true, labels: {region: north}, variables: {vlan: 007, note: 'a, b; c'}}\n- {name: rome, labels: {region: south}, variables: {vlan: 8, note: }}".into(),
        ] {
            assert_eq!(sites(&saved).as_ref(), Ok(&clean), "{}", String::from_utf8_lossy(&saved));
        }
        assert!(sites("name,var.vlanId\na,1").unwrap()[0].variables.contains_key("vlanId"));
    }

    #[test]
    fn fuzz_inventories() {
        let sheet =
            "sep=;\nTitle;;\nname;address;gateway;dns\na;10.0.0.2/24;10.0.0.1;10.0.0.3 10.0.0.4\n";
        let list = "- {name: oslo, ha: true, labels: {region: north}, variables: {vlan: 7}}\n";
        farside_testkit::fuzz(3000, &[CLEAN, sheet, list], |input| {
            sites(input).err().map(|error| error.to_string()).unwrap_or_default()
        });
    }

    #[test]
    fn an_error_names_its_cause() {
        for (text, words) in [
            (&b""[..], "no row has a column called name"),
            (b"name\n", "lists no site"),
            (b"name,region\na,b", "label.region or var.region"),
            (b"name,ha,HA\na,,", "twice"),
            (b"name\na\n\nb\na", "line 5: a is listed twice"),
            (b"name\nOslo", "line 2: \"Oslo\" is no site's name"),
            (b"name,ha\na,ja", "line 2: ha: write true or false"),
            (b"name,ha\na", "line 2: it has 1 of 2 cells"),
            (b"name\na,b", "line 2: cell 2 is under no heading"),
            (b"name,var.a\na,\"b\nc,d", "a quote is never closed"),
            (b"name,label.r\na,far north", "a variable takes any text"),
            (b"name,address,gateway\na,10.0.0.2/24,10.1.0.1", "not within"),
            (b"name\ntroms\xf8", "not UTF-8"),
            (b"PK\x03\x04", "workbook"),
            (b"- {name: a, lables: {}}", "line 1, column 13: unknown field"),
        ] {
            let message = sites(text).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
