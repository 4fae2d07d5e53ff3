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
    /// A checkpoint that cannot be removed.
    InUse,
    /// A file to import is damaged, or is not what belay exports.
    Archive,
    Machine,
    /// Saved memory does not load on this host.
    Incompatible,
    /// A check does not tell the two ends of a bisection apart.
    Check,
    /// A task cannot be run as it is declared.
    Task,
    /// A question had to be asked, and was not answered with yes.
    NotConfirmed,
    Cancelled,
    Io,
    /// More than a stated limit allows.
    Limit,
    UnknownStep,
    /// Taking a change back would lose a later one.
    Conflict,
    /// The sandbox has changed since the plan was shown, and the plan would be another now.
    PlanChanged,
    /// A file kept being written to just as it was to be replaced.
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

/// Lets an [`Error`] pass through `Read` and `Write`; [`Context::doing`] takes it out again.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Says what was being done when the system refused.
pub trait Context<T> {
    /// `action` completes "cannot ...".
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

/// The system's words for an error, without its number.
pub fn reason(error: &io::Error) -> String {
    let root = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source()).last();
    let text = root.map_or_else(String::new, ToString::to_string);
    text.split(" (os error").next().unwrap_or_default().to_owned()
}
