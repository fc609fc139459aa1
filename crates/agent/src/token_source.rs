//! Where a node finds its token.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_link::token::{EnrolmentConfig, Token};
use farside_node::network::run_system_program;
use farside_node::write_private;

use crate::Options;
use crate::state::StateDir;

const USER_DATA: [&str; 2] = ["/etc/vpm/user_data", "/var/lib/cloud/instance/user-data.txt"];
const GUESTINFO: &str = "info-get guestinfo.farside.token";

/// The first token there is: one that was typed, then user data, then VMware's guestinfo.
pub(crate) async fn find(options: &Options) -> Result<Token> {
    let default_files = || USER_DATA.map(PathBuf::from).to_vec();
    let mut files = options.user_data.clone().map_or_else(default_files, |file| vec![file]);
    files.insert(0, StateDir::new(&options.state).token());
    let mut errors = Vec::new();
    for (file, bytes) in files.iter().filter_map(|file| Some((file, std::fs::read(file).ok()?))) {
        match decode_token(&bytes) {
            Ok(token) => return Ok(token),
            Err(error) => errors.push(format!("{}: {error}", file.display())),
        }
    }
    let tools = [("vmware-rpctool", &[GUESTINFO][..]), ("vmtoolsd", &["--cmd", GUESTINFO])];
    for (tool, arguments) in tools {
        if options.user_data.is_none()
            && let Ok(text) = run_system_program(tool, arguments).await
        {
            let token = decode_token(text.as_bytes());
            return token.map_err(|error| anyhow!("guestinfo.farside.token: {error}"));
        }
    }
    if errors.is_empty() {
        bail!("there is no token; put one in {}, or run `farside site enrol`", files[1].display());
    }
    bail!(errors.join("; "))
}

/// User data often comes in base64, and Windows saves text as UTF-16.
fn decode_token(bytes: &[u8]) -> farside_api::Result<Token> {
    let text = String::from_utf8_lossy(bytes).replace('\0', "");
    let decoded = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
    Token::find_in(&decoded.map_or(text, |decoded| String::from_utf8_lossy(&decoded).into()))
}

/// What the node knows of its site: from its enrolment, or until then from its token.
pub(crate) async fn enrolment(options: &Options) -> Result<EnrolmentConfig> {
    match StateDir::new(&options.state).read()? {
        Some(enrolment) => Ok(enrolment),
        None => Ok(find(options).await?.claims.enrolment),
    }
}

/// Saves a token that a user typed where the node will find it, and returns its site.
pub fn enrol(state: &Path, input: &[u8]) -> Result<String> {
    let state = StateDir::new(state);
    let token =
        decode_token(input).map_err(|error| anyhow!("cannot use what was given: {error}"))?;
    if let Some(enrolment) = state.read::<EnrolmentConfig>()? {
        let site = enrolment.site_name();
        let folder = state.folder().display();
        bail!("this node is enrolled in {site}; to start again, stop it and empty {folder}");
    }
    write_private(state.token(), token.expose())?;
    Ok(token.claims.enrolment.site_name().to_string())
}
