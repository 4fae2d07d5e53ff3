//! What belay can do only on some systems.

use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Ability {
    Machines,
    Containers,
    /// Running a program in a copy of a folder that stands at the folder's path.
    FolderCopies,
}

impl Ability {
    pub const ALL: [Self; 3] = [Self::Machines, Self::Containers, Self::FolderCopies];

    pub const fn is_here(self) -> bool {
        match self {
            Self::Machines => cfg!(machines),
            Self::Containers | Self::FolderCopies => cfg!(sys = "linux"),
        }
    }

    pub fn check(self) -> Result<()> {
        if self.is_here() { Ok(()) } else { Err(self.refusal()) }
    }

    pub fn refusal(self) -> Error {
        let (need, instead) = match self {
            Self::Machines if Self::Containers.is_here() => {
                ("machines need Linux on x86-64", "use a container or a folder")
            }
            Self::Machines => ("machines need Linux on x86-64", "use a folder"),
            Self::Containers => ("containers need Linux", "use a folder"),
            Self::FolderCopies => (
                "checks, diff drivers and shells in the past need Linux",
                "`belay fork --from REF` makes a copy of a checkpoint",
            ),
        };
        let here = match () {
            () if cfg!(sys = "portable") => "the portable build of belay",
            () if cfg!(sys = "macos") => "macOS",
            () => std::env::consts::ARCH,
        };
        Error::new(ErrorKind::Unsupported, format!("{need}, and this is {here}")).with_hint(instead)
    }
}
