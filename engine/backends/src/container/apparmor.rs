//! Tells why a host may deny user namespaces.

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
