//! Git over SSH. The server must be in the Secret's `known_hosts`; nothing of this machine's is read.

use std::sync::Arc;

use farside_api::flux::Reason;
use russh::client::{Config, Handle, Handler, Msg};
use russh::keys::{
    Algorithm, HashAlg, PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate,
};
use russh::{Channel, ChannelMsg};
use url::Url;

use super::FAILED;
use crate::halt::Halt;
use crate::source::Keys;
use crate::source::web::MAX_DOWNLOAD_BYTES;
use crate::tool::{Tools, disk_error, off_thread};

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
        shown: &PublicKeyOrCertificate,
    ) -> Result<bool, Self::Error> {
        let PublicKeyOrCertificate::PublicKey { key, .. } = shown else { return Ok(false) };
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

async fn credentials(
    tools: &Tools,
    keys: &Keys,
    host: &str,
    port: u16,
) -> Result<(PrivateKey, KnownHosts), String> {
    let (Some(identity), Some(hosts)) = (keys.text("identity"), keys.text("known_hosts")) else {
        return Err(
            "SSH needs spec.secretRef to name a Secret with the keys identity and known_hosts"
                .into(),
        );
    };
    let (folder, passphrase, name) = (tools.folder()?, keys.text("password"), keys.name());
    let file = folder.path().join("known_hosts");
    std::fs::write(&file, hosts.replace('\r', "")).map_err(disk_error)?;
    let known =
        russh::keys::known_hosts::known_host_keys_path(host, port, file).unwrap_or_default();
    if known.is_empty() {
        return Err(format!(
            "known_hosts in {name} has no key of {host}; add what `ssh-keyscan -p {port} {host}` prints"
        ));
    }
    let identity = off_thread(move || {
        russh::keys::decode_secret_key(
            &identity.replace('\r', ""),
            passphrase.as_deref().filter(|text| !text.is_empty()),
        )
        .map_err(|_| format!("identity in {name} is not a private key, or its password is wrong"))
    });
    Ok((identity.await?, KnownHosts(known.into_iter().map(|(_, key)| key).collect())))
}

impl Session {
    pub async fn open(tools: &Tools, url: &Url, keys: &Keys) -> Result<Self, Halt> {
        let (host, port) =
            (url.host_str().unwrap_or_default().trim_matches(['[', ']']), url.port().unwrap_or(22));
        let refused =
            |why: String| Halt::Failed(Reason::AuthenticationFailed, format!("{url}: {why}"));
        let broken = |error: russh::Error| match error {
            russh::Error::UnknownKey => {
                refused(format!("its host key is not the one in known_hosts in {}", keys.name()))
            }
            other => Halt::Failed(FAILED, format!("{url}: {other}")),
        };
        let (identity, known) = credentials(tools, keys, host, port).await.map_err(refused)?;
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
            russh::client::connect(Arc::new(config), (host, port), known).await.map_err(broken)?;
        let hash = connection
            .best_supported_rsa_hash()
            .await
            .map_err(broken)?
            .unwrap_or(Some(HashAlg::Sha256));
        let user = Some(url.username()).filter(|user| !user.is_empty()).unwrap_or("git");
        let identity = PrivateKeyWithHashAlg::new(Arc::new(identity), hash);
        if !connection.authenticate_publickey(user, identity).await.map_err(broken)?.success() {
            return Err(refused(format!(
                "it does not accept the identity in {} for {user}",
                keys.name()
            )));
        }
        let channel = connection.channel_open_session().await.map_err(broken)?;
        channel.exec(false, command(url)).await.map_err(broken)?;
        Ok(Self { channel, _connection: connection })
    }

    /// Reads until `is_whole`, or the end.
    pub async fn read(&mut self, is_whole: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>, String> {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        while !is_whole(&output) {
            match self.channel.wait().await {
                Some(ChannelMsg::Data { data }) => output.extend_from_slice(&data),
                Some(ChannelMsg::ExtendedData { data, .. }) => errors.extend_from_slice(&data),
                Some(ChannelMsg::Eof | ChannelMsg::Close) | None => break,
                Some(_) => {}
            }
            if output.len() + errors.len() > MAX_DOWNLOAD_BYTES {
                return Err("it is larger than 256 MiB".into());
            }
        }
        if output.is_empty() {
            let said = String::from_utf8_lossy(&errors);
            return Err(format!(
                "it refused: {}; check spec.url",
                said.lines().next().unwrap_or("no answer")
            ));
        }
        Ok(output)
    }

    pub async fn ask(mut self, request: Vec<u8>) -> Result<Vec<u8>, String> {
        self.channel.data(request.as_slice()).await.map_err(|error| error.to_string())?;
        self.read(|_| false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_one_word() {
        let command = |url| command(&parse_url(url).unwrap());
        assert_eq!(command("ssh://git@host/~me/a%20b"), "git-upload-pack '~me/a b'");
        assert_eq!(command("ssh://host/a';id;'"), r"git-upload-pack '/a'\'';id;'\'''");
    }
}
