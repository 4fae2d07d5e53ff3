//! Takes the place of `template` where no machine can run.

use belay_base::error::Result;
use belay_base::sys::abilities::Ability;
use belay_history::sandbox::Engine;

use super::driver::Accelerator;
use super::options::MachineOptions;
use super::spec::{MachineSpec, Template};
use super::state::Hardware;

pub fn template(_: &Engine, _: &MachineOptions, _: Hardware, _: Accelerator) -> Result<Template> {
    Err(Ability::Machines.refusal())
}

pub fn try_booting(_: &Engine, _: &MachineOptions, _: Accelerator) -> Result<String> {
    Err(Ability::Machines.refusal())
}

pub fn ask(_: &Engine, _: &MachineSpec, _: &str) -> Result<String> {
    Err(Ability::Machines.refusal())
}
