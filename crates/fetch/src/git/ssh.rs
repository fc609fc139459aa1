//! Git over SSH. The server must be in the Secret's `known_hosts`; nothing of this machine's is read.

use std::path::Path;
use std::sync::Arc;

use farside_api::{Error, Result, permanent, transient};
use gix_glob::wildmatch;
use russh::client::{Config, Handle, Handler, Msg};
use russh::keys::{
    Algorithm, HashAlg, PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate,
};
use russh::{Channel, ChannelMsg};
use url::Url;

use crate::http::MAX_DOWNLOAD_BYTES;
use crate::local::{disk_error, run_blocking, temp_dir};
use crate::{FetchError, FetchResult, SourceSecrets};

/// A running `git-upload-pack`.
pub(super) struct Session {
    channel: Channel<Msg>,
    _connection: Handle<KnownHosts>,
}

struct KnownHosts(Vec<PublicKey>);

impl Handler for KnownHosts {
    type Error = russh::Error;

    async fn check_server_key(
        &mut self,
        presented: &PublicKeyOrCertificate,
    ) -> Result<bool, Self::Error> {
        let PublicKeyOrCertificate::PublicKey { key, .. } = presented else { return Ok(false) };
        Ok(self.0.iter().any(|known| known.key_data() == key.key_data()))
    }
}

pub(super) fn parse_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| url.has_host() && url.path().len() > 1);
    let url = url.ok_or("must be written as ssh://USER@HOST[:PORT]/PATH")?;
    if url.password().is_some() {
        return Err("holds a password; use a key, in the Secret that spec.secretRef names");
    }
    Ok(url)
}

/// The server's shell reads the command.
fn command(url: &Url) -> String {
    let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
    let path = path.strip_prefix('/').filter(|path| path.starts_with('~')).unwrap_or(&path);
    format!("git-upload-pack '{}'", path.replace('\'', r"'\''"))
}

/// `known_hosts` with the host's name in place of the patterns that match it, as russh has no patterns.
fn expand_patterns(known_hosts: &str, host: &str, port: u16) -> String {
    let name = if port == 22 { host.into() } else { format!("[{host}]:{port}") };
    let matches = |pattern: &str| {
        let pattern = pattern.replace('[', r"\[");
        wildmatch(pattern.as_str().into(), name.as_str().into(), wildmatch::Mode::IGNORE_CASE)
    };
    let expand = |line: &str| {
        let (hosts, key) = line.trim().split_once([' ', '\t'])?;
        let is_excluded =
            hosts.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(matches);
        let hosts = if hosts.split(',').any(matches) { &name } else { hosts };
        (!is_excluded).then(|| format!("{hosts} {key}\n"))
    };
    known_hosts.lines().filter_map(expand).collect()
}

async fn read_keys(
    secrets: &SourceSecrets,
    host: &str,
    port: u16,
    scratch: &Path,
) -> Result<(PrivateKey, KnownHosts)> {
    let [identity, hosts, passphrase] =
        ["identity", "known_hosts", "password"].map(|key| secrets.login_value(key));
    let (identity, hosts) = identity.zip(hosts).ok_or_else(|| {
        permanent!(
            "SSH needs spec.secretRef to name a Secret with the keys identity and known_hosts"
        )
    })?;
    let folder = temp_dir(scratch)?;
    let name = secrets.to_string();
    let file = folder.path().join("known_hosts");
    std::fs::write(&file, expand_patterns(&hosts, host, port)).map_err(disk_error)?;
    let known =
        russh::keys::known_hosts::known_host_keys_path(host, port, file).unwrap_or_default();
    if known.is_empty() {
        return Err(permanent!(
            "known_hosts in {name} has no key of {host}; add what `ssh-keyscan -p {port} {host}` prints"
        ));
    }
    let identity = run_blocking(move || {
        let passphrase = passphrase.as_deref().filter(|text| !text.is_empty());
        russh::keys::decode_secret_key(&identity.replace('\r', ""), passphrase).map_err(|_| {
            permanent!("identity in {name} is not a private key, or its password is wrong")
        })
    });
    Ok((identity.await?, KnownHosts(known.into_iter().map(|(_, key)| key).collect())))
}

