//! Whether this host can run containers, and what to do if it cannot.

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_history::sandbox::Engine;

use super::create::{ContainerOptions, new_spec};
use super::init::Init;

/// Starts an empty container and ends it again. Returns why it has no network, if it has none.
pub fn probe(engine: &Engine) -> Result<Option<String>> {
    let scratch = [tempfile::tempdir(), tempfile::tempdir_in(engine.store.directory())];
    let [project, storage] = scratch.map(|made| made.doing("try a container"));
    let (project, storage) = (project?, storage?);
    let spec = new_spec(engine, storage.path(), &ContainerOptions::new(project.path()))?;
    let offline = Init::start(&spec, "belay", 0).map(|init| init.offline.as_deref().map(no_network));
    // The directory is deleted when it is dropped, which works only once an overlay's work directory can be entered.
    super::init::clear_work(&spec).and(offline)
}

/// Whether AppArmor denies user namespaces to programs without a profile, as on Ubuntu 24.04.
pub fn needs_apparmor_profile() -> bool {
    std::fs::read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        .is_ok_and(|value| value.starts_with(b"1"))
}

/// What to do on a host that does not let belay create a user namespace.
pub fn advice_on_namespaces() -> &'static str {
    match needs_apparmor_profile() {
        true => "AppArmor denies them; `belay setup --apparmor` installs a profile for belay",
        false => {
            "allow this user to make user namespaces (sysctl user.max_user_namespaces), or use a machine"
        }
    }
}

pub(super) fn no_namespaces(why: &str) -> Error {
    Error::new(
        ErrorKind::Incompatible,
        format!("a container needs user namespaces, and there are none here: {why}"),
    )
    .with_hint(advice_on_namespaces())
}

pub(super) fn no_overlay(why: &str) -> Error {
    Error::new(ErrorKind::Incompatible, format!("a container needs an overlay, and the kernel refuses one on {why}"))
        .with_hint("that takes Linux 5.13, and a store on a local filesystem such as ext4, XFS or btrfs; BELAY_HOME moves the store")
}

pub(super) fn no_network(why: &str) -> String {
    format!("containers reach no host, since /dev/net/tun cannot be used: {why}")
}
