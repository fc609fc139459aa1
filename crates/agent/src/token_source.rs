//! Where a node finds its token.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_link::token::{Ticket, Token};
use farside_node::network::system;
use farside_node::write_private;

use crate::Options;
use crate::state::State;

const USER_DATA: [&str; 2] = ["/etc/vpm/user_data", "/var/lib/cloud/instance/user-data.txt"];
const GUESTINFO: &str = "info-get guestinfo.farside.token";

/// The first token there is: one that was typed, then user data, then VMware's guestinfo.
pub(crate) async fn find(options: &Options) -> Result<Token> {
    let usual = || USER_DATA.map(PathBuf::from).to_vec();
    let files = [
        vec![State::at(&options.state).token()],
        options.user_data.clone().map_or_else(usual, |file| vec![file]),
    ]
    .concat();
    let mut faults = Vec::new();
    for (file, bytes) in files.iter().filter_map(|file| Some((file, std::fs::read(file).ok()?))) {
        match token_in(&bytes) {
            Ok(token) => return Ok(token),
            Err(why) => faults.push(format!("{}: {why}", file.display())),
        }
    }
    for (tool, arguments) in
        [("vmware-rpctool", &[GUESTINFO][..]), ("vmtoolsd", &["--cmd", GUESTINFO])]
    {
        if options.user_data.is_none()
            && let Ok(text) = system(tool, arguments).await
        {
            return token_in(text.as_bytes())
                .map_err(|why| anyhow!("guestinfo.farside.token: {why}"));
        }
    }
    if faults.is_empty() {
        bail!("there is no token; put one in {}, or run `farside site enrol`", files[1].display());
    }
    bail!(faults.join("; "))
}

/// User data often comes in base64, and Windows saves text as UTF-16.
fn token_in(bytes: &[u8]) -> Result<Token, String> {
    let text = String::from_utf8_lossy(bytes).replace('\0', "");
    let decoded = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
    Token::find_in(&decoded.map_or(text, |decoded| String::from_utf8_lossy(&decoded).into()))
}

/// What the node knows of its site: from its enrolment, or until then from its token.
pub(crate) async fn ticket(options: &Options) -> Result<Ticket> {
    match State::at(&options.state).read()? {
        Some(ticket) => Ok(ticket),
        None => Ok(find(options).await?.claims.ticket),
    }
}

/// Leaves a typed token where the node will find it, and tells which site it is for.
pub fn enrol(state: &Path, typed: &[u8]) -> Result<String> {
    let (state, token) = (
        State::at(state),
        token_in(typed).map_err(|why| anyhow!("cannot use what was given: {why}"))?,
    );
    if let Some(ticket) = state.read::<Ticket>()? {
        bail!(
            "this node is enrolled in {}; to start again, stop it and empty {}",
            ticket.site_name(),
            state.folder().display()
        );
    }
    write_private(state.token(), token.expose())?;
    Ok(token.claims.ticket.site_name().to_string())
}
