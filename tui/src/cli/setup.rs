//! Installs what machines need, and builds an image.

use std::io::IsTerminal;
use std::path::Path;
use std::process::{Command, Stdio};

use belay_engine::{Context, Error, ErrorKind, MachineOptions, Requirement, Result};

use super::Session;
use super::args::Consent;
use crate::view::Row;

const WITHOUT_APT: &str = "run `belay setup --image IMAGE --kernel FILE`, where IMAGE is an OCI image and FILE is the .deb \
    of Debian 13's cloud kernel, linux-image-VERSION-cloud-amd64";

pub(super) fn run(
    session: &Session,
    packages: Vec<String>,
    image: Option<String>,
    kernel: Option<&Path>,
    consent: Consent,
) -> Result<()> {
    let (engine, mut options) = (&session.engine, MachineOptions::default());
    (options.packages, options.image) = (packages, image);
    kernel.map_or(Ok(()), |package| engine.supply_kernel(package))?;
    let (image, installed) = prepare(session, &options, consent)?;
    if options.image.is_some() {
        engine.set_default_image(&engine.image(&image)?)?;
    }
    let (console, kvm) = (&session.console, session.engine.host().readiness().kvm);
    console.result(
        &serde_json::json!({"image": image, "installed": installed, "emulated": kvm.is_err()}),
        || {
            console.say(format!("machines are ready, with the image {image}"));
            kvm.iter().for_each(|()| console.aside("they run on KVM"));
            kvm.as_ref()
                .err()
                .into_iter()
                .for_each(|why| console.aside(format!("they are emulated, which is slower: {why}")));
            console.aside("create one with `belay sandbox create NAME`");
        },
    );
    Ok(())
}

/// Returns the image's name, and the packages that it installed on the host.
pub(super) fn prepare(
    session: &Session,
    options: &MachineOptions,
    consent: Consent,
) -> Result<(String, Vec<&'static str>)> {
    let (console, host) = (&session.console, session.engine.host());
    let mut missing = session.engine.requirements(options)?;
    let builds_debian = missing.iter().any(|needed| needed.only_for_debian);
    missing.retain(|needed| needed.found.is_none());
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
            let message =
                format!("machines need {}, and there is no {absent} to install with", packages.join(", "));
            return Err(Error::new(ErrorKind::MissingTool, message).with_hint(other_ways(&missing)));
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
    let may_sudo = builds_debian && !host.can_build_images();
    if may_sudo {
        let question = "This user has no user namespace with subordinate ids. Run mmdebstrap through sudo, once, to build the image?";
        console.confirm(consent, "build the image through sudo", || vec![Row::plain(question)])?;
        // Asks for the password now, and not from behind the progress bar.
        as_root(&["true"])?;
    }
    Ok((session.engine.with_host(|host| host.may_sudo = may_sudo).prepare_machine(options)?, packages))
}

/// What the user can do by hand.
fn other_ways(missing: &[Requirement]) -> String {
    let essential: Vec<&str> =
        missing.iter().filter(|needed| !needed.only_for_debian).map(|needed| needed.package).collect();
    let install = format!("install {} as root (Debian's names)", essential.join(" and "));
    match (essential.is_empty(), essential.len() == missing.len()) {
        (true, _) => format!("install them as root, or do without them: {WITHOUT_APT}"),
        (_, true) => install,
        _ => format!("{install}; to do without the others, {WITHOUT_APT}"),
    }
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
