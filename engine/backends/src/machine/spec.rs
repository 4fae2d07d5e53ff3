//! A machine's settings, as the catalog keeps them.

use std::any::Any;

use belay_base::error::{Error, Result};
use belay_history::access::Access;
use belay_history::sandbox::Sandbox;
use belay_image::account::Defaults;
use belay_image::kernel::Kernel;
use serde::{Deserialize, Serialize};

use super::state::{Hardware, MachineState};
use crate::machine::mount::MountSpec;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineSpec {
    pub hardware: Hardware,
    /// The whole template, kept for its kernel and because presets must be read from files that no guest has written.
    pub image: Template,
    pub mounts: Vec<MountSpec>,
    #[serde(flatten)]
    pub access: Access,
    /// For a fork or an import: the name of the directory in the store that holds the copies of the mounts.
    pub copies: Option<String>,
    /// The user's name and email address, in the format of git's settings.
    #[serde(default)]
    pub git_settings: String,
}

impl MachineSpec {
    /// The settings of `sandbox`. Fails if it is not a machine.
    pub fn of(sandbox: &Sandbox) -> Result<&Self> {
        let other_kind = || {
            Error::usage(format!("{} is a {}", sandbox.name, sandbox.kind()))
                .with_hint("this is for machines")
        };
        (&*sandbox.backend as &dyn Any).downcast_ref().ok_or_else(other_kind)
    }

    /// The user and group ids that the machine's programs run as.
    pub fn owner(&self) -> (u32, u32) {
        let user = &self.image.defaults.account.user;
        (user.uid, user.gid)
    }
}

/// An image that has been booted and saved. New machines are made from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Template {
    pub name: String,
    pub kernel: Kernel,
    pub state: MachineState,
    pub defaults: Defaults,
}
