//! Creates machines. A new machine is a fork of a template, which is an image that has already been booted.

use std::path::Path;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::names::SandboxName;
use belay_catalog::sandboxes;
use belay_history::access::{Access, ThrowawaySettings};
use belay_history::capture::register;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::spans::traced;
use belay_history::state::State;

use super::artifacts;
use super::fallback::{accelerator_for, with_accelerator};
use super::mount::MountSpec;
use super::spec::MachineSpec;
use super::state::Hardware;
use crate::create::{check_ports_are_free, start_new};
use crate::machine::options::MachineOptions;
use crate::machine::spec::Template;
use crate::machine::template;
use crate::program::ask_host;
use crate::supervised::network::presets::Wanted;

fn find_template(engine: &Engine, options: &MachineOptions) -> Result<(Template, Hardware)> {
    with_accelerator(engine, options, |accelerator| {
        let hardware = options.hardware(accelerator)?;
        Ok((template::template(engine, options, hardware, accelerator)?, hardware))
    })
}

/// Boots the default image as for a new machine, then discards it. Returns the monitor's name and version.
pub fn try_booting(engine: &Engine) -> Result<String> {
    let options = MachineOptions::default();
    with_accelerator(engine, &options, |accelerator| template::try_booting(engine, &options, accelerator))
}

/// Builds the image and template in advance, so that [`create_machine`] is quick. Returns the
/// image's name.
pub fn prepare_machine(engine: &Engine, options: &MachineOptions) -> Result<String> {
    Ok(find_template(engine, options)?.0.name)
}

/// Creates a machine and starts it, getting its image first if that is not in the store.
pub fn create_machine(engine: &Engine, name: &SandboxName, options: &MachineOptions) -> Result<Sandbox> {
    create_machine_as(engine, name, options, None)
}

pub fn create_machine_as(
    engine: &Engine,
    name: &SandboxName,
    options: &MachineOptions,
    throwaway: Option<ThrowawaySettings>,
) -> Result<Sandbox> {
    // Validate the whole request before any slow work begins.
    engine.store.read(|db| sandboxes::check_name_is_free(db, name))?;
    options.hardware(accelerator_for(engine, options)?)?;
    let mounts = MountSpec::all(engine, &options.mounts, &options.filters)?;
    let wanted = options.allow.iter().map(|text| text.parse()).collect::<Result<Vec<Wanted>>>()?;
    check_ports_are_free(&options.publish)?;

    let (image, hardware) = find_template(engine, options)?;
    // Another process may remove the image meanwhile. The lease keeps its objects from being collected.
    let _lease = engine.store.lease(&*engine.reporter)?;
    if !mounts.is_empty() {
        let files = artifacts::files(engine, image.state.disk)?;
        mounts.iter().try_for_each(|mount| mount.check_place(&files))?;
    }
    let state: State = Arc::new(image.state.clone());
    let mut spec = MachineSpec {
        git_settings: git_settings(engine, mounts.first().map(|mount| mount.folder.root.path())),
        hardware,
        image,
        mounts,
        access: Access { published: options.publish.clone(), throwaway, ..Access::default() },
        copies: None,
    };
    for wanted in wanted {
        let rules = wanted.rules(engine, &spec, &spec.access.policy, true)?;
        spec.access.policy.extend(rules);
    }
    traced(engine.continuing(tracing::info_span!("create", belay.sandbox = %name)), || {
        let sandbox = register(engine, name, &spec, &state, None)?;
        start_new(&sandbox).map(|()| sandbox)
    })
}

/// The name and email address that git on the host uses in `project`. They may depend on the directory.
fn git_settings(engine: &Engine, project: Option<&Path>) -> String {
    let script = r#"git -C "$1" config -z --get-regexp '^user\.(name|email)$'"#;
    let printed = ask_host(engine, script, &[project.and_then(Path::to_str).unwrap_or("/")]);
    let line = |setting: &str| {
        let (name, value) = setting.strip_prefix("user.")?.split_once('\n')?;
        Some(format!(
            "{name} = \"{}\"\n",
            value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ")
        ))
    };
    format!("[user]\n{}", String::from_iter(printed.split('\0').filter_map(line)))
}