impl Session {
    pub async fn open(url: &Url, secrets: &SourceSecrets, scratch: &Path) -> FetchResult<Self> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let port = url.port().unwrap_or(22);
        let refused = |error: Error| FetchError::Unauthorized(format!("{url}: {error}"));
        let failed = |error: russh::Error| match error {
            russh::Error::UnknownKey => {
                refused(permanent!("its host key is not the one in known_hosts in {secrets}"))
            }
            other => FetchError::Failed(format!("{url}: {other}")),
        };
        let (identity, known) = read_keys(secrets, host, port, scratch).await.map_err(refused)?;
        // A server has several keys, and must be asked for one that is known.
        let algorithms = known.0.iter().flat_map(|key| match key.algorithm() {
            Algorithm::Rsa { .. } => [HashAlg::Sha512, HashAlg::Sha256]
                .map(|hash| Algorithm::Rsa { hash: Some(hash) })
                .into(),
            other => vec![other],
        });
        let mut config = Config::default();
        config.preferred.key = algorithms.collect();
        let mut connection =
            russh::client::connect(Arc::new(config), (host, port), known).await.map_err(failed)?;
        let hash = connection.best_supported_rsa_hash().await.map_err(failed)?;
        let hash = hash.unwrap_or(Some(HashAlg::Sha256));
        let user = Some(url.username()).filter(|user| !user.is_empty()).unwrap_or("git");
        let identity = PrivateKeyWithHashAlg::new(Arc::new(identity), hash);
        if !connection.authenticate_publickey(user, identity).await.map_err(failed)?.success() {
            let error = permanent!("it does not accept the identity in {secrets} for {user}");
            return Err(refused(error));
        }
        let channel = connection.channel_open_session().await.map_err(failed)?;
        channel.exec(false, command(url)).await.map_err(failed)?;
        Ok(Self { channel, _connection: connection })
    }

    /// Reads until `is_complete`, or the end.
    pub async fn read(&mut self, is_complete: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        let mut errors = Vec::new();
        while !is_complete(&output) {
            match self.channel.wait().await {
                Some(ChannelMsg::Data { data }) => output.extend_from_slice(&data),
                Some(ChannelMsg::ExtendedData { data, .. }) => errors.extend_from_slice(&data),
                Some(ChannelMsg::Eof | ChannelMsg::Close) | None => break,
                Some(_) => {}
            }
            if output.len() + errors.len() > MAX_DOWNLOAD_BYTES {
                return Err(transient!("it is larger than 256 MiB"));
            }
        }
        if output.is_empty() {
            let errors = String::from_utf8_lossy(&errors);
            let cause = errors.lines().next().unwrap_or("no answer");
            return Err(transient!("it refused: {cause}; check spec.url"));
        }
        Ok(output)
    }

    pub async fn request(mut self, request: Vec<u8>) -> Result<Vec<u8>> {
        self.channel.data(request.as_slice()).await.map_err(Error::transient)?;
        self.read(|_| false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_in_known_hosts_count_as_in_openssh() {
        for (hosts, port, expected) in [
            ("*.example", 22, "git.example K\n"),
            ("other,g?t.EXAMPLE", 22, "git.example K\n"),
            ("*.example,!git.*", 22, ""),
            ("*.example", 2222, "*.example K\n"),
            ("[*.example]:2222", 2222, "[git.example]:2222 K\n"),
            ("|1|salt|hash", 22, "|1|salt|hash K\n"),
        ] {
            assert_eq!(expand_patterns(&format!("{hosts} K\r\n"), "git.example", port), expected);
        }
    }

    #[test]
    fn a_path_stays_one_word() {
        let command = |url| command(&parse_url(url).unwrap());
        assert_eq!(command("ssh://git@host/~me/a%20b"), "git-upload-pack '~me/a b'");
        assert_eq!(command("ssh://host/a';id;'"), r"git-upload-pack '/a'\'';id;'\'''");
    }
}
