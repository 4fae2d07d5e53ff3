//! The engine's error type, which has a kind, a message and an optional hint for the user.
use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure that a person can act on: what went wrong, and what to try.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request itself is wrong: a bad name, size, pattern or combination.
    Usage,
    Config,
    UnknownSandbox,
    UnknownRef,
    UnknownPath,
    UnknownTrace,
    UnknownRun,
    UnknownImage,
    /// An image cannot be fetched, is damaged, or is for another kind of machine.
    Image,
    NameTaken,
    NothingToUndo,
    NothingToRedo,
    /// A program that machines need is not installed.
    MissingTool,
    /// The store cannot be opened or written.
    Store,
    StoreFull,
    NewerStore,
    /// Saved data is missing or does not match its hash.
    Damaged,
    /// A folder's root is gone, moved or unmounted.
    FolderGone,
    /// A host process is writing to a file that would be replaced.
    FileInUse,
    /// Something is still in use, such as a checkpoint that cannot be removed or a store that needs an upgrade.
    InUse,
    /// A file to import is damaged, or is not what belay exports.
    Archive,
    Machine,
    /// Saved memory does not load on this host.
    Incompatible,
    /// A check or a judge failed to run or to answer, or a check does not tell the ends of a bisection apart.
    Check,
    /// A task cannot be run as it is declared.
    Task,
    /// The action needed confirmation, and the user did not give it.
    NotConfirmed,
    Cancelled,
    Io,
    /// A limit was exceeded, such as the number of paths in a folder.
    Limit,
    UnknownStep,
    /// Undoing a change would lose a later change.
    Conflict,
    /// The sandbox has changed since the plan was shown, and planning again gives a different plan.
    PlanChanged,
    /// Another program kept writing to a file just as belay was about to replace the file.
    Overtaken,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None }
    }

    #[must_use]
    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// Puts `context` before the message.
    #[must_use]
    pub fn within(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub fn machine(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Machine, message)
    }

    pub fn damaged(what: impl Display) -> Self {
        Self::new(ErrorKind::Damaged, format!("the store is damaged: {what}"))
            .with_hint("`belay check` names the checkpoints that are affected")
    }

    pub fn store(cause: impl Display) -> Self {
        Self::new(ErrorKind::Store, format!("cannot use the store: {cause}"))
            .with_hint("check its permissions and free space, or point BELAY_HOME at a writable directory")
    }

    pub fn archive(why: impl Display) -> Self {
        Self::new(ErrorKind::Archive, why.to_string()).with_hint("copy the file again, or export it anew")
    }

    pub fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "cancelled")
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::store(error)
    }
}

impl From<belay_tracing::Error> for Error {
    fn from(error: belay_tracing::Error) -> Self {
        Self::store(error)
    }
}

/// Lets an [`Error`] pass through `Read` and `Write` inside an `io::Error`. [`Context::doing`] unwraps it.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Turns an I/O error into an [`Error`] that says which action failed.
pub trait Context<T> {
    /// The message becomes "cannot `action`: reason". An [`Error`] inside the I/O error is returned unchanged.
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|error| match error.into().downcast::<Error>() {
            Ok(inner) => inner,
            Err(error) => Error::new(ErrorKind::Io, format!("cannot {action}: {}", reason(&error))),
        })
    }
}

/// The message of the error's root cause, without the "(os error N)" at its end.
pub fn reason(error: &io::Error) -> String {
    let root = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source()).last();
    let text = root.map_or_else(String::new, ToString::to_string);
    text.split(" (os error").next().unwrap_or_default().to_owned()
}
