//! A node's file system: the machine's programs read-only, its own `/etc`, and two folders of the
//! sandbox as `/var/lib` and `/var/log`. Nothing else of the machine is in it.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::StatVfsMountFlags;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind_recursive, mount_change,
    mount_remount, unmount,
};

use super::cgroup;
use crate::layout::NodeId;
use crate::{Layout, Privilege};

/// The kubelet sets these for the whole machine unless they already read so.
const KERNEL_SETTINGS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// What a node's image holds: farside, and the system's `ip` and DHCP client.
pub(super) const TOOLS: &str = "/opt/bin";

/// What udhcpc runs when it has a lease.
const DHCP_SCRIPT: &str = r#"#!/opt/bin/sh
[ "$1" = bound ] && ip address add "$ip/$mask" dev "$interface"
exit 0
"#;

/// With `farside node` gone, the node's init ends, and the node is powered on again.
const REBOOT_SCRIPT: &str = "#!/opt/bin/sh\nkill -KILL \"$FARSIDE_SUPERVISOR\"\n";

/// Builds the file system and makes it the root.
pub(super) fn enter(layout: &Layout, node: NodeId) -> Result<()> {
    let name = &node.folder();
    let config = layout.config()?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let root = RootFs(layout.root().join(name).join("root"));
    root.mount("tmpfs", "/", "mode=755")?;
    for folder in ["/usr", "/bin", "/sbin", "/lib", "/lib64"].map(Path::new) {
        if let Ok(target) = fs::read_link(folder) {
            symlink(target, root.host_path(folder))?;
        } else if folder.exists() {
            root.bind_read_only(folder, folder)?;
        }
    }
    fs::create_dir_all(layout.logs(name))?;
    fs::create_dir_all(layout.var_lib(name))?;
    root.bind(&layout.var_lib(name), "/var/lib")?;
    root.bind(&layout.logs(name), "/var/log")?;
    for folder in ["/run", "/tmp", "/etc"] {
        fs::create_dir(root.host_path(folder))?;
    }
    symlink("../run", root.host_path("/var/run"))?;
    let tools = Path::new(TOOLS);
    root.bind_read_only(&std::env::current_exe()?, &tools.join("farside"))?;
    let busybox = config.programs.path(farside_artifacts::Program::Busybox)?;
    root.bind_read_only(busybox, &tools.join("busybox"))?;
    for tool in ["ip", "sh", "udhcpc"] {
        symlink("busybox", root.host_path(tools.join(tool)))?;
    }

    root.write_etc(node)?;
    let user_data = fs::read(layout.user_data(node))?;
    farside_node::write_private(root.host_path("/etc/vpm/user_data"), user_data)?;
    let dhcp_script = "/etc/udhcpc/default.script".into();
    for (path, text) in [(dhcp_script, DHCP_SCRIPT), (tools.join("reboot"), REBOOT_SCRIPT)] {
        let script = farside_node::write_private(root.host_path(path), text)?;
        fs::set_permissions(script, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    }
    root.mount_kernel(config.privilege == Some(Privilege::Root))?;

    std::env::set_current_dir(&root.0)?;
    rustix::process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    // The kubelet needs mounts to propagate. They are cut off from the machine's by now.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    Ok(())
}

struct RootFs(PathBuf);

impl RootFs {
    fn host_path(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.0.join(inside.as_ref().strip_prefix("/").unwrap_or(inside.as_ref()))
    }

    fn mount(&self, kind: &str, inside: &str, options: &str) -> Result<()> {
        let target = self.host_path(inside);
        fs::create_dir_all(&target)?;
        mount(kind, target, kind, MountFlags::empty(), CString::new(options)?.as_c_str())
            .with_context(|| format!("cannot mount {kind} on {inside}"))
    }

    fn bind(&self, source: &Path, inside: impl AsRef<Path>) -> Result<()> {
        let target = self.host_path(inside);
        if source.is_dir() {
            fs::create_dir_all(&target)?;
        } else if !target.exists() {
            fs::create_dir_all(target.parent().unwrap_or(&self.0))?;
            fs::write(&target, "")?;
        }
        mount_bind_recursive(source, &target)
            .with_context(|| format!("cannot bind {}", source.display()))
    }

    fn bind_read_only(&self, source: &Path, inside: &Path) -> Result<()> {
        self.bind(source, inside)?;
        // A user namespace may not lift the restrictions that a mount came with.
        let existing = rustix::fs::statvfs(source)?.f_flag;
        let mut flags =
            MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
        flags.set(MountFlags::NOEXEC, existing.contains(StatVfsMountFlags::NOEXEC));
        mount_remount(self.host_path(inside), flags, "")
            .with_context(|| format!("cannot protect {}", source.display()))
    }

    fn write_etc(&self, node: NodeId) -> Result<()> {
        let name = node.name();
        for (file, content) in [
            ("hostname", format!("{name}\n")),
            ("hosts", format!("127.0.0.1 localhost {name}\n")),
            ("machine-id", farside_api::sha256_hex(node.folder().as_bytes())[..32].into()),
            ("passwd", "root:x:0:0:root:/:/bin/sh\n".into()),
            ("group", "root:x:0:\n".into()),
            ("resolv.conf", String::new()),
            ("os-release", "PRETTY_NAME=\"Farside sandbox\"\nIMAGE_VERSION=1\n".into()),
        ] {
            fs::write(self.host_path("/etc").join(file), content)?;
        }
        if let Ok(libraries) = fs::read("/etc/ld.so.cache") {
            fs::write(self.host_path("/etc/ld.so.cache"), libraries)?;
        }
        Ok(())
    }

    fn mount_kernel(&self, is_root: bool) -> Result<()> {
        self.mount("proc", "/proc", "")?;
        for device in ["null", "zero", "full", "random", "urandom", "tty"] {
            self.bind(&Path::new("/dev").join(device), format!("/dev/{device}"))?;
        }
        symlink("/proc/self/fd", self.host_path("/dev/fd"))?;
        self.mount("tmpfs", "/dev/shm", "")?;
        self.mount("sysfs", "/sys", "")?;
        if !is_root {
            return self.bind(Path::new("/sys/fs/cgroup"), "/sys/fs/cgroup");
        }
        self.bind(Path::new("/dev/kmsg"), "/dev/kmsg")?;
        for (index, (setting, value)) in KERNEL_SETTINGS.into_iter().enumerate() {
            let fake = self.host_path(format!("/run/setting-{index}"));
            fs::write(&fake, value)?;
            self.bind(&fake, format!("/proc/sys/{setting}"))?;
        }
        self.mount_cgroups()?;
        Ok(mount_remount(self.host_path("/sys"), MountFlags::BIND | MountFlags::RDONLY, "")?)
    }

    /// Mounted anew in the site's cgroup namespace, each shows the site's cgroup as its root.
    fn mount_cgroups(&self) -> Result<()> {
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let groups = cgroup::version_1_groups(&membership);
        if groups.is_empty() {
            return self.mount("cgroup2", "/sys/fs/cgroup", "");
        }
        self.mount("tmpfs", "/sys/fs/cgroup", "mode=755")?;
        for controllers in groups {
            let folder = controllers.trim_start_matches("name=");
            let none = if folder == controllers { "" } else { "none," };
            self.mount(
                "cgroup",
                &format!("/sys/fs/cgroup/{folder}"),
                &format!("{none}{controllers}"),
            )?;
            for name in folder.split(',').filter(|name| *name != folder) {
                symlink(folder, self.host_path(format!("/sys/fs/cgroup/{name}")))?;
            }
        }
        Ok(())
    }
}
