//! The fetch of Git's protocol, version 0: one list of references, then one pack.
//!
//! Git libraries read the machine's configuration and may run its credential helpers, which a
//! tenant's URL must not reach. The exchange itself is this small.

use std::collections::{BTreeMap, BTreeSet};

use farside_api::{Error, Result, transient};
use gix_hash::ObjectId;

const NOT_GIT: &str = "it does not speak Git's smart HTTP protocol; check spec.url";

pub(super) struct Advertisement {
    pub refs: BTreeMap<String, ObjectId>,
    capabilities: BTreeSet<String>,
}

/// The payloads of a run of packets, each led by its length in four hex digits.
fn packets(mut bytes: &[u8]) -> Result<Vec<&[u8]>> {
    let mut packets = Vec::new();
    while !bytes.is_empty() {
        let digits = bytes.get(..4).and_then(|digits| str::from_utf8(digits).ok());
        let length = digits.and_then(|digits| usize::from_str_radix(digits, 16).ok());
        let length = length.ok_or_else(|| Error::permanent(NOT_GIT))?.max(4);
        let payload = bytes.get(4..length).ok_or_else(|| transient!("its answer was cut short"))?;
        if let Some(refusal) = payload.strip_prefix(b"ERR ") {
            return Err(refused(refusal));
        }
        packets.push(payload);
        bytes = &bytes[length..];
    }
    Ok(packets)
}

/// Whether a stream has brought a whole list of references, which ends with an empty packet.
pub(super) fn is_complete(bytes: &[u8]) -> bool {
    bytes.ends_with(b"0000")
        && packets(bytes).is_ok_and(|all| all.last().is_some_and(|last| last.is_empty()))
}

fn refused(message: &[u8]) -> Error {
    transient!("it refused: {}", String::from_utf8_lossy(message).trim())
}

impl Advertisement {
    pub fn parse_http(bytes: &[u8]) -> Result<Self> {
        if !bytes.get(4..).is_some_and(|first| first.starts_with(b"# service=git-upload-pack")) {
            return packets(bytes).and(Err(Error::permanent(NOT_GIT)));
        }
        Self::parse(bytes)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let packets = packets(bytes)?;
        let mut advertised = Self { refs: BTreeMap::new(), capabilities: BTreeSet::new() };
        for line in packets.iter().filter_map(|packet| str::from_utf8(packet).ok()) {
            let (line, capabilities) = line.split_once('\0').unwrap_or((line, ""));
            advertised.capabilities.extend(capabilities.split_whitespace().map(String::from));
            if let Some((id, name)) = line.trim_end().split_once(' ')
                && let Ok(id) = ObjectId::from_hex(id.as_bytes())
            {
                advertised.refs.insert(name.into(), id);
            }
        }
        Ok(advertised)
    }

    pub fn serves_any_commit(&self) -> bool {
        self.capabilities.contains("allow-reachable-sha1-in-want")
    }

    /// What every branch and tag points to.
    pub fn tips(&self) -> Vec<ObjectId> {
        let is_tip = |name: &str| {
            (name.starts_with("refs/heads/") || name.starts_with("refs/tags/"))
                && !name.ends_with("^{}")
        };
        let tips = self.refs.iter().filter(|(name, _)| is_tip(name)).map(|(_, id)| *id);
        BTreeSet::from_iter(tips).into_iter().collect()
    }

    pub fn pack_request(&self, wants: &[ObjectId], with_history: bool) -> Vec<u8> {
        let useful = ["multi_ack_detailed", "side-band-64k", "ofs-delta", "shallow", "no-progress"];
        let agreed = useful.into_iter().filter(|name| self.capabilities.contains(*name));
        let mut first = Some(agreed.map(|name| format!(" {name}")).collect::<String>());
        let want = |id| format!("want {id}{}", first.take().unwrap_or_default());
        let mut lines: Vec<_> = wants.iter().map(want).collect();
        if !with_history && self.capabilities.contains("shallow") {
            lines.push("deepen 1".into());
        }
        let packets = lines.iter().map(|line| format!("{:04x}{line}\n", line.len() + 5));
        packets.chain(["0000".into(), "0009done\n".into()]).collect::<String>().into_bytes()
    }
}

/// The pack in an answer, which carries it on band 1 and errors on band 3.
pub(super) fn read_pack(response: &[u8]) -> Result<Vec<u8>> {
    let mut pack = Vec::new();
    for packet in packets(response)? {
        match packet {
            [1, data @ ..] => pack.extend(data),
            [3, message @ ..] => return Err(refused(message)),
            _ => {}
        }
    }
    Ok(pack)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_web_page_or_a_cut_answer_is_named() {
        assert_eq!(Advertisement::parse_http(b"<html>").err().unwrap().message(), NOT_GIT);
        assert_eq!(read_pack(b"0010\x01PA").unwrap_err().message(), "its answer was cut short");
        assert_eq!(read_pack(b"000aERR no").unwrap_err().message(), "it refused: no");
    }

    proptest! {
        #[test]
        fn a_pack_survives_any_framing(chunks in prop::collection::vec(any::<Vec<u8>>(), 0..5)) {
            let mut response = b"00000008NAK\n".to_vec();
            for chunk in &chunks {
                response.extend([format!("{:04x}\x01", chunk.len() + 5).as_bytes(), chunk, b"0006\x02."].concat());
            }
            prop_assert_eq!(read_pack(&response).unwrap(), chunks.concat());
        }
    }
}
