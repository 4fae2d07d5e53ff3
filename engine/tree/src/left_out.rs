//! Why a checkpoint does not hold a path, or why a rewind did not change it.

use serde::{Deserialize, Serialize};

/// Why a path's contents are unknown. A rewind leaves such a path alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LeftOutReason {
    Excluded,
    Cache,
    Store,
    OtherFilesystem,
    Unreadable,
    Special,
    TooDeep,
    /// The user chose to lose the path with `--discard`. This is the only kind that a rewind does replace.
    Discarded,
    /// Git's own data, kept with `--keep-git`.
    Git,
    /// Git's own data, shared with linked worktrees.
    GitWorktrees,
    /// A directory where the target checkpoint has a file. The directory stays because it holds unsaved paths.
    HoldsUnsaved,
    /// belay's own settings, or another path that is hidden from a machine or a container.
    Settings,
    /// A mount, kept with `--keep-mounts`.
    KeptMount,
    /// A read-only mount. The machine cannot have changed it, so a rewind does not change it either.
    ReadOnlyMount,
    /// An agent's settings file, which would lose belay's hooks if it were rewound.
    Hooks,
    /// Erased with `belay forget`.
    Forgotten,
    /// Destroyed by damage to the store, and marked as lost by `belay check --repair`.
    Lost,
    /// The file has only been appended to, and a program is still writing to it.
    Log,
    /// A program is writing to the file.
    Open,
    /// The operating system refused to change the path.
    Failed,
    /// The filesystem treats this name as the same as another file's name, and that other file stays.
    SameName,
    /// In a container: an agent's own state, such as its transcripts, which no rewind takes back.
    AgentState,
}

impl std::fmt::Display for LeftOutReason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::Excluded => "excluded",
            Self::AgentState => "an agent's own state",
            Self::Log => "a log that a program is writing to",
            Self::Open => "a program is writing to it",
            Self::Failed => "the system refused to change it",
            Self::SameName => "another file has this name, apart from case or accents",
            Self::Lost => "lost to damage",
            Self::Forgotten => "forgotten",
            Self::Hooks => "it has belay's hooks",
            Self::Cache => "a cache directory",
            Self::Store => "belay's store",
            Self::OtherFilesystem => "another filesystem",
            Self::Unreadable => "unreadable",
            Self::Special => "a socket or device",
            Self::TooDeep => "nested too deeply",
            Self::Discarded => "discarded",
            Self::Git => "git's own data",
            Self::GitWorktrees => "git's own data, shared with linked worktrees",
            Self::HoldsUnsaved => "it holds paths that were not saved",
            Self::Settings => "hidden from the sandbox",
            Self::KeptMount => "a mount that is kept",
            Self::ReadOnlyMount => "a read-only mount",
        })
    }
}
