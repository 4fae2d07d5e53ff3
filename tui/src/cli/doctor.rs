//! `belay doctor`: checks what works on this host, and says how to fix what does not.

use belay_agents::known::Agent;
use belay_backends::info::{SandboxInfo, infos};
use belay_backends::machine::create::try_booting;
use belay_backends::machine::images::list_images;
use belay_backends::machine::readiness::readiness;
use belay_base::error::{Error, Result};
use belay_base::sys::abilities::Ability;
use belay_base::sys::hardware;
use belay_engine::isolation::probe_isolation;
use belay_environment as environment;
use belay_history::host::{DriverKind, Host};
use belay_history::sandbox::{Engine, SandboxState};
use belay_store::Limits;
use belay_themes::Role;
use belay_view::Row;
use belay_view::words::size;
use serde::Serialize;
use serde_json::{Value, json};

use super::console::Console;
use crate::config::Config;

const BOOT_FIX: &str = "run `belay setup`; if that does not help, report it with `belay doctor --json`";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// belay works, but with limitations.
    Limited,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    detail: String,
    fix: Option<String>,
}

impl Check {
    fn ok(name: &str, detail: String) -> Self {
        Self { name: name.to_owned(), status: Status::Ok, detail, fix: None }
    }

    fn limited(name: &str, detail: String, fix: &str) -> Self {
        Self { status: Status::Limited, fix: Some(fix.to_owned()), ..Self::ok(name, detail) }
    }

    fn failed(name: &str, error: &Error) -> Self {
        Self { status: Status::Failed, fix: error.hint(), ..Self::ok(name, error.to_string()) }
    }
}

/// Runs the checks, and returns the exit code: 1 if something keeps belay from working at all.
pub(super) fn run(console: &Console) -> u8 {
    let mut checks = Vec::new();
    let config = Config::load().and_then(|config| Ok((config.themes()?, config)));
    checks.push(match &config {
        Ok((themes, config)) => {
            let source = config
                .path
                .as_ref()
                .map_or_else(|| "the defaults".to_owned(), |path| path.display().to_string());
            Check::ok("settings", format!("{source}, with the theme {}", themes[0].name()))
        }
        Err(error) => Check::failed("settings", error),
    });
    if let Err(error) = check_host(&config.map(|(_, config)| config).unwrap_or_default(), &mut checks) {
        checks.push(Check::failed("store", &error));
    }

    let is_ok = checks.iter().all(|check| check.status != Status::Failed);
    let rows = checks.iter().flat_map(|check| {
        let (mark, role) = match check.status {
            Status::Ok => ("✓", Role::Added),
            Status::Limited => ("!", Role::Warning),
            Status::Failed => ("✗", Role::Error),
        };
        let fix = check
            .fix
            .iter()
            .map(|fix| [Row::new(), Row::new(), Row::of(format!("fix: {fix}"), console.palette[Role::Dim])]);
        std::iter::once([
            Row::of(mark, console.palette[role]),
            Row::plain(&check.name),
            Row::plain(&check.detail),
        ])
        .chain(fix)
    });
    console
        .result(&json!({"ok": is_ok, "checks": checks, "system": system()}), || console.table([""; 3], rows));
    u8::from(!is_ok)
}

/// Collects the system details that a bug report needs. They include no credentials and no project file names.
fn system() -> Value {
    let version_of = |program: &str| {
        let printed = std::process::Command::new(program).arg("--version").output().ok()?.stdout;
        String::from_utf8_lossy(&printed).lines().next().map(str::to_owned)
    };
    let hooks = environment::profile().ok().map(|profile| {
        let state = |agent: &Agent| {
            (agent.name().to_owned(), json!(agent.hook_state(&agent.user_directory(&profile))))
        };
        Value::Object(Agent::ALL.iter().filter(|agent| agent.is_present(&profile)).map(state).collect())
    });
    let uname = rustix::system::uname();
    json!({
        "belay": env!("CARGO_PKG_VERSION"),
        "store_format": belay_catalog::FORMAT,
        "distribution": hardware::distribution(),
        "kernel": uname.release().to_string_lossy(),
        "architecture": uname.machine().to_string_lossy(),
        "processor": hardware::processor(),
        "cores": std::thread::available_parallelism().ok(),
        "memory": hardware::memory(),
        "is_root": rustix::process::geteuid().is_root(),
        "terminal": environment::terminal_type(),
        "store_filesystem": environment::store().ok().and_then(|store| hardware::filesystem_of(&store)),
        "filesystem_here": environment::current_directory().ok().and_then(|here| hardware::filesystem_of(&here)),
        "qemu": version_of("qemu-system-x86_64"),
        "git": version_of("git"),
        "hooks": hooks,
    })
}

