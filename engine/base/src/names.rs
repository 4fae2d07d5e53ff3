//! The names of sandboxes, checkpoints and runs, and random bytes for ids.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::error::{Error, Result};
use crate::ids::{CheckpointNumber, RunNumber};

/// Words that would make `belay checkpoint NAME` and `belay log NAME` ambiguous.
const RESERVED: [&str; 5] = ["ls", "rm", "label", "verify", "export"];

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SandboxName(Arc<str>);

impl FromStr for SandboxName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_valid = name.len() <= 63
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !is_valid {
            let hint =
                "use 1 to 63 letters, digits, dots, dashes and underscores, starting with a letter or digit";
            Err(Error::usage(format!("{name:?} is not a sandbox name")).with_hint(hint))
        } else if RESERVED.contains(&name) {
            let hint = format!("choose a name other than {}", RESERVED.join(", "));
            Err(Error::usage(format!("{name:?} is one of belay's own words")).with_hint(hint))
        } else {
            Ok(Self(name.into()))
        }
    }
}

impl SandboxName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn checkpoint(&self, number: CheckpointNumber) -> CheckpointId {
        CheckpointId { sandbox: self.clone(), number }
    }

    pub fn run(&self, number: RunNumber) -> String {
        format!("{self}-run-{number}")
    }

    /// Makes a valid sandbox name from the name of `directory`.
    pub fn suggest(directory: &std::path::Path) -> Self {
        let own = directory.file_name().unwrap_or_default().to_string_lossy();
        let plain = own.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-");
        // Leave room for a suffix, in case the name is already taken.
        let short: String = plain.trim_matches(['-', '.', '_']).chars().take(50).collect();
        short.parse().unwrap_or_else(|_| Self("project".into()))
    }
}

impl fmt::Display for SandboxName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

impl Serialize for SandboxName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A checkpoint's id, written like `web-ckpt-3`. Numbers give the order of checkpoints and are never reused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CheckpointId {
    sandbox: SandboxName,
    number: CheckpointNumber,
}

impl CheckpointId {
    pub fn sandbox(&self) -> &SandboxName {
        &self.sandbox
    }

    pub fn number(&self) -> CheckpointNumber {
        self.number
    }
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-ckpt-{}", self.sandbox, self.number)
    }
}

impl Serialize for CheckpointId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux provides random numbers");
    bytes
}
