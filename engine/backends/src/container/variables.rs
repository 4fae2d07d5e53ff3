//! The environment of a container's programs: the user's own, without credentials and without the host's services.

use std::ffi::OsString;
use std::path::Path;

use belay_base::masking::mask_named;
use belay_wire::inside::PROGRAM;

use super::spec::ContainerSpec;

/// Variables that name a socket, a display or a directory that a container does not have. The gateway knows the proxies.
const HOST_ONLY: &str = "SSH_AUTH_SOCK SSH_AGENT_PID SSH_TTY GPG_AGENT_INFO GPG_TTY DBUS_SESSION_BUS_ADDRESS DISPLAY WAYLAND_DISPLAY \
    XAUTHORITY DOCKER_HOST TMUX TMUX_PANE STY TMPDIR TMP TEMP PWD OLDPWD HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY";

/// Variables that are needed, whatever their values look like.
const ESSENTIAL: [&str; 4] = ["PATH", "LD_LIBRARY_PATH", "LS_COLORS", "PS1"];

pub(super) fn inherited(spec: &ContainerSpec) -> Vec<(OsString, OsString)> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let path =
        [Path::new(PROGRAM).with_file_name("").components().as_path().as_os_str(), &path].join(":".as_ref());
    let own =
        [("PATH", path), ("HOME", spec.home_path().into()), ("XDG_RUNTIME_DIR", runtime_directory().into())];
    let users = std::env::vars_os()
        .filter(|(name, value)| is_passed(&name.to_string_lossy(), &value.to_string_lossy()));
    users.chain(own.map(|(name, value)| (name.into(), value))).collect()
}

fn is_passed(name: &str, value: &str) -> bool {
    let is_host_only =
        name.starts_with("BELAY_") || HOST_ONLY.split_whitespace().any(|own| own.eq_ignore_ascii_case(name));
    ESSENTIAL.contains(&name) || (!is_host_only && mask_named(name, value) == value)
}

#[test]
fn tools_keep_their_settings_and_lose_their_keys() {
    let kept = [
        ("GIT_AUTHOR_NAME", "A"),
        ("NVM_DIR", "/home/u/.nvm"),
        ("LANG", "C"),
        ("VIRTUAL_ENV", "/p/.venv"),
        ("AWS_REGION", "eu-west-1"),
    ];
    let lost = [
        ("GITHUB_TOKEN", "x"),
        ("AWS_SECRET_ACCESS_KEY", "x"),
        ("OPENAI_API_KEY", "x"),
        ("PGPASSWORD", "x"),
        ("https_proxy", "p"),
        ("DATABASE_URL", "postgres://u:hunter22@h/db"),
    ];
    kept.iter().for_each(|(name, value)| assert!(is_passed(name, value), "{name}"));
    lost.iter().for_each(|(name, value)| assert!(!is_passed(name, value), "{name}"));
}

pub(super) fn runtime_directory() -> String {
    format!("/run/user/{}", rustix::process::geteuid().as_raw())
}
