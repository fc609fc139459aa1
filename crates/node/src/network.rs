//! The machine's interfaces and routes, through the system's own `ip` and DHCP client.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use farside_artifacts::child_command;

use crate::output_of;

/// Each client, and what keeps it in the foreground on an interface that is named last.
const DHCP_CLIENTS: [(&str, &[&str]); 3] =
    [("dhclient", &["-d"]), ("dhcpcd", &["-4", "-B"]), ("udhcpc", &["-f", "-i"])];
pub(crate) const DEFAULT_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// The first of `names` in the first folder of PATH that has any. Links are kept, as busybox
/// goes by its name.
fn find_system_program(names: &[&str]) -> Option<(usize, Command)> {
    let path = format!("{}:{DEFAULT_PATH}", std::env::var("PATH").unwrap_or_default());
    let mut candidates = path.split(':').flat_map(|folder| {
        names.iter().enumerate().map(move |(index, name)| (index, Path::new(folder).join(name)))
    });
    let (index, program) =
        candidates.find(|(_, program)| program.is_absolute() && program.is_file())?;
    let mut command = child_command(program);
    command.env("PATH", &path);
    Some((index, command))
}

/// Runs one of the system's programs.
pub async fn run_system_program(name: &str, arguments: &[&str]) -> Result<String> {
    let (_, mut command) = find_system_program(&[name])
        .with_context(|| format!("this machine has no `{name}`; install it"))?;
    command.args(arguments);
    output_of(command).await
}

/// `words` are ours, and hold no text with a space in it.
pub async fn ip(words: &str) -> Result<String> {
    let arguments: Vec<_> = words.split(' ').collect();
    run_system_program("ip", &arguments).await.with_context(|| format!("ip {words}"))
}

/// The physical interfaces, lowest name first. A machine that has none, such as a container,
/// counts those that are named like Ethernet.
pub(crate) fn physical_interfaces(root: &Path) -> Vec<String> {
    let all: Vec<_> =
        std::fs::read_dir(root.join("sys/class/net")).into_iter().flatten().flatten().collect();
    let name = |entry: &std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let mut names: Vec<_> =
        all.iter().filter(|entry| entry.path().join("device").exists()).map(name).collect();
    if names.is_empty() {
        let is_ethernet = |name: &String| name.starts_with("eth") || name.starts_with("en");
        names.extend(all.iter().map(name).filter(is_ethernet));
    }
    names.sort_by_cached_key(|name| natural_order(name));
    names
}

/// Sorts eth2 before eth10.
fn natural_order(name: &str) -> Vec<(Vec<u8>, u64)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| {
        String::from_utf8_lossy(run).parse().map_or((run.into(), 0), |number| (Vec::new(), number))
    })
    .collect()
}

/// The interface that leads to the hub.
pub fn uplink_interface(chosen: Option<&str>) -> Result<String> {
    let Some(name) = chosen else {
        let first = physical_interfaces(Path::new("/")).into_iter().next();
        return first.context("there is no physical interface; name one with --interface");
    };
    let exists = !name.contains(['/', ' ']) && Path::new("/sys/class/net").join(name).exists();
    anyhow::ensure!(exists, "there is no interface {name:?}; correct --interface");
    Ok(name.into())
}

/// The interface's IPv4 addresses, without link-local ones.
pub async fn addresses(interface: &str) -> Result<Vec<Ipv4Addr>> {
    let listed = ip(&format!("-o -4 address show dev {interface}")).await?;
    let address = |line: &str| {
        line.split_once(" inet ")?.1.split(['/', ' ']).next()?.parse::<Ipv4Addr>().ok()
    };
    Ok(listed.lines().filter_map(address).filter(|address| !address.is_link_local()).collect())
}

pub fn dhcp_client(interface: &str) -> Result<Command> {
    let found = find_system_program(&DHCP_CLIENTS.map(|(name, _)| name));
    let (index, mut client) = found.context(
        "there is no dhclient, dhcpcd or udhcpc; install one, or put an address in the token",
    )?;
    client.args(DHCP_CLIENTS[index].1).arg(interface);
    Ok(client)
}

pub async fn set_dns(interface: &str, servers: &[IpAddr]) -> Result<()> {
    let file = Path::new("/etc/resolv.conf");
    let servers = servers.iter().map(ToString::to_string).collect::<Vec<_>>();
    if std::fs::read_link(file).is_ok_and(|target| target.to_string_lossy().contains("systemd")) {
        let arguments: Vec<_> =
            ["dns", interface].into_iter().chain(servers.iter().map(String::as_str)).collect();
        return run_system_program("resolvectl", &arguments).await.map(drop);
    }
    let lines: String = servers.iter().map(|server| format!("nameserver {server}\n")).collect();
    std::fs::write(file, lines).context("cannot write /etc/resolv.conf")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_physical_name_comes_first() {
        for (folders, expected) in [
            ("eth10/device eth2/device eth1 lo docker0", "eth2 eth10"),
            ("enp10s0/device enp2s10/device enp2s9/device", "enp2s9 enp2s10 enp10s0"),
            ("lo eth0 veth0 br0", "eth0"),
        ] {
            let root = tempfile::tempdir().unwrap();
            for folder in folders.split(' ') {
                std::fs::create_dir_all(root.path().join("sys/class/net").join(folder)).unwrap();
            }
            assert_eq!(physical_interfaces(root.path()).join(" "), expected);
        }
    }
}