fn check_host(config: &Config, checks: &mut Vec<Check>) -> Result<()> {
    let host = environment::host(config.limits)?;
    let lacking = Ability::ALL.into_iter().filter(|own| !own.is_here());
    checks.extend(
        lacking.map(|own| Check { status: Status::Limited, ..Check::failed("system", &own.refusal()) }),
    );
    if Ability::Machines.is_here() {
        check_hypervisor(&host, checks);
    }
    let engine = belay_engine::wiring::open(host, belay_agents::RULES)?;
    engine.store.check_writable()?;
    if Ability::Containers.is_here() {
        check_namespaces(&engine, checks);
    }
    checks.push(check_room(&engine, config.limits)?);
    if Ability::Machines.is_here() {
        check_image(&engine, checks)?;
    }
    check_sandboxes(&engine, checks)
}

fn check_hypervisor(host: &Host, checks: &mut Vec<Check>) {
    let readiness = readiness(host);
    checks.extend(readiness.requirements.iter().map(|needed| match &needed.found {
        Some(path) => Check::ok(needed.package, path.display().to_string()),
        None => Check::limited(
            needed.package,
            format!("not installed; it {}", needed.purpose),
            "`belay setup`; folders work without it",
        ),
    }));
    let fix = "turn on virtualisation, or nested virtualisation in a VM, and join the kvm group";
    checks.push(match (readiness.kvm, readiness.driver) {
        (Ok(()), DriverKind::Kvm) => {
            Check::ok("kvm", "it runs a test program, so machines get the kvm driver".to_owned())
        }
        (Ok(()), _) => Check::ok("kvm", "it works, and BELAY_DRIVER asks for the qemu driver".to_owned()),
        (Err(why), DriverKind::Kvm) => Check::limited(
            "kvm",
            format!("BELAY_DRIVER asks for the kvm driver, so no machine can be made: {why}"),
            &format!("unset it, or {fix}"),
        ),
        (Err(why), _) => Check::limited(
            "kvm",
            format!("machines get the qemu driver and are emulated, several times slower: {why}"),
            fix,
        ),
    });

    checks.push(match readiness.has_landlock {
        _ if !host.confines_qemu => {
            Check::limited("landlock", "QEMU is not confined".to_owned(), "unset BELAY_CONFINE_QEMU")
        }
        true => Check::ok("landlock", "QEMU can reach no file but its own".to_owned()),
        false => Check::limited(
            "landlock",
            "this kernel cannot keep QEMU from your files".to_owned(),
            "use Linux 5.13 or later, with landlock among its security modules",
        ),
    });
}

fn check_namespaces(engine: &Engine, checks: &mut Vec<Check>) {
    checks.push(match probe_isolation() {
        Ok(()) => Check::ok("namespaces", "a folder's checks run apart from the live folder".to_owned()),
        Err(error) => Check { status: Status::Limited, ..Check::failed("namespaces", &error) },
    });

    checks.push(match belay_backends::container::readiness::probe(engine) {
        Ok(None) => {
            Check::ok("containers", "one starts, with an overlay on the home and a network".to_owned())
        }
        Ok(Some(offline)) => Check::limited(
            "containers",
            offline,
            "load the tun module, and give /dev/net/tun mode 666, as distributions do",
        ),
        Err(error) => Check { status: Status::Limited, ..Check::failed("containers", &error) },
    });
}

fn check_room(engine: &Engine, limits: Limits) -> Result<Check> {
    let (used, free) = (engine.store_bytes()?, engine.free_bytes()?);
    let detail = format!(
        "{}: {} of {}, and {} free on its disk",
        engine.host().store.display(),
        size(used),
        size(limits.max_bytes),
        size(free)
    );
    Ok(match used < limits.max_bytes / 10 * 9 && free > limits.min_free_bytes {
        true => Check::ok("store", detail),
        false => Check::limited(
            "store",
            detail,
            "make room with `belay sandbox rm`, or change [store] in config.toml",
        ),
    })
}

fn check_image(engine: &Engine, checks: &mut Vec<Check>) -> Result<()> {
    let image = list_images(engine)?.into_iter().find(|image| image.default);
    checks.push(match &image {
        Some(image) => Check::ok("image", format!("{} is the default", image.name)),
        None => Check::limited(
            "image",
            "the default one is not built yet".to_owned(),
            "`belay setup`, or create a machine",
        ),
    });
    checks.extend(image.map(|_| match try_booting(engine) {
        Ok(monitor) => Check::ok("boot", format!("a machine boots under {monitor}")),
        Err(error) => Check { fix: Some(BOOT_FIX.to_owned()), ..Check::failed("boot", &error) },
    }));
    Ok(())
}

fn check_sandboxes(engine: &Engine, checks: &mut Vec<Check>) -> Result<()> {
    for SandboxInfo { name, state, .. } in infos(&engine.sandboxes()?)? {
        let fix = match state {
            SandboxState::Crashed => {
                format!("`belay sandbox start {name}` starts it again")
            }
            SandboxState::Missing => {
                format!("`belay rewind {name}` if it was deleted, else `belay sandbox relocate {name} PATH`")
            }
            _ => continue,
        };
        checks.push(Check::limited("sandbox", format!("{name}: {state}"), &fix));
    }
    Ok(())
}
