//! The engine's error type, which has a kind, a message, and often a [`Remedy`] for the user.

use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::path::TreePath;
use crate::quoting::quote;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure that a person can act on: what went wrong, and what to try.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[serde(from = "Sent", into = "Sent")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    remedy: Option<Remedy>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// An error as it is sent to another process, with the remedy in words. Every version of belay must be able to read it.
#[derive(Serialize, Deserialize)]
struct Sent(ErrorKind, String, Option<String>);

impl From<Error> for Sent {
    fn from(error: Error) -> Self {
        let hint = error.hint();
        Self(error.kind, error.message, hint)
    }
}

impl From<Sent> for Error {
    fn from(Sent(kind, message, hint): Sent) -> Self {
        Self { remedy: hint.map(Remedy::Advice), ..Self::new(kind, message) }
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message, &self.remedy) == (other.kind, &other.message, &other.remedy)
    }
}

/// What the user can do about an error.
///
/// Most variants mean "ask again with another option". Each front end has its own way to give an option, so each words
/// them itself. `Display` gives the words for the command line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Remedy {
    /// Words that suit every front end. They name a flag only as part of a whole `belay` command.
    Advice(String),
    /// Advice that names a flag, and what to say instead where no flag can be given.
    Flag { with: String, without: String },
    /// Stop the program that is writing to a file, or replace the file anyway.
    StopOrForce,
    /// Keep this path as it is, or take back the later changes to it too.
    KeepOrOverwrite(TreePath),
    /// Take back only the changes in a machine's mounts, or take back the later steps too.
    FilesOnlyOrOverwrite,
    /// Go back without saving this path first, or else follow the advice. The root stands for a whole machine.
    DiscardOr(TreePath, String),
}

impl Display for Remedy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&match self {
            Self::Advice(text) | Self::Flag { with: text, .. } => text.clone(),
            Self::StopOrForce => "stop it first, or pass --force and lose what it writes next".to_owned(),
            Self::KeepOrOverwrite(path) => format!(
                "`--keep {}` leaves that as it is, and --overwrite replaces the later changes there",
                quote(path.as_bytes())
            ),
            Self::FilesOnlyOrOverwrite => {
                "--files-only takes back just the step's changes in the mounts, and --overwrite the later steps too"
                    .to_owned()
            }
            Self::DiscardOr(path, advice) => {
                let lost = if path.is_root() { "all since head" } else { "it" };
                format!("rewind with `--discard {}` to lose {lost} unsaved, or {advice}", quote(path.as_bytes()))
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
    /// This operating system or processor cannot do it.
    Unsupported,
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
    /// A remote cannot be reached, or refuses a request.
    Remote,
    /// The key is not the remote's.
    RemoteKey,
    /// Another store owns the sandbox that the remote has under this name.
    NotOwner,
    /// `kubectl` has failed, or the cluster cannot run the trials.
    Cluster,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), remedy: None, source: None }
    }

    #[must_use]
    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        self.with_remedy(Remedy::Advice(hint.into()))
    }

    /// Adds a [`Remedy::Flag`].
    #[must_use]
    pub fn with_flag_hint(self, with: impl Into<String>, without: impl Into<String>) -> Self {
        self.with_remedy(Remedy::Flag { with: with.into(), without: without.into() })
    }

    #[must_use]
    pub fn with_remedy(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    #[must_use]
    pub fn caused_by(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn remedy(&self) -> Option<&Remedy> {
        self.remedy.as_ref()
    }

    /// The remedy, in the words of the command line.
    pub fn hint(&self) -> Option<String> {
        self.remedy.as_ref().map(ToString::to_string)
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
        Self::store(&error).caused_by(error)
    }
}

impl From<belay_tracing::Error> for Error {
    fn from(error: belay_tracing::Error) -> Self {
        Self::store(&error).caused_by(error)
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
            Err(error) => {
                Error::new(ErrorKind::Io, format!("cannot {action}: {}", reason(&error))).caused_by(error)
            }
        })
    }
}

/// The message of the error's root cause, without the "(os error N)" at its end. An [`Error`] counts as a root, because
/// its message already names its own cause.
pub fn reason(error: &io::Error) -> String {
    let is_ours = |cause: &(dyn std::error::Error + 'static)| {
        cause.is::<Error>()
            || cause.downcast_ref().and_then(io::Error::get_ref).is_some_and(|inner| inner.is::<Error>())
    };
    let causes = std::iter::successors(Some(error as &(dyn std::error::Error + 'static)), |&cause| {
        cause.source().filter(|_| !is_ours(cause))
    });
    let text = causes.last().map_or_else(String::new, ToString::to_string);
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

#[test]
fn an_error_keeps_its_source_and_says_its_cause_once() {
    let error = Err::<(), _>(io::Error::from_raw_os_error(2)).doing("read notes.txt").unwrap_err();
    assert_eq!(
        std::error::Error::source(&error).unwrap().to_string(),
        "No such file or directory (os error 2)"
    );
    assert_eq!(reason(&error.into()), "cannot read notes.txt: No such file or directory");
}
