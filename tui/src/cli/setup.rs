//! Installs what machines need, and builds an image.

use std::io::IsTerminal;
use std::process::{Command, Stdio};
use std::sync::Arc;

use belay_engine::{Context, Engine, Error, ErrorKind, MachineOptions, Result};

use super::Session;
use super::args::Consent;
use crate::view::Row;

pub(super) fn run(session: &Session, packages: Vec<String>, consent: Consent) -> Result<()> {
    let mut options = MachineOptions::default();
    options.packages = packages;
    let installed = prepare(session, &options, consent)?;
    let (console, kvm) = (&session.console, session.engine.host().readiness().kvm);
    console.result(&serde_json::json!({"installed": installed, "emulated": kvm.is_err()}), || {
        console.say("machines are ready");
        kvm.iter().for_each(|()| console.aside("they run on KVM"));
        kvm.as_ref()
            .err()
            .into_iter()
            .for_each(|why| console.aside(format!("they are emulated, which is slower: {why}")));
        console.aside("create one with `belay sandbox create NAME`");
    });
    Ok(())
}

/// Returns the packages that it installed on the host.
pub(super) fn prepare(
    session: &Session,
    options: &MachineOptions,
    consent: Consent,
) -> Result<Vec<&'static str>> {
    let (console, mut host) = (&session.console, session.engine.host().clone());
    let has_image = session.engine.has_image(options)?;
    let mut missing = host.requirements();
    missing.retain(|needed| needed.found.is_none() && !(has_image && needed.only_for_building));
    let packages: Vec<&str> = missing.iter().map(|needed| needed.package).collect();
    let is_root = rustix::process::geteuid().is_root();
    if !missing.is_empty() {
        let on_path = |program: &str| {
            std::env::split_paths(&host.search_path).any(|directory| directory.join(program).is_file())
        };
        if let Some(absent) = ["apt-get", "sudo"]
            .into_iter()
            .take(if is_root { 1 } else { 2 })
            .find(|program| !on_path(program))
        {
            return Err(Error::new(
                ErrorKind::MissingTool,
                format!("machines need {}, and there is no {absent} to install with", packages.join(", ")),
            )
            .with_hint("install them as root; those are their names on Debian and Ubuntu"));
        }
        console.confirm(consent, &format!("install {}", packages.join(", ")), || {
            let listed = missing
                .iter()
                .map(|needed| Row::plain(format!("  {:24} {}", needed.package, needed.purpose)));
            let question =
                Row::plain(format!("Install them with {}apt-get?", if is_root { "" } else { "sudo " }));
            [Row::plain("Machines need these packages:")]
                .into_iter()
                .chain(listed)
                .chain([question])
                .collect()
        })?;
        console.tell(Row::plain(format!("installing {}", packages.join(", "))));
        // One broken source fails the update, and the install may work all the same.
        let _ = as_root(&["apt-get", "-qq", "update"]);
        as_root(
            &[
                &[
                    "env",
                    "DEBIAN_FRONTEND=noninteractive",
                    "apt-get",
                    "-qq",
                    "install",
                    "-y",
                    "--no-install-recommends",
                ],
                &packages[..],
            ]
            .concat(),
        )?;
    }
    if !has_image && !host.can_build_images() {
        let question = "This user has no user namespace with subordinate ids. Run mmdebstrap through sudo, once, to build the image?";
        console.confirm(consent, "build the image through sudo", || vec![Row::plain(question)])?;
        // Asks for the password now, and not from behind the progress bar.
        as_root(&["true"])?;
        host.may_sudo = true;
    }
    Engine::open(host)?.with_reporter(Arc::<_>::clone(console) as _).prepare_machine(options)?;
    Ok(packages)
}

fn as_root(words: &[&str]) -> Result<()> {
    let sudo: &[&str] = match () {
        () if rustix::process::geteuid().is_root() => &[],
        () if std::io::stdin().is_terminal() => &["sudo"],
        () => &["sudo", "--non-interactive"],
    };
    let words = [sudo, words].concat();
    let status = Command::new(words[0])
        .args(&words[1..])
        .stdout(Stdio::null())
        .status()
        .doing(format_args!("run {}", words[0]))?;
    if status.success() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::MissingTool, format!("`{}` ended with {status}", words.join(" ")))
        .with_hint("run it yourself, then try again"))
}
