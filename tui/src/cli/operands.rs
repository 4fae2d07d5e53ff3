//! Parses the operands of commands whose sandbox NAME is optional, and resolves the paths among them.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_environment as environment;
use belay_history::sandbox::Sandbox;

use super::Session;

/// The sandbox that a command applies to. Whether the user named it decides where relative paths start.
pub(super) struct Addressed {
    pub(super) sandbox: Sandbox,
    pub(super) is_named: bool,
}

/// The operands that follow NAME.
pub(super) struct Operands(VecDeque<OsString>);

impl Session {
    /// Opens the sandbox `name`, which may be `.`, and completes its interrupted rewind, if there is one.
    pub(super) fn address(&self, name: &str) -> Result<Addressed> {
        Ok(Addressed { sandbox: self.open(name)?, is_named: name != "." })
    }

    /// Splits `words` into a sandbox and at most `most` operands. The first word is NAME if a sandbox has that name, or
    /// if there are more than `most` words.
    pub(super) fn split(&self, words: &[OsString], most: usize) -> Result<(Addressed, Operands)> {
        let mut rest = VecDeque::from_iter(words.iter().cloned());
        let first = words.first().map(|word| word.to_string_lossy());
        let is_name = |word: &&str| {
            let is_dot = *word == "." && (words.len() > 1 || most != usize::MAX);
            is_dot || words.len() > most || self.engine.sandbox(word).is_ok()
        };
        let name = first.as_deref().filter(is_name).inspect(|_| drop(rest.pop_front()));
        if let Some(extra) = rest.get(most) {
            return Err(Error::new(ErrorKind::Usage, format!("unexpected argument {extra:?}"))
                .with_hint("see `belay --help`"));
        }
        let addressed = self.address(name.unwrap_or(".")).or_else(|error| match &first {
            // The current directory is in no sandbox, so the first word was probably meant as a sandbox's name.
            Some(first)
                if name.is_none()
                    && error.kind() == ErrorKind::UnknownSandbox
                    && first.parse::<SandboxName>().is_ok() =>
            {
                self.address(first)
            }
            _ => Err(error),
        })?;
        Ok((addressed, Operands(rest)))
    }
}

impl Operands {
    pub(super) fn optional(&mut self) -> Option<OsString> {
        self.0.pop_front()
    }

    /// Takes the next operand, which is required. `what` is its name in the usage text, for the error.
    pub(super) fn next(&mut self, what: &str) -> Result<OsString> {
        self.optional().ok_or_else(|| {
            Error::new(ErrorKind::Usage, format!("{what} is missing"))
                .with_hint("a first operand that is a sandbox's name means that sandbox; write `.` before it to mean something else")
        })
    }

    pub(super) fn text(&mut self, what: &str) -> Result<String> {
        self.next(what)?
            .into_string()
            .map_err(|word| Error::new(ErrorKind::Usage, format!("{word:?} is not UTF-8")))
    }

    pub(super) fn rest(self) -> Vec<OsString> {
        self.0.into()
    }

    /// Resolves the remaining operands as paths. At least one is required.
    pub(super) fn paths(mut self, of: &Addressed) -> Result<Vec<TreePath>> {
        of.paths(&[vec![self.next("PATH")?], self.rest()].concat())
    }
}

impl Addressed {
    pub(super) fn path(&self, text: impl AsRef<OsStr>) -> Result<TreePath> {
        self.sandbox.path(&self.anchored(Path::new(&text))?)
    }

    pub(super) fn paths(&self, texts: &[impl AsRef<OsStr>]) -> Result<Vec<TreePath>> {
        texts.iter().map(|text| self.path(text)).collect()
    }

    /// Like `path`, but also accepts an absolute path outside the folder, which a step may have changed.
    pub(super) fn path_or_outside(&self, text: &Path) -> Result<TreePath> {
        self.sandbox.path_or_outside(&self.anchored(text)?)
    }

    /// Resolves a relative path. Without a NAME it starts at the current directory, as in git. With
    /// a NAME it starts at the sandbox's root.
    fn anchored(&self, text: &Path) -> Result<PathBuf> {
        let here = environment::current_directory()
            .ok()
            .filter(|_| text.is_relative() && !text.as_os_str().is_empty());
        let Some((here, place)) =
            here.and_then(|here| self.sandbox.place_of(&here).map(|place| (here, place)))
        else {
            return Ok(text.to_owned());
        };
        let from_here = place.join(text);
        if !self.is_named {
            return Ok(from_here);
        }
        match (self.sandbox.path(text), self.sandbox.path(&from_here)) {
            (Ok(from_root), Ok(other))
                if from_root != other && here.join(text).symlink_metadata().is_ok() =>
            {
                let message = format!(
                    "{} is ambiguous: it is {from_root} from the root, and {other} from here",
                    text.display()
                );
                Err(Error::new(ErrorKind::Usage, message)
                    .with_hint("leave NAME out to start from here, or give an absolute path"))
            }
            _ => Ok(text.to_owned()),
        }
    }
}
