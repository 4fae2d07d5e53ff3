//! Takes the place of `init` where no container can run.

use belay_base::error::Result;
use belay_base::sys::abilities::Ability;
use belay_base::sys::processes::Process;

use super::spec::ContainerSpec;

pub(super) fn find(_: &ContainerSpec) -> Option<Process> {
    None
}

pub(super) fn prepare_layer(_: &ContainerSpec, _: &str) -> Result<()> {
    Err(Ability::Containers.refusal())
}

pub(super) fn try_starting(_: &ContainerSpec) -> Result<Option<String>> {
    Err(Ability::Containers.refusal())
}
