//! The request for a checkpoint.

use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_catalog::checkpoints::Cause;
use serde::{Deserialize, Serialize};

/// Why a checkpoint is wanted, and by whom.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Draft {
    pub label: Option<String>,
    #[serde(default)]
    pub recheck: Recheck,
    pub cause: Cause,
    pub actor: String,
}

impl Draft {
    pub fn new(cause: Cause, actor: &str) -> Self {
        Self { label: None, recheck: Default::default(), cause, actor: actor.to_owned() }
    }

    /// Creates the span for taking this checkpoint. The id and the size are added to it once they are known.
    pub fn span(&self, sandbox: &SandboxName) -> tracing::Span {
        tracing::info_span!(
            "checkpoint",
            belay.sandbox = %sandbox,
            belay.cause = %self.cause,
            belay.label = self.label,
            belay.checkpoint = tracing::field::Empty,
            belay.stored_bytes = tracing::field::Empty,
        )
    }
}

/// What a scan looks at although its watcher has reported nothing.
///
/// inotify misses a write through a hard link that was made outside the folder since the last walk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Recheck {
    #[default]
    Nothing,
    /// These files, given as sandbox paths.
    Files(Vec<TreePath>),
    Everything,
}
