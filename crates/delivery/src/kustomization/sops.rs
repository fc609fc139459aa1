//! Decrypting what SOPS encrypted with age.
//!
//! Each value is sealed by itself, bound to its place in the document. The MAC over the whole is
//! not checked, as in Flux: kustomize has changed the document by then.

use std::sync::Arc;

use aes_gcm::aead::consts::U32;
use aes_gcm::aead::{Aead, KeyInit, Payload};
use aes_gcm::aes::Aes256;
use age::x25519::Identity;
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{Decryption, Reason};
use farside_api::{ObjectRef, kinds};
use farside_cluster::data_of;
use farside_manifest::{parse_rendered, to_yaml};
use parking_lot::Mutex;
use serde_json::Value;

use super::Pass;
use crate::halt::Halt;
use farside_manifest::Secrets;

const SEALED: &str = "ENC[AES256_GCM,";
const ARMOUR: [&str; 2] =
    ["-----BEGIN AGE ENCRYPTED FILE-----", "-----END AGE ENCRYPTED FILE-----"];
type Cipher = aes_gcm::AesGcm<Aes256, U32>;

#[derive(Clone, Default)]
pub(super) struct Decryptor {
    /// `None` if the spec asks for no decryption.
    identities: Option<Vec<Identity>>,
    pub secret_version: Option<String>,
    /// Every value that was decrypted, to be kept out of messages.
    pub revealed: Arc<Mutex<Secrets>>,
}

fn is_sealed(document: &Value) -> bool {
    document["sops"]["mac"].is_string()
}

impl Decryptor {
    pub async fn of(pass: &Pass<'_>, spec: Option<&Decryption>) -> Result<Self, Halt> {
        let Some(spec) = spec else { return Ok(Self::default()) };
        let fault =
            |why: String| Halt::Blocked(Reason::BuildFailed, format!("spec.decryption: {why}"));
        let Some(named) = &spec.secret_ref else {
            return Ok(Self { identities: Some(Vec::new()), ..Self::default() });
        };
        let name = ObjectRef::new(kinds::SECRET, pass.object.namespace(), &named.name);
        let secret = pass
            .referred(&name)
            .await?
            .ok_or_else(|| fault(format!("{name} does not exist; create it")))?;
        let mut identities = Vec::new();
        let keys = secret.body["data"].as_object().into_iter().flat_map(|data| data.keys());
        for key in keys.filter(|key| key.ends_with(".agekey")) {
            let text =
                String::from_utf8_lossy(&data_of(&secret, key).unwrap_or_default()).into_owned();
            for line in text
                .lines()
                .map(str::trim)
                .filter(|line| !line.is_empty() && !line.starts_with('#'))
            {
                identities.push(line.parse().map_err(|_| {
                    fault(format!("{key} in {name} is not what age-keygen writes"))
                })?);
            }
        }
        if identities.is_empty() {
            return Err(fault(format!(
                "{name} has no key whose name ends in .agekey; only age is supported"
            )));
        }
        let secret_version = secret.metadata.resource_version.clone();
        Ok(Self { identities: Some(identities), secret_version, ..Self::default() })
    }

