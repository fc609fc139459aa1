//! Decrypting what SOPS encrypted with age.
//!
//! Each value is encrypted by itself, bound to its path in the document. The MAC over the whole is
//! not checked, as in Flux: kustomize has changed the document by then.

use std::sync::Arc;

use aes_gcm::aead::consts::U32;
use aes_gcm::aead::{Aead, KeyInit, Payload};
use aes_gcm::aes::Aes256;
use age::x25519::Identity;
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{Decryption, Reason};
use farside_api::{Error, ObjectRef, Result, kinds, permanent};
use farside_manifest::{Redactor, parse_rendered, to_yaml};
use parking_lot::Mutex;
use serde_json::Value;

use super::Context;
use crate::error::{ReconcileResult, blocked};

const ENCRYPTED_PREFIX: &str = "ENC[AES256_GCM,";
const ARMOUR: [&str; 2] =
    ["-----BEGIN AGE ENCRYPTED FILE-----", "-----END AGE ENCRYPTED FILE-----"];
type Cipher = aes_gcm::AesGcm<Aes256, U32>;

#[derive(Clone, Default)]
pub(super) struct Decryptor {
    /// `None` if the spec asks for no decryption.
    identities: Option<Vec<Identity>>,
    pub secret_version: Option<String>,
    /// Every value that was decrypted, to be kept out of messages.
    pub decrypted: Arc<Mutex<Redactor>>,
}

fn is_encrypted(document: &Value) -> bool {
    document["sops"]["mac"].is_string()
}

fn part<'a>(encrypted: &'a str, name: &str) -> Option<&'a str> {
    encrypted.split([',', ']']).find_map(|part| part.strip_prefix(name))
}

fn decrypt_bytes(cipher: &Cipher, encrypted: &str, path: &str) -> Result<Vec<u8>> {
    let bytes = |name| BASE64_STANDARD.decode(part(encrypted, name)?).ok();
    let plain = || {
        let nonce = bytes("iv:")?.as_slice().try_into().ok()?;
        let message = [bytes("data:")?, bytes("tag:")?].concat();
        cipher.decrypt(&nonce, Payload { msg: &message, aad: path.as_bytes() }).ok()
    };
    plain().ok_or_else(|| permanent!("the value at {path} was altered or moved; encrypt it again"))
}

