//! Installs what machines need, and builds an image.

use std::io::IsTerminal;
use std::path::Path;
use std::process::{Command, Stdio};

use belay_backends::machine::create::prepare_machine;
use belay_backends::machine::images::{find_image, list_images, set_default_image};
use belay_backends::machine::options::MachineOptions;
use belay_backends::machine::readiness::{readiness, requirements};
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::sys::abilities::Ability;
use belay_engine::isolation::apparmor_profile;
use belay_image::acquire::supply_kernel;
use belay_image::tools::{PackageManager, can_build_images, can_have_mmdebstrap, package_manager};
use belay_view::Row;

use super::Session;
use super::args::Consent;

/// The default image on a host that cannot build belay's own. It is Debian 13 with git, curl and Python.
const READY_IMAGE: &str = "buildpack-deps:trixie-scm";
const APPARMOR_PROFILE: &str = "/etc/apparmor.d/belay";

/// Installs an AppArmor profile that lets belay create the user namespaces in which a folder's checks run.
pub(super) fn install_apparmor_profile(session: &Session, consent: Consent) -> Result<()> {
    Ability::Containers.check()?;
    let (console, profile) = (&session.console, apparmor_profile(&session.engine.host().program));
    console.confirm(consent, "install an AppArmor profile", || {
        let question = format!("Write this to {APPARMOR_PROFILE} as root, and load it?");
        profile.lines().map(|line| Row::plain(format!("  {line}"))).chain([Row::plain(question)]).collect()
    })?;
    as_root(&[
        "sh",
        "-c",
        r#"printf %s "$1" > "$2" && apparmor_parser --replace "$2""#,
        "sh",
        &profile,
        APPARMOR_PROFILE,
    ])?;
    console.result(&serde_json::json!({"profile": APPARMOR_PROFILE}), || {
        console.say(format!("{APPARMOR_PROFILE} is loaded"))
    });
    Ok(())
}

pub(super) fn run(
    session: &Session,
    packages: Vec<String>,
    image: Option<String>,
    kernel: Option<&Path>,
    consent: Consent,
) -> Result<()> {
    Ability::Machines.check()?;
    let (engine, mut options) = (&session.engine, MachineOptions::default());
    (options.packages, options.image) = (packages, image);
    if options.packages.is_empty()
        && !can_have_mmdebstrap(engine.host())
        && !list_images(engine)?.iter().any(|image| image.default)
    {
        options.image.get_or_insert_with(|| READY_IMAGE.to_owned());
    }
    kernel.map_or(Ok(()), |package| supply_kernel(engine, package))?;
    let (image, installed) = prepare(session, &options, consent)?;
    if options.image.is_some() {
        set_default_image(engine, &find_image(engine, &image)?)?;
    }
    let (console, kvm) = (&session.console, readiness(session.engine.host()).kvm);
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

/// Installs missing host packages and prepares the image. Returns the image's name and the packages installed.
pub(super) fn prepare(
    session: &Session,
    options: &MachineOptions,
    consent: Consent,
) -> Result<(String, Vec<&'static str>)> {
    let (console, host) = (&session.console, session.engine.host());
    let mut missing = requirements(&session.engine, options)?;
    let builds_debian = missing.iter().any(|needed| needed.only_for_debian);
    missing.retain(|needed| needed.found.is_none());
    let packages: Vec<&str> = missing.iter().map(|needed| needed.package).collect();
    let is_root = rustix::process::geteuid().is_root();
    if !missing.is_empty() {
        let has_sudo =
            std::env::split_paths(&host.search_path).any(|directory| directory.join("sudo").is_file());
        let needs = format!("machines need {}", packages.join(", "));
        let manager = match package_manager(host) {
            _ if builds_debian && !can_have_mmdebstrap(host) => {
                return Err(Error::new(
                    ErrorKind::MissingTool,
                    "belay's own image needs mmdebstrap, and there is no apt-get to install it with",
                )
                .with_hint("`belay setup` without --package fetches a ready image instead"));
            }
            Some(manager) if is_root || has_sudo => manager,
            manager => {
                let absent = if manager.is_some() { "sudo" } else { "apt-get, dnf or pacman" };
                return Err(Error::new(
                    ErrorKind::MissingTool,
                    format!("{needs}, and there is no {absent} to install with"),
                )
                .with_hint("install them as root, then run `belay setup` again"));
            }
        };
        console.confirm(consent, &format!("install {}", packages.join(", ")), || {
            let listed = missing
                .iter()
                .map(|needed| Row::plain(format!("  {:24} {}", needed.package, needed.purpose)));
            let question = Row::plain(format!(
                "Install them with {}{}?",
                if is_root { "" } else { "sudo " },
                manager.program()
            ));
            [Row::plain("Machines need these packages:")]
                .into_iter()
                .chain(listed)
                .chain([question])
                .collect()
        })?;
        console.tell(Row::plain(format!("installing {}", packages.join(", "))));
        install(manager, &packages)?;
    }
    let may_sudo = builds_debian && !can_build_images(host);
    if may_sudo {
        let question = "This user has no user namespace with subordinate ids. Run mmdebstrap through sudo, once, to build the image?";
        console.confirm(consent, "build the image through sudo", || vec![Row::plain(question)])?;
        // Make sudo ask for the password here, before the progress bar can hide its prompt.
        as_root(&["true"])?;
    }
    Ok((prepare_machine(&session.engine.with_host(|host| host.may_sudo = may_sudo), options)?, packages))
}

fn install(manager: PackageManager, packages: &[&str]) -> Result<()> {
    let command: &[&str] = match manager {
        PackageManager::Apt => {
            // One broken package source fails the update, but the install may still work.
            let _ = as_root(&["apt-get", "-qq", "update"]);
            &[
                "env",
                "DEBIAN_FRONTEND=noninteractive",
                "apt-get",
                "-qq",
                "install",
                "-y",
                "--no-install-recommends",
            ]
        }
        PackageManager::Dnf => &["dnf", "install", "-y"],
        PackageManager::Pacman => &["pacman", "-S", "--needed", "--noconfirm"],
    };
    as_root(&[command, packages].concat())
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