    /// The document's own key, from whichever of its copies one of our identities opens.
    fn cipher<'a>(&self, copies: impl IntoIterator<Item = &'a str>) -> Result<Cipher, String> {
        let identities =
            self.identities.as_ref().ok_or("it is encrypted with SOPS; set spec.decryption")?;
        let open = |copy: &str| {
            let copy = copy.replace("\\n", "\n");
            identities.iter().find_map(|identity| {
                Cipher::new_from_slice(&age::decrypt(identity, copy.as_bytes()).ok()?).ok()
            })
        };
        copies.into_iter().find_map(open).ok_or_else(|| {
            "no age identity in spec.decryption.secretRef opens it; encrypt it to one of them, in a single key group".into()
        })
    }

    /// `place` is the keys that lead to the value, each followed by a colon.
    fn open(&self, cipher: &Cipher, sealed: &str, place: &str) -> Result<Value, String> {
        let part = |name: &str| sealed.split([',', ']']).find_map(|part| part.strip_prefix(name));
        let bytes = |name| BASE64_STANDARD.decode(part(name)?).ok();
        let plain = || {
            let (nonce, message) = (
                bytes("iv:")?.as_slice().try_into().ok()?,
                [bytes("data:")?, bytes("tag:")?].concat(),
            );
            let text =
                cipher.decrypt(&nonce, Payload { msg: &message, aad: place.as_bytes() }).ok()?;
            let text = String::from_utf8(text).ok()?;
            Some(match part("type:")? {
                "int" | "float" => serde_json::from_str(&text).ok()?,
                "bool" => text.eq_ignore_ascii_case("true").into(),
                _ => text.into(),
            })
        };
        let value: Value = plain().ok_or_else(|| {
            format!("the value at {place} was altered or moved, or is not text; encrypt it again")
        })?;
        self.revealed.lock().note(&value);
        Ok(value)
    }

    fn open_all(&self, cipher: &Cipher, value: &mut Value, place: &str) -> Result<(), String> {
        match value {
            Value::String(text) if text.starts_with(SEALED) => {
                *value = self.open(cipher, text, place)?
            }
            Value::Array(items) => {
                items.retain(|item| {
                    !item.as_str().is_some_and(|text| {
                        text.starts_with(SEALED) && text.ends_with("type:comment]")
                    })
                });
                items.iter_mut().try_for_each(|item| self.open_all(cipher, item, place))?;
            }
            Value::Object(fields) => {
                fields.iter_mut().try_for_each(|(key, field)| {
                    self.open_all(cipher, field, &format!("{place}{key}:"))
                })?;
            }
            _ => {}
        }
        Ok(())
    }

    fn open_document(&self, document: &mut Value) -> Result<(), String> {
        let about =
            document.as_object_mut().and_then(|fields| fields.remove("sops")).unwrap_or_default();
        let copies = [&about["age"], &about["key_groups"][0]["age"]]
            .into_iter()
            .filter_map(Value::as_array)
            .flatten();
        self.open_all(&self.cipher(copies.filter_map(|copy| copy["enc"].as_str()))?, document, "")
    }

    /// Decrypts a manifest, or the files in a Secret's data. Tells whether there was any need.
    pub fn open_manifest(&self, manifest: &mut Value) -> Result<bool, String> {
        if is_sealed(manifest) {
            // Some operators decrypt their own objects.
            let is_theirs = self.identities.is_none() && manifest["kind"] != "Secret";
            return if is_theirs { Ok(false) } else { self.open_document(manifest).map(|()| true) };
        }
        let (is_secret, mut changed) = (manifest["kind"] == "Secret", false);
        for (key, value) in manifest
            .get_mut("data")
            .and_then(Value::as_object_mut)
            .filter(|_| is_secret)
            .into_iter()
            .flatten()
        {
            let content =
                value.as_str().and_then(|text| BASE64_STANDARD.decode(text.replace('\n', "")).ok());
            if let Some(plain) = self
                .open_file(key, &content.unwrap_or_default())
                .map_err(|why| format!("{key}: {why}"))?
            {
                (*value, changed) = (BASE64_STANDARD.encode(plain).into(), true);
            }
        }
        Ok(changed)
    }

    /// `None` for a file that is not encrypted, or if no decryption is asked for.
    pub fn open_file(&self, name: &str, content: &[u8]) -> Result<Option<String>, String> {
        let Some(text) = str::from_utf8(content)
            .ok()
            .filter(|text| self.identities.is_some() && text.contains(SEALED))
        else {
            return Ok(None);
        };
        if text.lines().any(|line| line.starts_with("sops_mac=") || line.trim() == "[sops]") {
            return self.open_lines(text).map(Some);
        }
        let Some(mut documents) =
            parse_rendered(content).ok().filter(|documents| documents.iter().all(is_sealed))
        else {
            return Ok(None);
        };
        documents.iter_mut().try_for_each(|document| self.open_document(document))?;
        let is_yaml = name.ends_with(".yaml") || name.ends_with(".yml");
        Ok(Some(match &documents[..] {
            [only] if name.ends_with(".json") => format!("{only:#}"),
            // SOPS wraps a file of any other format so.
            [Value::Object(only)]
                if !is_yaml
                    && only.len() == 1
                    && only.get("data").is_some_and(Value::is_string) =>
            {
                only["data"].as_str().unwrap_or_default().into()
            }
            _ => documents
                .iter()
                .map(to_yaml)
                .collect::<Result<Vec<_>, _>>()
                .map_err(|e| e.to_string())?
                .join("---\n"),
        }))
    }

    /// A dotenv or an INI file.
    fn open_lines(&self, text: &str) -> Result<String, String> {
        // Each copy of the key is armoured, on one line or between triple quotes.
        let copies = text.match_indices(ARMOUR[0]).filter_map(|(start, _)| {
            Some(&text[start..start + text[start..].find(ARMOUR[1])? + ARMOUR[1].len()])
        });
        let cipher = self.cipher(copies)?;
        let is_ini = text.lines().any(|line| line.trim() == "[sops]");
        let (mut section, mut plain) =
            (if is_ini { "DEFAULT:".to_owned() } else { String::new() }, String::new());
        for line in text
            .lines()
            .filter(|line| !line.starts_with(['#', ';']) && (is_ini || !line.starts_with("sops_")))
        {
            if let Some(name) = line
                .trim()
                .strip_prefix('[')
                .and_then(|rest| rest.strip_suffix(']'))
                .filter(|_| is_ini)
            {
                section = format!("{name}:");
            }
            match line
                .split_once('=')
                .and_then(|(key, value)| Some((key, &value[value.find(SEALED)?..])))
            {
                _ if section == "sops:" => continue,
                Some((key, sealed)) => {
                    let value = self.open(&cipher, sealed, &format!("{section}{}:", key.trim()))?;
                    let value = value
                        .as_str()
                        .map_or_else(|| value.to_string(), |text| text.replace('\n', "\\n"));
                    plain += &format!("{}{value}\n", &line[..line.len() - sealed.len()]);
                }
                None => plain += &format!("{line}\n"),
            }
        }
        Ok(plain)
    }
}