impl Decryptor {
    pub async fn load(ctx: &Context<'_>, spec: Option<&Decryption>) -> ReconcileResult<Self> {
        let Some(spec) = spec else { return Ok(Self::default()) };
        let invalid =
            |cause: String| blocked(Reason::BuildFailed, format!("spec.decryption: {cause}"));
        let Some(named) = &spec.secret_ref else {
            return Ok(Self { identities: Some(Vec::new()), ..Self::default() });
        };
        let name = ObjectRef::new(kinds::SECRET, ctx.object.namespace(), &named.name);
        let secret = ctx.get_referenced(&name).await?;
        let secret = secret.ok_or_else(|| invalid(format!("{name} does not exist; create it")))?;
        let mut identities = Vec::new();
        for (key, text) in super::text_data(&secret).filter(|(key, _)| key.ends_with(".agekey")) {
            let lines = text.lines().map(str::trim);
            for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
                let malformed =
                    |_| invalid(format!("{key} in {name} is not what age-keygen writes"));
                identities.push(line.parse().map_err(malformed)?);
            }
        }
        if identities.is_empty() {
            let cause = "has no key whose name ends in .agekey; only age is supported";
            return Err(invalid(format!("{name} {cause}")));
        }
        let secret_version = secret.metadata.resource_version.clone();
        Ok(Self { identities: Some(identities), secret_version, ..Self::default() })
    }

    /// The document's own key, from whichever of its copies one of our identities opens.
    fn cipher<'a>(&self, wrapped_keys: impl IntoIterator<Item = &'a str>) -> Result<Cipher> {
        let identities = self.identities.as_ref();
        let identities = identities
            .ok_or_else(|| permanent!("it is encrypted with SOPS; set spec.decryption"))?;
        let decrypt_value = |wrapped: &str| {
            let wrapped = wrapped.replace("\\n", "\n");
            identities.iter().find_map(|identity| {
                Cipher::new_from_slice(&age::decrypt(identity, wrapped.as_bytes()).ok()?).ok()
            })
        };
        wrapped_keys.into_iter().find_map(decrypt_value).ok_or_else(|| {
            permanent!("no age identity in spec.decryption.secretRef opens it; encrypt it to one of them, in a single key group")
        })
    }

    /// `path` is the keys that lead to the value, each followed by a colon.
    fn decrypt_value(&self, cipher: &Cipher, encrypted: &str, path: &str) -> Result<Value> {
        let text = String::from_utf8(decrypt_bytes(cipher, encrypted, path)?);
        let text =
            text.map_err(|_| permanent!("the value at {path} is not text; encrypt it as a file"))?;
        let value: Value = match part(encrypted, "type:") {
            Some("int" | "float") => serde_json::from_str(&text)
                .map_err(|_| permanent!("the value at {path} is not a number"))?,
            Some("bool") => text.eq_ignore_ascii_case("true").into(),
            _ => text.into(),
        };
        self.decrypted.lock().add_secret(&value);
        Ok(value)
    }

    fn decrypt_all(&self, cipher: &Cipher, value: &mut Value, path: &str) -> Result<()> {
        match value {
            Value::String(text) if text.starts_with(ENCRYPTED_PREFIX) => {
                *value = self.decrypt_value(cipher, text, path)?
            }
            Value::Array(items) => {
                let is_comment = |text: &str| {
                    text.starts_with(ENCRYPTED_PREFIX) && text.ends_with("type:comment]")
                };
                items.retain(|item| !item.as_str().is_some_and(is_comment));
                items.iter_mut().try_for_each(|item| self.decrypt_all(cipher, item, path))?;
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    self.decrypt_all(cipher, field, &format!("{path}{key}:"))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes the `sops` section out of a document, and gives the key that it holds.
    fn take_cipher(&self, document: &mut Value) -> Result<Cipher> {
        let sops = document.as_object_mut().and_then(|fields| fields.remove("sops"));
        let sops = sops.unwrap_or_default();
        let recipients = [&sops["age"], &sops["key_groups"][0]["age"]];
        let recipients = recipients.into_iter().filter_map(Value::as_array).flatten();
        self.cipher(recipients.filter_map(|recipient| recipient["enc"].as_str()))
    }

    fn decrypt_document(&self, document: &mut Value) -> Result<()> {
        let cipher = self.take_cipher(document)?;
        self.decrypt_all(&cipher, document, "")
    }

    /// Decrypts a manifest, or the files in a Secret's data. Tells whether there was any need.
    pub fn decrypt_manifest(&self, manifest: &mut Value) -> Result<bool> {
        let is_secret = manifest["kind"] == "Secret";
        // Some operators decrypt their own objects.
        if is_encrypted(manifest) && (is_secret || self.identities.is_some()) {
            return self.decrypt_document(manifest).map(|()| true);
        }
        let mut changed = false;
        let data = manifest.get_mut("data").and_then(Value::as_object_mut);
        for (key, value) in data.filter(|_| is_secret).into_iter().flatten() {
            let content =
                value.as_str().and_then(|text| BASE64_STANDARD.decode(text.replace('\n', "")).ok());
            let plain = self.decrypt_file(key, &content.unwrap_or_default());
            if let Some(plain) = plain.map_err(|error| error.context(key))? {
                *value = BASE64_STANDARD.encode(plain).into();
                changed = true;
            }
        }
        Ok(changed)
    }

    /// `None` for a file that is not encrypted, or if no decryption is asked for.
    pub fn decrypt_file(&self, name: &str, content: &[u8]) -> Result<Option<Vec<u8>>> {
        let text = str::from_utf8(content).unwrap_or_default();
        if self.identities.is_none() || !text.contains(ENCRYPTED_PREFIX) {
            return Ok(None);
        }
        if text.lines().any(|line| line.starts_with("sops_mac=") || line.trim() == "[sops]") {
            return self.decrypt_lines(text).map(|plain| Some(plain.into()));
        }
        let Ok(mut documents) = parse_rendered(content) else { return Ok(None) };
        if !documents.iter().all(is_encrypted) {
            return Ok(None);
        }
        let is_json = name.ends_with(".json") || name.ends_with(".dockerconfigjson");
        let is_structured = is_json || name.ends_with(".yaml") || name.ends_with(".yml");
        // SOPS wraps a file of any other format so.
        if let [wrapped] = &mut documents[..]
            && wrapped.as_object().is_some_and(|fields| fields.len() == 2)
            && let Some(data) =
                wrapped["data"].as_str().map(String::from).filter(|_| !is_structured)
        {
            let plain = decrypt_bytes(&self.take_cipher(wrapped)?, &data, "data:")?;
            self.decrypted.lock().add_secret(&String::from_utf8_lossy(&plain).into());
            return Ok(Some(plain));
        }
        documents.iter_mut().try_for_each(|document| self.decrypt_document(document))?;
        if let ([only], true) = (&documents[..], is_json) {
            return Ok(Some(format!("{only:#}").into()));
        }
        let texts: Result<Vec<_>, _> = documents.iter().map(to_yaml).collect();
        Ok(Some(texts.map_err(Error::permanent)?.join("---\n").into()))
    }

    /// A dotenv or an INI file.
    fn decrypt_lines(&self, text: &str) -> Result<String> {
        // Each copy of the key is armoured, on one line or between triple quotes.
        let wrapped_keys = text.match_indices(ARMOUR[0]).filter_map(|(start, _)| {
            Some(&text[start..start + text[start..].find(ARMOUR[1])? + ARMOUR[1].len()])
        });
        let cipher = self.cipher(wrapped_keys)?;
        let is_ini = text.lines().any(|line| line.trim() == "[sops]");
        let mut section = if is_ini { "DEFAULT:".to_owned() } else { String::new() };
        let mut plain = String::new();
        let lines = text.lines().filter(|line| !line.starts_with(['#', ';']));
        for line in lines.filter(|line| is_ini || !line.starts_with("sops_")) {
            let header = line.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            if let Some(name) = header.filter(|_| is_ini) {
                section = format!("{name}:");
            }
            let entry = line.split_once('=');
            match entry
                .and_then(|(key, value)| Some((key, &value[value.find(ENCRYPTED_PREFIX)?..])))
            {
                _ if section == "sops:" => continue,
                Some((key, encrypted)) => {
                    let path = format!("{section}{}:", key.trim());
                    let value = match self.decrypt_value(&cipher, encrypted, &path)? {
                        Value::String(text) => text.replace('\n', "\\n"),
                        other => other.to_string(),
                    };
                    plain += &format!("{}{value}\n", &line[..line.len() - encrypted.len()]);
                }
                None => plain += &format!("{line}\n"),
            }
        }
        Ok(plain)
    }
}
